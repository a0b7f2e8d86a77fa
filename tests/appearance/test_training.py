"""Training, against answers found another way. None of it compiles."""

import jax
import numpy as np
import pytest
from scipy import interpolate, linalg, ndimage

import jaxfit as jf
from jaxfit.appearance import features, regression, starts
from jaxfit.appearance.examples import Example
from jaxfit.appearance.statistics import components, shape_model
from tests.appearance import scenes, small

train = jf.appearance.train
QUICK = small.OPTIONS | {"perturbations": 60}


def assert_same_model(first, second, tolerance):
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


@pytest.mark.parametrize("shape", [(9, 30), (30, 9)])
def test_components_are_those_of_the_svd(shape):
    rows = np.random.default_rng(0).normal(size=shape) * np.geomspace(1, 0.05, shape[1])
    rows -= rows.mean(0)
    _, values, vectors = np.linalg.svd(rows, full_matrices=False)
    modes, deviations = components(rows, 4, 0)
    np.testing.assert_allclose(np.abs(modes @ vectors[:4].T), np.eye(4), atol=1e-9)
    np.testing.assert_allclose(deviations, values[:4] / np.sqrt(len(rows)))
    shares = np.cumsum(values**2) / np.sum(values**2)
    assert len(components(rows, float(shares[2:4].mean()), 0).modes) == 4
    assert len(components(rows, 1.0, 0).modes) == np.linalg.matrix_rank(rows)


@pytest.mark.parametrize("seed", range(3))
def test_the_shape_model_ignores_pose_and_spans_its_shapes(seed):
    rng = np.random.default_rng(seed)
    shapes = (rng.normal(size=(7, 2)) + 0.1 * rng.normal(size=(20, 7, 2))) @ [1, 1j]
    moved = shapes * rng.uniform(0.1, 50, (20, 1)) * np.exp(1j * rng.uniform(-3, 3, (20, 1))) + 40
    shapes, moved = (np.stack([z.real, z.imag], -1) for z in (shapes, moved))
    plain, model = shape_model(shapes, 1.0, 0), shape_model(moved, 1.0, 0)
    rotation, _ = linalg.orthogonal_procrustes(plain.mean.T, model.mean.T)
    scale = np.linalg.norm(model.mean) / np.linalg.norm(plain.mean)
    np.testing.assert_allclose(scale * plain.mean.T @ rotation, model.mean.T, atol=1e-9)
    assert len(model.modes) == 2 * 7 - 4
    placements = starts.from_landmarks(model, moved)
    np.testing.assert_allclose(model.rows(placements), moved, atol=1e-7)
    np.testing.assert_allclose(placements[:, 4:].std(0), 1)


def test_the_grid_moves_as_scipy_interpolates_the_landmarks():
    model = jax.device_get(small.model())
    frame, placement = model.levels[-1].frame, np.array([20, 5, 30, 25, 1, -2, 0.5])
    expected = interpolate.LinearNDInterpolator(model.shape.mean.T, model.shape.rows(placement))
    expected = expected(frame.points.mean.T)
    inside = np.isfinite(expected[:, 0])
    assert inside.sum() > 200
    assert frame.mask[np.flatnonzero(inside)].all()
    np.testing.assert_allclose(frame.points.rows(placement)[inside], expected[inside], atol=1e-3)


def test_examples_are_read_as_scipy_reads_them():
    image = np.random.default_rng(0).random((37, 50))
    frame, placement = jax.device_get(small.model()).levels[0].frame, np.r_[30, 9, 25, 18, 0, 1, 0]
    example, (x, y) = Example(image[None], 0, 2), frame.points.at(placement)
    taps = np.outer([1, 4, 6, 4, 1], [1, 4, 6, 4, 1]) / 256
    for index in range(3):
        where = [y / 2**index, x / 2**index]
        expected = ndimage.map_coordinates(image, where, order=1, mode="nearest")
        np.testing.assert_allclose(example.read(frame, index, placement)[0], expected, atol=1e-6)
        image = ndimage.correlate(image, taps, mode="nearest")[::2, ::2]


@pytest.mark.parametrize("kind", features.KINDS)
@pytest.mark.parametrize(("gain", "offset"), [(1e18, 0), (1e-18, 0), (3, 100)])
def test_textures_ignore_brightness_and_contrast(kind, gain, offset):
    samples = np.random.default_rng(0).random((2 if kind == "colour" else 1, 64), np.float32)
    shares = np.full(55, 1 / 55, np.float32)
    plain = features.texture(list(samples), kind, 8, shares)
    assert np.sum(plain**2 * shares) == pytest.approx(1, abs=1e-5)
    changed = features.texture(list(gain * samples + offset), kind, 8, shares)
    np.testing.assert_allclose(changed, plain, atol=1e-4)
    assert not features.texture(list(0 * samples + gain), kind, 8, shares).any()


@pytest.mark.parametrize("count", [40, 400])
def test_the_update_is_the_ridge_regression(count):
    rng, frame = np.random.default_rng(0), jax.device_get(small.model()).levels[0].frame
    width = int(frame.mask.sum())
    differences, shapes, steps = (rng.normal(size=(count, k)) for k in (width, 3, 7))
    update, pull = regression._ridge(differences, shapes, steps, frame, 2.0)
    penalty = np.sqrt(2 * count * np.mean(differences**2)) * np.r_[[1] * width, [1 / 8] * 3]
    rows = np.r_[np.c_[differences, shapes], np.diag(penalty)]
    expected = np.linalg.lstsq(rows, np.r_[steps, np.zeros((width + 3, 7))])[0]
    np.testing.assert_allclose(np.c_[update, pull], expected.T, atol=1e-7)


def test_units_containers_and_sizes_change_nothing():
    images, landmarks = small.examples()
    whole = np.round(200 * images).astype(np.uint8)
    expected = train(whole, landmarks, **QUICK)
    for same in (whole.tolist(), np.asfortranarray(whole), whole[..., None], jax.device_put(whole)):
        assert_same_model(train(same, landmarks[:, :, None].tolist(), **QUICK), expected, 0)
    for scale in (1 / 255, 1e18, 1e-18):
        scaled = train(whole * scale, landmarks, **QUICK)
        assert_same_model(scaled.levels, expected.levels, 2e-3)
    padded = [np.pad(image, (0, 4 * (k % 3)), "edge") for k, image in enumerate(whole)]
    assert_same_model(train(padded, landmarks, **QUICK).combined, expected.combined, 1e-3)


def test_options_reach_the_model():
    images, landmarks = scenes.leaves(0, 12, small.SIZE, colour=True)
    model = train(images, landmarks, features="color", appearance_modes=5, **QUICK)
    assert model.levels[-1].mean.shape[0] == model.combined.mean.shape[0] == 3
    assert "colour features; modes: 3 shape, 6, 6 texture, 5 combined" in repr(model)
    half = train(images, landmarks, triangles=[[0, 2, 5], [2, 3, 5]], **QUICK)
    assert half.levels[-1].frame.mask.sum() < 0.7 * model.levels[-1].frame.mask.sum()


def test_errors_are_measured_with_whole_groups_held_out():
    images, landmarks = (np.tile(part[:8], (3, 1, 1)) for part in small.examples())
    options = QUICK | {"texture_modes": 8}
    assert np.max(train(images, landmarks, **options).errors) < 1e-6  # each has seen its twins
    assert np.min(train(images, landmarks, groups=np.arange(24) % 8, **options).errors) > 0.02


def test_one_image_repeated_gives_a_rigid_template():
    model = train(*(part[:1].repeat(4, 0) for part in small.examples()), **QUICK)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(model))
    assert not np.any(model.shape.modes)
    assert 0.05 < model.threshold < 0.3


def changed(array, index, value):
    array = np.array(array, float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, p: (x[:0], p[:0]), "at least 3 images"),
        (lambda x, p: (x[:1], p[:1]), "at least 3 images"),
        (lambda x, p: (x[1:], p), "29 `images`"),
        (lambda x, p: (x[:, 0], p), r"images\[0\]"),
        (lambda x, p: (x, p[..., :1]), "landmarks"),
        (lambda x, p: (changed(x, (4, 0, 0), np.nan), p), r"images\[4\]` holds NaN"),
        (lambda x, p: (changed(x, 3, 0.3), p), "image 3 is flat"),
        (lambda x, p: (x.astype(float) + 1e9, p), "does not fit float32"),
        (lambda x, p: (x, changed(p, (2, 0), np.inf)), "image 2 hold NaN"),
        (lambda x, p: (x, changed(p, 5, 7)), "image 5 are all one point"),
        (lambda x, p: (x, changed(p, 6, p[6] + 500)), "image 6 .*outside"),
        (lambda x, p: (x, changed(p, 7, p[7] * [1, -1] + [0, 47])), "image 7 are a mirror"),
        (lambda x, p: (x, p * [1, 0]), "on a line"),
        (lambda x, p: (x, p * 1e18), "in pixels"),
        (lambda x, p: (x, p / 48), "in pixels"),
    ],
)
def test_bad_examples_are_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        train(*spoil(*small.examples()), **QUICK)


@pytest.mark.parametrize(
    "options",
    [
        {"features": "sift"},
        {"resolution": 2},
        {"levels": 9},
        {"shape_modes": 0},
        {"texture_modes": 2.5},
        {"appearance_modes": None},
        {"margin": -1},
        {"triangles": [[0, 1, 12]]},
        {"groups": [1, 2]},
        {"reach": np.nan},
        {"strength": 0},
        {"perturbations": 1},
        {"perturbations": 10**9},
        {"resolution": 10**5},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        train(*small.examples(), **QUICK | options)

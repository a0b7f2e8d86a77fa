"""The search, on made leaves and on the IMM faces."""

import jax
import numpy as np
import pytest

import jaxfit as jf
from jaxfit.appearance import starts
from jaxfit.appearance.examples import Example
from jaxfit.appearance.octaves import Octaves
from tests.appearance import scenes, small

pytestmark = pytest.mark.xdist_group("appearance")
Status = jf.Status
ROBUST = {"method": "gauss_newton", "loss": jf.losses.Cauchy(2.0)}
EITHER = pytest.mark.parametrize("options", [{}, ROBUST], ids=["learned", "gauss_newton"])


def search(image, start, **options):
    return jax.device_get(jf.appearance.search(small.model(), image, start, **options))


@EITHER
def test_unseen_leaves_are_found(options):
    for image, truth, start in map(small.unseen, range(12)):
        fit = search(image, start, **options).check()
        assert scenes.error(fit.landmarks, truth) < 0.02 < scenes.error(start, truth)
        np.testing.assert_allclose(fit.pose[:2], fit.value.mean(0), atol=1e-3)


@EITHER
def test_what_is_no_leaf_is_not_ok(options):
    image, _, start = small.unseen(0)
    others = scenes.without_objects(np.random.default_rng(0), 8, small.SIZE)
    for blank in others.pop("blank"):
        fit = search(blank, start, **options)
        assert fit.status == Status.DEGENERATE
        assert np.isnan(fit.value).all()
    disc = np.hypot(*np.indices(small.SIZE) - 24) < 14
    for other in [*np.concatenate(list(others.values())), disc, 1 - image]:
        fit = search(other, start, **options)
        assert not fit.ok
        assert not fit.error <= small.model().threshold


@EITHER
def test_units_change_nothing(options):
    image, _, start = small.unseen(1)
    whole = np.round(200 * image).astype(np.uint8)
    expected = search(whole, start, **options)
    for gain, offset in [(1 / 255, 0), (1e18, 0), (1e-18, 0), (1, 1e4)]:
        fit = search(gain * whole.astype(float) + offset, start, **options).check()
        np.testing.assert_allclose(fit.value, expected.value, atol=0.01)
        np.testing.assert_allclose(fit.parameters, expected.parameters, atol=0.02)
        np.testing.assert_allclose(fit.lighting, gain * expected.lighting + [offset, 0], rtol=1e-3)


@EITHER
def test_hopeless_input_gets_a_status(options):
    image, _, start = small.unseen(2)
    for lost in (start + 500, 0 * start + 24, start * 1e18, start * 1e-18):
        assert search(image, lost, **options).status in (Status.DEGENERATE, Status.NO_MATCH)
    assert search(image, start + np.nan, **options).status == Status.NONFINITE
    assert search(np.where(image > 0.5, np.inf, 0), start, **options).status == Status.NONFINITE
    assert search(image, start, max_steps=0, **options).status == Status.MAX_STEPS


def test_a_turned_image_gives_turned_landmarks():
    image, truth, start = small.unseen(3)

    def turn(points):
        return np.c_[points[:, 1], small.SIZE[1] - 1 - points[:, 0]]

    fit = search(np.rot90(image), turn(start)).check()
    assert scenes.error(fit.value, turn(truth)) < 0.015
    assert fit.pose[2] == pytest.approx(search(image, start).pose[2] - np.pi / 2, abs=0.02)


def test_a_robust_loss_sees_past_an_occlusion():
    plain, robust = [], []
    for seed in range(12):
        image, truth, start = small.unseen(seed, 0.04)
        [covered], _ = scenes.occluded(np.random.default_rng(seed), image[None], truth[None], 0.2)
        for errors, scale in ((plain, 1e3), (robust, 1.0)):
            fit = search(covered, start, **ROBUST | {"loss": jf.losses.Cauchy(scale)})
            errors.append(scenes.error(fit.value, truth))
    assert np.median(robust) < min(0.02, 0.7 * np.median(plain))


def test_the_prior_pulls_to_the_mean_shape():
    image, _, start = small.unseen(4)
    shape, sizes = jax.device_get(small.model().shape), []
    for strength in (0.0, 1.0, 1e4):
        fit = search(image, start, strength=strength, **ROBUST)
        sizes.append(np.linalg.norm(starts.from_landmarks(shape, fit.value[None])[0, 4:]))
    assert sizes[0] > sizes[1] > 0.01 > sizes[2]


def test_the_best_of_several_starts_is_kept():
    image, _, start = small.unseen(5)
    fit = search(image, [start + np.nan, start + 15, start, start + 500]).check()
    np.testing.assert_allclose(fit.value, search(image, start).value, atol=1e-3)
    assert search(image, [start + np.nan] * 4).status == Status.NONFINITE


def test_a_box_is_a_start():
    model = small.model()
    box = np.r_[np.min(model.mean_shape, 0) + 24.5, np.max(model.mean_shape, 0) + 25.5] + [
        0,
        0,
        -1,
        -1,
    ]
    [placement] = jax.jit(lambda box: starts.placements(model, box, 0, small.SIZE, None))(box[None])
    np.testing.assert_allclose(placement, [model.size[0], 0, 24, 24, 0, 0, 0], atol=1e-4)


def test_with_no_start_padding_and_masked_pixels_are_ignored():
    image, truth, _ = small.unseen(6)
    [covered], [live] = scenes.occluded(np.random.default_rng(0), image[None], truth[None], 0.15)
    margins = (0, 20), (0, 30)
    padded, live = np.pad(covered, margins), np.pad(live, margins)
    fit = search(padded, None, weights=live).check()
    assert scenes.error(fit.value, truth) < 0.02
    spoiled = search(np.where(live, padded, np.nan), None, weights=live)
    np.testing.assert_array_equal(spoiled.value, fit.value)
    assert search(padded, None, weights=np.zeros_like(live)).status == Status.DEGENERATE


def test_the_search_reads_what_training_read():
    planes = np.random.default_rng(0).random((2, 37, 50), np.float32)
    frame, placement = jax.device_get(small.model()).levels[0].frame, np.r_[45, 9, 25, 18, 0, 1, 0]
    read = jax.jit(lambda planes, *where: Octaves.of(planes, None).read(*where))
    for index in range(3):
        expected = Example(planes, 0, 2).read(frame, index, placement)
        np.testing.assert_allclose(
            read(planes, index, *frame.points.at(placement)), expected, atol=1e-4
        )


@pytest.mark.parametrize(
    "options",
    [
        {"image": np.zeros(5)},
        {"image": np.zeros((0, 5))},
        {"image": np.zeros((3, 48, 48))},
        {"start": np.zeros((11, 2))},
        {"start": np.zeros((0, 12, 2))},
        {"start": [30, 10, 10, 30]},
        {"method": "newton"},
        {"weights": np.ones(48)},
        {"weights": -np.ones(small.SIZE)},
        {"restarts": -1},
        {"restarts": 10**7},
        {"strength": 1.0},
        {"threshold": np.nan},
        {"tol": -1},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_arguments_are_named(options):
    image, _, start = small.unseen(0)
    with pytest.raises(ValueError, match=next(iter(options))):
        search(**{"image": image, "start": start} | options)


@pytest.mark.slow
def test_the_path_runs_through_both_methods_steps():
    image, _, start = small.unseen(7)
    fit, plain = (
        search(image, start, **ROBUST, **o) for o in ({"scan": True, "max_steps": 40}, {})
    )
    assert fit.ok
    assert fit.steps == plain.steps
    assert fit.path.shape == (40, 12, 2)
    np.testing.assert_allclose(fit.path[fit.steps - 1 :] - plain.value, 0, atol=1e-3)
    np.testing.assert_allclose(fit.history[fit.steps - 1 :], fit.cost, rtol=1e-4)
    for steps in range(1, fit.steps):
        early = search(image, start, max_steps=steps, **ROBUST)
        np.testing.assert_allclose(fit.path[steps - 1], early.value, atol=1e-3)


@pytest.mark.slow
def test_gauss_newton_is_differentiated_at_its_minimum(x64):
    model = jf.appearance.train(*small.examples(), resolution=8, texture_modes=3, shape_modes=2)
    image, _, start = small.unseen(8, 0.02)
    data = image.astype(float), np.float64(0.02)
    direction = np.random.default_rng(0).normal(size=image.shape), 0.5

    def height(image, strength):
        options = ROBUST | {"strength": strength, "tol": 1e-20}
        return jf.appearance.search(model, image, start, **options).value[3, 1]

    evaluate = jax.jit(jax.value_and_grad(height, (0, 1)))
    ahead, behind = (
        evaluate(*(x + h * d for x, d in zip(data, direction, strict=True)))[0]
        for h in (1e-5, -1e-5)
    )
    slope = sum(map(np.vdot, evaluate(*data)[1], direction))
    assert slope == pytest.approx(float(ahead - behind) / 2e-5, rel=2e-3)


def test_faces(data_folder):
    data = scenes.faces(data_folder)
    known = data["train"]
    model = jf.appearance.train(data["images"][known], data["landmarks"][known])
    fit = jf.batch(lambda image, start: jf.appearance.search(model, image, start))
    images, begin = data["images"][~known], data["starts"].swapaxes(0, 1)
    fits = jax.tree.map(lambda *parts: np.stack(parts), *(fit(images, each) for each in begin[1:]))
    errors = scenes.error(fits.value, data["landmarks"][~known])
    assert errors[:2].mean() < 0.028
    assert fits.steps[:2].max() <= 40
    assert np.mean(errors[2:] < 0.05) >= 0.95
    assert fits.ok[errors < 0.05].mean() >= 0.95
    others = scenes.face_free(data_folder, np.random.default_rng(0), len(images), images.shape[1:])
    assert np.mean(fit(others.astype(np.uint8), begin[1]).ok) <= 0.05

"""`regions` and `grabcut`."""

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import jaxfit as jf
from jaxfit.segmentation import grabcut, regions
from tests.segmentation import scenes

KEY = jax.random.key(0)
Y, X = np.indices((48, 64))
DISC = np.hypot(X - 30, Y - 24) < 13
BOX = 12, 6, 48, 42
pytestmark = pytest.mark.xdist_group("segmentation")


def picture():
    """A disc of two colours, on a background of two others."""
    colours = np.array([[40, 90, 50], [60, 120, 200], [220, 60, 40], [230, 200, 60]])
    noise = 12 * np.random.default_rng(0).normal(size=(*X.shape, 3))
    return np.clip(colours[np.where(DISC, 2 + (X > 30), Y > 20)] + noise, 0, 255).astype(np.uint8)


def test_grabcut_from_a_box_in_any_units():
    cut = grabcut(KEY, picture(), box=BOX).check()
    np.testing.assert_array_equal(cut.value, DISC)
    assert np.asarray(cut.foreground.means)[:, 0].min() > 180
    for unit in (1 / 255, 1e-18, 1e18):
        np.testing.assert_array_equal(grabcut(KEY, unit * picture(), box=BOX).value, DISC)


def test_grabcuts_cost_is_its_energy():
    image = picture().astype(float)
    cut = grabcut(KEY, image, box=BOX, strength=3)
    labels = np.asarray(cut.value)

    def surprise(mixture):
        parts = zip(
            *jax.device_get((mixture.weights, mixture.means, mixture.covariances)), strict=True
        )
        return -np.log(sum(w * multivariate_normal(m, c).pdf(image) for w, m, c in parts) + 1e-300)

    a, b, whole = slice(1, None), slice(None, -1), slice(None)
    pairs = [((whole, a), (whole, b)), ((a, whole), (b, whole)), ((a, a), (b, b)), ((a, b), (b, a))]
    squares = [np.sum((image[p] - image[q]) ** 2, -1) for p, q in pairs]
    mean = np.concatenate([square.ravel() for square in squares]).mean()
    border = sum(
        np.sum(np.exp(-square / (2 * mean)) * (labels[p] != labels[q])) / length
        for (p, q), square, length in zip(pairs, squares, np.sqrt([1, 1, 2, 2]), strict=True)
    )
    data = np.where(labels, surprise(cut.foreground), surprise(cut.background)).sum()
    np.testing.assert_allclose(cut.cost, data + 3 * border, rtol=1e-4)


def test_grabcut_from_strokes_which_are_obeyed():
    trimap = np.zeros(X.shape, np.uint8)
    trimap[24, 20:40], trimap[2:46, 3] = 1, 2
    np.testing.assert_array_equal(grabcut(KEY, picture(), trimap=trimap).check().value, DISC)
    trimap[30, 30], trimap[1, 60] = 2, 1
    labels = np.asarray(grabcut(KEY, picture(), box=BOX, trimap=trimap).check().value)
    assert (labels[30, 30], labels[1, 60]) == (0, 1)
    assert scenes.iou(labels, DISC) > 0.98


@pytest.mark.parametrize(
    "box", [(20, 20, 22, 22), (18, 17, 25, 24), (0, 0, 64, 48), (-5, -5, 99, 99)]
)
def test_grabcut_of_a_white_square_on_black(box):
    image = np.zeros((*X.shape, 3), np.uint8)
    image[20:22, 20:22] = 255
    np.testing.assert_array_equal(grabcut(KEY, image, box=box).check().value, image[..., 0] > 0)


def test_grabcut_from_a_box_round_the_whole_image():
    inside = (0.5 + 0.5 * np.tanh(8 - 8 * np.hypot((X - 32) / 13, (Y - 24) / 8)))[..., None]
    noise = np.random.default_rng(0).normal(0, 4, (*X.shape, 3))
    image = (inside * [90, 220, 80] + (1 - inside) * [70, 40, 30] + noise).astype(np.uint8)
    cut = grabcut(KEY, image, box=(0, 0, 64, 48)).check()
    assert scenes.iou(cut.value, inside[..., 0] > 0.5) > 0.9


def test_grabcut_with_nothing_to_find():
    assert grabcut(KEY, 0 * picture() + 7, box=BOX).status == jf.Status.NO_MATCH
    assert grabcut(KEY, picture(), trimap=np.full(X.shape, 2)).status == jf.Status.DEGENERATE


def test_grabcut_on_the_photograph_whose_box_hides_a_background(data_folder):
    photo = np.load(data_folder / "imaging" / "grabcut_banana1.npz")
    cut = grabcut(KEY, photo["image"], box=photo["box"]).check()
    assert scenes.iou(cut.value, photo["mask"]) > 0.85


def test_regions_by_intensity():
    truth = X // 22
    image = 100 + 40 * truth + 4 * np.random.default_rng(0).normal(size=X.shape)
    found = regions(KEY, image, components=3).check()
    np.testing.assert_array_equal(found.value, truth)
    means, variances = np.ravel(found.mixture.means), np.ravel(found.mixture.covariances)
    np.testing.assert_allclose(means, [100, 140, 180], atol=0.5)
    energy = (image - means[truth]) ** 2 / variances[truth] + np.log(2 * np.pi * variances[truth])
    energy = 0.5 * energy - np.log(np.asarray(found.mixture.weights))[truth]
    np.testing.assert_allclose(found.cost, energy.sum(), rtol=1e-4)
    assert regions(KEY, 0 * image, components=3).status == jf.Status.DEGENERATE


def test_regions_by_texture_and_position_with_smoothing():
    """Stripes of the same two greys, running across on the left and down on the right."""
    noise = 0.3 * np.random.default_rng(0).normal(size=X.shape)
    image = np.where(X < 32, Y // 2 % 2, X // 2 % 2) + noise
    options = {"components": 2, "texture": 2, "position": True}
    smooth, rough = (regions(KEY, image, strength=s, **options).check() for s in (5, 0))
    assert abs(np.mean(smooth.value == (X < 32)) - 0.5) > 0.46
    assert np.count_nonzero(np.diff(smooth.value, axis=0)) < np.count_nonzero(
        np.diff(rough.value, axis=0)
    )
    np.testing.assert_allclose(smooth.features[..., -2:], np.stack([X, Y], -1), atol=1e-4)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: grabcut(KEY, picture()), "box"),
        (lambda: grabcut(KEY, picture(), box=(30, 30, 10, 10)), "box"),
        (lambda: grabcut(KEY, picture(), box=(70, 0, 90, 10)), "box"),
        (lambda: grabcut(KEY, picture(), trimap=255 * DISC), "trimap"),
        (lambda: grabcut(KEY, picture(), trimap=DISC.T), "trimap"),
        (lambda: grabcut(KEY, picture(), box=BOX, connectivity=6), "connectivity"),
        (lambda: regions(KEY, np.zeros(5), components=2), "image"),
        (lambda: regions(KEY, picture(), components=2, texture=0), "texture"),
    ],
)
def test_wrong_arguments_are_named(call, name):
    with pytest.raises(ValueError, match=name):
        call()

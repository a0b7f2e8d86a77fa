from functools import partial

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxfit as jf
from jaxfit.voting import bitmaps, peaks
from jaxfit.voting import edges as edges_module
from jaxfit.voting.points import Chunk, Voters
from tests.voting import scenes

SHAPE = 32, 32  # as in the contract suite, whose compilations these tests share
canny = jf.voting.canny


@pytest.mark.parametrize("density", [0, 0.3, 0.45, 1])
def test_flooding_and_listing_agree_with_labelling(density):
    rng = np.random.default_rng(0)
    allowed = rng.random((70, 45)) < density
    seeds = allowed & (rng.random(allowed.shape) < 0.01)
    labels, _ = ndimage.label(allowed, np.ones((3, 3)))
    expected = np.isin(labels, labels[seeds])
    reached, count, (x, y) = _flood_and_list(seeds, allowed)
    np.testing.assert_array_equal(reached, expected)
    assert count == expected.sum()
    np.testing.assert_array_equal(np.sort(np.asarray(y * 45 + x)[:count]), np.flatnonzero(expected))


@jax.jit
def _flood_and_list(seeds, allowed):
    words, _ = bitmaps.flood(bitmaps.pack(seeds), bitmaps.pack(allowed))
    listing = bitmaps.Listing.of(words)
    ranks = np.arange(seeds.size, dtype=np.int32)
    return bitmaps.unpack(words, len(seeds)), listing.count, listing.pixels(ranks)


def test_points_that_there_is_no_room_to_store_still_vote():
    mask = np.random.default_rng(0).random((300, 300)) < 0.9

    @jax.jit
    def total(mask):
        voters = Voters.listed(bitmaps.pack(mask), lambda x, y: Chunk(x, y, 1 + 0 * x))
        assert voters.overflow is not None
        return voters.fold(lambda c, total: total + (c.weight * (c.x + 7 * c.y)).sum(), 0)

    y, x = np.nonzero(mask)
    assert total(mask) == (x + 7 * y).sum()


def test_the_highest_local_maxima_agree_with_a_filter_and_a_sort():
    table = np.random.default_rng(0).random((41, 53), np.float32)
    maxima = np.where(table == ndimage.maximum_filter(table, 3), table, 0).ravel()
    _, index = jax.jit(lambda t: peaks.highest(peaks.local_maxima(t, (0, 1)), 20))(table)
    np.testing.assert_array_equal(index, np.argsort(-maxima)[:20])


def test_a_disc_gives_one_closed_thin_edge_with_radial_directions():
    edges = jax.device_get(canny(scenes.disc(SHAPE, 15.3, 16.1, 10)))
    y, x = np.nonzero(edges)
    angles, offsets = np.arctan2(*edges.gradient[::-1])[y, x], edges.offsets[y, x]
    dx, dy = x + offsets * np.cos(angles) - 15.3, y + offsets * np.sin(angles) - 16.1
    np.testing.assert_allclose(np.hypot(dx, dy), 10, atol=0.15)
    np.testing.assert_allclose(np.cos(angles - np.arctan2(dy, dx)), -1, atol=1e-3)
    np.testing.assert_allclose(np.asarray(edges.directions)[y, x], angles, atol=1e-6)
    assert ndimage.label(~edges.value)[1] == 2
    assert edges.count == len(x) < 2 * np.pi * 10 * 1.1


def test_a_weak_edge_stays_only_if_it_leads_to_a_strong_one():
    image = np.zeros(SHAPE)
    image[:, :8] = np.linspace(1, 0.09, 32)[:, None]
    image[:, 24:] = 0.09
    edges = np.asarray(canny(image))
    assert edges[:, 6:9].any(1).all()
    assert not edges[:, 12:].any()


def test_units_and_integer_types_change_nothing():
    image = np.uint8(10 + 240 * scenes.disc(SHAPE, 15.5, 15.5, 8))
    expected = canny(image).value
    for same in (image / 255, image * 1e-9, image + 1000.0, 255 - image):
        np.testing.assert_array_equal(canny(same).value, expected)


def test_blank_and_noisy_images_have_no_edges():
    assert canny(np.full(SHAPE, 7)).count == 0
    assert canny(np.random.default_rng(0).normal(size=SHAPE)).count == 0


def test_a_change_of_hue_alone_is_an_edge():
    left = np.tile(np.arange(32) < 12, (32, 1))
    edges = canny(np.stack([left, ~left], -1), low=0.1, high=0.2)
    np.testing.assert_array_equal(np.nonzero(edges.value)[1], np.full(32, 11))


def test_the_plain_threshold_agrees_with_scipy():
    image = np.random.default_rng(0).random(SHAPE)
    smooth = ndimage.gaussian_filter(image, 1)
    scharr = np.outer([3, 10, 3], [-1, 0, 1]) / 32
    length = np.hypot(ndimage.correlate(smooth, scharr), ndimage.correlate(smooth, scharr.T))
    edges = np.asarray(jf.voting.gradient_threshold(image, threshold=0.05))
    np.testing.assert_array_equal(edges[6:-6, 6:-6], length[6:-6, 6:-6] > 0.05)


@pytest.mark.parametrize("sigma", [0.5, 1, 3, 40])
def test_the_gradient_agrees_with_scipy_for_any_blur(sigma):
    image = np.random.default_rng(0).random(SHAPE)
    total, mass = (
        ndimage.gaussian_filter(np.pad(part, 1), sigma, mode="constant", truncate=8)
        for part in (image, np.ones(SHAPE))
    )
    expected = ndimage.correlate(total / mass, np.outer([3, 10, 3], [-1, 0, 1]) / 32)[1:-1, 1:-1]
    found = canny(image, sigma=sigma).gradient[0]
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())


def test_bands_give_the_edges_of_the_whole_image(monkeypatch):
    noise = np.random.default_rng(0).normal(size=(275, 90, 3))
    image = np.uint8(128 + 400 * ndimage.gaussian_filter(noise, (3, 3, 0)))
    assert edges_module.needs_bands(image)
    banded = [canny(image, sigma=sigma).value for sigma in (1, 2.5)]
    monkeypatch.setattr(edges_module, "needs_bands", lambda _: False)
    for sigma, found in zip((1, 2.5), banded, strict=True):
        whole = canny(np.float32(image), sigma=sigma).value  # another dtype is traced anew
        assert whole.sum() > 1000
        assert (found != whole).sum() <= 2


@pytest.mark.parametrize(
    ("solve", "shape", "message"),
    [
        (canny, (20_000, 20_000), r"pixels.*400,000,000.*268,435,456.*tiles"),
        (jf.voting.lines, (20_000, 20_000), r"pixels.*400,000,000"),
        (
            partial(jf.voting.lines, angles=60_000),
            (4000, 4000),
            r"cells.*268,435,456.*lower `angles`",
        ),
        (partial(jf.voting.circles, method="table"), (2000, 2000), "narrow `radii`"),
        (partial(jf.voting.circles, radii=(5, 1e9)), (16_000, 16_000), "narrow `radii`"),
        (partial(jf.voting.shapes, template=np.eye(30)), (6000, 6000), "shrink the image"),
        (jf.voting.rectangles, (1000, 200_000), "shrink the image"),
        (lambda x: jf.voting.displacement(x, x, max_shift=500), (4000, 4000), "lower `max_shift`"),
    ],
)
def test_what_cannot_fit_is_refused(solve, shape, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(solve, jax.ShapeDtypeStruct(shape, np.uint8))


@pytest.mark.parametrize(
    ("image", "options", "named"),
    [
        (np.zeros(5), {}, "image"),
        (np.zeros(SHAPE), {"sigma": 0}, "sigma"),
        (np.zeros(SHAPE), {"low": 2, "high": 1}, "low"),
    ],
)
def test_bad_arguments_are_named(image, options, named):
    with pytest.raises(ValueError, match=named):
        canny(image, **options)

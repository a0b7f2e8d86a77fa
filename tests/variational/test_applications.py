import jax
import numpy as np
import pytest
import scipy.ndimage

import jaxfit as jf
from jaxfit._image.filters import (
    compute_divergence,
    compute_gradient,
    compute_median,
    get_shifted_views,
)
from jaxfit._image.resampling import sample_image
from jaxfit.variational import bilateral, colorize, optical_flow
from tests.variational import reference


def test_colorize_matches_a_direct_solve_on_part_of_levins_example(data_folder):
    example = np.load(data_folder / "imaging/colorize_levin.npz")
    grey, marked, mask = (example[key][70:190, 90:220] for key in ("grey", "marked", "mask"))
    fit = colorize(grey, marked, mask)
    assert fit.ok
    np.testing.assert_allclose(fit.value, reference.colorized(grey, marked, mask), atol=0.5)


def test_colorize_pins_its_scribbles_in_any_units():
    rng = np.random.default_rng(0)
    grey, colors = rng.integers(0, 256, (2, 3), np.uint8), rng.integers(0, 256, (2, 3, 3), np.uint8)
    mask = np.eye(2, 3, dtype=bool)
    expected = reference.colorized(grey, colors, mask)
    np.testing.assert_allclose(colorize(grey, colors, mask).value, expected, atol=0.05)
    scribbles = np.where(mask[..., None], colors / 255, np.nan)
    np.testing.assert_allclose(
        255 * colorize(grey / 255, scribbles, mask).value, expected, atol=0.05
    )
    assert colorize(grey, colors, mask & False).status == jf.Status.DEGENERATE
    assert colorize(grey, colors, mask | True).ok


def test_bilateral_matches_sparse_matrices_in_any_units():
    rng = np.random.default_rng(0)
    guide = rng.integers(0, 256, (20, 21, 3), np.uint8)
    target, weights = rng.normal(size=(20, 21)), rng.integers(0, 3, (20, 21))
    expected = reference.bilateral(guide, target, weights, 5, 8, 64)
    for unit in (1, 1 / 255):
        options = {"weights": weights, "strength": 5, "luma_scale": 64 * unit}
        fit = bilateral(guide * unit, np.where(weights > 0, target, np.nan), **options)
        np.testing.assert_allclose(fit.value, expected, atol=2e-3)
    np.testing.assert_array_equal(bilateral(guide, 0 * target + 1000.25, **options).value, 1000.25)
    assert (
        bilateral(guide, target, weights=0 * weights, luma_scale=1).status == jf.Status.DEGENERATE
    )


def test_robust_bilateral_keeps_an_edge_and_drops_outliers():
    guide = np.tile(np.arange(12) >= 5, (10, 1))
    outliers = np.random.default_rng(0).uniform(size=guide.shape) < 0.1
    fit = bilateral(guide, 2 * guide + 20 * outliers, loss=jf.losses.GemanMcClure(1.0))
    assert fit.ok
    np.testing.assert_allclose(fit.value, 2 * guide, atol=0.01)


def test_flow_beats_deepflow_on_two_middlebury_pairs(data_folder):
    for name, deepflow in (("rubberwhale", 0.121), ("hydrangea", 0.170)):
        pair = np.load(data_folder / f"imaging/flow_{name}.npz")
        assert (
            reference.endpoint_error(optical_flow(pair["frame0"], pair["frame1"]).value, pair)
            < deepflow
        )


@pytest.mark.parametrize("method", ["tv_l1", "horn_schunck"])
def test_flow_finds_a_shift_and_is_zero_without_one(method):
    y, x = np.indices((10, 10))
    first, second = (
        np.sin(0.6 * (x - u)) + np.cos(0.5 * (y - v)) for u, v in ((0, 0), (0.5, -0.25))
    )
    flow = optical_flow(first, second, method=method).value
    np.testing.assert_allclose(np.median(flow, (0, 1)), [0.5, -0.25], atol=0.05)
    rescaled = optical_flow(100 * first + 7, 100 * second + 7, method=method).value
    np.testing.assert_allclose(rescaled, flow, atol=5e-3)
    np.testing.assert_array_equal(optical_flow(first, first, method=method).value, 0)


def test_grid_operators():
    rng = np.random.default_rng(0)
    u, v = rng.normal(size=(2, 5, 6)).astype("f")
    x, y = rng.uniform(-1, 6, (2, 20)).astype("f")

    @jax.jit
    def apply(u, v, x, y):
        field = compute_gradient(v)
        overlap = sum((a * b).sum() for a, b in zip(compute_gradient(u), field, strict=True))
        balance = overlap + (u * compute_divergence(field)).sum()
        return balance, sample_image(u, x, y), compute_median(*get_shifted_views(u, -1, 2))

    balance, samples, medians = apply(u, v, x, y)
    assert abs(balance) < 1e-4
    np.testing.assert_allclose(
        samples, scipy.ndimage.map_coordinates(u, [y, x], order=1, mode="nearest"), atol=1e-5
    )
    np.testing.assert_array_equal(medians, scipy.ndimage.median_filter(u, (1, 5), mode="nearest"))


IMAGE = np.ones((3, 4))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("frame1", lambda: optical_flow(IMAGE, IMAGE.T)),
        ("method", lambda: optical_flow(IMAGE, IMAGE, method="best")),
        ("scribbles", lambda: colorize(IMAGE, IMAGE, IMAGE)),
        ("target", lambda: bilateral(IMAGE, IMAGE.T)),
        ("loss", lambda: bilateral(IMAGE, IMAGE, loss=jf.losses.Absolute())),
        ("spatial_scale", lambda: bilateral(IMAGE, IMAGE, spatial_scale=0)),
    ],
)
def test_bad_input_names_the_argument(name, call):
    with pytest.raises(ValueError, match=f"`{name}`"):
        call()


def test_bilateral_fills_colours_without_data_from_nearby():
    rng, side = np.random.default_rng(0), np.indices((24, 24))[1] >= 16
    reference = np.where(rng.random(side.shape) < 0.1, rng.uniform(60, 200, side.shape), 255 * side)
    known = (rng.random(side.shape) < 0.3) & (reference % 255 == 0)
    target = np.where(known, 10.0 + 20 * side, np.nan)
    result = jf.variational.bilateral(reference, target, weights=known).check()
    np.testing.assert_allclose(result.value, 10 + 20 * side, atol=0.1)

import jax
import numpy as np
import pytest
from scipy import ndimage

import jaxfit as jf
from jaxfit.voting.correlation import correlate
from tests.voting import scenes

displacement = jf.voting.displacement


def paraboloids(centres, precisions):
    offsets = np.stack(np.mgrid[-2:3, -2:3][::-1], -1) - np.asarray(centres)[:, None, None]
    return -0.5 * np.einsum("nyxi,nij,nyxj->nyx", offsets, precisions, offsets)


@pytest.mark.parametrize("edges", [0, 0.35, 0.7])
@pytest.mark.parametrize("seed", range(2))
def test_the_soft_vote_finds_what_30_percent_agree_on_where_the_median_fails(seed, edges):
    *frames, points, shift = scenes.split_frames(np.random.default_rng(seed), edges)
    soft = displacement(*frames, points=points).check()
    assert np.linalg.norm(soft.value - shift) < 0.25
    assert soft.count >= 30
    assert np.linalg.norm(displacement(*frames, points=points, method="median").value - shift) > 1


def test_gaussian_fusion_weighs_peaks_by_their_inverse_covariances():
    rng = np.random.default_rng(0)
    centres, roots = rng.uniform(0, 0.6, (6, 2)), rng.normal(size=(6, 2, 2))
    precisions = roots @ roots.transpose(0, 2, 1)
    expected = np.linalg.solve(precisions.sum(0), np.einsum("nij,nj->i", precisions, centres))
    found = displacement(paraboloids(centres, precisions), method="gaussian")
    np.testing.assert_allclose(found.value, expected, atol=1e-3)


def test_the_median_is_that_of_the_peaks():
    centres = np.random.default_rng(0).uniform(-1, 1, (6, 2))
    found = displacement(paraboloids(centres, [np.eye(2)] * 6), method="median")
    np.testing.assert_allclose(found.value, np.median(centres, 0), atol=1e-3)


@pytest.mark.parametrize("method", ["soft", "hard"])
def test_no_outlier_counts_for_more_than_one(method):
    scores = paraboloids([[1.2, 0.9]] * 5 + [[-2, -2]], [np.eye(2)] * 5 + [1e6 * np.eye(2)])
    found = displacement(scores, method=method).check()
    np.testing.assert_allclose(found.value, [1.2, 0.9], atol=1e-3)
    np.testing.assert_allclose(np.sum(found.accumulator), 6, rtol=1e-5)
    assert found.count == 5


def test_parallel_edges_leave_the_shift_undetermined():
    for normal in ([1, 0], [0.8, 0.6]):
        ridges = paraboloids([[0.3, 0]] * 6, [np.outer(normal, normal)] * 6)
        assert displacement(ridges).status == jf.Status.DEGENERATE


def test_correlation_and_its_first_two_derivatives_agree_with_plain_sums():
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, side, side, 3)).astype(np.float32) for side in (6, 3)]

    def plain(windows, patches):
        return sum(
            patches[:, i, j, None, None] * windows[:, i : i + 4, j : j + 4]
            for i, j in np.ndindex(3, 3)
        )

    def derivatives(fun):
        gradient = jax.value_and_grad(lambda arrays: (fun(*arrays) ** 2).sum())
        return jax.tree.leaves(jax.jit(lambda x: jax.jvp(gradient, [x], [x]))(arrays))

    for found, expected in zip(derivatives(correlate), derivatives(plain), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-3)


def texture(seed):
    return ndimage.gaussian_filter(np.random.default_rng(seed).random((64, 64)), 1, mode="wrap")


@pytest.mark.parametrize("shift", [(0, 0), (0.5, -0.5), (-3.3, 6.8), (8, -8)])
def test_a_shift_is_found_below_the_pixel_in_any_units_and_brightness(shift):
    moved = ndimage.shift(texture(0), shift[::-1], mode="grid-wrap")
    found = displacement(255 * texture(0), 255 * moved + 20).check()
    np.testing.assert_allclose(found.value, shift, atol=0.06)
    np.testing.assert_allclose(displacement(texture(0), moved).value, found.value, atol=0.01)
    assert found.confidence > 0.8


def test_blank_unrelated_and_far_shifted_frames_are_not_ok():
    found = displacement(np.ones((64, 64)), np.ones((64, 64)))
    assert (found.count, found.status) == (0, jf.Status.DEGENERATE)
    assert np.isnan(found.value).all()
    for other in (*map(texture, range(1, 9)), np.roll(texture(0), 10, 1)):
        assert not displacement(texture(0), other).ok


@pytest.mark.parametrize(
    ("data", "options", "named"),
    [
        ([np.zeros((4, 4, 5))], {}, "odd"),
        ([np.zeros((9, 9))] * 2, {}, "too small"),
        ([np.zeros((64, 64)), np.zeros((64, 63))], {}, "second"),
        ([np.zeros((64, 64))] * 2, {"patch": 4}, "patch"),
        ([np.zeros((64, 64))] * 2, {"points": [1, 2, 3]}, "points"),
        ([np.zeros((4, 5, 5))], {"temperature": 0}, "temperature"),
    ],
)
def test_bad_arguments_are_named(data, options, named):
    with pytest.raises(ValueError, match=named):
        displacement(*data, **options)

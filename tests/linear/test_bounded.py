"""`lstsq` with `bounds`, against SciPy's active-set methods."""

import jax
import numpy as np
import pytest
import scipy.optimize

import jaxfit as jf

ROW_COUNT, COLUMN_COUNT = 24, 8


def compute_cost(A, b, x):
    return 0.5 * np.sum((np.float64(A) @ np.float64(x) - b) ** 2)


def test_t2_spectra_match_nnls():
    """Two peaks in a dictionary of 60 decays, whose condition number is over 1e16."""
    rng = np.random.default_rng(0)
    relaxation_times = np.geomspace(10, 2000, 60)
    A = np.exp(-10 * np.arange(1, 33)[:, None] / relaxation_times).astype(np.float32)
    centers = np.log(rng.uniform([15, 60], [40, 150], (200, 2)))[..., None]
    peaks = np.exp(-0.5 * ((np.log(relaxation_times) - centers) / 0.15) ** 2)
    signals = np.sum(rng.uniform(0.1, 1, (200, 2, 1)) * peaks, 1) @ A.T
    signals += 10 ** rng.uniform(-3, -1, (200, 1)) * rng.normal(size=signals.shape)
    for b in np.float32(signals):
        fit = jax.device_get(jf.linear.lstsq(A, b, bounds=(0, None)).check())
        expected = scipy.optimize.nnls(np.float64(A), np.float64(b))[1]
        assert (fit.value >= 0).all()
        roundoff = 2 * np.finfo(np.float32).eps * np.linalg.norm(b)
        assert np.sqrt(2 * compute_cost(A, b, fit.value)) <= expected + roundoff


def make_problem(seed):
    rng = np.random.default_rng(seed)
    A = rng.normal(size=(ROW_COUNT, COLUMN_COUNT)) + rng.uniform(0, 3)
    b = A @ rng.normal(size=COLUMN_COUNT) + 0.1 * rng.normal(size=ROW_COUNT)
    low = rng.choice([-np.inf, -1e30, -0.5, 0, 0.25], COLUMN_COUNT)
    high = rng.choice([0.5, 1, np.inf], COLUMN_COUNT)
    return A, b, low, high, rng.integers(0, 4, ROW_COUNT), rng


@pytest.mark.parametrize(
    "change", ["none", "column units", "offset", "constant columns", "few rows", "exact"]
)
def test_bounded_lstsq_matches_lsq_linear(change):
    for seed in range(25):
        A, b, low, high, weights, rng = make_problem(seed)
        units = 10 ** rng.uniform(-7, 7, COLUMN_COUNT) if change == "column units" else 1
        if change == "offset":
            A[:, 0], b, high[0] = 1, b + 500, np.inf
        elif change == "constant columns":
            A[:, :3] = [0, 1, 3]
        elif change == "few rows":
            weights[5:], weights[0] = 0, 1
        elif change == "exact":
            b = A @ np.clip(rng.normal(size=COLUMN_COUNT), low, high)
        weighted = A * weights[:, None] ** 0.5, b * weights**0.5
        expected = scipy.optimize.lsq_linear(*weighted, (low, high), method="bvls", tol=1e-14)
        bounds = np.float32(low / units), np.float32(high / units)
        fit = jax.device_get(jf.linear.lstsq(A * units, b, bounds=bounds, weights=weights).check())
        assert ((fit.value >= bounds[0]) & (fit.value <= bounds[1])).all()
        costs = [fit.cost, compute_cost(*weighted, fit.value * units)]
        np.testing.assert_allclose(costs, expected.cost, rtol=1e-3, atol=1e-8)
        if change in ("none", "column units"):
            np.testing.assert_allclose(fit.value * units, expected.x, atol=1e-4)
            is_at_bound = (fit.value == bounds[0]) | (fit.value == bounds[1])
            np.testing.assert_array_equal(is_at_bound, expected.active_mask != 0)
            free = weighted[0][:, ~is_at_bound]
            variance = 2 * expected.cost / (weights.sum() - free.shape[1])
            stderr = np.sqrt(variance * np.diag(np.linalg.inv(free.T @ free)))
            np.testing.assert_allclose((fit.stderr * units)[~is_at_bound], stderr, rtol=1e-3)
            assert fit.rank == free.shape[1]


def test_gradient_follows_active_bound_and_traced_bounds_are_checked():
    A, b = np.array([[1.0, 1], [0, 1], [0, 1]]), np.array([0.0, 2, 4])

    def solve(low):
        fit = jf.linear.lstsq(A, b, bounds=(low, [1, None]))
        return fit.value, fit

    differentiate = jax.jit(jax.jacrev(solve, has_aux=True))
    jacobian, fit = differentiate(0.5)
    np.testing.assert_allclose(fit.value, [0.5, 5.5 / 3], rtol=1e-6)
    np.testing.assert_allclose(jacobian, [1, -1 / 3], rtol=1e-5)
    assert differentiate(2.0)[1].status == jf.Status.INVALID


@pytest.mark.parametrize(
    ("b", "options", "message"),
    [
        ([1, 2], {"bounds": (1, 0)}, "bounds"),
        ([1, 2], {"bounds": (np.nan, None)}, "bounds"),
        ([1, 2], {"bounds": (np.inf, None)}, "bounds"),
        ([1, 2], {"bounds": 0}, "pair"),
        ([1, 2], {"bounds": ([0, 0, 0], None)}, "shape"),
        ([1, 2], {"max_steps": 3}, "max_steps"),
        (np.eye(2), {"bounds": scipy.optimize.Bounds(0, 1)}, "jf.batch"),
    ],
)
def test_lstsq_raises_on_invalid_bounds(b, options, message):
    with pytest.raises(ValueError, match=message):
        jf.linear.lstsq(np.eye(2), b, **options)

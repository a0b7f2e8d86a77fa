"""`approximate` and `robust`."""

import jax
import numpy as np
import pytest
import scipy.optimize

import jaxfit as jf
from tests.linear import reference

SHAPE = 75, 4
CHOICES = [{"norm": 1}, {"norm": np.inf}, {"loss": jf.losses.Huber(1.0)}]


@pytest.mark.parametrize("choice", range(3), ids=["l1", "chebyshev", "huber"])
def test_the_classic_minima(choice, data_folder):
    sets = zip(*reference.padded_regressions(data_folder), reference.MINIMA.values(), strict=True)
    for A, b, live, (_, *minima) in sets:
        fit = jf.linear.approximate(A, b, weights=live, **CHOICES[choice]).check()
        np.testing.assert_allclose(fit.cost, minima[choice], rtol=1e-5)


@pytest.mark.parametrize(
    ("norm", "by_highs"), [(1, reference.least_l1), (np.inf, reference.least_peak)]
)
@pytest.mark.parametrize("seed", range(8))
def test_ties_outliers_and_odd_units_against_highs(norm, by_highs, seed):
    rng = np.random.default_rng(seed)
    A = rng.integers(-2, 3, SHAPE) if seed % 2 else rng.normal(size=SHAPE)
    b = np.round(A.sum(1) + rng.standard_cauchy(len(A)))
    weights = rng.integers(0, 3, len(A))
    weighted = A * weights[:, None], b * weights
    least = np.linalg.norm(weighted[0] @ by_highs(*weighted) - weighted[1], norm)
    units = 10 ** rng.uniform(-8, 8, 4)
    fit = jf.linear.approximate(A * units, b, norm=norm, weights=weights).check()
    reached = np.linalg.norm(weighted[0] @ (fit.value * units) - weighted[1], norm)
    np.testing.assert_allclose([fit.cost, reached], least, rtol=2e-5)
    assert fit.gap <= 1e-5


def test_chebyshev_fits_on_flat_faces_are_certified():
    rng, weights = np.random.default_rng(0), np.ones(SHAPE[0], bool)
    for _ in range(400):
        A = rng.integers(-2, 3, SHAPE)
        b = np.round(A.sum(1) + rng.standard_cauchy(len(A)))
        assert jf.linear.approximate(A, b, norm=np.inf, weights=weights).ok


@pytest.mark.parametrize("choice", CHOICES, ids=["l1", "chebyshev", "huber"])
def test_exact_fits_converge(choice):
    A, live = np.random.default_rng(0).normal(size=SHAPE), np.ones(SHAPE[0], bool)
    for x in np.zeros(4), np.arange(4.0):
        fit = jf.linear.approximate(A, A @ x, weights=live, **choice).check()
        np.testing.assert_allclose(fit.value, x, atol=1e-5)


def test_a_one_norm_penalty_gives_exact_zeros_in_float64(x64):
    for seed in range(4):
        A, b = reference.correlated(np.random.default_rng(seed), 20, 6, support=2)
        strength = np.array([0, 5, 5, 5, 8, 8])
        x = reference.least_l1(np.vstack([A, np.diag(strength)]), np.pad(b, (0, 6)))
        fit = jf.linear.approximate(A, b, norm=1, penalty_norm=1, strength=strength).check()
        np.testing.assert_allclose(fit.value, x, atol=1e-7)
        assert (np.asarray(fit.value) == 0).tolist() == (np.abs(x) < 1e-12).tolist()


def test_two_unsquared_two_norms():
    A, b = reference.correlated(np.random.default_rng(0), 20, 3, support=2)
    corner = np.linalg.norm(A.T @ b) / np.linalg.norm(b)

    def cost(x):
        return np.linalg.norm(A @ x - b) + 0.5 * corner * np.linalg.norm(x)

    least = scipy.optimize.minimize(cost, np.ones(3))
    fit = jf.linear.approximate(A, b, norm=2, strength=0.5 * corner).check()
    np.testing.assert_allclose([fit.cost, cost(np.asarray(fit.value))], least.fun, rtol=1e-5)
    assert not np.any(jf.linear.approximate(A, b, norm=2, strength=1.1 * corner).check().value)


def test_a_loss_that_is_not_convex_ignores_outliers():
    A, b = reference.correlated(np.random.default_rng(0), 20, 3, support=2)
    b[:3] += 100
    start = np.linalg.lstsq(A[3:], b[3:])[0]
    least = scipy.optimize.least_squares(lambda x: A @ x - b, start, loss="cauchy", ftol=1e-14)
    padded_A, padded_b, live = reference.padded(A, b, SHAPE)
    fit = jf.linear.approximate(
        padded_A, padded_b, loss=jf.losses.Cauchy(1.0), weights=live
    ).check()
    np.testing.assert_allclose(fit.value[:3], least.x, atol=1e-4)
    np.testing.assert_allclose(fit.cost, least.cost, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"norm": 3}, {"norm": 1, "loss": jf.losses.Huber()}, {"penalty_norm": 1}, {"strength": -1}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"`{list(options)[-1]}`"):
        jf.linear.approximate(np.eye(2), [1, 2], **options)


def robust(A, b, seed=0):
    A, b, live = reference.padded(A, b, SHAPE)
    return jax.device_get(jf.linear.robust(jax.random.key(seed), A, b, weights=live))


@pytest.mark.parametrize("seed", range(3))
def test_robust_survives_the_leverage_points_of_the_classic_sets(data_folder, seed):
    stars, calls, _, hbk = (
        robust(A[live], b[live], seed)
        for A, b, live in zip(*reference.padded_regressions(data_folder), strict=True)
    )
    np.testing.assert_allclose(stars.value[1], 2.27, atol=0.03)
    assert not stars.inliers[[10, 19, 29, 33]].any()
    np.testing.assert_allclose(calls.value[:2], [-5.2374, 0.11], rtol=0.01)
    assert np.flatnonzero(~hbk.inliers).tolist() == list(range(10))


@pytest.mark.parametrize("noise", [0, 0.1])
def test_robust_finds_its_scale_with_a_third_of_the_rows_wrong(noise):
    rng = np.random.default_rng(0)
    A = rng.normal(size=SHAPE)
    b = A @ [1, 2, 3, 4] + noise * rng.normal(size=len(A))
    A[:25], b[:25] = A[:25] + 20, -50
    fit = robust(A, b)
    assert fit.ok
    np.testing.assert_allclose(fit.value, [1, 2, 3, 4], atol=noise / 2 + 1e-4)
    assert noise <= fit.scale < 3 * noise + 1e-4
    assert np.flatnonzero(~fit.inliers).tolist() == list(range(25))


def test_robust_needs_more_rows_than_columns():
    assert robust(np.eye(4), np.ones(4)).status == jf.Status.DEGENERATE


@pytest.mark.parametrize("kind", ["shifted b", "shifted column", "cluster", "scattered"])
def test_robust_finds_inliers_when_no_sample_is_clean(kind):
    """With 20 columns and 40% outliers, one random sample in 27,000 is clean."""
    for seed in range(5):
        rng = np.random.default_rng(seed)
        A, expected = np.c_[np.ones(200), rng.normal(size=(200, 19))], rng.normal(size=20)
        expected[1] = 1
        b = A @ expected + 0.1 * rng.normal(size=200)
        if kind == "shifted b":
            b[:80] += 10
        elif kind == "shifted column":
            A[:80, 1] += 10
        elif kind == "cluster":
            A[:80, 1:], b[:80] = A[:80, 1:] + 5, rng.normal(-20, 1, 80)
        else:
            A[:80, 1:], b[:80] = 10 * A[:80, 1:], rng.normal(0, 10, 80)
        fit = jf.linear.robust(jax.random.key(seed), A, b, samples=20).check()
        np.testing.assert_allclose(fit.value, expected, atol=0.1)


def fit_by_name(name, A, b):
    if name == "robust":
        return robust(A, b)
    options = {"l1": CHOICES[0], "huber": CHOICES[2], "cauchy": {"loss": jf.losses.Cauchy(1.0)}}
    return jf.linear.approximate(A, b, weights=np.ones(len(A), bool), **options[name])


def make_regression(seed):
    """The last column is the indicator of the first 10 rows."""
    rng = np.random.default_rng(seed)
    A = np.c_[np.ones(SHAPE[0]), rng.normal(size=(SHAPE[0], 2)), np.arange(SHAPE[0]) < 10]
    return A, A @ [1, 2, 3, 4] + 0.3 * rng.normal(size=len(A)), rng


SENTINELS = [2.0**32 - 1, 1e20, 9.97e36, -3.4e38]


@pytest.mark.parametrize("name", ["l1", "huber", "cauchy", "robust"])
def test_size_of_outlier_in_b_does_not_change_fit(name):
    for seed, sentinel in enumerate(2 * SENTINELS):
        A, b, rng = make_regression(seed)
        is_outlier = np.arange(len(b)) == rng.integers(10, len(b))
        moderate = np.where(is_outlier, 1e3 * np.sign(sentinel), b)
        if name == "l1":
            expected = reference.least_l1(A, moderate)
        elif name == "robust":
            expected = robust(A, moderate).value
        else:
            expected = scipy.optimize.least_squares(
                lambda x, A, b: A @ x - b, [1, 2, 3, 4], loss=name, ftol=None, args=(A, moderate)
            ).x
        fit = fit_by_name(name, A, np.where(is_outlier, sentinel, b)).check()
        # The indicator's coefficient is a median of an even number of rows, so it is not unique.
        np.testing.assert_allclose(fit.value[:3], expected[:3], atol=2e-3)
        if name != "robust":
            r = np.abs(A @ np.asarray(fit.value) - np.where(is_outlier, sentinel, b))
            losses = np.log1p(r * r) / 2 if name == "cauchy" else r
            np.testing.assert_allclose(fit.cost, losses.sum(), rtol=1e-4)


@pytest.mark.parametrize("name", ["l1", "cauchy", "robust"])
def test_row_of_sentinels_is_ignored_or_reported(name):
    for seed, sentinel in enumerate(SENTINELS[:3]):
        A, b, _ = make_regression(seed)
        A[20], b[20] = sentinel, sentinel
        fit = fit_by_name(name, A, b)
        assert fit.status == (jf.Status.DEGENERATE if name == "l1" else jf.Status.CONVERGED)
        if fit.ok:
            np.testing.assert_allclose(fit.value, [1, 2, 3, 4], atol=0.35)


@pytest.mark.parametrize("name", ["l1", "huber"])
@pytest.mark.parametrize("coefficient", [1e8, 1e30])
def test_large_coefficient_does_not_hide_small_ones(name, coefficient):
    A, b, _ = make_regression(0)
    A[:10, :3] = 0
    expected = fit_by_name(name, A, b).check().value
    fit = fit_by_name(name, A, b + coefficient * A[:, 3]).check()
    np.testing.assert_allclose(fit.value[3], coefficient, rtol=1e-6)
    np.testing.assert_allclose(fit.value[:3], expected[:3], atol=1e-3)


@pytest.mark.parametrize("name", ["l1", "huber", "cauchy", "robust"])
@pytest.mark.parametrize("change", ["column units", "offset", "constant column"])
def test_fitted_values_are_equivariant(name, change):
    for seed in range(4):
        A, b, rng = make_regression(seed)
        A[:, 3] = rng.normal(size=len(A)) * (change != "constant column")
        b[rng.choice(len(b), 5)] += 30
        expected, offset = A @ fit_by_name(name, A, b).check().value, 0
        if change == "column units":
            A *= 10 ** rng.uniform(-12, 12, 4)
        elif change == "offset":
            offset = 1e3
        else:
            A[:, 3] = 7
        actual = A @ np.asarray(fit_by_name(name, A, b + offset).check().value, float)
        np.testing.assert_allclose(actual - offset, expected, atol=0.01)

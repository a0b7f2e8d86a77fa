"""`ok` means a minimum, despite mixed magnitudes, extreme rows, saddles and singular Jacobians."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxfit as jf
from tests.nonlinear import mgh

pytestmark = [pytest.mark.slow, pytest.mark.unoptimized]

X = np.linspace(0, 10, 64, dtype=np.float32)
SENTINELS = 65535, 2.0**32 - 1, -1e20, 9.97e36


def evaluate_line(x, slope, intercept):
    return slope * x + intercept


def evaluate_peak(x, height, center, width, xp=jnp):
    return height * xp.exp(-0.5 * ((x - center) / width) ** 2)


def evaluate_decay(x, height, rate):
    return height * jnp.exp(-rate * x)


def make_narrow_peak(rng, center):
    """Samples of a peak that is about 30 float32 spacings wide, a start, and the exact fit."""
    spacing = np.spacing(np.float32(center))
    offsets = np.arange(-160, 161) * spacing.astype(float)
    y = evaluate_peak(offsets, 1, 0.4 * spacing, 30 * spacing, np) + rng.normal(0, 0.002, 321)
    exact = scipy.optimize.curve_fit(
        lambda x, *p: evaluate_peak(x, *p, np), offsets / spacing, y, [1, 0, 30]
    )[0]
    start = np.float32([1, center + 8 * spacing, 33 * spacing])
    return np.float32(center + offsets), np.float32(y), start, (exact[0], exact[2] * spacing)


@pytest.mark.parametrize("center", [1501, 6563, 3e6])
def test_a_centers_roundoff_does_not_stop_the_other_parameters(center):
    x, y, start, expected = make_narrow_peak(np.random.default_rng(center == 1501), center)
    fit = jf.curve_fit(evaluate_peak, x, y, start).check()
    np.testing.assert_allclose(fit.value[::2], expected, rtol=1e-3)
    term = jf.Residuals(lambda p, x, y: evaluate_peak(x, *p) - y, ["p"], args=(x, y))
    sparse = jf.sparse_least_squares(term, {"p": start}).check()
    np.testing.assert_allclose(sparse.value["p"][::2], expected, rtol=1e-3)


@pytest.mark.parametrize("large", [1e4, 1e7, -1e12])
@pytest.mark.parametrize("spread", [0, 0.5])
def test_a_large_parameter_or_residual_does_not_stop_a_small_one(large, spread):
    def compute_residuals(p, targets):
        return jnp.append(p[0] - targets, jnp.exp(p[1]) - 3)

    targets = np.float32(large * np.array([1 - spread, 1 + spread]))
    fit = jf.least_squares(compute_residuals, [0.9 * large, 3.0], args=(targets,)).check()
    np.testing.assert_allclose(fit.value, [large, np.log(3)], rtol=0.02 if spread else 1e-4)


@pytest.mark.parametrize("unit", [1e-12, 1e-25, 1e-31])
def test_tiny_data_is_fitted_from_the_default_start(unit):
    y = 2 * X + 1 + np.random.default_rng(0).normal(0, 0.01, 64)
    expected, covariance = np.polyfit(X, y, 1, cov=True)
    fit = jf.curve_fit(evaluate_line, X, np.float32(unit * y)).check()
    np.testing.assert_allclose(np.float64(fit.value) / unit, expected, rtol=1e-4)
    np.testing.assert_allclose(np.float64(fit.stderr) / unit, np.diag(covariance) ** 0.5, rtol=1e-2)
    assert np.isnan(fit.covariance).all() if unit < 1e-20 else (fit.covariance != 0).all()


LOSSES = {
    "huber": jf.losses.Huber(0.1),
    "cauchy": jf.losses.Cauchy(0.1),
    "l1": jf.losses.Absolute(),
}
COSTS = {"huber": lambda r: 0.1 * r, "cauchy": lambda r: 0.01 * np.log(10 * r), "l1": lambda r: r}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("sentinel", SENTINELS)
def test_an_extreme_row_counts_as_an_ordinary_outlier(name, sentinel):
    rng = np.random.default_rng(SENTINELS.index(sentinel))
    y, rows = np.float32(3 * np.exp(-0.4 * X) + rng.normal(0, 0.05, 64)), rng.permutation(64)[:3]

    def fit_with_outliers(value):
        y[rows] = value
        return jf.curve_fit(evaluate_decay, X, y, [1.0, 1.0], loss=LOSSES[name]).check()

    actual, expected = fit_with_outliers(sentinel), fit_with_outliers(np.sign(sentinel) * 30)
    assert (np.abs(actual.value - expected.value) < 0.2 * expected.stderr).all()
    np.testing.assert_allclose(actual.value, [3, 0.4], rtol=0.05)
    np.testing.assert_allclose(actual.stderr, expected.stderr, rtol=0.3)
    extra_cost = 3 * (COSTS[name](abs(sentinel)) - COSTS[name](30))
    np.testing.assert_allclose(actual.cost, expected.cost + extra_cost, rtol=0.02)


def test_many_fill_values_with_a_small_sigma_and_a_start_at_zero():
    x, rng = np.linspace(0, 10, 200), np.random.default_rng(0)
    y = evaluate_peak(x, 5, 4, 0.8, np) + 1 + rng.normal(0, 0.05, 200)
    y[rng.permutation(200)[:20]] = SENTINELS[-1]
    fit = jf.curve_fit(
        lambda x, floor, *p: evaluate_peak(x, *p) + floor,
        x,
        y,
        [0, 2, 3.5, 1],
        sigma=0.01,
        loss=LOSSES["l1"],
    )
    np.testing.assert_allclose(fit.check().value, [1, 5, 4, 0.8], atol=0.05)


@pytest.mark.parametrize("name", ["huber", "l1"])
@pytest.mark.parametrize("sentinel", SENTINELS)
def test_sparse_least_squares_is_robust_to_an_extreme_row(name, sentinel):
    y = np.float32(2 * X + 1 + np.random.default_rng(0).normal(0, 0.05, 64))
    y[20] = sentinel
    term = jf.Residuals(
        lambda p, x, y: evaluate_line(x, *p) - y, ["p"], args=(X, y), loss=LOSSES[name]
    )
    fit = jf.sparse_least_squares(term, {"p": np.ones(2, np.float32)}).check()
    np.testing.assert_allclose(fit.value["p"], [2, 1], atol=0.04)


def test_a_squared_parameter_leaves_its_bound_only_if_the_cost_falls():
    def model(x, a, b):
        return jnp.sqrt((a * x) ** 2 + b**2 + 1)

    for offset, expected in [(10, 3), (0.5, 0)]:
        fit = jf.curve_fit(model, X, np.sqrt(X**2 + offset), [1.0, 0.0], bounds=(0, np.inf)).check()
        np.testing.assert_allclose(fit.value, [1, expected], atol=0.01)


def test_a_start_between_symmetric_minima_reaches_one_or_in_a_scan_is_not_ok():
    x = X - 5
    y = evaluate_peak(x, 1, 2, 0.7, np) + evaluate_peak(x, 1, -2, 0.7, np)
    y = (y + y[::-1]) / 2

    def model(x, height, center):
        return evaluate_peak(x, height, center, 0.7)

    fit = jf.curve_fit(model, x, y, [1.0, 0.0]).check()
    np.testing.assert_allclose(np.abs(fit.value), [1, 2], atol=0.01)
    scanned = jf.curve_fit(model, x, y, [1.0, 0.0], scan=True, max_steps=5)
    assert not scanned.ok


def test_a_robust_fit_leaves_the_maximum_between_two_clusters():
    points = np.repeat([-3.0, 3.0], 10)
    fit = jf.least_squares(lambda c, p: c - p, 0.0, args=(points,), loss=jf.losses.Cauchy(0.1))
    np.testing.assert_allclose(abs(fit.check().value), 3, atol=0.01)


@pytest.mark.parametrize("name", ["wood", "jennrich_sampson", "brown_dennis", "powell_singular"])
def test_saddles_singular_jacobians_and_large_residuals_are_solved(name):
    problem = mgh.PROBLEMS[name]
    fit = jf.least_squares(problem.residual, problem.start).check()
    assert problem.is_published_minimum(2 * fit.cost, 1e-8)


def test_many_parameters_leave_a_saddle_point():
    fit = jf.least_squares(lambda p: jnp.append(p * p - 1, 0.1 * p), np.zeros(14)).check()
    np.testing.assert_allclose(np.abs(fit.value), 0.995**0.5, rtol=1e-3)


def test_too_many_parameters_raise_before_anything_is_compiled():
    with pytest.raises(ValueError, match="10000 parameters"):
        jf.least_squares(lambda p: p, np.ones(30_000))


def test_bounded_biexponential_fits_at_scipys_cost_are_not_stalled(x64):
    """The IVIM model of diffusion MRI, whose Jacobian is singular where the two rates meet."""

    def model(b, signal, fraction, fast, slow, xp=jnp):
        return signal * (fraction * xp.exp(-b * fast) + (1 - fraction) * xp.exp(-b * slow))

    rng, b = np.random.default_rng(0), np.array([0, 10, 20, 40, 80, 120, 200, 400, 600, 800.0])
    truth = rng.uniform([0.9, 0.02, 0.01, 5e-4], [1.1, 0.3, 0.05, 2e-3], (200, 4))
    ys = model(b, *truth.T[..., None], np) + rng.normal(0, 0.05, (200, 10))
    start, bounds = np.array([1, 0.1, 0.02, 1e-3]), ([0, 0, 0, 0], [2, 1, 0.3, 0.005])
    fits = jax.device_get(jf.batch(lambda y: jf.curve_fit(model, b, y, start, bounds=bounds))(ys))
    is_stalled = fits.status == jf.Status.STALLED
    assert is_stalled.mean() <= 0.01
    for y, value, cost in zip(
        ys[fits.ok][:40], fits.value[fits.ok], fits.cost[fits.ok], strict=False
    ):
        polished = scipy.optimize.least_squares(
            lambda p, y=y: model(b, *p, np) - y, value, bounds=bounds, x_scale=start
        )
        assert cost <= polished.cost * (1 + 1e-4)

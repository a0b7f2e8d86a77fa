"""`regressions`, `lines` and `em`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

import jaxfit as jf
from jaxfit.mixture import Lines, Regressions, em, lines, regressions
from tests.mixture import scenes

KEY = jax.random.key(0)
pytestmark = pytest.mark.xdist_group("mixture families")


def four_lines(points, key=KEY):
    return lines(key, points, components=4)


def test_four_crossing_lines_in_clutter():
    made = [scenes.crossing_lines(np.random.default_rng(k)) for k in range(20)]
    fits = [four_lines(scene[0], jax.random.key(k)) for k, scene in enumerate(made)]
    found = (f.ok and scenes.all_found(f.value, *s[1:]) for f, s in zip(fits, made, strict=True))
    assert sum(found) >= 19


def test_each_line_is_the_principal_axis_of_its_share():
    points = scenes.crossing_lines(np.random.default_rng(0))[0]
    fit = four_lines(points)
    value = jax.device_get(fit.value)
    logs = np.log(value.weights) + norm.logpdf(
        points @ value.normals.T, value.offsets, value.scales
    )
    clutter = value.outlier_weight / np.ptp(points, axis=0).max()
    density = np.logaddexp(logsumexp(logs, 1), np.log(clutter))
    np.testing.assert_allclose(value.log_prob(points), density, atol=1e-3)
    np.testing.assert_allclose(fit.log_likelihood, density.sum(), rtol=1e-4)
    for k, shares in enumerate(np.exp(logs.T - density)):
        variances, axes = np.linalg.eigh(np.cov(points.T, aweights=shares, ddof=0))
        assert abs(axes[:, 1] @ value.normals[k]) < 1e-3
        np.testing.assert_allclose(value.scales[k] ** 2, variances[0], rtol=0.01)


@pytest.mark.parametrize(("unit", "offset"), [(1e-18, 0), (1e18, 0), (1, 500)])
def test_lines_in_any_units(unit, offset):
    points = scenes.crossing_lines(np.random.default_rng(0))[0]
    plain, moved = four_lines(points), four_lines(unit * points + offset).check()
    assert np.mean(moved.labels == plain.labels) > 0.99
    np.testing.assert_allclose(moved.value.scales / unit, plain.value.scales, rtol=0.01)


def test_exact_lines_are_ok_and_a_point_is_not():
    along = np.arange(125.0)[:, None]
    points = np.concatenate(
        [along * way + 7 * way[::-1] for way in np.array([[1, 0], [0, 1], [1, 2], [3, -1]])]
    )
    exact = four_lines(points).check()
    assert exact.flat.all()
    assert (exact.value.scales < 1e-3).all()
    assert four_lines(np.tile(along, (4, 1)) * [1, 2]).status == jf.Status.DEGENERATE
    assert four_lines(np.ones((500, 2))).status == jf.Status.DEGENERATE


def test_annealing_pulls_in_far_lines_of_known_scale():
    points, normals, offsets = scenes.crossing_lines(np.random.default_rng(0))
    init = Lines(np.full(4, 0.25), normals, offsets + 0.2, np.full(4, 0.02))
    options = {"components": 4, "init": init, "scale": 0.02, "recoveries": 0}
    assert not scenes.all_found(lines(KEY, points, **options).value, normals, offsets)
    annealed = lines(KEY, points, anneal=0.1, **options).check()
    assert scenes.all_found(annealed.value, normals, offsets)
    np.testing.assert_allclose(annealed.value.scales, 0.02, rtol=1e-5)


def two_laws(rows=1500):
    """Five columns, one of them years, which makes the design ill-conditioned."""
    rng = np.random.default_rng(0)
    A = np.c_[rng.integers(2000, 2025, rows), rng.normal(size=(rows, 4))]
    coefficients, which = rng.normal(size=(2, 5)), (np.arange(rows) % 3 == 0).astype(int)
    b = np.sum((A - [2012, 0, 0, 0, 0]) * coefficients[which], 1)
    return A, b + np.array([0.1, 0.3])[which] * rng.normal(size=rows), coefficients


def test_each_regression_is_the_least_squares_fit_of_its_share():
    A, b, coefficients = two_laws()
    solve = lambda A, b: regressions(KEY, A, b, components=2, intercept=True)  # noqa: E731
    fit = solve(A, b).check()
    value = jax.device_get(fit.value)
    np.testing.assert_allclose(value.coefficients, coefficients, atol=0.05)
    np.testing.assert_allclose(value.scales, [0.1, 0.3], rtol=0.1)
    for k, root in enumerate(np.sqrt(np.asarray(value.responsibilities(A, b)).T)):
        solution = np.linalg.lstsq(np.c_[A, np.ones(len(b))] * root[:, None], b * root)[0]
        np.testing.assert_allclose(value.coefficients[k], solution[:5], atol=1e-3)
        np.testing.assert_allclose(value.intercepts[k], solution[5], rtol=1e-3)
    assert fit.parameters == 15
    assert jf.selection.bic(solve, A, b).value == fit.bic
    assert solve(A[:, [0, 1, 2, 3, 3]], b).status == jf.Status.DEGENERATE


def test_regressions_from_a_start_with_one_scale_and_outliers():
    rng = np.random.default_rng(0)
    x = rng.uniform(10, 20, 300)
    y = np.r_[2 * x[:120] - 20, 40 - x[120:240], rng.uniform(-10, 50, 60)] + rng.normal(size=300)
    init = Regressions([0.5, 0.5], [[-0.8], [1.8]], [37, -17], [2, 2])
    options = {"intercept": True, "shared_scale": True, "outliers": True, "init": init}
    value = regressions(KEY, x[:, None], y, components=2, **options).check().value
    np.testing.assert_allclose(value.coefficients.ravel(), [-1, 2], atol=0.1)
    np.testing.assert_allclose(value.scales, np.full(2, value.scales[0]))
    np.testing.assert_allclose([value.scales[0], 5 * value.outlier_weight], 1, atol=0.2)


def normal_density(component, data):
    return jax.scipy.stats.norm.logpdf(data["x"], component["mean"], component["deviation"])


def normal_fit(data, weights):
    mean = jnp.sum(weights * data["x"])
    return {"mean": mean, "deviation": jnp.sqrt(jnp.sum(weights * (data["x"] - mean) ** 2))}


def values():
    rng = np.random.default_rng(0)
    return np.r_[rng.normal(0, 1, 150), rng.normal(6, 0.5, 100), rng.normal(12, 2, 50)]


def test_a_users_family_reaches_a_fixed_point_of_its_own_fit():
    x = values()
    for k in range(10):
        fit = em(jax.random.key(k), normal_density, normal_fit, {"x": x}, components=3).check()
        np.testing.assert_allclose(fit.value.components["mean"], [0, 6, 12], atol=0.5)
    parts = jax.device_get(fit.value.components)
    logs = np.log(fit.value.weights) + norm.logpdf(x[:, None], parts["mean"], parts["deviation"])
    shares = np.exp(logs - logsumexp(logs, 1, keepdims=True))
    np.testing.assert_allclose(fit.responsibilities, shares, atol=1e-4)
    np.testing.assert_allclose(parts["mean"], x @ shares / shares.sum(0), atol=0.01)
    constant = em(KEY, normal_density, normal_fit, {"x": 0 * x}, components=3)
    assert constant.status == jf.Status.DEGENERATE


def test_a_users_family_recovers_anneals_and_sets_outliers_aside():
    x, init = values(), {"mean": [0, 8, 500], "deviation": [1, 1, 1]}
    x[:3] = 80, -60, 90

    def solve(**options):
        family = normal_density, normal_fit
        return em(KEY, *family, {"x": x}, components=3, init=init, outliers=1 / 150, **options)

    assert solve(recoveries=0).status == jf.Status.DEGENERATE
    for fit in (solve().check(), solve(anneal=1.5).check()):
        np.testing.assert_allclose(np.sort(fit.value.components["mean"]), [0, 6, 12], atol=0.6)
        assert fit.labels[:3].tolist() == [-1] * 3


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: lines(KEY, np.zeros((9, 3)), components=2), "points"),
        (lambda: lines(KEY, np.zeros((9, 2)), components=2, scale=0), "scale"),
        (lambda: lines(KEY, np.zeros((9, 2)), components=2, init=[1, 2]), "init"),
        (lambda: regressions(KEY, np.zeros(9), np.zeros(9), components=2), "`A`"),
        (lambda: em(KEY, lambda c, x: c, lambda x, w: x[0], [1, 2], components=2), "log_density"),
        (lambda: em(KEY, np.add, np.add, ([1, 2], [3]), components=2), "data"),
        (lambda: em(KEY, np.add, np.add, [1, 2], components=2, outliers=True), "outliers"),
        (lambda: em(KEY, np.add, np.add, np.zeros(1 << 20, "f4"), components=999), "limit"),
    ],
)
def test_wrong_arguments_are_named(call, name):
    with pytest.raises((TypeError, ValueError), match=name):
        call()


@pytest.mark.parametrize("options", [{"components": 10**5}, {"components": 2, "restarts": 10**9}])
def test_too_many_components_or_restarts_are_refused(options):
    with pytest.raises(ValueError, match=r"above the limit of .* Use fewer components or restarts"):
        jf.mixture.lines(jax.random.key(0), np.ones((9, 2)), **options)

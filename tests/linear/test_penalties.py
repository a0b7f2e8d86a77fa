"""`ridge`, `lasso`, `elastic_net` and `lasso_path`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfit as jf
from tests.linear import reference


def test_ridge_with_an_operator_an_intercept_and_weights():
    rng = np.random.default_rng(0)
    A, b, weights = rng.normal(size=(12, 4)) + 3, rng.normal(size=(12, 2)), rng.uniform(size=12)
    differences, strength = np.diff(np.eye(4), axis=0), np.array([1, 0, 5])
    fit = jf.linear.ridge(
        A, b, strength=strength, operator=differences, intercept=True, weights=weights
    )
    X, L = np.c_[A, np.ones(12)], np.c_[differences, np.zeros(3)]
    solver = np.linalg.solve(X.T * weights @ X + L.T * strength @ L, X.T * weights)
    x = solver @ b
    np.testing.assert_allclose(np.vstack([fit.value, fit.intercept]), x, atol=1e-4)
    np.testing.assert_allclose(fit.leverage, np.diag(X @ solver), atol=1e-5)
    cost = 0.5 * np.sum(weights @ (X @ x - b) ** 2 + strength @ (L @ x) ** 2)
    np.testing.assert_allclose(fit.cost, cost, rtol=1e-5)


def test_wide_ridge_with_and_without_free_columns():
    A, b = reference.correlated(np.random.default_rng(0), 10, 200)
    for free in (0, 3):
        strength = np.r_[np.zeros(free), np.linspace(1, 50, 200 - free)]
        solver = np.linalg.solve(A.T @ A + np.diag(strength), A.T)
        fit = jf.linear.ridge(A, b, strength=strength).check()
        np.testing.assert_allclose(fit.value, solver @ b, atol=1e-4 * np.abs(solver @ b).max())
        np.testing.assert_allclose(fit.leverage, np.diag(A @ solver), atol=1e-4)


def by_trying_every_sign(A, b, l1, l2):
    def candidate(signs):
        x, free = np.zeros(len(signs)), signs != 0
        gram = (A.T @ A + np.diag(l2))[np.ix_(free, free)]
        x[free] = np.linalg.lstsq(gram, (A.T @ b - l1 * signs)[free])[0]
        return 0.5 * np.sum((A @ x - b) ** 2) + l1 @ np.abs(x) + 0.5 * l2 @ x**2, x

    every = np.array(list(itertools.product((0, -1, 1), repeat=A.shape[1])))
    return min(map(candidate, every), key=lambda pair: pair[0])


@pytest.mark.parametrize("seed", range(10))
def test_elastic_net_against_brute_force(seed):
    rng = np.random.default_rng(seed)
    A, b = reference.correlated(rng, 12, 4, correlation=0.95, support=2)
    units, weights = 10 ** rng.uniform(-2, 2, 4), rng.integers(0, 3, 12)
    A, ratio = (A + 2) * units, (1, 1, 0.5, 0.9, 0)[seed % 5]
    strength = rng.uniform(0, 2, 4) * units * (rng.uniform(size=4) > 0.2)
    fit = jf.linear.elastic_net(
        A, b, strength=strength, l1_ratio=ratio, intercept=True, weights=weights
    ).check()
    X, y = np.repeat(A, weights, 0), np.repeat(b, weights)
    cost, x = by_trying_every_sign(
        X - X.mean(0), y - y.mean(), ratio * strength, (1 - ratio) * strength
    )
    assert (np.asarray(fit.value) == 0).tolist() == (x == 0).tolist()
    np.testing.assert_allclose(fit.value * units, x * units, atol=1e-3)
    np.testing.assert_allclose(fit.intercept, y.mean() - X.mean(0) @ x, atol=2e-3)
    np.testing.assert_allclose(fit.cost, cost, rtol=1e-4)


def test_a_strength_a_column():
    fit = jf.linear.lasso(np.eye(2), [1, 2], strength=[0, 20]).check()
    np.testing.assert_allclose(fit.value, [1, 0], rtol=1e-6)


@pytest.mark.parametrize("shape", [(60, 20), (20, 100)], ids=["tall", "wide"])
def test_every_point_of_a_path_has_a_small_gap(shape):
    for seed, correlation in enumerate([0, 0.7, 0.99]):
        A, b = reference.correlated(np.random.default_rng(seed), *shape, correlation, support=5)
        A[:, 1], A[:, 2] = A[:, 0], 0
        path = jax.device_get(jf.linear.lasso_path(A, b).check())
        points = zip(path.value, path.strengths, strict=True)
        gaps, costs = np.array([reference.lasso_gap(A, b, *point) for point in points]).T
        assert (gaps < 3e-4 * costs).all()
        np.testing.assert_allclose(path.costs, costs, rtol=1e-4)
        assert not path.value[0].any()
        assert path.value[1].any()


@pytest.mark.parametrize("shape", [(70, 50), (20, 60)], ids=["tall", "wide"])
def test_the_gradient_of_a_path_solves_on_each_support(shape):
    A, b = reference.correlated(np.random.default_rng(0), *shape, support=5)

    def summed(b, strengths):
        path = jf.linear.lasso_path(A, b, strengths=strengths).value
        return path.sum(), path

    gradients, path = jax.jit(jax.grad(summed, (0, 1), has_aux=True))(b, np.array([20.0, 8, 2]))
    by_b, by_strength = 0, []
    for x in np.asarray(path):
        used = A[:, x != 0]
        response = np.linalg.solve(used.T @ used, np.ones(used.shape[1]))
        by_b += used @ response
        by_strength.append(-response @ np.sign(x[x != 0]))
    np.testing.assert_allclose(gradients[0], by_b, atol=1e-4)
    np.testing.assert_allclose(gradients[1], by_strength, atol=1e-4)


def test_a_support_that_outgrows_every_working_set():
    A, b = reference.correlated(np.random.default_rng(0), 10, 1024)
    fit = jf.linear.elastic_net(A, b, strength=2, l1_ratio=0.005).check()
    x = np.asarray(fit.value, float)
    assert np.count_nonzero(x) > 256
    residual = b - A @ x
    excess = np.maximum(np.abs(A.T @ residual) - 0.01, 0)
    bound = residual @ (b - 0.5 * residual) - 0.5 * excess @ excess / 1.99
    np.testing.assert_allclose(fit.cost, bound, rtol=1e-4)


@pytest.mark.parametrize("solver", [jf.linear.ridge, jf.linear.lasso])
def test_descent_on_the_strength_finds_the_minimum_of_a_grid(solver):
    A, b = reference.correlated(np.random.default_rng(1), 212, 8, support=2)

    @jax.jit
    @jax.value_and_grad
    def error(log_strength):
        x = solver(A[:12], b[:12], strength=jnp.exp(log_strength)).value
        return jnp.mean(jnp.square(A[12:] @ x - b[12:]))

    def value(at):
        return float(error(np.float32(at))[0])

    optimizer, at = optax.adam(optax.cosine_decay_schedule(0.3, 100)), np.float32(-2)
    np.testing.assert_allclose(error(at)[1], (value(at + 0.01) - value(at - 0.01)) / 0.02, 1e-2)
    state, update = jax.jit(optimizer.init)(at), jax.jit(optimizer.update)
    for _ in range(100):
        move, state = update(error(at)[1], state)
        at += np.float32(move)
    grid = [value(point) for point in np.linspace(-4, 4, 200)]
    assert 0 < np.argmin(grid) < 199
    assert value(at) < 1.001 * min(grid)


@pytest.mark.parametrize(
    ("solver", "options"),
    [
        (jf.linear.ridge, {"strength": -1}),
        (jf.linear.ridge, {"strength": 1, "operator": np.ones((2, 3))}),
        (jf.linear.lasso, {"strength": [1, 2, 3]}),
        (jf.linear.lasso, {"strength": np.nan}),
        (jf.linear.elastic_net, {"strength": 1, "l1_ratio": 2}),
        (jf.linear.lasso_path, {"strengths": 1}),
        (jf.linear.lasso_path, {"strengths": [1, -1]}),
    ],
)
def test_a_bad_option_is_named(solver, options):
    with pytest.raises(ValueError, match=f"`{list(options)[-1]}`"):
        solver(np.eye(2), [1, 2], **options)


@pytest.mark.parametrize("offset", [0, 10, 100, 1000, 5000])
def test_a_lasso_that_rounding_defeats_is_not_ok(offset):
    rng = np.random.default_rng(offset)
    A = np.float32(rng.normal(size=(20, 3)) + offset)
    b = np.float32((A - offset) @ [2, -1, -1] + 0.3 * rng.normal(size=20))

    def cost(x):
        return 0.5 * np.sum((np.float64(A) @ x - b) ** 2) + 0.01 * np.abs(x).sum()

    exact = np.linalg.lstsq(np.float64(A), b)[0]
    result = jf.linear.lasso(A, b, strength=0.01)
    assert result.ok or (offset >= 100 and result.status == jf.Status.STALLED)
    assert not result.ok or cost(np.float64(result.value)) < 1.002 * cost(exact)

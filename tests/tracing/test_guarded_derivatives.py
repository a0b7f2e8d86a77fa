"""Derivatives of finite functions where JAX's own are NaN, against finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxfit._tracing.singularities import find_singularities
from jaxfit._tracing.trace_cache import trace_user_function
from jaxfit._tracing.user_program import allow_masked_rows

X = np.array([0, 0.5, 1, 2, 4], np.float32)
# With a slope of 2, `exp` overflows float32 in the first row, and its tangent in the next two.
STEEP_X = np.array([-60, -43.3, -42, 0, 2], np.float32)
START = np.array([2, 0.7], np.float32)


def integrate_outflow(xp, x, p):
    def advance(level, _):
        return level + 0.1 * (p[0] * x - level ** p[1] * 0.1), None

    if xp is jnp:
        return lax.scan(advance, jnp.zeros_like(x), length=3)[0]
    return advance(advance(advance(np.zeros_like(x), None)[0], None)[0], None)[0]


def select_root(xp, x, p):
    if xp is jnp:
        return lax.cond(p[0] > 0, lambda: jnp.sqrt(p[0] * x) * p[1], lambda: x)
    return np.sqrt(p[0] * x) * p[1]


MODELS = {
    "square_root": (X, lambda xp, x, p: xp.sqrt(p[0] * x * p[1])),
    "stretched_exponential": (X, lambda xp, x, p: xp.exp(-((x / p[0]) ** p[1]))),
    "hill": (X, lambda xp, x, p: 1 / (1 + (x / p[0]) ** p[1])),
    "hill_reciprocal": (X, lambda xp, x, p: 1 / (1 + (p[0] / x) ** p[1])),
    "hill_negative_exponent": (X, lambda xp, x, p: 1 / (1 + (x / p[0]) ** -p[1])),
    "hill_log_dose": (X, lambda xp, x, p: 1 / (1 + 10 ** ((p[0] - xp.log10(x)) * p[1]))),
    "arrhenius": (X, lambda xp, x, p: p[0] * xp.exp(-p[1] / x)),
    "logistic": (STEEP_X, lambda xp, x, p: 1 / (1 + 3 * xp.exp(-p[0] * (x - p[1])))),
    "fermi": (STEEP_X, lambda xp, x, p: p[0] / (1 + xp.exp((p[0] - x) / p[1]))),
    "richards": (STEEP_X, lambda xp, x, p: 1 / (1 + xp.exp(-p[0] * x)) ** p[1]),
    "norm": (X, lambda xp, x, p: xp.linalg.norm(x[:, None] * p, axis=1)),
    "arccos": (X, lambda xp, x, p: xp.arccos(1 - 0.1 * p[0] * p[1] * x)),
    "threshold": (X, lambda xp, x, p: p[0] * xp.sqrt(xp.maximum(x - p[1], 0))),
    "unselected_branch": (X, lambda xp, x, p: xp.where(x > 0, xp.sin(p[0] * x) / (p[1] * x), 1)),
    "scan": (X, integrate_outflow),
    "cond": (X, select_root),
}


def differentiate_numerically(function, point, step=1e-4):
    """Return central differences in float64, with the axis of `point` last."""
    offsets = step * np.eye(len(point))
    with np.errstate(all="ignore"):
        columns = [(function(point + h) - function(point - h)) / (2 * step) for h in offsets]
    return np.stack(columns, -1)


def trace_model(model, x, point=START):
    return trace_user_function("model", lambda p, x: model(jnp, x, p), point, x)


@pytest.mark.parametrize("name", MODELS)
def test_jacobian_matches_finite_differences(name):
    x, model = MODELS[name]
    expected = differentiate_numerically(lambda p: model(np, x.astype(float), p), START)
    differentiate = jax.jit(lambda f, *args: (jax.jacfwd(f)(*args), jax.jacrev(f)(*args)))
    for actual in differentiate(trace_model(model, x), START, x):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("name", ["square_root", "logistic"])
def test_hessian_matches_finite_differences(name):
    x, model = MODELS[name]

    def compute_gradient(point):
        return differentiate_numerically(lambda p: sum((model(np, x, p) - 2) ** 2), point)

    @jax.jit
    def differentiate(traced, point, x):
        def compute_cost(p):
            return jnp.sum((traced(p, x) - 2) ** 2)

        modes = (jax.jacfwd, jax.grad), (jax.jacrev, jax.grad), (jax.jacrev, jax.jacfwd)
        return [second(first(compute_cost))(point) for second, first in modes]

    expected = differentiate_numerically(compute_gradient, START)
    for actual in differentiate(trace_model(model, x), START, x):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "function",
    [
        jnp.sqrt,
        lambda p: jnp.cos(jnp.sqrt(p)),
        lambda p: jnp.sqrt(jnp.sqrt(p) ** 2 + 1),
        lambda p: 1 / (1 + 1 / p),
        lambda p: jnp.sum(1 / (1 + jnp.exp(X + p) / p)),
        lambda p: 1 / (1 + (1 / p) ** 0.5),
    ],
)
def test_singularity_in_parameter_is_not_stationary(function):
    """Each function has a nonzero or infinite one-sided derivative at 0."""
    zero = np.float32(0)
    traced = trace_user_function("function", function, zero)
    derivatives = jax.jit(lambda f, p: (jax.jacfwd(f)(p), jax.grad(f)(p)))(traced, zero)
    assert not np.isfinite(derivatives).any()


@pytest.mark.parametrize(
    "model",
    [
        lambda xp, x, p: p[0] * xp.exp(-p[1] * x),
        lambda xp, x, p: xp.exp(-0.5 * ((x - p[0]) / p[1]) ** 2.0),
        lambda xp, x, p: xp.exp(-((x - p[0]) ** 2) / (2 * p[1] ** 2)) / xp.sqrt(2 * p[1] ** 2),
        lambda xp, x, p: p[0] / (1 + (x / p[1]) ** 2),
    ],
)
def test_regular_model_has_no_guard_on_its_rows(model):
    eqns = trace_model(model, X).program.eqns
    guarded = find_singularities(eqns).guards
    assert not [eqn for eqn in eqns if id(eqn) in guarded and eqn.outvars[0].aval.shape]


def test_masked_rows_add_nothing_to_derivatives():
    is_valid = np.arange(5) != 2
    x = np.where(is_valid, X, np.nan)

    def evaluate(xp, x, p):
        return xp.exp(-p[0] * x) * p[1] + xp.stack([x, x], 1) @ (p * p)

    def compute_gradient(point):
        return differentiate_numerically(lambda p: evaluate(np, X[is_valid], p).sum(), point)

    def compute_cost(point, traced):
        return jnp.where(is_valid, traced(point, x), 0).sum()

    traced, gradient = allow_masked_rows(trace_model(evaluate, x)), jax.grad(compute_cost)
    np.testing.assert_allclose(jax.jit(gradient)(START, traced), compute_gradient(START), 1e-4)
    for differentiate in jax.jacfwd, jax.jacrev:
        np.testing.assert_allclose(
            jax.jit(differentiate(gradient))(START, traced),
            differentiate_numerically(compute_gradient, START),
            rtol=1e-3,
        )

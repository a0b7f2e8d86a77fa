"""Integer arithmetic in a user function gives NumPy's int64 result, or NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit._tracing.trace_cache import trace_user_function

YEARS = np.arange(2000, 2008)
FUNCTIONS = {
    "power": lambda xp, t: t**3,
    "array_exponent": lambda xp, t: t[:, None] ** xp.arange(5),
    "product": lambda xp, t: -t * (t + 1) * t,
    "cancellation": lambda xp, t: t**3 - (t - 1) ** 3,
    "sum": lambda xp, t: xp.cumsum(t * 1_000_000),
    "index_and_value": lambda xp, t: (t**3)[2007 - t] * xp.arange(16)[2 * (t - 2000)],
    "matrix_product": lambda xp, t: xp.outer(t, t) @ t,
    "selection": lambda xp, t: xp.where(t > 2003, t**4, t),
    "no_overflow": lambda xp, t: t * t // 7 % 1000,
}


def evaluate(function):
    years = YEARS.astype(np.int32)
    traced = trace_user_function("f", lambda t: 0.5 * function(jnp, t), years)
    return jax.jit(lambda f, t: f(t))(traced, years)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_result_matches_int64(name):
    function = FUNCTIONS[name]
    np.testing.assert_allclose(evaluate(function), 0.5 * function(np, YEARS), rtol=1e-6)


def test_overflow_before_division_is_nan():
    assert np.isnan(evaluate(lambda _, t: t**3 // 7)).all()


def test_curve_fit_with_integer_index_in_x():
    groups = np.arange(8) % 2

    def evaluate_model(x, offsets):
        years, groups = x
        return offsets[groups] + 2000 * years**-1  # JAX raises for this power of an integer.

    y = np.array([3, 5])[groups] + 2000 / YEARS
    fit = jf.curve_fit(evaluate_model, (YEARS, groups), y, {"offsets": np.zeros(2)}).check()
    np.testing.assert_allclose(fit.value["offsets"], [3, 5], rtol=1e-5)

"""Functions with `while` loops have derivatives in both modes. The manual fits an ODE model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxfit._tracing.trace_cache import trace_user_function

TIMES = np.linspace(0, 2, 5, dtype=np.float32)
RATE = np.float32(0.3)


def compute_square_root(value):
    """Return the root by Newton's method, and the iteration count."""
    return lax.while_loop(
        lambda state: jnp.any(jnp.abs(state[0] ** 2 - value) > 1e-6 * value),
        lambda state: (0.5 * (state[0] + value / state[0]), state[1] + 1),
        (value + 1, 0),
    )


def test_while_loop_has_first_and_second_derivatives_in_reverse_mode():
    values = np.float32([4, 9])
    traced = trace_user_function("function", compute_square_root, values)
    gradient = jax.grad(lambda x: traced(x)[0].sum())
    np.testing.assert_allclose(jax.jit(gradient)(values), 0.5 * values**-0.5, rtol=1e-4)
    hessian = jax.jit(jax.jacrev(gradient))(values)
    np.testing.assert_allclose(hessian, np.diag(-0.25 * values**-1.5), rtol=1e-3)


def test_while_loop_with_many_inputs_keeps_forward_mode():
    values = np.linspace(1, 9, 300, dtype=np.float32)
    traced = trace_user_function("function", lambda x: compute_square_root(x)[0], values)
    tangent = jax.jit(lambda x: jax.jvp(traced, (x,), (jnp.ones_like(x),))[1])(values)
    np.testing.assert_allclose(tangent, 0.5 * values**-0.5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_diffrax_default_adjoint_has_both_modes_and_compiles_once():
    diffrax = pytest.importorskip("diffrax")

    def solve_decay(rate):
        term, saveat = diffrax.ODETerm(lambda _, y, k: -k * y), diffrax.SaveAt(ts=TIMES)
        return diffrax.diffeqsolve(term, diffrax.Heun(), 0, 2, 0.02, 1.0, rate, saveat=saveat).ys

    traced, retraced = (trace_user_function("model", solve_decay, RATE) for _ in range(2))
    assert traced.program == retraced.program
    differentiate = jax.jit(lambda rate: (jax.jacfwd(traced)(rate), jax.jacrev(traced)(rate)))
    for actual in differentiate(RATE):
        np.testing.assert_allclose(actual, -TIMES * np.exp(-RATE * TIMES), rtol=1e-3)

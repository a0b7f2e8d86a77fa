"""A fit uses the values that its function reads at the time of the call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src import dtypes

import jaxfit as jf
from jaxfit._tracing import jax_caches
from jaxfit._tracing.trace_cache import trace_user_function

ONES = np.ones(3, np.float32)
GAIN = 1.0


def apply_gain(x):
    return GAIN * x


def advance_scan(carry, _):
    return apply_gain(carry), None


def advance_fori(_, carry):
    return apply_gain(carry)


def advance_while(carry):
    return carry[0] + 1, apply_gain(carry[1])


NESTED_FUNCTIONS = {
    "scan": lambda x: lax.scan(advance_scan, x, length=1)[0],
    "fori_loop": lambda x: lax.fori_loop(0, 1, advance_fori, x),
    "while_loop": lambda x: lax.while_loop(lambda c: c[0] < 1, advance_while, (0, x))[1],
    "cond": lambda x: lax.cond(x[0] > 0, apply_gain, jnp.negative, x),
    "piecewise": lambda x: jnp.piecewise(x, [x > 0], [apply_gain, 0.0]),
    "jit": jax.jit(apply_gain),
    "inline_jit": jax.jit(apply_gain, inline=True),
    "vmap_of_cond": jax.vmap(lambda x: lax.cond(x > 0, apply_gain, jnp.negative, x)),
    "checkpoint": jax.checkpoint(apply_gain),
}


def evaluate_trace(function):
    return jax.jit(lambda traced: traced(ONES))(trace_user_function("function", function, ONES))


@pytest.mark.parametrize("name", NESTED_FUNCTIONS)
def test_nested_function_reads_current_global(name, monkeypatch):
    array = np.empty(())
    for gain, value in (2.0, 2), (3.0, 3), (array, 4), (array, 5):
        array[...] = value
        monkeypatch.setitem(globals(), "GAIN", gain)
        np.testing.assert_array_equal(evaluate_trace(NESTED_FUNCTIONS[name]), value)


def test_pure_jitted_function_is_traced_once():
    first, second = (trace_user_function("f", NESTED_FUNCTIONS["jit"], ONES) for _ in range(2))
    assert first is second


def test_retraced_program_is_unchanged(monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", np.ones(3))
    monkeypatch.setattr(jax_caches, "_CACHE_CLEAR_INTERVAL", 2)
    for function in NESTED_FUNCTIONS["scan"], NESTED_FUNCTIONS["jit"]:
        first, second = (trace_user_function("f", function, ONES) for _ in range(2))
        assert first.program == second.program


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("compile_function", [jax.jit, jf.batch])
def test_array_is_current_while_compiled_function_holds_it(dtype, compile_function):
    gain = np.full(3, 2, dtype)
    compiled = compile_function(lambda x: x * gain)
    compiled(ONES)
    gain[:] = 3
    np.testing.assert_array_equal(evaluate_trace(lambda x: x * gain), 3)


@pytest.mark.parametrize("shape", [(), (3,), (1 << 15,)])
def test_trace_does_not_alias_captured_array(shape):
    buffer = np.full(shape, 2, np.float32)
    traced = trace_user_function("f", lambda x: x * buffer + jnp.asarray(buffer), np.float32(1))
    buffer[...] = 7
    np.testing.assert_array_equal(traced(np.float32(1)), 4)


def test_fits_in_progress_ignore_refilled_buffers():
    storage = np.empty(50_016, np.float32)
    buffer = storage[-storage.ctypes.data % 64 // 4 :][:50_000]  # XLA reads aligned arrays in place
    flags = np.empty(50_064, bool)
    flags = flags[-flags.ctypes.data % 64 :][:50_000]
    fits = []
    for value in range(1, 11):
        buffer[:], flags[:] = value, value % 2
        fits.append(jf.least_squares(lambda k, f: jnp.exp(k) - buffer - f, 0.0, args=(flags,)))
    expected = [value + value % 2 for value in range(1, 11)]
    np.testing.assert_allclose([np.exp(fit.value) for fit in fits], expected, rtol=1e-3)


def test_jax_numpy_functions_stay_cached():
    generation = jax_caches._generation
    trace_user_function("f", lambda x: jnp.where(x > 0, jnp.exp(x) * ONES, jax.nn.relu(x)), ONES)
    assert jax_caches._generation == generation


def test_jax_conversion_is_restored_after_error():
    original = dtypes.canonicalize_value
    with pytest.raises(ZeroDivisionError):
        trace_user_function("f", lambda x: 1 / 0, ONES)
    assert dtypes.canonicalize_value is original

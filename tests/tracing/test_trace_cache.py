"""A trace is reused only where a fresh one would be the same."""

import functools
import math
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.numpy import exp

from jaxfit._tracing.trace_cache import trace_user_function

X = np.float32(2)
RATE = 3.0
settings = types.ModuleType("settings")


def traced(fun, *args):
    return trace_user_function("fun", fun, *args or [X])


def helper(x, power=2):
    return RATE * x**power


def bell(xp, x):
    return xp.exp(-x * x) / np.sqrt(2 * np.pi)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: jnp.exp(-RATE * x) + math.pi,
        lambda: lambda x: exp(jax.lax.rsqrt(x)) * jax.scipy.special.erf(jax.nn.relu(x)),
        lambda: lambda x: sum(helper(x, k) for k in range(3)).astype(jnp.float32),
        lambda: functools.partial(bell, jnp),
    ],
)
def test_a_function_of_numbers_is_traced_once(make):
    assert traced(make()) is traced(make())
    assert traced(make()) is not traced(make(), np.ones(3, np.float32))


def test_a_global_is_followed_through_helpers_and_modules(monkeypatch):
    def fun(x):
        return helper(x) + settings.offset

    for rate, offset in (3.0, 0), (5.0, 0), (5.0, 1), (3.0, 0):
        monkeypatch.setitem(globals(), "RATE", rate)
        settings.offset = offset
        assert traced(fun)(X) == 4 * rate + offset
    monkeypatch.setattr(helper, "__defaults__", (3,))
    assert traced(fun)(X) == 24


def holders():
    """Pairs of a function that reads a value, and one that changes it."""
    array, items, table, thing = np.ones(1), [1.0], {"k": [1.0]}, types.SimpleNamespace(k=1.0)
    cell = 1.0

    def rebind(value):
        nonlocal cell
        cell = value

    def tagged(x):
        return x * tagged.k

    class Constants:
        k = 1.0

    tagged.k = 1.0
    return {
        "array": (lambda x: x * array[0], array.fill),
        "list": (lambda x: x * items[0], functools.partial(items.__setitem__, 0)),
        "dict": (lambda x: x * table["k"][0], functools.partial(table["k"].__setitem__, 0)),
        "default": (lambda x, k=items: x * k[0], functools.partial(items.__setitem__, 0)),
        "object": (lambda x: x * thing.k, functools.partial(setattr, thing, "k")),
        "class": (lambda x: x * Constants.k, functools.partial(setattr, Constants, "k")),
        "attribute": (tagged, functools.partial(setattr, tagged, "k")),
        "cell": (lambda x: x * cell, rebind),
    }


@pytest.mark.parametrize("name", holders())
def test_what_a_function_reads_is_never_stale(name):
    fun, change = holders()[name]
    for value in 1.0, 1.0, 4.0, 0.0, -0.0:
        change(value)
        found = traced(fun)(X)
        assert (found, np.signbit(found)) == (2 * value, np.signbit(value))


def test_a_function_with_effects_runs_each_time(tmp_path):
    calls, count, path = [], 0, str(tmp_path / "k.npy")

    def appends(x):
        calls.append(0)
        return x

    def counts(x):
        nonlocal count
        count += 1
        return x

    for k in range(3):
        calls.clear()
        np.save(path, np.float32(k))
        traced(appends), traced(counts)
        assert (len(calls), count) == (1, k + 1)
        assert traced(lambda x: x * jnp.load(path))(X) == 2 * k
    assert len({float(traced(lambda x: x * np.random.rand())(X)) for _ in range(3)}) == 3


def test_the_precision_and_the_enclosing_batch_are_read_each_time():
    def fun(x):
        return x + jnp.zeros(2)

    for wide in False, True:
        with jax.enable_x64(wide):
            assert traced(fun).output.dtype == (np.float64 if wide else np.float32)
    for size in 2, 3:
        for fun in lambda x: x * jax.lax.axis_size("i"), lambda x: x * jax.lax.psum(1, "i"):
            batch = jax.vmap(lambda _, fun=fun: traced(fun)(X), axis_name="i")
            assert batch(jnp.ones(size))[0] == 2 * size

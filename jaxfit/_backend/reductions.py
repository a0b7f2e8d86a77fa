"""Reductions: a plain definition of each, and a CPU override where that is slow or not fusible."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.cpu import split_reductions
from jaxfit._backend.cpu.fusible_primitives import MAX_REDUCTION_SIZE
from jaxfit._backend.dispatch import call_with_cpu_override
from jaxfit._backend.fusion import run_unfused_call
from jaxfit._backend.tuning import MAX_SEPARATE_COLUMNS, MAX_SERIAL_SUM_LENGTH, MAX_UNROLLED_LENGTH
from jaxfit._tracing.traced_function import TracedFunction, trace_function

# Terms that `minimize_over_range` compares in one loop iteration on CPU.
RANGE_MULTIPLE = 8


def compute_sums(terms: Sequence[Array]) -> list[Array]:
    """Return the sum of each array in `terms`. The arrays have the same shape."""
    if terms[0].size > MAX_SERIAL_SUM_LENGTH:
        return [jnp.sum(term, dtype=term.dtype) for term in terms]
    is_small = terms[0].size <= MAX_REDUCTION_SIZE
    if len(terms) > MAX_SEPARATE_COLUMNS or (len(terms) > 1 and is_small):
        return _sum_variadic(list(terms))
    return _sum_with_cpu_override(list(terms))


def compute_sum(term: Array) -> Array:
    """Return `jnp.sum(term)`, in a form that is fast in a kernel."""
    return compute_sums([term])[0]


def _define_sum_jvp(sum_arrays: Callable[[list[Array]], list[Array]]) -> Any:
    """Give `sum_arrays` the JVP of `jnp.sum`. A variadic `lax.reduce` has no transpose."""
    function = jax.custom_jvp(sum_arrays)
    function.defjvp(lambda primals, tangents: (function(*primals), list(map(jnp.sum, *tangents))))
    return function


def _reduce_variadic(terms: list[Array]) -> list[Array]:
    zeros = [np.zeros((), term.dtype) for term in terms]
    return lax.reduce(terms, zeros, lambda a, b: list(map(lax.add, a, b)), range(terms[0].ndim))


_sum_variadic = _define_sum_jvp(_reduce_variadic)


@_define_sum_jvp
@functools.partial(jax.jit, inline=True)  # Traces and lowers each shape once.
def _sum_with_cpu_override(terms: list[Array]) -> list[Array]:
    sum_in_halves = functools.partial(split_reductions.sum_in_halves, _reduce_variadic)
    return call_with_cpu_override(sum_in_halves, _reduce_variadic, terms)


def reduce_axis(operation: Any, array: Array, axis: int = -1) -> Array:
    """Return `operation.reduce(array, axis)` for a binary ufunc, unrolled if the axis is short."""
    if array.shape[axis] > MAX_UNROLLED_LENGTH:
        return operation.reduce(array, axis)
    return functools.reduce(operation, jnp.unstack(array, axis=axis))


def reduce_leading_axis(operation: Any, default_reduction: Any, array: Array) -> Array:
    """Return `default_reduction(array, 0)`, whose binary form is `operation`, for a large array."""
    cpu_function = functools.partial(split_reductions.reduce_pairwise, operation)
    reduce = functools.partial(
        call_with_cpu_override, cpu_function, lambda x: default_reduction(x, 0)
    )
    return run_unfused_call(reduce, array)


def compute_integer_max(integers: Array) -> Array:
    """Return the maximum of a vector of `integers`."""
    return call_with_cpu_override(split_reductions.maximize_in_halves, jnp.max, integers)


def compute_extremum(operation: Any, vector: Array) -> Array:
    """Return `operation.reduce(vector)` for `jnp.minimum` or `jnp.maximum`, and a long `vector`."""
    cpu_function = functools.partial(split_reductions.reduce_in_segments, operation)
    return call_with_cpu_override(cpu_function, operation.reduce, vector)


def sum_rows(array: Array) -> Array:
    """Return the sum of `array` over axis -2."""
    return call_with_cpu_override(
        split_reductions.sum_rows_in_loop, lambda x: jnp.sum(x, -2, x.dtype), array
    )


def minimize_over_range(count: int, compute_term: Callable[[Array], Array]) -> Array:
    """Return the elementwise minimum of the integer arrays `compute_term(k)` for k below `count`.

    `count` is rounded up to a multiple of `RANGE_MULTIPLE`, and `compute_term` must allow that.
    """
    count += -count % RANGE_MULTIPLE

    def minimize_vectorized(compute_term: TracedFunction) -> Array:
        return jnp.min(jax.vmap(compute_term)(lax.iota(np.int32, count)), 0)

    return call_with_cpu_override(
        functools.partial(split_reductions.minimize_in_loop, count, RANGE_MULTIPLE),
        minimize_vectorized,
        trace_function(compute_term, np.int32(0)),
    )

"""CPU schedules of reductions, which split the operand so that XLA:CPU vectorizes them."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.indexing import get_slice

# Slices that one pass of `reduce_in_segments` combines.
_SEGMENT_COUNT = 16


def sum_in_halves(sum_arrays: Callable[[list[Array]], list[Array]], terms: list[Array]) -> Any:
    """Return `sum_arrays(terms)`, with each array passed as two halves.

    XLA removes duplicate and unused operands of a variadic reduction. A reduction that is left with
    one operand is slow in a kernel or, above `MAX_REDUCTION_SIZE`, not fusible.
    """
    flat, half = [term.ravel() for term in terms], terms[0].size // 2
    halves = sum_arrays([part for x in flat for part in (x[:half], x[half : 2 * half])])
    sums = list(map(lax.add, halves[::2], halves[1::2]))
    return [s + x[-1] for s, x in zip(sums, flat, strict=True)] if terms[0].size % 2 else sums


def maximize_in_halves(integers: Array) -> Array:
    """Return the maximum of a vector of `integers`, as a variadic reduction of its two halves."""
    half, lowest = (len(integers) + 1) // 2, integers.dtype.type(np.iinfo(integers.dtype).min)
    halves = integers[:half], integers[-half:]
    maxima = lax.reduce(halves, (lowest, lowest), lambda a, b: tuple(map(lax.max, a, b)), (0,))
    return lax.max(*maxima)


def reduce_pairwise(operation: Any, array: Array) -> Array:
    """Reduce the leading axis by repeated halving, several times faster than XLA's reduction."""
    remainders = []
    while len(array) > 1:
        half, is_odd = divmod(len(array), 2)
        remainders += [array[-1]] * is_odd
        array = operation(array[:half], array[half : 2 * half])
    return functools.reduce(operation, remainders, array[0])


def reduce_in_segments(operation: Any, vector: Array) -> Array:
    """Reduce `vector` with an idempotent `operation`, by combining segments that may overlap."""

    def combine_segments(vector: Array) -> Array:
        size = -(-len(vector) // _SEGMENT_COUNT)
        starts = sorted({min(k * size, len(vector) - size) for k in range(_SEGMENT_COUNT)})
        return functools.reduce(operation, (vector[start : start + size] for start in starts))

    while len(vector) > 1:
        vector = materialize_result(functools.partial(combine_segments, vector))
    return vector[0]


def sum_rows_in_loop(array: Array) -> Array:
    """Sum over axis -2 in a loop, which is fusible and vectorizes along the last axis."""

    def add_row(index: Array, total: Array) -> Array:
        return total + get_slice(array, index, array.ndim - 2)

    return run_fori_loop(array.shape[-2], add_row, jnp.zeros_like(array[..., 0, :]))


def minimize_in_loop(count: int, unroll: int, compute_term: Any) -> Array:
    """Return the minimum of `compute_term(k)` for k below `count`, a multiple of `unroll`."""

    def compare_terms(step: Array, minimum: Array) -> Array:
        step = step.astype(np.int32)  # `compute_term` was traced for this dtype.
        terms = (compute_term(step * unroll + k) for k in range(unroll))
        return functools.reduce(jnp.minimum, terms, minimum)

    shape, dtype = compute_term.output.shape, compute_term.output.dtype
    initial = jnp.full(shape, dtype.type(np.iinfo(dtype).max))
    return run_fori_loop(count // unroll, compare_terms, initial)

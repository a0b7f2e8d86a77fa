"""Products and reductions of the linear solvers, in forms that are fusible."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.cpu.fusible_primitives import MAX_KERNEL_ARRAY_SIZE
from jaxfit._backend.indexing import make_indices
from jaxfit._backend.matmul import combine_rows, dot_rows, multiply_tiled_matrices
from jaxfit._backend.reductions import compute_integer_max


def cross(left: Array, right: Array) -> Array:
    """`left @ right.T`: the overlap of each row of one with each row of the other."""
    return (
        dot_rows(right, left[0])[None] if len(left) == 1 else multiply_tiled_matrices(left, right.T)
    )


def peak(values: Array) -> Array:
    """The largest entry, or zero if that is larger. Floats above zero order like their bits."""
    values = lax.stop_gradient(values)
    return lax.bitcast_convert_type(
        jnp.maximum(compute_integer_max(_bits(values)), 0), values.dtype
    )


def first(flags: Array) -> Array:
    """The index of the first true entry, or the last index if there is none."""
    last = len(flags) - 1
    return last - compute_integer_max(jnp.where(flags, last - make_indices(len(flags)), 0))


def all_finite(values: Array) -> Array:
    """Whether there is no NaN or infinity: their bits are the largest."""
    values = lax.stop_gradient(values)
    if values.size > MAX_KERNEL_ARRAY_SIZE:  # one pass, which stores nothing
        return jnp.sum(values.ravel() * 0) == 0
    top = compute_integer_max(_bits(jnp.abs(values)).ravel())
    return top < _bits(jnp.full((), np.inf, values.dtype))


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, np.dtype(f"i{values.dtype.itemsize}"))


def row_sums(matrix: Array) -> Array:
    """The sum of each row."""
    return dot_rows(matrix, jnp.ones(matrix.shape[1], matrix.dtype))


def column_sums(matrix: Array) -> Array:
    """The sum of each column."""
    return combine_rows(jnp.ones(len(matrix), matrix.dtype), matrix)


def power_of_two(sizes: Array) -> Array:
    """The power of two at or below each size, without a gradient, or one for a size of zero."""
    exponent = _bits(lax.stop_gradient(sizes)) & _bits(jnp.full((), np.inf, sizes.dtype))
    power = lax.bitcast_convert_type(exponent, sizes.dtype)
    return jnp.where(power > 0, jnp.minimum(power, 1 / np.finfo(sizes.dtype).tiny), 1)

"""Back substitution with an upper triangular matrix."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.indexing import get_slice, make_indices, set_row
from jaxfit._backend.reductions import reduce_axis
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._linalg.small_matrix import get_diagonal, run_elimination_steps


def solve_upper_triangular(factor: Array) -> Array:
    """Return x with Rx = b, for `factor` = `[R | b]`. Where a pivot is zero, so is x."""
    size = len(factor)
    inverse_diagonal = safe_reciprocal(get_diagonal(factor))

    def substitute(step: Any, rhs: Array) -> Array:
        k = size - 1 - step
        entry = get_slice(rhs, k) * get_slice(inverse_diagonal, k)
        return jnp.where(make_indices(size) == k, entry, rhs - get_slice(factor, k, 1) * entry)

    return run_elimination_steps(size, substitute, factor[:, size])


def invert_upper_triangular(factor: Array) -> Array:
    """Return R⁻¹. A zero pivot is replaced with 1, which makes that column a null vector of R."""
    size = len(factor)

    def substitute(step: Array, inverse: Array) -> Array:
        k = size - 1 - step
        row = get_slice(factor, k)[:size]
        pivot = get_slice(row, k)
        scaled_row = (make_indices(size) == k).astype(row.dtype) - reduce_axis(
            jnp.add, row[:, None] * inverse, 0
        )
        return set_row(inverse, k, scaled_row / jnp.where(pivot == 0, 1, pivot))

    return run_fori_loop(size, substitute, jnp.zeros((size, size), factor.dtype))

"""Operations on small matrices in plain array operations, which batch well and are fusible."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.indexing import get_slice, make_indices
from jaxfit._backend.tuning import MAX_UNROLLED_LENGTH
from jaxfit._linalg.safe_math import safe_reciprocal


def get_diagonal(matrix: Array) -> Array:
    """Return the diagonal of a `matrix` that has no more rows than columns."""
    row_count, column_count = matrix.shape
    return lax.slice(
        matrix.ravel(), (0,), ((row_count - 1) * (column_count + 1) + 1,), (column_count + 1,)
    )


def run_elimination_steps[Carry](
    count: int, body: Callable[[Any, Carry], Carry], carry: Carry
) -> Carry:
    """Run `carry = body(k, carry)` for k in `range(count)`, unrolled if `count` is small."""
    if count > MAX_UNROLLED_LENGTH:
        return run_fori_loop(count, body, carry)
    for k in range(count):
        carry = body(k, carry)
    return carry


def invert_symmetric(matrix: Array) -> Array:
    """Invert a symmetric `matrix` with the sweep operator.

    A pivot at the level of the rounding error gives a zero row and column.
    """
    size = len(matrix)
    scale = lax.stop_gradient(safe_reciprocal(jnp.sqrt(jnp.abs(get_diagonal(matrix)))))
    min_pivot = 2 * size * float(np.finfo(matrix.dtype).eps)

    def sweep_pivot(k: Array, table: Array) -> Array:
        is_pivot = make_indices(size) == k
        row = get_slice(table, k)
        pivot = get_slice(row, k)
        inverse_pivot = safe_reciprocal(jnp.where(jnp.abs(pivot) > min_pivot, pivot, 0))
        pivot_row = jnp.where(is_pivot, -1, row)
        return (
            jnp.where(is_pivot[:, None] | is_pivot, 0, table)
            - inverse_pivot * pivot_row[:, None] * pivot_row
        )

    return (
        -run_fori_loop(size, sweep_pivot, matrix * scale[:, None] * scale) * scale[:, None] * scale
    )

"""Householder QR factorization.

A matrix is passed transposed, with one column per row of the array. Factors are upper triangular,
and a zero row marks a column that depends linearly on earlier ones.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.indexing import get_slice, make_indices, set_row
from jaxfit._backend.matmul import multiply_matrix_vector
from jaxfit._backend.reductions import reduce_axis
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt


def update_qr_factor(factor: Array, columns: Array, tolerance: float = 0) -> Array:
    """Return the triangular factor of `factor` stacked on the new rows in `columns`.

    Columns beyond the square part are right-hand sides, and are returned as Qᵀb. A column is
    dependent if the earlier reflections leave at most `tolerance` of its norm.
    """

    def reflect(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        factor, columns = carry
        factor_row, column = get_slice(factor, k), get_slice(columns, k)
        dot_products = get_slice(factor_row, k) * factor_row + multiply_matrix_vector(
            columns, column
        )
        squared_norm = get_slice(dot_products, k)
        is_independent = squared_norm > (
            tolerance**2 * reduce_axis(jnp.add, get_slice(factor, k, 1) ** 2) if tolerance else 0
        )
        norm = jnp.sqrt(jnp.where(is_independent, squared_norm, 1))
        row = jnp.where(
            is_independent & (make_indices(factor_row.size) >= k), dot_products / norm, 0
        )
        coefficients = (factor_row + row) / (get_slice(factor_row, k) + norm)
        return set_row(factor, k, row), columns - coefficients[:, None] * column

    return run_fori_loop(len(factor), reflect, (factor, columns))[0]


def factor_scaled_qr(columns: Array) -> tuple[Array, Array]:
    """Return the factor R of `columns` scaled to unit norm, and their original norms.

    Columns are scaled before they are squared, so their magnitudes cannot cause overflow.
    """
    column_count, row_count = columns.shape
    l1_norms = lax.stop_gradient(
        multiply_matrix_vector(jnp.abs(columns), jnp.ones(row_count, columns.dtype))
    )
    # The relative norm that rounding error can leave in a dependent column.
    tolerance = float(2 * np.finfo(columns.dtype).eps * (column_count + row_count**0.25))
    zero_factor = jnp.zeros((column_count, column_count), columns.dtype)
    factor = update_qr_factor(zero_factor, columns * safe_reciprocal(l1_norms)[:, None], tolerance)
    column_norms = safe_sqrt(reduce_axis(jnp.add, factor * factor, 0))
    return factor * safe_reciprocal(column_norms), l1_norms * column_norms

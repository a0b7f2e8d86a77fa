"""Cholesky factorization, and the inverse of the factor by the method that suits its order."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.dispatch import call_with_cpu_override
from jaxfit._backend.indexing import get_slice, make_indices
from jaxfit._linalg.small_matrix import get_diagonal, run_elimination_steps
from jaxfit._linalg.triangular import invert_upper_triangular

# Up to this order, the unblocked factorization is used. It is fusible.
MAX_UNBLOCKED_ORDER = 32
# LAPACK's threads spin after a call, which halves the speed of XLA's threads for the rest of a fit.
# Only above this order does LAPACK save more time than that costs.
_MAX_BLOCKED_ORDER = 1024
_BLOCK_SIZE = 16


def factor_small_cholesky(matrix: Array) -> Array:
    """Return `[R | R⁻ᵀB]` for `matrix` = `[G | B]`, where R is upper triangular and RᵀR = G.

    A pivot that is not positive gives a zero row. Axes after the first two are batch axes.
    """

    def eliminate(k: Any, table: Array) -> Array:
        row = get_slice(table, k)
        pivot = get_slice(row, k)
        row = row * jnp.where(pivot > 0, lax.rsqrt(jnp.where(pivot > 0, pivot, 1)), 0)
        multipliers = jnp.where(make_iota(0) > k, row[: len(table), None], 0)
        return jnp.where(make_iota(0) == k, row, table - multipliers * row)

    def make_iota(axis: int) -> Array:
        return lax.broadcasted_iota(np.int32, matrix.shape, axis)

    is_upper = make_iota(0) <= make_iota(1)
    return jnp.where(is_upper, run_elimination_steps(len(matrix), eliminate, matrix), 0)


def compute_inverse_cholesky_factor(gram: Array) -> Array:
    """Return the lower triangular Z with ZᵀZ = `gram`⁻¹.

    If `gram` is not positive definite, Z has zero rows or non-finite entries.
    """
    if len(gram) > _MAX_BLOCKED_ORDER:
        return _invert_with_library(gram)
    if len(gram) > MAX_UNBLOCKED_ORDER:
        return call_with_cpu_override(_invert_blocked, _invert_with_library, gram)
    upper = factor_small_cholesky(gram)
    return jnp.where(get_diagonal(upper)[:, None] > 0, invert_upper_triangular(upper).T, 0)


def _invert_with_library(gram: Array) -> Array:
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)


def _invert_blocked(gram: Array) -> Array:
    """Eliminate `[G | I]` in place: each column of Z overwrites an eliminated column of G."""
    order, padding_count = len(gram), -len(gram) % _BLOCK_SIZE
    indices = make_indices(order + padding_count)
    padded = jnp.pad(gram, (0, padding_count))
    padded += (indices[:, None] == indices) & (indices >= order)

    def eliminate(block_index: Array, table: Array) -> Array:
        start = block_index * _BLOCK_SIZE
        is_pivot = (indices >= start) & (indices < start + _BLOCK_SIZE)
        is_trailing = indices >= start + _BLOCK_SIZE
        rows = lax.dynamic_slice_in_dim(table, start, _BLOCK_SIZE)
        pivot_block = lax.dynamic_slice_in_dim(rows, start, _BLOCK_SIZE, 1)
        rows = jnp.where(is_pivot, indices == start + make_indices(_BLOCK_SIZE)[:, None], rows)
        rows = factor_small_cholesky(jnp.hstack([pivot_block, rows]))[:, _BLOCK_SIZE:]
        table = jnp.where(is_pivot, 0, table) - jnp.where(is_trailing, rows, 0).T @ rows
        return lax.dynamic_update_slice_in_dim(table, rows, start, 0)

    return jnp.tril(run_fori_loop(len(indices) // _BLOCK_SIZE, eliminate, padded)[:order, :order])

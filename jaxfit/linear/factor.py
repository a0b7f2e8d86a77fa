"""The root of a pseudo-inverse: Z with ZᵀZ = (AᵀWA)⁺, from which every direct solve follows.

Z has a row for each direction that the data determine, and zero rows after that. Z Aᵀ has
orthonormal rows, so Z also gives coordinates in which any problem on A is well conditioned.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional, run_fori_loop
from jaxfit._backend.indexing import make_indices, set_row
from jaxfit._backend.matmul import combine_rows, dot_rows, multiply_tiled_matrices
from jaxfit._backend.reductions import compute_sum
from jaxfit._linalg.cholesky import compute_inverse_cholesky_factor
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._linalg.triangular import invert_upper_triangular
from jaxfit.linear.design import Rows, stacked
from jaxfit.linear.matrix import Matrix, lengths
from jaxfit.linear.products import column_sums, cross, row_sums

# Past this size LAPACK is faster than loops in a kernel.
_SMALL_TABLE = 1 << 15


class Root(NamedTuple):
    """Z, of shape `(min(n, p), p)`, the rank, and whether A is well conditioned."""

    matrix: Array
    rank: Array
    easy: Array


def factor(*parts: Rows) -> Root:
    """The root for all these rows, without a gradient. Cholesky is tried first, then pivoted QR."""
    parts = lax.stop_gradient(parts)
    size, count = parts[0].matrix.shape[0], sum(part.matrix.shape[1] for part in parts)

    def columns() -> Array:
        return stacked(parts).weighted_matrix().columns

    if count >= size:
        gram = functools.reduce(jnp.add, (part.weighted_matrix().gram() for part in parts))
        matrix, easy = _trusted_root(gram, jnp.ones(size, bool))
        rank = jnp.asarray(size, np.int32)
    else:
        whole = parts[0] if len(parts) == 1 else stacked(parts)
        transposed, live = whole.weighted_matrix().transposed(), whole.each_weight() != 0
        gram = transposed.gram()
        half, easy = _trusted_root(gram, live)
        matrix, rank = (
            transposed.combine(multiply_tiled_matrices(half.T, half)),
            jnp.sum(live, dtype=np.int32),
        )
    needed = ~easy & ~jnp.any(jnp.isnan(get_diagonal(gram)))
    return Root(*run_conditional(needed, lambda: _by_pivoting(columns()), (matrix, rank)), easy)


def _trusted_root(gram: Array, live: Array) -> tuple[Array, Array]:
    """The inverse root over the `live` indices, and whether it kept over half of its digits."""
    limits = np.finfo(gram.dtype)
    squares = get_diagonal(gram)
    scale = jnp.where(live, lax.rsqrt(squares), 0)
    padding = jnp.eye(len(gram), dtype=gram.dtype) * ~live
    root = compute_inverse_cholesky_factor(gram * scale[:, None] * scale + padding)
    inflation = column_sums(root * root)
    in_range = (squares > float(limits.tiny / limits.eps)) & (squares < np.inf)
    sound = in_range & (get_diagonal(root) > 0) & (inflation < float(limits.eps) ** -0.45)
    return root * scale, jnp.all(sound | ~live)


def _by_pivoting(columns: Array) -> tuple[Array, Array]:
    size, count = columns.shape
    order = min(size, count)
    # What rounding can leave of a dependent column of length one.
    tolerance = 2 * float(np.finfo(columns.dtype).eps) * (2 * order**0.5 + count**0.25)
    length = lengths(columns)
    table = columns * safe_reciprocal(length)[:, None]
    if count > size and table.size > _SMALL_TABLE:
        packed = jnp.linalg.qr(table.T, mode="raw")[0][:, :size]
        table = jnp.where(make_indices(size)[:, None] >= make_indices(size), packed, 0)
    upper, pivots = _pivoted_qr(table, tolerance)

    square = upper[:, pivots]
    kept = get_diagonal(square) != 0
    inverse = invert_upper_triangular(square) * kept
    picked = (pivots[:, None] == make_indices(size)).astype(columns.dtype)
    basic = multiply_tiled_matrices(inverse.T, picked) * safe_reciprocal(length)
    rank = jnp.sum(kept, dtype=np.int32)

    def smallest() -> Array:
        # Each column in terms of the pivots. Noise here would tie unrelated columns together.
        shares = multiply_tiled_matrices(inverse, upper)
        shares = jnp.where(jnp.abs(shares) > tolerance * lengths(inverse)[:, None], shares, 0)
        shares = jnp.where(column_sums(picked * kept[:, None]) > 0, picked * kept[:, None], shares)
        span = _orthonormal(shares * length * safe_reciprocal(length[pivots])[:, None])
        return multiply_tiled_matrices(cross(basic, span), span)

    return run_conditional(rank < size, smallest, basic), rank


def _pivoted_qr(table: Array, tolerance: float) -> tuple[Array, Array]:
    """R, with its columns in their own order, and the pivots: Gram-Schmidt, longest first."""
    size, order = len(table), min(table.shape)

    def eliminate(k: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        table, upper, pivots = carry
        squares = row_sums(table * table)
        pivot = lax.argmax(squares, 0, np.int32)
        unit = table[pivot] * jnp.where(squares[pivot] > tolerance**2, lax.rsqrt(squares[pivot]), 0)
        row = dot_rows(table, unit)
        row += dot_rows(table - row[:, None] * unit, unit)  # a long sum is off by many roundings
        table = jnp.where(make_indices(size)[:, None] == pivot, 0, table - row[:, None] * unit)
        return table, set_row(upper, k, row), set_row(pivots, k, pivot)

    start = table, jnp.zeros((order, size), table.dtype), jnp.zeros(order, np.int32)
    return run_fori_loop(order, eliminate, start)[1:]


def _orthonormal(vectors: Array) -> Array:
    """Orthonormal rows with the same span, for rows that are independent or zero."""

    def project(half_step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        done, vector = carry
        k, again = half_step >> 1, half_step & 1 == 1
        vector = jnp.where(again, vector, vectors[k])
        vector -= combine_rows(dot_rows(done, vector), done)
        vector *= safe_reciprocal(safe_sqrt(compute_sum(vector * vector)))
        return set_row(done, k, jnp.where(again, vector, 0)), vector

    return run_fori_loop(2 * len(vectors), project, (jnp.zeros_like(vectors), vectors[0]))[0]


def differentiable(root: Root, *parts: Rows) -> Array:
    """`root.matrix` as a function of the rows, at constant rank."""
    weighed = [(part.matrix, part.each_weight()) for part in parts]
    return _moving_root(root.matrix, root.rank, weighed)


@jax.custom_jvp
def _moving_root(root: Array, rank: Array, parts: list[tuple[Matrix, Array]]) -> Array:
    return root


@_moving_root.defjvp
def _move(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Golub and Pereyra's derivative of the pseudo-inverse, split evenly between Zᵀ and Z."""
    root, (_, rank, parts) = _moving_root(*primals), primals
    with jax.default_matmul_precision("highest"):
        terms = []
        for (matrix, weights), shifts in zip(parts, tangents[2], strict=True):
            basis = matrix.combine(root)
            pulls = (each.overlaps(basis * weights) for each in (shifts[0], matrix))
            terms.append((*pulls, (basis * shifts[1]) @ basis.T))
        pull, projector, stretch = (functools.reduce(jnp.add, t) for t in zip(*terms, strict=True))
        half = pull @ root.T
        shift = -0.5 * (half + half.T + stretch) @ root
        outside = pull - pull @ projector.T @ root
        return root, shift + jnp.where(rank < root.shape[1], root @ root.T @ outside, 0)

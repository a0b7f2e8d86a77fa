"""CPU schedules of matrix products, which keep a small solver in one kernel.

A kernel cannot call BLAS, and JAX 0.12 evaluates a product inside one element by element, 20 times
slower than vectorized code. Sums of scaled rows are vectorized. Reductions are avoided too, because
each adds buffers to every dispatch.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.cpu.fusible_primitives import MAX_KERNEL_ARRAY_SIZE
from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.indexing import make_indices
from jaxfit._backend.reductions import compute_sum
from jaxfit._backend.tuning import MAX_SERIAL_SUM_LENGTH

# Up to this many multiplications, a loop is faster than a BLAS call.
_MAX_TILED_MULTIPLICATIONS = 1 << 17
# Rows that one loop iteration accumulates.
_TILE_ROWS = 8
# Partial sums per dot product, one per SIMD lane.
_LANE_COUNT, _LONG_ROW_LANE_COUNT = 16, 128
# Up to this many dot products are accumulated in one pass.
_MAX_CONCURRENT_SUMS = 64


def combine_rows(coefficients: Array, matrix: Array) -> Array:
    """Return `coefficients @ matrix`, for shapes `(m,)` and `(m, n)`."""
    row_count, column_count = matrix.shape
    if row_count > _TILE_ROWS and (column_count < _TILE_ROWS or row_count > MAX_SERIAL_SUM_LENGTH):
        return dot_rows(matrix.T, coefficients)
    if matrix.size > MAX_KERNEL_ARRAY_SIZE:
        return coefficients @ matrix
    return _accumulate_row_tiles(coefficients, matrix)


def dot_rows(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`, for shapes `(m, n)` and `(n,)`."""
    row_count, column_count = matrix.shape
    if column_count > MAX_SERIAL_SUM_LENGTH or matrix.size > MAX_KERNEL_ARRAY_SIZE:
        return jnp.sum(matrix * vector, 1)
    if column_count <= _TILE_ROWS and row_count <= _TILE_ROWS:
        return _accumulate_row_tiles(vector, matrix.T)
    if row_count == 1:
        return compute_sum(matrix[0] * vector)[None]
    return matrix @ vector if column_count < 2 * _LANE_COUNT else _dot_in_lanes(matrix, vector)


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right`, for two matrices."""
    (row_count, inner_size), column_count = left.shape, right.shape[1]
    if row_count == 1:
        return combine_rows(left[0], right)[None]
    if row_count * right.size > _MAX_TILED_MULTIPLICATIONS:
        return left @ right
    if inner_size >= _LANE_COUNT and row_count * column_count <= _MAX_CONCURRENT_SUMS:
        return _dot_in_lanes(left[:, None], right.T)
    return _accumulate_row_tiles(left, right)


def dot_long_rows(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`. JAX 0.12 would sum each long row in order, 16 times slower."""
    lane_count = _LONG_ROW_LANE_COUNT
    if jax.__version_info__ < (0, 12) or len(vector) < 2 * lane_count:
        return matrix @ vector

    def add_tile(index: Array, sums: Array) -> Array:
        left, right = (_slice_columns(x, index * lane_count, lane_count) for x in (matrix, vector))
        return sums + left * right

    tile_count = len(vector) // lane_count
    sums = run_fori_loop(tile_count, add_tile, jnp.zeros((len(matrix), lane_count), vector.dtype))
    end = tile_count * lane_count
    return sums @ jnp.ones(lane_count, vector.dtype) + matrix[:, end:] @ vector[end:]


def dot_large_matrix(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`. In a loop, each JAX version is 10× slower with the other form."""
    return matrix @ vector if jax.__version_info__ < (0, 12) else jnp.sum(matrix * vector, 1)


def _slice_columns(array: Array, start: Array | int, size: int) -> Array:
    axis = array.ndim - 1
    return lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)


def _accumulate_row_tiles(left: Array, right: Array) -> Array:
    """Return `left @ right` as a sum of scaled rows of `right`, one tile of rows per iteration."""

    def sum_tile(start: Array | int, row_count: int) -> Array:
        coefficients = _slice_columns(left, start, row_count)
        rows = lax.dynamic_slice_in_dim(right, start, row_count, allow_negative_indices=False)
        terms = [coefficients[..., k, None] * rows[k] for k in range(row_count)]
        return sum(terms[1:], terms[0])

    def add_tile(index: Array, total: Array) -> Array:
        return total + sum_tile(index * _TILE_ROWS, _TILE_ROWS)

    tile_count = (len(right) - 1) // _TILE_ROWS
    last_tile = sum_tile(tile_count * _TILE_ROWS, len(right) - tile_count * _TILE_ROWS)
    return run_fori_loop(tile_count, add_tile, last_tile) if tile_count else last_tile


def _dot_in_lanes(left: Array, right: Array) -> Array:
    """Return Σ left · right over the last axis, with one partial sum per SIMD lane."""
    length, vectors_per_tile = left.shape[-1], 2 * _TILE_ROWS

    def multiply_slices(start: Array | int, size: int) -> Array:
        return _slice_columns(left, start, size) * _slice_columns(right, start, size)

    def sum_tile(start: Array | int, vector_count: int) -> Array:
        products = multiply_slices(start, vector_count * _LANE_COUNT)
        return functools.reduce(lax.add, jnp.split(products, vector_count, -1))

    def add_tile(index: Array, sums: Array) -> Array:
        return sums + sum_tile(index * tile_size, vectors_per_tile)

    tile_size, aligned_length = vectors_per_tile * _LANE_COUNT, length - length % _LANE_COUNT
    tile_count = (aligned_length - 1) // tile_size
    last_start = tile_count * tile_size
    lane_sums = sum_tile(last_start, (aligned_length - last_start) // _LANE_COUNT)
    if aligned_length < length:
        is_remainder = make_indices(_LANE_COUNT) >= _LANE_COUNT - (length - aligned_length)
        lane_sums += jnp.where(is_remainder, multiply_slices(length - _LANE_COUNT, _LANE_COUNT), 0)
    if tile_count:
        lane_sums = run_fori_loop(tile_count, add_tile, lane_sums)
    flat_sums = insert_fusion_barrier(lane_sums).reshape(-1, _LANE_COUNT)
    return (flat_sums @ jnp.ones(_LANE_COUNT, lane_sums.dtype)).reshape(lane_sums.shape[:-1])

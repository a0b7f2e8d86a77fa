"""Indexing without the bounds checks and negative-index handling of `jax.numpy`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def make_indices(size: int) -> Array:
    """Return `arange(size)` as int32."""
    return lax.iota(np.int32, size)


def get_slice(array: Array, index: Any, axis: int = 0) -> Array:
    """Return the slice of `array` at the non-negative scalar `index` along `axis`."""
    if isinstance(index, int):
        return lax.index_in_dim(array, index, axis, keepdims=False)
    axis %= array.ndim
    return lax.dynamic_index_in_dim(array, index, axis, False, allow_negative_indices=False)


def set_row(array: Array, index: Any, row: Array) -> Array:
    """Return `array.at[index].set(row)` for a non-negative scalar `index`, without a scatter."""
    return lax.dynamic_update_index_in_dim(array, row, index, 0, allow_negative_indices=False)


def get_element(vector: Any, index: Any) -> Any:
    """Return `vector[index]` for a non-negative scalar `index`, which is cast to uint32."""
    return lax.dynamic_index_in_dim(vector, to_unsigned_index(index), keepdims=False)


def to_unsigned_index(index: Any) -> Any:
    """Cast `index` to uint32, so that neither JAX nor XLA tests it for a negative value."""
    return np.uint32(index) if isinstance(index, int) else index.astype(np.uint32)


def take_clipped(array: Array, indices: Array, axis: int = -1) -> Array:
    """Return `jnp.take(array, indices, axis)`, with `indices` clamped to the valid range."""
    return jnp.take(array, indices, axis, mode="clip")


def gather_rows(table: Array, indices: Array) -> Array:
    """Return `table[indices]`, for `indices` that are known to be in bounds."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def scatter_rows(scatter: Callable[..., Array], table: Array, indices: Array, rows: Array) -> Array:
    """Update `table[indices]` with `rows` by `lax.scatter` or a variant, such as `scatter_add`.

    Indices that are out of bounds are dropped. XLA:CPU copies the operands of a scatter unless they
    have exactly the shapes that are used here.
    """
    dimension_numbers = lax.ScatterDimensionNumbers(tuple(range(1, table.ndim + 1)), (), (0,))
    updates = rows.reshape(indices.size, *table.shape[1:])[:, None]
    return scatter(table, indices.ravel()[:, None], updates, dimension_numbers, mode="drop")

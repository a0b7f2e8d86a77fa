"""Tall matrices stored as columns, and their Gram matrices.

`Columns` is an array with one column per row or, for a few columns, a list. A column in a list is a
vector or a list of its segments, because concatenating those would cost a slow kernel.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.cpu.fusible_primitives import MAX_KERNEL_ARRAY_SIZE
from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.reductions import compute_sums

Column = Array | Sequence[Array]
Columns = Sequence[Column] | Array


def _get_segments(column: Column) -> Sequence[Array]:
    return column if isinstance(column, Sequence) else [column]


def join_segments(column: Column) -> Array:
    """Return `column` as one vector. Long segments are interleaved, to keep row sharding."""
    segments = list(_get_segments(column))
    if segments[0].size > MAX_KERNEL_ARRAY_SIZE:
        return jnp.stack(segments, -1).ravel()
    return jnp.concatenate(segments)


def append_column(columns: Columns, last: Column) -> Columns:
    """Return `[A | b]`, for A in `columns` and b in `last`."""
    return (
        [*columns, last]
        if isinstance(columns, Sequence)
        else jnp.vstack([columns, join_segments(last)])
    )


def stack_columns(columns: Columns) -> Array:
    """Return `columns` as one array."""
    return (
        jnp.stack([join_segments(c) for c in columns]) if isinstance(columns, Sequence) else columns
    )


def compute_gram_matrix(columns: Columns) -> Array:
    """Return AᵀA, for A in `columns`."""
    if not isinstance(columns, Sequence):
        return columns @ columns.T
    size, segments = (
        len(columns),
        insert_fusion_barrier([_get_segments(column) for column in columns]),
    )
    pairs = [(i, j) for i in range(size) for j in range(i, size)]
    terms = [functools.reduce(lax.add, map(lax.mul, segments[i], segments[j])) for i, j in pairs]
    dot_products = dict(zip(pairs, compute_sums(terms), strict=True))
    entries = [dot_products[min(i, j), max(i, j)] for i in range(size) for j in range(size)]
    return jnp.stack(entries).reshape(size, size)

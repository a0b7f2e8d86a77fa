"""Sums over rows, a block at a time, so that nothing of size rows × components is ever stored.

A block is `(d, lanes)`. A narrow one has few lanes, and each lane keeps its own running sums:
unlike a reduction, that vectorizes on every version of XLA:CPU. The lanes are added up after each
chunk of blocks, which keeps long float32 sums accurate.

The layout is the same on every platform, with chunks that fit a CPU's cache. An accelerator
evaluates many blocks and chunks at once.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.chunking import map_slices, sum_slices
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.matmul import multiply_matrix_vector
from jaxfit._backend.tuning import CPU_TUNING
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit.mixture.table import apart, each_shard

# Up to this many columns are kept apart, and their products written out; more go to BLAS.
NARROW = 5
_LANES, _BLOCKS_A_CHUNK = 64, 256
# Reverse mode keeps about this many times as much of a narrow block.
_KEPT_ARRAYS = 8

# Columns that depend on the component: a list of `(K, lanes)`, or `(K, d, lanes)` if wide.
Columns = Sequence[Array] | Array


class Blocks(PyTreeNode):
    """Columns `(shards, chunks, blocks, d, lanes)` and their weights, padded with zeros."""

    columns: Array
    weights: Array
    rows: int = static_field()  # in a shard

    @classmethod
    def of(cls, columns: Array, weights: Array, components: int, *, wide: bool = False) -> "Blocks":
        """From columns `(shards, d, rows)` and weights `(shards, rows)`; see `widened`."""
        width, rows = columns.shape[1:]
        if width <= NARROW and not wide:
            chunks, lanes = -(-rows // (_LANES * _BLOCKS_A_CHUNK)), min(_LANES, rows)
            blocks = -(-rows // (chunks * lanes))
        else:
            room = CPU_TUNING.max_chunk_elements // (width * components)
            room //= _KEPT_ARRAYS if width <= NARROW else 1
            chunks, blocks = -(-rows // max(room, _LANES)), 1
            lanes = rows if chunks == 1 else _LANES * -(-rows // (chunks * _LANES))

        def cut(array: Array) -> Array:
            padding = [(0, 0)] * (array.ndim - 1) + [(0, chunks * blocks * lanes - rows)]
            return jnp.pad(array, padding).reshape(*array.shape[:-1], chunks, blocks, lanes)

        return cls(apart(lambda x: jnp.moveaxis(x, 1, 3), cut(columns)), cut(weights), rows)

    def widened(self, components: int) -> "Blocks":
        """With one block a chunk. A derivative is not one kernel, so it pays for every block."""
        shards, _, blocks, width, _ = self.columns.shape
        if blocks == 1:
            return self
        columns = apart(lambda x: jnp.moveaxis(x, 3, 1), self.columns).reshape(shards, width, -1)
        weights = self.weights.reshape(shards, -1)[:, : self.rows]
        return Blocks.of(columns[..., : self.rows], weights, components, wide=True)

    def total(self, terms: Callable[[Array, Array], PyTree]) -> PyTree:
        """The sums of `terms(block, weights)` over all blocks, and over each array's last axis."""

        @fuse_kernel
        def of_chunk(columns: Array, weights: Array) -> PyTree:
            return jax.tree.map(_add_lanes, _add_up(terms, columns, weights))

        # Reverse mode computes a chunk again rather than store its responsibilities.
        each = jax.checkpoint(of_chunk) if self.columns.shape[1] > 1 else of_chunk
        sums = each_shard(functools.partial(_add_up, each), self.columns, self.weights)
        return jax.tree.map(lambda x: x[0] if len(x) == 1 else jnp.sum(x, 0), sums)

    def each_row(self, fun: Callable[[Array, Array], PyTree]) -> PyTree:
        """`fun(block, weights)`, whose arrays end in the lanes, as arrays that start with rows."""

        def joined(part: Array) -> Array:
            return jnp.moveaxis(part, -1, 2).reshape(-1, *part.shape[2:-1])[: self.rows]

        def of_shard(*arrays: Array) -> PyTree:
            of_chunk = fuse_kernel(functools.partial(_map, fun))
            each = jax.checkpoint(of_chunk) if len(arrays[0]) > 1 else of_chunk
            return jax.tree.map(joined, _map(each, *arrays))

        parts = each_shard(of_shard, self.columns, self.weights)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), parts)


def _map(fun: Callable[..., PyTree], *arrays: Array) -> PyTree:
    if len(arrays[0]) == 1:
        return each_shard(fun, *arrays)
    return map_slices(lambda parts: fuse_kernel(fun)(*parts), arrays)


def _add_up(fun: Callable[..., PyTree], *arrays: Array) -> PyTree:
    """The sum of `fun` over the arrays' first axis."""
    if len(arrays[0]) == 1:
        return fun(*(array[0] for array in arrays))
    return sum_slices(lambda parts: fun(*parts), arrays)


def _add_lanes(term: Array) -> Array:
    *shape, lanes = term.shape
    return multiply_matrix_vector(term.reshape(-1, lanes), jnp.ones(lanes, term.dtype)).reshape(
        shape
    )


def combine(operation: Any, parts: Columns, axis: int = 0) -> Array:
    """`operation.reduce` over a list, or along an axis. Written out if short, to vectorise."""
    if isinstance(parts, Sequence):
        return functools.reduce(operation, parts)
    if parts.shape[axis] > 16:
        return operation.reduce(parts, axis)
    return functools.reduce(operation, jnp.unstack(parts, axis=axis))


def moment_terms(z: Columns, shares: Array, *, cross: bool = True) -> PyTree:
    """Terms for `Blocks.total` that sum to Σ shares · z and Σ shares · z zᵀ, or its diagonal."""
    if isinstance(z, Sequence):
        first = [shares * column for column in z]
        if not cross:
            return first, list(map(lax.mul, first, z))
        return first, [[first[i] * z[j] for j in range(i + 1)] for i in range(len(z))]
    weighted = shares[:, None] * z
    return weighted, jnp.einsum("kib,kjb->kij", weighted, z)[..., None] if cross else weighted * z


def as_moments(sums: PyTree, mass: Array) -> tuple[Array, Array]:
    """The means `(K, d)` and the second moments `(K, d, d)` or `(K, d)`, from those sums."""
    first, second = sums
    if isinstance(first, list):
        if isinstance(second[0], list):
            places = range(len(first))
            second = [jnp.stack([second[max(i, j)][min(i, j)] for j in places], 1) for i in places]
        first, second = jnp.stack(first, 1), jnp.stack(second, 1)
    return first / mass[:, None], second / jnp.expand_dims(mass, range(1, second.ndim))

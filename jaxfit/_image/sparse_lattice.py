"""The occupied cells of a sparse integer lattice: their indices and their neighbors.

A cell is identified by its key, a 64-bit linear hash of its coordinates. The probability of a
collision among a million cells is below 1e-7, and a lattice step adds a constant to every key.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.fusion import run_unfused_call
from jaxfit._backend.indexing import gather_rows, scatter_rows
from jaxfit._core.pytree import PyTreeNode

_MIN_CAPACITY = 1024


class CellKeys(NamedTuple):
    """The high and low 32 bits of keys, as uint32 arrays of the same shape."""

    high: Array
    low: Array

    @classmethod
    def from_coordinates(cls, coordinates: Sequence[Any]) -> "CellKeys":
        """Hash `coordinates`, which has one integer array per lattice axis."""
        factors = np.random.default_rng(0).integers(0, 2**32, (2, len(coordinates)), np.uint32) | 1
        axes = [axis.astype(np.uint32) for axis in coordinates]
        return cls(
            *(sum(map(jnp.multiply, half[1:], axes[1:]), half[0] * axes[0]) for half in factors)
        )


class SparseLattice(PyTreeNode):
    """The distinct cells in an array of keys, indexed in order of first occurrence."""

    keys: CellKeys
    cell_indices: Array  # The index of the cell of each key.
    cell_count: Array

    @classmethod
    def from_keys(cls, keys: CellKeys) -> "SparseLattice":
        flat = CellKeys(keys.high.ravel(), keys.low.ravel())
        first_indices, _ = _find_first_occurrences(flat, None)
        cell_indices, cell_count = run_unfused_call(_assign_cell_indices, first_indices)
        return cls(flat, cell_indices.reshape(keys.high.shape), cell_count)

    def call_with_capacity(
        self, function: Callable[[int], Any], typical_capacities: Sequence[float]
    ) -> Any:
        """Return `function(capacity)` for the smallest capacity that is at least `cell_count`.

        Shapes are static and `cell_count` is not, so `function` is compiled for each of
        `typical_capacities` and for the worst case.
        """
        sizes = [int(size) for size in typical_capacities if size >= _MIN_CAPACITY]
        branches = [functools.partial(function, size) for size in (*sizes, self.cell_indices.size)]
        return lax.switch(
            jnp.sum(self.cell_count > np.array(sizes, np.int32), dtype=np.int32), branches
        )

    def find_neighbors(self, steps: CellKeys, capacity: int) -> tuple[Array, Array]:
        """Return the next and the previous cell along each of s `steps`, as `(s, capacity)` arrays.

        `capacity` must be at least `cell_count`, and is also the index of a missing neighbor.
        """
        indices = jnp.arange(capacity, dtype=np.int32)
        zeros = jnp.zeros(capacity, np.uint32)
        keys = CellKeys(
            *(scatter_rows(lax.scatter, zeros, self.cell_indices, half) for half in self.keys)
        )

        def find_links(steps: CellKeys) -> tuple[Array, Array]:
            neighbor_keys = CellKeys(
                *(half + step[:, None] for half, step in zip(keys, steps, strict=True))
            )
            next_cells = jnp.where(
                indices < self.cell_count, _find_first_occurrences(keys, neighbor_keys)[1], capacity
            )
            direction = jnp.arange(len(next_cells), dtype=np.int32)[:, None]
            missing = jnp.full_like(next_cells, capacity)
            return next_cells, missing.at[direction, next_cells].set(indices, mode="drop")

        if len(steps.high) * capacity <= self.cell_indices.size:
            return find_links(steps)
        # Loop over the steps, so that the rare worst-case capacity does not set the peak memory.
        next_cells, previous_cells = lax.map(
            find_links, CellKeys(steps.high[:, None], steps.low[:, None])
        )
        return next_cells[:, 0], previous_cells[:, 0]


def _assign_cell_indices(first_indices: Array) -> tuple[Array, Array]:
    """Return the number of cells that occur before each of `first_indices`, and the cell count.

    A population count over words of 32 entries is several times faster than a `cumsum`.
    """
    is_new = first_indices == jnp.arange(len(first_indices), dtype=np.int32)
    bits = jnp.pad(is_new, (0, -len(first_indices) % 32)).reshape(-1, 32).astype(np.uint32)
    words = jnp.sum(bits << np.arange(32, dtype=np.uint32), 1, dtype=np.uint32)
    ends = jnp.cumsum(lax.population_count(words), dtype=np.int32)

    def count_before(ends: Array, words: Array, first_indices: Array) -> Array:
        word = gather_rows(words, first_indices >> 5)
        remaining_bits = word >> (first_indices & 31).astype(np.uint32)
        word_end = gather_rows(ends, first_indices >> 5)
        return word_end - lax.population_count(remaining_bits).astype(np.int32)

    return run_unfused_call(count_before, ends, words, first_indices), ends[-1]


def _find_first_occurrences(keys: CellKeys, queries: CellKeys | None) -> tuple[Array, Any]:
    """Return the first index in `keys` of each key and of each query, or `len(keys)` if absent.

    In each round, all unresolved keys are hashed into a table, where the lowest index takes each
    slot. Keys that collide retry with another hash. Collisions are rare, so a few rounds suffice.
    """
    size = len(keys.high)
    bits, entries = size.bit_length(), jnp.arange(size, dtype=np.int32)

    def hash_to_slots(hashed_keys: CellKeys, salt: Array) -> Array:
        return (hashed_keys.high * salt + hashed_keys.low) * salt >> (32 - bits)

    def look_up(table: Array, targets: CellKeys, best_index: Array, salt: Array) -> Array:
        stored_index = run_unfused_call(gather_rows, table, hash_to_slots(targets, salt))
        high, low = (gather_rows(half, jnp.minimum(stored_index, size - 1)) for half in keys)
        return jnp.minimum(
            best_index, jnp.where((high == targets.high) & (low == targets.low), stored_index, size)
        )

    def run_round(state: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        first_indices, query_indices, salt = state
        table = jnp.full(2**bits, size, np.int32)
        targets = jnp.where(
            first_indices == size, hash_to_slots(keys, salt).astype(np.int32), 2**bits
        )
        table = scatter_rows(lax.scatter_min, table, targets, entries)
        query_indices = None if queries is None else look_up(table, queries, query_indices, salt)
        return (
            look_up(table, keys, first_indices, salt),
            query_indices,
            salt * np.uint32(1540483477),
        )

    query_indices = None if queries is None else jnp.full_like(queries.high, size, np.int32)
    start = jnp.full_like(entries, size), query_indices, jnp.asarray(np.uint32(2654435761))
    return run_while_loop(lambda state: jnp.max(state[0]) == size, run_round, start)[:2]

"""Group items by an integer key, in compressed sparse row form. A CPU uses a counting sort."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.cpu.packed_state import PackedState, StateWrite
from jaxfit._backend.dispatch import dispatch_by_platform
from jaxfit._backend.fusion import run_sequential_kernel


class Grouping(NamedTuple):
    """Items in a stable order by owner. Items with no owner come last.

    Attributes:
        offsets: The position of each owner's first item, and the end of the last owner's items.
        positions: The position of each item in the order.
        item_indices: The item at each position.
    """

    offsets: Array
    positions: Array
    item_indices: Array


def group_by_owner(owners: Array, owner_count: int) -> Grouping:
    """Sort items by their `owners`, which lie in [0, `owner_count`]. The maximum means no owner."""
    sizes = jnp.zeros(owner_count + 1, np.int32).at[owners].add(1)
    offsets = jnp.cumsum(sizes, dtype=np.int32) - sizes
    positions = dispatch_by_platform(_run_counting_sort, _run_comparison_sort, owners, offsets)
    return Grouping(offsets, positions, _invert_permutation(positions))


def _invert_permutation(permutation: Array) -> Array:
    indices = jnp.arange(len(permutation), dtype=np.int32)
    return jnp.zeros_like(indices).at[permutation].set(indices, unique_indices=True)


def _run_comparison_sort(owners: Array, _offsets: Array) -> Array:
    return _invert_permutation(jnp.argsort(owners))


def _run_counting_sort(owners: Array, offsets: Array) -> Array:
    """Return each item's position in sorted order, ten times faster than XLA:CPU's sort."""

    def assign_position(state: PackedState) -> dict[str, Any]:
        """Overwrite the owner of the current item with its position."""
        owner = state.entries[state.item_index]
        position = state.next_positions[owner]
        return {
            "entries": [StateWrite(state.item_index, position)],
            "next_positions": [StateWrite(owner, position + 1)],
            "item_index": state.item_index + 1,
        }

    def assign_positions(state: PackedState) -> PackedState:
        return run_while_loop(
            lambda s: s.item_index < len(owners), lambda s: s.apply_writes(assign_position), state
        )

    state = PackedState.from_arrays(item_index=np.int32(0), entries=owners, next_positions=offsets)
    return run_sequential_kernel(assign_positions, state).entries[:]

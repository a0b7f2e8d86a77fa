"""A preconditioner for chains: the band of the reduced matrix, solved directly.

Where blocks are numbered along a path or through time, only near ones are coupled, and block Jacobi
needs about as many iterations as there are blocks. Here consecutive blocks form sections, and the
couplings within a section and with the next are kept.

An entry is one row's read of one block. Its owner is the eliminated block that the row reads, or
else the row. An owner's entries in its first two sections stay coupled, and its others stand alone.
That keeps diagonal blocks of a positive semi-definite matrix, so the band is one too.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop, select_tree
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.grouping import group_by_owner
from jaxfit._backend.indexing import scatter_rows
from jaxfit._linalg.block_tridiagonal import BlockTridiagonalFactor
from jaxfit.nonlinear.sparse import blocks
from jaxfit.nonlinear.sparse.slots import Slot, outer

_FEWEST_BLOCKS = 32
# A section has at most this many unknowns, and the factors at most this multiple of J's entries.
_WIDEST, _MEMORY = 96, 2
# An owner's entries are coupled in groups of at most this many, which bounds the work.
_MOST_COUPLED = 64
# Coupling each entry with one more costs about this many iterations of conjugate gradients.
_ITERATIONS_A_PAIR = 12


class Chain(NamedTuple):
    """The kept group with the most blocks: its slots, and the eliminated slot, in each term."""

    name: str
    shape: tuple[int, int]
    terms: list[tuple[list[Slot], Slot | None]]
    section: int  # in blocks
    eliminated: int  # the number of those blocks

    @classmethod
    def of(
        cls, kept: list[Slot], basis: list[Slot], like: blocks.Coordinates, eliminated: int
    ) -> "Chain | None":
        """None if the group is small, or nothing couples its blocks."""
        name = max(like, key=lambda name: like[name].shape[1], default="")
        own = [slot for slot in kept if slot.name == name]
        terms = [
            ([s for s in own if s.term == term], next((q for q in basis if q.term == term), None))
            for term in sorted({slot.term for slot in own})
        ]
        terms = [(slots, q) for slots, q in terms if len(slots) > 1 or q is not None]
        if not terms or like[name].shape[1] < _FEWEST_BLOCKS:
            return None
        size, count = like[name].shape
        room = _MEMORY * sum(slot.jacobian.size for slot in kept + basis) // (3 * count * size**2)
        return cls(name, (size, count), terms, max(min(room, _WIDEST // size), 1), eliminated)

    def price(self) -> Array:
        """What `factor` costs in iterations of conjugate gradients."""
        longest = jnp.asarray(max(len(slots) for slots, _ in self.terms), np.int32)
        for slots, q in self.terms:
            if q is not None:
                rows = blocks.add_up(jnp.ones_like(q.index), q.index, self.eliminated)
                longest = jnp.maximum(longest, len(slots) * jnp.max(rows).astype(np.int32))
        return _ITERATIONS_A_PAIR * jnp.minimum(longest, _MOST_COUPLED)

    def factor(self, diagonal: Array) -> BlockTridiagonalFactor:
        """The band, given its `(k, k, blocks)` diagonal."""
        (size, count), section = self.shape, self.section
        sections, reach = -(-count // section), 2 * section
        # For each block, its couplings with itself and those after it. Spare blocks stand alone.
        table = jnp.zeros((sections * section * reach, size * size), diagonal.dtype)
        for slots, q in self.terms:
            table = _add_pairs(table, slots, q, section, self.eliminated)
        spare = jnp.tile(jnp.eye(size, dtype=table.dtype), (sections * section - count, 1, 1))
        own = jnp.concatenate([jnp.moveaxis(diagonal, -1, 0), spare])
        table = table.reshape(-1, reach, size, size).at[:, 0].add(own / 2)
        table = table.reshape(sections, section, reach, size, size)
        rows = [
            jnp.pad(table[:, k, : reach - k], [(0, 0), (k, 0), (0, 0), (0, 0)])
            for k in range(section)
        ]
        wide = jnp.stack(rows, 1).swapaxes(2, 3).reshape(sections, section * size, -1)
        half, upper = jnp.split(wide, 2, -1)
        lower = jnp.pad(upper[:-1].mT, [(1, 0), (0, 0), (0, 0)])
        return BlockTridiagonalFactor.from_blocks(lower, half + half.mT, upper)


def solve(band: BlockTridiagonalFactor, right: Array) -> Array:
    """For `(k, blocks)` coordinates."""
    sections, width, _ = band.inverses.shape
    flat = jnp.pad(right.T.ravel(), (0, sections * width - right.size))
    solution = band.solve(flat.reshape(sections, width, 1))
    return solution.ravel()[: right.size].reshape(right.shape[::-1]).T


def _add_pairs(
    table: Array, slots: list[Slot], q: Slot | None, section: int, eliminated: int
) -> Array:
    """Add Aᵀ(I - QQᵀ)A for each pair of coupled entries of one term."""
    rows = jnp.arange(len(slots[0].index), dtype=np.int32)
    owners = len(rows) if q is None else eliminated
    owner = jnp.tile(rows if q is None else q.index, len(slots))
    block = jnp.concatenate([slot.index for slot in slots])
    lowest = jnp.full(owners, np.iinfo(np.int32).max, np.int32).at[owner].min(block)
    owner = jnp.where(block // section <= lowest[owner] // section + 1, owner, owners)
    first, _, order = group_by_owner(owner, owners)
    owner, block, place = owner[order], block[order], lax.iota(np.int32, len(order))
    group = jnp.where(owner < owners, place - (place - first[owner]) % _MOST_COUPLED, place)

    def in_order(parts: list[Array]) -> Array:
        return blocks.take(jnp.concatenate(parts, -1), order)

    shared = None if q is None else in_order([outer(s.jacobian, q.jacobian) for s in slots])
    direct = in_order([slot.jacobian for slot in slots]) if len(slots) > 1 else None
    entries: tuple[Any, ...] = group, block, order % len(rows), shared, direct

    def partners(distance: Array) -> tuple[Any, ...]:
        return jax.tree.map(lambda x: jnp.roll(x, -distance, -1), entries)

    def is_paired(distance: Array) -> Array:
        return (partners(distance)[0] == group) & (place + distance < len(place))

    def add(state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, distance = state
        # The earlier block of a pair holds its coupling.
        own, other = entries[1:], partners(distance)[1:]
        is_earlier = own[0] <= other[0]
        low, high = materialize_result(
            lambda: (select_tree(is_earlier, own, other), select_tree(is_earlier, other, own))
        )

        def couplings() -> Array:
            parts = [] if shared is None else [-outer(low[2], high[2])]
            if direct is not None:
                parts.append(jnp.where(low[1] == high[1], outer(low[3], high[3]), 0))
            return sum(parts[1:], parts[0]).reshape(-1, len(place))

        index = jnp.where(is_paired(distance), low[0] * (2 * section - 1) + high[0], len(table))
        return scatter_rows(
            lax.scatter_add, table, index, materialize_result(couplings).T
        ), distance + 1

    return run_while_loop(
        lambda state: jnp.any(is_paired(state[1])), add, (table, jnp.ones((), np.int32))
    )[0]

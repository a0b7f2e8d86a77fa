"""Edges in bundles, which move values between nodes and edges as whole arrays.

An edge runs from its tail to its head. The nodes' axes come last, so labels may come before them.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.grouping import Grouping, group_by_owner
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._tracing.sharding import match_batch_sharding


def grid_offsets(ndim: int, diagonals: bool) -> list[tuple[int, ...]]:
    """The steps to a node's later neighbours: along each axis from the last, then diagonally."""
    steps = [s for s in itertools.product((0, 1, -1), repeat=ndim) if s > (0,) * ndim]
    straight = [s for s in steps if np.count_nonzero(s) == 1]
    return straight + [s for s in steps if diagonals and s not in straight]


class Shifted(PyTreeNode):
    """The edges of a grid from each node to the one `offset` further on."""

    weight: Array
    offset: tuple[int, ...] = static_field()
    nodes: tuple[int, ...] = static_field()

    def ends(self, values: Array) -> tuple[Array, Array]:
        """The nodes' `values` at each edge's tail and head."""
        tail, head = (
            values[(..., *(slice(low, n - high) for n, (low, high) in self._margins(way)))]
            for way in (1, -1)
        )
        return tail, head

    def onto(self, end: int, values: Array, empty: Any = 0) -> Array:
        """The edges' `values` at their tails (0) or heads (1), and `empty` at other nodes."""
        margins = [(0, 0)] * (values.ndim - len(self.nodes))
        margins += [margin for _, margin in self._margins(1 - 2 * end)]
        return lax.pad(values, np.asarray(empty, values.dtype), [(*m, 0) for m in margins])

    def total(self, at_tail: Array, at_head: Array) -> Array:
        """The sum at each node of what its edges hold for it."""
        return self.onto(0, at_tail) + self.onto(1, at_head)

    def least(self, at_tail: Array, at_head: Array, empty: Any) -> Array:
        """Like `total`, for the minimum."""
        return jnp.minimum(self.onto(0, at_tail, empty), self.onto(1, at_head, empty))

    def one_each(self, _end: int, wanted: Array) -> Array:
        """Some `wanted` edges: one for each node that is that end of any."""
        return wanted

    def _margins(self, way: int) -> Iterable[tuple[int, tuple[int, int]]]:
        margins = [(max(-way * step, 0), max(way * step, 0)) for step in self.offset]
        return zip(self.nodes, margins, strict=True)


class Listed(PyTreeNode):
    """Edges between any of `count` nodes, with the methods of `Shifted`."""

    weight: Array
    tails: Array
    heads: Array
    adjacency: Grouping | None  # of each edge's forward arc, then of each backward one
    count: int = static_field()

    def ends(self, values: Array) -> tuple[Array, Array]:
        values = match_batch_sharding(self.tails[0], values)
        tail, head = (jnp.take(values, i, -1, mode="clip") for i in (self.tails, self.heads))
        return tail, head

    def total(self, at_tail: Array, at_head: Array) -> Array:
        sums = jnp.zeros_like(at_tail, shape=(*at_tail.shape[:-1], self.count))
        return sums.at[..., self.tails].add(at_tail).at[..., self.heads].add(at_head)

    def least(self, at_tail: Array, at_head: Array, empty: Any) -> Array:
        least = jnp.full_like(at_tail, empty, shape=(*at_tail.shape[:-1], self.count))
        return least.at[..., self.tails].min(at_tail).at[..., self.heads].min(at_head)

    def one_each(self, end: int, wanted: Array) -> Array:
        node, index = (self.tails, self.heads)[end], jnp.arange(len(wanted), dtype=np.int32)
        chosen = jnp.full(self.count, -1, np.int32).at[node].max(jnp.where(wanted, index, -1))
        return chosen[node] == index

    def with_adjacency(self) -> "Listed":
        owner = jnp.where(jnp.tile(self.weight != 0, 2), jnp.r_[self.tails, self.heads], self.count)
        return self.replace(adjacency=group_by_owner(owner, self.count))


Bundle = Shifted | Listed


def add_up(parts: Iterable[Array], start: Array) -> Array:
    """`sum`, for the type checker."""
    return functools.reduce(operator.add, parts, start)

"""Exact nearest neighbours, from a balanced k-d tree that is stored as arrays."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop, run_while_loop
from jaxfit._backend.fusion import fuse_kernel, materialize_result
from jaxfit._backend.indexing import gather_rows, make_indices
from jaxfit._backend.matmul import combine_rows
from jaxfit._core.pytree import register_serialization
from jaxfit.interpolate.kernels import squared_distances
from jaxfit.linear.products import column_sums

_LEAF = 16  # points, which fill whole vector instructions
_LEVELS_A_SORT = 3


@register_serialization
class Tree(NamedTuple):
    """Node 1 is the root, and node i has the children 2i and 2i + 1.

    Attributes:
        bounds: Shape `(nodes, 2, d)`: the lowest and highest corner of each node's box.
        points: Shape `(leaves, d, size)`. Dead points and padding are infinite.
        rows: Shape `(leaves, size)`: the number of each point.
    """

    bounds: Array
    points: Array
    rows: Array

    @classmethod
    def of(cls, coordinates: Array, live: Array) -> "Tree":
        """For `coordinates` `(d, n)`. A sort slices every node across its longest side."""
        dimension, count = coordinates.shape
        depth = max(math.ceil(math.log2(count / _LEAF)), 0)
        padded = jnp.pad(
            jnp.where(live, lax.stop_gradient(coordinates), np.inf),
            ((0, 0), (0, _LEAF * 2**depth - count)),
            constant_values=np.inf,
        )
        rows, level = make_indices(padded.shape[1]), 0
        while level < depth:
            rows = rows.reshape(2**level, -1)
            points = padded[:, rows]
            low, high = _corners(points)
            longest = jnp.argmax(high - low, 0)[:, None] == make_indices(dimension)[:, None, None]
            keys = jnp.sum(jnp.where(longest, points, 0), 0)
            rows = lax.sort((keys, rows), num_keys=1, is_stable=False)[1]
            # Sorting is most of the work. Enough levels are left to cut the other sides as finely.
            level += min(-(-(depth - level) // dimension), _LEVELS_A_SORT)
        rows = rows.reshape(2**depth, _LEAF)
        points = padded[:, rows]
        levels = [jnp.stack([corner.T for corner in _corners(points)], 1)]
        for _ in range(depth):
            left, right = levels[0][::2], levels[0][1::2]
            lowest = np.array([[True], [False]])
            levels.insert(0, jnp.where(lowest, jnp.minimum(left, right), jnp.maximum(left, right)))
        return cls(jnp.concatenate([levels[0], *levels]), points.swapaxes(0, 1), rows)

    def nearest(self, query: Array, count: int) -> tuple[Array, Array]:
        """The `count` nearest rows in order, and their squared distances: infinite if too few."""
        return fuse_kernel(functools.partial(_nearest, count=count))(self, lax.stop_gradient(query))


def _corners(points: Array) -> tuple[Array, Array]:
    """Of the box around each node's live `points`, which have shape `(d, nodes, size)`."""
    return jnp.min(points, 2), jnp.max(jnp.where(points < np.inf, points, -np.inf), 2)


def _nearest(tree: Tree, query: Array, count: int) -> tuple[Array, Array]:
    leaves = len(tree.points)
    depth = leaves.bit_length() - 1

    def distance(node: Array) -> Array:
        low, high = tree.bounds[node]
        return jnp.sum(jnp.square(jnp.maximum(jnp.maximum(low - query, query - high), 0)))

    def descend(_: Array, node: Array) -> Array:
        return 2 * node + (distance(2 * node + 1) < distance(2 * node))

    home = run_fori_loop(depth, descend, jnp.ones((), np.int32))

    # Leaves are taken in the order home ^ 0, home ^ 1, ..., in which every subtree is one run and
    # the near ones come first. A run whose box is too far is skipped, so no stack is needed.
    def run_from(place: Array) -> Array:
        return lax.population_count((place & -place) - 1)

    def next_leaf(place: Array, limit: Array) -> Array:
        def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            place, level = carry
            near = distance((home ^ place) >> level) < limit
            past = place + (1 << level)
            return jnp.where(near, place, past), jnp.where(near, level - 1, run_from(past))

        return run_while_loop(
            lambda c: (c[0] < leaves) & (c[1] >= 0), advance, (place, run_from(place))
        )[0]

    def visit(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rows, squares, place = carry
        leaf = (home ^ place) - leaves
        found = squared_distances(query[:, None], tree.points[leaf])[0]
        found = jnp.where(found < np.inf, found, np.inf)
        order = _merge_order(squares, found)
        rows, squares = (
            gather_rows(jnp.append(*both), order)
            for both in ((rows, tree.rows[leaf]), (squares, found))
        )
        return rows, squares, next_leaf(place + 1, squares[-1])

    start = (
        jnp.zeros(count, np.int32),
        jnp.full(count, np.inf, query.dtype),
        jnp.zeros((), np.int32),
    )
    return run_while_loop(lambda carry: carry[2] < leaves, visit, start)[:2]


def _merge_order(kept: Array, found: Array) -> Array:
    """The places of the smallest in `[kept, found]`, as many as are `kept`, which are in order.

    Ranks are counted, since a sort would not fit a kernel.
    """

    def count(flags: Array) -> Array:
        return column_sums(flags.astype(np.float32))

    places, slots = (make_indices(len(part)).astype(np.float32) for part in (found, kept))
    before = (found > found[:, None]) | ((found == found[:, None]) & (places > places[:, None]))
    ranks = materialize_result(lambda: count(before) + count(found >= kept[:, None]))
    newcomer = combine_rows(places + 1, (ranks[:, None] == slots).astype(np.float32))
    order = jnp.where(newcomer > 0, len(kept) - 1 + newcomer, slots - count(ranks[:, None] < slots))
    return order.astype(np.int32)

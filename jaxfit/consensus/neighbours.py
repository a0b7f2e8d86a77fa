"""Which rows lie near each other, in the space of all their coordinates."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.chunking import map_slices
from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import fuse_kernel, materialize_result
from jaxfit._backend.indexing import get_slice
from jaxfit._backend.reductions import RANGE_MULTIPLE, compute_sums, minimize_over_range
from jaxfit._core.pytree import PyTree
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.sampling import fold_in_seed
from jaxfit.geometry.algebra import add, dot
from jaxfit.geometry.rows import Cloud, gather

# Rows within this many thresholds are equally near. Or else the two halves of a dense structure's
# noise would each look like a structure.
_BLUR = 6
# A row is half near to one that is this many times further than its own neighbours are.
_NEAR = 2
# A key is a squared distance whose last bits are a row's number, so a minimum finds both.
MOST_ROWS = 1 << 12
_NO_KEY = np.uint32(2**32 - 1)
# A row's neighbours are picked among its nearest in each of this many groups of rows. Of the
# nearest eight, that misses one in forty, and takes the next instead.
_GROUPS = 128
# Rows whose keys are computed together.
_LANES = 512


class Layout(NamedTuple):
    """Where the rows lie, `(coordinates, n)`, and each one's nearest others in order, `(k, n)`."""

    points: Array
    neighbours: Array

    def affinities(self, count: int) -> Array:
        """How near each row is to its first `count` neighbours, by those neighbours' standards."""
        near = self.neighbours[:count]
        squares = add(jnp.square(gather(entry, near) - entry) for entry in self.points)
        usual = gather(functools.reduce(jnp.maximum, squares), near)
        return jnp.where(squares > 0, 1 / (1 + jnp.square(squares / (_NEAR**2 * usual))), 1)

    def half(self, weights: Array, start: Array) -> Array:
        """Which rows are on the side of row `start`, when the weighted ones are cut in two."""

        def mean(of: Array) -> Array:
            total, *sums = compute_sums([of, *(of * coordinate for coordinate in self.points)])
            return jnp.stack(sums) * safe_reciprocal(total)

        centre = mean(weights)

        def side(towards: Array) -> Array:
            return dot(self.points - centre[:, None], towards - centre) > 0

        return side(
            run_fori_loop(
                3, lambda _, at: mean(jnp.where(side(at), weights, 0)), self.points[:, start]
            )
        )


class Space(NamedTuple):
    """At most `MOST_ROWS` reference rows, with each array of the data scaled to the same spread."""

    points: Array  # (coordinates, n), with dead rows infinitely far
    scales: list[Array]

    @classmethod
    def of(cls, cloud: Cloud) -> "Space":
        live = cloud.weights != 0
        spreads = [jnp.sum(jnp.var(part, -1, where=live)) for part in _parts(cloud.columns)]
        space = cls(live, [safe_reciprocal(jnp.sqrt(spread)) for spread in spreads])
        return space._replace(points=jnp.where(live, space.place(cloud.columns), np.inf))

    def place(self, columns: PyTree) -> Array:
        pairs = zip(_parts(columns), self.scales, strict=True)
        return jnp.concatenate([part * scale for part, scale in pairs])

    def neighbours(self, count: int, threshold: Array, seed: Array) -> Array:
        """For each reference row, `count` of the nearest others in order: shape `(count, n)`."""
        length = self.points.shape[1]
        blur = _bits(jnp.square(_BLUR * threshold * jnp.min(jnp.stack(self.scales))))
        # Each run of rows is dealt out from a different group, or a lattice's columns would share.
        shape = RANGE_MULTIPLE * -(-length // (RANGE_MULTIPLE * _GROUPS)), _GROUPS
        runs, groups = (lax.broadcasted_iota(np.int32, shape, axis) for axis in (0, 1))
        places = runs * _GROUPS + (groups + runs * (runs + 7) * 37 // 2) % _GROUPS
        inside = jnp.minimum(places, length - 1)
        dealt = [jnp.where(places == inside, gather(x, inside), np.inf) for x in self.points]
        others, luck = materialize_result(
            lambda: (jnp.stack(dealt), fold_in_seed(seed, places) | 1)
        )

        def of_rows(rows: Array, points: Array) -> Array:
            own = materialize_result(lambda: fold_in_seed(~seed, rows) | 1)

            def of_run(k: Array) -> Array:
                # Fused with these slices, the keys are not vectorised by JAX 0.12.
                run = materialize_result(
                    lambda: [get_slice(x, k, -2) for x in (places, luck, others)]
                )
                place, chance, other = (x[..., None] for x in run)
                squares = _bits(add(jnp.square(other - points[:, None])))
                keys = _key(jnp.maximum(squares, blur + (chance * own >> 12)), place)
                return jnp.where(place == rows, _NO_KEY, keys)

            keys = minimize_over_range(len(places), of_run)

            def following(floor: Array, _: None) -> tuple[Array, Array]:
                # Keys below the floor wrap around, and become the largest.
                key = floor + minimize_over_range(_GROUPS, lambda k: get_slice(keys, k) - floor)
                return key + 1, jnp.minimum(_row(key), length - 1)

            return lax.scan(fuse_kernel(following), 0 * own, length=min(count, length))[1]

        return _in_lanes(of_rows, lax.iota(np.int32, length), self.points)

    def nearest(self, columns: PyTree) -> Array:
        """The reference row that is nearest to each of these rows."""
        length = self.points.shape[1]

        def of_rows(points: Array) -> Array:
            def key(k: Array) -> Array:
                row = jnp.minimum(k, length - 1)
                other = get_slice(self.points, row, 1)[:, None]
                return _key(_bits(add(jnp.square(other - points))), row)

            return _row(minimize_over_range(length, key))

        return _in_lanes(of_rows, self.place(columns))


def _in_lanes(fun: Callable[..., Array], *arrays: Array) -> Array:
    """`fun(*arrays)`, a few of the rows along their last axis at a time."""
    length = arrays[0].shape[-1]
    size = -(-length // -(-length // _LANES) // 32) * 32

    def in_blocks(array: Array) -> Array:
        array = jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -length % size)])
        return jnp.moveaxis(array.reshape(*array.shape[:-1], -1, size), -2, 0)

    results = map_slices(
        fuse_kernel(lambda block: fun(*block)), [in_blocks(array) for array in arrays]
    )
    return lax.collapse(jnp.moveaxis(results, 0, -2), results.ndim - 2)[..., :length]


def _bits(squares: Array) -> Array:
    """Integers in the order of `squares`, with NaN last."""
    return lax.bitcast_convert_type(squares.astype(np.float32), np.uint32)


def _key(bits: Array, row: Array) -> Array:
    return bits & ~np.uint32(MOST_ROWS - 1) | row.astype(np.uint32)


def _row(key: Array) -> Array:
    return (key & (MOST_ROWS - 1)).astype(np.int32)


def _parts(columns: PyTree) -> list[Array]:
    return [part.reshape(-1, part.shape[-1]) for part in jax.tree.leaves(columns)]

"""Picking peaks from tables of votes, and telling them from chance."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.indexing import gather_rows
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.voting.kernels import apart

# `highest` first ranks groups of this many cells.
_GROUP = 16
# How many false detections a call on pure noise may make, on average.
_FALSE_ALARMS = 1e-2


def _shifted(padded: Array, axes: Sequence[int], shifts: Sequence[int]) -> Array:
    for axis, shift in zip(axes, shifts, strict=True):
        padded = lax.slice_in_dim(padded, 1 + shift, padded.shape[axis] - 1 + shift, axis=axis)
    return padded


def _framed(table: Array, axes: Sequence[int]) -> Array:
    margins = [(1, 1) if axis in axes else (0, 0) for axis in range(table.ndim)]
    return apart(lambda table: jnp.pad(table, margins), table)


def smoothed(table: Array, axes: Sequence[int]) -> Array:
    """Each cell plus half of its neighbours along each of `axes`: votes that just missed count."""

    def blend(padded: Array) -> Array:
        for axis in axes:
            before, here, after = (_shifted(padded, [axis], [shift]) for shift in (-1, 0, 1))
            padded = here + 0.5 * (before + after)
        return padded

    return apart(blend, _framed(table, axes))


def local_maxima(table: Array, axes: Sequence[int]) -> Array:
    """`table`, zero but for cells that top their neighbours along `axes`. The first wins a tie."""

    def compare(padded: Array) -> Array:
        here = _shifted(padded, axes, [0] * len(axes))
        wins = here > 0
        for place in np.ndindex(*[3] * len(axes)):
            other = _shifted(padded, axes, [k - 1 for k in place])
            wins &= here > other if place < (1,) * len(axes) else here >= other
        return jnp.where(wins, here, 0)

    return apart(compare, _framed(table, axes))


def highest(table: Array, count: int) -> tuple[Array, Array]:
    """The `count` highest entries, falling, and their flat indices. Zeros make up any shortage."""
    flat = table.ravel()
    if flat.size <= 4 * _GROUP * count:
        values, index = lax.top_k(jnp.pad(flat, (0, max(count - flat.size, 0))), count)
        return values, jnp.minimum(index, flat.size - 1)
    # The highest cells all lie in the groups with the highest maxima.
    stride = -(-flat.size // _GROUP)
    starts = [min(k * stride, flat.size - stride) for k in range(_GROUP)]
    maxima = flat[:stride]
    for k, start in enumerate(starts[1:], 1):
        part = flat[k * stride : start + stride]
        maxima = jnp.maximum(maxima, jnp.pad(part, (0, stride - part.size)))
    members = (
        lax.top_k(maxima, count)[1] + stride * np.arange(_GROUP, dtype="i4")[:, None]
    ).ravel()
    inside = jnp.minimum(members, flat.size - 1)
    values, chosen = lax.top_k(jnp.where(members == inside, gather_rows(flat, inside), 0), count)
    return values, gather_rows(inside, chosen)


def best_few(table: Array, count: int) -> Array:
    """`table`, zero but for the `count` highest cells of each row, and any that tie with them."""
    return jnp.where(table >= lax.top_k(table, count)[0][..., -1:], table, 0)


def suppress(scores: Array, count: int, rivals: Callable[[Array], Array]) -> tuple[Array, Array]:
    """Take the highest positive score, rule out `rivals(index)`, and repeat up to `count` times.

    Returns the scores and indices as `highest` does.
    """
    slots, places = lax.iota(np.int32, count), lax.iota(np.int32, scores.size)

    def take(state: tuple) -> tuple:
        taken, left, values, index = state
        best = lax.argmax(left, 0, np.int32)
        values = jnp.where(slots == taken, lax.dynamic_index_in_dim(left, best), values)
        left = jnp.where(rivals(best) | (places == best), 0, left)
        return taken + 1, left, values, jnp.where(slots == taken, best, index)

    start = jnp.zeros((), np.int32), scores, jnp.zeros(count, scores.dtype), 0 * slots
    _, _, values, index = run_while_loop(lambda s: (s[0] < count) & jnp.any(s[1] > 0), take, start)
    return values, index


def vertex(before: Array, here: Array, after: Array) -> Array:
    """Where the parabola through three samples peaks, within half a step of the middle one."""
    bend = 2 * here - before - after
    return jnp.clip(0.5 * (after - before) * safe_reciprocal(jnp.maximum(bend, 0)), -0.5, 0.5)


@fuse_kernel
def positions(table: Array, index: Array) -> list[Array]:
    """The coordinates, along each axis and below the cell size, of the peaks at a flat `index`."""
    flat, found = table.ravel(), []
    for axis, size in enumerate(table.shape):
        stride = math.prod(table.shape[axis + 1 :])
        place = index // stride % size
        steps = jnp.clip(place + np.array([[-1], [0], [1]], np.int32), 0, size - 1) - place
        found.append(place.astype(flat.dtype) + vertex(*gather_rows(flat, index + steps * stride)))
    return found


def beats_chance(count: Array, expected: Array, tests: int) -> Array:
    """Whether none of `tests` Poisson counts is likely to reach `count`, by Chernoff's bound."""
    ratio = jnp.maximum(count / jnp.maximum(expected, 1e-6), 1)
    return (ratio > 1) & (count * (jnp.log(ratio) - 1) + expected > math.log(tests / _FALSE_ALARMS))

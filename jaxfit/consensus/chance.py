"""Whether a value's support could have come about by chance."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.reductions import compute_sum, compute_sums
from jaxfit._core.pytree import PyTree
from jaxfit._solver.sampling import draw_minimal_samples, draw_uniform
from jaxfit.consensus.blocks import Problem
from jaxfit.consensus.pools import Pools
from jaxfit.consensus.scoring import tally
from jaxfit.geometry.algebra import add
from jaxfit.geometry.homography import squares_from
from jaxfit.geometry.rows import Cloud

# The expected number of false matches that is tolerated in a call on pure noise.
_FALSE_ALARMS = 1e-2
# Each hypothesis counts as this many tests, since refinement goes looking for support.
_SEARCH_GAIN = 1e3
# A plane proposes two poses, but weakly, so refinement tries about this many on the other rows.
_TWIN_TESTS = 100
# Support is also counted at these shares of the threshold, where exact data stands out more.
_LEVELS = (1.0, 1 / 4, 1 / 16)
_RINGS = ((2, 6), (6, 16))
_DECOYS = 1024
_DISTINCT = 12


class Decoys(NamedTuple):
    """Weighted rows with no structure: uniform ones and, for matches, real ones mismatched."""

    kinds: list[tuple[PyTree, Array]]

    @classmethod
    def of(cls, problem: Problem) -> "Decoys":
        return cls(_decoys(problem.cloud, problem.pools, problem.seed))


class Chance(NamedTuple):
    """A-contrario tests of a value, whose squared distances in thresholds are `squares`."""

    problem: Problem
    squares: Array
    counts: Array  # how many independent observations each row is
    rate: Array  # at which rows fit by chance: the highest of several estimates

    @classmethod
    def of(
        cls, problem: Problem, decoys: Decoys, value: PyTree, squares: Array, counts: Array
    ) -> "Chance":
        judge, entries = problem.judge, problem.judge.model.entries
        # Rows just outside the threshold show the local density of outliers. Refinement seeks out
        # places where those few are sparse, so each count is raised by its standard error.
        inside = (jnp.where((squares > a * a) & (squares <= b * b), counts, 0) for a, b in _RINGS)
        rows, *rings = compute_sums([counts, *inside])
        rate = jnp.zeros_like(rows)
        for ring, (a, b) in zip(rings, _RINGS, strict=True):
            rate = jnp.maximum(rate, (ring + jnp.sqrt(ring)) / (rows * (b**entries - a**entries)))
        for columns, shares in decoys.kinds:
            rate = jnp.maximum(rate, _hit_rate(judge.squares(value, columns), shares, entries))
        return cls(problem, squares, counts, rate)

    def is_beaten(self, drawn: Array) -> Array:
        """Whether the support is more than the best of `drawn` samples would find in noise."""
        model, cloud = self.problem.judge.model, self.problem.cloud
        rows, supports = self._supports(self.counts)
        if self.problem.pools.uses is None:
            supports *= _distinct_share(cloud.columns, (self.squares <= 1) & (self.counts > 0.5))
        tests = jnp.minimum(
            _log_choose(rows, model.sample_size), jnp.log(_SEARCH_GAIN * drawn.astype(rows.dtype))
        )
        return self._is_rare(
            rows, supports, self.rate, model.sample_size, tests + math.log(model.roots)
        )

    def is_beaten_off(self, plane: Array, searched: bool, *, reach: Array) -> Array:
        """Whether the matches off `plane` agree on an epipole, which any two of them would.

        Unless it was `searched` for among them, the plane's own matches proposed it.
        """
        squares = squares_from(plane, self.problem.cloud.columns) / self.problem.judge.threshold**2
        counts = jnp.where(squares > jnp.square(reach), self.counts, 0)
        rows, supports = self._supports(counts)
        # A match near the plane fits most directions. Transfer errors are √2 Sampson distances.
        near = jnp.minimum(lax.rsqrt(jnp.where(counts > 0, squares, 1) / 2), 1)
        rate = compute_sum(counts * near * (2 / np.pi + (1 - 2 / np.pi) * near * near)) / rows
        tests = _log_choose(rows, 2) if searched else jnp.full_like(rows, math.log(_TWIN_TESTS))
        return self._is_rare(rows, supports, jnp.maximum(rate, self.rate), 2, tests)

    def _supports(self, counts: Array) -> tuple[Array, Array]:
        within = (jnp.where(self.squares <= level**2, counts, 0) for level in _LEVELS)
        rows, *supports = compute_sums([counts, *within])
        return rows, jnp.stack(supports)

    def _is_rare(self, rows: Array, supports: Array, rate: Array, free: int, tests: Array) -> Array:
        levels = jnp.asarray(_LEVELS, rows.dtype) ** self.problem.judge.model.entries
        hits, trials = jnp.maximum(supports - free, 0), jnp.maximum(rows - free, 1)
        tail = _log_tail(hits, trials, jnp.clip(rate * levels, 1e-12, 1))
        return jnp.any(tests + tail < math.log(_FALSE_ALARMS))


def _log_choose(count: Array, chosen: int) -> Array:
    return add(jnp.log(jnp.maximum(count - k, 1) / (k + 1)) for k in range(chosen))


def _decoys(cloud: Cloud, pools: Pools, seed: Array) -> list[tuple[PyTree, Array]]:
    parts, structure = jax.tree.flatten(cloud.columns)
    dtype, live = cloud.weights.dtype, (cloud.weights != 0).astype(cloud.weights.dtype)
    uniform, counter = [], 0
    for part in parts:
        flat = part.reshape(-1, len(live))
        count, *moments = compute_sums([live, *(live * flat), *(live * flat * flat)])
        mean, square = jnp.stack(moments).reshape(2, -1) / count
        side = jnp.sqrt(12 * jnp.maximum(jnp.max(square - mean * mean), 0))
        draws = draw_uniform(~seed, counter + lax.iota(np.int32, len(flat) * _DECOYS))
        counter += draws.size
        box = mean[:, None] + side * (draws.reshape(-1, _DECOYS).astype(dtype) - 0.5)
        uniform.append(box.reshape(*part.shape[:-1], _DECOYS))
    ones = jnp.ones(_DECOYS, dtype)
    kinds = [(jax.tree.unflatten(structure, uniform), ones)]
    if len(parts) == 1:
        return kinds
    order = pools.order
    first, other = draw_minimal_samples(~seed, lax.iota(np.int32, _DECOYS), 2, order.count)
    paired = [order.pick(part, other if index else first) for index, part in enumerate(parts)]
    shares = ones
    if pools.uses is not None:
        shares /= order.pick(pools.uses, first).astype(dtype) * order.pick(pools.uses, other)
    return [*kinds, (jax.tree.unflatten(structure, paired), shares)]


def _hit_rate(squares: Array, weights: Array, entries: int) -> Array:
    """The share of rows within the threshold, read off the narrowest band that holds enough."""
    widths = (1, 4, 16, 64)
    total, *sums = compute_sums(
        [weights, *(jnp.where(squares <= w**2, weights, 0) for w in widths)]
    )
    counts = jnp.stack(sums)
    rates = (counts + 1) / (total * jnp.asarray(widths, squares.dtype) ** entries)
    rate = rates[-1]
    for band in reversed(range(len(widths) - 1)):
        rate = jnp.where(counts[band] >= 8, rates[band], rate)
    return rate


def _distinct_share(columns: PyTree, inliers: Array) -> Array:
    """The share of inliers that repeat no other's point, estimated from the first few."""
    parts = [part.reshape(-1, len(inliers)) for part in jax.tree.leaves(columns)]
    if min(map(len, parts)) == 1:  # a lone number is no point, and may well repeat
        parts = [jnp.concatenate(parts)]

    def claim(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        left, picked = carry
        row = jnp.argmax(left)
        picked += left[row]
        for part in parts:
            left &= functools.reduce(jnp.logical_or, [entry != entry[row] for entry in part])
        return left, picked

    left, picked = run_fori_loop(_DISTINCT, claim, (inliers, jnp.zeros((), np.int32)))
    [claimed] = tally([inliers & ~left])
    dtype = parts[0].dtype
    return picked.astype(dtype) / jnp.maximum(claimed, 1).astype(dtype)


def _log_tail(hits: Array, trials: Array, rate: Array) -> Array:
    """About the log of the chance of at least `hits` successes, by Stirling's formula."""
    share = jnp.minimum(hits / trials, 1)
    xlogy = jax.scipy.special.xlogy
    divergence = xlogy(share, share / rate) + xlogy(1 - share, (1 - share) / (1 - rate))
    spread = jnp.maximum(2 * np.pi * hits * (1 - share), 1)
    return jnp.where(share > rate, -trials * divergence - 0.5 * jnp.log(spread), 0)

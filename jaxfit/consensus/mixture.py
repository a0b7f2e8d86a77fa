"""Several structures as a mixture, refitted and relabelled together.

A structure's noise is Student's t, and a row's prior is what its neighbours belong to.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.chunking import map_slices
from jaxfit._backend.control_flow import run_conditional, run_fori_loop, run_while_loop
from jaxfit._backend.fusion import fuse_kernel, insert_fusion_barrier, materialize_result
from jaxfit._backend.indexing import gather_rows, take_clipped
from jaxfit._backend.reductions import compute_sum, compute_sums
from jaxfit._core.pytree import PyTree
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.consensus.blocks import Problem
from jaxfit.consensus.chance import Chance, Decoys
from jaxfit.consensus.neighbours import Layout
from jaxfit.consensus.scoring import REACH, Judge, Tapered
from jaxfit.consensus.search import optimise
from jaxfit.geometry import rows
from jaxfit.geometry.algebra import add

# So many neighbours set a row's prior, this many times after each refit.
_VOTERS, _VOTES = 8, 2
# So much of the prior is the structures' share of all rows.
_GLOBAL_PRIOR = 0.01
# The noise has this many degrees of freedom, and a width in this range of thresholds.
_TAILS, _WIDTHS = 3, (0.25, 2.0)
# What a structure costs, in nats for each degree of freedom and each e-fold of the number of rows.
_COST = 2
_LOCAL_STEPS, _LOCAL_TOL = 2, 0.03
# A structure is not refitted until its rows, or the width of its noise, change by this share.
_STALE = 0.02
# Relabelling stops once it would stay below its bar even if it gained this many times as fast.
_HOPE = 2


class Mixture(NamedTuple):
    """A slot for each structure. Arrays over slots and outliers have the outliers last."""

    values: PyTree
    active: Array
    widths: Array  # of the noise, in thresholds
    rates: Array  # at which outliers fall within the threshold
    squares: Array  # (slots, n): distances, in thresholds
    fitted: Array  # (slots, n): the memberships that each value has settled on, or zeros
    prior: Array  # (slots + 1, n)
    memberships: Array  # (slots + 1, n)
    merit: Array  # the log-likelihood against all outliers, less what the structures cost

    @classmethod
    def empty(cls, problem: Problem, slots: int) -> "Mixture":
        weights = problem.cloud.weights
        value = rows.blank_value(problem.judge.model, problem.cloud.columns)
        values = jax.tree.map(lambda leaf: jnp.stack([leaf] * slots), value)
        outliers = jnp.eye(slots + 1, 1, -slots, weights.dtype) * jnp.ones_like(weights)
        ones, squares = jnp.ones(slots, weights.dtype), outliers[:-1] + np.inf
        return cls(
            values, ones < 0, ones, ones, squares, outliers[:-1], outliers, outliers, 0 * ones[0]
        )

    def odds(self, judge: Judge, squares: Array) -> Array:
        """The density of each structure's rows at these squared distances, over the outliers'."""
        odds = _odds(judge.model.entries, squares, self.widths[:, None], self.rates[:, None])
        return jnp.where(self.active[:, None], odds, 0)

    def without(self, dropped: Array) -> "Mixture":
        """With these slots emptied. Their rows have no say in the next vote."""
        rows = jnp.append(dropped, False)[:, None]
        return self._replace(
            active=self.active & ~dropped,
            fitted=jnp.where(rows[:-1], 0, self.fitted),
            memberships=jnp.where(rows, 0, self.memberships),
        )


def _odds(entries: int, squares: Array, width: Array, rate: Array) -> Array:
    power = (_TAILS + entries) / 2
    peak = math.gamma(power) / (math.gamma(_TAILS / 2) * math.gamma(entries / 2 + 1))
    density = peak / width**entries * lax.rsqrt(1 + squares / width**2) ** (_TAILS + entries)
    return jnp.where(squares < REACH**2, density / jnp.maximum(rate, 1e-12), 0)


class _Slot(NamedTuple):
    """What a refit changes of one structure."""

    value: PyTree
    width: Array
    squares: Array
    fitted: Array


def relabelling(
    problem: Problem, layout: Layout, drawn: int
) -> Callable[[Mixture, Array, Array], tuple[Mixture, Array]]:
    """A function that refits and relabels a mixture so many times, while its merit may pass a bar.

    If it does pass, the function also tells which structures are false: no better than the best of
    `drawn` samples of noise.
    """
    judge, cloud, entries = problem.judge, problem.cloud, problem.judge.model.entries
    weights, counts = problem.pools.evidence(cloud.weights), problem.counts
    decoys, voters = Decoys.of(problem), _Voters.of(layout, weights)
    price = _COST * judge.model.dimensions * jnp.log(compute_sum(counts))

    def refit(slot: _Slot, own: Array) -> _Slot:
        alone = problem.among(problem.pools.evidence(own))
        loss, tol = Tapered(REACH, (REACH / slot.width) ** 2), jnp.asarray(_LOCAL_TOL, own.dtype)
        refined = optimise(alone, slot.value, loss, jnp.int32(_LOCAL_STEPS), tol)
        value = judge.model.perturb(refined.anchor, refined.step)
        squares = judge.squares(value, cloud.columns)
        width = _width(entries, squares, own * weights, slot.width)
        steady = abs(width - slot.width) <= _STALE * width
        return _Slot(value, width, squares, jnp.where(steady, own, 0))

    def updated(slot: _Slot, own: Array, outliers: Array) -> tuple[_Slot, Array, Array]:
        change, size = compute_sums(
            insert_fusion_barrier([weights * abs(own - slot.fitted), weights * own])
        )
        slot = run_conditional(change >= _STALE * size, functools.partial(refit, slot, own), slot)
        rate = Chance.of(problem, decoys, slot.value, slot.squares, counts * (own + outliers)).rate
        return slot, rate, _odds(entries, slot.squares, slot.width, rate)

    def sweep(old: Mixture) -> Mixture:
        def if_active(given: tuple[Array, Array, _Slot, Array]) -> tuple[_Slot, Array, Array]:
            active, own, slot, rate = given
            idle = slot, rate, jnp.zeros_like(own)
            return run_conditional(active, lambda: updated(slot, own, old.memberships[-1]), idle)

        slots = _Slot(old.values, old.widths, old.squares, old.fitted)
        (values, widths, squares, fitted), rates, odds = map_slices(
            fuse_kernel(if_active), (old.active, old.memberships[:-1], slots, old.rates)
        )
        new = old._replace(
            values=values, widths=widths, rates=rates, squares=squares, fitted=fitted
        )
        odds = insert_fusion_barrier(jnp.concatenate([odds, jnp.ones_like(odds[:1])]))

        def vote(_: Array, mixture: Mixture) -> Mixture:
            prior = voters.prior(mixture, weights)
            total = materialize_result(lambda: add(prior * odds))
            merit = compute_sum(insert_fusion_barrier(counts * jnp.log(total))) - price * jnp.sum(
                mixture.active
            )
            scale = materialize_result(lambda: 1 / total)
            return mixture._replace(prior=prior, memberships=prior * odds * scale, merit=merit)

        return run_fori_loop(_VOTES, vote, new)

    def false_ones(mixture: Mixture) -> Array:
        # Rows that fit two structures are evidence for neither, or one could pass for two.
        fits = mixture.active[:, None] & (mixture.squares <= 1)
        claims = add(fits.astype(np.int32))

        def is_false(slot: tuple[Array, ...]) -> Array:
            active, own, squares, rate = slot
            # A row in another's tail could have been won, so it counts as a trial in full.
            support = jnp.where((claims == 1) & (squares <= 1), own + mixture.memberships[-1], 0)
            free = counts * jnp.where(claims == 0, 1, support)
            test = Chance(problem, squares, free, rate)
            return run_conditional(active, lambda: ~test.is_beaten(jnp.int32(drawn)), active)

        slots = mixture.active, mixture.memberships[:-1], mixture.squares, mixture.rates
        return map_slices(fuse_kernel(is_false), slots)

    def settled(mixture: Mixture, refits: Array, bar: Array) -> tuple[Mixture, Array]:
        def has_hope(carry: tuple[Array, Array, Mixture]) -> Array:
            done, before, mixture = carry
            rise = (
                _HOPE * jnp.maximum(mixture.merit - before, 0) * (refits - done).astype(bar.dtype)
            )
            return (done < refits) & ((done < 2) | (mixture.merit + rise > bar))

        start = jnp.zeros((), np.int32), mixture.merit, mixture
        mixture = run_while_loop(has_hope, lambda c: (c[0] + 1, c[2].merit, sweep(c[2])), start)[2]
        none = jnp.zeros_like(mixture.active)
        return mixture, run_conditional(mixture.merit > bar, lambda: false_ones(mixture), none)

    return settled


def _width(entries: int, squares: Array, weights: Array, width: Array) -> Array:
    """A step towards the likeliest width of the noise."""
    tail = jnp.where(squares < REACH**2, squares / (squares + width * width), 0)
    pull, total = compute_sums(insert_fusion_barrier([weights * tail, weights]))
    factor = jnp.sqrt((_TAILS + entries) / entries * pull * safe_reciprocal(total))
    return jnp.clip(width * factor, *_WIDTHS)


class _Voters(NamedTuple):
    """Each row's `neighbours`, the `say` of each, and the say that goes to the outliers."""

    neighbours: Array
    say: Array
    distant: Array

    @classmethod
    def of(cls, layout: Layout, weights: Array) -> "_Voters":
        neighbours, affinities = layout.neighbours[:_VOTERS], layout.affinities(_VOTERS)
        theirs = take_clipped(weights, neighbours)
        # The vote of a neighbour that is not near, by its own standards, goes to the outliers.
        return cls(neighbours, theirs * affinities, add(theirs * (1 - affinities)))

    def prior(self, mixture: Mixture, weights: Array) -> Array:
        def count(slot: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            is_outliers, active, own = slot

            def votes() -> tuple[Array, Array]:
                theirs = materialize_result(lambda: gather_rows(own, self.neighbours))
                local = add(theirs * self.say) + jnp.where(is_outliers, self.distant, 0)
                return local, compute_sum(insert_fusion_barrier(own * weights))

            return run_conditional(active, votes, (jnp.zeros_like(own), jnp.zeros_like(own[0])))

        last = np.arange(len(mixture.memberships)) == len(mixture.active)
        local, overall = map_slices(
            fuse_kernel(count), (last, jnp.append(mixture.active, True), mixture.memberships)
        )
        # Outliers stay possible, however well the structures explain the rest.
        overall = insert_fusion_barrier(
            _GLOBAL_PRIOR * (overall / jnp.sum(overall) + (0.01 * last).astype(overall.dtype))
        )
        share = materialize_result(lambda: (1 - _GLOBAL_PRIOR) * safe_reciprocal(add(local)))
        scale = materialize_result(
            lambda: 1 / (jnp.where(share > 0, 1 - _GLOBAL_PRIOR, 0) + jnp.sum(overall))
        )
        return materialize_result(lambda: (local * share + overall[:, None]) * scale)

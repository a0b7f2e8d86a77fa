"""The search for the best-supported value: sample, optimise what is promising, keep the best."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.chunking import map_slices
from jaxfit._backend.control_flow import run_conditional, run_while_loop, select_tree
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._core.pytree import PyTree
from jaxfit.consensus import parallax
from jaxfit.consensus.blocks import Evidence, Problem, Sampler, Scored, in_parts, sample
from jaxfit.consensus.noise import focus_for, suited_loss
from jaxfit.consensus.scoring import REACH, WHOLE, Judge, Tapered
from jaxfit.geometry import rows
from jaxfit.geometry.epipolar import Epipolar
from jaxfit.geometry.refinement import Refined, objective_at, refine
from jaxfit.nonlinear.levenberg import default_tol

# Small problems are cheap, and the noisiest. Samples times rows come to at least this many.
_LEAST_WORK = 1 << 15
# Samples near the record are optimised too, until that has cost this many rows in all.
_SPARE_ROWS = 1024
# Few samples are precise enough for a narrow focus. Each 1 / focus adds samples and optimisations.
_SAMPLES_FOR_FOCUS, _OPTIMISATIONS_FOR_FOCUS = 64, 4
_ROUGH_STEPS, _FINE_STEPS, _FINAL_STEPS = 4, 8, 100
_LOCAL_TOL = 0.03
_ROUGH_REACH = 1.5  # times that of the focused score


class Outcome(NamedTuple):
    """Where the search stands. `refined` is the latest refinement, under `loss`."""

    sampler: Sampler
    miss: Array  # the log of the chance that a sample holds an outlier of the best value
    optimised: Array
    off_plane: parallax.Progress
    refined: Refined
    loss: Tapered  # in thresholds
    finished: Array

    @property
    def found(self) -> Array:
        return self.sampler.best.score >= 0


def search(problem: Problem) -> Outcome:
    """Alternate sampling and refinement. The last round refines the best value to convergence.

    Local and final refinement are one piece of the program, so that it compiles once.
    """
    judge, cloud, pools = problem.judge, problem.cloud, problem.pools
    model, dtype, count = judge.model, cloud.weights.dtype, pools.order.count
    evidence, part = Evidence.of(problem), functools.partial(in_parts, model)

    def advance(outcome: Outcome) -> Outcome:
        sampler, off_plane, focused = outcome.sampler, outcome.off_plane, judge
        squares = judge.squares(sampler.best.value, cloud.columns)
        suited = suited_loss(model, squares, evidence.shares, count)
        miss = pools.log_miss((squares <= 1) & (cloud.weights != 0), model.sample_size, dtype)
        if judge.kind == "magsac":
            focused = judge.replace(focus=focus_for(suited))
            sampler = _rescored(sampler, evidence, focused)
        needed, lenient = _effort(problem, miss, focused.focus, outcome.optimised)
        sampler = part(sample)(problem.replace(judge=focused), evidence, sampler, needed, lenient)

        # If no sample was promising, the best of them is optimised all the same.
        lone = ~sampler.promising & ~outcome.found & (sampler.record.score >= 0)
        start = select_tree(lone, sampler.record.value, sampler.candidate.value)
        rough = sampler.promising | lone
        last, best = ~rough, sampler.best
        # A minimal sample's value needs a wide and blunt loss to find its rows.
        loss = select_tree(
            rough, Tapered(REACH * jnp.minimum(_ROUGH_REACH * focused.focus, 1), 1), suited
        )
        fitted, handicap = problem, jnp.zeros((), np.int32)
        if isinstance(model, Epipolar):
            start, loss, off_plane = run_conditional(
                last & outcome.found,
                lambda: part(parallax.propose)(problem, best.value, squares, suited, off_plane),
                (start, loss, off_plane),
            )
            last &= off_plane.rounds == outcome.off_plane.rounds
        if isinstance(model, Epipolar) and model.calibrated:
            level = off_plane.levelled & ~outcome.off_plane.levelled
            fitted = problem.among(~level | parallax.on_plane(problem, off_plane.plane, suited))
            # Any few outliers can be fitted exactly, so they do not outweigh the plane's own fit.
            few = jnp.minimum(model.freedom / count.astype(dtype), 1) * WHOLE
            handicap = jnp.where(level, few.astype(np.int32), 0)

        start, loss = select_tree(last, (best.value, suited), (start, loss))
        steps = jnp.where(last, _FINAL_STEPS, jnp.where(rough, _ROUGH_STEPS, _FINE_STEPS))
        tol = jnp.where(last, default_tol(len(squares), dtype), _LOCAL_TOL).astype(dtype)
        refined = part(optimise)(fitted, start, loss, steps, tol)
        scored = evidence.assess(focused, model.perturb(refined.anchor, refined.step))
        better = jnp.where(last, outcome.found, scored.score > best.score - handicap)
        sampler = sampler._replace(best=select_tree(better, scored, best))
        return Outcome(sampler, miss, outcome.optimised + 1, off_plane, refined, loss, last)

    return run_while_loop(lambda outcome: ~outcome.finished, advance, _blank(problem))


def _effort(problem: Problem, miss: Array, focus: Array, optimised: Array) -> tuple[Array, Array]:
    """How many samples are needed in all, and whether those near the record are optimised."""
    count, narrowing = problem.pools.order.count.astype(miss.dtype), 1 / focus - 1
    needed = jnp.where(miss < 0, jnp.log1p(-problem.confidence) / miss, np.inf)
    needed = jnp.maximum(needed, _LEAST_WORK / count) + _SAMPLES_FOR_FOCUS * narrowing
    spare = jnp.maximum(_SPARE_ROWS / count, _OPTIMISATIONS_FOR_FOCUS * narrowing)
    return needed, optimised.astype(miss.dtype) < spare


def optimise(problem: Problem, start: PyTree, loss: Tapered, steps: Array, tol: Array) -> Refined:
    """Refine `start` under `loss`, which is in thresholds."""
    judge, cloud = problem.judge, problem.cloud
    inliers = jnp.where(judge.squares(start, cloud.columns) <= 1, cloud.weights, 0)
    anchor, loss = judge.model.prepare(start, cloud.columns, inliers), loss.times(judge.threshold)
    objective = objective_at(
        judge.model, anchor, cloud, loss, bounded=True, weights=problem.weights
    )
    return refine(objective, anchor, steps, tol)


def _rescored(sampler: Sampler, evidence: Evidence, judge: Judge) -> Sampler:
    both = jax.tree.map(lambda *pair: jnp.stack(pair), sampler.record, sampler.best)
    scores = map_slices(fuse_kernel(lambda value: evidence.assess(judge, value).score), both.value)
    record, best = jnp.where(both.score < 0, both.score, scores)
    return sampler._replace(
        record=sampler.record._replace(score=record), best=sampler.best._replace(score=best)
    )


def _blank(problem: Problem) -> Outcome:
    model, cloud = problem.judge.model, problem.cloud
    dtype = cloud.weights.dtype

    value = rows.blank_value(model, cloud.columns)
    anchor = jax.eval_shape(model.prepare, value, cloud.columns, cloud.weights)
    anchor = jax.tree.map(lambda leaf: jnp.full(leaf.shape, np.nan, dtype), anchor)
    count, no, zero = jnp.zeros((), np.int32), jnp.zeros((), bool), jnp.zeros((), dtype)
    nothing = Scored(value, count - 1, count)
    return Outcome(
        Sampler(count, nothing, nothing, nothing, no),
        miss=zero,
        optimised=count,
        off_plane=parallax.Progress.start(dtype),
        refined=Refined.blank(anchor, model.freedom, dtype),
        loss=Tapered(zero, zero),
        finished=no,
    )

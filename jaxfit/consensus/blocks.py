"""Minimal samples in blocks: solve them all, preview them on a few rows, score the winner."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop, select_tree
from jaxfit._backend.fusion import fuse_kernel, run_unfused_call
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._solver.sampling import draw_low_discrepancy_indices, draw_minimal_samples
from jaxfit.consensus.pools import Pools
from jaxfit.consensus.scoring import WHOLE, Judge, as_shares
from jaxfit.geometry import rows
from jaxfit.geometry.epipolar import Epipolar
from jaxfit.geometry.model import ChartedModel

_BLOCK = 64
# A block is previewed on windows of rows, until a value as good as the best would hit _HITS rows.
_WINDOW = 64
_WINDOWS = 16
_HITS = 8
# Noise often hides which of two samples leads to the better optimum, so this is near the record.
_NEAR = 0.7


class Problem(PyTreeNode):
    """What to search, and for how long."""

    judge: Judge
    cloud: rows.Cloud
    pools: Pools
    weights: Array | None
    seed: Array
    confidence: Any = None
    max_hypotheses: Any = None
    guided: bool = static_field(default=False)

    @property
    def counts(self) -> Array:
        """How many independent observations each row is."""
        floats = self.cloud.weights
        given = floats if self.weights is None else validation.as_counts(self.weights, floats.dtype)
        return self.pools.evidence(given)

    def among(self, shares: Array) -> "Problem":
        """With each row's weight scaled by its share."""
        weights = self.cloud.weights * shares.astype(self.cloud.weights.dtype)
        return self.replace(cloud=self.cloud._replace(weights=weights), weights=weights)


def in_parts(model: ChartedModel, fun: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fun`, as a kernel of its own if the model's search is long.

    A kernel's time to compile grows faster than its length. Each further one adds microseconds.
    """
    return (
        functools.partial(run_unfused_call, fuse_kernel(fun))
        if isinstance(model, Epipolar)
        else fun
    )


class Scored(NamedTuple):
    value: PyTree
    score: Array
    inliers: Array  # as a share of WHOLE


class Sampler(NamedTuple):
    drawn: Array
    record: Scored  # the best before any optimisation; its score is -1 until a sample is usable
    best: Scored
    candidate: Scored
    promising: Array


class Evidence(NamedTuple):
    """The rows that values are scored on."""

    columns: PyTree
    shares: Array
    decoys: PyTree | None  # the same matches, mismatched
    preview: tuple[PyTree, Array]  # columns and shares, in windows that each cover the rows evenly

    @classmethod
    def of(cls, problem: Problem) -> "Evidence":
        columns, pools, order = problem.cloud.columns, problem.pools, problem.pools.order
        shares = as_shares(pools.evidence(problem.cloud.weights))
        windows = min(-(-len(shares) // _WINDOW), _WINDOWS)
        places = draw_low_discrepancy_indices(problem.seed, windows * _WINDOW, order.count)
        some, weights = jax.tree.map(lambda x: order.pick(x, places), (columns, shares))
        # Tied to the data, since on an explicit mesh `vmap` cannot slice a constant per member.
        probe = jax.tree.leaves(some)[0].reshape(-1, len(places))[0]
        decoys = None
        if len(jax.tree.leaves(columns)) == 2 and pools.uses is None:
            first, second = columns
            shuffled = draw_low_discrepancy_indices(~problem.seed, len(shares), order.count)
            decoys = first, order.pick(second, shuffled)
        return cls(
            columns, shares, decoys, (some, jnp.where(jnp.isnan(probe), 0, as_shares(weights)))
        )

    def assess(self, judge: Judge, value: PyTree) -> Scored:
        score, inliers = judge.support(value, self.columns, self.shares)
        if self.decoys is not None:
            # What mismatched rows would score too is no evidence, as where many share one point.
            score -= judge.support(value, self.decoys, self.shares)[0]
        # A negative score stands for no value, and the search would wait for one for ever.
        return Scored(value, jnp.maximum(score, 0), inliers)


def sample(
    problem: Problem, evidence: Evidence, sampler: Sampler, needed: Array, lenient: Array
) -> Sampler:
    """Sample until `needed` are drawn, or a candidate sets a record or, if `lenient`, nears it."""
    possible = problem.cloud.finite & (problem.pools.order.count >= problem.judge.model.sample_size)

    def go_on(sampler: Sampler) -> Array:
        drawn = sampler.drawn
        more = (drawn < problem.max_hypotheses) & (drawn.astype(needed.dtype) < needed)
        return possible & more & ~sampler.promising

    def block(sampler: Sampler) -> Sampler:
        return _consider(problem, sampler, _block_winner(problem, evidence, sampler), lenient)

    return run_while_loop(go_on, block, sampler._replace(promising=jnp.zeros((), bool)))


def _block_winner(problem: Problem, evidence: Evidence, sampler: Sampler) -> Scored:
    model, pools = problem.judge.model, problem.pools
    numbers = sampler.drawn + lax.iota(np.int32, _BLOCK)
    sizes = pools.for_block(_BLOCK)
    # As a call of its own, the hashing is not repeated inside every gather.
    ranks = fuse_kernel(
        lambda: draw_minimal_samples(problem.seed, numbers, model.sample_size, sizes)
    )()
    values, usable = rows.hypotheses(model, problem.cloud.columns, pools.order, ranks)
    usable &= jnp.tile(numbers < problem.max_hypotheses, model.roots)
    winner = jnp.argmax(jnp.where(usable, _preview(problem, evidence.preview, values, sampler), -1))
    candidate = evidence.assess(problem.judge, rows.pick_hypothesis(values, winner))
    return candidate._replace(score=jnp.where(usable[winner], candidate.score, -1))


def _consider(problem: Problem, sampler: Sampler, candidate: Scored, lenient: Array) -> Sampler:
    # With hardly more inliers than its own sample, a value has nothing to be optimised on.
    count, size = problem.pools.order.count.astype(np.float32), problem.judge.model.sample_size
    least = jnp.minimum((size + jnp.maximum(1.5, count / 500)) / count, 0.5) * WHOLE
    record = sampler.record.score
    bar = jnp.where(lenient, (_NEAR * record).astype(np.int32), record)
    return Sampler(
        drawn=sampler.drawn + jnp.minimum(_BLOCK, problem.max_hypotheses - sampler.drawn),
        record=select_tree(candidate.score > record, candidate, sampler.record),
        best=sampler.best,
        candidate=candidate,
        promising=(candidate.score > bar) & (candidate.inliers.astype(np.float32) >= least),
    )


def _preview(problem: Problem, preview: PyTree, values: PyTree, sampler: Sampler) -> Array:
    """Each value's score on as few rows as can tell a good one from the rest."""
    windows = len(preview[1]) // _WINDOW
    # Structures far rarer than this are beyond the budget, so need not be looked for.
    rarest = problem.max_hypotheses.astype(np.float32) ** (-1 / problem.judge.model.sample_size) / 3
    share = jnp.maximum(
        sampler.best.inliers.astype(np.float32) / WHOLE, 0 if problem.guided else rarest
    )
    wanted = jnp.minimum(jnp.ceil(_HITS / (_WINDOW * share)), windows).astype(np.int32)

    def look(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        seen, scores = carry
        turn = lax.div(sampler.drawn, np.int32(_BLOCK)) + seen
        start = lax.rem(turn, np.int32(windows)) * _WINDOW
        window = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, _WINDOW, -1), preview)
        return seen + 1, scores + jax.vmap(lambda v: problem.judge.score(v, *window), -1)(values)

    none = jnp.zeros(_BLOCK * problem.judge.model.roots, np.int32)
    return run_while_loop(lambda carry: carry[0] < wanted, look, (jnp.zeros((), np.int32), none))[1]

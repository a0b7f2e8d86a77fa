"""The search for several structures at once.

Each round adds, splits or removes a structure, and lets the mixture settle. The change is kept if
it raises the likelihood by more than the structures cost, and each still beats chance on its own.
An older structure that no longer does was made of the new one's rows, and is removed.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop, select_tree
from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.indexing import take_clipped
from jaxfit._core.pytree import PyTree
from jaxfit._solver.sampling import (
    draw_masked_rows,
    draw_minimal_samples,
    draw_uniform,
    fold_in_seed,
)
from jaxfit.consensus.blocks import Problem
from jaxfit.consensus.mixture import Mixture, relabelling
from jaxfit.consensus.neighbours import Layout
from jaxfit.consensus.scoring import as_shares
from jaxfit.geometry import rows

# A patch is a row's nearest neighbours. Most samples come from one patch.
PATCH = 32
_BLOCKS, _BLOCK, _JUDGES = 8, 64, 256
_REFITS = 6
_ADD, _SPLIT, _REMOVE = range(3)
# The search ends when every move has failed on every structure, and this many times more.
_PATIENCE = 6
_ROUNDS_A_SLOT = 60


class _Progress(NamedTuple):
    mixture: Mixture
    rounds: Array
    failures: Array  # in a row


def find(problem: Problem, layout: Layout, slots: int) -> tuple[Mixture, Array]:
    """The best mixture found, and the number of rounds."""
    cloud, model = problem.cloud, problem.judge.model
    settled = relabelling(problem, layout, _BLOCKS * _BLOCK)
    possible = cloud.finite & (problem.pools.order.count > model.sample_size)

    def go_on(progress: _Progress) -> Array:
        patience = 3 * (_PATIENCE + jnp.sum(progress.mixture.active))
        return (
            possible & (progress.failures < patience) & (progress.rounds < _ROUNDS_A_SLOT * slots)
        )

    def attempt(progress: _Progress) -> _Progress:
        mixture, rounds, failures = progress
        seed = fold_in_seed(problem.seed, rounds)
        moved, changed = _move(problem, layout, mixture, failures, seed)
        # A gain of less than a nat is only the iteration still creeping.
        bar, added = mixture.merit + 1, moved.active & ~mixture.active

        def try_out(carry: tuple[Mixture, Array, Array]) -> tuple[Mixture, Array, Array]:
            trial, false = settled(carry[0], jnp.int32(_REFITS), bar)
            sound = ~jnp.any(false) & (trial.merit > bar)
            return trial.without(false), sound, jnp.any(false) & ~jnp.any(false & added)

        trial, better, _ = run_while_loop(
            lambda carry: carry[2], try_out, (moved, changed & False, changed)
        )
        return _Progress(
            select_tree(better, trial, mixture), rounds + 1, jnp.where(better, 0, failures + 1)
        )

    zero = jnp.zeros((), np.int32)
    return run_while_loop(go_on, attempt, _Progress(Mixture.empty(problem, slots), zero, zero))[:2]


def _move(
    problem: Problem, layout: Layout, mixture: Mixture, failures: Array, seed: Array
) -> tuple[Mixture, Array]:
    """Make the move whose turn it is, on the structure whose turn it is, if that can be done."""
    kind, active, memberships = failures % 3, mixture.active, mixture.memberships
    slots, weights = lax.iota(np.int32, len(active)), problem.pools.evidence(problem.cloud.weights)
    count = jnp.sum(active, dtype=np.int32)
    before = jnp.sum(active & (slots < slots[:, None]), 1, np.int32)
    chosen = jnp.argmax(active & (before == failures // 3 % jnp.maximum(count, 1)))

    # A new structure is sought among the outliers, or in one half of the chosen one.
    luck = draw_uniform(seed, lax.iota(np.int32, len(weights)))
    centre = jnp.argmax(jnp.where(weights != 0, memberships[chosen] * luck, -1))
    half = layout.half(memberships[chosen] * weights, centre)
    target = jnp.where(kind == _SPLIT, jnp.where(half, memberships[chosen], 0), memberships[-1])
    # A removal leaves nothing to chance, so it is tried once on each structure.
    room = (count < len(active)) & ((kind == _ADD) | (count > 0))
    possible = jnp.where(kind == _REMOVE, failures // 3 < count, room)
    blocks = jnp.where(possible, jnp.where(kind == _ADD, _BLOCKS, kind == _SPLIT), 0)
    value, found = _propose(problem, layout.neighbours, target * weights, ~seed, blocks)

    adding = kind != _REMOVE
    slot = jnp.where(adding, jnp.argmin(active), chosen)
    here = lax.iota(np.int32, len(memberships))[:, None] == slot
    taken = jnp.where(problem.judge.squares(value, problem.cloud.columns) <= 1, target, 0)
    taken = jnp.where(adding, taken, 0)
    values = jax.tree.map(
        lambda x, new: lax.dynamic_update_index_in_dim(x, new, slot, 0), mixture.values, value
    )
    moved = mixture._replace(
        values=values,
        active=jnp.where(slots == slot, adding, active),
        widths=jnp.where(slots == slot, 1, mixture.widths),
        fitted=jnp.where(here[:-1], 0, mixture.fitted),
        memberships=jnp.where(here, taken, memberships * (1 - taken)),
    )
    return moved, possible & (found | ~adding)


def _propose(
    problem: Problem, neighbours: Array, target: Array, seed: Array, blocks: Array
) -> tuple[PyTree, Array]:
    """The sample's value that best fits the rows weighted by `target`, and whether there is one."""
    judge, columns, size = problem.judge, problem.cloud.columns, problem.judge.model.sample_size
    wanted = target > 0.1 * target[jnp.argmax(target)]  # a long `max` does not fit a kernel
    picks = insert_fusion_barrier(draw_masked_rows(seed, _JUDGES, wanted))
    judges, weights = insert_fusion_barrier(
        jax.tree.map(lambda x: rows.gather(x, picks), (columns, target))
    )
    shares, everyone = insert_fusion_barrier(as_shares(weights)), rows.Order.of(len(target), None)

    def block(carry: tuple[PyTree, ...]) -> tuple[PyTree, ...]:
        done, *best = carry
        numbers = done * _BLOCK + lax.iota(np.int32, _BLOCK)
        # Three samples in four come from one patch, and the fourth from anywhere.
        anywhere = rows.gather(
            picks, draw_minimal_samples(~seed, numbers, size, jnp.int32(_JUDGES))
        )
        ranks = draw_minimal_samples(seed + 1, numbers, size, jnp.int32(len(neighbours)))
        nearby = take_clipped(neighbours.ravel(), ranks * len(target) + anywhere[0])
        local = (numbers % 4 != 0) & (lax.iota(np.int32, size)[:, None] > 0)
        samples = insert_fusion_barrier(jnp.where(local, nearby, anywhere))
        values, usable = rows.hypotheses(judge.model, columns, everyone, samples)
        scores = jax.vmap(lambda value: judge.score(value, judges, shares), -1)(values)
        scores = jnp.where(usable, scores, -1)
        winner = jnp.argmax(scores)
        found = [rows.pick_hypothesis(values, winner), scores[winner]]
        return done + 1, *select_tree(found[1] > best[1], found, best)

    start = (
        jnp.zeros((), np.int32),
        rows.blank_value(judge.model, columns),
        jnp.full((), -1, np.int32),
    )
    _, value, score = run_while_loop(lambda carry: carry[0] < blocks, block, tuple(start))
    return value, score >= 0

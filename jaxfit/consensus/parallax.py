"""Two views in which one plane holds most of the matches.

Any epipole fits the plane, so a wrong one can gather most of the support and end the sampling. Only
the matches off the plane are evidence, so they are searched on their own (Chum et al., 2005).

With known intrinsics the plane does fix the pose, but weakly: a few outliers far from it can hold
the pose degrees away. So the last round fits the plane's matches alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import select_tree
from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.reductions import compute_sums
from jaxfit._core.pytree import PyTree
from jaxfit._solver.sampling import draw_masked_rows, draw_minimal_samples, fold_in_seed
from jaxfit.consensus.blocks import Problem
from jaxfit.consensus.scoring import REACH, Judge, Tapered, as_shares
from jaxfit.geometry import rows
from jaxfit.geometry.epipolar import Epipolar
from jaxfit.geometry.fundamental import Fundamental
from jaxfit.geometry.homography import squares_from
from jaxfit.geometry.model import Pair
from jaxfit.geometry.planes import dominant_plane, through_parallax

# A round tries this many pairs, judged on so many rows, and has its winner optimised.
_PAIRS = 256
_JUDGES = 256
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 16
# Noise spoils the epipole of most pairs of inliers: about this share are of use.
_USEFUL = 1 / 64
# Pairs are judged on the precise rows, those within this share of the loss's reach.
_PRECISE = 0.4
# The plane is fitted alone if it holds this share of the inliers.
_FLAT = 0.8


class Progress(NamedTuple):
    rounds: Array
    plane: Array  # the latest dominant plane's homography
    levelled: Array  # whether the round that fits the plane alone has come

    @classmethod
    def start(cls, dtype: np.dtype) -> "Progress":
        return cls(jnp.zeros((), np.int32), jnp.zeros((3, 3), dtype), jnp.zeros((), bool))


def on_plane(problem: Problem, plane: Array, loss: Tapered) -> Array:
    """Which matches `plane` maps to within the reach of a `loss` in thresholds."""
    reach = loss.scale * problem.judge.threshold
    return ~(squares_from(plane, problem.cloud.columns) > reach * reach)


def propose(
    problem: Problem, best: PyTree, squares: Array, suited: Tapered, progress: Progress
) -> tuple[PyTree, Tapered, Progress]:
    """A value that shares the dominant plane of `best`, and the loss to optimise it under.

    `rounds` goes up if that is worth doing. `squares` are the rows' squared distances from `best`.
    They and the losses are in thresholds.
    """
    judge, rounds = problem.judge, progress.rounds
    assert isinstance(judge.model, Epipolar)
    columns, weights = problem.cloud.columns, problem.pools.evidence(problem.cloud.weights)
    close, reach = squares <= jnp.square(suited.scale / 2), suited.scale * judge.threshold
    inliers = jnp.where(close, weights, 0)
    plane = dominant_plane(judge.model.fundamental(best), columns, inliers, reach)
    off = jnp.where(on_plane(problem, plane, suited), 0, weights)
    explained, total, support = compute_sums(
        insert_fusion_barrier([jnp.where(close, off, 0), off, inliers])
    )
    # A better epipole would explain at least as many.
    miss = jnp.log1p(-_USEFUL * jnp.square(explained / total))
    tried = (rounds * _PAIRS).astype(miss.dtype)
    unsure = (tried * miss > jnp.log1p(-problem.confidence)) & (rounds < _MOST_ROUNDS)

    # Every other round seeks a rival among the rows that `best` leaves out. A rival may have more
    # noise, so for every other one of those, the noise of `best` is not assumed.
    among = jnp.where(close & (rounds % 2 == 1), 0, off)
    rough = rounds % 4 == 1
    focus = jnp.where(rough, 1, suited.scale * (_PRECISE / REACH))
    seed = fold_in_seed(problem.seed, rounds)
    of_pairs = judge.replace(model=Fundamental(), kind="magsac", focus=focus)
    matrix = _best_pair(of_pairs, plane, columns, among, seed)
    value = judge.model.from_fundamental(matrix, columns, inliers)
    more = (unsure | (rounds < _LEAST_ROUNDS)) & ~progress.levelled
    level = ~more & ~progress.levelled & (explained < (1 - _FLAT) * support)
    level &= judge.model.calibrated
    value, loss = (
        select_tree(level, best, value),
        select_tree(rough & ~level, Tapered(REACH, 1), suited),
    )
    return value, loss, Progress(rounds + (more | level), plane, progress.levelled | level)


def _best_pair(judge: Judge, plane: Array, columns: Pair, weights: Array, seed: Array) -> Array:
    picks = insert_fusion_barrier(draw_masked_rows(seed, _JUDGES, weights > 0))
    columns, weights = insert_fusion_barrier(
        jax.tree.map(lambda x: rows.gather(x, picks), (columns, weights))
    )
    ranks = insert_fusion_barrier(
        draw_minimal_samples(~seed, lax.iota(np.int32, _PAIRS), 2, jnp.int32(_JUDGES))
    )
    pairs = insert_fusion_barrier(jax.tree.map(lambda part: rows.gather(part, ranks), columns))
    values, shares = insert_fusion_barrier([through_parallax(plane, pairs), as_shares(weights)])
    scores = jax.vmap(lambda value: judge.score(value, columns, shares), -1)(values)
    return rows.pick_hypothesis(values, jnp.argmax(scores))

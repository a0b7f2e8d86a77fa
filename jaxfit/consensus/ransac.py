"""`ransac`: one model among outliers."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.batch_schedule import call_per_batch_element
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.result_builder import mask_failed_outputs, select_status
from jaxfit._solver.sampling import derive_seed
from jaxfit.consensus.blocks import Problem
from jaxfit.consensus.chance import Chance, Decoys
from jaxfit.consensus.pools import Pools
from jaxfit.consensus.scoring import SCORES, Judge
from jaxfit.consensus.search import Outcome, search
from jaxfit.geometry import rows
from jaxfit.geometry.custom import charted
from jaxfit.geometry.epipolar import Epipolar, Scene
from jaxfit.geometry.fitting import distances
from jaxfit.geometry.model import Model
from jaxfit.geometry.refinement import GeometryResult, conclude, is_determined, objective_at


class RansacResult(GeometryResult):
    """The result of `ransac`. Its `steps` is the number of samples drawn.

    Attributes:
        inliers: Which live rows have `model.residuals(value, data) <= threshold`.
        confidence: The chance that some sample held only such inliers.
    """

    inliers: Array
    confidence: Array


def ransac(
    key: Array,
    model: Model,
    data: PyTree,
    *,
    threshold: ArrayLike,
    weights: ArrayLike | None = None,
    priority: ArrayLike | None = None,
    confidence: float = 0.999,
    max_hypotheses: int = 10_000,
    score: str = "magsac",
) -> RansacResult:
    """Find the value of `model` that most rows support, and refine it.

    The value returned is a minimum of Σᵢ weightsᵢ · loss(distanceᵢ), for a bounded loss that
    is suited to the inliers' noise. It is `ok` if its support beats chance.

    >>> import jax, jaxfit as jf
    >>> points = [[0, 1], [1, 1], [2, 7], [3, 1], [4, 1], [5, -4], [6, 1], [7, 1]]
    >>> fit = jf.ransac(jax.random.key(0), jf.geometry.Line(), points, threshold=0.1)
    >>> print(fit.value.offset.round(3), fit.inliers.astype(int))
    1.0 [1 1 0 1 1 0 1 1]

    Args:
        key: A PRNG key.
        model: One of `jf.geometry`'s models, or your own `jf.geometry.Model`.
        data: An array with a row a point or, for matches, a tuple of such arrays.
        threshold: The largest distance of an inlier, in the data's units.
        weights: Shape `(n,)`; zero removes a row, even one that holds NaN.
        priority: Shape `(n,)`; rows with a higher one are sampled sooner.
        confidence: Stop once a sample of only inliers has been drawn with this probability.
        max_hypotheses: The limit on samples.
        score: What ranks hypotheses: "count" of inliers, "msac" (truncated squares), or "magsac",
            which averages MSAC over thresholds up to three times `threshold`, or fewer if some
            inliers are far more precise than the rest.

    Returns:
        A `RansacResult` whose `value` is the model's parameters.
    """
    key = validation.as_key(key)
    data, weights, dtype = rows.as_rows(model, data, weights)
    judge = Judge(
        charted(model, data, dtype),
        validation.as_option("threshold", threshold, dtype, ends="()"),
        validation.as_choice("score", score, SCORES),
    )
    options = _Options(
        validation.as_option("confidence", confidence, dtype, high=1, ends="(]"),
        validation.as_count("max_hypotheses", max_hypotheses, low=1),
        guided=priority is not None,
    )
    if priority is not None:
        priority = validation.as_data("priority", priority, dtype, weights)
        if np.shape(priority) != (rows.length(data),):
            raise ValueError(
                f"`priority` must have one entry a row, not shape {np.shape(priority)}"
            )
    return _ransac(key, judge, data, weights, priority, options)


class _Options(PyTreeNode):
    confidence: Array
    max_hypotheses: Array
    guided: bool = static_field()


@compile_solver
def _ransac(
    key: Array, judge: Judge, data: PyTree, weights: Any, priority: Any, options: _Options
) -> RansacResult:
    # Ordering the rows takes a sort or a scatter, so it stays outside the CPU kernel.
    length = rows.length(data)
    data, weights = rows.at_least_one(data, weights)
    pools = Pools.of(judge.model, data, weights, priority if length else None)
    result = fuse_kernel(_solve)(derive_seed(key), judge, data, weights, pools, options)
    return result.replace(inliers=result.inliers[:length])


def _solve(
    seed: Array, judge: Judge, data: PyTree, weights: Any, pools: Pools, options: _Options
) -> RansacResult:
    model = judge.model
    cloud = rows.Cloud.of(model, data, weights)
    problem = Problem(
        judge,
        cloud,
        pools,
        weights,
        seed,
        options.confidence,
        options.max_hypotheses,
        options.guided,
    )
    held = lax.stop_gradient(problem)
    # In several kernels too, the members of a batch go one by one, and each stops when it is done.
    outcome, status = (
        call_per_batch_element(_find, held)
        if isinstance(model, Epipolar)
        else fuse_kernel(_find)(held)
    )

    loss, anchor = outcome.loss.times(judge.threshold), outcome.refined.anchor
    objective = objective_at(model, anchor, cloud, loss, bounded=True, weights=weights)
    described = conclude(model, objective, outcome.refined, cloud.centres, status)
    found = outcome.found & (status <= Status.NO_MATCH.value)
    value, cost, stderr, covariance = mask_failed_outputs(found, described)
    close = distances(*lax.stop_gradient((model, value, data))) <= judge.threshold
    drawn = outcome.sampler.drawn
    reached = -jnp.expm1(drawn.astype(cost.dtype) * outcome.miss)
    inliers = close & (cloud.weights != 0)
    return RansacResult(value, cost, drawn, status, stderr, covariance, inliers, reached)


def _find(problem: Problem) -> tuple[Outcome, Array]:
    judge, cloud = problem.judge, problem.cloud
    outcome = search(problem)
    value = outcome.sampler.best.value
    squares = judge.squares(value, cloud.columns)
    inliers = jnp.where(squares <= 1, cloud.weights, 0)
    flat = judge.model.is_degenerate(cloud.columns, inliers, judge.threshold)
    everywhere = ~jnp.any((squares > 1) & (cloud.weights != 0))
    chance = Chance.of(problem, Decoys.of(problem), value, squares, problem.counts)
    supported = chance.is_beaten(outcome.sampler.drawn)
    has_depth = jnp.ones((), bool)
    if isinstance(judge.model, Epipolar):
        has_parallax = functools.partial(chance.is_beaten_off, reach=outcome.loss.scale)
        scene = Scene(
            cloud.columns, inliers, judge.threshold, outcome.off_plane.plane, has_parallax
        )
        has_depth = ~judge.model.is_hidden(value, scene)
    status = select_status(
        (jnp.any(cloud.weights < 0) | ~(judge.threshold > 0), Status.INVALID),
        (~cloud.finite, Status.NONFINITE),
        (~outcome.found | (flat & everywhere), Status.DEGENERATE),
        (~supported, Status.NO_MATCH),
        (flat | ~has_depth | ~is_determined(judge.model, outcome.refined), Status.DEGENERATE),
        default=Status.CONVERGED,
    )
    return outcome, status

"""`Model.fit` and `Model.residuals`: geometry without outliers to search among."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit._core.result import Status
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.result_builder import mask_failed_outputs, select_status
from jaxfit._solver.sampling import draw_low_discrepancy_indices, draw_minimal_samples
from jaxfit.geometry import rows
from jaxfit.geometry.custom import charted
from jaxfit.geometry.model import ChartedModel, Model
from jaxfit.geometry.refinement import GeometryResult, conclude, is_determined, objective_at, refine
from jaxfit.losses import Loss, as_loss
from jaxfit.nonlinear.levenberg import default_tol

# The descent starts from the best of this many minimal samples, judged on at most so many rows.
_STARTS = 32
_JUDGES = 256
_MAX_STEPS = 500


def residuals(model: Model, value: PyTree, data: PyTree) -> Array:
    data, _, dtype = rows.as_rows(model, data, None)
    value = validation.map_arrays(lambda leaf: validation.as_floats("value", leaf, dtype), value)
    return _residuals(charted(model, data, dtype), value, data)


@compile_solver
def _residuals(model: ChartedModel, value: PyTree, data: PyTree) -> Array:
    return distances(model, value, data)


def distances(model: ChartedModel, value: PyTree, data: PyTree) -> Array:
    """The distance of each row from a published value."""
    columns = rows.to_columns(data)
    return safe_sqrt(rows.squared_distances(model.published_error, value, columns))


def fit(model: Model, data: PyTree, weights: Any, loss: Any) -> GeometryResult:
    data, weights, dtype = rows.as_rows(model, data, weights)
    return _fit(charted(model, data, dtype), data, weights, as_loss(loss, dtype))


@compile_solver(allow_gpu_kernel=True)
def _fit(model: ChartedModel, data: PyTree, weights: Array | None, loss: Loss) -> GeometryResult:
    data, weights = rows.at_least_one(data, weights)
    cloud = rows.Cloud.of(model, data, weights)
    order = rows.Order.of(len(cloud.weights), weights)
    held, held_model, held_loss = lax.stop_gradient((cloud, model, loss))
    start, found, solutions = _best_start(held_model, held, order, held_loss)
    anchor = held_model.prepare(start, held.columns, held.weights)

    objective = objective_at(model, anchor, cloud, loss, bounded=False, weights=weights)
    objective = objective.in_own_units(objective.chart.origin())
    tol = default_tol(int(np.prod(objective.shape)), cloud.weights.dtype)
    # Differentiation dissolves the enclosing kernel, so the iteration is also a kernel of its own.
    run_refinement = fuse_kernel(
        functools.partial(refine, max_steps=_MAX_STEPS, tol=tol), allow_gpu_kernel=True
    )
    refined = run_refinement(lax.stop_gradient(objective), anchor)
    found &= order.count >= model.sample_size
    flat = held_model.is_degenerate(held.columns, held.weights, 16 * held.resolution)
    # Exactly minimal data is fitted as well by each of its solutions.
    flat |= (order.count == model.sample_size) & (solutions > 1)
    fitted = held_model.perturb(anchor, refined.step)
    pull = held_loss.slope(
        rows.squared_distances(held_model.error, fitted, held.columns) / held_loss.scale**2
    )
    counted = held.weights if loss.scale_free else held.weights * pull
    flat |= held_model.is_ambiguous(fitted, held.columns, counted, 16 * held.resolution)
    status = select_status(
        (jnp.any(cloud.weights < 0) | ~(loss.scale > 0), Status.INVALID),
        (~cloud.finite, Status.NONFINITE),
        (~found | flat | ~is_determined(model, refined), Status.DEGENERATE),
        default=refined.status,
    )
    described = conclude(model, objective, refined, cloud.centres, status)
    value, cost, stderr, covariance = mask_failed_outputs(
        found & (status <= Status.DEGENERATE.value), described
    )
    return GeometryResult(value, cost, refined.steps, status, stderr, covariance)


def _best_start(
    model: ChartedModel, cloud: rows.Cloud, order: rows.Order, loss: Loss
) -> tuple[PyTree, Array, Array]:
    """The best minimal solution, whether there is one, and how many its sample has."""
    seed = jnp.zeros((), np.uint32)
    ranks = draw_minimal_samples(seed, lax.iota(np.int32, _STARTS), model.sample_size, order.count)
    values, usable = rows.hypotheses(model, cloud.columns, order, ranks)
    judges, weights = cloud.columns, cloud.weights
    if len(weights) > _JUDGES:
        places = draw_low_discrepancy_indices(seed, _JUDGES, order.count)
        judges, weights = jax.tree.map(lambda part: order.pick(part, places), (judges, weights))
    unit = cloud.resolution / float(np.finfo(weights.dtype).eps) if loss.scale_free else loss.scale

    def cost(value: PyTree) -> Array:
        squares = rows.squared_distances(model.error, value, judges)
        return compute_sum(weights * loss.profile(squares * safe_reciprocal(unit) ** 2))

    costs = jax.vmap(cost, -1)(values)
    costs = jnp.where(usable & jnp.isfinite(costs), costs, np.inf)
    best = jnp.argmin(costs)
    siblings = usable & (lax.iota(np.int32, len(usable)) % _STARTS == best % _STARTS)
    return rows.pick_hypothesis(values, best), jnp.isfinite(costs[best]), jnp.sum(siblings)

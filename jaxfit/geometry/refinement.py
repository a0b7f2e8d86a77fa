"""Refining a geometric model with the shared Levenberg-Marquardt step, and what follows from it."""

import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.matmul import multiply_matrices
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._core.result import Result
from jaxfit._linalg.safe_math import safe_sqrt
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._solver.implicit_diff import (
    attach_jvp,
    call_with_gradient_mask,
    solve_with_implicit_jvp,
)
from jaxfit._solver.iteration import TerminationOptions
from jaxfit._solver.result_builder import has_gradient
from jaxfit.geometry.model import ChartedModel
from jaxfit.geometry.rows import Cloud, errors
from jaxfit.losses import Loss
from jaxfit.nonlinear import uncertainty
from jaxfit.nonlinear.levenberg import Method, descend
from jaxfit.nonlinear.objective import Objective
from jaxfit.nonlinear.parameters import Chart


class GeometryResult(Result):
    """The result of `Model.fit`.

    Attributes:
        stderr: Standard errors, in the structure of `value`.
        covariance: Over the entries of `value` in the order of `jax.tree.leaves`. Its rank is the
            model's number of degrees of freedom.
    """

    stderr: PyTree
    covariance: Array


class _Errors(PyTreeNode):
    """Every row's error, as a function of the coordinates of a step from `anchor`."""

    model: ChartedModel
    anchor: PyTree
    columns: PyTree
    reach: Array | None  # beyond which the loss is flat
    shape: tuple[int, int] = static_field()

    def __call__(self, step: Array) -> Array:
        return self._of_rows(*self._essence(step))

    def slopes(self, step: Array) -> list[Array]:
        """The derivative along each coordinate. The part that all rows share is compiled once."""
        essence, along, allowed = jax.linearize(self._essence, step, has_aux=True)
        shifts = materialize_result(lambda: jax.vmap(along)(jnp.eye(len(step), dtype=step.dtype)))
        _, of_rows = jax.linearize(lambda essence: self._of_rows(essence, allowed), essence)
        return [of_rows(jax.tree.map(operator.itemgetter(k), shifts)) for k in range(len(step))]

    def _essence(self, step: Array) -> tuple[PyTree, Any]:
        value = self.model.perturb(self.anchor, step)
        allowed = self.model.allows(value)
        return self.model.essence(value), None if allowed is True else allowed

    def _of_rows(self, essence: PyTree, allowed: Any) -> Array:
        entries = errors(self.model.error_from, essence, self.columns)
        if self.reach is not None:  # an outlier's error may be infinite, or NaN
            entries = [jnp.where(jnp.abs(e) < self.reach, e, self.reach) for e in entries]
        return jnp.stack(
            entries if allowed is None else [jnp.where(allowed, e, np.nan) for e in entries]
        )


def objective_at(
    model: ChartedModel, anchor: PyTree, cloud: Cloud, loss: Loss, *, bounded: bool, weights: Any
) -> Objective:
    """The cost of the values around `anchor`. A `bounded` loss is flat beyond its scale."""
    shape = model.entries, len(cloud.weights)
    predict = _Errors(model, anchor, cloud.columns, 2 * loss.scale if bounded else None, shape)
    origin = jnp.zeros(model.freedom, cloud.weights.dtype)
    return Objective(predict, Chart(origin), loss, weights=weights, resolution=cloud.resolution)


class Refined(NamedTuple):
    """Where a refinement ended: at `step` from `anchor`."""

    anchor: PyTree
    step: Array
    curvature: uncertainty.Curvature
    steps: Array
    status: Array

    @classmethod
    def blank(cls, anchor: PyTree, freedom: int, dtype: Any) -> "Refined":
        vector, zero = jnp.zeros(freedom, dtype), jnp.zeros((), np.int32)
        curvature = uncertainty.Curvature(vector[0], jnp.zeros((freedom, freedom), dtype), vector)
        return cls(anchor, vector, curvature, zero, zero)


def refine(objective: Objective, anchor: PyTree, max_steps: Any, tol: Any) -> Refined:
    """Minimise an objective from `objective_at`."""
    schedule = TerminationOptions(max_steps, tol)
    state, trip = descend(
        objective, objective.chart.origin(), None, schedule, Method(geodesic=False)
    )
    local = state.local
    curvature = uncertainty.Curvature(local.cost, local.factor[:, :-1], local.lengths)
    return Refined(anchor, local.x, curvature, trip.steps, state.status)


def is_determined(model: ChartedModel, refined: Refined) -> Array:
    """Whether the rows that count fix every coordinate that moves the model."""
    dropped = get_diagonal(refined.curvature.factor) == 0
    return ~jnp.any(dropped & model.moves(refined.anchor))


def conclude(
    model: ChartedModel, objective: Objective, refined: Refined, centres: PyTree, status: Array
) -> tuple[PyTree, Array, PyTree, Array]:
    """The published value, cost, standard errors and covariance, differentiable in `objective`."""
    refined = lax.stop_gradient(refined._replace(status=status))
    step, _ = solve_with_implicit_jvp(
        lambda given: (given[1].step, given[1]),
        lambda step, given, _: given[0].gradient(step),
        (objective, refined),
    )
    return call_with_gradient_mask(
        has_gradient(status), _describe, (model, objective, step, refined, centres)
    )


def _describe(solution: tuple[Any, ...]) -> tuple[PyTree, Array, PyTree, Array]:
    model, objective, step, refined, centres = solution
    objective = objective.replace(chart=Chart(step))
    idle = ~model.moves(refined.anchor)
    if objective.has_corner:
        local = uncertainty.curvature(objective, idle)
    else:
        local = attach_jvp(
            refined.curvature, lambda given: uncertainty.curvature(*given), (objective, idle)
        )
    in_chart, _, _ = uncertainty.covariance(objective, local, idle, absolute=False)

    def entries(step: Array) -> tuple[Array, PyTree]:
        value = model.publish(model.perturb(refined.anchor, step), centres)
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(value)]), value

    jacobian, value = jax.jacfwd(entries, has_aux=True)(step)
    determined = jnp.all(jnp.isfinite(in_chart))
    covariance = multiply_matrices(
        multiply_matrices(jacobian, jnp.where(determined, in_chart, 0)), jacobian.T
    )
    deviations = safe_sqrt(jnp.maximum(get_diagonal(covariance), 0))
    covariance, deviations = (
        jnp.where(determined, part, np.inf) for part in (covariance, deviations)
    )
    layout = Chart(value)
    return (
        value,
        objective.in_user_units(local.cost),
        layout.tree(layout.split(deviations)),
        covariance,
    )

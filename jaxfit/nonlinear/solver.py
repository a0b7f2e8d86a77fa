"""From a checked problem to its result: the part that `least_squares` and `curve_fit` share."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.reductions import reduce_axis
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._solver.implicit_diff import (
    attach_jvp,
    call_with_gradient_mask,
    solve_with_implicit_jvp,
    solve_with_unrolled_jvp,
)
from jaxfit._solver.iteration import TerminationOptions
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit.nonlinear import uncertainty
from jaxfit.nonlinear.levenberg import Box, Method, default_tol
from jaxfit.nonlinear.objective import Objective
from jaxfit.nonlinear.parameters import Chart, Limits, as_limits
from jaxfit.nonlinear.restarts import Outcome, run_with_restarts

_MAX_STEPS = 1000
# The Jacobian is dense, and a few copies of it are alive at once.
_LARGEST_JACOBIAN = 1 << 31
# About eight square matrices of this order are alive at once: 3 GB in float32.
_MAX_PARAMETER_COUNT = 10_000


class LeastSquaresResult(Result):
    """The result of `least_squares` and `curve_fit`.

    Attributes:
        stderr: Standard errors, in the structure of `value`. Infinite where the data do not
            determine a parameter, and zero where it is fixed.
        covariance: Shape `(p, p)`, over the parameters in the order of `jax.tree.leaves`.
        rank: The number of directions in parameter space that the data determine.
    """

    stderr: PyTree
    covariance: Array
    rank: Array


class Options(PyTreeNode):
    """How to solve.

    Attributes:
        absolute: Whether residuals are known to have unit variance.
        gauge: Whether parameters that are redundant everywhere still make a good answer.
    """

    limits: Limits
    schedule: TerminationOptions
    method: Method
    absolute: bool = static_field(default=False)
    gauge: bool = static_field(default=False)


def as_options(
    start: PyTree,
    residuals: int,
    dtype: np.dtype,
    *,
    bounds: Any,
    fixed: Any,
    method: Any,
    max_steps: Any,
    tol: Any,
    scan: bool,
) -> Options:
    """The options that `least_squares` and `curve_fit` have in common, checked."""
    size = sum(map(math.prod, Chart(start).shapes))
    if size * residuals > _LARGEST_JACOBIAN or size > _MAX_PARAMETER_COUNT:
        raise ValueError(
            f"{residuals} residuals and {size} parameters are too many for a dense Jacobian: the "
            f"limit is 2**31 entries and {_MAX_PARAMETER_COUNT} parameters. Use "
            "`jf.sparse_least_squares`, or `jf.minimize`."
        )
    damped = validation.as_choice("method", method, ("lm", "gauss_newton")) == "lm"
    defaults = _MAX_STEPS, default_tol(residuals, dtype)
    return Options(
        as_limits(bounds, fixed, start, dtype),
        TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults),
        Method(damped=damped, geodesic=damped, per_parameter=True),
    )


class Problem(NamedTuple):
    objective: Objective
    start: Array
    box: Box | None
    options: Options
    invalid: Array


def solve(objective: Objective, options: Options, invalid: Any = False) -> LeastSquaresResult:
    """Minimise `objective` from the centre of its chart. `invalid` reports bad traced input."""
    chart = objective.chart
    start, box = _constrain(chart, options.limits)
    invalid = invalid | ~(objective.loss.scale > 0)
    if box is not None:
        invalid |= jnp.any(~(box.low <= box.high) & ~jnp.isnan(chart.origin()))
    empty: Any = False
    if objective.weights is not None:
        invalid, empty = invalid | jnp.any(objective.weights < 0), jnp.all(objective.weights == 0)
    problem = Problem(objective.in_own_units(start), start, box, options, invalid)

    if options.schedule.scan:
        x, report = solve_with_unrolled_jvp(_run, problem)
    else:
        run = fuse_kernel(_run, allow_gpu_kernel=True)
        x, report = solve_with_implicit_jvp(run, _stationary, problem)

    described = call_with_gradient_mask(
        has_gradient(report.status), _describe, (problem, x, report)
    )
    found = report.status <= Status.DEGENERATE.value
    value, cost, covariance, stderr, rank, history = mask_failed_outputs(
        found, (*described, report.history)
    )
    return LeastSquaresResult(
        value=mask_failed_outputs(~jnp.asarray(empty), value),
        cost=cost,
        steps=report.steps,
        status=report.status,
        history=history,
        stderr=chart.tree(chart.split(stderr)),
        covariance=covariance,
        rank=jnp.maximum(rank, 0),
    )


def _describe(
    solution: tuple[Problem, Array, Outcome],
) -> tuple[PyTree, Array, Array, Array, Array]:
    """The parameters, cost, covariance, standard errors and rank."""
    problem, x, report = solution
    chart, box, options = problem.objective.chart, problem.box, problem.options
    value = chart.point(chart.split(x))
    objective = problem.objective.with_unit(report.loss_scale).replace(chart=Chart(value))
    fixed = None if box is None else box.low == box.high
    if options.limits.low is None and not (chart.is_angle.any() or objective.has_corner):
        # The last step has factored the same matrix already.
        local = attach_jvp(
            report.curvature, lambda given: uncertainty.curvature(*given), (objective, fixed)
        )
    else:
        local = uncertainty.curvature(objective, fixed)
    errors = uncertainty.covariance(objective, local, fixed, absolute=options.absolute)
    cost = objective.in_user_units(local.cost)
    if objective.is_robust and not objective.poisson:
        cost += objective.compute_clipped_cost(objective.prediction(objective.chart.origin()))
    return value, cost, *errors


def _constrain(chart: Chart, limits: Limits) -> tuple[Array, Box | None]:
    """The start moved inside its bounds, and the bounds."""
    start = chart.origin()
    if limits.low is None and limits.fixed is None:
        return start, None
    low, high = jnp.full_like(start, -np.inf), jnp.full_like(start, np.inf)
    if limits.low is not None and limits.high is not None:
        low, high = chart.join(limits.low), chart.join(limits.high)
    if limits.fixed is not None:
        fixed = chart.join(limits.fixed)
        low, high = jnp.where(fixed, start, low), jnp.where(fixed, start, high)
    start = jnp.where(start <= low, low, jnp.where(start >= high, high, start))
    return start, Box(low, high)


def _run(problem: Problem) -> tuple[Array, Outcome]:
    objective, start, box, options, invalid = problem
    outcome = run_with_restarts(objective, start, box, options.schedule, options.method)
    pinned, local = outcome.pinned, outcome.curvature
    rank = reduce_axis(jnp.add, ((get_diagonal(local.factor) != 0) | pinned).astype(np.int32))
    degenerate = (rank < start.size) & ~outcome.is_isolated
    if options.gauge:
        # A free gauge is there at every point, leaves no parameter idle, and is not a lack of rows.
        entries, count = objective.shape
        rows = entries * validation.count_rows(
            objective.mask(jnp.ones(count, start.dtype)), count, start.dtype
        )
        idle = jnp.any((local.lengths == 0) & ~pinned)
        scarce = rows < jnp.sum(~pinned, dtype=start.dtype)
        degenerate &= ((rank < outcome.best_rank) & ~outcome.is_root) | idle | scarce
    status = select_status(
        (invalid, Status.INVALID),
        (outcome.best_rank < 0, Status.NONFINITE),
        (degenerate & (outcome.status != Status.MAX_STEPS.value), Status.DEGENERATE),
        default=outcome.status,
    )
    return outcome.x, outcome._replace(status=status)


def _stationary(x: Array, problem: Problem, report: Outcome) -> Array:
    """Zero at the solution: the gradient where free, and the distance to the bound where pinned."""
    objective = problem.objective.with_unit(report.loss_scale)
    if problem.box is None:
        return objective.gradient(x)
    bound = jnp.where(lax.stop_gradient(x) <= problem.box.low, problem.box.low, problem.box.high)
    bound = jnp.where(report.pinned, bound, 0)
    gradient = objective.gradient(jnp.where(report.pinned, bound, x))
    return jnp.where(report.pinned, x - bound, gradient)

"""Energies with a quadratic smoothness: conjugate gradients, reweighted under a robust loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional
from jaxfit._core.result import Status
from jaxfit._linalg.krylov import ConjugateGradientState, solve_preconditioned_cg
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.implicit_diff import (
    TangentSolver,
    solve_with_implicit_jvp,
    solve_with_unrolled_jvp,
)
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit.losses import Squared
from jaxfit.variational.energy import Fit, Report

MAX_STEPS = 5000
# A reweighted problem is solved until its error is this share of the last move.
_INNER_SHARE = 0.1
# With weak edges the residual is computed afresh once, this many times `tol` from the answer.
_RENEWAL = 10


def default_tol(dtype: np.dtype, loss: Any = None) -> float:
    """Reweighting converges slowly, and gets fewer digits."""
    tol = 1e-5 if dtype == np.float32 else 1e-10
    return tol if loss is None or isinstance(loss, Squared) else 10 * tol


class _Problem(NamedTuple):
    fit: Fit
    schedule: TerminationOptions
    status: Array
    start: Array | None = None


def minimise(fit: Fit, schedule: TerminationOptions, status: Array) -> tuple[Array, Report]:
    """The minimiser, differentiable. Nothing is done unless `status` is `RUNNING`."""
    run = _conjugate_gradients if isinstance(fit.loss, Squared) else _reweight
    return _differentiably(run, _Problem(fit, schedule, status))


def _differentiably(run: Any, problem: _Problem) -> tuple[Array, Report]:
    if problem.schedule.scan:
        return solve_with_unrolled_jvp(run, problem)
    return solve_with_implicit_jvp(
        run, lambda x, p, _: jax.grad(p.fit.cost)(x), problem, tangent_solver_at=_tangent_solver
    )


def _tangent_solver(x: Array, problem: _Problem, _: Report) -> TangentSolver:
    fit = problem.fit
    _, precondition = fit.normal_equations(fit.reweighted(fit.predict(x) - fit.data))
    return lambda slope, right: solve_preconditioned_cg(
        slope,
        precondition,
        right,
        max_steps=MAX_STEPS,
        tol=problem.schedule.tol,
        sensitivity=fit.sensitivity(),
    )


class _Descent(NamedTuple):
    search: ConjugateGradientState
    is_refining: Array
    cost: Array
    gap: Array
    status: Array


def _conjugate_gradients(problem: _Problem) -> tuple[Array, Report]:
    fit, schedule, status, start = problem
    weights, x = fit.given_weights(), fit.zeros()
    apply, precondition = fit.normal_equations(weights)
    right = residual = fit.pull_back(weights * fit.data)
    sensitivity = fit.sensitivity()
    first = fit.data_cost(x)
    if start is not None:
        x, residual = start, residual - apply(start)
    # The cost is updated by subtraction, and is not known more closely than this.
    noise = 8 * np.finfo(x.dtype).eps * first

    def step(state: _Descent) -> _Descent:
        search = state.search.step(apply, precondition)
        cost = fit.cost(search.x) if schedule.scan else state.cost - search.cost_reduction
        gap = search.suboptimality * safe_reciprocal(jnp.maximum(cost, noise))
        # The energy hardly notices a region that is weakly held, so the values are tested too.
        allowed = schedule.tol * jnp.max(jnp.abs(search.x))
        settled, is_refining = search.error <= sensitivity * allowed, state.is_refining
        if not isinstance(sensitivity, float):
            # The rounding of the first, large residuals would outweigh the pull of weak edges.
            renew = ~is_refining & (search.error <= _RENEWAL * allowed)
            fresh = run_conditional(renew, lambda: right - apply(search.x), search.residual)
            search, settled = search._replace(residual=fresh), settled & is_refining
            is_refining |= renew
        status = select_status(
            (~jnp.isfinite(search.cost_reduction + search.suboptimality), Status.NONFINITE),
            (settled & (gap <= schedule.tol), Status.CONVERGED),
            ((search.cost_reduction == 0) & (is_refining == state.is_refining), Status.STALLED),
            default=RUNNING,
        )
        return _Descent(search, is_refining, cost, gap, status)

    cost = first if start is None else fit.cost(x)
    state = _Descent(
        ConjugateGradientState.from_residual(x, residual),
        jnp.zeros((), bool),
        cost,
        jnp.ones_like(cost),
        status,
    )
    state, trip = run_iterations(step, state, schedule)
    return state.search.x, Report(state.status, state.gap, *trip)


class _Reweighting(NamedTuple):
    x: Array
    weights: Array
    move: Array  # the largest in the last step, over the largest entry of x
    cost: Array
    gap: Array
    status: Array


def _reweight(problem: _Problem) -> tuple[Array, Report]:
    fit, schedule, status, _ = problem

    def step(state: _Reweighting) -> _Reweighting:
        squared = fit.replace(weights=state.weights, loss=Squared(fit.loss.scale))
        tol = lax.stop_gradient(_INNER_SHARE * jnp.maximum(state.move, schedule.tol))
        inner = TerminationOptions(jnp.asarray(MAX_STEPS, np.int32), tol)
        start = lax.stop_gradient(state.x)
        x, report = _differentiably(
            _conjugate_gradients, _Problem(squared, inner, state.status, start)
        )
        cost = fit.cost(x)
        move = jnp.max(jnp.abs(x - state.x)) * safe_reciprocal(jnp.max(jnp.abs(x)))
        weights = fit.reweighted(fit.predict(x) - fit.data)
        status = select_status(
            (report.status == Status.NONFINITE.value, Status.NONFINITE),
            (jnp.max(weights) == 0, Status.DEGENERATE),
            (jnp.maximum(move, state.move / 10) > schedule.tol, RUNNING),
            (report.status == Status.CONVERGED.value, Status.CONVERGED),
            default=Status.STALLED,
        )
        return _Reweighting(x, weights, move, cost, report.gap, status)

    one = jnp.ones((), fit.data.dtype)
    start = _Reweighting(fit.zeros(), fit.first_weights(), one / 100, one, one, status)
    state, trip = run_iterations(step, start, schedule)
    return state.x, Report(state.status, state.gap, *trip)

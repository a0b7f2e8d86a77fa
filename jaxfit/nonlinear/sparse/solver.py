"""From a checked sparse problem to its result, with its status and gradients."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._linalg.krylov import LinearOperator, solve_preconditioned_cg
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import (
    TangentSolver,
    call_with_gradient_mask,
    solve_with_implicit_jvp,
    solve_with_unrolled_jvp,
)
from jaxfit._solver.iteration import TerminationOptions
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit.losses import Loss
from jaxfit.nonlinear.objective import Objective
from jaxfit.nonlinear.parameters import Chart
from jaxfit.nonlinear.sparse import blocks, steps
from jaxfit.nonlinear.sparse.blocks import Groups
from jaxfit.nonlinear.sparse.schur import Reduced
from jaxfit.nonlinear.sparse.steps import System
from jaxfit.nonlinear.sparse.terms import Rows, Term

# The units of a robust term ignore residuals beyond this many typical ones.
_MAX_INLIER_RATIO = 1e3


class SparseResult(Result):
    """The result of `sparse_least_squares`.

    Attributes:
        residuals: For each term, its residuals at `value`, shape `(n, d)`; NaN in dead rows.
    """

    residuals: list[Array]


class Given(PyTreeNode):
    """A term as the user gave it, with rows first."""

    rows: Rows
    loss: Loss
    weights: Array | None


class Layout(PyTreeNode):
    """`whole`: the entries of the parameters that are a single block, with no axis over blocks."""

    whole: tuple[str, ...] = static_field()
    eliminated: str | None = static_field()

    def inward(self, parameters: Groups) -> Groups:
        def to_last(name: str, array: Array) -> Array:
            return array[..., None] if name in self.whole else jnp.moveaxis(array, 0, -1)

        return {n: jax.tree.map(functools.partial(to_last, n), p) for n, p in parameters.items()}

    def outward(self, groups: Groups) -> Groups:
        def to_first(name: str, array: Array) -> Array:
            return array[..., 0] if name in self.whole else jnp.moveaxis(array, -1, 0)

        return {n: jax.tree.map(functools.partial(to_first, n), g) for n, g in groups.items()}


class _Problem(NamedTuple):
    system: System
    start: Groups
    fixed: Groups
    schedule: TerminationOptions
    invalid: Array


class _Report(NamedTuple):
    status: Array
    steps: Array
    history: Array | None
    end: Groups
    is_banded: Array


@compile_solver
def solve(
    given: list[Given], start: Groups, fixed: Groups, layout: Layout, schedule: TerminationOptions
) -> SparseResult:
    """`fixed` is like `start`, with masks that broadcast to its arrays."""
    fixed = jax.tree.map(lambda mask, x: jnp.broadcast_to(mask, x.shape), fixed, start)
    start, fixed = layout.inward(start), layout.inward(fixed)
    objectives, faults = zip(*(_as_objective(term, start) for term in given), strict=True)
    terms, unit = _in_common_units(objectives, start)
    free = {name: ~blocks.mask_of_coordinates(mask) for name, mask in fixed.items()}
    system = System(terms, free, layout.eliminated)
    problem = _Problem(system, start, fixed, schedule, jnp.stack(faults).any())

    if schedule.scan:
        end, report = solve_with_unrolled_jvp(_run, problem)
    else:
        # The unknown is a step from where the run ends, which is zero but has a derivative.
        step, report = solve_with_implicit_jvp(
            lambda p: (blocks.flatten(p.system.zeros()), _run(p)[1]),
            _stationary,
            problem,
            tangent_solver_at=_tangent_solver,
        )
        end = call_with_gradient_mask(
            has_gradient(report.status), lambda a: _moved(*a), (step, problem, report)
        )

    cost, residuals = call_with_gradient_mask(has_gradient(report.status), _describe, (system, end))
    history = None if report.history is None else report.history * unit * unit
    found = report.status <= Status.DEGENERATE.value
    value, cost, history, residuals = mask_failed_outputs(
        found, (layout.outward(end), cost * unit * unit, history, residuals)
    )
    return SparseResult(value, cost, report.steps, report.status, residuals, history=history)


def _as_objective(given: Given, start: Groups) -> tuple[Objective, Array]:
    """With rows last and dead rows made harmless; and whether the term breaks a rule."""
    rows, weights = given.rows, given.weights
    indices = [jnp.broadcast_to(index, rows.shape[1:]) for index in rows.indices]
    data = [jnp.moveaxis(array, 0, -1) for array in rows.data]
    invalid = ~(given.loss.scale > 0)
    live: Any = True
    if weights is not None:
        invalid, live = invalid | jnp.any(weights < 0), weights != 0
    counts = [blocks.block_count(start[name]) for name in rows.names]
    for index, count in zip(indices, counts, strict=True):
        invalid |= jnp.any(live & ((index < 0) | (index >= count)))
    if weights is not None:
        indices, data = jax.tree.map(
            lambda x: validation.fill_masked_rows(x, live, -1), (indices, data)
        )
    indices = [jnp.clip(i, 0, count - 1) for i, count in zip(indices, counts, strict=True)]
    rows = rows.replace(indices=indices, data=data)
    return Objective(rows, Chart(None), given.loss, weights=weights), invalid


def _in_common_units(objectives: tuple[Objective, ...], start: Groups) -> tuple[list[Term], Array]:
    """Terms whose cost is the user's over unit², which keeps squares within range."""

    def find_largest_inlier(objective: Objective) -> Array:
        lengths = jnp.max(jnp.abs(objective.mask(objective.predict(start))), 0)
        if not objective.is_robust:
            return jnp.max(lengths)
        has_corner = objective.has_corner
        typical = objective.estimate_typical_length(lengths) if has_corner else objective.loss.scale
        return jnp.minimum(jnp.max(lengths), _MAX_INLIER_RATIO * typical)

    detached, start = lax.stop_gradient((objectives, start))
    largest = jnp.stack(list(map(find_largest_inlier, detached))).max()
    unit = jnp.where(jnp.isfinite(largest) & (largest > np.finfo(largest.dtype).tiny), largest, 1)

    def term(objective: Objective) -> Term:
        loss = objective.loss.replace(scale=unit) if objective.loss.scale_free else objective.loss
        share = (loss.scale / unit) ** loss.degree / unit ** (2 - loss.degree)
        return Term(objective.replace(loss=loss), share)

    return list(map(term, objectives)), unit


def _run(problem: _Problem) -> tuple[Groups, _Report]:
    system = problem.system
    state, trip = steps.descend(system, problem.start, problem.schedule)
    free, dtype = blocks.flatten(system.free), state.cost.dtype
    equations = sum(
        term.rows.shape[0] * jnp.sum(term.objective.mask(jnp.ones(term.rows.shape[1], dtype)))
        for term in system.terms
    )
    undetermined = jnp.any(free & (state.local.lengths == 0)) | (
        equations < jnp.sum(free, dtype=dtype)
    )
    status = select_status(
        (problem.invalid, Status.INVALID),
        (state.best_rank < 0, Status.NONFINITE),
        (undetermined & (state.status != Status.MAX_STEPS.value), Status.DEGENERATE),
        default=state.status,
    )
    return state.local.x, _Report(
        status, trip.steps, trip.history, state.local.x, state.local.is_banded
    )


def _centre(problem: _Problem, report: _Report) -> Groups:
    """Where the run ended, with the fixed entries read from the start, for their gradient."""
    return jax.tree.map(jnp.where, problem.fixed, problem.start, report.end)


def _moved(step: Array, problem: _Problem, report: _Report) -> Groups:
    system = problem.system
    return system.move(_centre(problem, report), blocks.unflatten(step, system.free))


def _stationary(step: Array, problem: _Problem, report: _Report) -> Array:
    return jax.grad(lambda step: problem.system.cost(_moved(step, problem, report)))(step)


def _tangent_solver(_: Array, problem: _Problem, report: _Report) -> TangentSolver:
    """Conjugate gradients on the full Hessian, preconditioned by Gauss-Newton's block factors."""
    system = problem.system
    local = steps.linearise(system, report.end)
    per_length, floor = safe_reciprocal(local.lengths), steps.least_damping(local.cost.dtype)
    slots = steps.scaled_slots(system, local, blocks.unflatten(per_length, system.free))
    reduced = Reduced.of(
        slots,
        {n: z + floor for n, z in system.zeros().items()},
        system.eliminated,
        report.is_banded,
    )

    def precondition(residual: Array) -> Array:
        rest, white = reduced.reduce(blocks.unflatten(residual, system.free))
        return blocks.flatten(reduced.expand(reduced.precondition(rest), white))

    def solve(hessian: LinearOperator, right: Array) -> Array:
        def scaled(step: Array) -> Array:
            return per_length * hessian(per_length * step) + floor * step

        limit = min(4 * right.size + 16, 2**30)
        return per_length * solve_preconditioned_cg(
            scaled, precondition, per_length * right, max_steps=limit, tol=problem.schedule.tol
        )

    return solve


def _describe(solution: tuple[System, Groups]) -> tuple[Array, list[Array]]:
    system, groups = solution
    return system.cost(groups), [t.objective.mask(t.rows(groups), np.nan).T for t in system.terms]

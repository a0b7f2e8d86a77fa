"""Levenberg-Marquardt, restarted where it stopped at a saddle point or its squares underflowed."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional, run_while_loop, select_tree
from jaxfit._backend.reductions import reduce_axis
from jaxfit._core.result import Status
from jaxfit._solver.iteration import RUNNING, TerminationOptions
from jaxfit._solver.result_builder import select_status
from jaxfit.nonlinear.levenberg import Box, Local, Method, descend
from jaxfit.nonlinear.objective import TYPICAL_TOTAL, Objective
from jaxfit.nonlinear.second_order import Verdict, classify_point
from jaxfit.nonlinear.uncertainty import Curvature

_MAX_RUN_COUNT = 16
# Gauss-Newton contracts by the ratio of the Hessian's second-order part to JᵀJ, and a saddle point
# needs a ratio above one. Reweighting contracts slowly even at a minimum.
_MAX_CONTRACTION, _MAX_ROBUST_CONTRACTION = 0.25, 0.9
# With so few residuals per parameter, their second-order parts do not average out.
_FEW_RESIDUALS = 3


class Outcome(NamedTuple):
    """Where the runs ended.

    Attributes:
        loss_scale: The unit of `curvature`, which a scale-free loss can change between runs.
        best_rank: The highest rank of J at any iterate, or -1 if the start is not finite.
        is_isolated: Whether the Hessian shows that the minimum is unique near `x`.
        is_root: Whether the residuals have vanished.
    """

    x: Array
    status: Array
    steps: Array
    history: Array | None
    pinned: Array
    curvature: Curvature
    loss_scale: Array
    best_rank: Array
    is_isolated: Array
    is_root: Array


class _Restart(NamedTuple):
    """The next run. One that `is_final` takes no step, and tests a Newton iterate."""

    is_needed: Array
    start: Array
    loss_scale: Array
    is_final: Array
    run_count: Array


def run_with_restarts(
    objective: Objective, start: Array, box: Box | None, options: TerminationOptions, method: Method
) -> Outcome:
    """Minimize `objective` from `start`. A scan has one run, and is STALLED at a saddle point."""
    zero, count = jnp.zeros((), start.dtype), jnp.zeros((), np.int32)
    false, zeros = jnp.zeros((), bool), jnp.zeros_like(start)
    scale = zero + objective.loss.scale
    curvature = Curvature(zero, jnp.zeros((start.size, start.size), start.dtype), zeros)
    initial = (
        Outcome(start, count, count, None, zeros < 0, curvature, scale, count - 1, false, false),
        _Restart(~false, start, scale, false, count),
    )

    def run(carry: tuple[Outcome, _Restart]) -> tuple[Outcome, _Restart]:
        return _run_once(objective, box, options, method, *carry)

    if options.scan:
        return run(initial)[0]
    return run_while_loop(lambda carry: carry[1].is_needed, run, initial)[0]


def _run_once(
    original: Objective,
    box: Box | None,
    options: TerminationOptions,
    method: Method,
    previous: Outcome,
    restart: _Restart,
) -> tuple[Outcome, _Restart]:
    objective = original.with_unit(restart.loss_scale)
    max_steps = jnp.where(restart.is_final, 0, options.max_steps - previous.steps)
    options = options.replace(max_steps=max_steps)
    state, stats = descend(objective, restart.start, box, options, method)
    local, is_finite = state.local, state.best_rank >= 0
    status = jnp.where(
        restart.is_final & (state.status == RUNNING), Status.STALLED.value, state.status
    )
    has_stopped, is_stalled = is_finite & (status != RUNNING), status == Status.STALLED.value
    verdict, next_scale = _inspect_stop(
        *lax.stop_gradient((objective, local, box, restart.start)), is_stalled, has_stopped
    )
    status = select_status(
        (verdict.is_saddle, Status.STALLED),
        (verdict.is_minimum, Status.CONVERGED),
        default=status,
    )
    # Roundoff also grows with parameters that diverge, so a root must be far below the start too.
    start_misfit = TYPICAL_TOTAL * (original.loss.scale / restart.loss_scale)
    max_root_misfit = float(np.finfo(local.x.dtype).eps) ** 1.5 * start_misfit
    outcome = Outcome(
        local.x,
        status,
        previous.steps + stats.steps,
        None if stats.history is None else objective.in_user_units(stats.history),
        local.pinned,
        Curvature(local.cost, local.factor[:, :-1], local.lengths),
        restart.loss_scale,
        jnp.maximum(previous.best_rank, state.best_rank),
        verdict.is_isolated,
        local.misfit <= jnp.minimum(16 * local.rounding, max_root_misfit),
    )
    if not options.scan:
        outcome = select_tree(is_finite | (restart.run_count == 0), outcome, previous)
    is_rescaled = 2 * next_scale < restart.loss_scale
    is_polished = verdict.has_step & is_stalled & ~verdict.is_saddle & ~restart.is_final
    has_moved = verdict.is_saddle | is_polished
    return outcome, _Restart(
        (has_moved | is_rescaled) & (restart.run_count + 1 < _MAX_RUN_COUNT),
        jnp.where(has_moved, verdict.x, local.x),
        next_scale,
        is_polished & ~is_rescaled,
        restart.run_count + 1,
    )


def _inspect_stop(
    objective: Objective,
    local: Local,
    box: Box | None,
    start: Array,
    is_stalled: Array,
    has_stopped: Array,
) -> tuple[Verdict, Array]:
    """The Hessian's verdict where the stop is doubtful, and the loss scale for another run."""
    false = jnp.zeros((), bool)
    verdict, scale = Verdict(local.x, false, false, false, false), jnp.asarray(objective.loss.scale)
    if not objective.has_corner:
        is_doubtful = has_stopped & _is_doubtful(objective, local, start, is_stalled)
        verdict = run_conditional(
            is_doubtful, lambda: classify_point(objective, local, box), verdict
        )
    if not objective.has_free_unit:
        return verdict, scale
    # Squares this small are about to underflow, and the stopping test with them.
    size = jnp.maximum(local.residual_scale, local.rounding)
    is_tiny = has_stopped & (size < float(np.finfo(size.dtype).tiny) ** 0.25) & (local.misfit > 0)
    next_scale = objective.limit_unit(scale * jnp.maximum(size, local.misfit) / TYPICAL_TOTAL)
    return verdict, jnp.where(is_tiny, next_scale, scale)


def _is_doubtful(objective: Objective, local: Local, start: Array, is_stalled: Array) -> Array:
    """Whether a stop needs the Hessian, which costs as much as a few steps per parameter."""
    assert local.progress is not None
    entry_count, row_count = objective.shape
    max_contraction = _MAX_ROBUST_CONTRACTION if objective.is_robust else _MAX_CONTRACTION
    # Symmetry can hold a parameter at a maximum while the others converge.
    min_change = float(np.finfo(start.dtype).eps) ** 0.5 * local.residual_scale
    is_unmoved = ~local.pinned & (jnp.abs(local.x - start) * local.lengths <= min_change)
    is_doubtful = (
        is_stalled
        | (local.progress.contraction > max_contraction)
        | (local.rank < start.size)
        | (entry_count * row_count <= _FEW_RESIDUALS * start.size)
        | reduce_axis(jnp.logical_or, is_unmoved | local.progress.is_weakly_active)
    )
    return is_doubtful & (local.misfit > 16 * local.rounding)

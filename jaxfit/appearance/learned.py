"""The search of Cootes, Edwards and Taylor (2001): steps predicted from the texture difference."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop, select_tree
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.matmul import dot_long_rows, multiply_matrix_vector
from jaxfit._backend.reductions import compute_sum, reduce_axis
from jaxfit._core.result import Status
from jaxfit._solver.implicit_diff import attach_jvp, call_with_gradient_mask
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import has_gradient, select_status
from jaxfit.appearance.arrays import blend
from jaxfit.appearance.model import POSE, move
from jaxfit.appearance.recurrence import last_state
from jaxfit.appearance.stage import Leg, Stage

# The multiples of a predicted step that are tried, in turn.
_SCALES = 1.0, 1.5, 0.5, 0.25, 0.125
# Shape parameters stay within this many standard deviations.
_PLAUSIBLE = 4.0
# Steps on one level, outside a scan. The record that they are differentiated from is this long.
MOST_STEPS = 48


class _Point(NamedTuple):
    placement: Array
    amounts: Array  # of the texture modes
    texture: Array  # the model's
    difference: Array  # from the image's
    cost: Array  # infinite where the image is flat


class _State(NamedTuple):
    point: _Point
    taken: Array  # the steps so far, from -1
    scales: Array  # the multiple that each step took, or zero
    visits: Array  # a row for each point: its placement, and the amounts that it started from
    trail: Array | None
    status: Array

    @property
    def cost(self) -> Array:
        return self.point.cost


def descend(stage: Stage, start: Array, schedule: TerminationOptions) -> Leg:
    """Take predicted steps while they lower the cost by more than `schedule.tol` of itself.

    The end is no stationary point, so its derivative is that of the steps taken, which are
    retraced from their record.
    """
    state, steps = _run(*lax.stop_gradient((stage, start)), schedule)
    point = state.point
    answer = point.placement, point.cost, stage.error(point.difference)

    def retrace(given: tuple[Array, Stage, Array, Array, Array]) -> tuple[Array, Array, Array]:
        return call_with_gradient_mask(has_gradient(given[0]), _retrace, given[1:])

    given = state.status, stage, start, state.scales, state.visits
    return Leg(
        *attach_jvp(lax.stop_gradient(answer), retrace, given), steps, state.status, state.trail
    )


def _run(stage: Stage, start: Array, schedule: TerminationOptions) -> tuple[_State, Array]:
    length = schedule.scan_length or MOST_STEPS
    multiples = np.array(_SCALES, start.dtype)

    def step(state: _State) -> _State:
        here, started = state.point, state.taken >= 0
        update = _predict(stage, here)

        def refused(tried: tuple[Array, Array, _Point]) -> Array:
            return ~(tried[2].cost < here.cost) & (tried[0] < jnp.where(started, len(_SCALES), 1))

        def attempt(tried: tuple[Array, Array, _Point]) -> tuple[Array, Array, _Point]:
            scale = reduce_axis(
                jnp.add, jnp.where(np.arange(len(_SCALES)) == tried[0], multiples, 0)
            )
            return tried[0] + 1, scale, _advance(stage, here, scale * update)

        _, scale, trial = run_while_loop(refused, attempt, (0 * state.taken, 0 * start[0], here))
        better = trial.cost < here.cost
        point = select_tree(better, trial, here)
        status = select_status(
            (~started & ~better, Status.DEGENERATE),
            (started & ~(point.cost < (1 - schedule.tol) * here.cost), Status.CONVERGED),
            default=RUNNING,
        )
        index, trail = lax.iota(np.int32, length), state.trail
        scales = jnp.where((index == state.taken) & better, scale, state.scales)
        arrived = (lax.iota(np.int32, length + 1) > state.taken) & better
        visits = jnp.where(
            arrived[:, None], jnp.append(trial.placement, here.amounts), state.visits
        )
        if trail is not None:
            row = jnp.append(point.cost, point.placement)
            trail = jnp.where((index >= state.taken)[:, None], row, trail)
        return _State(point, state.taken + 1, scales, visits, trail, status)

    state = _State(
        _before(stage, start),
        jnp.full((), -1, np.int32),
        jnp.zeros(length, start.dtype),
        jnp.zeros((length + 1, len(start) + len(stage.level.modes)), start.dtype),
        jnp.zeros((length, 1 + len(start)), start.dtype) if schedule.scan else None,
        jnp.full((), RUNNING, np.int32),
    )
    limited = TerminationOptions(jnp.minimum(schedule.max_steps, length), schedule.tol)
    state, trip = run_iterations(step, state, limited, warmup_step_count=1)
    return state, trip.steps


def _retrace(given: tuple[Stage, Array, Array, Array]) -> tuple[Array, Array, Array]:
    stage, start, scales, visits = given
    size = len(start)

    def point_of(stage: Stage, visit: Array) -> _Point:
        mean, amounts = stage.level.mean, visit[size:]
        texture = mean + blend(amounts, stage.level.modes).reshape(mean.shape)
        return _arrive(stage, visit[:size], amounts, texture)

    def step(given: tuple[Stage, Array], index: Array, visit: Array) -> Array:
        here = point_of(given[0], visit)
        update = given[1][index] * _predict(given[0], here)
        return jnp.append(_plausible(move(here.placement, update)), here.amounts)

    first = jnp.pad(_plausible(start), (0, len(stage.level.modes)))
    count = compute_sum((scales > 0).astype(scales.dtype)).astype(np.int32)
    point = point_of(stage, last_state(step, (stage, scales), first, visits, count))
    return point.placement, point.cost, stage.error(point.difference)


def _before(stage: Stage, start: Array) -> _Point:
    """A point whose step is to stay at `start`, and whose cost anything improves on."""
    mean, amounts = stage.level.mean, jnp.zeros(len(stage.level.modes), start.dtype)
    return _Point(start, amounts, mean, jnp.zeros_like(mean), jnp.full((), np.inf, start.dtype))


def _trusted(stage: Stage, difference: Array) -> tuple[Array, Array]:
    """A difference as a vector, weighted by the window and by the loss, and those weights."""
    weights = stage.window.weights * jnp.minimum(stage.weight(difference), 1)
    return materialize_result(lambda: (difference * weights).ravel()), weights


def _predict(stage: Stage, here: _Point) -> Array:
    level = stage.level
    difference, weights = _trusted(stage, here.difference)
    # What is hidden adds nothing to the product, so the rest stands in for it.
    update = dot_long_rows(level.update, difference) / jnp.maximum(level.frame.share(weights), 0.25)
    update += multiply_matrix_vector(level.pull, here.placement[POSE:])
    return jnp.where(jnp.isfinite(here.cost), update, 0)


def _advance(stage: Stage, here: _Point, update: Array) -> _Point:
    return _arrive(stage, _plausible(move(here.placement, update)), here.amounts, here.texture)


def _plausible(placement: Array) -> Array:
    limit = np.where(np.arange(len(placement)) < POSE, np.inf, _PLAUSIBLE).astype(placement.dtype)
    return jnp.where(jnp.abs(placement) > limit, _PLAUSIBLE * jnp.sign(placement), placement)


def _arrive(stage: Stage, placement: Array, amounts: Array, texture: Array) -> _Point:
    """Read the image, and update the model's texture by projection: exactly, if all count alike."""
    found = materialize_result(lambda: stage.texture(stage.samples(placement)))
    more = dot_long_rows(stage.level.modes, _trusted(stage, found - texture)[0])
    amounts, texture = amounts + more, texture + blend(more, stage.level.modes).reshape(found.shape)
    difference = found - texture
    cost = stage.unless_flat(found, stage.cost(difference))
    return _Point(placement, amounts, texture, difference, cost)

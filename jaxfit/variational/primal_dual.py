"""Energies that are not smooth: Chambolle and Pock's primal-dual method, stopped on its gap.

Where the data term is strongly convex the primal step shrinks by their accelerated rule. Elsewhere
updates are over-relaxed, and the step follows how far the primal and dual variables travel.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import select_tree
from jaxfit._core.result import Status
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.implicit_diff import solve_with_implicit_jvp, solve_with_unrolled_jvp
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit.losses import Absolute, Huber, Squared
from jaxfit.variational.energy import Energy, Report, live_range
from jaxfit.variational.penalty import Vectors
from jaxfit.variational.saddle import Point, Saddle, is_accelerated, square
from jaxfit.variational.tangents import condition, tangent_solver

MAX_STEPS = 5000
# Where the energy is not strongly convex, the gap covers images this share of the range away.
_REACH = 0.1
# A loss that is not convex keeps its first weights until the gap is this small.
_WARM = 0.03
# Over the data's curvature, for tangents: the step of a flat image says nothing of its neighbours.
_LEAST_STEP = 0.02


def _is_convex(energy: Energy) -> bool:
    return isinstance(energy.loss, (Squared, Absolute, Huber))


class _Problem(NamedTuple):
    energy: Energy
    gain: Array | None
    schedule: TerminationOptions
    status: Array
    start: Array


def minimise(
    energy: Energy, schedule: TerminationOptions, status: Array, start: Array
) -> tuple[Vectors, Report]:
    """The minimiser and its auxiliary fields, differentiable."""
    gain = None
    if energy.operator is not None:
        norm = lax.stop_gradient(energy.operator).bound(energy.zeros())
        gain = jnp.sqrt(energy.smoothness.bound(len(energy.grid)) / jnp.where(norm > 0, norm, 1))
    problem = _Problem(energy, gain, schedule, status, lax.stop_gradient(start))
    if schedule.scan:
        (x, _), report = solve_with_unrolled_jvp(_run, problem)
    else:
        (x, _), report = solve_with_implicit_jvp(
            _run,
            lambda z, p, report: condition(z, p.energy, p.gain, report),
            problem,
            tangent_solver_at=lambda z, p, report: tangent_solver(
                z, p.energy, p.gain, report, p.schedule.tol
            ),
        )
    return x, report


class _State(NamedTuple):
    point: Point
    step: Array
    anchor: Point | None  # where the step was last adapted
    weights: Array | None  # of a loss that is not convex
    rounds: Array
    cost: Array
    gap: Array
    status: Array


def _run(problem: _Problem) -> tuple[Point, Report]:
    energy, gain, schedule, status, start = problem
    accelerated, eps = is_accelerated(energy), np.finfo(start.dtype).eps
    weights = None if _is_convex(energy) else energy.first_weights()
    first = Saddle.of(*lax.stop_gradient((energy, gain, weights)))
    x = energy.smoothness.unknowns(start)
    point = x, jax.tree.map(jnp.zeros_like, first.linear(x))

    low, high = live_range(energy.data, energy.weights)
    spread = jnp.max(high - low) * (1 if gain is None else gain * (first.bound / 2) ** -0.5)
    # Ripples whose squares underflow cost nothing, so a closed gap would prove nothing.
    unseen = (spread > 0) & (spread < 1e3 * np.finfo(start.dtype).tiny ** 0.5)
    closed = select_status((unseen, Status.STALLED), default=Status.CONVERGED)
    spread = jnp.where(spread > 0, spread, jnp.maximum(jnp.max(jnp.abs(start)), eps))

    terms = first.energy.terms()

    def cost_of_ripples(size: Array) -> Array:
        """The mean cost at a pixel of differences of this size."""
        return sum((jnp.mean(term.penalty((size[None],))) for term in terms), 0 * size)

    noise = cost_of_ripples(eps * spread) * start[0].size
    rough = cost_of_ripples(_REACH * spread)
    natural = jnp.where(rough > 0, (_REACH * spread) ** 2 / rough, 1)

    def advance(state: _State) -> _State:
        saddle = Saddle.of(energy, gain, state.weights)
        if accelerated:
            point, step = saddle.accelerate(state.point, state.step)
            state = state._replace(point=point, step=step)
        else:
            point = saddle.relax(state.point, state.step)
            state = _adapt(state._replace(point=point), saddle.bound)
        is_exact = jnp.ones((), bool)
        if state.weights is not None:
            is_exact = state.gap <= _WARM
            fresh = energy.reweighted(energy.predict(point[0][0]) - energy.data)
            state = state._replace(weights=jnp.where(is_exact, fresh, state.weights))
        held = lax.stop_gradient((energy, gain, state.weights))
        cost, gap = Saddle.of(*held).measure(lax.stop_gradient(point), _REACH * spread)
        status = select_status(
            (~jnp.isfinite(cost + gap), Status.NONFINITE),
            (is_exact & (gap - noise <= schedule.tol * cost), closed),
            default=RUNNING,
        )
        gap = jnp.maximum(gap - noise, 0) * safe_reciprocal(jnp.maximum(cost, noise))
        if schedule.scan:
            cost = energy.data_cost(point[0][0]) + energy.roughness(*point[0])
        return state._replace(rounds=state.rounds + 1, cost=cost, gap=gap, status=status)

    one = jnp.ones_like(spread)
    least = 0 * one
    if gain is None and first.misfit.curvature is not None and not accelerated:
        least = _LEAST_STEP * safe_reciprocal(jnp.mean(first.misfit.curvature))
    step, anchor = (one, None) if accelerated else (natural / 4, point)
    state = _State(point, step, anchor, weights, jnp.zeros((), np.int32), one, one, status)
    state, trip = run_iterations(advance, state, schedule)
    step = jnp.maximum(state.step, least)
    return state.point, Report(state.status, state.gap, *trip, step, state.weights)


def _adapt(state: _State, bound: float) -> _State:
    """At doubling intervals, move the step towards the ratio of the distances travelled."""
    primal, dual = map(
        square, lax.stop_gradient(jax.tree.map(jnp.subtract, state.point, state.anchor))
    )
    balanced = jnp.sqrt(primal * safe_reciprocal(dual * bound))
    due = (state.rounds & (state.rounds + 1)) == 0
    step = jnp.sqrt(state.step) * jnp.sqrt(jnp.clip(balanced, state.step / 16, state.step * 16))
    step = jnp.where(due & (balanced > 0), step, state.step)
    return state._replace(step=step, anchor=select_tree(due, state.point, state.anchor))

"""Derivatives of the minimum of an energy that is not smooth.

A solution z = (x, y) is a root of z - R(z - D·M(z)), where M is the saddle's gradient, D holds the
two step lengths, and R is the proximal maps. The inverse of that condition's derivative is I + H·L,
and its transpose I + L·H. Here L = J(1/D - M′) with J = diag(1, -1), and H solves the saddle-point
problem whose penalties are the quadratic ones that touch them at z. So the same updates serve.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._solver.implicit_diff import TangentSolver
from jaxfit.variational.energy import Energy, Report
from jaxfit.variational.penalty import Vectors, plus, scaled
from jaxfit.variational.saddle import Point, Saddle, is_accelerated, square

# The most steps of a derivative: this many, and this many for each of the solve's.
_SPARE_STEPS, _STEPS_A_STEP = 200, 4


class _State(NamedTuple):
    point: Point
    step: Array
    steps: Array
    is_moving: Array


def _surplus(energy: Energy, weights: Array, x: Vectors) -> Vectors:
    """The pull of a loss that is not convex, beyond that of a square with these weights."""
    misfit = energy.predict(x[0]) - energy.data
    pull = energy.pull_back((weights - energy.reweighted(misfit)) * misfit)
    return pull, *map(jnp.zeros_like, x[1:])


def condition(point: Point, energy: Energy, gain: Array | None, report: Report) -> Point:
    """Zero at a solution."""
    saddle, step = Saddle.of(energy, gain, report.weights), report.step_size
    if report.weights is not None:
        saddle = saddle._replace(push=_surplus(energy, report.weights, point[0]))
    moved = saddle.descend(point, step), saddle.ascend(point, 1 / (saddle.bound * step))
    return jax.tree.map(jnp.subtract, point, moved)


def tangent_solver(
    point: Point, energy: Energy, gain: Array | None, report: Report, tol: Array
) -> TangentSolver:
    """Solves with the derivative of `condition`, about as closely as `tol` found the point."""
    saddle, step = Saddle.of(energy, gain, report.weights), report.step_size
    dual_step = 1 / (saddle.bound * step)
    pairs = zip(saddle.penalties, saddle.raised(point, dual_step), strict=True)
    penalties = [penalty.touching(z, dual_step) for penalty, z in pairs]
    misfit = saddle.misfit
    if misfit is not None:
        misfit = misfit.touching(scaled(saddle.lowered(point, step)[:1], 1 / step), 1 / step)
    quadratic = saddle._replace(misfit=misfit, penalties=penalties, data=None)
    least_change = jnp.maximum(tol / 4, (30 * np.finfo(step.dtype).eps) ** 2)

    def with_surplus(push: Vectors, x: Vectors) -> Vectors:
        if report.weights is None:
            return push
        bend = jax.jvp(lambda x: _surplus(energy, report.weights, x), (point[0],), (x,))[1]
        return plus(push, bend)

    def spread(z: Point) -> Point:
        """L."""
        x = with_surplus(plus(scaled(z[0], 1 / step), saddle.forces(z), -1), z[0])
        pairs = zip(z[1], saddle.linear(z[0]), strict=True)
        return x, tuple(plus(scaled(y, -1 / dual_step), e, -1) for y, e in pairs)

    def settle(force: Point) -> Point:
        """H."""

        def advance(state: _State) -> _State:
            z, length = state.point, state.step
            pushed = quadratic._replace(push=with_surplus(force[0], z[0]), targets=force[1])
            if is_accelerated(energy):
                moved, length = pushed.accelerate(z, length, step)
            else:
                moved = pushed.relax(z, step)
            is_moving = square(plus(moved[0], z[0], -1)) > least_change * square(moved[0])
            return _State(moved, length, state.steps + 1, is_moving)

        def go_on(state: _State) -> Array:
            # Past about half of the solve's steps, the error is that of the point itself.
            is_unfinished = state.is_moving | (2 * state.steps < report.steps)
            return is_unfinished & (state.steps < _SPARE_STEPS + _STEPS_A_STEP * report.steps)

        zeros = jax.tree.map(jnp.zeros_like, force)
        start = _State(zeros, jnp.ones_like(step), jnp.zeros((), np.int32), jnp.ones((), bool))
        return run_while_loop(go_on, advance, start).point

    def through(first: Callable[[Point], Point], second: Callable[[Point], Point]) -> TangentSolver:
        return lambda _, right: jax.tree.map(jnp.add, right, second(first(right)))

    return lambda slope, right: lax.custom_linear_solve(
        slope, right, through(spread, settle), through(settle, spread)
    )

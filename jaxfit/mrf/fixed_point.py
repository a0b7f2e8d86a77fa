"""Differentiable marginals, from a solver that iterates a map to its fixed point."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._core.pytree import PyTree
from jaxfit._solver.implicit_diff import (
    call_with_gradient_mask,
    solve_with_implicit_jvp,
    solve_with_unrolled_jvp,
)
from jaxfit._solver.iteration import IterationStats, TerminationOptions
from jaxfit._solver.result_builder import has_gradient
from jaxfit.mrf.edges import add_up
from jaxfit.mrf.model import Model
from jaxfit.mrf.pairwise import probabilities

_MAX_TANGENT_STEPS = 10_000
_SMALLEST_RATE = 2.0**-10


class Problem(NamedTuple):
    model: Model
    schedule: TerminationOptions
    damping: Array | None = None


class Report(NamedTuple):
    status: Array
    labels: Array
    trip: IterationStats


def marginals_at_fixed_point(
    run: Callable[[Problem], tuple[PyTree, Report]],
    update: Callable[[Model, PyTree], PyTree],
    beliefs: Callable[[Model, PyTree], Array],
    problem: Problem,
) -> tuple[Array, Report]:
    """The marginals, labels last, that the `beliefs` give where `run` finds `update` to rest."""

    def condition(x: PyTree, given: Problem, _: Report) -> PyTree:
        return jax.tree.map(jnp.subtract, update(given.model, x), x)

    if problem.schedule.scan:
        x, report = solve_with_unrolled_jvp(run, problem)
    else:
        x, report = solve_with_implicit_jvp(run, condition, problem, tangent_solver=_solve_tangent)
    usable = has_gradient(report.status)
    marginals = call_with_gradient_mask(
        usable, lambda p: probabilities(beliefs(*p)), (problem.model, x)
    )
    return jnp.moveaxis(marginals, 0, -1), report


def _solve_tangent(slope: Callable[[PyTree], PyTree], right: PyTree) -> PyTree:
    return lax.custom_linear_solve(slope, right, _relax, _relax)


def _relax(slope: Callable[[PyTree], PyTree], right: PyTree) -> PyTree:
    """Solve (J - 1) x = `right` by damped steps of J, which contracts at a stable fixed point."""

    def size(tree: PyTree) -> Array:
        peaks = [jnp.max(jnp.abs(leaf), initial=0) for leaf in jax.tree.leaves(tree)]
        return add_up(peaks[1:], peaks[0])

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        x, _, least, rate, steps = state
        residual = jax.tree.map(jnp.subtract, slope(x), right)
        error = size(residual)
        overshoots = error > 64 * least
        rate = jnp.where(overshoots, rate / 2, rate)
        x = jax.tree.map(lambda value, change: value + rate * change, x, residual)
        return x, error, jnp.where(overshoots, error, jnp.minimum(error, least)), rate, steps + 1

    def go_on(state: tuple[Any, ...]) -> Array:
        x, error, _, rate, steps = state
        accurate = error <= np.finfo(first.dtype).eps ** 0.75 * jnp.maximum(first, size(x))
        return ~accurate & (rate > _SMALLEST_RATE) & (steps < _MAX_TANGENT_STEPS)

    first, zeros = size(right), jax.tree.map(jnp.zeros_like, right)
    return run_while_loop(
        go_on, step, (zeros, first, first, jnp.full_like(first, 0.75), np.int32(0))
    )[0]

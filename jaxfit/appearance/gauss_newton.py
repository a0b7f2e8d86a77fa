"""The search as least squares over pose, shape and texture, on the shared damped step."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import fuse_kernel, materialize_result, run_unfused_call
from jaxfit._backend.reductions import compute_sum
from jaxfit._core.pytree import PyTreeNode
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.columns import compute_gram_matrix
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._solver.implicit_diff import (
    call_with_gradient_mask,
    solve_with_implicit_jvp,
    solve_with_unrolled_jvp,
)
from jaxfit._solver.iteration import TerminationOptions
from jaxfit._solver.result_builder import has_gradient
from jaxfit.appearance.arrays import blend
from jaxfit.appearance.model import POSE, move
from jaxfit.appearance.stage import Leg, Stage
from jaxfit.nonlinear.damping import State, damped_descent
from jaxfit.nonlinear.levenberg import Local, Method, propose


class _Posterior(PyTreeNode):
    """The cost of x: a step from `anchor`, followed by the amounts of the texture modes."""

    stage: Stage
    anchor: Array
    strength: Array

    def placement(self, x: Array) -> Array:
        return move(self.anchor, x[: len(self.anchor)])

    def samples(self, x: Array, y: Array) -> list[Array]:
        # Bilinear interpolation has a corner at every pixel, and minima get caught on those.
        return self.stage.octaves.read(self.stage.window.octave, x, y, cubic=True)

    def difference(self, x: Array, found: Array) -> Array:
        level = self.stage.level
        return found - level.mean - blend(x[len(self.anchor) :], level.modes).reshape(found.shape)

    def cost(self, x: Array, difference: Array) -> Array:
        shape = self.placement(x)[POSE:]
        return self.stage.cost(difference) + 0.5 * self.strength * compute_sum(shape * shape)

    def describe(self, x: Array) -> tuple[Array, Array, Array]:
        """The placement, the cost and the error."""
        placement = self.placement(x)
        found = self.stage.texture(self.samples(*self.stage.level.frame.points.at(placement)))
        difference = self.difference(x, found)
        cost = self.stage.unless_flat(found, self.cost(x, difference))
        return placement, cost, self.stage.error(difference)

    def rows(self, x: Array) -> tuple[Array, Array]:
        """The cost, and [J | r] of the texture's part of it, reweighted and transposed."""
        stage, level, size = self.stage, self.stage.level, len(self.anchor)
        place, motion = jax.linearize(lambda x: level.frame.points.at(self.placement(x)), x[:size])

        def read() -> tuple[list[Array], ...]:
            """The image is differentiated once, rather than for each parameter."""
            samples, slope = jax.linearize(self.samples, *place)
            one, zero = jnp.ones_like(place[0]), jnp.zeros_like(place[0])
            return samples, slope(one, zero), slope(zero, one)

        samples, *slopes = materialize_result(read)
        found, change = jax.linearize(stage.texture, samples)
        difference = self.difference(x, found)
        root = safe_sqrt(stage.window.shares * stage.weight(difference)) / level.noise

        def shifts(unit: Array) -> list[Array]:
            across, down = motion(unit)
            return [a * across + b * down for a, b in zip(*slopes, strict=True)]

        moved = run_unfused_call(lambda: jax.vmap(shifts)(jnp.eye(size, dtype=x.dtype)))
        parts = (
            run_unfused_call(lambda: jax.vmap(change)(moved)),
            -level.modes.reshape(-1, *found.shape),
        )
        rows = run_unfused_call(
            lambda: jnp.concatenate([part * root for part in (*parts, difference[None])])
        )
        return self.cost(x, difference), rows.reshape(len(rows), -1)

    def linearise(self, x: Array) -> Local:
        """The normal equations. Far fewer digits are wanted of a step than Cholesky keeps."""
        cost, rows = self.rows(x)
        size, eps = len(x), float(np.finfo(x.dtype).eps)
        shape = self.placement(x)[POSE:]
        prior = jnp.eye(size, len(shape), -POSE, x.dtype)
        gram = compute_gram_matrix(rows) + self.strength * compute_gram_matrix(
            jnp.vstack([prior, shape])
        )
        lengths = safe_sqrt(get_diagonal(gram))
        scale = safe_reciprocal(lengths)
        # The ridge holds still what nothing determines, such as the angle of a disc.
        ridge = jnp.eye(size, size + 1, dtype=x.dtype) * (size * eps)
        factor = factor_small_cholesky((gram * scale[:, None] * scale)[:size] + ridge)
        # Rounding the samples' positions changes a texture by about this much.
        rounding = lax.stop_gradient(64 * eps / self.stage.level.noise)
        return Local(
            x, cost, factor, lengths[:size], lengths[size], rounding, jnp.zeros(size, bool)
        )


class _Report(NamedTuple):
    status: Array
    steps: Array
    trail: Array | None


def descend(stage: Stage, start: Array, strength: Array, schedule: TerminationOptions) -> Leg:
    """Minimise the mean loss of the texture difference, plus ½ `strength` ‖shape parameters‖²."""
    posterior = _Posterior(stage, start if schedule.scan else lax.stop_gradient(start), strength)
    problem = posterior, schedule
    if schedule.scan:
        x, report = solve_with_unrolled_jvp(_run, problem)
    else:
        x, report = solve_with_implicit_jvp(_run, _gradient, problem)
    fields = call_with_gradient_mask(
        has_gradient(report.status), lambda p: p[0].describe(p[1]), (posterior, x)
    )
    return Leg(*fields, report.steps, report.status, report.trail)


def _gradient(x: Array, problem: tuple[_Posterior, TerminationOptions], _: _Report) -> Array:
    return jax.grad(lambda x: problem[0].describe(x)[1])(x)


def _run(problem: tuple[_Posterior, TerminationOptions]) -> tuple[Array, _Report]:
    posterior, schedule = problem
    size, dtype = len(posterior.anchor) + len(posterior.stage.level.modes), posterior.anchor.dtype
    zero, zeros = jnp.zeros((), dtype), jnp.zeros(size, dtype)
    blank = Local(zeros, zero, jnp.zeros((size, size + 1), dtype), zeros + 1, zero, zero, zeros < 0)

    def watch(state: State) -> Array:
        return jnp.append(state.cost, posterior.placement(state.local.x))

    state, trip = damped_descent(
        lambda x, _: posterior.linearise(x),
        fuse_kernel(lambda state: propose(state, None, None, Method(geodesic=False))),
        blank,
        # The shared loop bounds the length of a step, whose square is the fall in cost.
        schedule.replace(tol=jnp.sqrt(schedule.tol)),
        watch=watch,
    )
    return state.local.x, _Report(state.status, *trip)

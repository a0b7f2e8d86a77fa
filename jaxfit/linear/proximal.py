"""The elastic-net problem on columns of length one: its duality gap, and proximal descent."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.indexing import make_indices
from jaxfit._backend.reductions import compute_sum
from jaxfit._core.result import Status
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.iteration import RUNNING, IterationStats, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit.linear.matrix import Matrix
from jaxfit.linear.products import peak

_POWER_STEPS = 30


class Net(NamedTuple):
    """½‖A(scale · x) - target‖² + Σ l1 |x| + ½ Σ l2 x², with a target of length one or zero.

    `scale` gives the columns length one. Applied to a large matrix, it would make a copy.
    """

    matrix: Matrix
    scale: Array
    target: Array
    l1: Array
    l2: Array

    def fitted(self, x: Array) -> Array:
        return self.matrix.combine(self.scale * x)

    def overlaps(self, residual: Array) -> Array:
        return self.scale * self.matrix.overlaps(residual)

    def columns(self, numbers: Array | None = None) -> Matrix:
        """These columns, or all, with length one."""
        matrix, scale = self.matrix, self.scale
        if numbers is not None:
            matrix, scale = matrix.take(numbers), scale[numbers]
        return matrix.map(lambda array: array * matrix.across(scale))

    def pull(self, x: Array) -> tuple[Array, Array]:
        """Minus the gradient of the data term, and twice that term."""
        residual = self.target - self.fitted(x)
        return self.overlaps(residual), compute_sum(residual * residual)

    def cost(self, x: Array, misfit: Array) -> Array:
        return 0.5 * misfit + compute_sum(self.l1 * jnp.abs(x) + 0.5 * self.l2 * x * x)

    def gap(self, x: Array, pull: Array, misfit: Array) -> Array:
        """The relative duality gap, with each entry of `pull` forgiven its rounding error."""
        x, pull, misfit, l1, l2 = lax.stop_gradient((x, pull, misfit, self.l1, self.l2))
        pull = pull - l2 * x
        wanted = jnp.where(x != 0, l1 * jnp.sign(x), jnp.clip(pull, -l1, l1))
        error = soft_threshold(pull - wanted, rounding(x))
        pull = wanted + error
        # One dual point is the residual, shrunk until it is feasible. With l2, any is feasible.
        shrink = peak(jnp.maximum(jnp.abs(pull) - l1, 0) * safe_reciprocal(jnp.abs(pull)))
        shrunk = compute_sum(x * (shrink * (pull + 0.5 * shrink * l2 * x) - error))
        whole = compute_sum(jnp.where(error == 0, 0, 0.5 * error * error / l2))
        gap = jnp.minimum(shrunk + 0.5 * shrink * shrink * misfit, whole)
        return jnp.maximum(gap, 0) * safe_reciprocal(lax.stop_gradient(self.cost(x, misfit)))


def rounding(x: Array) -> Array:
    """How far rounding can move an entry of the gradient at `x`."""
    return 2 * float(np.finfo(x.dtype).eps) * (1 + jnp.sqrt(compute_sum(x * x)))


def soft_threshold(value: Array, threshold: Array) -> Array:
    """`value` moved towards zero by `threshold`, but not past it."""
    return jnp.where(jnp.abs(value) > threshold, value - jnp.sign(value) * threshold, 0)


class State(NamedTuple):
    x: Array
    pull: Array
    previous: tuple[Array, Array]
    age: Array  # steps since the momentum was last reset
    cost: Array
    gap: Array
    status: Array


def step_length(net: Net) -> Array:
    """Just under 1 / ‖A‖², by the power method."""
    net = lax.stop_gradient(net)

    def power(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        image = net.overlaps(net.fitted(carry[0]))
        length = jnp.sqrt(compute_sum(image * image))
        return image * safe_reciprocal(length), length

    start = 0.3 + jnp.cos(jnp.square(make_indices(len(net.scale)).astype(net.scale.dtype)))
    return 0.9 / jnp.maximum(run_fori_loop(_POWER_STEPS, power, (start, start[0]))[1], 1)


def descend(
    net: Net, start: Array, length: Array, schedule: TerminationOptions
) -> tuple[State, IterationStats]:
    """Accelerated proximal gradient steps (FISTA), restarted when the momentum points uphill."""

    def arrive(x: Array, previous: tuple[Array, Array] | None, age: Array) -> State:
        pull, misfit = net.pull(x)
        gap = net.gap(x, pull, misfit)
        status = select_status(
            (jnp.isnan(gap), Status.NONFINITE),
            (gap <= schedule.tol, Status.CONVERGED),
            default=RUNNING,
        )
        return State(x, pull, previous or (x, pull), age, net.cost(x, misfit), gap, status)

    def step(state: State) -> State:
        momentum = state.age / (state.age + 3)
        ahead, pull = (
            now + momentum * (now - before)
            for now, before in zip(state[:2], state.previous, strict=True)
        )
        x = soft_threshold(ahead + length * pull, length * net.l1) / (1 + length * net.l2)
        uphill = compute_sum((ahead - x) * (x - state.x)) > 0
        return arrive(x, (state.x, state.pull), jnp.where(uphill, 0, state.age + 1))

    return run_iterations(step, arrive(start, None, jnp.zeros((), start.dtype)), schedule)

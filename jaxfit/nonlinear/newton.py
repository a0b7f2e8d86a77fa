"""Newton's method as the last stage of `minimize`: it refines a point and tests its optimality.

The gradient resolves a minimum more finely than the cost does, so Newton steps continue where a
line search cannot. Where the Hessian is not positive definite, the cost is searched along
directions of nonpositive curvature (Moré and Sorensen, 1979), which leaves saddles and maxima.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.control_flow import run_conditional, run_while_loop, select_tree
from jaxfit._backend.reductions import compute_sum
from jaxfit.nonlinear.hessian import (
    Hessian,
    build_hessian,
    compute_scales,
    find_nonpositive_curvature,
)

# A step counts as several if it is unlikely to lead to quadratic convergence.
_MAX_STEPS, _UNRELIABLE_STEP_WEIGHT = 64, 8
_SEARCH_DIRECTION_COUNT = 8
# In units of eps · |cost|: the roundoff of a cost, and a reduction that roundoff cannot explain.
_COST_ROUNDOFF, _SIGNIFICANT_REDUCTION = 8, 256


class Tolerance(NamedTuple):
    """The relative tolerance `tol`, and for each parameter a magnitude to use near zero."""

    tol: Array
    typical_magnitudes: Array
    is_angle: Any

    def compute_sizes(self, x: Array) -> Array:
        """Return the size of each parameter, to which `tol` is relative."""
        floor = float(np.finfo(x.dtype).eps) ** 0.5 * self.typical_magnitudes
        return jnp.where(self.is_angle, 1, jnp.abs(x) + floor)


class Point(NamedTuple):
    """Parameters, with the cost and its gradient there."""

    x: Array
    cost: Array
    gradient: Array

    def is_finite(self) -> Array:
        return jnp.isfinite(self.cost) & jnp.all(jnp.isfinite(self.gradient))


class _State(NamedTuple):
    point: Point
    step_length: Array
    step_count: Array
    is_finished: Array
    is_minimum: Array


def refine_minimum(
    compute_cost: Callable[[Array], Array], start: Point, tolerance: Tolerance, may_descend: bool
) -> tuple[Point, Array]:
    """Return a point that is no worse than `start`, and whether it is a minimum.

    Unless `may_descend`, only a `start` that is stationary to within `tolerance` is moved.
    """
    eps, tol = float(np.finfo(start.x.dtype).eps), tolerance.tol
    evaluate = jax.value_and_grad(compute_cost)

    def take_step(state: _State) -> _State:
        x, cost, gradient = point = state.point
        hessian = build_hessian(compute_cost, x)
        step, sizes = hessian.solve(gradient), tolerance.compute_sizes(x)
        predicted_reduction = 0.5 * compute_sum(step * gradient)
        # The change in each parameter that would change the cost by its own magnitude.
        cost_scales = jnp.where(
            hessian.curvatures > 0, jnp.sqrt(2 * jnp.abs(cost)) * hessian.curvatures**-0.5, np.inf
        )
        # A slope without curvature has no Newton step, and is not stationary.
        unsolved = gradient - hessian.apply(step)
        max_unsolved = jnp.where(
            hessian.curvatures > 0, tol * hessian.curvatures * (sizes + cost_scales), 0
        )
        is_stationary = jnp.all(jnp.abs(unsolved) <= max_unsolved) & (
            jnp.all(jnp.abs(step) <= tol * sizes)
            | (jnp.abs(predicted_reduction) <= tol * tol * jnp.abs(cost))
        )

        trial_x = x - state.step_length * step
        outputs, (_, trial_product) = jax.jvp(evaluate, (trial_x,), (step,))
        trial, trial_sizes = Point(trial_x, *outputs), tolerance.compute_sizes(trial_x)
        # The error after a full step follows from the change in the Hessian. Unlike the next
        # Newton step, this estimate does not contain the roundoff of the gradient.
        error = hessian.solve(unsolved + 0.5 * (hessian.apply(step) - trial_product))
        max_error = tol * jnp.minimum(trial_sizes, cost_scales) + eps * (
            2 * trial_sizes + tolerance.typical_magnitudes
        )
        is_accurate = jnp.all(jnp.abs(error) + 4 * eps * jnp.abs(step) <= max_error)
        is_accurate &= is_stationary & (state.step_length == 1)

        # The trapezoidal rule gives the sign of a reduction that is below the cost's roundoff.
        is_descent = compute_sum((gradient + trial.gradient) * (x - trial_x)) > 0
        may_move = is_stationary | may_descend
        is_accepted = (
            may_move
            & trial.is_finite()
            & (trial.cost <= cost + _COST_ROUNDOFF * eps * jnp.abs(cost))
            & (is_accurate | is_descent)
        )
        is_reliable = hessian.is_definite & (is_accepted | is_stationary)
        step_count = state.step_count + jnp.where(is_reliable, 1, _UNRELIABLE_STEP_WEIGHT)
        is_finished = (
            is_accurate
            | ~may_move
            | ~(predicted_reduction > 0)
            | jnp.all(trial_x == x)
            | (step_count >= _MAX_STEPS)
        )
        # A search costs many evaluations, so elsewhere it waits until Newton's method fails.
        needs_search = (
            is_finished & ~hessian.is_definite & may_move & (is_stationary | ~is_accepted)
        )
        false = jnp.zeros((), bool)
        lower_point, is_lower, is_saddle = run_conditional(
            needs_search,
            lambda: _search_nonpositive_curvature(
                compute_cost, point, hessian, sizes, predicted_reduction
            ),
            (point, false, false),
        )
        is_underflowed = _is_underflowed(compute_cost, point, hessian, sizes)
        return _State(
            select_tree(is_lower, lower_point, select_tree(is_accepted, trial, point)),
            jnp.where(is_accepted, 1, state.step_length / 4),
            step_count.astype(np.int32),
            is_finished,
            is_stationary & ~is_lower & ~is_saddle & ~is_underflowed,
        )

    false = jnp.zeros((), bool)
    state = _State(start, jnp.ones_like(start.cost), jnp.zeros((), np.int32), false, false)
    state = run_while_loop(lambda state: ~state.is_finished, take_step, state)
    return state.point, state.is_minimum


def _is_underflowed(
    compute_cost: Callable[[Array], Array], point: Point, hessian: Hessian, sizes: Array
) -> Array:
    """Whether `point` may be stationary only because the terms of the cost underflow.

    Either a parameter's whole effect on a cost near zero is about the smallest normal number, or a
    nonzero cost is constant far around `point`, as in the tail of an exponential.
    """
    limits, sizes = np.finfo(sizes.dtype), jnp.maximum(sizes, 1)
    min_effect, has_curvature = float(limits.tiny / limits.eps), hessian.curvatures > 0
    is_faint = jnp.any(has_curvature & (hessian.curvatures * sizes * sizes < min_effect))
    is_plateau = run_conditional(
        ~jnp.any(has_curvature) & (point.cost != 0),
        lambda: compute_cost(point.x + 0.5 * sizes) == point.cost,
        jnp.zeros((), bool),
    )
    return is_plateau | (is_faint & (jnp.abs(point.cost) < min_effect))


def _search_nonpositive_curvature(
    compute_cost: Callable[[Array], Array],
    start: Point,
    hessian: Hessian,
    sizes: Array,
    predicted_reduction: Array,
) -> tuple[Point, Array, Array]:
    """Return a point, whether it is lower than `start`, and whether any curvature is negative.

    Directions of zero curvature are searched too, since x³ and -x⁴ have a zero Hessian at zero.
    """
    eps = float(np.finfo(sizes.dtype).eps)
    sizes = jnp.where(sizes > 0, sizes, eps)
    scales = compute_scales(hessian, sizes)
    cost_roundoff = eps * jnp.abs(start.cost)

    def search_direction(carry: tuple) -> tuple:
        # Each direction is searched in both senses.
        index, _, is_saddle, _, _ = carry
        direction, quotient, is_found = find_nonpositive_curvature(hessian, scales, index >> 1)
        direction *= jnp.where(index & 1, -1, 1) / jnp.max(jnp.abs(direction) / sizes)
        x, cost = _search_ray(compute_cost, start, jnp.where(is_found, direction, 0), is_found)
        is_negative = quotient < -8 * eps**0.5
        # Next to a singular minimum, any reduction is about what the Newton step predicts.
        min_reduction = jnp.where(
            is_negative,
            _COST_ROUNDOFF * cost_roundoff,
            _SIGNIFICANT_REDUCTION * cost_roundoff + 4 * jnp.abs(predicted_reduction),
        )
        return index + 1, is_found, is_saddle | is_negative, cost < start.cost - min_reduction, x

    def should_continue(carry: tuple[Array, ...]) -> Array:
        index, is_found, _, is_lower, _ = carry
        return (index < 2 * _SEARCH_DIRECTION_COUNT) & is_found & ~is_lower

    false = jnp.zeros((), bool)
    _, _, is_saddle, is_lower, x = run_while_loop(
        should_continue, search_direction, (jnp.zeros((), np.int32), ~false, false, false, start.x)
    )
    point = Point(x, *jax.value_and_grad(compute_cost)(x))
    return point, is_lower & point.is_finite(), is_saddle | is_lower


def _search_ray(
    compute_cost: Callable[[Array], Array], start: Point, direction: Array, enabled: Array
) -> tuple[Array, Array]:
    """Lengthen a step along `direction` until the cost rises. Return the best x and its cost."""
    eps = float(np.finfo(direction.dtype).eps)

    def lengthen(carry: tuple) -> tuple:
        length, best_length, best_cost, _ = carry
        cost = compute_cost(start.x + length * direction)
        has_not_risen = cost <= best_cost + _COST_ROUNDOFF * eps * jnp.abs(best_cost)
        is_better = (cost < best_cost) & jnp.isfinite(cost)
        best = select_tree(is_better, (length, cost), (best_length, best_cost))
        return 4 * length, *best, has_not_risen & (length < eps**-3)

    zero = jnp.zeros_like(start.cost)
    _, length, cost, _ = run_while_loop(
        lambda carry: carry[3], lengthen, (zero + 16 * eps, zero, start.cost, enabled)
    )
    return start.x + length * direction, cost

"""The L-BFGS direction, by the two-loop recursion (Nocedal and Wright, algorithm 7.4).

Unlike `optax.scale_by_lbfgs`, it is fusible, and it accepts any finite gradient.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.indexing import get_slice, set_row
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt

_MEMORY_SIZE = 10


class LbfgsMemory(NamedTuple):
    """The last point, and ring buffers of the latest steps s, gradient changes y and 1 / sᵀy.

    Gradients are divided by `gradient_scale`, so that their squares do not overflow.
    """

    x: Array
    gradient: Array
    gradient_scale: Array
    steps: Array
    gradient_changes: Array
    inverse_curvatures: Array
    update_count: Array

    @classmethod
    def build_empty(cls, x: Array) -> Self:
        zeros, rows = jnp.zeros_like(x), jnp.zeros((_MEMORY_SIZE, x.size), x.dtype)
        one, count = jnp.ones((), x.dtype), jnp.zeros((), np.int32)
        return cls(zeros, zeros, one, rows, rows, rows[:, 0], count)

    def compute_direction(self, x: Array, gradient: Array) -> tuple[Array, Self]:
        """Return the estimated inverse Hessian times `gradient`, and the updated memory."""
        is_first, max_slope = self.update_count == 0, lax.stop_gradient(jnp.max(jnp.abs(gradient)))
        gradient_scale = jnp.where(is_first & (max_slope > 0), max_slope, self.gradient_scale)
        gradient /= gradient_scale
        step, change = (
            jnp.where(is_first, 0, difference)
            for difference in (x - self.x, gradient - self.gradient)
        )
        curvature, squared_change = jnp.sum(step * change), jnp.sum(change * change)
        newest = self.update_count % _MEMORY_SIZE
        memory = type(self)(
            x,
            gradient,
            gradient_scale,
            set_row(self.steps, newest, step),
            set_row(self.gradient_changes, newest, change),
            set_row(self.inverse_curvatures, newest, safe_reciprocal(curvature)),
            self.update_count + 1,
        )
        initial_scale = jnp.where(
            squared_change > 0, curvature * safe_reciprocal(squared_change), 1
        )
        direction = memory._apply_inverse_hessian(newest, initial_scale)
        first_direction = _compute_first_direction(x, gradient, gradient_scale)
        return jnp.where(is_first, first_direction, direction), memory

    def _apply_inverse_hessian(self, newest: Array, initial_scale: Array) -> Array:
        def get_pair(age: Array) -> tuple[Array, ...]:
            index = (newest + _MEMORY_SIZE - age) % _MEMORY_SIZE
            buffers = self.steps, self.gradient_changes, self.inverse_curvatures
            return tuple(get_slice(buffer, index) for buffer in buffers)

        def subtract_change(age: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (vector, alphas), (step, change, rho) = carry, get_pair(age)
            alpha = rho * jnp.sum(step * vector)
            return vector - alpha * change, set_row(alphas, age, alpha)

        start = self.gradient, jnp.zeros_like(self.inverse_curvatures)
        vector, alphas = run_fori_loop(_MEMORY_SIZE, subtract_change, start)

        def add_step(index: Array, vector: Array) -> Array:
            age = _MEMORY_SIZE - 1 - index
            step, change, rho = get_pair(age)
            return vector + (get_slice(alphas, age) - rho * jnp.sum(change * vector)) * step

        return run_fori_loop(_MEMORY_SIZE, add_step, initial_scale * vector)


def _compute_first_direction(x: Array, gradient: Array, gradient_scale: Array) -> Array:
    """Return the unscaled gradient with a length of at most one, but above the roundoff of `x`."""
    norm = safe_sqrt(jnp.sum(gradient * gradient))
    direction = gradient * safe_reciprocal(norm)
    min_length = float(np.finfo(x.dtype).eps) ** 0.5 * jnp.sum(jnp.abs(x * direction))
    length = jnp.maximum(jnp.minimum(norm * gradient_scale, 1), lax.stop_gradient(min_length))
    return length * direction

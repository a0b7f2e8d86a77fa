"""The convex function that every term of an energy applies to a vector at each pixel."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.reductions import reduce_axis
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt

# Arrays of shape (C, *grid). Their entries at one pixel make one vector.
Vectors = tuple[Array, ...]


def dot(a: Vectors, b: Vectors) -> Array:
    """The inner product at each pixel."""
    parts = [x * y for x, y in zip(a, b, strict=True)]
    return reduce_axis(jnp.add, sum(parts[1:], parts[0]), 0)


def length(a: Vectors) -> Array:
    return safe_sqrt(dot(a, a))


def scaled(a: Vectors, factor: Array | float) -> Vectors:
    return tuple(x * factor for x in a)


def plus(a: Vectors, b: Vectors, factor: Array | float = 1) -> Vectors:
    return tuple(x + factor * y for x, y in zip(a, b, strict=True))


class Penalty(NamedTuple):
    """½ · curvature · ‖e‖² until its slope reaches `slope`, and straight from there.

    With no `slope` it is quadratic, and with no `curvature` it is slope · ‖e‖. Either may vary by
    pixel. Its conjugate is ‖y‖² / (2 · curvature) on the ball of radius `slope`.
    """

    curvature: Array | None = None
    slope: Array | None = None

    def __call__(self, e: Vectors) -> Array:
        """The cost at each pixel."""
        if self.slope is None:
            return self.curvature * dot(e, e) / 2  # type: ignore[operator]
        size = length(e)
        if self.curvature is None:
            return self.slope * size
        knee = jnp.minimum(size, self.slope * safe_reciprocal(self.curvature))
        return self.curvature * knee * (size - knee / 2)

    def feasible(self, y: Vectors) -> Vectors:
        """The nearest point at which the conjugate is finite."""
        if self.slope is None:
            return y
        square = dot(y, y)
        outside = square > self.slope**2
        return scaled(
            y, jnp.where(outside, self.slope * lax.rsqrt(jnp.where(outside, square, 1)), 1)
        )

    def dual_step(self, y: Vectors, step: Array) -> Vectors:
        """The proximal map of `step` times the conjugate."""
        if self.curvature is not None:
            y = scaled(y, self.curvature / (self.curvature + step))
        return self.feasible(y)

    def primal_step(self, e: Vectors, step: Array) -> Vectors:
        """The proximal map of `step` times the penalty."""
        if self.slope is None:
            return scaled(e, 1 / (1 + step * self.curvature))  # type: ignore[operator]
        in_units = Penalty(self.curvature, self.slope * step)
        return plus(e, in_units.dual_step(e, 1 / step), -1)

    def touching(self, y: Vectors, step: Array) -> "Penalty | Paraboloid":
        """The quadratic penalty whose proximal maps are the derivatives of `dual_step(y, step)`."""
        if self.slope is None:
            return self
        size = length(y)
        give = 0 * step if self.curvature is None else 1 / self.curvature
        is_capped = (size > self.slope * (1 + step * give)) | (self.slope == 0)
        capped = jnp.where(self.slope > 0, (size / self.slope - 1) / step, jnp.inf)
        normal = scaled(y, jnp.where(is_capped, safe_reciprocal(size), 0))
        return Paraboloid(jnp.where(is_capped, capped, give), normal)

    def gap(self, e: Vectors, y: Vectors) -> Array:
        """Fenchel's gap at each pixel for a feasible `y`, which is zero if `y` is the gradient."""
        gap = self(e) - dot(e, y)
        return (
            gap if self.curvature is None else gap + dot(y, y) * safe_reciprocal(self.curvature) / 2
        )


class Paraboloid(NamedTuple):
    """‖e‖² / (2 · give), without e's part along `normal`, which is a unit vector or zero."""

    give: Array
    normal: Vectors

    def dual_step(self, y: Vectors, step: Array) -> Vectors:
        return scaled(plus(y, self.normal, -dot(y, self.normal)), 1 / (1 + step * self.give))

    def primal_step(self, e: Vectors, step: Array) -> Vectors:
        return plus(e, self.dual_step(e, 1 / step), -1)

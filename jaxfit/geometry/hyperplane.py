"""Lines in the plane, and planes in space."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core.pytree import register_serialization
from jaxfit.geometry.algebra import dot, tilt, triangle_normal
from jaxfit.geometry.model import ChartedModel
from jaxfit.geometry.rows import is_flat


@register_serialization
class Hyperplane(NamedTuple):
    """The points p with `normal` · p = `offset`. The normal has length one."""

    normal: Array
    offset: Array


class _Flat(ChartedModel):
    def error(self, value: Hyperplane, row: Array) -> Array:
        return dot(value.normal, row) - value.offset

    def publish(self, value: Hyperplane, centres: Array) -> Hyperplane:
        # The sign has to flip somewhere. This direction keeps that off the axes and diagonals.
        lean = sum(entry * np.pi**k for k, entry in enumerate(value.normal))
        sign = jnp.where(lean < 0, -1, 1).astype(value.offset.dtype)
        return Hyperplane(sign * value.normal, sign * (value.offset + dot(value.normal, centres)))

    def is_degenerate(self, columns: Array, inliers: Array, threshold: Array) -> Array:
        return is_flat(columns, inliers, len(columns) - 1, threshold)


class Line(_Flat):
    """A line through `points`, shape `(n, 2)`, by perpendicular distance.

    The value has a unit `.normal` and an `.offset`, with normal · p = offset.

    >>> import jaxfit as jf
    >>> line = jf.geometry.Line().fit([[3, 0], [3, 1], [3, 7]]).value
    >>> print(line.normal.round(4) + 0, line.offset.round(4))
    [1. 0.] 3.0
    """

    sample_size = 2
    freedom = 2
    widths = ((2,),)

    def solve(self, sample: Array) -> Hyperplane:
        (x, y), (dx, dy) = sample[0], sample[1] - sample[0]
        scale = lax.rsqrt(dx * dx + dy * dy)
        return Hyperplane(jnp.stack([-dy * scale, dx * scale]), (dx * y - dy * x) * scale)

    def perturb(self, value: Hyperplane, step: Array) -> Hyperplane:
        (x, y), cos, sin = value.normal, jnp.cos(step[0]), jnp.sin(step[0])
        return Hyperplane(jnp.stack([cos * x - sin * y, sin * x + cos * y]), value.offset + step[1])


class Plane(_Flat):
    """A plane through `points`, shape `(n, 3)`, by perpendicular distance.

    The value has a unit `.normal` and an `.offset`, with normal · p = offset.

    >>> import jaxfit as jf
    >>> floor = jf.geometry.Hyperplane(normal=[0, 0, 1], offset=2)
    >>> print(jf.geometry.Plane().residuals(floor, [[5, 1, 2], [0, 0, 5]]))
    [0. 3.]
    """

    sample_size = 3
    freedom = 3
    widths = ((3,),)

    def solve(self, sample: Array) -> Hyperplane:
        normal = triangle_normal(sample[1] - sample[0], sample[2] - sample[0])
        return Hyperplane(normal, dot(normal, sample[0]))

    def perturb(self, value: Hyperplane, step: Array) -> Hyperplane:
        return Hyperplane(tilt(value.normal, step), value.offset + step[2])

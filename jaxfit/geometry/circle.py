"""Circles in the plane."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core.pytree import register_serialization
from jaxfit._linalg.safe_math import safe_sqrt
from jaxfit.geometry.algebra import SLIVER, dot
from jaxfit.geometry.model import ChartedModel
from jaxfit.geometry.rows import is_flat


@register_serialization
class CircleValue(NamedTuple):
    """The points at `radius` from `center`."""

    center: Array
    radius: Array


class Circle(ChartedModel):
    """A circle through `points`, shape `(n, 2)`, by the distance to its rim.

    >>> import jaxfit as jf
    >>> circle = jf.geometry.Circle().fit([[10, 0], [9, 5], [5, 8], [0, 11], [8, 3]]).value
    >>> print(f"{circle.radius:.1f}")
    14.3
    """

    sample_size = 3
    freedom = 3
    widths = ((2,),)

    def solve(self, sample: Array) -> CircleValue:
        a, b = sample[1] - sample[0], sample[2] - sample[0]
        aa, bb, area = dot(a, a), dot(b, b), a[0] * b[1] - a[1] * b[0]
        scale = jnp.where(jnp.abs(area) > SLIVER**2 * (aa + bb), 0.5 / area, np.nan)
        x, y = (aa * b[1] - bb * a[1]) * scale, (bb * a[0] - aa * b[0]) * scale
        return CircleValue(sample[0] + jnp.stack([x, y]), jnp.sqrt(x * x + y * y))

    def error(self, value: CircleValue, row: Array) -> Array:
        x, y = row[0] - value.center[0], row[1] - value.center[1]
        return safe_sqrt(x * x + y * y) - value.radius

    def perturb(self, value: CircleValue, step: Array) -> CircleValue:
        return CircleValue(value.center + step[:2], value.radius + step[2])

    def publish(self, value: CircleValue, centres: Array) -> CircleValue:
        return CircleValue(value.center + centres, value.radius)

    def is_degenerate(self, columns: Array, inliers: Array, threshold: Array) -> Array:
        return is_flat(columns, inliers, 2, threshold)

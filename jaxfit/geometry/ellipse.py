"""Ellipses in the plane."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core.pytree import register_serialization
from jaxfit._linalg.safe_math import safe_sqrt
from jaxfit.geometry.algebra import null_space, standardised
from jaxfit.geometry.model import BlockModel
from jaxfit.geometry.rows import is_flat

_FOOT_STEPS = 4


@register_serialization
class EllipseValue(NamedTuple):
    """`axes` are the semi-axes, major first. The major one is at `angle`, in [-π/2, π/2]."""

    center: Array
    axes: Array
    angle: Array


class Ellipse(BlockModel):
    """An ellipse through `points`, shape `(n, 2)`, by the distance to its nearest point.

    The value has a `.center`, semi-`.axes` with the major first, and that one's `.angle`.

    >>> import jaxfit as jf
    >>> oval = jf.geometry.EllipseValue(center=[0, 0], axes=[5, 2], angle=0)
    >>> print(jf.geometry.Ellipse().residuals(oval, [[7, 0], [0, 1]]).round(4))
    [2. 1.]
    """

    # Solvers hold the vector (x, y, m, c, s), for the unit circle under the matrix
    # [[m + c, s], [s, m - c]], moved to (x, y). Unlike an angle, that is smooth at a circle.
    sample_size = 5
    freedom = 5
    widths = ((2,),)

    def solve_block(self, samples: Array) -> Array:
        (x, y), centre, factor = standardised(samples)
        rows = jnp.stack([x * x, 2 * x * y, y * y, 2 * x, 2 * y, jnp.ones_like(x)], 1)
        [(a, b, c, d, e, f)] = null_space(rows)
        determinant = a * c - b * b
        x, y = (b * e - c * d) / determinant, (b * d - a * e) / determinant
        # The matrix is the root of [[c, -b], [-b, a]] · scale, and NaN for any other conic.
        scale = -(d * x + e * y + f) / determinant
        area = jnp.abs(scale) * jnp.sqrt(determinant)
        twice_mean = jnp.sqrt((a + c) * scale + 2 * area)
        share = jnp.where((a + c) * scale > 0, scale / twice_mean, np.nan)
        entries = [x, y, 0.5 * twice_mean, 0.5 * (c - a) * share, -b * share]
        return jnp.stack(entries) / factor + jnp.pad(centre, [(0, 3), (0, 0)])

    def error(self, value: Array, row: Array) -> Array:
        x, y, m, c, s = row[0] - value[0], row[1] - value[1], value[2], value[3], value[4]
        u, v = _foot(*lax.stop_gradient((x, y, m, c, s)))

        def offset_and_tangent(u: Array, v: Array) -> tuple[Array, Array, Array, Array]:
            offset = x - (m + c) * u - s * v, y - s * u - (m - c) * v
            return *offset, s * u - (m + c) * v, (m - c) * u - s * v

        # A Newton step along the rim also gives the foot its derivative.
        dx, dy, tx, ty = offset_and_tangent(u, v)
        speed = tx * tx + ty * ty
        stiffness = speed + dx * (x - dx) + dy * (y - dy)
        turn = (dx * tx + dy * ty) / jnp.maximum(stiffness, 0.01 * speed)
        scale = lax.rsqrt(1 + turn * turn)
        dx, dy, tx, ty = offset_and_tangent((u - turn * v) * scale, (v + turn * u) * scale)
        return (dx * ty - dy * tx) * lax.rsqrt(tx * tx + ty * ty)

    def published_error(self, value: EllipseValue, row: Array) -> Array:
        major, minor = value.axes
        half, twice = 0.5 * (major - minor), 2 * value.angle
        shape = jnp.stack([0.5 * (major + minor), half * jnp.cos(twice), half * jnp.sin(twice)])
        return self.error(jnp.concatenate([value.center, shape]), row)

    def perturb(self, value: Array, step: Array) -> Array:
        return value + step

    def publish(self, value: Array, centres: Array) -> EllipseValue:
        _, _, m, c, s = value
        half = safe_sqrt(c * c + s * s)
        angle = 0.5 * jnp.arctan2(s, jnp.where(half == 0, 1, c))
        return EllipseValue(value[:2] + centres, jnp.stack([m + half, m - half]), angle)

    def is_degenerate(self, columns: Array, inliers: Array, threshold: Array) -> Array:
        return is_flat(columns, inliers, 2, threshold)


def _foot(x: Array, y: Array, m: Array, c: Array, s: Array) -> tuple[Array, Array]:
    """The point of the unit circle whose image is nearest to (x, y).

    In the ellipse's own first quadrant, each step projects onto the circle of curvature.
    """
    half = jnp.sqrt(c * c + s * s)
    tiny = float(np.finfo(m.dtype).eps) * m
    cos, sin = jnp.where(c < 0, s, half + c + tiny), jnp.where(c < 0, half - c, s)
    length = lax.rsqrt(cos * cos + sin * sin)
    cos, sin, minor = cos * length, sin * length, jnp.where(m > half, m - half, np.nan)
    along, across = (cos * x + sin * y) / (m + half), (cos * y - sin * x) / (m + half)
    ratio = minor / (m + half)
    focal, inverse = 1 - ratio * ratio, 1 / ratio

    u = v = jnp.asarray(0.5**0.5, m.dtype)
    for _ in range(_FOOT_STEPS):
        centre_x, centre_y = focal * u**3, -focal * inverse * v**3
        to_x, to_y = jnp.abs(along) - centre_x, jnp.abs(across) - centre_y
        radius = (u - centre_x) ** 2 + (ratio * v - centre_y) ** 2
        share = jnp.sqrt(radius / jnp.maximum(to_x * to_x + to_y * to_y, 1e-30))
        u = jnp.maximum(centre_x + share * to_x, 1e-15)
        v = jnp.maximum((centre_y + share * to_y) * inverse, 0)
        length = lax.rsqrt(u * u + v * v)
        u, v = u * length, v * length
    u, v = jnp.where(along < 0, -u, u), jnp.where(across < 0, -v, v)
    return cos * u - sin * v, sin * u + cos * v

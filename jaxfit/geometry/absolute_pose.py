"""The pose of a calibrated camera, from pixels and the points in space that they show."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._linalg.rotations import perturb_rotation
from jaxfit.geometry import algebra
from jaxfit.geometry.algebra import apply, convolve, dot, horner
from jaxfit.geometry.camera import Pose, as_intrinsics, rays
from jaxfit.geometry.model import BlockModel, Pair
from jaxfit.geometry.rows import is_flat

_SIDES = ((0, 1), (0, 2), (1, 2))


class AbsolutePose(BlockModel):
    """The pose with x ~ K (R X + t), for data `(x, X)` of shapes `(n, 2)` and `(n, 3)`.

    The value has a `.rotation` and a `.translation`. The distance is the reprojection error in
    pixels, and infinite for a point behind the camera.

    >>> import numpy as np, jaxfit as jf
    >>> model = jf.geometry.AbsolutePose([[100, 0, 0], [0, 100, 0], [0, 0, 1]])
    >>> pose = jf.geometry.Pose(np.eye(3), [0, 0, 4])
    >>> print(model.residuals(pose, ([[25, 2], [0, 0]], [[1, 0, 0], [0, 0, -9]])))
    [ 2. inf]

    Attributes:
        K: The 3×3 intrinsics. They are traced, so they can differ along a batch.
    """

    K: Any

    sample_size = 3
    roots = 4
    freedom = 6
    entries = 2
    widths = ((2, 3),)
    centred = (False, True)

    def for_data(self, widths: tuple[int, ...], dtype: Any) -> Self:
        return self.replace(K=as_intrinsics("K", self.K, dtype))

    def solve_block(self, samples: Pair) -> Pose:
        pixels, points = samples
        bearings = insert_fusion_barrier(algebra.unit(rays(self.K, pixels)))
        depths = insert_fusion_barrier(_depths(bearings, points))
        seen, points = bearings[:, :, None] * depths, points[:, :, None]
        rotation = insert_fusion_barrier(algebra.rotation_between(points, seen))
        pose = Pose(rotation, seen[:, 0] - apply(rotation, points[:, 0]))
        return jax.tree.map(lambda leaf: lax.collapse(leaf, leaf.ndim - 2), pose)

    def error(self, value: Pose, row: Pair) -> Pair:
        (u, v), point = row
        x, y, depth = (dot(value.rotation[k], point) + value.translation[k] for k in range(3))
        scale = 1 / jnp.where(depth <= 0, 1, depth)
        across = (self.K[0, 0] * x + self.K[0, 1] * y) * scale + (self.K[0, 2] - u)
        return jnp.where(depth <= 0, np.inf, across), self.K[1, 1] * y * scale + (self.K[1, 2] - v)

    def perturb(self, value: Pose, step: Array) -> Pose:
        return Pose(perturb_rotation(value.rotation, step[:3]), value.translation + step[3:])

    def publish(self, value: Pose, centres: Pair) -> Pose:
        return Pose(value.rotation, value.translation - apply(value.rotation, centres[1]))

    def is_degenerate(self, columns: Pair, inliers: Array, threshold: Array) -> Array:
        return is_flat(columns[0], inliers, 2, threshold)


def _depths(bearings: Array, points: Array) -> Array:
    """The distances `(3, 4, lanes)` along the bearings at which they span the points' triangle.

    They are d, d(1 + u) and d(1 + v). With squared chords between the bearings in place of cosines,
    the law of cosines loses no digits to a narrow view.
    """
    (s01, s02, s12), (a01, a02, a12) = (
        [dot(corners[:, i] - corners[:, j], corners[:, i] - corners[:, j]) for i, j in _SIDES]
        for corners in (bearings, points)
    )
    # u and v are in units of the first chord, h.
    h, s02, s12, a02, a12 = insert_fusion_barrier(
        [jnp.sqrt(s01), s02 / s01, s12 / s01, a02 / a01, a12 / a01]
    )
    one, zero = jnp.ones_like(h), jnp.zeros_like(h)
    first = jnp.stack([one, h, one])  # the first side squared, over (d h)²
    # The other sides give v² + h s02 v + constant = 0, and slope · v + rest = 0.
    constant = jnp.stack([s02, zero, zero]) - a02 * first
    slope = jnp.stack([h * (s02 - s12), 2 - h * h * s12])
    rest = constant + a12 * first - jnp.stack([s12, h * s12, one])
    constant, slope, rest = insert_fusion_barrier([constant, slope, rest])
    inner = insert_fusion_barrier(rest - h * s02 * jnp.pad(slope, [(0, 1), (0, 0)]))
    quartic = convolve(rest, inner) + convolve(
        constant, insert_fusion_barrier(convolve(slope, slope))
    )
    u = insert_fusion_barrier(algebra.real_roots(insert_fusion_barrier(quartic)))

    # The linear equation can vanish, so it only chooses between the quadratic's roots.
    middle = -0.5 * h * s02
    width = jnp.sqrt(jnp.maximum(middle * middle - horner(constant, u), 0))
    slope_at = horner(slope, u)
    v = middle + jnp.where((slope_at * middle + horner(rest, u)) * slope_at > 0, -width, width)
    depth = jnp.sqrt(a01 / horner(first, u)) / h
    in_front = (1 + h * u > 0) & (1 + h * v > 0)
    return jnp.where(in_front, depth, np.nan) * jnp.stack([one + 0 * u, 1 + h * u, 1 + h * v])

"""What two views of a rigid scene share: the Sampson distance, and the plane that can hide depth.

Matches on one plane, like those of a camera that only turned, fit a whole family of epipolar
geometries. Only parallax, the motion relative to that plane, tells them apart.
"""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.reductions import compute_sum, compute_sums
from jaxfit._core.pytree import PyTree
from jaxfit.geometry import algebra
from jaxfit.geometry.algebra import cross, dot
from jaxfit.geometry.homography import squares_from
from jaxfit.geometry.model import BlockModel, Pair
from jaxfit.geometry.planes import dominant_plane
from jaxfit.geometry.rows import is_flat, squared_distances


class Scene(NamedTuple):
    """The inliers, their dominant plane, and a test of whether they depart from a given plane."""

    columns: Pair
    inliers: Array
    reach: Array
    plane: Array
    has_parallax: Callable[
        [Array, bool], Array
    ]  # told whether any epipole would have fitted the plane


class Epipolar(BlockModel):
    """A model that amounts to a fundamental matrix.

    Attributes:
        calibrated: Whether the matches of one plane fix a value, up to a twin.
    """

    widths = ((2, 2),)
    calibrated: ClassVar[bool] = False

    def fundamental(self, value: PyTree) -> Array:
        """F, for the data as solvers see it."""
        raise NotImplementedError

    def from_fundamental(self, matrix: Array, columns: Pair, weights: Array) -> PyTree:
        """A value near this F, to start a refinement on the rows with `weights`."""
        raise NotImplementedError

    def is_hidden(self, value: PyTree, scene: Scene) -> Array:
        """Whether the inliers, for want of parallax, fit another value as well."""
        return ~scene.has_parallax(scene.plane, True)

    def error(self, value: PyTree, row: Pair) -> Array:
        return self.error_from(self.fundamental(value), row)

    def essence(self, value: PyTree) -> Array:
        return self.fundamental(value)

    def error_from(self, matrix: Array, row: Pair) -> Array:
        (x, y), (u, v) = row
        a, b, c = (matrix[k, 0] * x + matrix[k, 1] * y + matrix[k, 2] for k in range(3))
        d, e = (matrix[0, k] * u + matrix[1, k] * v + matrix[2, k] for k in range(2))
        # The floor is for a match at both epipoles, which fits.
        square = a * a + b * b + d * d + e * e + float(np.finfo(a.dtype).tiny) ** 0.5
        return (a * u + b * v + c) * lax.rsqrt(square)

    def is_degenerate(self, columns: Pair, inliers: Array, threshold: Array) -> Array:
        first, second = (is_flat(part, inliers, 2, threshold) for part in columns)
        return first | second

    def is_ambiguous(self, value: PyTree, columns: Pair, weights: Array, floor: Array) -> Array:
        squares = squared_distances(self.error, value, columns)
        terms = [(weights > 0).astype(weights.dtype), weights, weights * squares]
        count, total, misfit = compute_sums(insert_fusion_barrier(terms))
        variance = misfit / total * count / jnp.maximum(count - self.freedom, 1) + floor * floor
        reach = 6 * jnp.sqrt(variance)

        def has_parallax(plane: Array, _: bool) -> Array:
            # Noise alone makes a squared transfer error four times a squared Sampson distance.
            misfit = compute_sum(insert_fusion_barrier(weights * squares_from(plane, columns)))
            return ~(misfit <= 8 * variance * total)

        plane = dominant_plane(self.fundamental(value), columns, weights, reach)
        return self.is_hidden(value, Scene(columns, weights, reach, plane, has_parallax))


def constraints(first: Array, second: Array) -> Array:
    """The rows `(points, 9, lanes)` of x2ᵀ F x1 = 0, for homogeneous `(3, points, lanes)`."""
    return jnp.stack([b * a for b in second for a in first], 1)


def orientations(matrix: Array, epipole: Array, first: Array, second: Array) -> Array:
    """For homogeneous matches along axis 1: a sign that all real points share (Chum, 2004)."""
    return dot(cross(epipole[:, None], second), algebra.apply(matrix[:, :, None], first))

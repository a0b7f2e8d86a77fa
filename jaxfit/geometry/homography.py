"""Projective maps of the plane."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.geometry.algebra import SLIVER, product, shift_matrix
from jaxfit.geometry.model import ChartedModel, Pair
from jaxfit.geometry.rows import is_flat, squared_distances


class Homography(ChartedModel):
    """The 3×3 matrix H with x2 ~ H x1, for data `(x1, x2)`, each of shape `(n, 2)`.

    The distance is from H x1 to x2. H is scaled to have H[2, 2] = 1, or if that entry vanishes, to
    norm one.

    >>> import jaxfit as jf
    >>> square = [[0, 0], [1, 0], [1, 1], [0, 1]]
    >>> moved = [[5, 0], [7, 0], [7, 2], [5, 2]]
    >>> print(jf.geometry.Homography().fit((square, moved)).value.round(3) + 0)
    [[2. 0. 5.]
     [0. 2. 0.]
     [0. 0. 1.]]
    """

    sample_size = 4
    freedom = 8
    entries = 2
    widths = ((2, 2),)

    def solve(self, sample: Pair) -> Array:
        # With point 0 at the origin of each view, H is a linear map after a projective scaling.
        source, target = sample
        (ax, ay), (bx, by), areas = _frame(source)
        (cx, cy), (dx, dy), images = _frame(target)
        ratios = [image / area for image, area in zip(images, areas, strict=True)]
        depth_a, depth_b = ratios[1] / ratios[0], ratios[2] / ratios[0]
        along_a, along_b = (by / areas[3], -bx / areas[3]), (-ay / areas[3], ax / areas[3])

        def row(at_a: Array, at_b: Array, at_origin: Array | float) -> list[Array]:
            x, y = (
                (at_a - at_origin) * a + (at_b - at_origin) * b
                for a, b in zip(along_a, along_b, strict=True)
            )
            return [x, y, at_origin - x * source[0, 0] - y * source[0, 1]]

        u, v = target[0]
        entries = [
            *row(depth_a * (cx + u), depth_b * (dx + u), u),
            *row(depth_a * (cy + v), depth_b * (dy + v), v),
            *row(depth_a, depth_b, 1.0),
        ]
        # No point of a visible plane is behind a camera, so all triangles flip or none does.
        sound = _is_spread(areas) & _is_spread(images)
        sound &= (depth_a > 0) & (depth_b > 0) & (ratios[3] / ratios[0] > 0)
        return jnp.stack([jnp.where(sound, entry, np.nan) for entry in entries]).reshape(3, 3)

    def error(self, value: Array, row: Pair) -> Pair:
        (x, y), (u, v) = row
        mapped = [value[k, 0] * x + value[k, 1] * y + value[k, 2] for k in range(3)]
        scale = 1 / mapped[2]
        return mapped[0] * scale - u, mapped[1] * scale - v

    def perturb(self, value: Array, step: Array) -> Array:
        return value + product(
            value, lax.pad(step, jnp.zeros((), step.dtype), [(0, 1, 0)]).reshape(3, 3)
        )

    def publish(self, value: Array, centres: Pair) -> Array:
        matrix = product(shift_matrix(centres[1]), product(value, shift_matrix(-centres[0])))
        vanishes = jnp.abs(matrix[2, 2]) <= 16 * float(np.finfo(value.dtype).eps) * jnp.abs(
            value[2, 2]
        )
        return matrix / jnp.where(vanishes, jnp.sqrt(jnp.sum(matrix * matrix)), matrix[2, 2])

    def is_degenerate(self, columns: Pair, inliers: Array, threshold: Array) -> Array:
        return is_flat(columns[1], inliers, 2, threshold)


def squares_from(matrix: Array, columns: Pair) -> Array:
    """Each match's squared transfer error."""
    return squared_distances(Homography().error, matrix, columns)


def _frame(points: Array) -> tuple[Pair, Pair, list[Array]]:
    """Points 1 and 2 as seen from point 0, and the signed areas left when each is left out."""
    a, b, c = ((points[k, 0] - points[0, 0], points[k, 1] - points[0, 1]) for k in (1, 2, 3))
    ab, bc, ca = (p[0] * q[1] - p[1] * q[0] for p, q in ((a, b), (b, c), (c, a)))
    return a, b, [ab + bc + ca, bc, ca, ab]


def _is_spread(areas: list[Array]) -> Array:
    a, b, c, d = map(jnp.abs, areas)
    return jnp.minimum(jnp.minimum(a, b), jnp.minimum(c, d)) > SLIVER * (a + b + c + d)

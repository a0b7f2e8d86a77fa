"""`shapes`: the generalised Hough transform, over position, rotation and scale."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._core import validation
from jaxfit._core.pytree import static_field
from jaxfit._core.result import Status
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.result_builder import select_status
from jaxfit.voting import bitmaps, peaks
from jaxfit.voting.edges import Detector, Slopes, at, checked
from jaxfit.voting.limits import check_table
from jaxfit.voting.options import as_range
from jaxfit.voting.outlines import EdgeMap, Family, Outline, ShapesResult, detect
from jaxfit.voting.points import Chunk, cast, nearest
from jaxfit.voting.results import wrapped
from jaxfit.voting.smoothing import as_pixels

# Layers of the table: over a whole turn, and a ratio of scales apart.
_TURNS = 48
_SCALE_RATIO = 1.1
# A cell is this share of the radius of the scaled template, and at least two pixels.
_CELL_SHARE = 1 / 12


def shapes(
    image: Any,
    template: Any,
    *,
    max_shapes: int = 10,
    scales: tuple[float, float] = (0.7, 1.4),
    max_angle: float = math.pi,
    min_coverage: float = 0.5,
    samples: int = 128,
    sigma: float = 1.0,
    low: float | None = None,
    high: float | None = None,
) -> ShapesResult:
    """The copies of a template's edges in an image, as rows (x, y, angle, scale).

    The template's middle, ((w - 1) / 2, (h - 1) / 2), lands on (x, y). The angle, in [-π, π), turns
    the x axis towards the y axis. Each pose is moved to the least sum of squared distances to the
    edges along it. Light on dark matches dark on light, and an outline matches a filled shape.

    >>> import numpy as np, jaxfit as jf
    >>> letter, image = np.zeros((64, 64)), np.zeros((256, 256))
    >>> letter[12:52, 16:26] = letter[42:52, 16:48] = 1
    >>> image[10:74, 20:84] = np.rot90(letter)
    >>> found = jf.voting.shapes(image, letter)
    >>> print(found.count, found.value[0].round(1))
    1 [51.5 41.5 -1.6  1. ]

    Args:
        image, template: `(H, W)` or `(H, W, C)`. Leave a few pixels around the template's shape.
        max_shapes: The number of rows returned.
        scales: `(low, high)`, fixed at compile time.
        max_angle: The largest rotation either way.
        min_coverage: The share of the template's edges that must be seen.
        samples: How many points, spread evenly over its edges, stand for the template.
        sigma, low, high: As for `canny`. The template always gets the default thresholds.
    """
    image, detector = checked(image, sigma, low, high, template)
    template = as_pixels("template", template, detector.dtype)
    coverage = validation.as_option("min_coverage", min_coverage, detector.dtype, high=1, ends="(]")
    plan = _Template(
        validation.as_option("max_angle", max_angle, detector.dtype),
        as_range("scales", scales, least=0.05),
        validation.as_size("max_shapes", max_shapes, high=500),
        validation.as_size("samples", samples, low=8, high=2048),
        template.shape[:2],
    )
    check_table(math.prod(plan.table_shape(image.shape[:2])), "shrink the image")
    return _solve(image, template, detector, plan, coverage)


class _Template(Family):
    """A value is the pose (x, y, angle, scale) of `points`, which lie about their centroid."""

    max_angle: Array
    scales: tuple[float, float] = static_field()
    count: int = static_field()
    samples: int = static_field()
    shape: tuple[int, int] = static_field()
    points: Any = None
    centroid: Any = None
    beside: Any = None  # the template's pixels that are near its edges

    reach = 6
    rounds = 8
    overlap = 0.25

    def traced(self, edges: EdgeMap) -> "_Template":
        """With the points of a template's edges."""
        listing, dtype = bitmaps.Listing.of(edges.words), edges.offsets.dtype
        # The golden ratio keeps the samples from falling in step with the order of the list.
        strata = np.arange(self.samples) + np.arange(self.samples) * (math.sqrt(5) - 1) / 2 % 1
        total = listing.count.astype(dtype)
        x, y = listing.pixels((strata.astype(dtype) * total / self.samples).astype(np.int32))
        x, y, _, nx, ny = edges.points(x, y)
        # A diagonal edge has fewer pixels for its length.
        length = total / self.samples * safe_reciprocal(jnp.maximum(abs(nx), abs(ny)))
        # Both sides of a stroke move to its middle, as they do in the image.
        outline = Outline(*(part[:, None] for part in (x, y, nx, ny, length)))
        x, y, _, _ = (part[:, 0] for part in fuse_kernel(lambda: edges.match(outline, 4))())
        centroid = jnp.stack([x.mean(), y.mean()])
        points = Outline(x - centroid[0], y - centroid[1], nx, ny, length)
        beside = lax.reduce_window(edges.codes != 0, False, lax.bitwise_or, (5, 5), (1, 1), "SAME")
        return self.replace(points=points, centroid=centroid, beside=beside)

    @property
    def least_cell(self) -> float:
        return max(2.0, _CELL_SHARE * self.scales[0] * max(self.shape) / 3)

    def table_shape(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        return _TURNS, int(shape[0] / self.least_cell) + 2, int(shape[1] / self.least_cell) + 2

    def propose(self, edges: EdgeMap) -> tuple[Array, Array]:
        """A pair of an edge point and a sample fixes the rotation, up to a half turn."""
        dtype, voters = edges.offsets.dtype, edges.voters()
        shape = _, height, width = self.table_shape(edges.codes.shape)
        layers = max(1, math.ceil(math.log(self.scales[1] / self.scales[0], _SCALE_RATIO)))
        ratio = (self.scales[1] / self.scales[0]) ** (1 / layers)
        each = max(4 * self.count, (12 * self.count + 16) // layers)
        px, py, pnx, pny, _ = (part[:, None] for part in self.points)
        # A sample's place in the frame of its own normal does not change with the rotation.
        ahead, aside, facing = px * pnx + py * pny, py * pnx - px * pny, jnp.arctan2(pny, pnx)
        radius, per_radian = jnp.sqrt(jnp.max(px * px + py * py)), _TURNS / (2 * math.pi)
        turns = (np.arange(_TURNS, dtype=dtype) - _TURNS // 2) / np.asarray(per_radian, dtype)
        allowed = abs(turns) <= self.max_angle + 1 / per_radian
        ways = np.array([1, -1], dtype)[:, None, None]

        def at_scale(layer: Array, found: Array) -> Array:
            scale = self.scales[0] * ratio ** (layer.astype(dtype) + 0.5)
            cell = jnp.maximum(self.least_cell, _CELL_SHARE * scale * radius)

            def add(chunk: Chunk, table: Array) -> Array:
                direction = jnp.arctan2(chunk.ny, chunk.nx)

                def ballots() -> Array:
                    x = (chunk.x - ways * scale * (ahead * chunk.nx - aside * chunk.ny)) / cell
                    y = (chunk.y - ways * scale * (ahead * chunk.ny + aside * chunk.nx)) / cell
                    turn = (direction - facing) * per_radian + _TURNS * (0.25 + ways / 4) + 0.5
                    turn = (turn - _TURNS * jnp.floor(turn / _TURNS)).astype(np.int32)
                    inside = (x >= -0.5) & (x < width - 1) & (y >= -0.5) & (y < height - 1)
                    index = (turn * height + nearest(y)) * width + nearest(x)
                    return jnp.where(inside, index, table.size)

                return cast(table, ballots, chunk.weight)

            table = voters.fold(add, jnp.zeros(math.prod(shape), dtype)).reshape(shape)
            table = jnp.where(allowed[:, None, None], table, 0)
            table = peaks.smoothed(jnp.concatenate([table[-2:], table, table[:2]]), (0, 1, 2))
            votes, index = peaks.highest(peaks.local_maxima(table, (0, 1, 2))[2:-2], each)
            turn, y, x = peaks.positions(table, index + 2 * height * width)
            angle = (turn - 2 - _TURNS // 2) / per_radian
            poses = jnp.stack([x * cell, y * cell, angle, scale + 0 * x, votes])
            return lax.dynamic_update_slice_in_dim(found, poses, layer * each, 1)

        found = run_fori_loop(layers, at_scale, jnp.zeros((5, layers * each), dtype))
        return found[:4], found[4]

    def outline(self, values: Array) -> Outline:
        x, y, angle, scale = values
        px, py, nx, ny, length = (part[:, None] for part in self.points)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        x, y = x + scale * (px * cos - py * sin), y + scale * (px * sin + py * cos)
        return Outline(x, y, nx * cos - ny * sin, nx * sin + ny * cos, abs(scale) * length)

    def tolerance(self, values: Array) -> Array:
        return jnp.maximum(abs(values[3]), 1)

    def touches(self, value: Array, x: Array, y: Array) -> Array:
        dx, dy, cos, sin = x - value[0], y - value[1], jnp.cos(value[2]), jnp.sin(value[2])
        u = (dx * cos + dy * sin) / value[3] + self.centroid[0]
        v = (dy * cos - dx * sin) / value[3] + self.centroid[1]
        i, j = jnp.clip(u, 0, self.shape[1] - 1), jnp.clip(v, 0, self.shape[0] - 1)
        return at(self.beside, nearest(i), nearest(j)) & (i == u) & (j == v)

    def allows(self, values: Array, support: Array) -> Array:
        sized = (values[3] >= 0.95 * self.scales[0]) & (values[3] <= 1.05 * self.scales[1])
        return (
            sized & (abs(self.publish(values)[2]) <= self.max_angle + 0.03) & (support.sum(0) > 0)
        )

    def publish(self, values: Array) -> Array:
        x, y, angle, scale = values
        u, v = (
            (self.shape[1] - 1) / 2 - self.centroid[0],
            (self.shape[0] - 1) / 2 - self.centroid[1],
        )
        cos, sin = scale * jnp.cos(angle), scale * jnp.sin(angle)
        angle = wrapped(angle + math.pi, 2 * math.pi)[0] - math.pi
        return jnp.stack([x + u * cos - v * sin, y + u * sin + v * cos, angle, scale])


@compile_solver
def _solve(
    image: Array, template: Array, detector: Detector, plan: _Template, coverage: Array
) -> ShapesResult:
    drawn = Slopes.of(
        lax.stop_gradient(template), Detector(lax.stop_gradient(detector.sigma), None, None)
    )
    edges, slopes = EdgeMap.of(drawn), Slopes.of(image, detector)
    status = select_status(
        (slopes.status != 0, slopes.status),
        (drawn.status != 0, drawn.status),
        (~jnp.any(edges.words != 0), Status.DEGENERATE),
        default=0,
    )
    return detect(slopes.replace(status=status), plan.traced(edges), plan.count, coverage)

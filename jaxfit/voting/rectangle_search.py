"""`rectangles`: two pairs of parallel lines at right angles, whose sides the edges trace."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.indexing import gather_rows
from jaxfit._core import validation
from jaxfit._core.pytree import static_field
from jaxfit._solver.compilation import compile_solver
from jaxfit.voting import line_fit, line_table, peaks
from jaxfit.voting.edges import Detector, Slopes, checked
from jaxfit.voting.limits import check_table
from jaxfit.voting.line_input import reach
from jaxfit.voting.line_table import BAND, SPREAD, Grid
from jaxfit.voting.outlines import EdgeMap, Family, Outline, ShapesResult, detect
from jaxfit.voting.points import nearest
from jaxfit.voting.results import wrapped

_SIDE_SAMPLES = 32
# Every side needs this many samples found, or nothing fixes where it lies.
_SIDE_SUPPORT = 2
# A corner is seen if each of its sides is within this many samples of it. It adds to the merit.
_CORNER = 4
_CORNER_CREDIT = 0.15
# An unbroken outline, which lacks only the pixels that blur takes from corners and is this pure,
# comes before the larger one that it makes with its neighbours.
_UNBROKEN_CREDIT = 100
_BLURRED_CORNERS = 20
_PURE = 0.93
# Lines count as parallel, or as perpendicular, to within this sine.
_SQUARE = 0.07
# A pixel of a side gains 1 if it is on an edge, and costs this either way.
_COST = 0.25
# Candidates with less of their outline on edges are not worth fitting.
_LEAST_COVERAGE = 0.4
# Lines for clutter grow with the image, up to this many. Each line brings so many parallel pairs.
_CLUTTER_LINES, _PAIRS = 1024, 4
# Each pair of parallel lines tries this many lines across it.
_CROSSINGS = 14
# Support along a line is sampled this many pixels apart.
_SPACING = 2


def rectangles(
    image: Any,
    *,
    max_rectangles: int = 10,
    min_side: float = 10.0,
    min_coverage: float = 0.5,
    sigma: float = 1.0,
    low: float | None = None,
    high: float | None = None,
) -> ShapesResult:
    """The rectangles that the edges of an image trace, as rows (x, y, width, height, angle).

    (x, y) is the centre, width ≥ height, and the angle in [0, π) runs from the x axis towards the
    y axis, to the long side. Each is moved to the least sum of squared distances to its edges.

    >>> import numpy as np, jaxfit as jf
    >>> image = np.zeros((256, 256))
    >>> image[10:51, 20:41] = 1
    >>> found = jf.voting.rectangles(image)
    >>> print(found.count, found.value[0, :4].round(), f"{found.value[0, 4]:.2f}")
    1 [30. 30. 41. 21.] 1.57

    Args:
        image: `(H, W)` or `(H, W, C)`.
        max_rectangles: The number of rows returned.
        min_side: In pixels.
        min_coverage: The share of the outline that must be seen. Some of each side must be.
        sigma, low, high: As for `canny`.
    """
    image, detector = checked(image, sigma, low, high)
    coverage = validation.as_option("min_coverage", min_coverage, detector.dtype, high=1, ends="(]")
    min_side = validation.as_option("min_side", min_side, detector.dtype, ends="[)")
    family = _Rectangles(min_side, validation.as_size("max_rectangles", max_rectangles, high=200))
    lines = family.lines(image.shape[:2])
    steps = math.ceil(math.hypot(*image.shape[:2]) / _SPACING)
    check_table(_PAIRS * lines * max(lines, steps), "shrink the image, or lower `max_rectangles`")
    return _solve(image, detector, family, coverage)


class _Rectangles(Family):
    min_side: Array
    count: int = static_field()

    aligned = math.radians(14)
    rounds = 6

    def lines(self, shape: tuple[int, ...]) -> int:
        """How many lines are tried as sides."""
        return 8 * self.count + min(112 + math.prod(shape) // 4000, max(shape), _CLUTTER_LINES)

    def propose(self, edges: EdgeMap) -> tuple[Array, Array]:
        lines = self.lines(edges.codes.shape)
        return _assemble(*_sides(edges, lines), self.min_side, 16 * self.count + 16)

    def outline(self, values: Array) -> Outline:
        x, y, width, height, angle = values
        spots = (np.arange(_SIDE_SAMPLES) + 0.5) / _SIDE_SAMPLES - 0.5
        sides = np.repeat([[1, 0], [0, 1], [-1, 0], [0, -1]], _SIDE_SAMPLES, 0)
        a, b, spot = np.c_[sides, np.tile(spots, 4)].astype(values.dtype).T[..., None]
        u, v = width * (a / 2 - b * spot), height * (b / 2 + a * spot)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        length = abs(b * width + a * height) / _SIDE_SAMPLES
        nx, ny = a * cos - b * sin, a * sin + b * cos
        return Outline(x + u * cos - v * sin, y + u * sin + v * cos, nx, ny, length)

    def tolerance(self, values: Array) -> Array:
        return 1 + 0.002 * abs(values[2] + values[3])

    def touches(self, value: Array, x: Array, y: Array) -> Array:
        dx, dy, cos, sin = x - value[0], y - value[1], jnp.cos(value[4]), jnp.sin(value[4])
        u, v = abs(dx * cos + dy * sin) - value[2] / 2, abs(dy * cos - dx * sin) - value[3] / 2
        return abs(jnp.maximum(u, v)) <= 2 + self.tolerance(value)

    def allows(self, values: Array, support: Array) -> Array:
        seen = (support > 0).astype(values.dtype).reshape(4, _SIDE_SAMPLES, -1).sum(1).min(0)
        return (seen >= _SIDE_SUPPORT) & (jnp.minimum(values[2], values[3]) >= self.min_side - 0.5)

    def credence(self, support: Array, purity: Array) -> Array:
        """Clutter can stand in for a hidden side, but seldom makes a corner with another."""
        sides = support.reshape(4, _SIDE_SAMPLES, -1)
        starts, ends = (part.sum(1) > 0 for part in (sides[:, :_CORNER], sides[:, -_CORNER:]))
        corners = (ends & jnp.roll(starts, -1, 0)).astype(support.dtype).sum(0)
        unbroken = (sides[:, _CORNER:-_CORNER] > 0).all((0, 1)) & (purity > _PURE)
        return jnp.where(unbroken, _UNBROKEN_CREDIT, 1 + _CORNER_CREDIT * corners)

    def pruned(self, merit: Array, values: Array, support: Array) -> Array:
        """Drop the broken outlines that mostly run along unbroken ones, as around a grid."""
        x, y, *_ = self.outline(values)
        unbroken = merit > _UNBROKEN_CREDIT / 2 * support.sum(0)
        explained = (self.touches(values[..., None, None], x, y) & unbroken[:, None, None]).any(0)
        shared = jnp.where(explained, support, 0).sum(0)
        return jnp.where(unbroken | (shared <= self.overlap * support.sum(0)), merit, 0)

    def publish(self, values: Array) -> Array:
        x, y, width, height, angle = values
        tall = height > width
        angle, _ = wrapped(jnp.where(tall, angle + math.pi / 2, angle), math.pi)
        return jnp.stack(
            [x, y, jnp.where(tall, height, width), jnp.where(tall, width, height), angle]
        )


def _sides(edges: EdgeMap, count: int) -> tuple[Array, Array, Array, Array]:
    """The strongest lines about an origin, and whether each has an edge at each step along it."""
    dtype, size = edges.offsets.dtype, edges.codes.shape[::-1]
    origin, half = np.asarray(size, dtype) // 2, reach((size[0], size[1]), "polar")
    one, spread = jnp.ones((), dtype), jnp.asarray(SPREAD, dtype)
    grid = Grid(jnp.asarray(origin), jnp.asarray(origin), one, spread, 360, 2 * half + 3)
    voters = edges.voters(origin)
    table = line_table.back_map(grid, voters, line_table.vote(grid, voters, False))
    votes, index = peaks.highest(table, count)
    claims = line_fit.Claims(grid.lines(index), votes > 0, BAND * one, spread)
    _, (normal, offset), owned = line_fit.refine(claims, voters, votes / 2)

    nx, ny, d = normal[0, :, None], normal[1, :, None], offset[:, None]
    along = _SPACING * np.arange(-(half // _SPACING), half // _SPACING + 1, dtype=dtype)
    x, y = origin[0] + d * nx - along * ny, origin[1] + d * ny + along * nx
    outline = Outline(*(part.T for part in jnp.broadcast_arrays(x, y, nx, ny, one)))
    miss = fuse_kernel(lambda: edges.match(outline, 1).miss)().T
    return jnp.asarray(origin), normal, offset, ((miss < 1.5) & (owned[:, None] > 3)).astype(dtype)


class _Lines(NamedTuple):
    """Lines, with what each has gained up to each step along it, as `(lines, steps)`."""

    nx: Array
    ny: Array
    offset: Array
    gained: Array

    def pick(self, index: Array) -> tuple[Array, ...]:
        return tuple(gather_rows(part, index) for part in self[:3])

    def gain(self, index: Array, along: Array) -> Array:
        """What the lines `index` have gained at a distance `along` them."""
        steps = self.gained.shape[1]
        step = nearest(jnp.clip(along / _SPACING + (steps // 2 - 0.5), 0, steps - 1))
        return gather_rows(self.gained.ravel(), index * steps + step)

    def meet(self, first: Array, second: Array) -> tuple[Array, Array]:
        """How far along lines the `second` ones cross them, and whether at a right angle."""
        (a, b, d), (p, q, e) = self.pick(first), self.pick(second)
        cos, sin = a * p + b * q, a * q - b * p
        square = abs(cos) < _SQUARE
        return (e - d * cos) / jnp.where(square, sin, 1), square


def _parallel_pairs(lines: _Lines, support: Array, min_side: Array) -> tuple[Array, Array, Array]:
    """The pairs of parallel lines whose edges run side by side for longest, and that length."""
    size, (nx, ny, offset, _) = len(support), lines
    both = jnp.concatenate([support, support[:, ::-1]])  # a line past the seam runs backwards
    overlaps = jnp.matmul(support, both.T, precision="highest")
    cos, sin = nx[:, None] * nx + ny[:, None] * ny, nx[:, None] * ny - ny[:, None] * nx
    apart = abs(offset[:, None] - jnp.sign(cos) * offset) >= min_side / 2
    overlap = jnp.where(cos > 0, overlaps[:, :size], overlaps[:, size:])
    overlap = jnp.triu(jnp.where((abs(sin) < _SQUARE) & apart, overlap, 0), 1)
    overlap, pair = peaks.highest(overlap, _PAIRS * size)
    return pair[:, None] // size, pair[:, None] % size, overlap[:, None]


def _assemble(
    origin: Array, normal: Array, offset: Array, support: Array, min_side: Array, count: int
) -> tuple[Array, Array]:
    """Close pairs of parallel lines i and j at the two places along i that gain most."""
    (size, steps), dtype = support.shape, support.dtype
    lines = _Lines(normal[0], normal[1], offset, _SPACING * jnp.cumsum(support - _COST, 1))
    i, j, overlap = _parallel_pairs(lines, support, min_side)
    (a, b, d), (p, q, e) = lines.pick(i), lines.pick(j)
    cos, sin = a * p + b * q, a * q - b * p

    def gain(along: Array) -> Array:
        return lines.gain(i, along) + jnp.sign(cos) * lines.gain(j, along * cos - d * sin)

    def gap(along: Array) -> Array:
        return (e - d * cos - along * sin) * jnp.sign(cos)

    @fuse_kernel
    def crossings(every: Array) -> tuple[Array, Array]:
        (place, square), (start, _), (end, _) = (
            lines.meet(*two) for two in ((i, every), (every, i), (every, j))
        )
        closing = jnp.sign(end - start) * (lines.gain(every, end) - lines.gain(every, start))
        return place, jnp.where(square, closing, -np.inf)

    places, closing = crossings(lax.iota(np.int32, size)[None])
    closing, chosen = lax.top_k(closing, _CROSSINGS)
    places = gather_rows(places.ravel(), chosen + size * lax.iota(np.int32, len(i))[:, None])
    # A side that is mostly hidden is no peak among lines. It lies where the pair's edges end.
    along = _SPACING * (np.arange(steps, dtype=dtype) - steps // 2 + 0.5)
    running = gain(along)
    last = lax.argmax(running - lax.cummin(running, 1), 1, np.int32)[:, None]
    before = jnp.where(lax.iota(np.int32, steps) <= last, running, np.inf)
    ends = jnp.concatenate([lax.argmin(before, 1, np.int32)[:, None], last], 1).astype(dtype)
    ends = along[0] + _SPACING * ends + np.array([-1, 1], dtype)
    places = jnp.concatenate([places, ends], 1)
    closing = jnp.concatenate([closing, -_COST * abs(gap(ends))], 1)

    @fuse_kernel
    def close(places: Array, closing: Array) -> tuple[Array, Array]:
        (t, u), (g, h), (c, k) = (
            (x[:, :, None], x[:, None]) for x in (places, gain(places), closing)
        )
        middle = ((t + u) / 2).reshape(len(t), -1)
        width, total = (x.reshape(middle.shape) for x in (u - t, h - g + c + k))
        height, across = abs(gap(middle)), d + gap(middle) / 2
        worthy = total > 2 * (_LEAST_COVERAGE - _COST) * (width + height)
        worthy &= (jnp.minimum(width, height) >= min_side - 2) & (overlap > 0)
        x, y = origin[0] + across * a - middle * b, origin[1] + across * b + middle * a
        values = jnp.stack(jnp.broadcast_arrays(x, y, width, height, jnp.arctan2(a, -b)))
        missing = 2 * (1 - _COST) * (width + height) - total
        unbroken = missing < jnp.minimum(_BLURRED_CORNERS, (width + height) / 2)
        total = jnp.where(unbroken, _UNBROKEN_CREDIT * total, total)
        return values.reshape(5, -1), jnp.where(worthy, total, 0)

    values, totals = close(places, closing)
    votes, best = peaks.highest(peaks.best_few(totals, 8), count)
    return gather_rows(values.T, best).T, votes


@compile_solver
def _solve(image: Array, detector: Detector, family: _Rectangles, coverage: Array) -> ShapesResult:
    return detect(Slopes.of(image, detector), family, family.count, coverage)

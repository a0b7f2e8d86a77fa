"""Three ways to vote for circles. Each returns candidates as `(3, count)`, and their votes."""

import itertools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.indexing import gather_rows, scatter_rows
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.sampling import draw_uniform
from jaxfit.voting import peaks
from jaxfit.voting.bands import rows_from
from jaxfit.voting.kernels import apart
from jaxfit.voting.outlines import ALIGNED
from jaxfit.voting.points import Chunk, Voters, cast, count_up, nearest

# An error in direction moves a vote in proportion to the radius. So each band of radii, which
# spans at most this ratio, has its own cells: this share of its least radius, or two pixels.
_BAND_RATIO = 2.5
_CELL_SHARE = 1 / 8
# Centres that a chunk of points votes for at once, if there are many.
_CENTRES = 32
# Radii are ranked as if they were this much larger, since chance readily fills a small one.
_SMALL = 8
# The randomised transform draws this many partners for each point.
_PARTNERS = 64
_BUCKETS = 1 << 16

Size = tuple[int, int]


class _Band(NamedTuple):
    radii: np.ndarray
    cell: float
    top: int  # its first row in the table of all bands
    rows: int


def _bands(shape: Size, low: float, high: float) -> list[_Band]:
    count = max(1, math.ceil(math.log(high / low, _BAND_RATIO) - 0.1))
    bands, top = [], 0
    for least, most in itertools.pairwise(np.geomspace(low, high, count + 1).tolist()):
        cell = max(2.0, _CELL_SHARE * least)
        steps = max(1, round((most - least) / cell))
        radii = least + (most - least) * (np.arange(steps) + 0.5) / steps
        bands.append(_Band(radii, cell, top, int(shape[0] / cell) + 4))
        top += bands[-1].rows
    return bands


def _centres(voters: Voters, shape: Size, bands: list[_Band], count: int) -> tuple[Array, ...]:
    """Each point votes along its normal, both ways. The bands' tables lie one below the other."""
    dtype = voters.chunks.dtype
    rows, columns = bands[-1].top + bands[-1].rows, int(shape[1] / bands[0].cell) + 3
    # Weights make a whole circle worth the same whatever its size.
    steps = [
        (way * radius, 1 / band.cell, band.top + 1, 1 / radius)
        for band in bands
        for radius in band.radii
        for way in (-1, 1)
    ]
    radius, scale, top, worth = np.array(steps, dtype).T[..., None]

    def add(chunk: Chunk, table: Array) -> Array:
        def ballots() -> Array:
            x, y = chunk.x + radius * chunk.nx, chunk.y + radius * chunk.ny
            inside = (x >= -1) & (x <= shape[1]) & (y >= -1) & (y <= shape[0])
            index = nearest(y * scale + top) * columns + nearest(x * scale + 1)
            return jnp.where(inside, index, table.size)

        return cast(table, ballots, apart(jnp.multiply, chunk.weight, worth))

    table = voters.fold(add, jnp.zeros(rows * columns, dtype)).reshape(rows, columns)
    table = peaks.smoothed(table, (0, 1))
    votes, index = peaks.highest(peaks.local_maxima(table, (0, 1)), count)
    row, column = peaks.positions(table, index)
    cell, first = jnp.zeros_like(row), jnp.zeros_like(row)
    for band in bands:
        later = row >= band.top - 0.5
        cell, first = jnp.where(later, band.cell, cell), jnp.where(later, band.top + 1, first)
    return (column - 1) * cell, (row - first) * cell, votes


def by_gradient(
    voters: Voters, shape: Size, radii: tuple[float, float], count: int
) -> tuple[Array, Array]:
    """Centres first. Then the points that face a centre vote for its radii.

    The votes returned are numbers of points.
    """
    x, y, live = _centres(voters, shape, _bands(shape, *radii), count)
    least = math.floor(radii[0]) - 2
    bins = math.ceil(radii[1]) - least + 3
    group, order = count if count <= 2 * _CENTRES else _CENTRES, lax.iota(np.int32, count)
    if group < count:
        order = jnp.argsort(y).astype(np.int32)
    listed = [gather_rows(x, order), gather_rows(y, order), order * bins]
    listed = [jnp.pad(part, (0, group), constant_values=-(2**30)) for part in listed]

    def add_group(chunk: Chunk, first: Any, table: Array) -> Array:
        def ballots() -> Array:
            cx, cy, starts = apart(
                lambda: [rows_from(part, first, group)[:, None] for part in listed]
            )
            dx, dy = chunk.x - cx, chunk.y - cy
            distance = jnp.sqrt(dx * dx + dy * dy)
            # The centre is known to about a pixel, and a direction to a few degrees.
            facing = abs(dx * chunk.ny - dy * chunk.nx) <= 1.5 + 0.08 * distance
            place = nearest(jnp.clip(distance - least, 0, bins))
            return jnp.where(facing & (place < bins), starts + place, table.size)

        return cast(table, ballots, chunk.weight)

    def add(chunk: Chunk, table: Array) -> Array:
        if group == count:
            return add_group(chunk, 0, table)
        # A chunk comes from a few rows of the image, which only some of the centres can reach.
        ends = chunk.y.min() - (least + bins), chunk.y.max() + (least + bins)
        first, last = (jnp.sum(y < end, dtype=np.int32) for end in ends)
        groups = (last - first + group - 1) // group
        return count_up(groups, lambda k, table: add_group(chunk, first + k * group, table), table)

    table = voters.fold(add, jnp.zeros(count * bins, x.dtype)).reshape(count, bins)
    # The end bins hold whatever is too near or too far.
    worth = np.r_[0, 1 / (np.arange(1, bins - 1) + least + _SMALL), 0].astype(x.dtype)
    table = peaks.smoothed(jnp.where(live[:, None] > 0, table * worth, 0), (1,))
    votes, index = peaks.highest(peaks.local_maxima(table, (1,)), count)
    centre, radius = index // bins, (index % bins + least).astype(x.dtype)
    return jnp.stack([gather_rows(x, centre), gather_rows(y, centre), radius]), votes * (
        radius + _SMALL
    )


def table_shape(shape: Size, radii: tuple[float, float]) -> tuple[int, int, int]:
    return math.ceil(radii[1]) - math.floor(radii[0]) + 1, *shape


def by_table(
    voters: Voters, shape: Size, radii: tuple[float, float], count: int
) -> tuple[Array, Array]:
    """Each point votes for every centre at every radius, whatever its direction."""
    dtype, least = voters.chunks.dtype, math.floor(radii[0])
    layers, height, width = table_shape(shape, radii)
    turns = np.linspace(0, 2 * np.pi, math.ceil(2 * np.pi * radii[1]), endpoint=False)
    cos, sin = np.array([np.cos(turns), np.sin(turns)], dtype)[..., None]

    def add(chunk: Chunk, table: Array) -> Array:
        def ring(layer: Array, table: Array) -> Array:
            def ballots() -> Array:
                radius = (least + layer).astype(dtype)
                x, y = chunk.x + radius * cos, chunk.y + radius * sin
                inside = (x >= -0.5) & (x < width - 0.5) & (y >= -0.5) & (y < height - 0.5)
                index = (layer * height + nearest(y)) * width + nearest(x)
                return jnp.where(inside, index, table.size)

            return cast(table, ballots, chunk.weight)

        return run_fori_loop(layers, ring, table)

    table = voters.fold(add, jnp.zeros(layers * height * width, dtype)).reshape(-1, height, width)
    table = peaks.smoothed(table, (1, 2))
    votes, index = peaks.highest(peaks.local_maxima(table, (0, 1, 2)), count)
    layer, y, x = peaks.positions(table, index)
    return jnp.stack([x, y, layer + least]), votes


def by_sampling(
    voters: Voters, seed: Array, radii: tuple[float, float], count: int
) -> tuple[Array, Array]:
    """Random pairs of points each cast one vote, into a hash table of the circles they define."""
    dtype, (_, fields, size) = voters.chunks.dtype, voters.chunks.shape
    total = voters.totals()[1].astype(np.int32)

    def point(rank: Array) -> Chunk:
        index = rank // size * fields * size + rank % size
        return Chunk(
            *gather_rows(voters.chunks.ravel(), index + size * lax.iota(np.int32, fields)[:, None])
        )

    own = lax.iota(np.int32, size)

    def add(k: Array, table: Array) -> Array:
        first = k // _PARTNERS * size + own
        # Points near in the list are near in the image: gaps of every scale suit every radius.
        draw = draw_uniform(seed, k * size + own).astype(dtype)
        gap = jnp.power(jnp.maximum(total, 2).astype(dtype), 0.3 + 0.7 * draw).astype(np.int32)
        second = (first + gap) % jnp.maximum(total, 1)
        x, y, radius, agree = apart(_through, point(first), point(second))
        agree &= (radius >= radii[0] - 1) & (radius <= radii[1] + 1) & (first < total)
        level = nearest(8 * jnp.log(radius + 8))
        scale = 8 * jnp.exp(level.astype(dtype) / -8)
        key = (level * 8191 + nearest(x * scale)) * 131071 + nearest(y * scale)
        bucket = (draw_uniform(seed, key) * _BUCKETS).astype(np.int32)
        sums = jnp.stack([x, y, radius, jnp.ones_like(x)], 1)
        return scatter_rows(lax.scatter_add, table, jnp.where(agree, bucket, _BUCKETS), sums)

    table = count_up(voters.used * _PARTNERS, add, jnp.zeros((_BUCKETS, 4), dtype)).T
    means = table[:3] * safe_reciprocal(table[3])
    scores, index = peaks.highest(table[3] / (means[2] + _SMALL), 8 * count)
    means = gather_rows(means.T, index).T

    def rivals(best: Array) -> Array:
        circle = lax.dynamic_index_in_dim(means, best, 1)
        return abs(means - circle).sum(0) < 3

    votes, index = peaks.suppress(scores, count, rivals)
    return gather_rows(means.T, index).T, votes


def _through(p: Chunk, q: Chunk) -> tuple[Array, Array, Array, Array]:
    """The circle on which two points lie with these normals, and whether there is one."""
    dx, dy, tx, ty = p.x - q.x, p.y - q.y, p.nx - q.nx, p.ny - q.ny
    along, turn = dx * tx + dy * ty, tx * tx + ty * ty
    radius = (dx * dx + dy * dy) * safe_reciprocal(along)
    agree = (turn > 0.5) & (abs(dx * ty - dy * tx) < math.tan(ALIGNED / 4) * abs(along))
    x, y = p.x + q.x - radius * (p.nx + q.nx), p.y + q.y - radius * (p.ny + q.ny)
    return x / 2, y / 2, abs(radius), agree

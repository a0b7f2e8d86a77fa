"""The table of votes for lines: its cells, casting votes, and the three ways to pick peaks."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.indexing import gather_rows, scatter_rows
from jaxfit._backend.tuning import get_tuning
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit.geometry import Hyperplane
from jaxfit.voting import peaks
from jaxfit.voting.kernels import apart, look_up
from jaxfit.voting.points import Chunk, Voters, cast, count_up, nearest

# By default a point votes within this angle of its direction, and lies within this many cells of
# its line.
SPREAD = 0.1
BAND = 1.0


class Block(NamedTuple):
    """A few rows of the table by the points: each row's first cell, and the column voted for.

    Past the last row that a point votes in, that row repeats and is not `new`.
    """

    starts: Array
    columns: Array
    new: Array


class Grid(PyTreeNode):
    """Cell (i, j) is the line `normals[i]` · (p - `origin`) = `distances[j]`.

    The row after the last is the first one mirrored. Points are given relative to `origin`.

    Attributes:
        extent: Half the width and height of the box around `origin` that holds the points.
        step: The spacing of `distances`.
        spread: How far from its own normal a point votes, in radians.
    """

    origin: Array
    extent: Array
    step: Array
    spread: Array
    rows: int = static_field()
    columns: int = static_field()
    form: str = static_field(default="polar")

    @property
    def normals(self) -> Array:
        """`(rows, 2)`: on the unit circle, or on the unit square in the slope-intercept form."""
        turn = np.arange(self.rows) / self.rows
        x, y = np.cos(np.pi * turn), np.sin(np.pi * turn)
        if self.form == "slope":
            x, y = np.minimum(1, 3 - 4 * turn), np.minimum(1, 4 * turn - 1)
        return jnp.asarray(np.stack([x, y], 1), self.step.dtype)

    @property
    def distances(self) -> Array:
        return self.step * (lax.iota(self.step.dtype, self.columns) - self.columns // 2)

    def lines(self, index: Array) -> Hyperplane:
        """The lines of the cells at a flat `index`, which runs along the last axis."""
        normal = gather_rows(self.normals, index // self.columns).T
        scale = lax.rsqrt(normal[0] ** 2 + normal[1] ** 2)
        return Hyperplane(normal * scale, gather_rows(self.distances, index % self.columns) * scale)

    def sinusoids(self, chunk: Chunk, whole: bool = False) -> tuple[Any, Callable[[Array], Block]]:
        """How many blocks of rows the points vote in, and a function from a block to its cells.

        `whole` asks for a fixed number of blocks, which differentiates in reverse.
        """
        x, y, normals = chunk.x / self.step, chunk.y / self.step, self.normals
        block_rows = get_tuning().vote_block_rows
        first: Any = None
        window: Any = self.rows
        if chunk.nx is not None and chunk.ny is not None and self.form == "polar":
            half = jnp.minimum(nearest(self.spread * self.rows / math.pi), self.rows // 2)
            window = jnp.minimum(2 * half + 1, self.rows)
            first = nearest(self.rows * _half_turns(chunk.nx, chunk.ny)) - half
            first = jnp.where(first < 0, first + self.rows, jnp.where(first < self.rows, first, 0))
            # Turned back by its first angle, a point shares its normals with all of the others.
            cos, sin = (gather_rows(part, first) for part in normals.T)
            x, y = x * cos + y * sin, y * cos - x * sin

        def block(k: Array) -> Block:
            ahead = k * block_rows + lax.iota(np.int32, block_rows)[:, None]
            row = jnp.minimum(ahead, window - 1)
            a, b = apart(lambda row: [gather_rows(part, row) for part in normals.T], row)
            along = a * x + b * y
            if first is not None:
                wraps = row + first >= self.rows
                row, along = (
                    row + first - wraps * np.int32(self.rows),
                    jnp.where(wraps, -along, along),
                )
            return Block(row * self.columns, along + self.columns // 2, ahead < window)

        return ((self.rows if whole else window) + block_rows - 1) // block_rows, block


def _half_turns(x: Array, y: Array) -> Array:
    """The angle of an axis over π, in [0, 1], to 0.1°. Unlike `arctan2`, it vectorises."""
    ratio = jnp.minimum(abs(x), abs(y)) / jnp.maximum(jnp.maximum(abs(x), abs(y)), 1e-20)
    angle = ratio * (0.25 + (1 - ratio) * (0.0779 + 0.0211 * ratio))
    angle = jnp.where(abs(y) > abs(x), 0.5 - angle, angle)
    return jnp.where((x < 0) != (y < 0), 1 - angle, angle)


def vote(grid: Grid, voters: Voters, interpolate: bool, whole: bool = False) -> Array:
    """The flat table. An interpolated vote is shared between the two nearest distances."""

    def add(chunk: Chunk, table: Array) -> Array:
        blocks, block = grid.sinusoids(chunk, whole)
        block_rows = get_tuning().vote_block_rows
        weights = apart(lambda w: jnp.broadcast_to(w, (block_rows, w.size)), chunk.weight)

        def index(k: Array, shift: float) -> Array:
            starts, columns, new = block(k)
            return jnp.where(new, starts + (columns + shift).astype(np.int32), table.size)

        def add_block(k: Array, table: Array) -> Array:
            if not interpolate:
                return cast(table, lambda: index(k, 0.5), weights)
            columns = block(k).columns
            share = weights * (columns - jnp.floor(columns))
            left = apart(lambda: index(k, 0))
            table = scatter_rows(lax.scatter_add, table, left, weights - share)
            return cast(table, lambda: left + 1, share)

        return count_up(blocks, add_block, table)

    return voters.fold(add, jnp.zeros(grid.rows * grid.columns, grid.step.dtype))


def back_map(grid: Grid, voters: Voters, table: Array) -> Array:
    """A second table, in which each point backs only the strongest cell that it voted for."""

    def add(chunk: Chunk, second: Array) -> Array:
        blocks, block = grid.sinusoids(chunk)

        def index(k: Array) -> Array:
            starts, columns, _ = block(k)
            return starts + nearest(columns)

        def compare(k: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            voted = apart(index, k)
            return _stronger(best, look_up(table, voted), voted)

        start = jnp.zeros_like(chunk.x), jnp.zeros(chunk.x.shape, np.int32)
        _, winners = count_up(blocks, compare, start)
        return scatter_rows(lax.scatter_add, second, winners, chunk.weight)

    return voters.fold(add, jnp.zeros_like(table))


@fuse_kernel
def _stronger(best: tuple[Array, Array], votes: Array, index: Array) -> tuple[Array, Array]:
    """Ties go to the lowest cell, so that the points of one line agree on it."""
    most, winner = best
    for row in votes:
        most = jnp.maximum(most, row)
    last = np.iinfo(np.int32).max
    winner = jnp.where(best[0] == most, winner, last)
    for row, cell in zip(votes, index, strict=True):
        winner = jnp.minimum(winner, jnp.where(row == most, cell, last))
    return most, winner


def local_peaks(grid: Grid, table: Array, count: int) -> tuple[Array, Array]:
    """The highest cells that top their eight neighbours, across the seam too."""
    table = table.reshape(grid.rows, grid.columns)
    first, last = table[:1, ::-1], table[-1:, ::-1]
    # The first row wins a tie across the seam.
    last = last * (1 - 2 * np.finfo(table.dtype).eps)
    maxima = peaks.local_maxima(jnp.concatenate([last, table, first * (1 + 1e-6)]), (0, 1))
    return peaks.highest(maxima[1:-1], count)


def suppressed_peaks(
    grid: Grid, table: Array, count: int, distance: Array, angle: Array
) -> tuple[Array, Array]:
    """The highest cell, then the highest one outside its neighbourhood, and so on."""
    every = grid.lines(lax.iota(np.int32, grid.rows) * grid.columns + grid.columns // 2).normal
    offsets = grid.distances / jnp.linalg.norm(grid.normals, axis=1, keepdims=True)

    def rivals(index: Array) -> Array:
        normal, offset = grid.lines(index[None])
        cos = every[0] * normal[0] + every[1] * normal[1]
        sin = every[0] * normal[1] - every[1] * normal[0]
        near = abs(offsets - jnp.where(cos < 0, -offset, offset)[:, None]) <= distance
        return (near & (jnp.arctan2(abs(sin), abs(cos)) <= angle * (1 + 1e-4))[:, None]).ravel()

    return peaks.suppress(table, count, rivals)

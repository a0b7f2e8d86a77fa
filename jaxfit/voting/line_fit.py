"""From peaks to lines: which points each one owns, the fit to them, and its segments."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.indexing import gather_rows, get_slice, scatter_rows
from jaxfit._backend.reductions import RANGE_MULTIPLE, minimize_over_range
from jaxfit.geometry import Hyperplane, Line
from jaxfit.voting import peaks, refit
from jaxfit.voting.kernels import apart
from jaxfit.voting.line_table import Grid
from jaxfit.voting.points import Chunk, Voters, nearest

ROUNDS = 3


class Claims(NamedTuple):
    """Lines, strongest first. A point belongs to the first `live` one within `band` of it."""

    lines: Hyperplane
    live: Array
    band: Array
    spread: Array

    def owners(self, chunk: Chunk) -> Array:
        """The line of each point, or the number of lines for none."""
        count = len(self.live)
        offsets = jnp.where(self.live, self.lines.offset, np.inf)
        table = jnp.concatenate([self.lines.normal, offsets[None]]).T
        table = jnp.pad(table, ((0, -count % RANGE_MULTIPLE), (0, 0)), constant_values=np.inf)
        min_cosine = jnp.cos(jnp.minimum(self.spread, math.pi / 2)) - 1e-6

        def match_line(index: Array) -> Array:
            cos, sin, offset = get_slice(table, index)
            near = abs(cos * chunk.x + sin * chunk.y - offset) <= self.band
            if chunk.nx is not None and chunk.ny is not None:
                near &= abs(cos * chunk.nx + sin * chunk.ny) >= min_cosine
            return jnp.where(near, index, count)

        return fuse_kernel(lambda: minimize_over_range(count, match_line))()


def _of_each(lines: Hyperplane, owner: Array) -> Hyperplane:
    owner = jnp.minimum(owner, len(lines.offset) - 1)
    normal = jnp.stack([gather_rows(part, owner) for part in lines.normal])
    return Hyperplane(normal, gather_rows(lines.offset, owner))


def fit_step(
    claims: Claims, lines: Hyperplane, voters: Voters, needed: Array
) -> tuple[Hyperplane, Array]:
    """Move `lines` towards the points that `claims` gives them, and weigh those points.

    A line whose points weigh no more than `needed` stays.
    """
    model, dtype = Line(), lines.offset.dtype

    def add(chunk: Chunk, sums: Array) -> Array:
        owner = claims.owners(lax.stop_gradient(chunk))
        own = _of_each(lines, owner)
        point: Any = chunk.x, chunk.y
        a, b, r = refit.linearised(
            lambda step: model.error(model.perturb(own, step), point), 2, dtype
        )
        terms = apart(
            lambda a, b, r, w: [w * a * a, w * a * b, w * a * r, w * b * b, w * b * r],
            a,
            b,
            r,
            chunk.weight,
        )
        return scatter_rows(lax.scatter_add, sums, owner, jnp.stack([*terms, chunk.weight], 1))

    sums = voters.fold(add, jnp.zeros((len(needed) + 1, 6), dtype))[:-1]
    normal = jnp.stack([sums[:, k] for k in (0, 1, 2, 1, 3, 4)], 1).reshape(-1, 2, 3)
    steps = jax.vmap(refit.descent)(normal).T
    # Points huddled together fix no direction.
    spread_out = sums[:, 0] * sums[:, 3] - sums[:, 1] ** 2 > (claims.band * sums[:, 3]) ** 2 / 4
    moves = spread_out & (sums[:, 5] > needed)
    return model.perturb(lines, jnp.where(moves, steps, 0)), sums[:, 5]


def refine(claims: Claims, voters: Voters, needed: Array) -> tuple[Claims, Hyperplane, Array]:
    """Alternate claiming points and fitting them. Returns the last claims, lines and weights."""

    def improve(_: Array, state: tuple[Hyperplane, Hyperplane, Array]) -> tuple:
        lines = state[1]
        return lines, *fit_step(claims._replace(lines=lines), lines, voters, needed)

    before, lines, owned = run_fori_loop(ROUNDS, improve, (claims.lines, claims.lines, 0 * needed))
    return claims._replace(lines=before), lines, owned


def chords(grid: Grid, lines: Hyperplane) -> Array:
    """The length of each line inside the box of the points."""
    across = abs(lines.normal) * grid.extent[:, None]
    overlap = jnp.clip(across.sum(0) - abs(lines.offset), 0, 2 * across.min(0))
    longest = 2 * grid.extent.prod() / across.max(0)
    return longest * jnp.where(across.min(0) > 1e-3 * grid.step, overlap / (2 * across.min(0)), 1)


def segments(
    grid: Grid, claims: Claims, voters: Voters, count: int, max_gap: Array, min_length: Array
) -> tuple[Array, Array]:
    """The longest runs of owned points as `(count, 2, 2)` ends, and the line of each, or -1."""
    lines, width = claims.lines, grid.columns

    def add(chunk: Chunk, spans: Array) -> Array:
        owner = claims.owners(chunk)
        cos, sin = _of_each(lines, owner).normal
        along = cos * chunk.y - sin * chunk.x
        cell = owner * width + nearest(along / grid.step + width // 2)
        cell = jnp.where(chunk.weight > 0, cell, len(spans))
        return scatter_rows(lax.scatter_max, spans, cell, jnp.stack([-along, along], 1))

    spans = voters.fold(add, jnp.full((len(claims.live) * width, 2), -np.inf, grid.step.dtype))
    first, last = -spans[:, 0].reshape(-1, width), spans[:, 1].reshape(-1, width)
    behind = jnp.pad(lax.cummax(last, 1)[:, :-1], ((0, 0), (1, 0)), constant_values=-np.inf)
    opens = jnp.isfinite(first) & (first - behind > max_gap)
    starts = lax.cummax(jnp.where(opens, first, -np.inf), 1)
    # The length so far is recorded just before the next run opens, and at the end of the line.
    closes = jnp.pad(opens[:, 1:], ((0, 0), (0, 1)), constant_values=True) & jnp.isfinite(starts)
    lengths = jnp.where(closes, jnp.maximum(behind, last) - starts, 0)
    lengths, index = peaks.highest(jnp.where(lengths >= min_length, lengths, 0), count)

    (cos, sin), offset = _of_each(lines, index // width)
    along = gather_rows(starts.ravel(), index) + jnp.stack([0 * lengths, lengths])
    ends = jnp.stack([offset * cos - along * sin, offset * sin + along * cos]).T + grid.origin
    found = lengths > 0
    return jnp.where(found[:, None, None], ends, np.nan), jnp.where(found, index // width, -1)

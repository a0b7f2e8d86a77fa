"""Checking candidates against the edges: fit each outline, measure its support, drop the doubles.

Circles, rectangles and template shapes differ only in how they vote and in their `Family`.
"""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.batch_schedule import call_per_batch_element
from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.dispatch import call_with_cpu_override
from jaxfit._backend.fusion import fuse_kernel, run_sequential_kernel
from jaxfit._backend.indexing import gather_rows
from jaxfit._backend.reductions import sum_rows
from jaxfit._backend.tuning import get_tuning
from jaxfit._core.pytree import PyTreeNode
from jaxfit._core.result import Status
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.implicit_diff import attach_jvp
from jaxfit._solver.result_builder import select_status
from jaxfit.voting import bitmaps, peaks, refit
from jaxfit.voting.edges import Slopes, at, edge_points
from jaxfit.voting.kernels import apart, look_up
from jaxfit.voting.points import Chunk, Voters, count_up, nearest
from jaxfit.voting.results import VotingResult, conclude

# An edge belongs to an outline if their normals are within this angle.
ALIGNED = math.radians(19)
# Two opposite edges at most this far apart are the sides of one stroke.
_STROKE = 4.6
# Between two readings of the same edges, a pixel of outline that is missing costs this much.
_MISSING = 0.4
# A candidate that holds this share of a better one's support is another reading of it.
_SWALLOWED = 0.65
# A normal is stored as the two halves of a word, and this is its length.
_UNIT = 32_000


class Outline(NamedTuple):
    """Samples of a curve, their unit normals, and the length that each stands for."""

    x: Array
    y: Array
    nx: Array
    ny: Array
    length: Array


class Match(NamedTuple):
    """For each sample, the point of the edge that it found.

    Attributes:
        miss: The distance to that point, or to a stroke's side if that is nearer.
        contrast: -1 for a falling edge, and 1 for a rising one or a stroke; 0 for a stroke in an
            outline of steps, or the reverse.
    """

    x: Array
    y: Array
    miss: Array
    contrast: Array


class EdgeMap(NamedTuple):
    """Canny's edges, for look-up. `codes` holds the normal at an edge pixel and zero elsewhere."""

    codes: Array
    offsets: Array
    words: Array

    @classmethod
    def of(cls, slopes: Slopes) -> "EdgeMap":
        return fuse_kernel(cls._of)(slopes)

    @classmethod
    def _of(cls, slopes: Slopes) -> "EdgeMap":
        words, _ = slopes.edges()
        edges = bitmaps.unpack(words, slopes.height)
        return cls(apart(lambda: _encoded(edges, *slopes.gradient())), slopes.offsets(edges), words)

    def points(self, x: Array, y: Array) -> Chunk:
        """The edge points at these pixels."""
        normal = _decoded(at(self.codes, x, y), self.offsets.dtype)
        return edge_points(x, y, *normal, at(self.offsets, x, y))

    def voters(self, origin: Any = (0, 0), *, keep_all: bool = False) -> Voters:
        def describe(x: Array, y: Array) -> Chunk:
            points = self.points(x, y)
            return points._replace(x=points.x - origin[0], y=points.y - origin[1])

        return Voters.listed(self.words, describe, keep_all=keep_all)

    def match(self, outline: Outline, reach: int, aligned: float = ALIGNED) -> Match:
        """The nearest aligned edge within `reach` pixels of each sample, as (samples, lanes).

        The search runs along the axis nearer to the normal, which no thin edge can slip through.
        An outline that mostly finds two opposite edges is drawn in strokes, and takes their middle.
        """
        height, width = self.codes.shape
        # The lanes are too few to vectorise along, so the work is on flat arrays.
        shape, (x, y, nx, ny, _) = outline.x.shape, (part.ravel() for part in outline)

        def anchor() -> tuple[Array, Array, Array]:
            # A sample outside the image looks from a place where it can see nothing.
            px, py = (
                nearest(jnp.clip(p + 16, 0, n + 32)) - 16 for p, n in ((x, width), (y, height))
            )
            return px, py, (abs(nx) >= abs(ny)).astype(np.int32)

        px, py, across = apart(anchor)

        def pixel(rank: Array) -> tuple[Array, Array]:
            step = ((rank + 1) >> 1) * (2 * (rank & 1) - 1)  # 0, 1, -1, 2, ...
            return px + step * across, py + step * (1 - across)

        def address(rank: Array) -> Array:
            i, j = pixel(rank)
            return jnp.where((i >= 0) & (i < width) & (j >= 0) & (j < height), j * width + i, -1)

        def look(image: Array, index: Array) -> Array:
            return look_up(image.ravel(), jnp.maximum(index, 0))

        def listed(index: Array, codes: Array) -> Array:
            """One word lists the rising edges from the nearest outwards, then the falling ones."""
            word, least = jnp.zeros_like(px), _UNIT * math.cos(aligned)
            for rank, code in enumerate(jnp.where(index < 0, 0, codes)):
                ex, ey = _decoded(code, x.dtype)
                cos = ex * nx + ey * ny
                word |= ((cos > least) * np.int32(1) | (cos < -least) * np.int32(1 << 16)) << rank
            return word

        index = apart(lambda: address(lax.broadcasted_iota(np.int32, (2 * reach + 1, 1), 0)))
        word = apart(listed, index, look(self.codes, index))
        halves = np.array([0, 16], np.int32)[:, None]
        ranks = apart(lambda: lax.population_count(_lowest_bit((word >> halves) & 0xFFFF) - 1))
        offsets = look(self.offsets, apart(address, ranks))

        def sides() -> tuple[Array, Array, Array]:
            signs, (i, j) = np.array([1, -1], x.dtype)[:, None], pixel(ranks)
            ex, ey = (p.astype(x.dtype) + signs * offsets * n for p, n in ((i, nx), (j, ny)))
            return ex, ey, jnp.where(ranks < 16, (ex - x) * nx + (ey - y) * ny, 1e3 * signs)

        ex, ey, (rising, falling) = apart(sides)
        paired = abs(rising - falling) <= _STROKE
        says = apart(lambda: jnp.where(paired, 1, -(word != 0).astype(np.int32)))
        drawn = apart(jnp.broadcast_to, sum_rows(says.reshape(shape)) > 0, shape).ravel()

        def chosen() -> Match:
            stroke, miss = paired & drawn, jnp.minimum(abs(rising), abs(falling))
            share = jnp.where(stroke, 0.5, (abs(rising) <= abs(falling)).astype(x.dtype))
            at_x, at_y = (share * e[0] + (1 - share) * e[1] for e in (ex, ey))
            miss = jnp.where(stroke, jnp.minimum(miss, abs(rising + falling) / 2), miss)
            return Match(at_x, at_y, miss, jnp.where(paired != drawn, 0, 2 * jnp.sign(share) - 1))

        return Match(*(part.reshape(shape) for part in apart(chosen)))


def _encoded(edges: Array, x: Array, y: Array) -> Array:
    x, y = lax.stop_gradient((x, y))
    scale = _UNIT * lax.rsqrt(x * x + y * y)
    low, high = ((part * scale).astype(np.int32) for part in (x, y))
    return jnp.where(edges, high << 16 | low & 0xFFFF, 0)


def _decoded(codes: Array, dtype: np.dtype) -> tuple[Array, Array]:
    return (codes << 16 >> 16).astype(dtype), (codes >> 16).astype(dtype)


def _lowest_bit(word: Array) -> Array:
    return word & -word


class Family(PyTreeNode):
    """A kind of shape. A value is a vector, along the first axis; any further axes are lanes.

    Attributes:
        reach: How far from its outline a candidate looks for edges, in pixels; at most 7.
        aligned: The largest angle between its normal and that of an edge on it.
        rounds: How often a candidate is matched and fitted.
        free_support: The length of outline, in pixels, that clutter readily supplies.
        overlap: The share of its support that a candidate may have in common with a better one.
    """

    reach: ClassVar[int] = 4
    aligned: ClassVar[float] = ALIGNED
    rounds: ClassVar[int] = 4
    free_support: ClassVar[float] = 0
    overlap: ClassVar[float] = 0.5

    def propose(self, edges: EdgeMap) -> tuple[Array, Array]:
        """Candidate values, and their votes: zero for a lane that holds none."""
        raise NotImplementedError

    def is_promising(self, votes: Array, needed: Array) -> Array:
        """Whether a candidate is worth fitting, given the length of outline that it needs."""
        return votes > 0

    def outline(self, values: Array) -> Outline:
        """Arrays of shape (samples, lanes)."""
        raise NotImplementedError

    def errors(self, values: Array, x: Array, y: Array) -> Array:
        """The signed distance of each sample's point from the outline there."""
        outline = self.outline(values)
        return (x - outline.x) * outline.nx + (y - outline.y) * outline.ny

    def tolerance(self, values: Array) -> Array:
        """How far from the outline an edge may lie, in pixels."""
        raise NotImplementedError

    def touches(self, value: Array, x: Array, y: Array) -> Array:
        """Whether points lie on or beside the outline of one value."""
        raise NotImplementedError

    def allows(self, values: Array, support: Array) -> Array:
        """Whether fitted values are acceptable, given the length found at each sample."""
        raise NotImplementedError

    def credence(self, support: Array, purity: Array) -> Array | float:
        """A factor on the support, for choosing between readings of the same edges.

        `purity` is the share of the support that lies close and keeps to one contrast.
        """
        return 1.0

    def pruned(self, merit: Array, values: Array, support: Array) -> Array:
        """The merits of the chosen shapes, zero for any that several others explain together."""
        return merit

    def publish(self, values: Array) -> Array:
        """The values as users get them."""
        return values


class ShapesResult(VotingResult):
    """A `VotingResult` whose `votes` are the lengths of outline found, in pixels.

    Attributes:
        coverage: The share of each outline that was found.
    """

    coverage: Array


def _fit_step(family: Family, values: Array, match: Match, weights: Array) -> Array:
    def errors(step: Array) -> Array:
        return family.errors(values + step[:, None], match.x, match.y)

    columns = apart(jnp.stack, apart(lambda: refit.linearised(errors, len(values), values.dtype)))

    normal = call_with_cpu_override(_accumulate_normal_rows, _compute_normal_rows, columns, weights)
    return values + jax.vmap(refit.descent, -1, -1)(normal)


def _compute_normal_rows(columns: Array, weights: Array) -> Array:
    """Return `[JᵀWJ | JᵀWr]` per lane, from `columns` = `[J | r]` as (column, sample, lane)."""
    return jnp.sum((weights * columns[:-1])[:, None] * columns, -2)


def _accumulate_normal_rows(columns: Array, weights: Array) -> Array:
    """Compute `_compute_normal_rows` in a loop over samples, which is fusible on CPU."""

    def add_sample(index: Array, normal: Array) -> Array:
        row, weight = (
            lax.dynamic_index_in_dim(a, index, a.ndim - 2, False) for a in (columns, weights)
        )
        return normal + (weight * row[:-1])[:, None] * row

    zeros = jnp.zeros((len(columns) - 1, len(columns), columns.shape[-1]), columns.dtype)
    return run_fori_loop(len(weights), add_sample, zeros)


class _Fitted(NamedTuple):
    """`values` come from one step away from `anchors`, whose samples have these `weights`.

    `clarity` is the support that lies close and keeps to one contrast, as clutter does not.
    """

    anchors: Array
    values: Array
    weights: Array
    clarity: Array


def _fit_live(family: Family, edges: EdgeMap, values: Array, live: Array) -> _Fitted:
    """`_fit`, a few candidates at a time. Groups with no `live` one stay as they are."""
    count = len(live)
    size = min(get_tuning().candidate_block_size or count, count)

    def fit_group(k: Array, done: _Fitted) -> _Fitted:
        first = jnp.minimum(k * size, count - size)
        some, wanted = (lax.dynamic_slice_in_dim(x, first, size, -1) for x in (values, live))
        fitted = _fit(family, edges, some, jnp.where(jnp.any(wanted), family.rounds, 0))
        return jax.tree.map(
            lambda old, new: lax.dynamic_update_slice_in_dim(old, new, first, -1), done, fitted
        )

    return run_sequential_kernel(
        lambda: run_fori_loop(-(-count // size), fit_group, _unfitted(family, values))
    )


def _unfitted(family: Family, values: Array) -> _Fitted:
    return _Fitted(values, values, jnp.zeros_like(family.outline(values).x), 0 * values[0])


@fuse_kernel
def _fit(family: Family, edges: EdgeMap, values: Array, rounds: Array) -> _Fitted:
    def improve(done: Array, state: _Fitted) -> _Fitted:
        values, outline = state.values, apart(family.outline, state.values)
        match = apart(lambda: edges.match(outline, family.reach, family.aligned))
        left = 1 - jnp.minimum(done.astype(values.dtype) / (family.rounds - 2), 1)
        gate = family.tolerance(values) + family.reach * left**2
        weights = jnp.where(match.miss <= gate, outline.length, 0)
        close = weights * (1 - jnp.square(match.miss / gate))
        clarity = (sum_rows(close) + abs(sum_rows(close * match.contrast))) / 2
        # Soft weights steer clear of clutter; the last step is plain least squares.
        moved = _fit_step(
            family, values, match, jnp.where(done < family.rounds - 1, close, weights)
        )
        return _Fitted(values, jnp.where(abs(moved) < 1e6, moved, values), weights, clarity)

    return count_up(rounds, improve, _unfitted(family, values))


def _select(
    family: Family, fitted: _Fitted, live: Array, count: int, min_coverage: Array
) -> tuple[Array, Array, Array]:
    """The votes, coverage and index of the best distinct candidates, by falling votes."""
    merit, index, found, coverage = apart(
        lambda: _distinct(family, fitted, live, count, min_coverage)
    )
    votes, order = peaks.highest(jnp.where(merit > 0, gather_rows(found, index), 0), count)
    index = gather_rows(index, order)
    return votes, gather_rows(coverage, index), index


def _needed(family: Family, whole: Array, min_coverage: Array) -> Array:
    """The length that must be found of an outline that is `whole` pixels long."""
    return min_coverage * whole + (1 - min_coverage) * family.free_support


def _distinct(
    family: Family, fitted: _Fitted, live: Array, count: int, min_coverage: Array
) -> tuple[Array, ...]:
    outline = family.outline(fitted.values)
    found, whole = sum_rows(fitted.weights), sum_rows(outline.length)
    needed = _needed(family, whole, min_coverage)
    passes = live & (found >= needed * (1 - 1e-5)) & family.allows(fitted.values, fitted.weights)

    def rivals(best: Array) -> Array:
        value = lax.dynamic_index_in_dim(fitted.values, best, 1, False)
        shared = jnp.where(family.touches(value, outline.x, outline.y), fitted.weights, 0)
        swallowed = _SWALLOWED * lax.dynamic_index_in_dim(found, best)
        return sum_rows(shared) > jnp.minimum(family.overlap * found, swallowed)

    merit = fitted.clarity * family.credence(
        fitted.weights, fitted.clarity * safe_reciprocal(found)
    ) - _MISSING * (whole - found)
    merit = jnp.where(passes, jnp.maximum(merit, 1e-3 * found), 0)
    merit, index = peaks.suppress(merit, count, rivals)
    chosen = (gather_rows(part.T, index).T for part in (fitted.values, fitted.weights))
    return family.pruned(merit, *chosen), index, found, found / whole


def detect(slopes: Slopes, family: Family, count: int, min_coverage: Array) -> ShapesResult:
    """Find up to `count` shapes of a family in an image."""

    def run(family: Family, edges: EdgeMap, min_coverage: Array) -> tuple:
        values, votes = family.propose(edges)
        whole = sum_rows(family.outline(values).length)
        live = family.is_promising(votes, _needed(family, whole, min_coverage))
        fitted = _fit_live(family, edges, values, live)
        votes, coverage, index = _select(family, fitted, live, count, min_coverage)
        return jax.tree.map(lambda part: gather_rows(part.T, index).T, fitted), votes, coverage

    def refitted(given: tuple[Family, EdgeMap, _Fitted]) -> Array:
        family, edges, (anchors, values, weights, _) = given
        match = edges.match(
            lax.stop_gradient(family.outline(anchors)), family.reach, family.aligned
        )
        return run_fori_loop(2, lambda _, values: _fit_step(family, values, match, weights), values)

    edges = EdgeMap.of(slopes)
    fitted, votes, coverage = call_per_batch_element(run, family, edges, min_coverage)
    fitted = fitted._replace(weights=jnp.where(votes > 0, fitted.weights, 0))
    values = attach_jvp(fitted.values, refitted, (family, edges, fitted))
    valid = (min_coverage > 0) & (min_coverage <= 1)
    failure = select_status((~valid, Status.INVALID), default=slopes.status)
    voted = jnp.any(edges.words != 0)
    fields = apart(lambda: conclude(family.publish(values).T, votes, family.rounds, failure, voted))
    return ShapesResult(
        **fields, coverage=jnp.where((votes > 0) & (failure == 0), coverage, np.nan)
    )

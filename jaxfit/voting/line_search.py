"""`lines`: the Hough transform for straight lines."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.batch_schedule import call_per_batch_element
from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.indexing import gather_rows
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import attach_jvp
from jaxfit._solver.result_builder import select_status
from jaxfit.geometry import Hyperplane
from jaxfit.voting import line_fit, line_table
from jaxfit.voting.limits import check_table
from jaxfit.voting.line_fit import Claims
from jaxfit.voting.line_input import Evidence, as_evidence, reach
from jaxfit.voting.line_table import BAND, SPREAD, Grid
from jaxfit.voting.options import LARGEST_SIZE
from jaxfit.voting.peaks import beats_chance, highest
from jaxfit.voting.results import VotingResult, conclude, wrapped

# Cells across points that have no frame.
_DISTANCES = 257
# Defaults in cells: how near its line a point lies, the neighbourhood that a peak suppresses, the
# gap that a segment bridges, and its least length.
_DEFAULT_CELLS = {"threshold": BAND, "min_distance": 8.0, "max_gap": 5.0, "min_length": 10.0}


class LinesResult(VotingResult):
    """The result of `lines`. Fields that were not asked for are None.

    Attributes:
        accumulator: The first vote. Cell (i, j) is the line normals[i] · (p - origin) =
            distances[j].
        normals, distances, origin: The accumulator's axes.
        segments: `(max_segments, 2, 2)`: both ends of each, longest first, and then NaN.
        segment_lines: The row of `value` that each segment lies on, and then -1.
    """

    accumulator: Array | None = None
    normals: Array | None = None
    distances: Array | None = None
    origin: Array | None = None
    segments: Array | None = None
    segment_lines: Array | None = None


def lines(
    edges: Any,
    *,
    max_lines: int = 20,
    angles: int = 360,
    min_votes: float | None = None,
    weights: Any = None,
    directions: Any = None,
    spread: float = SPREAD,
    size: tuple[float, float] | None = None,
    distances: int | None = None,
    form: str = "polar",
    interpolate: bool = False,
    peaks: str = "backmap",
    min_distance: float | None = None,
    min_angle: float = 0.1,
    refine: bool = True,
    threshold: float | None = None,
    accumulator: bool = False,
    max_segments: int = 0,
    max_gap: float | None = None,
    min_length: float | None = None,
) -> LinesResult:
    """The lines with the most points on them, as rows (d, θ): x cos θ + y sin θ = d, 0 ≤ θ < π.

    Each point votes for the lines through it. A peak of the votes is then moved to the least sum
    of squared distances to its points, which is differentiable in the points and their weights.

    >>> import numpy as np, jaxfit as jf
    >>> edges = np.zeros((100, 100), bool)
    >>> edges[:, 30] = True
    >>> found = jf.voting.lines(edges)
    >>> print(found.count, np.asarray(found.value)[0].round(3), found.votes[0])
    1 [30.  0.] 100.0

    Args:
        edges: The result of `canny`, whose directions and offsets are then used; a map `(H, W)`,
            whose brightest pixels cast one vote each; or points `(n, 2)`.
        max_lines: The number of rows returned.
        angles: The number of rows of the table, over half a turn.
        min_votes: By default, more than points scattered evenly would give the line.
        weights: One a pixel or point.
        directions: The angle of the normal at each pixel or point, which cuts the work.
        spread: How far from its direction a point votes, in radians.
        size: `(width, height)` of a frame that holds the points, which makes cells one unit wide.
        distances: The number of columns of the table, made odd. By default one a pixel, or 257
            across points that have no frame.
        form: "polar", or "slope" for x = my + c and then y = mx + c, each with |m| ≤ 1.
        interpolate: Share a vote between two cells, so that `accumulator` is differentiable in
            the points as well as in the weights.
        peaks: "backmap": each point votes again, for its best line alone. "local": local maxima.
            "suppress": each peak rules out the cells within `min_distance` (8 cells by default)
            and `min_angle`.
        refine: Whether to fit each peak to the points within `threshold` (one cell by default).
        accumulator: Whether to return the table.
        max_segments: How many segments to cut the lines into. They bridge gaps of up to `max_gap`
            and are at least `min_length` long: 5 and 10 cells by default.
    """
    evidence, dtype = as_evidence(edges, weights, directions, size)
    form = validation.as_choice("form", form, ("polar", "slope"))
    if distances is not None:
        columns = validation.as_size("distances", distances, low=5, high=1 << 20) | 1
    else:
        columns = _DISTANCES if evidence.size is None else 2 * reach(evidence.size, form) + 3
    plan = _Plan(
        validation.as_size("max_lines", max_lines, high=LARGEST_SIZE),
        validation.as_size("angles", angles, low=2, high=1 << 16),
        columns,
        form,
        validation.as_choice("peaks", peaks, ("backmap", "local", "suppress")),
        validation.as_size("max_segments", max_segments, low=0, high=LARGEST_SIZE),
        bool(interpolate),
        bool(refine),
        bool(accumulator),
    )
    check_table(plan.rows * columns, "lower `angles` or `distances`")
    check_table(plan.candidates * columns if max_segments else 0, "lower `max_lines`")
    given = {
        "min_votes": min_votes,
        "spread": spread,
        "min_distance": min_distance,
        "min_angle": min_angle,
        "threshold": threshold,
        "max_gap": max_gap,
        "min_length": min_length,
    }
    options = {k: validation.as_option(k, v, dtype) for k, v in given.items() if v is not None}
    return _solve(evidence, plan, options)


class _Plan(PyTreeNode):
    count: int = static_field()
    rows: int = static_field()
    columns: int = static_field()
    form: str = static_field()
    peaks: str = static_field()
    segments: int = static_field()
    interpolate: bool = static_field()
    refine: bool = static_field()
    accumulator: bool = static_field()

    @property
    def merges(self) -> bool:
        """Whether votes are counted again after the fit, which leaves none for a line's double."""
        return self.refine and self.peaks == "backmap"

    @property
    def candidates(self) -> int:
        return self.count + self.count // 2 + 8 if self.merges else self.count


class _Found(NamedTuple):
    """`lines` and `needed` go with `claims`; `votes` and `order` with the rows returned."""

    claims: Claims
    lines: Hyperplane
    needed: Array
    votes: Array
    order: Array
    voted: Array
    table: Array | None
    segments: tuple[Array, Array] | None


def _search(evidence: Evidence, grid: Grid, plan: _Plan, options: dict[str, Array]) -> _Found:
    voters = evidence.voters(grid.origin)
    table = line_table.vote(grid, voters, plan.interpolate)
    if plan.peaks == "suppress":
        near = options["min_distance"], options["min_angle"]
        votes, index = line_table.suppressed_peaks(grid, table, plan.count, *near)
    elif plan.peaks == "local":
        votes, index = line_table.local_peaks(grid, table, plan.count)
    else:
        votes, index = highest(line_table.back_map(grid, voters, table), plan.candidates)

    claims = Claims(grid.lines(index), votes > 0, options["threshold"], grid.spread)
    # A peak that has lost most of its points to a stronger one would be fitted to strays.
    lines, needed, width = claims.lines, votes / 2, grid.step
    if plan.refine:
        claims, lines, owned = line_fit.refine(claims, voters, needed)
        if plan.merges:
            votes, width = owned, 2 * claims.band
    total, number = voters.totals()
    if "min_votes" in options:
        enough = votes >= options["min_votes"]
    else:
        share = line_fit.chords(grid, lines) * width / (4 * grid.extent.prod())
        if voters.directed and (plan.merges or grid.form == "polar"):
            share *= jnp.minimum(2 * grid.spread / math.pi, 1)
        if evidence.weights is not None and evidence.weights.dtype.kind == "i":
            number = total
        counts = votes * number / total
        enough = beats_chance(counts, share * number, table.size)
        if plan.merges:  # the points of a sure line are no part of the background
            rest = number - jnp.where(enough, counts, 0).sum()
            enough = beats_chance(counts, share * jnp.maximum(rest, number / 4), table.size)
    votes, order = highest(jnp.where(enough, votes, 0), plan.count)

    segments = None
    if plan.segments:
        kept = claims._replace(lines=_rows(lines, order), live=votes > 0)
        limits = options["max_gap"], options["min_length"]
        segments = line_fit.segments(grid, kept, voters, plan.segments, *limits)
    kept_table = table if plan.accumulator else None
    return _Found(claims, lines, needed, votes, order, total > 0, kept_table, segments)


def _rows(lines: Hyperplane, order: Array) -> Hyperplane:
    return Hyperplane(gather_rows(lines.normal.T, order).T, gather_rows(lines.offset, order))


def _grid(evidence: Evidence, plan: _Plan, spread: Array) -> Grid:
    origin, extent = evidence.frame(spread.dtype)
    if evidence.size is None:
        farthest = extent[0] * (math.sqrt(2) if plan.form == "polar" else 2)
    else:
        farthest = jnp.asarray(reach(evidence.size, plan.form), spread.dtype)
    step = farthest / (plan.columns // 2 - 1)
    return Grid(origin, extent, step, spread, plan.rows, plan.columns, plan.form)


@compile_solver
def _solve(evidence: Evidence, plan: _Plan, options: dict[str, Array]) -> LinesResult:
    valid = jnp.stack([value >= 0 for value in options.values()]).all()
    evidence, options = evidence.cleaned(), lax.stop_gradient(options)
    grid = _grid(evidence, plan, options["spread"])
    options = {name: size * grid.step for name, size in _DEFAULT_CELLS.items()} | options
    found = call_per_batch_element(_search, evidence, grid, plan, options)

    def fitted(given: tuple[Evidence, Grid, _Found]) -> Hyperplane:
        evidence, grid, found = given
        voters = evidence.voters(grid.origin, every=True)

        def step(_: Array, lines: Hyperplane) -> Hyperplane:
            return line_fit.fit_step(found.claims, lines, voters, found.needed)[0]

        return run_fori_loop(2, step, found.lines)

    def table(given: tuple[Evidence, Grid]) -> Array:
        evidence, grid = given
        return line_table.vote(
            grid, evidence.voters(grid.origin, every=True), plan.interpolate, True
        )

    lines = attach_jvp(found.lines, fitted, (evidence, grid, found)) if plan.refine else found.lines
    (cos, sin), offset = _rows(lines, found.order)
    angle, turns = wrapped(jnp.arctan2(sin, cos), math.pi)
    distance = (offset + cos * grid.origin[0] + sin * grid.origin[1]) * (1 - 2 * abs(turns))
    failure = select_status((~valid, Status.INVALID), default=evidence.status)
    rounds = line_fit.ROUNDS * plan.refine
    result = LinesResult(
        **conclude(jnp.stack([distance, angle], 1), found.votes, rounds, failure, found.voted)
    )
    if found.table is not None:
        votes = attach_jvp(found.table, table, (evidence, grid)).reshape(plan.rows, plan.columns)
        axes = {"normals": grid.normals, "distances": grid.distances, "origin": grid.origin}
        result = result.replace(accumulator=votes, **axes)
    if found.segments is not None:
        result = result.replace(segments=found.segments[0], segment_lines=found.segments[1])
    return result

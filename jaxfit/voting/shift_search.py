"""`displacement`: the one shift that most points agree on."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.indexing import gather_rows
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import stop_gradient_unless
from jaxfit._solver.result_builder import mask_failed_outputs, select_status
from jaxfit.voting import peaks, score_tables
from jaxfit.voting.limits import check_table
from jaxfit.voting.options import LARGEST_SIZE
from jaxfit.voting.points import nearest
from jaxfit.voting.results import VotingResult
from jaxfit.voting.score_tables import Gaussian
from jaxfit.voting.smoothing import Range, as_pixels

# By default a score falls by this share of the way from a table's best to its mean for each
# factor e in its vote. A patch that matches poorly at best adds this share of its mismatch.
_SOFTNESS = 0.05
_NOISE = 0.3
# Patches that differ by less than this share of the range of intensities are flat.
_FLAT = 1e-4
# A peak is a ridge if it curves less than this, relative to across it.
_RIDGE = 0.02


class DisplacementResult(VotingResult):
    """The result of `displacement`, whose `value` is (dx, dy).

    Attributes:
        votes: The weight cast for the 2 × 2 cells around `value`.
        count: The number of points that back it at least half as much as their own favourite.
        confidence: 1 - (the best rival's votes) / `votes`: 0 for a tie, 1 for no opposition.
        accumulator: The weight cast for each displacement, laid out like a table of scores.
    """

    confidence: Array
    accumulator: Array


def displacement(
    first: Any,
    second: Any = None,
    *,
    method: str = "soft",
    max_shift: int = 8,
    patch: int = 9,
    points: Any = None,
    weights: Any = None,
    temperature: float | None = None,
) -> DisplacementResult:
    """The shift (dx, dy) such that `second[y + dy, x + dx]` shows what `first[y, x]` does.

    Each point has a table of scores over the shifts. In the soft vote it spreads a weight of one
    over them, in proportion to exp(score / temperature). The peak of the sum is then placed below
    the pixel by the scores of the points that back it, and is differentiable in them.

    >>> import numpy as np, jaxfit as jf
    >>> scene = np.random.default_rng(0).random((70, 70))
    >>> found = jf.voting.displacement(scene[3:67, 3:67], scene[5:69, :64])
    >>> print(found.value.round(), f"{found.confidence:.1f}")
    [ 3. -2.] 1.0

    Args:
        first, second: Images of one shape. Or, alone, `first` holds scores of shape (n, h, w),
            with h and w odd and no shift in the middle; higher is better.
        method: "soft"; "hard", one vote for each table's best cell; "median" of the tables'
            peaks; or "gaussian", the mean of the peaks weighted by their inverse covariances.
        max_shift, patch: For images: the largest shift along each axis, and the odd side of the
            patch around each point, in pixels.
        points: For images: `(n, 2)` places in `first`. By default about 1,000 at most, on a grid.
        weights: One a table, or a point given.
        temperature: In the units of the scores, which for images are minus the variance of the
            patches' difference. By default each table gets 5% of its best less its mean.
    """
    dtype = validation.infer_float_dtype(first, second, weights)
    method = validation.as_choice("method", method, ("soft", "hard", "median", "gaussian"))
    if temperature is not None:
        temperature = validation.as_option("temperature", temperature, dtype, ends="()")
    if second is None:
        scores = validation.as_floats("first", first, dtype)
        if (
            scores.ndim != 3
            or not scores.size
            or any(n < 3 or n % 2 == 0 for n in scores.shape[1:])
        ):
            raise ValueError(
                "without `second`, `first` must be scores of shape (n, h, w), with h and w odd and "
                f"at least 3, not {scores.shape}"
            )
        if points is not None:
            raise ValueError("`points` is only for two images")
        weights = validation.as_weights(weights, dtype, [scores.shape[:1]])
        return _from_scores(scores, weights, temperature, _Plan(method))

    first, second = as_pixels("first", first, dtype), as_pixels("second", second, dtype)
    if first.shape != second.shape:
        raise ValueError(f"`second` must have the shape {first.shape}, not {second.shape}")
    # One more cell lets a peak at `max_shift` be placed, and shows one that lies beyond.
    plan = _Plan(
        method,
        validation.as_size("patch", patch, low=3, high=LARGEST_SIZE),
        validation.as_size("max_shift", max_shift, high=LARGEST_SIZE) + 1,
    )
    if plan.patch % 2 == 0:
        raise ValueError(f"`patch` must be odd, not {patch}")
    if points is None:
        if weights is not None:
            raise ValueError("`weights` go with `points`, or with tables of scores")
        points = score_tables.spread_points(first.shape, plan.patch, plan.reach)
    points = validation.as_floats("points", points, dtype)
    if points.shape[1:] not in ((2,), (1, 2)) or not len(points):
        raise ValueError(f"`points` must have shape (n, 2), not {points.shape}")
    windows = len(points) * (plan.patch + 2 * plan.reach) ** 2 * first.shape[2]
    check_table(windows, "lower `max_shift`, or give fewer `points`")
    weights = validation.as_weights(weights, dtype, [points.shape[:1]])
    return _from_frames(first, second, points.reshape(-1, 2), weights, temperature, plan)


class _Plan(PyTreeNode):
    method: str = static_field()
    patch: int = static_field(default=0)
    reach: int = static_field(default=0)


def _live(weights: Array | None, count: int) -> Array:
    return jnp.ones(count, bool) if weights is None else weights != 0


@compile_solver
def _from_scores(
    scores: Array, weights: Array | None, temperature: Array | None, plan: _Plan
) -> DisplacementResult:
    scores = jnp.where(_live(weights, len(scores)), jnp.moveaxis(scores, 0, -1), 0)
    finite = jnp.isfinite(scores).all()
    failure = select_status((~finite, Status.NONFINITE), default=0)
    return _combine(jnp.where(finite, scores, 0), weights, temperature, 0.0, failure, plan)


@compile_solver
def _from_frames(
    first: Array, second: Array, points: Array, weights: Any, temperature: Any, plan: _Plan
) -> DisplacementResult:
    points = jnp.where(_live(weights, len(points))[:, None], points, 0)
    size = np.asarray(first.shape[1::-1], points.dtype)
    unit, finite = Range.of(points.dtype, first, second)
    finite &= jnp.isfinite(points).all()
    outside = jnp.any((points < -0.5) | (points > size - 0.5))
    failure = select_status((~finite, Status.NONFINITE), (outside, Status.INVALID), default=0)
    scale, pixels = jnp.where(finite, 1 / unit, 0), nearest(jnp.where(failure == 0, points, 0))
    mismatch = score_tables.mismatches((first, second), scale, pixels, plan.patch, plan.reach)
    scores = jnp.where(mismatch.max((0, 1)) > _FLAT**2, -mismatch, 0)
    temperature = None if temperature is None else temperature / unit**2
    return _combine(scores, weights, temperature, -_NOISE * scores.max((0, 1)), failure, plan)


def _pooled(table: Array) -> Array:
    """Sums of 2 × 2 cells, which hold all of a peak wherever it falls between pixels."""
    return table[1:, 1:] + table[1:, :-1] + table[:-1, 1:] + table[:-1, :-1]


def _median(values: Array, weights: Array) -> Array:
    """The weighted median along the last axis; midway where there are two."""
    order = jnp.argsort(lax.stop_gradient(values), -1)
    below = jnp.cumsum(gather_rows(weights, order), -1)
    half = below[:, -1:] / 2
    middle = jnp.stack([jnp.argmax(below >= half, -1), jnp.argmax(below > half, -1)], 1)
    return jnp.take_along_axis(values, jnp.take_along_axis(order, middle, -1), -1).mean(-1)


def _combine(
    scores: Array, given: Array | None, temperature: Any, noise: Any, failure: Array, plan: _Plan
) -> DisplacementResult:
    """From scores laid out as (y, x, point)."""
    (height, width, count), dtype = scores.shape, scores.dtype
    weights = jnp.ones(count, dtype) if given is None else given.astype(dtype)
    invalid = jnp.any(weights < 0) | (False if temperature is None else ~(temperature > 0))
    failure = select_status(
        (invalid, Status.INVALID),
        (~jnp.isfinite(weights).all(), Status.NONFINITE),
        default=failure,
    )
    scores, weights, temperature, noise = stop_gradient_unless(
        failure == 0, (scores, weights, temperature, noise)
    )
    scores = scores - scores.max((0, 1))
    contrast = -scores.mean((0, 1))
    weights = jnp.where((contrast > 0) & (failure == 0), weights, 0)
    own = _SOFTNESS * contrast + noise if temperature is None else temperature
    logits = scores / jnp.where(own > 0, own, 1)
    best = lax.argmax(scores.reshape(-1, count), 0, np.int32)
    if plan.method == "hard":
        shares = (lax.iota(np.int32, height * width)[:, None] == best).astype(dtype)
    else:
        shares = jax.nn.softmax(logits.reshape(-1, count), 0)
    shares = shares.reshape(scores.shape)
    table, pooled = jnp.sum(shares * weights, -1), _pooled(shares)
    totals = _pooled(table)

    # The window of 2 × 2 cells that the answer lies in starts at (left, top).
    if plan.method in ("soft", "hard"):
        top, left = jnp.divmod(lax.argmax(totals.ravel(), 0, np.int32), width - 1)
    else:
        x, y = best % width, best // width
        each = Gaussian.fitted(scores * safe_reciprocal(lax.stop_gradient(contrast.max())), x, y)
        fused, cell = each.fused(weights), jnp.stack([x, y]).astype(dtype)
        if plan.method == "median":
            place = _median(jnp.clip(each.mean(*cell), cell - 0.5, cell + 0.5), weights)
        else:
            place = fused.mean(*jnp.asarray([width // 2, height // 2], dtype))
        left, top = jnp.clip(place, 0, np.array([width - 2, height - 2], dtype)).astype(np.int32)
    backing = gather_rows(pooled.reshape(-1, count), top * (width - 1) + left)
    favourite, votes = pooled.max((0, 1)), jnp.sum(weights * backing)
    if plan.method in ("soft", "hard"):
        # Points that only pass by, along a ridge, have next to no say in where the peak is.
        say = weights * backing**3
        window = (
            (top + np.array([0, 0, 1, 1], np.int32)) * width
            + left
            + np.array([0, 1, 0, 1], np.int32)
        )
        heights = jnp.sum(gather_rows(logits.reshape(-1, count), window) * say, -1)
        y, x = jnp.divmod(gather_rows(window, lax.argmax(heights, 0, np.int32)), width)
        fused = Gaussian.fitted(logits, x, y).fused(say)
        cell = jnp.stack([x, y]).astype(dtype)
        place = jnp.clip(fused.mean(*cell), cell - 1, cell + 1)

    rows, columns = (lax.broadcasted_iota(np.int32, totals.shape, axis) for axis in (0, 1))
    rival = jnp.where((abs(rows - top) > 2) | (abs(columns - left) > 2), totals, 0).max()
    confidence = jnp.maximum(votes - rival, 0) * safe_reciprocal(votes)
    counts = jnp.sign(weights) if given is None or given.dtype.kind == "f" else weights
    # In units of the most that a typical point can give, support by chance is about Poisson.
    most, total = jnp.sum(weights * favourite), jnp.sum(weights)
    worth = counts.sum() * safe_reciprocal(most)
    unlikely = peaks.beats_chance(votes * worth, total * worth * 4 / table.size, totals.size)
    middle = np.array([width // 2, height // 2], dtype)
    beyond = jnp.any(abs(place - middle) > middle + (-0.5 if plan.reach else 0.5))
    flattest, steepest = fused.curvatures()
    status = select_status(
        (failure != 0, failure),
        (total == 0, Status.DEGENERATE),
        (~(unlikely | (3 * votes > 2 * most)), Status.NO_MATCH),
        (~(flattest > _RIDGE * steepest), Status.DEGENERATE),
        (beyond, Status.NO_MATCH),
        default=Status.CONVERGED,
    )
    backers = jnp.sum((2 * backing >= favourite) & (weights > 0), dtype=np.int32)
    value, votes, confidence, table = stop_gradient_unless(
        status == 0, (place - middle, votes, confidence, table)
    )
    steps = jnp.ones((), np.int32)
    return DisplacementResult(
        mask_failed_outputs(total > 0, value),
        -votes,
        steps,
        status,
        votes,
        backers,
        confidence,
        table,
    )

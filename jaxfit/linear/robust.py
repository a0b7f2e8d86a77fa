"""`robust`: Yohai's MM estimate, started from an S estimate."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.chunking import map_slices
from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.indexing import get_slice, make_indices
from jaxfit._backend.matmul import combine_rows
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import attach_jvp, solve_with_implicit_jvp
from jaxfit._solver.iteration import TerminationOptions
from jaxfit._solver.result_builder import select_status
from jaxfit._solver.sampling import (
    derive_seed,
    draw_low_discrepancy_indices,
    draw_minimal_samples,
    draw_uniform,
    order_valid_rows_first,
)
from jaxfit.linear.bisection import bisect_floats
from jaxfit.linear.design import (
    MOST_NUMBERS,
    Design,
    Rows,
    as_design,
    default_gap,
    vetted,
)
from jaxfit.linear.factor import factor
from jaxfit.linear.leverage import compute_row_factors
from jaxfit.linear.matrix import Matrix
from jaxfit.linear.objective import Objective, reweighted_step, solve
from jaxfit.linear.products import all_finite
from jaxfit.linear.subsets import select_subsets
from jaxfit.losses import Tukey

# Tukey's cut-off, in standard deviations: for 50% breakdown, and for 95% efficiency.
_RESISTANT = 1.547645
_EFFICIENT = 4.685061
_MAX_STEPS = 1000
_MOST_COLUMNS = 512
# Every sample takes a few steps on at most this many rows; the best few then converge.
_SEARCH_ROWS = 1024
_SEARCH_STEPS = 3
_FINALISTS = 4
_FINAL_STEPS = 200
_SMALL_SAMPLE = 12
# Deterministic starts are added if fewer samples than this would be clean with 50% outliers.
_MIN_CLEAN_SAMPLES = 8
# A row cannot be an inlier if its rounding error exceeds the cutoff by this factor.
_MAX_ROUNDOFF_FACTOR = 1024
# Entries of A that one block of samples may hold.
_BLOCK = 1 << 24


class RobustResult(Result):
    """The result of `robust`.

    Attributes:
        scale: The standard deviation of the noise, as the S estimate finds it.
        inliers: Shape `(n,)`: the rows that have any say, those within 4.685 `scale`.
    """

    scale: Array
    inliers: Array


class _Options(PyTreeNode):
    key: Array
    schedule: TerminationOptions
    samples: int = static_field()


def robust(
    key: Array,
    A: ArrayLike,
    b: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    samples: int = 500,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> RobustResult:
    """Minimise Σᵢ weightsᵢ · Tukey(4.685 s)((Ax - b)ᵢ), from the x that has the least scale s.

    Up to half of the rows may be wrong, in A as well as in b. On Gaussian noise the estimate is
    95% as efficient as least squares.

    >>> import jax, numpy as np, jaxfit as jf
    >>> x = np.r_[np.arange(9.0), 50]
    >>> y = np.r_[1 + 2 * x[:9] + 0.1 * np.cos(2 * x[:9]), 0]
    >>> fit = jf.linear.robust(jax.random.key(0), np.c_[np.ones(10), x], y)
    >>> print(fit.value.round(1), fit.inliers.sum())
    [1. 2.] 9

    Args:
        key: A PRNG key, for the search.
        A: Shape `(n, p)`, with more live rows than columns.
        b: Shape `(n,)`.
        weights: Shape `(n,)`; zero removes a row.
        samples: How many sets of p rows the search starts from. Changing it recompiles.
        max_steps: The limit on the last stage's iterations, 1000 by default.
        tol: Stop when a step moves the inliers' residuals by less than this share of their
            length: 1e-5 in float32 and 1e-9 in float64 by default.
        scan: Run exactly `max_steps` steps of the last stage, fill `history`, and differentiate
            through them.

    Returns:
        A `RobustResult` whose `value` has shape `(p,)`.
    """
    key = validation.as_key(key)
    design = as_design(A, b, weights)
    size = design.matrix.shape[1]
    advice = "No sample of so many rows would be clean: use `approximate` with a robust `loss`."
    validation.check_limit("the columns of `A`", size, _MOST_COLUMNS, advice)
    defaults = _MAX_STEPS, default_gap(design.dtype)
    schedule = TerminationOptions.from_options(
        max_steps, tol, scan, design.dtype, defaults=defaults
    )
    samples = validation.as_size("samples", samples)
    draws = samples * (size if size <= _SMALL_SAMPLE else _searched(*design.matrix.shape))
    validation.check_limit(
        "the random draws for `samples`", draws, MOST_NUMBERS, "Lower `samples`."
    )
    return _robust(design, _Options(key, schedule, samples))


def _searched(count: int, size: int) -> int:
    """How many of the rows the samples are drawn from, and judged on."""
    return min(count, max(_SEARCH_ROWS, 16 * size))


@compile_solver
def _robust(design: Design, options: _Options) -> RobustResult:
    return vetted(_describe, design, options.replace(key=derive_seed(options.key)))


class _Scatter(NamedTuple):
    """Defines the scale s: Tukey's loss of r / s, capped at one, has the weighted mean `level`."""

    rows: Rows
    level: Array

    def residuals(self, x: Array) -> Array:
        return Objective(self.rows).residuals(x)

    def excess(self, r: Array, scale: Array) -> Array:
        loss = 6 * Tukey().profile(jnp.square(r * (1 / (_RESISTANT * scale))))
        return compute_sum(self.rows.weigh(loss - self.level))

    def compute_roundoff(self, x: Array) -> Array:
        """Return the rounding error of each residual."""
        sizes = jnp.abs(self.rows.targets[0]) + combine_rows(jnp.abs(x), jnp.abs(self.rows.columns))
        return 2 * float(np.finfo(x.dtype).eps) * sizes

    def compute_distances(self, x: Array) -> Array:
        """Return the magnitude of each residual, or its rounding error if that is larger."""
        return jnp.maximum(jnp.abs(self.residuals(x)), self.compute_roundoff(x))

    def scale(self, x: Array, mantissa_bit_count: int) -> Array:
        """By bisection, down to no less than the rounding of a typical row."""
        distances, limits = self.compute_distances(x), np.finfo(x.dtype)
        scale = bisect_floats(
            lambda scale: self.excess(distances, scale) >= 0,
            x[0],
            mantissa_bit_count=mantissa_bit_count,
        )
        scale = jnp.maximum(scale * (1 + 2.0**-mantissa_bit_count), float(limits.tiny / limits.eps))
        return jnp.where(all_finite(x), scale, np.inf)

    def compute_weights(self, x: Array, scale: Array) -> Array:
        """Return the weights of the next reweighted step."""
        return self.rows.weigh(Tukey(_RESISTANT * scale).weight(self.compute_distances(x)))


class _Candidate(NamedTuple):
    x: Array
    root: Array
    scale: Array
    weights: Array  # for the next step
    change: Array
    steps: Array


def _concentrate(
    scatter: _Scatter, x: Array, weights: Array, *, steps: int, mantissa_bit_count: int
) -> _Candidate:
    """Reweighted steps that each lower the scale, the first of them with these `weights`."""
    eps = float(np.finfo(x.dtype).eps)

    def step(state: _Candidate) -> _Candidate:
        x, root = reweighted_step(scatter.rows.replace(weights=state.weights), state.x)
        scale = scatter.scale(x, mantissa_bit_count)
        weights = scatter.compute_weights(x, scale)
        change = compute_sum(jnp.abs(weights - state.weights)) / compute_sum(weights)
        return _Candidate(x, root, scale, weights, change, state.steps + 1)

    one = jnp.ones((), x.dtype)
    root = jnp.zeros((min(scatter.rows.columns.shape), len(x)), x.dtype)
    start = _Candidate(x, root, one, weights, one, jnp.zeros((), np.int32))
    go_on = lambda s: ((s.change > eps**0.6) | (s.steps < 2)) & (s.steps < steps)  # noqa: E731
    return run_while_loop(go_on, step, start)


def _search(scatter: _Scatter, seed: Array, samples: int) -> _Candidate:
    """The x of least scale (Salibián-Barrera and Yohai's fast S)."""
    rows = scatter.rows
    size, count = rows.columns.shape
    order, live = order_valid_rows_first(rows.each_weight() != 0)
    kept = _searched(count, size)
    places = make_indices(kept)
    chosen = order[jnp.where(live > kept, draw_low_discrepancy_indices(seed, kept, live), places)]
    weights = jnp.where(places < live, rows.each_weight()[chosen], 0)
    few = scatter._replace(
        rows=Rows(Matrix(rows.columns[:, chosen]), rows.targets[:, chosen], weights)
    )

    numbers, pool = make_indices(samples), jnp.minimum(live, kept)
    if size <= _SMALL_SAMPLE:
        picks = draw_minimal_samples(seed, numbers, size, pool).T
    else:
        draws = draw_uniform(seed, numbers[:, None] + samples * places)
        picks = lax.top_k(jnp.where(places < pool, draws, -1), min(size, kept))[1]

    subsets = jnp.zeros((1, kept), bool)
    if samples * 0.5**size < _MIN_CLEAN_SAMPLES:
        subsets = jnp.vstack([subsets, select_subsets(few.rows)])
    # A start is a sample with the empty subset 0, or a subset with a sample of no rows.
    starts = (
        jnp.pad(picks, ((0, len(subsets) - 1), (0, 0)), constant_values=-1),
        jnp.pad(make_indices(len(subsets)), (samples - 1, 0)),
    )

    @fuse_kernel
    def from_sample(
        few: _Scatter, subsets: Array, start: tuple[Array, Array]
    ) -> tuple[Array, Array]:
        is_sampled = jnp.any(start[0][:, None] == make_indices(kept), 0)
        weights = (is_sampled | get_slice(subsets, start[1])).astype(rows.columns.dtype)
        zero = jnp.zeros(size, weights.dtype)
        found = _concentrate(few, zero, weights, steps=_SEARCH_STEPS, mantissa_bit_count=6)
        return found.x, jnp.where(jnp.isnan(found.scale), np.inf, found.scale)

    xs, scales = lax.map(
        functools.partial(from_sample, few, subsets),
        starts,
        batch_size=max(_BLOCK // (size * kept), 1),
    )
    best = lax.top_k(-scales, min(_FINALISTS, len(scales)))[1]

    def finish(start: tuple[Array, Array]) -> _Candidate:
        weights, bit_count = scatter.compute_weights(*start), int(np.finfo(xs.dtype).nmant)
        return _concentrate(
            scatter, start[0], weights, steps=_FINAL_STEPS, mantissa_bit_count=bit_count
        )

    finalists = map_slices(finish, (xs[best], scales[best]))
    winner = jnp.argmin(jnp.where(jnp.isnan(finalists.scale), np.inf, finalists.scale))
    return jax.tree.map(lambda part: part[winner], finalists)


class _Report(NamedTuple):
    status: Array


def _moving_scale(given: tuple[_Scatter, _Candidate]) -> Array:
    """The least scale as a function of the data: it meets its level, and is stationary in x."""

    def conditions(shift: Array, given: tuple[_Scatter, _Candidate], _: _Report) -> Array:
        scatter, found = given

        def excess(move: Array) -> Array:
            r = scatter.residuals(found.x + found.scale * (move @ found.root))
            return scatter.excess(r, found.scale * (1 + shift[-1]))

        value, gradient = jax.value_and_grad(excess)(shift[:-1])
        return jnp.append(gradient, value / compute_sum(scatter.rows.each_weight()))

    def at_rest(given: tuple[_Scatter, _Candidate]) -> tuple[Array, _Report]:
        root = given[1].root
        return jnp.zeros(len(root) + 1, root.dtype), _Report(
            select_status(default=Status.CONVERGED)
        )

    shift, _ = solve_with_implicit_jvp(at_rest, conditions, given, tangent_solver=_solve_any)
    return given[1].scale * (1 + shift[-1])


def _solve_any(apply: Callable[[Array], Array], right: Array) -> Array:
    transposed = jax.vmap(apply)(jnp.eye(right.size, dtype=right.dtype))
    return right @ jnp.linalg.pinv(jnp.nan_to_num(transposed))


def _replace_unresolved_rows(scatter: _Scatter, found: _Candidate) -> Rows:
    """Replace each row whose rounding error is far beyond the cutoff by an ordinary outlier.

    Its loss stays the same, but its residual can neither overflow nor round to zero.
    """
    rows, cutoff = scatter.rows, _EFFICIENT * found.scale
    is_unresolved = scatter.compute_roundoff(found.x) > _MAX_ROUNDOFF_FACTOR * cutoff
    return rows.replace(
        matrix=Matrix(jnp.where(is_unresolved, 0, rows.columns)),
        targets=jnp.where(is_unresolved, 2 * cutoff, rows.targets),
    )


def _describe(design: Design, options: _Options) -> RobustResult:
    rows, count = design.rows(by_column=True), design.count()
    # An extreme row would make the columns look parallel.
    balanced = rows.replace(matrix=Matrix(rows.columns * compute_row_factors(rows.columns)))
    freedom = count - factor(balanced).rank.astype(count.dtype)
    scatter = _Scatter(rows, 0.5 * jnp.maximum(freedom, 0.5) * safe_reciprocal(count))
    found = _search(lax.stop_gradient(scatter), options.key, options.samples)
    rows = _replace_unresolved_rows(scatter, found)
    scatter = scatter._replace(rows=rows)
    scale = attach_jvp(found.scale, _moving_scale, (scatter, found))
    objective = Objective(rows, Tukey(_EFFICIENT * scale))
    x, report = solve(objective, options.schedule, found.x)
    inliers = (jnp.abs(objective.residuals(x)) < _EFFICIENT * scale) & (rows.each_weight() != 0)
    return RobustResult(
        value=x,
        cost=objective.cost(x),
        steps=report.steps,
        status=select_status((freedom <= 0, Status.DEGENERATE), default=report.status),
        history=report.history,
        scale=scale,
        inliers=inliers,
    )

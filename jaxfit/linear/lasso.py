"""`lasso`, `elastic_net` and `lasso_path`: least squares with a penalty that gives exact zeros."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.chunking import map_row_blocks
from jaxfit._backend.matmul import dot_rows
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import attach_jvp, solve_with_unrolled_jvp
from jaxfit._solver.iteration import TerminationOptions
from jaxfit._solver.result_builder import select_status
from jaxfit.linear import proximal, working_set
from jaxfit.linear.design import (
    MOST_NUMBERS,
    Design,
    as_design,
    as_strength,
    default_gap,
    is_strength,
    vetted,
)
from jaxfit.linear.lstsq import InterceptResult
from jaxfit.linear.matrix import lengths
from jaxfit.linear.products import row_sums
from jaxfit.linear.proximal import Net
from jaxfit.linear.resolution import is_resolved
from jaxfit.linear.supports import on_supports

_MAX_STEPS = 50_000
_PATH_LENGTH = 100
# Residuals that are held at once, along a path.
_BLOCK = 1 << 24


class LassoResult(InterceptResult):
    """The result of `lasso` and `elastic_net`.

    Attributes:
        gap: The duality gap over `cost`, with the gradient forgiven its rounding error.
    """

    gap: Array


class PathResult(LassoResult):
    """The result of `lasso_path`. `value` and `intercept` have a row for each strength.

    `cost` is the sum over the path; `gap`, `steps` and `status` are the worst along it.

    Attributes:
        strengths: Those given, or chosen.
        costs: The cost at each strength.
        gaps: The gap at each strength.
    """

    strengths: Array
    costs: Array
    gaps: Array


class _Options(PyTreeNode):
    strengths: Array | None  # a row for each point of the path
    l1_ratio: Array | None
    schedule: TerminationOptions
    intercept: bool = static_field()


def lasso(
    A: ArrayLike,
    b: ArrayLike,
    *,
    strength: ArrayLike,
    intercept: bool = False,
    weights: ArrayLike | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> LassoResult:
    """Minimise ½ Σᵢ weightsᵢ · (Ax - b)ᵢ² + Σⱼ strengthⱼ · |xⱼ|.

    >>> import jaxfit as jf
    >>> print(jf.linear.lasso([[1, 0], [0, 1]], [3, 1], strength=2).value.round(3))
    [1. 0.]

    Args:
        A: Shape `(n, p)`; p may be far larger than n.
        b: Shape `(n,)`.
        strength: One number, or one for each column. Zero leaves a column free.
        intercept: Fit a constant term too, which is not penalised.
        weights: Shape `(n,)`; zero removes a row.
        max_steps: The limit on steps, 50,000 by default. A step adds or drops one column.
        tol: The bound on `gap`: 1e-5 in float32 and 1e-9 in float64 by default.
        scan: Run exactly `max_steps` proximal gradient steps instead, fill `history`, and
            differentiate through the steps.

    Returns:
        A `LassoResult` whose `value` has shape `(p,)`.
    """
    design = as_design(A, b, weights, factored=False)
    strength = as_strength("strength", strength, design.dtype, design.matrix.shape[1])
    schedule = _as_schedule(max_steps, tol, scan, design.dtype)
    return _single(design, _Options(strength, None, schedule, bool(intercept)))


def elastic_net(
    A: ArrayLike,
    b: ArrayLike,
    *,
    strength: ArrayLike,
    l1_ratio: ArrayLike = 0.5,
    intercept: bool = False,
    weights: ArrayLike | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> LassoResult:
    """Minimise ½ Σᵢ weightsᵢ · (Ax - b)ᵢ² + Σⱼ strengthⱼ · (α|xⱼ| + ½(1 - α)xⱼ²).

    α is `l1_ratio`, from 0 (`ridge`) to 1 (`lasso`). The other arguments are those of `lasso`.

    >>> import jaxfit as jf
    >>> print(jf.linear.elastic_net([[1, 0], [0, 1]], [5, 0.5], strength=2).value.round(3))
    [2. 0.]
    """
    design = as_design(A, b, weights, factored=False)
    strength = as_strength("strength", strength, design.dtype, design.matrix.shape[1])
    ratio = validation.as_option("l1_ratio", l1_ratio, design.dtype, high=1)
    schedule = _as_schedule(max_steps, tol, scan, design.dtype)
    return _single(design, _Options(strength, ratio, schedule, bool(intercept)))


def lasso_path(
    A: ArrayLike,
    b: ArrayLike,
    *,
    strengths: ArrayLike | None = None,
    intercept: bool = False,
    weights: ArrayLike | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> PathResult:
    """`lasso` at each of `strengths`, every solve starting from the one before.

    >>> import jaxfit as jf
    >>> print(jf.linear.lasso_path([[1, 0], [0, 1]], [3, 1], strengths=[4, 2, 0.5]).value.round(3))
    [[0.  0. ]
     [1.  0. ]
     [2.5 0.5]]

    Args:
        strengths: Shape `(k,)`, or `(k, p)` for one a column; falling order is fastest. By
            default 100, in equal ratios from the least that gives x = 0 down to a thousandth of
            that (a hundredth if p ≥ n).
        max_steps: The limit at each strength. The other arguments are those of `lasso`.

    Returns:
        A `PathResult` whose `value` has shape `(k, p)`.
    """
    design = as_design(A, b, weights, factored=False)
    size, table = design.matrix.shape[1], None
    if strengths is not None:
        table = validation.as_floats("strengths", strengths, design.dtype)
        if table.ndim == 0 or table.size == 0 or table.shape[1:] not in ((), (size,)):
            raise ValueError(f"`strengths` must have shape (k,) or (k, {size}), not {table.shape}")
        if validation.is_concrete(table) and not is_strength(np.asarray(table)):
            raise ValueError("`strengths` must be finite and not negative")
    length = _PATH_LENGTH if table is None else len(table)
    advice = "Follow some of the `strengths` at a time."
    validation.check_limit(
        "the columns of `A` times the strengths", size * length, MOST_NUMBERS, advice
    )
    schedule = _as_schedule(max_steps, tol, scan, design.dtype)
    return _path(design, _Options(table, None, schedule, bool(intercept)))


def _as_schedule(max_steps: Any, tol: Any, scan: bool, dtype: np.dtype) -> TerminationOptions:
    defaults = _MAX_STEPS, default_gap(dtype)
    return TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults)


@compile_solver
def _single(design: Design, options: _Options) -> LassoResult:
    path = _vetted_path(design, options.replace(strengths=jnp.asarray(options.strengths)[None]))
    return LassoResult(
        value=path.value[0],
        cost=path.cost,
        steps=path.steps,
        status=path.status,
        history=path.history,
        intercept=path.intercept[0],
        gap=path.gap,
    )


def _vetted_path(design: Design, options: _Options) -> PathResult:
    valid = True if options.strengths is None else is_strength(options.strengths)
    if options.l1_ratio is not None:
        valid &= (options.l1_ratio >= 0) & (options.l1_ratio <= 1)
    return vetted(_describe, design, options, valid)


_path = compile_solver(_vetted_path)


class _Report(NamedTuple):
    status: Array
    gap: Array
    steps: Array
    history: Array | None


def _describe(design: Design, options: _Options) -> PathResult:
    rows = design.rows()
    if options.intercept:
        rows, column_means, means = rows.centred()
    matrix, target = rows.weighted_matrix(), rows.weigh_by_root(rows.targets)
    length, unit = lax.stop_gradient((matrix.lengths(), lengths(target)))
    length, unit = jnp.where(length > 0, length, 1), jnp.where(unit > 0, unit, 1)[0]
    target = target[0] / unit

    strengths = options.strengths
    if strengths is None:
        last = 1e-3 if len(target) > len(length) else 1e-2
        ratios = np.geomspace(1, last, _PATH_LENGTH, dtype=design.dtype)
        strengths = jnp.max(jnp.abs(matrix.overlaps(target))) * unit * ratios
    relative = strengths.reshape(len(strengths), -1) / length
    ratio = 1 if options.l1_ratio is None else options.l1_ratio
    ridge = (
        jnp.zeros_like(length) if options.l1_ratio is None else (1 - ratio) * relative[0] / length
    )
    net = Net(matrix, 1 / length, target, ratio * relative / unit, ridge)

    if options.schedule.scan:
        x, report = jax.vmap(solve_with_unrolled_jvp, (None, (_EACH_STRENGTH, None)))(
            _unroll, (net, options.schedule)
        )
    else:
        x, report = _solve(net, options)
    misfits = map_row_blocks(
        lambda some: row_sums(jnp.square(net.fitted(some) - target)), x, _BLOCK // len(target)
    )
    costs = 0.5 * misfits + row_sums(net.l1 * jnp.abs(x) + 0.5 * ridge * x * x)
    doubtful = ~is_resolved(*lax.stop_gradient((net, x, costs)))
    statuses = select_status(
        (doubtful & (report.status == Status.CONVERGED.value), Status.STALLED),
        default=report.status,
    )
    costs = costs * unit * unit
    value = x * (unit / length)
    return PathResult(
        value=value,
        cost=jnp.sum(costs),
        steps=jnp.max(report.steps),
        status=jnp.max(statuses),
        history=None if report.history is None else jnp.sum(report.history, 0) * unit * unit,
        intercept=means - dot_rows(value, column_means) if options.intercept else 0 * costs,
        gap=jnp.max(report.gap),
        strengths=strengths,
        costs=costs,
        gaps=report.gap,
    )


_EACH_STRENGTH: Any = Net(None, None, None, 0, None)  # type: ignore[arg-type]


def _unroll(given: tuple[Net, TerminationOptions]) -> tuple[Array, _Report]:
    net, schedule = given
    length = proximal.step_length(net)
    end, trip = proximal.descend(net, jnp.zeros_like(net.l1), length, schedule)
    return end.x, _Report(end.status, end.gap, trip.steps, trip.history)


def _solve(net: Net, options: _Options) -> tuple[Array, _Report]:
    held, schedule = lax.stop_gradient((net, options.schedule))
    path = working_set.follow(held, schedule, ridged=options.l1_ratio is not None)
    report = _Report(path.statuses, path.gaps, path.steps, None)

    return attach_jvp(
        path.x, lambda given: on_supports(*given), (net, path.x, path.statuses)
    ), report

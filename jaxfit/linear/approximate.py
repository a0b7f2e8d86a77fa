"""`approximate`: make Ax - b small in a norm, or under a loss."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import TerminationOptions
from jaxfit.linear.design import (
    Design,
    as_design,
    as_strength,
    default_gap,
    direct_status,
    is_strength,
    vetted,
)
from jaxfit.linear.direct import minimum_norm
from jaxfit.linear.norms import NORMS, Length
from jaxfit.linear.objective import Objective, solve
from jaxfit.losses import Absolute, Huber, Loss, Squared, as_loss

_INTERIOR_STEPS = 100
_REWEIGHTED_STEPS = 2000
_MOST_PENALISED = 8192


class ApproximateResult(Result):
    """The result of `approximate`.

    Attributes:
        gap: For the norms, `Huber` and `Squared`, the duality gap over `cost`. Other losses need
            not be convex: theirs is the share of the weighted squares that the last reweighted
            solve removed, which is zero at a local minimum.
    """

    gap: Array


class _Options(PyTreeNode):
    loss: Loss | None
    strength: Array | None
    schedule: TerminationOptions
    norm: Any = static_field()
    penalty: Any = static_field()


def approximate(
    A: ArrayLike,
    b: ArrayLike,
    *,
    norm: float | None = None,
    loss: Loss | None = None,
    penalty_norm: int | None = None,
    strength: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> ApproximateResult:
    """Minimise ‖Ax - b‖ or Σᵢ loss((Ax - b)ᵢ), plus ‖strength · x‖. No norm is squared.

    >>> import jaxfit as jf
    >>> ones, b = [[1], [1], [1]], [1, 2, 9]
    >>> for norm in (1, 2, float("inf")):  # the median, the mean and the midrange
    ...     print(jf.linear.approximate(ones, b, norm=norm).value.round(3))
    [2.]
    [4.]
    [5.]

    Args:
        A: Shape `(n, p)`.
        b: Shape `(n,)`.
        norm: 1, 2 or `inf`; 2 if no `loss` is given either.
        loss: One of `jf.losses`. One that is not convex is minimised locally, from Huber's fit.
        penalty_norm: 1 or 2; 2 by default. The 1-norm gives exact zeros.
        strength: One number, or one for each column. By default there is no penalty.
        weights: Shape `(n,)`. The norms become Σ w|r|, √(Σ wr²) and max w|r|.
        max_steps: The limit on iterations: 100, or 2000 for a loss that is reweighted.
        tol: The bound on `gap`: 1e-5 in float32 and 1e-9 in float64 by default.
        scan: Run exactly `max_steps` steps, fill `history`, and differentiate through the steps.

    Returns:
        An `ApproximateResult` whose `value` has shape `(p,)`.
    """
    design = as_design(A, b, weights)
    dtype, size = design.dtype, design.matrix.shape[1]
    if norm is not None and loss is not None:
        raise ValueError("give `norm` or `loss`, not both")
    if type(loss) is Absolute:
        norm, loss = 1, None
    kind = None if loss is not None else _as_norm("norm", norm, (1, 2, np.inf))
    penalty = _as_norm("penalty_norm", penalty_norm, (1, 2))
    if strength is not None:
        strength = as_strength("strength", strength, dtype, size)
        advice = "`ridge` and `lasso` take more."
        validation.check_limit("with a penalty, the columns of `A`", size, _MOST_PENALISED, advice)
    elif penalty_norm is not None:
        raise ValueError("`penalty_norm` needs a `strength`")
    conic = loss is None or type(loss) in (Huber, Squared)
    defaults = _INTERIOR_STEPS if conic else _REWEIGHTED_STEPS, default_gap(dtype)
    schedule = TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults)
    loss = None if loss is None else as_loss(loss, dtype)
    return _approximate(design, _Options(loss, strength, schedule, kind, penalty))  # type: ignore[arg-type]


def _as_norm(name: str, value: Any, choices: tuple[float, ...]) -> Any:
    if value is None:
        return Length
    order = np.inf if isinstance(value, str) and value == "inf" else value
    if not validation.is_concrete(order) or np.ndim(order) or order not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(str, choices))}, not {value!r}")
    return NORMS[float(order)]


@compile_solver
def _approximate(design: Design, options: _Options) -> ApproximateResult:
    valid = True if options.strength is None else is_strength(options.strength)
    if options.loss is not None:
        valid &= options.loss.scale > 0
    return vetted(_describe, design, options, valid)


def _describe(design: Design, options: _Options) -> ApproximateResult:
    rows = design.rows(by_column=True)
    objective = Objective(rows, options.loss, options.strength, options.norm, options.penalty)
    squares = options.norm is Length or type(options.loss) is Squared
    if squares and options.strength is None and not options.schedule.scan:
        x = minimum_norm(rows).x[0]
        steps, gap = jnp.zeros((), np.int32), jnp.zeros((), x.dtype)
        return ApproximateResult(x, objective.cost(x), steps, direct_status(x), gap)
    x, report = solve(objective, options.schedule)
    return ApproximateResult(
        x, objective.cost(x), report.steps, report.status, report.gap, history=report.history
    )

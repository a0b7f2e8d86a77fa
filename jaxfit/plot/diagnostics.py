"""What a solver minimises, how its cost falls, and how its answer follows a strength."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfit._core import validation
from jaxfit._core.result import Result
from jaxfit._core.validation import ArrayLike
from jaxfit.losses import Loss
from jaxfit.plot.canvas import Axes, axes, host, positive


def losses(
    *losses: Loss, kind: str = "cost", limit: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw each loss against the residual.

    >>> import jaxfit as jf
    >>> ax = jf.plot.losses(jf.losses.Squared(), jf.losses.Huber(1.0))
    >>> [line.get_label() for line in ax.lines]
    ['Squared()', 'Huber(1)']

    Args:
        losses: From `jf.losses`, or your own.
        kind: "cost"; "influence", its derivative; or "weight", the influence over the residual.
        limit: The largest residual; four times the largest scale by default.
        ax: Where to draw.
    """
    validation.as_choice("kind", kind, ("cost", "influence", "weight"))
    if not losses or not all(isinstance(loss, Loss) for loss in losses):
        raise TypeError("`losses` must be one or more `jf.losses.Loss`, such as Huber(1.0)")
    scales = [positive("loss.scale", loss.scale) for loss in losses]
    reach = 4 * max(scales) if limit is None else positive("limit", limit)
    r = np.linspace(-reach, reach, 400)  # even, to miss zero, where a weight can be infinite
    ax = axes(ax)
    for loss in losses:
        height = np.asarray(loss(r) if kind == "cost" else loss.weight(r))
        ax.plot(r, height * r if kind == "influence" else height, label=_name(loss))
    if kind == "weight":
        ax.set_ylim(-0.05, 1.5)
    ax.set(xlabel="residual", ylabel=kind)
    ax.legend()
    return ax


def _name(loss: Loss) -> str:
    values = [getattr(loss, field.name) for field in dataclasses.fields(loss)][loss.scale_free :]
    shown = (f"{float(value):g}" if np.ndim(value) == 0 else "…" for value in values)
    return f"{type(loss).__name__}({', '.join(shown)})"


def convergence(
    result: Result,
    *,
    excess: bool = False,
    label: str | None = None,
    color: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the cost after each step, up to the last one taken. A batch gets a line a member.

    >>> import jaxfit as jf
    >>> run = jf.Result(value=0.0, cost=1.0, steps=3, status=0, history=[9.0, 2.0, 1.0, 1.0])
    >>> print(jf.plot.convergence(run).lines[0].get_ydata())
    [9. 2. 1.]

    Args:
        result: From a solver that was called with `scan=True`.
        excess: Draw each cost less the least of its run, which shows the rate of convergence.
        label: The name in the legend.
        color: By default the next one.
        ax: Where to draw. The scale is logarithmic unless a cost is negative.
    """
    if not isinstance(result, Result):
        raise TypeError(f"`result` must be a `jf.Result`, not {type(result).__name__}")
    if result.history is None:
        raise ValueError("`result` has no `history`: solve with `scan=True` and a `max_steps`")
    history = host("result.history", result.history, (*np.shape(result.steps), "steps"))
    runs = history.reshape(-1, history.shape[-1])
    ax = axes(ax)
    for run, steps in zip(runs, np.ravel(result.steps), strict=True):
        costs = run[: max(steps, 1)]
        if excess:
            costs = costs - np.fmin.reduce(costs)
        [line] = ax.plot(1 + np.arange(len(costs)), costs, ".-", ms=4, color=color, label=label)
        color, label = line.get_color(), None
    drawn = np.concatenate([np.asarray(line.get_ydata(), float) for line in ax.lines])
    if (drawn > 0).any() and not (drawn < 0).any():
        ax.set_yscale("log", nonpositive="mask")
    else:
        ax.set_yscale("linear")
    ax.set(xlabel="step", ylabel="cost above the least" if excess else "cost")
    if ax.get_legend_handles_labels()[0]:
        ax.legend()
    return ax


def path(
    result: Result | ArrayLike,
    *,
    strengths: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each coefficient against the strength of the penalty.

    >>> import jaxfit as jf
    >>> ax = jf.plot.path([[0, 0], [1, 0], [2.5, 0.5]], strengths=[4, 2, 0.5], names=["a", "b"])

    Args:
        result: From `lasso_path`; a batch of fits over strengths; or coefficients `(k, p)`.
        strengths: `(k,)`, if the result does not hold them.
        names: One a coefficient, for the legend.
        ax: Where to draw.
    """
    values = host("result", result.value if isinstance(result, Result) else result, ("k", "p"))
    if strengths is None and (strengths := getattr(result, "strengths", None)) is None:
        raise TypeError("pass `strengths`: only the result of `lasso_path` holds its own")
    along = host("strengths", strengths, values.shape[:1])
    if names is not None and len(names) != values.shape[1]:
        raise ValueError(f"`names` must have {values.shape[1]} entries, not {len(names)}")
    order = np.argsort(along)
    ax = axes(ax)
    lines = ax.plot(along[order], values[order])
    ax.set(xscale="log" if along.min() > 0 else "linear", xlabel="strength", ylabel="coefficient")
    if names is not None:
        ax.legend(lines, list(names))
    return ax

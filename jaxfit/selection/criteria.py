"""Criteria that need only one fit: closed-form leave-one-out, GCV, AIC and BIC."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.losses import Loss, as_loss
from jaxfit.selection.fitting import (
    Fit,
    Predict,
    Score,
    Task,
    check_callable,
    is_ok,
    mean_score,
    row_errors,
)


class _Fitted(NamedTuple):
    y: Array
    predictions: Array
    weights: Array | None
    ok: Array

    def parts(self) -> tuple[Array, Array, Array]:
        """The residuals, the weights as floats, and the number of observations."""
        rows, dtype = len(self.y), self.predictions.dtype
        weights = jnp.ones(rows, dtype) if self.weights is None else self.weights.astype(dtype)
        return self.y - self.predictions, weights, validation.count_rows(self.weights, rows, dtype)


def _fit_once(task: Task) -> tuple[Any, _Fitted]:
    result, predictions = task.solve(task.y, task.weights)
    return result, _Fitted(task.targets, predictions, task.weights, is_ok(result))


def _leverage(task: Task, result: Any) -> Array:
    """How much each prediction follows its own y: the result's record, or else a derivative."""
    recorded = getattr(result, "leverage", None)
    if recorded is not None:
        return recorded
    y = jnp.asarray(task.targets)
    _, respond = jax.linearize(lambda y: task.solve(y, task.weights)[1], y)

    def own_response(row: Array) -> Array:
        nudge = jnp.zeros_like(y).at[row].set(1)
        return jnp.mean(respond(nudge)[row])

    return task.each(own_response, np.arange(len(y), dtype=np.int32))


def _parameters(task: Task, result: Any, given: Any) -> Any:
    """The effective number, for one column of y. It is the sum of the leverages."""
    if given is not None:
        return validation.as_option("parameters", given, task.dtype, ends="[)")
    if getattr(result, "rank", None) is not None and getattr(result, "leverage", None) is None:
        return result.rank.astype(task.dtype) * len(task.y) / task.y.size
    return jnp.sum(_leverage(task, result))


def leave_one_out(
    fit: Fit,
    x: Any,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    predict: Predict | None = None,
    loss: Loss | None = None,
) -> Score:
    """The mean of (r / (1 - h))², for residuals r and leverages h of a single fit.

    For a linear smoother (`lstsq`, `ridge`, `polynomial`, `rbf`) that is exactly the error at each
    row of a fit without it. For other fits it is the first-order estimate. A fit that passes
    through a row says nothing about it: the score is then infinite, unless the result has
    `loo_residuals`. The arguments are those of `cross_validate`.

    >>> import jaxfit as jf
    >>> score = jf.selection.leave_one_out(jf.linear.lstsq, [[1], [1], [1]], [0, 0, 3])
    >>> print(f"{score.value:.2f}")
    4.50
    """
    task = Task.of(fit, x, y, weights, predict)
    result, fitted = _fit_once(task)
    loss = None if loss is None else as_loss(loss, task.dtype)
    known = getattr(result, "loo_residuals", None)
    if known is not None:
        return _inflated(fitted._replace(y=known, predictions=0 * known), 0.0, loss)
    return _inflated(fitted, _leverage(task, result), loss)


def gcv(
    fit: Fit,
    x: Any,
    y: ArrayLike,
    *,
    parameters: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    predict: Predict | None = None,
) -> Score:
    """Generalised cross-validation: the mean of (r / (1 - k / n))², for k `parameters`.

    The arguments are those of `aic`.

    >>> import jaxfit as jf
    >>> print(f"{jf.selection.gcv(jf.linear.lstsq, [[1], [1], [1]], [0, 0, 3]).value:.2f}")
    4.50
    """
    task = Task.of(fit, x, y, weights, predict)
    result, fitted = _fit_once(task)
    return _inflated(fitted, _parameters(task, result, parameters) / fitted.parts()[2], None)


@jax.jit
def _inflated(fitted: _Fitted, leverage: Array, loss: Loss | None) -> Score:
    residuals, weights, count = fitted.parts()
    freedom = jnp.where(weights != 0, 1 - leverage, 1)
    # Below this, 1 - h is mostly rounding.
    sound = freedom > float(np.finfo(residuals.dtype).eps) ** 0.75
    residuals = jnp.where(weights != 0, residuals.T, 0) / jnp.where(sound, freedom, 1)
    errors = jnp.where(sound, row_errors(residuals.T, weights, loss), np.inf)
    return mean_score(errors, weights, count, fitted.ok)


def aic(
    fit: Fit,
    x: Any,
    y: ArrayLike | None = None,
    *,
    parameters: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    predict: Predict | None = None,
) -> Score:
    """Akaike's criterion, -2 log L + 2k, for Gaussian noise of unknown variance.

    A result with its own `aic`, as a mixture's has, is scored by that, and then `y` is optional.

    >>> import jaxfit as jf
    >>> print(f"{jf.selection.aic(jf.linear.lstsq, [[1], [1], [1]], [0, 0, 3]).value:.3f}")
    12.593

    Args:
        parameters: k for each column of y, not counting the variance. By default the effective
            number: the rank, the sum of the leverages, or a lasso's count of non-zeros.
        weights: Integer weights count repeated rows; float ones are inverse variances. The other
            arguments are those of `cross_validate`.
    """
    return _information("aic", fit, x, y, parameters, weights, predict)


def bic(
    fit: Fit,
    x: Any,
    y: ArrayLike | None = None,
    *,
    parameters: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    predict: Predict | None = None,
) -> Score:
    """Schwarz's criterion, -2 log L + k log n. The arguments are those of `aic`.

    >>> import jaxfit as jf
    >>> print(f"{jf.selection.bic(jf.linear.lstsq, [[1], [1], [1]], [0, 0, 3]).value:.3f}")
    11.692
    """
    return _information("bic", fit, x, y, parameters, weights, predict)


def _information(
    name: str, fit: Fit, x: Any, y: Any, parameters: Any, weights: Any, predict: Predict | None
) -> Score:
    if y is None:
        check_callable("fit", fit)
        result = fit(x) if weights is None else fit(x, weights=weights)
        if not hasattr(result, name):
            raise TypeError(f"`y` is needed, since the fit's result has no `{name}` of its own")
    else:
        task = Task.of(fit, x, y, weights, predict)
        result = task.call(task.y, task.weights)
        if not hasattr(result, name):
            fitted = _Fitted(task.targets, task.predictions(result), task.weights, is_ok(result))
            return _penalised(fitted, _parameters(task, result, parameters), name == "bic")
    if parameters is not None:
        raise ValueError(f"`parameters` cannot be set for a result with its own `{name}`")
    return _own(getattr(result, name), is_ok(result))


@jax.jit
def _own(value: Array, ok: Array) -> Score:
    return Score(value, jnp.full_like(value, np.nan), ok & jnp.isfinite(value))


@jax.jit
def _penalised(fitted: _Fitted, parameters: Array, by_count: Array) -> Score:
    residuals, weights, count = fitted.parts()
    sides, live = residuals.size // len(weights), weights != 0
    # What is left of an exact fit is rounding, which must not decide between two of them.
    floor = row_errors(4 * float(np.finfo(residuals.dtype).eps) * fitted.y, weights, None)
    squares = jnp.maximum(
        jnp.sum(weights * row_errors(residuals, weights, None)), jnp.sum(weights * floor)
    )
    variance = jnp.maximum(squares * safe_reciprocal(sides * count), np.finfo(squares.dtype).tiny)
    deviance = count * (jnp.log(2 * np.pi * variance) + 1)
    if fitted.weights is not None and fitted.weights.dtype.kind == "f":
        deviance -= jnp.sum(jnp.log(jnp.where(live, weights, 1)))
    value = sides * (deviance + parameters * jnp.where(by_count, jnp.log(count), 2))
    value = jnp.where(parameters < count - 0.5, value, np.inf)
    return _own(value, fitted.ok)

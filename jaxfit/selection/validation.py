"""Cross-validation. A fold is a set of weights, so all folds run in one `vmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.validation import ArrayLike
from jaxfit.losses import Loss, as_loss
from jaxfit.selection.fitting import (
    Fit,
    Predict,
    Score,
    Task,
    check_predictions,
    is_ok,
    mean_score,
    row_errors,
)


def k_fold(key: Array, rows: int, *, folds: int = 5) -> Array:
    """Shape `(folds, rows)`: which rows each fold holds out, at random and evenly.

    >>> import jax, jaxfit as jf
    >>> print(jf.selection.k_fold(jax.random.key(0), 7, folds=3).sum(1))
    [3 2 2]
    """
    rows = validation.as_size("rows", rows, low=2)
    return _deal(jax.random.permutation(validation.as_key(key), rows), folds)


def hold_out(key: Array, rows: int, *, fraction: float = 0.25) -> Array:
    """Shape `(1, rows)`: a single fold that holds out this `fraction` of the rows, at random.

    >>> import jax, jaxfit as jf
    >>> print(jf.selection.hold_out(jax.random.key(0), 20).sum())
    5
    """
    rows = validation.as_size("rows", rows, low=2)
    share = validation.as_option("fraction", fraction, np.dtype(np.float32), high=1, ends="()")
    held = jnp.clip(jnp.round(share * rows), 1, rows - 1)
    return jax.random.permutation(validation.as_key(key), rows)[None] < held


def _deal(order: Any, folds: int) -> Any:
    folds = validation.as_size("folds", folds, low=2)
    if folds > len(order):
        raise ValueError(f"`folds` must be at most the number of rows, {len(order)}, not {folds}")
    _check_folds(folds, len(order))
    return order % folds == np.arange(folds)[:, None]


def _check_folds(folds: int, rows: int) -> None:
    check_predictions("`folds`", folds, rows, "Use fewer, or `leave_one_out`, which fits once.")


@functools.lru_cache(maxsize=8)
def _shuffled(rows: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(rows)


def _as_folds(folds: Any, rows: int) -> Any:
    array = validation.as_array("folds", folds)
    if array.ndim == 0:
        return _deal(_shuffled(rows), folds)
    if array.dtype == bool and array.ndim <= 2 and array.shape[-1] == rows and array.size:
        return array.reshape(-1, rows)
    if array.shape == (rows,) and validation.is_concrete(array):
        labels = np.asarray(array)
        groups = np.unique(labels)
        _check_folds(len(groups), rows)
        return labels == groups[:, None]
    raise ValueError(
        f"`folds` must be a number, {rows} concrete group labels, or booleans of shape "
        f"(folds, {rows}), not {array.dtype}{list(array.shape)}"
    )


def cross_validate(
    fit: Fit,
    x: Any,
    y: ArrayLike,
    *,
    folds: int | ArrayLike = 5,
    weights: ArrayLike | None = None,
    predict: Predict | None = None,
    loss: Loss | None = None,
) -> Score:
    """The mean squared error at rows that were held out of `fit(x, y, weights=...)`.

    >>> import jaxfit as jf
    >>> mean = lambda x, y, weights: (weights * y).sum()[None] / weights.sum()
    >>> print(f"{jf.selection.cross_validate(mean, [[1], [1], [1]], [0, 0, 3], folds=3).value:.2f}")
    4.50

    Args:
        fit: Any function that takes `weights`.
        x: The first argument of `fit`.
        y: The second: shape `(n,)` or `(n, k)`.
        folds: A number, for a fixed shuffle into that many; a group label for each row; or
            booleans `(folds, n)` that are true at held-out rows, as from `k_fold` and `hold_out`.
        weights: Shape `(n,)`: for the fits, and for the mean.
        predict: `predict(result, x)`. By default `result.value(x)` if that is a function, and
            otherwise `x @ result.value`, plus the result's `intercept` if it has one.
        loss: One of `jf.losses`, in place of the squared error.

    Returns:
        A `Score`, differentiable in whatever `fit` captures.
    """
    task = Task.of(fit, x, y, weights, predict)
    held = _as_folds(folds, len(task.y))
    given = np.ones(len(task.y), np.int32) if task.weights is None else task.weights
    loss = None if loss is None else as_loss(loss, task.dtype)

    def one_fold(out: Array) -> tuple[Array, Array]:
        result, predictions = task.solve(task.y, _without(given, out))
        return _errors(task.targets, predictions, given, out, loss), jnp.asarray(is_ok(result))

    return _pool(*task.each(one_fold, held), held, given)


@jax.jit
def _without(weights: Array, held: Array) -> Array:
    return jnp.where(held, 0, weights)


@jax.jit
def _errors(y: Array, predictions: Array, weights: Array, held: Array, loss: Loss | None) -> Array:
    return row_errors(y - predictions, jnp.where(held, weights, 0), loss)


@jax.jit
def _pool(errors: Array, ok: Array, held: Array, weights: Array) -> Score:
    tested = jnp.where(held, weights, 0).ravel()
    count = validation.count_rows(tested, len(tested), errors.dtype)
    return mean_score(errors.ravel(), tested.astype(errors.dtype), count, jnp.all(ok))

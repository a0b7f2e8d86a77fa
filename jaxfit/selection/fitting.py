"""What every criterion needs of a user's fit function: to call it, and to score its predictions."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, register_serialization
from jaxfit.losses import Loss

Fit = Callable[..., Any]
Predict = Callable[[Any, Any], Array]

# The copies of the data that one `vmap` may hold, in elements.
_ELEMENTS = 1 << 24
# The predictions that are kept, over all folds or trials.
_MOST_PREDICTIONS = 1 << 30


@register_serialization
class Score(PyTreeNode):
    """How well a model did; lower is better.

    Attributes:
        value: The criterion.
        stderr: Its standard error, or NaN where it has none.
        ok: Whether every fit behind it was `ok`, and the criterion is finite.
    """

    value: Array
    stderr: Array
    ok: Array


@dataclasses.dataclass(frozen=True)
class Task:
    """A fit function and its data. Host arrays stay on the host, where solvers can check them."""

    fit: Fit
    predict: Predict
    x: Any
    y: Any
    weights: Any
    dtype: np.dtype

    @classmethod
    def of(cls, fit: Fit, x: Any, y: Any, weights: Any, predict: Predict | None) -> "Task":
        check_callable("fit", fit)
        dtype = validation.infer_float_dtype(x, y)
        x, y = (
            validation.map_arrays(lambda leaf: validation.as_array("x", leaf), x),
            validation.as_array("y", y),
        )
        if y.ndim == 0 or len(y) == 0:
            raise ValueError(f"`y` must have a row for each observation, not shape {y.shape}")
        weights = validation.as_weights(weights, dtype, [(len(y),)])
        return cls(fit, as_predict(predict), x, y, weights, dtype)

    @property
    def targets(self) -> Any:
        return validation.as_floats("y", self.y, self.dtype)

    def solve(self, y: Any, weights: Any) -> tuple[Any, Array]:
        """The result of a fit, and its predictions at every row."""
        result = self.call(y, weights)
        return result, self.predictions(result)

    def call(self, y: Any, weights: Any) -> Any:
        return self.fit(self.x, y) if weights is None else self.fit(self.x, y, weights=weights)

    def predictions(self, result: Any) -> Array:
        predictions = self.predict(result, self.x)
        if jnp.shape(predictions) != self.y.shape:
            raise ValueError(
                f"`predict` must return y's shape {self.y.shape}, not {jnp.shape(predictions)}"
            )
        return predictions

    def each(self, fun: Callable[[Any], PyTree], items: Any) -> PyTree:
        """`vmap(fun)(items)` in pieces, for a `fun` that copies the data."""
        copy = sum(leaf.size for leaf in jax.tree.leaves((self.x, self.y)))
        return in_pieces(fun, items, _ELEMENTS // copy)


def in_pieces(fun: Callable[[Any], PyTree], items: Any, size: int) -> PyTree:
    """`vmap(fun)(items)`, `size` at a time. Unlike `lax.map` it reuses compilations."""
    size = max(size, 1)
    if len(items) <= size:
        return jax.vmap(fun)(items)
    if len(items) > 16 * size:
        return jax.lax.map(fun, items, batch_size=size)
    pieces = [jax.vmap(fun)(items[start : start + size]) for start in range(0, len(items), size)]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *pieces)


def check_predictions(what: str, count: int, rows: int, advice: str) -> None:
    """Refuse `count` fits whose predictions would not fit in memory together."""
    if count * rows > _MOST_PREDICTIONS:
        raise ValueError(
            f"{count:,} {what} of {rows:,} rows make {count * rows:,} predictions, above the "
            f"limit of {_MOST_PREDICTIONS:,}. {advice}"
        )


def check_callable(name: str, fun: Any) -> None:
    if not callable(fun):
        raise TypeError(f"`{name}` must be a function, not {type(fun).__name__}")


def as_predict(predict: Predict | None) -> Predict:
    """The option `predict`, checked."""
    if predict is None:
        return _predict
    check_callable("predict", predict)
    return predict


def value_of(result: Any) -> Any:
    """A fit function may return a `Result` or just its value."""
    return getattr(result, "value", result)


def is_ok(result: Any) -> Any:
    return getattr(result, "ok", True)


def _predict(result: Any, x: Any) -> Array:
    value = value_of(result)
    if callable(value):
        return value(x)
    if not (hasattr(value, "shape") and np.ndim(x) == 2 and value.shape[:1] == x.shape[1:]):
        raise ValueError(
            "the fit's value is neither a function nor one number for each column of x, so pass "
            "`predict=lambda result, x: ...`"
        )
    return _affine(
        validation.as_floats("x", x, value.dtype), value, getattr(result, "intercept", 0)
    )


@jax.jit
def _affine(x: Array, value: Array, intercept: Array) -> Array:
    # A dead row's NaN must not reach the gradient of `value`, so it is put back afterwards.
    finite = jnp.isfinite(x)
    product = jnp.matmul(jnp.where(finite, x, 0), value, precision="highest") + intercept
    return jnp.where(jnp.all(finite, 1), product.T, np.nan).T


def row_errors(residuals: Array, weights: Array, loss: Loss | None) -> Array:
    """Each row's squared length, or its `loss`; zero in dead rows, whatever they hold."""
    entries = jnp.where(weights[:, None] != 0, residuals.reshape(len(weights), -1), 0)
    squares = jnp.sum(entries * entries, 1)
    if loss is None:
        return squares
    return loss.scale**loss.degree * loss.profile(squares / loss.scale**2)


def mean_score(errors: Array, weights: Array, count: Array, ok: Array) -> Score:
    """The weighted mean of `count` errors."""
    shares = weights / jnp.sum(weights)
    mean = jnp.sum(shares * errors)
    variance = jax.lax.stop_gradient(jnp.sum(shares * jnp.square(errors - mean)))
    return Score(mean, jnp.sqrt(variance / (count - 1)), ok & jnp.isfinite(mean))

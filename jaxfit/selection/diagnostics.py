"""What a penalty buys: bias against variance, and the data term against the penalty."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, register_serialization
from jaxfit._core.result import Result
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.selection.fitting import (
    Fit,
    Predict,
    as_predict,
    check_callable,
    check_predictions,
    in_pieces,
    is_ok,
)

_ELEMENTS = 1 << 24


@register_serialization
class BiasVariance(PyTreeNode):
    """The outcome of `bias_variance`. The numbers are means over the test points.

    Attributes:
        error: The mean squared distance from the truth: `squared_bias` + `variance`.
        mean: The mean prediction at each test point.
        trials: How many fits were `ok`. The others are left out.
    """

    squared_bias: Array
    variance: Array
    error: Array
    mean: Array
    trials: Array


def bias_variance(
    key: Array,
    fit: Fit,
    sample: Callable[[Array], tuple[Any, Any]],
    x: Any,
    truth: ArrayLike,
    *,
    trials: int = 200,
    predict: Predict | None = None,
) -> BiasVariance:
    """Split the error of `fit(*sample(key))` at the points `x` into squared bias and variance.

    >>> import jax, numpy as np, jaxfit as jf
    >>> A = np.ones((4, 1))
    >>> sample = lambda key: (A, 2 + jax.random.normal(key, (4,)))
    >>> halved = lambda A, b: jf.linear.ridge(A, b, strength=4)
    >>> key = jax.random.key(0)
    >>> split = jf.selection.bias_variance(key, halved, sample, [[1]], [2], trials=4000)
    >>> print(f"{split.squared_bias:.1f} {split.variance:.2f}")
    1.0 0.06

    Args:
        key: A PRNG key.
        fit: Any function of a data set.
        sample: Draws a data set from a key.
        x: The test points.
        truth: The noise-free values there.
        trials: The number of data sets.
        predict: As in `cross_validate`.
    """
    check_callable("fit", fit)
    check_callable("sample", sample)
    predict = as_predict(predict)
    key, trials = validation.as_key(key), validation.as_size("trials", trials, low=2)
    x = validation.map_arrays(lambda leaf: validation.as_array("x", leaf), x)
    truth = validation.as_floats("truth", truth, validation.infer_float_dtype(x, truth))
    # A key is two numbers, so even one test point counts as more.
    check_predictions("`trials`", trials, max(truth.size, 2), "Use fewer, or fewer test points.")
    keys = jax.random.split(key, trials)

    def trial(key: Array) -> tuple[Array, Array]:
        result = fit(*sample(key))
        return predict(result, x), jnp.asarray(is_ok(result))

    size = sum(leaf.size for leaf in jax.tree.leaves((jax.eval_shape(sample, keys[0]), x)))
    predictions, ok = in_pieces(trial, keys, _ELEMENTS // size)
    if predictions.shape[1:] != np.shape(truth):
        raise ValueError(f"`truth` must have shape {predictions.shape[1:]}, not {np.shape(truth)}")
    return _decompose(predictions, ok, truth)


@jax.jit
def _decompose(predictions: Array, ok: Array, truth: Array) -> BiasVariance:
    counted = jnp.expand_dims(ok, range(1, predictions.ndim))
    errors = jnp.where(counted, predictions - truth, 0)
    bias = jnp.mean(errors, 0, where=counted)
    squared_bias, variance = jnp.mean(bias * bias), jnp.mean(jnp.var(errors, 0, where=counted))
    trials = jnp.sum(ok, dtype=np.int32)
    return BiasVariance(squared_bias, variance, squared_bias + variance, truth + bias, trials)


@register_serialization
class TradeOff(PyTreeNode):
    """The outcome of `trade_off`, with an entry for each strength.

    Attributes:
        data: The data term.
        penalty: The penalty, before it is multiplied by the strength.
        fits: The results, as a batch.
        corner: The index at which the curve bends most, on logarithmic axes.
    """

    strengths: Array
    data: Array
    penalty: Array
    fits: PyTree
    corner: Array


def trade_off(fit: Callable[[Array], Result], strengths: ArrayLike) -> TradeOff:
    """The data term against the penalty, for any `fit(strength)` of data + strength · penalty.

    At a minimum the penalty is the cost's derivative in the strength, so it need not be named.

    >>> import jaxfit as jf
    >>> curve = jf.selection.trade_off(lambda s: jf.linear.lasso([[1]], [3], strength=s), [1, 2])
    >>> print(curve.data.round(3), curve.penalty.round(3))
    [0.5 2. ] [2. 1.]
    """
    check_callable("fit", fit)
    values = validation.as_floats("strengths", strengths, validation.infer_float_dtype(strengths))
    if values.ndim != 1 or len(values) == 0:
        raise ValueError(f"`strengths` must have shape (k,), not {values.shape}")

    def cost(strength: Array) -> tuple[Array, Result]:
        result = fit(strength)
        return result.cost, result

    def point(strength: Array) -> tuple[Array, Array, Result]:
        return jax.jvp(cost, (strength,), (jnp.ones_like(strength),), has_aux=True)

    return _curve(values, *in_pieces(point, values, 64))


@jax.jit
def _curve(strengths: Array, costs: Array, penalty: Array, fits: Result) -> TradeOff:
    penalty = jnp.where(jnp.isnan(costs), np.nan, penalty)
    data = jnp.maximum(costs - strengths.astype(costs.dtype) * penalty, 0)
    order = jnp.argsort(strengths)
    points = jax.lax.stop_gradient(jnp.log(jnp.stack([data, penalty])[:, order]))
    before, after = points[:, 1:-1] - points[:, :-2], points[:, 2:] - points[:, 1:-1]
    # The curvature of the circle through three points, except where they crowd within rounding.
    sides = jnp.linalg.norm(jnp.stack([before, after, before + after]), axis=1)
    bend = (before[0] * after[1] - before[1] * after[0]) * safe_reciprocal(jnp.prod(sides, 0))
    clear = jnp.isfinite(bend) & (jnp.min(sides, 0) > float(np.finfo(data.dtype).eps) ** 0.3)
    bends = jnp.pad(jnp.where(clear, bend, -np.inf), (1, 1), constant_values=-np.inf)
    corner = order[jnp.argmax(bends[: len(order)])].astype(np.int32)
    return TradeOff(strengths, data, penalty, fits, corner)

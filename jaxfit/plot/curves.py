"""A fitted curve, with its band and its residuals."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxfit._core.result import Result
from jaxfit._core.validation import ArrayLike
from jaxfit.plot.canvas import Axes, axes, host, matplotlib, positive, single

_SAMPLES = 256


def fit(
    x: ArrayLike,
    y: ArrayLike,
    result: Result,
    model: Callable[..., Any] | None = None,
    *,
    sigma: ArrayLike | None = None,
    band: float | None = 2.0,
    label: str | None = None,
    color: Any = None,
    ax: Axes | None = None,
    residual_ax: Axes | None = None,
) -> Axes:
    """Draw the data, the fitted curve and its band of uncertainty.

    The band is that of the curve, not of a new observation: `covariance`, carried through the
    model's derivatives. A result with no finite `covariance` has none.

    >>> import jaxfit as jf
    >>> x, y = [0, 1, 2, 3], [1, 6, 17, 34]
    >>> ax = jf.plot.fit(x, y, jf.linear.polynomial(x, y, degree=2))

    Args:
        x: `(n,)`.
        y: `(n,)`.
        result: From `curve_fit`; or one whose value is a function, as from `polynomial` and `rbf`.
        model: As it was given to `curve_fit`.
        sigma: Error bars: a number, or `(n,)`.
        band: The band's half-width in standard errors, or None for no band.
        label: The curve's name in the legend.
        color: The curve's; by default the next one.
        ax: Where to draw. By default a new figure, with the residuals underneath.
        residual_ax: Where to draw the residuals, if `ax` is given.
    """
    xs, ys, errors = _data(x, y, sigma)
    width = None if band is None else positive("band", band)
    seen = xs[np.isfinite(xs)]
    grid = np.linspace(seen.min(), seen.max(), _SAMPLES)
    curve = _predict(result, model, grid)
    if ax is None and residual_ax is None:
        _, (ax, residual_ax) = matplotlib("pyplot").subplots(
            2, sharex=True, height_ratios=(3, 1), layout="constrained"
        )
    ax = axes(ax)
    ax.errorbar(xs, ys, errors, fmt=".", color="0.3", elinewidth=0.6, zorder=1.5)
    [line] = ax.plot(grid, curve, color=color, label=label)
    covariance = getattr(result, "covariance", None)
    if width and model and covariance is not None and np.isfinite(covariance).all():
        flat, restore = ravel_pytree(result.value)
        slopes = np.asarray(jax.jacfwd(lambda p: _call(model, grid, restore(p)))(flat), float)
        variance = np.einsum("ip,pq,iq->i", slopes, np.asarray(covariance, float), slopes)
        half = width * np.sqrt(np.maximum(variance, 0))
        ax.fill_between(grid, curve - half, curve + half, color=line.get_color(), alpha=0.25, lw=0)
    if label is not None:
        ax.legend()
    if residual_ax is not None:
        residuals(xs, ys, result, model, sigma=sigma, color=line.get_color(), ax=residual_ax)
    return ax


def residuals(
    x: ArrayLike,
    y: ArrayLike,
    result: Result,
    model: Callable[..., Any] | None = None,
    *,
    sigma: ArrayLike | None = None,
    color: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw y less the fitted curve, over `sigma` if that is given. The arguments are `fit`'s.

    >>> import jaxfit as jf
    >>> x, y = [0, 1, 2, 3], [1, 6, 17, 34]
    >>> ax = jf.plot.residuals(x, y, jf.linear.polynomial(x, y, degree=2))
    """
    xs, ys, errors = _data(x, y, sigma)
    left = ys - _predict(result, model, xs)
    ax = axes(ax)
    ax.axhline(0, color="0.6", lw=0.8)
    ax.plot(xs, left if errors is None else left / errors, ".", color=color)
    ax.set_ylabel("residual" if errors is None else "residual / σ")
    return ax


def _data(x: Any, y: Any, sigma: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    xs = host("x", x, ("n",))
    if not np.isfinite(xs).any():
        raise ValueError("`x` has no finite entry")
    errors = None if sigma is None else host("sigma", sigma, (), xs.shape)
    return xs, host("y", y, xs.shape), errors


def _call(model: Callable[..., Any], x: np.ndarray, value: Any) -> Any:
    at = jnp.asarray(x, jax.tree.leaves(value)[0].dtype)
    if isinstance(value, Mapping):
        return jnp.broadcast_to(model(at, **value), x.shape)
    is_sequence = isinstance(value, (list, tuple)) or getattr(value, "ndim", 0) > 0
    return jnp.broadcast_to(model(at, *value) if is_sequence else model(at, value), x.shape)


def _predict(result: Result, model: Callable[..., Any] | None, x: np.ndarray) -> np.ndarray:
    value = single("result", result).value
    if model is not None:
        return np.asarray(_call(model, x, value), float)
    if not callable(value):
        raise TypeError("pass the `model` that was fitted: this result's value is not a function")
    return host("result.value(x)", value(x), x.shape)

"""Sample positions that may lie far from zero, such as timestamps and map coordinates.

A position travels as a sum of floats, so nothing is rounded until an origin has been subtracted.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, register_serialization
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.implicit_diff import call_with_gradient_mask
from jaxfit.linear.design import Design

# Three float32 numbers hold any float64 exactly.
_PARTS = 3


def split(name: str, value: Any, dtype: np.dtype) -> Any:
    """`value` as arrays of `dtype` that sum to it, along a new first axis: one if that is exact."""
    array = validation.as_array(name, value)
    parts = [validation.as_floats(name, array, dtype)]
    exact = array.dtype.itemsize < dtype.itemsize + (array.dtype.kind not in "iu")
    if exact or not validation.is_concrete(array):
        return parts[0][None]
    rest = np.asarray(array, np.float64)
    with np.errstate(invalid="ignore"):
        while len(parts) < _PARTS:
            rest = rest - np.asarray(parts[-1])
            parts.append(np.where(np.isfinite(rest), rest, 0).astype(dtype))
    return np.stack(parts if parts[1].any() else parts[:1])


class Samples(PyTreeNode):
    """Positions `(parts, n, d)`, values `(n,)` or `(n, k)`, and weights."""

    parts: Array
    values: Array
    weights: Array | None

    def from_origin(self) -> tuple[Design, Array]:
        """The samples as seen from a live one, and that origin `(3, d)`."""
        first = 0 if self.weights is None else jnp.argmax(self.weights != 0)
        origin = lax.stop_gradient(self.parts[:, first])
        origin = jnp.pad(origin, ((0, _PARTS - len(origin)), (0, 0)))
        return Design(relative(self.parts, origin), self.values, self.weights), origin


def as_samples(names: tuple[str, str], x: Any, y: Any, weights: Any) -> Samples:
    """Check and cast positions `(n,)`, `(n, d)` or `(n, 1, d)`, and their values."""
    dtype = validation.infer_float_dtype(x, y)
    points, values = validation.as_array(names[0], x), validation.as_array(names[1], y)
    points, values = (a[:, 0] if a.ndim == 3 and a.shape[1] == 1 else a for a in (points, values))
    if points.ndim not in (1, 2) or points.size == 0:
        raise ValueError(f"`{names[0]}` must have shape (n,) or (n, d), not {points.shape}")
    count = len(points)
    if values.ndim not in (1, 2) or len(values) != count or values.size == 0:
        raise ValueError(
            f"`{names[1]}` must have shape ({count},) or ({count}, k), a row for each point, "
            f"not {values.shape}"
        )
    weights = validation.as_weights(weights, dtype, [(count,)])
    parts = split(names[0], points.reshape(count, -1), dtype)
    return Samples(parts, validation.as_data(names[1], values, dtype, weights, row_axis=0), weights)


def as_queries(name: str, value: Any, origin: Array, *, flat: bool) -> Any:
    """Where to evaluate a fit, as parts `(parts, ..., d)`. If `flat`, every number is a point."""
    if origin.ndim != 2:
        raise ValueError(
            "this is a batch of fits; evaluate it with `jax.vmap(lambda f: f(x))(fits.value)`"
        )
    points, dimension = validation.as_array(name, value), origin.shape[1]
    if flat:
        points = points[..., None]
    if points.shape[-1:] != (dimension,):
        raise ValueError(f"`{name}` must have shape (..., {dimension}), not {points.shape}")
    return split(name, points, origin.dtype)


def at_queries(evaluate: Callable[[Any, Array], Array], fit: Any, parts: Array) -> Array:
    """`evaluate(fit, points)`, from `(m, d)` to `(m, k)`, at queries seen from `fit.origin`.

    A fit that failed, or a query that is not finite, gives NaN and adds nothing to a gradient.
    """

    def masked(given: tuple[Any, Array]) -> Array:
        fit, parts = given
        points = relative(parts, fit.origin).reshape(-1, parts.shape[-1])
        finite = jnp.all(jnp.isfinite(points), 1, keepdims=True)
        return jnp.where(finite, evaluate(fit, jnp.where(finite, points, 0)), np.nan)

    return call_with_gradient_mask(jnp.isfinite(fit.origin[0, 0]), masked, (fit, parts))


def relative(parts: Array, origin: Array) -> Array:
    """Positions less the origin."""
    offsets = [(parts[k] if k < len(parts) else 0) - origin[k] for k in range(_PARTS)]
    return offsets[0] + offsets[1] + offsets[2]


@register_serialization
class Box(NamedTuple):
    """The centre of some points, and half of their extent along each axis."""

    center: Array
    radius: Array

    @classmethod
    def around(cls, coordinates: Array, live: Array) -> "Box":
        """The box around the `live` ones of `coordinates`, shape `(d, n)`."""
        low = jnp.min(jnp.where(live, coordinates, np.inf), 1)
        high = jnp.max(jnp.where(live, coordinates, -np.inf), 1)
        return cls(0.5 * low + 0.5 * high, 0.5 * high - 0.5 * low)

    def normalise(self, coordinates: Array) -> Array:
        """Coordinates `(d, n)` in which the box is [-1, 1], or 0 along an axis where it is flat."""
        return (coordinates - self.center[:, None]) * safe_reciprocal(self.radius)[:, None]

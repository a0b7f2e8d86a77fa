"""Finite differences, correlation and medians on a grid.

Axes are counted from the end, so arrays may have leading channel axes.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import materialize_result


def pad_axis(x: Array, axis: int, before: int, after: int) -> Array:
    """Return `x` padded with zeros along `axis`."""
    margins = [(0, 0, 0)] * x.ndim
    margins[axis] = before, after, 0
    return lax.pad(x, np.zeros((), x.dtype), margins)


def shift_array(x: Array, offset: Sequence[int]) -> Array:
    """Return x[p + `offset`] at each p over the last axes, or zero where that is out of bounds."""
    if not any(offset):
        return x
    offsets_and_sizes = list(zip([0] * (x.ndim - len(offset)) + list(offset), x.shape, strict=True))
    if any(abs(k) >= size for k, size in offsets_and_sizes):
        return jnp.zeros_like(x)
    overlap = lax.slice(
        x,
        [max(k, 0) for k, _ in offsets_and_sizes],
        [size + min(k, 0) for k, size in offsets_and_sizes],
    )
    return lax.pad(
        overlap, np.zeros((), x.dtype), [(max(-k, 0), max(k, 0), 0) for k, _ in offsets_and_sizes]
    )


def make_axis_offset(axis: int, distance: int = 1) -> tuple[int, ...]:
    """Return the offset of `distance` along the negative `axis`."""
    return distance, *[0] * (-1 - axis)


def compute_forward_difference(x: Array, axis: int, skip: int = 0) -> Array:
    """Return x[p + 1] - x[p] along `axis`. The last `skip` + 1 elements are zero."""
    count = x.shape[axis] - 1 - skip
    if count <= 0:
        return x * 0
    next_x, current_x = (lax.slice_in_dim(x, k, k + count, axis=x.ndim + axis) for k in (1, 0))
    return pad_axis(next_x - current_x, axis, 0, 1 + skip)


def compute_gradient(x: Array, ndim: int = 2) -> tuple[Array, ...]:
    """Return the forward differences along each of the last `ndim` axes."""
    return tuple(compute_forward_difference(x, axis) for axis in range(-ndim, 0))


def compute_divergence(field: Sequence[Array]) -> Array:
    """Return the negative adjoint of `compute_gradient`, for a `field` that is zero at the end."""
    parts = [
        x - shift_array(x, make_axis_offset(axis, -1)) for axis, x in enumerate(field, -len(field))
    ]
    return sum(parts[1:], parts[0])


def get_shifted_views(x: Array, axis: int, radius: int) -> list[Array]:
    """Return `x` shifted along `axis` by each offset within ±`radius`, with edge padding."""
    size, axis = x.shape[axis], axis % x.ndim
    first, last = (lax.slice_in_dim(x, k, k + 1, axis=axis) for k in (0, size - 1))
    borders = [jnp.repeat(border, radius, axis) for border in (first, last)]
    padded = materialize_result(lambda: jnp.concatenate([borders[0], x, borders[1]], axis))
    return [lax.slice_in_dim(padded, k, k + size, axis=axis) for k in range(2 * radius + 1)]


def correlate_axis(x: Array, axis: int, taps: Sequence[float]) -> Array:
    """Return Σ taps[k] · x[p + k - center] along `axis`, with edge padding."""
    views = get_shifted_views(x, axis, len(taps) // 2)
    parts = [tap * part for tap, part in zip(taps, views, strict=True)]
    return sum(parts[1:], parts[0])


def compute_central_derivative(x: Array, axis: int) -> Array:
    """Return the five-point central difference along `axis`."""
    previous_2, previous_x, _, next_x, next_2 = get_shifted_views(x, axis, 2)
    return (8 * (next_x - previous_x) - (next_2 - previous_2)) / 12


def compute_median(*values: Array) -> Array:
    """Return the elementwise median of three or five arrays."""
    if len(values) == 5:  # The minimum and maximum of four values cannot be the median.
        a, b, c, d, e = values
        low = jnp.maximum(jnp.minimum(a, b), jnp.minimum(c, d))
        return compute_median(low, jnp.minimum(jnp.maximum(a, b), jnp.maximum(c, d)), e)
    a, b, c = values
    return jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))


def compute_weighted_median(values: Sequence[Array], weights: Sequence[Array]) -> Array:
    """Return the elementwise lower weighted median of a few arrays."""
    half_weight, median = sum(weights) / 2, jnp.full_like(values[0], np.inf)
    for value in values:
        cumulative_weight = sum(
            jnp.where(x <= value, w, 0) for x, w in zip(values, weights, strict=True)
        )
        median = jnp.where((cumulative_weight >= half_weight) & (value < median), value, median)
    return median

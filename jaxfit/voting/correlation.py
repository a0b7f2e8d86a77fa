"""Sliding a patch of its own over each of many windows. Arrays are `(..., y, x, window)`.

XLA's grouped convolution is twenty times slower on a CPU, and JAX's transpose of the shifted
products forty times. So derivatives go through a primitive whose transposes are correlations too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.custom_primitive import define_primitive, is_symbolic_zero
from jaxfit._backend.fusion import materialize_result
from jaxfit._tracing.sharding import is_sharded


@jax.custom_jvp
def correlate(windows: Array, patches: Array) -> Array:
    """Σ patch · window, for each place at which the patch lies inside the window."""
    return _slide(windows, patches)


def box_sums(windows: Array, size: int) -> Array:
    """`correlate` with square patches of ones."""
    for shape in ((size, 1), (1, size)):
        windows = correlate(windows, jnp.ones((*windows.shape[:-3], *shape, 1), windows.dtype))
    return windows


def _result_shape(windows: Any, patches: Any) -> tuple[int, ...]:
    (*leading, height, width, count), (rows, columns) = windows.shape, patches.shape[-3:-1]
    return *leading, height - rows + 1, width - columns + 1, count


def _slide(windows: Array, patches: Array) -> Array:
    shape, (rows, columns) = _result_shape(windows, patches), patches.shape[-3:-1]
    height, width = shape[-3:-1]

    def products(windows: Array, patches: Array) -> Array:
        terms = (
            patches[..., i : i + 1, j : j + 1, :] * windows[..., i : i + height, j : j + width, :]
            for i in range(patches.shape[-3])
            for j in range(columns)
        )
        return functools.reduce(jnp.add, terms)

    def add_row(k: Array, total: Array) -> Array:
        def cut(array: Array, size: int) -> Array:
            axis = array.ndim - 3
            return lax.dynamic_slice_in_dim(array, k, size, axis, allow_negative_indices=False)

        # Stored first, since a slice at a traced place stops the products from vectorising.
        return total + products(
            *materialize_result(lambda: (cut(windows, height), cut(patches, 1)))
        )

    if min(rows, columns) == 1:
        return materialize_result(lambda: products(windows, patches))
    return run_fori_loop(rows, add_row, jnp.zeros_like(windows[..., :height, :width, :]))


def _bilinear(windows: Array, patches: Array) -> Array:
    return (_slide if is_sharded([windows, patches]) else _bind_correlate)(windows, patches)


def _differentiate(primals: Any, tangents: Any) -> tuple[Array, Array]:
    pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
    terms = (_bilinear(*pair) for pair in pairs if not any(map(is_symbolic_zero, pair)))
    return correlate(*primals), functools.reduce(jnp.add, terms)


def _transpose(sums: Any, windows: Any, patches: Any) -> tuple[Any, Any]:
    if patches is None:
        return None, correlate(windows, sums)
    margins = [(0, 0)] * (sums.ndim - 3) + [(n - 1, n - 1) for n in (*patches.shape[-3:-1], 1)]
    return correlate(
        *materialize_result(lambda: (jnp.pad(sums, margins), jnp.flip(patches, (-3, -2))))
    ), None


def _batch(arrays: Any, axes: Any) -> tuple[Array, int]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    leading = (
        lax.broadcast(x, (size,)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    )
    return _bilinear(*leading), 0


_bind_correlate = define_primitive(
    "jaxfit_correlate",
    _slide,
    infer_type=lambda windows, patches: windows.update(shape=_result_shape(windows, patches)),
    jvp_rule=_differentiate,
    transpose_rule=_transpose,
    batching_rule=_batch,
)
correlate.defjvp(_differentiate, symbolic_zeros=True)

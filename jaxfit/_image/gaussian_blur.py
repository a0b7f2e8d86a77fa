"""Separable Gaussian blur whose standard deviation is traced and differentiable."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.custom_primitive import define_primitive, instantiate_zeros
from jaxfit._backend.fusion import run_unfused_call
from jaxfit._tracing.sharding import is_sharded

# The kernel is truncated at a radius of at least this many standard deviations.
_TRUNCATION_SIGMAS = 4
_TAP_PAIRS_PER_PASS = 12

# The partial sum, the radius that it covers, and the padded images shifted by ± that radius.
_PassState = tuple[Array, Array, Array, Array]


def apply_gaussian_blur(images: Array, sigma: Array) -> Array:
    """Return Σ exp(-distance² / 2σ²) · value over the last two axes, with zero padding."""
    return _blur_axis(-1, 0, _blur_axis(-2, 0, images, sigma), sigma)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _blur_axis(axis: int, order: int, images: Array, sigma: Array) -> Array:
    """Return the derivative of `order`, with respect to `sigma`, of the blur along `axis`."""
    sigma = lax.stop_gradient(sigma)

    def convolve(_: Any, values: Array) -> Array:
        return _convolve_axis(values, sigma, axis=axis, order=order)

    # A loop with a traced trip count has no transpose. This declares that the blur is symmetric.
    return lax.custom_linear_solve(lambda x: x, images, convolve, symmetric=True)


@_blur_axis.defjvp
def _compute_blur_jvp(axis: int, order: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    sigma_term = _blur_axis(axis, order + 1, *primals) * tangents[1]
    image_term = _blur_tangent(axis, order, tangents[0], primals[1])
    return _blur_axis(axis, order, *primals), image_term + sigma_term


def _blur_tangent(axis: int, order: int, images: Array, sigma: Array) -> Array:
    """Apply `_blur_axis` as a primitive.

    Reverse mode discards the `custom_jvp` rule of a function that is applied to a tangent, and with
    it the second derivatives with respect to `sigma`.
    """
    if is_sharded([images, sigma]):
        return _blur_axis(axis, order, images, sigma)
    return _bind_blur(images, sigma, axis=axis, order=order)


def _differentiate_blur(primals: Any, tangents: Any, *, axis: int, order: int) -> tuple[Any, Any]:
    return _compute_blur_jvp(axis, order, primals, tuple(map(instantiate_zeros, tangents)))


def _transpose_blur(cotangent: Array, _: None, sigma: Array, *, axis: int, order: int) -> Any:
    return _blur_tangent(axis, order, cotangent, sigma), None


def _batch_blur(operands: Any, batch_axes: Any, *, axis: int, order: int) -> tuple[Array, int]:
    if is_sharded(operands):
        return jax.vmap(functools.partial(_blur_axis, axis, order), tuple(batch_axes))(*operands), 0
    blur, (images, sigma) = functools.partial(_blur_tangent, axis, order), operands
    if batch_axes[0] is None:
        return lax.map(functools.partial(blur, images), sigma), 0
    images = jnp.moveaxis(images, batch_axes[0], 0)
    if batch_axes[1] is None:
        return blur(images, sigma), 0
    return lax.map(lambda element: blur(*element), (images, sigma)), 0


def _compute_taps(order: int, distances: Array, sigma: Array) -> Array:
    if order == 0:
        return jnp.exp(-0.5 * jnp.square(distances / sigma))
    compute_lower_order = functools.partial(_compute_taps, order - 1, distances)
    return jax.jvp(compute_lower_order, (sigma,), (jnp.ones_like(sigma),))[1]


def _convolve_axis(images: Array, sigma: Array, *, axis: int, order: int) -> Array:
    size, axis = images.shape[axis], axis % images.ndim
    pair_count = min(_TAP_PAIRS_PER_PASS, size)
    margins = [(0, 0)] * images.ndim
    margins[axis] = pair_count, pair_count

    def add_taps(total: Array, radius: Any, backward: Array, forward: Array) -> Array:
        """Add the taps after `radius`, by which the padded `backward` and `forward` are shifted."""
        distances = (radius + 1 + np.arange(pair_count)).astype(sigma.dtype)
        weights = _compute_taps(order, distances, sigma)

        def get_view(padded: Array, offset: int) -> Array:
            start = pair_count + offset
            return lax.slice_in_dim(padded, start, start + size, axis=axis)

        def sum_taps(weights: Array, backward: Array, forward: Array) -> Array:
            offsets = range(1, pair_count + 1)
            pairs = (get_view(backward, -k) + get_view(forward, k) for k in offsets)
            return sum((w * pair for w, pair in zip(weights, pairs, strict=True)), total)

        return run_unfused_call(sum_taps, weights, backward, forward)

    def run_pass(state: _PassState) -> _PassState:
        total, radius, backward, forward = state
        backward, forward = (
            lax.pad(x, np.zeros((), x.dtype), [(sign * low, -sign * low, 0) for low, _ in margins])
            for x, sign in ((backward, 1), (forward, -1))
        )
        return add_taps(total, radius, backward, forward), radius + pair_count, backward, forward

    padded = jnp.pad(images, margins)
    total = add_taps(images * (order == 0), 0, padded, padded)
    cutoff = jnp.minimum(_TRUNCATION_SIGMAS * sigma, size - 1)
    state = total, jnp.asarray(pair_count, np.int32), padded, padded
    return run_while_loop(lambda state: state[1].astype(sigma.dtype) < cutoff, run_pass, state)[0]


_bind_blur = define_primitive(
    "jaxfit_blur",
    _convolve_axis,
    infer_type=lambda images, _sigma, **_: images,
    jvp_rule=_differentiate_blur,
    transpose_rule=_transpose_blur,
    batching_rule=_batch_blur,
)

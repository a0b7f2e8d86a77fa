"""Validation of images and pixel weights, and the intensity range of images."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core import validation
from jaxfit._solver.implicit_diff import attach_jvp, stop_gradient_unless

# The weights of red, green and blue in luma (ITU-R BT.601).
LUMA_WEIGHTS = 0.299, 0.587, 0.114


def as_image(name: str, image: Any, dtype: np.dtype) -> Any:
    """Return `image` as floats of shape `(H, W, C)`."""
    array = validation.as_floats(name, image, dtype)
    if array.ndim not in (2, 3) or array.size == 0:
        raise ValueError(f"`{name}` must have shape (H, W) or (H, W, C), not {array.shape}")
    return array if array.ndim == 3 else array[..., None]


def compute_intensity_range(*images: Array) -> Array:
    """Return the maximum minus the minimum of `images`, or 1 if that is zero or not finite."""

    def compute_range(images: tuple[Array, ...]) -> Array:
        low, high = (
            jnp.stack([reduce(image) for image in images]) for reduce in (jnp.min, jnp.max)
        )
        return jnp.max(high) - jnp.min(low)

    detached = compute_range(lax.stop_gradient(images))
    is_valid = jnp.isfinite(detached) & (detached > 0)
    return jnp.where(
        is_valid, attach_jvp(detached, compute_range, stop_gradient_unless(is_valid, images)), 1
    )


def as_pixel_weights(weights: Any, dtype: np.dtype, shape: tuple[int, ...]) -> Any:
    """Return one float weight per pixel, or None if `weights` is None."""
    weights = validation.as_weights(weights, dtype, [shape])
    return None if weights is None else validation.cast_array(weights, dtype)

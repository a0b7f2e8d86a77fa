"""Gaussian pyramids (Burt and Adelson, 1983), and hole filling by push-pull interpolation."""

import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.fusion import materialize_result
from jaxfit._image.filters import correlate_axis, get_shifted_views, pad_axis


def downsample_image(images: Array) -> Array:
    """Apply a binomial blur and keep every other pixel. Pixel p of the result is at 2p."""
    for axis in (-2, -1):
        blurred = correlate_axis(images, axis, [tap / 16 for tap in (1, 4, 6, 4, 1)])
        images = lax.slice_in_dim(blurred, 0, None, 2, images.ndim + axis)
    return images


def upsample_image(images: Array, shape: tuple[int, ...]) -> Array:
    """Interpolate bilinearly onto the grid of `shape` that `downsample_image` was applied to."""
    for axis in (-1, -2):
        _, current, following = get_shifted_views(images, axis, 1)
        images = _interleave(current, (current + following) / 2, axis, shape[axis])
    return images


def _interleave(even: Array, odd: Array, axis: int, size: int) -> Array:
    """Interleave `even` and `odd` along `axis`, and return the first `size` elements."""
    shape = list(even.shape)
    shape[axis] *= 2
    interleaved = materialize_result(lambda: jnp.stack([even, odd], axis)).reshape(shape)
    return lax.slice_in_dim(interleaved, 0, size, axis=even.ndim + axis)


def build_pyramid(images: Array, downsample_count: int) -> list[Array]:
    """Return `images` and `downsample_count` successively coarser levels, finest first."""
    levels = [images]
    for _ in range(downsample_count):
        levels.append(downsample_image(levels[-1]))
    return levels


def fill_holes(image_chw: Array, is_known: Array) -> Array:
    """Replace each unknown pixel with the mean of the known pixels in its smallest nonempty block.

    `image_chw` has shape `(C, *grid)`. Blocks are aligned, and their sides are powers of two.
    """
    axes = range(1, image_chw.ndim)

    def sum_blocks(array: Array) -> Array:
        for axis in axes:
            even = pad_axis(array, axis, 0, array.shape[axis] % 2)
            array = lax.add(*(lax.slice_in_dim(even, k, None, 2, axis) for k in (0, 1)))
        return array

    def fill_level(sums: Array, counts: Array) -> Array:
        means = sums / jnp.maximum(counts, 1)
        if counts.size == 1:
            return means
        coarse = fill_level(sum_blocks(sums), sum_blocks(counts))
        for axis in axes:
            coarse = lax.slice_in_dim(coarse.repeat(2, axis), 0, sums.shape[axis], axis=axis)
        return jnp.where(counts > 0, means, coarse)

    return fill_level(jnp.where(is_known, image_chw, 0), is_known[None].astype(image_chw.dtype))

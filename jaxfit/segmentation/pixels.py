"""What the segmentations share: intensities from 0 to 1, and edges that are cheap to cut."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core.result import Status
from jaxfit._image.gaussian_blur import apply_gaussian_blur
from jaxfit._image.validation import compute_intensity_range
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.iteration import RUNNING
from jaxfit._solver.result_builder import select_status
from jaxfit.mixture.blocks import combine
from jaxfit.mixture.gaussian import Gaussians
from jaxfit.mrf.edges import grid_offsets

# One level of an 8-bit image: no colour model is sharper than this share of the range.
LEVEL = 1 / 255


class Normalised(NamedTuple):
    """Images `(..., C, H, W)` that span 0 to 1, and are zero if the input is unusable."""

    planes: Array
    low: Array
    span: Array
    status: Array

    @classmethod
    def of(cls, images: Array, *settings: Array) -> "Normalised":
        """From `(..., H, W, C)`, and traced options that must not be negative."""
        options = jnp.stack(settings)
        status = select_status(
            (~(jnp.all(jnp.isfinite(images)) & jnp.all(jnp.isfinite(options))), Status.NONFINITE),
            (jnp.any(options < 0), Status.INVALID),
            default=RUNNING,
        )
        planes = jnp.moveaxis(jnp.where(status == RUNNING, images, 0), -1, -3)
        low, span = jnp.min(planes), compute_intensity_range(planes)
        return cls((planes - low) / span, low, span, status)


def in_units(mixture: Gaussians, origin: Array, unit: Array) -> Gaussians:
    """The mixture of `origin` + `unit` · x."""
    unit = jnp.broadcast_to(unit, mixture.means.shape[-1:])
    covariances = mixture.covariances * unit * unit[:, None]
    return mixture.replace(means=origin + unit * mixture.means, covariances=covariances)


def contrast_weights(planes: Array, connectivity: int = 4) -> tuple[Array, ...]:
    """exp(-‖difference‖² / twice its mean) / length for each edge (Boykov and Jolly, 2001)."""
    offsets, (height, width) = grid_offsets(2, diagonals=connectivity == 8), planes.shape[1:]

    def ends(down: int, across: int) -> Array:
        rows = slice(max(down, 0), height + min(down, 0))
        return planes[:, rows, max(across, 0) : width + min(across, 0)]

    squares = [combine(jnp.add, jnp.square(ends(y, x) - ends(-y, -x))) for y, x in offsets]
    mean = sum(map(jnp.sum, squares)) / max(sum(square.size for square in squares), 1)
    rate = 0.5 * safe_reciprocal(mean)
    pairs = zip(squares, offsets, strict=True)
    return tuple(jnp.exp(-rate * square) / math.hypot(*offset) for square, offset in pairs)


def local_mean(planes: Array, sigma: Array, weights: Array) -> tuple[Array, Array]:
    """The Gaussian mean of `(C, H, W)` around each pixel, and how much of `weights` it saw."""
    blurred = apply_gaussian_blur(jnp.concatenate([planes * weights, weights[None]]), sigma)
    return blurred[:-1] / jnp.maximum(blurred[-1], np.finfo(planes.dtype).eps), blurred[-1]


def grid_points(shape: tuple[int, ...], dtype: np.dtype) -> list[Array]:
    """x and y at each pixel."""
    return [lax.broadcasted_iota(dtype, shape, axis) for axis in (1, 0)]

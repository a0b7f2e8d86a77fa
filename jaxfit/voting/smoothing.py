"""From an image as users hold it to blurred planes, in ranges of its intensity."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.fusion import materialize_result, run_unfused_call
from jaxfit._backend.indexing import gather_rows
from jaxfit._backend.reductions import compute_extremum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode
from jaxfit._image.gaussian_blur import apply_gaussian_blur
from jaxfit._image.validation import as_image
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.implicit_diff import attach_jvp
from jaxfit.voting.bands import by_bands, rows_from
from jaxfit.voting.bitmaps import BITS, word_rows
from jaxfit.voting.limits import check_image

# Blurred planes reach this many pixels past the image, for the stencils that follow.
MARGIN = 2
# The kernel reaches this many deviations, to the nearest pixel, in groups of 2 _TAPS + 1 taps.
_REACH, _TAPS = 4, 4
# A blur this slight changes nothing, and the weights of a slighter one underflow in the margin.
_SLIGHTEST = 0.2
# Up to this many values, passes over a whole image on every core beat bands on one.
_MOST_AT_ONCE = 1 << 20


def as_pixels(name: str, image: Any, dtype: np.dtype) -> Any:
    """`image` as `(H, W, C)`. Short integers stay so, since they are read four times as fast."""
    array = validation.as_array(name, image)
    check_image(name, array.shape)
    if array.dtype.kind in "biu" and array.dtype.itemsize <= 2:
        dtype = np.dtype(np.uint8 if array.dtype == bool else array.dtype.name)
    return as_image(name, array, dtype)


class Range(NamedTuple):
    """From the darkest value to the brightest, or 1 if they are equal or not all are `finite`."""

    unit: Array
    finite: Array

    @classmethod
    def of(cls, dtype: np.dtype, *images: Array) -> "Range":
        held = lax.stop_gradient(images)
        low, high = (
            functools.reduce(
                pick, (compute_extremum(pick, image.ravel()).astype(dtype) for image in held)
            )
            for pick in (jnp.minimum, jnp.maximum)
        )
        finite = jnp.isfinite(high - low)
        return cls(jnp.where(finite & (high > low), high - low, 1), finite)


class Blur(PyTreeNode):
    """`scale` times the Gaussian-weighted mean of the pixels that an image has, less its first.

    Its planes are `(C, height + 2 MARGIN, W + 2 MARGIN)`. A `scale` of zero blanks them, whatever
    the image holds.

    Attributes:
        down, across: What makes the weights of each row, and of each column, sum to one.
    """

    image: Array
    sigma: Array
    scale: Array
    down: Array
    across: Array

    @classmethod
    def of(cls, image: Array, sigma: Any, scale: Array) -> "Blur":
        sigma = jnp.maximum(jnp.asarray(sigma, scale.dtype), _SLIGHTEST)

        def normaliser(size: int, room: int) -> Array:
            def inside(shift: Any) -> Array:
                places = lax.iota(np.int32, room + 2 * (MARGIN + _TAPS)) + shift - (MARGIN + _TAPS)
                return ((places >= 0) & (places < size)).astype(scale.dtype)

            mass = _convolved(inside, lax.stop_gradient(sigma), size, 0)
            return safe_reciprocal(
                jnp.where(lax.iota(np.int32, len(mass)) < size + 2 * MARGIN, mass, 0)
            )

        height, width, _ = image.shape
        room = BITS * (word_rows(height) + 1)  # the margin takes a band of its own
        down, across = materialize_result(
            lambda: (normaliser(height, room), normaliser(width, width))
        )
        return cls(image, sigma, scale, down, across)

    @property
    def height(self) -> int:
        """The image's, rounded up to whole bands."""
        return BITS * word_rows(len(self.image))

    def planes(self) -> Array:
        """All the planes, differentiable in the image, `sigma` and `scale`."""

        def band(first: Any, size: int, blur: Blur) -> list[Array]:
            return list(blur.rows(first, size))

        held, size = lax.stop_gradient(self), self.height + 2 * MARGIN
        if self.image.size > _MOST_AT_ONCE:
            planes = jnp.stack([part[:size] for part in by_bands(band, self.height + BITS, held)])
        else:
            planes = materialize_result(lambda: held.rows(0, size))
        return attach_jvp(planes, lambda blur: blur._differentiable(), self)

    def rows(self, first: Any, size: int) -> Array:
        """`size` rows of the planes, with no gradient."""
        height, width, _ = self.image.shape
        reach = MARGIN + _TAPS

        def pixels(shift: Any) -> Array:
            rows = first + shift - reach + lax.iota(np.int32, size + 2 * _TAPS)
            inside = jnp.clip(rows, 0, height - 1)
            scale = jnp.where(rows == inside, self.scale, 0)[:, None]
            return self._scaled(gather_rows(self.image, inside), scale)

        def columns(shift: Any) -> Array:
            if isinstance(shift, int):
                return _widened(tall, reach)
            room = width + 3 * reach
            framed = materialize_result(lambda: _widened(tall, room))
            return lax.dynamic_slice_in_dim(framed, room - reach + shift, width + 2 * reach, 2)

        tall = _convolved(pixels, self.sigma, height, 1, rows_from(self.down, first, size)[:, None])
        return _convolved(columns, self.sigma, width, 2, self.across)

    def _scaled(self, pixels: Array, scale: Array) -> Array:
        planes, corner = (
            jnp.moveaxis(part, -1, 0).astype(scale.dtype) for part in (pixels, self.image[:1, :1])
        )
        return jnp.where(scale != 0, planes - corner, 0) * scale

    def _differentiable(self) -> Array:
        """The same planes, without the loop over taps, which has no derivative in reverse."""

        def normaliser(size: int) -> Array:
            distances = lax.iota(self.sigma.dtype, 2 * (size + MARGIN)) - (size + MARGIN)
            weights = jnp.exp(-0.5 * jnp.square(distances / self.sigma))
            # Summed from the tail inwards, the weights in the margin do not cancel.
            running = jnp.cumsum(weights)
            mass = running[size:] - running[:-size]
            return 1 / jnp.concatenate([mass[:-MARGIN], mass[:MARGIN][::-1]])

        height, width, _ = self.image.shape
        margins = (0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)
        planes = run_unfused_call(lambda: jnp.pad(self._scaled(self.image, self.scale), margins))
        means = (
            apply_gaussian_blur(planes, self.sigma)
            * normaliser(height)[:, None]
            * normaliser(width)
        )
        return jnp.pad(means, [(0, 0), (0, self.height - height), (0, 0)])


def _convolved(
    window: Callable[[Any], Array], sigma: Array, size: int, axis: int, factor: Any = 1
) -> Array:
    """Sums under `factor` times a Gaussian, along an axis of `size` values.

    `window(shift)` gives the values, with _TAPS more at each end, from `shift` further on.
    """
    group = 2 * _TAPS + 1

    def sums(shift: Any, *earlier: Array) -> Array:
        distances = (lax.iota(np.int32, group) + shift - _TAPS).astype(sigma.dtype) / sigma
        taps, values = (
            materialize_result(lambda: jnp.exp(-0.5 * distances**2)),
            materialize_result(lambda: window(shift)),
        )
        length = values.shape[axis] - 2 * _TAPS

        def weighted() -> Array:
            terms = (
                taps[k] * lax.slice_in_dim(values, k, k + length, axis=axis) for k in range(group)
            )
            return sum(earlier, factor * functools.reduce(jnp.add, terms))

        return materialize_result(weighted)

    def further(state: tuple[Array, Array]) -> tuple[Array, Array]:
        shift, total = state
        return jnp.where(shift > 0, -shift, group - shift), sums(shift, total)

    def is_reached(state: tuple[Array, Array]) -> Array:
        nearest = abs(state[0]) - _TAPS
        return (nearest.astype(sigma.dtype) <= _REACH * sigma + 0.5) & (nearest < size + MARGIN)

    return run_while_loop(is_reached, further, (jnp.asarray(group, np.int32), sums(0)))[1]


def _widened(planes: Array, room: int) -> Array:
    """With zeros either side. Unlike `pad`, this copies whole rows."""
    zeros = jnp.zeros_like(planes, shape=(*planes.shape[:2], room))
    return jnp.concatenate([zeros, planes, zeros], 2)

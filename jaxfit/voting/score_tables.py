"""Per-point tables of scores over displacements: making them, and fitting a Gaussian to a peak."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.indexing import gather_rows
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit.voting.correlation import box_sums, correlate
from jaxfit.voting.kernels import look_up
from jaxfit.voting.smoothing import MARGIN, Blur

# By default patches tile the image, thinned to about this many.
_MOST_POINTS = 1024
# A slight blur makes the sum of squares nearly quadratic over one pixel.
_BLUR = 0.8


def spread_points(shape: tuple[int, ...], patch: int, reach: int) -> np.ndarray:
    """The centres of patches that do not overlap, and stay inside the image when displaced."""
    margin = patch // 2 + reach
    room = [size - 2 * margin for size in shape[:2]]
    if min(room) < 1:
        raise ValueError(
            f"frames of {shape[:2]} pixels are too small: `patch` and `max_shift` need "
            f"{2 * margin + 1} a side"
        )
    gap = max(patch, math.ceil(math.sqrt(math.prod(room) / _MOST_POINTS)))
    ys, xs = (margin + np.arange((size - 1) % gap // 2, size, gap) for size in room)
    return np.stack(np.meshgrid(xs, ys), -1).reshape(-1, 2)


def mismatches(
    frames: tuple[Array, Array], scale: Array, points: Array, patch: int, reach: int
) -> Array:
    """The variance of the difference between each patch and the displaced one, as (y, x, point).

    `frames` are `(H, W, C)`, and are multiplied by `scale`. Past their borders the nearest pixel
    stands in.
    """
    height, width, _ = frames[0].shape

    def around(frame: Array, half: int) -> Array:
        planes = Blur.of(frame, _BLUR, scale).planes()
        steps = np.arange(-half, half + 1, dtype=np.int32)[:, None]
        x, y = (jnp.clip(points[:, k] + steps, 0, n - 1) for k, n in enumerate((width, height)))
        index = materialize_result(lambda: (y[:, None] + MARGIN) * planes.shape[2] + x + MARGIN)
        return jnp.stack([look_up(plane.ravel(), index) for plane in planes])

    return _variances(around(frames[0], patch // 2), around(frames[1], patch // 2 + reach))


def _variances(patches: Array, windows: Array) -> Array:
    """For each place of a patch in its window, both `(C, y, x, point)`: var(window - patch).

    Only the covariance costs a product for each pixel of each place.
    """
    size, middle = patches.shape[1], windows.shape[1] // 2
    # Centred, the terms are no larger than the contrast, and so do not cancel.
    origin = lax.stop_gradient(windows[:, middle, middle])[:, None, None]
    windows = materialize_result(lambda: windows - origin)
    patches = materialize_result(lambda: patches - box_sums(patches, size) / size**2)
    squares = box_sums(windows * windows, size) + box_sums(patches * patches, size)
    spread = squares - 2 * correlate(windows, patches) - box_sums(windows, size) ** 2 / size**2
    return spread.mean(0) / size**2


class Gaussian(NamedTuple):
    """exp(h · d - ½ dᵀ P d) over displacements d, with P = [[xx, xy], [xy, yy]]."""

    xx: Array
    xy: Array
    yy: Array
    hx: Array
    hy: Array

    @classmethod
    def fitted(cls, scores: Array, x: Array, y: Array) -> "Gaussian":
        """The one whose logarithm fits the 3 × 3 scores around a cell, for each (y, x, point)."""
        height, width, count = scores.shape
        x, y = jnp.clip(x, 1, width - 2), jnp.clip(y, 1, height - 2)
        steps = np.arange(-1, 2, dtype=np.int32)[:, None]
        index = ((y + steps[:, None]) * width + x + steps) * count + lax.iota(np.int32, count)
        s = gather_rows(scores.ravel(), index)
        # Averaging across each difference keeps the null direction of an oblique ridge.
        across, down = (s[0] + 4 * s[1] + s[2]) / 6, (s[:, 0] + 4 * s[:, 1] + s[:, 2]) / 6
        xx, yy = (2 * line[1] - line[0] - line[2] for line in (across, down))
        xy = (s[0, 2] + s[2, 0] - s[0, 0] - s[2, 2]) / 4
        lift = jnp.maximum(-cls(xx, xy, yy, xx, xx).curvatures()[0], 0)
        xx, yy, x, y = xx + lift, yy + lift, x.astype(s.dtype), y.astype(s.dtype)
        gx, gy = ((line[2] - line[0]) / 2 for line in (across, down))
        return cls(xx, xy, yy, gx + xx * x + xy * y, gy + xy * x + yy * y)

    def curvatures(self) -> tuple[Array, Array]:
        """The eigenvalues of P, rising."""
        gap = safe_sqrt((self.xx - self.yy) ** 2 / 4 + self.xy**2)
        return (self.xx + self.yy) / 2 - gap, (self.xx + self.yy) / 2 + gap

    def fused(self, weights: Array) -> "Gaussian":
        """The product over the points, each to the power of its weight."""
        return Gaussian(*(jnp.sum(weights * part) for part in self))

    def mean(self, x: Array, y: Array) -> Array:
        """The peak as (x, y). Along a direction left free it stays at the `x` and `y` given."""
        scale = safe_reciprocal(self.xx + self.yy)
        xx, xy, yy, hx, hy = (part * scale for part in self)
        gx, gy = hx - xx * x - xy * y, hy - xy * x - yy * y
        xx, yy = xx + 1e-4, yy + 1e-4
        step = jnp.stack([yy * gx - xy * gy, xx * gy - xy * gx]) / (xx * yy - xy * xy)
        return jnp.stack([x, y]) + step

"""Edges of an image: `canny`, and a plain threshold on the gradient."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional, run_fori_loop
from jaxfit._backend.fusion import fuse_kernel, materialize_result, run_unfused_call
from jaxfit._backend.indexing import gather_rows
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode
from jaxfit._core.result import Result, Status
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import attach_jvp
from jaxfit._solver.result_builder import select_status
from jaxfit.voting import bitmaps, peaks
from jaxfit.voting.bands import by_bands, needs_bands
from jaxfit.voting.points import Chunk
from jaxfit.voting.smoothing import MARGIN, Blur, Range, as_pixels

# By default a strong edge is as steep as a sharp step of this share of the range of intensities,
_STRONG_STEP = 0.12
# and this many deviations above the noise. A weak edge reaches this share of that.
_STRONG_DEVIATIONS = 5.0
_WEAK = 0.5
# The variance that the difference stencil adds to the blur's.
_STENCIL = 0.4
# Slopes this close count as equal, so that rounding does not choose between two pixels.
_TIE = 1 + 1e-3
# Near a diagonal either axis will do for thinning, or curves would break where the axis changes.
_DIAGONAL = 1.2
_NOISE_SAMPLES = 24


class EdgeResult(Result):
    """An edge map. `jf.voting.lines` takes it whole, and `np.asarray` gives its `value`.

    Attributes:
        gradient: Of the blurred image, as `(2, H, W)`, in intensity per pixel along x and then y.
        offsets: `(H, W)`: how far along the gradient from an edge pixel's centre its edge lies.
        count: The number of edge pixels.
    """

    gradient: Array
    offsets: Array
    count: Array

    @property
    def directions(self) -> Array:
        """The angle of the gradient from the x axis towards the y axis, in [-π, π]."""
        return jnp.arctan2(self.gradient[..., 1, :, :], self.gradient[..., 0, :, :])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.value, dtype, copy=copy)


def canny(
    image: Any, *, sigma: float = 1.0, low: float | None = None, high: float | None = None
) -> EdgeResult:
    """Thin edges: ridges of the gradient's length above `low`, connected to one above `high`.

    `value` is a boolean `(H, W)` map. In a colour image each pixel uses its steepest channel.

    >>> import numpy as np, jaxfit as jf
    >>> edges = jf.voting.canny(np.tile(np.arange(32) >= 20, (32, 1)))
    >>> print(edges.count, np.flatnonzero(edges.value[5]), f"{edges.offsets[5, 19]:.1f}")
    32 [19] 0.5

    Args:
        image: `(H, W)` or `(H, W, C)`.
        sigma: The deviation of the Gaussian blur, in pixels.
        low: In intensity per pixel; half of `high` by default.
        high: By default twice `low` if that is given. Otherwise the slope of a step of 12% of the
            image's range, or five deviations of the gradient's noise if that is more.
    """
    return _canny(*checked(image, sigma, low, high))


def gradient_threshold(
    image: Any, *, threshold: float | None = None, sigma: float = 1.0
) -> EdgeResult:
    """Every pixel whose gradient is longer than `threshold`, with no thinning and no linking.

    `threshold` is in intensity per pixel, with the default of `canny`'s `high`.

    >>> import numpy as np, jaxfit as jf
    >>> edges = jf.voting.gradient_threshold(np.tile(np.arange(32) >= 20, (32, 1)))
    >>> print(np.flatnonzero(edges.value[5]))
    [18 19 20 21]
    """
    image, detector = checked(image, sigma, None, None)
    if threshold is not None:
        detector = detector.replace(
            high=validation.as_option("threshold", threshold, detector.dtype)
        )
    return _threshold(image, detector)


class Detector(PyTreeNode):
    """The options of `canny`."""

    sigma: Array
    low: Array | None
    high: Array | None

    @property
    def dtype(self) -> np.dtype:
        """The working precision, which an image of integers does not show."""
        return self.sigma.dtype


def checked(image: Any, sigma: Any, low: Any, high: Any, *others: Any) -> tuple[Any, Detector]:
    """An image as `(H, W, C)` and the options for its edges. `others` have a say in the dtype."""
    dtype = validation.infer_float_dtype(image, *others)
    image = as_pixels("image", image, dtype)
    low, high = (
        None if value is None else validation.as_option(name, value, dtype)
        for name, value in (("low", low), ("high", high))
    )
    if isinstance(low, np.ndarray) and isinstance(high, np.ndarray) and low > high:
        raise ValueError(f"`low` must not exceed `high`, but {low} > {high}")
    return image, Detector(validation.as_option("sigma", sigma, dtype, ends="()"), low, high)


class Slopes(PyTreeNode):
    """A blurred image and the thresholds on its gradient, all in ranges of intensity.

    Attributes:
        smooth: The planes of `blur`. Marking a large image's pixels does without them.
    """

    blur: Blur
    smooth: Array
    low: Array
    high: Array
    unit: Array
    status: Array

    @classmethod
    def of(cls, image: Array, detector: Detector) -> "Slopes":
        """A failed image is blank."""
        sigma, scale, *fields = materialize_result(lambda: _levels(image, detector))
        blur = Blur.of(image, sigma, scale)
        return cls(blur, blur.planes(), *fields)

    @property
    def height(self) -> int:
        return len(self.blur.image)

    def marked(self, mark: Callable[[Array, Array, Array], PyTree]) -> PyTree:
        """`mark(planes, high, low)`, which treats every 32 rows alike and has no gradient."""

        def band(first: Any, size: int, blur: Blur, *levels: Array) -> PyTree:
            return mark(blur.rows(first, size + 2 * MARGIN), *levels)

        held = lax.stop_gradient(self)
        if needs_bands(held.blur.image):
            return by_bands(band, held.blur.height, held.blur, held.high, held.low)
        return mark(held.smooth, held.high, held.low)

    @fuse_kernel
    def edges(self) -> tuple[Array, Array]:
        """The packed map of the ridges that hysteresis keeps, and the sweeps that it took."""
        return bitmaps.flood(*(bitmaps.cropped(part, self.height) for part in self.marked(_ridges)))

    @property
    def planes(self) -> Array:
        """The image's own rows of `smooth`, with their margin."""
        return self.smooth[:, : self.height + 2 * MARGIN]

    def gradient(self) -> tuple[Array, Array]:
        """Along x and along y, each `(H, W)`."""
        return _inner_gradient(self.planes)

    def offsets(self, edges: Array) -> Array:
        """How far along its gradient the edge lies from each of the `edges`; zero elsewhere."""
        lengths = materialize_result(lambda: _tagged(*_steepest_gradient(self.planes), safe_sqrt))

        def offsets() -> Array:
            (x, y), (here, left, right, above, below) = self.gradient(), _neighbours(lengths)
            across, _ = _crests(lengths, _TIE)
            shift = peaks.vertex(
                jnp.where(across, left, above), here, jnp.where(across, right, below)
            )
            return jnp.where(edges, shift * jnp.where(across, x, y) * safe_reciprocal(here), 0)

        return materialize_result(offsets)


def _levels(image: Array, detector: Detector) -> tuple[Array, ...]:
    """The blur's deviation and scale, and the `low`, `high`, `unit` and `status` of `Slopes`."""
    valid = detector.sigma > 0
    for threshold in (detector.low, detector.high):
        valid &= True if threshold is None else threshold >= 0
    if detector.low is not None and detector.high is not None:
        valid &= detector.low <= detector.high
    unit, finite = Range.of(detector.dtype, image)
    status = select_status((~valid, Status.INVALID), (~finite, Status.NONFINITE), default=0)
    sigma, scale = jnp.where(valid, detector.sigma, 1), jnp.where(valid & finite, 1 / unit, 0)
    if detector.high is not None:
        high = detector.high / unit
    elif detector.low is not None:
        high = detector.low / unit / _WEAK
    else:
        high = _default_high(*lax.stop_gradient((image, scale, sigma)))
    low = _WEAK * high if detector.low is None else detector.low / unit
    return sigma, scale, low, high, unit, status


def _steepest_gradient(smooth: Array) -> tuple[Array, Array]:
    """Scharr's differences, whose direction hardly depends on that of the grid."""

    def of_plane(plane: Array) -> tuple[Array, Array]:
        falling, rising = plane[2:, 2:] - plane[:-2, :-2], plane[:-2, 2:] - plane[2:, :-2]
        across, down = plane[1:-1, 2:] - plane[1:-1, :-2], plane[2:, 1:-1] - plane[:-2, 1:-1]
        return (
            3 / 32 * (falling + rising) + 10 / 32 * across,
            3 / 32 * (falling - rising) + 10 / 32 * down,
        )

    (x, y), *others = (of_plane(smooth[k]) for k in range(len(smooth)))
    for other_x, other_y in others:
        steeper = other_x**2 + other_y**2 > _TIE * (x**2 + y**2)
        x, y = jnp.where(steeper, other_x, x), jnp.where(steeper, other_y, y)
    return x, y


def _inner_gradient(planes: Array) -> tuple[Array, Array]:
    """At the pixels within the margin."""
    return _steepest_gradient(planes[:, 1:-1, 1:-1])


def _tagged(x: Array, y: Array, measure: Callable[[Array], Array]) -> Array:
    """`measure(x² + y²)`, whose last two bits say whether the gradient runs along x and along y.

    Thinning then reads this one plane, and not the gradient as well.
    """
    xx, yy = x * x, y * y
    tags = (_DIAGONAL**2 * xx >= yy) * np.int8(1) | (_DIAGONAL**2 * yy >= xx) * np.int8(2)
    sizes = measure(xx + yy)
    return attach_jvp(
        lax.bitcast_convert_type(_bits(sizes) & ~3 | tags, x.dtype), jnp.positive, sizes
    )


def _bits(values: Array) -> Array:
    return lax.bitcast_convert_type(lax.stop_gradient(values), f"i{values.dtype.itemsize}")


def _neighbours(plane: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Each inner pixel, and those to its left, to its right, above it and below it."""
    return plane[1:-1, 1:-1], plane[1:-1, :-2], plane[1:-1, 2:], plane[:-2, 1:-1], plane[2:, 1:-1]


def _crests(tagged: Array, tie: float) -> tuple[Array, Array]:
    """Where a tagged plane peaks along x, and where along y, by more than a factor of `tie`."""
    here, left, right, above, below = _neighbours(tagged)
    lower, higher, tags = here * (1 / tie), here * tie, _bits(here)
    across = (lower > left) & (higher >= right) & (tags & 1 != 0)
    return across, (lower > above) & (higher >= below) & (tags & 2 != 0)


def _ridges(planes: Array, *levels: Array) -> list[Array]:
    """The packed map of the crests that are steeper than each level."""
    squares = materialize_result(lambda: _tagged(*_steepest_gradient(planes), jnp.positive))
    crests = materialize_result(
        lambda: jnp.where(jnp.logical_or(*_crests(squares, _TIE**2)), squares[1:-1, 1:-1], 0)
    )
    return [bitmaps.pack_above(crests, level * level) for level in levels]


def _slopes_above(planes: Array, level: Array, _low: Array) -> Array:
    return materialize_result(
        lambda: jnp.add(*map(jnp.square, _inner_gradient(planes))) > level * level
    )


def _default_high(image: Array, scale: Array, sigma: Array) -> Array:
    variance = sigma**2 + _STENCIL
    step = _STRONG_STEP * lax.rsqrt(2 * math.pi * variance)
    height, width, _ = image.shape
    if min(height, width) < 2:
        return step
    # A mixed difference is blind to ramps and to edges along the axes; its median, to the rest.
    down, across = (max(1, size // _NOISE_SAMPLES) | 1 for size in (height, width))
    a, b, c, d = (
        lax.slice(
            image, (i, j, 0), (height - 1 + i, width - 1 + j, image.shape[2]), (down, across, 1)
        ).astype(scale.dtype)
        for i, j in np.ndindex(2, 2)
    )
    factor = _STRONG_DEVIATIONS / (2 * 0.6745) / (math.sqrt(8 * math.pi) * variance)
    levels = materialize_result(lambda: abs((a - b) - (c - d)) * scale * factor).ravel()
    return jnp.where(scale > 0, _median_at_least(levels, step), step)


def _median_at_least(values: Array, floor: Array) -> Array:
    """The greater of a positive `floor` and the median, which is found a bit at a time."""

    def is_reached(level: Array) -> Array:
        return compute_sum((values >= level).astype(np.int32)) > len(values) // 2

    def settle_bit(k: Array, level: Array) -> Array:
        raised = lax.bitcast_convert_type(_bits(level) | np.int32(1 << 30) >> k, level.dtype)
        return jnp.where(is_reached(raised), raised, level)

    def median() -> Array:
        return run_fori_loop(31, settle_bit, jnp.zeros((), np.float32)).astype(floor.dtype)

    values = values.astype(np.float32)
    return run_conditional(is_reached(floor.astype(np.float32)), median, floor)


def edge_points(x: Array, y: Array, gx: Array, gy: Array, offsets: Array) -> Chunk:
    """Pixels moved onto their edges, given the gradient and the offset at each."""
    scale = safe_reciprocal(safe_sqrt(gx * gx + gy * gy))
    nx, ny = gx * scale, gy * scale
    x, y = x.astype(nx.dtype) + offsets * nx, y.astype(nx.dtype) + offsets * ny
    return Chunk(x, y, jnp.ones_like(x), nx, ny)


def at(image: Array, x: Array, y: Array) -> Array:
    """`image[y, x]` for pixels that are known to be inside."""
    return gather_rows(image.ravel(), y * image.shape[1] + x)


def _describe(slopes: Slopes, edges: Array, offsets: Array, count: Array, steps: Any) -> EdgeResult:
    is_x = np.array([True, False])[:, None, None]  # unlike `stack`, a choice vectorises
    # As a call of its own, the gradient is dropped from a program that does not use it.
    gradient = run_unfused_call(lambda: slopes.unit * jnp.where(is_x, *slopes.gradient()))
    cost = jnp.zeros((), gradient.dtype)
    return EdgeResult(edges, cost, steps, slopes.status, gradient, offsets, count)


@compile_solver
def _canny(image: Array, detector: Detector) -> EdgeResult:
    slopes = Slopes.of(image, detector)
    words, sweeps = slopes.edges()
    edges = bitmaps.unpack(words, len(image))
    return _describe(slopes, edges, slopes.offsets(edges), bitmaps.count(words), sweeps)


@compile_solver
def _threshold(image: Array, detector: Detector) -> EdgeResult:
    slopes = Slopes.of(image, detector)
    edges = slopes.marked(_slopes_above)[: len(image)]
    count, steps = jnp.sum(edges, dtype=np.int32), jnp.zeros((), np.int32)
    return _describe(slopes, edges, jnp.zeros(edges.shape, detector.dtype), count, steps)

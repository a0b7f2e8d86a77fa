"""An image at every halving, so that a grid of any spacing is read without aliasing."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.reductions import compute_sum, reduce_axis
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._image.filters import pad_axis
from jaxfit._image.pyramid import build_pyramid, upsample_image
from jaxfit._image.resampling import sample_image
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.appearance.model import Frame

# The smallest octave has a side of at least this many pixels.
_SMALLEST = 6


def halvings(height: int, width: int) -> int:
    """How many octaves an image has below itself."""
    return max((min(height, width) // _SMALLEST).bit_length() - 1, 0)


def octave(frame: Frame, placement: Any, most: int) -> Any:
    """The octave whose pixels are nearest in size to the grid's spacing in the image."""
    zero = np.zeros(placement.shape[:-1], np.int32)
    square = (placement[..., 0] ** 2 + placement[..., 1] ** 2) * frame.spacing**2
    return sum(((square > 2 * 4.0**k).astype(np.int32) for k in range(most)), zero)


class Window(NamedTuple):
    """How a level sees the image: fixed when it starts, so that its cost is one smooth function.

    Attributes:
        octave: The one that is read.
        weights: Of the grid's places, at most one: zero off the mask, the image or its live pixels.
    """

    octave: Array
    weights: Array

    @property
    def shares(self) -> Array:
        return self.weights * safe_reciprocal(compute_sum(self.weights))


class Octaves(PyTreeNode):
    """All octaves in one array, one below the other, so that which is read can be traced.

    Attributes:
        planes: `(C, rows, W)`.
        weights: The same for the pixels' weights, or None.
        sizes: Each octave's height and width.
    """

    planes: Array
    weights: Array | None
    sizes: tuple[tuple[int, ...], ...] = static_field()

    @classmethod
    def of(cls, planes: Array, weights: Array | None) -> "Octaves":
        """From `(C, H, W)` planes, and weights `(H, W)` of at most one."""
        count = halvings(*planes.shape[1:])
        if weights is None:
            levels, packed = build_pyramid(planes, count), None
        else:
            both = build_pyramid(jnp.concatenate([planes * weights, weights[None]]), count)
            levels, packed = _filled(both), _pack([level[-1:] for level in both])
        return cls(_pack(levels), packed, tuple(level.shape[1:] for level in levels))

    def read(self, index: Array, x: Array, y: Array, *, cubic: bool = False) -> list[Array]:
        """Each plane of one octave, at points in the pixels of the whole image."""
        return list(sample_image(self.planes, *self._locate(index, x, y), cubic=cubic))

    def window(self, frame: Frame, placement: Array) -> Window:
        """The window of a level that starts here."""
        placement = lax.stop_gradient(placement)
        index = octave(frame, placement, len(self.sizes) - 1)
        (x, y), (height, width) = frame.points.at(placement), self.sizes[0]
        inside = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
        weights = inside.astype(x.dtype)
        if self.weights is not None:
            weights *= sample_image(self.weights, *self._locate(index, x, y))[0]
        # A gradient reads the four corners of a cell.
        corners = (weights[k : k + len(frame.mask)] for k in (0, 1, frame.width, frame.width + 1))
        return Window(
            index, materialize_result(lambda: frame.mask * functools.reduce(jnp.minimum, corners))
        )

    def _locate(self, index: Array, x: Array, y: Array) -> tuple[Array, Array]:
        heights, widths = np.transpose(self.sizes)
        tops = np.cumsum(heights + 2) - heights - 1
        table = np.c_[0.5 ** np.arange(len(tops)), widths - 1, heights - 1, tops].astype(x.dtype)
        chosen = (lax.iota(np.int32, len(table)) == index)[:, None]
        scale, right, bottom, top = reduce_axis(jnp.add, jnp.where(chosen, table, 0), 0)
        return materialize_result(
            lambda: (jnp.clip(x * scale, 0, right), jnp.clip(y * scale, 0, bottom) + top)
        )


def _pack(levels: list[Array]) -> Array:
    """Stack the levels, each with its border repeated, since cubic interpolation looks past it."""
    rows, width = [], levels[0].shape[-1]
    for level in levels:
        if level.shape[-1] < width:
            level = jnp.concatenate([level, level[..., -1:]], -1)
            level = pad_axis(level, -1, 0, width - level.shape[-1])
        rows += [level[:, :1], level, level[:, -1:]]
    return materialize_result(lambda: jnp.concatenate(rows, 1))


def _filled(levels: list[Array]) -> list[Array]:
    """Weighted means from a pyramid of (planes · weights, weights). Holes take coarser values."""
    totals = levels[-1].sum((1, 2), keepdims=True)
    filled: list[Array] = []
    for level in reversed(levels):
        if filled:
            around = upsample_image(filled[0], level.shape[1:])
        else:
            around = totals[:-1] * safe_reciprocal(totals[-1])
        filled.insert(0, jnp.where(level[-1] > 0, level[:-1] * safe_reciprocal(level[-1]), around))
    return filled

"""Resampling over the last two axes, at given points or along a flow field."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.indexing import gather_rows
from jaxfit._tracing.sharding import match_batch_sharding

# Up to this many points use one gather, which compiles faster but runs slower than one per tap.
_MAX_SINGLE_GATHER_POINTS = 4096


def sample_image(images: Array, x: Array, y: Array, *, cubic: bool = False) -> Array:
    """Sample `(..., H, W)` `images` at the points (x, y), by bilinear or Catmull-Rom interpolation.

    Pixel centers are at integer coordinates. A point outside takes the value at the nearest border.
    """
    *channels, height, width = images.shape
    (column, fraction_x), (row, fraction_y) = materialize_result(
        lambda: (_split_coordinate(x, width), _split_coordinate(y, height))
    )
    taps = (-1, 0, 1, 2) if cubic else (0, 1)
    row_offsets = [width * jnp.clip(row + tap, 0, height - 1) for tap in taps]
    columns = [jnp.clip(column + tap, 0, width - 1) for tap in taps]
    flat = match_batch_sharding((row + column)[(0,) * x.ndim], images.reshape(*channels, -1))

    def interpolate_1d(parts: list[Array], t: Array) -> Array:
        if not cubic:
            return parts[0] + t * (parts[1] - parts[0])
        a, b, c, d = parts
        cubic_term = 2 * (a - b) + 3 * (c - b) + c - d + t * (3 * (b - c) + d - a)
        return b + 0.5 * t * (c - a + t * cubic_term)

    def interpolate(channel: Array) -> Array:
        if channel.ndim > 1:
            return jnp.stack([interpolate(part) for part in channel])
        if x.size <= _MAX_SINGLE_GATHER_POINTS:
            rows: Any = gather_rows(channel, jnp.stack(row_offsets)[:, None] + jnp.stack(columns))
        else:
            rows = [
                [gather_rows(channel, row_offset + column) for column in columns]
                for row_offset in row_offsets
            ]
        return interpolate_1d(
            [interpolate_1d(list(row_values), fraction_x) for row_values in rows], fraction_y
        )

    return materialize_result(lambda: interpolate(flat))


def _split_coordinate(position: Array, size: int) -> tuple[Array, Array]:
    """Return the integer and fractional parts of `position`, clamped to [0, `size` - 1]."""
    position = jnp.where(position < 0, 0, jnp.where(position > size - 1, size - 1, position))
    pixel = jnp.clip(position.astype(np.int32), 0, size - 1)
    return pixel, position - pixel.astype(position.dtype)


def _compute_target_coordinates(flow: Array) -> list[Array]:
    return [lax.broadcasted_iota(flow.dtype, flow.shape[1:], 1 - k) + flow[k] for k in range(2)]


def warp_image(images: Array, flow: Array, *, cubic: bool = False) -> Array:
    """Sample `images` at (x + flow[0], y + flow[1]) for each pixel (x, y)."""
    return sample_image(images, *_compute_target_coordinates(flow), cubic=cubic)


def is_inside_frame(flow: Array, extent: Array | None = None) -> Array:
    """Whether `flow` maps each pixel into a frame of `extent` (H, W), by default its own shape."""
    (x, y), (height, width) = (
        _compute_target_coordinates(flow),
        flow.shape[1:] if extent is None else extent,
    )
    return (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)

"""Textures: what is compared between model and image, made from samples on the model's grid.

A texture is a list of channels, each a flattened grid less its last row. It has a mean square of
one, whatever the image's brightness and contrast, or is zero where the image is flat.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfit._image.validation import LUMA_WEIGHTS
from jaxfit.appearance.arrays import average, inverse, namespace, root

KINDS = ("gradient", "grey", "colour")
# The length of a gradient is rounded off within this share of its rms, to keep it smooth.
_ROUNDING = 0.1


def planes(image: Any, kind: str) -> list[Any]:
    """The planes of an `(H, W, C)` image that features of this kind are made from."""
    channels = [image[..., k] for k in range(image.shape[-1])]
    if kind == "colour" or len(channels) == 1:
        return channels
    shares = LUMA_WEIGHTS if len(channels) == 3 else [1 / len(channels)] * len(channels)
    return [sum(share * channel for share, channel in zip(shares, channels, strict=True))]


def depth(kind: str, channels: int) -> int:
    """How many channels a texture has, if it is made from this many planes."""
    return 3 if kind == "gradient" else channels


def texture(samples: Sequence[Any], kind: str, width: int, shares: Any) -> Any:
    """The features of a grid of samples, as one array `(..., depth, n)`.

    `shares` sum to one, and weigh the n places in every mean.
    """
    parts = _gradients(samples[0], width, shares) if kind == "gradient" else None
    return namespace(samples[0]).stack(parts or intensities(samples, shares)[0], -2)


def intensities(samples: Sequence[Any], shares: Any) -> tuple[list[Any], Any, Any]:
    """The normalised samples, and the offset and gain that restore them."""
    cut = [plane[..., : len(shares)] for plane in samples]
    # Measured from a sample, a flat patch is exactly zero.
    origin = cut[0][..., :1]
    level = average(sum(plane - origin for plane in cut), shares) / len(cut)
    parts, gain = _normalised([plane - origin - level for plane in cut], shares)
    return parts, origin + level, gain


def _gradients(samples: Any, width: int, shares: Any) -> list[Any]:
    """Gradients with their length saturated (Cootes and Taylor, 2001), and that length.

    They are taken on the model's grid, so they turn with the object.
    """
    count = len(shares)
    corner = [samples[..., k : k + count] for k in (0, 1, width, width + 1)]
    (falling, rising), _ = _normalised([corner[3] - corner[0], corner[2] - corner[1]], shares)
    square = falling * falling + rising * rising
    length = namespace(square).sqrt(square + _ROUNDING**2)
    typical = average(length, shares)
    damping = 1 / namespace(square).sqrt(square + typical * typical)
    edges = (length - _ROUNDING) * damping
    parts = [falling * damping, rising * damping, 2 * (edges - average(edges, shares))]
    return _unit(parts, shares)[0]


def _normalised(parts: list[Any], shares: Any) -> tuple[list[Any], Any]:
    """`_unit`, for values in any units: nothing is squared before it is scaled."""
    bulk = average(sum(map(abs, parts)), shares)
    factor = inverse(bulk)
    # A place that has no share may hold anything, and must not overflow.
    limit = float(np.finfo(bulk.dtype).max) ** 0.25
    scaled, length = _unit([(part * factor).clip(-limit, limit) for part in parts], shares)
    return scaled, bulk * length


def _unit(parts: list[Any], shares: Any) -> tuple[list[Any], Any]:
    length = root(average(sum(part * part for part in parts), shares))
    factor = inverse(length)
    return [part * factor for part in parts], length

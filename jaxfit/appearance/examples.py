"""The training images, and reading textures from them on the host."""

from typing import Any

import numpy as np

from jaxfit._core import validation
from jaxfit._image.validation import as_image
from jaxfit.appearance import features, octaves
from jaxfit.appearance.model import Frame


class Example:
    """One training image's octaves. It gives what `octaves.Octaves` gives, without compiling."""

    def __init__(self, planes: np.ndarray, finest: int, coarsest: int) -> None:
        """Keep only the octaves that are read: a photograph has far more pixels than those."""
        self.channels, self.last = len(planes), min(coarsest, octaves.halvings(*planes.shape[1:]))
        self.levels = {}
        for index in range(self.last + 1):
            planes = _halve(_halve(planes).mT).mT if index else planes
            if index >= min(finest, self.last):
                self.levels[index] = np.ascontiguousarray(planes)

    def read(self, frame: Frame, index: int, placements: np.ndarray) -> list[np.ndarray]:
        """Each plane of an octave, interpolated bilinearly on the grid at each placement."""
        index = min(int(index), self.last)
        height, width = self.levels[index].shape[1:]
        x, y = frame.points.at(placements)
        x, y = (x * 0.5**index).clip(0, width - 1), (y * 0.5**index).clip(0, height - 1)
        column, row = np.floor(x), np.floor(y)
        across, down = x - column, y - row
        first = row.astype(np.intp) * width + column.astype(np.intp)
        result = []
        for plane in self.levels[index].reshape(-1, height * width):
            # Past the last row or column a neighbour has no weight, so any pixel will do.
            starts = (min(k, len(plane) - 1) for k in (0, 1, width, width + 1))
            a, b, c, d = (plane[k:].take(first, mode="clip") for k in starts)
            top, bottom = a + across * (b - a), c + across * (d - c)
            result.append(top + down * (bottom - top))
        return result


def _halve(planes: np.ndarray) -> np.ndarray:
    """`warp.halve`, along the rows only."""
    padded = np.concatenate([planes[:, :1]] * 2 + [planes] + [planes[:, -1:]] * 2, 1)
    a, b, c, d, e = (padded[:, k : k + planes.shape[1] : 2] for k in range(5))
    return (a + e) * (1 / 16) + (b + d) * (4 / 16) + c * (6 / 16)


def as_planes(name: str, image: Any, kind: str, dtype: np.dtype) -> np.ndarray:
    """One training image as finite planes `(C, H, W)`."""
    pixels = np.asarray(as_pixels(name, image, dtype))
    if not np.isfinite(pixels).all():
        raise ValueError(f"`{name}` holds NaN or infinity")
    return np.stack(features.planes(pixels, kind))


def as_pixels(name: str, image: Any, dtype: np.dtype, weights: Any = None) -> Any:
    """An image `(H, W, C)`, refused if `dtype` would round its contrast away."""
    array = validation.as_array(name, image)
    pixels = as_image(name, array, dtype)
    if isinstance(array, np.ndarray):
        masks = weights is not None and validation.is_concrete(weights)
        live = array[np.asarray(weights) != 0] if masks else array
        validation.check_rounding(name, live.ravel(), dtype)
    return pixels

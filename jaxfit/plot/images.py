"""What is known of each pixel, or of places in an image."""

from typing import Any

import numpy as np

from jaxfit._core import validation
from jaxfit._core.result import Result
from jaxfit._core.validation import ArrayLike
from jaxfit.plot.canvas import (
    MARK,
    Axes,
    axes,
    backdrop,
    colours,
    host,
    host_points,
    matplotlib,
    positive,
    value_of,
)


def flow(
    result: Result | ArrayLike,
    *,
    limit: float | None = None,
    arrows: int = 16,
    ax: Axes | None = None,
) -> Axes:
    """Draw motion, with hue for its direction and saturation for its length.

    Rightwards is red, rest is white, and NaN is black.

    >>> import numpy as np, jaxfit as jf
    >>> ax = jf.plot.flow(np.ones((24, 32, 2)), limit=2)

    Args:
        result: From `optical_flow`, or a flow `(H, W, 2)`.
        limit: The length in pixels that has full colour; by default the 99th percentile. Give it
            to compare pictures.
        arrows: How many to draw along the longer side, or 0. At `limit` they span their spacing.
        ax: Where to draw.
    """
    motion = host("result", value_of("result", result), ("H", "W", 2))
    count = validation.as_size("arrows", arrows, low=0)
    known = np.isfinite(motion).all(-1)
    u, v = np.moveaxis(np.where(known[..., None], motion, 0), -1, 0)
    length = np.hypot(u, v)
    full = positive("limit", limit) if limit is not None else np.percentile(length, 99)
    full = full or length.max() or 1
    hsv = np.stack([np.arctan2(v, u) / (2 * np.pi) % 1, np.minimum(length / full, 1), known], -1)
    ax = axes(ax)
    backdrop(ax, matplotlib("colors").hsv_to_rgb(hsv))
    if count:
        step = max(max(u.shape) // count, 1)
        y, x = np.meshgrid(*(np.arange(min(step, n) // 2, n, step) for n in u.shape), indexing="ij")
        ax.quiver(x, y, u[y, x], v[y, x], angles="xy", scale_units="xy", scale=full / step)
    return ax


def labels(
    result: Result | ArrayLike,
    image: ArrayLike | None = None,
    *,
    alpha: float = 0.45,
    ax: Axes | None = None,
) -> Axes:
    """Draw a colour for each label. They repeat after 18; -1 is grey, or clear over an image.

    For ordered labels, such as disparities, `imshow` is the better picture.

    >>> import jaxfit as jf
    >>> ax = jf.plot.labels([[0, 0, 1], [0, -1, 1]])

    Args:
        result: From a solver in `jf.mrf` or `jf.segmentation`, or labels `(H, W)`.
        image: Drawn underneath.
        alpha: How opaque the labels are over it, from 0 to 1.
        ax: Where to draw.
    """
    given = np.nan_to_num(host("result", value_of("result", result), ("H", "W")), nan=-1)
    if (given != np.round(given)).any():
        raise ValueError("`result` must hold whole numbers")
    paint = colours(given)
    if image is not None:
        if (shape := validation.as_array("image", image).shape)[:2] != given.shape:
            raise ValueError(f"`image` has shape {shape}, but the labels {given.shape}")
        paint[..., 3] = np.where(
            given < 0, 0, validation.as_option("alpha", alpha, paint.dtype, high=1)
        )
    ax = axes(ax)
    if image is not None:
        backdrop(ax, image)
    ax.imshow(paint, interpolation="nearest")
    ax.set(xticks=[], yticks=[])
    return ax


def landmarks(
    result: Result | ArrayLike,
    image: ArrayLike | None = None,
    *,
    triangles: ArrayLike | None = None,
    label: str | None = None,
    color: Any = MARK,
    ax: Axes | None = None,
) -> Axes:
    """Draw landmarks, with y downwards as in an image.

    >>> import jaxfit as jf
    >>> ax = jf.plot.landmarks([[2, 2], [9, 3], [5, 8]], triangles=[[0, 1, 2]])

    Args:
        result: From `appearance.search`, or points `(n, 2)`.
        image: Drawn underneath.
        triangles: `(t, 3)`, such as `model.triangles`, to draw the mesh.
        label: The name in the legend.
        color: Of the points and the mesh.
        ax: Where to draw.
    """
    points = host_points("result", value_of("result", result))
    corners = None if triangles is None else host("triangles", triangles, ("t", 3)).astype(int)
    if corners is not None and not ((corners >= 0) & (corners < len(points))).all():
        raise ValueError(f"`triangles` must hold indices of the {len(points)} landmarks")
    ax = axes(ax)
    if image is not None:
        backdrop(ax, image)
    if corners is not None:
        loops = points[corners[:, [0, 1, 2, 0]]]
        ax.add_collection(matplotlib("collections").LineCollection(loops, color=color, lw=0.5))
    ax.plot(points[:, 0], points[:, 1], "o", ms=3.5, color=color, label=label)
    ax.set_aspect("equal")
    ax.yaxis.set_inverted(True)
    if label is not None:
        ax.legend()
    return ax

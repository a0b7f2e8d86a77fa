"""A table of votes, and what was found in it."""

from typing import Any

import numpy as np

from jaxfit._core.result import Result
from jaxfit._core.validation import ArrayLike
from jaxfit.plot import shapes
from jaxfit.plot.canvas import MARK, Axes, axes, backdrop, host, matplotlib, single, value_of

_PEAKS: dict[str, Any] = {"s": 160, "facecolors": "none", "edgecolors": MARK}


def accumulator(result: Result, *, ax: Axes | None = None) -> Axes:
    """Draw the votes, darker where there are more, with a ring around each peak.

    For lines the axes are the angle of the normal and the distance from `result.origin`.

    >>> import numpy as np, jaxfit as jf
    >>> scene = np.random.default_rng(0).random((70, 70))
    >>> ax = jf.plot.accumulator(jf.voting.displacement(scene[3:67, 3:67], scene[5:69, :64]))

    Args:
        result: From `voting.lines` with `accumulator=True`, or from `voting.displacement`.
        ax: Where to draw.
    """
    found = single("result", result, "accumulator")
    if found.accumulator is None:
        raise ValueError("`result` has no table: call `lines` with `accumulator=True`")
    votes = host("result.accumulator", found.accumulator, ("rows", "columns"))
    ax = axes(ax)
    # A peak is so far above the rest that on a linear scale nothing else would show.
    shade: dict[str, Any] = {"cmap": "Greys", "norm": matplotlib("colors").PowerNorm(0.5)}
    if not hasattr(found, "normals"):
        down, across = np.array(votes.shape) / 2
        ax.imshow(votes, extent=(-across, across, down, -down), **shade)
        ax.scatter(*np.asarray(found.value, float), **_PEAKS)
        ax.set(xlabel="dx", ylabel="dy")
        return ax
    normals = np.asarray(found.normals, float)
    angles = np.arctan2(normals[:, 1], normals[:, 0])
    ax.pcolormesh(angles, np.asarray(found.distances), votes.T, rasterized=True, **shade)
    distance, angle = np.asarray(found.value, float)[: int(found.count)].T
    distance = distance - np.c_[np.cos(angle), np.sin(angle)] @ np.asarray(found.origin)
    # The slope form's rows start at -π/4, and its normals are longer than one.
    past = angle >= angles[0] + np.pi
    angle, distance = angle - np.pi * past, np.where(past, -distance, distance)
    length = np.interp(angle, angles, np.hypot(*normals.T))
    ax.scatter(angle, distance * length, clip_on=False, **_PEAKS)
    ax.set(xlabel="angle of the normal", ylabel="distance")
    return ax


def detections(
    result: Result | ArrayLike, image: ArrayLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw lines, circles or rectangles; for a template, its middle and its x axis.

    >>> import numpy as np, jaxfit as jf
    >>> ax = jf.plot.detections([[25, 30, 12]], np.zeros((64, 64)))  # a circle

    Args:
        result: From `lines`, `circles`, `shapes` or `rectangles` in `jf.voting`; or its rows,
            of 2, 3, 4 or 5 columns.
        image: Drawn underneath. Without it, lines keep to the limits that `ax` has.
        ax: Where to draw.
    """
    rows = host("result", value_of("result", result), *(("n", width) for width in (2, 3, 4, 5)))
    ax = axes(ax)
    if image is not None:
        backdrop(ax, image)
    for row in rows[np.isfinite(rows).all(1)]:
        if len(row) == 2:
            shapes.line(ax, np.array([np.cos(row[1]), np.sin(row[1])]), row[0], MARK)
        elif len(row) == 3:
            shapes.ellipse(ax, row[:2], row[[2, 2]], 0, MARK)
        elif len(row) == 4:
            tip = row[:2] + 10 * row[3] * np.array([np.cos(row[2]), np.sin(row[2])])
            ax.plot(*np.c_[row[:2], tip], "o-", markevery=[0], color=MARK)
        else:
            shapes.rectangle(ax, row[:2], row[2:4], row[4], MARK)
    ax.autoscale_view()
    return ax

"""Points, coloured by the structure that claims them, with those structures."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfit._core import validation
from jaxfit._core.result import Result
from jaxfit._core.validation import ArrayLike
from jaxfit.geometry import CircleValue, EllipseValue, Hyperplane
from jaxfit.plot import shapes
from jaxfit.plot.canvas import (
    Axes,
    axes,
    backdrop,
    colours,
    host,
    host_points,
    matplotlib,
    positive,
    single,
    value_of,
)


def inliers(
    data: ArrayLike | tuple[ArrayLike, ArrayLike],
    result: Result | ArrayLike,
    *,
    image: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each structure's rows in its colour, and outliers in grey.

    Fitted lines, circles and ellipses are drawn too.

    >>> import jaxfit as jf
    >>> ax = jf.plot.inliers([[0, 1], [1, 1], [2, 7]], [True, True, False])

    Args:
        data: Points `(n, 2)`; or a tuple `(x1, x2)` of matches or segments, drawn from x1 to x2.
        result: One with `inliers` or `labels`, as from `ransac`, `ransac_multi`, `linear.robust`
            or `mixture.lines`; or such an array, `(n,)`. A `model.fit` claims every row.
        image: Drawn underneath.
        ax: Where to draw.
    """
    if (
        isinstance(data, tuple)
        and len(data) == 2
        and validation.as_array("data[0]", data[0]).ndim > 1
    ):
        first, second = host_points("data[0]", data[0]), host_points("data[1]", data[1])
        rows = np.stack([first, host("data[1]", second, first.shape)], 1)
    else:
        rows = host_points("data", data)
    labels = _labels(result, len(rows))
    ax = _scene(ax, rows, labels, image)
    if isinstance(result, Result):
        _outline(ax, result.value)
    return ax


def ellipses(
    mixture: Any,
    points: ArrayLike | None = None,
    *,
    deviations: Sequence[float] = (1, 2),
    ax: Axes | None = None,
) -> Axes:
    """Draw the contours of each Gaussian of a mixture in the plane.

    >>> import jaxfit as jf
    >>> mixture = jf.mixture.Gaussians([1.0], [[0, 0]], [[[4, 0], [0, 1]]])
    >>> [float(ring.width) for ring in jf.plot.ellipses(mixture).patches]
    [4.0, 8.0]

    Args:
        mixture: The result of `mixture.gaussians`, or its value.
        points: `(n, 2)`, each coloured as its likeliest component.
        deviations: Where to draw contours, in standard deviations.
        ax: Where to draw.
    """
    value = value_of("mixture", mixture)
    if not hasattr(type(value), "matrices"):
        raise TypeError(f"`mixture` must be a `jf.mixture.Gaussians`, not {type(value).__name__}")
    means = host("mixture.means", value.means, ("K", 2))
    radii = [positive("deviations", radius) for radius in np.ravel(deviations)]
    rows = np.zeros((0, 2)) if points is None else host_points("points", points)
    ax = _scene(ax, rows, np.asarray(value.predict(rows) if len(rows) else [], int), None)
    for k, matrix in enumerate(np.asarray(value.matrices, float)):
        if np.isfinite(matrix).all():
            variances, directions = np.linalg.eigh(matrix)
            angle = np.arctan2(directions[1, 1], directions[0, 1])
            spreads = np.sqrt(np.maximum(variances[::-1], 0))
            for radius in radii:
                shapes.ellipse(ax, means[k], radius * spreads, angle, _darker(k))
    ax.autoscale_view()
    return ax


def _labels(result: Any, count: int) -> np.ndarray:
    if isinstance(result, Result):
        single("result", result)
        result = getattr(result, "labels", getattr(result, "inliers", np.ones(count, bool)))
    labels = host("result", result, (count,)).astype(int)
    return labels - 1 if np.asarray(result).dtype == bool else labels


def _scene(ax: Axes | None, rows: np.ndarray, labels: np.ndarray, image: Any) -> Axes:
    ax = axes(ax)
    if image is not None:
        backdrop(ax, image)
    order = np.argsort(labels >= 0, kind="stable")  # outliers underneath
    rows, paint = rows[order], colours(labels[order])
    if rows.ndim == 3:
        ax.add_collection(matplotlib("collections").LineCollection(rows, colors=paint, lw=1.2))
    elif len(rows):
        ax.scatter(rows[:, 0], rows[:, 1], s=9, c=paint, linewidths=0)
    ax.autoscale_view()
    return ax


def _darker(label: int) -> np.ndarray:
    return colours(label) * [0.7, 0.7, 0.7, 1]


def _outline(ax: Axes, value: Any) -> None:
    def rows(*fields: Any) -> Any:
        """The structures' numbers side by side, whether there is one or a stack."""
        count = np.size(fields[-1])
        return enumerate(np.hstack([np.asarray(f, float).reshape(count, -1) for f in fields]))

    if hasattr(value, "normals"):  # a mixture of lines
        value = Hyperplane(value.normals, value.offsets)
    if isinstance(value, Hyperplane) and np.shape(value.normal)[-1] == 2:
        for k, row in rows(value.normal, value.offset):
            shapes.line(ax, row[:2], row[2], _darker(k))
    if isinstance(value, CircleValue):
        for k, row in rows(value.center, value.radius):
            shapes.ellipse(ax, row[:2], row[[2, 2]], 0, _darker(k))
    if isinstance(value, EllipseValue):
        for k, row in rows(value.center, value.axes, value.angle):
            shapes.ellipse(ax, row[:2], row[2:4], row[4], _darker(k))
    if isinstance(value, (CircleValue, EllipseValue)):
        ax.set_aspect("equal")
        ax.autoscale_view()

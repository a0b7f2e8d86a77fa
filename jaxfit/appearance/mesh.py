"""Triangles, and the piecewise-affine warp over them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import Delaunay

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.validation import ArrayLike
from jaxfit._image.resampling import sample_image
from jaxfit._image.validation import as_image
from jaxfit._solver.compilation import compile_solver
from jaxfit.appearance.arrays import inverse, namespace
from jaxfit.appearance.model import Frame, Points

# A point this far outside a triangle, in barycentric coordinates, is on its edge.
_EDGE = 1e-5
_MOST_PIXELS = 1 << 27


def as_triangles(triangles: Any, points: Any) -> Any:
    """The `triangles` option, checked. None gives the Delaunay triangles of `(n, 2)` points."""
    if triangles is None:
        if not validation.is_concrete(points):
            raise ValueError("`triangles` must be given when the points are traced")
        centred = np.asarray(points, float) - np.mean(points, 0, dtype=float)
        if not np.isfinite(centred).all() or np.linalg.matrix_rank(centred) < 2:
            raise ValueError("points must be finite, and not on a line, to be triangulated")
        return Delaunay(centred / np.abs(centred).max()).simplices.astype(np.int32)
    array = validation.as_array("triangles", triangles)
    if array.ndim != 2 or array.shape[1] != 3 or not array.size or array.dtype.kind not in "iu":
        raise ValueError(f"`triangles` must be integers of shape (t, 3), not {array.shape}")
    if validation.is_concrete(array) and not 0 <= np.min(array) <= np.max(array) < len(points):
        raise ValueError(f"`triangles` must hold indices of the {len(points)} points")
    return array.astype(np.int32)


def _barycentric(corners: Any, x: Any, y: Any) -> tuple[list[Any], Any]:
    """The weights of a triangle's `(3, 2)` corners at each point, and whether it is inside."""
    (ax, ay), (bx, by) = corners[1] - corners[0], corners[2] - corners[0]
    x, y, area = x - corners[0, 0], y - corners[0, 1], ax * by - ay * bx
    factor = namespace(area).sign(area) * inverse(abs(area))
    second, third = (x * by - y * bx) * factor, (y * ax - x * ay) * factor
    first = 1 - second - third
    inside = (first >= -_EDGE) & (second >= -_EDGE) & (third >= -_EDGE) & (area != 0)
    return [first, second, third], inside


def grid_shape(shape: Points, spacing: float, margin: float) -> tuple[int, int]:
    """The rows and columns that cover the mean shape and its margin, with one to spare."""
    width, height = np.ceil((np.ptp(shape.mean, axis=1) + 2 * margin) / spacing) + 2
    return int(height), int(width)


def frame(shape: Points, triangles: np.ndarray, spacing: float, margin: float) -> Frame:
    """A grid over the mean shape. A place outside the mesh moves like the nearest point on it."""
    corners = np.asarray(shape.mean).T
    height, width = grid_shape(shape, spacing, margin)
    origin = (corners.min(0) + corners.max(0) - spacing * np.array([width - 2, height - 2])) / 2
    x, y = origin[:, None] + spacing * np.indices((height, width))[::-1].reshape(2, -1)
    owners, weights = np.zeros((len(x), 3), int), np.zeros((len(x), 3))
    distance = np.full(len(x), np.inf)
    for triangle in triangles:
        shares, inside = _barycentric(corners[triangle], x, y)
        owners[inside], distance[inside] = triangle, 0
        weights[inside] = np.transpose([share[inside] for share in shares])

    sides = np.sort(triangles[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2))
    sides, uses = np.unique(sides, axis=0, return_counts=True)
    places = np.c_[x, y]
    for first, last in sides[uses == 1]:
        side = corners[last] - corners[first]
        along = np.clip((places - corners[first]) @ side * inverse(side @ side), 0, 1)
        away = np.hypot(*(corners[first] + along[:, None] * side - places).T)
        nearer = away < distance
        owners[nearer], distance[nearer] = (first, last, last), away[nearer]
        weights[nearer] = np.c_[1 - along, along, 0 * along][nearer]

    modes = np.asarray(shape.modes).reshape(-1, 2, len(corners))
    moved = sum(modes[..., owners[:, k]] * weights[:, k] for k in range(3))
    mask = (distance <= margin).reshape(height, width)
    mask[:, -1] = False  # its neighbour in the flattened grid is the next row's start
    parts: Any = places.T, np.reshape(moved, (len(modes), -1)), mask.ravel()[: -width - 1], spacing
    points, motion, used, step = (np.array(part, float, order="C") for part in parts)
    return Frame(Points(points, motion), used, step, width)  # type: ignore[arg-type]


def as_size(size: Any) -> tuple[int, int]:
    """The `size` option: the height and width of an image to make."""
    if np.shape(size) not in ((2,), (3,)):
        raise ValueError(f"`size` must be (height, width), not {size!r}")
    height, width = (validation.as_size("size", side) for side in size[:2])
    if height * width > _MOST_PIXELS:
        raise ValueError(
            f"`size` asks for {height * width:,} pixels, and the limit is {_MOST_PIXELS:,}: "
            "draw it in tiles, by shifting the landmarks"
        )
    return height, width


def carry(
    planes: Array, source: Array, target: Array, triangles: Array, size: tuple[int, int]
) -> tuple[Array, Array]:
    """`(C, H, W)` planes with the points `source` moved to `target`, and where the mesh lands."""
    y, x = jnp.indices(size, target.dtype)

    def paint(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        triangle = triangles[index]
        weights, inside = _barycentric(target[triangle], x, y)
        # As a displacement, the identity is exact.
        shifts = (source - target)[triangle]
        shift = sum(w * corner[:, None, None] for w, corner in zip(weights, shifts, strict=True))
        return jnp.where(inside, shift, found[0]), found[1] | inside

    blank = jnp.zeros((2, *size), target.dtype), jnp.zeros(size, bool)
    shift, covered = run_fori_loop(len(triangles), paint, blank)
    return sample_image(planes, x + shift[0], y + shift[1]), covered


class _Warp(PyTreeNode):
    image: Array
    source: Array
    target: Array
    triangles: Array
    background: Array
    size: tuple[int, int] = static_field()
    flat: bool = static_field()


def warp(
    image: ArrayLike,
    source: ArrayLike,
    target: ArrayLike,
    *,
    triangles: ArrayLike | None = None,
    size: tuple[int, int] | None = None,
    background: ArrayLike = 0,
) -> Array:
    """The piecewise-affine warp of an image that moves the points `source` to `target`.

    >>> import numpy as np, jaxfit as jf
    >>> square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    >>> print(jf.appearance.warp([[0, 2], [4, 6]], square, 2 * square, size=(3, 4)))
    [[0. 1. 2. 0.]
     [2. 3. 4. 0.]
     [4. 5. 6. 0.]]

    Args:
        image: `(H, W)` or `(H, W, C)`. It is interpolated bilinearly.
        source: Points `(n, 2)` in it.
        target: Where they go.
        triangles: `(t, 3)` indices of points; by default the Delaunay triangles of `target`.
        size: The result's height and width, by default the image's.
        background: The value of pixels outside the triangles. Those on an edge are inside.
    """
    dtype = validation.infer_float_dtype(image, source, target)
    array = validation.as_array("image", image)
    pixels = as_image("image", array, dtype)
    before, after = as_points("source", source, dtype), as_points("target", target, dtype)
    if before.ndim != 2 or before.shape != after.shape or len(before) < 3:
        raise ValueError(
            "`source` and `target` must have one shape (n, 2), with n at least 3, "
            f"not {before.shape} and {after.shape}"
        )
    mesh, filler = as_triangles(triangles, after), as_background(background, dtype)
    extent = as_size(pixels.shape if size is None else size)
    return _warp(_Warp(pixels, before, after, mesh, filler, extent, array.ndim == 2))


def as_points(name: str, points: Any, dtype: np.dtype) -> Any:
    """Points `(..., n, 2)`, also from OpenCV's `(..., n, 1, 2)`."""
    array = validation.as_array(name, points)
    if array.ndim >= 3 and array.shape[-2:] == (1, 2):
        array = array[..., 0, :]
    if array.ndim < 2 or array.shape[-1] != 2:
        raise ValueError(f"`{name}` must hold points (x, y), not have shape {array.shape}")
    return validation.as_data(name, array, dtype, row_axis=array.ndim - 2)


def as_background(background: Any, dtype: np.dtype) -> Any:
    """The `background` option: any scalar, NaN included."""
    value = validation.as_floats("background", background, dtype)
    if value.shape != ():
        raise ValueError(f"`background` must be a scalar, not of shape {value.shape}")
    return value


@compile_solver
def _warp(job: _Warp) -> Array:
    planes = jnp.moveaxis(job.image, -1, 0)
    moved, covered = carry(planes, job.source, job.target, job.triangles, job.size)
    moved = jnp.where(covered, moved, job.background)
    moved = jnp.where(jnp.isfinite(job.source + job.target).all(), moved, np.nan)
    return moved[0] if job.flat else jnp.moveaxis(moved, 0, -1)

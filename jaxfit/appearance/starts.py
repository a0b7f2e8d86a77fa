"""Where a search begins: placements from landmarks, from boxes or from nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.reductions import reduce_axis
from jaxfit._core import validation
from jaxfit.appearance.arrays import inverse, namespace
from jaxfit.appearance.mesh import as_points
from jaxfit.appearance.model import POSE, Model, Points, move

# Restarts lie on a sunflower spiral, about this far apart in object sizes, with these scales
# and angles in turn.
_APART = 0.2
_SCALES = 1.0, 0.85, 1.18
_ANGLES = 0.0, 0.2, -0.2, -0.1, 0.1


def as_starts(start: Any, count: int, dtype: np.dtype) -> Any:
    """The `start` argument as landmarks `(s, count, 2)`, boxes `(s, 4)` or None."""
    if start is None:
        return None
    array = validation.as_array("start", start)
    if array.ndim in (1, 2) and array.shape[-1] == 4 and array.size:
        boxes = validation.as_floats("start", array, dtype).reshape(-1, 4)
        if (
            validation.is_concrete(boxes)
            and (np.asarray(boxes)[:, 2:] <= np.asarray(boxes)[:, :2]).any()
        ):
            raise ValueError("a box in `start` must be (x0, y0, x1, y1), with x0 < x1 and y0 < y1")
        return boxes
    points = (
        as_points("start", array, dtype) if array.shape[-1:] == (2,) and array.ndim > 1 else array
    )
    if points.ndim not in (2, 3) or points.shape[-2:] != (count, 2) or not points.size:
        raise ValueError(
            f"`start` must be landmarks ({count}, 2), a box (4,), or several of either along a "
            f"first axis, not of shape {array.shape}"
        )
    return points.reshape(-1, count, 2)


def from_landmarks(shape: Points, landmarks: Any) -> Any:
    """The placements `(s, 4 + k)` nearest to landmarks `(s, n, 2)`."""
    xp = namespace(landmarks, shape.mean)
    centre = landmarks.mean(1)
    x, y = (landmarks[..., k] - centre[:, k : k + 1] for k in range(2))
    u, v = shape.mean
    # The modes are orthogonal to the mean and to its quarter turn, so the pose does not need them.
    bulk = (u * u + v * v).sum()
    cos, sin = ((part.sum(1) / bulk)[:, None] for part in (x * u + y * v, y * u - x * v))
    factor = inverse(cos * cos + sin * sin)
    changes = [(cos * x + sin * y) * factor - u, (cos * y - sin * x) * factor - v]
    amounts = (xp.concatenate(changes, 1)[:, None] * shape.modes).sum(-1)
    return xp.concatenate([cos, sin, centre, amounts * inverse((shape.modes**2).sum(1))], 1)


def placements(
    model: Model, start: Array | None, restarts: int, size: tuple[int, ...], weights: Array | None
) -> Array:
    """A placement for each start and each of its restarts. A box with no area gives NaN."""
    if start is None:
        first = _centred(model, size, weights, restarts + 1)
    elif start.ndim == 2:
        first = jnp.repeat(_from_boxes(model.shape, start), restarts + 1, 0)
    else:
        first = jnp.repeat(from_landmarks(model.shape, start), restarts + 1, 0)
    if not restarts:
        return first
    index = np.arange(len(first)) % (restarts + 1)
    shift = _APART * np.sqrt(index / 2) * np.exp(1j * np.pi * (3 - 5**0.5) * index)
    steps = np.zeros(first.shape, first.dtype)
    turn = np.take(_SCALES, index, mode="wrap") * np.exp(1j * np.take(_ANGLES, index, mode="wrap"))
    steps[:, :POSE] = np.c_[turn - 1, shift].view(float)
    return jax.vmap(move)(first, steps)


def _upright(shape: Points, scale: Array, centre: Array) -> Array:
    """The mean shape at each scale, with the middle of its bounding box at `centre`."""
    middle = (shape.mean.min(1) + shape.mean.max(1)) / 2
    pose = jnp.column_stack([scale, 0 * scale, centre - scale[:, None] * middle])
    return jnp.pad(pose, [(0, 0), (0, len(shape.modes))])


def _from_boxes(shape: Points, boxes: Array) -> Array:
    sides = boxes[:, 2:] - boxes[:, :2]
    scale = jnp.sqrt(jnp.where(sides > 0, sides, np.nan))
    # A box is of whole pixels, and its end is exclusive.
    return _upright(shape, scale[:, 0] * scale[:, 1], (boxes[:, :2] + boxes[:, 2:] - 1) / 2)


def _centred(model: Model, size: tuple[int, ...], weights: Array | None, count: int) -> Array:
    """At the middle of the live pixels, with the training size: in turn as a share, and in pixels.

    The first is right for an image that was resized, and the second for one that was cropped.
    """
    dtype = model.size.dtype
    spans = []
    for axis in (1, 0):
        live = np.ones(size[axis], bool) if weights is None else jnp.any(weights > 0, 1 - axis)
        first, last = jnp.argmax(live), size[axis] - 1 - jnp.argmax(live[::-1])
        spans.append(jnp.stack([(first + last) / 2, last + 1 - first]).astype(dtype))
    centre, sides = jnp.stack(spans, 1)
    as_share = model.size[1] * jnp.sqrt(reduce_axis(jnp.multiply, sides))
    return _upright(model.shape, jnp.where(np.arange(count) % 2, model.size[0], as_share), centre)


def pose_of(placement: Array) -> Array:
    """(x, y, angle, scale)."""
    cos, sin, x, y = placement[:POSE]
    return jnp.stack([x, y, jnp.arctan2(sin, cos), jnp.hypot(cos, sin)])


def placed(pose: Array, shape: Array) -> Array:
    """The placement with this pose and these shape parameters."""
    x, y, angle, scale = pose
    return jnp.concatenate(
        [jnp.stack([scale * jnp.cos(angle), scale * jnp.sin(angle), x, y]), shape]
    )

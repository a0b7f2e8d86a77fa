"""`layer_sprites`: what each motion layer looks like, gathered from all the frames."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, register_serialization, static_field
from jaxfit._image.filters import get_shifted_views
from jaxfit._image.resampling import sample_image
from jaxfit._solver.compilation import compile_solver
from jaxfit.mixture.solver import check_size
from jaxfit.segmentation.layers import LayersResult, as_frames
from jaxfit.segmentation.motions import invert, moved
from jaxfit.segmentation.pixels import grid_points, local_mean

# Labels this close to another layer are unreliable, and colours there are mixed.
_BORDER = 2
# The widths, in pixels, over which what was never seen is filled in, nearest last.
_FILLS = 16.0, 4.0, 1.0


@register_serialization
class Sprites(PyTreeNode):
    """Each layer as one picture, in the first frame's coordinates with a `margin` all round.

    Attributes:
        images: `(K, H + 2 margin, W + 2 margin)`, with the frames' channels if they had any.
        seen: Where some frame showed the layer. The rest of `images` is blurred in from there.
        opaque: Where the layer covers those behind it.
        order: The layers from back to front.
        motions: As in `LayersResult`.
    """

    images: Array
    seen: Array
    opaque: Array
    order: Array
    motions: Array
    margin: int = static_field()

    def render(self, frame: int = 0, *, without: Any = ()) -> Array:
        """Frame number `frame`, drawn from the layers, less one or several that it is `without`.

        The rearmost layer that remains fills the picture.
        """
        count, frames = self.motions.shape[:2]
        left_out = validation.as_array("without", without).astype(np.int32).ravel()
        frame = validation.as_count("frame", frame)
        if validation.is_concrete(frame) and frame >= frames:
            raise ValueError(f"`frame` must be below {frames}, not {frame}")
        if validation.is_concrete(left_out) and not set(left_out.tolist()) < set(range(count)):
            raise ValueError(f"`without` must name some of the layers 0 to {count - 1}, not all")
        return _render(self, frame, (left_out[:, None] != np.arange(count)).all(0))


def layer_sprites(frames: Any, fit: LayersResult, *, margin: int | None = None) -> Sprites:
    """Each layer's appearance: at each of its points, the median over the frames that show it.

    What one frame hides, another fills in. A layer is behind those that come and go over it. That
    takes several frames to tell; failing it, the larger layer is put behind.

    Args:
        frames: As they were given to `motion_layers`.
        fit: Its result.
        margin: How far beyond the first frame to gather, in pixels. By default as far as the
            layers move, which under `jit` is not known.
    """
    if not isinstance(fit, LayersResult):
        raise TypeError(f"`fit` must be the result of `motion_layers`, not {type(fit).__name__}")
    planes = as_frames(frames, fit.motions.dtype)
    if planes.shape[:3] != fit.labels.shape:
        raise ValueError(f"`frames` must have shape {fit.labels.shape}, as in `fit`")
    if not validation.is_concrete(fit.motions if margin is None else margin):
        raise TypeError("under `jit` or `vmap`, `margin` must be given as a Python integer")
    length, height, width, channels = planes.shape
    if margin is None:
        margin = _reach(np.asarray(fit.motions), width, height)
    margin = validation.as_size("margin", margin, low=0)
    canvas = (height + 2 * margin) * (width + 2 * margin)
    advice = "Use fewer frames, or a smaller `margin`."
    check_size("The aligned frames", 4 * length * canvas * channels, advice)
    return _gather(planes, fit.labels, fit.motions, _Canvas(margin, np.ndim(frames) == 3))


def _reach(motions: np.ndarray, width: int, height: int) -> int:
    """How far the frames' corners lie outside the first frame, rounded up so that few compile."""
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    usable = motions[np.isfinite(motions).all((2, 3))]
    shifts = np.abs(np.linalg.pinv(usable) @ corners - corners)
    return 8 * int(np.ceil(min(shifts.max(initial=0), 2 * max(width, height)) / 8))


class _Canvas(PyTreeNode):
    margin: int = static_field()
    grey: bool = static_field()


def _interior(labels: Array) -> Array:
    """Which pixels have only their own label nearby."""
    low = high = labels
    for axis in (-1, -2):
        low = jnp.min(jnp.stack(get_shifted_views(low, axis, _BORDER)), 0)
        high = jnp.max(jnp.stack(get_shifted_views(high, axis, _BORDER)), 0)
    return low == high


def _median(values: Array, counted: Array) -> Array:
    """Over the first axis of `(T, C, H, W)`, of the `counted` `(T, H, W)`; zero if none are."""
    ordered = jnp.sort(jnp.where(counted[:, None], values, np.inf), 0)
    count, place = jnp.sum(counted, 0), lax.broadcasted_iota(np.int32, ordered.shape, 0)
    middle = (jnp.where(place == k, ordered / 2, 0) for k in ((count - 1) // 2, count // 2))
    return jnp.where(count > 0, jnp.sum(sum(middle), 0), 0)


def _filled(image: Array, seen: Array) -> Array:
    weights = seen.astype(image.dtype)

    def closer(k: Array, guess: Array) -> Array:
        mean, support = local_mean(image, jnp.asarray(_FILLS, image.dtype)[k], weights)
        return guess + (mean - guess) * jnp.minimum(10 * support, 1)

    mean = jnp.sum(image, (1, 2), keepdims=True) / jnp.maximum(jnp.sum(weights), 1)
    return jnp.where(seen, image, run_fori_loop(len(_FILLS), closer, mean + jnp.zeros_like(image)))


@compile_solver
def _gather(frames: Array, labels: Array, motions: Array, canvas: _Canvas) -> Sprites:
    planes, (height, width), count = jnp.moveaxis(frames, -1, 1), labels.shape[1:], len(motions)
    shape, numbers = (height + 2 * canvas.margin, width + 2 * canvas.margin), np.arange(count)
    points = [x - canvas.margin for x in grid_points(shape, planes.dtype)]
    interior = _interior(labels)

    def look(given: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        """A frame's colour, label and whether that is sure, at each point of one layer."""
        image, own, sure, motion = given
        x, y = moved(motion, *points)
        column, row = (jnp.round(v).astype(np.int32) for v in (x, y))
        inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
        own, sure = (v.at[row, column].get(mode="clip") for v in (own, sure))
        return sample_image(image, x, y, cubic=True), jnp.where(inside, own, -1), sure

    def of_layer(given: tuple[Array, Array]) -> tuple[Array, ...]:
        layer, path = given
        colours, owners, sure = lax.map(look, (planes, labels, interior, path))
        shows = owners == layer
        surely = jnp.sum(sure & (owners == numbers[:, None, None, None]), 1)
        seen = jnp.any(shows, 0)
        image = _filled(_median(colours, shows & (sure | (surely[layer] == 0))), seen)
        votes = jnp.sum(owners == numbers[:, None, None, None], 1).astype(np.int16)
        return image, seen, votes, jnp.sum(jnp.minimum(surely, surely[layer]), (1, 2))

    images, seen, votes, hidden = lax.map(of_layer, (numbers.astype(np.int32), motions))
    # hidden[k, j] counts the points of layer k that some frames show and in others j covers.
    depth = jnp.sum((hidden - hidden.T) / (hidden + hidden.T + 0.01 * height * width), 1)
    depth -= 0.02 * numbers
    behind = (depth > depth[:, None])[..., None, None]
    opaque = votes[numbers, numbers] > jnp.sum(jnp.where(behind, votes, 0), 1)
    images = images[:, 0] if canvas.grey else jnp.moveaxis(images, 1, -1)
    images = jnp.where(jnp.all(labels >= 0), images, np.nan)
    return Sprites(images, seen, opaque, jnp.argsort(-depth), motions, canvas.margin)


@jax.jit
def _render(sprites: Sprites, frame: Array, kept: Array) -> Array:
    grey, margin = sprites.images.ndim == 3, sprites.margin
    images = sprites.images[:, None] if grey else jnp.moveaxis(sprites.images, -1, 1)
    shape = tuple(size - 2 * margin for size in images.shape[2:])

    def paint(carry: tuple[Array, Array], layer: Array) -> tuple[tuple[Array, Array], None]:
        picture, empty = carry
        back = invert(sprites.motions[layer, frame])
        x, y = (v + margin for v in moved(back, *grid_points(shape, images.dtype)))
        cover = jnp.where(empty, 1, sample_image(sprites.opaque[layer].astype(images.dtype), x, y))
        painted = picture + cover * (sample_image(images[layer], x, y, cubic=True) - picture)
        return (jnp.where(kept[layer], painted, picture), empty & ~kept[layer]), None

    blank = jnp.zeros((images.shape[1], *shape), images.dtype), jnp.ones((), bool)
    picture = lax.scan(paint, blank, sprites.order)[0][0]
    return picture[0] if grey else jnp.moveaxis(picture, 0, -1)

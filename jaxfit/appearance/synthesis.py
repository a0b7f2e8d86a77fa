"""Between the combined model's parameters and pictures."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.matmul import dot_long_rows
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit.appearance import features, mesh, starts
from jaxfit.appearance.arrays import blend
from jaxfit.appearance.model import POSE, Model, as_model
from jaxfit.appearance.octaves import Octaves

# The default picture is this much larger than the mean shape, to leave the modes room.
_ROOM = 1.6


class Synthesis(PyTreeNode):
    """What `synthesize` draws.

    Attributes:
        image: `(H, W)`, or `(H, W, C)` for a model with several channels.
        mask: `(H, W)`: the pixels that the object covers.
        landmarks: `(n, 2)`.
    """

    image: Array
    mask: Array
    landmarks: Array


class _Drawing(PyTreeNode):
    model: Model
    parameters: Array
    pose: Array | None
    lighting: Array | None
    background: Array
    size: tuple[int, int] = static_field()


def synthesize(
    model: Model,
    parameters: ArrayLike | None = None,
    *,
    pose: ArrayLike | None = None,
    lighting: ArrayLike | None = None,
    size: tuple[int, int] | None = None,
    background: ArrayLike = 0,
) -> Synthesis:
    """Draw the object that the combined model's parameters describe.

    >>> import numpy as np, jaxfit as jf
    >>> y, x = np.indices((32, 32))
    >>> widths = np.linspace(6, 10, 5)
    >>> blobs = [np.exp(-((x - 16) / w) ** 2 - ((y - 16) / 8) ** 2) for w in widths]
    >>> corners = [16 + np.array([[-w, 0], [0, -8], [w, 0], [0, 8]]) for w in widths]
    >>> model = jf.appearance.train(blobs, corners, resolution=12)
    >>> drawn = jf.appearance.synthesize(model, [2.0], size=(24, 24))  # along the first mode
    >>> drawn.image.shape, drawn.landmarks.shape
    ((24, 24), (4, 2))

    Args:
        model: From `train` or `load`.
        parameters: Up to `model.modes` amounts, in standard deviations. The rest are zero.
        pose: (x, y, angle, scale), as `search` gives it. By default the object fills the picture.
        lighting: (offset, gain), as `search` gives it; by default the mean of the training images.
        size: The picture's height and width. By default the object has its size in training;
            give it if the model is traced.
        background: The value of the pixels outside the object.
    """
    model = as_model(model)
    dtype = validation.infer_float_dtype(model.size, parameters, pose)
    amounts = validation.as_floats("parameters", [] if parameters is None else parameters, dtype)
    if amounts.ndim != 1 or len(amounts) > model.modes:
        raise ValueError(
            f"`parameters` must be a vector of at most {model.modes}, not of shape {amounts.shape}"
        )
    if isinstance(amounts, np.ndarray):  # so that every length shares one compilation
        amounts = np.pad(amounts, (0, model.modes - len(amounts)))
    vectors = []
    for name, value, length in (("pose", pose, 4), ("lighting", lighting, 2)):
        vector = None if value is None else validation.as_floats(name, value, dtype)
        if vector is not None and vector.shape != (length,):
            raise ValueError(f"`{name}` must have shape ({length},), not {vector.shape}")
        vectors.append(vector)
    if size is None:
        if not validation.is_concrete(model.size):
            raise ValueError("`size` must be given when the model is traced")
        sides = np.ptp(np.asarray(model.shape.mean), axis=1) * np.asarray(model.size)[0]
        size = tuple(np.ceil(_ROOM * sides[::-1]))
    filler = mesh.as_background(background, dtype)
    return _draw(_Drawing(model, amounts, vectors[0], vectors[1], filler, mesh.as_size(size)))


@compile_solver
def _draw(job: _Drawing) -> Synthesis:
    model = job.model.astype(job.parameters.dtype)
    combined, frame = model.combined, model.levels[-1].frame
    amounts = jnp.pad(job.parameters, (0, model.modes - len(job.parameters)))
    shape, change = jnp.split(
        blend(amounts * combined.deviations, combined.modes), [len(combined.balance)]
    )
    pose = job.pose
    if pose is None:
        low, high = model.shape.mean.min(1), model.shape.mean.max(1)
        sides = np.array(job.size[::-1], amounts.dtype)
        scale = jnp.min(sides / (_ROOM * (high - low)))
        pose = jnp.append((sides - 1 - scale * (low + high)) / 2, jnp.stack([0 * scale, scale]))
    landmarks = model.shape.rows(starts.placed(pose, shape * safe_reciprocal(combined.balance)))

    # The mask is warped along, and divided by, so that the texture does not fade at its edge.
    planes = jnp.vstack([combined.mean + change.reshape(combined.mean.shape), frame.mask])
    planes = jnp.pad(planes, [(0, 0), (0, frame.width + 1)]).reshape(len(planes), -1, frame.width)
    on_grid = (model.shape.mean - frame.points.mean[:, :1]).T / frame.spacing
    moved, mask = mesh.carry(planes, on_grid, landmarks, model.triangles, job.size)
    offset, gain = combined.lighting if job.lighting is None else job.lighting
    image = jnp.where(mask, offset + gain * moved[:-1] * safe_reciprocal(moved[-1]), job.background)
    image = jnp.where(jnp.all(jnp.isfinite(landmarks)), image, np.nan)
    return Synthesis(image[0] if len(image) == 1 else jnp.moveaxis(image, 0, -1), mask, landmarks)


def describe(model: Model, octaves: Octaves, placement: Array) -> tuple[Array, Array]:
    """The combined parameters and the lighting of the image under a placement."""
    combined, frame = model.combined, model.levels[-1].frame
    window = octaves.window(frame, placement)
    samples = materialize_result(lambda: octaves.read(window.octave, *frame.points.at(placement)))
    parts, offset, gain = features.intensities(samples, window.shares)
    change = (jnp.stack(parts) - combined.mean) * window.weights
    joint = jnp.concatenate([placement[POSE:] * combined.balance, change.ravel()])
    amounts = dot_long_rows(combined.modes, materialize_result(lambda: joint)) * safe_reciprocal(
        combined.deviations
    )
    return amounts, jnp.append(offset, gain)

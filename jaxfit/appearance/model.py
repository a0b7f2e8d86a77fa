"""What training produces: a shape model, a texture model a level, and their combination.

Shapes live in the model's frame, where the mean shape is centred, upright and has a bounding box
of area one. A *placement* puts a shape in an image. It is the vector
(s cos θ, s sin θ, x, y, shape parameters), with the last in standard deviations.
"""

import os
from typing import Any

import jax
from jax import Array

from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit.appearance.arrays import average, blend, namespace

POSE = 4


class Points(PyTreeNode):
    """Points that move with the shape.

    Attributes:
        mean: `(2, n)`, their x and y in the mean shape.
        modes: `(k, 2n)`, how they move for one standard deviation of each shape parameter.
    """

    mean: Array
    modes: Array

    def at(self, placement: Any) -> tuple[Any, Any]:
        """Their x and y in the image."""
        count = self.mean.shape[1]
        moved = blend(placement[..., POSE:], self.modes)
        u, v = self.mean[0] + moved[..., :count], self.mean[1] + moved[..., count:]
        cos, sin, x, y = (placement[..., k : k + 1] for k in range(POSE))
        return cos * u - sin * v + x, sin * u + cos * v + y

    def rows(self, placement: Any) -> Any:
        """The same as an array `(n, 2)`."""
        return namespace(placement, self.mean).stack(self.at(placement), -1)


def move(placement: Any, step: Any) -> Any:
    """A placement after a step, whose pose part is in the model's frame."""
    cos, sin, x, y = (placement[..., k : k + 1] for k in range(POSE))
    grow, turn, across, down = (step[..., k : k + 1] for k in range(POSE))
    parts = [
        cos + cos * grow - sin * turn,
        sin + sin * grow + cos * turn,
        x + cos * across - sin * down,
        y + sin * across + cos * down,
        placement[..., POSE:] + step[..., POSE:],
    ]
    return namespace(placement, step).concatenate(parts, -1)


class Frame(PyTreeNode):
    """A square grid over the mean shape, and the piecewise-affine warp that carries it along.

    Attributes:
        points: The grid, row by row.
        mask: One for the places that belong to the texture. The last row and a place are left off.
        spacing: The distance between neighbours, in the model's frame.
        width: The length of a row.
    """

    points: Points
    mask: Array
    spacing: Array
    width: int = static_field()

    def share(self, weights: Array) -> Array:
        """The mean of weights over the mask."""
        return average(weights, self.mask) / average(self.mask, self.mask)


class Level(PyTreeNode):
    """One level of the pyramid: its texture model, and the update that was learned for it.

    Attributes:
        mean: `(depth, n)`, the mean texture.
        modes: `(m, depth · n)`, orthonormal.
        noise: The rms difference that the modes leave, on images they were not made from.
        update: `(4 + k, depth · n)`, from a texture difference to a step.
        pull: `(4 + k, k)`, from the shape parameters to the rest of that step.
    """

    frame: Frame
    mean: Array
    modes: Array
    noise: Array
    update: Array
    pull: Array


class Combined(PyTreeNode):
    """The joint modes of shape and normalised intensity, on the finest level's grid.

    Attributes:
        mean: `(channels, n)`, the mean intensities.
        modes: `(m, k + channels · n)`, orthonormal: over the shape parameters times `balance`,
            then the intensities.
        deviations: `(m,)`, the standard deviation along each.
        balance: `(k,)`, which gives shape as much variance as intensity has.
        lighting: The mean offset and gain of the training images.
    """

    mean: Array
    modes: Array
    deviations: Array
    balance: Array
    lighting: Array


class Model(PyTreeNode):
    """An Active Appearance Model, from `train` or `load`. It is a pytree.

    Attributes:
        shape: The shape model of the landmarks.
        triangles: `(t, 3)`, the landmarks at the corners of each triangle of the warp.
        levels: The pyramid, coarsest first.
        combined: The model behind `parameters` and `synthesize`.
        size: The object's typical size in training: in pixels, and as a share of its image's.
        errors: Each training image's error, under texture modes that were made without it.
        threshold: The largest error of a fit that is `ok`.
        features: "gradient", "grey" or "colour".
    """

    shape: Points
    triangles: Array
    levels: tuple[Level, ...]
    combined: Combined
    size: Array
    errors: Array
    threshold: Array
    features: str = static_field()

    @property
    def mean_shape(self) -> Array:
        """The mean landmarks `(n, 2)` in pixels, at their typical size, around the origin."""
        return self.shape.mean.T * self.size[0]

    @property
    def modes(self) -> int:
        """The number of combined modes, which is the length of `parameters`."""
        return self.combined.modes.shape[-2]

    def astype(self, dtype: Any) -> "Model":
        """The model in another precision."""
        return jax.tree.map(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x, self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """The same as `jf.appearance.save(model, path)`."""
        from jaxfit.appearance.storage import save  # which imports this module

        save(self, path)

    def __repr__(self) -> str:
        if not hasattr(self.shape.mean, "shape"):
            return super().__repr__()
        textures = ", ".join(str(level.modes.shape[-2]) for level in self.levels)
        return (
            f"Model({self.shape.mean.shape[-1]} landmarks, {self.errors.shape[-1]} images, "
            f"{self.features} features; modes: {self.shape.modes.shape[-2]} shape, "
            f"{textures} texture, {self.modes} combined)"
        )


def as_model(model: Any) -> Model:
    """The `model` argument, checked."""
    if not isinstance(model, Model):
        raise TypeError(
            f"`model` must come from `train` or `load`, not be a {type(model).__name__}"
        )
    return model

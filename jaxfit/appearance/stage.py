"""What a search does on one level, as both methods see it."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.reductions import reduce_axis
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit.appearance import features
from jaxfit.appearance.arrays import average
from jaxfit.appearance.model import Level
from jaxfit.appearance.octaves import Octaves, Window
from jaxfit.losses import Loss

# `Absolute` has an infinite weight at zero.
_CORNER = 1e-3


class Stage(PyTreeNode):
    """One level of the model, over one image. The loss's scale is in units of `level.noise`."""

    level: Level
    octaves: Octaves
    window: Window
    loss: Loss
    features: str = static_field()

    def samples(self, placement: Array, *, cubic: bool = False) -> list[Array]:
        """The image on the level's grid."""
        x, y = self.level.frame.points.at(placement)
        return self.octaves.read(self.window.octave, x, y, cubic=cubic)

    def texture(self, samples: list[Array]) -> Array:
        """Their features, `(depth, n)`."""
        return features.texture(samples, self.features, self.level.frame.width, self.window.shares)

    def cost(self, difference: Array) -> Array:
        """The mean loss of a texture difference."""
        costs = self.loss.profile(self._in_scales(difference))
        return average(costs, self.window.shares) * self.loss.scale**self.loss.degree

    def unless_flat(self, found: Array, cost: Array) -> Array:
        """`cost`, or infinity: a flat patch's texture of zeros would pass for a fair match."""
        return jnp.where(self.error(found) > 0.5, cost, np.inf)

    def weight(self, difference: Array) -> Array:
        """Each place's weight in the least-squares problem that matches `cost` here."""
        slope = self.loss.slope(jnp.maximum(self._in_scales(difference), _CORNER**2))
        return slope * self.loss.scale ** (self.loss.degree - 2)

    def _in_scales(self, difference: Array) -> Array:
        return squares(difference) / (self.level.noise * self.loss.scale) ** 2

    def error(self, difference: Array) -> Array:
        """The share of a texture's mean square that is in a difference."""
        return average(squares(difference), self.window.shares)


def squares(texture: Array) -> Array:
    """The squared length of each place's channels."""
    return reduce_axis(jnp.add, texture * texture, 0)


class Leg(NamedTuple):
    """How a stage ended.

    Attributes:
        error: See `Stage.error`.
        trail: With `scan`, a row a step: the cost, then the placement.
    """

    placement: Array
    cost: Array
    error: Array
    steps: Array
    status: Array
    trail: Array | None

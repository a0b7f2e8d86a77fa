"""What lines and regressions share: one residual a row, with Gaussian noise."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit.mixture import solver
from jaxfit.mixture.model import HALF_LOG_TAU, Model


class Noise(PyTreeNode):
    """The options `scale`, `shared_scale` and `outliers`, checked."""

    scale: Array | None
    outliers: Array | None
    shared: bool = static_field()

    @classmethod
    def of(cls, scale: Any, shared: bool, outliers: Any, dtype: np.dtype) -> "Noise":
        if scale is not None:
            scale = validation.as_option("scale", scale, dtype, ends="()")
        return cls(scale, solver.as_outliers(outliers, dtype), bool(shared))


def log_densities(residuals: Array, scales: Array) -> Array:
    """Of residuals `(K, lanes)`."""
    peak, precision = -jnp.log(scales) - HALF_LOG_TAU, 1 / scales
    return peak[:, None] - 0.5 * jnp.square(residuals * precision[:, None])


class ResidualModel(Model):
    """Components have `scales`, and `size` other parameters, which that many rows determine."""

    noise: Noise
    unit: Array  # of the residuals
    rounding: Array  # how large, in that unit, a residual can be from rounding alone
    size: int = static_field()

    def fit_scales(
        self, old: Array, variances: Array, mass: Array, heat: Array
    ) -> tuple[Array, Array, Array]:
        """The scales for these mean squares; which of the `old` were flat; which lack rows."""
        flat, least = old < 1.5 * self.rounding, self.size - 0.5
        if self.noise.scale is not None:
            variances, flat = jnp.full_like(old, jnp.square(self.noise.scale / self.unit)), old < 0
        elif self.noise.shared:
            # An empty component has no moments, and a mass of one to divide them by.
            shares = jnp.where(variances != 0, mass, float(np.finfo(mass.dtype).eps) ** 4)
            variances = jnp.full_like(old, jnp.sum(shares * variances) / jnp.sum(shares))
        else:
            least += 1
        floor = jnp.maximum(jnp.square(self.rounding), heat / self.unit / self.unit)
        return jnp.sqrt(jnp.maximum(variances, floor)), flat, mass < least * self.census.grain

    def first_scales(self, scale: Array, count: int, anneal: Array) -> Array:
        """At the start: the given scale or else the fitted one, and at least that of annealing."""
        scale = scale if self.noise.scale is None else self.noise.scale / self.unit
        floor = jnp.maximum(self.rounding, jnp.sqrt(lax.stop_gradient(anneal)) / self.unit)
        return jnp.broadcast_to(jnp.maximum(scale, floor), count)

    def breadth(self, components: PyTree) -> Array:
        return jnp.square(components.scales)

    def signature(self, components: PyTree) -> tuple[PyTree, Array]:
        return components, self.rounding

    def spurious(self, flat: Array, counts: Array) -> Array:
        # Exact data is no accident.
        return flat & ~jnp.all(flat) & (counts < 2 * (self.size + 2))

    def suspect(self, flat: Array) -> Array:
        return jnp.any(flat > 0) & ~jnp.all(flat > 0)

    def freedom(self, count: int) -> int:
        scales = 0 if self.noise.scale is not None else 1 if self.noise.shared else count
        return count * self.size + scales

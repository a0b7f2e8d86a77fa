"""Losses: what a residual of length r costs.

All but `Absolute` are ½r² near zero, and `scale`, in the residual's units, is where they leave it.
A loss is a pytree, so its fields can be batched and differentiated, and changing them never
recompiles.

>>> import jaxfit as jf
>>> print(jf.losses.Huber(1.0)([0.5, 3.0]))
[0.125 2.5  ]
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_sqrt
from jaxfit._tracing.trace_cache import trace_user_function
from jaxfit._tracing.traced_function import TracedFunction

__all__ = [
    "Absolute",
    "Barron",
    "Cauchy",
    "GemanMcClure",
    "Huber",
    "Loss",
    "Squared",
    "Truncated",
    "Tukey",
]


class Loss(PyTreeNode):
    """Base class: the cost is scale² · `profile`((r / scale)²).

    To add a loss, subclass this and write `profile`. Annotated fields become traced parameters.

    >>> import jax.numpy as jnp, jaxfit as jf
    >>> class Welsch(jf.losses.Loss):
    ...     def profile(self, u):
    ...         return -0.5 * jnp.expm1(-u)
    >>> print(Welsch(2.0)(100.0))
    2.0
    """

    scale: Any = 1.0

    degree: ClassVar[int] = 2  # the cost is in the residual's units to this power
    scale_free: ClassVar[bool] = False

    def profile(self, u: Array) -> Array:
        """The cost at scale 1, of the squared residual `u`: u / 2 near zero, and never falling."""
        raise NotImplementedError(f"{type(self).__name__} must define `profile`")

    def slope(self, u: Array) -> Array:
        """Twice the derivative of `profile`."""
        return 2 * jax.jvp(self.profile, (u,), (jnp.ones_like(u),))[1]

    def __call__(self, residual: ArrayLike) -> Array:
        """The cost of each entry of `residual`."""
        return self.scale**self.degree * self.profile(self._normalise(residual))

    def weight(self, residual: ArrayLike) -> Array:
        """ρ'(r) / r, the weight of each entry in reweighted least squares."""
        return self.scale ** (self.degree - 2) * self.slope(self._normalise(residual))

    def _normalise(self, residual: ArrayLike) -> Array:
        floats = validation.as_floats("residual", residual, validation.infer_float_dtype(residual))
        return jnp.square(floats / self.scale)


class Squared(Loss):
    """½r²: least squares, the default."""

    scale_free = True

    def profile(self, u: Array) -> Array:
        return 0.5 * u


class Absolute(Loss):
    """|r|: least absolute deviations."""

    degree = 1
    scale_free = True

    def profile(self, u: Array) -> Array:
        return safe_sqrt(u)

    def slope(self, u: Array) -> Array:
        return jax.lax.rsqrt(u)


class Huber(Loss):
    """½r² up to |r| = c, then c|r| - ½c². Convex."""

    def profile(self, u: Array) -> Array:
        near = u <= 1
        return jnp.where(near, 0.5 * u, jnp.sqrt(jnp.where(near, 1, u)) - 0.5)


class Cauchy(Loss):
    """½c² log(1 + r²/c²)."""

    def profile(self, u: Array) -> Array:
        return 0.5 * jnp.log1p(u)


class Tukey(Loss):
    """(c²/6)(1 - (1 - r²/c²)³) up to |r| = c, and constant beyond."""

    def profile(self, u: Array) -> Array:
        u = jnp.where(u > 1, 1, u)
        return u * (3 - u * (3 - u)) / 6

    def slope(self, u: Array) -> Array:
        return jnp.square(jnp.maximum(1 - u, 0))


class GemanMcClure(Loss):
    """½r² / (1 + r²/c²)."""

    def profile(self, u: Array) -> Array:
        u = jnp.minimum(u, np.finfo(u.dtype).max)
        return 0.5 * u / (1 + u)

    def slope(self, u: Array) -> Array:
        return jnp.square(1 / (1 + u))


class Truncated(Loss):
    """½ min(r², c²)."""

    def profile(self, u: Array) -> Array:
        return 0.5 * jnp.where(u > 1, 1, u)


class Barron(Loss):
    """Barron's family (2019): c²(b/α)((1 + r²/(bc²))^(α/2) - 1), with b = |α - 2|.

    `alpha` = 2 is squared, 1 pseudo-Huber, 0 Cauchy-like, -2 Geman-McClure-like and -inf Welsch.
    """

    alpha: Any = 1.0

    def profile(self, u: Array) -> Array:
        # Both ends are removable singularities, within rounding of the clipped values.
        eps = float(np.finfo(u.dtype).eps)
        alpha = jnp.maximum(jnp.asarray(self.alpha, u.dtype), -1 / eps)
        bend = jnp.maximum(jnp.abs(alpha - 2), eps)
        log = jnp.log1p(u / bend)
        power = 0.5 * alpha * log
        small = jnp.abs(power) < eps ** (1 / 3)
        exact = jnp.expm1(power) / jnp.where(small, 1, power)
        return 0.5 * bend * log * jnp.where(small, 1 + power * (0.5 + power / 6), exact)


class _UserLoss(Loss):
    """A user's loss as traced at this call, so that what its `profile` reads is never stale."""

    traced: TracedFunction | None = None

    def profile(self, u: Array) -> Array:
        return jnp.vectorize(self.traced)(u)


def as_loss(loss: Any, dtype: np.dtype) -> Loss:
    """The `loss` option of a solver, checked and cast to `dtype`."""
    if loss is None:
        return Squared(np.ones((), dtype))
    if not isinstance(loss, Loss):
        raise TypeError(f"`loss` must be a `jf.losses.Loss`, such as Huber(1.0), not {loss!r}")
    scale = validation.as_option("loss.scale", loss.scale, dtype, ends="()")
    if type(loss).__module__ != __name__:
        return _UserLoss(scale, trace_user_function("loss", loss.profile, np.zeros((), dtype)))
    others = {
        field.name: validation.as_option(
            f"loss.{field.name}", getattr(loss, field.name), dtype, low=-np.inf
        )
        for field in dataclasses.fields(loss)[1:]
        if not isinstance(loss, _UserLoss)
    }
    return loss.replace(scale=scale, **others)

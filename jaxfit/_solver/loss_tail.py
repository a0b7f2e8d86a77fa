"""Losses at residuals whose squares overflow.

Far beyond its scale, the derivative of a loss is a power of the residual, so it is extrapolated.
"""

from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional


class Loss(Protocol):
    """The part of `jaxfit.losses.Loss` that this module uses."""

    @property
    def scale(self) -> Any: ...

    def __call__(self, residual: Array, /) -> Array: ...

    def weight(self, residual: Array, /) -> Array: ...


def compute_losses(loss: Loss, residuals: Array) -> Array:
    """Return `loss(residuals)`."""
    limit, clipped = _clip_residuals(loss, residuals)
    has_tail = jnp.any(jnp.abs(residuals) > limit)
    return loss(clipped) + run_conditional(
        has_tail, lambda: integrate_tail(loss, residuals, limit), jnp.zeros_like(residuals)
    )


def integrate_tail(loss: Loss, residuals: Array, limit: Array) -> Array:
    """Return ρ(r) - ρ(`limit`) for each residual beyond `limit`, and zero for the others."""
    slope, exponent, log_ratios = _fit_power_law(loss, residuals, limit)
    exponent = jnp.where(exponent == -1, np.finfo(limit.dtype).eps, exponent + 1)
    return slope * limit * (jnp.expm1(exponent * log_ratios) / exponent)


def compute_weights_and_slopes(loss: Loss, residuals: Array) -> tuple[Array, Array]:
    """Return ρ'(r) / r and ρ'(r). The first may underflow where the second does not."""
    limit, clipped = _clip_residuals(loss, residuals)
    weights = loss.weight(clipped)

    def extrapolate() -> tuple[Array, Array]:
        _, exponent, log_ratios = _fit_power_law(loss, residuals, limit)
        slopes = weights * clipped * jnp.exp(exponent * log_ratios)
        return weights * jnp.exp((exponent - 1) * log_ratios), slopes

    has_tail = jnp.any(jnp.abs(residuals) > limit)
    return run_conditional(has_tail, extrapolate, (weights, weights * clipped))


def _clip_residuals(loss: Loss, residuals: Array) -> tuple[Array, Array]:
    limit = lax.stop_gradient(loss.scale) * float(np.finfo(residuals.dtype).max) ** 0.25
    return limit, jnp.where(jnp.abs(residuals) > limit, jnp.sign(residuals) * limit, residuals)


def _fit_power_law(loss: Loss, residuals: Array, limit: Array) -> tuple[Array, Array, Array]:
    """Return ρ'(`limit`), the exponent of ρ' there, and max(log(|r| / `limit`), 0)."""
    weight, half_weight = loss.weight(limit), loss.weight(limit / 2)
    ratio = lax.stop_gradient(jnp.where(weight > 0, 2 * weight / half_weight, 0.25))
    exponent = jnp.log(ratio) / float(np.log(2))  # `log2` is not fusible.
    is_beyond = jnp.abs(residuals) > limit
    log_magnitudes = jnp.log(jnp.where(is_beyond, jnp.abs(residuals), 1))
    return weight * limit, exponent, jnp.where(is_beyond, log_magnitudes - jnp.log(limit), 0)

"""Elementwise functions whose values and derivatives are finite at zero."""

import jax
from jax import Array, lax


@jax.custom_jvp
def safe_sqrt(square: Array) -> Array:
    """Return the square root, with a derivative of zero at zero."""
    return lax.sqrt(square)


@jax.custom_jvp
def safe_reciprocal(value: Array) -> Array:
    """Return 1 / `value`, or zero where `value` is zero."""
    return lax.select(value == 0, value, 1 / value)


safe_reciprocal.defjvps(lambda tangent, inverse, _: -(tangent * inverse) * inverse)
safe_sqrt.defjvps(lambda tangent, root, _: tangent * (0.5 * safe_reciprocal(root)))

"""Bisection over the bit patterns of floats: it covers every magnitude, and needs no sort."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.reductions import compute_sum


def bisect_floats(
    is_below: Callable[[Array], Array], like: Array, *, mantissa_bit_count: int = 0
) -> Array:
    """Return the largest finite value for which `is_below` holds, or zero, shaped as `like`.

    `is_below` must hold up to some value and not beyond. The result is truncated to
    `mantissa_bit_count` bits after the leading one.
    """
    limits, integer_dtype = np.finfo(like.dtype), np.dtype(f"i{like.dtype.itemsize}")

    def try_bit(index: Array, bits: Array) -> Array:
        trial = bits | (np.ones((), integer_dtype) << (limits.bits - 2 - index).astype(bits.dtype))
        value = lax.bitcast_convert_type(trial, like.dtype)
        return jnp.where((value < np.inf) & is_below(value), trial, bits)

    start = jnp.zeros(like.shape, integer_dtype)
    bits = run_fori_loop(int(limits.nexp) + mantissa_bit_count, try_bit, start)
    return lax.bitcast_convert_type(bits, like.dtype)


def estimate_median_magnitude(values: Array, mask: Array) -> Array:
    """Return the power of two at or below the median of `abs(values[mask])`, without a gradient."""
    magnitudes, weights = jnp.abs(lax.stop_gradient(values)), mask.astype(values.dtype)

    def is_below_median(trial: Array) -> Array:
        votes = insert_fusion_barrier(jnp.where(magnitudes >= trial, weights, -weights))
        return compute_sum(votes) > 0

    return bisect_floats(is_below_median, jnp.zeros((), values.dtype))

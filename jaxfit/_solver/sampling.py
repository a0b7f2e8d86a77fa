"""Counter-based random sampling of row indices, including the minimal samples of RANSAC.

The random bits are a hash of a counter. That is several times cheaper than `jax.random`, is
fusible, and is of sufficient quality for selecting rows.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.indexing import take_clipped

_GOLDEN_RATIO_32 = np.uint32(0x9E3779B9)  # 2³² / φ
_MAX_REJECTION_ATTEMPTS = 32


def derive_seed(key: Array) -> Array:
    """Hash a PRNG key, typed or raw, to one uint32."""
    seed = jnp.asarray(_GOLDEN_RATIO_32)
    for word in jax.random.key_data(key):
        seed = _mix_bits(seed ^ word) + _GOLDEN_RATIO_32
    return seed


def fold_in_seed(seed: Array, stream_index: ArrayLike) -> Array:
    """Return an independent seed for each `stream_index`."""
    return _mix_bits(
        seed ^ _mix_bits(jnp.asarray(stream_index).astype(np.uint32) + _GOLDEN_RATIO_32)
    )


def _mix_bits(bits: Array) -> Array:
    """Apply the finalizer of MurmurHash3."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def _bits_to_uniform(bits: Array) -> Array:
    return (bits >> 8).astype(np.int32).astype(np.float32) * np.float32(2.0**-24)


def draw_uniform(seed: Array, counter: ArrayLike) -> Array:
    """Return a float32 in [0, 1) for each element of the integer array `counter`."""
    return _bits_to_uniform(
        _mix_bits(jnp.asarray(counter).astype(np.uint32) * _GOLDEN_RATIO_32 + seed)
    )


def _uniform_to_index(fraction: Array, limit: Array) -> Array:
    return jnp.minimum((fraction * limit.astype(np.float32)).astype(np.int32), limit - 1)


def draw_minimal_samples(
    seed: Array, sample_indices: Array, sample_size: int, population_size: Array
) -> Array:
    """Return `sample_size` distinct integers below `population_size`, as one column per sample.

    Every subset is equally likely (Floyd's algorithm). `population_size` is a scalar or has one
    element per sample. Where it is smaller than `sample_size`, the integers repeat.
    """
    chosen: list[Array] = []
    for k in range(sample_size):
        upper_bound = jnp.maximum(population_size - sample_size + k, 0)
        candidate = _uniform_to_index(
            draw_uniform(seed, sample_indices * sample_size + k), upper_bound + 1
        )
        is_duplicate = jnp.zeros(candidate.shape, bool)
        for previous in chosen:
            is_duplicate |= candidate == previous
        chosen.append(jnp.where(is_duplicate, upper_bound, candidate))
    return jnp.stack(chosen)


def draw_low_discrepancy_indices(seed: Array, length: int, population_size: Array) -> Array:
    """Return `length` integers below `population_size`, from a golden-ratio sequence."""
    fractions = _bits_to_uniform(lax.iota(np.uint32, length) * _GOLDEN_RATIO_32 + seed)
    return _uniform_to_index(fractions, jnp.maximum(population_size, 1))


def draw_masked_rows(seed: Array, count: int, row_mask: Array) -> Array:
    """Draw `count` indices at which `row_mask` is true, with replacement.

    Rejection sampling makes a fixed number of attempts, so if `row_mask` is rarely true, it is
    false at some of the indices.
    """
    counters = lax.iota(np.int32, count) * _MAX_REJECTION_ATTEMPTS
    row_count = jnp.asarray(len(row_mask), np.int32)

    def redraw(k: Array, rows: Array) -> Array:
        return jnp.where(
            take_clipped(row_mask, rows),
            rows,
            _uniform_to_index(draw_uniform(seed, counters + k + 1), row_count),
        )

    return run_fori_loop(
        _MAX_REJECTION_ATTEMPTS - 1,
        redraw,
        _uniform_to_index(draw_uniform(seed, counters), row_count),
    )


def order_valid_rows_first(row_mask: Array, priority: Array | None = None) -> tuple[Array, Array]:
    """Return row indices, unmasked first and by descending `priority`, and the unmasked count."""
    valid_count = jnp.sum(row_mask, dtype=np.int32)
    rows = lax.iota(np.int32, len(row_mask))
    if priority is not None:
        # A hash breaks ties, because the row order may be correlated with the data.
        keys = (
            ~row_mask,
            -lax.stop_gradient(priority),
            rows.astype(np.uint32) * _GOLDEN_RATIO_32,
            rows,
        )
        return lax.sort(keys, num_keys=3)[-1], valid_count
    indices = jnp.where(row_mask, jnp.cumsum(row_mask, dtype=np.int32) - 1, len(row_mask))
    return jnp.zeros_like(rows).at[indices].set(rows, mode="drop"), valid_count

"""Boolean images with 32 rows to a word, which makes flooding and listing their pixels cheap."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop, run_while_loop
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.indexing import gather_rows
from jaxfit._backend.reductions import compute_sum
from jaxfit._core.pytree import PyTreeNode
from jaxfit.voting.kernels import apart

BITS = 32
_PLACES = np.arange(BITS, dtype=np.uint32)[:, None]


def word_rows(height: int) -> int:
    """The number of rows of words that hold an image."""
    return -(-height // BITS)


@fuse_kernel
def pack(mask: Array) -> Array:
    """Words of shape `(ceil(H / 32), W)`. Bit b of word (i, x) is `mask[32 i + b, x]`."""
    return pack_above(apart(jnp.pad, mask, ((0, -len(mask) % BITS), (0, 0))), False)


def pack_above(values: Array, level: Any) -> Array:
    """`pack(values > level)`, for a multiple of 32 rows."""

    def words() -> Array:
        rows = values.reshape(-1, BITS, values.shape[1])
        bits = (jnp.where(rows[:, b] > level, 1 << _PLACES[b], 0) for b in range(BITS))
        return functools.reduce(jnp.bitwise_or, bits)

    return apart(words)


def cropped(words: Array, height: int) -> Array:
    """`words` without the pixels from row `height` on."""
    last = lax.broadcasted_iota(np.int32, words.shape, 0) == height // BITS
    return jnp.where(last, words & np.uint32((1 << height % BITS) - 1), words)


def unpack(words: Array, height: int) -> Array:
    """The inverse of `pack`."""
    bits = apart(lambda words: words[:, None] & (1 << _PLACES) != 0, words)
    return bits.reshape(-1, words.shape[1])[:height]


def count(words: Array) -> Array:
    """The number of set pixels."""
    return compute_sum(lax.population_count(words).astype(np.int32)).astype(np.int32)


@fuse_kernel
def flood(seeds: Array, allowed: Array) -> tuple[Array, Array]:
    """The `allowed` pixels that are 8-connected to a seed, and the number of sweeps taken."""
    rows, width = seeds.shape
    # With a blank column between rows, and blank rows around them, neighbours are flat shifts.
    stride = width + 1
    seeds, allowed = (jnp.pad(words, ((0, 0), (0, 1))).ravel() for words in (seeds, allowed))

    def sweep(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        reached, _, sweeps = state
        padded = jnp.pad(reached, stride + 1)
        wide = padded[:-2] | padded[1:-1] | padded[2:]
        above, level, below = wide[: -2 * stride], wide[stride:-stride], wide[2 * stride :]
        grown = allowed & (level | level << 1 | level >> 1 | above >> 31 | below << 31)
        grown |= allowed & ~(allowed + grown)  # a carry runs down a whole column of set bits
        return grown, jnp.any(grown != reached), sweeps + 1

    start = seeds, jnp.any(seeds != 0), jnp.zeros((), np.int32)
    reached, _, sweeps = run_while_loop(lambda state: state[1], sweep, start)
    return reached.reshape(rows, stride)[:, :width], sweeps


class Listing(PyTreeNode):
    """The set pixels of packed `words`, numbered. `before` counts those in earlier words."""

    words: Array
    before: Array
    count: Array

    @classmethod
    def of(cls, words: Array) -> "Listing":
        counts = lax.population_count(words).ravel().astype(np.int32)
        running = jnp.cumsum(counts, dtype=np.int32)
        return cls(words, running - counts, running[-1])

    @fuse_kernel
    def pixels(self, ranks: Array) -> tuple[Array, Array]:
        """The x and y of the pixels with these numbers. Past `count` they are the last pixel's."""
        ranks = jnp.clip(ranks, 0, jnp.maximum(self.count - 1, 0))
        size, width = self.before.size, self.words.shape[1]
        depth = size.bit_length()

        def halve(level: Array, word: Array) -> Array:
            further = jnp.minimum(word + (np.int32(1 << depth - 1) >> level), size - 1)
            return jnp.where(gather_rows(self.before, further) <= ranks, further, word)

        def locate(bits: Array, skipped: Array, word: Array) -> Array:
            bit = jnp.zeros_like(bits)
            for step in (16, 8, 4, 2, 1):
                below = lax.population_count(bits & ((np.uint32(1) << (bit + step)) - 1))
                bit = jnp.where(below.astype(np.int32) <= skipped, bit + step, bit)
            y = lax.div(word, np.int32(width)) * BITS + bit.astype(np.int32)
            return jnp.where(bits == 0, 0, y)

        word = run_fori_loop(depth, halve, jnp.zeros_like(ranks))
        bits, first = gather_rows(self.words.ravel(), word), gather_rows(self.before, word)
        return lax.rem(word, np.int32(width)), apart(locate, bits, ranks - first, word)

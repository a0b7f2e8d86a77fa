"""A chain of stencils over a large image, run a few rows at a time so that it stays in cache."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxfit._backend.dispatch import dispatch_by_platform
from jaxfit._backend.fusion import fuse_kernel, run_sequential_kernel
from jaxfit._core.pytree import PyTree
from jaxfit.voting.bitmaps import BITS

# An image of up to this many values stays in cache whole.
_CACHED = 1 << 16


def needs_bands(image: Array) -> bool:
    """Whether `by_bands` pays."""
    return image.size > _CACHED and len(image) > 2 * BITS


def by_bands(band: Callable[..., PyTree], height: int, *args: PyTree) -> PyTree:
    """`band(0, height, *args)`, with no gradient.

    `band(first, size, *args)` returns what comes of `size` rows from row `first`, as arrays that
    are joined along their first axis. Sizes are multiples of 32; a CPU takes 32 rows at a time.
    """

    def one_by_one(*args: PyTree) -> PyTree:
        firsts = np.arange(0, height, BITS, dtype=np.int32)
        return lax.map(fuse_kernel(lambda first: band(first, BITS, *args)), firsts)

    def banded(*args: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x: lax.collapse(x, 0, 2), run_sequential_kernel(one_by_one, *args)
        )

    return dispatch_by_platform(
        banded, functools.partial(band, 0, height), *lax.stop_gradient(args)
    )


def rows_from(array: Array, first: Any, size: int) -> Array:
    """`array[first : first + size]`, where `first` may be traced."""
    return lax.dynamic_slice_in_dim(array, first, size, allow_negative_indices=False)

"""Sparse matrices that join each point of a grid to its neighbours, and their direct solution."""

import math
from collections.abc import Callable, Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.fusion import materialize_result
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._image.filters import pad_axis
from jaxfit._linalg.block_tridiagonal import BlockTridiagonalFactor, invert_gauss_jordan

Offset = tuple[int, ...]

# Up to this many unknowns are one dense block.
_ONE_BLOCK = 150
# Added to the diagonal of a factored matrix, in eps: rounding must not make a pivot negative.
_JITTER = 4


class Stencil(PyTreeNode):
    """(Ax)[p] = row_sums[p] · x[p] + Σ couplings[o][p] · (x[p + o] - x[p]).

    The diagonal is implied. Stored, its rounding would swamp couplings a million times weaker.

    Attributes:
        couplings: `(k, ..., k, *grid)`, with the offset zero, which holds zeros, in the middle.
        offsets: Those whose couplings may be other than zero.
    """

    couplings: Array
    row_sums: Array
    offsets: tuple[Offset, ...] = static_field()

    @classmethod
    def of(cls, couplings: Mapping[Offset, Array], row_sums: Array) -> "Stencil":
        """From the entries off the diagonal, which are zero where they would leave the grid."""
        radius = max(abs(k) for offset in couplings for k in offset)
        zero = 0 * next(iter(couplings.values()))  # under a sharded `vmap`, batched like the rest
        planes = [couplings.get(offset, zero) for offset in box(radius, row_sums.ndim)]
        shape = (2 * radius + 1,) * row_sums.ndim + row_sums.shape
        return cls(jnp.stack(planes).reshape(shape), row_sums, tuple(couplings))

    @property
    def grid(self) -> tuple[int, ...]:
        return self.row_sums.shape

    @property
    def radius(self) -> int:
        return len(self.couplings) // 2

    def __getitem__(self, offset: Offset) -> Array:
        return self.couplings[tuple(k + self.radius for k in offset)]

    def diagonal(self) -> Array:
        return self.row_sums - sum(self[offset] for offset in self.offsets)

    def __call__(self, x: Array) -> Array:
        """The product with `x`, `(..., *grid)`."""
        # Slices of one padded copy vectorise, where a test of the border for each would not.
        margins = [(0, 0)] * (x.ndim - len(self.grid)) + [(self.radius,) * 2] * len(self.grid)
        padded = materialize_result(lambda: jnp.pad(x, margins))

        def at(offset: Offset) -> Array:
            starts = (k + self.radius for k in offset)
            return padded[..., *(slice(k, k + n) for k, n in zip(starts, self.grid, strict=True))]

        x = at((0,) * len(self.grid))
        return sum((self[o] * (at(o) - x) for o in self.offsets), self.row_sums * x)


def box(radius: int, ndim: int) -> list[Offset]:
    """All offsets up to `radius` along each axis, in the order of `Stencil.couplings`."""
    return [tuple(k - radius for k in index) for index in np.ndindex(*(2 * radius + 1,) * ndim)]


def factor(stencil: Stencil) -> Callable[[Array], Array]:
    """A function that solves for `(C, *grid)`, by block elimination of slabs along the first axis.

    Nothing is pivoted: the matrix is positive semi-definite.
    """
    grid, diagonal = stencil.grid, stencil.diagonal()
    thickness = grid[0] if math.prod(grid) <= _ONE_BLOCK else stencil.radius
    count, slab = -(-grid[0] // thickness), (thickness, *grid[1:])

    def slabs(x: Array) -> Array:
        """From `(K, *grid)` to `(count, size of a slab, K)`."""
        flat = pad_axis(x, 1, 0, count * thickness - grid[0]).reshape(len(x), -1)
        return jnp.moveaxis(flat.reshape(len(x), count, -1), 0, -1)

    # Rows are scaled to a unit diagonal, which also stands in for the empty ones.
    scale = jnp.where(diagonal > 0, 1 / diagonal, 0)
    entries = slabs(stencil.couplings.reshape(-1, *grid) * scale)
    lower, middle, upper = (_block(entries, slab, stencil.radius, step) for step in (-1, 0, 1))
    middle += (1 + _JITTER * np.finfo(scale.dtype).eps) * jnp.eye(
        middle.shape[1], dtype=scale.dtype
    )
    if count == 1:
        inverse = invert_gauss_jordan(middle[0])
        return lambda b: jnp.sum(inverse * (b * scale).reshape(len(b), -1)[:, None], -1).reshape(
            b.shape
        )

    factors = BlockTridiagonalFactor.from_blocks(lower, middle, upper)

    def solve(right: Array) -> Array:
        x = factors.solve(slabs(right * scale))
        flat = jnp.moveaxis(x, -1, 0).reshape(len(right), -1)
        return flat[:, : math.prod(grid)].reshape(right.shape)

    return solve


def _block(entries: Array, slab: tuple[int, ...], radius: int, step: int) -> Array:
    """The dense blocks that join each slab to the one `step` further on."""
    places = np.indices(slab).reshape(len(slab), -1)
    offsets = places[:, None, :] - places[:, :, None]
    offsets[0] += step * slab[0]
    index = np.ravel_multi_index(tuple(offsets + radius), (2 * radius + 1,) * len(slab), "clip")
    index[np.abs(offsets).max(0) > radius] = entries.shape[-1] // 2  # the middle holds zeros
    index += entries.shape[-1] * np.arange(len(index))[:, None]
    return entries.reshape(len(entries), -1)[:, index.astype(np.int32)]

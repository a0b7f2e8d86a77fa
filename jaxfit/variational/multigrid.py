"""A multigrid preconditioner for a `Stencil`, in any number of dimensions.

Each level halves the axes one after another. A point that is dropped takes its value from its two
neighbours in proportion to its couplings with them, so a correction does not cross a weak edge,
and the coarse matrix is PᵀAP. The last level is solved directly.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import materialize_result
from jaxfit._image.filters import pad_axis
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._tracing.sharding import replicate_on_mesh
from jaxfit.variational.stencil import Stencil, box, factor

Solver = Callable[[Array], Array]
Grid = tuple[int, ...]
# For each axis that is halved, `(2, *grid)`: the weights of point i on coarse i // 2 and the next.
Transfers = dict[int, Array]

# A grid is solved directly once its sides are this short, and its cross-section this small.
_LONGEST_SIDE, _LARGEST_SLAB = 66, 100
# By a stencil's radius: the number of sweeps, and the lowest eigenvalue that they aim at.
_SMOOTHING = {1: (2, 0.2), 2: (3, 0.06)}


def multigrid(stencil: Stencil) -> Solver:
    """A linear function near the inverse, for `(C, *grid)`; positive definite if the matrix is."""
    grids = [stencil.grid]
    while max(grids[-1]) > _LONGEST_SIDE or math.prod(grids[-1][1:]) > _LARGEST_SLAB:
        grids.append(tuple(map(_halved, grids[-1])))
    levels = _hierarchy(stencil, grids)
    stencils = [stencil, *(coarse for _, coarse in levels)]
    solve = factor(stencils[-1])
    for depth, (transfers, _) in reversed(list(enumerate(levels))):
        # Along a line, interpolation is exact for first differences, and one visit is enough.
        visits = 2 if depth and (len(transfers) > 1 or stencil.radius > 1) else 1
        solve = _cycle(stencils[depth], transfers, solve, visits)
    return solve


def _halved(size: int) -> int:
    """An even size gains a point beyond its end, so that its last lies between two."""
    return size // 2 + (size != 2)


def _cycle(stencil: Stencil, transfers: Transfers, solve_coarse: Solver, visits: int) -> Solver:
    """Chebyshev sweeps before, between and after the visits to the next level."""
    # Dividing by the absolute row sums puts every eigenvalue below one.
    sizes = (jnp.abs(stencil[offset]) for offset in stencil.offsets)
    damping = materialize_result(lambda: safe_reciprocal(sum(sizes, jnp.abs(stencil.diagonal()))))
    count, lowest = _SMOOTHING[stencil.radius]
    angles = np.pi * (np.arange(count) + 0.5) / count
    sweeps = list(2 / (1 + lowest + (1 - lowest) * np.cos(angles)))
    lengths = np.array([*sweeps, 0] * visits + sweeps, damping.dtype)

    def correct(x: Array, part: Array, _: Array) -> Array:
        for axis, weights in transfers.items():
            part = _restrict(weights, part, axis)
        part = solve_coarse(part)
        for axis, weights in reversed(transfers.items()):
            part = _prolong(weights, part, axis)
        return x + part

    def smooth(x: Array, residual: Array, length: Array) -> Array:
        return x + length * damping * residual

    def solve(right: Array) -> Array:
        # One loop for everything, so that the stencil is compiled once.
        def step(k: Array, x: Array) -> Array:
            length = jnp.asarray(lengths)[k]
            return lax.cond(length == 0, correct, smooth, x, right - stencil(x), length)

        return run_fori_loop(
            len(lengths) - 1, lambda k, x: step(k + 1, x), lengths[0] * damping * right
        )

    return solve


def _every_other(x: Array, axis: int, first: int, count: int) -> Array:
    return lax.slice_in_dim(x, first, first + 2 * count - 1, 2, x.ndim + axis)


def _restrict(weights: Array, fine: Array, axis: int) -> Array:
    count = _halved(fine.shape[axis])
    own, following = materialize_result(lambda: pad_axis(weights[:, None] * fine, axis, 1, 2))
    before, even, odd = (
        _every_other(x, axis, k, count) for k, x in enumerate((following, own, own))
    )
    return materialize_result(lambda: before + even + odd)


def _prolong(weights: Array, coarse: Array, axis: int) -> Array:
    size = weights.shape[axis]
    twice = materialize_result(lambda: jnp.repeat(coarse, 2 + (size == 2), axis))
    own, following = (lax.slice_in_dim(twice, k, k + size, axis=twice.ndim + axis) for k in (0, 1))
    return materialize_result(lambda: weights[0] * own + weights[1] * following)


def _hierarchy(stencil: Stencil, grids: Sequence[Grid]) -> list[tuple[Transfers, Stencil]]:
    """The way down from each grid but the last."""
    if len(grids) == 1:
        return []
    transfers, coarse = _coarsen(stencil)
    if len(grids) < 4 or any(2 in grid for grid in grids[1:-1]):
        return [(transfers, coarse), *_hierarchy(coarse, grids[1:])]

    # Rows of zeros change nothing, so the other levels share one compiled loop at this size.
    def step(fine: Stencil, _: None) -> tuple[Stencil, tuple[Transfers, Stencil]]:
        level = _coarsen(fine)
        return _resized(level[1], fine.grid), level

    stacked = lax.scan(step, replicate_on_mesh(coarse), length=len(grids) - 2)[1]
    levels = [(transfers, coarse)]
    for k, (above, below) in enumerate(itertools.pairwise(grids[1:])):
        padded, coarse = jax.tree.map(lambda x, k=k: x[k], stacked)
        ndim = len(above)
        transfers = {a: _resized(w, below[: ndim + a] + above[a:]) for a, w in padded.items()}
        levels.append((transfers, _resized(coarse, below)))
    return levels


def _resized(tree: Any, grid: Grid) -> Any:
    """Cropped, or padded with zeros."""

    def resize(x: Array) -> Array:
        x = x[..., *map(slice, grid)]
        return jnp.pad(
            x, [(0, n - m) for n, m in zip(x.shape[: -len(grid)] + grid, x.shape, strict=True)]
        )

    return jax.tree.map(resize, tree)


def _coarsen(stencil: Stencil) -> tuple[Transfers, Stencil]:
    transfers = {}
    for axis, size in enumerate(stencil.grid, -len(stencil.grid)):
        if size > 1:
            transfers[axis], stencil = _coarsen_along(stencil, axis)
    return transfers, stencil


def _coarsen_along(stencil: Stencil, axis: int) -> tuple[Array, Stencil]:
    diagonal = materialize_result(stencil.diagonal)
    weights, shortfall = _interpolation(stencil, diagonal, axis)
    # The row sums are PᵀA(P1), in which P1 = 1 - shortfall is never rounded.
    kept = materialize_result(lambda: stencil.row_sums - stencil(shortfall))
    row_sums = _restrict(weights, kept[None], axis)[0]
    offsets = tuple(filter(any, box(stencil.radius, diagonal.ndim)))
    return weights, Stencil(_galerkin(stencil, diagonal, weights, axis), row_sums, offsets)


def _interpolation(stencil: Stencil, diagonal: Array, axis: int) -> tuple[Array, Array]:
    """The weights along `axis`, and by how much those of each point fall short of one."""

    def pull(side: int) -> Array:
        if stencil.radius > 1:  # second differences need straight lines reproduced
            return jnp.maximum(diagonal - stencil.row_sums, 0) / 2
        return jnp.maximum(-sum(stencil[o] for o in stencil.offsets if o[axis] == side), 0)

    left, right = materialize_result(lambda: (pull(-1), pull(1)))
    if stencil.grid[axis] == 2:
        left, right = left + right, jnp.zeros_like(right)
    held = jnp.maximum(stencil.row_sums, 0)
    is_odd = lax.broadcasted_iota(np.int32, held.shape, held.ndim + axis) & 1 == 1
    share = jnp.where(is_odd, safe_reciprocal(left + right + held), 0)
    weights = jnp.stack([jnp.where(is_odd, left * share, 1), right * share])
    return materialize_result(lambda: (weights, jnp.where(is_odd & (share == 0), 1, held * share)))


def _galerkin(stencil: Stencil, diagonal: Array, weights: Array, axis: int) -> Array:
    """The couplings of PᵀAP."""
    ndim, radius, grid = diagonal.ndim, stencil.radius, stencil.grid
    count, margin, offsets = _halved(grid[axis]), radius + 2, box(radius, diagonal.ndim)
    is_diagonal = np.reshape([not any(o) for o in offsets], (2 * radius + 1,) * ndim + (1,) * ndim)
    matrix = jnp.where(is_diagonal, diagonal, stencil.couplings)
    matrix = materialize_result(lambda: pad_axis(matrix, axis, margin, margin))
    padded = materialize_result(lambda: jnp.pad(weights, [(0, 0), *[(margin, margin)] * ndim]))

    def moved(offset: tuple[int, ...]) -> Array:
        spans = [slice(margin + k, margin + k + n) for k, n in zip(offset, grid, strict=True)]
        spans[axis] = slice(None)
        return padded[:, *spans]

    # The weights of the columns, for every offset across the axis at once.
    across = materialize_result(lambda: jnp.stack([moved(o) for o in offsets if o[axis] == 0], 1))
    across = across.reshape(2, *[2 * radius + 1] * (ndim - 1), *across.shape[2:])

    def at(x: Array, place: int) -> Array:
        """For each coarse point, `x` at the fine one `place` further on."""
        return _every_other(x, axis, margin + place, count)

    def share(of: Array, place: int, coarse: int) -> Array | int:
        side = place - 2 * coarse
        return at(of[int(side < 0)], place) if side else 1

    def couplings(coarse: int) -> Array:
        parts = [
            share(moved((0,) * ndim), row, 0)
            * at(lax.index_in_dim(matrix, column - row + radius, ndim + axis, False), row)
            * share(across, column, coarse)
            for row in (-1, 0, 1)
            for column in range(2 * coarse - 1, 2 * coarse + 2)
            if abs(column - row) <= radius
        ]
        return sum(parts[1:], parts[0])

    planes = materialize_result(
        lambda: [couplings(coarse) for coarse in range(-radius, radius + 1)]
    )
    return materialize_result(lambda: jnp.where(is_diagonal, 0, jnp.stack(planes, ndim + axis)))

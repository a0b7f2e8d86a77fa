"""Gaussian filtering in a feature space, on the permutohedral lattice (Adams et al., 2010).

Each point lies in a simplex of the lattice. A filter splats values onto its corners, blurs along
each of the d + 1 lattice directions, and slices the result at the points.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import run_unfused_call
from jaxfit._backend.indexing import gather_rows, scatter_rows
from jaxfit._image.sparse_lattice import CellKeys, SparseLattice

# Above this feature magnitude, float32 cannot resolve a position within a simplex.
MAX_FEATURE_MAGNITUDE = 1e5
# Lattice capacities, in vertices per point, that are compiled in addition to the worst case.
_CAPACITY_FRACTIONS = 1 / 4, 1
# Up to this many channels are faster to filter separately than together.
_MAX_SEPARATE_CHANNELS = 2


def call_with_bilateral_filter[Output](
    features: Sequence[Array], function: Callable[[Callable[[Array], Array]], Output]
) -> Output:
    """Return `function(apply)`, where `apply` filters `(C, ...)` values using d `features` arrays.

    Up to a constant factor, `apply` returns Σ exp(-‖f_p - f_q‖² / 2) · value_q at each point p. It
    is differentiable in the values and the features.
    """
    corner_count, point_count = len(features) + 1, features[0].size
    if corner_count**2 * point_count >= 2**31:
        raise ValueError(
            f"{point_count} points with {corner_count - 1} features are too many for a bilateral "
            "filter: the limit on (features + 1)² · points is 2**31. Use fewer channels, or tiles."
        )
    keys, weights = _find_enclosing_simplices([feature.ravel() for feature in features])
    vertices = SparseLattice.from_keys(keys)
    steps = CellKeys.from_coordinates(list(corner_count * np.eye(corner_count, dtype=np.int32) - 1))

    def call_with_lattice(capacity: int) -> Output:
        neighbors = vertices.find_neighbors(steps, capacity)
        return function(_Lattice(weights, vertices.cell_indices, *neighbors).apply)

    return vertices.call_with_capacity(
        call_with_lattice, [point_count * size for size in _CAPACITY_FRACTIONS]
    )


class _Lattice(NamedTuple):
    weights: Array  # (d + 1, points), on the corners of each point's simplex
    corners: Array
    next_vertices: Array  # (d + 1, vertices)
    previous_vertices: Array

    def apply(self, values: Array) -> Array:
        flat = values.reshape(len(values), -1)
        if len(flat) <= _MAX_SEPARATE_CHANNELS:
            channels = [self._filter(row[:, None]).T for row in flat]
            return jnp.concatenate(channels).reshape(values.shape)
        return self._filter(run_unfused_call(jnp.transpose, flat)).T.reshape(values.shape)

    def _filter(self, values: Array) -> Array:
        def blur(grid: Array, links: tuple[Array, Array]) -> tuple[Array, None]:
            forward, backward = (grid.at[link].get(mode="fill", fill_value=0) for link in links)
            # Taps that sum to 1 would halve an isolated vertex per pass, and underflow for large d.
            return grid + (forward + backward) / 2, None

        def slice_grid(grid: Array, weights: Array, corners: Array) -> Array:
            parts = [
                w[:, None] * gather_rows(grid, indices)
                for w, indices in zip(weights, corners, strict=True)
            ]
            return sum(parts[1:], parts[0])

        grid = jnp.zeros_like(values, shape=(self.next_vertices.shape[1], values.shape[1]))
        contributions = run_unfused_call(
            lambda weights, x: weights[:, :, None] * x, self.weights, values
        )
        grid = scatter_rows(lax.scatter_add, grid, self.corners, contributions)
        grid = lax.scan(blur, grid, (self.next_vertices, self.previous_vertices))[0]
        return run_unfused_call(slice_grid, grid, self.weights, self.corners)


def _find_enclosing_simplices(features: list[Array]) -> tuple[CellKeys, Array]:
    """Return the corner keys and barycentric weights of each point's simplex, both `(d + 1, n)`.

    Corner 0 has coordinates that are multiples of d + 1 and sum to 0. The other corners follow from
    the ranks of the point's offsets from it.
    """
    size = len(features) + 1
    row, column = np.indices((size, size - 1))
    basis = (row <= column) - (row == column + 1) * (column + 1)
    # This scaling gives the blur a standard deviation of 1. Coordinates are in units of d + 1.
    basis = (basis * np.sqrt(2 / 3 / ((column + 1) * (column + 2)))).astype(features[0].dtype)
    elevated = run_unfused_call(
        lambda f: sum(basis[:, k, None] * f[k] for k in range(size - 1)), features
    )
    corner_index = lax.broadcasted_iota(np.int32, (size, 1), 0)

    def rank_offsets(elevated: Array) -> Array:
        nearest = [jnp.floor(row + 0.5) for row in elevated]
        offsets, offset = map(jnp.subtract, elevated, nearest), elevated - jnp.floor(elevated + 0.5)
        is_greater = (
            jnp.where(k < corner_index, x >= offset, x > offset) for k, x in enumerate(offsets)
        )
        # The nearest multiples may not sum to 0. The coordinates of extreme rank absorb the sum.
        coordinate_sum = sum(nearest[1:], nearest[0]).astype(np.int32)
        return sum((a.astype(np.int32) for a in is_greater), coordinate_sum).astype(rank_dtype)

    def iterate_axes(elevated: Array, ranks: Array) -> Iterator[tuple[Array, Array, Array]]:
        """Yield, per axis: corner 0, the point's offset from it, and the rank of that offset."""
        for row, rank in zip(elevated, ranks.astype(np.int32), strict=True):
            wraps = (rank < 0).astype(np.int32) - (rank >= size).astype(np.int32)
            origin = jnp.floor(row + 0.5).astype(np.int32) + wraps
            yield origin, row - origin.astype(row.dtype), rank + size * wraps

    def compute_weights(elevated: Array, ranks: Array) -> Array:
        contributions = (
            jnp.where(rank + corner_index == size - 1, offset, 0)
            - jnp.where((rank + corner_index == size) | (rank + corner_index == 0), offset, 0)
            for _, offset, rank in iterate_axes(elevated, ranks)
        )
        return sum(contributions, (corner_index == 0).astype(elevated.dtype))

    def compute_corner_keys(elevated: Array, ranks: Array) -> CellKeys:
        axes = iterate_axes(elevated, ranks)
        return CellKeys.from_coordinates(
            [
                size * (origin - (rank + corner_index >= size)) + corner_index
                for origin, _, rank in axes
            ]
        )

    # Writing to new memory costs more than arithmetic, so only the ranks are stored.
    rank_dtype = np.min_scalar_type(-2 * size)
    ranks = run_unfused_call(rank_offsets, lax.stop_gradient(elevated))
    keys = run_unfused_call(compute_corner_keys, elevated, ranks)
    return keys, run_unfused_call(compute_weights, elevated, ranks)

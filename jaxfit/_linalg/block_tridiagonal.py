"""Block LU factorization, without pivoting, of a positive semidefinite block-tridiagonal matrix."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import fuse_kernel, materialize_result
from jaxfit._backend.matmul import multiply_matrices
from jaxfit._tracing.sharding import replicate_on_mesh


class BlockTridiagonalFactor(NamedTuple):
    """The inverses of the pivot blocks, and the multipliers. Each is `(count, size, size)`."""

    inverses: Array
    lower_multipliers: Array
    upper_multipliers: Array

    @classmethod
    def from_blocks(cls, lower: Array, diagonal: Array, upper: Array) -> Self:
        """Factor the matrix with these blocks in each block row. Its diagonal must be about 1."""

        @fuse_kernel
        def eliminate(
            previous_upper: Array, row: tuple[Array, ...]
        ) -> tuple[Array, tuple[Array, ...]]:
            inverse = invert_gauss_jordan(row[1] - multiply_matrices(row[0], previous_upper))
            upper_multipliers = multiply_matrices(inverse, row[2])
            return upper_multipliers, (
                inverse,
                multiply_matrices(inverse, row[0]),
                upper_multipliers,
            )

        start = replicate_on_mesh(jnp.zeros_like(diagonal[0]))
        return cls(*lax.scan(eliminate, start, (lower, diagonal, upper))[1])

    def solve(self, rhs: Array) -> Array:
        """Solve for `rhs` of shape `(count, size, columns)`."""

        @fuse_kernel
        def substitute(previous_x: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
            x = row[0] - multiply_matrices(row[1], previous_x)
            return x, x

        x = self.inverses @ rhs
        for blocks, reverse in ((self.lower_multipliers, False), (self.upper_multipliers, True)):
            x = lax.scan(
                substitute, replicate_on_mesh(jnp.zeros_like(x[0])), (x, blocks), reverse=reverse
            )[1]
        return x


def invert_gauss_jordan(matrix: Array) -> Array:
    """Invert `matrix` by Gauss-Jordan elimination, with pivots clamped to at least eps.

    The clamp assumes that `matrix` is a Schur complement of a matrix with a unit diagonal.
    """
    indices, min_pivot = lax.iota(np.int32, len(matrix)), np.finfo(matrix.dtype).eps

    def eliminate_pivot(k: Array, table: Array) -> Array:
        is_pivot = indices == k
        row, column = (lax.dynamic_index_in_dim(table, k, axis, False) for axis in (0, 1))
        pivot = jnp.maximum(jnp.abs(row[k]), min_pivot)
        row, column = materialize_result(
            lambda: (jnp.where(is_pivot, 1, row) / pivot, jnp.where(is_pivot, -1, column))
        )
        return jnp.where(is_pivot[:, None] | is_pivot, 0, table) - column[:, None] * row

    return run_fori_loop(len(matrix), eliminate_pivot, matrix)

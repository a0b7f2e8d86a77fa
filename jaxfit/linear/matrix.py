"""The matrix of a linear problem, and its products, whichever way it lies in memory.

Small kernels want each column as a vector. A large matrix stays as the caller gave it, a row at a
time, since transposing it would cost as much as ten products with a vector.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxfit._backend.cpu.fusible_primitives import MAX_KERNEL_ARRAY_SIZE
from jaxfit._backend.fusion import run_unfused_call
from jaxfit._backend.indexing import gather_rows
from jaxfit._backend.matmul import combine_rows, dot_large_matrix, dot_rows, multiply_tiled_matrices
from jaxfit._core.pytree import PyTreeNode, register_serialization, static_field
from jaxfit._linalg.safe_math import safe_sqrt
from jaxfit.linear import products

# Shorter rows do not fill a vector instruction.
_SHORTEST_ROW = 16


@register_serialization
class Matrix(PyTreeNode):
    """A, of n rows and p columns. `array` has shape `(n, p)` if `by_row`, and else `(p, n)`."""

    array: Array
    by_row: bool = static_field(default=False)

    @classmethod
    def of(cls, rows: Array) -> "Matrix":
        """From shape `(n, p)`, laid out for products."""
        matrix = cls(rows, by_row=True)
        stays = rows.size > MAX_KERNEL_ARRAY_SIZE and rows.shape[1] >= _SHORTEST_ROW
        return matrix if stays else cls(matrix.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        """`(p, n)`."""
        return self.array.shape[::-1] if self.by_row else self.array.shape

    @property
    def columns(self) -> Array:
        """Shape `(p, n)`."""
        if not self.by_row:
            return self.array
        if self.array.size <= MAX_KERNEL_ARRAY_SIZE:
            return self.array.T
        # Stored, or each use would transpose it again.
        return run_unfused_call(lambda rows: rows.T.ravel(), self.array).reshape(self.shape)

    def transposed(self) -> "Matrix":
        """Aᵀ."""
        if self.array.size > MAX_KERNEL_ARRAY_SIZE:
            return self.replace(by_row=not self.by_row)
        return Matrix(self.columns.T)

    def down(self, vector: Array) -> Array:
        """One number a row, shaped to broadcast against `array`."""
        return vector[:, None] if self.by_row else vector

    def across(self, vector: Array) -> Array:
        """One number a column, shaped to broadcast against `array`."""
        return vector if self.by_row else vector[:, None]

    def map(self, fun: Callable[[Array], Array]) -> "Matrix":
        """With `fun` applied to all entries."""
        return self.replace(array=fun(self.array))

    def row(self, number: Array) -> Array:
        return self.array[number] if self.by_row else self.array[:, number]

    def take(self, numbers: Array) -> "Matrix":
        """These columns, each as a vector."""
        return Matrix(gather_rows(self.array.T if self.by_row else self.array, numbers))

    def combine(self, x: Array) -> Array:
        """Ax, for x of shape `(p,)` or for each row of `(k, p)`."""
        if x.ndim == 2 and len(x) == 1:
            return self.combine(x[0])[None]
        if self.by_row:
            if x.ndim == 2:
                return x @ self.array.T
            return dot_large_matrix(self.array, x)
        return (combine_rows if x.ndim == 1 else multiply_tiled_matrices)(x, self.array)

    def overlaps(self, r: Array) -> Array:
        """Aᵀr, for r of shape `(n,)` or for each row of `(k, n)`."""
        if r.ndim == 2 and len(r) == 1:
            return self.overlaps(r[0])[None]
        if self.by_row:
            return jnp.sum(self.array * r[:, None], 0) if r.ndim == 1 else r @ self.array
        return dot_rows(self.array, r) if r.ndim == 1 else products.cross(r, self.array)

    def cross(self, other: "Matrix") -> Array:
        """AᵀB, for B of the same layout."""
        return (
            self.array.T @ other.array if self.by_row else products.cross(self.array, other.array)
        )

    def gram(self) -> Array:
        """AᵀA."""
        return self.cross(self)

    def totals(self) -> Array:
        """The sum of each column."""
        return jnp.sum(self.array, 0) if self.by_row else products.row_sums(self.array)

    def magnitudes(self) -> Array:
        """A power of two near the sum of each column's sizes, or one: dividing by it is exact."""
        return products.power_of_two(self.map(jnp.abs).totals())

    def lengths(self) -> Array:
        """The length of each column, even if its square is out of range."""
        unit = self.magnitudes()
        inverse = self.across(1 / unit)
        return unit * safe_sqrt(self.map(lambda a: jnp.square(a * inverse)).totals())


def magnitudes(vectors: Array) -> Array:
    """`Matrix.magnitudes` of each row."""
    return Matrix(vectors).magnitudes()


def lengths(vectors: Array) -> Array:
    """`Matrix.lengths` of each row."""
    return Matrix(vectors).lengths()

"""Matrix products: a plain definition of each, and a CPU override for each kind of operand."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._backend.cpu import row_tiling
from jaxfit._backend.cpu.fusible_primitives import MAX_REDUCTION_SIZE
from jaxfit._backend.dispatch import call_with_cpu_override
from jaxfit._backend.reductions import reduce_axis
from jaxfit._backend.tuning import MAX_SERIAL_SUM_LENGTH

_Product = Callable[[Array, Array], Array]
# Up to this vector length, a broadcast multiply and sum is faster than a `dot_general`.
_MAX_BROADCAST_LENGTH = 32


def multiply_matrix_vector(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`. A tiny product is a broadcast multiply and sum, which fuses."""
    if _MAX_BROADCAST_LENGTH < vector.size <= MAX_SERIAL_SUM_LENGTH:
        return matrix @ vector
    return reduce_axis(jnp.add, matrix * vector)


def multiply_matrices(left: Array, right: Array) -> Array:
    """Return `left @ right` for matrices. A tiny product is a broadcast multiply and sum."""
    if left.size * right.shape[-1] > MAX_REDUCTION_SIZE:
        return left @ right
    return jnp.sum(left[..., :, :, None] * right[..., None, :, :], -2)


def _define_product(cpu_function: _Product, default_function: _Product) -> _Product:
    """Return a function for `left @ right` with a CPU override, and the JVP of `jnp.matmul`."""

    @jax.custom_jvp
    def multiply(left: Array, right: Array) -> Array:
        return call_with_cpu_override(cpu_function, default_function, left, right)

    matmul = functools.partial(jnp.matmul, precision="highest")
    multiply.defjvps(
        lambda tangent, _output, _left, right: matmul(tangent, right),
        lambda tangent, _output, left, _right: matmul(left, tangent),
    )
    return multiply


# `coefficients @ matrix`, for shapes `(m,)` and `(m, n)`.
combine_rows = _define_product(
    row_tiling.combine_rows, lambda vector, matrix: multiply_matrix_vector(matrix.T, vector)
)
# `matrix @ vector`, for shapes `(m, n)` and `(n,)`.
dot_rows = _define_product(row_tiling.dot_rows, multiply_matrix_vector)
# `matrix @ vector`, for a few rows of thousands of elements.
dot_long_rows = _define_product(row_tiling.dot_long_rows, multiply_matrix_vector)
# `left @ right` for two matrices, fusible on CPU up to larger sizes than `multiply_matrices`.
multiply_tiled_matrices = _define_product(row_tiling.multiply_matrices, multiply_matrices)


def dot_large_matrix(matrix: Array, vector: Array) -> Array:
    """Return `matrix @ vector`, for a `matrix` that is too large for a CPU kernel."""
    return call_with_cpu_override(row_tiling.dot_large_matrix, jnp.matmul, matrix, vector)

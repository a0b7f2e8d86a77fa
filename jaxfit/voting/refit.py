"""Gauss-Newton steps for many small shapes at once, from sums over their points."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.triangular import solve_upper_triangular

# Damping, relative to the diagonal, keeps a shape where it is along what its points leave free.
_DAMPING = 8


def linearised(errors: Callable[[Array], Array], freedom: int, dtype: np.dtype) -> list[Array]:
    """The derivatives of `errors(step)` at zero, one a coordinate, followed by its value."""
    value, derivative = jax.linearize(errors, jnp.zeros(freedom, dtype))
    return [*(derivative(axis) for axis in np.eye(freedom, dtype=dtype)), value]


@fuse_kernel
def descent(normal: Array) -> Array:
    """The step for the rows `[JᵀWJ | JᵀWr]`."""
    ridge = _DAMPING * np.finfo(normal.dtype).eps * np.eye(*normal.shape, dtype=normal.dtype)
    return -solve_upper_triangular(factor_small_cholesky(normal * (1 + ridge)))

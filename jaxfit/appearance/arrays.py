"""The few operations that differ between NumPy, which training runs in, and a JAX kernel.

Training is over before XLA could have compiled it, and the sizes of its results depend on the
data. What it shares with the search is written once, on arrays of either kind.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.reductions import compute_sum
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt


def namespace(*arrays: Any) -> Any:
    """`numpy` if all of the arrays are its own, and otherwise `jax.numpy`."""
    return np if all(isinstance(array, (np.ndarray, np.generic)) for array in arrays) else jnp


def average(values: Any, shares: Any) -> Any:
    """Σ shares · values, in a shape that broadcasts against `values`.

    NumPy's values may be a batch, along leading axes. JAX's are one vector.
    """
    if namespace(values, shares) is np:
        return (values @ shares)[..., None]
    return _dot(values, shares)


@jax.custom_jvp
def _dot(values: Array, shares: Array) -> Array:
    return compute_sum(insert_fusion_barrier(values * shares))


# Under `vmap`, as for the columns of a Jacobian, these become matrix-vector products.
_dot.defjvps(
    lambda moved, _, __, shares: moved @ shares, lambda moved, _, values, __: moved @ values
)


def blend(amounts: Any, modes: Any) -> Any:
    """Σ amounts[k] · modes[k], for modes that are the rows of a matrix."""
    return amounts @ modes if namespace(amounts, modes) is np else modes.T @ amounts


def inverse(size: Any) -> Any:
    """1 / size, and zero for a size of zero."""
    if namespace(size) is jnp:
        return safe_reciprocal(size)
    return np.divide(1, size, out=np.zeros_like(size), where=size > np.finfo(size.dtype).tiny)


def root(square: Any) -> Any:
    """The square root, with derivative zero at zero."""
    return np.sqrt(square) if namespace(square) is np else safe_sqrt(square)

"""Status selection, and masking of the outputs of failed fits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxfit._core.pytree import PyTree
from jaxfit._core.result import Status


def select_status(*cases: tuple[ArrayLike, ArrayLike], default: ArrayLike) -> Array:
    """Return the status of the first true `(condition, status)` case, or `default`."""
    status = _as_int32(default)
    for condition, code in reversed(cases):
        status = jnp.where(condition, _as_int32(code), status)
    return status


def has_gradient(status: Array) -> Array:
    """Whether a value with `status` is differentiated: `CONVERGED`, `MAX_STEPS` or `STALLED`."""
    return status <= Status.STALLED.value


def mask_failed_outputs(is_valid: ArrayLike, tree: PyTree) -> PyTree:
    """Return `tree` where `is_valid`, and otherwise NaN, -1 for integers and False for booleans."""

    def mask_leaf(leaf: Array) -> Array:
        placeholder = {"b": False, "i": -1}.get(leaf.dtype.kind, np.nan)
        return jnp.where(is_valid, leaf, np.asarray(placeholder, leaf.dtype))

    return jax.tree.map(mask_leaf, tree)


def _as_int32(code: ArrayLike) -> Array:
    return jnp.asarray(int(code) if isinstance(code, Status) else code, np.int32)

"""Inspect and control the kernels that `curve_fit`, `least_squares` and `Model.fit` run on CUDA."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax

from jaxfit._backend.gpu.paths import GpuPath, find_paths, kernels_enabled

__all__ = ["GpuPath", "explain", "use_kernels"]


def explain(function: Callable[..., Any], *args: Any, **kwargs: Any) -> list[GpuPath]:
    """Report which path the fits in `jax.jit(function)(*args, **kwargs)` take, and why.

    The function is lowered for the device of its arguments, and is not run.

    >>> import jax, jax.numpy as jnp, jaxfit as jf
    >>> x = jnp.arange(5.0)
    >>> fit = jax.vmap(lambda y: jf.curve_fit(lambda x, a: a * x, x, y))
    >>> [path] = jf.gpu.explain(fit, jnp.ones((100, 5)))
    >>> path.batch_shape
    (100,)

    Returns:
        A `GpuPath` for each distinct call of a solver that can be a kernel. A call on the XLA path
        is followed by the entry of its iteration, which may still be a kernel of its own.
    """
    # A new function object is lowered again, whatever JAX has cached.
    return find_paths(jax.jit(lambda *a, **k: function(*a, **k)).trace(*args, **kwargs))


def use_kernels(enabled: bool) -> AbstractContextManager[Any]:
    """In a `with` block, allow generated kernels, as by default, or send every fit through XLA."""
    return kernels_enabled(bool(enabled))

"""Trace user functions, reusing a trace while the function's cache key is unchanged."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxfit._core.pytree import PyTree
from jaxfit._core.validation import copy_host_array, is_concrete
from jaxfit._tracing.cache_key import compute_cache_key
from jaxfit._tracing.jax_caches import bypass_stale_caches
from jaxfit._tracing.sharding import get_manual_axes, set_varying_axes
from jaxfit._tracing.traced_function import TracedFunction, trace_function
from jaxfit._tracing.user_program import UserProgram


def trace_user_function(
    name: str, function: Callable[..., PyTree], *args: PyTree
) -> TracedFunction:
    """Trace the user function called `name`, with specific errors for the common failures."""
    if not callable(function):
        raise TypeError(f"`{name}` must be a function, not {type(function).__name__}")
    leaves, structure = jax.tree.flatten(args)
    cache_key = compute_cache_key((function, structure))
    if cache_key is None:
        return _trace_uncached(name, function, *args)
    context = jax.dtypes.canonicalize_dtype(float), jax.sharding.get_abstract_mesh()
    cache_entry = _get_cache_entry(cache_key, *context, *map(_get_leaf_type, leaves))
    if not cache_entry:
        traced = _trace_uncached(name, function, *args)
        has_changed = compute_cache_key((function, structure)) != cache_key
        if has_changed or not all(map(is_concrete, traced.captured)):
            return traced
        cache_entry.append(traced)
    return cache_entry[0]


def _get_leaf_type(leaf: Any) -> Hashable:
    is_numpy = type(leaf) is np.ndarray or isinstance(leaf, np.generic)
    return (leaf.shape, leaf.dtype) if is_numpy else jax.typeof(leaf)


@functools.lru_cache(64)
def _get_cache_entry(*_: Hashable) -> list[TracedFunction]:
    """Return the list that holds the trace for this key, or is empty before the first trace."""
    return []


def _trace_uncached(name: str, function: Callable[..., PyTree], *args: PyTree) -> TracedFunction:
    axes = get_manual_axes()

    def call_function(*args: PyTree) -> PyTree:
        with bypass_stale_caches():
            return function(*(set_varying_axes(args, axes) if axes else args))

    try:
        traced = trace_function(call_function, *args, lift_scalars=True)
    except jax.errors.TracerArrayConversionError as error:
        raise TypeError(
            f"`{name}` calls NumPy or SciPy, which JAX cannot trace. Use `jax.numpy` (jnp.exp for "
            "np.exp, jnp.array for np.array) and `jax.scipy` in it."
        ) from error
    except jax.errors.ConcretizationTypeError as error:
        raise TypeError(
            f"`{name}` needs a traced value as a Python number. Use `jax.numpy` in place of `math` "
            "and `jnp.where` in place of `if`."
        ) from error
    # The fit may still be running when the caller modifies an array that `function` captured.
    return TracedFunction(UserProgram(traced.program), list(map(copy_host_array, traced.captured)))

"""Bypass the caches in JAX that would give a trace the earlier value of a global or a closure.

JAX keys two caches on object identity: the dtype conversion of a NumPy array, and the jaxpr of a
function that is passed to `jit`, `scan`, `cond` or a similar transformation. Neither has a public
way to observe or invalidate an entry, so this module wraps two functions of `jax._src` while a user
function is traced. The wrappers do nothing in other threads.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src import dtypes
from jax._src.interpreters import partial_eval

_JAX_DIRECTORY = os.path.dirname(jax.__file__) + os.sep
# JAX's jaxpr cache is unbounded, so it is cleared after this many generations.
_CACHE_CLEAR_INTERVAL = 256

_lock = threading.RLock()
# Part of the key of JAX's caches. No entry of the current generation holds a user function.
_generation_context = jax.make_user_context(None)
_generation = 0


@contextlib.contextmanager
def bypass_stale_caches() -> Iterator[None]:
    """Make JAX read the current value of everything that the `with` block passes to it."""
    with _lock, _bypass_conversion_cache(), _bypass_jaxpr_cache():
        yield


def _bypass_conversion_cache() -> contextlib.AbstractContextManager[None]:
    """JAX reuses the float32 copy of a float64 array while any compiled function refers to it."""
    views: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def convert_view(convert: Callable[[Any], Any], value: Any) -> Any:
        if type(value) is np.ndarray:
            # A new view is a new cache key. The entry keeps `value` alive, so its id stays unique.
            _, value = views.setdefault(id(value), (value, value.view()))
        return convert(value)

    return _wrap_function(dtypes, "canonicalize_value", convert_view)


@contextlib.contextmanager
def _bypass_jaxpr_cache() -> Iterator[None]:
    """Start a new generation after each block in which JAX may have cached a user function.

    A new generation for every block would also discard the jaxprs of `jax.numpy`'s functions, which
    makes tracing several times slower.
    """
    global _generation
    has_user_function = False

    def record_trace(
        trace: Any, function: Any, avals: Any, debug_info: Any, *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal has_user_function
        # JAX wraps the bodies of some loops and branches in functions of its own.
        is_in_jax = (debug_info.func_filename or "").startswith(_JAX_DIRECTORY)
        has_user_function |= not (is_in_jax and debug_info.traced_for == "jit")
        return trace(function, avals, debug_info, *args, **kwargs)

    try:
        with (
            _generation_context(_generation),
            _wrap_function(partial_eval, "trace_to_jaxpr", record_trace),
        ):
            yield
    finally:
        if has_user_function:
            _generation += 1
            if _generation % _CACHE_CLEAR_INTERVAL == 0:
                partial_eval.trace_to_jaxpr.cache_clear()


class _FunctionProxy:
    """Calls `wrapper(function, *args)` in the thread that created it, and `function` in others."""

    def __init__(self, function: Callable[..., Any], wrapper: Callable[..., Any]) -> None:
        self._function, self._wrapper, self._thread_id = function, wrapper, threading.get_ident()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == self._thread_id:
            return self._wrapper(self._function, *args, **kwargs)
        return self._function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)


@contextlib.contextmanager
def _wrap_function(module: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    function = getattr(module, name)
    setattr(module, name, _FunctionProxy(function, wrapper))
    try:
        yield
    finally:
        setattr(module, name, function)

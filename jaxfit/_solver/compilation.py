"""The decorator that traces, checks and compiles a solver."""

import functools
from collections.abc import Callable
from typing import Any, overload

import jax

from jaxfit._backend.fusion import call_fused
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit._tracing.jaxpr_utils import get_max_array_size
from jaxfit._tracing.sharding import call_per_device, call_with_auto_sharding, is_sharded
from jaxfit._tracing.traced_function import trace_function

# 16 GiB of float32. A solver needs several arrays of its largest size.
_MAX_WORKING_ARRAY_SIZE = 1 << 32


@overload
def compile_solver[Function: Callable[..., Any]](function: Function, /) -> Function: ...
@overload
def compile_solver[Function: Callable[..., Any]](
    *, allow_gpu_kernel: bool
) -> Callable[[Function], Function]: ...
def compile_solver(function: Any = None, /, *, allow_gpu_kernel: bool = False) -> Any:
    """Compile a solver whose arguments are pytrees of arrays, with its options in static fields.

    With `allow_gpu_kernel`, a batch of calls may become one generated GPU kernel.
    """
    if function is None:
        return functools.partial(_compile_solver, allow_gpu_kernel=allow_gpu_kernel)
    return _compile_solver(function, allow_gpu_kernel)


def _compile_solver(function: Callable[..., PyTree], allow_gpu_kernel: bool) -> Any:
    def call_checked(*args: PyTree) -> PyTree:
        traced = trace_function(function, *args)
        size = get_max_array_size(traced.program.eqns)
        limit = max(_MAX_WORKING_ARRAY_SIZE, *(leaf.size for leaf in jax.tree.leaves(args)))
        hint = "Reduce the output size or the label count, or split the data into smaller fits."
        validation.check_limit("the element count of the largest working array", size, limit, hint)
        return call_fused(traced, *args, allow_gpu_kernel=allow_gpu_kernel)

    @functools.wraps(function)
    def solve(*args: PyTree) -> PyTree:
        if is_sharded(jax.tree.leaves(args)):
            return call_with_auto_sharding(call_checked, *args)
        return call_per_device(call_checked, *args)

    return jax.jit(solve)

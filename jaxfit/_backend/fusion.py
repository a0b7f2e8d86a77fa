"""Kernel fusion and fusion barriers. They change how a function is lowered, not what it computes.

XLA:CPU emits one kernel per fusion. Each costs about 10 ms to compile and 50 ns to launch, which
exceeds the arithmetic of a small fit. A call with the frontend attribute `xla_cpu_small_call`,
which XLA itself sets on tiny loops, compiles to a single function, including loops and branches.

On one CPU device, `fuse_kernel(function)` is lowered as follows:

* If every equation is fusible (see `is_fusible`), the call gets the attribute, and `vmap` of it
  becomes a loop over batch elements, so that each element stops when it has converged.
* Otherwise each sequence of small, fusible equations in it becomes a kernel.

JAX 0.12 ignores the attribute if a loop body has kernels that could run concurrently. A body that
is itself a kernel call counts as one kernel, so the loops in `control_flow` wrap their bodies.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

from jax import lax

from jaxfit._backend.cpu.fusible_primitives import fits_cpu_kernel, in_sequential_kernel, is_fusible
from jaxfit._backend.kernel_primitive import (
    bind_kernel,
    call_materialized,
    get_flat_inputs,
    set_context_variable,
)
from jaxfit._core.pytree import PyTree
from jaxfit._tracing.sharding import is_sharded
from jaxfit._tracing.traced_function import TracedFunction, trace_function


def fuse_kernel[Function: Callable[..., Any]](
    function: Function, *, allow_gpu_kernel: bool = False
) -> Function:
    """Return `function`, which takes and returns pytrees of arrays, as one kernel if possible.

    With `allow_gpu_kernel`, a batch of calls may also become one generated GPU kernel.
    """

    @functools.wraps(function)
    def call_kernel(*args: PyTree) -> PyTree:
        traced = trace_function(function, *args)
        return call_fused(traced, *args, allow_gpu_kernel=allow_gpu_kernel)

    return cast(Function, call_kernel)


def call_fused(function: TracedFunction, *args: PyTree, allow_gpu_kernel: bool = False) -> PyTree:
    """Return `fuse_kernel(function)(*args)`, for a `function` that is already traced."""
    eqns = function.program.eqns
    if is_sharded(get_flat_inputs(function, args)) or any(eqn.effects for eqn in eqns):
        return function(*args)
    bind = functools.partial(bind_kernel, function, args, allow_gpu_kernel=allow_gpu_kernel)
    if not fits_cpu_kernel(eqns):
        return bind(is_standalone=True, has_kernel_attribute=False, is_inline=True)
    return bind(in_sequential_kernel=in_sequential_kernel.get())


def run_sequential_kernel(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `function(*args)` as one CPU kernel, regardless of the sizes of its arrays.

    Each step of `function` should access only a few elements. Keep operations on entire arrays
    outside: JAX 0.12 would partition them over threads and ignore the kernel attribute. For the
    same reason the call is standalone.
    """
    with set_context_variable(in_sequential_kernel, True):
        traced = trace_function(function, *args)
    if is_sharded(get_flat_inputs(traced, args)) or not all(map(is_fusible, traced.program.eqns)):
        return traced(*args)
    return bind_kernel(traced, args, is_standalone=True)


def run_unfused_call(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `function(*args)` from a call that XLA:CPU fuses with no neighboring operation.

    A reshape or transpose that is fused with a pad or gather costs a division per element, and
    prevents vectorization.
    """
    traced = trace_function(function, *args)
    if is_sharded(get_flat_inputs(traced, args)):
        return traced(*args)
    if in_sequential_kernel.get():
        return call_fused(traced, *args)
    return bind_kernel(
        traced, args, is_standalone=True, has_kernel_attribute=False, is_fusion_barrier=True
    )


def materialize_result[Value](compute: Callable[[], Value]) -> Value:
    """Return `compute()`, which XLA:CPU writes to memory before any consumer reads it.

    Unlike `run_unfused_call`, the call can be part of an enclosing kernel. It keeps XLA from
    recomputing the operand of a stencil for each neighbor that reads it.
    """
    return call_materialized(trace_function(compute))


def insert_fusion_barrier(arrays: PyTree) -> PyTree:
    """Return `arrays`, materialized on CPU, where JAX 0.12 vectorizes nothing fused into a sum."""
    return lax.platform_dependent(arrays, cpu=lax.optimization_barrier, default=lambda x: x)

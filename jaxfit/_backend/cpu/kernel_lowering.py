"""The CPU lowering of the kernel primitive: an `xla_cpu_small_call`, with `vmap` as a loop."""

import contextvars
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir

from jaxfit._backend.cpu.kernel_partition import partition_kernel_body
from jaxfit._backend.kernel_primitive import (
    KernelBody,
    MappedLevels,
    is_lowered_for_one_device,
    kernel_p,
    lower_vectorized,
    set_context_variable,
)

# XLA never runs kernels concurrently on arrays of up to 512 bytes.
_MAX_SERIAL_ARRAY_SIZE = 32
_inside_kernel = contextvars.ContextVar("inside_kernel", default=False)


def _lower_on_cpu(ctx: Any, *inputs: Any, body: KernelBody, mapped: MappedLevels) -> Any:
    if body.is_cpu_override:
        return mlir.lower_fun(body.__call__)(ctx, *inputs)
    if not is_lowered_for_one_device(ctx) or (body.is_inline and mapped):
        return lower_vectorized(ctx, *inputs, body=body, mapped=mapped)
    is_outermost = not _inside_kernel.get()
    if is_outermost and not body.has_kernel_attribute:
        body = partition_kernel_body(body)
    with set_context_variable(_inside_kernel, body.has_kernel_attribute or not is_outermost):
        lower = mlir.lower_fun(_evaluate_serially)
        return lower(ctx, *inputs, body=body, mapped=mapped, is_outermost=is_outermost)


def _evaluate_serially(
    *inputs: Any, body: KernelBody, mapped: MappedLevels, is_outermost: bool
) -> list[Any]:
    """Evaluate `body` in one loop per level of `mapped`."""

    def evaluate_element(slices: list[Any]) -> list[Any]:
        merged = [x if part is None else part for x, part in zip(inputs, slices, strict=True)]
        return _evaluate_serially(*merged, body=body, mapped=mapped[1:], is_outermost=is_outermost)

    def evaluate_body() -> list[Any]:
        return body(*inputs)

    def evaluate_batch() -> list[Any]:
        pairs = zip(inputs, mapped[0], strict=True)
        return lax.map(evaluate_element, [x if has_axis else None for x, has_axis in pairs])

    if mapped:
        # Dispatching a kernel costs time for each of its buffers, so the loop joins the kernel. The
        # elements keep their own attribute, for when XLA ignores that of the loop.
        if is_outermost and body.has_kernel_attribute and jax.__version_info__ >= (0, 12):
            return _call_without_inlining(evaluate_batch, xla_cpu_small_call="true")
        return evaluate_batch()
    # JAX 0.12 ignores the attribute of a call that has many reads of a large array, unless the
    # nested calls that make those reads have it too.
    needs_nested_attribute = jax.__version_info__ >= (0, 12) and body.in_sequential_kernel
    if (is_outermost or needs_nested_attribute) and body.has_kernel_attribute:
        if jax.__version_info__ >= (0, 12):
            return _call_without_inlining(evaluate_body, xla_cpu_small_call="true")
        # JAX 0.11 aborts if a call with the attribute has an unused parameter. A nested call uses
        # all of them, and the barrier keeps XLA from moving constant operands into the call.
        inputs = lax.optimization_barrier(inputs)
        return _call_without_inlining(
            lambda: _call_without_inlining(evaluate_body), xla_cpu_small_call="true"
        )
    if body.is_inline or body.max_array_size <= _MAX_SERIAL_ARRAY_SIZE:
        return evaluate_body()
    return _call_without_inlining(evaluate_body)


def _call_without_inlining(function: Callable[[], list[Any]], **attributes: str) -> list[Any]:
    """Return `function()` from a call that has the frontend `attributes` and is never inlined.

    The call returns its results in reverse order so that it is never the root of a loop body. XLA
    treats the operands of a root as the results of the body, concludes that the loop carry is
    invariant, and never terminates.

    A single array is returned twice. Otherwise the operation that computes it is the root of the
    call, which XLA may partition over threads, and then reads loop bounds that were not passed.
    """
    result_count = 0

    def evaluate_reversed() -> list[Any]:
        nonlocal result_count
        results = function()
        result_count = len(results)
        return results[::-1] * (2 if result_count == 1 and results[0].size > 1 else 1)

    results = set_xla_metadata(jax.jit(evaluate_reversed)(), inlineable="false", **attributes)
    return results[::-1][:result_count]


mlir.register_lowering(kernel_p, _lower_on_cpu, platform="cpu")

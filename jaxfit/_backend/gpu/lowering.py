"""The CUDA lowering of the kernel primitive: one generated kernel, or else XLA's operations."""

import functools
import math
from typing import Any

from jax.interpreters import mlir

from jaxfit._backend.gpu import probe
from jaxfit._backend.gpu.expressions import UnsupportedProgramError
from jaxfit._backend.gpu.launch import launch_kernel
from jaxfit._backend.gpu.nvrtc import CompilationError
from jaxfit._backend.gpu.paths import GpuPath, kernels_enabled, record_path
from jaxfit._backend.gpu.schedule import schedule_kernel
from jaxfit._backend.kernel_primitive import (
    KernelBody,
    MappedLevels,
    is_lowered_for_one_device,
    kernel_p,
    lower_vectorized,
)
from jaxfit._tracing.jaxpr_utils import get_batch_shape


def lower_for_cuda(ctx: Any, *inputs: Any, body: KernelBody, mapped: MappedLevels) -> Any:
    if not body.allow_gpu_kernel:
        return lower_vectorized(ctx, *inputs, body=body, mapped=mapped)
    batch_shape = get_batch_shape([aval.shape for aval in ctx.avals_in], mapped)
    try:
        device = _select_device(ctx)
        if not math.prod(batch_shape):
            raise UnsupportedProgramError("the batch is empty")
        kernel = schedule_kernel(body, ctx.avals_in, mapped)
        capability = probe.get_compute_capability(device)
        launch = functools.partial(launch_kernel, kernel, batch_shape, capability)
        outputs = mlir.lower_fun(launch)(ctx, *inputs)
    except (UnsupportedProgramError, CompilationError) as error:
        record_path(GpuPath(batch_shape, reason=str(error)))
        return lower_vectorized(ctx, *inputs, body=body, mapped=mapped)
    record_path(GpuPath(batch_shape, kernel.group_size, source=kernel.source))
    return outputs


def _select_device(ctx: Any) -> Any:
    """The device to compile for. Raises `UnsupportedProgramError` if a kernel cannot be used."""
    module = ctx.module_context
    if not kernels_enabled.value:
        raise UnsupportedProgramError("`jf.gpu.use_kernels(False)` is in effect")
    if module.lowering_parameters.for_export:
        raise UnsupportedProgramError("`jax.export` needs operations that XLA keeps compatible")
    if not is_lowered_for_one_device(ctx):
        raise UnsupportedProgramError(
            "XLA cannot partition a kernel over devices; use `jf.batch(mesh=...)` or `shard_map`"
        )
    return _find_working_device(module.backend)


def _find_working_device(backend: Any) -> Any:
    if backend is None or backend.platform == "cpu":
        raise UnsupportedProgramError("the program is lowered without a CUDA device")
    # PTX for the oldest device also runs on the newer ones.
    device = min(backend.local_devices(), key=probe.get_compute_capability)
    if failure := probe.find_probe_failure(device):
        raise UnsupportedProgramError(failure)
    return device


mlir.register_lowering(kernel_p, lower_for_cuda, platform="cuda")

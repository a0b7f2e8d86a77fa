"""Launches a generated kernel from a JAX program, through XLA's built-in PTX custom call."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._backend.gpu.generator import KERNEL_NAME, Kernel
from jaxfit._backend.gpu.nvrtc import compile_ptx
from jaxfit._backend.gpu.schedule import count_blocks


def launch_kernel(
    kernel: Kernel, batch_shape: tuple[int, ...], compute_capability: int, *operands: Any
) -> list[jax.Array]:
    """The outputs of the call that `kernel` was generated from, with `batch_shape` in front."""
    avals = [jax.ShapeDtypeStruct(batch_shape + x.shape, x.dtype) for x in kernel.output_avals]
    inputs = [operands[index] for index in kernel.operand_indices]
    block_count = count_blocks(kernel, math.prod(batch_shape), sum(x.nbytes for x in inputs))
    block_bytes = kernel.block_size // kernel.group_size * kernel.workspace_bytes
    workspace = jax.ShapeDtypeStruct((block_count, block_bytes) if block_bytes else (1,), np.uint8)
    results = iter(
        call_device_function(
            kernel,
            compute_capability,
            block_count,
            [np.array(batch_shape or [1], np.int32), *inputs, *kernel.constants],
            [*(aval for aval in avals if aval.size), workspace],
        )
    )
    return [next(results) if aval.size else jnp.zeros(aval.shape, aval.dtype) for aval in avals]


def call_device_function(
    kernel: Kernel,
    compute_capability: int,
    block_count: int,
    inputs: Sequence[Any],
    output_avals: Sequence[Any],
) -> Sequence[jax.Array]:
    """Call the kernel with pointers to `inputs` and then to the outputs."""
    dimensions = {
        "grid_x": block_count,
        "block_x": kernel.block_size,
        "shared_mem_bytes": 0,
    } | dict.fromkeys(["grid_y", "grid_z", "block_y", "block_z"], 1)
    return jax.ffi.ffi_call("__gpu$xla.gpu.ptx", output_avals)(
        *inputs,
        name=KERNEL_NAME,
        kernel_type="ptx",
        kernel_data=compile_ptx(kernel.source, compute_capability),
        **{name: np.int32(value) for name, value in dimensions.items()},
    )

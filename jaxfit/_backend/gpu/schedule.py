"""How many threads solve each problem, and how many groups of them are launched."""

import math
from collections.abc import Sequence
from typing import Any

from jaxfit._backend.batch_sizes import round_up_to_power_of_two
from jaxfit._backend.gpu.builder import WARP_SIZE
from jaxfit._backend.gpu.expressions import UnsupportedProgramError
from jaxfit._backend.gpu.generator import Kernel, generate_kernel
from jaxfit._backend.kernel_primitive import KernelBody, MappedLevels
from jaxfit._tracing.jaxpr_utils import get_batch_shape, walk_equations

# Every thread of a group repeats the parameter-sized algebra, so each needs rows to outweigh it.
_MAX_SERIAL_ROW_COUNT = 64
_ROWS_PER_THREAD, _ROWS_PER_BLOCK_THREAD = 32, 64
_MAX_GROUP_SIZE = 256
# With fewer threads than this the device is not full, and larger groups cost nothing.
_MIN_THREAD_COUNT = 1 << 14
# The driver reserves local memory for every thread that can be resident: 270,336 on an H100.
_MAX_PRIVATE_BYTES = 4096
# A block is one multiprocessor. XLA gives a larger problem the whole device.
_MAX_ARRAY_SIZE = 1 << 20
# Within these bounds the workspace is half of the input. The lower one keeps the device full.
_MIN_WORKSPACE_BYTES, _MAX_WORKSPACE_BYTES = 1 << 28, 1 << 30


def select_group_size(row_count: int, problem_count: int) -> int:
    """A power of two. Small batches have two more choices only, so that few kernels compile."""
    if row_count <= _MAX_SERIAL_ROW_COUNT:
        return 1
    warp_size = min(round_up_to_power_of_two(row_count // _ROWS_PER_THREAD), WARP_SIZE)
    block_size = min(round_up_to_power_of_two(row_count // _ROWS_PER_BLOCK_THREAD), _MAX_GROUP_SIZE)
    size = max(warp_size, block_size)
    for larger in (WARP_SIZE, _MAX_GROUP_SIZE):
        if size * problem_count < _MIN_THREAD_COUNT and 2 * larger <= row_count:
            size = max(size, larger)
    return size


def schedule_kernel(body: KernelBody, avals: Sequence[Any], mapped: MappedLevels) -> Kernel:
    """The kernel for a call whose operands, with their batch axes, have `avals`."""
    if body.max_array_size > _MAX_ARRAY_SIZE:
        raise UnsupportedProgramError(
            f"one problem has an array of {body.max_array_size} elements; above "
            f"{_MAX_ARRAY_SIZE}, XLA spreads it over the whole device"
        )
    shapes = (var.aval.shape for eqn in walk_equations(body.program.eqns) for var in eqn.outvars)
    row_count = max((extent for shape in shapes for extent in shape), default=1)
    problem_count = math.prod(get_batch_shape([aval.shape for aval in avals], mapped))
    problem_avals = tuple(
        aval.update(shape=aval.shape[sum(level[k] for level in mapped) :], sharding=None)
        for k, aval in enumerate(avals)
    )
    group_size = select_group_size(row_count, problem_count)
    kernel = generate_kernel(body, problem_avals, mapped, group_size)
    if kernel.private_bytes > _MAX_PRIVATE_BYTES and group_size == 1:
        kernel = generate_kernel(body, problem_avals, mapped, WARP_SIZE)
    if kernel.private_bytes > 4 * _MAX_PRIVATE_BYTES:
        raise UnsupportedProgramError(
            f"each thread would need {kernel.private_bytes} bytes of local memory; the limit is "
            f"{4 * _MAX_PRIVATE_BYTES}"
        )
    return kernel


def count_blocks(kernel: Kernel, problem_count: int, input_bytes: int) -> int:
    """A group for each problem, unless their workspace would outgrow its budget."""
    groups_per_block = kernel.block_size // kernel.group_size
    block_count = min(-(-problem_count // groups_per_block), 2**31 - 1)
    if not kernel.workspace_bytes:
        return block_count
    budget = min(max(input_bytes // 2, _MIN_WORKSPACE_BYTES), _MAX_WORKSPACE_BYTES)
    return min(block_count, max(budget // (groups_per_block * kernel.workspace_bytes), 1))

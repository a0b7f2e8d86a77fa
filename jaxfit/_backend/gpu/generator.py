"""Generates the CUDA source that evaluates a kernel call for every problem of a batch."""

import dataclasses
import functools
import importlib.resources
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxfit._backend.gpu import rules  # noqa: F401 (registers the translation rules)
from jaxfit._backend.gpu.arrays import MAX_UNROLLED_EXTENT, copy_array, load_array, store_array
from jaxfit._backend.gpu.builder import WARP_SIZE, KernelBuilder
from jaxfit._backend.gpu.expressions import UnsupportedProgramError
from jaxfit._backend.gpu.interpreter import Interpreter
from jaxfit._backend.gpu.printer import SourcePrinter, find_live_storage
from jaxfit._backend.gpu.scalar_operations import get_c_type
from jaxfit._backend.gpu.statements import Space, Storage
from jaxfit._backend.kernel_primitive import KernelBody, MappedLevels

KERNEL_NAME = "solve_problems"
# A block holds its registers until its slowest problem stops, so blocks are small.
_MIN_BLOCK_SIZE = 64
# Compiling this many lines takes about a minute.
_MAX_LINE_COUNT = 100_000
# CUDA's limits: 4 KB of parameters, and 48 KB of static shared memory.
_MAX_PARAMETER_COUNT, _MAX_SHARED_BYTES = 500, 48 << 10
# With a loop state of up to this size, a cap of 128 registers spills only in rare branches, and
# lets a multiprocessor hold 512 threads rather than 256.
_MAX_CAPPED_STATE_BYTES = 320
_CAPPED_THREAD_COUNT = 512


@dataclasses.dataclass(frozen=True)
class Kernel:
    """Generated source, which does not depend on the batch size, and how to call it.

    Its parameters are the batch shape as int32, the operands at `operand_indices`, `constants`, the
    outputs that are not empty, and the workspace.

    Attributes:
        group_size: The number of threads that solve one problem.
        workspace_bytes: The global memory that each group needs.
        private_bytes: The size of each thread's arrays, which are in local memory if indexed.
    """

    source: str
    group_size: int
    operand_indices: tuple[int, ...]
    constants: tuple[Any, ...]
    output_avals: tuple[Any, ...]
    workspace_bytes: int
    private_bytes: int

    @property
    def block_size(self) -> int:
        return _get_block_size(self.group_size)


def _get_block_size(group_size: int) -> int:
    return group_size if group_size > WARP_SIZE else _MIN_BLOCK_SIZE


@functools.lru_cache(maxsize=32)
def generate_kernel(
    body: KernelBody, avals: tuple[Any, ...], mapped: MappedLevels, group_size: int
) -> Kernel:
    """Translate `body`. `avals` are the shapes and dtypes of one problem's operands."""
    builder = KernelBuilder(group_size)
    interpreter = Interpreter(builder)
    inputs = [Storage(f"input{k}", x.dtype, Space.INPUT, x.size) for k, x in enumerate(avals)]
    levels = [[level[k] for level in mapped] for k in range(len(avals))]
    operands = []
    for buffer, aval, is_mapped in zip(inputs, avals, levels, strict=True):
        array = load_array(builder, buffer, aval)
        # Neighboring threads read far apart in an input, but side by side in local memory.
        is_strided = group_size == 1 and any(is_mapped) and aval.size > MAX_UNROLLED_EXTENT
        operands.append(copy_array(array) if is_strided else array)

    results = interpreter.evaluate_body(body, *operands)
    outputs = []
    for index, result in enumerate(results):
        if result.size:
            outputs.append(Storage(f"output{index}", result.dtype, Space.OUTPUT, result.size))
            store_array(outputs[-1], result, is_first_write=True)

    live = find_live_storage(outputs)
    printer = SourcePrinter(live)
    lines = printer.print_block(builder.root)
    operand_indices = tuple(k for k, buffer in enumerate(inputs) if buffer in live and buffer.size)
    constants = [pair for pair in interpreter.constants.values() if pair[0] in live]
    parameters = [
        *((inputs[k], levels[k]) for k in operand_indices),
        *((buffer, [False] * len(mapped)) for buffer, _ in constants),
        *((buffer, [True] * len(mapped)) for buffer in outputs),
    ]
    byte_counts = printer.byte_counts
    for quantity, count, limit in [
        ("lines", len(lines), _MAX_LINE_COUNT),
        ("array parameters", len(parameters), _MAX_PARAMETER_COUNT),
        ("bytes of shared memory", byte_counts[Space.SHARED], _MAX_SHARED_BYTES),
    ]:
        if count > limit:
            raise UnsupportedProgramError(
                f"the kernel needs {count} {quantity}; the limit is {limit}"
            )
    return Kernel(
        _format_kernel(lines, parameters, len(mapped), group_size, byte_counts),
        group_size,
        operand_indices,
        tuple(
            value if isinstance(value, jax.Array) else np.asarray(value, x.dtype)
            for x, value in constants
        ),
        tuple(jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results),
        byte_counts[Space.WORKSPACE],
        byte_counts[Space.PRIVATE],
    )


def _format_kernel(
    lines: Sequence[str],
    parameters: Sequence[tuple[Storage, Sequence[bool]]],
    level_count: int,
    group_size: int,
    byte_counts: Mapping[Space, int],
) -> str:
    """The entry point. Each group takes every n-th problem, for n groups in the grid."""
    signature, pointers = ["const int* __restrict__ batch_shape"], []
    for buffer, is_mapped in parameters:
        c_type = ("const " if buffer.space is Space.INPUT else "") + get_c_type(buffer.dtype)
        signature.append(f"{c_type}* __restrict__ all_{buffer.name}")
        offset = f"{_format_problem_index(is_mapped)} * {buffer.size}"
        pointers.append(f"{c_type}* const {buffer.name} = all_{buffer.name} + {offset};")
    problem_count = " * ".join(["1LL", *(f"batch_shape[{k}]" for k in range(level_count))])
    block_size = _get_block_size(group_size)
    is_capped = byte_counts[Space.VARIABLE] <= _MAX_CAPPED_STATE_BYTES
    min_block_count = _CAPPED_THREAD_COUNT // block_size if is_capped else 1
    prelude = importlib.resources.files(__package__).joinpath("prelude.cuh").read_text()
    body = "\n    ".join([*pointers, *lines])
    return f"""constexpr int GROUP_SIZE = {group_size};
{prelude}
extern "C" __global__ void __launch_bounds__({block_size}, {min_block_count}) {KERNEL_NAME}(
    {", ".join(signature)}, char* all_workspace) {{
  const int lane = threadIdx.x % GROUP_SIZE, groups_per_block = {block_size // group_size};
  const long long group = 1LL * blockIdx.x * groups_per_block + threadIdx.x / GROUP_SIZE;
  const long long group_count = 1LL * gridDim.x * groups_per_block, problem_count = {problem_count};
  char* const workspace = all_workspace + group * {byte_counts[Space.WORKSPACE]};
  for (long long problem = group; problem < problem_count; problem += group_count) {{
    {body}
  }}
}}
"""


def _format_problem_index(is_mapped: Sequence[bool]) -> str:
    """The index of `problem` among the batch axes that an operand has."""
    if all(is_mapped):
        return "problem"
    index = "0"
    for level in np.flatnonzero(is_mapped):
        divisions = "".join(f" / batch_shape[{k}]" for k in range(level + 1, len(is_mapped)))
        index = f"({index} * batch_shape[{level}] + problem{divisions} % batch_shape[{level}])"
    return index

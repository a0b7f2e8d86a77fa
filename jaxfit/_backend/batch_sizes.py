"""How many problems `jf.batch` puts in one chunk. Sizes are powers of two, so that few compile."""

import os

# Elements in a chunk's largest array. On a CPU it fits in the cache of one core.
_CPU_ELEMENTS, _MAX_CPU_CHUNK_SIZE = 1 << 18, 1024
# On an accelerator: below which padding is free, which fill the device, and which bound the memory.
_FREE_ELEMENTS, _FULL_ELEMENTS, _MAX_ELEMENTS = 1 << 20, 1 << 24, 1 << 28
_MAX_FREE_CHUNK_SIZE = 8192
# The bytes of host input in a chunk. Several chunks let transfers overlap with computation.
_TRANSFER_BYTES = 1 << 24
_MAX_PADDING_RATIO = 1.25


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def round_down_to_power_of_two(count: int) -> int:
    return 1 << max(count.bit_length() - 1, 0)


def round_up_to_power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def select_cpu_chunk_size(problem_count: int, array_size: int) -> int:
    """At most `problem_count`. `array_size` is the element count of a problem's largest array."""
    limit = min(_CPU_ELEMENTS // array_size, _MAX_CPU_CHUNK_SIZE)
    # A few chunks for each core balance the load, as long as each is worth a dispatch.
    balanced = max(problem_count // (4 * count_cores()), limit // 8)
    return round_down_to_power_of_two(min(limit, balanced, problem_count))


def select_accelerator_chunk_size(problem_count: int, array_size: int, host_bytes: int) -> int:
    """It may exceed `problem_count`. `host_bytes` is one problem's input that is on the host."""
    free_size = min(_FREE_ELEMENTS // array_size, _MAX_FREE_CHUNK_SIZE)
    full_size, limit = _FULL_ELEMENTS // array_size, _MAX_ELEMENTS // array_size
    if host_bytes:
        limit = min(limit, max(_TRANSFER_BYTES // host_bytes, full_size))
    size = min(
        round_up_to_power_of_two(max(problem_count, free_size)),
        round_down_to_power_of_two(limit),
    )
    while size // 2 >= max(full_size, 1) and (
        -(-problem_count // size) * size > _MAX_PADDING_RATIO * problem_count
    ):
        size //= 2
    return size

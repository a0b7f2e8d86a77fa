"""Size thresholds that select a schedule, with one table per platform.

Code is traced with `CPU_TUNING`. The default function of a `dispatch` call, which is the one that
accelerators lower, is traced with `ACCELERATOR_TUNING`. A value from `get_tuning` must therefore
not change a shape that is visible outside the enclosing `dispatch` call.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax

# Up to this many columns of a tall matrix are stored as separate vectors.
MAX_SEPARATE_COLUMNS = 12
# Loops and reductions of up to this length are unrolled.
MAX_UNROLLED_LENGTH = 6
# Above this length, only pairwise summation is accurate in float32.
MAX_SERIAL_SUM_LENGTH = 1 << 14


class Tuning(NamedTuple):
    """The schedule parameters of one platform.

    Attributes:
        max_chunk_elements: The element count of the largest array in one vectorized step of a loop.
        skips_inactive_rows: Whether products with an active-set factor loop over only its nonzero
            rows. On an accelerator, a loop with a traced trip count synchronizes with the host.
        vote_chunk_points: The points that vote in one step of a Hough transform.
        vote_block_rows: The rows of a Hough accumulator that one scatter updates.
        candidate_block_size: The candidate shapes that one step refines, or None for all.
    """

    max_chunk_elements: int
    skips_inactive_rows: bool
    vote_chunk_points: int
    vote_block_rows: int
    candidate_block_size: int | None


# The working set of a step fits in the cache of one core.
CPU_TUNING = Tuning(
    max_chunk_elements=1 << 19,
    skips_inactive_rows=True,
    vote_chunk_points=2048,
    vote_block_rows=8,
    candidate_block_size=8,
)
# Each step launches kernels, so steps are as large as device memory comfortably allows.
ACCELERATOR_TUNING = Tuning(
    max_chunk_elements=1 << 25,
    skips_inactive_rows=False,
    vote_chunk_points=1 << 15,
    vote_block_rows=32,
    candidate_block_size=None,
)

# Unlike a `ContextVar`, a user context is part of the keys of JAX's tracing caches.
_active_tuning = jax.make_user_context(CPU_TUNING)


def get_tuning() -> Tuning:
    """Return the table for the code that is being traced."""
    return _active_tuning.value


def use_tuning(tuning: Tuning) -> AbstractContextManager[Any]:
    """Trace with `tuning` in a `with` block. `ACCELERATOR_TUNING` also disables CPU overrides."""
    return _active_tuning(tuning)

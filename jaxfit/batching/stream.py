"""`stream`: more fits than memory holds, read and handed back a block at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxfit._backend.batch_sizes import round_down_to_power_of_two
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit.batching.batch import workers
from jaxfit.batching.chunks import Job, place_shared
from jaxfit.batching.layout import Layout, axes_of, common_count, length_along
from jaxfit.batching.program import Program

_BLOCK_BYTES = 1 << 24
# Results can be larger than the data, and are not known before the first block.
_LARGEST_BLOCK = 1 << 16


def stream[Fitted](
    fit: Callable[..., Fitted],
    *,
    in_axes: Any = 0,
    block_size: int | None = None,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Callable[..., Iterator[tuple[slice, Fitted]]]:
    """Like `batch`, but the function returned yields `(rows, results)` for one block at a time.

    `rows` is a slice over the problems, and `results` holds NumPy arrays. The next block is read
    and sent off before this one is handed over, so reading, fitting and writing overlap.

    >>> import numpy as np, jaxfit as jf
    >>> blocks = (np.ones((n, 4)) for n in (2, 1))
    >>> for rows, totals in jf.stream(lambda y: y.sum())(blocks):
    ...     print(rows, totals)
    slice(0, 2, None) [4. 4.]
    slice(2, 3, None) [4.]

    Args:
        fit: A function of one problem.
        in_axes: As for `batch`. A mapped argument is an array that can be sliced without being
            loaded (memory-mapped, HDF5, Zarr), or an iterator over blocks of any lengths.
        block_size: Problems in a block, when no iterator decides. About 16 MB by default.
        chunk_size: As for `batch`.
        mesh: As for `batch`.
        progress: Show a progress bar.
    """
    program = Program(fit, chunk_size, mesh)
    if block_size is not None:
        block_size = validation.as_size("block_size", block_size)

    def jobs(source: _Source) -> Iterator[tuple[slice, Job]]:
        placed = None
        for rows, (args, kwargs) in source.blocks(block_size):
            layout, mapped, shared = Layout.of(args, kwargs, in_axes, check_shared=placed is None)
            placed = place_shared(program, shared) if placed is None else placed
            plan = program.plan(layout, mapped, placed).rounded()
            yield rows, Job(program, layout, plan, mapped, placed)

    def run(source: _Source) -> Iterator[tuple[slice, PyTree]]:
        with workers(source.count, progress) as (pool, report):
            started = ((rows, job.start(pool)) for rows, job in jobs(source))
            for rows, wait in _one_behind(started):
                yield rows, wait(report)

    @functools.wraps(fit)
    def streamed(*args: Any, **kwargs: Any) -> Iterator[tuple[slice, PyTree]]:
        return run(_Source(args, kwargs, in_axes))

    return streamed


def _one_behind(items: Iterator[Any]) -> Iterator[Any]:
    """Each item once the next has been made. If making one fails, those before still come."""
    held: list[Any] = []
    try:
        for item in items:
            ready, held = held, [item]
            yield from ready
    except Exception:
        yield from held
        raise
    yield from held


def _is_source(node: Any) -> bool:
    return isinstance(node, Iterator) or validation.is_number_sequence(node)


class _Source:
    """The arguments, of which the mapped ones are read a block at a time."""

    def __init__(self, args: Any, kwargs: Any, in_axes: Any) -> None:
        named, axes, self.structure = axes_of(in_axes, (args, kwargs), is_leaf=_is_source)
        self.names, self.leaves, self.axes = [n for n, _ in named], [x for _, x in named], axes
        mapped = [place for place, axis in enumerate(axes) if axis is not None]
        self.iterators = [place for place in mapped if isinstance(self.leaves[place], Iterator)]
        self.arrays = [place for place in mapped if place not in self.iterators]
        for place in self.arrays:
            if not hasattr(self.leaves[place], "shape") or hasattr(self.leaves[place], "iloc"):
                self.leaves[place] = validation.as_array(self.names[place], self.leaves[place])
        counts = {self.names[p]: self._length(p, self.leaves[p]) for p in self.arrays}
        self.count = None if self.iterators and not counts else common_count(counts)

    def _length(self, place: int, array: Any) -> int:
        return length_along(self.names[place], array, self.axes[place])

    def blocks(self, block_size: int | None) -> Iterator[tuple[slice, Any]]:
        """Which problems each block holds, and their `(args, kwargs)`."""
        first = 0
        for length, pulled in self._pulled() if self.iterators else self._counted(block_size):
            rows = slice(first, first + length)
            first = rows.stop
            if self.count is not None and first > self.count:
                raise ValueError(f"the iterators hold more problems than the arrays' {self.count}")
            if length:
                read = pulled | {place: self._read(place, rows) for place in self.arrays}
                yield rows, self.structure.unflatten(read.get(*p) for p in enumerate(self.leaves))
        if self.count not in (None, first):
            raise ValueError(f"the iterators hold {first} problems, but the arrays {self.count}")

    def _read(self, place: int, rows: slice) -> Any:
        array = self.leaves[place]
        return array[(*[slice(None)] * (self.axes[place] % len(array.shape)), rows)]

    def _counted(self, block_size: int | None) -> Iterator[tuple[int, dict[int, Any]]]:
        assert self.count is not None
        total = sum(4 * math.prod(self.leaves[place].shape) for place in self.arrays)  # as float32
        fitting = min(_BLOCK_BYTES * self.count // max(total, 1), _LARGEST_BLOCK)
        size = block_size or round_down_to_power_of_two(fitting)
        return ((min(size, self.count - first), {}) for first in range(0, self.count, size))

    def _pulled(self) -> Iterator[tuple[int, dict[int, Any]]]:
        ended = object()
        sources = [self.leaves[place] for place in self.iterators]
        for parts in itertools.zip_longest(*sources, fillvalue=ended):
            if any(part is ended for part in parts):
                raise ValueError("the iterators hold different numbers of blocks")
            blocks = dict(zip(self.iterators, validation.map_arrays(_kept, parts), strict=True))
            place = self.iterators[0]
            yield self._length(place, jax.tree.leaves(blocks[place])[0]), blocks


def _kept(block: Any) -> Any:
    """A copy, since a reader may refill its buffer while the fits are running."""
    return (
        block if isinstance(block, jax.Array) else np.array(validation.as_array("a block", block))
    )

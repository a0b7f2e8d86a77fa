"""Arrays of scalar expressions, which cost nothing until they are reduced or stored.

Each axis is either unrolled, with an expression for each position, or symbolic, with one expression
in a loop index. Parameters end up unrolled, in registers. Rows stay symbolic, so the size of the
source does not depend on their number, and each loop recomputes them rather than load them.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxfit._backend.gpu.builder import KernelBuilder
from jaxfit._backend.gpu.expressions import Expression, Index
from jaxfit._backend.gpu.statements import For, Space, Storage

type Shape = tuple[int, ...]
type Position = tuple[Index, ...]

# Axes of up to this extent are unrolled where they are reduced, joined or carried by a loop.
MAX_UNROLLED_EXTENT = 17
# A loop carries an array of up to this many elements in variables.
_MAX_VARIABLE_COUNT = 96
# A dynamic index chooses among up to this many expressions with selects, and otherwise in memory.
_MAX_SELECT_COUNT = 8
# A loop recomputes an invariant array of up to this many operations rather than load it.
_MAX_RECOMPUTED_COUNT = 128


@dataclasses.dataclass(eq=False, repr=False)
class SymbolicArray:
    """An array whose `elements` have extent one along its symbolic axes.

    Attributes:
        reshape_operand: The array of which it is a reshape, so that a second reshape can skip it.
    """

    builder: KernelBuilder
    shape: Shape
    dtype: np.dtype
    elements: Any  # a NumPy array of `Expression`s
    reshape_operand: "SymbolicArray | None" = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_unrolled(self) -> tuple[bool, ...]:
        """For each axis. An axis of extent one is neither unrolled nor symbolic."""
        return tuple(extent > 1 for extent in self.elements.shape)

    @property
    def is_symbolic(self) -> tuple[bool, ...]:
        return tuple(own < n for own, n in zip(self.elements.shape, self.shape, strict=True))

    @property
    def loop_indices(self) -> list[Expression]:
        """Those of the symbolic axes."""
        indices = get_loop_indices(self.builder, self.shape)
        return [index for index, used in zip(indices, self.is_symbolic, strict=True) if used]

    def list_elements(self) -> list[tuple[Position, Expression]]:
        positions = iterate_positions(self.builder, self.shape, self.is_unrolled)
        return list(zip(positions, self.elements.flat, strict=True))

    def __getitem__(self, position: Sequence[Index]) -> Expression:
        """The element at `position`, which is in bounds. This may emit statements."""
        if not self.shape:
            return self.elements[()]
        graph, position = self.builder.graph, tuple(map(_as_static_index, position))
        key = tuple(i if used else 0 for i, used in zip(position, self.is_unrolled, strict=True))
        dynamic_axes = [axis for axis, index in enumerate(key) if isinstance(index, Expression)]
        if not dynamic_axes:
            element = self.elements[key]
            if not element.loop_indices:
                return element
            indices = get_loop_indices(self.builder, self.shape)
            return graph.substitute(element, dict(zip(indices, position, strict=True)))
        if math.prod(self.shape[axis] for axis in dynamic_axes) > _MAX_SELECT_COUNT:
            return materialize_array(self)[position]
        axis = dynamic_axes[0]
        result, *others = (
            self[(*position[:axis], index, *position[axis + 1 :])]
            for index in range(self.shape[axis])
        )
        for index, other in enumerate(others, 1):
            result = graph.select(graph.compare(position[axis], "==", index), other, result)
        return result


def _as_static_index(index: Index) -> Index:
    return int(index.value) if isinstance(index, Expression) and index.value is not None else index


def get_loop_indices(builder: KernelBuilder, shape: Shape) -> list[Expression]:
    """One for each axis. They are named by extent, so that broadcasting seldom renames one."""
    return [
        builder.graph.get_loop_index(extent, shape[axis + 1 :].count(extent))
        for axis, extent in enumerate(shape)
    ]


def _get_element_shape(shape: Shape, is_unrolled: Sequence[bool]) -> Shape:
    return tuple(n if used else min(n, 1) for n, used in zip(shape, is_unrolled, strict=True))


def iterate_positions(
    builder: KernelBuilder, shape: Shape, is_unrolled: Sequence[bool]
) -> Iterator[Position]:
    """Integers along the unrolled axes, in row-major order, and loop indices along the others."""
    element_shape, indices = (
        _get_element_shape(shape, is_unrolled),
        get_loop_indices(builder, shape),
    )
    for key in np.ndindex(element_shape):
        yield tuple(
            static if own == extent else symbolic
            for static, symbolic, own, extent in zip(
                key, indices, element_shape, shape, strict=True
            )
        )


def build_array(
    builder: KernelBuilder,
    aval: Any,
    is_unrolled: Sequence[bool],
    compute_element: Callable[[Position], Expression],
) -> SymbolicArray:
    """An array with the shape and dtype of `aval`."""
    elements: Any = np.empty(_get_element_shape(aval.shape, is_unrolled), object)
    elements.flat = list(map(compute_element, iterate_positions(builder, aval.shape, is_unrolled)))
    return SymbolicArray(builder, aval.shape, aval.dtype, elements)


def merge_unrolled_axes(arrays: Sequence[SymbolicArray]) -> tuple[bool, ...]:
    """The axes along which any of `arrays` is unrolled. Scalars are ignored."""
    return tuple(
        map(any, zip(*(array.is_unrolled for array in arrays if array.shape), strict=True))
    )


def ravel_position(position: Sequence[Index], shape: Shape) -> Index:
    offset: Index = 0
    for index, extent in zip(position, shape, strict=True):
        offset = offset * extent + index
    return offset


def load_array(
    builder: KernelBuilder, buffer: Storage, aval: Any, after: For | None = None
) -> SymbolicArray:
    """The current contents of `buffer`, or those which the loop `after` left."""

    def load(position: Position) -> Expression:
        return builder.read(buffer, ravel_position(position, aval.shape), after=after)

    return build_array(builder, aval, [False] * len(aval.shape), load)


def store_array(
    buffer: Storage, array: SymbolicArray, start: Index = 0, *, is_first_write: bool = False
) -> For:
    """Write `array` at offset `start`. A buffer's first write may join an earlier loop."""
    builder, elements = array.builder, array.list_elements()
    is_distributed = buffer.space is not Space.PRIVATE or builder.group_size == 1
    if is_first_write:
        operands = list(array.elements.flat)
        loop = builder.find_or_emit_for(array.loop_indices, operands, is_distributed=is_distributed)
    else:
        loop = builder.emit_for(array.loop_indices, is_distributed=is_distributed)
    with builder.write_in_loop(loop, buffer):
        for position, element in elements:
            builder.store(buffer, start + ravel_position(position, array.shape), element)
    return loop


def declare_buffer(array: SymbolicArray) -> Storage:
    """A buffer for `array`: private if it is small, or if every thread holds all of it already."""
    is_private = array.size <= MAX_UNROLLED_EXTENT or not any(array.is_symbolic)
    space = Space.PRIVATE if is_private else Space.WORKSPACE
    return array.builder.declare(array.dtype, space, array.size)


def copy_array(array: SymbolicArray) -> SymbolicArray:
    """`array`, evaluated once into a new buffer."""
    buffer = declare_buffer(array)
    return load_array(array.builder, buffer, array, store_array(buffer, array, is_first_write=True))


def materialize_array(array: SymbolicArray) -> SymbolicArray:
    """`array` in a form that costs at most one load for each element, at any position."""
    if array.elements.size <= 1 and all(
        x.storage is not None or not x.loop_indices for x in array.elements.flat
    ):
        return array
    return array.builder.memoize((array.shape, *array.elements.flat), lambda: copy_array(array))


def materialize_if_expensive(array: SymbolicArray) -> SymbolicArray:
    """For an array that every step of a loop reads, and would otherwise recompute."""
    visited, stack = set[Expression](), list(array.elements.flat)
    while stack and len(visited) <= _MAX_RECOMPUTED_COUNT:
        expression = stack.pop()
        if expression.loop_indices and expression not in visited:
            visited.add(expression)
            stack += expression.operands
    return materialize_array(array) if len(visited) > _MAX_RECOMPUTED_COUNT else array


class MutableArray:
    """What a loop carries or a branch returns: variables if it is small, and otherwise a buffer."""

    def __init__(self, builder: KernelBuilder, aval: Any) -> None:
        self.builder, self.aval = builder, aval
        self.buffer, self.variables = None, []
        size = math.prod(aval.shape)
        if size > _MAX_VARIABLE_COUNT or (
            size and max(aval.shape, default=1) > MAX_UNROLLED_EXTENT
        ):
            self.buffer = builder.declare(aval.dtype, Space.WORKSPACE, size)
        else:
            self.variables = [builder.declare(aval.dtype) for _ in range(size)]

    def read(self) -> SymbolicArray:
        if self.buffer is not None:
            return load_array(self.builder, self.buffer, self.aval)
        reads = map(self.builder.read, self.variables)
        is_unrolled = [True] * len(self.aval.shape)
        return build_array(self.builder, self.aval, is_unrolled, lambda _: next(reads))


def assign_arrays(
    builder: KernelBuilder,
    targets: Sequence[MutableArray],
    arrays: Sequence[SymbolicArray],
    *,
    may_read_targets: bool = False,
) -> None:
    """Assign all `arrays` as if at once."""
    variables, values, stores = [], [], []
    for target, array in zip(targets, arrays, strict=True):
        if target.buffer is None:
            variables += target.variables
            values += [array[position] for position in np.ndindex(array.shape)]
        else:
            stores.append((target.buffer, copy_array(array) if may_read_targets else array))
    builder.assign(variables, values)
    for buffer, array in stores:
        store_array(buffer, array)

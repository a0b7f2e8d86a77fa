"""Translation of primitives whose indices are computed at run time."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from jaxfit._backend.gpu.arrays import (
    MAX_UNROLLED_EXTENT,
    Position,
    Shape,
    SymbolicArray,
    build_array,
    declare_buffer,
    load_array,
    merge_unrolled_axes,
    ravel_position,
    store_array,
)
from jaxfit._backend.gpu.expressions import Expression, Index
from jaxfit._backend.gpu.interpreter import Interpreter, register_rule
from jaxfit._backend.gpu.rules.shapes import slice_array
from jaxfit._backend.gpu.statements import Space


def _clamp_starts(shape: Shape, window: Shape, starts: Sequence[SymbolicArray]) -> list[Index]:
    return [
        start.builder.graph.clamp_index(start[()], extent - size)
        for start, extent, size in zip(starts, shape, window, strict=True)
    ]


@register_rule("dynamic_slice")
def _slice_dynamically(
    _: Interpreter, equation: Any, array: SymbolicArray, *starts: SymbolicArray
) -> SymbolicArray:
    shape = equation.outvars[0].aval.shape
    return slice_array(array, shape, _clamp_starts(array.shape, shape, starts))


@register_rule("dynamic_update_slice")
def _update_slice(
    interpreter: Interpreter,
    equation: Any,
    array: SymbolicArray,
    update: SymbolicArray,
    *starts: SymbolicArray,
) -> SymbolicArray:
    if not update.size:
        return array
    graph, corner = interpreter.graph, _clamp_starts(array.shape, update.shape, starts)

    def compute_element(position: Position) -> Expression:
        source, conditions = [], []
        for index, start, size, extent in zip(
            position, corner, update.shape, array.shape, strict=True
        ):
            if size < extent:
                shifted = index - start
                index = graph.clamp_index(shifted, size - 1)
                conditions.append(graph.compare(index, "==", shifted))
            source.append(index)
        return graph.select(graph.conjoin(conditions), update[source], array[position])

    flags = zip(array.is_unrolled, merge_unrolled_axes([array, update]), array.shape, strict=True)
    is_unrolled = [own or (either and n <= MAX_UNROLLED_EXTENT) for own, either, n in flags]
    return build_array(interpreter.builder, array, is_unrolled, compute_element)


def _locate_element(
    position: Position, indices: SymbolicArray, shape: Shape, window: Shape, dimensions: Any
) -> tuple[list[Index], Expression]:
    """The operand's position for one of a gather's result or a scatter's updates, clamped, and
    whether its window is in bounds. Both kinds of `dimensions` list the same five tuples."""
    graph = indices.builder.graph
    window_axes, collapsed_axes, index_axes, operand_batch_axes, index_batch_axes = dimensions
    batch = [index for axis, index in enumerate(position) if axis not in window_axes]
    offsets = (position[axis] for axis in window_axes)
    dropped_axes = {*collapsed_axes, *operand_batch_axes}
    result = [0 if axis in dropped_axes else next(offsets) for axis in range(len(shape))]
    for axis, batch_axis in zip(operand_batch_axes, index_batch_axes, strict=True):
        result[axis] = batch[batch_axis]
    conditions = []
    for component, axis in enumerate(index_axes):
        start = indices[(*batch, component)]
        clamped = graph.clamp_index(start, shape[axis] - window[axis])
        conditions.append(graph.compare(clamped, "==", start))
        result[axis] = result[axis] + clamped
    return result, graph.conjoin(conditions)


@register_rule("gather")
def _gather_elements(
    interpreter: Interpreter, equation: Any, array: SymbolicArray, indices: SymbolicArray
) -> SymbolicArray:
    graph, aval, params = interpreter.graph, equation.outvars[0].aval, equation.params
    dimensions = params["dimension_numbers"]

    def compute_element(position: Position) -> Expression:
        window = params["slice_sizes"]
        source, is_in_bounds = _locate_element(position, indices, array.shape, window, dimensions)
        if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
            return array[source]
        filler = graph.get_constant(aval.dtype, params["fill_value"])
        return graph.select(is_in_bounds, array[source], filler)

    dropped_axes = {*dimensions.collapsed_slice_dims, *dimensions.operand_batching_dims}
    window_flags = (x for axis, x in enumerate(array.is_unrolled) if axis not in dropped_axes)
    batch_flags = iter(indices.is_unrolled)
    is_unrolled = [
        next(window_flags if axis in dimensions.offset_dims else batch_flags)
        for axis in range(aval.ndim)
    ]
    return build_array(interpreter.builder, aval, is_unrolled, compute_element)


@register_rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter_updates(
    interpreter: Interpreter,
    equation: Any,
    array: SymbolicArray,
    indices: SymbolicArray,
    updates: SymbolicArray,
) -> SymbolicArray:
    if not updates.size:
        return array
    builder, params = interpreter.builder, equation.params
    dimensions = params["dimension_numbers"]
    dropped_axes = {*dimensions.inserted_window_dims, *dimensions.operand_batching_dims}
    sizes = (updates.shape[axis] for axis in dimensions.update_window_dims)
    window = tuple(1 if axis in dropped_axes else next(sizes) for axis in range(len(array.shape)))
    writes = [
        (*_locate_element(position, indices, array.shape, window, dimensions), update)
        for position, update in updates.list_elements()
    ]

    buffer = declare_buffer(array)
    store_array(buffer, array, is_first_write=True)
    # Updates that may collide run in order, on one thread for each copy of `buffer`.
    combiner, is_shared = params["update_jaxpr"], buffer.space is Space.WORKSPACE
    is_parallel = is_shared and (combiner is None or params["unique_indices"])
    outer = builder.emit_for(updates.loop_indices if is_parallel else (), is_distributed=is_shared)
    with builder.write_in_loop(outer, buffer):
        inner = builder.emit_for(() if is_parallel else updates.loop_indices, is_distributed=False)
        with builder.enter_block(inner.body):
            for position, is_in_bounds, update in writes:
                offset = ravel_position(position, array.shape)
                if combiner is not None:
                    [update] = interpreter.evaluate_scalars(
                        combiner, builder.read(buffer, offset), update
                    )
                is_clipped = params["mode"] == lax.GatherScatterMode.CLIP
                builder.store(buffer, offset, update, None if is_clipped else is_in_bounds)
    return load_array(builder, buffer, array)

"""Translation of primitives that rearrange elements by static rules."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxfit._backend.gpu.arrays import (
    MAX_UNROLLED_EXTENT,
    Position,
    Shape,
    SymbolicArray,
    build_array,
    materialize_array,
    merge_unrolled_axes,
    ravel_position,
)
from jaxfit._backend.gpu.expressions import Expression, Index
from jaxfit._backend.gpu.interpreter import Interpreter, register_rule
from jaxfit._backend.gpu.scalar_operations import convert_scalar

# A kernel runs on one device, where these change only an array's type.
SHARDING_PRIMITIVES = "jaxfit_set_varying_axes", "pvary", "reshard", "sharding_constraint"


@register_rule("stop_gradient", "copy", "name", *SHARDING_PRIMITIVES)
def _pass_operand(_: Interpreter, equation: Any, array: SymbolicArray) -> SymbolicArray:
    return array


@register_rule("optimization_barrier")
def _pass_operands(_: Interpreter, equation: Any, *arrays: SymbolicArray) -> Any:
    return arrays


@register_rule("iota")
def _build_iota(interpreter: Interpreter, equation: Any) -> SymbolicArray:
    aval, axis = equation.outvars[0].aval, equation.params["dimension"]
    return build_array(
        interpreter.builder,
        aval,
        [False] * aval.ndim,
        lambda position: convert_scalar(
            interpreter.graph.as_expression(position[axis]), aval.dtype
        ),
    )


@register_rule("empty")
def _build_zeros(interpreter: Interpreter, equation: Any) -> SymbolicArray:
    aval = equation.outvars[0].aval
    zero = interpreter.graph.get_constant(aval.dtype, 0)
    return build_array(interpreter.builder, aval, [False] * aval.ndim, lambda _: zero)


def map_axes(array: SymbolicArray, shape: Shape, axes: Sequence[int]) -> SymbolicArray:
    """`array` broadcast to `shape`, with its axis k as axis `axes[k]`."""
    unrolled_axes = set(itertools.compress(axes, array.is_unrolled))
    pairs = list(zip(axes, array.shape, strict=True))
    return build_array(
        array.builder,
        jax.ShapeDtypeStruct(shape, array.dtype),
        [axis in unrolled_axes for axis in range(len(shape))],
        lambda position: array[[position[axis] if extent > 1 else 0 for axis, extent in pairs]],
    )


@register_rule("broadcast_in_dim")
def _broadcast_array(_: Interpreter, equation: Any, array: SymbolicArray) -> SymbolicArray:
    return map_axes(array, equation.outvars[0].aval.shape, equation.params["broadcast_dimensions"])


def _permute_axes(array: SymbolicArray, permutation: Sequence[int]) -> SymbolicArray:
    shape = tuple(array.shape[axis] for axis in permutation)
    return map_axes(array, shape, [list(permutation).index(axis) for axis in range(len(shape))])


@register_rule("transpose")
def _transpose_array(_: Interpreter, equation: Any, array: SymbolicArray) -> SymbolicArray:
    return _permute_axes(array, equation.params["permutation"])


def _pair_axis_groups(source: Shape, target: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The smallest runs of axes that hold the same elements. Axes of extent one are left out."""
    source_axes, target_axes = (
        iter([axis for axis, extent in enumerate(shape) if extent > 1])
        for shape in (source, target)
    )
    for first in source_axes:
        left, right = [first], [next(target_axes)]
        while difference := math.prod(source[a] for a in left) - math.prod(
            target[a] for a in right
        ):
            if difference < 0:
                left.append(next(source_axes))
            else:
                right.append(next(target_axes))
        yield left, right


def reshape_array(array: SymbolicArray, shape: Shape) -> SymbolicArray:
    array = array.reshape_operand or array
    groups, unrolled_axes = list(_pair_axis_groups(array.shape, shape)), set()
    for source_axes, target_axes in groups:
        flags = [array.is_unrolled[axis] for axis in source_axes]
        is_short = math.prod(shape[axis] for axis in target_axes) <= MAX_UNROLLED_EXTENT
        if all(flags) or (is_short and any(flags)):
            unrolled_axes.update(target_axes)

    def compute_element(position: Position) -> Expression:
        source: list[Index] = [0] * len(array.shape)
        for (first, *others), axes in groups:
            offset = ravel_position([position[a] for a in axes], tuple(shape[a] for a in axes))
            for axis in reversed(others):
                offset, source[axis] = offset // array.shape[axis], offset % array.shape[axis]
            source[first] = offset
        return array[source]

    is_unrolled = [axis in unrolled_axes for axis in range(len(shape))]
    aval = jax.ShapeDtypeStruct(shape, array.dtype)
    result = build_array(array.builder, aval, is_unrolled, compute_element)
    return dataclasses.replace(result, reshape_operand=array)


@register_rule("reshape", "squeeze")
def _reshape_operand(_: Interpreter, equation: Any, array: SymbolicArray) -> SymbolicArray:
    if equation.primitive.name == "reshape" and equation.params["dimensions"] is not None:
        array = _permute_axes(array, equation.params["dimensions"])
    return reshape_array(array, equation.outvars[0].aval.shape)


def slice_array(
    array: SymbolicArray,
    shape: Shape,
    starts: Sequence[Index],
    strides: Sequence[int] | None = None,
) -> SymbolicArray:
    steps = list(zip(starts, strides or [1] * len(shape), strict=True))
    return build_array(
        array.builder,
        jax.ShapeDtypeStruct(shape, array.dtype),
        array.is_unrolled,
        lambda position: array[
            [i * stride + start for i, (start, stride) in zip(position, steps, strict=True)]
        ],
    )


def index_axis(array: SymbolicArray, axis: int, index: Index) -> SymbolicArray:
    """`array` at `index` along `axis`, without that axis."""
    return build_array(
        array.builder,
        jax.ShapeDtypeStruct(array.shape[:axis] + array.shape[axis + 1 :], array.dtype),
        array.is_unrolled[:axis] + array.is_unrolled[axis + 1 :],
        lambda position: array[(*position[:axis], index, *position[axis:])],
    )


@register_rule("slice")
def _slice_operand(_: Interpreter, equation: Any, array: SymbolicArray) -> SymbolicArray:
    shape, params = equation.outvars[0].aval.shape, equation.params
    return slice_array(array, shape, list(map(int, params["start_indices"])), params["strides"])


@register_rule("rev")
def _reverse_array(_: Interpreter, equation: Any, array: SymbolicArray) -> SymbolicArray:
    strides = [-1 if a in equation.params["dimensions"] else 1 for a in range(len(array.shape))]
    starts = [n - 1 if stride < 0 else 0 for n, stride in zip(array.shape, strides, strict=True)]
    return slice_array(array, array.shape, starts, strides)


@register_rule("split")
def _split_array(_: Interpreter, equation: Any, array: SymbolicArray) -> list[SymbolicArray]:
    axis, axes = equation.params["axis"], range(len(array.shape))
    starts = itertools.accumulate(map(int, equation.params["sizes"]), initial=0)
    return [
        slice_array(array, var.aval.shape, [start if a == axis else 0 for a in axes])
        for var, start in zip(equation.outvars, starts, strict=False)
    ]


@register_rule("unstack")
def _unstack_array(_: Interpreter, equation: Any, array: SymbolicArray) -> list[SymbolicArray]:
    axis = equation.params["axis"]
    return [index_axis(array, axis, index) for index in range(array.shape[axis])]


@register_rule("tile")
def _tile_array(interpreter: Interpreter, equation: Any, array: SymbolicArray) -> SymbolicArray:
    aval = equation.outvars[0].aval
    return build_array(
        interpreter.builder,
        aval,
        [
            n <= MAX_UNROLLED_EXTENT and x
            for n, x in zip(aval.shape, array.is_unrolled, strict=True)
        ],
        lambda position: array[[i % n for i, n in zip(position, array.shape, strict=True)]],
    )


def stack_arrays(arrays: Sequence[SymbolicArray], aval: Any, axis: int) -> SymbolicArray:
    is_unrolled = list(merge_unrolled_axes(arrays))
    is_unrolled.insert(axis, True)

    def compute_element(position: Any) -> Expression:
        return arrays[position[axis]][position[:axis] + position[axis + 1 :]]

    return build_array(arrays[0].builder, aval, is_unrolled, compute_element)


@register_rule("stack")
def _stack_operands(_: Interpreter, equation: Any, *arrays: SymbolicArray) -> SymbolicArray:
    return stack_arrays(arrays, equation.outvars[0].aval, equation.params["axis"])


@register_rule("concatenate")
def _concatenate_arrays(interpreter: Interpreter, equation: Any, *operands: SymbolicArray) -> Any:
    graph, aval, axis = interpreter.graph, equation.outvars[0].aval, equation.params["dimension"]
    arrays = [array for array in operands if array.size]
    is_symbolic = aval.shape[axis] > MAX_UNROLLED_EXTENT and any(
        x.is_symbolic[axis] for x in arrays
    )
    if is_symbolic:  # each element selects among all operands, so it must not compute them all
        arrays = list(map(materialize_array, arrays))
    is_unrolled = list(merge_unrolled_axes(arrays))
    is_unrolled[axis] = not is_symbolic
    starts = list(itertools.accumulate((array.shape[axis] for array in arrays), initial=0))

    def compute_element(position: Any) -> Expression:
        index, result = position[axis], None
        for array, (start, end) in zip(arrays, itertools.pairwise(starts), strict=True):
            if is_symbolic or start <= index < end:
                local = graph.clamp_index(index - start, end - start - 1)
                element = array[(*position[:axis], local, *position[axis + 1 :])]
                result = graph.select(graph.compare(index, ">=", start), element, result or element)
        assert result is not None
        return result

    return build_array(interpreter.builder, aval, is_unrolled, compute_element)


@register_rule("pad")
def _pad_array(
    interpreter: Interpreter, equation: Any, array: SymbolicArray, filler: SymbolicArray
) -> SymbolicArray:
    graph, aval = interpreter.graph, equation.outvars[0].aval
    if not array.size:
        return map_axes(filler, aval.shape, ())
    if array.size > MAX_UNROLLED_EXTENT:  # chained stencils would recompute it exponentially often
        array = materialize_array(array)

    def compute_element(position: Position) -> Expression:
        source, conditions = [], []
        axes = zip(position, array.shape, equation.params["padding_config"], strict=True)
        for index, extent, (low, high, interior) in axes:
            if low or high or interior:
                shifted, stride = index - int(low), int(interior) + 1
                index = graph.clamp_index(shifted, (extent - 1) * stride) // stride
                conditions.append(graph.compare(index * stride, "==", shifted))
            source.append(index)
        return graph.select(graph.conjoin(conditions), array[source], filler[()])

    is_unrolled = [
        n <= MAX_UNROLLED_EXTENT and x for n, x in zip(aval.shape, array.is_unrolled, strict=True)
    ]
    return build_array(interpreter.builder, aval, is_unrolled, compute_element)

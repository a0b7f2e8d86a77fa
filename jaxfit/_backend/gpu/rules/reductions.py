"""Translation of reductions, matrix products and cumulative reductions."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxfit._backend.gpu.arrays import (
    MAX_UNROLLED_EXTENT,
    Position,
    SymbolicArray,
    build_array,
    get_loop_indices,
    iterate_positions,
    load_array,
    materialize_array,
    merge_unrolled_axes,
    ravel_position,
)
from jaxfit._backend.gpu.builder import Combiner, KernelBuilder
from jaxfit._backend.gpu.expressions import BOOL, Expression, UnsupportedProgramError
from jaxfit._backend.gpu.interpreter import Interpreter, register_rule
from jaxfit._backend.gpu.rules.shapes import index_axis, map_axes, stack_arrays
from jaxfit._backend.gpu.scalar_operations import apply_primitive, convert_scalar
from jaxfit._backend.gpu.statements import Space

_REDUCTIONS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "and",
    "reduce_or": "or",
    "reduce_xor": "xor",
}
_CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}
# Multiply-adds in one matrix product of one problem. Larger ones are left to cuBLAS.
_MAX_PRODUCT_SIZE = 1 << 21


def _get_identity(builder: KernelBuilder, name: str, dtype: np.dtype) -> Expression:
    if name not in ("max", "min"):
        return builder.graph.get_constant(dtype, {"mul": 1, "and": -1}.get(name, 0))
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        low, high = (False, True) if dtype == BOOL else (-np.inf, np.inf)  # type: ignore[assignment]
    return builder.graph.get_constant(dtype, low if name == "max" else high)


@functools.cache
def _get_combiner(name: str) -> Combiner:
    return lambda left, right: [apply_primitive(name, left[0].dtype, left[0], right[0])]


def _is_short(shape: Sequence[int]) -> bool:
    """Whether a result of this shape gets an accumulator for each element."""
    return (
        max(shape, default=1) <= MAX_UNROLLED_EXTENT and math.prod(shape) <= MAX_UNROLLED_EXTENT**2
    )


def _reduce_arrays(
    arrays: Sequence[SymbolicArray],
    axes: Sequence[int],
    combine: Combiner,
    identities: Sequence[Expression],
) -> list[SymbolicArray]:
    """Reduce `arrays`, all of one shape, together. Short axes are written out; the rest loop."""
    builder, shape, is_unrolled = arrays[0].builder, arrays[0].shape, merge_unrolled_axes(arrays)
    looped_axes = [axis for axis in sorted(axes) if not is_unrolled[axis] and shape[axis] != 1]
    if math.prod(shape[axis] for axis in looped_axes) <= MAX_UNROLLED_EXTENT:
        looped_axes = []
    kept_axes = [axis for axis in range(len(shape)) if axis not in axes]
    kept_shape = tuple(shape[axis] for axis in kept_axes)
    has_accumulators = bool(looped_axes) and _is_short(kept_shape)
    kept_flags = [has_accumulators or is_unrolled[axis] for axis in kept_axes]
    # With the looped axes in front, the kept axes have the loop indices of the result.
    indices = get_loop_indices(builder, tuple(shape[axis] for axis in looped_axes) + kept_shape)
    inner_indices = dict(zip(looped_axes, indices, strict=False))

    def combine_short_axes(kept_position: Position) -> Sequence[Expression]:
        fixed = dict(zip(kept_axes, kept_position, strict=True)) | inner_indices
        ranges = ([fixed[a]] if a in fixed else range(n) for a, n in enumerate(shape))
        terms = [[array[position] for array in arrays] for position in itertools.product(*ranges)]
        return functools.reduce(combine, terms) if terms else identities

    positions = list(iterate_positions(builder, kept_shape, kept_flags))
    rows = list(map(combine_short_axes, positions))
    avals = [jax.ShapeDtypeStruct(kept_shape, array.dtype) for array in arrays]
    inner = list(inner_indices.values())
    outer = [index for index in positions[0] if isinstance(index, Expression)]
    if looped_axes and outer:
        # Each thread reduces some of the result's elements on its own.
        buffers = [builder.declare(x.dtype, Space.WORKSPACE, math.prod(kept_shape)) for x in arrays]
        operands = [*identities, *itertools.chain(*rows)]
        outer_loop = builder.find_or_emit_for(outer, operands, is_distributed=True)
        with builder.write_in_loop(outer_loop, *buffers):
            loop = builder.emit_for(inner, is_distributed=False)
            for position, row in zip(positions, rows, strict=True):
                totals = builder.reduce_in_loop(loop, combine, identities, row)
                for buffer, total in zip(buffers, totals, strict=True):
                    builder.store(buffer, ravel_position(position, kept_shape), total)
        return [load_array(builder, *pair, outer_loop) for pair in zip(buffers, avals, strict=True)]

    def reduce_in_group(row: Sequence[Expression]) -> Sequence[Expression]:
        loop = builder.find_or_emit_for(inner, [*identities, *row], is_distributed=True)
        return builder.reduce_in_loop(loop, combine, identities, row)

    if looped_axes:
        rows = [
            builder.memoize((combine, *inner, *identities, *row), lambda: reduce_in_group(row))  # noqa: B023
            for row in rows
        ]
    by_position = dict(zip(positions, rows, strict=True))
    return [
        build_array(builder, aval, kept_flags, lambda position: by_position[position][k])  # noqa: B023
        for k, aval in enumerate(avals)
    ]


def _reduce_with(name: str, array: SymbolicArray, axes: Sequence[int]) -> SymbolicArray:
    identity = _get_identity(array.builder, name, array.dtype)
    return _reduce_arrays([array], axes, _get_combiner(name), [identity])[0]


@register_rule(*_REDUCTIONS)
def _reduce_operand(_: Interpreter, equation: Any, array: SymbolicArray) -> SymbolicArray:
    return _reduce_with(_REDUCTIONS[equation.primitive.name], array, equation.params["axes"])


@register_rule("reduce")
def _reduce_variadic(interpreter: Interpreter, equation: Any, *operands: SymbolicArray) -> Any:
    count, jaxpr = len(operands) // 2, equation.params["jaxpr"]
    return _reduce_arrays(
        operands[:count],
        equation.params["dimensions"],
        lambda left, right: interpreter.evaluate_scalars(jaxpr, *left, *right),
        [identity[()] for identity in operands[count:]],
    )


@register_rule("argmax", "argmin")
def _find_extreme_index(interpreter: Interpreter, equation: Any, array: SymbolicArray) -> Any:
    builder, graph, [axis] = interpreter.builder, interpreter.graph, equation.params["axes"]
    name, dtype = equation.primitive.name.removeprefix("arg"), equation.outvars[0].aval.dtype
    relation = ">" if name == "max" else "<"
    # NaN beats every number, and the lower index breaks a tie.
    template = (
        f"{{0}} {relation} {{2}} || ({{0}} != {{0}} && {{2}} == {{2}})"
        " || (({0} == {2} || {0} != {0}) && {1} < {3})"
    )

    def choose(left: Sequence[Expression], right: Sequence[Expression]) -> list[Expression]:
        is_left = graph.apply(BOOL, template, *left, *right)
        return [graph.select(is_left, *pair) for pair in zip(left, right, strict=True)]

    indices = build_array(
        builder,
        jax.ShapeDtypeStruct(array.shape, dtype),
        [False] * len(array.shape),
        lambda position: convert_scalar(graph.as_expression(position[axis]), dtype),
    )
    identities = _get_identity(builder, name, array.dtype), _get_identity(builder, "min", dtype)
    return _reduce_arrays([array, indices], [axis], choose, identities)[1]


@register_rule("dot_general")
def _multiply_matrices(interpreter: Interpreter, equation: Any, *arrays: SymbolicArray) -> Any:
    aval = equation.outvars[0].aval
    contracted_axes, batch_axes = equation.params["dimension_numbers"]
    shape = aval.shape + tuple(arrays[0].shape[axis] for axis in contracted_axes[0])
    if math.prod(shape) > _MAX_PRODUCT_SIZE:
        raise UnsupportedProgramError(
            f"a matrix product takes {math.prod(shape)} multiply-adds; above {_MAX_PRODUCT_SIZE}, "
            "cuBLAS is faster"
        )
    factors, free_axes = [], itertools.count(len(batch_axes[0]))
    for array, contracted, batch in zip(arrays, contracted_axes, batch_axes, strict=True):
        if not _is_short(aval.shape) and array.size < math.prod(shape) // MAX_UNROLLED_EXTENT:
            array = materialize_array(array)  # many elements of the result read each of its own
        targets = {axis: k for k, axis in enumerate(batch)}
        targets |= {axis: aval.ndim + k for k, axis in enumerate(contracted)}
        axes = [targets[a] if a in targets else next(free_axes) for a in range(len(array.shape))]
        factors.append(map_axes(array, shape, axes))
    products = build_array(
        interpreter.builder,
        jax.ShapeDtypeStruct(shape, aval.dtype),
        merge_unrolled_axes(factors),
        lambda position: apply_primitive(
            "mul", aval.dtype, *(convert_scalar(x[position], aval.dtype) for x in factors)
        ),
    )
    return _reduce_with("add", products, range(aval.ndim, len(shape)))


@register_rule(*_CUMULATIVE)
def _accumulate_along_axis(interpreter: Interpreter, equation: Any, array: SymbolicArray) -> Any:
    builder, name = interpreter.builder, _CUMULATIVE[equation.primitive.name]
    axis, is_reversed = equation.params["axis"], equation.params["reverse"]
    extent, combine = array.shape[axis], _get_combiner(name)
    if extent <= MAX_UNROLLED_EXTENT:
        step = -1 if is_reversed else 1
        totals = itertools.accumulate(
            [index_axis(array, axis, index) for index in range(extent)[::step]],
            lambda total, part: build_array(
                builder, total, total.is_unrolled, lambda at: combine([total[at]], [part[at]])[0]
            ),
        )
        return stack_arrays(list(totals)[::step], array, axis)

    # One thread runs along the axis, so the whole group computes the operand first.
    array = materialize_array(array)
    indices = get_loop_indices(builder, array.shape)
    position = [*indices[:axis], extent - 1 - indices[axis] if is_reversed else indices[axis]]
    position += indices[axis + 1 :]
    element, buffer = array[position], builder.declare(array.dtype, Space.WORKSPACE, array.size)
    outer_loop = builder.emit_for(indices[:axis] + indices[axis + 1 :], is_distributed=True)
    with builder.write_in_loop(outer_loop, buffer):
        total = builder.declare(array.dtype)
        builder.assign([total], [_get_identity(builder, name, array.dtype)])
        with builder.enter_block(builder.emit_for([indices[axis]], is_distributed=False).body):
            builder.accumulate([total], combine, [element])
            builder.store(buffer, ravel_position(position, array.shape), builder.read(total))
    return load_array(builder, buffer, array, outer_loop)

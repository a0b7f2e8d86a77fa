"""Translation of elementwise primitives."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import lax

from jaxfit._backend.gpu.arrays import Position, SymbolicArray, build_array, merge_unrolled_axes
from jaxfit._backend.gpu.expressions import BOOL, Expression, UnsupportedProgramError
from jaxfit._backend.gpu.interpreter import Interpreter, register_rule
from jaxfit._backend.gpu.scalar_operations import (
    TEMPLATES,
    apply_primitive,
    convert_scalar,
    get_c_type,
    raise_to_integer_power,
)
from jaxfit._tracing.guarded_product import (
    COTANGENT_MASK_NAME,
    GUARDED_PRODUCT_NAME,
    evaluate_guarded_product,
)

# `pow` takes dozens of instructions, so a constant exponent of up to this size is multiplied out.
_MAX_EXPANDED_EXPONENT = 4


def _register_elementwise(*names: str) -> Callable[[Callable[..., Expression]], Any]:
    """Register a function of the equation, the result's dtype and one element of each operand."""

    def register(compute: Callable[..., Expression]) -> Any:
        @register_rule(*names)
        def translate(interpreter: Interpreter, equation: Any, *arrays: SymbolicArray) -> Any:
            aval = equation.outvars[0].aval

            def compute_element(position: Position) -> Expression:
                operands = (array[_broadcast_position(position, array)] for array in arrays)
                return compute(equation, aval.dtype, *operands)

            return build_array(
                interpreter.builder, aval, merge_unrolled_axes(arrays), compute_element
            )

        return compute

    return register


def _broadcast_position(position: Position, array: SymbolicArray) -> Position:
    return tuple(i if extent > 1 else 0 for i, extent in zip(position, array.shape, strict=False))


@_register_elementwise(*{name for table in TEMPLATES.values() for name in table} - {"mul", "pow"})
def _apply_template(equation: Any, dtype: np.dtype, *operands: Expression) -> Expression:
    return apply_primitive(equation.primitive.name, dtype, *operands)


@_register_elementwise("mul")
def _multiply(_: Any, dtype: np.dtype, *operands: Expression) -> Expression:
    return apply_primitive("mul", dtype, *(convert_scalar(x, dtype) for x in operands))


@_register_elementwise("pow")
def _raise_to_power(_: Any, dtype: np.dtype, base: Expression, exponent: Expression) -> Expression:
    for integer in range(-_MAX_EXPANDED_EXPONENT, _MAX_EXPANDED_EXPONENT + 1):
        if exponent.value is not None and exponent.value == integer:
            return raise_to_integer_power(base, integer)
    return apply_primitive("pow", dtype, base, convert_scalar(exponent, dtype))


@_register_elementwise("integer_pow")
def _raise_to_integer_power(equation: Any, _: np.dtype, base: Expression) -> Expression:
    return raise_to_integer_power(base, equation.params["y"])


@_register_elementwise("polynomial")
def _evaluate_polynomial(
    _: Any, dtype: np.dtype, x: Expression, *coefficients: Expression
) -> Expression:
    """By Horner's rule. `coefficients` start with the constant term."""
    return functools.reduce(
        lambda total, term: apply_primitive("fmuladd", dtype, total, x, term), coefficients[::-1]
    )


@_register_elementwise("round")
def _round_value(equation: Any, dtype: np.dtype, value: Expression) -> Expression:
    is_to_even = equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return value.graph.apply(dtype, "rint({0})" if is_to_even else "round({0})", value)


@_register_elementwise("convert_element_type")
def _convert_type(_: Any, dtype: np.dtype, value: Expression) -> Expression:
    return convert_scalar(value, dtype)


@_register_elementwise("select_n")
def _select_case(_: Any, dtype: np.dtype, index: Expression, *cases: Expression) -> Expression:
    graph, result = index.graph, cases[0]
    for number, case in enumerate(cases[1:], 1):
        threshold = graph.get_constant(index.dtype, number)
        is_chosen = index if index.dtype == BOOL else graph.compare(index, ">=", threshold)
        result = graph.select(is_chosen, case, result)
    return result


@register_rule(GUARDED_PRODUCT_NAME)
def _expand_guarded_product(interpreter: Interpreter, equation: Any, *arrays: SymbolicArray) -> Any:
    evaluate = functools.partial(evaluate_guarded_product, **equation.params)
    return interpreter.evaluate_function(evaluate, *arrays)[0]


@register_rule(COTANGENT_MASK_NAME)
def _ignore_cotangent_mask(
    _: Interpreter, _equation: Any, value: SymbolicArray, _mask: SymbolicArray
) -> SymbolicArray:
    return value


@register_rule("bitcast_convert_type")
def _cast_bits(interpreter: Interpreter, equation: Any, array: SymbolicArray) -> SymbolicArray:
    aval = equation.outvars[0].aval
    if aval.dtype.itemsize != array.dtype.itemsize:
        raise UnsupportedProgramError(f"a bitcast from {array.dtype} to {aval.dtype} changes width")
    template = f"cast_bits<{get_c_type(aval.dtype)}>({{0}})"
    return build_array(
        interpreter.builder,
        aval,
        array.is_unrolled,
        lambda position: interpreter.graph.apply(aval.dtype, template, array[position]),
    )

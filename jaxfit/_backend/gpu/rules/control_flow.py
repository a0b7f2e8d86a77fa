"""Translation of calls, branches and loops. Each problem branches and stops on its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxfit._backend.gpu.arrays import (
    MutableArray,
    SymbolicArray,
    assign_arrays,
    load_array,
    materialize_array,
    materialize_if_expensive,
    store_array,
)
from jaxfit._backend.gpu.expressions import INDEX, Expression, UnsupportedProgramError
from jaxfit._backend.gpu.interpreter import Interpreter, register_rule
from jaxfit._backend.gpu.rules.shapes import index_axis, stack_arrays
from jaxfit._backend.gpu.statements import Space
from jaxfit._backend.kernel_primitive import evaluate_vectorized
from jaxfit._tracing.jaxpr_utils import KERNEL_PRIMITIVE_NAME, walk_equations

_CALL_PARAMS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}
# Unrolling makes the indices of a small factorization constant, which keeps it in registers.
_MAX_UNROLLED_LENGTH = 9
_MAX_UNROLLED_EQUATION_COUNT = 1500


@register_rule(*_CALL_PARAMS)
def _inline_call(interpreter: Interpreter, equation: Any, *arguments: SymbolicArray) -> Any:
    jaxpr = equation.params[_CALL_PARAMS[equation.primitive.name]]
    return interpreter.evaluate_jaxpr(jaxpr, *arguments)


@register_rule(KERNEL_PRIMITIVE_NAME)
def _inline_kernel_call(interpreter: Interpreter, equation: Any, *operands: SymbolicArray) -> Any:
    if not equation.params["mapped"]:
        return interpreter.evaluate_body(equation.params["body"], *operands)
    evaluate = functools.partial(evaluate_vectorized, **equation.params)
    return interpreter.evaluate_function(evaluate, *operands)


@register_rule("call_hi_primitive")
def _expand_primitive(interpreter: Interpreter, equation: Any, *operands: SymbolicArray) -> Any:
    """A primitive that JAX defines by simpler ones, such as that of `jnp.searchsorted`."""
    expand = functools.partial(equation.primitive.to_lojax, **equation.params)
    return interpreter.evaluate_function(expand, *operands)


@register_rule("platform_index")
def _select_platform(interpreter: Interpreter, equation: Any) -> SymbolicArray:
    for index, platforms in enumerate(equation.params["platforms"]):
        if platforms is None or "cuda" in platforms:
            return interpreter.convert_constant(index, equation.outvars[0].aval)
    raise UnsupportedProgramError("`lax.platform_dependent` has no branch for CUDA")


@register_rule("cond")
def _emit_branches(
    interpreter: Interpreter, equation: Any, selector: SymbolicArray, *arguments: SymbolicArray
) -> list[SymbolicArray]:
    builder, branches, index = interpreter.builder, equation.params["branches"], selector[()]
    if index.value is not None:
        return interpreter.evaluate_jaxpr(branches[index.value], *arguments)
    results = [MutableArray(builder, var.aval) for var in equation.outvars]
    for number, branch in enumerate(branches):
        with builder.emit_if(interpreter.graph.compare(index, "==", number)):
            assign_arrays(builder, results, interpreter.evaluate_jaxpr(branch, *arguments))
    return [result.read() for result in results]


def _emit_loop(
    interpreter: Interpreter,
    initial: Sequence[SymbolicArray],
    should_continue: Callable[..., Expression],
    advance: Callable[..., Sequence[SymbolicArray]],
) -> list[SymbolicArray]:
    builder = interpreter.builder
    carry = [MutableArray(builder, array) for array in initial]
    assign_arrays(builder, carry, initial)
    with builder.emit_while():
        current = [array.read() for array in carry]
        builder.break_unless(should_continue(*current))
        assign_arrays(builder, carry, advance(*current), may_read_targets=True)
    return [array.read() for array in carry]


@register_rule("while")
def _emit_while(interpreter: Interpreter, equation: Any, *operands: SymbolicArray) -> Any:
    params, evaluate = equation.params, interpreter.evaluate_jaxpr
    first, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    constants = list(map(materialize_if_expensive, operands[:last]))
    return _emit_loop(
        interpreter,
        operands[last:],
        lambda *carry: evaluate(params["cond_jaxpr"], *constants[:first], *carry)[0][()],
        lambda *carry: evaluate(params["body_jaxpr"], *constants[first:], *carry),
    )


@register_rule("scan")
def _emit_scan(interpreter: Interpreter, equation: Any, *operands: SymbolicArray) -> Any:
    builder, params = interpreter.builder, equation.params
    jaxpr, length, direction = params["jaxpr"], params["length"], -1 if params["reverse"] else 1
    constants, carry, inputs = map(list, params["ft_in"].update(operands).unpack())
    avals = [var.aval for var in equation.outvars[len(carry) :]]

    def run_step(index: Any, carry: Sequence[SymbolicArray]) -> tuple[Any, Any]:
        slices = [index_axis(array, 0, index) for array in inputs]
        results = interpreter.evaluate_jaxpr(jaxpr, *constants, *carry, *slices)
        return results[: len(carry)], results[len(carry) :]

    if length == 0:
        return [*carry, *(interpreter.convert_constant([], aval) for aval in avals)]
    equation_count = length * sum(1 for _ in walk_equations(jaxpr.eqns))
    if length <= _MAX_UNROLLED_LENGTH and equation_count <= _MAX_UNROLLED_EQUATION_COUNT:
        steps = []
        for index in range(length)[::direction]:
            carry, outputs = run_step(index, carry)
            steps.append(outputs)
        columns = zip(zip(*steps[::direction], strict=True), avals, strict=True)
        return [*carry, *(stack_arrays(column, aval, 0) for column, aval in columns)]

    constants = list(map(materialize_if_expensive, constants))
    inputs = [materialize_array(array) if array.is_unrolled[0] else array for array in inputs]
    buffers = [builder.declare(aval.dtype, Space.WORKSPACE, aval.size) for aval in avals]
    counter_aval = jax.core.ShapedArray((), INDEX)

    def advance(counter: SymbolicArray, *carry: SymbolicArray) -> list[SymbolicArray]:
        index = counter[()] if direction > 0 else length - 1 - counter[()]
        next_carry, outputs = run_step(index, carry)
        for buffer, output in zip(buffers, outputs, strict=True):
            store_array(buffer, output, index * output.size)
        return [interpreter.wrap_scalar(counter[()] + 1), *next_carry]

    _, *carry = _emit_loop(
        interpreter,
        [interpreter.convert_constant(0, counter_aval), *carry],
        lambda counter, *_: interpreter.graph.compare(counter[()], "<", length),
        advance,
    )
    return [*carry, *(load_array(builder, *pair) for pair in zip(buffers, avals, strict=True))]

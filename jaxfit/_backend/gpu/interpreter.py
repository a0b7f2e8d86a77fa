"""Evaluates a jaxpr on symbolic arrays, with one translation rule for each primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxfit._backend.gpu.arrays import (
    MAX_UNROLLED_EXTENT,
    SymbolicArray,
    build_array,
    load_array,
)
from jaxfit._backend.gpu.builder import KernelBuilder
from jaxfit._backend.gpu.expressions import Expression, UnsupportedProgramError
from jaxfit._backend.gpu.scalar_operations import get_c_type
from jaxfit._backend.gpu.statements import Space, Storage
from jaxfit._backend.kernel_primitive import KernelBody

# Called with the interpreter, the equation and its operands. Returns its result or results.
type Rule = Callable[..., SymbolicArray | Sequence[SymbolicArray]]
RULES: dict[str, Rule] = {}


def register_rule[Function: Rule](*names: str) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


class Interpreter:
    """`constants` collects the arrays that are too large for the source, to pass as operands."""

    def __init__(self, builder: KernelBuilder) -> None:
        self.builder, self.graph = builder, builder.graph
        self.constants: dict[int, tuple[Storage, Any]] = {}

    def convert_constant(self, value: Any, aval: Any) -> SymbolicArray:
        get_c_type(aval.dtype)
        if aval.size > MAX_UNROLLED_EXTENT or isinstance(value, jax.core.Tracer):
            buffer = Storage(f"constant{len(self.constants)}", aval.dtype, Space.INPUT, aval.size)
            buffer, _ = self.constants.setdefault(id(value), (buffer, value))
            return load_array(self.builder, buffer, aval)
        array: Any = np.asarray(value)
        return build_array(
            self.builder,
            aval,
            [True] * aval.ndim,
            lambda position: self.graph.get_constant(aval.dtype, array[position]),
        )

    def wrap_scalar(self, scalar: Expression) -> SymbolicArray:
        return build_array(
            self.builder, jax.ShapeDtypeStruct((), scalar.dtype), (), lambda _: scalar
        )

    def evaluate_scalars(self, jaxpr: Any, *scalars: Expression) -> list[Expression]:
        return [
            result[()] for result in self.evaluate_jaxpr(jaxpr, *map(self.wrap_scalar, scalars))
        ]

    def evaluate_jaxpr(self, jaxpr: Any, *arguments: SymbolicArray) -> list[SymbolicArray]:
        pairs = zip(jaxpr.consts, jaxpr.constvars, strict=True)
        constants = [self.convert_constant(value, var.aval) for value, var in pairs]
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        return self._evaluate_equations(inputs, jaxpr.eqns, jaxpr.outvars, [*constants, *arguments])

    def evaluate_function(
        self, function: Callable[..., Any], *arguments: SymbolicArray
    ) -> list[SymbolicArray]:
        avals = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arguments]
        return self.evaluate_jaxpr(jax.make_jaxpr(function)(*avals), *arguments)

    def evaluate_body(self, body: KernelBody, *operands: SymbolicArray) -> list[SymbolicArray]:
        """Evaluate a kernel call for one batch element, as accelerators define it."""
        if body.default_function is not None:
            return self.evaluate_function(body.default_function, *operands)
        program, remaining = body.program, iter(operands)
        arguments = [
            self.convert_constant(body.constants[index], atom.aval)
            if index in body.constants
            else next(remaining)
            for index, atom in enumerate(program.inputs)
        ]
        return self._evaluate_equations(program.inputs, program.eqns, program.outputs, arguments)

    def _evaluate_equations(
        self, inputs: Any, equations: Any, outputs: Any, arguments: Sequence[SymbolicArray]
    ) -> list[SymbolicArray]:
        values = dict(zip(map(id, inputs), arguments, strict=True))

        def read(atom: Any) -> SymbolicArray:
            if isinstance(atom, core.Literal) and id(atom) not in values:
                return self.convert_constant(atom.val, atom.aval)
            return values[id(atom)]

        for equation in equations:
            results = self._evaluate_equation(equation, list(map(read, equation.invars)))
            values.update(zip(map(id, equation.outvars), results, strict=True))
        return list(map(read, outputs))

    def _evaluate_equation(self, equation: Any, operands: list[SymbolicArray]) -> Any:
        name = equation.primitive.name
        if name not in RULES:
            raise UnsupportedProgramError(f"`{name}` has no kernel translation")
        avals = [var.aval for var in equation.outvars]
        for array in (*operands, *avals):
            get_c_type(array.dtype)  # raises for an unsupported dtype
        if avals and not equation.effects and not any(aval.size for aval in avals):
            return [self.convert_constant(np.empty(aval.shape), aval) for aval in avals]
        results = RULES[name](self, equation, *operands)
        return results if equation.primitive.multiple_results else [results]

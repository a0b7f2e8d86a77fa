"""The program of a user function, with guards against NaN derivatives and integer overflow."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxfit._tracing.guarded_jvp import apply_guarded, apply_with_masked_rows
from jaxfit._tracing.integer_overflow import OverflowTracker
from jaxfit._tracing.loop_derivatives import has_float_while_loop, make_transposable
from jaxfit._tracing.sharding import get_manual_axes, set_varying_axes
from jaxfit._tracing.singularities import Singularities, find_singularities
from jaxfit._tracing.traced_function import (
    EquationRule,
    Program,
    TracedFunction,
    apply_equation,
    evaluate_jaxpr,
)


class UserProgram(Program):
    """A `Program` with the rules of `guarded_jvp` wherever `find_singularities` requires them.

    With `has_masked_rows`, any output may be NaN, and adds nothing to a gradient if its cotangent
    is zero.
    """

    def __init__(self, program: Program, *, has_masked_rows: bool = False) -> None:
        super().__init__(program.inputs, program.eqns, program.outputs, program.out_tree)
        self._program, self._has_masked_rows = program, has_masked_rows

    @functools.cached_property
    def _key(self) -> Hashable:
        return self._program._key, self._has_masked_rows

    @functools.cached_property
    def _singularities(self) -> Singularities:
        return find_singularities(self.eqns)

    @functools.cached_property
    def _has_while_loop(self) -> bool:
        return has_float_while_loop(self.eqns)

    @functools.cached_property
    def with_masked_rows(self) -> "UserProgram":
        """The same program, with `has_masked_rows`."""
        return UserProgram(self._program, has_masked_rows=True)

    def __call__(self, *inputs: Any) -> list[Any]:
        evaluate = super().__call__
        if not self._has_while_loop:
            return evaluate(*inputs)
        # A scalar cost of many parameters needs reverse mode, and so the loop's own VJP.
        is_scalar = sum(atom.aval.size for atom in self.outputs) == 1
        return make_transposable(evaluate, self._program if is_scalar else evaluate)(*inputs)

    def build_equation_rule(self) -> EquationRule:
        return OverflowTracker(self._apply_equation)

    def _apply_equation(
        self, eqn: Any, operands: Sequence[Any], nested_rule: EquationRule
    ) -> list[Any]:
        guards, calls = self._singularities
        name, is_guarded = eqn.primitive.name, id(eqn) in guards or id(eqn) in calls
        if not (is_guarded or self._has_masked_rows):
            return apply_equation(eqn, operands)
        if get_manual_axes():
            operands = set_varying_axes(operands, ())
        if name == "jit" or (name == "remat2" and is_guarded):
            return evaluate_jaxpr(eqn.params["jaxpr"], *operands, apply=nested_rule)
        if name == "custom_vjp_call" and is_guarded:  # Its primal supports forward mode.
            return evaluate_jaxpr(eqn.params["call_jaxpr"], *operands, apply=nested_rule)
        if not is_guarded:
            return apply_with_masked_rows(eqn, operands)
        if id(eqn) in guards:
            return apply_guarded(eqn, operands, guards[id(eqn)])
        params = {key: self._retrace(value) for key, value in eqn.params.items()}
        return apply_equation(eqn.replace(params=params), operands)

    def _retrace(self, param: Any) -> Any:
        """Return a parameter of a loop or branch, with this program's rules in its jaxprs."""
        if type(param) is tuple:
            return tuple(map(self._retrace, param))
        if not isinstance(param, core.ClosedJaxpr):
            return param

        def evaluate(*inputs: Any) -> list[Any]:
            outputs = evaluate_jaxpr(param, *inputs, apply=self.build_equation_rule())
            pairs = zip(outputs, param.out_avals, strict=True)
            return [set_varying_axes(output, aval.mat.varying) for output, aval in pairs]

        return jax.make_jaxpr(evaluate)(*param.in_avals)


def allow_masked_rows(function: TracedFunction) -> TracedFunction:
    """Return the user function `function`, with a finite gradient although masked rows are NaN."""
    assert isinstance(function.program, UserProgram)
    return function.replace(program=function.program.with_masked_rows)

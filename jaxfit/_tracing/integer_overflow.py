"""Prevent signed integer arithmetic in a user function from wrapping before it becomes a float.

JAX narrows int64 to int32, in which `years ** 3` overflows although NumPy computes it correctly.
Integers must remain integers, since they may be indices. So where a sum or product of them is
converted to a float, it is also recomputed in floating point, and that estimate replaces a value
that has overflowed. After an operation with no such estimate, an overflow gives NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxfit._tracing.traced_function import EquationRule, apply_equation, evaluate_jaxpr

_ARITHMETIC_NAMES = """
    add cumprod cumsum dot_general integer_pow mul reduce_prod reduce_sum square sub
"""
_ARITHMETIC = frozenset(_ARITHMETIC_NAMES.split())
# Operations that commute with wrapping, and the indices of their value operands.
_VALUE_OPERANDS = {
    **dict.fromkeys([*_ARITHMETIC, "concatenate", "neg", "stack"], slice(None)),
    **dict.fromkeys(["broadcast_in_dim", "copy", "dynamic_slice", "gather"], slice(1)),
    **dict.fromkeys(["pvary", "reshape", "rev", "slice", "squeeze", "transpose"], slice(1)),
    "select_n": slice(1, None),
}

# Computes an integer array in the given float dtype.
_Estimator = Callable[[np.dtype], Array]


class OverflowTracker:
    """An `EquationRule` for one evaluation of a program. It passes equations on to `apply`.

    `apply` is called as `apply(eqn, operands, tracker)`, and evaluates nested jaxprs with
    `tracker`. Estimates are computed on demand, so index arithmetic costs nothing more.
    """

    def __init__(self, apply: Callable[[Any, Sequence[Any], EquationRule], list[Any]]) -> None:
        self._apply = apply
        # By `id`. Each entry keeps its value alive, so that the id stays unique.
        self._estimators: dict[int, tuple[Any, _Estimator]] = {}

    def __call__(self, eqn: Any, operands: Sequence[Any]) -> list[Any]:
        name = eqn.primitive.name
        variables = [atom for atom in eqn.invars if not isinstance(atom, core.Literal)]
        if not any(map(_is_signed, variables)):
            return self._apply(eqn, operands, self)
        if name == "jit":
            return evaluate_jaxpr(eqn.params["jaxpr"], *operands, apply=self)
        results = self._apply(eqn, operands, self)
        tracked = [x for x in operands if id(x) in self._estimators]
        if name == "convert_element_type" and tracked and results[0].dtype.kind == "f":
            return [self._correct_overflow(tracked[0], results[0])]
        is_offset = name in ("add", "sub") and len(variables) < 2
        if tracked or (name in _ARITHMETIC and not is_offset):
            for atom, result in zip(eqn.outvars, results, strict=True):
                if _is_signed(atom) and id(result) not in self._estimators:
                    estimator = functools.partial(self._estimate_result, eqn, operands, result)
                    self._estimators[id(result)] = result, functools.cache(estimator)
        return results

    def _correct_overflow(self, integer: Array, converted: Array) -> Array:
        dtype = np.promote_types(converted.dtype, np.float32)
        corrected = jnp.where(
            self._has_overflowed(integer, dtype), self._estimate(integer, dtype), converted
        )
        return lax.convert_element_type(corrected, converted.dtype)

    def _has_overflowed(self, integer: Array, dtype: np.dtype) -> Array:
        return ~(jnp.abs(self._estimate(integer, dtype)) < float(np.iinfo(integer.dtype).max))

    def _estimate(self, integer: Any, dtype: np.dtype) -> Array:
        if id(integer) in self._estimators:
            return self._estimators[id(integer)][1](dtype)
        return lax.convert_element_type(integer, dtype)

    def _estimate_result(
        self, eqn: Any, operands: Sequence[Any], result: Array, dtype: np.dtype
    ) -> Array:
        if eqn.primitive.name == "convert_element_type":
            return self._estimate(operands[0], dtype)
        if (indices := _VALUE_OPERANDS.get(eqn.primitive.name)) is not None:
            floats = list(operands)
            floats[indices] = [self._estimate(x, dtype) for x in operands[indices]]
            dtype_params = eqn.params.keys() & {"out_dtype", "preferred_element_type"}
            params = eqn.params | dict.fromkeys(dtype_params)
            return apply_equation(eqn.replace(params=params), floats)[0]
        estimate = lax.convert_element_type(result, dtype)
        for operand in operands:
            if id(operand) in self._estimators:
                mask = self._has_overflowed(operand, dtype)
                mask = mask if mask.shape == result.shape else mask.any()
                estimate = jnp.where(mask, np.nan, estimate)
        return estimate


def _is_signed(atom: Any) -> bool:
    dtype = getattr(atom.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind == "i"

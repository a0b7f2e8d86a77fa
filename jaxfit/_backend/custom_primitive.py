"""Primitives for linear and bilinear operations whose transposes JAX would derive poorly."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir


def define_primitive(
    name: str,
    evaluate: Callable[..., Array],
    *,
    infer_type: Callable[..., Any],
    jvp_rule: Callable[..., tuple[Array, Array]],
    transpose_rule: Callable[..., Any],
    batching_rule: Callable[..., tuple[Array, int]],
) -> Callable[..., Array]:
    """Register a primitive with one output that lowers to `evaluate`, and return its `bind`.

    The rules have JAX's signatures, with one simplification: `transpose_rule` receives a cotangent
    that is never a symbolic zero, and None in place of each linear operand.
    """

    def transpose(cotangent: Any, *operands: Any, **params: Any) -> Any:
        if is_symbolic_zero(cotangent):
            return [None] * len(operands)
        residuals = (None if ad.is_undefined_primal(x) else x for x in operands)
        return transpose_rule(cotangent, *residuals, **params)

    primitive = core.Primitive(name)
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(infer_type)
    ad.primitive_jvps[primitive] = jvp_rule
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batching_rule
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=False))
    return primitive.bind


def is_symbolic_zero(tangent: Any) -> bool:
    """Whether `tangent` is a symbolic zero, in the JVP rule of a primitive or of a `custom_jvp`."""
    return isinstance(tangent, ad.Zero | jax.custom_derivatives.SymbolicZero)


def instantiate_zeros(tangent: Any) -> Array:
    """Return `tangent` as an array, in the JVP rule of a primitive."""
    return ad.instantiate_zeros(tangent)

"""Derivative rules for programs whose values are finite where JAX's derivatives are NaN.

`sqrt(2 * d * t)` at t = 0 has the derivative 0 · ∞ in d, and `1 / (1 + exp(x))` has ∞ · 0 once
`exp` overflows. The rules here give 0 for both, in forward and reverse mode and to any order. A
derivative that is infinite, such as that of `sqrt(d)` at d = 0, stays infinite or becomes NaN, so
that a solver cannot mistake the point for a stationary one. No rule changes a value.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit._tracing.guarded_product import Cancellation, mask_cotangent, multiply_guarded
from jaxfit._tracing.singularities import is_at_pole, is_nonlinear_elementwise
from jaxfit._tracing.traced_function import apply_equation, evaluate_jaxpr


def apply_guarded(eqn: Any, operands: Sequence[Any], guards: Sequence[Cancellation]) -> list[Any]:
    """Apply `eqn`. If it is nonlinear and elementwise, its JVP multiplies according to `guards`."""
    if not is_nonlinear_elementwise(eqn):
        return apply_equation(eqn, operands)

    @jax.custom_jvp
    def evaluate(*operands: Array) -> Array:
        return apply_equation(eqn, operands)[0]

    def compute_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        result = evaluate(*primals)
        terms = [
            _multiply_by_partial(eqn, primals, result, index, tangent, guards[index])
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero) and tangent.dtype.kind == "f"
        ]
        return result, functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(result)

    evaluate.defjvp(compute_jvp, symbolic_zeros=True)
    return [evaluate(*operands)]


def apply_with_masked_rows(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Apply `eqn`, such that the elements of its result that are not finite add no cotangent."""
    if eqn.primitive.name == "dot_general" and eqn.outvars[0].aval.dtype.kind == "f":
        return [_multiply_with_masked_rows(lambda *x: apply_equation(eqn, x)[0], *operands)]
    if not is_nonlinear_elementwise(eqn):
        return apply_equation(eqn, operands)
    is_finite = jnp.isfinite(apply_equation(eqn, lax.stop_gradient(operands))[0])
    # The exponent of `pow` may be an integer, or a constant that XLA must see.
    masked = [
        mask_cotangent(x, is_finite)
        if isinstance(x, jax.core.Tracer) and x.dtype.kind == "f"
        else x
        for x in operands
    ]
    return apply_equation(eqn, masked)


def _multiply_by_partial(
    eqn: Any,
    operands: Sequence[Array],
    result: Array,
    index: int,
    tangent: Array,
    cancels: Cancellation,
) -> Array:
    partial = _compute_partial(eqn, operands, result, index, cancels)
    # A value that has overflowed or is undefined is constant, unless it comes from a pole.
    is_variable = functools.reduce(jnp.logical_and, map(jnp.isfinite, [*operands, result]))
    if (is_pole := is_at_pole(eqn, index, operands[index])) is not None:
        is_variable |= is_pole & ~jnp.isnan(result)
        if cancels == "overflow":  # A later equation would cancel an infinite tangent.
            partial = jnp.where(is_pole & jnp.isinf(partial), np.nan, partial)
    if eqn.primitive.name == "pow" and index == 1:  # log(x) · x ** y is ∞ · 0 for some infinite x.
        partial = jnp.where(is_variable, partial, 0)
    tangent = mask_cotangent(tangent.astype(result.dtype), is_variable)
    return multiply_guarded(tangent, partial, cancels=cancels)


def _compute_partial(
    eqn: Any, operands: Sequence[Array], result: Array, index: int, cancels: Cancellation
) -> Array:
    """Return the derivative in operand `index`, which is itself computed with guarded rules."""

    def compute(result: Array, *operands: Array) -> Array:
        if eqn.primitive.name == "div" and index == 1:  # JAX 0.11 squares the denominator.
            return -result * (1 / operands[1])

        def apply(operand: Array) -> Array:
            return apply_equation(eqn, [*operands[:index], operand, *operands[index + 1 :]])[0]

        return jax.jvp(apply, (operands[index],), (jnp.ones_like(operands[index]),))[1]

    if eqn.primitive.name == "mul":
        return jnp.asarray(operands[1 - index], result.dtype)
    if eqn.primitive.name == "exp":
        return result
    jaxpr = jax.make_jaxpr(compute)(result, *operands)
    nested: Cancellation = "overflow" if cancels in ("inner", "overflow") else "both"
    apply_nested = functools.partial(apply_guarded, guards=(nested, nested))
    return evaluate_jaxpr(jaxpr, result, *operands, apply=apply_nested)[0]


def _multiply_with_masked_rows(multiply: Callable[..., Array], left: Array, right: Array) -> Array:
    def compute_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        left, right = (jnp.where(jnp.isfinite(x), x, 0) for x in primals)
        pairs = (tangents[0], right), (left, tangents[1])
        terms = [
            multiply(*pair) for pair in pairs if not any(isinstance(x, SymbolicZero) for x in pair)
        ]
        return evaluate(*primals), functools.reduce(jnp.add, terms)

    evaluate = jax.custom_jvp(multiply)
    evaluate.defjvp(compute_jvp, symbolic_zeros=True)
    return evaluate(left, right)

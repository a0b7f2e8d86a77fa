"""Linear primitives for derivative rules in which 0 · ∞ is 0. JAX cannot transpose such a `select`.

In a product along the chain rule, the inner factor is the one nearer to the function's inputs. An
inner factor of zero means that the value does not depend on the input, so the product is zero
whatever the outer factor is. An outer factor of zero cancels an overflow, but not a pole.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

GUARDED_PRODUCT_NAME, COTANGENT_MASK_NAME = "jaxfit_guarded_product", "jaxfit_cotangent_mask"


# Which zero factor makes a product zero even if the other factor is infinite or NaN. "overflow" is
# "inner", and also an outer zero if the inner factor is infinite.
Cancellation = Literal["none", "inner", "overflow", "outer", "both"]


def multiply_guarded(inner: Array, outer: Array, *, cancels: Cancellation) -> Array:
    """Return `inner * outer`, or 0 where `cancels` applies.

    Reverse mode exchanges the factors. There "none" and "outer" become "both".
    """
    return _guarded_product_p.bind(*jnp.broadcast_arrays(inner, outer), cancels=cancels)


def mask_cotangent(value: Array, mask: Array) -> Array:
    """Return `value`, broadcast to `mask`. In reverse mode, its cotangent is 0 where `mask` is 0.

    Forward mode is unaffected, so this costs nothing in a Jacobian.
    """
    return _cotangent_mask_p.bind(*jnp.broadcast_arrays(value, mask))


def evaluate_guarded_product(inner: Array, outer: Array, *, cancels: Cancellation) -> Array:
    """Compute `multiply_guarded` with JAX's own primitives."""
    if cancels == "none":
        return inner * outer
    is_zero = (outer if cancels == "outer" else inner) == 0
    if cancels == "overflow":
        is_zero |= (outer == 0) & ~jnp.isnan(inner)
    elif cancels == "both":
        is_zero |= outer == 0
    return jnp.where(is_zero, 0, inner * outer)


def _transpose_product(
    cotangent: Any, inner: Any, outer: Any, *, cancels: Cancellation
) -> list[Any]:
    if isinstance(cotangent, ad.Zero):
        return [None, None]
    if ad.is_undefined_primal(inner):
        cancels = cancels if cancels in ("inner", "overflow") else "both"
        return [multiply_guarded(outer, cotangent, cancels=cancels), None]
    # This is part of a second derivative, in which either factor may be the inner one.
    return [None, multiply_guarded(inner, cotangent, cancels="both")]


def _transpose_mask(cotangent: Any, _value: Any, mask: Array) -> list[Any]:
    return [None if isinstance(cotangent, ad.Zero) else jnp.where(mask, cotangent, 0), None]


def _batch_elementwise(
    bind: Callable[..., Array], operands: Any, axes: Any, **params: Any
) -> tuple[Array, int]:
    # `bind` broadcasts the operands, which have equal shapes apart from their batch axes.
    batch_axis = next(axis for axis in axes if axis is not None)
    aligned = [
        lax.expand_dims(x, [batch_axis]) if axis is None else jnp.moveaxis(x, axis, batch_axis)
        for x, axis in zip(operands, axes, strict=True)
    ]
    return bind(*aligned, **params), batch_axis


def _infer_output_type(first: Any, second: Any, **_: Any) -> Any:
    is_sharded = any(axis is not None for axis in first.sharding.spec)
    return (
        first
        if is_sharded or second.sharding.mesh.empty
        else first.update(sharding=second.sharding)
    )


def _define_elementwise(
    name: str, bind: Callable[..., Array], evaluate: Callable[..., Array], transpose: Any
) -> core.Primitive:
    primitive = core.Primitive(name)
    primitive.def_impl(evaluate)
    primitive.def_abstract_eval(_infer_output_type)
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = functools.partial(_batch_elementwise, bind)
    mlir.register_lowering(primitive, mlir.lower_fun(evaluate, multiple_results=False))
    return primitive


_guarded_product_p = _define_elementwise(
    GUARDED_PRODUCT_NAME, multiply_guarded, evaluate_guarded_product, _transpose_product
)
ad.defjvp(
    _guarded_product_p,
    lambda tangent, _, outer, **params: multiply_guarded(tangent, outer, **params),
    lambda tangent, inner, _, **params: multiply_guarded(inner, tangent, **params),
)
_cotangent_mask_p = _define_elementwise(
    COTANGENT_MASK_NAME, mask_cotangent, lambda value, _: value, _transpose_mask
)
ad.defjvp(_cotangent_mask_p, lambda tangent, _, mask: mask_cotangent(tangent, mask), None)

"""Both modes of differentiation for functions with a `while` loop, such as ODE solvers.

JAX differentiates `lax.while_loop` in forward mode only. Equinox's checkpointed loop, which is
Diffrax's default, is a `custom_vjp` around one, and so supports reverse mode only. Least squares
needs forward mode for its Jacobian, and reverse mode for the gradient of its solution.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxfit._tracing.jaxpr_utils import walk_equations

_FlatFunction = Callable[..., list[Any]]

# The Jacobian takes one forward pass per perturbed input element.
_MAX_JACOBIAN_COLUMNS = 256


def has_float_while_loop(eqns: Iterable[Any]) -> bool:
    """Whether `eqns` contain a `while` loop that can carry a tangent."""
    return any(
        eqn.primitive.name == "while" and any(map(_is_float, (v.aval for v in eqn.outvars)))
        for eqn in walk_equations(eqns)
    )


def make_transposable(function: _FlatFunction, fallback: _FlatFunction) -> _FlatFunction:
    """Return `function`, with a JVP that multiplies by its forward-mode Jacobian, to any order.

    JAX can transpose that product. Above `_MAX_JACOBIAN_COLUMNS`, the JVP is that of `fallback`.
    """

    def compute_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        perturbed = {
            index: tangent
            for index, tangent in enumerate(tangents)
            if not isinstance(tangent, SymbolicZero) and _is_float(tangent)
        }

        structure: Any = None

        def compute_jacobians(*inputs: Any) -> list[Any]:
            def evaluate(values: dict[int, Any]) -> tuple[list[Any], list[Any]]:
                outputs = function(*_replace_items(inputs, values))
                return list(filter(_is_float, outputs)), outputs

            nonlocal structure
            results = jax.jacfwd(evaluate, has_aux=True)({i: inputs[i] for i in perturbed})
            leaves, structure = jax.tree.flatten(results)
            return leaves

        if not 0 < sum(tangent.size for tangent in perturbed.values()) <= _MAX_JACOBIAN_COLUMNS:
            values = {index: primals[index] for index in perturbed}
            return jax.jvp(lambda v: fallback(*_replace_items(primals, v)), (values,), (perturbed,))
        leaves = make_transposable(compute_jacobians, compute_jacobians)(*primals)
        jacobians, outputs = structure.unflatten(leaves)
        remaining = iter(jacobians)
        return outputs, [
            _apply_jacobian(next(remaining), perturbed).astype(output.dtype)
            if _is_float(output)
            else jax.custom_derivatives.zero_from_primal(output, symbolic_zeros=True)
            for output in outputs
        ]

    transposable = jax.custom_jvp(lambda *inputs: function(*inputs))
    transposable.defjvp(compute_jvp, symbolic_zeros=True)
    return transposable


def _replace_items(items: Sequence[Any], replacements: dict[int, Any]) -> list[Any]:
    return [replacements.get(index, item) for index, item in enumerate(items)]


def _apply_jacobian(blocks: dict[int, Any], tangents: dict[int, Any]) -> Any:
    return sum(
        jnp.sum(
            blocks[index] * jnp.broadcast_to(tangent, blocks[index].shape), range(-tangent.ndim, 0)
        )
        for index, tangent in tangents.items()
    )


def _is_float(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.floating)

"""Traversal and size analysis of jaxpr equations, including the bodies of kernel calls.

Where a program differs by platform, these functions inspect the CPU version.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend import core

KERNEL_PRIMITIVE_NAME = "jaxfit_kernel"
_LOOP_PRIMITIVES = frozenset({"custom_linear_solve", "scan", "while"})


def is_kernel_call(eqn: Any) -> bool:
    """Whether `eqn` binds the kernel primitive, whose parameters are `body` and `mapped`."""
    return eqn.primitive.name == KERNEL_PRIMITIVE_NAME


def is_checkpointed_loop(eqn: Any) -> bool:
    """Whether `eqn` is Equinox's checkpointed loop, whose VJP equals that of its primal jaxpr.

    That does not hold for every `custom_vjp` around a loop: bisection has a derivative of zero.
    """
    return eqn.primitive.name == "custom_vjp_call" and any(
        "checkpointed-no-vjp" in str(nested.source_info.name_stack)
        for nested in eqn.params["call_jaxpr"].eqns
    )


def get_batch_shape(
    input_shapes: Sequence[tuple[int, ...]], mapped: Sequence[Sequence[bool]]
) -> tuple[int, ...]:
    """Return the size of each `vmap` level in `mapped` of a kernel call, outermost first."""
    batch_shape = []
    for level in mapped:
        batch_shape.append(input_shapes[level.index(True)][0])
        pairs = zip(input_shapes, level, strict=True)
        input_shapes = [shape[1:] if has_axis else shape for shape, has_axis in pairs]
    return tuple(batch_shape)


def get_max_array_size(eqns: Iterable[Any]) -> int:
    """Return the element count of the largest array that `eqns` use, at any nesting depth."""
    sizes = [0]
    for eqn in eqns:
        sizes.append(get_max_operand_size(eqn))
        sizes += [get_max_array_size(jaxpr.eqns) for jaxpr in get_subjaxprs(eqn)]
        if is_kernel_call(eqn):
            body, mapped = eqn.params["body"], eqn.params["mapped"]
            # An inline body is vectorized, so its intermediate arrays have the batch axes too.
            shapes = [atom.aval.shape for atom in eqn.invars]
            batch_size = math.prod(get_batch_shape(shapes, mapped)) if body.is_inline else 1
            sizes.append(batch_size * body.max_array_size)
    return max(sizes)


def get_max_operand_size(eqn: Any) -> int:
    """Return the element count of the largest input or output of `eqn`."""
    atoms = *eqn.invars, *eqn.outvars
    return max((math.prod(getattr(atom.aval, "shape", ())) for atom in atoms), default=0)


def get_subjaxprs(eqn: Any) -> Iterable[Any]:
    """Return the jaxprs in the parameters of `eqn`. The body of a kernel call is not a jaxpr.

    Of a `lax.platform_dependent`, this returns only the branch that a CPU runs.
    """
    if branch_platforms := eqn.params.get("branches_platforms"):
        for branch, platforms in zip(eqn.params["branches"], branch_platforms, strict=True):
            if platforms is None or "cpu" in platforms:
                return [branch.jaxpr]
    return core.jaxprs_in_params(eqn.params)


def has_loop(eqns: Iterable[Any]) -> bool:
    """Whether `eqns` contain a loop, at any nesting depth."""
    return any(eqn.primitive.name in _LOOP_PRIMITIVES for eqn in walk_equations(eqns))


def walk_equations(eqns: Iterable[Any]) -> Iterator[Any]:
    """Yield `eqns` and the equations in their subjaxprs and kernel bodies, in preorder."""
    for eqn in eqns:
        yield eqn
        for child in [eqn.params["body"].program] if is_kernel_call(eqn) else get_subjaxprs(eqn):
            yield from walk_equations(child.eqns)

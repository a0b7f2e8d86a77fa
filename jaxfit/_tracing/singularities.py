"""Find the equations whose derivatives can be NaN although the program's outputs are finite.

That takes an operation with an infinite derivative at a finite value, such as `sqrt` at 0, or an
infinite or NaN value that a later operation makes finite, as in `1 / (1 + exp(x))`. Most models
have neither, and keep JAX's own derivative rules.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend import core

from jaxfit._tracing.guarded_product import Cancellation
from jaxfit._tracing.jaxpr_utils import is_checkpointed_loop

_CALL_PRIMITIVES = frozenset({"cond", "jit", "remat2", "scan", "while"})
_EXPONENTIALS = frozenset({"cosh", "exp", "exp2", "expm1", "sinh"})
# The operand index and the absolute value at which a derivative is infinite.
_POLES = {
    **dict.fromkeys(["cbrt", "integer_pow", "log", "log2", "pow", "rsqrt", "sqrt"], (0, 0)),
    **dict.fromkeys(["acos", "acosh", "asin", "atanh", "log1p"], (0, 1)),
    "div": (1, 0),
}
_FINITE_AT_SINGULARITY = frozenset({"acos", "acosh", "asin", "atan2", "cbrt", "pow", "sqrt"})
# Operations that can map an infinite or NaN operand to a finite value, besides those with a pole.
_SATURATING = _EXPONENTIALS | {
    "atan",
    "clamp",
    "erf",
    "erfc",
    "logistic",
    "max",
    "min",
    "select_n",
    "tanh",
}
_ELEMENTWISE = (
    (_SATURATING - {"clamp", "select_n"})
    | _POLES.keys()
    | {"asinh", "atan2", "cos", "lgamma", "mul", "one_minus_square", "sin", "square", "tan"}
)


class Singularities(NamedTuple):
    """The equations that need guarded derivative rules, by `id`.

    Attributes:
        guards: For elementwise equations, how the tangent of each operand is multiplied.
        calls: The calls, loops and branches that contain one of `guards`, or a checkpointed loop.
    """

    guards: dict[int, tuple[Cancellation, ...]]
    calls: set[int]


def is_nonlinear_elementwise(eqn: Any) -> bool:
    """Whether `eqn` is a real elementwise operation whose derivative depends on its operands."""
    return (
        eqn.primitive.name in _ELEMENTWISE
        and all(atom.aval.dtype.kind != "c" for atom in eqn.invars)
        and eqn.outvars[0].aval.dtype.kind == "f"
    )


def is_at_pole(eqn: Any, index: int, operand: Array) -> Array | None:
    """Return where operand `index` of `eqn` may be at a pole, or None if it has no pole."""
    if not _has_pole(eqn) or _POLES[eqn.primitive.name][0] != index:
        return None
    magnitude = _POLES[eqn.primitive.name][1]
    return jnp.abs(operand) == magnitude if magnitude else operand == 0


def find_singularities(eqns: Iterable[Any]) -> Singularities:
    """Analyze the data flow of `eqns`, including the bodies of calls, loops and branches.

    Each equation gets the cheapest guard that suffices, because a Jacobian applies it once per row
    and parameter.
    """
    eqns = list(_walk_calls(eqns))
    edges = [(source, target, eqn) for eqn in eqns for source, target in _get_edges(eqn)]
    backward_edges = [(target, source) for source, target, _ in edges]
    nonfinite = _find_reachable(
        (eqn.outvars[0] for eqn in eqns if _can_be_nonfinite(eqn)),
        ((a, b) for a, b, eqn in edges if not _is_broadcast_scalar(a, eqn)),
    )

    def get_saturated_operands(eqn: Any) -> set[int]:
        return set(map(id, _get_saturating_operands(eqn))) & nonfinite

    roots = [e for e in eqns if _is_finite_at_singularity(e) or get_saturated_operands(e)]
    upstream = _find_reachable((eqn.outvars[0] for eqn in roots), backward_edges)
    guarded = [e for e in eqns if is_nonlinear_elementwise(e) and id(e.outvars[0]) in upstream]
    guarded_operands = [atom for eqn in guarded for atom in eqn.invars]
    interior = _find_reachable(guarded_operands, backward_edges)
    # An exponential hides a pole in a scalar: exp(-x / w) has a derivative of 0 at w = 0.
    exposed = _find_reachable(
        (
            atom
            for eqn in roots
            if eqn.primitive.name not in _EXPONENTIALS
            for atom in _get_saturating_operands(eqn)
        ),
        ((b, a) for a, b, eqn in edges if eqn.primitive.name not in _EXPONENTIALS),
    )
    has_pole = any(
        _is_finite_at_singularity(eqn)
        or (
            _has_pole(eqn)
            and id(eqn.outvars[0]) in (interior if _can_be_nonfinite(eqn) else exposed)
        )
        for eqn in guarded
    )

    guards: dict[int, tuple[Cancellation, ...]] = {}
    for eqn in guarded:
        is_nonfinite = any(id(atom) in nonfinite for atom in [*eqn.invars, *eqn.outvars])
        if has_pole:
            is_last = id(eqn.outvars[0]) not in interior and not get_saturated_operands(eqn)
            cancels: Cancellation = "inner" if is_last else "overflow"
            is_singular = is_nonfinite or _has_pole(eqn) or _is_finite_at_singularity(eqn)
            guards[id(eqn)] = (cancels if is_singular else "none",) * len(eqn.invars)
        elif is_nonfinite:  # Only an overflow can occur, and the saturating equation cancels it.
            saturated = get_saturated_operands(eqn)
            guards[id(eqn)] = tuple("outer" if id(a) in saturated else "none" for a in eqn.invars)
    calls: set[int] = set()
    for eqn in reversed(eqns):  # A call precedes its body.
        nested_ids = (id(nested) for body in _get_bodies(eqn) for nested in body.eqns)
        if is_checkpointed_loop(eqn) or any(
            nested_id in guards or nested_id in calls for nested_id in nested_ids
        ):
            calls.add(id(eqn))
    return Singularities(guards, calls)


def _has_pole(eqn: Any) -> bool:
    name = eqn.primitive.name
    if name == "integer_pow":
        return eqn.params["y"] < 0
    if name == "pow" and isinstance(exponent := eqn.invars[1], core.Literal):
        return exponent.val < 1 or exponent.val % 1 != 0
    return name in _POLES and is_nonlinear_elementwise(eqn)


def _is_finite_at_singularity(eqn: Any) -> bool:
    name = eqn.primitive.name
    return name in _FINITE_AT_SINGULARITY and (name != "pow" or _has_pole(eqn))


def _is_broadcast_scalar(node: Any, eqn: Any) -> bool:
    """Whether `eqn` applies the scalar `node` to every row, as it does the width of a peak.

    An infinity there makes the whole model degenerate, so it needs no guard.
    """
    is_scalar = node is not eqn and getattr(node.aval, "size", None) == 1
    return is_scalar and is_nonlinear_elementwise(eqn) and eqn.outvars[0].aval.size > 1


def _can_be_nonfinite(eqn: Any) -> bool:
    if eqn.primitive.name == "div" and _is_broadcast_scalar(eqn.invars[1], eqn):
        return False
    return eqn.primitive.name in _EXPONENTIALS or _has_pole(eqn)


def _get_saturating_operands(eqn: Any) -> list[Any]:
    name = eqn.primitive.name
    if name == "div":
        return [] if _is_broadcast_scalar(eqn.invars[1], eqn) else eqn.invars[1:]
    is_saturating = name in _SATURATING or (name in ("integer_pow", "rsqrt") and _has_pole(eqn))
    return eqn.invars if is_saturating else []


def _get_bodies(eqn: Any) -> list[Any]:
    is_call = eqn.primitive.name in _CALL_PRIMITIVES or is_checkpointed_loop(eqn)
    return list(core.jaxprs_in_params(eqn.params)) if is_call else []


def _walk_calls(eqns: Iterable[Any]) -> Iterator[Any]:
    for eqn in eqns:
        yield eqn
        for body in _get_bodies(eqn):
            yield from _walk_calls(body.eqns)


def _get_edges(eqn: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the pairs of nodes between which a tangent can flow. `eqn` is a node too."""
    bodies = _get_bodies(eqn)
    if eqn.primitive.name == "jit":
        yield from zip(eqn.invars, bodies[0].invars, strict=True)
        yield from zip(bodies[0].outvars, eqn.outvars, strict=True)
    elif eqn.primitive.name != "stop_gradient":
        sources = [*eqn.invars, *(atom for body in bodies for atom in body.outvars)]
        targets = [*eqn.outvars, *(atom for body in bodies for atom in body.invars)]
        yield from ((atom, eqn) for atom in sources if _is_inexact(atom))
        yield from ((eqn, atom) for atom in targets if _is_inexact(atom))


def _is_inexact(atom: Any) -> bool:
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(atom.aval.dtype, jnp.inexact)


def _find_reachable(atoms: Iterable[Any], edges: Iterable[tuple[Any, Any]]) -> set[int]:
    """Return the ids of `atoms` and of all nodes that `edges` lead to from them."""
    neighbors = collections.defaultdict(set)
    for source, target in edges:
        neighbors[id(source)].add(id(target))
    stack = list(map(id, atoms))
    reached = set(stack)
    while stack:
        unvisited = neighbors[stack.pop()] - reached
        reached |= unvisited
        stack += unvisited
    return reached

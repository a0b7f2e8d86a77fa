"""Convert a function to data: a program that is compiled once, and the values that it captured.

As a static argument of `jit`, a function is recompiled whenever it is a new object, and is stale
when a captured value changes. Tracing it at each call and keying on the program avoids both.
`trace_cache` skips the trace where it is provably unchanged.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._core.validation import is_concrete, is_prng_key
from jaxfit._tracing.jaxpr_utils import is_checkpointed_loop
from jaxfit._tracing.sharding import get_manual_axes, replicate_on_mesh, set_varying_axes

EquationRule = Callable[[Any, Sequence[Any]], list[Any]]

_CONTROL_FLOW = frozenset({"cond", "jit", "scan", "while"})
# A device array up to this size is compared by value, because each trace may create it again.
_MAX_COMPARED_ARRAY_SIZE = 1024


class Program:
    """The equations of a traced function. Two programs are equal if their structure is."""

    def __init__(self, inputs: Any, eqns: Any, outputs: Any, out_tree: Any = None) -> None:
        # The jaxpr itself is not stored, because it would keep the captured arrays alive.
        self.inputs, self.eqns, self.outputs, self.out_tree = inputs, eqns, outputs, out_tree

    @functools.cached_property
    def _key(self) -> Hashable:
        return _compute_fingerprint(self.inputs, self.eqns, self.outputs), self.out_tree

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self._key == other._key)

    def __repr__(self) -> str:
        return f"Program({len(self.eqns)} equations)"

    def build_equation_rule(self) -> EquationRule:
        """Return the function that applies each of `eqns` during one evaluation."""
        return apply_equation

    def __call__(self, *inputs: Any) -> list[Any]:
        """Evaluate on flat inputs."""

        def evaluate(*inputs: Any) -> list[Any]:
            return _evaluate_equations(
                self.inputs, self.eqns, self.outputs, inputs, self.build_equation_rule()
            )

        auto_axes = jax.sharding.get_abstract_mesh().auto_axes
        shardings = [atom.aval.sharding for atom in self.inputs] if auto_axes else []
        axes = tuple(a for a in auto_axes if any(a in s.mesh.explicit_axes for s in shardings))
        if not axes:
            return evaluate(*inputs)
        # The program was traced with explicit mesh axes that the enclosing solver has made
        # automatic.
        specs = tuple(sharding.spec for sharding in shardings)
        return jax.sharding.explicit_axes(evaluate, axes=axes, in_sharding=specs)(*inputs)


def apply_equation(eqn: Any, operands: Sequence[Any]) -> list[Any]:
    """Return the outputs of `eqn`, which may have been traced on another mesh."""
    apply = _apply_without_varying_axes if get_manual_axes() else _bind_equation
    return apply(eqn, list(operands))


def evaluate_jaxpr(closed: Any, *inputs: Any, apply: EquationRule = apply_equation) -> list[Any]:
    """Return the outputs of the jaxpr `closed`, evaluating each equation with `apply`."""
    atoms, values = [*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *inputs]
    return _evaluate_equations(atoms, closed.eqns, closed.jaxpr.outvars, values, apply)


def _evaluate_equations(
    atoms: Any, eqns: Any, outputs: Any, inputs: Sequence[Any], apply: EquationRule
) -> list[Any]:
    environment = dict(zip(map(id, atoms), inputs, strict=True))

    def read_atom(atom: Any) -> Any:
        return (
            atom.val
            if isinstance(atom, core.Literal) and id(atom) not in environment
            else environment[id(atom)]
        )

    for eqn in eqns:
        results = apply(eqn, [read_atom(atom) for atom in eqn.invars])
        environment.update(zip(map(id, eqn.outvars), results, strict=True))
    return [read_atom(atom) for atom in outputs]


def _bind_equation(eqn: Any, operands: list[Any]) -> list[Any]:
    with eqn.ctx.manager:
        params = eqn.params
        if eqn.primitive.name in _CONTROL_FLOW and jax.sharding.get_abstract_mesh().explicit_axes:
            operands = replicate_on_mesh(operands)
            params = {name: _retrace_on_mesh(value) for name, value in params.items()}
        if eqn.primitive.name == "stack" and jax.sharding.get_abstract_mesh().explicit_axes:
            # `vmap` along a sharded axis can concatenate shared operands, but not stack them.
            expanded = [
                jax.lax.expand_dims(x, [params["axis"]]) for x in replicate_on_mesh(operands)
            ]
            return [jax.lax.concatenate(expanded, params["axis"])]
        results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def _retrace_on_mesh(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_retrace_on_mesh, param))
    if not isinstance(param, core.ClosedJaxpr):
        return param
    mesh = jax.sharding.get_abstract_mesh()
    types = [
        jax.ShapeDtypeStruct(
            a.shape, a.dtype, weak_type=a.weak_type, sharding=a.sharding.update(mesh=mesh)
        )
        for a in param.in_avals
    ]
    return jax.make_jaxpr(lambda *inputs: replicate_on_mesh(evaluate_jaxpr(param, *inputs)))(*types)


def _apply_without_varying_axes(eqn: Any, operands: list[Any]) -> list[Any]:
    """Apply an equation traced under `shard_map` to operands whose types have no varying axes."""
    varying_axes = [atom.aval.mat.varying for atom in eqn.invars]
    if eqn.primitive.name in ("pvary", "jaxfit_set_varying_axes"):
        return operands
    if eqn.primitive.name == "jit" and any(varying_axes):
        return evaluate_jaxpr(eqn.params["jaxpr"], *operands)
    if len(set(varying_axes)) > 1 and any(core.jaxprs_in_params(eqn.params)):
        all_axes = max(varying_axes, key=len)
        operands = [
            x if axes == all_axes else _forbid_differentiation(x)
            for x, axes in zip(operands, varying_axes, strict=True)
        ]
    return set_varying_axes(
        _bind_equation(eqn, list(map(set_varying_axes, operands, varying_axes))), ()
    )


@jax.custom_jvp
def _forbid_differentiation(shared: Any) -> Any:
    return shared


@_forbid_differentiation.defjvp
def _raise_on_jvp(*_: Any) -> Any:
    # The loop would sum this gradient over the devices, and the solver's caller would again.
    raise NotImplementedError(
        "Under `shard_map`, a shared value that a function captures and uses in a loop or branch "
        "cannot be differentiated. Pass it in `args` (for `curve_fit`, in `x`)."
    )


class TracedFunction(PyTreeNode):
    """A function traced at fixed shapes, as a pytree whose leaves are its captured values."""

    program: Program = static_field()
    captured: list[Any]

    def __call__(self, *args: PyTree) -> PyTree:
        outputs = self.program(*self.captured, *jax.tree.leaves(args))
        return self.program.out_tree.unflatten(map(jax.numpy.asarray, outputs))

    @property
    def output(self) -> PyTree:
        """The abstract values of the outputs."""
        return self.program.out_tree.unflatten(atom.aval for atom in self.program.outputs)


def trace_function(
    function: Callable[..., PyTree], *args: PyTree, lift_scalars: bool = False
) -> TracedFunction:
    """Trace `function` at the types of `args`, with `highest` matmul precision.

    With `lift_scalars`, float literals in the program become captured values too.
    """
    out_trees = []

    def call_flat(*args: PyTree) -> list[Any]:  # A new closure, so JAX reuses no earlier trace.
        leaves, tree = jax.tree.flatten(function(*args))
        out_trees.append(tree)
        return leaves

    with jax.default_matmul_precision("highest"):
        closed = jax.make_jaxpr(call_flat)(*args)
    lifted_literals = _find_float_literals(closed) if lift_scalars else []
    scalars = [np.asarray(literal.val, literal.aval.dtype) for literal in lifted_literals]
    jaxpr = closed.jaxpr
    atoms = [*lifted_literals, *jaxpr.constvars, *jaxpr.invars]
    return TracedFunction(
        Program(atoms, jaxpr.eqns, jaxpr.outvars, out_trees[0]), [*scalars, *closed.consts]
    )


def _find_float_literals(closed: Any) -> list[Any]:
    # An exponent is not lifted: x ** 2.0 is only fast if XLA sees the constant.
    atoms = [a for e in closed.eqns for a in e.invars[: 1 if e.primitive.name == "pow" else None]]
    literals = {id(a): a for a in atoms if hasattr(a, "val") and a.aval.dtype.kind == "f"}
    return list(literals.values())


def _compute_fingerprint(
    inputs: Any, eqns: Any, outputs: Any, inside_jvp_rule: bool = False
) -> Hashable:
    variable_ids = {id(atom): variable_id for variable_id, atom in enumerate(inputs)}

    def get_atom_key(atom: Any) -> Hashable:
        return (
            variable_ids[id(atom)]
            if id(atom) in variable_ids
            else (atom.aval, _compute_constant_key(atom.val))
        )

    parts: list[Hashable] = [tuple(atom.aval for atom in inputs)]
    next_id = len(variable_ids)
    for eqn in eqns:
        params = _get_comparable_params(eqn, inside_jvp_rule)
        keys = tuple(
            _compute_param_key(value, inside_jvp_rule or key == "rule")
            for key, value in params.items()
        )
        parts.append((eqn.primitive, keys, *map(get_atom_key, eqn.invars)))
        for var in eqn.outvars:
            variable_ids[id(var)] = next_id
            next_id += 1
    return *parts, *map(get_atom_key, outputs)


def _get_comparable_params(eqn: Any, inside_jvp_rule: bool) -> dict[str, Any]:
    """Return the parameters of `eqn`, replacing the closures that are new in each trace."""
    if is_checkpointed_loop(eqn):
        return {"call_jaxpr": eqn.params["call_jaxpr"]}
    params = dict(eqn.params)
    if rule := params.pop("jvp_jaxpr_fun", None):
        zeros = [False] * (len(eqn.invars) - params["num_consts"])
        try:
            params["rule"] = None if inside_jvp_rule else tuple(rule.call_wrapped(*zeros)[:2])
        except Exception as error:  # A rule may reject tangents that it never receives in a fit.
            params["rule"] = rule.debug_info.func_src_info, type(error)
    callback: Any = getattr(params.get("callback"), "callback_func", None)
    if getattr(callback, "__module__", None) == "equinox._errors":  # It only raises a message.
        params["callback"] = (
            callback.__code__,
            inspect.getclosurevars(callback).nonlocals.get("msgs", callback),
        )
    return params


_jaxpr_keys: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


def _compute_param_key(value: Any, inside_jvp_rule: bool) -> Hashable:
    if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)):
        if value in _jaxpr_keys:
            return _jaxpr_keys[value]
        jaxpr = getattr(value, "jaxpr", value)
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        constants = tuple(map(_compute_constant_key, getattr(value, "consts", ())))
        key = _compute_fingerprint(inputs, jaxpr.eqns, jaxpr.outvars, inside_jvp_rule), constants
        if not inside_jvp_rule:
            _jaxpr_keys[value] = key
        return key
    if isinstance(value, Program):
        return _compute_fingerprint(value.inputs, value.eqns, value.outputs, inside_jvp_rule)
    value = getattr(value, "fingerprint_parts", value)
    if isinstance(value, (tuple, list)):
        return tuple(_compute_param_key(item, inside_jvp_rule) for item in value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        return _compute_constant_key(value)
    # The program keeps `value` alive, so its id cannot be reused while the key is.
    return value if isinstance(value, Hashable) else id(value)


def _compute_constant_key(value: Any) -> Hashable:
    if isinstance(value, jax.Array):
        is_readable = is_concrete(value) and value.is_fully_addressable and not is_prng_key(value)
        if not is_readable or value.size > _MAX_COMPARED_ARRAY_SIZE:
            return id(value)
    array = np.asarray(value)
    return array.dtype, array.shape, array.tobytes()

"""Partition a program that is not fusible as a whole into CPU kernels.

A partition is a maximal sequence of consecutive equations that are fusible and use small arrays.
"""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jax.extend import core

from jaxfit._backend.cpu.fusible_primitives import is_fusible_primitive
from jaxfit._backend.kernel_primitive import KernelBody, kernel_p
from jaxfit._tracing.jaxpr_utils import get_max_array_size, is_kernel_call, walk_equations
from jaxfit._tracing.traced_function import Program

_MAX_PARTITION_ARRAY_SIZE = 1 << 14
_MIN_PARTITION_LENGTH = 4
_CONTROL_FLOW = frozenset({"cond", "scan", "while"})
_TRAVERSED_PRIMITIVES = _CONTROL_FLOW | {"closed_call", "custom_jvp_call", "jit"}

# Maps the equations, inputs and outputs of a partition to the equation that replaces it.
_MergeFunction = Callable[[list[Any], list[Any], list[Any]], Any]


def partition_kernel_body(body: KernelBody) -> KernelBody:
    """Return `body` with each partition replaced by a kernel call."""
    program = body.program
    constants = {program.inputs[index]: value for index, value in body.constants.items()}

    def merge(eqns: list[Any], inputs: list[Any], outputs: list[Any]) -> Any:
        embedded = {index: constants[var] for index, var in enumerate(inputs) if var in constants}
        partition = KernelBody(Program(inputs, eqns, outputs), embedded, get_max_array_size(eqns))
        return eqns[-1].replace(
            primitive=kernel_p,
            params={"body": partition, "mapped": ()},
            invars=[var for var in inputs if var not in constants],
            outvars=outputs,
        )

    eqns = _partition_equations(program.eqns, program.outputs, constants, merge)
    return dataclasses.replace(body, program=Program(program.inputs, eqns, program.outputs))


def _fits_partition(eqn: Any) -> bool:
    return (
        not eqn.effects
        and get_max_array_size([eqn]) <= _MAX_PARTITION_ARRAY_SIZE
        and all(is_kernel_call(e) or is_fusible_primitive(e) for e in walk_equations([eqn]))
    )


def _partition_equations(
    eqns: Sequence[Any], outputs: Sequence[Any], constants: Collection[Any], merge: _MergeFunction
) -> list[Any]:
    """Return `eqns` with each partition merged, including those inside branches and loops.

    Equations that depend only on `constants` are duplicated in each partition that reads their
    results, so that XLA can fold them.
    """
    constant_eqns, constant_vars, variable_eqns = list[Any](), set(constants), []
    for eqn in eqns:
        if _fits_partition(eqn) and constant_vars.issuperset(_filter_variables(eqn.invars)):
            constant_eqns.append(eqn)
            constant_vars.update(eqn.outvars)
        else:
            variable_eqns.append(eqn)
    last_use = {v: k for k, eqn in enumerate(variable_eqns) for v in _filter_variables(eqn.invars)}
    last_use |= {var: len(variable_eqns) + k for k, var in enumerate(_filter_variables(outputs))}

    rewritten, end = [*constant_eqns], 0
    for fits, group in itertools.groupby(variable_eqns, _fits_partition):
        partition = list(group)
        end += len(partition)
        live_out = [var for eqn in partition for var in eqn.outvars if last_use.get(var, -1) >= end]
        live_out.sort(key=last_use.__getitem__)  # A loop body's kernel needs its results in order.
        if not fits:
            rewritten += [_partition_subjaxprs(eqn, merge) for eqn in partition]
        elif live_out and _benefits_from_kernel(partition):
            dependencies = _find_dependencies(live_out, constant_eqns + partition)
            rewritten.append(merge(*dependencies, live_out))
        else:
            rewritten += partition
    return rewritten


def _benefits_from_kernel(eqns: Sequence[Any]) -> bool:
    """Whether `eqns`, with CPU overrides inlined, are numerous or contain control flow."""
    inlined = [
        nested
        for eqn in eqns
        for nested in (eqn.params["body"].program.eqns if _is_cpu_override(eqn) else [eqn])
    ]
    has_control_flow = any(eqn.primitive.name in _CONTROL_FLOW for eqn in inlined)
    return len(inlined) >= _MIN_PARTITION_LENGTH or has_control_flow


def _is_cpu_override(eqn: Any) -> bool:
    return is_kernel_call(eqn) and eqn.params["body"].is_cpu_override


def _filter_variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _find_dependencies(outputs: list[Any], eqns: list[Any]) -> tuple[list[Any], list[Any]]:
    """Return the equations in `eqns` that `outputs` depend on, and their free variables."""
    free_vars, required_eqns = dict.fromkeys(outputs), []
    for eqn in reversed(eqns):
        if not free_vars.keys().isdisjoint(eqn.outvars):
            required_eqns.append(eqn)
            for var in eqn.outvars:
                free_vars.pop(var, None)
            free_vars |= dict.fromkeys(_filter_variables(eqn.invars))
    return required_eqns[::-1], list(free_vars)


def _partition_subjaxprs(eqn: Any, merge: _MergeFunction) -> Any:
    def rewrite_param(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(rewrite_param, param))
        if not isinstance(param, core.ClosedJaxpr):
            return param
        jaxpr = param.jaxpr
        jaxpr = jaxpr.replace(eqns=_partition_equations(jaxpr.eqns, jaxpr.outvars, (), merge))
        return core.ClosedJaxpr(jaxpr, param.consts)

    if _is_cpu_override(eqn):
        return eqn.replace(params=eqn.params | {"body": partition_kernel_body(eqn.params["body"])})
    if eqn.primitive.name not in _TRAVERSED_PRIMITIVES:
        return eqn
    return eqn.replace(params={name: rewrite_param(value) for name, value in eqn.params.items()})

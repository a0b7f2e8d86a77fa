"""Cache keys for the traces of pure functions, computed without calling the function.

Tracing a small model takes ten times as long as fitting it. Most models read only their arguments,
numbers and JAX functions, which their bytecode shows. The key lists every value that such a
function can reach. There is no key if it can reach a mutable value, such as an array or an object.
"""

import builtins
import dis
import functools
import re
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

# Above this many values, a key costs as much as a trace. The limit also terminates cycles.
_MAX_VALUE_COUNT = 200
_IMMUTABLE_TYPES = frozenset({bool, int, str, type(None), range})
_JITTED_FUNCTION_TYPE = type(jax.jit(abs))
_BUILTIN_NAMES = """
    abs all any bool dict divmod enumerate float int isinstance len list map max min pow range
    reversed round slice sorted sum tuple zip
"""
_BUILTINS = frozenset(getattr(builtins, name) for name in _BUILTIN_NAMES.split())
# Modules that may be referenced as values, and modules whose functions are pure.
_PURE_MODULES = "jax.numpy", "math"
_PURE_MODULE_PATTERN = re.compile(
    r"jax\.lax|(math|jax(\._src)?\.(numpy|nn|scipy|tree|lax\.(lax|special|control_flow)))(\..*)?"
)
_FILE_IO_PREFIXES = "load", "save", "fromfile"
_SIDE_EFFECT_OPCODES = (
    "STORE_GLOBAL",
    "DELETE_GLOBAL",
    "STORE_ATTR",
    "IMPORT_NAME",
    "LOAD_BUILD_CLASS",
)

# The name of a global, and the chain of attributes that is read from it.
_AttributePath = tuple[str, ...]


class _UncacheableError(Exception):
    """A value could change without changing the cache key."""


def compute_cache_key(value: Any) -> Hashable | None:
    """Return a key that is equal only for values with equal behavior, or None if there is none."""
    parts: list[Hashable] = []
    try:
        _append_key_parts(value, parts)
    except _UncacheableError:
        return None
    return tuple(parts)


def _append_key_parts(value: Any, parts: list[Hashable]) -> None:
    value_type: Any = type(value)
    parts.append(value_type)
    if len(parts) > 2 * _MAX_VALUE_COUNT:
        raise _UncacheableError
    if value_type in _IMMUTABLE_TYPES:
        parts.append(value)
    elif value_type in (float, complex) or isinstance(value, np.number):
        parts.append(repr(value))  # `repr` distinguishes -0.0 from 0.0.
    elif value_type in (tuple, list, dict):
        parts.append(len(value))
        for item in value.items() if value_type is dict else value:
            _append_key_parts(item, parts)
    elif value_type is functools.partial and not vars(value):
        _append_key_parts((value.func, value.args, value.keywords), parts)
    elif (
        value_type is jax.tree_util.PyTreeDef and _has_only_builtin_nodes(value)
    ) or _is_pure_library_object(value):
        parts.append(value)
    elif value_type is _JITTED_FUNCTION_TYPE:
        parts.append(value)
        _append_key_parts(getattr(value, "__wrapped__", _UncacheableError), parts)
    elif value_type is types.FunctionType and not vars(value):
        parts += value.__code__, len(defaults := value.__defaults__ or ())
        for item in *defaults, value.__kwdefaults__, *_get_referenced_values(value):
            _append_key_parts(item, parts)
    else:
        raise _UncacheableError


def _has_only_builtin_nodes(tree: Any) -> bool:
    """Whether `tree` has only containers, and no class whose methods could read other state."""
    node, keys = tree.node_data() or (tuple, None)
    is_builtin = node.__module__ in ("builtins", "jaxfit._linalg.rotations")
    return (
        is_builtin
        and all(type(key) is str for key in keys or ())
        and all(
            _has_only_builtin_nodes(child)
            for child in tree.children()
            if child.num_nodes > child.num_leaves
        )
    )


def _is_pure_library_object(value: Any) -> bool:
    if type(value) is types.ModuleType:
        return value.__name__ in _PURE_MODULES
    if type(value) is np.ufunc or isinstance(value, np.dtype):
        return True
    if type(value) is type and issubclass(value, np.number):
        return True
    if type(value) in (type, types.BuiltinFunctionType) and value in _BUILTINS:
        return True
    if not callable(value):
        return False
    module_name, name = str(getattr(value, "__module__", "")), str(getattr(value, "__name__", ""))
    return (
        _is_pure_function(module_name, name)
        and getattr(sys.modules.get(module_name), name, None) is value
    )


@functools.lru_cache(1024)
def _is_pure_function(module_name: str, name: str) -> bool:
    return _PURE_MODULE_PATTERN.fullmatch(module_name) is not None and not name.startswith(
        _FILE_IO_PREFIXES
    )


def _get_referenced_values(function: types.FunctionType) -> list[Any]:
    """Return the values in the closure of `function`, and the globals that it reads."""
    code = function.__code__
    if (reads := _find_global_reads(code)) is None:
        raise _UncacheableError
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        values = []
        for name, *attributes in reads:
            value = function.__globals__.get(name, vars(builtins).get(name, _UncacheableError))
            while attributes and type(value) is types.ModuleType:
                value = getattr(value, attributes.pop(0))
            values.append(value)
    except (AttributeError, ValueError):  # Tracing the function reports the missing name.
        raise _UncacheableError from None
    return cells + values


@functools.lru_cache(1024)
def _find_global_reads(code: types.CodeType) -> tuple[_AttributePath, ...] | None:
    """Return the globals that `code` and its nested functions read, or None for side effects."""
    reads: list[_AttributePath] = []
    is_in_attribute_chain = False
    for instruction in dis.get_instructions(code):
        rebinds_closure = (
            instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars
        )
        if rebinds_closure or instruction.opname in _SIDE_EFFECT_OPCODES:
            return None
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            if instruction.argval.startswith(("_", *_FILE_IO_PREFIXES)):
                return None
            if is_in_attribute_chain:
                reads[-1] += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG" and (
            is_in_attribute_chain := instruction.opname == "LOAD_GLOBAL"
        ):
            reads.append((instruction.argval,))
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            if (nested_reads := _find_global_reads(constant)) is None:
                return None
            reads += nested_reads
    return tuple(dict.fromkeys(reads))

"""A user's function of parameters and `args`, traced at the precision that they imply."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit._tracing.trace_cache import trace_user_function
from jaxfit._tracing.traced_function import TracedFunction
from jaxfit.nonlinear.parameters import as_parameters


def trace_with_args(
    name: str, fun: Callable[..., PyTree], x0: PyTree, args: Any
) -> tuple[TracedFunction, PyTree, list[Any], np.dtype]:
    """Trace `fun(x0, *args)`. Returns it as `traced(x, arrays)`, the start, `arrays` and the dtype.

    Whatever in `args` is not an array, such as a string or a Python number, reaches `fun` as it is.
    """
    if not callable(fun):
        raise TypeError(f"`{name}` must be a function, not {type(fun).__name__}")
    if not isinstance(args, (tuple, list)):
        raise TypeError("`args` must be a tuple; for one argument, write `args=(data,)`")
    leaves, structure = jax.tree.flatten(tuple(args), is_leaf=validation.is_number_sequence)
    places = [place for place, leaf in enumerate(leaves) if _is_array(leaf)]
    others = [None if place in places else leaf for place, leaf in enumerate(leaves)]

    def call(x: PyTree, arrays: list[Any]) -> PyTree:
        traced = dict(zip(places, arrays, strict=True))
        merged = [traced.get(place, leaf) for place, leaf in enumerate(others)]
        return fun(x, *jax.tree.unflatten(structure, merged))

    def trace_in(dtype: np.dtype) -> tuple[TracedFunction, PyTree, list[Any], np.dtype]:
        start = as_parameters("x0", x0, dtype)
        arrays = [_as_argument(leaves[place], dtype) for place in places]
        return trace_user_function(name, call, start, arrays), start, arrays, dtype

    result = trace_in(validation.infer_float_dtype(x0, [leaves[place] for place in places]))
    outputs = jax.tree.leaves(result[0].output)
    if any(jnp.issubdtype(output.dtype, jnp.complexfloating) for output in outputs):
        raise TypeError(f"`{name}` must return real numbers; stack the real and imaginary parts")
    wider = validation.infer_float_dtype(result[1], outputs)  # captured float64 data counts too
    return result if wider == result[3] else trace_in(wider)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, jax.Array) or validation.is_number_sequence(leaf):
        return True
    if isinstance(leaf, numbers.Number) or not hasattr(leaf, "__array__"):
        return False
    return np.asarray(leaf).dtype.kind not in "SU"


def _as_argument(leaf: Any, dtype: np.dtype) -> Any:
    if isinstance(leaf, (jax.Array, np.ndarray)) and (
        validation.is_prng_key(leaf) or np.iscomplexobj(leaf)
    ):
        return validation.copy_host_array(leaf)
    return validation.as_operand("args", leaf, dtype)

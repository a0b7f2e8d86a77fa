"""Which equations XLA:CPU can compile into a single kernel."""

import contextvars
from collections.abc import Iterable
from typing import Any

import jax
from jax import lax
from jax.extend import core

from jaxfit._tracing.jaxpr_utils import (
    get_max_array_size,
    get_max_operand_size,
    get_subjaxprs,
    is_kernel_call,
    walk_equations,
)

# Above this element count in one array, multithreaded kernels are faster than a single kernel.
MAX_KERNEL_ARRAY_SIZE = 1 << 18
# XLA lowers a larger single-operand reduction to a library call, which a kernel cannot make.
MAX_REDUCTION_SIZE = 4095
_FUSIBLE_NAMES = """
    abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh
    bitcast_convert_type broadcast_in_dim cbrt ceil clamp closed_call clz concatenate cond
    convert_element_type copy cos cosh custom_jvp_call custom_vmap_call div dynamic_slice
    dynamic_update_slice empty eq erf erfc exp exp2 expm1 floor gather ge gt integer_pow iota
    is_finite jaxfit_cotangent_mask jaxfit_guarded_product jaxfit_set_varying_axes
    jit le log log1p logistic lt max min mul ne
    neg nextafter not one_minus_square optimization_barrier or pad platform_index
    population_count pow reduce_and reduce_or rem reshape rev round rsqrt scan select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square
    squeeze stack stop_gradient sub tan tanh tile transpose unstack while xor
"""
_FUSIBLE_PRIMITIVES = frozenset(_FUSIBLE_NAMES.split())
if jax.__version_info__ < (0, 12):  # JAX 0.12 lowers `lgamma` to an FFI call.
    _FUSIBLE_PRIMITIVES |= {"lgamma"}
_LAPACK_PRIMITIVES = frozenset(
    value for value in vars(lax.linalg).values() if isinstance(value, core.Primitive)
)
_REDUCTIONS = frozenset({"reduce", "reduce_sum", "reduce_max", "reduce_min", "reduce_prod"})

# True while `run_sequential_kernel` traces its function. `MAX_KERNEL_ARRAY_SIZE` does not apply.
in_sequential_kernel = contextvars.ContextVar("in_sequential_kernel", default=False)


def fits_cpu_kernel(eqns: Any) -> bool:
    """Whether all `eqns` are fusible, and their arrays are small enough for a single thread."""
    is_small = in_sequential_kernel.get() or get_max_array_size(eqns) <= MAX_KERNEL_ARRAY_SIZE
    return is_small and all(map(is_fusible, eqns))


def is_fusible(eqn: Any) -> bool:
    """Whether `eqn`, including its subjaxprs, can be part of an enclosing kernel."""
    if is_kernel_call(eqn):
        return not eqn.params["body"].is_standalone
    nested_eqns = (nested for jaxpr in get_subjaxprs(eqn) for nested in jaxpr.eqns)
    return is_fusible_primitive(eqn) and all(map(is_fusible, nested_eqns))


def is_fusible_primitive(eqn: Any) -> bool:
    """Whether `eqn` compiles without XLA's runtime, which a sort, scatter or BLAS call needs."""
    if eqn.primitive.name in _REDUCTIONS:
        return get_max_operand_size(eqn) <= MAX_REDUCTION_SIZE or len(eqn.outvars) > 1
    if eqn.primitive.name == "dot_general":
        return _is_fusible_product(eqn)
    return eqn.primitive.name in _FUSIBLE_PRIMITIVES


def _is_fusible_product(eqn: Any) -> bool:
    (contracted_axes, _), (batch_axes, _) = eqn.params["dimension_numbers"]
    left, right = (atom.aval for atom in eqn.invars)
    if batch_axes or len(contracted_axes) != 1:
        return False
    # XLA lowers any other product with a vector to a reduction.
    is_gemv = left.ndim == 2 and min(left.shape) > 1 and tuple(contracted_axes) == (1,)
    return right.ndim == 1 and (is_gemv or left.size <= MAX_REDUCTION_SIZE) and left.ndim <= 2


def can_deadlock_thread_pool(eqns: Iterable[Any]) -> bool:
    """Whether `eqns` call LAPACK, on a JAX version in which concurrent calls can deadlock.

    Before JAX 0.12, a batched LAPACK call blocks one thread of XLA's pool while it waits for the
    others. As many concurrent calls as there are threads therefore deadlock.
    """
    return jax.__version_info__ < (0, 12) and any(
        eqn.primitive in _LAPACK_PRIMITIVES for eqn in walk_equations(eqns)
    )

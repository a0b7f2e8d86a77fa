"""Select an implementation by platform. The selection happens at lowering."""

from collections.abc import Callable

import jax
from jax.sharding import Mesh

from jaxfit._backend.kernel_primitive import bind_alternatives
from jaxfit._core.pytree import PyTree


def get_execution_platform(mesh: Mesh | None = None) -> str:
    """Return the platform, such as "cpu" or "gpu", of `mesh` or else of the default backend.

    This is for host code that launches programs. Traced code must select at lowering instead,
    because the target of an export can differ from the default backend.
    """
    return jax.default_backend() if mesh is None else mesh.devices.flat[0].platform


def describe_runtime() -> str:
    """Return the default device and JAX's version, for display."""
    return f"{jax.devices()[0].device_kind}, with JAX {jax.__version__}"


def call_with_cpu_override(
    cpu_function: Callable[..., PyTree], default_function: Callable[..., PyTree], *args: PyTree
) -> PyTree:
    """Return `default_function(*args)`, which a CPU computes as `cpu_function(*args)`.

    The functions are two schedules of one operation. The selected one is inlined, and is batched
    and differentiated like any other code, except that reverse mode recomputes its intermediate
    values. `default_function` is traced only if it is lowered. Neither may capture a tracer: pass a
    closure in `args` as a `TracedFunction`.
    """
    return bind_alternatives(cpu_function, default_function, args, is_cpu_override=True)


def call_with_platform_tuning(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `function(*args)`, in which `get_tuning` returns the table of the lowered platform."""
    return call_with_cpu_override(function, function, *args)


def dispatch_by_platform(
    cpu_function: Callable[..., PyTree], default_function: Callable[..., PyTree], *args: PyTree
) -> PyTree:
    """Return `cpu_function(*args)` on one CPU device, and `default_function(*args)` otherwise.

    The functions are two algorithms that return the same types, and neither may capture a tracer.
    On one CPU device, `vmap` becomes a loop over batch elements. Derivatives are always those of
    `default_function`.
    """
    return bind_alternatives(cpu_function, default_function, args, is_cpu_override=False)

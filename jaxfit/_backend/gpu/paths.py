"""Which path each solver call takes on a GPU, and the switch between the two paths."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from jaxfit._tracing.jaxpr_utils import get_batch_shape, get_subjaxprs, is_kernel_call


@dataclasses.dataclass(frozen=True)
class GpuPath:
    """How one solver call is compiled.

    Attributes:
        batch_shape: The size of each `vmap` around the call, outermost first.
        threads_per_problem: The threads that solve one problem, or None on the XLA path.
        reason: Why the call takes the XLA path, or None.
        source: The generated CUDA C++, or None on the XLA path.
    """

    batch_shape: tuple[int, ...]
    threads_per_problem: int | None = None
    reason: str | None = None
    source: str | None = dataclasses.field(default=None, repr=False)

    @property
    def is_kernel(self) -> bool:
        """Whether the call is one generated kernel."""
        return self.reason is None


# Unlike a `ContextVar`, a user context is part of the keys of JAX's compilation caches.
kernels_enabled = jax.make_user_context(True)
_recorded_paths = contextvars.ContextVar[list[GpuPath] | None]("recorded_paths", default=None)


@contextlib.contextmanager
def collect_paths() -> Iterator[list[GpuPath]]:
    """A list of the paths of the calls that are lowered in a `with` block."""
    paths: list[GpuPath] = []
    token = _recorded_paths.set(paths)
    try:
        yield paths
    finally:
        _recorded_paths.reset(token)


def record_path(path: GpuPath) -> None:
    if (paths := _recorded_paths.get()) is not None:
        paths.append(path)


def find_paths(traced: Any) -> list[GpuPath]:
    """Lower `traced`, a `jax.stages.Traced`, and return the paths of its solver calls."""
    with collect_paths() as paths:
        traced.lower()
    if paths:
        return paths
    reason = "the program is not lowered for a CUDA device"
    paths = [GpuPath(shape, reason=reason) for shape in _find_batch_shapes(traced.jaxpr.eqns)]
    reason = (
        "no call can be a kernel: that needs `curve_fit`, `least_squares` or `Model.fit`, a model "
        "without side effects, and inputs that no explicit mesh shards"
    )
    return paths or [GpuPath((), reason=reason)]


def _find_batch_shapes(equations: Any) -> Iterator[tuple[int, ...]]:
    """Those of the outermost calls that allow a GPU kernel."""
    for equation in equations:
        if not is_kernel_call(equation):
            for jaxpr in get_subjaxprs(equation):
                yield from _find_batch_shapes(jaxpr.eqns)
        elif equation.params["body"].allow_gpu_kernel:
            shapes = [atom.aval.shape for atom in equation.invars]
            yield get_batch_shape(shapes, equation.params["mapped"])
        else:
            yield from _find_batch_shapes(equation.params["body"].program.eqns)

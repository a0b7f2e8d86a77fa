"""The iteration loop that all solvers share, and its termination options."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop, select_tree
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._tracing.sharding import replicate_on_mesh

# A state that is still running after `max_steps` steps already has the correct status.
RUNNING = Status.MAX_STEPS.value


class IterationState(Protocol):
    """The fields of a solver's state that `run_iterations` reads."""

    @property
    def cost(self) -> Array: ...

    @property
    def status(self) -> Array: ...


class TerminationOptions(PyTreeNode):
    """The validated options `max_steps`, `tol` and `scan`."""

    max_steps: Array
    tol: Array
    scan_length: int | None = static_field(default=None)

    @property
    def scan(self) -> bool:
        return self.scan_length is not None

    @classmethod
    def from_options(
        cls, max_steps: Any, tol: Any, scan: bool, dtype: np.dtype, *, defaults: tuple[int, float]
    ) -> Self:
        """Validate the options. `defaults` replace a `max_steps` and a `tol` of None."""
        if scan and (max_steps is None or not validation.is_concrete(max_steps)):
            raise ValueError("`scan=True` needs an explicit `max_steps`, as a Python integer")
        default_max_steps, default_tol = defaults
        max_steps = default_max_steps if max_steps is None else max_steps
        max_steps = validation.as_count("max_steps", max_steps)
        tol = validation.as_option("tol", default_tol if tol is None else tol, dtype, ends="[)")
        return cls(max_steps, tol, int(max_steps) if scan else None)


class IterationStats(NamedTuple):
    """The step count of a run and, with `scan=True`, one history entry per step."""

    steps: Array
    history: Array | None


def run_iterations[State: IterationState](
    step: Callable[[State], State],
    state: State,
    options: TerminationOptions,
    *,
    warmup_step_count: int = 0,
    get_history_entry: Callable[[State], Array] | None = None,
) -> tuple[State, IterationStats]:
    """Apply `step` while `state.status` is `RUNNING`, at most `options.max_steps` times.

    With `options.scan`, all steps run and a finished state is left unchanged, so that the loop is
    differentiable in reverse mode. The first `warmup_step_count` steps are not counted: a solver
    that evaluates its initial point with `step` compiles that code only once. The history holds
    `get_history_entry(state)` after each step, by default the cost.
    """

    def advance(carry: tuple[State, Array]) -> tuple[State, Array]:
        return step(carry[0]), carry[1] + 1

    def is_running(carry: tuple[State, Array]) -> Array:
        return (carry[0].status == RUNNING) & (carry[1] < options.max_steps)

    initial_carry = state, jnp.asarray(-warmup_step_count, np.int32)
    if options.scan_length is None:
        state, steps = run_while_loop(is_running, advance, initial_carry)
        return state, IterationStats(jnp.maximum(steps, 0), None)

    @fuse_kernel
    def run_scan_step(carry: tuple[State, Array], _: None) -> tuple[tuple[State, Array], Array]:
        carry = select_tree(is_running(carry), advance(carry), carry)
        return carry, carry[0].cost if get_history_entry is None else get_history_entry(carry[0])

    length = options.scan_length + warmup_step_count
    (state, steps), history = lax.scan(
        run_scan_step, replicate_on_mesh(initial_carry), length=length
    )
    return state, IterationStats(jnp.maximum(steps, 0), history[warmup_step_count:])

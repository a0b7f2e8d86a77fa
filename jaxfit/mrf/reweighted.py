"""`trws`: sequential tree-reweighted message passing (Kolmogorov, 2006)."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import select_tree
from jaxfit._backend.dispatch import dispatch_by_platform
from jaxfit._core.result import Status
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import RUNNING, IterationStats, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit.mrf.edges import Listed
from jaxfit.mrf.fields import Field, as_field, conclude
from jaxfit.mrf.model import FieldResult, Model
from jaxfit.mrf.pairwise import is_huge
from jaxfit.mrf.sweeps import EdgeByEdge, Wavefront

_DEFAULTS = 1000, 1e-5
# Steps in a row without a rise before the bound has stopped.
_PATIENCE = 3
# A CPU updates a block of nodes at once. Its costs fit the cache, and a diagonal needs few spare.
_BLOCK_COSTS, _BLOCK_NODES = 8192, 128


def trws(
    field: Field, *, max_steps: int | None = None, tol: float | None = None, scan: bool = False
) -> FieldResult:
    """A labelling of low energy, and a lower bound that says how far from the least it can be.

    It takes any pairwise costs, and is exact on a chain whose nodes are numbered in order. A step
    is one pass over the nodes in each direction. The bound never falls, and the labels are the
    best of any step.

    >>> import jaxfit as jf
    >>> unary = [[[0, 5, 5], [2, 1, 2], [5, 5, 0]]]
    >>> fit = jf.mrf.trws(jf.mrf.Grid(unary, jf.mrf.TruncatedLinear(1, 2)))
    >>> print(fit.value, fit.cost, f"{fit.lower_bound:.3f}")
    [[0 1 2]] 3.0 3.000

    Args:
        field: A `Grid` or `Graph`.
        max_steps: The limit on steps, 1,000 by default.
        tol: Stop when the bound meets the energy, or rises by less than this share a step, 1e-5 by
            default. Shares are of the bound's height above the sum of the least unary costs.
        scan: Run exactly `max_steps` steps and fill `history`.

    Returns:
        A `FieldResult` with `lower_bound`.
    """
    dtype = as_field(field).dtype
    return solve(
        field, TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=_DEFAULTS)
    )


class _State(NamedTuple):
    messages: Any
    labels: Array
    cost: Array
    bound: Array
    idle: Array
    status: Array


@compile_solver
def solve(field: Field, schedule: TerminationOptions) -> FieldResult:
    model, floor = lax.stop_gradient(field).model().centred()
    lanes = min(16 * max(_BLOCK_COSTS // (16 * model.count), 1), _BLOCK_NODES)
    on_cpu, elsewhere = (functools.partial(_run, block) for block in (lanes, None))
    labels, bound, status, trip = dispatch_by_platform(
        on_cpu, elsewhere, model, lax.stop_gradient(schedule)
    )
    result = conclude(field, labels, status, trip, floor)
    return result.replace(lower_bound=jnp.minimum(bound + floor, lax.stop_gradient(result.cost)))


def _run(
    block: int | None, model: Model, schedule: TerminationOptions
) -> tuple[Array, Array, Array, IterationStats]:
    listed = isinstance(model.bundles[0], Listed)
    sweeps: Any = EdgeByEdge(model) if listed else Wavefront(model, block)
    eps = float(np.finfo(model.unary.dtype).eps)

    def step(state: _State) -> _State:
        messages, labels, terms = sweeps.run(state.messages)
        cost = model.soft_energy(labels)
        labels, cost = select_tree(cost < state.cost, (labels, cost), (state.labels, state.cost))
        rounding = 4 * eps * jnp.sum(jnp.abs(terms))
        bound = jnp.maximum(jnp.sum(terms) - rounding, state.bound)
        slack = schedule.tol * jnp.abs(bound)
        idle = jnp.where(bound - state.bound <= slack, state.idle + 1, 0)
        status = select_status(
            (is_huge(bound), Status.INVALID),
            ((idle >= _PATIENCE) | (cost - bound <= slack + 2 * rounding), Status.CONVERGED),
            default=RUNNING,
        )
        return _State(messages, labels, cost, bound, idle, status)

    labels = jnp.zeros_like(model.unary[..., 0], np.int32)
    cost = model.soft_energy(labels)
    no_bound, idle = jnp.full_like(cost, -np.inf), jnp.zeros((), np.int32)
    start = _State(sweeps.start(), labels, cost, no_bound, idle, model.status)
    state, trip = run_iterations(step, start, schedule)
    return state.labels, state.bound, state.status, trip

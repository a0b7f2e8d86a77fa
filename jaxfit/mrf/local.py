"""`icm` and `mean_field`: each node responds to its neighbours' labels, or to their marginals."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core.result import Status
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit.mrf.edges import add_up
from jaxfit.mrf.fields import Field, as_field, as_start, conclude
from jaxfit.mrf.fixed_point import Problem, Report, marginals_at_fixed_point
from jaxfit.mrf.model import FieldResult, Model
from jaxfit.mrf.pairwise import (
    Table,
    cheapest,
    is_huge,
    label_range,
    lowest,
    probabilities,
    soft_lowest,
)

_MAX_STEPS = 10_000


def icm(
    field: Field, *, start: Any = None, max_steps: int | None = None, tol: float | None = None
) -> FieldResult:
    """Iterated conditional modes: a labelling that no change of one label improves.

    >>> import jaxfit as jf
    >>> print(jf.mrf.icm(jf.mrf.Grid([[[0, 5], [2, 1], [0, 5]]], jf.mrf.Potts(1))).value)
    [[0 0 0]]

    Args:
        field: A `Grid` or `Graph`.
        start: Labels to start from; by default each node's cheapest.
        max_steps: The limit on steps, 10,000 by default. A step changes many labels, but never
            those of two neighbours, so the energy always falls.
        tol: A node stays unless it gains more than this share of its cost; 4 eps by default.
    """
    dtype = as_field(field).dtype
    defaults = _MAX_STEPS, 4 * float(np.finfo(dtype).eps)
    schedule = TerminationOptions.from_options(max_steps, tol, False, dtype, defaults=defaults)
    return _icm(field, as_start(field, start), schedule)


def mean_field(
    field: Field, *, max_steps: int | None = None, tol: float | None = None, scan: bool = False
) -> FieldResult:
    """Independent `marginals` q that locally minimise the mean energy less the entropy of q.

    They approximate those of exp(-energy), and are differentiable in the costs. An infinite
    pairwise cost counts as a large one, since it would forbid all doubt.

    >>> import jaxfit as jf
    >>> fit = jf.mrf.mean_field(jf.mrf.Graph([[0.0, 2.0], [1.0, 0.5]], [[0, 1]], jf.mrf.Potts(1.0)))
    >>> print(fit.value, fit.marginals[:, 0].round(2))
    [0 0] [0.9  0.57]

    Args:
        field: A `Grid` or `Graph`.
        max_steps: The limit on steps, 10,000 by default.
        tol: Stop when no probability is further than this from its update; eps^0.6 by default.
        scan: Run exactly `max_steps` steps, fill `history`, and differentiate through the steps.

    Returns:
        A `FieldResult` with `marginals`, whose `value` is each node's likeliest label.
    """
    dtype = as_field(field).dtype
    defaults = _MAX_STEPS, float(np.finfo(dtype).eps) ** 0.6
    return _mean_field(
        field, TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults)
    )


class _Modes(NamedTuple):
    labels: Array
    cost: Array  # which the driver needs only in a scan
    status: Array


@compile_solver
def _icm(field: Field, start: Array | None, schedule: TerminationOptions) -> FieldResult:
    model, floor = lax.stop_gradient(field).model().centred()
    model, labels = model.by_label().starting_from(start)
    own, last = label_range(model.count, model.unary.ndim), np.uint32(2**32 - 1)
    # Ranks in node order would let only one node of a long row move at a time.
    index = jnp.arange(labels.size, dtype=np.uint32).reshape(labels.shape)
    rank = (index * np.uint32(2654435761)) ^ (index * np.uint32(2654435761) >> 15)

    def step(state: _Modes) -> _Modes:
        costs = model.unary
        for bundle in model.bundles:
            tail, head = bundle.ends(state.labels)
            pairs = (own, head), (tail, own)
            costs += bundle.total(*(model.pairwise.cost(bundle.weight, *pair) for pair in pairs))
        now = jnp.take_along_axis(costs, state.labels[None], 0, mode="clip")[0]
        wants = now - lowest(costs) > schedule.tol * jnp.abs(now)
        moves = wants
        for bundle in model.bundles:
            ends = bundle.ends(jnp.where(wants, rank, last))
            tail, head = (jnp.where(bundle.weight != 0, end, last) for end in ends)
            moves &= rank <= bundle.least(head, tail, last)
        status = select_status((jnp.any(wants), RUNNING), default=Status.CONVERGED)
        return _Modes(jnp.where(moves, cheapest(costs), state.labels), state.cost, status)

    state, trip = run_iterations(step, _Modes(labels, floor, model.status), schedule)
    return conclude(field, state.labels, state.status, trip)


@compile_solver
def _mean_field(field: Field, schedule: TerminationOptions) -> FieldResult:
    model, floor = field.model().centred()
    problem = Problem(_with_finite_edges(model.by_label()), schedule)
    marginals, report = marginals_at_fixed_point(_run, _update, _beliefs, problem)
    return conclude(field, report.labels, report.status, report.trip, floor, marginals=marginals)


def _with_finite_edges(model: Model) -> Model:
    tables = [model.pairwise.costs] if isinstance(model.pairwise, Table) else []
    costs = [model.unary, *tables, *(bundle.weight for bundle in model.bundles)]
    peaks = (jnp.max(jnp.abs(cost), where=~is_huge(cost), initial=0) for cost in costs)
    large = lax.stop_gradient(4 * add_up(peaks, jnp.full((), 10, model.unary.dtype)))

    def finite(cost: Array) -> Array:
        return jnp.where(is_huge(cost), large, cost)

    bundles = tuple(bundle.replace(weight=finite(bundle.weight)) for bundle in model.bundles)
    pairwise = Table(finite(*tables)) if tables else model.pairwise
    return model.replace(pairwise=pairwise, bundles=bundles)


def _pull(model: Model, marginals: Array) -> Array:
    """The mean cost of each label on a node's edges, which is linear in the `marginals`."""
    from_tails = from_heads = model.pairwise.expected(marginals)
    if isinstance(model.pairwise, Table):
        from_heads = model.pairwise.reversed().expected(marginals)
    parts = (
        b.total(b.weight * b.ends(from_heads)[1], b.weight * b.ends(from_tails)[0])
        for b in model.bundles
    )
    return add_up(parts, jnp.zeros_like(marginals))


def _beliefs(model: Model, marginals: Array) -> Array:
    return model.unary + _pull(model, marginals)


def _update(model: Model, marginals: Array) -> Array:
    return probabilities(_beliefs(model, marginals))


class _State(NamedTuple):
    marginals: Array
    beliefs: Array
    cost: Array
    status: Array


def _run(problem: Problem) -> tuple[Array, Report]:
    model, schedule, _ = problem

    def state_at(marginals: Array, status: Array) -> _State:
        beliefs = _beliefs(model, marginals)
        cost = (
            model.soft_energy(cheapest(beliefs)) if schedule.scan else jnp.zeros_like(schedule.tol)
        )
        return _State(marginals, beliefs, cost, status)

    def step(state: _State) -> _State:
        """Updating all nodes at once can oscillate, so go only as far as surely helps."""
        excess = state.beliefs - lowest(state.beliefs)
        logarithm = soft_lowest(excess) - excess
        change = jnp.exp(logarithm) - state.marginals
        # A step of length t lowers the free energy by at least t·gain - t²·curvature / 2.
        gain = _divergence(state.marginals, logarithm)
        curvature = jnp.sum(change * _pull(model, change))
        overshoots = curvature > gain
        length = jnp.where(overshoots, gain / jnp.where(overshoots, curvature, 1), 1)
        noise = np.finfo(change.dtype).eps * jnp.abs(lowest(state.beliefs))
        arrived = jnp.all(jnp.abs(change) <= schedule.tol + noise)
        status = select_status((arrived, Status.CONVERGED), default=RUNNING)
        return state_at(state.marginals + length * change, status)

    state, trip = run_iterations(step, state_at(probabilities(model.unary), model.status), schedule)
    return state.marginals, Report(state.status, cheapest(state.beliefs), trip)


def _divergence(p: Array, log_q: Array) -> Array:
    """KL(p ‖ q). Where they are close and it would cancel, a quadratic lower bound stands in."""
    q, tiny = jnp.exp(log_q), np.finfo(p.dtype).eps ** 2
    larger = jnp.maximum(jnp.maximum(p, q), tiny)
    exact = p * (jnp.log(jnp.maximum(p, tiny)) - log_q) - p + q
    close = jnp.abs(p - q) < 0.1 * larger
    return jnp.sum(jnp.where(close, jnp.square(p - q) / (2 * larger), exact))

"""`belief_propagation`: min-sum and sum-product, with all messages sent at once."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop, select_tree
from jaxfit._core import validation
from jaxfit._core.result import Status
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit.mrf.edges import add_up
from jaxfit.mrf.fields import Field, as_field, conclude
from jaxfit.mrf.fixed_point import Problem, Report, marginals_at_fixed_point
from jaxfit.mrf.model import FieldResult, Model
from jaxfit.mrf.pairwise import HUGE, cheapest, excluding, is_huge, label_range, lowest, normalised

# Sum-product has no labels that come to rest, and approaches its fixed point slowly.
_MIN_SUM_STEPS, _SUM_PRODUCT_STEPS = 1000, 10_000
_LOOPY_DAMPING = 0.5
# Min-sum with loops has settled after this many steps without a gain, if so few labels move.
_PATIENCE, _RESTLESS_SHARE = 20, 1e-3
# With loops, ties are only resolved this many edges deep.
_LOOPY_TIE_DEPTH = 16

# For each bundle, the messages to its tails and to its heads.
Messages = list[tuple[Array, Array]]


def belief_propagation(
    field: Field,
    *,
    method: str = "min_sum",
    damping: float | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> FieldResult:
    """The labelling of least energy, or the marginals of exp(-energy): exact on trees.

    With loops both are approximate, and the messages need not settle.

    >>> import jaxfit as jf
    >>> field = jf.mrf.Graph([[0.0, 2.0], [1.0, 0.5]], [[0, 1]], jf.mrf.Potts(1.0))
    >>> print(jf.mrf.belief_propagation(field).value)
    [0 0]
    >>> fit = jf.mrf.belief_propagation(field, method="sum_product")
    >>> print(f"{fit.marginals[1, 0]:.3f}")
    0.559

    Args:
        field: A `Grid` or `Graph`.
        method: "min_sum" for the best labels of any step; "sum_product" for `marginals`, which are
            differentiable in the costs, and each node's likeliest label.
        damping: The share of its old value that a message keeps, in [0, 1). By default 0.5, or 0
            if the field has fewer edges than nodes that they join, as a tree has.
        max_steps: The limit on steps: 1,000 for min-sum and 10,000 for sum-product by default. A
            step moves news one edge, so a tree gets as many more as it has nodes.
        tol: Stop when no message changes by more than this share; eps^0.7 by default. Min-sum with
            loops also stops once its labels have come to rest.
        scan: Run exactly `max_steps` steps, fill `history`, and differentiate through the steps.
    """
    dtype = as_field(field).dtype
    soft = validation.as_choice("method", method, ("min_sum", "sum_product")) == "sum_product"
    # A negative value stands for a default that depends on the edges, which may be traced.
    schedule = TerminationOptions.from_options(
        max_steps, tol, scan, dtype, defaults=(0, float(np.finfo(dtype).eps) ** 0.7)
    )
    if max_steps is None:
        schedule = schedule.replace(max_steps=np.int32(-1))
    if damping is not None:
        damping = validation.as_option("damping", damping, dtype, high=1, ends="[)")
    return (_sum_product if soft else _min_sum)(field, schedule, damping)


@compile_solver
def _min_sum(field: Field, schedule: TerminationOptions, damping: Array | None) -> FieldResult:
    problem, floor = _pose(*lax.stop_gradient((field, schedule, damping)), _MIN_SUM_STEPS)
    model, (messages, report) = problem.model, _run(False, problem)
    untied = _resolve_ties(model, messages)
    labels = jnp.where(model.gains(report.labels, untied), untied, report.labels)
    result = conclude(field, labels, report.status, report.trip, floor)
    if result.history is None:
        return result
    last = jnp.arange(1, len(result.history) + 1, dtype=np.int32) >= result.steps
    return result.replace(history=jnp.where(last, lax.stop_gradient(result.cost), result.history))


@compile_solver
def _sum_product(field: Field, schedule: TerminationOptions, damping: Array | None) -> FieldResult:
    problem, floor = _pose(field, schedule, damping, _SUM_PRODUCT_STEPS)
    run, update = functools.partial(_run, True), functools.partial(_update, True)
    marginals, report = marginals_at_fixed_point(run, update, _beliefs, problem)
    return conclude(field, report.labels, report.status, report.trip, floor, marginals=marginals)


def _pose(
    field: Field, schedule: TerminationOptions, damping: Array | None, steps: int
) -> tuple[Problem, Array]:
    model, floor = field.model().centred()
    model = model.by_label()
    sparse = _is_sparse(model)
    if damping is None:
        damping = jnp.where(sparse, 0, _LOOPY_DAMPING).astype(field.dtype)
    default = steps + sparse * np.int32(model.unary[0].size)
    max_steps = jnp.where(schedule.max_steps < 0, default, schedule.max_steps)
    model = model.invalid_if(~((damping >= 0) & (damping < 1)))
    return Problem(model, schedule.replace(max_steps=max_steps), damping), floor


def _is_sparse(model: Model) -> Array:
    """Whether there are few enough edges for a forest. Nodes with none may be padding."""
    degrees = (b.total(*[(b.weight != 0).astype(np.int32)] * 2) for b in model.bundles)
    degree = add_up(degrees, jnp.zeros((), np.int32))
    edges, joined = jnp.sum(degree, dtype=np.int32) // 2, jnp.sum(degree > 0, dtype=np.int32)
    return edges < jnp.maximum(joined, 1)


def _beliefs(model: Model, messages: Messages) -> Array:
    pairs = zip(model.bundles, messages, strict=True)
    return add_up((bundle.total(*pair) for bundle, pair in pairs), model.unary)


def _update(soft: bool, model: Model, messages: Messages, beliefs: Array | None = None) -> Messages:
    def send(pairwise: Any, belief: Array, received: Array, weight: Array) -> Array:
        costs = excluding(belief, received)
        if not soft:
            return normalised(*pairwise.least(costs, weight))
        message = pairwise.soft_least(costs, weight)
        return normalised(message, lowest(message))

    beliefs, sent = _beliefs(model, messages) if beliefs is None else beliefs, []
    for bundle, (to_tail, to_head) in zip(model.bundles, messages, strict=True):
        tail, head = bundle.ends(beliefs)
        backward = send(model.pairwise.reversed(), head, to_head, bundle.weight)
        forward = send(model.pairwise, tail, to_tail, bundle.weight)
        sent.append((backward, forward))
    return sent


def _typical_cost(model: Model) -> Array:
    """The harmonic mean of the unary costs, which a few huge ones do not sway."""
    counted = (model.unary > 0) & ~is_huge(model.unary)
    reciprocals = jnp.sum(jnp.where(counted, 1 / model.unary, 0))
    return jnp.where(reciprocals > 0, jnp.sum(counted.astype(reciprocals.dtype)) / reciprocals, 0)


class _State(NamedTuple):
    messages: Messages
    beliefs: Array
    latest: Array
    labels: Array
    cost: Array
    idle: Array
    status: Array


def _run(soft: bool, problem: Problem) -> tuple[Messages, Report]:
    model, schedule, damping = problem
    assert damping is not None
    eps, sparse = float(np.finfo(model.unary.dtype).eps), _is_sparse(model)
    unit = 1 if soft else _typical_cost(model)

    def damped(new: Array, old: Array) -> Array:
        return jnp.where(is_huge(new), HUGE, (1 - damping) * new + damping * old)

    def has_settled(state: _State, sent: Messages) -> Array:
        settled = jnp.ones((), bool)
        for bundle, news, olds in zip(model.bundles, sent, state.messages, strict=True):
            noise = 4 * eps * add_up(bundle.ends(lowest(state.beliefs)), jnp.zeros_like(state.cost))
            for new, old in zip(news, olds, strict=True):
                settled &= jnp.all(jnp.abs(new - old) <= schedule.tol * (unit + new) + noise)
        return settled

    def step(state: _State) -> _State:
        sent = _update(soft, model, state.messages, state.beliefs)
        messages = jax.tree.map(damped, sent, state.messages)
        beliefs = _beliefs(model, messages)
        latest = cheapest(beliefs)
        cost = model.soft_energy(latest)
        kept = soft | (cost < state.cost)
        labels, cost = select_tree(kept, (latest, cost), (state.labels, state.cost))
        restless = jnp.mean((latest != state.latest).astype(cost.dtype)) > _RESTLESS_SHARE
        idle = jnp.where(kept | restless | sparse, 0, state.idle + 1)
        status = select_status(
            (jnp.any(is_huge(lowest(beliefs))), Status.INVALID),
            (has_settled(state, sent) | (idle >= _PATIENCE), Status.CONVERGED),
            default=RUNNING,
        )
        return _State(messages, beliefs, latest, labels, cost, idle, status)

    silence = [(jnp.zeros_like(b.ends(model.unary)[0]),) * 2 for b in model.bundles]
    labels, idle = cheapest(model.unary), jnp.zeros((), np.int32)
    cost = model.soft_energy(labels)
    start = _State(silence, model.unary, labels, labels, cost, idle, model.status)
    state, trip = run_iterations(step, start, schedule)
    return state.messages, Report(state.status, state.labels, trip)


def _resolve_ties(model: Model, messages: Messages) -> Array:
    """The labels of least belief, where tied nodes choose in turn so that their choices fit.

    In each connected set of tied nodes the first chooses freely, and the others follow outwards.
    """
    beliefs = _beliefs(model, messages)
    best, own = lowest(beliefs), label_range(model.count, beliefs.ndim)
    near = beliefs <= best + 1e-3 * (best + _typical_cost(model))
    tied, nodes = jnp.sum(near, 0, dtype=np.int32) > 1, np.int32(best.size)
    links = [(b.weight != 0) & jnp.logical_and(*b.ends(tied)) for b in model.bundles]
    rounds = jnp.where(_is_sparse(model), nodes, _LOOPY_TIE_DEPTH)

    def until_still(change: Any, values: Array) -> Array:
        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            new = change(state[0])
            return new, jnp.where(jnp.all(new == state[0]), 0, state[1] - 1)

        return run_while_loop(lambda state: state[1] > 0, step, (values, rounds))[0]

    def spread(rise: int, values: Array) -> Array:
        for bundle, link in zip(model.bundles, links, strict=True):
            tail, head = (jnp.where(link, end + rise, nodes) for end in bundle.ends(values))
            values = jnp.minimum(values, bundle.least(head, tail, nodes))
        return values

    def follow(labels: Array) -> Array:
        costs = beliefs
        for bundle, link, (to_tail, to_head) in zip(model.bundles, links, messages, strict=True):
            (tail, head), order = bundle.ends(labels), jnp.subtract(*bundle.ends(depth))
            at_tail = model.pairwise.cost(bundle.weight, own, head) - to_tail
            at_head = model.pairwise.cost(bundle.weight, tail, own) - to_head
            costs += bundle.total(at_tail * (link & (order > 0)), at_head * (link & (order < 0)))
        return cheapest(jnp.where(is_huge(beliefs), HUGE, costs))

    index = jnp.arange(nodes, dtype=np.int32).reshape(best.shape)
    is_first = until_still(functools.partial(spread, 0), index) == index
    depth = until_still(functools.partial(spread, 1), jnp.where(is_first, 0, nodes))
    return until_still(follow, cheapest(beliefs))

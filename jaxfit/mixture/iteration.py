"""EM from one start, with annealing and recovery, and the best of several starts."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.batch_schedule import map_batch
from jaxfit._backend.control_flow import run_conditional, run_while_loop, select_tree
from jaxfit._backend.indexing import take_clipped
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit._solver.sampling import draw_uniform, fold_in_seed
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.mixture.model import Model, Parameters, choose, count_of, em_round

# Annealing keeps this share of its heat at each of so many steps, and then ends.
COOLING, COOLING_STEPS = 0.7, 30
# After so many steps whose progress is only noise, rounding allows no more.
_WOBBLES = 6
# The slowest rate of convergence that the stopping test extrapolates.
_SLOWEST = 0.95
# Restarts are compared at a tolerance of this much for each row, up to a limit. Small data is cheap
# to finish, and large data shows the better start early.
_SCREENING, _LOOSEST = 1e-7, 1e-3


class Options(PyTreeNode):
    """The options that every mixture takes, checked."""

    schedule: TerminationOptions
    anneal: Array
    recoveries: Array
    count: int = static_field()
    restarts: int = static_field()
    hard: bool = static_field()
    on_parameters: bool = static_field()
    from_init: bool = static_field()


class Problem(NamedTuple):
    model: Model
    starts: Parameters  # stacked
    seed: Array
    options: Options


class Report(NamedTuple):
    status: Array
    steps: Array
    history: Array | None
    flat: Array
    found: Array  # whether the parameters were ever evaluated


class _State(NamedTuple):
    parameters: Parameters
    cost: Array
    proposal: Parameters
    progress: Array
    calm: Array  # steps since the start, annealing or a recovery
    wobbles: Array
    recoveries: Array
    steps: Array
    flat: Array
    is_widened: Array
    broken: Array
    status: Array


def run(problem: Problem) -> tuple[Parameters, Report]:
    """Run every start, and finish the best."""
    model, starts, seed, options = problem
    schedule = options.schedule
    states = jax.vmap(lambda start: _begin(model, start, options))(starts)
    seeds = fold_in_seed(seed, lax.iota(np.int32, options.restarts))

    def advance(states: _State, tol: Array) -> tuple[_State, Array | None]:
        def one(state: _State, seed: Array) -> tuple[_State, Array | None]:
            left = jnp.minimum(schedule.max_steps, 1 << 30) - jnp.maximum(state.steps, 0)
            if not schedule.scan:  # the evaluation of the start is no step
                left += state.steps < 0
            state, trip = run_iterations(
                lambda state: _step(model, state, seed, tol, options),
                state,
                schedule.replace(max_steps=left),
                warmup_step_count=int(schedule.scan),
            )
            return state, trip.history

        return map_batch(one, states, seeds)

    if schedule.scan or options.restarts == 1:
        states, history = advance(states, schedule.tol)
    else:
        states, history = _race(model, states, lambda *args: advance(*args)[0], options), None
    best = _best(model, states)
    state, history = jax.tree.map(lambda x: x[best], match_batch_sharding(best, (states, history)))
    parameters, flat = state.parameters, model.report_flat(state.flat)
    if not options.from_init:
        parameters, flat = _in_order(model, parameters, flat)
    steps = jnp.maximum(state.steps, 0)
    return parameters, Report(state.status, steps, history, flat, jnp.isfinite(state.cost))


def _race(
    model: Model, states: _State, advance: Callable[[_State, Array], _State], options: Options
) -> _State:
    """Run all starts roughly, then the leader in full until a leader has been so run."""
    tol, numbers = options.schedule.tol, lax.iota(np.int32, options.restarts)
    rough = jnp.minimum(_SCREENING * model.census.live, _LOOSEST)
    rough = jnp.maximum(tol, jnp.sqrt(rough) if options.on_parameters else rough)

    def lap(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        states, finished, first = carry
        chosen = ~first & (numbers == _best(model, states))
        resumed = chosen & (
            (states.status == Status.CONVERGED.value) | (states.status == Status.STALLED.value)
        )
        states = states._replace(status=jnp.where(resumed, RUNNING, states.status))
        states = advance(states, jnp.where(first, rough, tol))
        return states, finished | chosen | (rough == tol), jnp.zeros((), bool)

    def go_on(carry: tuple[_State, Array, Array]) -> Array:
        return ~jnp.any(carry[1] & (numbers == _best(model, carry[0])))

    return run_while_loop(go_on, lap, (states, numbers < 0, jnp.ones((), bool)))[0]


def _best(model: Model, states: _State) -> Array:
    """A collapsed component has any likelihood at all, so the likelihood comes second."""
    failed = states.broken | (states.status > Status.STALLED.value)
    # A widened component has not collapsed: its true likelihood is finite, and higher still.
    ranks = jax.vmap(model.suspect)(jnp.where(states.is_widened, 0, states.flat))
    tier = jnp.where(failed, np.iinfo(np.int32).max, ranks.astype(np.int32))
    return lax.argmin(jnp.where(tier == jnp.min(tier), states.cost, np.inf), 0, np.int32)


def _begin(model: Model, start: Parameters, options: Options) -> _State:
    zero, infinity = jnp.zeros((), np.int32), jnp.full((), np.inf, start.weights.dtype)
    flat = jnp.zeros(options.count, np.int32)
    status = model.census.status
    return _State(
        start,
        infinity,
        start,
        infinity,
        zero,
        zero,
        zero,
        zero - 1,
        flat,
        flat > 0,
        zero < 0,
        status,
    )


def _step(model: Model, state: _State, seed: Array, tol: Array, options: Options) -> _State:
    """Evaluate the last proposal, and make the next."""
    steps, here = state.steps + 1, state.proposal
    cooled = options.anneal * COOLING ** steps.astype(options.anneal.dtype)
    heat = jnp.where(steps < COOLING_STEPS, cooled, 0)
    cost, proposal, counts, flat, lost, is_widened = em_round(model, here, heat, options.hard)

    held = lax.stop_gradient((model, state, cost, here, proposal, tol))
    progress, wobbles, arrived = _review(*held, options.on_parameters)
    spurious = model.spurious(flat > 0, counts)
    # A flat component waits for the rest, which may be about to fit exactly as well.
    failing = lost | (spurious & arrived)
    recover = jnp.any(failing) & ~jnp.all(lost | spurious) & (state.recoveries < options.recoveries)
    fresh = fold_in_seed(seed, steps)
    proposal = run_conditional(
        recover, lambda: _revive(model, proposal, failing, lost | spurious, fresh), proposal
    )
    broken = jnp.any(lost | spurious) | _has_twins(
        *lax.stop_gradient(model.signature(here.components))
    )
    disturbed = recover | (heat > 0)
    status = select_status(
        (disturbed | ~arrived, RUNNING),
        (broken, Status.DEGENERATE),
        (jnp.any(is_widened), Status.STALLED),
        default=Status.CONVERGED,
    )
    moved = _State(
        parameters=here,
        cost=cost,
        proposal=proposal,
        progress=progress,
        calm=jnp.where(disturbed, 0, state.calm + 1),
        wobbles=jnp.where(disturbed, 0, wobbles),
        recoveries=state.recoveries + recover,
        steps=steps,
        flat=flat,
        is_widened=is_widened,
        broken=broken,
        status=status,
    )
    # The data is finite, so unless the caller's start is to blame, a component has collapsed.
    failure = select_status(
        ((steps == 0) & options.from_init, Status.NONFINITE), default=Status.DEGENERATE
    )
    return select_tree(jnp.isfinite(cost), moved, state._replace(status=failure))


def _review(
    model: Model,
    state: _State,
    cost: Array,
    here: Parameters,
    proposal: Parameters,
    tol: Array,
    on_parameters: bool,
) -> tuple[Array, Array, Array]:
    """This step's progress, the count of steps that were noise, and whether to stop."""
    gain, noise = state.cost - cost, 2 * float(np.finfo(cost.dtype).eps) * (1 + jnp.abs(cost))
    progress = jnp.abs(gain)
    if on_parameters:
        units = Parameters(jnp.ones_like(here.weights), model.units(here.components))
        moves = jax.tree.map(lambda a, b, u: jnp.max(jnp.abs(a - b) / u), here, proposal, units)
        progress = jnp.max(jnp.stack(jax.tree.leaves(moves)))
    # EM converges linearly, so what is still to come is about a geometric series (Aitken).
    rate = jnp.where(progress < _SLOWEST * state.progress, progress / state.progress, _SLOWEST)
    small = progress <= jnp.maximum(tol * (1 - rate), jnp.minimum(tol, noise))
    wobbles = state.wobbles + ((gain <= 0) & (progress >= state.progress) & (state.calm >= 2))
    wobbles = jnp.where(gain > 64 * jnp.maximum(state.progress, noise), 0, wobbles)
    return progress, wobbles, (small | (wobbles >= _WOBBLES)) & (state.calm >= 2) & (tol > 0)


def _revive(
    model: Model, parameters: Parameters, failing: Array, unfit: Array, seed: Array
) -> Parameters:
    """Split a heavy and broad component, and give half of it to the first that is `failing`."""
    weights, components = parameters
    count = len(failing)
    numbers = lax.iota(np.int32, len(weights))
    # Some chance, or else a second recovery would repeat the first.
    luck = (0.25 + draw_uniform(seed, numbers[:count])).astype(weights.dtype)
    merit = jnp.where(unfit, -1, weights[:count] * model.breadth(components) * luck)
    donor, patient = lax.argmax(merit, 0, np.int32), lax.argmax(failing, 0, np.int32)
    parent = jax.tree.map(lambda x: x[donor], match_batch_sharding(donor, components))
    for place, half in zip(
        (donor, patient), model.split(parent, fold_in_seed(seed, 0)), strict=True
    ):
        components = choose(numbers[:count] == place, half, components)
    pair = (numbers == donor) | (numbers == patient)
    return Parameters(jnp.where(pair, jnp.sum(weights, where=pair) / 2, weights), components)


def _has_twins(components: PyTree, slack: Array | float) -> Array:
    """Whether two components are the same, so that nothing decides their weights."""
    count = count_of(components)
    table = jnp.concatenate([x.reshape(count, -1) for x in jax.tree.leaves(components)], 1)
    slack += 4 * float(np.finfo(table.dtype).eps) * jnp.abs(table)
    gaps = jnp.abs(table[:, None] - table) > slack
    return jnp.any(~jnp.any(gaps, -1) & ~np.eye(count, dtype=bool))


def _in_order(model: Model, parameters: Parameters, flat: Array) -> tuple[Parameters, Array]:
    """Starts that reach the same optimum then give the same answer."""
    count = len(flat)
    key, numbers = jnp.nan_to_num(model.rank(parameters, count)), lax.iota(np.int32, count)
    ahead = (key < key[:, None]) | ((key == key[:, None]) & (numbers < numbers[:, None]))
    order = lax.argmax(jnp.sum(ahead, 1, np.int32) == numbers[:, None], 1, np.int32)
    weights, components, flat = jax.tree.map(
        lambda x: take_clipped(x, order, 0),
        match_batch_sharding(order[0], (parameters.weights, parameters.components, flat)),
    )
    return Parameters(jnp.concatenate([weights, parameters.weights[count:]]), components), flat

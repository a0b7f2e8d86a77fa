"""The Levenberg-Marquardt loop: which steps are taken, how far they are damped, and when to stop.

It never sees a Jacobian. `levenberg` gives it dense ones, and `sparse` ones made of blocks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import select_tree
from jaxfit._core.pytree import PyTree
from jaxfit._core.result import Status
from jaxfit._solver.iteration import RUNNING, IterationStats, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status

_FIRST_DAMPING = 1e-3
# Steps in a row that improve neither the cost nor the gradient before the run has stalled.
_PATIENCE = 32


class LocalModel(Protocol):
    """The least-squares problem ‖Jδ + r‖ that matches an objective at `x`."""

    @property
    def x(self) -> PyTree: ...

    @property
    def cost(self) -> Array: ...

    @property
    def lengths(self) -> Array:
        """Of the columns of J."""

    @property
    def misfit(self) -> Array:
        """‖r‖."""

    @property
    def residual_scale(self) -> Array:
        """‖r‖, with the part that an extreme outlier adds to it bounded."""

    @property
    def is_resolved(self) -> Array | bool:
        """Whether no single parameter needs another step, however small `remaining` is."""

    @property
    def rounding(self) -> Array:
        """How long r could be from rounding alone."""

    @property
    def noise(self) -> Array:
        """The change in cost that rounding could hide."""

    @property
    def remaining(self) -> Array:
        """‖Jδ‖ for the undamped step: zero at a stationary point, in any units."""

    @property
    def rank(self) -> Array: ...

    @property
    def weakest(self) -> Array:
        """The least curvature once the columns have length one, or zero if that is unknown."""

    def measure_reduction(self, trial: Self) -> tuple[Array, Array]:
        """The reduction in cost from here to `trial`, and its roundoff."""

    def nears_plateau(self, before: Self) -> Array:
        """Whether the step from `before` heads where some parameter stops mattering."""


class State(NamedTuple):
    local: Any  # a LocalModel
    trial: PyTree
    promised: Array  # the fall in cost that the linear model predicts at `trial`
    damping: Array
    growth: Array  # what the next refusal multiplies the damping by
    scales: Array
    remaining: Array
    record: tuple[Array, Array]  # the cost and `remaining` when either last fell visibly
    futile: Array  # steps since then
    best_rank: Array  # -1 until the start has been evaluated
    status: Array

    @property
    def cost(self) -> Array:
        return self.local.cost


def damped_descent(
    linearise: Callable[[PyTree, Any], LocalModel],
    propose: Callable[[State], State],
    blank: LocalModel,
    schedule: TerminationOptions,
    *,
    damped: bool = True,
    second_start: bool = False,
    watch: Callable[[State], Array] | None = None,
) -> tuple[State, IterationStats]:
    """Minimise from `blank.x`; the rest of `blank` only has the right shapes.

    `linearise(x, current)` models the objective at x, and `propose` sets a state's `trial` and
    `promised`. Unless `damped`, a damping of λ divides the Gauss-Newton step by 1 + λ. With
    `second_start`, `propose` gets one chance to replace a start that is not finite. `watch` goes
    to `run_iterations`.
    """

    def step(state: State) -> State:
        if schedule.scan:
            # A refused point may hold infinities, which must not enter the derivative.
            refused = ~_judge(
                state, linearise(lax.stop_gradient(state.trial), state.local), damped
            )[0]
            trial: Any = linearise(select_tree(refused, state.local.x, state.trial), state.local)
            trial = trial._replace(cost=jnp.where(refused, np.nan, trial.cost))
        else:
            trial = linearise(state.trial, state.local)
        return propose(_update(state, trial, schedule.tol, damped, second_start))

    zero = jnp.zeros_like(blank.cost)
    state = State(
        local=blank,
        trial=blank.x,
        promised=zero,
        damping=zero,
        growth=zero + 2,
        scales=jnp.zeros_like(blank.lengths),
        remaining=zero,
        record=(zero, zero),
        futile=jnp.zeros((), np.int32),
        best_rank=jnp.full((), -1, np.int32),
        status=jnp.full((), RUNNING, np.int32),
    )
    return run_iterations(step, state, schedule, warmup_step_count=1, get_history_entry=watch)


def _judge(state: State, trial: LocalModel, damped: bool) -> tuple[Array, Array, Array]:
    """Whether to move to `trial`, the fall in cost there, and the fall that rounding could hide."""
    here = state.local
    finite = jnp.isfinite(trial.cost)
    fall, noise = here.measure_reduction(trial)
    fall, noise = jnp.where(finite, fall, 0), lax.stop_gradient(noise)
    good = (fall >= -noise) & (state.promised > 0)
    if damped:
        # Nothing has checked the curvature along an undamped step, so it must keep its promise.
        good &= (state.damping > 0) | (fall >= 0.25 * state.promised - noise)
        good &= ~trial.nears_plateau(here)
    return finite & (good | (state.best_rank < 0)), fall, noise


def _update(state: State, trial: LocalModel, tol: Array, damped: bool, second_start: bool) -> State:
    """Take or refuse the trial point, adapt the damping, and decide whether to stop."""
    started = state.best_rank >= 0
    accept, fall, noise = _judge(state, trial, damped)
    local = select_tree(accept, trial, state.local)
    before = state.remaining
    remaining = lax.stop_gradient(local.remaining)

    # Where rounding hides the cost's fall, a step is bad only if it was nearly whole and yet
    # led away from the stationary point.
    visible = state.promised > noise
    overshot = (state.promised > 0.25 * before * before) & (remaining >= before) & started
    gain = jnp.where(
        visible, fall / jnp.where(visible, state.promised, 1), 1 - overshot.astype(fall.dtype)
    )
    # Nielsen's rule.
    change = jnp.where(
        accept, jnp.maximum(1 / 3, 1 - (2 * jnp.clip(gain, 0, 1) - 1) ** 3), state.growth
    )

    cost_roundoff = state.local.noise
    fell = (local.cost < state.record[0] - cost_roundoff) | (remaining < 0.99 * state.record[1])
    fell |= (fall > noise) & (noise < cost_roundoff)  # too small for the cost itself to show
    progress = accept & (~started | fell)
    futile = jnp.where(progress, 0, state.futile + 1)
    target = jnp.maximum(tol * local.residual_scale, local.rounding)
    status = select_status(
        (~started & ~accept & (futile > int(second_start)), Status.NONFINITE),
        (~started & ~accept, RUNNING),
        ((remaining <= target) & local.is_resolved, Status.CONVERGED),
        (futile >= _PATIENCE, Status.STALLED),
        default=RUNNING,
    )
    return state._replace(
        local=local,
        damping=_next_damping(state, local, change, damped),
        growth=jnp.where(accept, 2, jnp.minimum(2 * state.growth, 1024)),
        scales=jnp.where(accept, jnp.maximum(state.scales / 2, local.lengths), state.scales),
        remaining=remaining,
        record=select_tree(progress, (local.cost, remaining), state.record),
        futile=futile,
        best_rank=jnp.where(accept, jnp.maximum(state.best_rank, local.rank), state.best_rank),
        status=status,
    )


def _next_damping(state: State, local: LocalModel, change: Array, damped: bool) -> Array:
    eps = float(np.finfo(change.dtype).eps)
    if not damped:
        return jnp.clip((1 + state.damping) * jnp.minimum(change, 2) - 1, 0, 1 / eps)
    damping = jnp.where(
        state.damping > 0, jnp.clip(state.damping * change, eps**2, eps**-2), _FIRST_DAMPING
    )
    # While steps go well on a well-conditioned problem, damping only costs time (Fletcher, 1971).
    weakest = local.weakest
    idle = (
        (change <= 1)
        & (weakest > _FIRST_DAMPING)
        & ((state.damping == 0) | (16 * damping < weakest))
    )
    return jnp.where(idle, 0, damping)

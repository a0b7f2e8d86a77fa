"""An exact active-set method for ½xᵀGx - cᵀx + Σ l1 |x|.

With the signs fixed the cost is quadratic. A step either brings in the coordinate that is pulled
hardest or goes to that quadratic's minimum, and stops short if a coordinate reaches zero. It
costs three products over the free coordinates, and conditioning does not add steps.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.dispatch import call_with_platform_tuning
from jaxfit._backend.fusion import insert_fusion_barrier, run_sequential_kernel
from jaxfit._backend.indexing import make_indices
from jaxfit._backend.reductions import compute_sums
from jaxfit._linalg.cholesky import MAX_UNBLOCKED_ORDER
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.linear.free_set import LARGEST_IN_KERNEL, FreeSet
from jaxfit.linear.products import first, peak

# Newton steps in a row after which the root is taken to have drifted.
_MOST_REFINEMENTS = 4
_NONE = -1


class Support(NamedTuple):
    """A point, and the coordinates that are free to move.

    Attributes:
        pull: c - Gx.
        sign: That of each free coordinate, and zero for the others.
    """

    x: Array
    pull: Array
    sign: Array
    free: FreeSet


class _State(NamedTuple):
    support: Support
    entering: Array  # the coordinate to bring in next, or _NONE for a Newton step
    leaving: Array  # the coordinate that has just reached zero, or _NONE
    refinements: Array
    optimal: Array
    steps: Array


def minimise(
    gram: Array, l1: Array, support: Support, slack: Array, budget: Array
) -> tuple[Support, Array, Array]:
    """Step until no condition is violated by more than `slack`, at most `budget` times.

    Also returns the number of steps, and whether the root needs to be computed afresh.
    """
    run_steps: Callable[..., Any] = _minimise
    # Past this size the solver is not one kernel, and JAX 0.12 would break up its steps too.
    if MAX_UNBLOCKED_ORDER < len(gram) <= LARGEST_IN_KERNEL:
        run_steps = functools.partial(run_sequential_kernel, _minimise)
    return call_with_platform_tuning(run_steps, gram, l1, support, slack, budget)


def _minimise(
    gram: Array, l1: Array, support: Support, slack: Array, budget: Array
) -> tuple[Support, Array, Array]:
    def unfinished(state: _State) -> Array:
        return ~state.optimal & (state.steps < budget) & (state.refinements < _MOST_REFINEMENTS)

    # Releasing rewrites the whole root, so it is kept out of the loop that only reads it.
    def until_blocked(state: _State) -> _State:
        state = run_while_loop(
            lambda s: unfinished(s) & (s.leaving == _NONE),
            lambda s: _step(s, gram, l1, slack),
            state,
        )
        free = state.support.free.release(state.leaving != _NONE, state.leaving)
        return state._replace(support=state.support._replace(free=free), leaving=none)

    none, zero = jnp.full((), _NONE, np.int32), jnp.zeros((), np.int32)
    end = run_while_loop(
        unfinished, until_blocked, _State(support, none, none, zero, zero > 0, zero)
    )
    return end.support, end.steps, end.refinements >= _MOST_REFINEMENTS


def _step(state: _State, gram: Array, l1: Array, slack: Array) -> _State:
    x, pull, sign, free = state.support
    places, adding = make_indices(len(x)), state.entering != _NONE
    slot, newcomer = jnp.maximum(state.entering, 0), places == state.entering
    sign = jnp.where(newcomer, jnp.sign(pull), sign)
    force = jnp.where(sign != 0, pull - l1 * sign, 0)

    # A newcomer moves along the direction that leaves the pull on the others as it is.
    solved = free.solve(jnp.where(adding, gram[slot], force))
    direction = jnp.where(adding, jnp.where(newcomer, 1, -solved) * sign[slot], solved)
    image = free.times(gram, direction) + jnp.where(adding, sign[slot] * gram[slot], 0)
    slope, curvature, square = compute_sums(
        [direction * part for part in (force, image, direction)]
    )
    curvature = jnp.maximum(curvature, float(np.finfo(x.dtype).eps) * square)
    free = free.admit(adding, slot, direction * lax.rsqrt(curvature))

    closing = (direction * sign < 0) & (l1 > 0)
    urgency = insert_fusion_barrier(jnp.where(closing, jnp.abs(direction / x), 0))
    nearest = first(urgency == peak(urgency))
    length = jnp.maximum(slope, 0) * safe_reciprocal(curvature)
    room = 1 / urgency[nearest]
    blocked, length = room <= length, jnp.minimum(room, length)
    leaving = jnp.where(blocked, nearest, _NONE)
    x = jnp.where(places == leaving, 0, x + length * direction)
    sign = jnp.where(places == leaving, 0, sign)
    pull = pull - length * image

    # Rounding leaves a little force on the free coordinates; only a large one comes first.
    inside = jnp.abs(pull - l1 * sign)
    violation = insert_fusion_barrier(jnp.where(sign != 0, inside, jnp.abs(pull) - l1) - slack)
    most = peak(violation)
    worst = first(violation > 0.99 * most)
    entering = jnp.where((sign[worst] == 0) & ~blocked, worst, _NONE)
    return _State(
        Support(x, pull, sign, free),
        entering=entering,
        leaving=leaving,
        refinements=jnp.where(adding | blocked, 0, state.refinements + 1),
        optimal=~(most > 0),
        steps=state.steps + 1,
    )

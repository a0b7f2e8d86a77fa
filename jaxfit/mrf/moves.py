"""`alpha_expansion` and `alpha_beta_swap` (Boykov, Veksler and Zabih, 2001).

A move offers each node two labels, and a cut makes all the choices at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional, run_while_loop
from jaxfit._core import validation
from jaxfit._core.result import Status
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.mrf import network
from jaxfit.mrf.cut import minimum_cut
from jaxfit.mrf.fields import Field, as_field, as_start, conclude
from jaxfit.mrf.model import FieldResult, Model
from jaxfit.mrf.pairwise import Potts

_MOST_SWAPPED = 4096
_DEFAULTS = 100, 0.0

# From a move's number and the labels, to each node's two options.
Offer = Callable[[Array, Array], tuple[Array, Array]]


def alpha_expansion(
    field: Field, *, start: Any = None, max_steps: int | None = None, tol: float | None = None
) -> FieldResult:
    """A labelling whose energy cannot be lowered by giving any one label to any set of nodes.

    That holds if the pairwise cost is a metric, as `Potts` and `TruncatedLinear` are. With others,
    each move minimises an upper bound of the energy, which therefore still never rises.

    >>> import jaxfit as jf
    >>> unary = [[[0, 5, 5], [2, 1, 2], [0, 5, 5], [9, 9, 0]]]
    >>> fit = jf.mrf.alpha_expansion(jf.mrf.Grid(unary, jf.mrf.Potts(2)))
    >>> print(fit.value, fit.cost)
    [[0 0 0 2]] 4.0

    Args:
        field: A `Grid` or `Graph`.
        start: Labels to start from; by default each node's cheapest.
        max_steps: The limit on steps, 100 by default. A step tries each label once.
        tol: Stop when a step gains no more than this share of the energy's height above the sum of
            the least unary costs; 0 by default.
    """
    schedule = TerminationOptions.from_options(
        max_steps, tol, False, as_field(field).dtype, defaults=_DEFAULTS
    )
    return _expand(field, as_start(field, start), schedule)


def alpha_beta_swap(
    field: Field, *, start: Any = None, max_steps: int | None = None, tol: float | None = None
) -> FieldResult:
    """A labelling whose energy cannot be lowered by exchanging any two labels among their nodes.

    That holds if V(a, a) + V(b, b) ≤ V(a, b) + V(b, a), as for `TruncatedQuadratic`. A step tries
    each pair of labels once, which takes L cuts with `Potts` and L(L - 1)/2 otherwise. The
    arguments are those of `alpha_expansion`.

    >>> import jaxfit as jf
    >>> unary = [[[0, 5, 5], [2, 3, 1], [0, 5, 5]]]
    >>> print(jf.mrf.alpha_beta_swap(jf.mrf.Grid(unary, jf.mrf.TruncatedQuadratic(1, 4))).value)
    [[0 0 0]]
    """
    if not isinstance(as_field(field).pairwise, Potts):
        advice = "Each pair of them takes a cut: use `trws` or `alpha_expansion`."
        validation.check_limit(
            "the labels of `field`", field.unary.shape[-1], _MOST_SWAPPED, advice
        )
    schedule = TerminationOptions.from_options(
        max_steps, tol, False, field.dtype, defaults=_DEFAULTS
    )
    return _swap(field, as_start(field, start), schedule)


@compile_solver
def _expand(field: Field, start: Array | None, schedule: TerminationOptions) -> FieldResult:
    def offer(alpha: Array, labels: Array) -> tuple[Array, Array]:
        return labels, jnp.full_like(labels, alpha)

    return _descend(field, start, schedule, offer, field.unary.shape[-1])


@compile_solver
def _swap(field: Field, start: Array | None, schedule: TerminationOptions) -> FieldResult:
    count = field.unary.shape[-1]
    if isinstance(field.pairwise, Potts):
        # Swaps of distinct labels do not interact, so a move pairs all: a with b if a + b = k.
        def pair_all(k: Array, labels: Array) -> tuple[Array, Array]:
            partner = (k - labels) % count
            return jnp.minimum(labels, partner), jnp.maximum(labels, partner)

        return _descend(field, start, schedule, pair_all, count)

    def pair_two(k: Array, labels: Array) -> tuple[Array, Array]:
        alpha, beta = match_batch_sharding(k, jnp.asarray(pairs, np.int32))[k]
        involved = (labels == alpha) | (labels == beta)
        return jnp.where(involved, alpha, labels), jnp.where(involved, beta, labels)

    pairs = np.transpose(np.triu_indices(count, min(count - 1, 1)))
    return _descend(field, start, schedule, pair_two, len(pairs))


class _State(NamedTuple):
    labels: Array
    cost: Array
    idle: Array  # moves since the labels changed
    status: Array


def _descend(
    field: Field, start: Array | None, schedule: TerminationOptions, offer: Offer, moves: int
) -> FieldResult:
    model, _ = lax.stop_gradient(field).model().centred()
    model, labels = model.by_label().with_adjacency().starting_from(start)

    def try_move(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        k, labels, idle = carry
        options = offer(k, labels)
        proposal = run_conditional(
            jnp.any(options[0] != options[1]), lambda: _choose(model, *options), labels
        )
        gains = model.gains(labels, proposal)
        return k + 1, jnp.where(gains, proposal, labels), jnp.where(gains, 0, idle + 1)

    def step(state: _State) -> _State:
        carry = jnp.zeros((), np.int32), state.labels, state.idle
        _, labels, idle = run_while_loop(lambda c: (c[0] < moves) & (c[2] < moves), try_move, carry)
        cost = model.soft_energy(labels)
        done = (idle >= moves) | (jnp.abs(state.cost - cost) < schedule.tol * jnp.abs(cost))
        return _State(labels, cost, idle, select_status((done, Status.CONVERGED), default=RUNNING))

    first = _State(labels, model.soft_energy(labels), jnp.zeros((), np.int32), model.status)
    state, trip = run_iterations(step, first, schedule)
    return conclude(field, state.labels, state.status, trip)


def _choose(model: Model, first: Array, second: Array) -> Array:
    """The labels of least energy, if each node takes its `first` or its `second` option."""
    corners: list[Any] = []
    for bundle in model.bundles:
        tails, heads = zip(bundle.ends(first), bundle.ends(second), strict=True)
        corners.append([model.pairwise.cost(bundle.weight, a, b) for a in tails for b in heads])
    excess = model.unary_at(second) - model.unary_at(first)
    flows, _ = network.build(excess, corners, model.bundles, model.pairwise)
    return jnp.where(minimum_cut(flows)[0], second, first)

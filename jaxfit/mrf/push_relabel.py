"""Maximum flow on an accelerator: push-relabel, with every node at work in every round.

Excess runs downhill towards nodes with a deficit. A node's height never passes its distance from
one, and is reset to that distance every few rounds.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.control_flow import run_fori_loop, run_while_loop
from jaxfit.mrf.network import Network

_CUT_OFF = np.int32(1 << 30)
_ROUNDS_A_RESET = 32


class _State(NamedTuple):
    network: Network
    height: Array
    rounds: Array


def minimum_cut(network: Network) -> tuple[Array, Array]:
    """The smallest sink side among the minimum cuts, and the number of rounds that it took."""

    def can_flow(state: _State) -> Array:
        return jnp.any((state.network.excess > 0) & (state.height < _CUT_OFF))

    def push_and_relabel(_: Array, state: _State) -> _State:
        network = _push(state.network, state.height)
        return _State(network, _above_neighbours(network, state.height), state.rounds + 1)

    def advance(state: _State) -> _State:
        state = run_fori_loop(_ROUNDS_A_RESET, push_and_relabel, state)
        return state._replace(height=_distances(state.network))

    state = run_while_loop(
        can_flow, advance, _State(network, _distances(network), jnp.zeros((), np.int32))
    )
    return state.height < _CUT_OFF, state.rounds


def _push(network: Network, height: Array) -> Network:
    excess, forward, backward = network.excess, [*network.forward], [*network.backward]
    for k, bundle in enumerate(network.bundles):
        heights = bundle.ends(height)
        for end, (along, against) in enumerate([(forward, backward), (backward, forward)]):
            downhill = (heights[end] > heights[1 - end]) & (heights[end] < _CUT_OFF)
            amount = jnp.minimum(bundle.ends(excess)[end], along[k])
            amount = jnp.where(bundle.one_each(end, downhill & (amount > 0)), amount, 0)
            along[k], against[k] = along[k] - amount, against[k] + amount
            # What leaves is taken off first, so that a node that gives everything holds exactly 0.
            none = jnp.zeros_like(amount)
            excess -= bundle.total(*((amount, none), (none, amount))[end])
            excess += bundle.total(*((none, amount), (amount, none))[end])
    return Network(excess, forward, backward, network.bundles)


def _above_neighbours(network: Network, height: Array) -> Array:
    """0 at a deficit, and elsewhere one more than the lowest neighbour that a node can reach."""
    lowest = jnp.full_like(height, _CUT_OFF)
    for bundle, forward, backward in zip(network.bundles, *network[1:3], strict=True):
        tail, head = bundle.ends(height)
        seen = jnp.where(forward > 0, head, _CUT_OFF), jnp.where(backward > 0, tail, _CUT_OFF)
        lowest = jnp.minimum(lowest, bundle.least(*seen, _CUT_OFF))
    return jnp.where(network.excess < 0, 0, jnp.minimum(lowest + 1, _CUT_OFF))


def _distances(network: Network) -> Array:
    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        height = _above_neighbours(network, state[0])
        return height, jnp.any(height != state[0])

    start = jnp.where(network.excess < 0, 0, _CUT_OFF)
    return run_while_loop(lambda state: state[1], spread, (start, jnp.any(start == 0)))[0]

"""A binary field as a flow network."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.cpu.packed_state import PackedState, StateWrite, update_rows_in_place
from jaxfit._backend.fusion import run_sequential_kernel, run_unfused_call
from jaxfit._backend.indexing import get_element
from jaxfit.mrf.edges import Bundle, Listed, Shifted, add_up
from jaxfit.mrf.pairwise import HUGE, Pairwise, Table, is_huge, lesser

# An edge's costs for the choices (0, 0), (0, 1), (1, 0) and (1, 1) at its tail and head.
Corners = tuple[Array, Array, Array, Array]


class Network(NamedTuple):
    """Choosing 1 costs a node its `excess`, and an edge costs its capacity from its 0 to its 1.

    So the source feeds nodes of positive excess, and the sink's side of a minimum cut chooses 1.
    """

    excess: Array
    forward: list[Array]  # capacities from tail to head, by bundle
    backward: list[Array]
    bundles: tuple[Bundle, ...]


def build(
    excess: Array, corners: list[Corners], bundles: tuple[Bundle, ...], pairwise: Pairwise
) -> tuple[Network, Array]:
    """The network of a binary field, and whether it is exact because every edge is submodular.

    An edge that is not has its cost raised where its ends choose differently.
    """

    def split(costs: Corners) -> tuple[Array, ...]:
        (c00, c01, c10, c11), at_tail, at_head = (
            _without_forced_choices(costs) if isinstance(pairwise, Table) else (costs, 0, 0)
        )
        # Any share from `low` to `high` may go to the tail. The smallest cancels the least.
        low, high = c11 - c01, c10 - c00
        tail = lesser(-lesser(-low, 0), high)
        submodular = low - _rounding(c00, c01, c10, c11) <= high
        head = c11 - c00 - tail
        return at_tail + tail, at_head + head, -lesser(low - tail, 0), high - tail, submodular

    tails, heads, forward, backward, submodular = zip(*map(split, corners), strict=True)

    def with_shares(excess: Array, tails: Any, heads: Any) -> Array:
        shares = zip(bundles, tails, heads, strict=True)
        return add_up((bundle.total(tail, head) for bundle, tail, head in shares), excess)

    excess = run_unfused_call(with_shares, excess, tails, heads)
    exact = functools.reduce(jnp.logical_and, map(jnp.all, submodular))
    return Network(excess, [*forward], [*backward], bundles), exact


def _rounding(*costs: Array) -> Array | int:
    if costs[0].dtype.kind != "f":
        return 0
    return 2 * np.finfo(costs[0].dtype).eps * sum(map(jnp.abs, costs))


def _without_forced_choices(costs: Corners) -> tuple[Corners, Array | int, Array | int]:
    """Move constraints that bind one end alone to that node, since `HUGE` - `HUGE` is no cost."""
    if costs[0].dtype.kind != "f":
        return costs, 0, 0
    forced = []
    for _end in range(2):
        c00, c01, c10, c11 = costs
        never0, never1 = is_huge(c00) & is_huge(c01), is_huge(c10) & is_huge(c11)
        c00, c01 = jnp.where(never0, c10, c00), jnp.where(never0, c11, c01)
        c10, c11 = jnp.where(never1, c00, c10), jnp.where(never1, c01, c11)
        forced.append(HUGE * (never1.astype(c00.dtype) - never0.astype(c00.dtype)))
        costs = c00, c10, c01, c11  # now from the other end
    return costs, forced[0], forced[1]


def cancel_along_lines(network: Network) -> Network:
    """Send the most flow that each row of a grid can carry alone, then each column.

    All lines go at once, and leave the search for paths about a third of its work.
    """
    if isinstance(network.bundles[0], Listed):
        return _cancel_along_list(network)
    excess, forward, backward = network.excess, [*network.forward], [*network.backward]
    for k, bundle in reversed(list(enumerate(network.bundles))):
        if not isinstance(bundle, Shifted) or np.count_nonzero(bundle.offset) > 1:
            continue
        axis = bundle.offset.index(1)
        if not forward[k].size:
            continue
        lines = _swap_axes((excess, forward[k], backward[k]), axis)
        excess, flow = _swap_axes(_line_flows(*lines), axis)
        forward[k], backward[k] = forward[k] - flow, backward[k] + flow
    return Network(excess, forward, backward, network.bundles)


def _cancel_along_list(network: Network) -> Network:
    """The same for listed edges: offers move along each in turn, and return in reverse order."""
    [bundle], [forward], [backward] = network.bundles, network.forward, network.backward
    assert isinstance(bundle, Listed)
    # A flow of `HUGE` would round the finite costs away.
    tables = bundle.tails, bundle.heads, *(jnp.where(is_huge(c), 0, c) for c in (forward, backward))

    def visit(is_return: bool, m: PackedState) -> dict[str, Any]:
        edge = m.edge - is_return
        tail, head, most, least = (get_element(table, edge) for table in tables)
        if is_return:
            flow = _accepted(m.flow[edge] - m.excess[head], m.flow[edge])
            change = flow - m.flow[edge]
        else:
            flow = change = lesser(-lesser(-m.excess[tail], least), most)
        return {
            "excess": [
                StateWrite(tail, m.excess[tail] - change),
                StateWrite(head, m.excess[head] + change),
            ],
            "flow": [StateWrite(edge, flow)],
            "edge": edge + (not is_return),
        }

    def there_and_back(m: PackedState) -> PackedState:
        m = run_while_loop(
            lambda m: m.edge < len(forward),
            lambda m: m.apply_writes(functools.partial(visit, False)),
            m,
        )
        return run_while_loop(
            lambda m: m.edge > 0, lambda m: m.apply_writes(functools.partial(visit, True)), m
        )

    memory = PackedState.from_arrays(
        edge=np.int32(0), excess=network.excess, flow=jnp.zeros_like(forward)
    )
    flow = run_sequential_kernel(there_and_back, memory).flow[:]
    excess = network.excess + bundle.total(-flow, flow)
    return Network(excess, [forward - flow], [backward + flow], network.bundles)


def _swap_axes(arrays: tuple[Array, ...], axis: int) -> tuple[Array, ...]:
    if axis == 0:
        return arrays
    return run_unfused_call(
        lambda parts: tuple(jnp.swapaxes(part, 0, axis) for part in parts), arrays
    )


def _line_flows(excess: Array, forward: Array, backward: Array) -> tuple[Array, Array]:
    """The excess left by a maximum flow along the first axis, and the flow on each edge."""
    edges = len(forward)

    def offer(k: Array, flows: Array) -> list[tuple[Array, Array]]:
        """All that node k holds or lacks moves on, as far as the edge allows."""
        return [(k + 1, jnp.clip(flows[k] + excess[k], -backward[k], forward[k]))]

    def accept(k: Array, flows: Array) -> list[tuple[Array, Array]]:
        """On the way back, a node keeps only as much of the offer as it can use."""
        k = edges - k
        return [(k, _accepted(flows[k + 1] - excess[k], flows[k]))]

    # Row k is what arrives at node k.
    flows = jnp.zeros_like(excess, shape=(edges + 2, *excess.shape[1:]))
    flows = run_sequential_kernel(
        lambda f: update_rows_in_place(edges, accept, update_rows_in_place(edges, offer, f)), flows
    )
    return flows[:-1] - (flows[1:] - excess), flows[1:-1]


def _accepted(wanted: Array, offered: Array) -> Array:
    return jnp.clip(wanted, jnp.minimum(offered, 0), jnp.maximum(offered, 0))

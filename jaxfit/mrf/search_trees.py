"""Maximum flow on a CPU: incremental breadth-first search (Goldberg and others, 2011).

One tree grows from the nodes that the source feeds and one from those that feed the sink, a level
at a time. Where they touch, flow is sent from root to root. Nodes whose link to their parent fills
up are orphans, and move to the nearest level that can still reach them, or leave the tree. Paths
are always shortest ones, so the time is polynomial whatever the capacities.

The state is a `PackedState`, and each function of one plans a step:

    level[node]     twice the depth, negative in the sink's tree and 0 outside both; +1 if queued
    parent[node]    the port of the link to the parent, counted from 1; ROOT; or ~port in an orphan
    terminal[node]  what the source can still give a root, or the sink take from it
    capacity[arc]   what the arc can still carry
    queue, orphans  rings of nodes to scan, and to adopt

Node 0 is padding, and stands for none.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.cpu.packed_state import PackedState, StateWrite
from jaxfit._backend.fusion import run_sequential_kernel, run_unfused_call
from jaxfit.mrf.edges import Listed, Shifted
from jaxfit.mrf.network import Network, cancel_along_lines
from jaxfit.mrf.pairwise import lesser

ROOT = 0
_NOWHERE = 1 << 29
# A step looks at all of a node's ports if it has this few, and otherwise at `_WINDOW` of them.
_FEW_PORTS, _WINDOW = 8, 4
_SCALARS = "front back depth level_end scanned probed bridge port x y paths first last best"

Changes = dict[str, Any]


class _Link(NamedTuple):
    """One port of a node: the neighbour, the arcs to and from it, and its port that leads back."""

    other: Array
    out: Array
    into: Array
    back_port: Any


class _GridPorts(NamedTuple):
    """A grid's links follow from strides. Those that wrap around a border have no capacity."""

    strides: tuple[int, ...]
    nodes: int

    @property
    def at_once(self) -> int | None:
        return len(self.strides) if len(self.strides) <= _FEW_PORTS else None

    def degree(self, _m: PackedState, _node: Array) -> Any:
        return len(self.strides)

    def link(self, m: PackedState, node: Array, port: Any) -> _Link:
        other = node + (self.strides[port] if isinstance(port, int) else m.strides[port])
        return _Link(other, port * self.nodes + node, (port ^ 1) * self.nodes + other, port ^ 1)


class _ListedPorts(NamedTuple):
    at_once: None = None

    def degree(self, m: PackedState, node: Array) -> Any:
        return m.start[node + 1] - m.start[node]

    def link(self, m: PackedState, node: Array, port: Any) -> _Link:
        arc = m.start[node] + port
        other, twin = m.head[arc], m.twin[arc]
        return _Link(other, arc, twin, twin - m.start[other])


_Ports = _GridPorts | _ListedPorts


def minimum_cut(network: Network) -> tuple[Array, Array]:
    """The smallest sink side among the minimum cuts, and the number of paths that it took."""
    network = run_unfused_call(cancel_along_lines, network)
    shape, size = network.excess.shape, network.excess.size
    listed = isinstance(network.bundles[0], Listed)
    ports, margin, arcs = (_lay_out_list if listed else _lay_out_grid)(network)
    level, terminal = run_unfused_call(_roots, network)
    ring = jnp.zeros(1 << (size + 1).bit_length(), np.int32)
    memory = PackedState.from_arrays(
        **dict.fromkeys(_SCALARS.split(), np.int32(0)),
        flow=np.zeros((), terminal.dtype),
        level=_padded([level], margin),
        terminal=_padded([terminal], margin),
        **arcs,
        parent=jnp.full(size + 2 * margin, ROOT, np.int32),
        queue=ring,
        orphans=ring,
    )
    memory = run_sequential_kernel(functools.partial(_run, ports), memory)
    return (memory.level[margin : margin + size] < 0).reshape(shape), memory.paths


def _roots(network: Network) -> tuple[Array, Array]:
    """Each node's first level and its terminal. Only roots that can reach out are queued."""
    side = jnp.sign(network.excess).astype(np.int32)
    queued = jnp.zeros_like(side)
    for bundle, forward, backward in zip(network.bundles, *network[1:3], strict=True):
        tail, head = bundle.ends(side)
        wake = (jnp.where(tail > head, forward, backward) > 0) & (tail != head)
        queued += bundle.total(*[wake.astype(np.int32)] * 2)
    return 2 * side + ((queued > 0) & (side != 0)), jnp.abs(network.excess)


def _padded(planes: list[Array], margin: int) -> list[Array]:
    border = jnp.zeros(margin, planes[0].dtype)
    return [piece for plane in planes for piece in (border, plane, border)]


def _lay_out_grid(network: Network) -> tuple[_Ports, int, dict[str, Any]]:
    def by_node(network: Network) -> list[Array]:
        pairs = zip(network.bundles, *network[1:3], strict=True)
        return [b.onto(end, both[end]) for b, *both in pairs for end in (0, 1)]  # type: ignore[union-attr]

    shape, strides = network.excess.shape, []
    for bundle in network.bundles:
        assert isinstance(bundle, Shifted)
        stride = sum(step * math.prod(shape[k + 1 :]) for k, step in enumerate(bundle.offset))
        strides += [stride, -stride]
    margin = max(strides) + 1
    ports = _GridPorts(tuple(strides), math.prod(shape) + 2 * margin)
    capacity = _padded(run_unfused_call(by_node, network), margin)
    return ports, margin, {"strides": np.array(strides, np.int32), "capacity": capacity}


def _lay_out_list(network: Network) -> tuple[_Ports, int, dict[str, Any]]:
    [bundle] = network.bundles
    assert isinstance(bundle, Listed)
    assert bundle.adjacency is not None
    first, slot, arc = bundle.adjacency
    arcs = {
        "start": jnp.pad(first, (1, 0)),
        "head": jnp.r_[bundle.heads, bundle.tails][arc] + 1,
        "twin": jnp.roll(slot, len(bundle.heads))[arc],
        "capacity": jnp.r_[network.forward[0], network.backward[0]][arc],
    }
    return _ListedPorts(), 1, arcs


def _run(ports: _Ports, memory: PackedState) -> PackedState:
    def step(
        plan: Callable[[_Ports, PackedState], Changes],
    ) -> Callable[[PackedState], PackedState]:
        return lambda m: m.apply_writes(functools.partial(plan, ports))

    def augment(m: PackedState) -> PackedState:
        m = run_while_loop(lambda m: m.x > 0, step(_find_bottleneck), step(_start_path)(m))
        m = run_while_loop(lambda m: m.x > 0, step(_push), step(_cross_bridge)(m))
        return run_while_loop(lambda m: m.first != m.last, adopt, m)

    def adopt(m: PackedState) -> PackedState:
        return run_while_loop(lambda m: m.y > 0, step(_orphan_children), step(_adopt)(m))

    def search_and_augment(m: PackedState) -> PackedState:
        m = run_while_loop(lambda m: (m.bridge == 0) & (m.front != m.back), step(_scan), m)
        return run_while_loop(lambda m: m.bridge > 0, augment, m)

    memory = run_while_loop(lambda m: m.x < len(m.level), step(_enqueue_root), memory)
    return run_while_loop(lambda m: m.front != m.back, search_and_augment, memory)


def _window(
    ports: _Ports, m: PackedState, node: Array, seen: Array, start: Any = 0
) -> tuple[list[tuple[Any, Any, _Link]], Any]:
    """A few ports after the `seen` from `start`, as (port, exists, link); and if more follow."""
    if ports.at_once:
        return [(k, True, ports.link(m, node, k)) for k in range(ports.at_once)], np.False_
    degree, found = ports.degree(m, node), []
    for k in range(_WINDOW):
        port = start + seen + k
        port = jnp.where(port >= degree, port - degree, port)
        found.append((port, seen + k < degree, ports.link(m, node, port)))
    return found, seen + _WINDOW < degree


def _between_windows(ports: _Ports, **changes: Array) -> Changes:
    """Changes that only matter if a node takes several steps."""
    return {} if ports.at_once else changes


def _in_ring(m: PackedState, position: Array) -> Array:
    return position & (len(m.queue) - 1)


def _enqueue_root(_ports: _Ports, m: PackedState) -> Changes:
    return {"queue": [StateWrite(m.back, m.x)], "back": m.back + (m.level[m.x] & 1), "x": m.x + 1}


def _scan(ports: _Ports, m: PackedState) -> Changes:
    """The queue's first node adopts its free neighbours, and stays first while it has a bridge."""
    node = m.queue[_in_ring(m, m.front)]
    level, fresh_level = m.level[node] >> 1, m.front == m.level_end
    side, depth = jnp.sign(level), m.depth + fresh_level
    postponed = jnp.abs(level) > depth  # it was moved down while it waited
    window, more = _window(ports, m, node, m.scanned)
    levels: list[StateWrite] = []
    parents, queue, back = [], [], m.back
    bridge = port = jnp.zeros_like(node)
    for own_port, exists, link in window:
        open_ = exists & (m.capacity[jnp.where(side > 0, link.out, link.into)] > 0)
        open_ &= (side != 0) & ~postponed
        theirs = m.level[link.other]
        touches = open_ & ((theirs >> 1) * side < 0)
        bridge = jnp.where(touches, jnp.where(side > 0, node, link.other), bridge)
        port = jnp.where(touches, jnp.where(side > 0, own_port, link.back_port), port)
        joins = open_ & (theirs >> 1 == 0)
        for earlier in () if ports.at_once else levels:  # a list may hold an edge twice
            joins &= ~earlier.enabled | (earlier.index != link.other)
        levels.append(StateWrite(link.other, 2 * (level + side) + 1, joins))
        parents.append(StateWrite(link.other, link.back_port + 1, joins))
        queue.append(StateWrite(_in_ring(m, back), link.other))
        back += joins & (theirs == 0)
    done = (bridge == 0) & (~more | postponed | (side == 0))
    scanned = jnp.where(done, 0, m.scanned + _WINDOW * (bridge == 0))
    return {
        "level": [*levels, StateWrite(node, 2 * level + (postponed | ~done))],
        "parent": parents,
        "queue": [*queue, StateWrite(_in_ring(m, back), node)],
        "back": back + postponed,
        "front": m.front + done,
        "depth": depth,
        "level_end": jnp.where(fresh_level, m.back, m.level_end),
        "bridge": bridge,
        "port": port,
        **_between_windows(ports, scanned=scanned),
    }


def _start_path(ports: _Ports, m: PackedState) -> Changes:
    link = ports.link(m, m.bridge, m.port)
    return {"x": m.bridge, "y": link.other, "flow": m.capacity[link.out], "paths": m.paths + 1}


def _uplink(ports: _Ports, m: PackedState, node: Array) -> tuple[Array, _Link]:
    """Whether `node` is a root, and otherwise the link to its parent."""
    parent = m.parent[node]
    return parent == ROOT, ports.link(m, node, jnp.maximum(parent - 1, 0))


def _find_bottleneck(ports: _Ports, m: PackedState) -> Changes:
    """Move x towards the source and y towards the sink, keeping the least capacity on the way."""
    (x_is_root, x_up), (y_is_root, y_up) = _uplink(ports, m, m.x), _uplink(ports, m, m.y)
    supply = jnp.where(x_is_root, m.terminal[m.x], m.capacity[x_up.into])
    demand = jnp.where(y_is_root, m.terminal[m.y], m.capacity[y_up.out])
    return {
        "x": jnp.where(x_is_root, jnp.where(y_is_root, 0, m.x), x_up.other),
        "y": jnp.where(y_is_root, m.y, y_up.other),
        "flow": lesser(m.flow, lesser(supply, demand)),
    }


def _carry(m: PackedState, arc: Array, twin: Array, wanted: Any = True) -> list[StateWrite]:
    return [
        StateWrite(arc, m.capacity[arc] - m.flow, wanted),
        StateWrite(twin, m.capacity[twin] + m.flow, wanted),
    ]


def _cross_bridge(ports: _Ports, m: PackedState) -> Changes:
    link = ports.link(m, m.bridge, m.port)
    capacity = _carry(m, link.out, link.into)
    return {"capacity": capacity, "x": m.bridge, "y": link.other, "bridge": 0}


def _push(ports: _Ports, m: PackedState) -> Changes:
    """Send the flow along x's link to its parent. Past the source's root, go on from y."""
    is_root, up = _uplink(ports, m, m.x)
    from_source = m.y > 0
    arc, twin = jnp.where(from_source, up.into, up.out), jnp.where(from_source, up.out, up.into)
    full = jnp.where(is_root, m.terminal[m.x], m.capacity[arc]) <= m.flow
    return {
        "capacity": _carry(m, arc, twin, ~is_root),
        "terminal": [StateWrite(m.x, m.terminal[m.x] - m.flow, is_root)],
        "parent": [StateWrite(m.x, ~m.parent[m.x], full)],
        "orphans": [StateWrite(_in_ring(m, m.first - 1), m.x)],  # those nearest a root go first
        "first": m.first - full,
        "x": jnp.where(is_root, m.y, up.other),
        "y": jnp.where(is_root, 0, m.y),
    }


def _adopt(ports: _Ports, m: PackedState) -> Changes:
    """Give the first orphan the shallowest parent that it can have. If it moves, y names it."""
    node = m.orphans[_in_ring(m, m.first)]
    level, queued = m.level[node] >> 1, m.level[node] & 1
    side = jnp.sign(level)
    # Starting from the old parent spares a hub from going over the same full links each time.
    window, more = _window(ports, m, node, m.probed, jnp.maximum(~m.parent[node] - 1, 0))
    best: Any = _NOWHERE if ports.at_once else jnp.where(m.probed > 0, m.best, _NOWHERE)
    best_port: Any = 0 if ports.at_once else m.port
    for port, exists, link in window:
        theirs = (m.level[link.other] >> 1) * side
        open_ = exists & (m.capacity[jnp.where(side > 0, link.into, link.out)] > 0)
        better = open_ & (theirs > 0) & (theirs < best)
        best, best_port = jnp.where(better, theirs, best), jnp.where(better, port, best_port)
    moves = best >= jnp.abs(level)
    done = ~(more & moves)
    depth = jnp.where(best > m.depth, 0, best + 1)  # or else a node still to be scanned takes it
    waits = depth > m.depth
    probed = jnp.where(done, 0, m.probed + _WINDOW)
    return {
        "level": [StateWrite(node, 2 * depth * side + (queued | waits), done)],
        "parent": [StateWrite(node, best_port + 1, done)],
        "queue": [StateWrite(_in_ring(m, m.back), node)],
        "back": m.back + (done & waits & (queued == 0)),
        "first": m.first + done,
        "y": jnp.where(done & moves, node, 0),
        **_between_windows(ports, probed=probed, best=best, port=best_port),
    }


def _orphan_children(ports: _Ports, m: PackedState) -> Changes:
    window, more = _window(ports, m, m.y, m.probed)
    parents, orphans, last = [], [], m.last
    for _, exists, link in window:
        parent = m.parent[link.other]
        is_child = exists & (m.level[link.other] >> 1 != 0) & (parent == link.back_port + 1)
        parents.append(StateWrite(link.other, ~parent, is_child))
        orphans.append(StateWrite(_in_ring(m, last), link.other))
        last += is_child
    return {
        "parent": parents,
        "orphans": orphans,
        "last": last,
        "y": jnp.where(more, m.y, 0),
        **_between_windows(ports, probed=jnp.where(more, m.probed + _WINDOW, 0)),
    }

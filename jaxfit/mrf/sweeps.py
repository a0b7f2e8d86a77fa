"""The two passes of TRW-S over a field, in the order of its nodes and back.

An edge holds one message, for the end that the next pass reaches first. A node adds up its
messages into a belief, and replaces those from the nodes ahead with its own. On the way back the
minima of what it sends and keeps add up to a lower bound. On the way forward it also takes the best
label given those already taken.
"""

import functools
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop, select_tree
from jaxfit._backend.cpu.packed_state import update_rows_in_place
from jaxfit._backend.fusion import run_sequential_kernel, run_unfused_call
from jaxfit._backend.grouping import group_by_owner
from jaxfit.mrf.edges import Listed, Shifted, add_up
from jaxfit.mrf.model import Model
from jaxfit.mrf.pairwise import (
    Pairwise,
    cheapest,
    excluding,
    label_range,
    lowest,
    normalised,
)


class Passes(NamedTuple):
    """The outcome of a pass back and a pass forward."""

    messages: Any
    labels: Array
    bound: Array  # terms whose sum is a lower bound


def _send(
    pairwise: Pairwise, belief: Array, share: Array, message: Array, weight: Array
) -> tuple[Array, Array]:
    """The reply to `message`, and what the edge adds to the bound."""
    reply, least = pairwise.least(excluding(belief, message, share), weight)
    return jnp.where(weight != 0, normalised(reply, least), 0), jnp.where(weight != 0, least, 0)


def _shares(earlier: Array, later: Array) -> tuple[Array, Array]:
    """The part of its belief that a node gives each edge, and the part it keeps on the way back."""
    chains = jnp.maximum(jnp.maximum(earlier, later), 1)
    return 1 / chains, (chains - earlier) / chains


class Wavefront:
    """Passes over a grid, a diagonal at a time: its nodes are not neighbours, so they go at once.

    A lane is a line of nodes along the last axis, and starts later than the lanes that it follows.
    Arrays are indexed [time modulo the lane's length, label, lane], and an edge is at its tail.
    """

    def __init__(self, model: Model, block: int | None) -> None:
        """A step takes at most `block` lanes."""
        bundles = [b for b in model.bundles if isinstance(b, Shifted)]
        *across, self.length = self.shape = model.unary.shape[:-1]
        diagonals = len(bundles) > len(self.shape)
        delays = [2 ** (len(across) - k) if diagonals else 1 for k in range(len(across))]
        strides = [math.prod(across[k + 1 :]) for k in range(len(across))]
        self.skew = np.dot(delays, np.indices(across).reshape(len(across), math.prod(across)))
        self.skew = self.skew.astype(np.int32)
        # For each bundle, the time and the lanes from an edge's tail to its head.
        self.leaps = [
            (int(np.dot([*delays, 1], b.offset)), int(np.dot([*strides, 0], b.offset)))
            for b in bundles
        ]
        self.margin = max(abs(lanes) for _, lanes in self.leaps)
        self.block = min(block or len(self.skew), len(self.skew))
        self.pairwise, self.count = model.pairwise, model.count
        live = [(b.weight != 0).astype(model.unary.dtype) for b in bundles]
        degrees = (sum(map(Shifted.onto, bundles, [end] * len(live), live)) for end in (1, 0))
        self.unary = self._skewed(model.unary)
        self.weights = self._skewed(jnp.stack([b.onto(0, b.weight) for b in bundles], -1))
        self.shares = self._skewed(jnp.stack(_shares(*degrees), -1))  # type: ignore[arg-type]

    def start(self) -> list[Array]:
        return [jnp.zeros_like(self.unary) for _ in self.leaps]

    def run(self, messages: list[Array]) -> Passes:
        blocks = self._blocks()

        def sweep(forward: bool, state: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            order = blocks if forward else blocks[::-1]
            visit = lambda k, state: self._visit(jnp.asarray(order)[k], *state, forward=forward)  # noqa: E731
            return run_sequential_kernel(
                functools.partial(run_fori_loop, len(blocks), visit), state
            )

        notes = jnp.zeros_like(self.unary[:, :1])
        messages, bound = sweep(False, (messages, notes))
        messages, labels = sweep(True, (messages, notes.astype(np.int32)))
        rows = (np.arange(self.length) + jnp.asarray(self.skew)[:, None]) % self.length
        labels = labels[rows, 0, self.margin + np.arange(len(self.skew))[:, None]]
        return Passes(messages, labels.reshape(self.shape), bound)

    def _skewed(self, planes: Array) -> Array:
        lanes = planes.reshape(len(self.skew), self.length, -1)
        places = (np.arange(self.length)[:, None] - jnp.asarray(self.skew)) % self.length
        rolled = run_unfused_call(lambda x, at: x[np.arange(len(x)), at], lanes, places)
        turned = run_unfused_call(lambda x: jnp.swapaxes(x, 1, 2), rolled)
        return jnp.pad(turned, [(0, 0), (0, 0), (self.margin, self.margin)])

    def _blocks(self) -> np.ndarray:
        """Rows of (time, first lane read, first lane changed), in order."""
        rows = []
        for time in range(self.length + self.skew.max()):
            [lanes] = np.nonzero((self.skew <= time) & (time < self.skew + self.length))
            for first in range(lanes[0], lanes[-1] + 1, self.block) if len(lanes) else ():
                start = min(first, len(self.skew) - self.block)
                rows.append((time, start, first))
        return np.array(rows, np.int32)

    def _visit(
        self, block: Array, messages: list[Array], notes: Array, *, forward: bool
    ) -> tuple[list[Array], Array]:
        """Update a block of nodes, whose notes are labels going forward and the bound back."""
        replies, note = run_unfused_call(
            functools.partial(self._plan, forward), block, messages, notes
        )
        messages = [
            lax.dynamic_update_slice(
                array, reply[None], self._at(block, (0, 0) if forward else leap)
            )
            for array, reply, leap in zip(messages, replies, self.leaps, strict=True)
        ]
        return messages, lax.dynamic_update_slice(notes, note[None, None], self._at(block))

    def _at(self, block: Array, back: tuple[int, int] = (0, 0)) -> list[Any]:
        row, lane = (block[0] - back[0]) % self.length, block[1] + self.margin - back[1]
        return [row.astype(np.uint32), np.uint32(0), lane.astype(np.uint32)]

    def _plan(
        self, forward: bool, block: Array, messages: list[Array], notes: Array
    ) -> tuple[list[Array], Array]:
        def read(array: Array, back: tuple[int, int] = (0, 0)) -> Array:
            return lax.dynamic_slice(array, self._at(block, back), (1, array.shape[1], self.block))[
                0
            ]

        def look_around() -> tuple[Any, ...]:
            time, start, first = block
            place = time - lax.dynamic_slice_in_dim(jnp.asarray(self.skew), start, self.block)
            due = (
                (place >= 0)
                & (place < self.length)
                & (start + lax.iota(np.int32, self.block) >= first)
            )
            later = [(read(m), read(self.weights)[k]) for k, m in enumerate(messages)]
            earlier = [
                (read(m, leap), read(self.weights, leap)[k])
                for k, (m, leap) in enumerate(zip(messages, self.leaps, strict=True))
            ]
            before = [read(notes, leap)[0] for leap in self.leaps]
            return due, read(self.unary), read(self.shares), later, earlier, before

        due, unary, (share, kept), later, earlier, before = run_unfused_call(look_around)
        undecided = add_up((message for message, _ in later), unary)
        belief = add_up((message for message, _ in earlier), undecided)
        pairwise, ahead = (self.pairwise, later) if forward else (self.pairwise.reversed(), earlier)
        sent = [_send(pairwise, belief, share, *edge) for edge in ahead]
        if forward:
            own, weights = label_range(self.count, 2), (weight for _, weight in earlier)
            decided = (
                pairwise.cost(w, label, own) for w, label in zip(weights, before, strict=True)
            )
            note = cheapest(add_up(decided, undecided))
        else:
            note = add_up((least for _, least in sent), kept * lowest(belief))
        replies = [jnp.where(due, new, old) for (new, _), (old, _) in zip(sent, ahead, strict=True)]
        return replies, jnp.where(due, note, read(notes)[0])


class EdgeByEdge:
    """Passes over a graph, with the edges in the order of their earlier node.

    A pass works on one array, with a row for each node's belief and then for each edge's message.
    """

    def __init__(self, model: Model) -> None:
        [bundle] = model.bundles
        assert isinstance(bundle, Listed)
        tails, heads, live = bundle.tails, bundle.heads, bundle.weight != 0
        first, _, order = group_by_owner(
            jnp.where(live, jnp.minimum(tails, heads), bundle.count), bundle.count
        )
        tails, heads, self.weight = tails[order], heads[order], bundle.weight[order]
        self.ends = jnp.minimum(tails, heads), jnp.maximum(tails, heads)
        self.flipped, self.edges = tails > heads, first[-1]
        self.unary, self.pairwise = model.unary, model.pairwise
        none, live = jnp.zeros_like(model.unary[:, 0]), (self.weight != 0).astype(model.unary.dtype)
        self.share, self.kept = _shares(*(none.at[end].add(live) for end in self.ends[::-1]))

    def start(self) -> Array:
        return jnp.zeros_like(self.unary, shape=(len(self.weight), self.unary.shape[1]))

    def run(self, messages: Array) -> Passes:
        beliefs, messages, least = self._pass(messages, forward=False)
        bound = jnp.r_[self.kept * lowest(beliefs.T), least]
        labels = self._decide(self.unary.at[self.ends[0]].add(messages))
        return Passes(self._pass(messages, forward=True)[1], labels, bound)

    def _seen_from(self, edge: Array, forward: bool) -> Pairwise:
        if (other := self.pairwise.reversed()) is self.pairwise:
            return other
        return select_tree(self.flipped[edge] == forward, other, self.pairwise)

    def _pass(self, messages: Array, forward: bool) -> tuple[Array, Array, Array]:
        """The beliefs, the new messages, and what each edge adds to the bound."""
        senders, receivers = self.ends if forward else self.ends[::-1]
        nodes = len(self.unary)

        def send(k: Array, rows: Array) -> list[tuple[Array, Array]]:
            edge = k if forward else self.edges - 1 - k
            sender, receiver = senders[edge], receivers[edge]
            belief, message = rows[sender, :-1], rows[nodes + edge, :-1]
            pairwise = self._seen_from(edge, forward)
            reply, least = _send(pairwise, belief, self.share[sender], message, self.weight[edge])
            row = jnp.append(reply, least)
            return [(nodes + edge, row), (receiver, rows[receiver] + row)]

        rows = jnp.concatenate([self.unary.at[senders].add(messages), messages])
        rows = run_sequential_kernel(
            lambda r: update_rows_in_place(self.edges, send, r), jnp.pad(rows, [(0, 0), (0, 1)])
        )
        return rows[:nodes, :-1], rows[nodes:, :-1], rows[nodes:, -1]

    def _decide(self, beliefs: Array) -> Array:
        """Labels in node order, from the beliefs in what lies ahead of each node."""
        earlier, later = self.ends

        def pass_on(edge: Array, rows: Array) -> list[tuple[Array, Array]]:
            label, own = cheapest(rows[earlier[edge]]), label_range(rows.shape[1], 1)
            cost = self._seen_from(edge, True).cost(self.weight[edge], label, own)
            return [(later[edge], rows[later[edge]] + cost)]

        return cheapest(
            run_sequential_kernel(lambda r: update_rows_in_place(self.edges, pass_on, r), beliefs).T
        )

"""The points that vote, in chunks, so that the work follows their number and none is dropped."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional, run_fori_loop, run_while_loop
from jaxfit._backend.fusion import run_sequential_kernel
from jaxfit._backend.indexing import scatter_rows
from jaxfit._backend.tuning import CPU_TUNING, get_tuning
from jaxfit.voting.bitmaps import Listing
from jaxfit.voting.kernels import apart

Carry = TypeVar("Carry")

# A chunk of a small image has one point for this many pixels, or most would be padding.
_PIXELS_A_POINT, _LEAST_CHUNK = 32, 256
# Room for every pixel would be most of the memory, and take as long to clear as the votes take.
# Past this many, one pixel in so many has room, and further points are listed again at each pass.
_ALWAYS_KEPT, _PIXELS_A_PLACE = 1 << 16, 6


class Chunk(NamedTuple):
    """Points, with their unit normals if they have any. Padding has weight zero."""

    x: Array
    y: Array
    weight: Array
    nx: Any = None
    ny: Any = None


class Voters(NamedTuple):
    """Chunks as one array (chunk, field, point), of which the first `used` are filled in.

    `overflow(k)` makes the chunks that there is no room for.
    """

    chunks: Array
    used: Any
    overflow: Callable[[Array], Array] | None = None

    @classmethod
    def every(cls, points: Chunk) -> "Voters":
        """All of `points`. Sums over these differentiate in reverse."""
        fields, size = _stacked(points), min(get_tuning().vote_chunk_points, points.x.size)
        fields = jnp.pad(fields, ((0, 0), (0, -points.x.size % size)))
        chunks = jnp.swapaxes(fields.reshape(len(fields), -1, size), 0, 1)
        return cls(chunks, len(chunks))

    @classmethod
    def listed(
        cls, words: Array, describe: Callable[[Array, Array], Chunk], *, keep_all: bool = False
    ) -> "Voters":
        """The set pixels of a packed map, each as `describe(x, y)`."""
        listing, room = Listing.of(words), 32 * words.size
        # Random sampling needs `keep_all`, and its random stream depends on the chunk size.
        max_size = (CPU_TUNING if keep_all else get_tuning()).vote_chunk_points
        size = min(max_size, room, max(room // _PIXELS_A_POINT // 32 * 32, _LEAST_CHUNK))

        def chunk(k: Array) -> Array:
            ranks = k * size + lax.iota(np.int32, size)
            points = apart(describe, *listing.pixels(ranks))
            return _stacked(
                points._replace(weight=jnp.where(ranks < listing.count, points.weight, 0))
            )

        def made(k: Array) -> Array:
            return run_sequential_kernel(chunk, k)

        def store(k: Array, chunks: Array) -> Array:
            return lax.dynamic_update_index_in_dim(chunks, made(k), k, 0)

        fields = jax.tree.leaves(jax.eval_shape(describe, *[lax.iota(np.int32, size)] * 2))
        kept = room if keep_all else min(room, max(_ALWAYS_KEPT, room // _PIXELS_A_PLACE))
        empty = jnp.zeros((-(-kept // size), len(fields), size), fields[0].dtype)
        used = (listing.count + size - 1) // size
        chunks = count_up(jnp.minimum(used, len(empty)), store, empty)
        return cls(chunks, used, None if kept == room else made)

    @property
    def directed(self) -> bool:
        return self.chunks.shape[1] == len(Chunk._fields)

    def fold(self, add: Callable[[Chunk, Carry], Carry], start: Carry) -> Carry:
        """`add(chunk, total)` for each chunk in turn."""

        def visit(k: Array, total: Carry) -> Carry:
            chunk = lax.dynamic_index_in_dim(self.chunks, k, 0, False)
            if self.overflow is not None:
                chunk = run_conditional(
                    k >= len(self.chunks), functools.partial(self.overflow, k), chunk
                )
            return add(Chunk(*chunk), total)

        return count_up(self.used, visit, start)

    def totals(self) -> tuple[Array, Array]:
        """The weight of all points, and the number that have any."""
        zeros = jnp.zeros_like(self.chunks[0, :2])
        sums = self.fold(lambda c, sums: sums + jnp.stack([c.weight, jnp.sign(c.weight)]), zeros)
        weight, number = sums.sum(1)
        return weight, number


def _stacked(points: Chunk) -> Array:
    return jnp.stack(jax.tree.leaves(points))


def count_up[Carry](count: Any, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """`run_fori_loop` for a `count` that may be traced."""
    if isinstance(count, int):
        return run_fori_loop(count, body, carry)
    start = jnp.zeros((), np.int32), carry
    return run_while_loop(lambda state: state[0] < count, lambda s: (s[0] + 1, body(*s)), start)[1]


def cast(table: Array, ballots: Callable[[], Array], votes: Array) -> Array:
    """Add `votes` to the cells `ballots()` of a flat table, skipping those past its end.

    The cells come from a function, since XLA vectorises nothing that is fused with a scatter.
    """
    index = apart(ballots)
    if votes.shape != index.shape:
        votes = apart(lambda votes: jnp.broadcast_to(votes, index.shape), votes)
    return scatter_rows(lax.scatter_add, table, index, votes)


def nearest(position: Array) -> Array:
    """The nearest integer, for a `position` of at least -0.5."""
    return (position + 0.5).astype(np.int32)

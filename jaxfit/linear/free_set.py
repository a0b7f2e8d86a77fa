"""The inverse of a Gram matrix over a changing set of its coordinates.

The members' rows are kept together at the top of each array, so that the work follows their
number and not the capacity.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop, select_tree
from jaxfit._backend.cpu.fusible_primitives import MAX_KERNEL_ARRAY_SIZE
from jaxfit._backend.indexing import gather_rows, make_indices, set_row
from jaxfit._backend.matmul import combine_rows, dot_rows
from jaxfit._backend.reductions import compute_sum
from jaxfit._backend.tuning import get_tuning
from jaxfit._linalg.cholesky import compute_inverse_cholesky_factor
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.linear.products import column_sums, first

Carry = TypeVar("Carry")

# The capacity up to which the root fits a CPU kernel.
LARGEST_IN_KERNEL = math.isqrt(MAX_KERNEL_ARRAY_SIZE)


def _block(capacity: int) -> int:
    """Rows handled at a time: a few in a kernel, and enough to share among cores outside one."""
    return min(capacity, 8) if capacity <= LARGEST_IN_KERNEL else 128


def _room(capacity: int) -> int:
    return -(-capacity // _block(capacity)) * _block(capacity)


class FreeSet(NamedTuple):
    """Some coordinates, with the inverse of G over them.

    Attributes:
        root: Z with ZᵀZ that inverse, and zero elsewhere. Rows past the first `size` are zero.
        members: The first `size` are the coordinates.
    """

    root: Array
    members: Array
    size: Array

    @classmethod
    def empty(cls, gram: Array) -> "FreeSet":
        room = _room(len(gram))
        root = jnp.zeros((room, len(gram)), gram.dtype)
        return cls(root, jnp.zeros(room, np.int32), jnp.zeros((), np.int32))

    @classmethod
    def of(cls, gram: Array, free: Array) -> "FreeSet":
        """From scratch."""
        both, places = free[:, None] & free, make_indices(len(gram))
        lift = 4 * float(np.finfo(gram.dtype).eps) * len(gram) ** 0.5 * get_diagonal(gram)
        padding = jnp.eye(len(gram), dtype=gram.dtype) * jnp.where(free, lift, 1)
        root = compute_inverse_cholesky_factor(jnp.where(both, gram, 0) + padding)
        root = jnp.where(both & jnp.isfinite(root), root, 0)
        # Counted, since neither a sort nor a running sum fits a kernel.
        so_far = column_sums((free[:, None] & (places[:, None] <= places)).astype(np.float32))
        slots, size = make_indices(_room(len(gram))), so_far[-1].astype(np.int32)
        passed = column_sums((so_far[:, None] <= slots.astype(np.float32)).astype(np.float32))
        members = jnp.where(slots < size, passed.astype(np.int32), 0)
        return cls(jnp.where(slots[:, None] < size, gather_rows(root, members), 0), members, size)

    def solve(self, right: Array) -> Array:
        """The inverse times `right`."""

        def add(start: Array, solved: Array) -> Array:
            rows = self._part(self.root, start)
            return solved + combine_rows(dot_rows(rows, right), rows)

        return self._sweep(self.size, add, jnp.zeros_like(right))

    def times(self, gram: Array, vector: Array) -> Array:
        """`gram @ vector`, over the members' entries of `vector`."""

        def add(start: Array, image: Array) -> Array:
            members = self._part(match_batch_sharding(start, self.members), start)
            counted = start + make_indices(len(members)) < self.size
            shares = jnp.where(counted, gather_rows(vector, members), 0)
            return image + combine_rows(shares, gather_rows(gram, members))

        return self._sweep(self.size, add, jnp.zeros_like(vector))

    def admit(self, wanted: Array, newcomer: Array, row: Array) -> "FreeSet":
        """If `wanted`, with one more member, and the `row` that this adds to the root."""
        slot = jnp.minimum(self.size, len(self.root) - 1)
        root = set_row(self.root, slot, jnp.where(wanted, row, self.root[slot]))
        members = jnp.where(
            wanted & (make_indices(len(self.members)) == slot), newcomer, self.members
        )
        return FreeSet(root, members, self.size + wanted)

    def release(self, wanted: Array, leaving: Array) -> "FreeSet":
        """If `wanted`, reflect the rows so that only the last involves `leaving`, and drop it."""
        slots, last = make_indices(len(self.root)), jnp.maximum(self.size - 1, 0)
        column, rows = self.root[:, jnp.maximum(leaving, 0)], jnp.where(wanted, self.size, 0)
        length = jnp.sqrt(compute_sum(column * column))
        normal = column + jnp.where(slots == last, jnp.where(column < 0, -length, length), 0)

        def add(start: Array, shares: Array) -> Array:
            return shares + combine_rows(self._part(normal, start), self._part(self.root, start))

        shares = self._sweep(rows, add, jnp.zeros_like(self.root[0]))
        shares *= 2 * safe_reciprocal(compute_sum(normal * normal))

        def reflect(start: Array, root: Array) -> Array:
            part = self._part(root, start) - self._part(normal, start)[:, None] * shares
            cleared = (start + make_indices(len(part)) == last)[:, None] | (
                make_indices(len(shares)) == leaving
            )
            return lax.dynamic_update_slice_in_dim(
                root, jnp.where(cleared, 0, part), start, 0, allow_negative_indices=False
            )

        vacant = wanted & (slots == first(self.members == leaving))
        members = jnp.where(vacant, self.members[last], self.members)
        return FreeSet(self._sweep(rows, reflect, self.root), members, self.size - wanted)

    def _part(self, array: Array, start: Array) -> Array:
        if not get_tuning().skips_inactive_rows:
            return array
        block = _block(self.root.shape[1])
        return lax.dynamic_slice_in_dim(array, start, block, allow_negative_indices=False)

    def _sweep(self, rows: Array, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        """`body(start, carry)` for each block among the first `rows`."""
        block, start = _block(self.root.shape[1]), jnp.zeros((), np.int32)
        if not get_tuning().skips_inactive_rows:
            return select_tree(rows > 0, body(start, carry), carry)
        return run_while_loop(
            lambda c: c[0] < rows, lambda c: (c[0] + block, body(*c)), (start, carry)
        )[1]

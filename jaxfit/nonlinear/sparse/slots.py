"""A block-sparse Jacobian as a list of slots, and products with it. Rows are the last axis."""

import functools
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxfit._backend.tuning import MAX_SEPARATE_COLUMNS
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit.nonlinear.sparse import blocks
from jaxfit.nonlinear.sparse.blocks import Coordinates


class Slot(PyTreeNode):
    """The derivatives, `(k, d, n)`, of one term's rows in the block of `name` that each reads."""

    name: str = static_field()
    term: int = static_field()
    index: Array
    jacobian: Array


def contract(left: Array, right: Array, axis: int) -> Array:
    """Σ left · right over a short axis. XLA:CPU vectorises it only when it is written out."""
    if left.shape[axis] > MAX_SEPARATE_COLUMNS:
        return jnp.sum(left * right, axis)
    terms = map(jnp.multiply, jnp.unstack(left, axis=axis), jnp.unstack(right, axis=axis))
    return functools.reduce(jnp.add, terms)


def times(slots: Sequence[Slot], step: Coordinates, rows: Sequence[Array]) -> list[Array]:
    """`rows`, an array `(d, n)` a term, plus J `step`."""
    rows = list(rows)
    for slot in slots:
        read = blocks.take(step[slot.name], slot.index)
        rows[slot.term] += contract(slot.jacobian, read[:, None], 0)
    return rows


def by_block(parts: Iterable[tuple[Slot, Array]], onto: Coordinates) -> Coordinates:
    """`onto`, plus each slot's array summed over the rows of each block."""
    totals = dict(onto)
    for slot, part in parts:
        totals[slot.name] += blocks.add_up(part, slot.index, onto[slot.name].shape[-1])
    return totals


def transposed(slots: Sequence[Slot], rows: Sequence[Array], onto: Coordinates) -> Coordinates:
    """`onto` plus Jᵀ `rows`."""
    return by_block(((s, contract(s.jacobian, rows[s.term][None], 1)) for s in slots), onto)


def column_squares(slots: Sequence[Slot], zeros: Coordinates) -> Coordinates:
    """The diagonal of JᵀJ."""
    return by_block(((s, contract(s.jacobian, s.jacobian, 1)) for s in slots), zeros)


def outer(left: Array, right: Array) -> Array:
    """`(a, d, n)` and `(b, d, n)` to `(a, b, n)`."""
    return contract(left[:, None], right[None], 2)


def product(left: Array, right: Array) -> Array:
    """`(a, b, n)` and `(b, c, n)` to `(a, c, n)`."""
    return contract(left[:, :, None], right[None], 1)

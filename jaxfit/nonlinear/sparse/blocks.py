"""Groups of parameter blocks, and the local coordinates in which they move.

A group is a pytree whose arrays all run over blocks along their *last* axis, where arithmetic
vectorises. A block's coordinates are shifts of its plain entries, and w in exp(w) R for a rotation.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._backend.reductions import reduce_axis
from jaxfit._core.pytree import PyTree
from jaxfit._linalg.rotations import Rotation, is_rotation, rotvec_to_matrix

Groups = dict[str, PyTree]
# For each group, an array of shape (coordinates of a block, blocks).
Coordinates = dict[str, Array]


def block_count(group: PyTree) -> int:
    return jax.tree.leaves(group)[0].shape[-1]


def _parts(group: PyTree) -> list[Any]:
    return jax.tree.leaves(group, is_leaf=is_rotation)


def _freedom(part: Any) -> int:
    return (
        math.prod(part.matrix.shape[:-1]) // 3 if is_rotation(part) else math.prod(part.shape[:-1])
    )


def coordinate_shape(group: PyTree) -> tuple[int, int]:
    return sum(map(_freedom, _parts(group))), block_count(group)


def _joined(arrays: Any) -> Array:
    return jnp.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])


def take(array: Array, index: Array) -> Array:
    """The block of each row."""
    return array.at[..., index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_up(rows: Array, index: Array, count: int) -> Array:
    """The sum over the rows of each of `count` blocks."""
    if count == 1:  # a scatter adds in order, which loses float32's digits over many rows
        return jnp.sum(rows, -1, keepdims=True)
    totals = jnp.zeros((*rows.shape[:-1], count), rows.dtype).at[..., index]
    return totals.add(rows, mode="promise_in_bounds", wrap_negative_indices=False)


def move(group: PyTree, step: Array) -> PyTree:
    """The blocks at these coordinates."""

    def moved(part: Any, shift: Array) -> Any:
        if not is_rotation(part):
            return part + shift.reshape(part.shape)
        turn = rotvec_to_matrix(jnp.swapaxes(shift.reshape(*part.matrix.shape[:-2], -1), -1, -2))
        turn = jnp.moveaxis(turn, -3, -1)
        a, b, c = (turn[..., k, None, :] * part.matrix[..., None, k, :, :] for k in range(3))
        return Rotation(a + b + c)

    parts, structure = jax.tree.flatten(group, is_leaf=is_rotation)
    ends = itertools.pairwise([0, *itertools.accumulate(map(_freedom, parts))])
    return jax.tree.unflatten(structure, map(moved, parts, (step[a:b] for a, b in ends)))


def in_coordinates(group: PyTree, gradient: PyTree) -> Array:
    """A gradient in the entries of `group`, as one in its coordinates."""

    def torque(matrix: Array, force: Array) -> Array:
        def moment(a: int, b: int) -> Array:
            products = matrix[..., a, :, :] * force[..., b, :, :]
            products -= matrix[..., b, :, :] * force[..., a, :, :]
            return reduce_axis(jnp.add, products, -2)

        return jnp.stack([moment(1, 2), moment(2, 0), moment(0, 1)], -2)

    return _joined(
        torque(part.matrix, force.matrix) if is_rotation(part) else force
        for part, force in zip(_parts(group), _parts(gradient), strict=True)
    )


def magnitudes(group: PyTree) -> Array:
    """What the rounding error of each coordinate is relative to."""
    return _joined(
        jnp.ones_like(part.matrix[..., 0, :]) if is_rotation(part) else jnp.abs(part)
        for part in _parts(group)
    )


def mask_of_coordinates(mask: PyTree) -> Array:
    """A mask over the entries of a group, whole for each rotation, as one over its coordinates."""
    return _joined(part.matrix[..., 0, :] if is_rotation(part) else part for part in _parts(mask))


def flatten(coordinates: Coordinates) -> Array:
    return jnp.concatenate([coordinates[name].ravel() for name in sorted(coordinates)])


def unflatten(vector: Array, like: Coordinates) -> Coordinates:
    names = sorted(like)
    ends = itertools.pairwise([0, *itertools.accumulate(like[name].size for name in names)])
    return {n: vector[a:b].reshape(like[n].shape) for n, (a, b) in zip(names, ends, strict=True)}

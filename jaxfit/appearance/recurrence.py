"""The derivative of a recurrence whose length is only known when it has run.

JAX cannot reverse a `while_loop`, and a scan pays for every step that might have been taken. But
the tangents of recorded states solve a triangular system, and each direction of that is a loop.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._core.pytree import PyTree

Step = Callable[[PyTree, Array, Array], Array]
# The leaves that have tangents, by their place, and a row for each state.
_Shifts = tuple[dict[int, Array], Array]


def last_state(step: Step, given: PyTree, start: Array, states: Array, count: Array) -> Array:
    """`states[count]`, as a function of `given` and `start`.

    `states[0]` is `start`, and `states[k + 1]` is `step(given, k, states[k])` for k below `count`.
    """

    @jax.custom_jvp
    def recorded(given: PyTree, start: Array, states: Array, count: Array) -> Array:
        return states

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        states = recorded(*primals)
        leaves = enumerate(jax.tree.leaves(tangents[0]))
        moving = {k: t for k, t in leaves if _moves(t)}
        shifts = list(moving.values()) + [tangents[1]] * _moves(tangents[1])
        if not shifts:
            return states, jnp.zeros_like(states)
        # JAX only transposes a linear solve if no part of its right side is a constant.
        first = tangents[1] if _moves(tangents[1]) else 0 * shifts[0].ravel()[0]
        right = jnp.where(lax.broadcasted_iota(np.int32, states.shape, 0) == 0, first, 0)
        with jax.default_matmul_precision("highest"):
            return states, _propagate(step, primals[0], states, primals[3], (moving, right))

    recorded.defjvp(rule, symbolic_zeros=True)
    return _row(recorded(given, start, lax.stop_gradient(states), count), count)


def _propagate(step: Step, given: PyTree, states: Array, count: Array, right: _Shifts) -> Array:
    leaves, structure = jax.tree.flatten(given)
    moving = {k: leaves[k] for k in right[0]}

    def at(index: Array) -> Callable[[dict[int, Array], Array], Array]:
        def of_moving(moving: dict[int, Array], state: Array) -> Array:
            merged = [moving.get(k, leaf) for k, leaf in enumerate(leaves)]
            return step(jax.tree.unflatten(structure, merged), index, state)

        return of_moving

    def pushed(shifts: dict[int, Array], index: Array, shift: Array) -> Array:
        return jax.jvp(at(index), (moving, _row(states, index)), (shifts, shift))[1]

    def system(unknowns: _Shifts) -> _Shifts:
        """This only runs for second derivatives."""
        shifts, rows = unknowns
        indices = lax.iota(np.int32, len(rows) - 1)
        onward = jax.vmap(pushed, (None, 0, 0))(shifts, indices, rows[:-1])
        onward = jnp.where((indices < count)[:, None], onward, 0)
        return shifts, rows - jnp.pad(onward, ((1, 0), (0, 0)))

    def forward(_: Any, right: _Shifts) -> _Shifts:
        def advance(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            index, rows = carry
            return index + 1, _added(rows, index + 1, pushed(right[0], index, _row(rows, index)))

        return right[0], run_while_loop(
            lambda carry: carry[0] < count, advance, (0 * count, right[1])
        )[1]

    def backward(_: Any, right: _Shifts) -> _Shifts:
        def retreat(carry: tuple[Array, _Shifts]) -> tuple[Array, _Shifts]:
            index, (sums, rows) = carry[0] - 1, carry[1]
            pull = jax.vjp(at(index), moving, _row(states, index))[1]
            more, earlier = pull(_row(rows, index + 1))
            return index, (jax.tree.map(jnp.add, sums, more), _added(rows, index, earlier))

        return run_while_loop(lambda carry: carry[0] > 0, retreat, (count, right))[1]

    return lax.custom_linear_solve(system, right, forward, backward)[1]


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and jnp.issubdtype(tangent.dtype, jnp.floating)


def _row(rows: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)


def _added(rows: Array, index: Array, row: Array) -> Array:
    return rows + jnp.where((lax.iota(np.int32, len(rows)) == index)[:, None], row, 0)

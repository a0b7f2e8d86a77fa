"""The smallest minimiser of a weighted sum of squares, exact and differentiable."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional, run_fori_loop, run_while_loop, select_tree
from jaxfit._backend.matmul import multiply_tiled_matrices
from jaxfit._solver.implicit_diff import attach_jvp
from jaxfit.linear.design import Rows, stacked
from jaxfit.linear.factor import Root, differentiable, factor
from jaxfit.linear.matrix import magnitudes
from jaxfit.linear.products import all_finite, column_sums, cross, row_sums

_MOST_REFINEMENTS = 12


class Solution(NamedTuple):
    """x `(k, p)`, each part's residuals b - Ax `(k, n)`, and the fields of `factor.Root`."""

    x: Array
    residuals: list[Array]
    root: Array
    rank: Array
    easy: Array

    def leverage(self, rows: Rows) -> Array:
        """The diagonal of the hat matrix."""
        if rows.matrix.by_row:
            basis = rows.weighted_matrix().array @ self.root.T
            return jnp.sum(basis * basis, 1)
        return column_sums(jnp.square(rows.weigh_by_root(rows.matrix.combine(self.root))))


def minimum_norm(*parts: Rows) -> Solution:
    """The shortest x that minimises Σ weight · (Ax - b)² over all parts, for each right side."""
    root, held = factor(*parts), lax.stop_gradient(parts)

    def refine(_: Array, x: Array) -> Array:
        return x + _invert(root.matrix, held, _residuals(held, x))

    # The second pass restores the digits that the normal equations lose.
    shape = len(parts[0].targets), root.matrix.shape[1]
    x = run_fori_loop(2, refine, jnp.zeros(shape, root.matrix.dtype))
    x = run_conditional(
        ~root.easy | ~all_finite(x), lambda: _refine_precisely(stacked(held), root.matrix), x
    )
    return attach_derivatives(x, root, *parts)


def attach_derivatives(x: Array, root: Root, *parts: Rows) -> Solution:
    """Return the minimizer `x` and its `root` as differentiable functions of `parts`."""
    matrix = differentiable(root, *parts)
    x = attach_jvp(x, _from_anywhere, (x, matrix, root.rank, parts))
    return Solution(x, _residuals(parts, x), matrix, root.rank, root.easy)


def _residuals(parts: Sequence[Rows], x: Array) -> list[Array]:
    return [part.targets - part.matrix.combine(x) for part in parts]


def _invert(root: Array, parts: Sequence[Rows], targets: Sequence[Array]) -> Array:
    """The pseudo-inverse, applied to each part's `targets`."""
    pulls = (part.matrix.overlaps(part.weigh(b)) for part, b in zip(parts, targets, strict=True))
    return multiply_tiled_matrices(cross(functools.reduce(jnp.add, pulls), root), root)


def _from_anywhere(given: tuple[Array, Array, Array, Sequence[Rows]]) -> Array:
    """The solution as a step from a fixed point. From the solution itself, nothing cancels."""
    x, root, rank, parts = given
    projected = _invert(root, parts, [part.matrix.combine(x) for part in parts])
    return _invert(root, parts, _residuals(parts, x)) + jnp.where(rank < x.shape[1], projected, x)


class _Refined(NamedTuple):
    x: Array
    change: Array
    improving: Array
    steps: Array


def _refine_precisely(rows: Rows, root: Array) -> Array:
    """Iterative refinement with products of extra precision, which undoes the errors of QR."""
    unit, target_unit = magnitudes(rows.columns), magnitudes(rows.targets)[:, None]
    columns, targets, root = rows.columns / unit[:, None], rows.targets / target_unit, root * unit
    # The leading parts of two factors must multiply and sum without rounding.
    bits = (np.finfo(columns.dtype).nmant - 1) // 2
    leading = _leading(columns, bits)

    def product(times: Callable[[Array, Array], Array], left: Array) -> tuple[Array, Array]:
        head = _leading(left, bits)
        return times(head, leading), times(left - head, columns) + times(head, columns - leading)

    def step(state: _Refined) -> _Refined:
        exact, rest = product(multiply_tiled_matrices, state.x)
        exact, rest = product(cross, rows.weigh(targets - exact - rest))
        move = cross(exact + rest, root)
        change = row_sums(jnp.abs(move))
        # One pass past the last gain still mends the directions that barely change the fit.
        better = (change < 2 * state.change) & state.improving
        x = select_tree(better[:, None], state.x + multiply_tiled_matrices(move, root), state.x)
        return _Refined(x, change, better & (change < 0.9 * state.change), state.steps + 1)

    sides = len(targets)
    start = _Refined(
        jnp.zeros((sides, len(columns)), columns.dtype),
        jnp.full(sides, np.inf, columns.dtype),
        jnp.ones(sides, bool),
        jnp.zeros((), np.int32),
    )
    end = run_while_loop(
        lambda s: jnp.any(s.improving) & (s.steps < _MOST_REFINEMENTS), step, start
    )
    return end.x * (target_unit / unit)


def _leading(vectors: Array, bits: int) -> Array:
    """Each row, rounded to multiples of 2**-bits of its magnitude."""
    grid = magnitudes(vectors)[:, None] * 2.0**-bits
    return jnp.round(vectors / grid) * grid

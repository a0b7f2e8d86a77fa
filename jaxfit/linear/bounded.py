"""Least squares with bounds, by the active-set method of Lawson and Hanson (1974), and of Stark
and Parker (1995).

Each step frees the variable with the steepest feasible slope, and moves to the minimum over the
free variables. One that reaches a bound on the way is fixed there. The free columns are kept
orthonormalized, so the condition number is not squared.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.control_flow import run_while_loop, select_tree
from jaxfit._backend.indexing import get_slice, make_indices, set_row
from jaxfit._backend.matmul import combine_rows, dot_rows
from jaxfit._backend.reductions import compute_sum, compute_sums
from jaxfit._core.result import Status
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit.linear.design import Rows
from jaxfit.linear.matrix import lengths, magnitudes
from jaxfit.linear.products import all_finite, first, peak, power_of_two

_NOT_FREE = -1


class _Basis(NamedTuple):
    """A QR factorization of the free columns, with zero rows after the first `size`.

    Attributes:
        orthonormal: Qᵀ, of shape `(min(n, p), n)`.
        inverse_factor: Z = R⁻ᵀ, of shape `(min(n, p), p)`, so that Z Aᵀ = Qᵀ.
        indices: For each variable, the row of Qᵀ that it added, or `_NOT_FREE`.
    """

    orthonormal: Array
    inverse_factor: Array
    indices: Array
    size: Array

    def append(self, columns: Array, variable: Array) -> tuple["_Basis", Array]:
        """Return the basis with one more column, and whether that is independent of the others."""
        column = get_slice(columns, variable)
        remainder, coefficients = column, jnp.zeros_like(self.orthonormal[:, 0])
        for _ in range(2):  # Gram-Schmidt needs a second pass.
            projection = dot_rows(self.orthonormal, remainder)
            remainder -= combine_rows(projection, self.orthonormal)
            coefficients += projection
        norm, column_norm = map(jnp.sqrt, compute_sums([remainder**2, column**2]))
        capacity, eps = len(self.orthonormal), float(np.finfo(columns.dtype).eps)
        is_independent = (norm > 8 * eps * column_norm) & (self.size < capacity)
        is_new = make_indices(len(columns)) == variable
        inverse_row = jnp.where(is_new, 1, -combine_rows(coefficients, self.inverse_factor))
        index = jnp.minimum(self.size, capacity - 1)

        def write_row(array: Array, row: Array) -> Array:
            return set_row(array, index, jnp.where(is_independent, row / norm, array[index]))

        return _Basis(
            write_row(self.orthonormal, remainder),
            write_row(self.inverse_factor, inverse_row),
            jnp.where(is_new & is_independent, index, self.indices),
            self.size + is_independent,
        ), is_independent

    def update(self, columns: Array, is_free: Array) -> "_Basis":
        """Return a basis of the `is_free` columns. It keeps the rows before the first removal."""
        is_removed = (self.indices != _NOT_FREE) & ~is_free
        size = jnp.min(jnp.where(is_removed, self.indices, self.size))
        is_kept = (make_indices(len(self.orthonormal)) < size)[:, None]
        basis = _Basis(
            jnp.where(is_kept, self.orthonormal, 0),
            jnp.where(is_kept, self.inverse_factor, 0),
            jnp.where(self.indices < size, self.indices, _NOT_FREE),
            size,
        )

        def append_next(carry: tuple[_Basis, Array]) -> tuple[_Basis, Array]:
            basis, is_pending = carry
            variable = first(is_pending)
            is_pending &= make_indices(len(columns)) != variable
            return basis.append(columns, variable)[0], is_pending

        start = basis, is_free & (basis.indices == _NOT_FREE)
        return run_while_loop(lambda carry: jnp.any(carry[1]), append_next, start)[0]


class _State(NamedTuple):
    x: Array
    basis: _Basis
    residuals: Array
    slopes: Array  # how fast freeing each variable lowers the cost, or zero if it cannot
    cost: Array
    status: Array


class BoundedSolution(NamedTuple):
    """The minimizer, and the inverse factor of the columns that are `is_free`, as in `factor`."""

    x: Array
    inverse_factor: Array
    is_free: Array
    steps: Array
    status: Array


def solve_bounded(
    rows: Rows, low: Array, high: Array, options: TerminationOptions
) -> BoundedSolution:
    """Minimize the weighted squares for `low` <= x <= `high`. The result is not differentiable."""
    columns, targets = rows.weighted_matrix().columns, rows.weigh_by_root(rows.targets)[0]
    # Powers of two scale exactly, so a variable on a scaled bound returns to the given one.
    column_scales = power_of_two(lengths(columns))
    origin = jnp.clip(0, low, high)
    target_scale = magnitudes(
        (jnp.abs(targets) + combine_rows(jnp.abs(origin), jnp.abs(columns)))[None]
    )[0]
    columns, targets = columns / column_scales[:, None], targets / target_scale
    scaled_low, scaled_high, start = (v / target_scale * column_scales for v in (low, high, origin))
    problem = _Problem(columns, targets, scaled_low, scaled_high)

    size, row_count = columns.shape
    capacity = min(size, row_count)
    basis = _Basis(
        jnp.zeros((capacity, row_count), columns.dtype),
        jnp.zeros((capacity, size), columns.dtype),
        jnp.full(size, _NOT_FREE, np.int32),
        jnp.zeros((), np.int32),
    )
    end, stats = run_iterations(problem.step, problem.build_state(start, basis), options)
    x = jnp.clip(end.x / column_scales * target_scale, low, high)
    x = jnp.where(end.x == start, origin, x)
    # A variable that starts at its optimum inside the bounds is free too.
    basis = end.basis.update(columns, (x > low) & (x < high))
    status = select_status((~all_finite(x), Status.NONFINITE), default=end.status)
    is_free = basis.indices != _NOT_FREE
    return BoundedSolution(x, basis.inverse_factor / column_scales, is_free, stats.steps, status)


class _Problem(NamedTuple):
    columns: Array
    targets: Array
    low: Array
    high: Array

    def compute_residuals(self, x: Array) -> Array:
        return self.targets - combine_rows(x, self.columns)

    def build_state(self, x: Array, basis: _Basis) -> _State:
        """Return the state at `x`, which minimizes the cost over the variables of `basis`."""
        residuals = self.compute_residuals(x)
        # The roundoff of the free variables would hide the slopes of nearly dependent columns.
        residuals -= combine_rows(dot_rows(basis.orthonormal, residuals), basis.orthonormal)
        slopes = dot_rows(self.columns, residuals)
        is_feasible = jnp.where(slopes > 0, x < self.high, x > self.low)
        slopes = jnp.where(is_feasible & (basis.indices == _NOT_FREE), slopes, 0)
        cost = 0.5 * compute_sum(residuals**2)
        return _State(x, basis, residuals, slopes, cost, _compute_status(slopes))

    def step(self, state: _State) -> _State:
        magnitudes = jnp.abs(state.slopes)
        variable = first(magnitudes == peak(magnitudes))
        basis, is_independent = state.basis.append(self.columns, variable)
        direction = basis.orthonormal[jnp.maximum(basis.size - 1, 0)]
        sizes = jnp.abs(self.targets) + combine_rows(jnp.abs(state.x), jnp.abs(self.columns))
        reduction, squared_size = compute_sums(
            [direction * state.residuals, (direction * sizes) ** 2]
        )
        roundoff = float(np.finfo(sizes.dtype).eps) * jnp.sqrt(squared_size)
        is_useful = is_independent & (reduction * jnp.sign(state.slopes[variable]) > roundoff)

        x, basis, _ = run_while_loop(lambda carry: carry[2], self.move, (state.x, basis, is_useful))
        slopes = jnp.where(make_indices(len(x)) == variable, 0, state.slopes)
        rejected = state._replace(slopes=slopes, status=_compute_status(slopes))
        return select_tree(is_useful, self.build_state(x, basis), rejected)

    def move(self, carry: tuple[Array, _Basis, Array]) -> tuple[Array, _Basis, Array]:
        """Move toward the minimum over the free variables. Also return whether a bound blocks."""
        x, basis, _ = carry
        step = combine_rows(
            dot_rows(basis.orthonormal, self.compute_residuals(x)), basis.inverse_factor
        )
        bounds = jnp.where(step > 0, self.high, self.low)
        max_lengths = jnp.where(step != 0, (bounds - x) * safe_reciprocal(step), np.inf)
        length = jnp.minimum(jnp.min(max_lengths), 1)
        is_blocked = max_lengths <= length
        x = jnp.where(is_blocked, bounds, jnp.clip(x + length * step, self.low, self.high))
        is_free = (basis.indices != _NOT_FREE) & ~is_blocked
        return x, basis.update(self.columns, is_free), jnp.any(is_blocked)


def _compute_status(slopes: Array) -> Array:
    return select_status((jnp.any(jnp.abs(slopes) > 0), RUNNING), default=Status.CONVERGED)

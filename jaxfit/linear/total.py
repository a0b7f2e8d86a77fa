"""`total_lstsq`: the plane from which the rows of [A | b] lie least far.

Its normal is the least eigenvector of their Gram matrix G. Ordinary least squares gives a root Z, a
solution x and a residual of length ρ, and with them ρ²G⁻¹ = ρ²ZᵀZ + vvᵀ for v = (x, -1). That holds
for an exact fit too, and its greatest eigenvector loses nothing to rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop, run_while_loop
from jaxfit._backend.matmul import combine_rows, dot_rows, multiply_tiled_matrices
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.cholesky import compute_inverse_cholesky_factor
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import TangentSolver, solve_with_implicit_jvp
from jaxfit._solver.result_builder import select_status
from jaxfit.linear.design import LARGEST_ORDER, Design, Rows, as_design, vetted
from jaxfit.linear.direct import minimum_norm
from jaxfit.linear.lstsq import InterceptResult
from jaxfit.linear.matrix import lengths
from jaxfit.linear.products import all_finite, cross, peak


class _Options(PyTreeNode):
    intercept: bool = static_field()


def total_lstsq(
    A: ArrayLike, b: ArrayLike, *, intercept: bool = False, weights: ArrayLike | None = None
) -> InterceptResult:
    """Minimise ½ Σᵢ weightsᵢ · (Ax - b)ᵢ² / (1 + ‖x‖²): distances measured square to the plane.

    This is the best fit when b and every column of A carry noise of one size. The status is
    `DEGENERATE` if the best plane is not unique, or is vertical.

    >>> import jaxfit as jf
    >>> fit = jf.linear.total_lstsq([[0], [1], [2], [3]], [0, 2, 1, 3], intercept=True)
    >>> print(fit.value.round(3), f"{fit.cost:.3f}")
    [1.] 0.500

    Args:
        A: Shape `(n, p)`. Leave out a column of ones, which is not noisy: use `intercept`.
        b: Shape `(n,)`.
        intercept: Fit a constant term too.
        weights: Shape `(n,)`; zero removes a row.

    Returns:
        An `InterceptResult` whose `value` has shape `(p,)`.
    """
    design = as_design(A, b, weights)
    advice = "The answer is only unique with at least as many rows as columns."
    validation.check_limit("the columns of `A`", design.matrix.shape[1], LARGEST_ORDER, advice)
    return _total_lstsq(design, _Options(bool(intercept)))


@compile_solver
def _total_lstsq(design: Design, options: _Options) -> InterceptResult:
    return vetted(_orthogonal_fit, design, options)


def _orthogonal_fit(design: Design, options: _Options) -> InterceptResult:
    rows = design.rows()
    if options.intercept:
        rows, column_means, means = rows.centred()
    x, report = solve_with_implicit_jvp(
        _thinnest, _gradient, rows, tangent_solver_at=_tangent_solver
    )
    cost = 0.5 * jnp.square(_misfit(rows, x).spread)
    return InterceptResult(
        value=x,
        cost=cost,
        steps=jnp.zeros((), np.int32),
        status=report.status,
        intercept=means[0] - compute_sum(column_means * x)
        if options.intercept
        else jnp.zeros_like(cost),
    )


class _Report(NamedTuple):
    status: Array
    root: Array  # Y with YᵀY = (AᵀA - σ²I)⁻¹, which is the inverse Hessian at the minimum


class _Misfit(NamedTuple):
    residuals: Array  # Ax - b
    stretch: Array  # the length of (x, -1)
    spread: Array  # σ, the length of the distances from the plane


def _with_last(vector: Array, entry: int) -> Array:
    """`jnp.append`, which fails for a constant under a `vmap` on an explicit mesh."""
    return jnp.pad(vector, (0, 1), constant_values=entry)


def _misfit(rows: Rows, x: Array) -> _Misfit:
    residuals = rows.matrix.combine(x) - rows.targets[0]
    stretch = lengths(_with_last(x, 1)[None])[0]
    return _Misfit(residuals, stretch, lengths(rows.weigh_by_root(residuals)[None])[0] / stretch)


def _gradient(x: Array, rows: Rows, report: _Report) -> Array:
    """That of the cost, times 1 + ‖x‖², in coordinates where the Hessian is about one."""
    residuals, _, spread = _misfit(rows, x)
    # No two quantities in the data's units are multiplied, so that nothing overflows.
    size = lax.stop_gradient(safe_reciprocal(peak(jnp.abs(report.root).ravel())))
    pull = rows.matrix.overlaps(rows.weigh(residuals / size)) - (spread / size) * spread * x
    return dot_rows(report.root * size, pull)


def _tangent_solver(_x: Array, _rows: Rows, report: _Report) -> TangentSolver:
    def refined(inverse: Array) -> Callable[[Callable[[Array], Array], Array], Array]:
        def solve(apply: Callable[[Array], Array], right: Array) -> Array:
            rough = dot_rows(inverse, right)
            return rough + dot_rows(inverse, right - apply(rough))

        return solve

    forward, backward = refined(report.root.T), refined(report.root)
    return lambda slope, right: lax.custom_linear_solve(slope, right, forward, backward)


def _thinnest(rows: Rows) -> tuple[Array, _Report]:
    plain = minimum_norm(rows)
    start, size = plain.x[0], plain.x.shape[1]
    root = jnp.pad(plain.root, ((0, size - len(plain.root)), (0, 0)))
    misfit = lengths(rows.weigh_by_root(plain.residuals[0]))[0]
    table = jnp.vstack([jnp.pad(misfit * root, ((0, 0), (0, 1))), _with_last(start, -1)])
    table /= peak(jnp.abs(table).ravel())
    column = _dominant(multiply_tiled_matrices(table.T, table))[-1]
    x = -column[:-1] * safe_reciprocal(column[-1])

    # The minimum is unique, and not vertical, if A alone spreads more than σ in every direction.
    scaled = _misfit(rows, x).spread * root
    gain = compute_inverse_cholesky_factor(jnp.eye(size, dtype=x.dtype) - cross(scaled, scaled))
    # Z is off by eps times the condition of A, or times its square if it came from Cholesky.
    square = compute_sum(jnp.square(root * rows.weighted_matrix().lengths()).ravel()) / size
    noise = 8 * float(np.finfo(x.dtype).eps) * jnp.where(plain.easy, square, jnp.sqrt(square))
    firm = jnp.all(get_diagonal(gain) > 0) & (noise * peak(jnp.square(gain).ravel()) < 1)
    unique = firm & (plain.rank == size) & (column[-1] > 0) & all_finite(gain)
    status = select_status((~unique, Status.DEGENERATE), default=Status.CONVERGED)
    report = _Report(status, jnp.where(unique, multiply_tiled_matrices(gain, root), 0))

    # Newton's steps, from true residuals, restore the digits that Z lacks.
    return run_fori_loop(
        2, lambda _, x: x - combine_rows(_gradient(x, rows, report), report.root), x
    ), report


def _dominant(matrix: Array) -> Array:
    """uuᵀ for the greatest eigenvector u of a positive matrix, by squaring it again and again."""
    limits = np.finfo(matrix.dtype)

    def square(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        power, _, count = carry
        trace = compute_sum(get_diagonal(power))
        squared = multiply_tiled_matrices(power / trace, power / trace)
        return squared, compute_sum(get_diagonal(squared)), count + 1

    def mixed(carry: tuple[Array, Array, Array]) -> Array:
        # The second eigenvalue has been squared once more since the trace measured it.
        return (carry[1] < 1 - float(limits.eps) ** 0.5) & (carry[2] < limits.nmant + 6)

    return run_while_loop(
        mixed, square, (matrix, jnp.zeros((), matrix.dtype), jnp.zeros((), np.int32))
    )[0]

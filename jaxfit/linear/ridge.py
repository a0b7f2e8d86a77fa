"""`ridge`: least squares with a quadratic penalty."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.matmul import dot_rows, multiply_tiled_matrices
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit.linear.design import (
    LARGEST_ORDER,
    Design,
    Rows,
    as_design,
    as_strength,
    direct_status,
    is_strength,
    vetted,
)
from jaxfit.linear.direct import minimum_norm
from jaxfit.linear.lstsq import InterceptResult
from jaxfit.linear.matrix import Matrix
from jaxfit.linear.products import column_sums, row_sums

# With more columns than this, and than rows, the system is solved over the rows.
_WIDE = 128


class RidgeResult(InterceptResult):
    """The result of `ridge`.

    Attributes:
        leverage: Shape `(n,)`: how much each row's fitted value follows its own b. The sum is the
            effective number of parameters.
    """

    leverage: Array


class Tikhonov(PyTreeNode):
    """The penalty ½ Σ strength · (operator @ x)², where an operator of None is the identity."""

    strength: Array
    operator: Array | None = None
    intercept: bool = static_field(default=False)


def ridge(
    A: ArrayLike,
    b: ArrayLike,
    *,
    strength: ArrayLike,
    operator: ArrayLike | None = None,
    intercept: bool = False,
    weights: ArrayLike | None = None,
) -> RidgeResult:
    """Minimise ½ Σᵢ weightsᵢ · (Ax - b)ᵢ² + ½ Σⱼ strengthⱼ · (Lx)ⱼ², where L is `operator`.

    >>> import jaxfit as jf
    >>> print(jf.linear.ridge([[1, 0], [0, 1]], [2, 2], strength=[1, 3]).value.round(3))
    [1.  0.5]

    Args:
        A: Shape `(n, p)`; p may be far larger than n.
        b: Shape `(n,)`, or `(n, k)` for k right-hand sides.
        strength: One number, or one for each column of A (with an `operator`, for each of its
            rows). Zero leaves that part free.
        operator: Shape `(m, p)`, such as a matrix of differences. The identity by default.
        intercept: Fit a constant term too, which is not penalised.
        weights: Shape `(n,)`; zero removes a row.

    Returns:
        A `RidgeResult` whose `value` has shape `(p,)` or `(p, k)`.
    """
    design = as_design(A, b, weights, several=True)
    size = design.matrix.shape[1]
    matrix = None if operator is None else validation.as_floats("operator", operator, design.dtype)
    if matrix is not None:
        if matrix.ndim != 2 or matrix.shape[1] != size or matrix.size == 0:
            raise ValueError(f"`operator` must have shape (m, {size}), not {matrix.shape}")
        advice = "Without one, the columns are not limited."
        validation.check_limit(
            "with an `operator`, the columns of `A`", size, LARGEST_ORDER, advice
        )
    strength = as_strength(
        "strength", strength, design.dtype, size if matrix is None else len(matrix)
    )
    return _ridge(design, Tikhonov(strength, matrix, bool(intercept)))


@compile_solver
def _ridge(design: Design, penalty: Tikhonov) -> RidgeResult:
    valid = is_strength(penalty.strength)
    if penalty.operator is not None:
        valid &= jnp.all(jnp.isfinite(penalty.operator))
    return vetted(_describe, design, penalty, valid)


def _describe(design: Design, penalty: Tikhonov) -> RidgeResult:
    fit = shrink(design.rows(), penalty)
    return RidgeResult(
        value=design.like_targets(fit.x),
        cost=fit.cost,
        steps=jnp.zeros((), np.int32),
        status=direct_status(fit.x),
        intercept=design.like_targets(fit.intercept),
        leverage=fit.leverage,
    )


class Shrunk(NamedTuple):
    """x `(k, p)`, the intercepts `(k,)`, the cost, each row's leverage, and the rank."""

    x: Array
    intercept: Array
    cost: Array
    leverage: Array
    rank: Array


def shrink(rows: Rows, penalty: Tikhonov) -> Shrunk:
    """Solve the ridge problem."""
    size, count = rows.matrix.shape
    if penalty.intercept:
        centred, column_means, means = rows.centred()
        fit = shrink(centred, penalty.replace(intercept=False))
        share = rows.each_weight() * safe_reciprocal(compute_sum(rows.each_weight()))
        intercept = means - dot_rows(fit.x, column_means)
        return fit._replace(intercept=intercept, leverage=fit.leverage + share)
    if penalty.operator is None and size > max(count, _WIDE):
        return _over_rows(rows, jnp.broadcast_to(penalty.strength, size))

    # The penalty is more rows, with the strengths for weights and zeros for targets.
    dtype = rows.targets.dtype
    operator = jnp.eye(size, dtype=dtype) if penalty.operator is None else penalty.operator
    zeros = jnp.zeros((len(rows.targets), len(operator)), dtype)
    parts = (
        rows,
        Rows(Matrix.of(operator), zeros, jnp.broadcast_to(penalty.strength, len(operator))),
    )
    solution = minimum_norm(*parts)
    misfit, roughness = (
        compute_sum(row_sums(part.weigh(r) * r))
        for part, r in zip(parts, solution.residuals, strict=True)
    )
    cost = 0.5 * (misfit + roughness)
    return Shrunk(solution.x, zeros[:, 0], cost, solution.leverage(rows), solution.rank)


def _over_rows(rows: Rows, strength: Array) -> Shrunk:
    """The cost is ½‖u‖² for u = (√strength · x, residuals), so u is a shortest solution."""
    size, count = rows.matrix.shape
    columns = rows.weighted_matrix().columns
    slack = lax.rsqrt(jnp.where(strength > 0, strength, _negligible(columns, strength)))
    table = jnp.vstack([columns * slack[:, None], jnp.eye(count, dtype=columns.dtype)])
    u, _, root, *_ = minimum_norm(Rows(Matrix(table), rows.weigh_by_root(rows.targets), None))
    leverage = 1 - column_sums(root[:, size:] * multiply_tiled_matrices(root, table))
    cost = 0.5 * compute_sum(row_sums(u * u))
    return Shrunk(u[:, :size] * slack, 0 * u[:, 0], cost, leverage, jnp.asarray(size, np.int32))


def _negligible(columns: Array, strength: Array) -> Array:
    """A strength that stands in for zero, to within rounding."""
    squares, strength = lax.stop_gradient((row_sums(columns * columns), strength))
    smallest = jnp.min(jnp.where((strength == 0) & (squares > 0), squares, np.inf))
    rivals = 1 + compute_sum(squares * safe_reciprocal(strength))
    return jnp.where(smallest < np.inf, float(np.finfo(squares.dtype).eps) * smallest / rivals, 1)

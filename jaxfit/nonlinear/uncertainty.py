"""The covariance of a fit, truthful about what the data leave undetermined."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.matmul import multiply_matrices
from jaxfit._backend.reductions import compute_sum, compute_sums
from jaxfit._core import validation
from jaxfit._linalg.columns import stack_columns
from jaxfit._linalg.qr import factor_scaled_qr
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._linalg.triangular import invert_upper_triangular
from jaxfit.nonlinear.objective import Objective, get_corner_square

# `Absolute` has no curvature, so the residuals' density at zero is read off a band this wide.
_DENSITY_BAND = 0.75


class Curvature(NamedTuple):
    """The cost at a point, and the factor of the weighted Jacobian with unit columns."""

    cost: Array
    factor: Array
    lengths: Array


def curvature(objective: Objective, fixed: Array | None) -> Curvature:
    """At the centre of the objective's chart, ignoring bounds."""
    x = objective.chart.origin()
    rows = objective.rows(objective.prediction(x), blur=_DENSITY_BAND)
    columns = stack_columns(objective.columns(x, objective.root_weight(rows)))
    cost = compute_sum(objective.weigh(objective.loss.profile(rows.square)))
    return Curvature(
        cost, *factor_scaled_qr(columns if fixed is None else jnp.where(fixed[:, None], 0, columns))
    )


def covariance(
    objective: Objective, local: Curvature, fixed: Array | None, *, absolute: bool
) -> tuple[Array, Array, Array]:
    """The covariance, standard errors and rank at the centre of the objective's chart.

    With `absolute` the residuals have unit variance; otherwise it is estimated from them.
    """
    kept = get_diagonal(local.factor) != 0
    rank = jnp.sum(kept, dtype=np.int32)
    inverse = invert_upper_triangular(local.factor)
    deviation, estimable = _deviation(objective, local.cost, rank, absolute)
    # The inverse's columns at dropped pivots span the directions that change nothing.
    loose = jnp.abs(inverse) > float(np.finfo(inverse.dtype).eps) ** 0.5
    free = jnp.ones_like(kept) if fixed is None else ~fixed
    unknown = free & (jnp.any(loose & ~kept, 1) | ~estimable)

    root = jnp.where(kept, inverse, 0)
    shape = multiply_matrices(root, root.T)
    unit = deviation * safe_reciprocal(local.lengths)
    stderr = safe_sqrt(get_diagonal(shape)) * unit
    spoiled = (unknown[:, None] | unknown) & free[:, None] & free
    matrix = shape * unit[:, None] * unit
    # A variance that underflows would otherwise claim that its parameter is exact.
    is_underflowed = (stderr > 0) & (get_diagonal(matrix) < float(np.finfo(unit.dtype).tiny))
    matrix = jnp.where((is_underflowed[:, None] | is_underflowed) & (matrix == 0), np.nan, matrix)
    matrix = jnp.where(spoiled, np.inf, matrix)
    return matrix, jnp.where(unknown, np.inf, stderr), rank


def _deviation(
    objective: Objective, cost: Array, rank: Array, absolute: bool
) -> tuple[Array, Array]:
    """The root of what scales (JᵀWJ)⁻¹ into the covariance, and whether the data can tell."""
    robust = objective.is_robust
    if absolute and not robust:
        return 1 / objective.loss.scale, jnp.asarray(True)
    entries, count = objective.shape
    freedom = entries * validation.count_rows(objective.weights, count, cost.dtype) - rank.astype(
        cost.dtype
    )
    per_freedom = safe_reciprocal(jnp.maximum(freedom, 0))
    if not robust:
        return safe_sqrt(2 * cost * per_freedom), freedom > 0

    # Huber's E[ψ²] / E[ψ']² · (JᵀJ)⁻¹, with JᵀWJ / E[W] for JᵀJ so that outliers drop out.
    rows = objective.rows(objective.prediction(objective.chart.origin()), blur=_DENSITY_BAND)
    floor = get_corner_square(rows.typical_term, _DENSITY_BAND) if objective.has_corner else 0
    curved = rows.square > floor
    square = jnp.where(curved, rows.square, 1)
    bend = jnp.where(curved, jax.jvp(objective.loss.slope, (square,), (square,))[1], 0)
    stiff = rows.slope + 2 * bend / entries
    terms = rows.slope**2 * rows.square, jnp.ones_like(bend), rows.slope, stiff, stiff * stiff
    scatter, total, slope, stiffness, squares = compute_sums([objective.weigh(t) for t in terms])
    per_stiffness = safe_reciprocal(stiffness)
    variance = scatter * per_freedom * (total * per_stiffness) * (slope * per_stiffness)
    # His correction for few rows: 1 + (p/n) Var[ψ'] / E[ψ']².
    spread = (total * per_stiffness) * (squares * per_stiffness) - 1
    correction = 1 + rank.astype(cost.dtype) * per_freedom * spread
    return correction * safe_sqrt(variance), (freedom > 0) & (stiffness > 0)

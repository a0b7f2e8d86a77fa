"""Selection of the neighborhoods of a local fit that are most likely to fail."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.indexing import make_indices
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit.interpolate.interpolant import Neighborhoods
from jaxfit.linear.coordinates import Box
from jaxfit.linear.polynomial import chebyshev_basis


def select_worst_rows(model: Neighborhoods, count: int) -> Array:
    """Return `count` live rows for each of two risks, from the neighborhoods of all rows.

    Points that nearly leave the polynomial undetermined risk `DEGENERATE`. Close points with
    different values need large coefficients, and risk `STALLED`.
    """
    model = lax.stop_gradient(model)
    row_mask = model.rows.each_weight() != 0
    value_scales = safe_reciprocal(Box.around(model.rows.targets, row_mask).radius)

    def compute_risks(row: Array) -> Array:
        rows = model.gather_neighbors(model.rows.columns[:, row], row)
        is_live = rows.each_weight() != 0
        offsets = jnp.where(is_live, rows.columns - rows.columns[:, :1], 0)
        offsets *= safe_reciprocal(jnp.max(jnp.abs(offsets)))
        polynomials = jnp.where(is_live, chebyshev_basis(offsets, model.basis.degree), 0)
        polynomials *= safe_reciprocal(jnp.linalg.norm(polynomials, axis=1, keepdims=True))
        pivots = get_diagonal(factor_small_cholesky(jnp.sum(polynomials[:, None] * polynomials, 2)))
        changes = jnp.abs(rows.targets - rows.targets[:, :1]) * value_scales[:, None]
        roughness = jnp.max(changes * safe_reciprocal(jnp.sum(offsets**2, 0)))
        return jnp.stack([-jnp.min(pivots), roughness])

    risks = model.each(compute_risks, make_indices(len(row_mask)))
    worst = lax.top_k(jnp.where(row_mask, risks.T, -np.inf), count)[1].ravel()
    return jnp.where(row_mask[worst], worst, worst[0])

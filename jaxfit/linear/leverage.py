"""Rows of A that are so large that they dominate its factorization."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional
from jaxfit._backend.matmul import multiply_tiled_matrices
from jaxfit._backend.reductions import compute_sum
from jaxfit.linear.bisection import estimate_median_magnitude
from jaxfit.linear.factor import Root
from jaxfit.linear.products import column_sums, cross, peak, row_sums

# An entry is extreme if it exceeds the median of its column's nonzero entries by this factor.
_EXTREME_FACTOR = 1024


def compute_row_factors(columns: Array) -> Array:
    """Return for each row 1, or the factor that scales its extreme entries to the median."""
    magnitudes = jnp.abs(lax.stop_gradient(columns))

    def compute_factors() -> Array:
        medians = lax.map(lambda column: estimate_median_magnitude(column, column != 0), magnitudes)
        is_extreme = magnitudes > _EXTREME_FACTOR * medians[:, None]
        return jnp.min(jnp.where(is_extreme, medians[:, None] / magnitudes, 1), 0)

    # No entry is extreme if most of the nonzero ones are near the column's largest.
    thresholds = lax.map(peak, magnitudes)[:, None] * (2 / _EXTREME_FACTOR)
    votes = row_sums(jnp.where(magnitudes >= thresholds, 1, -jnp.sign(magnitudes)))
    return run_conditional(jnp.any(votes <= 0), compute_factors, jnp.ones_like(magnitudes[0]))


def has_lost_rank(columns: Array, root: Root) -> Array:
    """Whether most nonzero rows lie outside the row space that `root` retains."""
    columns = lax.stop_gradient(columns)
    margin = float(np.finfo(columns.dtype).eps) ** 0.25

    def compare_with_projection() -> Array:
        basis = multiply_tiled_matrices(root.matrix, columns)
        coefficients = cross(columns, basis)
        errors = jnp.abs(columns - multiply_tiled_matrices(coefficients, basis))
        sizes = multiply_tiled_matrices(jnp.abs(coefficients), jnp.abs(basis))
        is_outside = column_sums((errors > margin * sizes).astype(columns.dtype)) > 0
        is_nonzero = column_sums(jnp.abs(columns)) > 0
        return compute_sum(jnp.where(is_nonzero, is_outside.astype(columns.dtype) - 0.5, 0)) > 0

    return run_conditional(root.rank < len(columns), compare_with_projection, root.rank < 0)

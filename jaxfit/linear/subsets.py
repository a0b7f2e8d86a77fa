"""Deterministic starts for `robust`: subsets of the rows that are likely to have no outliers.

With many columns, almost every random sample contains an outlier. Outliers that mislead the
search lie on one side of some projection, or far from the center, so the rows on the other side
are clean. Peña and Yohai (1999) and Hubert, Rousseeuw and Verdonck (2012) use similar starts.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.linear.design import Rows
from jaxfit.linear.objective import Objective, reweighted_step

_SUBSET_FRACTION = 0.4
_MAX_COLUMN_COUNT = 32
_MAX_STANDARD_SCORE = 10
_POWER_STEPS = 8


def select_subsets(rows: Rows) -> Array:
    """Return masks of shape `(subsets, n)`. Each holds the live rows that are lowest in a score."""
    row_mask = rows.each_weight() != 0
    row_count = jnp.sum(row_mask, dtype=np.int32)

    def find_quantiles(scores: Array, index: Array) -> Array:
        return jnp.sort(jnp.where(row_mask, scores, np.inf))[:, index, None]

    def standardize(values: Array) -> Array:
        centered = values - find_quantiles(values, row_count // 2)
        deviations = find_quantiles(jnp.abs(centered), row_count // 2)
        scores = jnp.where(deviations > 0, centered / deviations, jnp.sign(centered))
        return jnp.where(row_mask, jnp.clip(scores, -_MAX_STANDARD_SCORE, _MAX_STANDARD_SCORE), 0)

    x, _ = reweighted_step(rows, jnp.zeros_like(rows.columns[:, 0]))
    table = standardize(jnp.vstack([rows.columns, rows.targets, Objective(rows).residuals(x)]))
    columns, responses = table[:-2], table[-2:]
    means = jnp.sum(columns, 1) / row_count.astype(table.dtype)
    skewed = columns[lax.top_k(jnp.abs(means), min(len(columns), _MAX_COLUMN_COUNT))[1]]
    centered = jnp.where(row_mask, columns - means[:, None], 0)

    def take_power_step(_: Array, direction: Array) -> Array:
        direction = centered @ (direction @ centered)
        return direction * safe_reciprocal(jnp.max(jnp.abs(direction)))

    principal = run_fori_loop(_POWER_STEPS, take_power_step, means) @ centered
    signed = jnp.vstack([skewed, responses, principal])
    distances = [jnp.sum(columns**2, 0), jnp.max(jnp.abs(table[:-1]), 0), jnp.abs(responses)]
    scores = jnp.vstack([signed, -signed, *distances])
    size = jnp.maximum((_SUBSET_FRACTION * row_count).astype(np.int32), len(columns))
    return row_mask & (scores <= find_quantiles(scores, jnp.minimum(size, row_count - 1)))

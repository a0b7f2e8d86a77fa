"""How well the rows support a value."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.reductions import compute_sum, compute_sums
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.geometry.model import ChartedModel
from jaxfit.geometry.rows import squared_distances
from jaxfit.losses import Loss

SCORES = ("magsac", "msac", "count")
# How far the threshold-tolerant score reaches, in thresholds.
REACH = 3.0
# Support is summed in integers, of which this many stand for all rows. Integer sums vectorise
# freely, since their order cannot change the result.
WHOLE = 1 << 30


class Tapered(Loss):
    """Cauchy's loss, tapered off to be constant beyond `scale`.

    The weight of a residual r is (1 - u) / (1 + `sharpness` · u), for u = (r / scale)².
    """

    sharpness: Any = 1.0

    def profile(self, u: Array) -> Array:
        u, inverse = jnp.where(u > 1, 1, u), 1 / self.sharpness
        return 0.5 * inverse * ((1 + inverse) * jnp.log1p(self.sharpness * u) - u)

    def slope(self, u: Array) -> Array:
        return jnp.maximum(1 - u, 0) / (1 + self.sharpness * u)

    def times(self, factor: Array) -> "Tapered":
        return self.replace(scale=self.scale * factor)


class Judge(PyTreeNode):
    """Scores values on rows, given as columns with `shares` that sum to at most `WHOLE`."""

    model: ChartedModel
    threshold: Array
    kind: str = static_field()
    focus: Any = 1.0  # narrows the "magsac" score to this share of the threshold

    def squares(self, value: PyTree, columns: PyTree) -> Array:
        """Squared distances, in thresholds."""
        return squared_distances(self.model.error, value, columns) * (1 / self.threshold**2)

    def gain(self, square: Array) -> Array:
        """What a row is worth: 1 on the model, and 0 far from it or at NaN."""
        if self.kind == "count":
            return (square <= 1).astype(square.dtype)
        if self.kind == "msac":
            return jnp.where(square < 1, 1 - square, 0)
        # MSAC averaged over thresholds up to the reach, which comes to Tukey's loss.
        left = 1 - square * (1 / (REACH * self.focus) ** 2)
        return jnp.where(left > 0, left**3, 0)

    def support(self, value: PyTree, columns: PyTree, shares: Array) -> tuple[Array, Array]:
        """The score, and the share of the rows within the threshold."""
        square = self.squares(value, columns)
        score, inliers = tally([shares * self.gain(square), jnp.where(square <= 1, shares, 0)])
        return score, inliers

    def score(self, value: PyTree, columns: PyTree, shares: Array) -> Array:
        """The score alone, of an even number of rows."""
        # A kernel can only hold a large reduction that has several results.
        half = len(shares) // 2
        halves = (
            jax.tree.map(lambda part, rows=rows: part[..., rows], (columns, shares))
            for rows in (slice(half), slice(half, None))
        )
        first, second = tally(
            [part * self.gain(self.squares(value, some)) for some, part in halves]
        )
        return first + second


def as_shares(weights: Array) -> Array:
    """Weights scaled to sum to `WHOLE`."""
    return weights * (WHOLE * safe_reciprocal(compute_sum(weights)))


def tally(terms: Sequence[Array]) -> list[Array]:
    """The sum of each vector, rounded to integers first."""
    return compute_sums([term.astype(np.int32) for term in terms])

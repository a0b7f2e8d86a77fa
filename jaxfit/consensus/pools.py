"""Which rows samples come from, and how much each row counts as evidence."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core.pytree import PyTree
from jaxfit.consensus.scoring import tally
from jaxfit.geometry import rows
from jaxfit.geometry.epipolar import Epipolar
from jaxfit.geometry.model import ChartedModel

# With a priority, samples come in turn from all rows, the best quarter, and so on.
_PRIORITY_DIVISORS = (1, 4, 16, 64)
# Without, matches come in turn from all, and from those whose points have at most so many.
_MOST_USES = (np.inf, 2, 1, 1)
# No pool is smaller than this many samples.
_SMALLEST = 10


class Pools(NamedTuple):
    """Samples come in turn from the first `sizes` rows of the `order`.

    Attributes:
        uses: For each row, how many rows use one of its points; None if that is not counted.
    """

    order: rows.Order
    sizes: list[Array]
    uses: Array | None

    @classmethod
    def of(cls, model: ChartedModel, data: PyTree, weights: Any, priority: Any) -> "Pools":
        """This sorts or scatters, so it has to stay outside CPU kernels."""
        length, uses = rows.length(data), None
        live = jnp.ones(length, bool) if weights is None else weights != 0
        # An epipole explains every match to one point, and repeated structure makes many such.
        if isinstance(model, Epipolar):
            uses = jnp.maximum(*(_uses(lax.stop_gradient(part), live) for part in data))
        order = rows.Order.of(
            length, weights, -uses if priority is None and uses is not None else priority
        )
        if priority is not None:
            sizes = [order.count // divisor for divisor in _PRIORITY_DIVISORS]
        elif uses is not None:
            sizes = [jnp.sum(live & (uses <= most), dtype=np.int32) for most in _MOST_USES]
        else:
            return cls(order, [order.count], uses)
        least = jnp.minimum(order.count, _SMALLEST * model.sample_size)
        return cls(order, [jnp.maximum(size, least) for size in sizes], uses)

    def for_block(self, count: int) -> Array:
        """The size of the pool of each of `count` samples."""
        if len(self.sizes) == 1:
            return self.sizes[0]
        return jnp.tile(jnp.stack(self.sizes), count // len(self.sizes))

    def evidence(self, weights: Array) -> Array:
        """The weights, shared among the rows that use one point."""
        return weights if self.uses is None else weights / self.uses.astype(weights.dtype)

    def log_miss(self, inliers: Array, sample_size: int, dtype: np.dtype) -> Array:
        """The log of the chance that a sample holds a row that is not among `inliers`."""
        if len(self.sizes) == 1:
            hits = tally([inliers])
        else:
            ranks = lax.iota(np.int32, len(inliers))
            hits = tally([self.order.pick(inliers, ranks) & (ranks < size) for size in self.sizes])
        good, total = (jnp.stack(part).astype(dtype) for part in (hits, self.sizes))
        clean = jnp.ones_like(good)
        for k in range(sample_size):
            clean *= jnp.maximum(good - k, 0) / jnp.maximum(total - k, 1)
        return jnp.mean(jnp.log1p(-jnp.minimum(clean, 1 - 1e-6)))


def _uses(points: Array, live: Array) -> Array:
    """For each live row of `points`, how many live rows are equal to it."""
    places = lax.iota(np.int32, len(points))
    *keys, order = lax.sort((*jnp.where(live, points.T, np.nan), places), num_keys=points.shape[1])
    fresh = functools.reduce(jnp.logical_or, (key != jnp.roll(key, 1) for key in keys))
    runs = jnp.cumsum(fresh, dtype=np.int32)
    sizes = jax.ops.segment_sum(
        jnp.ones_like(places), runs, len(points) + 1, indices_are_sorted=True
    )
    return jnp.zeros_like(places).at[order].set(sizes[runs])

"""Where Gaussian components start."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit.mixture.blocks import NARROW, combine
from jaxfit.mixture.normal import NormalModel, Normals
from jaxfit.mixture.seeding import Search, greedy
from jaxfit.mixture.table import Table, each_shard

_TRIALS = 4


class Starts(NamedTuple):
    """Round components at chosen means, as wide as the rows lie from the nearest.

    If there are outliers the cost of a row is the logarithm of its squared distance, so that they
    neither attract the means nor widen the components.
    """

    table: Table
    model: NormalModel

    def at(self, means: Array) -> Normals:
        metric, means = self._metric(False), jnp.where(self.model.is_constant, 0, means)

        def nearest(columns: Array, weights: Array) -> Array:
            def closer(least: Array, mean: Array) -> tuple[Array, None]:
                return jnp.minimum(least, self._costs(metric, mean[None], columns)[0]), None

            return jnp.sum(weights * lax.scan(closer, jnp.full_like(weights, np.inf), means)[0])

        cost = jnp.sum(each_shard(nearest, self.table.columns, self.table.weights))
        return self._around(means, cost, metric)

    def k_means_plus_plus(self, count: int, seed: Array, number: Array) -> Normals:
        """For restart `number`. Columns may be in unrelated units, so two metrics take turns."""
        metric = self._metric((number % 2 == 1) & (self.model.kind != "spherical"))
        plain = self.model.background is None
        search = Search(
            _TRIALS if plain else 4 * _TRIALS,
            1,
            lambda rows: rows[:, 0].T,
            functools.partial(self._costs, metric),
            lambda cost: cost if plain else jnp.exp(0.25 * cost),
        )
        # The greediest starts are alike, so some take the first row that they draw.
        tried = jnp.where(number % 4 < 2, search.trials, 1 if plain else _TRIALS)
        columns, weights = lax.stop_gradient((self.table.columns, self.table.weights))
        return self._around(*greedy(seed, search, columns, weights, count, tried), metric)

    def _metric(self, by_range: Array | bool) -> Array:
        """What each working coordinate is multiplied by in a distance."""
        ranges, unit = lax.stop_gradient(self.table.high - self.table.low), self.model.unit
        own = jnp.maximum(unit / jnp.max(unit), float(np.finfo(unit.dtype).eps))
        return jnp.where(by_range, 1 / jnp.where(ranges > 0, ranges, 1), own)

    def _costs(self, metric: Array, means: Array, columns: Array) -> Array:
        """`(K, rows)`."""
        if len(columns) > NARROW:
            squares = jnp.sum(jnp.square((columns - means[..., None]) * metric[:, None]), 1)
        else:
            parts = [(column - means[:, j, None]) * metric[j] for j, column in enumerate(columns)]
            squares = combine(jnp.add, [part * part for part in parts])
        if self.model.background is None:
            return squares
        return jnp.log(squares + float(np.finfo(squares.dtype).eps) ** 1.5)

    def _around(self, means: Array, cost: Array, metric: Array) -> Normals:
        mean_square = cost if self.model.background is None else jnp.exp(cost)
        is_constant = self.model.is_constant & (self.model.kind != "spherical")
        column_count = jnp.maximum(jnp.sum(~is_constant), 1).astype(cost.dtype)
        deviations = jnp.sqrt(mean_square / column_count) / metric + float(np.finfo(cost.dtype).eps)
        deviations = jnp.where(is_constant, self.model.compute_constant_deviations(), deviations)
        roots = jnp.diag(deviations) if self.model.kind in ("full", "tied") else deviations
        return Normals(means, jnp.broadcast_to(roots, (len(means), *roots.shape)))

"""Starts: components chosen one by one, each the best of a few fits to rows not yet explained.

With one row a fit and squared distances this is greedy k-means++ (Arthur and Vassilvitskii, 2007).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.cpu.fusible_primitives import MAX_REDUCTION_SIZE
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.indexing import take_clipped
from jaxfit._backend.matmul import multiply_matrix_vector
from jaxfit._core.pytree import PyTree
from jaxfit._solver.sampling import (
    draw_low_discrepancy_indices,
    draw_uniform,
    fold_in_seed,
    order_valid_rows_first,
)
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.mixture.model import choose
from jaxfit.mixture.table import Table, each_shard

# Minimal samples are drawn from, and judged on, at most this many rows.
_SAMPLE = 1024
# exp(-E log χ²) for one degree of freedom: from the geometric mean of squares to a variance.
_GEOMETRIC = 3.562


class Search(NamedTuple):
    """How a family proposes components. A row's cost is that under its best component so far."""

    trials: int
    size: int  # of a sample
    fit: Callable[[Array], PyTree]  # from samples `(d, size, trials)` to stacked components
    costs: Callable[[PyTree, Array], Array]  # of columns `(d, rows)`, as `(trials, rows)`
    urge: Callable[[Array], Array]  # from a row's cost to its odds of being drawn


def greedy(
    seed: Array, search: Search, columns: Array, weights: Array, count: int, tried: Array | int
) -> tuple[PyTree, Array]:
    """`count` components, each the best of the first `tried` trials, and the rows' mean cost."""
    shards, rows = weights.shape
    # Random numbers follow the row, and not its place in a shard, so sharding changes no draw.
    numbers = jnp.arange(shards * rows, dtype=np.int32).reshape(shards, rows)
    draws = lax.iota(np.int32, search.size * search.trials)

    def add(k: Array, carry: tuple[PyTree, Array, Array]) -> tuple[PyTree, Array, Array]:
        chosen, nearest, _ = carry
        odds = weights * jnp.where(k == 0, 1, search.urge(nearest))
        odds = jnp.where(weights > 0, odds, -1)
        seeds = fold_in_seed(seed, k * len(draws) + draws)
        samples = _draw(seeds, columns, odds, numbers)
        candidates = search.fit(samples.reshape(-1, search.size, search.trials))

        def judge(columns: Array, weights: Array, nearest: Array) -> tuple[Array, Array]:
            # A candidate that is NaN explains nothing.
            costs = search.costs(candidates, columns)
            costs = materialize_result(lambda: jnp.where(costs < nearest, costs, nearest))
            return costs, multiply_matrix_vector(costs, weights)

        costs, totals = each_shard(judge, columns, weights, nearest)
        totals = jnp.where(draws[: search.trials] < tried, jnp.sum(totals, 0), np.inf)
        best = lax.argmin(totals, 0, np.int32)
        winner = jax.tree.map(lambda x: x[best], candidates)
        chosen = choose(lax.iota(np.int32, count) == k, winner, chosen)
        return chosen, lax.dynamic_index_in_dim(costs, best, 1, False), totals[best]

    sample = jax.ShapeDtypeStruct((columns.shape[1], search.size, search.trials), columns.dtype)
    shapes = jax.eval_shape(search.fit, sample)
    blank = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), shapes)
    worst = jnp.full_like(weights, float(np.finfo(weights.dtype).max) ** 0.5)
    chosen, _, mean = run_fori_loop(count, add, (blank, worst, jnp.zeros((), weights.dtype)))
    return chosen, mean


def _draw(seeds: Array, columns: Array, odds: Array, numbers: Array) -> Array:
    """A row for each seed, `(d, seeds)`, about in proportion to `odds`: a race, with no sort."""

    def race(columns: Array, odds: Array, numbers: Array) -> tuple[Array, Array]:
        luck = draw_uniform(seeds[:, None], numbers) + 2.0**-25
        speeds = materialize_result(lambda: odds / luck.astype(odds.dtype))
        top = jnp.max(speeds, 1)
        return take_clipped(columns, _place_of(top, speeds)), top

    picked, speeds = each_shard(race, columns, odds, numbers)
    if len(picked) == 1:
        return picked[0]
    places = jnp.arange(len(picked))[:, None]
    first = jnp.min(jnp.where(speeds == jnp.max(speeds, 0), places, len(picked)), 0)
    return jnp.sum(jnp.where((places == first)[:, None], picked, 0), 0)


def _place_of(top: Array, table: Array) -> Array:
    """Where each row has its greatest entry, `top`. A long `argmax` is not vectorised."""
    count = table.shape[1]
    if not MAX_REDUCTION_SIZE < count < 1 << 24:
        return lax.argmax(table, 1, np.int32)
    places = lax.broadcasted_iota(np.int32, table.shape, 1).astype(np.float32)
    return jnp.min(jnp.where(table == top[:, None], places, count), 1).astype(np.int32)


def from_minimal_samples(
    table: Table,
    size: int,
    fit: Callable[[Array], PyTree],
    residuals: Callable[[PyTree, Array], Array],
    count: int,
) -> Callable[[Array, Array], tuple[PyTree, Array]]:
    """From a restart's seed and number to `count` exact fits and the scale of their noise.

    The cost is the logarithm of the residual, which needs no threshold and forgives outliers.
    """
    columns, weights = lax.stop_gradient((table.columns, table.weights))
    weights = match_batch_sharding(table.census.status, weights)
    eps = float(np.finfo(columns.dtype).eps)
    trials, pool = 32, None
    if weights.size > _SAMPLE:
        pool = order_valid_rows_first(weights[0] > 0)

    def start(seed: Array, number: Array) -> tuple[PyTree, Array]:
        some, shares = columns, weights
        if pool is not None:
            rows = take_clipped(pool[0], draw_low_discrepancy_indices(seed, _SAMPLE, pool[1]))
            some, shares = take_clipped(columns, rows), take_clipped(weights, rows)
            shares /= jnp.sum(shares)

        def costs(candidates: PyTree, columns: Array) -> Array:
            return jnp.log(jnp.square(residuals(candidates, columns)) + eps)

        search = Search(trials, size, fit, costs, lambda cost: jnp.exp(0.25 * cost))
        # The greediest starts are alike, so every fourth takes the best of only a few.
        components, mean = greedy(
            seed, search, some, shares, count, jnp.where(number % 4 == 3, 3, trials)
        )
        return components, jnp.sqrt(_GEOMETRIC * jnp.exp(jnp.minimum(mean, 0)))

    return start

"""`ransac_multi`: several structures among outliers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.result_builder import mask_failed_outputs, select_status
from jaxfit._solver.sampling import derive_seed, draw_uniform
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.consensus import structures
from jaxfit.consensus.blocks import Problem
from jaxfit.consensus.mixture import Mixture
from jaxfit.consensus.neighbours import MOST_ROWS, Layout, Space
from jaxfit.consensus.noise import suited_loss
from jaxfit.consensus.pools import Pools
from jaxfit.consensus.scoring import Judge, as_shares
from jaxfit.geometry import rows
from jaxfit.geometry.custom import charted
from jaxfit.geometry.fitting import distances
from jaxfit.geometry.model import Model
from jaxfit.geometry.refinement import GeometryResult, conclude, objective_at, refine
from jaxfit.nonlinear.levenberg import default_tol

_MOST_MODELS = 64
# The limit on structures times rows. Labelling holds a few floats for each.
_MOST_MEMBERSHIPS = 1 << 28
_FINAL_STEPS = 100


class MultiResult(GeometryResult):
    """The result of `ransac_multi`. Its `steps` is the number of changes that were tried.

    `value`, `stderr` and `covariance` have a row for each of `max_models`, the largest structure
    first, and NaN past `count`.

    Attributes:
        count: The number of structures.
        labels: For each row of the data its structure, which is within the threshold; or -1.
    """

    count: Array
    labels: Array


def ransac_multi(
    key: Array,
    model: Model,
    data: PyTree,
    *,
    threshold: ArrayLike,
    max_models: int = 8,
    weights: ArrayLike | None = None,
) -> MultiResult:
    """Find the structures of one kind that the rows hold, however many there are.

    Labels and values are chosen together, for the likelihood of a mixture in which near rows tend
    to share a structure. Each value is then a minimum of Σᵢ weightsᵢ · loss(distanceᵢ) over its own
    rows, as in `ransac`. The result is `ok` if some structure beats chance.

    >>> import jax, numpy as np, jaxfit as jf
    >>> t = np.arange(20.0)
    >>> points = np.r_[np.c_[t, t], np.c_[t, 30 - t]]
    >>> fit = jf.ransac_multi(jax.random.key(0), jf.geometry.Line(), points, threshold=0.1)
    >>> print(fit.count)
    2

    Args:
        key: A PRNG key.
        model: One of `jf.geometry`'s models, or your own `jf.geometry.Model`.
        data: An array with a row a point or, for matches, a tuple of such arrays.
        threshold: The largest distance of a labelled row, in the data's units.
        max_models: The limit on structures, a Python integer. A `count` this high may be short.
        weights: Shape `(n,)`; zero removes a row, even one that holds NaN.

    Returns:
        A `MultiResult` whose `value` is the stacked parameters.
    """
    key = validation.as_key(key)
    data, weights, dtype = rows.as_rows(model, data, weights)
    if not (validation.is_concrete(max_models) and max_models in range(1, _MOST_MODELS + 1)):
        raise ValueError(
            f"`max_models` must be a Python integer from 1 to {_MOST_MODELS}, not {max_models}. "
            "For more structures, call again on the rows that are labelled -1."
        )
    memberships = int(max_models) * rows.length(data)
    advice = "To fit them, lower `max_models`, or subsample the rows."
    validation.check_limit("`max_models` times the rows", memberships, _MOST_MEMBERSHIPS, advice)
    threshold = validation.as_option("threshold", threshold, dtype, ends="()")
    judge = Judge(charted(model, data, dtype), threshold, "magsac")
    return _ransac_multi(key, judge, data, weights, _Options(int(max_models)))


class _Options(PyTreeNode):
    slots: int = static_field()


@compile_solver
def _ransac_multi(
    key: Array, judge: Judge, data: PyTree, weights: Any, options: _Options
) -> MultiResult:
    length = rows.length(data)
    data, weights = rows.at_least_one(data, weights)
    cloud = rows.Cloud.of(judge.model, data, weights)
    mixture, rounds = _search(
        *lax.stop_gradient((derive_seed(key), judge, cloud, weights)), options.slots
    )
    status = select_status(
        (jnp.any(cloud.weights < 0) | ~(judge.threshold > 0), Status.INVALID),
        (~cloud.finite, Status.NONFINITE),
        (jnp.sum(cloud.weights != 0) < judge.model.sample_size, Status.DEGENERATE),
        (~jnp.any(mixture.active), Status.NO_MATCH),
        default=Status.CONVERGED,
    )
    mixture = mixture._replace(active=mixture.active & (status == Status.CONVERGED.value))
    floats = cloud.weights if weights is None else weights
    (value, costs, stderr, covariance), labels = _finish(judge, data, cloud, floats, mixture)
    count = jnp.sum(mixture.active, dtype=np.int32)
    cost = mask_failed_outputs(
        count > 0, jnp.sum(jnp.where(lax.iota(np.int32, len(costs)) < count, costs, 0))
    )
    return MultiResult(value, cost, rounds, status, stderr, covariance, count, labels[:length])


def _search(
    seed: Array, judge: Judge, cloud: rows.Cloud, weights: Any, slots: int
) -> tuple[Mixture, Array]:
    """The mixture, with a `prior` for every row, and the number of rounds."""
    length = len(cloud.weights)
    some, weights = _subsample(~seed, cloud, weights) if length > MOST_ROWS else (cloud, weights)
    pools = Pools.of(
        judge.model, jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), some.columns), weights, None
    )
    space = Space.of(some)
    neighbours = space.neighbours(structures.PATCH, judge.threshold, seed)
    some = some._replace(weights=match_batch_sharding(neighbours[0, 0], some.weights))
    mixture, rounds = fuse_kernel(functools.partial(structures.find, slots=slots))(
        Problem(judge, some, pools, weights, seed), Layout(space.place(some.columns), neighbours)
    )
    if length > MOST_ROWS:
        mixture = mixture._replace(prior=mixture.prior[:, space.nearest(cloud.columns)])
    return mixture, rounds


def _subsample(seed: Array, cloud: rows.Cloud, weights: Any) -> tuple[rows.Cloud, Any]:
    """The rows that structures are sought among: one from each of `MOST_ROWS` runs of live ones."""
    order, runs = rows.Order.of(len(cloud.weights), weights), lax.iota(np.int32, MOST_ROWS + 1)
    whole, rest = jnp.divmod(jnp.maximum(order.count, MOST_ROWS), MOST_ROWS)
    starts = runs * whole + runs * rest // MOST_ROWS
    luck = draw_uniform(seed, runs[:-1]) * jnp.diff(starts).astype(np.float32)
    ranks = jnp.minimum(starts[:-1] + luck.astype(np.int32), starts[1:] - 1)
    columns, *both = jax.tree.map(
        lambda x: order.pick(x, ranks), (cloud.columns, cloud.weights, weights)
    )
    floats, weights = jax.tree.map(lambda x: jnp.where(ranks < order.count, x, 0), both)
    return cloud._replace(columns=columns, weights=floats), weights


def _finish(
    judge: Judge, data: PyTree, cloud: rows.Cloud, weights: Array, mixture: Mixture
) -> tuple[PyTree, Array]:
    """Each structure fitted to the rows that are most likely its own, and the labels."""
    held, columns = lax.stop_gradient((judge, cloud.columns))
    squares = jax.vmap(lambda value: held.squares(value, columns))(mixture.values)
    odds = jnp.where(cloud.weights != 0, mixture.prior[:-1] * mixture.odds(held, squares), 0)
    slots = lax.iota(np.int32, len(odds))
    owned = (jnp.argmax(odds, 0) == slots[:, None]) & (jnp.max(odds, 0) > mixture.prior[-1])
    order = jnp.argsort(jnp.where(mixture.active, -jnp.sum(owned, 1), 1))

    def fit(slot: tuple[PyTree, Array, Array]) -> tuple[PyTree, Array]:
        start, own, active = slot
        described = _fit_one(judge, cloud, jnp.where(own, weights, 0), start, active)
        near = distances(*lax.stop_gradient((judge.model, described[0], data))) <= judge.threshold
        return described, own & near

    ranked = jax.tree.map(lambda x: x[order], (mixture.values, owned, mixture.active))
    described, members = lax.map(fuse_kernel(fit), ranked)
    return described, jnp.max(jnp.where(members, slots[:, None], -1), 0)


def _fit_one(
    judge: Judge, cloud: rows.Cloud, weights: Array, start: PyTree, active: Array
) -> PyTree:
    model, dtype = judge.model, cloud.weights.dtype
    held, columns, floats = lax.stop_gradient((judge, cloud.columns, weights.astype(dtype)))
    count = jnp.count_nonzero(floats).astype(np.int32)
    loss = suited_loss(held.model, held.squares(start, columns), as_shares(floats), count)
    anchor = held.model.prepare(start, columns, floats)
    objective = objective_at(
        model, anchor, cloud, loss.times(judge.threshold), bounded=True, weights=weights
    )
    tol = jnp.asarray(default_tol(len(floats), dtype), dtype)
    refined = refine(lax.stop_gradient(objective), anchor, jnp.where(active, _FINAL_STEPS, 0), tol)
    status = select_status((active, Status.CONVERGED), default=Status.NO_MATCH)
    return mask_failed_outputs(active, conclude(model, objective, refined, cloud.centres, status))

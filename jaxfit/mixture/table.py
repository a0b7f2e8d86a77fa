"""Rows of data with their weights: checked, scaled, and split as they lie on the devices.

Arrays over rows have a leading axis of shards. Work on rows is mapped over that axis, so the
compiler leaves each shard where it is and only sums travel.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.cpu.fusible_primitives import MAX_REDUCTION_SIZE
from jaxfit._backend.fusion import run_unfused_call
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit._core.result import Status
from jaxfit._solver.iteration import RUNNING
from jaxfit._solver.result_builder import select_status
from jaxfit.linear.products import power_of_two


def as_points(points: Any, weights: Any) -> tuple[Any, Any, np.dtype]:
    """Check and cast `(n,)`, `(n, d)` or `(n, 1, d)` points to `(n, d)`, and their weights."""
    dtype, array = validation.infer_float_dtype(points), validation.as_array("points", points)
    if array.ndim == 3 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(
            f"`points` must have shape (n,) or (n, d), neither zero, not {array.shape}"
        )
    weights = validation.as_weights(weights, dtype, [(len(array),)])
    array = validation.as_data("points", array, dtype, weights, row_axis=0)
    return array[:, None] if array.ndim == 1 else array, weights, dtype


def count_shards(rows: Array) -> int:
    """A number of equal parts of `rows`, none of which spans two devices."""
    # In a `compile_solver` function the mesh is automatic, and any of its axes may split the rows.
    mesh = jax.typeof(rows).sharding.mesh
    return math.gcd(len(rows), math.prod(mesh.shape[axis] for axis in mesh.auto_axes))


def each_shard(fun: Callable[..., PyTree], *arrays: Array) -> PyTree:
    """`vmap(fun)`, which for a single shard leaves `fun` fit for a CPU kernel."""
    if len(arrays[0]) > 1:
        return jax.vmap(fun)(*arrays)
    return jax.tree.map(lambda out: out[None], fun(*(array[0] for array in arrays)))


class Census(NamedTuple):
    """What the weights come to. Solvers see them divided by their sum."""

    total: Array  # the sum, in the caller's units
    observations: Array  # for BIC
    live: Array  # rows
    grain: Array  # the share that one observation has at least
    share: Array  # one, but with the derivative of the shares' sum
    status: Array


def weigh(weights: Array | None, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Array, Census]:
    """Each row's share of the total weight, as an array of `shape`."""
    rows = math.prod(shape)
    if weights is None:
        count = jnp.asarray(rows, dtype)
        census = Census(
            count, count, count, 1 / count, count / rows, jnp.asarray(RUNNING, np.int32)
        )
        return jnp.full(shape, 1 / rows, dtype), census
    given = weights.reshape(shape).astype(dtype)
    held = lax.stop_gradient(given)
    unit = power_of_two(jnp.max(held))
    total = jnp.sum(held / unit)
    status = select_status(
        (~jnp.isfinite(total), Status.NONFINITE),
        (jnp.any(held < 0), Status.INVALID),
        (total == 0, Status.DEGENERATE),
        default=RUNNING,
    )
    total = jnp.where(status == RUNNING, total, 1)
    least = 1 if weights.dtype.kind == "i" else jnp.min(held, where=held > 0, initial=np.inf)
    count, live = validation.count_rows(weights, rows, dtype), jnp.sum(held != 0).astype(dtype)
    shares = jnp.where(status == RUNNING, given, 0) / unit / total
    whole = jnp.sum(shares)
    whole = 1 + (whole - lax.stop_gradient(whole))
    return shares, Census(total * unit, count, live, least / unit / total, whole, status)


def unless_finite(census: Census, finite: Array) -> Census:
    """`census`, reporting data that is not `finite`."""
    spoiled = (census.status == RUNNING) & ~finite
    return census._replace(status=select_status((spoiled, Status.NONFINITE), default=census.status))


class Table(NamedTuple):
    """Finite columns `(shards, d, rows)`, zero in dead rows, and shares `(shards, rows)`."""

    columns: Array
    weights: Array
    low: Array  # of each column, over the live rows
    high: Array
    census: Census

    @classmethod
    def of(cls, rows: Array, weights: Array | None, shards: int = 1) -> "Table":
        shape = shards, len(rows) // shards
        shares, census = weigh(weights, shape, rows.dtype)
        columns = by_column(rows, shards)
        live = True if weights is None else (shares > 0)[:, None]
        finite = jnp.isfinite(columns)
        census = unless_finite(census, jnp.all(finite | jnp.logical_not(live)))
        live &= finite
        columns = jnp.where(live, columns, 0)
        low = jnp.min(jnp.where(live, columns, np.inf), (0, 2))
        high = jnp.max(jnp.where(live, columns, -np.inf), (0, 2))
        low, high = (jnp.where(low <= high, x, 0) for x in (low, high))
        return cls(columns, shares, low, high, census)

    @property
    def size(self) -> Array:
        """The largest magnitude in each column."""
        return jnp.maximum(-self.low, self.high)

    def shift(self, origin: Array) -> "Table":
        """Return x - `origin`, for each column."""
        columns = jnp.where(self.weights[:, None] > 0, self.columns - origin[:, None], 0)
        return self._replace(columns=columns, low=self.low - origin, high=self.high - origin)

    def rescaled(self, unit: Array, origin: Array | None = None) -> "Table":
        """(x - `origin`) / `unit`, for each column."""
        columns, low, high = self.columns / unit[:, None], self.low / unit, self.high / unit
        table = self._replace(columns=columns, low=low, high=high)
        return table if origin is None else table.shift(origin / unit)


def by_column(rows: Array, shards: int) -> Array:
    """`(n, d)` as `(shards, d, n / shards)`."""
    parts = rows.reshape(shards, -1, rows.shape[1])
    return apart(lambda x: jnp.swapaxes(x, 1, 2), parts)


def apart(rearrange: Callable[[Array], Array], array: Array) -> Array:
    """A large transpose as a stage of its own. A small one may join a CPU kernel."""
    return (
        run_unfused_call(rearrange, array) if array.size > MAX_REDUCTION_SIZE else rearrange(array)
    )

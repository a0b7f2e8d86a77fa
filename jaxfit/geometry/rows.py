"""Geometric data, from the user's arrays to centred columns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.indexing import take_clipped
from jaxfit._backend.reductions import compute_sums
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode
from jaxfit._linalg.columns import compute_gram_matrix
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.sampling import order_valid_rows_first
from jaxfit.geometry import algebra
from jaxfit.geometry.model import ChartedModel, Model

# Row numbers pass through float32 when they are drawn.
_MOST_ROWS = 1 << 24


def as_rows(model: Model, data: PyTree, weights: Any) -> tuple[PyTree, Any, np.dtype]:
    """`data`, an array or a tuple of arrays with the same rows, and `weights`, checked and cast."""
    if not isinstance(model, Model):
        raise TypeError(f"`model` must be a model, such as `jf.geometry.Line()`, not {model!r}")
    widths = model.widths if isinstance(model, ChartedModel) else None
    several = isinstance(data, tuple) if widths is None else len(widths[0]) > 1
    if widths and several and not (isinstance(data, (tuple, list)) and len(data) == len(widths[0])):
        raise ValueError(f"`data` for {type(model).__name__} must be a pair of arrays")
    parts = list(data) if several else [data]
    dtype = validation.infer_float_dtype(parts)
    parts = [validation.as_array("data", part) for part in parts]
    if widths:
        parts = [part[:, 0] if part.ndim == 3 and part.shape[1] == 1 else part for part in parts]
    shapes = [part.shape for part in parts]
    if widths and tuple(shape[1:] for shape in shapes) not in [
        tuple((w,) for w in form) for form in widths
    ]:
        wanted = " or ".join(", ".join(f"(n, {width})" for width in form) for form in widths)
        raise ValueError(
            f"`data` for {type(model).__name__} must have shape {wanted}, not {shapes}"
        )
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"the arrays of `data` must have the same number of rows, not {shapes}")
    if shapes[0][0] > _MOST_ROWS:
        raise ValueError(f"`data` has {shapes[0][0]} rows; the limit is 2**24, so subsample it")
    weights = validation.as_weights(weights, dtype, [shapes[0][:1]])
    parts = [validation.as_data("data", part, dtype, weights, row_axis=0) for part in parts]
    return tuple(parts) if several else parts[0], weights, dtype


def length(data: PyTree) -> int:
    """The number of rows."""
    return len(jax.tree.leaves(data)[0])


def at_least_one(data: PyTree, weights: Array | None) -> tuple[PyTree, Array | None]:
    """Empty data as one dead row, which needs no special case."""
    if length(data):
        return data, weights
    return jax.tree.map(lambda p: jnp.zeros((1, *p.shape[1:]), p.dtype), data), jnp.zeros(
        1, np.int32
    )


def to_columns(data: PyTree) -> PyTree:
    """Each array with its rows on the last axis, where the arithmetic vectorises."""
    return jax.tree.map(lambda part: jnp.moveaxis(part, 0, -1), data)


def errors(error: Any, value: PyTree, columns: PyTree) -> list[Array]:
    """Each entry of `error(value, row)`, for every row."""

    def entries(row: PyTree) -> list[Array]:
        parts = jax.tree.leaves(error(value, row))
        return [entry for part in parts for entry in (part.ravel() if part.ndim else [part])]

    return jax.vmap(entries, -1)(columns)


def squared_distances(error: Any, value: PyTree, columns: PyTree) -> Array:
    """The squared length of `error(value, row)` for every row."""
    first, *others = errors(error, value, columns)
    return sum((entry * entry for entry in others), first * first)


class Order(PyTreeNode):
    """The rows to sample from: the first `count` of `rows`, or of all if that is None."""

    rows: Array | None
    count: Array

    @classmethod
    def of(cls, length: int, weights: Array | None, priority: Array | None = None) -> "Order":
        if weights is None and priority is None:
            return cls(None, jnp.asarray(length, np.int32))
        live = jnp.ones(length, bool) if weights is None else weights != 0
        return cls(*order_valid_rows_first(live, priority))

    def pick(self, array: Array, ranks: Array) -> Array:
        """The columns of `array` at these places in the order."""
        return gather(array, ranks if self.rows is None else take_clipped(self.rows, ranks))


def gather(array: Array, rows: Array) -> Array:
    """These entries of the last axis."""
    if array.ndim == 2:  # a gather a coordinate keeps the rows on the last axis
        return jnp.stack([take_clipped(coordinate, rows) for coordinate in array])
    return take_clipped(array, rows)


class Cloud(NamedTuple):
    """Data as solvers use it: centred, with rows on the last axis and dead rows overwritten."""

    columns: PyTree
    weights: Array  # floats, with ones for none
    centres: PyTree
    resolution: Array  # the rounding error of a coordinate
    finite: Array

    @classmethod
    def of(cls, model: ChartedModel, data: PyTree, weights: Array | None) -> "Cloud":
        parts, structure = jax.tree.flatten(to_columns(data))
        dtype = parts[0].dtype
        if weights is not None:
            parts = [validation.fill_masked_rows(part, weights != 0, -1) for part in parts]
        floats = jnp.ones(parts[0].shape[-1], dtype) if weights is None else weights.astype(dtype)

        live = (floats != 0).astype(dtype)
        coordinates = [c for part in parts for c in lax.stop_gradient(part).reshape(-1, len(live))]
        bulk = live * sum(jnp.abs(c) for c in coordinates)
        count, size, *totals = compute_sums([live, bulk, *(live * c for c in coordinates)])
        means = iter(totals)
        centres = []
        for part, centred in zip(parts, model.centred, strict=False):
            mean = jnp.stack([next(means) for _ in range(part.size // len(live))]).reshape(
                part.shape[:-1]
            )
            centres.append(mean * safe_reciprocal(count) if centred else jnp.zeros_like(mean))
        columns = [part - centre[..., None] for part, centre in zip(parts, centres, strict=True)]
        resolution = float(np.finfo(dtype).eps) * size * safe_reciprocal(count) / len(coordinates)
        typical = size * safe_reciprocal(count)  # solvers square it
        finite = jnp.all(jnp.isfinite(floats)) & ((count == 0) | jnp.isfinite(typical * typical))
        unflatten = jax.tree.unflatten
        return cls(
            unflatten(structure, columns), floats, unflatten(structure, centres), resolution, finite
        )


def hypotheses(
    model: ChartedModel, columns: PyTree, order: Order, ranks: Array
) -> tuple[PyTree, Array]:
    """The solutions for samples `ranks`, `(sample_size, h)`, and which of them are usable.

    The `roots` · h solutions lie along the last axis of each leaf.
    """

    samples = fuse_kernel(lambda: jax.tree.map(lambda part: order.pick(part, ranks), columns))()
    values = model.solve_block(samples)
    return values, usable(model, values)


def usable(model: ChartedModel, values: PyTree) -> Array:
    """Which values, along the last axis, are finite and allowed."""

    def check(value: PyTree) -> Array:
        total = sum(entry for leaf in jax.tree.leaves(value) for entry in leaf.ravel())
        return jnp.isfinite(total) & model.allows(value)

    return jax.vmap(check, -1)(values)


def blank_value(model: ChartedModel, columns: PyTree) -> PyTree:
    """A value of NaNs."""
    samples = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((*x.shape[:-1], model.sample_size, 1), x.dtype), columns
    )
    shapes = jax.eval_shape(_solve_block, model, samples)
    return jax.tree.map(lambda leaf: jnp.full(leaf.shape[:-1], np.nan, leaf.dtype), shapes)


@jax.jit  # traced once for each kind of model
def _solve_block(model: ChartedModel, samples: PyTree) -> PyTree:
    return model.solve_block(samples)


def pick_hypothesis(values: PyTree, index: Array) -> PyTree:
    """One of the solutions that `hypotheses` returns."""
    return jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, -1, False), values)


def moments(points: Array, weights: Array) -> Array:
    """The covariance of weighted `(d, n)` points."""
    total, *sums = compute_sums([weights, *(weights * coordinate for coordinate in points)])
    share = safe_reciprocal(total)
    root = jnp.sqrt(weights * share)
    return compute_gram_matrix(
        [root * (x - part * share) for x, part in zip(points, sums, strict=True)]
    )


def is_flat(points: Array, weights: Array, dimensions: int, threshold: Array) -> Array:
    """Whether weighted `(d, n)` points spread past `threshold` in fewer than `dimensions` ways."""
    covariance = moments(points, weights)
    total = algebra.add(covariance[k, k] for k in range(len(points)))
    shape = covariance / total
    # Sums of products of 1, 2 and 3 variances. Each over the last is about the next variance.
    products = [jnp.ones_like(total)]
    if len(points) == 3:
        cofactors = algebra.cofactors(shape)
        products.append(algebra.add(cofactors[k, k] for k in range(3)))
    products.append(algebra.dot(shape[0], algebra.cofactors(shape)[0]))
    floor = jnp.square(threshold) / total + 4 * float(np.finfo(total.dtype).eps)
    wide = floor < 1
    for k in range(1, dimensions):
        wide &= products[k] > floor * products[k - 1]
    return ~wide

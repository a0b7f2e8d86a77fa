"""A fitted function, and its evaluation in blocks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.chunking import map_row_blocks
from jaxfit._core.pytree import PyTree, PyTreeNode, register_serialization, static_field
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit.interpolate.neighbors import Tree
from jaxfit.interpolate.patch import Basis, Expansion, Patch
from jaxfit.linear.coordinates import as_queries, at_queries
from jaxfit.linear.design import Rows
from jaxfit.linear.matrix import Matrix

# Entries in the kernel matrix of one block of queries, or in those of one block of patches.
_BLOCK = 1 << 21
_LOCAL_BLOCK = 1 << 17


@register_serialization
class Neighborhoods(PyTreeNode):
    """The data of a local fit, which solves for each query on its nearest points."""

    rows: Rows
    tree: Tree
    basis: Basis
    smoothing: Array
    neighbors: int = static_field()

    def patch(self, point: Array, row: Array | None = None) -> Patch:
        return Patch.of(self.gather_neighbors(point, row), self.basis)

    def gather_neighbors(self, point: Array, row: Array | None = None) -> Rows:
        """Around `point`. If that is the data's own `row`, it comes first, on top of the others."""
        numbers, squares = self.tree.nearest(point, self.neighbors + (row is not None))
        if row is not None:
            numbers = jnp.where(numbers == row, numbers[0], numbers)
            numbers = jnp.append(row, numbers[1:])
        live = squares < np.inf
        columns, targets, weights = (
            jnp.where(live, jnp.take(part, numbers, -1, mode="clip"), 0)
            for part in (self.rows.columns, self.rows.targets, self.rows.each_weight())
        )
        return Rows(Matrix(columns), targets, weights)

    def around(self, row: Array) -> Patch:
        return self.patch(self.rows.columns[:, row], row)

    def each(self, fun: Callable[[Array], PyTree], items: Array) -> PyTree:
        """`fun`, which solves one patch, over many."""
        return map_row_blocks(jax.vmap(fun), items, _LOCAL_BLOCK // self.neighbors**2)

    def __call__(self, points: Array) -> Array:
        return self.each(lambda at: self.patch(at).fit(self.smoothing)(at[:, None])[0], points)


@register_serialization
class Interpolant(PyTreeNode):
    """A fitted function. Call it on points shaped like those that it was fitted to."""

    model: Expansion | Neighborhoods
    origin: Array
    flat: bool = static_field()  # whether the points were plain numbers
    value_shape: tuple[int, ...] = static_field()

    def __call__(self, points: ArrayLike) -> Array:
        """The values at `points`: any shape if fitted to `(n,)`, and otherwise `(..., d)`."""
        return _evaluate(self, as_queries("points", points, self.origin, flat=self.flat))


@compile_solver
def _evaluate(function: Interpolant, parts: Array) -> Array:
    shape = parts.shape[1:-1] + function.value_shape
    if parts.size == 0:
        return jnp.zeros(shape, parts.dtype)
    return at_queries(_at_points, function, parts).reshape(shape)


def _at_points(function: Interpolant, points: Array) -> Array:
    model = function.model
    if isinstance(model, Neighborhoods):
        return model(points)
    size = _BLOCK // len(model.radial) // max(points.shape[1] // 8, 1)
    return map_row_blocks(lambda block: model(block.T), points, size)

"""One kind of residual over all of its rows: its cost, and its Jacobian as a block a row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxfit._backend.tuning import MAX_SEPARATE_COLUMNS
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._tracing.traced_function import TracedFunction
from jaxfit.nonlinear.objective import Objective
from jaxfit.nonlinear.sparse import blocks
from jaxfit.nonlinear.sparse.blocks import Groups


class Rows(PyTreeNode):
    """A `Predictor` from groups to residuals of `shape` (d, n).

    Attributes:
        function: `function(*blocks, *data)` for one row.
        names: The group of each block that a row reads.
        indices: For each of those, which block each row reads.
        data: Arrays whose last axis is rows.
    """

    function: TracedFunction
    names: tuple[str, ...] = static_field()
    indices: list[Array]
    data: list[Array]
    shape: tuple[int, int] = static_field()

    def gather(self, groups: Groups) -> list[PyTree]:
        return [
            jax.tree.map(lambda array, index=index: blocks.take(array, index), groups[name])
            for name, index in zip(self.names, self.indices, strict=True)
        ]

    def one(self, read: list[PyTree], data: list[Array]) -> Array:
        dtype = jax.tree.leaves(read)[0].dtype
        parts = jax.tree.leaves(self.function(*read, *data))
        return jnp.concatenate([part.ravel().astype(dtype) for part in parts])

    def __call__(self, groups: Groups) -> Array:
        return jax.vmap(self.one, -1, -1)(self.gather(groups), self.data)

    def with_jacobians(self, groups: Groups) -> tuple[Array, list[Array]]:
        """The residuals, and for each block read their derivatives, shape `(k, d, n)`."""
        size = self.shape[0]

        def differentiate(read: list[PyTree], data: list[Array]) -> tuple[Array, PyTree]:
            residual, pull_back = jax.vjp(lambda read: self.one(read, data), read)
            units = jnp.eye(size, dtype=residual.dtype)
            # Separate passes are three times as fast as one `vmap`, which puts rows first.
            if size <= MAX_SEPARATE_COLUMNS:
                return residual, [pull_back(unit)[0] for unit in units]
            return residual, jax.vmap(pull_back)(units)[0]

        def convert(gradients: list[PyTree]) -> list[Array]:
            return list(map(blocks.in_coordinates, read, gradients))

        read = self.gather(groups)
        residual, gradients = jax.vmap(differentiate, -1, -1)(read, self.data)
        if size > MAX_SEPARATE_COLUMNS:
            return residual, jax.vmap(convert, out_axes=1)(gradients)
        return residual, [jnp.stack(rows, 1) for rows in zip(*map(convert, gradients), strict=True)]


class Linearised(NamedTuple):
    """A term's share of ‖Jδ + r‖, weighted for its loss."""

    residual: Array  # (d, n)
    jacobians: list[Array]  # (k, d, n) for each block read
    bounded_square: Array  # ‖residual‖², with the share of an extreme outlier bounded


class Term(PyTreeNode):
    """`share` times the cost of `objective`, whose predictor is `Rows`."""

    objective: Objective
    share: Array

    @property
    def rows(self) -> Rows:
        return self.objective.predict  # type: ignore[return-value]

    def cost(self, groups: Groups) -> Array:
        objective = self.objective
        return self.share * jnp.sum(objective.weigh(objective.rows(self.rows(groups)).cost))

    def linearise(self, groups: Groups) -> tuple[Array, Linearised]:
        objective = self.objective
        prediction, jacobians = self.rows.with_jacobians(groups)
        scored = objective.rows(prediction)
        root = objective.root_weight(scored) * jnp.sqrt(self.share)
        jacobians = [objective.mask(j) * (root / objective.loss.scale) for j in jacobians]
        cost = self.share * jnp.sum(objective.weigh(scored.cost))
        residual = scored.residual * root
        if not objective.is_robust:
            return cost, Linearised(residual, jacobians, jnp.sum(residual * residual))
        squares, _ = objective.bound_outliers(scored, root)
        return cost, Linearised(residual, jacobians, self.share * jnp.sum(squares))

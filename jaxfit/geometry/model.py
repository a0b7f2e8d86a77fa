"""What a geometric model provides, and what it gets in return."""

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._core.pytree import PyTree, PyTreeNode
from jaxfit._core.validation import ArrayLike

if TYPE_CHECKING:
    from jaxfit.geometry.refinement import GeometryResult
    from jaxfit.losses import Loss

Pair = tuple[Array, Array]


class Model(PyTreeNode):
    """Base class of the models that `jf.ransac` fits.

    A model of your own needs `sample_size`, `solve` and `error`. Annotated fields are traced.

    >>> import jax, jax.numpy as jnp, jaxfit as jf
    >>> class Level(jf.geometry.Model):
    ...     sample_size = 1
    ...     def solve(self, points):
    ...         return points[0, 1]
    ...     def error(self, height, point):
    ...         return point[1] - height
    >>> points = [[0, 5], [1, 5], [2, 9], [3, 5], [4, 5], [5, 0], [6, 5]]
    >>> print(jf.ransac(jax.random.key(0), Level(), points, threshold=0.1).value)
    5.0

    Attributes:
        sample_size: The number of rows that `solve` takes.
        roots: The number of solutions that `solve` returns. If more than one, they are stacked
            along a leading axis.
    """

    sample_size: ClassVar[int]
    roots: ClassVar[int] = 1

    def solve(self, sample: PyTree) -> PyTree:
        """The value that fits `sample`, which is `sample_size` rows of the data; NaN for none."""
        raise NotImplementedError(f"{type(self).__name__} must define `solve`")

    def error(self, value: PyTree, row: PyTree) -> PyTree:
        """A signed scalar, vector or tuple whose length is one row's distance from `value`."""
        raise NotImplementedError(f"{type(self).__name__} must define `error`")

    def allows(self, value: PyTree) -> Array | bool:
        """Whether `value` is acceptable. Sampling and refinement both obey this."""
        return True

    def residuals(self, value: PyTree, data: PyTree) -> Array:
        """The distance of each row of `data` from `value`, shape `(n,)`, in the data's units."""
        from jaxfit.geometry.fitting import residuals

        return residuals(self, value, data)

    def fit(
        self, data: PyTree, *, weights: ArrayLike | None = None, loss: "Loss | None" = None
    ) -> "GeometryResult":
        """Minimise Σᵢ weightsᵢ · loss(distanceᵢ) over all rows; by default half the squares.

        >>> import jaxfit as jf
        >>> line = jf.geometry.Line().fit([[0, 2], [1, 2], [5, 2]]).value
        >>> print(line.normal.round(4) + 0, line.offset.round(4))
        [0. 1.] 2.0
        """
        from jaxfit.geometry.fitting import fit

        return fit(self, data, weights, loss)


class ChartedModel(Model):
    """A model with coordinates of its own to refine in, as every built-in one has.

    Solvers call these methods with each array of the data moved to have its mean at the origin,
    unless `centred` says otherwise, and pass the value through `publish` at the end.

    Attributes:
        widths: The number of columns of each array of the data; one tuple for each form allowed.
        centred: Which arrays of the data are moved.
        entries: The number of scalars that `error` returns.
        freedom: The number of coordinates that `perturb` takes.
    """

    widths: ClassVar[tuple[tuple[int, ...], ...]]
    centred: ClassVar[tuple[bool, ...]] = (True, True)
    freedom: ClassVar[int]
    entries: ClassVar[int] = 1

    @property
    def dimensions(self) -> int:
        """The degrees of freedom. `freedom` can be more, if some coordinates do nothing."""
        return min(self.freedom, self.sample_size * self.entries)

    def for_data(self, widths: tuple[int, ...], dtype: Any) -> Self:
        """This model, checked and specialised for data of these widths."""
        return self

    def solve_block(self, samples: PyTree) -> PyTree:
        """`solve` for h samples, whose arrays have the shape `(..., sample_size, h)`.

        The `roots` · h solutions lie along the last axis of each leaf, root by root.
        """

        def solve(sample: PyTree) -> PyTree:
            return self.solve(jax.tree.map(lambda part: jnp.moveaxis(part, -1, 0), sample))

        solved = jax.vmap(solve, -1, -1)(samples)
        if self.roots == 1:
            return solved
        return jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, -2), x.ndim - 2), solved)

    def perturb(self, value: PyTree, step: Array) -> PyTree:
        """The value at the coordinates `step` from a prepared `value`."""
        raise NotImplementedError

    def publish(self, value: PyTree, centres: PyTree) -> PyTree:
        """The value for the user's data, given the `centres` that were subtracted from it."""
        raise NotImplementedError

    def essence(self, value: PyTree) -> PyTree:
        """All that `error` computes from `value` before it looks at a row."""
        return value

    def error_from(self, essence: PyTree, row: PyTree) -> PyTree:
        """`error`, given the value's `essence`."""
        return self.error(essence, row)

    def published_error(self, value: PyTree, row: PyTree) -> PyTree:
        """`error` for a published value."""
        return self.error(value, row)

    def prepare(self, value: PyTree, columns: PyTree, weights: Array) -> PyTree:
        """`value`, ready to be perturbed on these weighted rows."""
        return value

    def moves(self, anchor: PyTree) -> Array:
        """Which coordinates have any effect on a prepared value."""
        return jnp.ones(self.freedom, bool)

    def is_degenerate(self, columns: PyTree, inliers: Array, threshold: Array) -> Array:
        """Whether the inliers leave the model undetermined, to within `threshold`."""
        return jnp.zeros((), bool)

    def is_ambiguous(self, value: PyTree, columns: PyTree, weights: Array, floor: Array) -> Array:
        """Whether other values fit these rows as well, to within their noise or `floor`."""
        return jnp.zeros((), bool)


class BlockModel(ChartedModel):
    """A model that defines `solve_block`, and gets `solve` from it."""

    def solve(self, sample: PyTree) -> PyTree:
        values = self.solve_block(jax.tree.map(lambda part: part.T[..., None], sample))
        return jax.tree.map(
            lambda leaf: leaf[..., 0] if self.roots == 1 else jnp.moveaxis(leaf, -1, 0), values
        )

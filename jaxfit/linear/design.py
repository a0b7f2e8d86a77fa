"""The rows of a linear problem: checked on the host, then masked and vetted when traced."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.cpu.fusible_primitives import MAX_KERNEL_ARRAY_SIZE
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, register_serialization
from jaxfit._core.result import Result, Status
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._solver.implicit_diff import call_with_gradient_mask, stop_gradient_unless
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit._tracing.sharding import replicate_on_mesh
from jaxfit.linear.matrix import Matrix
from jaxfit.linear.products import all_finite

# Square matrices of this order are factored; the next power of two would need 4 GB each.
LARGEST_ORDER = 1 << 14
# The numbers in a working array that is larger than the data.
MOST_NUMBERS = 1 << 30


@register_serialization
class Rows(PyTreeNode):
    """A and b. In every array but the matrix, the rows of the problem run along the last axis.

    Attributes:
        targets: Shape `(k, n)`, for k right-hand sides.
        weights: Floats of shape `(n,)`, or None for ones.
    """

    matrix: Matrix
    targets: Array
    weights: Array | None

    @property
    def columns(self) -> Array:
        """Shape `(p, n)`. This transposes a matrix that lies by row."""
        return self.matrix.columns

    def weighted_matrix(self) -> Matrix:
        """A, with each row times the root of its weight."""
        if self.weights is None:
            return self.matrix
        roots = self.matrix.down(safe_sqrt(self.weights))
        return self.matrix.map(lambda array: array * roots)

    def weigh(self, array: Array) -> Array:
        """`array`, whose last axis is rows, times the weights."""
        return array if self.weights is None else array * self.weights

    def weigh_by_root(self, array: Array) -> Array:
        """`array`, whose last axis is rows, times the roots of the weights."""
        return array if self.weights is None else array * safe_sqrt(self.weights)

    def each_weight(self) -> Array:
        """The weights, spelled out."""
        return self.weigh(jnp.ones_like(self.targets[0]))

    def centred(self) -> tuple["Rows", Array, Array]:
        """These rows less their weighted means, and the means of the columns and targets."""
        share = self.each_weight() * safe_reciprocal(compute_sum(self.each_weight()))
        live = share != 0

        def centre(matrix: Matrix) -> tuple[Matrix, Array]:
            # Going by way of a live entry makes a constant vector exactly zero.
            entry = matrix.row(jnp.argmax(live))
            shifted = matrix.map(lambda array: array - matrix.across(entry))
            rest = shifted.overlaps(share)
            return shifted.map(
                lambda array: jnp.where(matrix.down(live), array - matrix.across(rest), 0)
            ), entry + rest

        (matrix, column_means), (targets, means) = centre(self.matrix), centre(Matrix(self.targets))
        return Rows(matrix, targets.array, self.weights), column_means, means


def stacked(parts: Sequence[Rows]) -> Rows:
    """The rows of all the parts, by column."""
    if len(parts) == 1:
        return parts[0].replace(matrix=Matrix(parts[0].columns))
    return Rows(
        Matrix(jnp.hstack([part.columns for part in parts])),
        jnp.hstack([part.targets for part in parts]),
        jnp.concatenate([part.each_weight() for part in parts]),
    )


class Design(PyTreeNode):
    """A `(n, p)`, b `(n,)` or `(n, k)`, and the weights, as the caller gave them."""

    matrix: Array
    targets: Array
    weights: Array | None

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    def rows(self, *, by_column: bool = False) -> Rows:
        """The same, with zeros in the dead rows. Ask for `by_column` if `columns` will be read."""
        matrix, targets = Matrix.of(self.matrix), self.targets.reshape(len(self.targets), -1).T
        matrix = Matrix(matrix.columns) if by_column else matrix
        if self.weights is None:
            return Rows(matrix, targets, None)
        live = self.weights != 0
        return Rows(
            matrix.replace(array=jnp.where(matrix.down(live), matrix.array, 0)),
            jnp.where(live, targets, 0),
            jnp.where(live, self.weights.astype(self.dtype), 0),
        )

    def is_finite(self) -> Array:
        """Whether the live rows and their weights hold no NaN or infinity."""
        rows = self.rows()
        parts = [rows.matrix.array, rows.targets] + ([] if rows.weights is None else [rows.weights])
        if self.matrix.size > MAX_KERNEL_ARRAY_SIZE:
            if rows.weights is None:  # which needs no transpose
                parts[0] = self.matrix
            return functools.reduce(jnp.logical_and, map(all_finite, parts))
        return all_finite(jnp.vstack(parts))

    def count(self) -> Array:
        """The number of observations."""
        return validation.count_rows(self.weights, len(self.matrix), self.dtype)

    def like_targets(self, array: Array) -> Array:
        """`array`, whose first axis is right-hand sides, with that axis where b has it."""
        return array[0] if self.targets.ndim == 1 else jnp.moveaxis(array, 0, -1)


def as_design(
    A: Any, b: Any, weights: Any, *, several: bool = False, factored: bool = True
) -> Design:
    """Check and cast.

    With `several`, b may have a column for each right-hand side. `factored` says that the solver
    forms a Gram matrix over the shorter side of A.
    """
    dtype = validation.infer_float_dtype(A, b)
    matrix, targets = validation.as_array("A", A), validation.as_array("b", b)
    if matrix.ndim != 2 or matrix.size == 0:
        hint = "; for one column, pass `A[:, None]`" if matrix.ndim == 1 else ""
        raise ValueError(f"`A` must have shape (n, p), neither zero, not {matrix.shape}{hint}")
    count = len(matrix)
    if targets.shape[:1] != (count,) or targets.ndim > 1 + several or targets.size == 0:
        allowed = f"({count},) or ({count}, k)" if several else f"({count},)"
        raise ValueError(f"`b` must have shape {allowed}, like the rows of A, not {targets.shape}")
    if factored:
        advice = "`elastic_net`, which is ridge at `l1_ratio=0`, forms no such square matrix."
        validation.check_limit("the shorter side of `A`", min(matrix.shape), LARGEST_ORDER, advice)
    unknowns = matrix.shape[1] * (targets.size // count)
    advice = "Fit some columns of `b` at a time."
    validation.check_limit("the columns of `A` times those of `b`", unknowns, MOST_NUMBERS, advice)
    weights = validation.as_weights(weights, dtype, [(count,)])
    matrix = validation.as_data("A", matrix, dtype, weights, row_axis=0)
    return Design(matrix, validation.as_data("b", targets, dtype, weights, row_axis=0), weights)


def as_strength(name: str, value: Any, dtype: np.dtype, size: int) -> Any:
    """A penalty's weight: one number, or `size` of them."""
    array = validation.as_floats(name, value, dtype)
    if array.shape not in ((), (size,)):
        raise ValueError(f"`{name}` must be a scalar or have shape ({size},), not {array.shape}")
    if validation.is_concrete(array) and not is_strength(np.asarray(array)):
        raise ValueError(f"`{name}` must be finite and not negative")
    return array


def is_strength(value: Any) -> Any:
    """Whether every entry is finite and not negative."""
    return ((value >= 0) & (value < np.inf)).all()


def vetted[Options, Outcome: Result](
    solve: Callable[[Design, Options], Outcome], design: Design, options: Options, valid: Any = True
) -> Outcome:
    """`solve(design, options)`, or a blank result with no gradient if the input is flawed.

    `valid` says whether the traced options keep their rules.
    """
    invalid, empty, finite = ~jnp.asarray(valid), jnp.asarray(False), design.is_finite()
    if design.weights is not None:
        invalid, empty = invalid | jnp.any(design.weights < 0), jnp.all(design.weights == 0)
    sound = ~invalid & finite & ~empty
    result = call_with_gradient_mask(
        sound, lambda given: replicate_on_mesh(solve(*given)), (design, options)
    )
    status = select_status(
        (invalid, Status.INVALID),
        (~finite, Status.NONFINITE),
        (empty, Status.DEGENERATE),
        default=result.status,
    )
    found = sound & (status <= Status.DEGENERATE.value)
    shown = mask_failed_outputs(found, stop_gradient_unless(has_gradient(status), result))
    return shown.replace(status=status, steps=jnp.where(sound, result.steps, 0))


def direct_status(x: Array, *, determined: Any = True) -> Array:
    """The status of a solver that takes no steps."""
    return select_status(
        (~all_finite(x), Status.NONFINITE),
        (~jnp.asarray(determined), Status.DEGENERATE),
        default=Status.CONVERGED,
    )


def default_gap(dtype: np.dtype) -> float:
    """The `tol` of the convex solvers."""
    return 1e-5 if dtype == np.float32 else 1e-9

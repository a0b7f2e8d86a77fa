"""A sum of losses over rows, and the weighted least-squares problem that matches it at a point."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional, run_while_loop
from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.reductions import compute_sum, compute_sums, reduce_axis
from jaxfit._backend.tuning import MAX_SEPARATE_COLUMNS
from jaxfit._core.pytree import PyTree, PyTreeNode, static_field
from jaxfit._linalg.columns import Columns, join_segments
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._solver.loss_tail import integrate_tail
from jaxfit.losses import Absolute, Loss, Squared
from jaxfit.nonlinear.parameters import Chart

# Up to this many entries of a row are handled as separate vectors.
_FEW_ENTRIES = 4
# In a stopping test, a row counts as at most this many typical rows.
_MAX_ROW_SHARE = 100
# The absolute residuals at the start sum to this in their own units, and can then fall far.
TYPICAL_TOTAL = 2.0**20


class Predictor(Protocol):
    """A pytree that maps parameters to an array of `shape` (d, n).

    One whose parameters are a vector may have `slopes(x)`, a list of its derivatives by each entry.
    """

    @property
    def shape(self) -> tuple[int, int]: ...

    def __call__(self, parameters: PyTree, /) -> Array: ...


class Rows(NamedTuple):
    """The rows at one point, in units of the loss's scale. Dead rows hold zeros."""

    residual: Array  # (d, n)
    precision: Array  # broadcasts to (d, n): the inverse variance that the likelihood gives
    square: Array  # (n,): what the loss is applied to
    slope: Array  # (n,): the loss's weight
    cost: Array  # (n,): the loss
    typical_term: Array  # `slope` · `square` of an ordinary row


class Objective(PyTreeNode):
    """Σ weight · loss(‖predict(parameters) - observed‖), over n rows of d entries.

    Attributes:
        observed: Shape `(d, n)`, or None for zeros.
        resolution: The rounding error of a residual, where nothing is `observed`.
        poisson: Whether a row's squared residual is its Poisson deviance.
    """

    predict: Predictor
    chart: Chart
    loss: Loss
    observed: Array | None = None
    weights: Array | None = None
    poisson: bool = static_field(default=False)
    resolution: Array | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """(d, n)."""
        return self.predict.shape

    @property
    def is_plain(self) -> bool:
        """Whether the cost is half the squared length of the weighted residuals."""
        return isinstance(self.loss, Squared) and not self.poisson

    @property
    def is_robust(self) -> bool:
        return not isinstance(self.loss, Squared)

    @property
    def has_free_unit(self) -> bool:
        """Whether the loss's scale changes only the units of the cost."""
        return self.loss.scale_free and not self.poisson

    @property
    def has_corner(self) -> bool:
        """Whether the loss has a corner at zero, which the iteration rounds off."""
        return isinstance(self.loss, Absolute)

    def prediction(self, x: Array) -> Array:
        return self.predict(self.chart.point(self.chart.split(x)))

    def mask(self, array: Array, filler: float = 0) -> Array:
        """`array`, whose last axis is rows, with the dead rows overwritten."""
        return array if self.weights is None else jnp.where(self.weights != 0, array, filler)

    def weigh(self, array: Array) -> Array:
        """`array`, whose last axis is rows, times the weights."""
        return array if self.weights is None else self.weights.astype(array.dtype) * array

    def rows(self, prediction: Array, *, blur: float | None = None) -> Rows:
        """Score a prediction. `Absolute` is rounded off within `blur` typical residuals of zero."""
        residual = self._subtract_observed(prediction)
        residual = self._scale_residual(residual)
        if self.poisson and self.observed is not None:
            mean, count = self.mask(prediction, 1), self.mask(self.observed, 1)
            precision = safe_reciprocal(mean[0] if len(mean) == 1 else mean)
            square = _total(_deviance(mean, count), jnp.positive) / self.loss.scale**2
        else:
            precision = jnp.ones((), residual.dtype)
            square = _total(residual, jnp.square)
        if not self.has_corner:
            slope, cost = self.loss.slope(square), self.loss.profile(square)
            return Rows(residual, precision, square, slope, cost, jnp.ones((), cost.dtype))
        typical = self.estimate_typical_length(jnp.sqrt(lax.stop_gradient(square)))
        floor = get_corner_square(typical, blur)
        raised = jnp.where(square < floor, floor, square)
        slope = self.loss.slope(raised)
        return Rows(residual, precision, square, slope, 0.5 * (square + raised) * slope, typical)

    def _subtract_observed(self, prediction: Array) -> Array:
        return self.mask(prediction if self.observed is None else prediction - self.observed)

    def _scale_residual(self, residual: Array) -> Array:
        """In units of the loss's scale. A robust loss clips what would overflow if squared."""
        if self.is_robust:
            limit = _get_max_residual(residual.dtype) * self.loss.scale
            # The second term keeps an infinite residual from becoming finite.
            residual = jnp.clip(residual, -limit, limit) + 0 * lax.stop_gradient(residual)
        return residual * (1 / self.loss.scale)

    def compute_clipped_cost(self, prediction: Array) -> Array:
        """What the clipped rows cost beyond `Rows.cost`, in the user's units."""
        entries = jnp.abs(self._subtract_observed(prediction))
        limit = _get_max_residual(entries.dtype) * jnp.asarray(self.loss.scale, entries.dtype)

        def compute_tail() -> Array:
            largest = reduce_axis(jnp.maximum, entries, 0)
            return compute_sum(self.weigh(integrate_tail(self.loss, largest, limit)))

        return run_conditional(jnp.any(entries > limit), compute_tail, jnp.zeros((), entries.dtype))

    def estimate_typical_length(self, lengths: Array) -> Array:
        """The squared mean of √`lengths`, trimmed while that removes a fifth of the mean or more.

        Unlike a median, it stays positive when half of the rows are fitted exactly.
        """
        held = self.replace(weights=lax.stop_gradient(self.weights))
        roots = jnp.sqrt(self.mask(lengths))

        def compute_trimmed_mean(limit: Array | float) -> tuple[Array, Array]:
            is_kept = (~(roots > limit)).astype(roots.dtype)
            total, count = compute_sums(list(map(held.weigh, [roots * is_kept, is_kept])))
            return total * safe_reciprocal(count), count

        def trim(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            mean, kept_count = compute_trimmed_mean(2.2 * carry[0])
            is_lower = (mean > 0) & (mean < 0.8 * carry[0]) & (kept_count > min_kept_count)
            return jnp.where(is_lower, mean, carry[0]), is_lower

        mean, count = compute_trimmed_mean(np.inf)
        min_kept_count = count / 2
        return jnp.square(run_while_loop(lambda carry: carry[1], trim, (mean, mean > 0))[0])

    def bound_outliers(self, rows: Rows, root_weight: Array) -> tuple[Array, Array]:
        """Each row's weighted square and its `rounding`, bounded so that none sets a tolerance."""
        term, limit = rows.slope * rows.square, _MAX_ROW_SHARE * rows.typical_term
        is_bounded = (term > limit) | (
            rows.square > _MAX_ROW_SHARE**4 * jnp.square(rows.typical_term)
        )
        return self.weigh(jnp.minimum(term, limit)), jnp.where(
            is_bounded, 0, self.rounding(root_weight)
        )

    def root_weight(self, rows: Rows) -> Array:
        """What multiplies the residual and the Jacobian in the matching least-squares problem."""
        return safe_sqrt(self.weigh(rows.slope) * rows.precision)

    def rounding(self, root_weight: Array) -> Array:
        """The square of each row's rounding error, going by the size of what was observed."""
        if self.observed is None:
            error = 0 if self.resolution is None else self.resolution / self.loss.scale
            return jnp.square(root_weight * error).reshape(self.shape[1])
        eps = float(np.finfo(root_weight.dtype).eps)
        return _total(root_weight * self.mask(self.observed) * (eps / self.loss.scale), jnp.square)

    def gradient(self, x: Array) -> Array:
        prediction, pull_back = jax.vjp(self.prediction, x)
        return pull_back(self.compute_influence(prediction))[0]

    def compute_influence(self, prediction: Array) -> Array:
        """The derivative of the cost with respect to `prediction`."""
        rows = self.rows(prediction)
        return self.weigh(rows.slope) * rows.precision * rows.residual / self.loss.scale

    def column(self, entries: Array, factor: Array) -> list[Array]:
        """`factor` times the `(d, n)` `entries`, without the dead rows, as a column in pieces."""
        if len(entries) > _FEW_ENTRIES or factor.ndim > 1:
            return [(self.mask(entries) * factor).ravel()]
        return [self.mask(entry) * factor for entry in entries]

    def columns(self, x: Array, factor: Array) -> Columns:
        """The columns of the Jacobian of `factor` · residual, with `factor` held constant."""
        factor = factor * (1 / self.loss.scale)

        if x.size > MAX_SEPARATE_COLUMNS:

            def along(unit: Array) -> Array:
                return join_segments(
                    self.column(jax.jvp(self.prediction, (x,), (unit,))[1], factor)
                )

            return jax.vmap(along)(jnp.eye(x.size, dtype=x.dtype))

        if hasattr(self.predict, "slopes"):
            return [self.column(slope, factor) for slope in self.predict.slopes(x)]

        # A derivative in one leaf at a time skips all that does not depend on that leaf.
        parts = self.chart.split(x)
        columns = []
        for index, part in enumerate(parts):

            def of_leaf(leaf: Array, index: int = index) -> Array:
                return self.predict(self.chart.point([*parts[:index], leaf, *parts[index + 1 :]]))

            if part.ndim == 0:
                slopes = [jax.jvp(of_leaf, (part,), (np.ones((), x.dtype),))[1]]
            else:  # what the entries share is traced and compiled once
                units = np.eye(part.size, dtype=x.dtype).reshape(-1, *part.shape)
                slopes = list(map(jax.linearize(of_leaf, part)[1], units))
            columns += [self.column(slope, factor) for slope in slopes]
        return columns

    def in_own_units(self, x: Array) -> "Objective":
        """With a scale-free loss given a scale that keeps the squares in range from `x` on."""
        if not self.has_free_unit:
            return self
        prediction = self.prediction(x)
        residual = self._subtract_observed(prediction)
        lengths = insert_fusion_barrier(jnp.abs(lax.stop_gradient(residual)))
        if self.has_corner:
            total = self.estimate_typical_length(_total(lengths, jnp.positive)) * self.shape[1]
        else:
            total = compute_sum(lengths)
        scale = self.limit_unit(total / TYPICAL_TOTAL)
        return self.with_unit(jnp.where((total > 0) & jnp.isfinite(total), scale, 1))

    @staticmethod
    def limit_unit(scale: Array) -> Array:
        """`scale`, raised to leave room for the Jacobian, which is divided by it too."""
        return jnp.maximum(scale, math.ldexp(1, np.finfo(scale.dtype).minexp + 26))

    def with_unit(self, scale: Array) -> "Objective":
        """With the loss at this `scale`, if that changes only the units."""
        return self.replace(loss=self.loss.replace(scale=scale)) if self.has_free_unit else self

    def in_user_units(self, cost: Array) -> Array:
        for _ in range(self.loss.degree):  # one factor at a time, so that nothing overflows early
            cost = cost * self.loss.scale
        return cost


def get_corner_square(typical: Array, blur: float | None) -> Array:
    """The squared residual below which `Absolute` is quadratic: of `blur` `typical` lengths."""
    limits = np.finfo(typical.dtype)
    width = typical * (float(limits.eps) ** 0.5 if blur is None else blur)
    return jnp.maximum(width * width, float(limits.tiny) ** 0.75)


def _get_max_residual(dtype: np.dtype) -> float:
    return float(np.finfo(dtype).max) ** 0.3


def _total(entries: Array, of: Callable[[Array], Array]) -> Array:
    """The sum of a function over each row's entries."""
    if len(entries) > _FEW_ENTRIES:
        return jnp.sum(of(entries), 0)
    return functools.reduce(jnp.add, map(of, entries))


def _deviance(mean: Array, count: Array) -> Array:
    """2(μ - y + y log(y/μ)), without cancellation near μ = y, and NaN for a negative mean."""
    safe = jnp.where(count > 0, count, 1)
    excess = (mean - count) / safe
    near = jnp.abs(excess) < 0.5
    ratio = jnp.where(near | (count == 0), 1, mean / safe)
    log = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), jnp.log(ratio))
    return jnp.where(mean < 0, np.nan, jnp.maximum(2 * (mean - count - count * log), 0))


def row_shapes(shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shapes that weights can have for residuals of `shape`: its leading axes."""
    return [shape[:axes] for axes in range(1, len(shape) + 1)]


def by_rows(shape: tuple[int, ...], weights: Array | None) -> tuple[int, int]:
    """(d, n) for residuals of `shape`: a row for each weight, or else along the first axis."""
    count = shape[0] if weights is None else weights.size
    return math.prod(shape) // count, count

"""Damped Gauss-Newton steps with a dense Jacobian, for the loop in `damping`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional
from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.matmul import multiply_matrix_vector
from jaxfit._backend.reductions import compute_sum, compute_sums, reduce_axis
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.columns import append_column, compute_gram_matrix, join_segments, stack_columns
from jaxfit._linalg.qr import factor_scaled_qr, update_qr_factor
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._linalg.triangular import invert_upper_triangular, solve_upper_triangular
from jaxfit._solver.iteration import RUNNING, IterationStats, TerminationOptions
from jaxfit.nonlinear.damping import State, damped_descent
from jaxfit.nonlinear.objective import Objective

# A step that shrinks a column of J this much more than the residual is heading for a plateau.
_PLATEAU = 16
# A step is refused if its geodesic acceleration is longer than this share of its velocity.
_LARGEST_BEND = 0.75
# Without a limit on its damping scale, a parameter near zero could never grow.
_MAX_SCALE_RATIO = 300


class Box(NamedTuple):
    """Bounds on the coordinates. A fixed one has `low == high`."""

    low: Array
    high: Array


class Method(PyTreeNode):
    """The variant of the iteration.

    Attributes:
        damped: Levenberg-Marquardt, or else Gauss-Newton with its steps shortened as needed.
        geodesic: Whether damped steps get geodesic acceleration.
        per_parameter: Whether the coordinates are the user's parameters, whose magnitudes then
            enter the stopping test and the damping. Otherwise they are steps from zero.
    """

    damped: bool = static_field(default=True)
    geodesic: bool = static_field(default=True)
    per_parameter: bool = static_field(default=False)


class Progress(NamedTuple):
    """What `Method.per_parameter` tracks from one accepted point to the next.

    Attributes:
        magnitudes: Recent absolute values of the parameters.
        unresolved_norm: Of the scaled Gauss-Newton step, without entries below their own roundoff.
        contraction: The ratio of `remaining` to its previous value.
        is_weakly_active: Which parameters are pinned with a zero gradient.
    """

    magnitudes: Array
    unresolved_norm: Array
    contraction: Array
    is_resolved: Array
    is_weakly_active: Array


class Local(NamedTuple):
    """The least-squares problem ‖Jδ + r‖ that matches the objective at `x`: a `LocalModel`."""

    x: Array
    cost: Array
    factor: Array  # [R | Qᵀr] of [J | r] with its columns scaled to length one
    lengths: Array  # of the columns of J
    misfit: Array  # ‖r‖
    rounding: Array  # how long r could be from rounding alone
    pinned: Array  # held at a bound, with a zero column in `factor`
    progress: Progress | None = None
    bounded_misfit: Array | None = None  # `residual_scale`, if the loss is robust

    @property
    def residual_scale(self) -> Array:
        return self.misfit if self.bounded_misfit is None else self.bounded_misfit

    @property
    def is_resolved(self) -> Array | bool:
        return True if self.progress is None else self.progress.is_resolved

    @property
    def rank(self) -> Array:
        return reduce_axis(
            jnp.add, ((get_diagonal(self.factor) != 0) | self.pinned).astype(np.int32)
        ).astype(np.int32)

    @property
    def noise(self) -> Array:
        return 32 * float(np.finfo(self.cost.dtype).eps) * self.cost + self.misfit * self.rounding

    @property
    def remaining(self) -> Array:
        return self.misfit * _norm(self.factor[:, -1])

    @property
    def weakest(self) -> Array:
        return reduce_axis(jnp.minimum, jnp.where(self.pinned, 1, get_diagonal(self.factor))) ** 2

    @property
    def gradient(self) -> Array:
        """Jᵀr, with zeros where `pinned`."""
        projected = self.factor[:, -1] * self.misfit
        return multiply_matrix_vector(self.factor[:, :-1].T, projected) * self.lengths

    def measure_reduction(self, trial: "Local") -> tuple[Array, Array]:
        reduction = self.cost - trial.cost
        if self.bounded_misfit is None:
            return reduction, self.noise
        # An extreme outlier hides every change in the cost, but adds little to the gradient. The
        # trapezoidal rule then integrates the gradient along the step (Hager and Zhang, 2005).
        step, scale = trial.x - self.x, self.bounded_misfit
        integral = -0.5 * reduce_axis(jnp.add, (self.gradient + trial.gradient) * step)
        roundoff = scale * (32 * float(np.finfo(scale.dtype).eps) * scale + self.rounding)
        is_hidden = (self.misfit > 2 * scale) & (jnp.abs(reduction) <= 16 * self.noise)
        return jnp.where(is_hidden, integral, reduction), jnp.where(is_hidden, roundoff, self.noise)

    def nears_plateau(self, before: "Local") -> Array:
        shrunk = ~self.pinned & (
            _PLATEAU * self.lengths < before.lengths * jnp.minimum(self.misfit / before.misfit, 1)
        )
        newly_pinned = reduce_axis(jnp.logical_or, self.pinned & ~before.pinned)
        return reduce_axis(jnp.logical_or, shrunk) & ~newly_pinned


def default_tol(residuals: int, dtype: np.dtype) -> float:
    """√eps, capped to leave less than a thirtieth of a standard error on long data."""
    return min(float(np.finfo(dtype).eps) ** 0.5, 0.03 / max(residuals, 1) ** 0.5)


def descend(
    objective: Objective,
    start: Array,
    box: Box | None,
    schedule: TerminationOptions,
    method: Method,
) -> tuple[State, IterationStats]:
    """Minimise `objective` from `start`, which lies in `box`."""
    size, dtype = start.size, start.dtype
    zero = jnp.zeros((), dtype)
    data_rounding = zero
    if objective.is_plain:  # then the weights never change
        root = safe_sqrt(objective.weigh(jnp.ones(objective.shape[1], dtype)))
        data_rounding = compute_sum(objective.rounding(root))

    ones = jnp.ones(size, dtype)
    blank = Local(start, zero, jnp.zeros((size, size + 1), dtype), ones, zero, zero, ones < 0)
    if method.per_parameter:
        blank = blank._replace(
            progress=Progress(0 * ones, zero + np.inf, zero, zero < 0, ones < 0),
            bounded_misfit=zero if objective.is_robust else None,
        )
    state, trip = damped_descent(
        lambda x, previous: _linearise(objective, x, previous, box, data_rounding, schedule),
        lambda state: propose(state, objective, box, method),
        blank,
        schedule,
        damped=method.damped,
        second_start=box is not None,
    )
    arrived = (state.status == Status.STALLED.value) & _nearly_there(state.local, schedule.tol)
    return state._replace(status=jnp.where(arrived, Status.CONVERGED.value, state.status)), trip


def _nearly_there(local: Local, tol: Array) -> Array:
    """Whether a whole step would barely move any parameter.

    Rounding inside the user's function can exceed what its arguments suggest. A run that stalls
    on it this close to the minimum has converged.
    """
    step = jnp.abs(solve_upper_triangular(local.factor)) * local.misfit
    relative = float(np.finfo(step.dtype).eps) ** 0.5 * local.lengths * jnp.abs(local.x)
    return reduce_axis(jnp.logical_and, step <= relative + 16 * _get_target(local, tol))


def _get_target(local: Local, tol: Array) -> Array:
    return jnp.maximum(tol * local.residual_scale, local.rounding)


def _get_resolution(magnitudes: Array) -> Array:
    """The smallest step that changes each parameter. Subnormal steps are flushed to zero."""
    limits = np.finfo(magnitudes.dtype)
    return float(limits.eps) * (magnitudes + float(limits.tiny / limits.eps))


def _track_progress(
    local: Local, previous: Local, magnitudes: Array, tol: Array, is_weakly_active: Array
) -> Progress:
    """Test each parameter, since `remaining` and `rounding` are both norms over all of them."""
    assert previous.progress is not None
    step = jnp.abs(solve_upper_triangular(local.factor)) * local.misfit
    sizes, tolerance = local.lengths * magnitudes, tol * local.residual_scale
    step = jnp.where(step <= 4 * local.lengths * _get_resolution(magnitudes), 0, step)
    unresolved_norm, previous_norm = _norm(step), previous.progress.unresolved_norm
    is_small = reduce_axis(jnp.logical_and, step <= jnp.sqrt(tol) * sizes)
    # A whole step that did not shorten the next one shows that only roundoff is left.
    is_roundoff = (
        (previous.remaining <= _get_target(previous, tol))
        & (_norm(previous.lengths * (local.x - previous.x)) >= 0.5 * previous_norm)
        & (unresolved_norm >= 0.9 * previous_norm)
    )
    return Progress(
        jnp.maximum(previous.progress.magnitudes / 2, magnitudes),
        unresolved_norm,
        local.remaining * safe_reciprocal(previous.remaining),
        (is_small & (jnp.minimum(local.remaining, unresolved_norm) <= tolerance)) | is_roundoff,
        is_weakly_active,
    )


def _linearise(
    objective: Objective,
    x: Array,
    previous: Local,
    box: Box | None,
    data_rounding: Array,
    schedule: TerminationOptions,
) -> Local:
    size, limits = x.size, np.finfo(x.dtype)
    rows = objective.rows(objective.prediction(x))
    root = objective.root_weight(rows)
    residual = objective.column(rows.residual, root)
    columns = append_column(objective.columns(x, root), residual)
    gram = compute_gram_matrix(columns)
    bounded_misfit = None
    if objective.is_plain:
        cost = 0.5 * gram[size, size]
    elif previous.bounded_misfit is not None:
        squares, roundoffs = objective.bound_outliers(rows, root)
        cost, data_rounding, square = compute_sums(
            insert_fusion_barrier([objective.weigh(rows.cost), roundoffs, squares])
        )
        bounded_misfit = jnp.sqrt(lax.stop_gradient(square))
    else:
        cost, data_rounding = compute_sums(
            insert_fusion_barrier([objective.weigh(rows.cost), objective.rounding(root)])
        )
    pinned = is_weakly_active = jnp.zeros(size, bool)
    if box is not None:
        gradient = gram[:size, size]
        pinned = ((x <= box.low) & ~(gradient < 0)) | ((x >= box.high) & ~(gradient > 0))
        pinned &= ~jnp.isnan(gradient) | (box.low == box.high)
        is_weakly_active = pinned & (gradient == 0) & (box.low < box.high)

    def without_pinned(matrix: Array) -> Array:
        return matrix if box is None else jnp.where(jnp.append(pinned, False)[:, None], 0, matrix)

    def by_qr() -> tuple[Array, Array]:
        factor, lengths = factor_scaled_qr(without_pinned(stack_columns(columns)))
        return factor[:size], lengths

    if schedule.scan:
        factor, lengths = by_qr()
    else:
        # Cholesky squares the condition number, so it is only trusted well inside its range.
        gram = without_pinned(without_pinned(gram).T)
        lengths = jnp.sqrt(get_diagonal(gram))
        scale = safe_reciprocal(lengths)
        factor = factor_small_cholesky((gram * scale[:, None] * scale)[:size])
        in_range = lengths[:size] > float(limits.tiny / limits.eps) ** 0.5
        is_misfit_in_range = (gram[size, size] > float(limits.tiny / limits.eps)) | (
            previous.progress is None
        )
        sound = is_misfit_in_range & reduce_axis(
            jnp.logical_and,
            pinned | (in_range & (get_diagonal(factor) > float(limits.eps) ** 0.2)),
        )
        factor, lengths = run_conditional(~sound & jnp.isfinite(cost), by_qr, (factor, lengths))

    magnitude = jnp.where(objective.chart.is_angle, 1, x) if objective.chart.is_angle.any() else x
    magnitude = jnp.abs(magnitude)
    moved = lengths[:size] * _get_resolution(magnitude)
    rounding = lax.stop_gradient(jnp.sqrt(data_rounding + reduce_axis(jnp.add, moved * moved)))
    cost = jnp.where(jnp.isfinite(rounding), cost, np.nan)
    local = Local(
        x, cost, factor, lengths[:size], lengths[size], rounding, pinned, None, bounded_misfit
    )
    if previous.progress is None:
        return local
    held = lax.stop_gradient((local, previous, magnitude, schedule.tol))
    return local._replace(progress=_track_progress(*held, is_weakly_active))


def propose(state: State, objective: Objective | None, box: Box | None, method: Method) -> State:
    """Solve for the next trial point. Steps are solved for in the units of `Local.factor`."""
    here = state.local
    size, dtype = here.x.size, here.x.dtype
    per_length = safe_reciprocal(here.lengths)
    to_coordinates = here.misfit * per_length

    def damped_step() -> tuple[Array, Array]:
        stiffness = jnp.clip(
            _get_damping_scales(state) * per_length, 1, 1 / float(np.finfo(dtype).eps)
        )
        brakes = jnp.eye(size + 1, size, dtype=dtype) * safe_sqrt(state.damping) * stiffness
        damped = update_qr_factor(here.factor, brakes)
        inverse = invert_upper_triangular(damped)
        velocity = -multiply_matrix_vector(inverse, damped[:, size])
        if objective is None or not method.geodesic:
            return velocity, velocity
        pull = _curvature(objective, here.x, velocity * to_coordinates)
        pull = jnp.where(jnp.isfinite(pull), pull, 0) * per_length * safe_reciprocal(here.misfit)
        bend = -multiply_matrix_vector(inverse, multiply_matrix_vector(inverse.T, pull))
        gentle = _norm(stiffness * bend) <= _LARGEST_BEND * _norm(stiffness * velocity)
        return jnp.where(gentle, velocity, 0), jnp.where(gentle, velocity + 0.5 * bend, 0)

    velocity = whole = -solve_upper_triangular(here.factor)
    if not method.damped:
        velocity = whole = velocity / (1 + state.damping)
    else:
        wanted = (state.damping > 0) & (state.status == RUNNING)
        velocity, whole = run_conditional(wanted, damped_step, (velocity, whole))
    trial = here.x + whole * to_coordinates
    if box is not None:
        inside = jnp.where(trial < box.low, box.low, jnp.where(trial > box.high, box.high, trial))
        cut = (inside - here.x) * safe_reciprocal(to_coordinates)
        velocity = jnp.where(inside != trial, cut, velocity)
        trial = jnp.where(state.best_rank < 0, _off_the_bounds(here.x, box), inside)
    change = multiply_matrix_vector(here.factor[:, :size], velocity)
    promised = (
        -reduce_axis(jnp.add, change * (here.factor[:, size] + 0.5 * change))
        * here.misfit
        * here.misfit
    )
    return state._replace(trial=trial, promised=promised)


def _get_damping_scales(state: State) -> Array:
    """The diagonal that scales the damping term: recent column norms of J, with a floor.

    Where a column is small but the residual is not, second derivatives limit the step. They are
    about ‖r‖ / x², so the floor damps each parameter's relative change alike.
    """
    local = state.local
    if local.progress is None:
        return state.scales
    magnitudes = local.progress.magnitudes
    sensitivity = reduce_axis(jnp.maximum, local.lengths * jnp.abs(local.x))
    floor = jnp.minimum(local.residual_scale, sensitivity) * safe_reciprocal(magnitudes)
    return jnp.clip(lax.stop_gradient(floor), state.scales, _MAX_SCALE_RATIO * state.scales)


def _curvature(objective: Objective, x: Array, velocity: Array) -> Array:
    """Jᵀ times the residual's second derivative along `velocity` (Transtrum and Sethna, 2012)."""

    def slope(point: Array) -> Array:
        return jax.jvp(objective.prediction, (point,), (velocity,))[1]

    root = objective.root_weight(objective.rows(objective.prediction(x)))
    second = objective.column(jax.jvp(slope, (x,), (velocity,))[1], root / objective.loss.scale)
    return multiply_matrix_vector(stack_columns(objective.columns(x, root)), join_segments(second))


def _off_the_bounds(x: Array, box: Box) -> Array:
    """A second start, for a model that is singular on the bound where the first one lay."""
    room = lax.stop_gradient(jnp.minimum(box.high - box.low, jnp.where(x == 0, 1, jnp.abs(x))))
    margin = float(np.finfo(x.dtype).eps) ** 0.5 * room
    return jnp.clip(x, box.low + margin, box.high - margin)


def _norm(vector: Array) -> Array:
    return safe_sqrt(reduce_axis(jnp.add, vector * vector))

"""The test of a stationary point with the exact Hessian (Nocedal and Wright, section 3.4).

The Gauss-Newton matrix JᵀJ cannot tell a minimum from a saddle point, and it has no curvature where
J is singular at a nonzero residual. This module runs only after Levenberg-Marquardt has stopped.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.indexing import get_slice, make_indices
from jaxfit._backend.reductions import compute_sum, reduce_axis
from jaxfit._backend.tuning import MAX_SEPARATE_COLUMNS
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._linalg.triangular import solve_upper_triangular
from jaxfit._tracing.jaxpr_utils import walk_equations
from jaxfit._tracing.traced_function import trace_function
from jaxfit.nonlinear.levenberg import Box, Local
from jaxfit.nonlinear.objective import Objective

# Pivots of the Hessian, scaled to a unit diagonal, in machine epsilons. A negative one is confirmed
# by the cost, but a positive one must exceed the roundoff that earlier small pivots amplify.
_MAX_NEGATIVE_PIVOT, _MIN_POSITIVE_PIVOT = -64, 1024
# Steps whose reduction is hidden by roundoff wander this many roundoffs above the minimum.
_MAX_HIDDEN_REDUCTION = 32


class Verdict(NamedTuple):
    """What the Hessian shows at a point.

    Attributes:
        x: If `has_step`, a point of lower cost at a saddle point, or else the Newton iterate.
        is_isolated: Whether the cost rises clearly in every direction, whatever the rank of J.
    """

    x: Array
    has_step: Array
    is_saddle: Array
    is_minimum: Array
    is_isolated: Array


def classify_point(objective: Objective, local: Local, box: Box | None) -> Verdict:
    """Decide whether `local.x` is a saddle point or a minimum. If H is singular it is neither."""
    x, eps = local.x, float(np.finfo(local.x.dtype).eps)
    gradient, hessian = local.gradient, _compute_hessian(objective, x)
    # A bound with a zero multiplier does not prevent a step into the box.
    assert local.progress is not None
    is_free = ~local.pinned | local.progress.is_weakly_active
    curvatures = jnp.abs(get_diagonal(hessian))
    scales = jnp.where(is_free, jnp.where(curvatures > 0, lax.rsqrt(curvatures), 1), 0)
    matrix = jnp.where(
        is_free[:, None] & is_free,
        hessian * scales[:, None] * scales,
        np.eye(x.size, dtype=x.dtype),
    )
    rhs = jnp.where(is_free, gradient * scales, 0)
    factor = factor_small_cholesky(jnp.hstack([matrix, rhs[:, None]]))

    pivots = get_diagonal(factor) ** 2
    direction, pivot = _find_negative_curvature(matrix, factor)
    is_indefinite = pivot < _MAX_NEGATIVE_PIVOT * eps
    newton_step = -solve_upper_triangular(factor) * scales
    predicted_reduction = 0.5 * reduce_axis(jnp.add, factor[:, -1] ** 2)
    # Toward an asymptote the reduction vanishes too, but Newton steps keep enlarging a parameter.
    is_bounded = jnp.abs(x + newton_step) <= (1 + eps**0.25) * jnp.abs(x)
    is_bounded |= curvatures <= 2 * local.lengths**2
    max_hidden_reduction = _MAX_HIDDEN_REDUCTION * local.noise
    is_near_minimum = reduce_axis(jnp.logical_and, pivots > _MIN_POSITIVE_PIVOT * eps)
    is_near_minimum &= predicted_reduction <= max_hidden_reduction

    # By the quadratic model, the first trial along negative curvature removes 1/4 of the cost.
    escape_step = direction * scales * (0.5 * local.residual_scale * lax.rsqrt(-pivot))
    trial, is_accepted = _search_line(
        objective,
        box,
        x,
        jnp.where(is_indefinite, escape_step, newton_step),
        max_cost=local.cost + jnp.where(is_indefinite, -local.noise, max_hidden_reduction),
        trial_count=jnp.where(is_indefinite, np.finfo(x.dtype).nmant // 2, is_near_minimum),
    )
    is_minimum = is_near_minimum & reduce_axis(jnp.logical_and, is_bounded)
    is_isolated = is_minimum & reduce_axis(jnp.logical_and, pivots > eps**0.25)
    return Verdict(trial, is_accepted, is_indefinite & is_accepted, is_minimum, is_isolated)


def _supports_reverse_mode(objective: Objective, x: Array) -> bool:
    equations = walk_equations(trace_function(objective.prediction, x).program.eqns)
    return all(equation.primitive.name != "while" for equation in equations)


def _compute_hessian(objective: Objective, x: Array) -> Array:
    if x.size > MAX_SEPARATE_COLUMNS and _supports_reverse_mode(objective, x):
        return jax.jacfwd(objective.gradient)(x)
    # One entry at a time in forward mode, which every model supports, makes the smallest program.
    indices = make_indices(x.size)

    def add_entry(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row, column, hessian = carry

        def compute_gradient_terms(x: Array) -> Array:
            prediction, slope = jax.jvp(
                objective.prediction, (x,), ((indices == row).astype(x.dtype),)
            )
            return objective.compute_influence(prediction) * objective.mask(slope)

        terms = jax.jvp(compute_gradient_terms, (x,), ((indices == column).astype(x.dtype),))[1]
        entry = compute_sum(insert_fusion_barrier(terms)).reshape(1, 1)
        hessian = lax.dynamic_update_slice(hessian, entry, (row, column))
        is_row_done = column == row
        return row + is_row_done, jnp.where(is_row_done, 0, column + 1), hessian

    zero = jnp.zeros((), np.int32)
    initial = zero, zero, jnp.zeros((x.size, x.size), x.dtype)
    lower = run_while_loop(lambda carry: carry[0] < x.size, add_entry, initial)[2]
    return jnp.where(indices[:, None] >= indices, lower, lower.T)


def _find_negative_curvature(matrix: Array, factor: Array) -> tuple[Array, Array]:
    """d with dᵀ `matrix` d = p, and p, the most negative pivot that `factor` skipped."""
    size = len(matrix)
    upper = factor[:, :size]
    pivots = get_diagonal(matrix) - reduce_axis(jnp.add, upper * upper, 0)
    # `argmin` would add a dozen buffers to every dispatch.
    pivot, indices = reduce_axis(jnp.minimum, pivots), make_indices(size)
    index = reduce_axis(jnp.minimum, jnp.where(pivots == pivot, indices, size - 1))
    leading = solve_upper_triangular(jnp.hstack([upper, -get_slice(upper, index, 1)[:, None]]))
    return leading + (indices == index), pivot


def _search_line(
    objective: Objective,
    box: Box | None,
    x: Array,
    step: Array,
    max_cost: Array,
    trial_count: Array,
) -> tuple[Array, Array]:
    """The first of x ± step, x ± step / 4, ... that costs under `max_cost`, and whether one did."""

    def try_point(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count = carry[0]
        length = jnp.exp2((count // 2 * -2).astype(x.dtype))
        trial = x + jnp.where(count % 2 == 0, length, -length) * step
        trial = trial if box is None else jnp.clip(trial, box.low, box.high)
        cost = compute_sum(objective.weigh(objective.rows(objective.prediction(trial)).cost))
        return count + 1, trial, cost < max_cost

    initial = jnp.zeros((), np.int32), x, jnp.zeros((), bool)
    return run_while_loop(lambda c: (c[0] < trial_count) & ~c[2], try_point, initial)[1:]

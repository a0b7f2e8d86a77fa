"""A norm or a sum of losses, plus a norm of x: how it is minimised, and how its minimum moves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.matmul import combine_rows, dot_rows
from jaxfit._backend.reductions import compute_sum, compute_sums
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.implicit_diff import (
    attach_jvp,
    solve_with_implicit_jvp,
    solve_with_unrolled_jvp,
)
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.loss_tail import compute_losses, compute_weights_and_slopes
from jaxfit._solver.result_builder import select_status
from jaxfit.linear import interior
from jaxfit.linear.bisection import estimate_median_magnitude
from jaxfit.linear.design import Rows
from jaxfit.linear.factor import differentiable, factor
from jaxfit.linear.interior import Term
from jaxfit.linear.leverage import compute_row_factors
from jaxfit.linear.matrix import lengths
from jaxfit.linear.norms import Face, Length, Peak, Sum
from jaxfit.linear.products import all_finite
from jaxfit.losses import Huber, Loss, Squared

_INNER_STEPS = 100
# A residual is extreme beyond this multiple of the median, or of the loss's scale.
_CLIP_FACTOR = 64


class Objective(PyTreeNode):
    """`norm`(Ax - b) or Σ `loss`(Ax - b), plus `penalty`(strength · x) if there is one."""

    rows: Rows
    loss: Loss | None = None
    strength: Array | None = None
    norm: Any = static_field(default=None)
    penalty: Any = static_field(default=None)

    def residuals(self, x: Array) -> Array:
        """Return Ax - b, or the largest float where that overflows."""
        residuals = combine_rows(x, self.rows.columns) - self.rows.targets[0]
        return jnp.where(jnp.abs(residuals) < np.inf, residuals, np.finfo(residuals.dtype).max)

    def scaled(self, array: Array) -> Array:
        """`array`, whose last axis is rows, scaled so that the norm needs no weights."""
        squared = self.norm is Length or type(self.loss) is Squared
        return self.rows.weigh_by_root(array) if squared else self.rows.weigh(array)

    def data_cost(self, x: Array) -> Array:
        if type(self.loss) is Squared:  # whose scale is arbitrary
            return compute_sum(self.rows.weigh(self.loss(self.residuals(x))))
        if self.loss is not None:
            return compute_sum(self.rows.weigh(compute_losses(self.loss, self.residuals(x))))
        return _norm(self.norm, self.scaled(self.residuals(x)))

    def cost(self, x: Array) -> Array:
        penalty = 0 if self.strength is None else _norm(self.penalty, self.strength * x)
        return self.data_cost(x) + penalty

    def terms(self) -> tuple[list[Term], Any]:
        """For a norm, `Huber` or `Squared`: terms, and what their sum is multiplied by."""
        columns, targets = self.scaled(self.rows.columns), self.scaled(self.rows.targets)[0]
        gain: Any = 1
        softness = None
        if type(self.loss) is Squared:
            # Huber's loss is the square if its corner lies beyond any residual of the solution.
            gain = 2 * lax.stop_gradient(lengths(targets[None])[0])
            gain = jnp.where(gain > 0, gain, 1)
            softness = gain * jnp.ones_like(targets)
        elif self.loss is not None:
            gain, softness = self.loss.scale, self.loss.scale * self.rows.each_weight()
        terms = [Term(columns, targets, softness, self.norm or Sum)]
        if self.strength is not None:
            diagonal = jnp.eye(len(columns), dtype=columns.dtype) * (self.strength / gain)
            terms.append(Term(diagonal, jnp.zeros_like(diagonal[0]), None, self.penalty))
        return terms, gain


def _norm(norm: Any, vector: Array) -> Array:
    return lengths(vector[None])[0] if norm is Length else norm.value(vector)


class Report(NamedTuple):
    """How a run ended. `faces` and `root` are those of `interior.Minimum`."""

    status: Array
    steps: Array
    history: Array | None
    gap: Array
    faces: list[Face]
    root: Array


def solve(
    objective: Objective, schedule: TerminationOptions, start: Array | None = None
) -> tuple[Array, Report]:
    """The minimum, differentiable. `start` is for a loss that is neither Huber's nor the square."""
    if schedule.scan:
        return solve_with_unrolled_jvp(_run, (objective, schedule, start))
    x, report = _run(lax.stop_gradient((objective, schedule, start)))
    return attach_jvp(x, _near_solution, (objective, x, report)), report


def _run(given: tuple[Objective, TerminationOptions, Array | None]) -> tuple[Array, Report]:
    objective, schedule, start = given
    if objective.loss is None or type(objective.loss) in (Huber, Squared):
        return _by_interior_point(objective, schedule)
    if start is None:
        # Huber's estimate is unique, and outliers in b cannot drag it out of the right basin.
        # Extreme rows of A could, so they are weighted down.
        rows = objective.rows
        rows = rows.replace(weights=rows.weigh(compute_row_factors(rows.columns)))
        convex = objective.replace(rows=rows, loss=Huber(objective.loss.scale))
        start = _by_interior_point(lax.stop_gradient(convex), _inner(schedule))[0]
    return _by_reweighting(objective, schedule, start)


def _inner(schedule: TerminationOptions) -> TerminationOptions:
    return TerminationOptions(jnp.asarray(_INNER_STEPS, np.int32), lax.stop_gradient(schedule.tol))


def _by_interior_point(objective: Objective, schedule: TerminationOptions) -> tuple[Array, Report]:
    terms, gain = objective.terms()
    found, trip = interior.minimise(terms, schedule)
    x, gap = found.x, found.gap
    if objective.strength is not None:
        # The method only nears the penalty's zeros. They are made exact if the gap allows it.
        snapped = jnp.where(found.faces[1].corner & (objective.strength > 0), 0, x)
        terms = [t.replace(targets=b) for t, b in zip(terms, found.targets, strict=True)]
        cost, other = lax.stop_gradient(
            [sum(t.value(t.residuals(point)) for t in terms) for point in (x, snapped)]
        )
        wider = jnp.maximum(gap + (other - cost) * safe_reciprocal(cost), 0)
        x, gap = (jnp.where(wider <= schedule.tol, *pair) for pair in ((snapped, x), (wider, gap)))
    history = None if trip.history is None else trip.history * gain
    return x, Report(found.status, trip.steps, history, gap, found.faces, found.root)


def reweighted_step(rows: Rows, x: Array) -> tuple[Array, Array]:
    """The weighted least-squares solution nearest to x, and the root for those weights."""
    root = differentiable(factor(rows), rows)
    pull = dot_rows(rows.columns, rows.weigh(-Objective(rows).residuals(x)))
    return x + combine_rows(dot_rows(root, pull), root), root


class _State(NamedTuple):
    x: Array
    cost: Array
    gap: Array
    change: Array
    status: Array
    faces: list[Face]
    root: Array


def _by_reweighting(
    objective: Objective, schedule: TerminationOptions, start: Array
) -> tuple[Array, Report]:
    """Minimise, again and again, the weighted squares that touch the losses at x."""
    rows, loss = objective.rows, objective.loss
    assert loss is not None
    eps = float(np.finfo(start.dtype).eps)

    median = estimate_median_magnitude(objective.residuals(start), rows.each_weight() != 0)
    max_residual = _CLIP_FACTOR * lax.stop_gradient(jnp.maximum(median, loss.scale))

    def minimum(weighted: Rows, x: Array) -> tuple[Array, list[Face], Array]:
        if objective.strength is None:
            x, root = reweighted_step(weighted, x)
            return x, [], root
        squares = objective.replace(rows=weighted, loss=Squared(loss.scale))
        x, report = solve(squares, _inner(schedule))
        return x, report.faces, report.root

    def step(state: _State) -> _State:
        r = objective.residuals(state.x)
        # Under an unbounded loss, an outlier can dominate the weighted squares. A nearer target
        # with a larger weight has the same gradient, and loosens no tolerance.
        weights, slopes = compute_weights_and_slopes(loss, r)
        min_weights = jnp.minimum(jnp.square(slopes / max_residual), loss.scale / max_residual)
        is_moved = weights < min_weights
        weights = jnp.where(is_moved, min_weights, weights)
        r = jnp.where(is_moved, slopes / jnp.where(is_moved, weights, 1), r)
        targets = jnp.where(is_moved, combine_rows(state.x, rows.columns) - r, rows.targets)
        weights = rows.weigh(weights)
        x, faces, root = minimum(Rows(rows.matrix, targets, weights), state.x)
        cost = objective.cost(x)
        shift = combine_rows(x - state.x, rows.columns)
        noise = eps * (jnp.abs(targets[0]) + combine_rows(jnp.abs(x), jnp.abs(rows.columns)))
        factors = jnp.sqrt(lax.stop_gradient(weights)) / loss.scale
        parts = [jnp.where(weights > 0, factors * part, 0) for part in (shift, r, noise)]
        change, misfit, rounding = compute_sums(
            insert_fusion_barrier(list(map(jnp.square, lax.stop_gradient(parts))))
        )
        gap = jnp.maximum(change - rounding, 0) * safe_reciprocal(misfit)
        still = (gap <= schedule.tol**2) | ((gap <= schedule.tol**1.5) & (change >= state.change))
        status = select_status(
            (~jnp.isfinite(cost) | ~all_finite(x), Status.NONFINITE),
            (~jnp.any(weights > 0), Status.DEGENERATE),
            (still, Status.CONVERGED),
            default=RUNNING,
        )
        return _State(x, cost, gap, change, status, faces, root)

    _, *blank = jax.tree.map(
        lambda like: jnp.zeros(like.shape, like.dtype),
        jax.eval_shape(minimum, rows.replace(weights=rows.each_weight()), start),
    )
    one = jnp.ones((), start.dtype)
    state = _State(
        start, objective.cost(start), one, np.inf * one, select_status(default=RUNNING), *blank
    )
    end, trip = run_iterations(step, state, schedule)
    return end.x, Report(end.status, trip.steps, trip.history, end.gap, end.faces, end.root)


def _near_solution(given: tuple[Objective, Array, Report]) -> Array:
    """x, as the stationary point of the Lagrangian on the faces where it lies."""
    _, x, report = given
    origin = jnp.zeros((2, len(report.root) + 1), x.dtype)
    shift, _ = solve_with_implicit_jvp(
        lambda p: (jnp.zeros(origin.shape, origin.dtype), p[2]),
        lambda unknowns, p, _: jax.grad(_lagrangian)(unknowns, *p),
        given,
        tangent_solver=_solve_saddle,
    )
    return x + shift[0, :-1] @ report.root


def _lagrangian(unknowns: Array, objective: Objective, x: Array, report: Report) -> Array:
    """Of a shift of x and of the Chebyshev level, then as many unknowns that shift y.

    At most p corner rows matter, so their multipliers move within the span of their own rows.
    """
    (move, level), (push, lift) = ((part[:-1], part[-1]) for part in unknowns)
    x = x + move @ report.root

    def on_face(norm: Any, face: Face, r: Array, columns: Array) -> Array:
        basis = lax.stop_gradient(report.root @ columns)
        sides = face.side * (norm is Peak) / len(r) ** 0.5
        size = jnp.sum(basis * basis, 0) + sides * sides
        y = face.y + (push @ basis - lift * sides) * safe_reciprocal(size)
        height = jnp.max(jnp.abs(lax.stop_gradient(r))) + level / len(r) ** 0.5
        return norm.lagrangian(r, face, y, height)

    if objective.loss is None:
        r, columns = (
            objective.scaled(objective.residuals(x)),
            objective.scaled(objective.rows.columns),
        )
        value = on_face(objective.norm, report.faces[0], r, columns)
    else:
        value = objective.data_cost(x)
    if objective.strength is None:
        return value
    diagonal = jnp.eye(len(x), dtype=x.dtype) * objective.strength
    return value + on_face(objective.penalty, report.faces[1], objective.strength * x, diagonal)


def _solve_saddle(apply: Callable[[Array], Array], right: Array) -> Array:
    """Solve with [[H, G], [G, 0]], whose blocks have different units and may be singular."""
    size = right.shape[1]
    units = jnp.eye(2 * size, dtype=right.dtype).reshape(-1, 2, size)
    matrix = jax.vmap(apply)(units).reshape(2 * size, 2 * size)
    bend, link = (lax.stop_gradient(jnp.max(jnp.abs(b))) for b in jnp.split(matrix[:size], 2, 1))
    first = jnp.where(bend > 0, lax.rsqrt(bend), 1)
    scale = jnp.repeat(jnp.stack([first, safe_reciprocal(first * link)]), size)
    cutoff = 2 * float(np.finfo(right.dtype).eps) * size**0.5
    balanced = jnp.nan_to_num(matrix * scale[:, None] * scale)
    inverse = jnp.linalg.pinv(balanced, rtol=cutoff, hermitian=True)
    return (scale * (inverse @ (scale * right.ravel()))).reshape(right.shape)

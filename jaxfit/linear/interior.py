"""Minimise a sum of norms of affine maps, by Mehrotra's primal-dual interior-point method.

Under the 1-norm or Huber's loss, moving a target further from the fit does not change the
minimizer. Extreme targets are therefore clipped, so that they set no scale and no tolerance. If the
fit comes near a clipped target, the method restarts with a higher limit. If the roundoff of a few
large fitted values hides the other residuals, it restarts with the current x as its origin.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop, run_while_loop, select_tree
from jaxfit._backend.matmul import combine_rows, dot_rows, multiply_tiled_matrices
from jaxfit._backend.reductions import compute_sum
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._linalg.cholesky import compute_inverse_cholesky_factor
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._solver.iteration import RUNNING, IterationStats, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import select_status
from jaxfit.linear.bisection import estimate_median_magnitude
from jaxfit.linear.design import Rows
from jaxfit.linear.factor import factor
from jaxfit.linear.leverage import has_lost_rank
from jaxfit.linear.matrix import Matrix, magnitudes
from jaxfit.linear.norms import Curvature, Face, Length, Local, Norm, Sum
from jaxfit.linear.products import column_sums, cross, peak

# The share of the way to the boundary that a step may go.
_REACH = 0.995
# x lags behind the cost, so the method goes on to this share of `tol` if it can.
_AIM = 0.05
# Along a face that is exactly flat, rounding drives long moves that spoil y. Once that has been
# seen this close to the end, so many roundings of the greatest curvature hold x back. From the
# start, they would also hold it back on a face that is only nearly flat.
_ENDGAME, _DAMPING = 1e-3, 3e-3
# Targets are clipped at this multiple of their median magnitude.
_CLIP_FACTOR = 64
# The rounding error that a typical residual may have, relative to its size.
_MAX_RELATIVE_NOISE = 1e-2


class Term(PyTreeNode):
    """A norm of `x @ columns - targets`."""

    columns: Array
    targets: Array
    softness: Array | None
    norm: Any = static_field()

    def residuals(self, x: Array) -> Array:
        return combine_rows(x, self.columns) - self.targets

    def value(self, r: Array) -> Array:
        return self.norm.value(r, self.softness)


class Minimum(NamedTuple):
    """x, the clipped targets, the relative gap, a face for each term, and a whitening root."""

    x: Array
    targets: list[Array]
    gap: Array
    status: Array
    faces: list[Face]
    root: Array


class _Targets(NamedTuple):
    """The targets of each term, relative to an origin, clipped, and divided by `scale_factor`."""

    values: list[Array]
    scale_factor: Array
    is_clipped: Array  # for each row of the first term
    clipped_cost: Array  # what clipping removes from the cost, before scaling

    def apply_to_terms(self, terms: list[Term]) -> list[Term]:
        return [
            term.replace(
                targets=values,
                softness=None if term.softness is None else term.softness / self.scale_factor,
            )
            for term, values in zip(terms, self.values, strict=True)
        ]


class _State(NamedTuple):
    x: Array
    residuals: list[Array]
    norms: list[Norm]
    earlier: list[Norm]
    root: Array
    cost: Array
    bound: Array  # the greatest lower bound so far
    gap: Array
    damping: Array
    status: Array


class _Restart(NamedTuple):
    """The arguments of `_clip_targets` for one run."""

    typical_rows: Array
    origin: Array


class _Problem(NamedTuple):
    """The terms, as given and in the coordinates of `root`, where their columns are orthonormal."""

    terms: list[Term]
    whitened: list[Term]
    root: Array
    plain: Array
    reaches: list[Array]

    def run(
        self, restart: _Restart, options: TerminationOptions
    ) -> tuple[Minimum, IterationStats, _Restart, Array]:
        """Return the result of one run, the next run's `_Restart`, and whether that is needed."""
        targets = _clip_targets(self.terms, *restart)
        terms, scale_factor = targets.apply_to_terms(self.whitened), targets.scale_factor
        step = functools.partial(
            _step, terms=terms, plain=self.plain, reaches=self.reaches, tol=options.tol
        )
        end, stats = run_iterations(step, _initialize(terms, self.plain), options)
        x = restart.origin + combine_rows(end.x, self.root) * scale_factor
        status = jnp.where(end.gap <= options.tol, Status.CONVERGED.value, end.status)
        needs_restart = jnp.zeros((), bool)
        if terms[0].norm is Sum:
            is_active = targets.is_clipped & _is_near_target(terms[0], end.residuals[0])
            has_active = jnp.any(is_active)
            is_unresolved = _is_unresolved(self.terms[0], x, end, self.reaches[0], scale_factor)
            # A penalty cannot be clipped, so no origin would remove its roundoff.
            needs_restart = has_active | (is_unresolved & (len(terms) == 1))
            status = select_status(
                (needs_restart, Status.MAX_STEPS),
                (is_unresolved & (status == Status.CONVERGED.value), Status.STALLED),
                default=status,
            )
            restart = select_tree(
                has_active, _Restart(is_active, restart.origin), _Restart(self.reaches[0] > 0, x)
            )
        faces = [now.face(before) for now, before in zip(end.norms, end.earlier, strict=True)]
        if stats.history is not None:
            stats = stats._replace(history=stats.history * scale_factor + targets.clipped_cost)
        clipped_targets = [values * scale_factor for values in targets.values]
        minimum = Minimum(x, clipped_targets, end.gap, status, faces, self.root)
        return minimum, stats, restart, needs_restart

    def run_with_restarts(
        self, restart: _Restart, options: TerminationOptions
    ) -> tuple[Minimum, IterationStats, _Restart]:
        """Return the result of the last run, and its `_Restart`. All runs share `max_steps`."""

        def run_next(carry: tuple) -> tuple:
            (_, stats, restart, _), _ = carry
            remaining = options.replace(max_steps=options.max_steps - stats.steps)
            minimum, new_stats, *rest = self.run(restart, remaining)
            stats = stats._replace(steps=stats.steps + new_stats.steps)
            needs_restart = rest[1] & (stats.steps < options.max_steps) & (new_stats.steps > 0)
            return (minimum, stats, rest[0], needs_restart), restart

        # Built by hand, since `eval_shape` would trace the entire method again.
        zero, count = jnp.zeros((), self.root.dtype), jnp.zeros((), np.int32)
        vectors = [jnp.zeros_like(term.targets) for term in self.terms]
        faces = [Face(vector > 0, vector, vector) for vector in vectors]
        minimum = Minimum(restart.origin, vectors, zero, count, faces, self.root)
        start = (minimum, IterationStats(count, None), restart, jnp.ones((), bool)), restart
        (minimum, stats, _, _), restart = run_while_loop(lambda carry: carry[0][3], run_next, start)
        return minimum, stats, restart


def minimise(terms: list[Term], schedule: TerminationOptions) -> tuple[Minimum, IterationStats]:
    """The method works where the columns are orthonormal and the targets have size one."""
    targets = jnp.concatenate([term.targets for term in terms])[None]
    columns = jnp.hstack([term.columns for term in terms])
    root = factor(Rows(Matrix(columns), targets, None))
    whitened = [t.replace(columns=multiply_tiled_matrices(root.matrix, t.columns)) for t in terms]
    plain = _newton_root(whitened, [Curvature(jnp.ones_like(term.targets)) for term in terms])
    reaches = [lax.stop_gradient(jnp.sqrt(column_sums(t.columns * t.columns))) for t in whitened]
    problem = _Problem(terms, whitened, root.matrix, plain, reaches)
    restart = _Restart(reaches[0] > 0, jnp.zeros(len(columns), columns.dtype))
    if terms[0].norm is Sum:
        detached, options = lax.stop_gradient((problem, schedule.replace(scan_length=None)))
        minimum, stats, restart = detached.run_with_restarts(restart, options)
    if terms[0].norm is not Sum or schedule.scan:  # A scan repeats the last run.
        minimum, stats, _, _ = problem.run(restart, schedule)
    status = select_status(
        (has_lost_rank(columns, root), Status.DEGENERATE), default=minimum.status
    )
    return minimum._replace(status=status), stats


def _initialize(terms: list[Term], plain: Array) -> _State:
    """Start from the least-squares fit."""
    x = _solve(plain, terms, [term.targets for term in terms])
    residuals = [term.residuals(x) for term in terms]
    cost = _cost(terms, residuals)
    scale = lax.stop_gradient(cost) + _eps(x) ** 2
    norms = [term.norm.start(r, scale) for term, r in zip(terms, residuals, strict=True)]
    status = select_status((~jnp.isfinite(cost), Status.NONFINITE), default=RUNNING)
    zero = jnp.zeros_like(cost)
    return _State(x, residuals, norms, norms, plain, cost, zero, zero + 1, zero, status)


def _clip_targets(terms: list[Term], typical_rows: Array, origin: Array) -> _Targets:
    """Clip the first term's targets well beyond those of `typical_rows`."""
    term = terms[0]
    targets = clipped = term.targets
    if term.norm is Sum:
        # The roundoff of a large fitted value must not become an outlier.
        targets = -term.residuals(origin)
        is_roundoff = jnp.abs(targets) <= _compute_roundoff(term, origin)
        targets = jnp.where(is_roundoff, targets - lax.stop_gradient(targets), targets)
        min_median = float(np.finfo(origin.dtype).tiny) / _eps(origin)
        limit = _CLIP_FACTOR * jnp.maximum(
            estimate_median_magnitude(targets, typical_rows), min_median
        )
        if term.softness is not None:
            limit += 4 * lax.stop_gradient(term.softness)
        clipped = jnp.where(jnp.abs(targets) > limit, jnp.sign(targets) * limit, targets)
    values = [clipped, *(other.targets for other in terms[1:])]
    scale_factor = magnitudes(jnp.concatenate(values)[None])[0]
    return _Targets(
        [part / scale_factor for part in values],
        scale_factor,
        clipped != targets,
        compute_sum(jnp.abs(targets - clipped)),
    )


def _compute_roundoff(term: Term, x: Array) -> Array:
    """Return the rounding error of each residual of an unwhitened `term`."""
    fitted_sizes = combine_rows(jnp.abs(x), jnp.abs(term.columns))
    return 2 * _eps(x) * lax.stop_gradient(jnp.maximum(jnp.abs(term.targets), fitted_sizes))


def _is_unresolved(term: Term, x: Array, state: _State, reach: Array, scale_factor: Array) -> Array:
    """Whether whitening adds a significant rounding error to most residuals of `term`."""
    noise = _eps(x) * reach * jnp.sqrt(compute_sum(state.x * state.x))
    is_noisy = (noise * scale_factor > _CLIP_FACTOR * _compute_roundoff(term, x)) & (
        noise > _MAX_RELATIVE_NOISE * jnp.abs(state.residuals[0])
    )
    return compute_sum(jnp.where(term.targets != 0, is_noisy.astype(x.dtype) - 0.5, 0)) > 0


def _is_near_target(term: Term, residuals: Array) -> Array:
    """Whether each fitted value is over half of its target."""
    return -jnp.sign(term.targets) * residuals < 0.5 * jnp.abs(term.targets)


def _eps(like: Array) -> float:
    return float(np.finfo(like.dtype).eps)


def _newton_root(
    terms: list[Term], curvatures: list[Curvature], last: Array | None = None, damping: Any = 0
) -> Array:
    """The inverse root of Σ AᵀDA.

    Along a nearly flat edge that matrix is singular to working precision, but it changes little in
    a step. So it is formed in the coordinates that the `last` root gives.
    """
    matrix: Any = 0
    for term, (diagonal, bend, rest) in zip(terms, curvatures, strict=True):
        columns = term.columns if last is None else multiply_tiled_matrices(last, term.columns)
        if bend is not None:
            columns -= (dot_rows(columns, bend) / (1 + jnp.sqrt(rest)))[:, None] * (bend / diagonal)
        matrix += cross(columns * diagonal, columns)
        if last is not None:
            matrix += damping * lax.stop_gradient(peak(diagonal)) * cross(last, last)
    size, squares = len(matrix), get_diagonal(matrix)
    lift = jnp.where(squares > 0, 2 * _eps(matrix) * size**0.5 * squares, 1)
    root = compute_inverse_cholesky_factor(matrix + jnp.eye(size, dtype=matrix.dtype) * lift)
    return root if last is None else multiply_tiled_matrices(root, last)


def _solve(root: Array, terms: list[Term], forces: list[Array]) -> Array:
    right: Any = sum(dot_rows(t.columns, force) for t, force in zip(terms, forces, strict=True))
    return combine_rows(dot_rows(root, right), root)


def _cost(terms: list[Term], residuals: list[Array]) -> Any:
    return sum(term.value(r) for term, r in zip(terms, residuals, strict=True))


def _largest(values: list[Any]) -> Array:
    return functools.reduce(jnp.maximum, values)


def _complementarity(norms: list[Norm]) -> Any:
    return sum(norm.pairs.product() for norm in norms)


def _advance(tree: Any, move: Any, length: Array | float) -> Any:
    return jax.tree.map(lambda value, shift: value + length * shift, tree, move)


def _step(
    state: _State, terms: list[Term], plain: Array, reaches: list[Array], tol: Array
) -> _State:
    norms = state.norms
    curvatures = [n.curvature(t.softness) for n, t in zip(norms, terms, strict=True)]
    root = _newton_root(terms, curvatures, lax.stop_gradient(state.root), state.damping)
    locals_ = list(map(Local, state.residuals, [term.softness for term in terms], curvatures))
    pairs = sum(1 if term.norm is Length else 2 * term.targets.size for term in terms)
    before = _complementarity(norms)

    # Residuals are carried along, since computing them anew would add noise at every step. They
    # are only pulled back to within rounding of the truth, which matters after a far start.
    noises = _noises(terms, reaches, state.x)
    drifts = []
    for term, r, noise in zip(terms, state.residuals, noises, strict=True):
        error = term.residuals(state.x) - r
        drifts.append(error - jnp.clip(error, -noise, noise))

    def direction(_: Array, carry: Any) -> Any:
        """The first pass aims at zero; the second corrects it, and recentres by how it fared."""
        guesses, target = carry[:2]

        def respond(move: Array) -> tuple[list[Array], list[Norm]]:
            shifts = [combine_rows(move, t.columns) + d for t, d in zip(terms, drifts, strict=True)]
            parts = zip(norms, locals_, shifts, guesses, strict=True)
            return shifts, [n.step(local, shift, target, guess) for n, local, shift, guess in parts]

        # `respond` is affine. The second solve removes what rounding left of Aᵀy in the first.
        move = jnp.zeros_like(state.x)
        (shifts, moves), slope = jax.linearize(respond, move)
        for _solves in range(2):
            more = -_solve(root, terms, [n.y + m.y for n, m in zip(norms, moves, strict=True)])
            move, (shifts, moves) = _advance((move, (shifts, moves)), (more, slope(more)), 1.0)
        falls = [n.pairs.fall(m.pairs) for n, m in zip(norms, moves, strict=True)]
        length = _REACH / _largest([_REACH, *falls])
        after = _complementarity(_advance(norms, moves, length))
        target = jnp.minimum(after / before, 1) ** 3 * before / pairs
        return moves, target, move, shifts, length, after

    blank = jax.tree.map(jnp.zeros_like, (norms, before, state.x, drifts, before, before))
    moves, _, move, shifts, length, after = run_fori_loop(2, direction, blank)
    x, residuals, norms = _advance(state[:3], (move, shifts, moves), length)
    cost, bound, gap = _certify(terms, plain, residuals, norms, noises, state.bound)

    sharp = after <= _AIM * tol * cost
    if terms[0].norm is Sum:
        # Gross outliers can make up all of the cost, so a typical row has to be resolved too.
        live = reaches[0] > 0
        resolved = after / pairs <= _AIM * (tol * jnp.abs(residuals[0]) + noises[0])
        sharp &= compute_sum(jnp.where(live, resolved.astype(cost.dtype) - 0.5, 0)) >= 0
    finished = (gap <= tol) & (sharp | (after < _eps(x) ** 2 * cost) | (cost <= _eps(x) ** 2))
    status = select_status((finished, Status.CONVERGED), default=RUNNING)
    moved = _State(x, residuals, norms, state.norms, root, cost, bound, gap, state.damping, status)
    spoiled = (bound == state.bound) & (state.gap < _ENDGAME) & (gap > tol) & (state.damping == 0)
    moved = select_tree(spoiled, state._replace(damping=state.damping + _DAMPING * _eps(x)), moved)
    broke = ~jnp.isfinite(gap + after) | ((state.gap <= tol) & (gap > tol))
    return select_tree(broke, state._replace(status=select_status(default=Status.STALLED)), moved)


def _noises(terms: list[Term], reaches: list[Array], x: Array) -> list[Array]:
    """How far rounding can move each residual."""
    size = jnp.sqrt(lax.stop_gradient(compute_sum(x * x)))
    return [
        2 * _eps(x) * (jnp.abs(lax.stop_gradient(term.targets)) + reach * size)
        for term, reach in zip(terms, reaches, strict=True)
    ]


def _certify(
    terms: list[Term],
    plain: Array,
    residuals: list[Array],
    norms: list[Norm],
    noises: list[Array],
    known: Array,
) -> tuple[Array, Array, Array]:
    """The cost, a lower bound that is at least the `known` one, and their relative gap.

    The bound comes from y made exactly feasible: Aᵀy = 0, inside every ball.
    """
    cost = _cost(terms, residuals)
    excess = _solve(plain, terms, [norm.y for norm in norms])
    duals = [n.y - combine_rows(excess, t.columns) for n, t in zip(norms, terms, strict=True)]
    sizes = [term.norm.dual_norm(y) for term, y in zip(terms, duals, strict=True)]
    shrink = 1 / _largest([1, *sizes])
    bound: Any = 0
    for term, r, y in zip(terms, residuals, duals, strict=True):
        y = shrink * y
        bound += compute_sum(y * (r if term.softness is None else r - 0.5 * term.softness * y))
    exact = cost <= sum(
        term.value(0.125 * noise) for term, noise in zip(terms, noises, strict=True)
    )
    bound = jnp.maximum(bound, known)
    gap = jnp.where(exact, 0, jnp.maximum(cost - bound, 0) / cost)
    return cost, *lax.stop_gradient((bound, gap))

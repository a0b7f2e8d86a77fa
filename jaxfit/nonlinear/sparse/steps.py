"""Damped Gauss-Newton steps with a block-sparse Jacobian, for the loop in `damping`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._linalg.krylov import ConjugateGradientState
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.iteration import RUNNING, IterationStats, TerminationOptions
from jaxfit.nonlinear.damping import State, damped_descent
from jaxfit.nonlinear.sparse import blocks
from jaxfit.nonlinear.sparse.blocks import Coordinates, Groups
from jaxfit.nonlinear.sparse.schur import Reduced
from jaxfit.nonlinear.sparse.slots import Slot, column_squares, times, transposed
from jaxfit.nonlinear.sparse.terms import Term

# Conjugate gradients stop once i times the i-th gain is this share of their sum (Nash and Sofer).
_FORCING = 0.1
# A step that claims convergence needs its preconditioned squared residual reduced this far.
_THOROUGH = 1e-4
_LIGHT = 1e-5
_HASTE = 100
_SOLVE_FIELDS = "remaining", "heading", "is_banded", "unresolved_norm", "is_resolved"


class System(PyTreeNode):
    """The terms of a cost, the coordinates that may move, and the group to eliminate."""

    terms: list[Term]
    free: Coordinates
    eliminated: str | None = static_field()

    def cost(self, groups: Groups) -> Array:
        return jnp.stack([term.cost(groups) for term in self.terms]).sum()

    def move(self, groups: Groups, step: Coordinates) -> Groups:
        return {
            name: blocks.move(group, jnp.where(self.free[name], step[name], 0))
            for name, group in groups.items()
        }

    def zeros(self) -> Coordinates:
        dtype = self.terms[0].share.dtype
        return {name: jnp.zeros(free.shape, dtype) for name, free in self.free.items()}

    def slots(self, jacobians: list[list[Array]]) -> list[Slot]:
        return [
            Slot(name, number, index, jacobian)
            for number, (term, own) in enumerate(zip(self.terms, jacobians, strict=True))
            for name, index, jacobian in zip(term.rows.names, term.rows.indices, own, strict=True)
        ]


class Local(NamedTuple):
    """A `LocalModel`. `remaining` and what follows it come from the linear solves before."""

    x: Groups
    cost: Array
    residuals: list[Array]
    jacobians: list[list[Array]]
    lengths: Array  # zero where fixed
    misfit: Array
    residual_scale: Array
    rounding: Array
    roundoffs: Array  # each parameter's share of `rounding`
    remaining: Array
    heading: Array  # the last step proposed
    is_banded: Array  # whether one of them took longer than factoring a band would
    unresolved_norm: Array  # of that step, scaled, without the entries below their own roundoff
    is_resolved: Array

    @property
    def noise(self) -> Array:
        # The rows' rounding errors are independent, and mostly cancel.
        spread = min(1, 2 / sum(residual.size for residual in self.residuals) ** 0.5)
        eps = float(np.finfo(self.cost.dtype).eps)
        return 8 * eps * self.cost + spread * self.misfit * self.rounding

    def measure_reduction(self, trial: "Local") -> tuple[Array, Array]:
        return self.cost - trial.cost, self.noise

    @property
    def rank(self) -> Array:
        return jnp.zeros((), np.int32)

    @property
    def weakest(self) -> Array:
        return jnp.zeros_like(self.cost)

    def nears_plateau(self, before: "Local") -> Array:
        return jnp.zeros((), bool)  # among thousands of blocks, one always does


def least_damping(dtype: np.dtype) -> float:
    """Below this, rounding would move the parameters along a free gauge."""
    return max(float(np.finfo(dtype).eps) ** 1.4, 1e-14)


def descend(
    system: System, start: Groups, schedule: TerminationOptions
) -> tuple[State, IterationStats]:
    """Minimise the cost of `system` from `start`."""
    shapes = jax.eval_shape(lambda: linearise(system, start))
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    return damped_descent(
        lambda x, current: linearise(system, x)._replace(
            **{name: getattr(current, name) for name in _SOLVE_FIELDS}
        ),
        lambda state: _propose(state, system, schedule),
        blank._replace(x=start, remaining=blank.cost + np.inf, unresolved_norm=blank.cost + np.inf),
        schedule,
    )


def linearise(system: System, x: Groups) -> Local:
    costs, parts = zip(*(term.linearise(x) for term in system.terms), strict=True)
    residuals, jacobians = [part.residual for part in parts], [part.jacobians for part in parts]
    squares = blocks.flatten(column_squares(system.slots(jacobians), system.zeros()))
    lengths = lax.stop_gradient(jnp.sqrt(jnp.where(blocks.flatten(system.free), squares, 0)))
    magnitudes = blocks.flatten({name: blocks.magnitudes(group) for name, group in x.items()})
    moved = float(np.finfo(lengths.dtype).eps) * lengths * lax.stop_gradient(magnitudes)
    rounding = jnp.sqrt(jnp.sum(moved * moved))
    misfit = lax.stop_gradient(jnp.sqrt(sum(jnp.sum(r * r) for r in residuals)))
    cost = jnp.where(jnp.isfinite(rounding), sum(costs), np.nan)
    scale = lax.stop_gradient(jnp.sqrt(sum(part.bounded_square for part in parts)))
    unsolved = misfit, 0 * lengths, jnp.zeros((), bool), misfit, jnp.zeros((), bool)
    return Local(x, cost, residuals, jacobians, lengths, misfit, scale, rounding, moved, *unsolved)


def scaled_slots(system: System, local: Local, per_scale: Coordinates) -> list[Slot]:
    """The Jacobian with each column multiplied by its entry of `per_scale`."""

    def scaled(slot: Slot) -> Slot:
        factor = blocks.take(per_scale[slot.name], slot.index)[:, None]
        return slot.replace(jacobian=jnp.where(factor == 0, 0, slot.jacobian) * factor)

    return list(map(scaled, system.slots(local.jacobians)))


def _propose(state: State, system: System, schedule: TerminationOptions) -> State:
    here, zeros = state.local, system.zeros()
    floor = least_damping(here.cost.dtype)
    damping = lax.stop_gradient(jnp.maximum(state.damping, floor))
    per_scale = blocks.unflatten(safe_reciprocal(state.scales), zeros)
    slots = scaled_slots(system, here, per_scale)
    downhill = transposed(slots, [-r for r in here.residuals], zeros)
    frozen = lax.stop_gradient(slots)
    reduced = Reduced.of(
        frozen,
        {name: z + damping for name, z in zeros.items()},
        system.eliminated,
        None if schedule.scan else here.is_banded,
    )
    negligible = 0.5 * jnp.maximum(schedule.tol * here.residual_scale, here.rounding) ** 2
    wanted = state.status == RUNNING

    if schedule.scan:

        def normal(vector: Array) -> Array:
            rows = times(slots, blocks.unflatten(vector, zeros), reduced.no_rows)
            return blocks.flatten(transposed(slots, rows, zeros)) + damping * vector

        def exactly(_: object, vector: Array) -> tuple[Array, Array]:
            right = blocks.unflatten(vector, zeros)
            step, settled, _ = _solve(reduced, right, zeros, np.inf, wanted, 10 * floor)
            return blocks.flatten(step), settled

        vector, settled = lax.custom_linear_solve(
            normal, blocks.flatten(downhill), exactly, symmetric=True, has_aux=True
        )
        step = blocks.unflatten(vector, zeros)
    else:
        hint = blocks.unflatten(here.heading * state.scales, zeros)
        step, settled, effort = _solve(reduced, downhill, hint, negligible, wanted, _THOROUGH)
        here = here._replace(is_banded=here.is_banded | (effort > reduced.price))

    flat, slope = lax.stop_gradient((blocks.flatten(step), blocks.flatten(downhill)))
    change = times(frozen, blocks.unflatten(flat, zeros), reduced.no_rows)
    promised = jnp.maximum(jnp.sum(flat * slope) - 0.5 * sum(jnp.sum(c * c) for c in change), 0)
    # Less damping could raise the fall by no more than the ratio of the dampings. That is moot
    # if light damping has just been found too little.
    refused = state.growth > 2
    moot = refused & (damping <= _LIGHT)
    remaining = jnp.sqrt(2 * promised * jnp.where(moot, 1, damping / floor))
    remaining = jnp.where(settled > 0, remaining, jnp.maximum(remaining, here.misfit))
    # A step that is not worth taking leaves only to find out whether the damping held it back.
    hurry = (promised <= negligible) & ~refused
    heading = lax.stop_gradient(flat * blocks.flatten(per_scale))
    # One parameter's roundoff must not stop the others, so go on while their step still shrinks.
    sizes = jnp.abs(heading) * here.lengths
    norm = jnp.linalg.norm(jnp.where(sizes <= 4 * here.roundoffs, 0, sizes))
    is_resolved = jnp.minimum(remaining, norm) <= schedule.tol * here.residual_scale
    is_resolved |= norm >= 0.9 * here.unresolved_norm
    return state._replace(
        local=here._replace(
            remaining=remaining, heading=heading, unresolved_norm=norm, is_resolved=is_resolved
        ),
        trial=system.move(here.x, jax.tree.map(jnp.multiply, step, per_scale)),
        promised=promised,
        damping=jnp.where(hurry, damping / _HASTE, damping),
    )


def _solve(
    reduced: Reduced,
    right: Coordinates,
    hint: Coordinates,
    negligible: Array | float,
    wanted: Array,
    depth: float,
) -> tuple[Coordinates, Array, Array | int]:
    """An approximate solution; 1 if conjugate gradients settled in time, else 0; and their count.

    They start along `hint`: successive steps share the weak directions, which take them longest.
    While the model falls by a `negligible` amount, they go on to a relative `depth`.
    """
    rest, white = reduced.reduce(right)
    certain = 0.5 * sum(jnp.sum(part * part) for part in white.values())
    dtype = blocks.flatten(right).dtype
    if not rest:
        return reduced.expand(rest, white), jnp.ones((), dtype), 0

    def on_vectors(fun: Callable[[Coordinates], Coordinates]) -> Callable[[Array], Array]:
        return lambda vector: blocks.flatten(fun(blocks.unflatten(vector, rest)))

    apply, precondition = on_vectors(reduced.apply), on_vectors(reduced.precondition)
    vector = blocks.flatten(rest)
    target = depth * 0.5 * jnp.sum(vector * precondition(vector))

    def unsettled(run: _Run) -> Array:
        deep = (run.state.suboptimality <= target) | ~(run.state.cost_reduction > 0)
        enough = (run.steps * run.state.cost_reduction <= _FORCING * run.gain) & (
            run.gain + certain > negligible
        )
        return (run.steps < 2) | ~(deep | enough)

    def advance(run: _Run) -> _Run:
        first = run.steps == 0
        state = run.state.step(apply, lambda r: jnp.where(first, along, precondition(r)))
        # The recurrence only holds for a fresh start from where the hint leads.
        state = state._replace(curvature=jnp.where(first, 0, state.curvature))
        return _Run(state, run.steps + 1, run.gain + state.cost_reduction)

    along, zero = blocks.flatten({name: hint[name] for name in rest}), jnp.zeros((), dtype)
    start = ConjugateGradientState.from_residual(jnp.zeros_like(vector), vector)
    limit = min(4 * vector.size + 16, 2**30)
    run = run_while_loop(
        lambda run: wanted & unsettled(run) & (run.steps < limit),
        advance,
        _Run(start, jnp.zeros((), np.int32), zero),
    )
    step = reduced.expand(blocks.unflatten(run.state.x, rest), white)
    return step, (~unsettled(run)).astype(dtype), run.steps


class _Run(NamedTuple):
    state: ConjugateGradientState
    steps: Array
    gain: Array  # by how much the model has fallen

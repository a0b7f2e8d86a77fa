"""The conjugate gradient method (Hestenes and Stiefel, 1952), with optional preconditioning."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.reductions import compute_sum
from jaxfit._linalg.safe_math import safe_reciprocal

LinearOperator = Callable[[Array], Array]


class ConjugateGradientState(NamedTuple):
    """The state of a solve of Ax = b, for a positive semidefinite A and a preconditioner M.

    Attributes:
        matrix_direction: A times `direction`.
        error: The largest entry of M(b - Ax) before the last step, which estimates the error in x.
        suboptimality: The same estimate of how far ½xᵀAx - bᵀx was above its minimum.
        cost_reduction: The reduction of that cost in the last step, or zero if the curvature along
            `direction` is not positive.
    """

    x: Array
    residual: Array
    direction: Array
    matrix_direction: Array
    curvature: Array
    error: Array
    suboptimality: Array
    cost_reduction: Array

    @classmethod
    def from_residual(cls, x: Array, residual: Array) -> Self:
        zeros, zero = jnp.zeros_like(x), jnp.zeros((), x.dtype)
        return cls(x, residual, zeros, zeros, zero, zero + np.inf, zero + np.inf, zero + np.inf)

    def step(self, apply_matrix: LinearOperator, precondition: LinearOperator) -> Self:
        preconditioned = materialize_result(lambda: precondition(self.residual))
        # Explicit conjugation is robust to rounding error in the preconditioner.
        beta = compute_sum(preconditioned * self.matrix_direction) * safe_reciprocal(self.curvature)
        direction = materialize_result(lambda: preconditioned - beta * self.direction)
        matrix_direction = materialize_result(lambda: apply_matrix(direction))
        curvature, slope = (
            jnp.maximum(compute_sum(direction * matrix_direction), 0),
            compute_sum(direction * self.residual),
        )
        step_size = slope * safe_reciprocal(curvature)
        return type(self)(
            self.x + step_size * direction,
            self.residual - step_size * matrix_direction,
            direction,
            matrix_direction,
            curvature,
            jnp.max(jnp.abs(preconditioned)),
            jnp.abs(slope) / 2,
            step_size * slope / 2,
        )


def solve_cg(
    apply_matrix: LinearOperator, rhs: Array, *, tol: ArrayLike, max_steps: ArrayLike
) -> Array:
    """Solve Ax = `rhs` for a positive semidefinite A, to a relative residual of `tol`.

    At a direction whose curvature is not positive, it returns the current iterate.
    """

    def should_continue(state: ConjugateGradientState, rhs: Array) -> Array:
        return compute_sum(state.residual**2) > tol * tol * compute_sum(rhs**2)

    return _run_cg(should_continue, apply_matrix, lambda x: x, rhs, max_steps)


def solve_preconditioned_cg(
    apply_matrix: LinearOperator,
    precondition: LinearOperator,
    rhs: Array,
    *,
    max_steps: int,
    tol: ArrayLike,
    sensitivity: ArrayLike = 1,
) -> Array:
    """Solve Ax = `rhs` differentiably, to a relative error of `tol` / 10 if rounding allows.

    `sensitivity` is a lower bound on the ratio of the preconditioned residual to the error.
    """
    relative_tol = jnp.maximum(tol / 10, float(np.finfo(rhs.dtype).eps) ** 0.7) * sensitivity

    def should_continue(state: ConjugateGradientState, _: Array) -> Array:
        return state.error > relative_tol * jnp.max(jnp.abs(state.x))

    def solve(apply_matrix: LinearOperator, rhs: Array) -> Array:
        return _run_cg(should_continue, apply_matrix, precondition, rhs, max_steps)

    return lax.custom_linear_solve(apply_matrix, rhs, solve, symmetric=True)


def _run_cg(
    should_continue: Callable[[ConjugateGradientState, Array], Array],
    apply_matrix: LinearOperator,
    precondition: LinearOperator,
    rhs: Array,
    max_steps: ArrayLike,
) -> Array:
    scale_factor = jnp.max(jnp.abs(rhs))  # Scaling prevents overflow in squares.
    rhs = rhs * safe_reciprocal(scale_factor)
    state, _ = run_while_loop(
        lambda carry: (
            should_continue(carry[0], rhs) & (carry[0].cost_reduction > 0) & (carry[1] < max_steps)
        ),
        lambda carry: (carry[0].step(apply_matrix, precondition), carry[1] + 1),
        (ConjugateGradientState.from_residual(jnp.zeros_like(rhs), rhs), jnp.zeros((), np.int32)),
    )
    return state.x * scale_factor

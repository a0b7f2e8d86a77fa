"""The Hessian of a scalar cost: Newton systems, and directions of nonpositive curvature.

A small Hessian is a matrix. A large one is known only by its products with vectors, and is solved
by conjugate gradients (Nocedal and Wright, section 7.1).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.control_flow import run_fori_loop, run_while_loop
from jaxfit._backend.indexing import make_indices
from jaxfit._backend.matmul import multiply_matrix_vector
from jaxfit._backend.reductions import compute_sum
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.krylov import ConjugateGradientState, LinearOperator
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._linalg.small_matrix import get_diagonal, invert_symmetric
from jaxfit._solver.implicit_diff import MAX_DENSE_SIZE, build_symmetric_matrix, solve_symmetric
from jaxfit._solver.sampling import draw_uniform

_EQUILIBRATION_STEPS, _EQUILIBRATION_SAMPLES = 4, 4


class Hessian(NamedTuple):
    """The Hessian H at one point. Entries that are not finite count as zero.

    Attributes:
        curvatures: The magnitude of the diagonal of H, or for a large H an estimate of it.
        is_definite: Whether H is known to be positive definite. False for a large H.
    """

    apply: LinearOperator
    solve: LinearOperator
    curvatures: Array
    is_definite: Array


def build_hessian(compute_cost: Callable[[Array], Array], x: Array) -> Hessian:
    """Linearize the gradient of `compute_cost` at `x`."""
    _, apply_linearized = jax.linearize(jax.grad(compute_cost), x)

    def apply_hessian(vector: Array) -> Array:
        product = apply_linearized(vector)
        return jnp.where(jnp.isfinite(product), product, 0)

    if x.size > MAX_DENSE_SIZE:
        scales, has_curvature = _equilibrate(apply_hessian, jnp.ones_like(x))

        def solve(rhs: Array) -> Array:
            return scales * solve_symmetric(
                lambda vector: scales * apply_hessian(scales * vector), scales * rhs
            )

        curvatures = jnp.where(has_curvature, scales**-2, 0)
        return Hessian(apply_hessian, solve, curvatures, jnp.zeros((), bool))

    matrix = build_symmetric_matrix(apply_hessian, x)
    inverse, curvatures = invert_symmetric(matrix), jnp.abs(get_diagonal(matrix))
    scales = safe_reciprocal(jnp.sqrt(curvatures))
    pivots = get_diagonal(factor_small_cholesky(matrix * scales[:, None] * scales)) ** 2
    return Hessian(
        lambda vector: multiply_matrix_vector(matrix, vector),
        lambda rhs: multiply_matrix_vector(inverse, rhs),
        curvatures,
        jnp.all(pivots > float(np.finfo(x.dtype).eps) ** 0.5),
    )


def compute_scales(hessian: Hessian, default_scales: Array) -> Array:
    """Return s such that the nonzero rows of diag(s) H diag(s) have norms near one."""
    scales = jnp.where(hessian.curvatures > 0, hessian.curvatures**-0.5, default_scales)
    return _equilibrate(hessian.apply, scales)[0]


def find_nonpositive_curvature(
    hessian: Hessian, scales: Array, seed: Array
) -> tuple[Array, Array, Array]:
    """Return a direction, its Rayleigh quotient in `scales`, and whether that is zero or negative.

    Conjugate gradients cannot solve for a random right-hand side without meeting such a direction,
    if one exists.
    """
    eps = float(np.finfo(scales.dtype).eps)

    def apply_scaled(vector: Array) -> Array:
        return scales * hessian.apply(scales * vector)

    def step(carry: tuple[ConjugateGradientState, Array, Array]) -> tuple:
        state = carry[0].step(apply_scaled, lambda residual: residual)
        squared_norm = compute_sum(state.direction**2)
        curvature = compute_sum(state.direction * state.matrix_direction)
        return state, jnp.where(squared_norm > 0, curvature / squared_norm, 1), carry[2] + 1

    def should_continue(carry: tuple[ConjugateGradientState, Array, Array]) -> Array:
        state, quotient, step_count = carry
        is_unsolved = jnp.max(jnp.abs(state.residual)) > 1e-3
        return is_unsolved & (quotient > 16 * eps) & (step_count < 4 * scales.size)

    rhs = _draw_vector(seed, scales)
    start = ConjugateGradientState.from_residual(jnp.zeros_like(rhs), rhs)
    state, quotient, _ = run_while_loop(
        should_continue, step, (start, jnp.ones((), rhs.dtype), jnp.zeros((), np.int32))
    )
    return scales * state.direction, quotient, quotient <= 16 * eps


def _draw_vector(seed: Array, like: Array) -> Array:
    """Return entries with random signs and magnitudes in [0.5, 1.5)."""
    values = 2 * draw_uniform(seed.astype(np.uint32), make_indices(like.size)) - 1
    return (values + jnp.where(values < 0, -0.5, 0.5)).astype(like.dtype)


def _equilibrate(apply_matrix: LinearOperator, scales: Array) -> tuple[Array, Array]:
    """Apply Ruiz's scaling, with row norms from random products. Also flag the nonzero rows."""

    def rescale(step_index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        scales = carry[0]

        def add_sample(sample_index: Array, total: Array) -> Array:
            vector = _draw_vector(step_index * _EQUILIBRATION_SAMPLES + sample_index, scales)
            return total + jnp.abs(scales * apply_matrix(scales * vector))

        total = run_fori_loop(_EQUILIBRATION_SAMPLES, add_sample, jnp.zeros_like(scales))
        row_norms = jnp.where(total > 0, total / _EQUILIBRATION_SAMPLES, 1)
        return scales / jnp.sqrt(row_norms), total > 0

    return run_fori_loop(_EQUILIBRATION_STEPS, rescale, (scales, scales > 0))

"""Implicit differentiation of a solution, through its optimality condition."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.matmul import multiply_matrix_vector
from jaxfit._core.pytree import PyTree
from jaxfit._linalg.krylov import solve_cg
from jaxfit._linalg.small_matrix import invert_symmetric
from jaxfit._solver.result_builder import has_gradient
from jaxfit._tracing.jaxpr_utils import get_max_array_size
from jaxfit._tracing.traced_function import trace_function

# Maps the condition's Jacobian in x, as a linear function, and a right-hand side to the solution.
TangentSolver = Callable[[Callable[[PyTree], PyTree], PyTree], PyTree]

MAX_DENSE_SIZE = 256
_MAX_UNROLLED_UNKNOWNS, _MAX_BATCHED_ARRAY_SIZE = 8, 1 << 14


def solve_symmetric(apply_matrix: Callable[[Array], Array], rhs: Array) -> Array:
    """Solve a symmetric system for a vector. Components that it does not determine are zero."""
    if rhs.size > MAX_DENSE_SIZE:
        tol = float(np.finfo(rhs.dtype).eps) ** 0.75
        solve = lambda op, b: solve_cg(op, b, tol=tol, max_steps=4 * rhs.size)  # noqa: E731
        return lax.custom_linear_solve(apply_matrix, rhs, solve, symmetric=True)
    return multiply_matrix_vector(invert_symmetric(build_symmetric_matrix(apply_matrix, rhs)), rhs)


def build_symmetric_matrix(apply_matrix: Callable[[Array], Array], like: Array) -> Array:
    """Return the matrix of a symmetric linear function of vectors with the type of `like`."""
    basis_vectors = jnp.eye(like.size, dtype=like.dtype)
    if (
        like.size <= _MAX_UNROLLED_UNKNOWNS
        and get_max_array_size(trace_function(apply_matrix, like).program.eqns)
        > _MAX_BATCHED_ARRAY_SIZE
    ):
        # `vmap` would store a copy of each large array per unknown.
        return jnp.stack([apply_matrix(basis_vector) for basis_vector in basis_vectors])
    return jax.vmap(apply_matrix)(basis_vectors)


def solve_with_implicit_jvp[Problem](
    solve: Callable[[Problem], tuple[PyTree, Any]],
    condition: Callable[[PyTree, Problem, Any], PyTree],
    problem: Problem,
    *,
    tangent_solver: TangentSolver = solve_symmetric,
    tangent_solver_at: Callable[[PyTree, Problem, Any], TangentSolver] | None = None,
) -> tuple[PyTree, Any]:
    """Return `x, report = solve(problem)`, with `x` differentiable to any order in `problem`.

    The derivative is that of the root of `condition(x, problem, report) = 0`. `report` has a
    `status` and no gradient, and neither has the `x` of a failed fit. The functions must not
    capture tracers, so a tangent solver that needs the solution, as for a preconditioner, is built
    by `tangent_solver_at(x, problem, report)`.
    """

    @jax.custom_jvp
    def find_solution(problem: Problem) -> tuple[PyTree, Any]:
        return solve(problem)

    def compute_jvp(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Any, Any]:
        x, report = find_solution(*primals)
        report = lax.stop_gradient(report)
        is_valid = has_gradient(report.status)
        point = stop_gradient_unless(is_valid, x)
        detached, tangent = _mask_inputs(is_valid, *primals, *tangents)

        def apply_jacobian(x_tangent: PyTree) -> PyTree:
            return jax.jvp(lambda z: condition(z, detached, report), (point,), (x_tangent,))[1]

        with jax.default_matmul_precision("highest"):
            _, condition_tangent = _compute_jvp(
                lambda p: condition(point, p, report), detached, tangent
            )
            solver = tangent_solver
            if tangent_solver_at is not None:
                solver = tangent_solver_at(*lax.stop_gradient((x, *primals)), report)
            rhs = _make_leaves_dependent(jax.tree.map(jnp.negative, condition_tangent))
            x_tangent = solver(apply_jacobian, rhs)
        return (x, report), (_mask_tangents(is_valid, x_tangent), _make_zero_tangents(report))

    find_solution.defjvp(compute_jvp, symbolic_zeros=True)
    return find_solution(problem)


def solve_with_unrolled_jvp[Problem](
    solve: Callable[[Problem], tuple[PyTree, Any]], problem: Problem
) -> tuple[PyTree, Any]:
    """Like `solve_with_implicit_jvp`, but differentiate through the steps of `solve`."""
    jitted_solve = jax.jit(solve)
    # The gradient of a failed fit must be masked at its inputs, so the status is needed first.
    outputs = jitted_solve(lax.stop_gradient(problem))
    return attach_jvp(
        outputs,
        lambda p: call_with_gradient_mask(has_gradient(p[0]), jitted_solve, p[1]),
        (outputs[1].status, problem),
    )


def call_with_gradient_mask[Problem, Tree](
    is_valid: Array, function: Callable[[Problem], Tree], problem: Problem
) -> Tree:
    """Return `function(problem)`, with a gradient of zero, never NaN, unless `is_valid`.

    Use it for quantities that are computed from a solution, such as its cost.
    """

    @jax.custom_jvp
    def evaluate(is_valid: Array, problem: Problem) -> Tree:
        return stop_gradient_unless(is_valid, function(problem))

    def compute_jvp(
        primals: tuple[Array, Problem], tangents: tuple[Array, Problem]
    ) -> tuple[Tree, Tree]:
        with jax.default_matmul_precision("highest"):
            outputs, output_tangents = _compute_jvp(function, *_mask_inputs(*primals, tangents[1]))
        is_valid = primals[0]
        return stop_gradient_unless(is_valid, outputs), _mask_tangents(is_valid, output_tangents)

    evaluate.defjvp(compute_jvp, symbolic_zeros=True)
    return evaluate(is_valid, problem)


def attach_jvp[Tree, Problem](
    precomputed: Tree, function: Callable[[Problem], Tree], problem: Problem
) -> Tree:
    """Return `precomputed`, the value of `function(problem)`, with the derivatives of that call."""

    @jax.custom_jvp
    def evaluate(precomputed: Tree, problem: Problem) -> Tree:
        return precomputed

    def compute_jvp(
        primals: tuple[Tree, Problem], tangents: tuple[Tree, Problem]
    ) -> tuple[Tree, Tree]:
        with jax.default_matmul_precision("highest"):
            return evaluate(*primals), _compute_jvp(function, primals[1], tangents[1])[1]

    evaluate.defjvp(compute_jvp, symbolic_zeros=True)
    return evaluate(precomputed, problem)


def stop_gradient_unless[Tree](is_valid: Array, tree: Tree) -> Tree:
    """Return `tree`, with a gradient of zero, never NaN, unless `is_valid`."""
    return jax.tree.map(lambda x: jnp.where(is_valid, x, lax.stop_gradient(x)), tree)


def _mask_inputs[Problem](
    is_valid: Array, problem: Problem, tangent: Problem
) -> tuple[Problem, Problem]:
    """Mask the perturbed leaves. Masking the others would copy shared data per batch element."""
    detached = jax.tree.map(
        lambda x, t: x if _is_zero(t) else stop_gradient_unless(is_valid, x), problem, tangent
    )
    return detached, _mask_tangents(is_valid, tangent)


def _make_leaves_dependent[Tree](tangents: Tree) -> Tree:
    """Return the same values. JAX transposes a linear solve only if no input leaf is constant."""
    leaves = jax.tree.leaves(tangents)
    if len(leaves) < 2:
        return tangents
    zero = 0 * jnp.stack([jnp.sum(leaf.ravel()[:1]) for leaf in leaves]).sum()
    return jax.tree.map(lambda leaf: leaf + zero, tangents)


def _is_float(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero) or not _is_float(tangent)


def _mask_tangents[Tree](is_valid: Array, tangents: Tree) -> Tree:
    def mask_leaf(tangent: Any) -> Any:
        return (
            tangent if _is_zero(tangent) else jnp.where(is_valid, tangent, jnp.zeros_like(tangent))
        )

    return jax.tree.map(mask_leaf, tangents)


def _make_zero_tangents(tree: PyTree) -> PyTree:
    return jax.custom_derivatives.zero_from_primal(tree, symbolic_zeros=True)


def _compute_jvp[Problem](
    function: Callable[[Problem], PyTree], problem: Problem, tangent: Problem
) -> tuple[Any, Any]:
    """Apply `jax.jvp` to the perturbed leaves only. The others may have infinite derivatives."""
    leaves, tree = jax.tree.flatten(problem)
    perturbed = {i: t for i, t in enumerate(jax.tree.leaves(tangent)) if not _is_zero(t)}

    def call_perturbed(values: dict[int, Array]) -> PyTree:
        return function(jax.tree.unflatten(tree, [values.get(i, x) for i, x in enumerate(leaves)]))

    return jax.jvp(call_perturbed, ({i: leaves[i] for i in perturbed},), (perturbed,))

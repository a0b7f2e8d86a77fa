"""How the solutions of elastic nets move with the problem, while their supports and signs hold."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.matmul import combine_rows
from jaxfit._linalg.krylov import solve_cg
from jaxfit._linalg.small_matrix import invert_symmetric
from jaxfit._solver.implicit_diff import TangentSolver, solve_with_implicit_jvp
from jaxfit.linear.proximal import Net

# Up to this many columns, each support's system is solved directly: along a path, and alone.
_DIRECT_ON_PATH, _DIRECT = 48, 256
_LARGEST_GRAM = 4096


class _Report(NamedTuple):
    status: Array


def on_supports(net: Net, x: Array, statuses: Array) -> Array:
    """`x`, with a row for each of `net.l1`, as a differentiable function of `net`."""
    problem = net, lax.stop_gradient(x), _Report(jnp.max(statuses))
    return solve_with_implicit_jvp(
        lambda p: p[1:], _stationary, problem, tangent_solver_at=_tangent_solver
    )[0]


def _free(net: Net, x: Array) -> Array:
    return (x != 0) | (net.l1 == 0)


def _from_gram(net: Net) -> bool:
    """Whether this is a path on tall data, which need not go back to the rows."""
    return len(net.l1) > 1 and len(net.scale) <= min(len(net.target), _LARGEST_GRAM)


def _stationary(x: Array, given: tuple[Net, Array, _Report], _: _Report) -> Array:
    """Zero at the solution: the gradient on its support, and x off it."""
    net, found, _ = given
    free = _free(net, found)
    inside = jnp.where(free, x, 0)
    if _from_gram(net) and len(x) > x.shape[1]:  # which is then smaller than the residuals
        pull = net.overlaps(net.target) - inside @ net.columns().gram()
    else:
        pull = net.overlaps(net.target - net.fitted(inside))
    return jnp.where(free, net.l1 * jnp.sign(found) + net.l2 * inside - pull, x)


def _tangent_solver(x: Array, given: tuple[Net, Array, _Report], _: _Report) -> TangentSolver:
    net, (length, size) = given[0], x.shape
    direct = size <= (_DIRECT_ON_PATH if length > 1 else _DIRECT)
    gram = net.columns().gram() + jnp.diag(net.l2) if direct or _from_gram(net) else None

    @fuse_kernel
    def directly(gram: Array, free: Array, right: Array) -> Array:
        system = jnp.where(free[:, None] & free, gram, jnp.eye(size, dtype=x.dtype))
        return combine_rows(right, invert_symmetric(system))

    def iteratively(gram: Array | None, free: Array, right: Array) -> Array:
        def apply(shift: Array) -> Array:
            inside = jnp.where(free, shift, 0)
            if gram is not None:
                return jnp.where(free, combine_rows(inside, gram), shift)
            return jnp.where(free, net.overlaps(net.fitted(inside)) + net.l2 * inside, shift)

        tol = float(np.finfo(x.dtype).eps) ** 0.75
        return solve_cg(apply, right, tol=tol, max_steps=4 * size)

    def solve(_: Callable[[Array], Array], right: Array) -> Array:
        one: Callable[..., Array] = directly if direct else iteratively
        if length == 1:
            return one(gram, _free(net, x)[0], right[0])[None]
        return jax.vmap(one, (None, 0, 0))(gram, _free(net, x), right)

    return lambda slope, right: lax.custom_linear_solve(slope, right, solve, symmetric=True)

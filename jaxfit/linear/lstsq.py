"""`lstsq`: linear least squares, with or without bounds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.control_flow import run_conditional
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode
from jaxfit._core.result import Result
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import TerminationOptions
from jaxfit.linear.bounded import solve_bounded
from jaxfit.linear.design import Design, Rows, as_design, direct_status, vetted
from jaxfit.linear.direct import Solution, attach_derivatives, minimum_norm
from jaxfit.linear.factor import Root
from jaxfit.linear.matrix import Matrix, lengths
from jaxfit.linear.products import column_sums

# The default of `max_steps` is this many for each column.
_MAX_STEPS_PER_COLUMN = 50


class LstsqResult(Result):
    """The result of `lstsq`.

    With `bounds`, these fields treat the entries of x that lie on a bound as constants: their
    `stderr` is zero, and they do not count toward `rank`.

    Attributes:
        rank: The number of directions in x that the data determine.
        stderr: Standard errors, shaped like `value`. Infinite where the data do not determine an
            entry, or leave no residual to estimate the noise from.
        leverage: Shape `(n,)`: how much each row's fitted value follows its own b.
    """

    rank: Array
    stderr: Array
    leverage: Array


class InterceptResult(Result):
    """The result of a fit of `A @ value + intercept`.

    Attributes:
        intercept: Zero unless the fit was asked for one.
    """

    intercept: Array


class _BoundedOptions(PyTreeNode):
    low: Array
    high: Array
    termination: TerminationOptions


def lstsq(
    A: ArrayLike,
    b: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    bounds: Any = None,
    max_steps: int | None = None,
) -> LstsqResult:
    """Minimise ½ Σᵢ weightsᵢ · (Ax - b)ᵢ². If many x do, and no `bounds` are given, the shortest.

    >>> import jaxfit as jf
    >>> fit = jf.linear.lstsq([[1, 0], [1, 1], [1, 2], [1, 3]], [1.1, 2.9, 4.9, 7.1])
    >>> print(f"slope {fit.value[1]:.3f} +- {fit.stderr[1]:.3f}, rank {fit.rank}")
    slope 2.000 +- 0.063, rank 2
    >>> print(jf.linear.lstsq([[1, 0], [0, 2]], [-1, 6], bounds=(0, None)).value)
    [0. 3.]

    Args:
        A: Shape `(n, p)`. The rank does not depend on the units of its columns.
        b: Shape `(n,)`, or `(n, k)` for k right-hand sides.
        weights: Shape `(n,)`; zero removes a row.
        bounds: `(low, high)`, each a scalar, of shape `(p,)`, or None for no bound. `(0, None)`
            gives non-negative least squares. `b` must then have shape `(n,)`.
        max_steps: With `bounds`, the limit on active-set steps: 50 p by default.

    Returns:
        An `LstsqResult` whose `value` has shape `(p,)` or `(p, k)`.
    """
    design = as_design(A, b, weights, several=True)
    if bounds is None:
        if max_steps is not None:
            raise ValueError("`max_steps` needs `bounds`: without them, `lstsq` takes no steps")
        return _lstsq(design)
    if design.targets.ndim != 1:
        raise ValueError(
            f"with `bounds`, `b` must have shape (n,), not {design.targets.shape}; for several "
            "right-hand sides, use `jf.batch`"
        )
    size, dtype = design.matrix.shape[1], design.dtype
    defaults = _MAX_STEPS_PER_COLUMN * size, 0.0
    termination = TerminationOptions.from_options(max_steps, None, False, dtype, defaults=defaults)
    return _solve_with_bounds(
        design, _BoundedOptions(*_as_bounds(bounds, size, dtype), termination)
    )


def _as_bounds(bounds: Any, size: int, dtype: np.dtype) -> tuple[Any, Any]:
    pair = validation.as_bounds_pair(bounds)
    sides = []
    for side, default in zip(pair, (-np.inf, np.inf), strict=True):
        if isinstance(side, (list, tuple)):
            side = [default if entry is None else entry for entry in side]
        array = validation.as_floats("bounds", default if side is None else side, dtype)
        if array.shape not in ((), (1,), (size,)):
            raise ValueError(f"`bounds` must be scalars or have shape ({size},), not {array.shape}")
        sides.append(array)
    if all(map(validation.is_concrete, sides)) and not _is_feasible(*map(np.asarray, sides)):
        raise ValueError("`bounds` must be (low, high) with a finite x in [low, high], and no NaN")
    return sides[0], sides[1]


def _is_feasible(low: Any, high: Any) -> Any:
    return ((low <= high) & (low < np.inf) & (high > -np.inf)).all()


@compile_solver
def _lstsq(design: Design) -> LstsqResult:
    return vetted(_describe, design, None)


@compile_solver
def _solve_with_bounds(design: Design, options: _BoundedOptions) -> LstsqResult:
    return vetted(_describe_bounded, design, options, _is_feasible(options.low, options.high))


def _describe(design: Design, _: None) -> LstsqResult:
    rows = design.rows()
    solution = minimum_norm(rows)
    return _build_result(design, rows, solution, _determined(rows, solution))


def _describe_bounded(design: Design, options: _BoundedOptions) -> LstsqResult:
    rows = design.rows(by_column=True)
    low, high = (jnp.broadcast_to(side, len(rows.columns)) for side in (options.low, options.high))
    found = solve_bounded(*jax.lax.stop_gradient((rows, low, high)), options.termination)
    # Near the solution, x is the bounds that it is on plus a least-squares step in the others.
    is_inside = (found.x > low) & (found.x < high)
    x = jnp.where(is_inside, found.x, jnp.where(found.x == low, low, high))
    free_columns = Matrix(jnp.where(found.is_free[:, None], rows.columns, 0))
    free_rows = Rows(free_columns, rows.targets - rows.matrix.combine(x), rows.weights)
    root = Root(found.inverse_factor, jnp.sum(found.is_free, dtype=np.int32), jnp.ones((), bool))
    step = attach_derivatives(jnp.zeros_like(x)[None], root, free_rows)
    is_determined = ~is_inside | jnp.all(found.is_free == is_inside)
    result = _build_result(design, free_rows, step._replace(x=x + step.x), is_determined)
    return result.replace(steps=found.steps, status=found.status)


def _build_result(
    design: Design, rows: Rows, solution: Solution, is_determined: Array
) -> LstsqResult:
    misfit = lengths(rows.weigh_by_root(solution.residuals[0]))
    freedom = design.count() - solution.rank.astype(design.dtype)
    deviation = misfit * safe_reciprocal(jnp.sqrt(jnp.maximum(freedom, 1)))
    stderr = deviation[:, None] * lengths(solution.root.T)
    estimable = is_determined & (freedom > 0)
    return LstsqResult(
        value=design.like_targets(solution.x),
        cost=0.5 * compute_sum(misfit * misfit),
        steps=jnp.zeros((), np.int32),
        status=direct_status(solution.x),
        rank=solution.rank,
        stderr=design.like_targets(jnp.where(estimable, stderr, np.inf)),
        leverage=solution.leverage(rows),
    )


def _determined(rows: Rows, solution: Solution) -> Array:
    """Which entries of x are the same in every minimiser: those where A⁺A has a one."""
    rows, root = jax.lax.stop_gradient((rows, solution.root))

    def from_projector() -> Array:
        image = rows.matrix.overlaps(rows.weigh(rows.matrix.combine(root)))
        margin = float(np.finfo(root.dtype).eps) ** 0.5
        return jnp.abs(column_sums(root * image) - 1) < margin

    size = root.shape[1]
    return run_conditional(solution.rank < size, from_projector, jnp.ones(size, bool))

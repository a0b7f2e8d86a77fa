"""`minimize`: any optax optimiser, run to a checked minimum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional, select_tree
from jaxfit._core.pytree import PyTree, PyTreeNode
from jaxfit._core.result import Result, Status
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import (
    call_with_gradient_mask,
    solve_with_implicit_jvp,
    solve_with_unrolled_jvp,
    stop_gradient_unless,
)
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit._tracing.trace_cache import trace_user_function
from jaxfit._tracing.traced_function import TracedFunction
from jaxfit.nonlinear.arguments import trace_with_args
from jaxfit.nonlinear.lbfgs import LbfgsMemory
from jaxfit.nonlinear.newton import Point, Tolerance, refine_minimum
from jaxfit.nonlinear.parameters import Chart

_MAX_STEPS = 10_000
# Consecutive steps that change no parameter before the run has stalled.
_MAX_STALLED_STEPS = 8
# A run that stalls on the rounding of its cost has converged if it is within this many `tol`.
_STALLED_TOL_FACTOR = 8


def minimize(
    fun: Callable[..., Any],
    x0: PyTree,
    *,
    args: tuple[Any, ...] = (),
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> Result:
    """Minimise the scalar `fun(x, *args)` over x.

    >>> import jax.numpy as jnp, jaxfit as jf
    >>> fit = jf.minimize(lambda x: jnp.sum(jnp.cosh(x - 2)), [0.0, 5.0])
    >>> print(fit.ok, fit.value.round(2))
    True [2. 2.]

    Args:
        fun: A twice differentiable function.
        x0: The start: any pytree of arrays, numbers and `jf.Rotation`s.
        args: Further arguments of `fun`.
        optimizer: Any optax optimiser; L-BFGS with a line search by default.
        max_steps: The limit on iterations, 10,000 by default.
        tol: The bound on each parameter's estimated error, relative to its size. √eps by default.
        scan: Run exactly `max_steps` steps, fill `history`, and differentiate through the steps.

    Returns:
        A `Result` whose `value` is like `x0`.
    """
    function, start, arrays, dtype = trace_with_args("fun", fun, x0, args)
    if getattr(function.output, "shape", None) != ():
        raise ValueError(f"`fun` must return a scalar, not {function.output}")
    defaults = _MAX_STEPS, float(np.finfo(dtype).eps) ** 0.5
    schedule = TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults)
    cost = _Cost(function, arrays, Chart(start))
    return _solve(
        _Problem(cost, _LBFGS() if optimizer is None else _trace(optimizer, cost, dtype), schedule)
    )


class _Cost(PyTreeNode):
    """The user's function, of a chart's parts in the structure of the parameters."""

    function: TracedFunction
    arrays: list[Array]
    chart: Chart

    def __call__(self, parts: PyTree) -> Array:
        leaves = jax.tree.leaves(parts)
        return self.function(self.chart.point(leaves), self.arrays).astype(leaves[0].dtype)

    def parts(self, x: Array) -> PyTree:
        return self.chart.tree(self.chart.split(x))

    def flat(self, parts: PyTree) -> Array:
        return self.chart.join(jax.tree.leaves(parts))

    def at(self, x: Array) -> Array:
        return self(self.parts(x))


class _LBFGS(PyTreeNode):
    """L-BFGS with optax's line search, whose loop has no derivative and is not differentiated."""

    def init(self, x: Array, cost: _Cost) -> PyTree:
        return LbfgsMemory.build_empty(x), self._search().init(x)

    def update(self, x: Array, value: Array, gradient: Array, state: PyTree, cost: _Cost) -> PyTree:
        memory, search = state
        ascent, memory = memory.compute_direction(x, gradient)
        x_, descent, value, gradient, cost_ = lax.stop_gradient((x, -ascent, value, gradient, cost))
        # With x64 on, the search widens a float32 point.
        at = lambda point: cost_.at(point.astype(x.dtype))  # noqa: E731
        _, search = self._search().update(
            descent, search, x_, value=value, grad=gradient, value_fn=at
        )
        return x - search.learning_rate.astype(x.dtype) * ascent, (memory, search)

    @staticmethod
    def _search() -> optax.GradientTransformationExtraArgs:
        return optax.scale_by_zoom_linesearch(max_linesearch_steps=40, initial_guess_strategy="one")


class _TracedOptimizer(PyTreeNode):
    """The user's optimiser, with its learning rate and other settings as captured values."""

    init: TracedFunction
    update: TracedFunction


def _trace(optimizer: Any, cost: _Cost, dtype: np.dtype) -> _TracedOptimizer:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError("`optimizer` must be an optax optimiser, such as `optax.adam(1e-2)`")
    rule = optax.with_extra_args_support(optimizer)
    parts = cost.chart.tree([jax.ShapeDtypeStruct(shape, dtype) for shape in cost.chart.shapes])
    if _uses_lookahead(rule, parts):
        rule = _store_slow_parameters(rule)

    def init_state(x: Array, cost: _Cost) -> PyTree:
        return rule.init(cost.parts(x))

    def update(x: Array, value: Array, gradient: Array, state: PyTree, cost: _Cost) -> PyTree:
        parts, slope = cost.parts(x), cost.parts(gradient)
        change, state = rule.update(slope, state, parts, value=value, grad=slope, value_fn=cost)
        return x + cost.flat(change).astype(dtype), state

    x = jax.ShapeDtypeStruct(cost.chart.is_angle.shape, dtype)
    init = trace_user_function("optimizer", init_state, x, cost)
    value = jax.ShapeDtypeStruct((), dtype)
    return _TracedOptimizer(
        init, trace_user_function("optimizer", update, x, value, x, init.output, cost)
    )


def _uses_lookahead(rule: Any, parameters: PyTree) -> bool:
    def is_lookahead(node: Any) -> bool:
        return isinstance(node, optax.LookaheadState)

    try:
        state = jax.eval_shape(rule.init, optax.LookaheadParams(parameters, parameters))
    except (AttributeError, LookupError, TypeError, ValueError):
        return False  # `rule` depends on the structure of the parameters, as a mask does
    return any(map(is_lookahead, jax.tree.leaves(state, is_leaf=is_lookahead)))


def _store_slow_parameters(rule: Any) -> optax.GradientTransformationExtraArgs:
    """Adapt a `rule` that takes `optax.LookaheadParams` to take the fast parameters alone."""

    def init(fast: PyTree) -> PyTree:
        return rule.init(optax.LookaheadParams.init_synced(fast)), fast

    def update(gradient: PyTree, state: PyTree, fast: PyTree, **extra_args: Any) -> PyTree:
        inner, slow = state
        change, inner = rule.update(
            gradient, inner, optax.LookaheadParams(fast, slow), **extra_args
        )
        return change.fast, (inner, optax.apply_updates(slow, change.slow))

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


class _Problem(NamedTuple):
    cost: _Cost
    optimizer: _LBFGS | _TracedOptimizer
    schedule: TerminationOptions


class _State(NamedTuple):
    x: Array
    cost: Array
    gradient: Array
    optimizer: PyTree
    best: Array
    best_cost: Array
    typical_magnitudes: Array  # the largest that each parameter has had, up to one
    steps_until_check: Array
    check_count: Array
    stalled_step_count: Array
    status: Array


class _Report(NamedTuple):
    status: Array
    steps: Array
    history: Array | None


@compile_solver
def _solve(problem: _Problem) -> Result:
    if problem.schedule.scan:
        x, report = solve_with_unrolled_jvp(_run, problem)
    else:
        x, report = solve_with_implicit_jvp(
            _run, lambda x, given, _: jax.grad(given.cost.at)(x), problem
        )
    value, lowest = call_with_gradient_mask(
        has_gradient(report.status), _describe, (problem.cost, x)
    )
    value, lowest = mask_failed_outputs(jnp.isfinite(lowest), (value, lowest))
    return Result(value, lowest, report.steps, report.status, history=report.history)


def _describe(solution: tuple[_Cost, Array]) -> tuple[PyTree, Array]:
    cost, x = solution
    return cost.chart.point(cost.chart.split(x)), cost.at(x)


def _run(problem: _Problem) -> tuple[Array, _Report]:
    cost, optimizer, schedule = problem
    evaluate = jax.value_and_grad(cost.at)

    def step(state: _State) -> _State:
        # An update from a zero gradient may be NaN, or have NaN derivatives in a scan.
        has_slope = jnp.any(state.gradient != 0)
        detached = stop_gradient_unless((state.status == RUNNING) & has_slope, state)
        x, inner = optimizer.update(
            detached.x, detached.cost, detached.gradient, detached.optimizer, cost
        )
        x = jnp.where(has_slope, x, state.x)
        if isinstance(optimizer, _LBFGS) and not schedule.scan:  # its search ended at x
            value, gradient = (part.astype(x.dtype) for part in (inner[1].value, inner[1].grad))
        else:
            value, gradient = evaluate(x)
        moved = state._replace(x=x, cost=value, gradient=gradient, optimizer=inner)
        return _check_convergence(moved, state, problem)

    x = cost.chart.origin()
    value, gradient = evaluate(x)
    zero = jnp.zeros((), np.int32)
    start = _State(
        x=x,
        cost=value,
        gradient=gradient,
        optimizer=optimizer.init(x, cost),
        best=x,
        best_cost=value,
        typical_magnitudes=jnp.minimum(jnp.abs(x), 1),
        steps_until_check=zero,
        check_count=zero,
        stalled_step_count=zero,
        status=select_status(
            (~Point(x, value, gradient).is_finite(), Status.NONFINITE), default=RUNNING
        ),
    )
    state, stats = run_iterations(step, start, schedule)
    x = jnp.where(state.status == Status.CONVERGED.value, state.x, state.best)
    return x, _Report(state.status, *stats)


def _check_convergence(state: _State, previous: _State, problem: _Problem) -> _State:
    """Set the status of `state`, which follows `previous`, and keep the best point.

    A short step may only mean that the optimizer is slow. It triggers `refine_minimum`, at growing
    intervals.
    """
    current, previous, (cost, _, schedule) = lax.stop_gradient((state, previous, problem))
    point, tol = Point(current.x, current.cost, current.gradient), schedule.tol
    eps = float(np.finfo(point.x.dtype).eps)
    magnitudes = jnp.clip(jnp.abs(point.x), current.typical_magnitudes, 1)
    tolerance = Tolerance(tol, magnitudes, cost.chart.is_angle)
    sizes, shift = tolerance.compute_sizes(point.x), jnp.abs(point.x - previous.x)
    is_short = jnp.all(shift <= 32 * tol * sizes) | (
        jnp.abs(previous.cost - point.cost) <= 32 * tol * tol * jnp.abs(point.cost)
    )
    stalled_step_count = jnp.where(jnp.all(shift <= eps * sizes), current.stalled_step_count + 1, 0)
    is_stalled = (stalled_step_count >= _MAX_STALLED_STEPS) | jnp.all(point.gradient == 0)
    needs_check = is_stalled | (is_short & (current.steps_until_check <= 0))
    needs_check &= point.is_finite() & (current.status == RUNNING)
    tolerance = tolerance._replace(tol=jnp.where(is_stalled, _STALLED_TOL_FACTOR * tol, tol))
    # Newton steps are not differentiated, and do not replace an optimizer that the user chose.
    may_descend = isinstance(problem.optimizer, _LBFGS) and not schedule.scan
    refined, is_minimum = run_conditional(
        needs_check,
        lambda: refine_minimum(cost.at, point, tolerance, may_descend),
        (point, jnp.zeros((), bool)),
    )
    has_descended = refined.cost < point.cost
    status = select_status(
        (~point.is_finite(), Status.NONFINITE),
        (is_minimum, Status.CONVERGED),
        (is_stalled & ~has_descended, Status.STALLED),
        default=RUNNING,
    )

    unrefined = Point(state.x, state.cost, state.gradient)
    if schedule.scan:  # The refined point keeps the derivatives of the optimizer's.
        refined = jax.tree.map(lambda new, x, held: new + (x - held), refined, unrefined, point)
    x, value, gradient = select_tree(needs_check, refined, unrefined)
    is_best = point.is_finite() & (value <= state.best_cost)
    best, best_cost = select_tree(is_best, (x, value), (state.best, state.best_cost))
    # The optimizer's memory describes the point that the refinement has left.
    optimizer = run_conditional(
        has_descended & ~is_minimum,
        lambda: problem.optimizer.init(x, problem.cost),
        state.optimizer,
    )
    check_count = current.check_count + needs_check
    return _State(
        x=x,
        cost=value,
        gradient=gradient,
        optimizer=optimizer,
        best=best,
        best_cost=best_cost,
        typical_magnitudes=magnitudes,
        steps_until_check=jnp.where(needs_check, check_count // 4, current.steps_until_check - 1),
        check_count=check_count,
        stalled_step_count=jnp.where(has_descended, 0, stalled_step_count),
        status=status,
    )

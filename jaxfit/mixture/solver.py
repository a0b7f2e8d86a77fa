"""What the public mixtures share: their options, their gradients and their result."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxfit._backend.batch_schedule import map_batch
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit._core.result import Result, Status
from jaxfit._solver.implicit_diff import (
    TangentSolver,
    attach_jvp,
    call_with_gradient_mask,
    solve_with_implicit_jvp,
    solve_with_unrolled_jvp,
)
from jaxfit._solver.iteration import TerminationOptions
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit._solver.sampling import derive_seed, fold_in_seed
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit._tracing.traced_function import trace_function
from jaxfit.mixture.iteration import Options, Problem, Report, run
from jaxfit.mixture.krylov import least_residual
from jaxfit.mixture.model import Model, Parameters, Posterior, em_round, log_priors
from jaxfit.mixture.table import Census

_MAX_STEPS, _RESTARTS = 5000, 8
# The limit on numbers in one working array.
_LARGEST = 1 << 29
# A component takes at least this many numbers, with its weight and their next values.
_LEAST_STATE = 6
# The outliers' share of the rows at the start.
_FIRST_OUTLIERS = 0.1


class MixtureResult(Result):
    """A fitted mixture. `cost` is minus the log-likelihood that EM raised.

    Attributes:
        log_likelihood: Σ weight · log p(row).
        labels: Each row's likeliest component; -1 for an outlier or a row of weight 0.
        parameters: The number of free parameters, k.
        aic, bic: -2 log L + 2k and -2 log L + k log n. Lower is better.
        flat: For each component, whether its rows have no spread in some direction. Its variance
            there, and so the likelihood, is then set by rounding.
        responsibilities: From `em`: `(n, K)`. The other mixtures' values compute them on request.
    """

    log_likelihood: Array
    labels: Array
    parameters: Array
    aic: Array
    bic: Array
    flat: Array
    responsibilities: Array | None = dataclasses.field(default=None, kw_only=True)


def check_size(what: str, numbers: int, advice: str) -> None:
    """Refuse a working array that would not fit in memory."""
    validation.check_limit(what, numbers, _LARGEST, advice)


class SharedOptions(TypedDict, total=False):
    """The keywords that every mixture passes on to `as_options`."""

    assignment: str
    anneal: float | Array
    recoveries: int | Array | None
    stop: str
    max_steps: int | Array | None
    tol: float | Array | None
    scan: bool


def as_options(
    dtype: np.dtype,
    components: Any,
    restarts: Any,
    init: Any,
    *,
    assignment: str = "soft",
    anneal: Any = 0,
    recoveries: Any = None,
    stop: str = "likelihood",
    max_steps: Any = None,
    tol: Any = None,
    scan: bool = False,
    **unknown: Any,
) -> Options:
    """Check the options that all mixtures take."""
    if unknown:
        raise TypeError(f"`{next(iter(unknown))}` is not an option of this mixture")
    count = validation.as_size("components", components)
    restarts = (_RESTARTS if init is None else 1) if restarts is None else restarts
    if validation.as_size("restarts", restarts) > 1 and init is not None:
        raise ValueError("`init` is the only start, so `restarts` must be 1 or left out")
    advice = "Use fewer components or restarts."
    check_size("Numbers for all pairs of `components`", _LEAST_STATE * count * count, advice)
    check_size(
        "Numbers for the components of all `restarts`", _LEAST_STATE * count * int(restarts), advice
    )
    on_parameters = validation.as_choice("stop", stop, ("likelihood", "parameters")) == "parameters"
    defaults = _MAX_STEPS, float(np.finfo(dtype).eps) ** (0.55 if on_parameters else 0.75)
    return Options(
        TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults),
        validation.as_option("anneal", anneal, dtype, ends="[)"),
        validation.as_count("recoveries", count + 2 if recoveries is None else recoveries),
        count,
        int(restarts),
        validation.as_choice("assignment", assignment, ("soft", "hard")) == "hard",
        on_parameters,
        init is not None,
    )


def as_outliers(outliers: Any, dtype: np.dtype) -> Any:
    """The option `outliers`: None, a density, or zero for the density that the data suggest."""
    if outliers is None or isinstance(outliers, (bool, np.bool_)):
        return np.zeros((), dtype) if outliers else None
    return validation.as_option("outliers", outliers, dtype, ends="()")


def batched_like(key: Array, rows: PyTree) -> PyTree:
    """`rows`, ready to be sampled with keys that a `vmap` shards over an explicit mesh."""
    return match_batch_sharding(derive_seed(key), rows)


def screened(census: Census, *settings: Array | None) -> Census:
    """`census`, reporting any of these traced settings that is negative."""
    negative = jnp.any(jnp.stack([x < 0 for x in settings if x is not None]))
    return census._replace(status=select_status((negative, Status.INVALID), default=census.status))


def background(outliers: Array | None, widths: Array, log_unit: Array) -> Array | None:
    """The outliers' log density in working units: as given, or uniform over a box of `widths`."""
    if outliers is None:
        return None
    uniform = -jnp.sum(jnp.log(jnp.maximum(widths, float(np.finfo(widths.dtype).eps))))
    given = jnp.log(jnp.where(outliers == 0, 1, outliers)) + log_unit
    return jnp.where(outliers == 0, uniform, given)


def first_parameters(
    model: Model, components: PyTree, count: int, weights: Any = None, outliers: Any = None
) -> Parameters:
    """A start, with equal `weights` unless they are given."""
    dtype = model.log_unit.dtype
    weights = jnp.ones(count, dtype) if weights is None else weights
    weights = jnp.where(weights >= 0, weights / jnp.sum(weights), np.nan)
    if model.background is None:
        return Parameters(weights, components)
    share = jnp.asarray(_FIRST_OUTLIERS if outliers is None else outliers, dtype)
    return Parameters(jnp.append((1 - share) * weights, share), components)


def solve(
    key: Array,
    model: Model,
    start: Parameters | Callable[[Array, Array], PyTree],
    options: Options,
    *,
    with_responsibilities: bool = False,
) -> MixtureResult:
    """Fit from a `start`, or from the components that `start(seed, number)` gives each restart."""
    seed = derive_seed(key)
    if isinstance(start, Parameters):
        starts = jax.tree.map(lambda x: x[None], start)
    else:
        numbers = lax.iota(np.int32, options.restarts)
        # Held before it runs: a kernel that is differentiated is no longer one kernel.
        held = lax.stop_gradient(trace_function(start, seed, numbers[0]))
        seeded = map_batch(held, fold_in_seed(seed, ~numbers), numbers)
        starts = jax.vmap(lambda one: first_parameters(model, one, options.count))(seeded)

    problem = Problem(model, starts, seed, options)
    if options.schedule.scan:
        parameters, report = solve_with_unrolled_jvp(run, problem)
    else:
        parameters, report = solve_with_implicit_jvp(
            run, _condition, problem, tangent_solver_at=_tangent_solver
        )

    def describe(solution: tuple[Model, Parameters]) -> Any:
        return _describe(*solution, options, with_responsibilities)

    def differentiably(given: tuple[Array, Model, Parameters]) -> Any:
        return call_with_gradient_mask(
            given[0], describe, (given[1].for_derivatives(options.count), given[2])
        )

    answer = describe(lax.stop_gradient((model, parameters)))
    fields, fits = attach_jvp(
        answer, differentiably, (has_gradient(report.status), model, parameters)
    )
    status = select_status(
        (has_gradient(report.status) & ~fits, Status.DEGENERATE), default=report.status
    )
    fields = mask_failed_outputs(report.found, fields | {"flat": report.flat})
    history = report.history
    if history is not None:
        history = (history + model.log_unit) * model.census.total
    return MixtureResult(steps=report.steps, status=status, history=history, **fields)


def _describe(
    model: Model, parameters: Parameters, options: Options, with_responsibilities: bool
) -> tuple[dict[str, Any], Array]:
    count, (weights, components) = options.count, parameters
    score = model.scorer(components, jnp.zeros_like(model.log_unit))
    priors = log_priors(weights, model.background)

    def of_block(block: Any, shares: Array) -> dict[str, Array]:
        posterior = Posterior.of(score(block)[0], priors)
        found = {
            "labels": jnp.where(shares > 0, posterior.labels(count), -1),
            "soft": shares * (posterior.log_density - model.log_unit),
        }
        if options.hard:
            found["hard"] = shares * (posterior.top - model.log_unit)
        if with_responsibilities:
            found["each"] = jnp.where(shares > 0, posterior.odds[:count] / posterior.total, 0)
        return found

    rows, census = model.rows.each_row(of_block), model.census
    mean = jnp.sum(rows["soft"])
    shared = {"weights": weights[:count]}
    if model.background is not None:
        shared["outlier_weight"] = weights[count]
        shared["outlier_log_density"] = model.background - model.log_unit
    value, fits = model.publish(components, **shared)
    freedom = model.freedom(count) + len(weights) - 1
    # Float weights are relative, so the criteria count each live row once.
    deviance = -2 * mean / census.share * census.observations
    fields = {
        "value": value,
        "cost": -(jnp.sum(rows["hard"]) if options.hard else mean) * census.total,
        "log_likelihood": mean * census.total,
        "labels": rows["labels"],
        "parameters": jnp.asarray(freedom, np.int32),
        "aic": deviance + 2 * freedom,
        "bic": deviance + freedom * jnp.log(census.observations),
        "responsibilities": rows.get("each"),
    }
    return fields, fits


def _condition(parameters: Parameters, problem: Problem, _: Report) -> Parameters:
    """At the answer, another round changes nothing."""
    model, options = problem.model.for_derivatives(problem.options.count), problem.options
    moved = em_round(model, parameters, jnp.zeros_like(options.anneal), options.hard).parameters
    return jax.tree.map(jnp.subtract, parameters, moved)


def _tangent_solver(parameters: Parameters, problem: Problem, _: Report) -> TangentSolver:
    """The system is 1 - J, for the Jacobian J of a round, which is not symmetric."""
    sizes = Parameters(
        jnp.ones_like(parameters.weights), problem.model.units(parameters.components)
    )
    units, unravel = ravel_pytree(jax.tree.map(lambda x, u: u + 0 * x, parameters, sizes))

    def solver(slope: Callable[[PyTree], PyTree], right: PyTree) -> PyTree:
        def apply(shift: Array) -> Array:
            return ravel_pytree(slope(unravel(shift * units)))[0] / units

        target = ravel_pytree(right)[0] / units
        return unravel(
            units * lax.custom_linear_solve(apply, target, least_residual, least_residual)
        )

    return solver

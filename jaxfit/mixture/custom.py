"""`em`: a mixture of the user's own components."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, register_serialization, static_field
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.sampling import draw_uniform
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit._tracing.trace_cache import trace_user_function
from jaxfit._tracing.traced_function import TracedFunction
from jaxfit.mixture import solver
from jaxfit.mixture.iteration import Options
from jaxfit.mixture.model import Model, Scorer, Update, choose, count_of
from jaxfit.mixture.seeding import Search, greedy
from jaxfit.mixture.solver import MixtureResult
from jaxfit.mixture.table import unless_finite, weigh

_TRIALS = 16
# Stands for the logarithm of zero, so that a row which nothing explains is shared equally.
_IMPOSSIBLE = -1e15


@register_serialization
class Components(PyTreeNode):
    """The value of `em`.

    Attributes:
        weights: `(K,)`. With `outlier_weight` they sum to one.
        components: What `fit` returns, with a leading axis of K.
    """

    weights: Array
    components: PyTree
    outlier_weight: Array | None = dataclasses.field(default=None, kw_only=True)


def em(
    key: Array,
    log_density: Callable[[Any, Any], Array],
    fit: Callable[[Any, Array], PyTree],
    data: PyTree,
    *,
    components: int,
    sample_size: int | None = None,
    outliers: float | None = None,
    restarts: int | None = None,
    init: PyTree = None,
    weights: ArrayLike | None = None,
    assignment: str = "soft",
    anneal: float = 0,
    recoveries: int | None = None,
    stop: str = "likelihood",
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> MixtureResult:
    """Minimise -Σᵢ weightsᵢ · log Σₖ πₖ exp(`log_density`(componentₖ, data)ᵢ), by EM.

    >>> import jax, jax.numpy as jnp, jaxfit as jf
    >>> poisson = lambda rate, x: jax.scipy.stats.poisson.logpmf(x, rate)
    >>> mean = lambda x, weights: jnp.sum(weights * x)
    >>> fit = jf.mixture.em(jax.random.key(0), poisson, mean, [1, 2, 3, 48, 52], components=2)
    >>> print(fit.value.components.round(2), fit.labels)
    [ 2. 50.] [0 0 0 1 1]

    Args:
        log_density: `log_density(component, data)`, of shape `(n,)`.
        fit: `fit(data, weights)`: the component, a pytree of floats, that maximises the weighted
            log density. The weights are `(n,)`, and sum to one.
        data: An array, or a pytree of them, with n rows.
        components: K, a Python integer.
        sample_size: The fewest rows that give `fit` a proper density. Starts are fits to so many.
            By default, the number of floats in a component.
        outliers: Add a uniform component of this density.
        restarts: How many starts to run, 8 by default. The likeliest is kept.
        init: One start in their place: stacked components, or an earlier value.
        weights: `(n,)`.
        assignment: "soft", or "hard" to give each row wholly to its likeliest component. The cost
            then has a maximum over k in place of the sum.
        anneal: The temperature at the start, which divides the log densities as a higher variance
            would. It falls by 30% a step, for at most 30 steps.
        recoveries: How often a run may replace an empty or collapsed component, K + 2 by default.
            One that is still so at the end is `DEGENERATE`. With 0, and no annealing, the
            likelihood never falls.
        stop: "likelihood": when the mean log-likelihood has about `tol` still to gain.
            "parameters": when none has more than about `tol` of its scale still to move.
        max_steps: The limit on steps from each start, 5,000 by default.
        tol: eps^0.75 for the likelihood and eps^0.55 for parameters by default. 0 never stops.
        scan: Run exactly `max_steps` steps, fill `history`, and differentiate through the steps.

    Returns:
        A `MixtureResult` with `responsibilities`, whose `value` is a `Components`: the heaviest
        first, or in the order of `init`.
    """
    data, weights, dtype = _as_data(data, weights)
    rows = count_of(data)
    schedule: dict[str, Any] = {"max_steps": max_steps, "tol": tol, "scan": scan, "stop": stop}
    steps: dict[str, Any] = {"assignment": assignment, "anneal": anneal, "recoveries": recoveries}
    settings = solver.as_options(dtype, components, restarts, init, **schedule, **steps)
    advice = "Fit a sample of the rows, or use a built-in mixture, which works in blocks."
    solver.check_size("Rows × components", rows * max(settings.count, _TRIALS), advice)
    if outliers is True:
        raise ValueError("`outliers` must be a density, since `em` cannot know the data's extent")

    def fit_floats(data: PyTree, weights: Array) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), fit(data, weights))

    fitter = trace_user_function(
        "fit", fit_floats if callable(fit) else fit, data, np.zeros(rows, dtype)
    )
    shapes = jax.tree.map(lambda out: jax.ShapeDtypeStruct(out.shape, dtype), fitter.output)
    size = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    if size == 0:
        raise ValueError("`fit` must return a component with at least one number")
    density = trace_user_function("log_density", log_density, shapes, data)
    if getattr(density.output, "shape", None) != (rows,):
        raise ValueError(f"`log_density` must return shape ({rows},), not {density.output}")
    sample_size = validation.as_size("sample_size", size if sample_size is None else sample_size)
    family = _Family(density, fitter, size, sample_size)
    start = _as_start(init, shapes, settings.count, dtype)
    given = solver.as_outliers(outliers, dtype)
    return _solve(validation.as_key(key), family, (data, weights), given, start, settings)


def _as_data(data: PyTree, weights: Any) -> tuple[PyTree, Any, np.dtype]:
    dtype = validation.infer_float_dtype(data)
    data = validation.map_arrays(functools.partial(validation.as_array, "data"), data)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError(f"the arrays in `data` must have the same rows, at least one: {lengths}")
    weights = validation.as_weights(weights, dtype, lengths)
    return (
        jax.tree.map(lambda x: validation.as_operand("data", x, dtype, weights), data),
        weights,
        dtype,
    )


def _as_start(init: PyTree, shapes: PyTree, count: int, dtype: np.dtype) -> Any:
    if init is None:
        return None
    if not isinstance(init, Components):
        equal: Any = np.ones(count)
        init = Components(equal, init)

    def stacked(shape: Any, given: Any) -> Any:
        array = validation.as_floats("init", given, dtype)
        if array.shape != (count, *shape.shape):
            raise ValueError(f"`init` must hold shape {(count, *shape.shape)}, not {array.shape}")
        return array

    return init.replace(
        weights=stacked(np.zeros(()), init.weights),
        components=jax.tree.map(stacked, shapes, init.components),
    )


class _Family(PyTreeNode):
    log_density: TracedFunction
    fit: TracedFunction
    size: int = static_field()
    sample_size: int = static_field()


class _Whole(PyTreeNode):
    """All rows as one block, since a user's fit cannot be summed over parts."""

    data: PyTree
    weights: Array

    def widened(self, components: int) -> "_Whole":
        return self

    def total(self, terms: Callable[[PyTree, Array], PyTree]) -> PyTree:
        return jax.tree.map(lambda term: jnp.sum(term, -1), terms(self.data, self.weights))

    def each_row(self, fun: Callable[[PyTree, Array], PyTree]) -> PyTree:
        return jax.tree.map(jnp.transpose, fun(self.data, self.weights))


class _UserModel(Model):
    family: _Family

    def densities(self, components: PyTree) -> Array:
        found = jax.vmap(lambda one: self.family.log_density(one, self.rows.data))(components)
        return jnp.where(found == -np.inf, _IMPOSSIBLE, found).astype(self.log_unit.dtype)

    def fit(self, shares: Array) -> PyTree:
        """A component for each row of `shares`. One with none gets all rows, to stay finite."""
        shares = jnp.where(jnp.sum(shares, 1, keepdims=True) > 0, shares, self.rows.weights)
        shares /= jnp.sum(shares, 1, keepdims=True)
        return jax.vmap(lambda own: self.family.fit(self.rows.data, own))(shares)

    def fit_rows(self, numbers: Array) -> PyTree:
        """A component for each column of row `numbers`."""
        rows = lax.iota(np.int32, len(self.rows.weights))
        return self.fit(jnp.any(numbers[..., None] == rows, 0).astype(self.log_unit.dtype))

    def scorer(self, components: PyTree, heat: Array) -> Scorer:
        def summarise(shares: Array) -> PyTree:
            return jax.tree.map(lambda leaf: leaf[..., None], self.fit(shares))

        return lambda _: (self.densities(components) / jnp.maximum(heat, 1), summarise)

    def update(self, components: PyTree, sums: PyTree, mass: Array, heat: Array) -> Update:
        finite = [jnp.isfinite(x).reshape(len(x), -1).all(1) for x in jax.tree.leaves(sums)]
        failed = ~functools.reduce(jnp.logical_and, finite)
        lost = failed | (mass < (self.family.sample_size - 0.5) * self.census.grain)
        return Update(choose(failed, components, sums), mass < 0, lost)

    def units(self, components: PyTree) -> PyTree:
        sizes = jax.tree.map(lambda leaf: jnp.max(jnp.abs(leaf), 0), components)
        return jax.tree.map(lambda size: jnp.where(size > 0, size, 1), sizes)

    def breadth(self, components: PyTree) -> Array:
        return jnp.ones(count_of(components), self.log_unit.dtype)

    def split(self, component: PyTree, seed: Array) -> tuple[PyTree, PyTree]:
        """The component itself, and a fit to a random few of the rows that it explains worst."""
        densities = self.densities(jax.tree.map(lambda leaf: leaf[None], component))[0]
        weights = self.rows.weights
        luck = draw_uniform(seed, lax.iota(np.int32, len(weights)))
        worse = densities <= jnp.sum(weights * densities)
        few = luck * jnp.sum(worse & (weights > 0)) < 3 * self.family.sample_size
        fresh = self.fit(lax.stop_gradient(jnp.where(worse & few, weights, 0))[None])
        return component, jax.tree.map(lambda leaf: leaf[0], fresh)

    def freedom(self, count: int) -> int:
        return count * self.family.size

    def publish(self, components: PyTree, **shared: Any) -> tuple[Components, Array]:
        shared.pop("outlier_log_density", None)
        explained = jnp.max(self.densities(components), 0) > _IMPOSSIBLE
        fits = jnp.all(explained | (self.rows.weights == 0)) | (self.background is not None)
        return Components(components=components, **shared), fits

    def start(self, count: int, seed: Array, number: Array) -> PyTree:
        weights = self.rows.weights[None]

        def costs(candidates: PyTree, _: Array) -> Array:
            found = -self.densities(candidates)
            # A density that is infinite anywhere belongs to a collapsed fit.
            found = jnp.where(jnp.all(found > -np.inf, 1, keepdims=True), found, np.nan)
            return found if self.background is None else jnp.minimum(found, -self.background)

        def urge(costs: Array) -> Array:
            return costs - jnp.min(costs) + 1e-3

        size = self.family.sample_size
        search = Search(_TRIALS, size, lambda rows: self.fit_rows(rows[0]), costs, urge)
        numbers = match_batch_sharding(
            self.census.status, lax.iota(np.int32, weights.size)[None, None]
        )
        # The greediest starts are alike, so every other one takes the best of only a few.
        tried = jnp.where(number % 2 == 0, _TRIALS, 3)
        return greedy(seed, search, numbers, weights, count, tried)[0]


def _gathered(tree: PyTree) -> PyTree:
    """`tree`, with every row on every device of an explicit mesh."""
    return jax.tree.map(
        lambda x: jax.reshard(x, jax.P()) if any(jax.typeof(x).sharding.spec) else x, tree
    )


@compile_solver
def _solve(
    key: Array,
    family: _Family,
    rows: tuple[PyTree, Array | None],
    outliers: Array | None,
    init: Components | None,
    options: Options,
) -> MixtureResult:
    (data, weights), dtype = solver.batched_like(key, _gathered(rows)), options.anneal.dtype
    shares, census = weigh(weights, (count_of(data),), dtype)
    if weights is not None:
        data = jax.tree.map(lambda leaf: validation.fill_masked_rows(leaf, shares > 0), data)
    finite = jnp.all(jnp.stack([jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(data)]))
    census = solver.screened(unless_finite(census, finite), outliers, options.anneal)
    background = None if outliers is None else jnp.log(outliers)
    model = _UserModel(_Whole(data, shares), census, background, jnp.zeros((), dtype), family)
    start: Any = functools.partial(model.start, options.count)
    if init is not None:
        given = init.components, options.count, init.weights, init.outlier_weight
        start = solver.first_parameters(model, *given)
    return solver.solve(key, model, start, options, with_responsibilities=True)

"""`gaussians`: a mixture of Gaussians, and the density that it returns."""

import functools
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, register_serialization, static_field
from jaxfit._core.validation import ArrayLike
from jaxfit._solver.compilation import compile_solver
from jaxfit.linear.products import power_of_two
from jaxfit.mixture import normal, solver
from jaxfit.mixture.blocks import Blocks
from jaxfit.mixture.iteration import Options
from jaxfit.mixture.model import Scorer
from jaxfit.mixture.normal import NormalModel, Normals
from jaxfit.mixture.normal_starts import Starts
from jaxfit.mixture.solver import MixtureResult, SharedOptions
from jaxfit.mixture.table import Table, as_points, count_shards
from jaxfit.mixture.value import Mixture, as_init, as_queries


@register_serialization
class Gaussians(Mixture):
    """A mixture of Gaussians, with `log_prob`, `predict`, `responsibilities` and `sample`.

    >>> import jaxfit as jf
    >>> mixture = jf.mixture.Gaussians([0.5, 0.5], [[0], [9]], [1, 4], covariance="spherical")
    >>> print(mixture.predict([1, 5]), f"{mixture.log_prob(0):.3f}")
    [0 1] -1.612

    Attributes:
        means: `(K, d)`.
        covariances: `(K, d, d)` if `covariance` is "full", `(d, d)` if "tied", `(K, d)` if
            "diagonal" and `(K,)` if "spherical".
    """

    means: Array
    covariances: Array
    covariance: str = static_field(default="full")

    @property
    def matrices(self) -> Array:
        """The covariances as `(K, d, d)`, whatever their kind."""
        mixture = self._cast("mixture", validation.infer_float_dtype(self))
        (count, width), given = mixture.means.shape, mixture.covariances
        if _as_kind(self.covariance) in ("full", "tied"):
            return jnp.broadcast_to(given, (count, width, width))
        return given.reshape(count, -1, 1) * jnp.eye(width, dtype=given.dtype)

    def sample(self, key: Array, count: int) -> Array:
        """`count` points, `(count, d)`, from the Gaussians: outliers are not drawn."""
        mixture = self._cast("mixture", validation.infer_float_dtype(self))
        return _sample(validation.as_key(key), mixture, validation.as_size("count", count))

    def _shapes(self, arrays: dict[str, Any]) -> dict[str, tuple[int, ...]]:
        count, width = len(arrays["weights"]), (1, *arrays["means"].shape[1:])[-1]
        shapes = (count, width, width), (width, width), (count, width), (count,)
        kind = normal.KINDS.index(_as_kind(self.covariance))
        return {"means": (count, width), "covariances": shapes[kind]}

    def _as_rows(self, *data: Any) -> tuple[Any, ...]:
        [points] = data
        return (as_queries("points", points, self.means.shape[1], self.means.dtype),)

    def _normals(self) -> Normals:
        """NaN if a covariance is not positive definite."""
        if _as_kind(self.covariance) in ("diagonal", "spherical"):
            deviations = jnp.sqrt(self.covariances).reshape(len(self.means), -1)
            return Normals(self.means, jnp.broadcast_to(deviations, self.means.shape))
        matrices = self.matrices
        # Correlations can be factored in any units.
        deviations = jnp.sqrt(jnp.diagonal(matrices, axis1=1, axis2=2))[:, None]
        return Normals(
            self.means, normal.root_of(matrices / deviations / deviations.mT) * deviations
        )

    def _scorer(self) -> Scorer:
        return normal.normal_scorer(self._normals())


@functools.partial(jax.jit, static_argnums=2)
def _sample(key: Array, mixture: Gaussians, count: int) -> Array:
    normals, keys = mixture._normals(), jax.random.split(key)
    which = jax.random.choice(keys[0], len(normals.means), (count,), p=mixture.weights)
    noise = jax.random.normal(keys[1], (count, normals.means.shape[1]), normals.means.dtype)
    if normals.is_diagonal:
        return normals.means[which] + noise * normals.roots[which]

    def colour(offsets: Array, component: tuple[Array, Array]) -> tuple[Array, None]:
        own = jnp.matmul(noise, component[1], precision="highest")
        return jnp.where((which == component[0])[:, None], own, offsets), None

    numbered = jnp.arange(len(normals.means)), normals.roots
    return normals.means[which] + jax.lax.scan(colour, noise, numbered)[0]


def gaussians(
    key: Array,
    points: ArrayLike,
    *,
    components: int,
    covariance: str = "full",
    restarts: int | None = None,
    init: Any = None,
    weights: ArrayLike | None = None,
    regularization: float = 0,
    outliers: bool | float = False,
    **options: Unpack[SharedOptions],
) -> MixtureResult:
    """Minimise -Σᵢ weightsᵢ · log Σₖ πₖ N(pointsᵢ; meanₖ, covarianceₖ).

    Rows may be sharded over devices, where they stay. Memory does not grow with n · K.

    >>> import jax, jaxfit as jf
    >>> fit = jf.mixture.gaussians(jax.random.key(0), [0, 1, 2, 20, 22, 24], components=2)
    >>> print(fit.ok, fit.value.means.ravel().round(2), fit.labels)
    True [ 1. 22.] [0 0 0 1 1 1]

    Args:
        points: `(n, d)`, or `(n,)`.
        components: K, a Python integer.
        covariance: "full", "tied" (one for all), "diagonal" or "spherical".
        restarts: How many k-means++ starts to run, 8 by default. The likeliest is kept.
        init: One start in their place: means `(K, d)`, or a `Gaussians`.
        weights: `(n,)`. A histogram is its bins' centres, with their counts as weights.
        regularization: A variance added to every coordinate's. For data that is rounded to steps
            of h, h² / 12 keeps components from collapsing on repeated values.
        outliers: Add a uniform component, over the points' bounding box or of this density.
        options: `assignment`, `anneal`, `recoveries`, `stop`, `max_steps`, `tol` and `scan`, as in
            `em`. Here `anneal` is a variance, added at the start and then taken away.

    Returns:
        A `MixtureResult` whose `value` is a `Gaussians`, in order of the means' first coordinate,
        or in that of `init`.
    """
    points, weights, dtype = as_points(points, weights)
    kind, width = _as_kind(covariance), points.shape[1]
    settings = solver.as_options(dtype, components, restarts, init, **options)
    size = settings.restarts * settings.count * width ** (2 if kind in ("full", "tied") else 1)
    advice = 'Use `covariance="diagonal"`, or fewer columns, components or restarts.'
    solver.check_size("The covariances of all restarts", size, advice)
    solver.check_size("Pairs of components", settings.count * size // settings.restarts, advice)
    given = _Given(
        _as_start(init, kind, (settings.count, width), dtype),
        validation.as_option("regularization", regularization, dtype, ends="[)"),
        solver.as_outliers(outliers, dtype),
        kind,
    )
    return _solve(validation.as_key(key), points, weights, given, settings)


def _as_kind(covariance: str) -> str:
    kind = "diagonal" if covariance == "diag" else covariance
    return validation.as_choice("covariance", kind, normal.KINDS)


def _as_start(init: Any, kind: str, shape: tuple[int, int], dtype: np.dtype) -> Any:
    if init is None:
        return None
    if isinstance(init, Mixture):
        init = as_init(init, Gaussians, shape[0], dtype)
        if _as_kind(init.covariance) != kind:
            raise ValueError(
                f"`init` has {init.covariance} covariances, but `covariance` is {kind!r}"
            )
        means = init.means
    else:
        means = validation.as_floats("init", init, dtype)
        init = means = means[:, None] if means.ndim == 1 else means
    if means.shape != shape:
        raise ValueError(f"the means in `init` must have shape {shape}, not {means.shape}")
    return init


class _Given(PyTreeNode):
    init: Gaussians | Array | None
    regularization: Array
    outliers: Array | None
    kind: str = static_field()


def normal_model(
    table: Table,
    unit: Array,
    count: int,
    kind: str,
    regularization: Array,
    outliers: Array | None,
    origin: Array | None = None,
) -> NormalModel:
    """What EM works on, for a `table` that has been rescaled by `unit` and `origin`."""
    log_unit = jnp.sum(jnp.log(unit))
    is_constant = (table.low == 0) & (table.high == 0)
    model = NormalModel(
        Blocks.of(table.columns, table.weights, count),
        table.census,
        None,
        log_unit,
        jnp.zeros_like(unit) if origin is None else origin,
        unit,
        regularization,
        is_constant,
        kind,
        Gaussians,
    )
    # In a constant column, outliers get the density that the components have.
    constant_widths = (2 * np.pi) ** 0.5 * model.compute_constant_deviations()
    widths = jnp.where(is_constant, constant_widths, table.high - table.low)
    return model.replace(background=solver.background(outliers, widths, log_unit))


@compile_solver
def _solve(
    key: Array, points: Array, weights: Array | None, given: _Given, options: Options
) -> MixtureResult:
    points = solver.batched_like(key, points)
    table, count = Table.of(points, weights, count_shards(points)), options.count
    origin = lax.stop_gradient(jnp.where(table.low == table.high, table.low, 0))
    table = table.shift(origin)
    size = jnp.maximum(table.size, jnp.sqrt(given.regularization))
    # A constant column has no unit of its own, and spheres need one unit for all.
    unit = power_of_two(jnp.where((size == 0) | (given.kind == "spherical"), jnp.max(size), size))
    census = solver.screened(table.census, given.regularization, given.outliers, options.anneal)
    table = table.rescaled(unit)._replace(census=census)
    model = normal_model(
        table, unit, count, given.kind, given.regularization, given.outliers, origin
    )
    start: Any
    if given.init is None:
        start = functools.partial(Starts(table, model).k_means_plus_plus, count)
    elif isinstance(given.init, Gaussians):
        means, roots = given.init._normals()
        normals = Normals((means - origin) / unit, roots / unit)
        shares = given.init.weights, given.init.outlier_weight
        start = solver.first_parameters(model, normals, count, *shares)
    else:
        start = solver.first_parameters(
            model, Starts(table, model).at((given.init - origin) / unit), count
        )
    return solver.solve(key, model, start, options)

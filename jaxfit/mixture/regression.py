"""`regressions`: a mixture of linear regressions."""

from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.matmul import multiply_matrices, multiply_matrix_vector
from jaxfit._backend.reductions import reduce_axis
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode, register_serialization, static_field
from jaxfit._core.result import Status
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.qr import factor_scaled_qr
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._linalg.triangular import invert_upper_triangular, solve_upper_triangular
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import RUNNING
from jaxfit._solver.result_builder import select_status
from jaxfit._solver.sampling import draw_uniform
from jaxfit.linear.design import as_design
from jaxfit.linear.products import power_of_two
from jaxfit.mixture import solver
from jaxfit.mixture.blocks import NARROW, Blocks, Columns, as_moments, combine, moment_terms
from jaxfit.mixture.iteration import Options
from jaxfit.mixture.model import Scorer, Update
from jaxfit.mixture.residual import Noise, ResidualModel, log_densities
from jaxfit.mixture.seeding import from_minimal_samples
from jaxfit.mixture.solver import MixtureResult, SharedOptions
from jaxfit.mixture.table import Table
from jaxfit.mixture.value import Mixture, as_init, as_queries


@register_serialization
class Regressions(Mixture):
    """Laws b = A @ `coefficients[k]` + `intercepts[k]` + noise of deviation `scales[k]`.

    `log_prob`, `predict` and `responsibilities` take `(A, b)`.

    Attributes:
        coefficients: `(K, p)`.
        intercepts: `(K,)`; zero unless they were fitted.
        scales: `(K,)`.
    """

    coefficients: Array
    intercepts: Array
    scales: Array

    def _shapes(self, arrays: dict[str, Any]) -> dict[str, tuple[int, ...]]:
        count, width = len(arrays["weights"]), (1, *arrays["coefficients"].shape[1:])[-1]
        return {"coefficients": (count, width), "intercepts": (count,), "scales": (count,)}

    def _as_rows(self, *data: Any) -> tuple[Any, ...]:
        if len(data) != 2:
            raise TypeError("a mixture of regressions needs both `A` and `b`")
        A = as_queries("A", data[0], self.coefficients.shape[1], self.scales.dtype)
        b = validation.as_floats("b", data[1], self.scales.dtype)
        if b.shape != A.shape[:-1]:
            raise ValueError(f"`b` must have shape {A.shape[:-1]}, not {b.shape}")
        return A, b[..., None]

    def _scorer(self) -> Scorer:
        return _scorer(_Laws(self.coefficients, self.scales), self.intercepts[:, None])


def regressions(
    key: Array,
    A: ArrayLike,
    b: ArrayLike,
    *,
    components: int,
    intercept: bool = False,
    scale: float | None = None,
    shared_scale: bool = False,
    outliers: bool | float = False,
    restarts: int | None = None,
    init: Regressions | None = None,
    weights: ArrayLike | None = None,
    **options: Unpack[SharedOptions],
) -> MixtureResult:
    """Minimise -Σᵢ weightsᵢ · log Σₖ πₖ N(bᵢ; Aᵢ · coefficientsₖ + interceptₖ, scaleₖ²).

    >>> import jax, numpy as np, jaxfit as jf
    >>> x = np.arange(1.0, 13)
    >>> y = np.where(x % 3, 2 * x, -x) + 0.01 * np.cos(x * x)
    >>> fit = jf.mixture.regressions(jax.random.key(0), x[:, None], y, components=2)
    >>> print(fit.value.coefficients.ravel().round(2), fit.labels[:6])
    [ 2. -1.] [0 0 1 0 0 1]

    Args:
        A, b: `(n, p)` and `(n,)`. Dependent columns are `DEGENERATE`.
        components: K, a Python integer.
        intercept: Fit a constant too.
        scale: The deviation of the noise, if it is known. By default each component's is fitted.
        shared_scale: Fit one deviation for all components.
        outliers: Add a uniform component, over the range of `b` or of this density.
        restarts: How many starts to run, 8 by default. Each is exact fits to p rows.
        init: One start in their place.
        weights: `(n,)`.
        options: `assignment`, `anneal`, `recoveries`, `stop`, `max_steps`, `tol` and `scan`, as in
            `em`. Here `anneal` is the least variance at the start.

    Returns:
        A `MixtureResult` whose `value` is a `Regressions`, the heaviest first or in the order of
        `init`.
    """
    design = as_design(A, b, weights)
    dtype, width = design.matrix.dtype, design.matrix.shape[1]
    settings = solver.as_options(dtype, components, restarts, init, **options)
    size = max(settings.count, 32) * settings.restarts * width**2
    solver.check_size("The normal equations", size, "Use fewer columns, components or restarts.")
    init = as_init(init, Regressions, settings.count, dtype)
    if init is not None and init.coefficients.shape[1] != width:
        raise ValueError(f"`init.coefficients` must have {width} columns, like `A`")
    given = _Given(Noise.of(scale, shared_scale, outliers, dtype), init, bool(intercept))
    rows = design.matrix, design.targets, design.weights
    return _solve(validation.as_key(key), rows, given, settings)


class _Given(PyTreeNode):
    noise: Noise
    init: Regressions | None
    intercept: bool = static_field()


class _Laws(NamedTuple):
    coefficients: Array
    scales: Array


def _residuals(coefficients: Array, columns: Array) -> Array:
    """`(K, rows)`, for columns that end with b."""
    if len(columns) > NARROW:
        return columns[-1] - coefficients @ columns[:-1]
    parts = [coefficients[:, j, None] * column for j, column in enumerate(columns[:-1])]
    return columns[-1] - combine(jnp.add, parts)


def _scorer(laws: _Laws, intercepts: Any = 0) -> Scorer:
    def score(block: Array) -> tuple[Array, Callable[[Array], PyTree]]:
        residuals = _residuals(laws.coefficients, block) - intercepts
        # Solving for the change, from the residuals, corrects the rounding of each step's solve.
        design = jnp.broadcast_to(block[:-1], (len(residuals), *block[:-1].shape))
        z: Columns = [*jnp.unstack(design, axis=1), residuals]
        if len(block) > NARROW:
            z = jnp.concatenate([design, residuals[:, None]], 1)
        return log_densities(residuals, laws.scales), lambda shares: moment_terms(z, shares)

    return score


def _least_squares(gram: Array) -> tuple[Array, Array, Array]:
    """From [A | r]ᵀ[A | r]: the solution, what is left of rᵀr, and whether A is dependent."""
    size, eps = len(gram) - 1, float(np.finfo(gram.dtype).eps)
    slack = 4 * eps * (size + 2) * get_diagonal(gram)
    factor = factor_small_cholesky(gram + jnp.diag(slack))
    pivots = jnp.square(get_diagonal(factor))
    dependent = reduce_axis(jnp.logical_or, pivots[:size] <= 4 * slack[:size])
    return solve_upper_triangular(factor[:size]), pivots[size], dependent


class _RegressionModel(ResidualModel):
    """The columns of A are replaced by orthonormal ones, `basis`ᵀ(A - `origin`)."""

    basis: Array
    origin: Array
    units_of_a: Array
    intercept: bool = static_field()

    def scorer(self, components: _Laws, heat: Array) -> Scorer:
        return _scorer(components)

    def update(self, components: _Laws, sums: PyTree, mass: Array, heat: Array) -> Update:
        change, variances, dependent = jax.vmap(_least_squares)(as_moments(sums, mass)[1])
        scales, flat, lost = self.fit_scales(components.scales, variances, mass, heat)
        return Update(_Laws(components.coefficients + change, scales), flat, lost | dependent)

    def units(self, components: _Laws) -> _Laws:
        return _Laws(components.scales[:, None], components.scales)

    def split(self, component: _Laws, seed: Array) -> tuple[_Laws, _Laws]:
        way = (draw_uniform(seed, lax.iota(np.int32, self.size)) - 0.49).astype(self.unit.dtype)
        shift = component.scales * way * lax.rsqrt(jnp.sum(way * way))
        first, second = (component.coefficients + sign * shift for sign in (1, -1))
        return _Laws(first, component.scales), _Laws(second, component.scales)

    def publish(self, components: _Laws, **shared: Any) -> tuple[Regressions, Array]:
        solution = multiply_matrices(components.coefficients, self.basis.T) * self.unit
        slopes = solution[:, int(self.intercept) :] / self.units_of_a
        intercepts = jnp.zeros_like(components.scales)
        if self.intercept:
            intercepts = (
                solution[:, 0] + self.origin[-1] - multiply_matrix_vector(slopes, self.origin[:-1])
            )
        scales = components.scales * self.unit
        value = Regressions(coefficients=slopes, intercepts=intercepts, scales=scales, **shared)
        return value, jnp.all(jnp.isfinite(slopes))


@compile_solver
def _solve(key: Array, rows: tuple[Any, ...], given: _Given, options: Options) -> MixtureResult:
    (A, b, weights), noise, count = rows, given.noise, options.count
    table = Table.of(solver.batched_like(key, jnp.concatenate([A, b[:, None]], 1)), weights)
    origin = lax.stop_gradient(table.low / 2 + table.high / 2) * given.intercept
    units = power_of_two(jnp.maximum(table.high - origin, origin - table.low))
    unit, size = units[-1], lax.stop_gradient(table.size[-1]) / units[-1]
    table = table.rescaled(units, origin)
    design, targets = table.columns[0, :-1], table.columns[0, -1:]
    if given.intercept:
        design = jnp.concatenate([jnp.ones_like(targets), design])
    factor, lengths = factor_scaled_qr(lax.stop_gradient(design * jnp.sqrt(table.weights)))
    basis = invert_upper_triangular(factor) * safe_reciprocal(lengths)[:, None]
    columns = jnp.concatenate([multiply_matrices(basis.T, design), targets])[None]

    census = solver.screened(table.census, noise.scale, noise.outliers, options.anneal)
    dependent = (census.status == RUNNING) & jnp.any(get_diagonal(factor) == 0)
    status = select_status((dependent, Status.DEGENERATE), default=census.status)
    model = _RegressionModel(
        Blocks.of(columns, table.weights, count),
        census._replace(status=status),
        solver.background(noise.outliers, (table.high - table.low)[-1:], jnp.log(unit)),
        jnp.log(unit),
        noise,
        unit,
        float(np.finfo(unit.dtype).eps) * (8 + size / 2),
        len(design),
        basis,
        origin,
        units[:-1],
        given.intercept,
    )
    if (init := given.init) is not None:
        solution = init.coefficients * units[:-1]
        if given.intercept:
            level = (
                init.intercepts
                + multiply_matrix_vector(init.coefficients, origin[:-1])
                - origin[-1]
            )
            solution = jnp.concatenate([level[:, None], solution], 1)
        scales = model.first_scales(init.scales / unit, count, options.anneal)
        laws = _Laws(multiply_matrices(solution / unit, (factor * lengths).T), scales)
        first = solver.first_parameters(model, laws, count, init.weights, init.outlier_weight)
        return solver.solve(key, model, first, options)

    def through(samples: Array) -> Array:
        return jax.vmap(lambda rows: _least_squares(multiply_matrices(rows, rows.T))[0], 2)(samples)

    search = from_minimal_samples(
        table._replace(columns=columns), len(design), through, _residuals, count
    )

    def start(seed: Array, number: Array) -> _Laws:
        coefficients, scale = search(seed, number)
        return _Laws(coefficients, model.first_scales(scale, count, options.anneal))

    return solver.solve(key, model, start, options)

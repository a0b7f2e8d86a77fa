"""`rbf`: radial basis functions through, or near, scattered values."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.chunking import map_row_blocks
from jaxfit._backend.indexing import make_indices
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.result_builder import select_status
from jaxfit._solver.sampling import draw_low_discrepancy_indices, order_valid_rows_first
from jaxfit.interpolate.interpolant import Interpolant, Neighborhoods
from jaxfit.interpolate.kernels import KERNELS, squared_distances
from jaxfit.interpolate.neighbors import Tree
from jaxfit.interpolate.patch import Basis, Expansion, Patch
from jaxfit.interpolate.screening import select_worst_rows
from jaxfit.interpolate.smoothing import least_error
from jaxfit.linear.coordinates import Box, Samples, as_samples
from jaxfit.linear.design import LARGEST_ORDER, Design, Rows, is_strength, vetted
from jaxfit.linear.polynomial import as_degree

# The default scale, and the cost and smoothing of a local fit, go by this many of the points.
_PROBES = 512
_MOST_NEIGHBORS = 1024


class RbfResult(Result):
    """The result of `rbf`. Calling it calls its `value`.

    Attributes:
        scale: The one given, or chosen.
        smoothing: The one given, or chosen.
        error: The most by which a point misses its equation, over the range of the values.
        loo_residuals: Shaped like `values`: each one less what a fit without it predicts there.
            None unless asked for.
    """

    scale: Array
    smoothing: Array
    error: Array
    loo_residuals: Array | None

    def __call__(self, points: ArrayLike) -> Array:
        return self.value(points)


class _Options(PyTreeNode):
    scale: Array | None
    smoothing: Array | None
    tol: Array
    kernel: str = static_field()
    degree: int = static_field()
    neighbors: int | None = static_field()
    loo: bool = static_field()
    flat: bool = static_field()
    value_shape: tuple[int, ...] = static_field()


def rbf(
    points: ArrayLike,
    values: ArrayLike,
    *,
    kernel: str = "thin_plate",
    scale: ArrayLike | None = None,
    smoothing: ArrayLike | str = 0.0,
    neighbors: int | None = None,
    degree: int | None = None,
    weights: ArrayLike | None = None,
    loo: bool = False,
    tol: float | None = None,
) -> RbfResult:
    """Fit f(x) = Σⱼ uⱼ φ(‖x - pointsⱼ‖ / scale) plus a polynomial.

    It minimises ½ Σᵢ weightsᵢ · ‖f(pointsᵢ) - valuesᵢ‖² + ½ smoothing · uᵀKu, where K is φ between
    the points. Without smoothing f passes through the values, or their mean at a repeated point.

    >>> import jaxfit as jf
    >>> fit = jf.interpolate.rbf([[0, 0], [1, 0], [0, 1], [1, 1]], [0, 1, 1, 4])
    >>> print(f"{fit.value([1, 1]):.3f} {fit.value([0.5, 0.5]):.3f}")
    4.000 1.500

    Args:
        points: Shape `(n,)` or `(n, d)`.
        values: Shape `(n,)` or `(n, k)`.
        kernel: "thin_plate" (r² log r), "cubic" (r³), "gaussian" (exp(-r²)), "multiquadric"
            (-√(1 + r²)) or "inverse_multiquadric" (1 / √(1 + r²)).
        scale: In the points' units. For the last three kernels it follows the points' spacing by
            default. For the first two it is 1, and only sets the units of `smoothing`.
        smoothing: A number, or "loo" for the one with the least leave-one-out error.
        neighbors: Answer each query from only this many of the nearest points. The systems are
            then solved when the function is called, and the function has small jumps.
        degree: That of the polynomial: by default, and at least, 1 for the first two kernels and
            0 for the others.
        weights: Shape `(n,)`; zero removes a point.
        loo: Fill `loo_residuals`.
        tol: The bound on `error`, past which the status is `STALLED`: 1e-3 in float32 and 1e-6
            in float64 by default.

    Returns:
        An `RbfResult` whose `value` is an `Interpolant`.
    """
    samples = as_samples(("points", "values"), points, values, weights)
    (_, count, dimension), dtype = samples.parts.shape, samples.parts.dtype
    least = KERNELS[validation.as_choice("kernel", kernel, KERNELS)].degree
    degree = least if degree is None else as_degree(degree, dimension)
    if degree < least:
        raise ValueError(f"`degree` must be at least {least} for the kernel {kernel!r}")
    if isinstance(smoothing, str):
        validation.as_choice("smoothing", smoothing, ["loo"])
    options = _Options(
        None if scale is None else validation.as_option("scale", scale, dtype, ends="()"),
        None
        if isinstance(smoothing, str)
        else validation.as_option("smoothing", smoothing, dtype, ends="[)"),
        validation.as_option(
            "tol", (1e-3 if dtype == np.float32 else 1e-6) if tol is None else tol, dtype
        ),
        kernel=kernel,
        degree=degree,
        neighbors=_as_neighbors(neighbors, count, math.comb(dimension + degree, degree)),
        loo=bool(loo),
        flat=validation.as_array("points", points).ndim == 1,
        value_shape=samples.values.shape[1:],
    )
    return _fit(samples, options)


def _as_neighbors(neighbors: int | None, count: int, terms: int) -> int | None:
    if neighbors is not None and validation.as_size("neighbors", neighbors, low=terms) < count:
        advice = "Every query solves a system of that order: 30 to 50 is usual."
        validation.check_limit("`neighbors`", int(neighbors), _MOST_NEIGHBORS, advice)
        return int(neighbors)
    advice = "Pass `neighbors`, such as 30."
    validation.check_limit("the points in one dense system", count, LARGEST_ORDER, advice)
    return None


@compile_solver
def _fit(samples: Samples, options: _Options) -> RbfResult:
    design, origin = samples.from_origin()
    valid = True if options.smoothing is None else is_strength(options.smoothing)
    if options.scale is not None:
        valid &= (options.scale > 0) & (options.scale < np.inf)
    return vetted(_describe, design, (options, origin), valid)


def _describe(design: Design, given: tuple[_Options, Array]) -> RbfResult:
    (options, origin), rows = given, design.rows(by_column=True)
    scale = options.scale
    if scale is None:
        kernel = KERNELS[options.kernel]
        scale = jnp.ones((), design.dtype) if kernel.power else kernel.spacings * _spacing(rows)
    basis = Basis(scale, options.kernel, options.degree)
    fit = _everywhere if options.neighbors is None else _locally
    model, smoothing, cost, misses, determined, left_out = fit(rows, basis, options)

    extent = Box.around(rows.targets, rows.each_weight() != 0)
    rounding = 16 * float(np.finfo(design.dtype).eps) * (jnp.abs(extent.center) + extent.radius)
    reach = jnp.where(extent.radius > 0, 2 * extent.radius, jnp.abs(extent.center))
    error = lax.stop_gradient(jnp.max(jnp.maximum(misses - rounding, 0) * safe_reciprocal(reach)))
    return RbfResult(
        value=Interpolant(model, origin, options.flat, options.value_shape),
        cost=cost,
        steps=jnp.zeros((), np.int32),
        status=select_status(
            (~jnp.isfinite(error), Status.NONFINITE),
            (~determined, Status.DEGENERATE),
            (error > options.tol, Status.STALLED),
            default=Status.CONVERGED,
        ),
        scale=scale,
        smoothing=smoothing,
        error=error,
        loo_residuals=None if left_out is None else design.like_targets(left_out.T),
    )


def _probes(rows: Rows) -> tuple[Array, Array]:
    """The numbers of some rows, spread evenly over the live ones, and which of them count."""
    order, live = order_valid_rows_first(rows.each_weight() != 0)
    places = make_indices(min(len(order), _PROBES))
    spread = draw_low_discrepancy_indices(jnp.zeros((), np.uint32), len(places), live)
    return order[
        jnp.where(live > len(places), spread, jnp.minimum(places, live - 1))
    ], places < live


def _spacing(rows: Rows) -> Array:
    """The mean distance to a point's 2d-th nearest neighbour, which on a grid is its step."""
    (dimension, count), live = rows.columns.shape, rows.each_weight() != 0
    unit = lax.stop_gradient(jnp.max(Box.around(rows.columns, live).radius))
    coordinates = rows.columns * safe_reciprocal(unit)

    def reach(numbers: Array) -> Array:
        squares = squared_distances(coordinates[:, numbers], coordinates)
        squares = jnp.where(live & (squares > 0), squares, np.inf)
        nearest = -lax.top_k(-squares, min(2 * dimension, count))[0]
        return safe_sqrt(jnp.max(jnp.where(nearest < np.inf, nearest, 0), 1))

    numbers, counted = _probes(rows)
    reaches = map_row_blocks(reach, numbers, (1 << 22) // (count * dimension))
    mean = unit * jnp.sum(jnp.where(counted, reaches, 0)) / jnp.sum(counted, dtype=unit.dtype)
    return jnp.where(mean > 0, mean, 1)


# The model, the smoothing, the cost, the worst miss in each column of values, whether the points
# determine the polynomial, and the leave-one-out residuals.
_Fit = tuple[Expansion | Neighborhoods, Array, Array, Array, Array, Array | None]


def _solve(patch: Patch, smoothing: Array) -> tuple[Expansion, Array, Array]:
    """The fit, the residual that each row should have, and the worst miss of that."""
    expansion = patch.fit(smoothing)
    misses = patch.values - patch.apply(smoothing, expansion[1:])[0]
    wanted = patch.spread + (patch.slack(smoothing)[:, None] * expansion.radial)[patch.leader]
    return expansion, wanted, jnp.max(jnp.abs(misses), 0)


def _everywhere(rows: Rows, basis: Basis, options: _Options) -> _Fit:
    patch, weights, smoothing = Patch.of(rows, basis), rows.each_weight(), options.smoothing
    if smoothing is None:
        smoothing = least_error(*jax.tree.map(lambda part: part[None], (patch, weights)))
    expansion, residuals, misses = _solve(patch, smoothing)
    # At the minimum the two terms of the cost add up to half of residuals · values.
    offsets = rows.targets.T - rows.centred()[2]
    cost = 0.5 * jnp.sum(weights[:, None] * residuals * offsets)
    left_out = patch.leave_one_out(smoothing, len(weights)) if options.loo else None
    return expansion, smoothing, cost, misses, patch.rank == len(patch.polynomials), left_out


def _locally(rows: Rows, basis: Basis, options: _Options) -> _Fit:
    assert options.neighbors is not None
    weights, smoothing = rows.each_weight(), options.smoothing
    tree = Tree.of(rows.columns, weights != 0)
    model = Neighborhoods(rows, tree, basis, jnp.zeros_like(basis.scale), options.neighbors)
    numbers, counted = _probes(rows)
    numbers, counted = (
        part[: max((1 << 24) // options.neighbors**2, 1)] for part in (numbers, counted)
    )
    probe_count = len(numbers)
    shares = jnp.where(counted, weights[numbers], 0)[:, None]
    if probe_count < len(weights):  # The status must not depend on which rows are probed.
        numbers = jnp.append(numbers, select_worst_rows(model, max(probe_count // 8, 1)))
    patches = jax.vmap(model.around)(numbers)
    if smoothing is None:
        smoothing = least_error(jax.tree.map(lambda part: part[:probe_count], patches), shares)
    _, residuals, misses = jax.vmap(_solve, (0, None))(patches, smoothing)
    per_probe = jnp.sum(weights != 0, dtype=weights.dtype) / jnp.sum(counted, dtype=weights.dtype)
    cost = 0.5 * per_probe * jnp.sum(shares * jnp.square(residuals[:probe_count, 0]))
    left_out = None
    if options.loo:
        own = model.each(
            lambda row: model.around(row).leave_one_out(smoothing, 1)[0], make_indices(len(weights))
        )
        left_out = jnp.where(weights[:, None] != 0, own, 0)
    determined = jnp.all(patches.rank == patches.polynomials.shape[1])
    return (
        model.replace(smoothing=smoothing),
        smoothing,
        cost,
        jnp.max(misses, 0),
        determined,
        left_out,
    )

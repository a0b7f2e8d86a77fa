"""`solve`: any data term with any smoothness, sent to the method that suits them."""

import math
from collections.abc import Callable
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._image.filters import compute_gradient, pad_axis
from jaxfit._image.pyramid import fill_holes
from jaxfit._image.validation import as_pixel_weights, compute_intensity_range
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import call_with_gradient_mask
from jaxfit._solver.iteration import RUNNING, TerminationOptions
from jaxfit._solver.result_builder import select_status
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit._tracing.trace_cache import trace_user_function
from jaxfit.losses import Absolute, Loss, as_loss
from jaxfit.variational import primal_dual, quadratic
from jaxfit.variational.energy import (
    Energy,
    VariationalResult,
    conclude,
    live_range,
    screen,
    without_dead_pixels,
)
from jaxfit.variational.operators import Custom, Operator, from_planes, to_planes
from jaxfit.variational.penalty import Vectors, dot
from jaxfit.variational.saddle import is_accelerated
from jaxfit.variational.smoothness import TV, Edges, Quadratic, Smoothness

# The default scale of a guide, as a share of its range, and the least weight that it gives an edge.
_GUIDE_SHARE, _WEAKEST_EDGE = 0.1, 1e-6
_MOST_PIXELS = 1 << 30


def solve(
    data: Any,
    *,
    strength: float,
    smoothness: Smoothness | None = None,
    loss: Loss | None = None,
    weights: Any = None,
    operator: Callable[[Array], Array] | None = None,
    shape: tuple[int, ...] | None = None,
    edge_weights: Any = None,
    guide: Any = None,
    guide_scale: float | None = None,
    ndim: int | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> VariationalResult:
    """Minimise Σ weights · loss(‖operator(u) - data‖) + strength · smoothness(u) over u.

    >>> import jaxfit as jf
    >>> membrane = jf.variational.Membrane()
    >>> print(jf.variational.solve([0, 0, 8], strength=1, smoothness=membrane).value.round(3))
    [1. 2. 5.]

    Args:
        data: A signal `(N,)` or an image `(H, W)` or `(H, W, C)`; see `ndim` for others.
        strength: The weight of the smoothness, in the units of the data.
        smoothness: `TV()` by default, or `HuberTV`, `TGV`, `Membrane` or `ThinPlate`.
        loss: Any of `jf.losses`, applied to each pixel's channels together; squared by default.
        weights: One for each pixel of `data`. A pixel of weight zero may hold NaN.
        operator: A linear function from u to an array like `data`, with the same channels last.
            One that is not linear gives `INVALID`.
        shape: The shape of u, channels included, if `operator` makes it differ from `data`'s.
        edge_weights: An array for each axis, x first: `(across (H, W-1), down (H-1, W))`.
        guide: An image on u's grid, with any channels. It multiplies the weight of each edge by
            exp(-‖its difference‖² / 2·guide_scale²), or by 1e-6 if that is more.
        guide_scale: In the guide's units; a tenth of its range by default.
        ndim: The number of axes of the grid, before one of channels: 3 for a volume, and 1 for a
            signal with channels.
        max_steps: The limit on steps, 5,000 by default. A primal-dual step is ten updates.
        tol: The bound on `gap`. In float32 the default is 1e-4 for plain denoising, 1e-3 for other
            energies that are not smooth, and 1e-5 for quadratic ones, where it also bounds the
            estimated error of u, relative to its range.
        scan: Run exactly `max_steps` steps, fill `history`, and differentiate through the steps.

    Returns:
        A `VariationalResult` whose `value` is u.
    """
    dtype = validation.infer_float_dtype(data, weights, edge_weights)
    data = validation.as_array("data", data)
    if shape is not None and operator is None:
        raise ValueError("`shape` needs an `operator`")
    shape = data.shape if shape is None else tuple(map(int, shape))
    grid = as_grid("data" if shape == data.shape else "shape", shape, ndim)
    has_channels, mapping = len(grid) < len(shape), None
    if operator is not None:
        function = trace_user_function("operator", operator, jax.ShapeDtypeStruct(shape, dtype))
        returned = getattr(function.output, "shape", None)
        if returned != data.shape or (has_channels and data.shape[-1:] != shape[-1:]):
            raise ValueError(
                f"`operator` must take {shape} to `data`'s {data.shape} and keep the channels; "
                f"it returns {function.output}"
            )
        mapping = Custom(function, has_channels)
    problem = pose(
        "data",
        data,
        dtype,
        grid,
        has_channels,
        mapping,
        strength=strength,
        smoothness=smoothness,
        loss=loss,
        weights=weights,
        edge_weights=edge_weights,
        guide=guide,
        guide_scale=guide_scale,
        max_steps=max_steps,
        tol=tol,
        scan=scan,
    )
    return solve_posed(problem)


def as_grid(name: str, shape: tuple[int, ...], ndim: int | None) -> tuple[int, ...]:
    """The leading part of `shape` that is the grid."""
    if ndim not in (None, 1, 2, 3):
        raise ValueError(f"`ndim` must be 1, 2 or 3, not {ndim!r}")
    axes = min(len(shape), 2) if ndim is None else ndim
    if not shape or min(shape) < 1 or len(shape) - axes not in (0, 1):
        raise ValueError(
            f"`{name}` must be a grid of {axes or 'some'} axes and perhaps one of channels, none "
            f"empty, not {shape}. `ndim` sets the number of the grid's axes."
        )
    return shape[:axes]


class Problem(PyTreeNode):
    """A checked call. `energy` holds its data and edges in the caller's layout."""

    energy: Energy
    guide: Array | None
    guide_scale: Array | None
    schedule: TerminationOptions
    has_channels: bool = static_field()


class SolverOptions(TypedDict, total=False):
    """The keywords that every restoration passes on to `pose`."""

    edge_weights: Any
    guide: Any
    guide_scale: float | Array | None
    max_steps: int | Array | None
    tol: float | Array | None
    scan: bool


class DataOptions(SolverOptions, total=False):
    """With those of the data term."""

    loss: Loss | None
    weights: Any


class EnergyOptions(DataOptions, total=False):
    """With the smoothness."""

    smoothness: Smoothness | None


def pose(
    name: str,
    data: Any,
    dtype: np.dtype,
    grid: tuple[int, ...],
    has_channels: bool,
    operator: Operator | None = None,
    *,
    strength: Any,
    smoothness: Smoothness | None = None,
    loss: Loss | None = None,
    weights: Any = None,
    edge_weights: Any = None,
    guide: Any = None,
    guide_scale: Any = None,
    max_steps: Any = None,
    tol: Any = None,
    scan: bool = False,
) -> Problem:
    """Check and cast the options of `solve`."""
    advice = "Use a coarser `shape`, or solve it in tiles."
    validation.check_limit("the points of the grid", math.prod(grid), _MOST_PIXELS, advice)
    smoothness = TV() if smoothness is None else smoothness
    if not isinstance(smoothness, Smoothness):
        raise TypeError(f"`smoothness` must be such as `jf.variational.TV()`, not {smoothness!r}")
    weights = as_pixel_weights(weights, dtype, data.shape[: data.ndim - has_channels])
    energy = Energy(
        as_values(name, data, dtype, weights),
        weights,
        as_loss(loss, dtype),
        operator,
        smoothness.checked(dtype, grid),
        validation.as_option("strength", strength, dtype, ends="[)"),
        _as_edges(edge_weights, dtype, grid),
        grid,
    )
    if guide is not None:
        guide = validation.as_floats("guide", guide, dtype)
        if grid not in (guide.shape, guide.shape[:-1]) or guide.size == 0:
            raise ValueError(f"`guide` must have shape {grid}, and any channels, not {guide.shape}")
    if guide_scale is not None:
        if guide is None:
            raise ValueError("`guide_scale` needs a `guide`")
        guide_scale = validation.as_option("guide_scale", guide_scale, dtype, ends="()")
    if _is_smooth(energy):
        defaults = quadratic.MAX_STEPS, quadratic.default_tol(dtype, energy.loss)
    else:
        gap = 1e-4 if is_accelerated(energy) else 1e-3
        defaults = primal_dual.MAX_STEPS, gap if dtype == np.float32 else gap / 100
    schedule = TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults)
    return Problem(energy, guide, guide_scale, schedule, has_channels)


def as_values(name: str, data: Any, dtype: np.dtype, weights: Any) -> Any:
    """`data` cast to `dtype`, unless that rounds away its variation."""
    if validation.is_concrete(data) and data.dtype.itemsize >= 4 and data.dtype != dtype:
        known = weights is not None and validation.is_concrete(weights)
        live = np.asarray(data)[np.asarray(weights) > 0] if known else data
        validation.check_rounding(name, live.ravel(), dtype)
    return validation.as_floats(name, data, dtype)


def _as_edges(edge_weights: Any, dtype: np.dtype, grid: tuple[int, ...]) -> Edges:
    if edge_weights is None:
        return None
    shapes = [(*grid[:k], grid[k] - 1, *grid[k + 1 :]) for k in reversed(range(len(grid)))]
    if not isinstance(edge_weights, (tuple, list)) or not any(map(np.ndim, edge_weights[:1])):
        edge_weights = [edge_weights]  # a signal's, on their own
    edges = [validation.as_floats("edge_weights", edge, dtype) for edge in edge_weights]
    if [edge.shape for edge in edges] != shapes:
        raise ValueError(
            f"`edge_weights` must have shapes {shapes}, not {[e.shape for e in edges]}"
        )
    if any(validation.is_concrete(edge) and (np.asarray(edge) < 0).any() for edge in edges):
        raise ValueError("`edge_weights` must not be negative")
    return tuple(reversed(edges))


def _is_smooth(energy: Energy) -> bool:
    return isinstance(energy.smoothness, Quadratic) and not isinstance(energy.loss, Absolute)


@compile_solver
def solve_posed(problem: Problem) -> VariationalResult:
    return minimise(problem)


def minimise(problem: Problem, invalid: Any = False) -> VariationalResult:
    """The body of a compiled solver. `invalid` says that the caller found a rule broken."""
    given = problem.energy
    given = without_dead_pixels(given.replace(data=to_planes(given.data, problem.has_channels)))
    options = given.strength, given.edges, given.weights
    scales = given.loss.scale, problem.guide_scale, given.smoothness
    status = select_status(
        (invalid, Status.INVALID),
        default=screen((given, problem.guide, problem.guide_scale), options, scales),
    )
    energy = call_with_gradient_mask(status == RUNNING, _with_edges, problem.replace(energy=given))
    status = select_status(
        (status != RUNNING, status),
        (
            isinstance(energy.operator, Custom) and ~energy.operator.is_linear(energy.zeros()),
            Status.INVALID,
        ),
        (_is_undetermined(energy), Status.DEGENERATE),
        default=RUNNING,
    )
    level, energy = _centred(match_batch_sharding(status, energy), status == RUNNING)
    if _is_smooth(energy):
        image, report = quadratic.minimise(energy, problem.schedule, status)
        x: Vectors = (image,)
    else:
        x, report = primal_dual.minimise(energy, problem.schedule, status, _start(energy))

    def describe(solution: tuple[Energy, Vectors, Array]) -> tuple[Array, Array]:
        energy, x, level = solution
        cost = energy.data_cost(x[0]) + energy.roughness(*x)
        return from_planes(x[0] + level, problem.has_channels), cost

    return conclude(describe, (energy, x, level), report)


def _with_edges(problem: Problem) -> Energy:
    """The energy with one weight a pixel for each axis, the guide's included."""
    energy, guide, ndim = problem.energy, problem.guide, len(problem.energy.grid)
    edges = energy.edges and tuple(
        pad_axis(edge, axis, 0, 1) for axis, edge in enumerate(energy.edges, -ndim)
    )
    if guide is not None:
        scale = problem.guide_scale
        scale = _GUIDE_SHARE * compute_intensity_range(guide) if scale is None else scale
        jumps = [
            (jump / scale,) for jump in compute_gradient(to_planes(guide, guide.ndim > ndim), ndim)
        ]
        alike = tuple(jnp.maximum(jnp.exp(-dot(jump, jump) / 2), _WEAKEST_EDGE) for jump in jumps)
        edges = alike if edges is None else tuple(map(jnp.multiply, edges, alike))
    return energy.replace(edges=edges)


def _is_undetermined(energy: Energy) -> Array:
    """Whether the live data leave free a constant or, where planes cost nothing, a plane."""
    if energy.weights is None and energy.operator is None:
        return jnp.zeros((), bool)
    energy, dtype = lax.stop_gradient(energy), energy.data.dtype
    live = (energy.given_weights() > 0).astype(dtype)
    ones = jnp.ones_like(energy.zeros())
    free = [ones]
    if energy.smoothness.order == 2:
        axes = [k for k, size in enumerate(ones.shape) if k and size > 1]
        free += [lax.broadcasted_iota(dtype, ones.shape, k) for k in axes]
    # Gram-Schmidt on what the data see of each. A free gauge of the caller's operator is no fault.
    seen, lacking = list[Array](), jnp.max(live) == 0
    for image in [] if isinstance(energy.operator, Custom) else free:
        part = whole = live * energy.predict(image)
        for other in seen:
            part = part - compute_sum(part * other) * other
        square = compute_sum(part * part)
        lacking |= square <= (32 * np.finfo(dtype).eps) ** 2 * compute_sum(whole * whole)
        seen.append(part * jnp.sqrt(safe_reciprocal(square)))
    if energy.operator is None:
        lacking |= (energy.strength == 0) & (jnp.min(live) == 0)
    return lacking


def _centred(energy: Energy, usable: Array) -> tuple[Array, Energy]:
    """A constant image near the answer, which no smoothness notices, and the energy of the rest."""
    if energy.operator is None:
        low, high = live_range(energy.data, energy.weights)
        level = jnp.where(usable, low + (high - low) / 2, 0)
        return level, energy.replace(data=energy.data - level)
    held = lax.stop_gradient(energy)
    response = held.predict(jnp.ones_like(held.zeros()))
    weighted = held.given_weights() * response
    square = compute_sum(weighted * response)
    # Where the operator all but cancels a constant, the data say nothing of the level.
    norm = lax.stop_gradient(energy.operator).bound(held.zeros())
    visible = square > 1e-6 * norm * compute_sum(held.given_weights())
    level = jnp.where(
        usable & visible, compute_sum(weighted * held.data) * safe_reciprocal(square), 0
    )
    flat = call_with_gradient_mask(usable, lambda e: e.predict(e.zeros() + 1), energy)
    return level, energy.replace(data=energy.data - level * flat)


def _start(energy: Energy) -> Array:
    if energy.operator is not None:
        return energy.zeros()
    return energy.data if energy.weights is None else fill_holes(energy.data, energy.weights > 0)

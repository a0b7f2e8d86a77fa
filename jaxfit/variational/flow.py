"""`optical_flow`: coarse-to-fine warping, with a primal-dual solve of each linearised energy."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._image.filters import (
    compute_central_derivative,
    compute_divergence,
    compute_gradient,
    compute_median,
    compute_weighted_median,
    correlate_axis,
    get_shifted_views,
)
from jaxfit._image.pyramid import build_pyramid, downsample_image, upsample_image
from jaxfit._image.resampling import is_inside_frame, warp_image
from jaxfit._image.validation import as_image, compute_intensity_range
from jaxfit._linalg.safe_math import safe_sqrt
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import RUNNING
from jaxfit._solver.result_builder import mask_failed_outputs, select_status
from jaxfit._tracing.sharding import replicate_on_mesh
from jaxfit.variational.energy import screen
from jaxfit.variational.penalty import Penalty, Vectors, dot, length, plus


class _Method(NamedTuple):
    """The terms of an energy, for intensities that span 0 to 1."""

    strength: float
    brightness: float = 1  # the weight of brightness constancy
    gradients: float | None = None  # and of gradient constancy
    corner: float | None = None  # where the data's norm is rounded; None for a square
    contrast: float | None = None  # misfits are divided by the local contrast plus this
    edge: float | None = None  # the smoothness falls by 1/e across an edge this strong


_METHODS = {
    "robust": _Method(1.0, 0.15, 1.0, corner=0.25, contrast=0.006, edge=0.15),
    "tv_l1": _Method(0.02, corner=1e-3),
    "horn_schunck": _Method(0.002),
}
# The taps of a first blur, against noise and aliasing.
_BLUR = 0.22, 0.56, 0.22
# The shorter side of the coarsest level is at least this.
_COARSEST = 12
# This many levels are compiled at their own size.
_OWN_SIZE = 2
# Warps at the finest level, reweightings in a warp, and primal-dual updates in a reweighting.
_WARPS, _REWEIGHTINGS, _UPDATES = 3, 2, 6
# The primal step, times the strength.
_STEP = 0.28
# The share of the smoothness that the strongest edge keeps.
_EDGE_FLOOR = 0.05
# The last median's neighbours along each axis, and the difference in intensity and the
# convergence of the flow that cost one of them most of its weight.
_MEDIAN_TAPS, _MEDIAN_CONTRAST, _MEDIAN_CONVERGENCE = (-8, -5, -2, 0, 2, 5, 8), 0.1, 0.3


class _Options(PyTreeNode):
    strength: Array
    method: _Method = static_field()
    warps: int = static_field()


def optical_flow(
    frame0: Any,
    frame1: Any,
    *,
    method: str = "robust",
    strength: float | None = None,
    warps: int | None = None,
) -> Result:
    """The motion of each pixel: `frame0[y, x]` matches `frame1[y + v, x + u]`.

    The cost is Σ ρ(change along the flow) + strength · smoothness(flow), for frames scaled together
    to span 0 to 1. It is linearised again at each warp of a fixed schedule, from coarse to fine,
    and the flow is median-filtered after each. Gradients pass through the steps.

    >>> import numpy as np, jaxfit as jf
    >>> y, x = np.indices((10, 10))
    >>> first, second = (np.sin(0.6 * (x - u)) + np.cos(0.5 * y) for u in (0, 0.5))
    >>> flow = jf.variational.optical_flow(first, second, method="tv_l1").value
    >>> print(f"{np.median(flow[..., 0]):.1f}")
    0.5

    Args:
        frame0, frame1: `(H, W)` or `(H, W, C)`, in any units.
        method: "robust" takes norms of the change in brightness and in gradient, each over the
            local contrast, with TV that is weaker across edges, and ends with a median that
            follows them. "tv_l1" takes the norm of the change in brightness, with TV;
            "horn_schunck" its square, with a membrane.
        strength: The weight of the smoothness; by default 1, 0.02 and 0.002 for the three methods.
        warps: At the finest level, 3 by default; twice as many at the others. Not traced.

    Returns:
        A `Result` whose `value` is `(H, W, 2)`, holding (u, v). `cost` is the last linearised
        energy, before the median, and `steps` counts the warps.
    """
    dtype = validation.infer_float_dtype(frame0, frame1)
    frame0, frame1 = as_image("frame0", frame0, dtype), as_image("frame1", frame1, dtype)
    if frame0.shape != frame1.shape:
        raise ValueError(f"`frame1` must have `frame0`'s shape {frame0.shape}, not {frame1.shape}")
    terms = _METHODS[validation.as_choice("method", method, _METHODS)]
    strength = terms.strength if strength is None else strength
    if not validation.is_concrete(warps):
        raise TypeError("`warps` must be a Python integer, since the schedule is fixed")
    warps = validation.as_size("warps", _WARPS if warps is None else warps)
    options = _Options(validation.as_option("strength", strength, dtype, ends="()"), terms, warps)
    return _solve(frame0, frame1, options)


@compile_solver
def _solve(frame0: Array, frame1: Array, options: _Options) -> Result:
    status = screen((frame0, frame1, options.strength), (), options.strength)
    ok = status == RUNNING
    frames = jnp.where(ok, jnp.moveaxis(jnp.stack([frame0, frame1]), -1, 1), 0)
    options = options.replace(strength=jnp.where(ok, options.strength, 1))
    frames = (frames - jnp.min(frames)) / compute_intensity_range(frames)
    flow, cost, steps = _coarse_to_fine(frames, options)
    if options.method.edge is not None:
        flow = _snap_to_edges(flow, frames[0])
    value, cost = mask_failed_outputs(ok, (jnp.moveaxis(flow, 0, -1), cost))
    status = select_status((ok, Status.CONVERGED), default=status)
    return Result(value, cost, jnp.asarray(steps, np.int32), status)


def rough_flow(frames: Array) -> Array:
    """A TV-L1 flow `(2, H, W)` of frames `(2, C, H, W)` from 0 to 1, with one level compiled."""
    terms = _METHODS["tv_l1"]
    options = _Options(jnp.asarray(terms.strength, frames.dtype), terms, _WARPS)
    return _coarse_levels(frames, _depth(frames) + 1, options)


def _depth(frames: Array) -> int:
    return max(math.floor(math.log2(min(frames.shape[-2:]) / _COARSEST)), 0)


def _coarse_to_fine(frames: Array, options: _Options) -> tuple[Array, Array, int]:
    for axis in (-2, -1):
        frames = correlate_axis(frames, axis, _BLUR)
    depth = _depth(frames)
    levels = build_pyramid(frames, min(depth, _OWN_SIZE))
    if depth > _OWN_SIZE:
        flow = _coarse_levels(levels.pop(), depth - _OWN_SIZE + 1, options)
    for level in reversed(levels):
        if depth <= _OWN_SIZE and level is levels[-1]:
            flow = jnp.zeros((2, *level.shape[-2:]), frames.dtype)
        else:
            flow = 2 * upsample_image(flow, level.shape)
        flow, cost = _refine(level, flow, options, options.warps * (1 if level is frames else 2))
    return flow, cost, options.warps * (2 * depth + 1)


def _coarse_levels(frames: Array, count: int, options: _Options) -> Array:
    """The flow from `count` levels that share one compiled loop, each in a corner of the first."""
    shape = frames.shape[-2:]

    def shrink(level: Array, _: None) -> tuple[Array, Array]:
        half = downsample_image(level)
        return jnp.pad(
            half, [(0, n - m) for n, m in zip(level.shape, half.shape, strict=True)], "edge"
        ), level

    def refine(flow: Array, level: tuple[Array, Any]) -> tuple[Array, None]:
        return _refine(
            level[0], 2 * upsample_image(flow, shape), options, 2 * options.warps, level[1]
        )[0], None

    levels = lax.scan(shrink, frames, length=count)[1]
    extents = np.array([[-(-n // 2**k) for n in shape] for k in range(count)], frames.dtype)
    start = replicate_on_mesh(jnp.zeros((2, *shape), frames.dtype))
    return lax.scan(refine, start, (levels, extents), reverse=True)[0]


def _snap_to_edges(flow: Array, frame: Array) -> Array:
    """A median that trusts neighbours of like intensity, unless they are about to be hidden."""
    held, frame = lax.stop_gradient((flow, frame))
    convergence = jnp.minimum(
        compute_central_derivative(held[0], -1) + compute_central_derivative(held[1], -2), 0
    )
    visible = materialize_result(lambda: (1 + (convergence / _MEDIAN_CONVERGENCE) ** 2) ** -2)

    def filter_along(flow: Array, axis: int) -> Array:
        def neighbours(x: Array) -> list[Array]:
            moved = get_shifted_views(x, axis, _MEDIAN_TAPS[-1])
            return [moved[_MEDIAN_TAPS[-1] + tap] for tap in _MEDIAN_TAPS]

        unlike = (length((x - frame,)) / len(frame) ** 0.5 for x in neighbours(frame))
        pairs = zip(neighbours(visible), unlike, strict=True)
        weights = materialize_result(lambda: [v * jnp.exp(-d / _MEDIAN_CONTRAST) for v, d in pairs])
        return materialize_result(lambda: compute_weighted_median(neighbours(flow), weights))

    return filter_along(filter_along(flow, -1), -2)


class _Constraints(NamedTuple):
    """Misfits `x · du + y · dv + offset` at each pixel, `(C, H, W)`, linear in a change of flow."""

    x: Array
    y: Array
    offset: Array

    def misfit(self, change: Array) -> Array:
        return self.x * change[0] + self.y * change[1] + self.offset


def _linearise(
    first: Array, second: Array, flow: Array, method: _Method, live: Any, extent: Any
) -> list[list[_Constraints]]:
    """The constraints of brightness and of gradient constancy. Those in a list share a norm."""
    moved, inside = warp_image(second, flow, cubic=True), live & is_inside_frame(flow, extent)
    mean, change = materialize_result(lambda: ((first + moved) / 2, moved - first))
    x, y = materialize_result(
        lambda: (compute_central_derivative(mean, -1), compute_central_derivative(mean, -2))
    )
    groups = [[_Constraints(x, y, change)]]
    if method.gradients is not None:
        xy = compute_central_derivative(x, -2)
        across = _Constraints(
            compute_central_derivative(x, -1), xy, compute_central_derivative(change, -1)
        )
        groups.append(
            [
                across,
                _Constraints(
                    xy, compute_central_derivative(y, -2), compute_central_derivative(change, -2)
                ),
            ]
        )

    def normalised(c: _Constraints) -> _Constraints:
        scale = inside.astype(x.dtype) / len(first) ** 0.5
        if method.contrast is not None:
            scale *= lax.rsqrt(c.x**2 + c.y**2 + method.contrast**2)
        return _Constraints(*(part * scale for part in c))

    groups = materialize_result(lambda: groups)
    return materialize_result(lambda: [list(map(normalised, group)) for group in groups])


def _refine(
    frames: Array, flow: Array, options: _Options, warps: int, extent: Array | None = None
) -> tuple[Array, Array]:
    """The flow after some warps at one level, and the last linearised energy."""
    method, (first, second) = options.method, frames
    strength, corner = options.strength, method.corner
    if method.edge is not None:
        slopes = compute_central_derivative(first, -1), compute_central_derivative(first, -2)
        steepness = safe_sqrt(dot(slopes, slopes) / len(first))
        strength *= _EDGE_FLOOR + jnp.exp(-steepness / method.edge)
    live: Any = True
    if extent is not None:
        live = is_inside_frame(jnp.zeros_like(flow), extent)
        strength = jnp.where(live, strength, 0)
    smoothness = Penalty(strength) if corner is None else Penalty(slope=strength)
    step = _STEP / options.strength
    shares: Any = method.brightness, method.gradients

    def squares(groups: list[list[_Constraints]], change: Array) -> list[Array]:
        misfits = [tuple(c.misfit(change) for c in group) for group in groups]
        return [dot(misfit, misfit) for misfit in misfits]

    def warp_once(_: Array, state: tuple[Array, Vectors, Array]) -> tuple[Array, Vectors, Array]:
        start, dual, _ = state
        groups = _linearise(first, second, start, method, live, extent)

        def reweight(_: Array, point: tuple[Array, Vectors]) -> tuple[Array, Vectors]:
            weights = [
                step * share * (1 if corner is None else lax.rsqrt(square + corner**2))
                for share, square in zip(shares, squares(groups, point[0] - start), strict=False)
            ]
            pull = _data_step(groups, materialize_result(lambda: weights), start)
            return run_fori_loop(
                _UPDATES, functools.partial(_update, pull, smoothness, step), point
            )

        flow, dual = run_fori_loop(_REWEIGHTINGS, reweight, (start, dual))
        costs = [
            share * (square / 2 if corner is None else jnp.sqrt(square + corner**2) - corner)
            for share, square in zip(shares, squares(groups, flow - start), strict=False)
        ]
        cost = compute_sum(
            materialize_result(lambda: sum(costs, smoothness(compute_gradient(flow))))
        )
        for axis in (-1, -2):
            flow = compute_median(*get_shifted_views(flow, axis, 2))
        return flow, dual, cost

    state = flow, (jnp.zeros_like(flow),) * 2, jnp.zeros((), flow.dtype)
    flow, _, cost = run_fori_loop(warps, jax.checkpoint(warp_once), state)
    return flow, cost


def _data_step(groups: list[list[_Constraints]], weights: list[Array], start: Array) -> Vectors:
    """The proximal map of the weighted squares, as flow ↦ a · flow[0] + b · flow[1] + c."""

    def moment(i: int, j: int) -> Array:
        parts = [
            weight * dot(tuple(c[i] for c in group), tuple(c[j] for c in group))
            for weight, group in zip(weights, groups, strict=True)
        ]
        return sum(parts[1:], parts[0])

    pairs = (0, 0), (0, 1), (1, 1), (0, 2), (1, 2)
    xx, xy, yy, xt, yt = materialize_result(lambda: [moment(*pair) for pair in pairs])
    determinant = 1 + xx + yy + jnp.maximum(xx * yy - xy * xy, 0)
    a, b = (jnp.stack(column) / determinant for column in ((1 + yy, -xy), (-xy, 1 + xx)))
    return materialize_result(lambda: (a, b, start - a * (start[0] + xt) - b * (start[1] + yt)))


def _update(
    pull: Vectors, smoothness: Penalty, step: Array, _: Array, point: tuple[Array, Vectors]
) -> tuple[Array, Vectors]:
    flow, dual = point
    moved = materialize_result(lambda: flow + step * compute_divergence(dual))
    ahead = materialize_result(
        lambda: 2 * (pull[0] * moved[0] + pull[1] * moved[1] + pull[2]) - flow
    )
    dual_step = 1 / (8 * step)
    raised = materialize_result(lambda: plus(dual, compute_gradient(ahead), dual_step))
    return (flow + ahead) / 2, smoothness.dual_step(raised, dual_step)

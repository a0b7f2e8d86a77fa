"""`bilateral`: edge-aware smoothing in bilateral space (Barron and Poole, 2016)."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import run_unfused_call
from jaxfit._backend.indexing import gather_rows, scatter_rows
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.result import Status
from jaxfit._image.permutohedral import MAX_FEATURE_MAGNITUDE
from jaxfit._image.pyramid import fill_holes
from jaxfit._image.sparse_lattice import CellKeys, SparseLattice
from jaxfit._image.validation import (
    LUMA_WEIGHTS,
    as_image,
    as_pixel_weights,
    compute_intensity_range,
)
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import RUNNING, TerminationOptions
from jaxfit._solver.result_builder import select_status
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.losses import Absolute, Loss, as_loss
from jaxfit.variational import quadratic
from jaxfit.variational.energy import Fit, VariationalResult, conclude, screen, without_dead_pixels
from jaxfit.variational.engine import as_values
from jaxfit.variational.operators import from_planes, to_planes

# The default side of a cell in colour, as a share of the reference's range.
_COLOR_SHARE = 1 / 60
_BALANCING_STEPS = 10
# Every pixel is drawn to the mean with this share of the mean weight, which keeps the system
# regular where cells are joined to no data.
_PULL = 1e-6
_LEAST_SENSITIVITY = 1e-3
# Solvers are compiled for so many cells a pixel. Photographs have 0.1 to 0.4.
_USUAL_SHARES = 0.25, 0.4


def bilateral(
    reference: Any,
    target: Any,
    *,
    weights: Any = None,
    strength: float = 128.0,
    loss: Loss | None = None,
    spatial_scale: float = 8.0,
    luma_scale: float | None = None,
    chroma_scale: float | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> VariationalResult:
    """Smooth `target` within the regions of `reference`, and not across its edges.

    The cost is Σ weights · loss(‖u - target‖) + strength/4 · Σ W_pq ‖u_p - u_q‖² over all p and q.
    Pixels that share a cell of position and colour share a value. W joins neighbouring cells, and
    is scaled so that its rows sum to one. The answer is a step function of `reference`, and has no
    gradient in it.

    >>> import jaxfit as jf
    >>> print(jf.variational.bilateral([[0, 0, 255, 255]], [[1, 3, 10, 20]]).value.round(2))
    [[ 2.  2. 15. 15.]]

    Args:
        reference: `(H, W)`, RGB `(H, W, 3)`, or any other number of channels.
        target: `(H, W)` or `(H, W, C)`.
        weights: `(H, W)` confidences. A pixel of weight zero may hold NaN in `target`.
        strength: The weight of the smoothness, relative to `weights`.
        loss: A robust loss from `jf.losses`, other than `Absolute`; squared by default.
        spatial_scale: The side of a cell in pixels.
        luma_scale: Its side in luma, or in each channel if not RGB; 1/60 of the range by default.
        chroma_scale: The same in Cb and Cr; `luma_scale` by default.
        max_steps, tol, scan: As for `solve`; `tol` is 1e-3 in float32 by default.

    Returns:
        A `VariationalResult` whose `value` is like `target`.
    """
    dtype = validation.infer_float_dtype(reference, target, weights)
    reference, target = (
        as_image("reference", reference, dtype),
        validation.as_array("target", target),
    )
    grid = reference.shape[:2]
    if target.shape[:2] != grid or target.ndim > 3 or target.size == 0:
        raise ValueError(f"`target` must have shape {grid}, and any channels, not {target.shape}")
    if isinstance(loss, Absolute):
        raise ValueError("`loss` must be smooth: use `Huber` with a small scale for `Absolute`")
    weights, loss = as_pixel_weights(weights, dtype, grid), as_loss(loss, dtype)
    named = {"spatial_scale": spatial_scale, "luma_scale": luma_scale, "chroma_scale": chroma_scale}
    scales = [
        s if s is None else validation.as_option(n, s, dtype, ends="()") for n, s in named.items()
    ]
    defaults = quadratic.MAX_STEPS, 1e-3 if dtype == np.float32 else 1e-9
    return _solve(
        reference,
        Fit(as_values("target", target, dtype, weights), weights, loss),
        validation.as_option("strength", strength, dtype, ends="[)"),
        _Scales(*scales),
        TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults),
    )


class _Scales(NamedTuple):
    spatial: Any
    luma: Any
    chroma: Any


class _CellFit(Fit):
    """A `Fit` of one value a cell, `(C, cells)`, to data of shape `(C, pixels)`."""

    cell: Array  # of each pixel
    neighbours: Array  # (2 · dimensions, cells); a cell stands in for those that it lacks
    links: Array  # the weight of each, with the strength
    pull: Array

    def zeros(self) -> Array:
        return jnp.zeros((len(self.data), len(self.pull)), self.data.dtype)

    def predict(self, x: Array) -> Array:
        return jnp.stack(
            [gather_rows(plane, self.cell) for plane in match_batch_sharding(self.cell[0], x)]
        )

    def _gathered(self, plane: Array) -> Array:
        return scatter_rows(lax.scatter_add, 0 * self.pull, self.cell, plane)

    def pull_back(self, values: Array) -> Array:
        return jnp.stack([self._gathered(plane) for plane in values])

    def _smoothing(self, x: Array) -> Array:
        def forces(plane: Array) -> Array:
            plane = match_batch_sharding(self.cell[0], plane)
            pairs = zip(self.links, self.neighbours, strict=True)
            return sum((w * (plane - gather_rows(plane, at)) for w, at in pairs), self.pull * plane)

        return jnp.stack([forces(plane) for plane in x])

    def sensitivity(self) -> Array:
        """A diagonal sees little of an error that spans the gaps between sparse data."""
        weights = lax.stop_gradient(self.given_weights())
        return jnp.clip(
            10 * jnp.mean(weights) * safe_reciprocal(jnp.max(weights)), _LEAST_SENSITIVITY, 1
        )

    def roughness(self, x: Array) -> Array:
        return compute_sum(x * self._smoothing(x)) / 2

    def normal_equations(self, weights: Array) -> tuple[Any, Any]:
        held = self._gathered(weights)
        inverse = lax.stop_gradient(safe_reciprocal(held + self.pull + sum(self.links)))
        return lambda x: held * x + self._smoothing(x), lambda residual: inverse * residual


@compile_solver
def _solve(
    reference: Array, given: Fit, strength: Array, scales: _Scales, schedule: TerminationOptions
) -> VariationalResult:
    grid, pixels, has_channels = reference.shape[:2], reference[..., 0].size, given.data.ndim == 3
    masked = given.weights is not None
    weights = jnp.ones(pixels, strength.dtype) if given.weights is None else given.weights.ravel()
    given = without_dead_pixels(
        Fit(
            jnp.stack([plane.ravel() for plane in to_planes(given.data, has_channels)]),
            weights,
            given.loss,
        )
    )
    status = screen(
        (reference, given, strength, scales), (weights, strength), (scales, given.loss.scale)
    )
    keys, resolved = run_unfused_call(_keys, *lax.stop_gradient((reference, scales)))
    status = select_status(
        (status != RUNNING, status),
        (~resolved, Status.INVALID),
        (jnp.max(weights) == 0, Status.DEGENERATE),
        default=RUNNING,
    )
    data, weights, strength = (
        jnp.where(status == RUNNING, x, 1) for x in (given.data, weights, strength)
    )
    # Measured from one of its own values, a constant target is exactly zero.
    anchor = lax.stop_gradient(data[:, jnp.argmax(weights), None])
    mean = anchor + jnp.sum(weights * (data - anchor), 1, keepdims=True) / compute_sum(weights)
    cells = SparseLattice.from_keys(
        CellKeys(*(half.ravel() for half in match_batch_sharding(status, keys)))
    )
    steps = CellKeys.from_coordinates(list(np.eye(reference.shape[-1] + 2, dtype=np.int32)))

    def describe(solution: tuple[_CellFit, Array, Array]) -> tuple[Array, Array]:
        fit, x, mean = solution
        planes = jnp.stack([plane.reshape(grid) for plane in fit.predict(x)])
        if masked:  # cells that are joined to no data have not moved from their start
            reached = jnp.any(planes != 0, 0) | (fit.given_weights().reshape(grid) != 0)
            planes = fill_holes(planes, reached)
        planes += mean[..., None]
        return from_planes(planes, has_channels), fit.cost(x)

    def run(capacity: int) -> VariationalResult:
        own, near = (
            jnp.arange(capacity, dtype=np.int32),
            jnp.concatenate(cells.find_neighbors(steps, capacity)),
        )
        present, near = near < capacity, jnp.where(near < capacity, near, own)
        zeros, ones = match_batch_sharding(
            status, (jnp.zeros(capacity, data.dtype), jnp.ones_like(weights))
        )
        counts = scatter_rows(lax.scatter_add, zeros, cells.cell_indices, ones)
        links, pull = (
            strength * _balanced(counts, near, present),
            _PULL * jnp.mean(weights) * counts,
        )
        fit = _CellFit(data - mean, weights, given.loss, cells.cell_indices, near, links, pull)
        x, report = quadratic.minimise(fit, schedule, status)
        return conclude(describe, (fit, x, mean), report)

    return cells.call_with_capacity(run, [pixels * share for share in _USUAL_SHARES])


def _keys(reference: Array, scales: _Scales) -> tuple[CellKeys, Array]:
    """Of each pixel's cell; and whether the cells are few enough to tell apart."""
    luma = _COLOR_SHARE * compute_intensity_range(reference) if scales.luma is None else scales.luma
    chroma = luma if scales.chroma is None else scales.chroma
    grid, low = reference.shape[:2], jnp.min(reference)
    planes = [plane - low for plane in jnp.unstack(reference, axis=-1)]
    features, finest = [plane / luma for plane in planes], luma
    if len(planes) == 3:
        red, green, blue = planes
        y = green + LUMA_WEIGHTS[0] * (red - green) + LUMA_WEIGHTS[2] * (blue - green)
        features = [
            y / luma,
            (blue - y) / (2 - 2 * LUMA_WEIGHTS[2]) / chroma,
            (red - y) / (2 - 2 * LUMA_WEIGHTS[0]) / chroma,
        ]
        finest = jnp.minimum(luma, 2 * chroma)
    features += [lax.broadcasted_iota(reference.dtype, grid, k) / scales.spatial for k in (0, 1)]
    largest = jnp.maximum((jnp.max(reference) - low) / finest, (max(grid) - 1) / scales.spatial)
    # Whole intensities fall exactly on the borders of cells, where rounding must not decide.
    cells = [jnp.floor(feature + 2**-12).astype(np.int32) for feature in features]
    return CellKeys.from_coordinates(cells), largest < MAX_FEATURE_MAGNITUDE


def _balanced(counts: Array, neighbours: Array, present: Array) -> Array:
    """The links of a blur between cells, scaled so that each pixel's affinities sum to one."""

    def around(scale: Array) -> list[Array]:
        return [
            jnp.where(p, gather_rows(scale, at), 0)
            for p, at in zip(present, neighbours, strict=True)
        ]

    def step(_: Array, scale: Array) -> Array:
        return jnp.sqrt(
            scale * counts * safe_reciprocal(sum(around(scale), len(neighbours) * scale))
        )

    scale = run_fori_loop(_BALANCING_STEPS, step, (counts > 0).astype(counts.dtype))
    return scale * jnp.stack(around(scale))

"""`colorize`: colours spread from scribbles (Levin, Lischinski and Weiss, 2004)."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.reductions import compute_sum
from jaxfit._core import validation
from jaxfit._core.result import Status
from jaxfit._image.filters import shift_array
from jaxfit._image.validation import LUMA_WEIGHTS, as_image, compute_intensity_range
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import call_with_gradient_mask
from jaxfit._solver.iteration import RUNNING, TerminationOptions
from jaxfit._solver.result_builder import select_status
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.losses import Squared
from jaxfit.variational import quadratic
from jaxfit.variational.energy import Fit, VariationalResult, conclude, screen
from jaxfit.variational.multigrid import multigrid
from jaxfit.variational.smoothness import as_mask
from jaxfit.variational.stencil import Stencil, box

_OFFSETS = [offset for offset in box(1, 2) if any(offset)]
# The paper's kernel width: this share of the local variance, but no less than a floor, and wide
# enough to give the most similar neighbour this weight. The floor, about (1.4 / 255)², keeps the
# steps of an 8-bit ramp from acting as edges.
_VARIANCE_SHARE, _NARROWEST, _LEAST_BEST_WEIGHT = 0.6, 3e-5, 0.01


def colorize(
    grey: Any,
    scribbles: Any,
    mask: Any,
    *,
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> VariationalResult:
    """Colour `grey` so that neighbours of similar intensity have similar chroma.

    The cost is ½ Σ w_pq ‖c_p - c_q‖² over pairs of neighbours, diagonal ones included, that are not
    both under `mask`, where c is the scribbles'. c is (R - luma, B - luma), and the luma is `grey`.
    Each pixel shares a weight of one among its neighbours by the paper's Gaussian of their
    difference in intensity, and w_pq is the mean of the two shares. So a free pixel's chroma is a
    weighted mean of its neighbours', as in the paper, whose weights are not made symmetric.

    >>> import numpy as np, jaxfit as jf
    >>> grey, scribbles = np.array([[90, 90, 90, 200, 200, 200]]), np.zeros((1, 6, 3))
    >>> scribbles[0, 0], scribbles[0, 5] = (160, 60, 60), (194, 194, 250)
    >>> print(jf.variational.colorize(grey, scribbles, scribbles.any(-1)).value[0, 1].round())
    [160.  60.  60.]

    Args:
        grey: `(H, W)`, or `(H, W, 3)`, of which the luma is used.
        scribbles: `(H, W, 3)` RGB in the units of `grey`. It may hold anything outside the mask.
        mask: `(H, W)`, True where a colour is given.
        max_steps, tol, scan: As for `solve`; `tol` is 1e-4 in float32 by default.

    Returns:
        A `VariationalResult` whose `value` is `(H, W, 3)` RGB, not clipped to any range.
    """
    dtype = validation.infer_float_dtype(grey, scribbles)
    grey, scribbles = as_image("grey", grey, dtype), as_image("scribbles", scribbles, dtype)
    if grey.shape[-1] not in (1, 3):
        raise ValueError(f"`grey` must have shape (H, W) or (H, W, 3), not {grey.shape}")
    if scribbles.shape != (*grey.shape[:2], 3):
        raise ValueError(
            f"`scribbles` must have shape {(*grey.shape[:2], 3)}, not {scribbles.shape}"
        )
    defaults = quadratic.MAX_STEPS, 1e-4 if dtype == np.float32 else 1e-10
    schedule = TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults)
    return _colorize(grey, scribbles, as_mask("mask", mask, grey.shape[:2]), schedule)


class _Chroma(Fit):
    """A free pixel's links to pinned ones are its data term. A pinned pixel has no links."""

    links: Stencil
    constant: Array  # what a free pixel's pinned neighbours cost, wherever it lies between them

    def zeros(self) -> Array:
        return jnp.zeros_like(self.data)

    def predict(self, x: Array) -> Array:
        return x

    def roughness(self, x: Array) -> Array:
        return compute_sum(x * self.links(x)) / 2 + self.constant

    def normal_equations(self, weights: Array) -> tuple[Any, Any]:
        matrix = self.links.replace(row_sums=weights)
        return matrix, multigrid(lax.stop_gradient(matrix))


def _luma(image: Array) -> Array:
    if image.shape[-1] == 1:
        return image[..., 0]
    red, green, blue = jnp.unstack(image, axis=-1)
    return green + LUMA_WEIGHTS[0] * (red - green) + LUMA_WEIGHTS[2] * (blue - green)


@compile_solver
def _colorize(
    grey: Array, scribbles: Array, mask: Array, schedule: TerminationOptions
) -> VariationalResult:
    scribbles = jnp.where(mask[..., None], scribbles, 0)
    luma = _luma(grey)
    pinned = jnp.stack([scribbles[..., k] - _luma(scribbles) for k in (0, 2)])
    status = screen((luma, pinned), (), ())
    status = select_status(
        (status != RUNNING, status), (~jnp.any(mask), Status.DEGENERATE), default=RUNNING
    )
    fit = call_with_gradient_mask(
        status == RUNNING, _energy, match_batch_sharding(status, (luma, pinned, mask))
    )
    chroma, report = quadratic.minimise(fit, schedule, status)

    def describe(solution: tuple[_Chroma, Array, Array, Array]) -> tuple[Array, Array]:
        fit, luma, mask, chroma = solution
        red, blue = jnp.where(mask, fit.data, chroma)
        green = -(LUMA_WEIGHTS[0] * red + LUMA_WEIGHTS[2] * blue) / LUMA_WEIGHTS[1]
        return luma[..., None] + jnp.stack([red, green, blue], -1), fit.cost(chroma)

    return conclude(describe, (fit, luma, mask, chroma), report)


def _neighbours(x: Array) -> Array:
    return materialize_result(lambda: jnp.stack([shift_array(x, offset) for offset in _OFFSETS]))


def _affinities(luma: Array) -> Array:
    """`(8, H, W)`: the mean of the weights that two neighbours give each other."""
    inside = _neighbours(jnp.ones_like(luma)) > 0
    jumps = jnp.where(inside, _neighbours(luma) - luma, 0) / compute_intensity_range(luma)
    count = 1 + sum(inside.astype(luma.dtype))
    variance = sum(jumps**2) / count - (sum(jumps) / count) ** 2
    nearest = functools.reduce(jnp.minimum, jnp.where(inside, jumps**2, 1))
    width = jnp.maximum(_VARIANCE_SHARE * variance, nearest / -math.log(_LEAST_BEST_WEIGHT))
    width = materialize_result(lambda: jnp.maximum(width, _NARROWEST))
    raw = materialize_result(lambda: jnp.where(inside, jnp.exp(-(jumps**2) / width), 0))
    given = materialize_result(lambda: raw * safe_reciprocal(sum(raw)))
    returned = [shift_array(w, offset) for w, offset in zip(given[::-1], _OFFSETS, strict=True)]
    return materialize_result(lambda: (given + jnp.stack(returned)) / 2)


def _energy(given: tuple[Array, Array, Array]) -> _Chroma:
    luma, pinned, mask = given
    weights = jnp.where(mask, 0, _affinities(luma))
    to_pinned = jnp.where(_neighbours(mask), weights, 0)
    held, colors = functools.reduce(jnp.add, to_pinned), _neighbours(pinned)
    mean = materialize_result(lambda: sum(to_pinned[:, None] * colors) * safe_reciprocal(held))
    constant = compute_sum(functools.reduce(jnp.add, to_pinned[:, None] * (colors - mean) ** 2)) / 2
    links = Stencil.of(dict(zip(_OFFSETS, to_pinned - weights, strict=True)), 0 * held)
    data, held = jnp.where(mask, pinned, mean), jnp.where(mask, 1, held)
    return _Chroma(data, held, Squared(jnp.ones((), luma.dtype)), links, constant)

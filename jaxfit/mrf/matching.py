"""`stereo`: disparities from a rectified pair."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._image.validation import as_image, compute_intensity_range
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import TerminationOptions
from jaxfit.mrf import reweighted
from jaxfit.mrf.fields import Grid
from jaxfit.mrf.model import FieldResult
from jaxfit.mrf.pairwise import TruncatedLinear

_DEFAULTS = 1000, 1e-4
# A channel's difference counts up to this share of the range of intensities.
_TRUNCATION = 20 / 255
# A step of one in disparity costs this share of the worst match.
_STRENGTH = 1 / 3


def stereo(
    left: Any,
    right: Any,
    *,
    disparities: int,
    strength: float | None = None,
    cap: float = 2.0,
    truncation: float | None = None,
    max_steps: int | None = None,
    tol: float | None = None,
) -> FieldResult:
    """The disparity d of each left pixel: `left[y, x]` shows what `right[y, x - d]` does.

    It minimises, with `trws`, Σ min(‖left[y, x] - right[y, max(x - d, 0)]‖₁, truncation) over the
    pixels, plus Σ strength · min(|d_p - d_q|, cap) over their four neighbours.

    >>> import numpy as np, jaxfit as jf
    >>> scene = np.random.default_rng(0).random((8, 24))
    >>> print(jf.mrf.stereo(scene[:, :-2], scene[:, 2:], disparities=4).value[0, 4:12])
    [2 2 2 2 2 2 2 2]

    Args:
        left, right: Images of one shape, `(H, W)` or `(H, W, C)`.
        disparities: The number of disparities, which run from 0. It is fixed at compile time.
        strength: In the images' units; a third of `truncation` by default.
        cap: The step in disparity past which the cost stays level.
        truncation: In the images' units; by default 20/255 of their range, for each channel.
        max_steps: As for `trws`.
        tol: As for `trws`, but 1e-4 by default.
    """
    dtype = validation.infer_float_dtype(left, right)
    left, right = as_image("left", left, dtype), as_image("right", right, dtype)
    if left.shape != right.shape:
        raise ValueError(f"`right` must have the shape of `left`, {left.shape}, not {right.shape}")
    count = validation.as_size("disparities", disparities)
    if count > left.shape[1]:
        raise ValueError(f"`disparities` must be at most the width, {left.shape[1]}, not {count}")
    given = {"strength": strength, "cap": cap, "truncation": truncation}
    numbers = {
        k: None if v is None else validation.as_option(k, v, dtype) for k, v in given.items()
    }
    schedule = TerminationOptions.from_options(max_steps, tol, False, dtype, defaults=_DEFAULTS)
    return _solve(left, right, _Options(count, **numbers), schedule)  # type: ignore[arg-type]


class _Options(PyTreeNode):
    disparities: int = static_field()
    strength: Array | None = None
    cap: Array | None = None
    truncation: Array | None = None


@compile_solver
def _solve(
    left: Array, right: Array, options: _Options, schedule: TerminationOptions
) -> FieldResult:
    truncation, strength, (_, width, channels) = options.truncation, options.strength, left.shape
    if truncation is None:
        truncation = _TRUNCATION * channels * compute_intensity_range(left, right)
    if strength is None:
        strength = _STRENGTH * truncation
    finite = jnp.isfinite(left).all() & jnp.isfinite(right).all()
    left, right, truncation, strength = (
        jnp.where(finite, part, 0) for part in (left, right, truncation, strength)
    )
    source = np.maximum(np.arange(width)[:, None] - np.arange(options.disparities), 0)
    distance = sum(jnp.abs(left[..., c, None] - right[..., c][:, source]) for c in range(channels))
    unary = jnp.where(finite, jnp.minimum(distance, truncation), np.nan)
    return reweighted.solve(Grid(unary, TruncatedLinear(strength, options.cap)), schedule)

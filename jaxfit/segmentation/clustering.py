"""`regions`: pixels clustered by a Gaussian mixture, and smoothed by a Markov random field."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit import mrf
from jaxfit._backend.indexing import take_clipped
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result
from jaxfit._image.filters import compute_gradient
from jaxfit._image.validation import as_image
from jaxfit._linalg.safe_math import safe_sqrt
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import stop_gradient_unless
from jaxfit._solver.iteration import RUNNING, TerminationOptions
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit._solver.sampling import derive_seed, draw_low_discrepancy_indices
from jaxfit.mixture.gaussian import Gaussians, gaussians
from jaxfit.mixture.model import Posterior
from jaxfit.mixture.solver import check_size
from jaxfit.mixture.value import ask
from jaxfit.segmentation.pixels import (
    LEVEL,
    Normalised,
    contrast_weights,
    grid_points,
    in_units,
    local_mean,
)

# The mixture is fitted to at most this many pixels.
_SAMPLE = 1 << 15
_DEFAULTS = 1000, 1e-4


class RegionsResult(Result):
    """`value` holds a label for each pixel, and `cost` their energy.

    Attributes:
        mixture: The `Gaussians` over the features, one for each label, darkest first.
        features: `(H, W, F)`: the channels; then with `texture` four contrasts, in the image's
            units; then with `position` x and y.
    """

    mixture: Gaussians
    features: Array


def regions(
    key: Array,
    image: Any,
    *,
    components: int,
    texture: float | None = None,
    position: bool = False,
    strength: float | None = None,
    restarts: int = 4,
    max_steps: int | None = None,
    tol: float | None = None,
) -> RegionsResult:
    """Minimise Σ -log(πₖ N(features; meanₖ, covarianceₖ)) + strength · Σ contrast · [k ≠ k'].

    The mixture is fitted first, to up to 32,768 evenly spread pixels. The first sum is then over
    pixels with their labels k, and the second over pairs of neighbours.

    >>> import jax, jaxfit as jf
    >>> image = [[10, 12, 200, 205], [11, 9, 198, 201]]
    >>> print(jf.segmentation.regions(jax.random.key(0), image, components=2).value)
    [[0 0 1 1]
     [0 0 1 1]]

    Args:
        image: `(H, W)` or `(H, W, C)`, in any units.
        components: The number of labels, a Python integer.
        texture: The width in pixels, a Gaussian's deviation, over which to measure texture: the
            contrast in four directions. Colours are then averaged over it too.
        position: Add x and y to the features, which makes regions compact.
        strength: What a border between labels costs for each pixel of its length, in nats, where
            the image has no edge. 1 to 5 is usual. None labels each pixel on its own.
        restarts, max_steps, tol: As in `jf.mixture.gaussians`; 1,000 steps and 1e-4 by default.
    """
    dtype = validation.infer_float_dtype(image)
    image, count = as_image("image", image, dtype), validation.as_size("components", components)
    if strength is not None:
        advice = "Leave `strength` out, or shrink the image."
        check_size("Pixels × components", image[..., 0].size * count, advice)
    options = _Options(
        None if texture is None else validation.as_option("texture", texture, dtype, ends="()"),
        None if strength is None else validation.as_option("strength", strength, dtype, ends="[)"),
        TerminationOptions.from_options(max_steps, tol, False, dtype, defaults=_DEFAULTS),
        count,
        validation.as_size("restarts", restarts),
        bool(position),
    )
    return _solve(validation.as_key(key), image, options)


class _Options(PyTreeNode):
    texture: Array | None
    strength: Array | None
    schedule: TerminationOptions
    count: int = static_field()
    restarts: int = static_field()
    position: bool = static_field()


def _with_texture(planes: Array, scale: Array) -> Array:
    """The local mean of each channel, and the root mean square slope in four directions."""
    down, across = compute_gradient(planes)
    slopes = across, down, (across + down) * 0.5**0.5, (across - down) * 0.5**0.5
    energies = jnp.stack([jnp.mean(slope * slope, 0) for slope in slopes])
    means, _ = local_mean(jnp.concatenate([planes, energies]), scale, jnp.ones_like(planes[0]))
    return jnp.concatenate([means[:-4], safe_sqrt(means[-4:])])


def _winner(posterior: Posterior, _: int) -> tuple[Array, Array]:
    return posterior.winner, posterior.top


def _joint(posterior: Posterior, _: int) -> Array:
    return posterior.joint


@compile_solver
def _solve(key: Array, image: Array, options: _Options) -> RegionsResult:
    settings = (x for x in (options.texture, options.strength) if x is not None)
    planes, low, span, status = Normalised.of(image, options.schedule.tol, *settings)
    shape, usable = planes.shape[1:], status == RUNNING
    features = planes if options.texture is None else _with_texture(planes, options.texture)
    colours = features[: len(planes)]
    origins, units = [low] * len(planes), [span] * len(features)
    if options.position:
        points = jnp.stack(grid_points(shape, planes.dtype))
        features = jnp.concatenate([features, points / max(shape)])
        units += [jnp.full_like(span, max(shape))] * 2
    origin = jnp.stack(origins + [jnp.zeros_like(low)] * (len(units) - len(origins)))
    unit, features = jnp.stack(units), jnp.moveaxis(features, 0, -1)

    rows = features.reshape(-1, len(units))
    if len(rows) > _SAMPLE:
        pool = jnp.asarray(len(rows), np.int32)
        rows = take_clipped(rows, draw_low_discrepancy_indices(derive_seed(key), _SAMPLE, pool), 0)
    fit = gaussians(
        key,
        rows,
        components=options.count,
        restarts=options.restarts,
        regularization=LEVEL**2,
        max_steps=options.schedule.max_steps,
        tol=options.schedule.tol,
    )
    mixture = fit.value
    status = select_status((usable, fit.status), default=status)
    if options.strength is None:
        labels, best = ask(mixture, _winner, features)
        cost = -jnp.sum(best)
    else:
        unary, weights = -ask(mixture, _joint, features), contrast_weights(colours)
        field = mrf.Grid(unary, mrf.Potts(options.strength), edge_weights=weights)
        tol: Any = lax.stop_gradient(options.schedule.tol)
        smoothed = mrf.alpha_expansion(field, tol=tol)
        labels, cost = smoothed.value, smoothed.cost
        status = select_status((status == 0, smoothed.status), default=status)
    cost += labels.size * jnp.sum(jnp.log(unit))
    found = labels, cost, in_units(mixture, origin, unit), origin + unit * features
    labels, cost, *fields = mask_failed_outputs(
        usable, stop_gradient_unless(has_gradient(status), found)
    )
    return RegionsResult(labels, cost, fit.steps, status, *fields)

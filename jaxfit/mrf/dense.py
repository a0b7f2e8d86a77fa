"""`dense_crf`: mean field with every pair of pixels joined (Krähenbühl and Koltun, 2011)."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import run_unfused_call
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._image.gaussian_blur import apply_gaussian_blur
from jaxfit._image.permutohedral import MAX_FEATURE_MAGNITUDE, call_with_bilateral_filter
from jaxfit._image.validation import as_image, compute_intensity_range
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.result_builder import mask_failed_outputs, select_status
from jaxfit.mrf.model import FieldResult, hardened, is_undefined, softened
from jaxfit.mrf.pairwise import (
    Pairwise,
    Potts,
    Table,
    cheapest,
    is_huge,
    label_range,
    lowest,
    probabilities,
    total,
)

# The default colour scale, as a share of the image's range.
_COLOR_SHARE = 13 / 255
# With up to this many labels, leaving one out of every step pays for an extra filtering.
_FEW_LABELS = 5
_MOST_STEPS = 100_000

Filter = Callable[[Array], Array]


def dense_crf(
    unary: Any,
    image: Any,
    *,
    gaussian_strength: float = 3.0,
    gaussian_scale: float = 3.0,
    bilateral_strength: float = 10.0,
    bilateral_scale: float = 80.0,
    color_scale: float | None = None,
    compatibility: Any = None,
    max_steps: int = 5,
) -> FieldResult:
    """Labels that follow the edges of `image`, from a few steps of mean field.

    The energy is Σ unary[p, x_p] + Σ k(p, q) · compatibility[x_p, x_q] over all pairs of pixels.
    k adds a Gaussian kernel in position to a bilateral one in position and colour, each divided by
    the roots of its sums at p and q and multiplied by its strength. Time is linear in the pixels.
    `marginals` are differentiable, through the steps, in every argument but `max_steps`.

    >>> import numpy as np, jaxfit as jf
    >>> image = np.repeat([[0, 0, 0, 255, 255, 255]], 4, axis=0)
    >>> unary = np.zeros((4, 6, 2))
    >>> unary[:, 0, 1] = unary[:, 5, 0] = 2
    >>> print(jf.mrf.dense_crf(unary, image).value[0])
    [0 0 0 1 1 1]

    Args:
        unary: Costs, `(H, W, L)`, such as minus the logarithms of a classifier's probabilities.
        image: The guide, `(H, W)` or `(H, W, C)` with any number of channels.
        gaussian_strength, gaussian_scale: The Gaussian kernel's weight and deviation in pixels.
        bilateral_strength, bilateral_scale: The same for the bilateral kernel.
        color_scale: Its deviation in the image's units; by default 13/255 of the image's range.
        compatibility: An `(L, L)` table, averaged with its transpose; by default 1 where the
            labels differ.
        max_steps: The number of steps, which is fixed at compile time.

    Returns:
        A `FieldResult` with `marginals`, whose `value` is each pixel's likeliest label.
    """
    dtype = validation.infer_float_dtype(unary, image, compatibility)
    unary, image = validation.as_floats("unary", unary, dtype), as_image("image", image, dtype)
    if unary.ndim != 3 or unary.shape[:2] != image.shape[:2] or unary.size == 0:
        raise ValueError(
            f"`unary` must have shape (H, W, L) for an `image` of {image.shape}, not {unary.shape}"
        )
    pairwise: Pairwise = Potts(np.ones((), dtype))
    if compatibility is not None:
        pairwise = Table(table := validation.as_floats("compatibility", compatibility, dtype))
        if table.shape != unary.shape[-1:] * 2:
            raise ValueError(f"`compatibility` must be {unary.shape[-1:] * 2}, not {table.shape}")
    if not validation.is_concrete(max_steps):
        raise TypeError("`max_steps` must be a Python integer, since the schedule is fixed")

    def scale(name: str, value: Any) -> Any:
        return validation.as_option(name, value, dtype, ends="()")

    def strength(name: str, value: Any) -> Any:
        return validation.as_option(name, value, dtype, low=-np.inf, ends="()")

    options = _Options(
        pairwise,
        (
            strength("gaussian_strength", gaussian_strength),
            strength("bilateral_strength", bilateral_strength),
        ),
        (scale("gaussian_scale", gaussian_scale), scale("bilateral_scale", bilateral_scale)),
        None if color_scale is None else scale("color_scale", color_scale),
        validation.as_size("max_steps", max_steps, low=0, high=_MOST_STEPS),
    )
    return _solve(unary, image, options)


class _Options(PyTreeNode):
    pairwise: Pairwise
    strengths: tuple[Array, Array]
    scales: tuple[Array, Array]
    color_scale: Array | None
    steps: int = static_field()


@compile_solver
def _solve(unary: Array, image: Array, options: _Options) -> FieldResult:
    return run_unfused_call(_checked_inference, unary, image, options)


def _checked_inference(unary: Array, image: Array, options: _Options) -> FieldResult:
    spread = compute_intensity_range(image)
    color_scale = _COLOR_SHARE * spread if options.color_scale is None else options.color_scale
    options = options.replace(color_scale=color_scale)
    costs = softened(jnp.moveaxis(unary, -1, 0))
    flags = (jnp.isfinite(x).all() for x in jax.tree.leaves((image, options)))
    finite = functools.reduce(jnp.logical_and, flags)
    resolved = (spread < MAX_FEATURE_MAGNITUDE * color_scale) & (options.scales[0] > 0)
    resolved &= max(image.shape[:2]) < MAX_FEATURE_MAGNITUDE * options.scales[1]
    status = select_status(
        (is_undefined(unary) | ~finite, Status.NONFINITE),
        (~resolved | jnp.any(is_huge(lowest(costs))), Status.INVALID),
        default=Status.CONVERGED,
    )
    ok = status == Status.CONVERGED.value
    harmless = jax.tree.map(lambda x: jnp.where(ok, x, 1), (costs, image, options))
    labels, cost, marginals = mask_failed_outputs(ok, _infer(*harmless))
    steps = jnp.asarray(options.steps, np.int32)
    return FieldResult(labels, cost, steps, status, marginals=jnp.moveaxis(marginals, 0, -1))


def _infer(unary: Array, image: Array, options: _Options) -> tuple[Array, Array, Array]:
    def normalised(apply: Filter) -> Filter:
        """The symmetric kernel, for marginals: as they sum to 1, the last comes free."""
        norm = lax.rsqrt(apply(jnp.ones_like(unary[:1])))
        if not 1 < len(unary) <= _FEW_LABELS:
            return lambda marginals: norm * apply(norm * marginals)
        whole = norm * apply(norm)

        def filtered(marginals: Array) -> Array:
            most = norm * apply(norm * marginals[:-1])
            return jnp.concatenate([most, whole - total(most)])

        return filtered

    # A pair has no first pixel, and a table that is being learnt does not stay symmetric.
    pairwise = jax.tree.map(lambda a, b: (a + b) / 2, options.pairwise, options.pairwise.reversed())
    gaussian = normalised(lambda values: apply_gaussian_blur(values, options.scales[0]))

    def mean_field(bilateral: Filter) -> tuple[Array, Array]:
        kernels = list(zip(options.strengths, (gaussian, normalised(bilateral)), strict=True))

        def step(state: tuple[Array, Array], is_last: Any) -> tuple[Any, None]:
            """The last step takes the labels for marginals, and so finds their energy."""
            beliefs = unary + state[1]
            marginals = lax.cond(is_last, _certain, probabilities, beliefs)
            near, alike = (strength * kernel(marginals) for strength, kernel in kernels)
            return (beliefs, pairwise.expected(near + alike)), None

        is_last = np.arange(options.steps + 1) == options.steps
        return lax.scan(step, (unary, jnp.zeros_like(unary)), is_last)[0]

    position = jnp.indices(image.shape[:2], image.dtype)[::-1] / options.scales[1]
    assert options.color_scale is not None
    color = (jnp.moveaxis(image, -1, 0) - jnp.min(image)) / options.color_scale
    beliefs, pull = call_with_bilateral_filter([*position, *color], mean_field)
    cost = jnp.sum(_certain(beliefs) * (unary + pull / 2))
    return cheapest(beliefs), hardened(cost), probabilities(beliefs)


def _certain(beliefs: Array) -> Array:
    return (label_range(len(beliefs), 3) == cheapest(beliefs)).astype(beliefs.dtype)

"""`search`: fit a model to an image, coarse to fine, and judge the fit."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import call_with_gradient_mask, stop_gradient_unless
from jaxfit._solver.iteration import TerminationOptions
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit.appearance import features, gauss_newton, learned, starts, synthesis
from jaxfit.appearance.examples import as_pixels
from jaxfit.appearance.model import Model, as_model
from jaxfit.appearance.octaves import Octaves
from jaxfit.appearance.stage import Leg, Stage
from jaxfit.losses import Loss, as_loss

_METHODS = ("learned", "gauss_newton")
# The default restarts for no start, a box and landmarks.
_RESTARTS = {None: 15, 2: 4, 3: 0}
# A fit must see this share of its texture: a sliver matches anything.
_LEAST_SEEN = 0.5
# A coarse level only has to bring the next within reach.
_COARSE_TOL = 0.01
_MOST_VALUES = 1 << 28


class SearchResult(Result):
    """The result of `search`. `value` is the landmarks, `(n, 2)`.

    Attributes:
        parameters: Of the combined model, in standard deviations.
        pose: (x, y, angle, scale): the landmarks' centroid, and the object's size in pixels.
        lighting: The offset and gain of the image's intensities under the fit.
        error: The share of the texture that the model leaves unexplained, which `threshold` bounds.
        path: With `scan=True`, the landmarks after each step, `(max_steps, n, 2)`.
    """

    parameters: Array
    pose: Array
    lighting: Array
    error: Array
    path: Array | None = dataclasses.field(default=None, kw_only=True)

    @property
    def landmarks(self) -> Array:
        """The same as `value`."""
        return self.value


class _Problem(PyTreeNode):
    model: Model
    image: Array
    weights: Array | None
    start: Array | None
    loss: Loss
    strength: Array
    threshold: Array | None
    schedule: TerminationOptions
    method: str = static_field()
    restarts: int = static_field()


def search(
    model: Model,
    image: ArrayLike,
    start: ArrayLike | None = None,
    *,
    method: str = "learned",
    restarts: int | None = None,
    weights: ArrayLike | None = None,
    loss: Loss | None = None,
    strength: ArrayLike | None = None,
    threshold: ArrayLike | None = None,
    max_steps: ArrayLike | None = None,
    tol: ArrayLike | None = None,
    scan: bool = False,
) -> SearchResult:
    """Find the landmarks of a model's object in an image.

    The cost is the mean of loss(‖d‖ / σ) over the model's grid, where d is the difference between
    the image's texture and the model's, and σ is its rms in training. "gauss_newton" adds
    ½ `strength` ‖b‖², for shape parameters b in standard deviations. A fit whose `error` is
    beyond those seen in training is `NO_MATCH`.

    >>> import numpy as np, jaxfit as jf
    >>> y, x = np.indices((32, 32))
    >>> blob = lambda w: np.exp(-((x - 16) / w) ** 2 - ((y - 16) / 8) ** 2)
    >>> corners = lambda w: 16 + np.array([[-w, 0], [0, -8], [w, 0], [0, 8]])
    >>> widths = np.linspace(6, 10, 5)
    >>> model = jf.appearance.train([*map(blob, widths)], [*map(corners, widths)], resolution=12)
    >>> fit = jf.appearance.search(model, blob(9), corners(8) + 1)
    >>> print(fit.ok, np.abs(fit.value - corners(9)).max() < 0.5)
    True True

    Args:
        model: From `train` or `load`.
        image: `(H, W)` or `(H, W, C)`, in any units.
        start: Landmarks `(n, 2)`, or their bounding box (x0, y0, x1, y1), or several of either
            along a first axis, of which the best fit is kept. None starts at the image's centre.
        method: "learned" takes the steps that `train` learned. "gauss_newton" takes those on the
            coarser levels, and minimises the cost on the finest.
        restarts: More starts around each one given: by default 0 for landmarks, 4 for a box and
            15 with no `start`.
        weights: `(H, W)`. Pixels of weight zero, such as padding, are not looked at.
        loss: A robust loss, for occlusion, such as `Cauchy(1.0)`. Its scale is in units of σ.
        strength: Of the shape prior of "gauss_newton"; 0.01 by default.
        threshold: The largest `error` that is `ok`; `model.threshold` by default.
        max_steps: Over all levels: by default 100 for "learned", and 300 for "gauss_newton".
        tol: The search has converged when a step would lower the cost by less than this share.
        scan: Fill `history` and `path`, and differentiate through the steps.
    """
    model, method = as_model(model), validation.as_choice("method", method, _METHODS)
    dtype = validation.infer_float_dtype(image, start)
    array = validation.as_array("image", image)
    weights = validation.as_weights(weights, dtype, [array.shape[:2]])
    pixels = as_pixels("image", array, dtype, weights)
    channels = len(model.combined.mean)
    if model.features == "colour" and pixels.shape[-1] != channels:
        raise ValueError(f"`image` must have the model's {channels} channels, not {array.shape}")
    if model.features != "colour" and pixels.shape[-1] > 4:
        raise ValueError(
            f"`image` has shape {array.shape}, with {pixels.shape[-1]} channels. It must be one "
            "image, with its channels last: use `jf.batch` for several"
        )
    start = starts.as_starts(start, model.shape.mean.shape[1], dtype)
    if restarts is None:
        restarts = _RESTARTS[None if start is None else start.ndim]
    restarts = validation.as_size("restarts", restarts, low=0)
    if method == "learned" and strength is not None:
        raise ValueError(
            '`strength` is for method="gauss_newton": "learned" has its prior built in'
        )
    eps = float(np.finfo(dtype).eps)
    defaults = (100, 2e-3) if method == "learned" else (300, eps**0.4)
    schedule = TerminationOptions.from_options(max_steps, tol, scan, dtype, defaults=defaults)
    if schedule.scan_length == 0:
        raise ValueError("`max_steps` must be at least 1 with `scan=True`")
    _check_size(model, (1 if start is None else len(start)) * (restarts + 1), method, schedule)
    strength = validation.as_option(
        "strength", 0.01 if strength is None else strength, dtype, ends="[)"
    )
    if threshold is not None:
        threshold = validation.as_option("threshold", threshold, dtype)
    options: Any = as_loss(loss, dtype), strength, threshold, schedule, method, restarts
    return _search(_Problem(model, pixels, weights, start, *options))


def _check_size(model: Model, count: int, method: str, schedule: TerminationOptions) -> None:
    level = model.levels[-1]
    columns = len(level.update) + len(level.modes) if method == "gauss_newton" else 4
    values = count * (columns * level.mean.size + (schedule.scan_length or 0) * len(level.update))
    if values > _MOST_VALUES:
        raise ValueError(
            f"{count:,} starts would hold {values:,} values at once, and the limit is "
            f"{_MOST_VALUES:,}: lower `restarts` or a scan's `max_steps`, or use `jf.batch`"
        )


class _Scene(NamedTuple):
    """The inputs, made safe to compute with. `status` says if they were not."""

    octaves: Octaves
    starts: Array
    status: Array


@compile_solver
def _search(problem: _Problem) -> SearchResult:
    problem = problem.replace(model=problem.model.astype(problem.image.dtype))
    model, scene = problem.model, _scene(problem)

    def course(start: Array) -> Leg:
        return _course(problem, scene.octaves, start)

    if len(scene.starts) == 1:
        leg = course(scene.starts[0])
    else:
        legs = jax.vmap(fuse_kernel(course))(scene.starts)
        usable = has_gradient(legs.status) | (legs.status == Status.NO_MATCH.value)
        ranks = jnp.where(usable, legs.cost, np.finfo(legs.cost.dtype).max)
        best = jnp.argmin(jnp.where(legs.status == Status.NONFINITE.value, np.inf, ranks))
        chosen = lax.iota(np.int32, len(ranks)) == best
        leg = jax.tree.map(lambda x: jnp.where(chosen, x.T, 0).sum(-1, x.dtype).T, legs)

    threshold = model.threshold if problem.threshold is None else problem.threshold
    status = select_status(
        (scene.status != Status.CONVERGED.value, scene.status),
        (~has_gradient(leg.status), leg.status),
        ((leg.status != Status.MAX_STEPS.value) & ~(leg.error <= threshold), Status.NO_MATCH),
        default=leg.status,
    )
    fields = call_with_gradient_mask(
        has_gradient(status), _describe, (model, scene.octaves, leg._replace(trail=None))
    )
    found = has_gradient(status) | (status == Status.NO_MATCH.value)
    value, cost, *rest = mask_failed_outputs(found, fields)
    history = path = None
    if leg.trail is not None:
        trail = mask_failed_outputs(found, lax.stop_gradient(leg.trail))
        history, path = trail[:, 0], jax.vmap(model.shape.rows)(trail[:, 1:])
    return SearchResult(value, cost, leg.steps, status, *rest, history=history, path=path)


def _scene(problem: _Problem) -> _Scene:
    image, weights, start = problem.image, problem.weights, problem.start
    invalid = (problem.strength < 0) | ~(problem.loss.scale > 0)
    finite = jnp.isfinite(problem.strength)
    if weights is not None:
        weights = weights.astype(image.dtype)
        invalid |= jnp.any(weights < 0)
        finite &= jnp.all(jnp.isfinite(weights))
        weights = jnp.where(jnp.isfinite(weights) & (weights > 0), weights, 0)
        weights *= safe_reciprocal(jnp.max(weights))
        image = jnp.where(weights[..., None] > 0, image, 0)
    finite &= jnp.all(jnp.isfinite(image))
    planes = jnp.stack(features.planes(stop_gradient_unless(finite, image), problem.model.features))
    if start is not None:
        whole = jnp.all(jnp.isfinite(start), range(1, start.ndim), keepdims=True)
        start = stop_gradient_unless(whole, start)
        if start.ndim == 2:
            invalid |= jnp.any(start[:, 2:] <= start[:, :2])
    placements = starts.placements(problem.model, start, problem.restarts, image.shape, weights)
    status = select_status(
        (invalid, Status.INVALID), (~finite, Status.NONFINITE), default=Status.CONVERGED
    )
    return _Scene(Octaves.of(planes, weights), placements, status)


def _course(problem: _Problem, octaves: Octaves, start: Array) -> Leg:
    """Search from one start, through all levels."""
    model, schedule = problem.model, problem.schedule
    placement, steps, trail = start, jnp.zeros((), np.int32), None
    for level in model.levels:
        window = octaves.window(level.frame, placement)
        stage = Stage(level, octaves, window, problem.loss, model.features)
        left = schedule.replace(max_steps=schedule.max_steps - steps)
        if level is not model.levels[-1]:
            leg = learned.descend(stage, placement, left.replace(tol=0 * left.tol + _COARSE_TOL))
        elif problem.method == "learned":
            leg = learned.descend(stage, placement, left)
        else:
            leg = gauss_newton.descend(stage, placement, problem.strength, left)
        trail = leg.trail if trail is None else _after(trail, leg.trail, steps)
        placement, steps = leg.placement, steps + leg.steps

    visible = level.frame.share(octaves.window(level.frame, placement).weights)
    status = select_status(
        (~jnp.all(jnp.isfinite(start)), Status.NONFINITE),
        (~jnp.isfinite(leg.cost) | (visible < _LEAST_SEEN), Status.DEGENERATE),
        default=leg.status,
    )
    return leg._replace(steps=steps, status=status, trail=trail)


def _after(first: Array, second: Any, steps: Array) -> Array:
    """The first `steps` rows of one trail, followed by another."""
    index = lax.iota(np.int32, len(first))
    later = second[jnp.maximum(index - steps, 0)]
    return jnp.where((index < steps)[:, None], first, later)


def _describe(given: tuple[Model, Octaves, Leg]) -> tuple[Array, ...]:
    model, octaves, leg = given
    parameters, lighting = synthesis.describe(model, octaves, leg.placement)
    pose = starts.pose_of(leg.placement)
    return model.shape.rows(leg.placement), leg.cost, parameters, pose, lighting, leg.error

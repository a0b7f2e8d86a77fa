"""`grabcut` (Rother, Kolmogorov and Blake, 2004): colour models and a cut, refined in turn."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit import mrf
from jaxfit._backend.batch_schedule import map_batch
from jaxfit._backend.control_flow import run_while_loop
from jaxfit._backend.indexing import take_clipped
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._image.validation import as_image
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import mask_failed_outputs, select_status
from jaxfit._solver.sampling import (
    derive_seed,
    draw_low_discrepancy_indices,
    order_valid_rows_first,
)
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.mixture.gaussian import Gaussians, normal_model
from jaxfit.mixture.model import Parameters, em_round
from jaxfit.mixture.normal import NormalModel, Normals
from jaxfit.mixture.normal_starts import Starts
from jaxfit.mixture.solver import batched_like, check_size, first_parameters
from jaxfit.mixture.table import Table
from jaxfit.segmentation.pixels import LEVEL, Normalised, contrast_weights, grid_points, in_units

UNKNOWN, OBJECT, BACKGROUND = range(3)
_DEFAULTS = 50, 5e-3
# A colour model is fitted to a sample of its pixels: a quarter as many as the image has, within
# these limits.
_FEWEST, _MOST = 1024, 8192
_ROUNDS = 10  # of EM, in a step


class GrabCutResult(Result):
    """`value` is 1 on the object and 0 elsewhere, and `cost` its energy.

    Attributes:
        foreground, background: The two colour models, as `Gaussians` in the image's units.
    """

    foreground: Gaussians
    background: Gaussians


def grabcut(
    key: Array,
    image: Any,
    *,
    box: Any = None,
    trimap: Any = None,
    components: int = 5,
    strength: float = 50.0,
    connectivity: int = 8,
    max_steps: int | None = None,
    tol: float | None = None,
) -> GrabCutResult:
    """Minimise Σ -log p(colour | side) + strength · Σ contrast · [sides differ].

    The first sum is over pixels, with a Gaussian mixture for each side, and the second over pairs
    of neighbours. If no object is left, or no background, the status is `NO_MATCH`.

    >>> import jax, numpy as np, jaxfit as jf
    >>> image = np.zeros((6, 6), np.uint8)
    >>> image[2:4, 2:4] = 255
    >>> cut = jf.segmentation.grabcut(jax.random.key(0), image, box=(1, 1, 5, 5), components=1)
    >>> print(cut.ok, np.argwhere(cut.value).tolist())
    True [[2, 2], [2, 3], [3, 2], [3, 3]]

    Args:
        image: `(H, W)` or `(H, W, C)`, in any units.
        box: `(x0, y0, x1, y1)`, end exclusive. What is outside is background; if no pixel is
            outside it or marked as background, the image's rim is.
        trimap: `(H, W)` strokes: 0 unknown, 1 object, 2 background. They overrule `box`.
        components: Of each mixture, a Python integer.
        strength: What a border costs for each pair of neighbours of the same colour, in nats.
        connectivity: 4 or 8.
        max_steps: The limit on cuts, 50 by default.
        tol: Stop when a cut changes no more than this share of the object, 0.005 by default.
    """
    dtype = validation.infer_float_dtype(image)
    image = as_image("image", image, dtype)
    if box is None and trimap is None:
        raise ValueError("give a `box` around the object, or strokes as a `trimap`, or both")
    if connectivity not in (4, 8):
        raise ValueError(f"`connectivity` must be 4 or 8, not {connectivity!r}")
    options = _Options(
        validation.as_option("strength", strength, dtype, ends="[)"),
        TerminationOptions.from_options(max_steps, tol, False, dtype, defaults=_DEFAULTS),
        validation.as_size("components", components),
        int(connectivity),
    )
    shape = image.shape[:2]
    scores = shape[0] * shape[1] * options.count
    check_size("Pixels × components", scores, "Ask for fewer `components`.")
    # Both hints are always passed, so that either of them runs the same program.
    whole = np.array([0, 0, shape[1], shape[0]], dtype)
    hints = _Hints(
        whole if box is None else _as_box(box, shape, dtype),
        np.bool_(box is not None),
        np.zeros(shape, np.int32) if trimap is None else _as_trimap(trimap, shape),
    )
    return _solve(validation.as_key(key), image, hints, options)


def _as_box(box: Any, shape: tuple[int, ...], dtype: np.dtype) -> Any:
    corners = validation.as_floats("box", box, dtype)
    if corners.shape != (4,):
        raise ValueError(f"`box` must be (x0, y0, x1, y1), not of shape {corners.shape}")
    if validation.is_concrete(corners):
        start, end = np.ceil(np.asarray(corners)).reshape(2, 2)
        if not (np.maximum(start, 0) < np.minimum(end, shape[::-1])).all():
            raise ValueError(
                f"`box` must be (x0, y0, x1, y1), not (x, y, width, height), and hold a pixel of "
                f"this image, {shape[1]} wide and {shape[0]} high; it is {corners}"
            )
    return corners


def _as_trimap(trimap: Any, shape: tuple[int, ...]) -> Any:
    marks = validation.as_array("trimap", trimap)
    if marks.shape != shape:
        raise ValueError(f"`trimap` must have the image's shape {shape}, not {marks.shape}")
    if validation.is_concrete(marks) and not np.isin(marks, (UNKNOWN, OBJECT, BACKGROUND)).all():
        raise ValueError("`trimap` must hold only 0 (unknown), 1 (object) and 2 (background)")
    return marks.astype(np.int32)


class _Options(PyTreeNode):
    strength: Array
    schedule: TerminationOptions
    count: int = static_field()
    connectivity: int = static_field()


class _Hints(NamedTuple):
    box: Any
    boxed: Any
    trimap: Any

    def marks(self) -> tuple[Array, Array]:
        """The certain pixels, and those that first train each model: `(2, H, W)`, object last."""
        (x, y), (x0, y0, x1, y1) = grid_points(self.trimap.shape, self.box.dtype), self.box
        inside = (x >= x0) & (x < x1) & (y >= y0) & (y < y1)
        front = self.trimap == OBJECT
        back = (self.trimap == BACKGROUND) | (~inside & ~front)
        height, width = self.trimap.shape
        # With nothing known to be background, the best guess is the image's rim.
        rim = (x == 0) | (y == 0) | (x == width - 1) | (y == height - 1)
        first_back = jnp.where(jnp.any(back), back, rim & ~front)
        first_front = jnp.where(jnp.any(front) & ~self.boxed, front, ~first_back)
        # Under a box the rim is held too, or calling everything object would save the whole border.
        back = jnp.where(self.boxed, first_back, back)
        return jnp.stack([back, front]), jnp.stack([first_back, first_front])


class _State(NamedTuple):
    sides: Array
    mixtures: Parameters  # of both sides
    cost: Array
    steps: Array  # -1 before the first guess
    status: Array


@compile_solver
def _solve(key: Array, image: Array, hints: _Hints, options: _Options) -> GrabCutResult:
    image, hints, options = lax.stop_gradient((image, hints, options))
    planes, low, span, status = Normalised.of(image, options.strength, options.schedule.tol)
    hints, planes = match_batch_sharding(status, hints), batched_like(key, planes)
    certain, sides = hints.marks()
    status = select_status(
        (status != RUNNING, status),
        (jnp.any((hints.trimap < UNKNOWN) | (hints.trimap > BACKGROUND)), Status.INVALID),
        (~jnp.all(jnp.any(sides, (1, 2))), Status.DEGENERATE),
        default=RUNNING,
    )
    seed, count = derive_seed(key), options.count
    colours, weights = jnp.moveaxis(planes, 0, -1), contrast_weights(planes, options.connectivity)
    # More than all of a pixel's edges cost, so that it decides the pixel's side.
    decisive = 8 * options.strength + 1

    def refit(side: Array, old: Parameters, first: Array) -> tuple[Parameters, Gaussians]:
        table, model = _colour_model(seed, colours, side, count)

        def seeded() -> Parameters:
            start = Starts(table, model).k_means_plus_plus(count, seed, jnp.int32(0))
            return first_parameters(model, start, count)

        def round_of_em(carry: tuple[Array, Parameters]) -> tuple[Array, Parameters]:
            return carry[0] + 1, em_round(model, carry[1], 0 * span, False).parameters

        start = jnp.int32(0), lax.cond(first, seeded, lambda: old)
        fitted = run_while_loop(lambda carry: carry[0] < _ROUNDS, round_of_em, start)[1]
        return fitted, model.publish(fitted.components, weights=fitted.weights)[0]

    def step(state: _State) -> _State:
        fresh = state.steps <= 0
        mixtures, values = map_batch(
            functools.partial(refit, first=fresh), state.sides, state.mixtures
        )
        back, front = map_batch(lambda mixture: -mixture.log_prob(colours), values)
        state = state._replace(mixtures=mixtures, steps=state.steps + 1)

        def guess() -> _State:
            return state._replace(sides=_first_guess(seed, state.sides, certain, back))

        return lax.cond(state.steps == 0, guess, lambda: divide(state, back, front))

    def divide(state: _State, back: Array, front: Array) -> _State:
        excess = jnp.clip(front - back, -decisive, decisive)
        excess = jnp.where(certain[0], decisive, jnp.where(certain[1], -decisive, excess))
        unary = jnp.stack([jnp.zeros_like(excess), excess], -1)
        field = mrf.Grid(
            unary,
            mrf.Potts(options.strength),
            edge_weights=weights,
            connectivity=options.connectivity,
        )
        cut = mrf.graph_cut(field)
        chosen = cut.value == 1
        cost = cut.cost + jnp.sum(jnp.where(chosen, front - excess, back))
        size, changed = jnp.sum(chosen), jnp.sum(chosen != state.sides[1])
        status = select_status(
            (~cut.ok, cut.status),
            ((size == 0) | (size == chosen.size), Status.NO_MATCH),
            ((state.steps > 1) & (changed <= options.schedule.tol * size), Status.CONVERGED),
            default=RUNNING,
        )
        return state._replace(sides=jnp.stack([~chosen, chosen]), cost=cost, status=status)

    width = len(planes)
    shapes = (2, count), (2, count, width), (2, count, width, width)
    shares, *normals = (jnp.full(shape, np.nan, planes.dtype) for shape in shapes)
    blank = Parameters(shares, Normals(*normals))
    first = _State(sides, blank, jnp.full_like(span, np.nan), jnp.int32(-1), status)
    state, trip = run_iterations(step, first, options.schedule, warmup_step_count=1)

    def published(side: int) -> Gaussians:
        shares, normals = jax.tree.map(lambda x: x[side], state.mixtures)
        return in_units(Gaussians(shares, normals.means, normals.covariances), low, span)

    cost = state.cost + planes.size * jnp.log(span)
    found = state.sides[1].astype(np.int32), cost, published(1), published(0)
    labels, cost, *mixtures = mask_failed_outputs(status == RUNNING, found)
    return GrabCutResult(labels, cost, trip.steps, state.status, *mixtures)


def _some(seed: Array, rows: Array, live: Array, size: int) -> Array:
    """`size` of the rows that are `live`, spread evenly over them."""
    order, count = order_valid_rows_first(live.ravel())
    return take_clipped(
        rows, take_clipped(order, draw_low_discrepancy_indices(seed, size, count)), 0
    )


def _colour_model(
    seed: Array, colours: Array, side: Array, count: int
) -> tuple[Table, NormalModel]:
    """The pixels of one `side`, or a sample of them, ready for EM."""
    rows = colours.reshape(-1, colours.shape[-1])
    if len(rows) > _FEWEST:
        table = Table.of(_some(seed, rows, side, min(max(len(rows) // 4, _FEWEST), _MOST)), None)
    else:
        table = Table.of(rows, side.ravel().astype(np.int32))
    unit = jnp.ones_like(table.low)
    return table, normal_model(table, unit, count, "full", jnp.full((), LEVEL**2, unit.dtype), None)


def _first_guess(seed: Array, sides: Array, certain: Array, surprise: Array) -> Array:
    """The third of a box that is least like the background starts as the object, and the third
    most like it as background (Lempitsky and others, 2009).

    Trained on the whole box, the object's model learns any background that is only seen inside.
    """
    doubtful = sides[1] & ~certain[1]
    ordered = jnp.sort(_some(seed, surprise.ravel(), doubtful, _FEWEST))
    low, high = ordered[len(ordered) // 3], ordered[2 * len(ordered) // 3]
    front = certain[1] | (doubtful & (surprise >= high))
    return jnp.stack([sides[0] | (doubtful & (surprise < low)), front])

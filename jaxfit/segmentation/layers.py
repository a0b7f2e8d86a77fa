"""`motion_layers`: affine motions, and the pixels that each owns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit import mrf
from jaxfit._backend.control_flow import run_conditional, run_while_loop
from jaxfit._backend.indexing import take_clipped
from jaxfit._backend.matmul import multiply_matrices
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._image.pyramid import downsample_image, upsample_image
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import solve_with_implicit_jvp
from jaxfit._solver.iteration import RUNNING, TerminationOptions, run_iterations
from jaxfit._solver.result_builder import mask_failed_outputs, select_status
from jaxfit._solver.sampling import derive_seed
from jaxfit._tracing.sharding import replicate_on_mesh
from jaxfit.losses import Cauchy
from jaxfit.mixture.solver import batched_like, check_size
from jaxfit.segmentation import motions as affine
from jaxfit.segmentation.motions import Frame
from jaxfit.segmentation.pixels import LEVEL, Normalised, contrast_weights
from jaxfit.variational.flow import rough_flow

_DEFAULTS = 30, 0.02
# Gauss-Newton steps: on the flow, for a later frame's first labels, and on brightness, for each.
_FOLLOWS, _REFITS = 4, 4
_REACH = 2.0
# Frames with a shorter side of this many pixels get their first flow at half the size.
_LARGE = 512
# In nats: the most that a pixel costs, as when it is hidden, and what leaving the frame does.
_HIDDEN, _UNSEEN = 3.0, 1.0
# The share of the border's cost that the strongest edge keeps.
_EDGE_FLOOR = 0.3


class LayersResult(Result):
    """`value` holds the layer of each pixel of the first frame. Layer 0 is the largest there.

    Attributes:
        labels: The same for every frame, `(T, H, W)`.
        motions: `(K, T, 3, 3)`: homogeneous matrices from the first frame to each frame.
        flow: `(H, W, 2)`, from the first frame to the second, each pixel moving with its layer.
    """

    labels: Array
    motions: Array
    flow: Array


def motion_layers(
    key: Array,
    frames: Any,
    *,
    layers: int,
    strength: float = 2.0,
    max_steps: int | None = None,
    tol: float | None = None,
) -> LayersResult:
    """Minimise Σ ρ(change in brightness along a pixel's layer) + strength · Σ contrast · [k ≠ k'].

    ρ is a capped Cauchy loss, at the scale of the noise and the local gradient. A pixel is compared
    with the next frame and with the one before, and pays the less. The second sum is over pairs of
    neighbours. Motions start from a coarse-to-fine optical flow, and are then refitted in turn with
    the labels, one frame after another.

    >>> import jax, numpy as np, jaxfit as jf
    >>> y, x = np.indices((16, 20))
    >>> frames = [np.sin(0.9 * (x - np.where(y < 10, t, -t))) + np.cos(0.8 * y) for t in (0, 0.5)]
    >>> fit = jf.segmentation.motion_layers(jax.random.key(0), frames, layers=2)
    >>> print(fit.value[[2, 13], 9], fit.flow[[2, 13], 9, 0].round(1))
    [0 1] [ 0.5 -0.5]

    Args:
        frames: `(T, H, W)` or `(T, H, W, C)` with T ≥ 2, in any units.
        layers: K, a Python integer. If the first frame has no pixels for one of them, or too little
            texture to fix its motion, the status is `DEGENERATE`.
        strength: What a border between layers costs for each pixel of its length, in nats.
        max_steps: The limit on labellings of a frame, 30 by default. `steps` is the most taken.
        tol: A frame is done when its motions change by less than this, as the root mean square
            over each layer's pixels: 0.02 pixels by default.
    """
    dtype = validation.infer_float_dtype(frames)
    frames, count = as_frames(frames, dtype), validation.as_size("layers", layers)
    check_size("Pixels × layers", 8 * frames[0].size * count, "Shrink the frames.")
    options = _Options(
        validation.as_option("strength", strength, dtype, ends="[)"),
        TerminationOptions.from_options(max_steps, tol, False, dtype, defaults=_DEFAULTS),
        count,
    )
    return _solve(validation.as_key(key), frames, options)


def as_frames(frames: Any, dtype: np.dtype) -> Any:
    """`frames` as floats of shape `(T, H, W, C)`."""
    array = validation.as_floats("frames", frames, dtype)
    if array.ndim not in (3, 4) or array.size == 0 or len(array) < 2:
        raise ValueError(
            f"`frames` must have shape (T, H, W) or (T, H, W, C) with T ≥ 2, not {array.shape}"
        )
    return array if array.ndim == 4 else array[..., None]


class _Options(PyTreeNode):
    strength: Array
    schedule: TerminationOptions
    count: int = static_field()


class _State(NamedTuple):
    """Of one frame."""

    motions: Array  # to the next frame
    labels: Array
    noise: Array  # a variance
    loose: Array  # which motions the pixels do not determine
    cost: Array
    steps: Array
    status: Array


class _Report(NamedTuple):
    status: Array
    frames: _State  # stacked


@compile_solver
def _solve(key: Array, frames: Array, options: _Options) -> LayersResult:
    planes, _, _, status = Normalised.of(frames, options.strength, options.schedule.tol)
    problem = batched_like(key, planes), derive_seed(key), status, options
    steps, report = solve_with_implicit_jvp(_run, _condition, problem, tangent_solver=_solve_each)
    labels, shape = report.frames.labels, planes.shape[2:]

    def chain(so_far: Array, step: Array) -> tuple[Array, Array]:
        so_far = multiply_matrices(jax.vmap(lambda one: affine.as_matrix(one, shape))(step), so_far)
        return so_far, so_far

    still = replicate_on_mesh(jnp.tile(jnp.eye(3, dtype=planes.dtype), (options.count, 1, 1)))
    motions = jnp.concatenate([still[None], lax.scan(chain, still, steps)[1]]).swapaxes(0, 1)
    flow = jnp.moveaxis(affine.layered_flow(steps[0], labels[0]), 0, -1)
    found = labels[0], jnp.sum(report.frames.cost), labels, motions, flow
    value, cost, *fields = mask_failed_outputs(status == RUNNING, found)
    return LayersResult(value, cost, jnp.max(report.frames.steps), report.status, *fields)


def _run(problem: tuple[Array, Array, Array, _Options]) -> tuple[Array, _Report]:
    planes, seed, status, options = problem
    last, shape, count = len(planes) - 1, planes.shape[2:], options.count

    def flow_between(pair: tuple[Array, Array]) -> Array:
        if min(shape) < _LARGE:
            return rough_flow(jnp.stack(pair))
        return 2 * upsample_image(rough_flow(downsample_image(jnp.stack(pair))), shape)

    flows = lax.map(flow_between, (planes[:-1], planes[1:]))

    def next_frame(before: _State, t: Array) -> tuple[_State, _State]:
        # The neighbours, before and after; at the ends of the sequence one is never used.
        others = take_clipped(planes, jnp.stack([t - 1, t + 1]).clip(0, last), 0)
        start = before._replace(steps=0 * t, status=status)
        flow = flows[jnp.minimum(t, last - 1)]
        state = _fit_frame(planes[t], others, flow, (t > 0, t < last), start, options)
        return state, state

    zero = jnp.zeros((), planes.dtype)
    first = _State(
        affine.cluster_flow(seed, flows[0], planes[:2], count),
        jnp.zeros(shape, np.int32),
        zero + (2 * LEVEL) ** 2,
        jnp.zeros(count, bool),
        zero,
        jnp.zeros((), np.int32),
        status,
    )
    states = lax.scan(next_frame, replicate_on_mesh(first), lax.iota(np.int32, last + 1))[1]
    sizes = jnp.sum(states.labels[0].ravel() == lax.iota(np.int32, count)[:, None], 1)
    order = jnp.argsort(-sizes).astype(np.int32)
    states = states._replace(labels=jnp.argsort(order).astype(np.int32)[states.labels])
    status = select_status(
        (status != RUNNING, status),
        (jnp.any(states.loose[0]), Status.DEGENERATE),
        default=jnp.max(states.status),
    )
    return states.motions[:-1, order], _Report(status, states)


def _fit_frame(
    image: Array,
    others: Array,
    flow: Array,
    has: tuple[Array, Array],
    start: _State,
    options: _Options,
) -> _State:
    """Label one frame and fit its motions. `start` has the motions that led to it."""
    frame, shape, count = Frame.of(image), image.shape[1:], options.count
    edges = tuple(_EDGE_FLOOR + (1 - _EDGE_FLOOR) * w for w in contrast_weights(image))
    matrices = jax.vmap(lambda motion: affine.as_matrix(motion, shape))
    back = jax.vmap(affine.invert)(matrices(start.motions))

    def costs(state: _State) -> Array:
        """`(K, H, W)`. A later frame is first labelled by where its pixels came from alone."""
        used = jnp.stack([has[0], has[1] & (~has[0] | (state.steps > 0))])

        def of_one(pair: tuple[Array, Array]) -> Array:
            side, matrix = pair

            def compare() -> Array:
                _, squares, inside = frame.change(others[side], affine.flow_of(matrix, shape))
                cost = 2 * Cauchy().profile(squares / frame.variance(state.noise))
                return jnp.where(inside, jnp.minimum(cost, _HIDDEN), np.inf)

            return run_conditional(used[side], compare, jnp.full(shape, np.inf, image.dtype))

        sides = np.repeat(np.arange(2, dtype=np.int32), count)
        each = lax.map(of_one, (sides, jnp.concatenate([back, matrices(state.motions)])))
        least = jnp.minimum(each[:count], each[count:])
        return jnp.where(least < np.inf, least, _UNSEEN)

    def refit(carry: tuple[Array, _State]) -> tuple[Array, _State]:
        """Steps below zero follow the optical flow, with a narrowing loss; the rest, brightness."""
        k, state = carry
        own = affine.layered_flow(state.motions, state.labels)

        def by_flow() -> tuple[Array, Array]:
            constraints = affine.agreement(own, flow, 3 ** (-1 - k).astype(own.dtype))
            return constraints.normal_equations(state.labels, count), state.noise

        def by_brightness() -> tuple[Array, Array]:
            constraints, noise = affine.brightness_constancy(frame, others[1], own)
            return constraints.normal_equations(state.labels, count), noise

        grams, noise = lax.cond(k < 0, by_flow, by_brightness)
        change, loose = affine.gauss_newton(grams)
        # Brightness is linear over about a pixel. A layer of hidden pixels would run away.
        length = jnp.sum(jnp.abs(change), (1, 2), keepdims=True)
        change /= jnp.where(k < 0, 1, jnp.maximum(length / _REACH, 1))
        return k + 1, state._replace(motions=state.motions + change, noise=noise, loose=loose)

    def relabel(unary: Array, labels: Array) -> tuple[Array, Array]:
        if count == 1:
            return labels, jnp.sum(unary)
        field = mrf.Grid(
            jnp.moveaxis(unary, 0, -1), mrf.Potts(options.strength), edge_weights=edges
        )
        labelling = mrf.alpha_expansion(field, start=labels, max_steps=1)
        return jnp.maximum(labelling.value, 0), labelling.cost

    def step(state: _State) -> _State:
        labels, cost = relabel(costs(state), state.labels)
        labelled = state._replace(labels=labels, cost=cost, steps=state.steps + 1)

        first = jnp.where(has[0] & (state.steps == 0), -_FOLLOWS, 0).astype(np.int32)
        moved = run_while_loop(
            lambda carry: has[1] & (carry[0] < _REFITS), refit, (first, labelled)
        )[1]
        squares = jnp.sum(jnp.square(affine.layered_flow(moved.motions - state.motions, labels)), 0)
        excess = jnp.where(
            labels == lax.iota(np.int32, count)[:, None, None], squares - options.schedule.tol**2, 0
        )
        settled = jnp.all(jnp.sum(excess, (1, 2)) <= 0) & (state.steps > 0)
        status = select_status(
            (~jnp.isfinite(cost), Status.DEGENERATE),
            (settled, Status.CONVERGED),
            default=RUNNING,
        )
        return moved._replace(status=status)

    return run_iterations(step, start, options.schedule)[0]


def _condition(steps: Array, problem: tuple[Any, ...], report: _Report) -> Array:
    """With the labels held, no Gauss-Newton step is left."""

    def pull(pair: tuple[Array, ...]) -> Array:
        image, other, motions, labels = pair
        flow = affine.layered_flow(motions, labels)
        constraints, _ = affine.brightness_constancy(Frame.of(image), other, flow)
        return constraints.normal_equations(labels, len(motions))[:, :6, 6]

    planes, frames = problem[0], report.frames
    pairs = planes[:-1], planes[1:], steps, frames.labels[:-1]
    return lax.map(jax.checkpoint(pull), pairs).reshape(steps.shape)


def _solve_each(slope: Any, right: Array) -> Array:
    """Layers and frames barely affect each other, so six probes give all the 6 × 6 matrices."""
    eye = jnp.eye(6, dtype=right.dtype)
    probe = lambda row: slope(jnp.broadcast_to(row.reshape(2, 3), right.shape))  # noqa: E731
    matrices = jnp.moveaxis(lax.map(probe, eye).reshape(6, -1, 6), 0, -1)
    # A layer that has left the frame has no equations.
    matrices += eye * jnp.all(matrices == 0, -1, keepdims=True)
    return jnp.linalg.solve(matrices, right.reshape(-1, 6, 1)).reshape(right.shape)

"""Affine motions of layers, fitted to a flow or to brightness.

A motion is `(2, 3)`: the displacement of a pixel is its product with (1, x, y), in coordinates that
run from about -1 to 1 across the frame.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.batch_schedule import map_batch
from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.indexing import take_clipped
from jaxfit._backend.matmul import multiply_matrices
from jaxfit._image.filters import compute_central_derivative, compute_gradient
from jaxfit._image.resampling import is_inside_frame, warp_image
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.sampling import draw_low_discrepancy_indices, fold_in_seed
from jaxfit.losses import Cauchy, GemanMcClure
from jaxfit.mixture.blocks import combine
from jaxfit.mixture.seeding import Search, greedy
from jaxfit.segmentation.pixels import LEVEL, grid_points

# A misfit this large, in pixels, is ordinary: for a flow, and for brightness along its gradient.
_FLOW_ERROR, _WARP_ERROR = 0.1, 0.2
_SAMPLE, _TRIALS, _RESTARTS, _POLISHES = 4096, 24, 12, 6
# The deviation of the window to which a trial motion is fitted, as a share of half the frame.
_WINDOW = 0.06
# A flow that changes by this much from pixel to pixel is more likely a border than a zoom.
_STRAIN = 0.25


def _normalising(shape: tuple[int, ...]) -> np.ndarray:
    """The matrix from (x, y, 1) to (1, x, y) in the motions' coordinates."""
    (height, width), half = shape, max(shape) / 2
    return np.array([[0, 0, half], [1, 0, (1 - width) / 2], [0, 1, (1 - height) / 2]]) / half


def basis(shape: tuple[int, ...], dtype: np.dtype) -> list[Array]:
    """x and y in those coordinates, at each pixel."""
    rows = _normalising(shape)[1:].astype(dtype)
    return [rows[k, k] * x + rows[k, 2] for k, x in enumerate(grid_points(shape, dtype))]


def as_matrix(motion: Array, shape: tuple[int, ...]) -> Array:
    """The homogeneous matrix that takes a pixel to where it moves."""
    shift = multiply_matrices(motion, jnp.asarray(_normalising(shape), motion.dtype))
    return jnp.eye(3, dtype=motion.dtype) + jnp.pad(shift, [(0, 1), (0, 0)])


def invert(matrix: Array) -> Array:
    """The inverse of an affine matrix."""
    (a, b, x), (c, d, y) = matrix[:2]
    top = jnp.stack([d, -b, b * y - d * x, -c, a, c * x - a * y]).reshape(2, 3) / (a * d - b * c)
    return jnp.concatenate([top, matrix[2:]])


def moved(matrix: Array, x: Array, y: Array) -> list[Array]:
    """Where an affine matrix takes the points (x, y)."""
    return [row[0] * x + row[1] * y + row[2] for row in matrix[:2]]


def flow_of(matrix: Array, shape: tuple[int, ...]) -> Array:
    """`(2, H, W)`."""
    shift = matrix - jnp.eye(3, dtype=matrix.dtype)
    return jnp.stack(moved(shift, *grid_points(shape, matrix.dtype)))


def layered_flow(motions: Array, labels: Array) -> Array:
    """`(2, H, W)`: each pixel moves with its own layer."""
    x, y = basis(labels.shape, motions.dtype)
    flows = (
        m[:, 0, None, None] + m[:, 1, None, None] * x + m[:, 2, None, None] * y for m in motions
    )
    return materialize_result(
        lambda: combine(jnp.add, [jnp.where(labels == k, f, 0) for k, f in enumerate(flows)])
    )


class Frame(NamedTuple):
    """`(C, H, W)` each."""

    image: Array
    across: Array
    down: Array

    @classmethod
    def of(cls, image: Array) -> "Frame":
        return cls(
            image,
            *materialize_result(
                lambda: (
                    compute_central_derivative(image, -1),
                    compute_central_derivative(image, -2),
                )
            ),
        )

    @property
    def steepness(self) -> Array:
        return combine(jnp.add, self.across**2 + self.down**2) / len(self.image)

    def variance(self, noise: Array) -> Array:
        """Of the change in brightness along the right motion."""
        return noise + _WARP_ERROR**2 * self.steepness

    def change(self, other: Array, flow: Array) -> tuple[Array, Array, Array]:
        """In brightness along `flow`; its mean square; and whether the pixel stays in view."""
        change = warp_image(other, flow, cubic=True) - self.image
        return change, combine(jnp.add, change**2) / len(change), is_inside_frame(flow)


class Constraints(NamedTuple):
    """Misfits `(C, H, W)` with their slopes in the flow, and a weight for each pixel."""

    across: Array
    down: Array
    misfit: Array
    weights: Array

    def normal_equations(self, labels: Array, count: int) -> Array:
        """[J | r]ᵀ W [J | r] of each layer."""
        x, y = basis(labels.shape, self.misfit.dtype)
        parts = [slope * term for slope in (self.across, self.down) for term in (1, x, y)]
        columns = jnp.stack([*parts, -self.misfit]).reshape(7, -1)

        def of_layer(layer: Array) -> Array:
            own = jnp.broadcast_to(jnp.where(labels == layer, self.weights, 0), self.misfit.shape)
            return (columns * own.ravel()) @ columns.T

        return lax.map(of_layer, lax.iota(np.int32, count))


def _solve(matrices: Array, right: Array) -> tuple[Array, Array]:
    """Positive definite systems, and the least pivot of each. A library call compiles fastest."""
    roots = jnp.linalg.cholesky(matrices)
    weakest = jnp.min(jnp.diagonal(roots, axis1=1, axis2=2), 1) ** 2
    return jax.scipy.linalg.cho_solve((roots, True), right), weakest


def gauss_newton(grams: Array) -> tuple[Array, Array]:
    """The change in each motion, and whether its equations leave it undetermined."""
    # A little damping keeps a layer with few pixels, or one straight edge, from flying off.
    damping = 1e-6 * jnp.trace(grams[:, :6, :6], axis1=1, axis2=2) + np.finfo(grams.dtype).tiny
    damped = grams[:, :6, :6] + damping[:, None, None] * np.eye(6, dtype=grams.dtype)
    change, weakest = _solve(damped, grams[:, :6, 6:])
    firm = weakest > 4 * damping
    return jnp.nan_to_num(change[..., 0]).reshape(-1, 2, 3), ~firm


def brightness_constancy(frame: Frame, other: Array, flow: Array) -> tuple[Constraints, Array]:
    """Robustly weighted constraints at `flow`, and the variance of the noise that they show."""
    change, squares, inside = frame.change(other, flow)
    # A geometric mean takes little notice of the pixels that do not match at all.
    noise = jnp.exp(jnp.mean(jnp.log(squares + 0.5 * LEVEL**2)))
    variance = frame.variance(noise)
    # Unlike Cauchy's, this loss leaves next to no pull to the pixels that become hidden.
    weights = jnp.where(inside, GemanMcClure().slope(squares / (2 * variance)) / variance, 0)
    return Constraints(frame.across, frame.down, change, weights), noise


def agreement(flow: Array, target: Array, slack: Array) -> Constraints:
    """That `flow` be `target`, where it is within about `slack` ordinary errors of it."""
    eye = jnp.broadcast_to(jnp.eye(2, dtype=flow.dtype)[..., None, None], (2, *flow.shape))
    squares = combine(jnp.add, jnp.square(flow - target))
    return Constraints(
        eye[0], eye[1], flow - target, Cauchy().slope(squares / (slack * _FLOW_ERROR) ** 2)
    )


def cluster_flow(seed: Array, flow: Array, frames: Array, count: int) -> Array:
    """`count` motions that explain most of a flow (Wang and Adelson, 1994)."""
    shape, dtype = flow.shape[1:], flow.dtype
    steepness = Frame.of(frames[0]).steepness
    squares_left = jnp.mean(jnp.square(warp_image(frames[1], flow) - frames[0]), 0)
    # Flow is a guess where there is no texture, and where a pixel is not in the second frame.
    trust = steepness * safe_reciprocal(steepness + 0.1 * jnp.mean(steepness) + 4 * squares_left)
    # Between two layers it is a ramp, which would pass for a third.
    strain = jnp.sum(jnp.square(jnp.stack(compute_gradient(flow))), (0, 1)) / _STRAIN**2
    trust = jnp.where(is_inside_frame(flow), trust * GemanMcClure().slope(strain), 0)
    place = jnp.stack([jnp.ones(shape, dtype), *basis(shape, dtype)])
    table = jnp.concatenate([place, flow, trust[None] + 0.01])
    table = table.reshape(6, -1)
    if table.shape[1] > _SAMPLE:
        table = take_clipped(
            table, draw_low_discrepancy_indices(seed, _SAMPLE, jnp.int32(table.shape[1]))
        )
    columns, weights = table[:5], table[5] / jnp.sum(table[5])

    products = (columns[:3, None] * columns).reshape(15, -1)

    def fit(shares: Array) -> Array:
        """A motion for each row of `shares`."""
        shares = shares * weights
        shares /= jnp.sum(shares, 1, keepdims=True) + np.finfo(dtype).tiny
        grams = (shares @ products.T).reshape(-1, 3, 5) + 1e-6 * np.eye(3, 5, dtype=dtype)
        return _solve(grams[..., :3], grams[..., 3:])[0].mT

    def around(centres: Array) -> Array:
        apart = (jnp.square(columns[j] - centres[j, 0, :, None]) for j in (1, 2))
        width = max(_WINDOW, 4 / max(shape))
        return fit(jnp.exp(-0.5 * sum(apart) / width**2))

    def squares(motions: Array, columns: Array) -> Array:
        terms = [motions[..., j, None] * columns[j] for j in range(3)]
        return combine(jnp.add, jnp.square(combine(jnp.add, terms) - columns[3:]), 1)

    costs: Callable[..., Array] = lambda *both: jnp.log1p(squares(*both) / _FLOW_ERROR**2)  # noqa: E731
    search = Search(_TRIALS, 1, around, costs, jnp.square)

    def polish(_: Array, motions: Array) -> Array:
        each = squares(motions, columns)
        return fit(jnp.where(each == jnp.min(each, 0), Cauchy().slope(each / _FLOW_ERROR**2), 0))

    if count == 1:
        return run_fori_loop(_POLISHES, polish, fit(jnp.ones_like(weights)[None]))

    def attempt(seed: Array) -> tuple[Array, Array]:
        motions = greedy(seed, search, columns[None], weights[None], count, _TRIALS)[0]
        motions = run_fori_loop(_POLISHES, polish, motions)
        return motions, jnp.sum(weights * jnp.min(costs(motions, columns), 0))

    motions, totals = map_batch(attempt, fold_in_seed(seed, lax.iota(np.int32, _RESTARTS)))
    best = lax.argmin(jnp.nan_to_num(totals, nan=np.inf), 0, np.int32)
    return motions[best]

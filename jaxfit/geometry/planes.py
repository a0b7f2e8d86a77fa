"""The plane that holds most matches of two views, and the epipole that parallax from it gives."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.reductions import compute_sum
from jaxfit._linalg.columns import compute_gram_matrix
from jaxfit._solver.sampling import draw_masked_rows
from jaxfit.geometry import algebra
from jaxfit.geometry.algebra import add, apply, cross, dot, homogeneous, transposed
from jaxfit.geometry.homography import squares_from
from jaxfit.geometry.model import Pair
from jaxfit.geometry.rows import gather

# The dominant plane is the best of this many triangles, judged on so many rows, and then refitted.
_TRIANGLES = 32
_JUDGES = 128
_REFITS = 3


def left_epipole(matrix: Array) -> Array:
    """A vector e with eᵀ `matrix` = 0: the longest cross product of two of its columns."""
    best, *others = (cross(matrix[:, i], matrix[:, j]) for i, j in ((0, 1), (1, 2), (2, 0)))
    for other in others:
        best = jnp.where(dot(other, other) > dot(best, best), other, best)
    return best


def dominant_plane(value: Array, columns: Pair, inliers: Array, reach: Array) -> Array:
    """The homography, consistent with the F in `value`, with the most inliers within `reach`."""
    # Every consistent homography is base + epipole · vᵀ, and an inlier gives v · x1 = depth.
    scale = compute_sum(inliers) / compute_sum(inliers * add(jnp.abs(columns[1])))
    stretch = jnp.stack([scale, scale, jnp.ones_like(scale)])
    matrix = algebra.unit((value / (stretch[:, None] * stretch)).ravel()).reshape(3, 3)
    epipole = insert_fusion_barrier(algebra.unit(left_epipole(matrix)))
    base = insert_fusion_barrier(cross(epipole[:, None], matrix))
    first, second = (homogeneous(part * scale) for part in columns)
    pull = cross(second, epipole[:, None])
    leverage = dot(pull, pull)
    depth = -dot(cross(second, apply(base[..., None], first)), pull) / leverage
    depth, leverage = insert_fusion_barrier(
        [jnp.where(leverage > 0, part, 0) for part in (depth, leverage)]
    )

    def homography(v: Array) -> Array:
        return (base + epipole[:, None] * v) * stretch / stretch[:, None]

    def gains(v: Array, some: Pair) -> Array:
        left = 1 - squares_from(homography(v), some) / (reach * reach)
        return jnp.where(left > 0, left, 0)

    picks = insert_fusion_barrier(draw_masked_rows(jnp.zeros((), np.uint32), _JUDGES, inliers > 0))
    judges, corners = jax.tree.map(
        lambda part: insert_fusion_barrier(gather(part, picks)),
        (columns, jnp.concatenate([first, depth[None]])),
    )
    corners = corners[:, : 3 * _TRIANGLES].reshape(4, 3, _TRIANGLES)
    tried = insert_fusion_barrier(algebra.solve(transposed(corners[:3]), corners[3]))
    scores = jax.vmap(lambda v: compute_sum(gains(v, judges)), 1)(tried)

    def refit(_: Array, v: Array) -> Array:
        root = jnp.sqrt(inliers * leverage) * gains(v, columns)
        gram = compute_gram_matrix([root * entry for entry in (*first, depth)])
        return algebra.solve(gram[:3, :3], gram[:3, 3])

    start = lax.dynamic_index_in_dim(tried, jnp.argmax(scores), 1, False)
    return homography(run_fori_loop(_REFITS, refit, start))


def through_parallax(plane: Array, pairs: Pair) -> Array:
    """F for a plane's homography and pairs of matches off that plane, each `(2, 2, lanes)`."""
    first, second = map(homogeneous, pairs)
    lines = cross(apply(plane[..., None, None], first), second)
    epipole = insert_fusion_barrier(
        algebra.unit(cross(*(algebra.unit(lines[:, k]) for k in range(2))))
    )
    return cross(epipole[:, None], plane[..., None])

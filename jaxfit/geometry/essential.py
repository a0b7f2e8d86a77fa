"""The relative pose of two calibrated views."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import insert_fusion_barrier, materialize_result
from jaxfit._backend.reductions import compute_sum, compute_sums
from jaxfit._linalg.columns import compute_gram_matrix
from jaxfit._linalg.rotations import perturb_rotation
from jaxfit.geometry import algebra
from jaxfit.geometry.algebra import add, apply, convolve, cross, dot, product, transposed
from jaxfit.geometry.camera import Pose, as_intrinsics, inverse_intrinsics, rays
from jaxfit.geometry.epipolar import Epipolar, Scene, constraints
from jaxfit.geometry.model import Pair
from jaxfit.geometry.planes import left_epipole

# E = xX + yY + zZ + W. Elimination expresses the first ten monomials by the last ten.
_MONOMIALS = "xxx yyy xxy xyy xxz xxw yyz yyw xyz xyw xww xzw xzz yww yzw yzz www zww zzw zzz"
_REFITS = 4
# The share of inliers, such as outliers near an epipolar line, that a true pose may put behind.
_STRAYS = 0.05


class Essential(Epipolar):
    """The pose with X2 = R X1 + t, for pixel matches `(x1, x2)`, each of shape `(n, 2)`.

    The value has a `.rotation` and a `.translation` of length one, and puts the points in front of
    both cameras. The distance is Sampson's, in pixels.

    >>> import numpy as np, jaxfit as jf
    >>> K = [[500, 0, 320], [0, 500, 240], [0, 0, 1]]
    >>> sideways = jf.geometry.Pose(np.eye(3), [1, 0, 0])
    >>> print(jf.geometry.Essential(K, K).residuals(sideways, ([[3, 5]], [[9, 7]])).round(3))
    [1.414]

    Attributes:
        K1, K2: The 3×3 intrinsics. They are traced, so they can differ along a batch.
    """

    K1: Any
    K2: Any

    sample_size = 5
    roots = 10
    freedom = 5
    centred = (False, False)
    calibrated = True

    def for_data(self, widths: tuple[int, ...], dtype: Any) -> Self:
        return self.replace(
            K1=as_intrinsics("K1", self.K1, dtype), K2=as_intrinsics("K2", self.K2, dtype)
        )

    def solve_block(self, samples: Pair) -> Pose:
        first, second = insert_fusion_barrier(
            [rays(self.K1, samples[0]), rays(self.K2, samples[1])]
        )
        basis = algebra.null_space(constraints(first, second)).reshape(4, 3, 3, -1)
        distinct = algebra.all_distinct(samples[0]) & algebra.all_distinct(samples[1])
        matrix = insert_fusion_barrier(jnp.where(distinct, _five_point(basis), np.nan))
        pose = _decompose(matrix, first[:, :, None], second[:, :, None])
        return jax.tree.map(lambda leaf: lax.collapse(leaf, leaf.ndim - 2), pose)

    def fundamental(self, value: Pose) -> Array:
        essential = cross(value.translation[:, None], value.rotation)
        right, left = inverse_intrinsics(self.K1), inverse_intrinsics(self.K2)
        # The factor keeps the lines' coefficients near one, whatever the focal length.
        return insert_fusion_barrier(product(left.T * self.K2[0, 0], product(essential, right)))

    def prepare(self, value: Pose, columns: Pair, weights: Array) -> Pose:
        # Products of rounded factors drift away from being rotations.
        rotation = value.rotation
        for _ in range(2):
            rotation = 1.5 * rotation - 0.5 * product(rotation, product(rotation.T, rotation))
        # A sample of distant points cannot tell t from -t, so the inliers vote.
        turned = apply(rotation[..., None], rays(self.K1, columns[0]))
        depths = _depths(turned, value.translation[:, None], rays(self.K2, columns[1]))
        vote = compute_sum(insert_fusion_barrier(weights * jnp.sign(depths[0] + depths[1])))
        return Pose(rotation, jnp.where(vote < 0, -value.translation, value.translation))

    def perturb(self, value: Pose, step: Array) -> Pose:
        translation = algebra.tilt(value.translation, step[3:])
        return Pose(perturb_rotation(value.rotation, step[:3]), translation)

    def publish(self, value: Pose, centres: Pair) -> Pose:
        return value

    def from_fundamental(self, matrix: Array, columns: Pair, weights: Array) -> Pose:
        essential = product(self.K2.T, product(matrix, self.K1))
        translation, cofactors, twist = _factors(algebra.unit(essential.ravel()).reshape(3, 3))
        turned = apply((cofactors + twist)[..., None], rays(self.K1, columns[0]))
        near, far = _depths(turned, translation[:, None], rays(self.K2, columns[1]))
        agree = compute_sum(insert_fusion_barrier(weights * jnp.sign(near * far))) > 0
        return Pose(cofactors + jnp.where(agree, twist, -twist), translation)

    def is_hidden(self, value: Pose, scene: Scene) -> Array:
        """The plane at infinity hides the translation. Any other may leave two poses."""
        far = self._plane_at_infinity(value, scene.columns, scene.inliers, scene.reach)
        twins = ~scene.has_parallax(scene.plane, False) & self._has_twin(value, scene)
        return twins | ~scene.has_parallax(far, True)

    def _has_twin(self, value: Pose, scene: Scene) -> Array:
        """Whether the plane's other pose puts the inliers in front too (Longuet-Higgins, 1984)."""
        rotation, translation = value
        # The calibrated homography is a multiple of R + t nᵀ, and HᵀH - I = n mᵀ + m nᵀ.
        matrix = product(inverse_intrinsics(self.K2), product(scene.plane, self.K1))
        multiple = add(dot(*(cross(translation[:, None], m) for m in (matrix, rotation)))) / 2
        normal = dot(translation[:, None], matrix / multiple - rotation)
        other = dot(translation[:, None], rotation) + normal / 2
        sides = jnp.sign(dot(other[:, None], rays(self.K1, scene.columns[0])))
        vote, total = compute_sums(insert_fusion_barrier([scene.inliers * sides, scene.inliers]))
        return jnp.abs(vote) >= (1 - 2 * _STRAYS) * total

    def _plane_at_infinity(self, value: Pose, columns: Pair, inliers: Array, reach: Array) -> Array:
        first, second = insert_fusion_barrier(
            [algebra.unit(rays(*view)) for view in zip((self.K1, self.K2), columns, strict=True)]
        )

        # The value's rotation may have traded a little with its translation, so it is refitted.
        def refit(_: Array, rotation: Array) -> Array:
            turned = apply(rotation[..., None], first)
            twist = cross(turned, second)
            root = jnp.sqrt(inliers / (1 + dot(twist, twist) * jnp.square(self.K2[0, 0] / reach)))
            gram = compute_gram_matrix([root, *(root * turned), *(root * twist)])
            stiffness = gram[0, 0] * jnp.eye(3, dtype=gram.dtype) - gram[1:4, 1:4]
            return perturb_rotation(rotation, algebra.solve(stiffness, gram[0, 4:]))

        rotation = run_fori_loop(_REFITS, refit, value.rotation)
        return product(self.K2, product(rotation, inverse_intrinsics(self.K1)))


def _five_point(basis: Array) -> Array:
    """The essential matrices `(3, 3, 10, lanes)` that `basis` spans (Nistér, 2004)."""
    reduced = algebra.eliminate(_cubics(basis))
    # z times the row of x², y² or xy, less the row of z times it, is linear in x and y.
    above, below = (transposed(reduced[start::2]) for start in (4, 5))
    blocks = [
        jnp.pad(above[part], [(0, 1), (0, 0), (0, 0)])
        - jnp.pad(below[part], [(1, 0), (0, 0), (0, 0)])
        for part in (slice(0, 3), slice(3, 6), slice(6, 10))
    ]
    of_x, of_y, rest = materialize_result(lambda: tuple(map(jnp.positive, blocks)))
    turned = materialize_result(
        lambda: [jnp.roll(part, -k, 1) for part in (of_x, of_y) for k in (1, 2)]
    )
    minors = materialize_result(
        lambda: convolve(turned[0], turned[3]) - convolve(turned[1], turned[2])
    )
    terms = materialize_result(lambda: convolve(rest, minors))
    z = materialize_result(lambda: algebra.real_roots(add(transposed(terms))))

    rows = materialize_result(
        lambda: jnp.stack([algebra.horner(b[:, :, None], z) for b in (of_x, of_y, rest)])
    )
    rows = materialize_result(lambda: rows * (1 / add(jnp.abs(rows))))
    x, y, w = materialize_result(lambda: left_epipole(rows))
    shares = materialize_result(lambda: algebra.unit(jnp.stack([x, y, z * w, w])))
    return materialize_result(lambda: dot(basis[:, :, :, None], shares))


def _cubics(basis: Array) -> Array:
    """The coefficients `(10, 20, lanes)` of det E = 0 and 2 E Eᵀ E = tr(E Eᵀ) E."""
    basis = jnp.moveaxis(basis, 0, 2)
    a, b = basis[:, :, :, None], basis[:, :, None]
    square = insert_fusion_barrier(product(a, transposed(b)))
    trace = add(square[k, k] for k in range(3))
    square = insert_fusion_barrier(
        2 * square - jnp.eye(3, dtype=basis.dtype)[..., None, None, None] * trace
    )
    last = basis[:, :, None, None]
    cubes = lax.collapse(product(square[..., None, :], last), 0, 2)
    volume = dot(insert_fusion_barrier(cross(a[0], b[1]))[..., None, :], last[2])
    terms = insert_fusion_barrier(jnp.concatenate([cubes, volume[None]]))

    def coefficient(monomial: str) -> Array:
        orders = sorted(set(itertools.permutations(map("xyzw".index, monomial))))
        return add(terms[:, i, j, k] for i, j, k in orders)

    return jnp.stack([coefficient(monomial) for monomial in _MONOMIALS.split()], 1)


def _factors(matrix: Array) -> tuple[Array, Array, Array]:
    """t, the cofactors and [t]× E, whose sum and difference are E's rotations (Horn, 1990)."""
    translation = insert_fusion_barrier(algebra.unit(insert_fusion_barrier(left_epipole(matrix))))
    twist = insert_fusion_barrier(2**0.5 * cross(translation[:, None], matrix))
    return translation, insert_fusion_barrier(2 * algebra.cofactors(matrix)), twist


def _decompose(matrix: Array, first: Array, second: Array) -> Pose:
    """The pose of E, of norm one, that has all the rays meet in front; NaN if there is none."""
    translation, cofactors, twist = _factors(matrix)

    def depths(rotation: Array, rows: slice) -> Pair:
        turned = insert_fusion_barrier(apply(rotation[:, :, None], first[:, rows]))
        return insert_fusion_barrier(_depths(turned, translation[:, None], second[:, rows]))

    near, far = depths(cofactors + twist, slice(1))
    rotation = insert_fusion_barrier(cofactors + jnp.where(near[0] * far[0] > 0, twist, -twist))
    votes = insert_fusion_barrier(
        add(add(jnp.where(depth > 0, 1, -1)) for depth in depths(rotation, slice(None)))
    )
    sign = jnp.where(jnp.abs(votes) == 2 * first.shape[1], jnp.sign(votes), np.nan)
    return Pose(rotation, translation * sign.astype(matrix.dtype))


def _depths(turned: Array, translation: Array, second: Array) -> Pair:
    """Positive multiples of the depths at which d1 · turned + translation meets d2 · second."""
    both, along_first, along_second = (
        dot(turned, second),
        dot(turned, translation),
        dot(second, translation),
    )
    return (
        both * along_second - dot(second, second) * along_first,
        dot(turned, turned) * along_second - both * along_first,
    )

"""The fundamental matrix of two uncalibrated views."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import insert_fusion_barrier
from jaxfit._backend.reductions import compute_sums
from jaxfit.geometry import algebra
from jaxfit.geometry.algebra import add, dot, homogeneous, product, transposed
from jaxfit.geometry.epipolar import Epipolar, constraints, orientations
from jaxfit.geometry.model import Pair
from jaxfit.geometry.planes import left_epipole


class _Factored(NamedTuple):
    """F = leftᵀ · [[core, 0], [0, 0]] · right."""

    left: Array
    core: Array
    right: Array


class Fundamental(Epipolar):
    """The 3×3 matrix F of rank two with x2ᵀ F x1 = 0, for data `(x1, x2)`, each of shape `(n, 2)`.

    The distance is Sampson's. F has norm one, and its largest entry is positive.

    >>> import jaxfit as jf
    >>> same_row = [[0, 0, 0], [0, 0, -1], [0, 1, 0]]
    >>> print(jf.geometry.Fundamental().residuals(same_row, ([[3, 5]], [[9, 7]])).round(3))
    [1.414]
    """

    sample_size = 7
    roots = 3
    freedom = 7

    def solve_block(self, samples: Pair) -> Array:
        (first, *frame1), (second, *frame2) = map(algebra.standardised, samples)
        first, second = insert_fusion_barrier([homogeneous(first), homogeneous(second)])
        basis = algebra.null_space(constraints(first, second)).reshape(2, 3, 3, -1)
        (a, b), (of_a, of_b) = (
            basis,
            insert_fusion_barrier([algebra.cofactors(part) for part in basis]),
        )
        terms = dot(a[0], of_a[0]), add(dot(of_a, b)), add(dot(of_b, a)), dot(b[0], of_b[0])
        cubic = insert_fusion_barrier(jnp.stack(terms))
        # It vanishes if six of the points lie on a plane.
        sound = add(jnp.abs(cubic)) > 64 * float(np.finfo(cubic.dtype).eps)
        sound &= algebra.all_distinct(samples[0]) & algebra.all_distinct(samples[1])
        share = insert_fusion_barrier(algebra.real_roots(cubic))
        matrix = insert_fusion_barrier(
            (a[:, :, None] + share * b[:, :, None]) * lax.rsqrt(1 + share * share)
        )

        epipole = insert_fusion_barrier(left_epipole(matrix))
        signs = insert_fusion_barrier(
            orientations(matrix, epipole, first[:, :, None], second[:, :, None])
        )
        sound &= jnp.abs(add(jnp.where(signs > 0, 1, -1))) == self.sample_size
        matrix = _unstandardised(transposed(_unstandardised(transposed(matrix), *frame1)), *frame2)
        return lax.collapse(jnp.where(insert_fusion_barrier(sound), matrix, np.nan), 2)

    def fundamental(self, value: Array) -> Array:
        return value

    def prepare(self, value: Array, columns: Pair, weights: Array) -> _Factored:
        count, *sizes = compute_sums([weights, *(weights * add(jnp.abs(part)) for part in columns)])
        right, left = (jnp.stack([count, count, size]) / size for size in sizes)
        scaled = algebra.unit((value / (left[:, None] * right)).ravel()).reshape(3, 3)

        def basis(matrix: Array) -> Array:
            epipole = algebra.unit(left_epipole(matrix))
            return jnp.stack([*algebra.tangents(epipole), epipole])

        rows, columns_ = insert_fusion_barrier([basis(scaled), basis(scaled.T)])
        core = product(rows[:2], product(scaled, columns_[:2].T))
        return _Factored(rows * left, core, columns_ * right)

    def perturb(self, value: _Factored, step: Array) -> Array:
        # Three coordinates turn the core like a quaternion, and two move each epipole.
        (p, q), (r, s) = value.core
        i, j, k = step[:3]
        core = [
            [p - i * q - j * r - k * s, q + i * p + j * s - k * r],
            [r - i * s + j * p + k * q, s + i * r - j * q + k * p],
        ]
        left = [value.left[n] + step[3 + n] * value.left[2] for n in range(2)]
        right = [value.right[n] + step[5 + n] * value.right[2] for n in range(2)]
        return add(left[n][:, None] * dot(core[n], right) for n in range(2))

    def publish(self, value: Array, centres: Pair) -> Array:
        right, left = (algebra.shift_matrix(-centre) for centre in centres)
        entries = product(left.T, product(value, right)).ravel()
        return algebra.unit(entries / entries[jnp.argmax(jnp.abs(entries))]).reshape(3, 3)

    def from_fundamental(self, matrix: Array, columns: Pair, weights: Array) -> Array:
        return matrix


def _unstandardised(matrix: Array, centre: Array, factor: Array) -> Array:
    """Tᵀ · matrix, where T subtracts `centre` and multiplies by `factor`."""
    x, y = matrix[0] * factor, matrix[1] * factor
    return insert_fusion_barrier(jnp.stack([x, y, matrix[2] - centre[0] * x - centre[1] * y]))

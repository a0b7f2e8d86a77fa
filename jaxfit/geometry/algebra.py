"""The algebra of minimal solvers, on many samples at once.

Vector and matrix axes come first. Any further axes are lanes, one a sample, along which the
arithmetic vectorises.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import insert_fusion_barrier

Vector = Array | Sequence[Array]

# A sample this close to lying on a line or a plane, relative to its size, fixes no model.
SLIVER = 1e-3


def add(terms: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, terms)


def dot(a: Vector, b: Vector) -> Array:
    return add(a[k] * b[k] for k in range(len(a)))


def cross(a: Vector, b: Vector) -> Array:
    return jnp.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))])


def unit(vector: Array) -> Array:
    return vector * lax.rsqrt(dot(vector, vector))


def transposed(matrix: Array) -> Array:
    return jnp.swapaxes(matrix, 0, 1)


def apply(matrix: Array, vector: Vector) -> Array:
    """`matrix @ vector`."""
    return add(matrix[:, k] * vector[k] for k in range(len(vector)))


def product(left: Array, right: Array) -> Array:
    """`left @ right`."""
    return add(left[:, k, None] * right[k] for k in range(len(right)))


def cofactors(matrix: Array) -> Array:
    """The determinant times the transposed inverse of a 2×2 or 3×3 matrix."""
    if len(matrix) == 2:
        (a, b), (c, d) = matrix
        return jnp.stack([d, -c, -b, a]).reshape(matrix.shape)
    return jnp.stack([cross(matrix[i], matrix[j]) for i, j in ((1, 2), (2, 0), (0, 1))])


def solve(matrix: Array, right: Array) -> Array:
    """`matrix⁻¹ @ right` for a 2×2 or 3×3 matrix."""
    minors = cofactors(matrix)
    return apply(transposed(minors), right) / dot(matrix[0], minors[0])


def homogeneous(points: Array) -> Array:
    return jnp.concatenate([points, jnp.ones_like(points[:1])])


def shift_matrix(offset: Array) -> Array:
    """The homogeneous matrix that adds one `offset`."""
    size = len(offset) + 1
    column = jnp.concatenate([offset, jnp.zeros(1, offset.dtype)])
    return jnp.eye(size, dtype=offset.dtype) + column[:, None] * (jnp.arange(size) == size - 1)


def tangents(direction: Array) -> tuple[Array, Array]:
    """Two unit vectors at right angles to a unit 3-vector and to each other."""
    x, y, z = direction
    sign = jnp.where(z < 0, -1, 1).astype(z.dtype)
    shrink = -1 / (sign + z)
    mixed = x * y * shrink
    first = jnp.stack([1 + sign * x * x * shrink, sign * mixed, -sign * x])
    return first, jnp.stack([mixed, sign + y * y * shrink, -y])


def tilt(direction: Array, step: Vector) -> Array:
    """A unit 3-vector, moved by two coordinates."""
    first, second = tangents(direction)
    return unit(direction + step[0] * first + step[1] * second)


def triangle_normal(a: Array, b: Array) -> Array:
    """The unit normal of the triangle with the sides `a` and `b`; NaN for a sliver."""
    normal = cross(a, b)
    square = dot(normal, normal)
    wide = jnp.sqrt(square) > SLIVER * (dot(a, a) + dot(b, b))
    return normal * jnp.where(wide, lax.rsqrt(square), np.nan)


def rotation_between(source: Array, target: Array) -> Array:
    """The rotation that lines up two triangles, whose corners lie along axis 1."""

    def frame(corners: Array) -> Array:
        a, b = (corners[:, k] - corners[:, 0] for k in (1, 2))
        side = unit(a)
        normal = insert_fusion_barrier(triangle_normal(side, unit(b)))
        return jnp.stack([side, normal, cross(side, normal)])

    before, after = insert_fusion_barrier([frame(source), frame(target)])
    return product(transposed(after), before)


def standardised(points: Array) -> tuple[Array, Array, Array]:
    """A sample with its points along axis 1, centred and scaled; its centre; and the factor."""
    count = points.shape[1]
    centre = add(points[:, k] for k in range(count)) / count
    centred = points - centre[:, None]
    factor = insert_fusion_barrier(count / add(add(jnp.abs(centred))))
    return centred * factor, centre, factor


def all_distinct(points: Array) -> Array:
    """Whether no two points of a sample, along axis 1, are the same."""
    same = functools.reduce(operator.and_, (entry[:, None] == entry for entry in points))
    return jnp.sum(same, (0, 1), np.int32) == points.shape[1]


def null_space(rows: Array) -> Array:
    """An orthonormal basis of what is orthogonal to `rows`; NaN if they are dependent.

    The basis is in general position, so that no special motion or shape is special to a solver.
    """
    count, size, lanes = rows.shape
    arbitrary = np.sin(np.arange(1.0, 1 + (size - count) * size) ** 2).reshape(-1, size, 1)
    spare = jnp.broadcast_to(arbitrary.astype(rows.dtype), (size - count, size, lanes))
    floor = 16 * float(np.finfo(rows.dtype).eps)

    def orthogonalise(k: Array, table: Array) -> Array:
        row = lax.dynamic_index_in_dim(table, k, 0, False)
        overlaps = insert_fusion_barrier(apply(table, row))
        square = lax.dynamic_index_in_dim(overlaps, k, 0, False)
        scale = insert_fusion_barrier(jnp.where(square > floor * floor, lax.rsqrt(square), np.nan))
        place = lax.iota(np.int32, size)[:, None, None]
        shares = jnp.where(place > k, overlaps[:, None] * (scale * scale), 0)
        return jnp.where(place == k, row * scale, table - shares * row)

    return run_fori_loop(size, orthogonalise, jnp.concatenate([rows, spare]))[count:]


def eliminate(table: Array) -> Array:
    """A⁻¹B for the rows `[A | B]`, by Gauss-Jordan elimination with partial pivoting."""
    size = len(table)

    def clear(k: Array, table: Array) -> Array:
        place = lax.iota(np.int32, size)[:, None]
        column = lax.dynamic_index_in_dim(table, k, 1, False)
        top = lax.dynamic_index_in_dim(table, k, 0, False)
        strength = jnp.where(place >= k, jnp.abs(column), -1)
        strongest = insert_fusion_barrier(functools.reduce(jnp.maximum, strength))
        chosen = insert_fusion_barrier(
            functools.reduce(jnp.maximum, jnp.where(strength == strongest, place, 0))
        )
        # Adding the strongest row to the top one does as well as swapping them, and is cheaper.
        rival = functools.reduce(
            lambda row, i: jnp.where(chosen == i, table[i], row), range(size), top
        )
        lead, rival_lead = (
            lax.dynamic_index_in_dim(r, k, 0, False) for r in (top, insert_fusion_barrier(rival))
        )
        share = jnp.where(lead * rival_lead < 0, -1, 1).astype(table.dtype)
        row = insert_fusion_barrier(
            (top + share * rival) * insert_fusion_barrier(1 / (lead + share * rival_lead))
        )
        return jnp.where(
            place[..., None] == k, row, table - insert_fusion_barrier(column)[:, None] * row
        )

    return run_fori_loop(size, clear, table)[:, size:]


def convolve(a: Array, b: Array) -> Array:
    """The product of two polynomials. Coefficients lie along axis 0, the constant first."""
    rest = [(0, 0)] * (b.ndim - 1)
    return add(jnp.pad(a[k] * b, [(k, len(a) - 1 - k), *rest]) for k in range(len(a)))


def horner(coefficients: Vector, at: Array) -> Array:
    """The value of a polynomial whose constant comes first."""
    return functools.reduce(lambda total, c: total * at + c, list(coefficients)[::-1])


def real_roots(coefficients: Array) -> Array:
    """The real roots of a polynomial, in rising order among NaNs: one entry for each degree.

    A polynomial is monotonic between the roots of its derivative, so bisection finds the roots of
    each derivative in turn. It works on t in (-1, 1), which stands for t / (1 - |t|).
    """
    degree, limits = len(coefficients) - 1, np.finfo(coefficients.dtype)
    largest = min(float(limits.max) ** (0.8 / degree), float(limits.eps) ** -0.5)
    end = jnp.full_like(coefficients[:1], largest / (1 + largest))
    bulk = add(jnp.abs(lax.stop_gradient(coefficients)))
    held = insert_fusion_barrier(lax.stop_gradient(coefficients) / bulk)

    def stretch(t: Array) -> Array:
        return t / (1 - jnp.abs(t))

    roots = end[:0]
    for level in range(1, degree + 1):
        dropped = degree - level
        derivative = [held[k + dropped] * math.comb(k + dropped, k) for k in range(level + 1)]
        knots = insert_fusion_barrier(jnp.concatenate([-end, roots, end]))
        positive = insert_fusion_barrier(horner(derivative, stretch(knots)) > 0)
        half = insert_fusion_barrier(0.5 * (knots[1:] - knots[:-1]))

        def halve(
            carry: tuple[Array, Array], derivative: Vector, half: Array, rising: Array
        ) -> tuple[Array, Array]:
            t, share = carry
            past = (horner(derivative, stretch(t)) > 0) == rising
            return t + share * jnp.where(past, -half, half), 0.5 * share

        # The derivatives' roots only have to separate those of the next.
        steps = limits.nmant if level == degree else limits.nmant // 2 + 2
        step = functools.partial(halve, derivative=derivative, half=half, rising=positive[1:])
        start = knots[:-1] + half, jnp.asarray(0.5, half.dtype)
        roots = run_fori_loop(steps, lambda _, carry, step=step: step(carry), start)[0]  # type: ignore[misc]

    found = stretch(roots)
    # What Newton's method would add is zero to rounding, but carries the derivative.
    slope = horner([k * held[k] for k in range(1, degree + 1)], found)
    change = horner((coefficients - lax.stop_gradient(coefficients)) / bulk, found)
    found = found - change / jnp.where(slope == 0, 1, slope)
    return jnp.where(positive[1:] != positive[:-1], found, np.nan)

"""One set of points and its linear system: all of the data, or the neighbours of one query."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jaxfit._backend.control_flow import run_while_loop, select_tree
from jaxfit._backend.indexing import gather_rows
from jaxfit._core.pytree import PyTreeNode, register_serialization, static_field
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._linalg.triangular import invert_upper_triangular
from jaxfit.interpolate.kernels import KERNELS
from jaxfit.linear.coordinates import Box
from jaxfit.linear.design import Rows
from jaxfit.linear.factor import factor
from jaxfit.linear.matrix import Matrix
from jaxfit.linear.polynomial import chebyshev_basis

# In units of this many radii, r² log r is at its smallest over a square: the least cancels.
_SPAN = 2.25
_MOST_REFINEMENTS = 12


@register_serialization
class Basis(PyTreeNode):
    """The options that define the functions: a kernel, its scale, and the polynomial's degree."""

    scale: Array
    kernel: str = static_field()
    degree: int = static_field()


@register_serialization
class Frame(PyTreeNode):
    """The functions of one patch. Kernels see distances over `width`, polynomials over `radius`."""

    basis: Basis
    middle: Array
    radius: Array
    width: Array
    centers: Array

    def functions(self, coordinates: Array) -> tuple[Array, Array]:
        """At coordinates `(d, m)`: the kernels `(m, n)`, and the polynomials `(terms, m)`."""
        offsets = coordinates - self.middle[:, None]
        return self.at_places(offsets / self.width)

    def at_places(self, places: Array) -> tuple[Array, Array]:
        """`functions`, at offsets from `middle` in units of `width`."""
        kernels = KERNELS[self.basis.kernel].matrix(places, self.centers)
        return kernels, chebyshev_basis(places * (self.width / self.radius), self.basis.degree)

    @property
    def gain(self) -> Array:
        """The kernel in the caller's units, over the kernel here."""
        power = KERNELS[self.basis.kernel].power
        return (
            jnp.ones_like(self.width) if power is None else (self.width / self.basis.scale) ** power
        )


def _times(kernels: Array, shares: Array) -> Array:
    """`kernels @ shares`. With one column, JAX 0.12 is ten times faster at the sum."""
    if shares.shape[1] > 1:
        return kernels @ shares
    return jnp.sum(kernels * shares.T, 1, keepdims=True)


@register_serialization
class Expansion(NamedTuple):
    """A function: the shares `(n, k)` of a frame's kernels, and `(terms, k)` of its polynomials."""

    frame: Frame
    radial: Array
    polynomial: Array

    def __call__(self, coordinates: Array) -> Array:
        kernels, polynomials = self.frame.functions(coordinates)
        return _times(kernels, self.radial) + polynomials.T @ self.polynomial


class Patch(PyTreeNode):
    """(K + smoothing / weights) u + Pᵀc = values, with Pu = 0.

    Rows at one place are merged into the first of them, their `leader`, which gets their mean
    value and their total weight. The others, like dead rows, drop out of the system.

    Attributes:
        shares: Each row's part of the weight at its place.
        spread: Each row's value less the mean at its place.
        root: That of the polynomials, as in `linear.factor`, of this `rank`.
    """

    frame: Frame
    kernels: Array
    polynomials: Array
    values: Array
    weights: Array
    leader: Array
    shares: Array
    spread: Array
    root: Array
    rank: Array

    @classmethod
    def of(cls, rows: Rows, basis: Basis) -> "Patch":
        """`rows.columns` are the coordinates."""
        weights, values = rows.each_weight(), rows.targets.T
        box = lax.stop_gradient(Box.around(rows.columns, weights != 0))
        radius = jnp.where(jnp.max(box.radius) > 0, jnp.max(box.radius), 1)
        width = basis.scale if KERNELS[basis.kernel].power is None else _SPAN * radius
        centers = jnp.where(weights != 0, rows.columns - box.center[:, None], 0) / width
        frame = Frame(basis, box.center, radius, width, centers)

        # The coordinates as given: a fused multiply-add can tell a scaled one from itself.
        same = functools.reduce(
            jnp.logical_and, (c[:, None] == c for c in rows.columns), weights != 0
        )
        # The least of floats is vectorised, and `argmax` is not.
        places = lax.iota(np.float32, len(weights))
        leader = jnp.min(jnp.where(same, places, len(weights) - 1), 1).astype(np.int32)

        def at_each_place(terms: Array) -> Array:
            return gather_rows(jax.ops.segment_sum(terms, leader, len(leader)), leader)

        totals = at_each_place(weights)
        shares = weights * safe_reciprocal(totals)
        means = at_each_place(shares[:, None] * values)
        live = (leader == lax.iota(np.int32, len(leader))) & (weights != 0)

        kernels, polynomials = frame.at_places(centers)
        polynomials = jnp.where(live, polynomials, 0)
        root = factor(Rows(Matrix(polynomials), rows.targets, None))
        return cls(
            frame,
            kernels=jnp.where(live[:, None] & live, kernels, 0),
            polynomials=polynomials,
            values=jnp.where(live[:, None], means, 0),
            weights=jnp.where(live, totals, 0),
            leader=leader,
            shares=shares,
            spread=jnp.where(weights[:, None] != 0, values - means, 0),
            root=root.matrix,
            rank=root.rank,
        )

    def slack(self, smoothing: Array) -> Array:
        """What `smoothing`, in the caller's units, adds to the diagonal."""
        return smoothing * safe_reciprocal(self.frame.gain) * safe_reciprocal(self.weights)

    def fit(self, smoothing: Array) -> Expansion:
        return Expansion(self.frame, *self.solve(smoothing, self.values))

    def apply(self, smoothing: Array, unknowns: tuple[Array, Array]) -> tuple[Array, Array]:
        """The system's matrix times (u, c). Rows that have dropped out read u = 0."""
        radial, polynomial = unknowns
        diagonal = self.slack(smoothing) + (self.weights == 0)
        top = _times(self.kernels, radial) + diagonal[:, None] * radial
        return top + self.polynomials.T @ polynomial, self.polynomials @ radial

    def solve(self, smoothing: Array, right: Array) -> tuple[Array, Array]:
        """(u, c) for any right-hand sides `(n, k)`, differentiable."""
        held, level = lax.stop_gradient((self, smoothing))
        roughly = held._approximate_inverse(level)

        # u and c travel as one array: JAX fails on a pair of which only one has a tangent.
        def parts(joined: Array) -> tuple[Array, Array]:
            return joined[: len(right)], joined[len(right) :]

        def apply(joined: Array) -> Array:
            return jnp.vstack(self.apply(smoothing, parts(joined)))

        def solve(_: Callable, sides: Array) -> Array:
            return jnp.vstack(_refine(functools.partial(held.apply, level), roughly, parts(sides)))

        sides = jnp.pad(right, ((0, len(self.polynomials)), (0, 0)))
        return parts(lax.custom_linear_solve(apply, sides, solve, symmetric=True))

    def projected(
        self, scale: Array, diagonal: Array, fill: Array | float = 0
    ) -> tuple[Array, Array, Array]:
        """Π(SKS + diagonal)Π + fill · QᵀQ; then Q = Z P S, and Z.

        S is diag(`scale`), and Π = I - QᵀQ.
        """
        flat = self.root @ self.polynomials * scale
        gram = flat @ flat.T
        # The root has zero rows where the points leave a polynomial free.
        padded = gram + jnp.eye(len(gram), dtype=gram.dtype) * (get_diagonal(gram) == 0)
        again = invert_upper_triangular(factor_small_cholesky(padded)).T
        flat = again @ flat
        matrix = (
            self.kernels * scale[:, None] * scale
            + jnp.eye(len(scale), dtype=scale.dtype) * diagonal
        )
        image = flat @ matrix
        image -= 0.5 * ((image @ flat.T) @ flat + fill * flat)
        return (
            matrix - jnp.vstack([flat, image]).T @ jnp.vstack([image, flat]),
            flat,
            again @ self.root,
        )

    def _approximate_inverse(self, smoothing: Array) -> Callable:
        """By Cholesky, on the vectors u that are orthogonal to the polynomials."""
        slack, live = self.slack(smoothing), self.weights != 0
        scale = lax.rsqrt(1 + slack)
        size = jnp.maximum(jnp.max(jnp.abs(self.kernels).ravel()), 0.1)
        matrix, flat, root = self.projected(scale, slack * scale * scale + ~live, size)
        lower = _lifted_cholesky(matrix, size * len(scale) ** 0.5 / 8)
        scale = scale[:, None]

        def solve(sides: tuple[Array, Array]) -> tuple[Array, Array]:
            def rest(radial: Array) -> Array:
                return scale * (sides[0] - self.apply(smoothing, (radial, 0 * sides[1]))[0])

            def project(vectors: Array) -> Array:
                return vectors - flat.T @ (flat @ vectors)

            radial = scale * (flat.T @ (root @ sides[1]))
            radial += scale * project(cho_solve((lower, True), project(rest(radial))))
            return radial, root.T @ (flat @ rest(radial))

        return solve

    def left_out(self, smoothing: Array, radial: Array, inverse: Array) -> Array:
        """Each row's residual `(n, k)` in a fit without it, from u and the inverse's diagonal.

        This is Rippa's formula, extended to rows that share a place.
        """
        slack, radial, inverse = (a[self.leader] for a in (self.slack(smoothing), radial, inverse))
        alone = (
            self.weights[self.leader] * (1 - self.shares)
            <= 4 * np.finfo(slack.dtype).eps * self.weights[self.leader]
        )
        slack = jnp.where(alone, 1, slack)
        freedom = jnp.where(alone, 0, 1 - self.shares) + self.shares * slack * inverse
        residuals = (self.spread + slack[:, None] * radial) * safe_reciprocal(freedom)[:, None]
        return jnp.where(self.shares[:, None] != 0, residuals, 0)

    def leave_one_out(self, smoothing: Array, count: int) -> Array:
        """`left_out`, for the first `count` rows."""
        units = jnp.eye(len(self.weights), count, dtype=self.values.dtype)
        solved = self.solve(smoothing, jnp.hstack([units, self.values]))[0]
        inverse = jnp.sum(units * solved[:, :count], 1)
        return self.left_out(smoothing, solved[:, count:], inverse)[:count]


def _lifted_cholesky(matrix: Array, size: Array) -> Array:
    """The factor of `matrix` plus the least multiple of eps · `size` · I that rounding allows."""
    places = lax.iota(np.int32, len(matrix))

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        lifted = jnp.where(places[:, None] == places, matrix + carry[1], matrix)
        return lax.linalg.cholesky(lifted, symmetrize_input=False), 4 * carry[1]

    lift = float(np.finfo(matrix.dtype).eps) * size
    usable = jnp.isfinite(jnp.sum(matrix))
    failed = lambda carry: jnp.isnan(carry[0][-1, -1]) & usable & (carry[1] < size)  # noqa: E731
    return run_while_loop(failed, attempt, (jnp.full_like(matrix, np.nan), lift))[0]


class _Refined(NamedTuple):
    unknowns: tuple[Array, Array]
    residuals: tuple[Array, Array]
    error: Array
    improving: Array
    steps: Array


def _refine(apply: Callable, roughly: Callable, sides: tuple[Array, Array]) -> tuple[Array, Array]:
    """Iterative refinement, which removes the lift for as long as that helps the worst row."""
    floor = 4 * float(np.finfo(sides[0].dtype).eps) * jnp.max(jnp.abs(sides[0]), 0)

    def step(state: _Refined) -> _Refined:
        moves = roughly(state.residuals)
        unknowns = state.unknowns[0] + moves[0], state.unknowns[1] + moves[1]
        images = apply(unknowns)
        residuals = sides[0] - images[0], sides[1] - images[1]
        error = jnp.max(jnp.abs(residuals[0]), 0)
        better = state.improving & ~(error >= state.error)
        kept = select_tree(better, (unknowns, residuals, error), state[:3])
        return _Refined(
            *kept, better & (error < 0.9 * state.error) & (error > floor), state.steps + 1
        )

    zeros = jnp.zeros_like(sides[0]), jnp.zeros_like(sides[1])
    start = _Refined(
        zeros,
        sides,
        jnp.full_like(floor, np.inf),
        jnp.ones(floor.shape, bool),
        jnp.zeros((), np.int32),
    )
    return run_while_loop(
        lambda s: jnp.any(s.improving) & (s.steps < _MOST_REFINEMENTS), step, start
    ).unknowns

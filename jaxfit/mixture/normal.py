"""Gaussian components, as EM sees them.

A component is a mean and a triangular root of its covariance, Σ = RᵀR, or for diagonal ones the
deviations. Moments are summed in each component's own whitened coordinates z = R⁻ᵀ(x - mean), where
they are near 0 and 1. So nothing cancels, however tight, thin or far from the origin a cluster is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.matmul import multiply_matrices, multiply_matrix_vector
from jaxfit._backend.reductions import reduce_axis
from jaxfit._core.pytree import PyTree, static_field
from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._linalg.small_matrix import get_diagonal
from jaxfit._linalg.triangular import invert_upper_triangular
from jaxfit._solver.sampling import draw_uniform
from jaxfit.mixture.blocks import NARROW, Columns, as_moments, combine, moment_terms
from jaxfit.mixture.model import HALF_LOG_TAU, Model, Parameters, Scorer, Update

KINDS = "full", "tied", "diagonal", "spherical"
# A flat component with fewer observations than this has collapsed on an accident.
_SUPPORT = 30
# A variance up to this many times that of the rounding of the rows counts as zero.
_ROUNDOFF_VARIANCE_FACTOR = 64
# The fraction of a variance that may be due to its lower limit.
_MAX_WIDENING = 0.1
# The limit is ignored while it is below this fraction of the variance in every direction.
_THIN_FRACTION = 0.01


class Normals(NamedTuple):
    means: Array
    roots: Array  # (K, d, d), or (K, d)

    @property
    def is_diagonal(self) -> bool:
        return self.roots.ndim == self.means.ndim

    @property
    def variances(self) -> Array:
        """Of each coordinate."""
        return self.roots**2 if self.is_diagonal else reduce_axis(jnp.add, self.roots**2, -2)

    @property
    def covariances(self) -> Array:
        return self.variances if self.is_diagonal else multiply_matrices(self.roots.mT, self.roots)


def root_of(matrices: Array) -> Array:
    """The upper triangular R with RᵀR = each matrix."""
    return jax.vmap(factor_small_cholesky)(matrices)


def _whitener(roots: Array) -> Array:
    """R⁻ᵀ, or one over the deviations."""
    if roots.ndim == 2:
        return 1 / roots
    size = roots.shape[-1]
    eye = jnp.eye(size, dtype=roots.dtype)
    if size > NARROW:
        return jax.vmap(invert_upper_triangular)(roots).mT
    rows: list[Array] = []
    for i in range(size):
        rest = eye[i] - sum(roots[:, j, i, None] * rows[j] for j in range(i))
        rows.append(rest / roots[:, i, i, None])
    return jnp.stack(rows, 1)


def _diagonals(matrices: Array) -> Array:
    return jax.vmap(get_diagonal)(matrices)


def normal_scorer(normals: Normals) -> Scorer:
    """Log densities, and the moments of the whitened rows."""
    means, roots = normals
    width, diagonal = means.shape[1], normals.is_diagonal
    pivots = roots if diagonal else _diagonals(roots)
    whitener, peak = materialize_result(
        lambda: (_whitener(roots), -reduce_axis(jnp.add, jnp.log(pivots)) - width * HALF_LOG_TAU)
    )

    def whiten(block: Array) -> Columns:
        if width > NARROW:
            offsets = block - means[..., None]
            return offsets * whitener[..., None] if diagonal else whitener @ offsets
        apart = [block[j] - means[:, j, None] for j in range(width)]
        if diagonal:
            return [whitener[:, j, None] * apart[j] for j in range(width)]
        return [
            combine(jnp.add, [whitener[:, i, j, None] * apart[j] for j in range(i + 1)])
            for i in range(width)
        ]

    def score(block: Array) -> tuple[Array, Callable[[Array], PyTree]]:
        z = whiten(block)
        squares = [x * x for x in z] if isinstance(z, list) else jnp.square(z)  # type: ignore[arg-type]
        densities = peak[:, None] - 0.5 * combine(jnp.add, squares, 1)
        return densities, lambda shares: moment_terms(z, shares, cross=not diagonal)

    return score


def _compute_traces(left: Array, right: Array) -> Array:
    """Return the trace of the product of each pair of symmetric matrices."""
    return jnp.sum(left * right, (1, 2))


def _is_widened(added: Array, spread: Array, roundoff: Array) -> Array:
    """Whether the covariance `added` is significant along a direction with a true `spread`.

    All three are in whitened coordinates, in which the component's covariance is the identity.
    """
    # A high power keeps only the directions in which `added` is of order one.
    square = multiply_matrices(added, added)
    fourth_power = multiply_matrices(square, square)
    weights = multiply_matrices(fourth_power, fourth_power)
    excess = _compute_traces(weights, spread - _ROUNDOFF_VARIANCE_FACTOR * roundoff)
    return excess > _MAX_WIDENING**8


class NormalModel(Model):
    """A constant column is shifted to zero, and has the same variance in every component."""

    origin: Array  # in the data's units
    unit: Array  # of each coordinate
    regularization: Array  # in the data's units
    is_constant: Array  # for each column
    kind: str = static_field()
    wrap: Callable[..., PyTree] = static_field()  # the class of the value

    def compute_roundoff_variances(self, means: Array) -> Array:
        """Return the least variances: those of the rounding of `means`. They bound a collapse."""
        eps = float(np.finfo(means.dtype).eps)
        return jnp.square(eps * jnp.where(self.is_constant, 0.5, 0.5 * jnp.abs(means) + 1e-3))

    def compute_constant_deviations(self) -> Array:
        """Return the standard deviation that each column would get if it were constant."""
        variances = self.compute_roundoff_variances(jnp.zeros_like(self.unit))
        return jnp.sqrt(variances + self.regularization / self.unit / self.unit)

    def scorer(self, components: Normals, heat: Array) -> Scorer:
        return normal_scorer(components)

    def update(self, components: Normals, sums: PyTree, mass: Array, heat: Array) -> Update:
        means, roots = components
        width, eps = means.shape[1], float(np.finfo(means.dtype).eps)
        shift, second = as_moments(sums, mass)
        floor = self.compute_roundoff_variances(means)
        # Constant columns are flat in every component, so they are no sign of a collapse.
        is_counted = ~self.is_constant | jnp.all(self.is_constant)
        lost = mass < (self._least_rows() - 0.5) * self.census.grain
        added = (self.regularization + heat) / self.unit / self.unit
        if components.is_diagonal:
            # The second term covers the rounding of the first.
            variances = (second - shift**2 + 16 * eps * second) * roots**2
            variances += floor + added
            if self.kind == "spherical":
                variances = jnp.broadcast_to(jnp.mean(variances, 1, keepdims=True), roots.shape)
                floor = jnp.mean(floor, 1, keepdims=True)
            new = Normals(means + roots * shift, jnp.sqrt(variances))
            return Update(new, jnp.sum(is_counted & (2 * floor > roots**2), 1), lost)

        whitener, roots = _whitener(roots), jnp.triu(roots)
        identity = np.eye(width, dtype=means.dtype)

        def whiten_variances(variances: Array) -> Array:
            return multiply_matrices(whitener * variances[:, None], whitener.mT)

        spread = second - shift[:, :, None] * shift[:, None]
        if self.kind == "tied":
            # An empty component has no moments, and a mass of one to divide them by.
            shares = jnp.where(jnp.sum(_diagonals(second), 1) > 0, mass, eps**4 * mass)
            spread, second = (
                jnp.broadcast_to(
                    jnp.sum(part * (shares / jnp.sum(shares))[:, None, None], 0), part.shape
                )
                for part in (spread, second)
            )
            floor = jnp.broadcast_to(jnp.max(floor, 0), floor.shape)
        variances = jnp.abs(reduce_axis(jnp.add, multiply_matrices(spread, roots) * roots, 1))
        # A covariance with less than this in some direction would be singular once rounded.
        limits = eps * max(4, width) * variances

        def apply_limits() -> tuple[Array, Array, Array]:
            limit = whiten_variances(limits)
            # The ratio of the limit to the variance, along the thinnest directions.
            squared_trace = jnp.sum(_diagonals(limit), 1) ** 2
            along = jnp.maximum(_compute_traces(limit, spread + extra), 0)
            ratio = squared_trace * safe_reciprocal(along + eps * squared_trace)
            fraction = jnp.clip(ratio - 1, 0, 1)
            limit *= fraction[:, None, None]
            roundoff = whiten_variances(4 * floor + eps * eps * variances)
            is_widened = _is_widened(*lax.stop_gradient((limit, spread, roundoff)))
            return extra + limit, count_flat(floor + fraction[:, None] * limits), is_widened

        def count_flat(variances: Array) -> Array:
            fractions = jnp.where(is_counted, variances * reduce_axis(jnp.add, whitener**2, 1), 0)
            return reduce_axis(jnp.add, fractions)

        # The previous covariance tells whether a limit can apply. A step may lag behind it.
        extra, zeros = whiten_variances(floor + added), jnp.zeros_like(mass)
        is_thin = reduce_axis(jnp.logical_or, count_flat(floor + limits) > _THIN_FRACTION)
        extra, flat, is_widened = run_conditional(is_thin, apply_limits, (extra, zeros, zeros > 0))
        spread += extra + eps * max(16, 2 * width) * (second + extra) * identity
        moved = means + reduce_axis(jnp.add, roots * shift[:, :, None], 1)
        new = Normals(moved, multiply_matrices(root_of(spread), roots))
        return Update(new, jnp.minimum(flat + 0.5, width), lost, is_widened)

    def _least_rows(self) -> Array:
        full_rank_count = jnp.sum(~self.is_constant) + 1
        least = full_rank_count if self.kind == "full" else 1 if self.kind == "tied" else 2
        return jnp.where(self.regularization > 0, 1, least).astype(self.unit.dtype)

    def report_flat(self, flat: Array) -> Array:
        has_flat_column = jnp.any(self.is_constant) & (self.regularization == 0)
        return (flat > 0) | (has_flat_column & (self.kind != "spherical"))

    def units(self, components: Normals) -> Normals:
        deviations = jnp.sqrt(components.variances)
        return Normals(deviations, deviations if components.is_diagonal else deviations[:, None])

    def breadth(self, components: Normals) -> Array:
        return reduce_axis(jnp.add, components.variances)

    def split(self, component: Normals, seed: Array) -> tuple[Normals, Normals]:
        mean, root = component
        way = (draw_uniform(seed, lax.iota(np.int32, len(mean))) - 0.49).astype(mean.dtype)
        times = jnp.multiply if component.is_diagonal else multiply_matrix_vector
        # One step of power iteration leans towards the widest direction.
        way = times(root, times(root.T, way) / jnp.max(jnp.abs(root)))
        way /= jnp.max(jnp.abs(way))
        shift = 0.8 * times(root.T, way * lax.rsqrt(jnp.sum(way * way)))
        return Normals(mean - shift, root), Normals(mean + shift, root)

    def spurious(self, flat: Array, counts: Array) -> Array:
        few = counts < jnp.maximum(_SUPPORT, 2 * self._least_rows())
        return flat & (few | jnp.all(self.is_constant))

    def rank(self, parameters: Parameters, count: int) -> Array:
        return parameters.components.means[
            :, lax.argmin(self.is_constant.astype(np.int32), 0, np.int32)
        ]

    def freedom(self, count: int) -> int:
        width = len(self.unit)
        matrix = width * (width + 1) // 2
        sizes = count * matrix, matrix, count * width, count
        return count * width + sizes[KINDS.index(self.kind)]

    def publish(self, components: Normals, **shared: Any) -> tuple[PyTree, Array]:
        # Scaled last, since the products that sum to a covariance could underflow.
        variances, covariances = (
            components.variances * self.unit * self.unit,
            components.covariances,
        )
        covariances = (
            variances if components.is_diagonal else covariances * self.unit * self.unit[:, None]
        )
        if self.kind in ("tied", "spherical"):
            covariances = covariances[0] if self.kind == "tied" else covariances[:, 0]
        fits = jnp.all((variances >= np.finfo(variances.dtype).tiny) & jnp.isfinite(variances))
        value = self.wrap(
            means=components.means * self.unit + self.origin,
            covariances=covariances,
            covariance=self.kind,
            **shared,
        )
        return value, fits

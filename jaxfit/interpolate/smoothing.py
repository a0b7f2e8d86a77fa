"""The smoothing at which the leave-one-out error is least."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core.result import Status
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.implicit_diff import solve_with_implicit_jvp
from jaxfit._solver.result_builder import select_status
from jaxfit.interpolate.patch import Patch

# Each round searches the two cells around the best point of the round before.
_GRID = 33
_ROUNDS = 2


class _Report(NamedTuple):
    status: Array
    inside: Array  # whether the minimum lies within the range searched
    found: Array


def least_error(patches: Patch, weights: Array) -> Array:
    """For a batch of patches, whose first rows count with these `weights` `(patches, rows)`."""
    logarithm, _ = solve_with_implicit_jvp(
        _search, _stationary, (patches, weights), tangent_solver=_divide
    )
    return jnp.exp(logarithm)


def _error(residuals: Array, weights: Array) -> Array:
    return jnp.sum(weights[..., None] * residuals * residuals)


def _stationary(logarithm: Array, given: tuple[Patch, Array], report: _Report) -> Array:
    patches, weights = given

    def error(logarithm: Array) -> Array:
        each = jax.vmap(lambda patch: patch.leave_one_out(jnp.exp(logarithm), weights.shape[1]))
        return _error(each(patches), weights)

    slope = jax.jvp(error, (logarithm,), (jnp.ones_like(logarithm),))[1]
    return jnp.where(report.inside, slope, logarithm - report.found)


def _divide(apply: Callable[[Array], Array], right: Array) -> Array:
    return right * safe_reciprocal(apply(jnp.ones_like(right)))


def _spectrum(patch: Patch) -> tuple[Array, Array]:
    """e and V such that u = V diag(1 / (e + smoothing)) Vᵀ values."""
    scale = jnp.sqrt(patch.weights)
    matrix, flat, _ = patch.projected(scale, jnp.zeros_like(scale))
    values, vectors = jnp.linalg.eigh(jnp.nan_to_num(matrix))
    return jnp.maximum(values, 0), scale[:, None] * (vectors - flat.T @ (flat @ vectors))


def _search(given: tuple[Patch, Array]) -> tuple[Array, _Report]:
    """One eigendecomposition prices every smoothing at the cost of a matrix-vector product."""
    patches, weights = given
    spectra = jax.vmap(_spectrum)(patches)

    def residuals(patch: Patch, spectrum: tuple[Array, Array], smoothing: Array) -> Array:
        values, vectors = spectrum
        inverse = 1 / (values + smoothing / patch.frame.gain)
        radial = vectors @ (inverse[:, None] * (vectors.T @ patch.values))
        return patch.left_out(smoothing, radial, jnp.square(vectors) @ inverse)[: weights.shape[1]]

    def error(logarithm: Array) -> Array:
        each = jax.vmap(residuals, (0, 0, None))(patches, spectra, jnp.exp(logarithm))
        return _error(each, weights)

    largest = spectra[0][:, -1] * jax.vmap(lambda frame: frame.gain)(patches.frame)
    counted = (largest > 0) & jnp.any(weights > 0, 1)
    top = jnp.sum(jnp.log(jnp.where(counted, largest, 1))) / jnp.maximum(jnp.sum(counted), 1)
    low, high = top + float(np.log(4 * np.finfo(top.dtype).eps)), top + float(np.log(100))

    def zoom(cell: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        middle, reach = cell
        spacing = 2 * reach / (_GRID - 1)
        grid = middle + spacing * (np.arange(_GRID, dtype=top.dtype) - _GRID // 2)
        errors = jnp.nan_to_num(jax.vmap(error)(grid), nan=np.inf)
        best = jnp.argmin(errors)
        left, here, right = (errors[jnp.clip(best + k, 0, _GRID - 1)] for k in (-1, 0, 1))
        inside = (best > 0) & (best < _GRID - 1)
        vertex = 0.5 * (left - right) * safe_reciprocal(left - 2 * here + right)
        return (grid[best], spacing), (grid[best] + jnp.where(inside, vertex * spacing, 0), inside)

    rounds = _ROUNDS + (top.dtype == np.float64)
    _, (found, inside) = lax.scan(zoom, (0.5 * (low + high), 0.5 * (high - low)), length=rounds)
    logarithm = jnp.where(inside[0], found[-1], found[0])
    return logarithm, _Report(select_status(default=Status.CONVERGED), inside[0], logarithm)

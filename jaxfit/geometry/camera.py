"""Pinhole cameras: their intrinsics and their poses."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import register_serialization
from jaxfit.geometry.algebra import homogeneous


@register_serialization
class Pose(NamedTuple):
    """The change of frame X2 = `rotation` X1 + `translation`."""

    rotation: Array
    translation: Array


def as_intrinsics(name: str, matrix: Any, dtype: np.dtype) -> Array:
    """A camera matrix, checked and cast."""
    matrix = validation.as_floats(name, matrix, dtype)
    wrong = matrix.shape != (3, 3)
    if not wrong and validation.is_concrete(matrix):
        host = np.asarray(matrix)
        wrong = np.tril(host, -1).any() or host[2, 2] != 1 or not np.diag(host).all()
        wrong = wrong or not np.isfinite(host).all()
    if wrong:
        raise ValueError(f"`{name}` must be [[fx, s, cx], [0, fy, cy], [0, 0, 1]], not {matrix}")
    return matrix


def inverse_intrinsics(matrix: Array) -> Array:
    (fx, skew, cx), (_, fy, cy), _ = matrix
    zero, slant = jnp.zeros_like(fx), skew / (fx * fy)
    entries = [1 / fx, -slant, slant * cy - cx / fx, zero, 1 / fy, -cy / fy, zero, zero, zero + 1]
    return jnp.stack(entries).reshape(3, 3)


def rays(intrinsics: Array, pixels: Array) -> Array:
    """The directions, at depth one, of `pixels` with their two coordinates first."""
    y = (pixels[1] - intrinsics[1, 2]) * (1 / intrinsics[1, 1])
    x = (pixels[0] - intrinsics[0, 2] - intrinsics[0, 1] * y) * (1 / intrinsics[0, 0])
    return homogeneous(jnp.stack([x, y]))

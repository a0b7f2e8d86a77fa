"""Rotations in three dimensions."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.matmul import multiply_matrices
from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, register_serialization
from jaxfit._core.validation import ArrayLike


@register_serialization
class Rotation(PyTreeNode):
    """A rotation, or a stack of them, which `least_squares` and `curve_fit` optimize on SO(3).

    It has three degrees of freedom. Its standard errors are angles about the x, y and z axes of
    the rotated frame's parent: the estimate is exp(δ) R.

    >>> import jax.numpy as jnp, jaxfit as jf
    >>> rotation = jf.Rotation.from_rotvec([0, 0, jnp.pi / 2])
    >>> print(rotation.apply([1, 0, 0]).round(5) + 0)
    [0. 1. 0.]

    Attributes:
        matrix: Shape `(..., 3, 3)`.
    """

    matrix: Array

    @classmethod
    def identity(cls, dtype: Any = float) -> "Rotation":
        """Return the identity rotation."""
        return cls(jnp.eye(3, dtype=dtype))

    @classmethod
    def from_rotvec(cls, rotvec: ArrayLike) -> "Rotation":
        """Return the rotation for `rotvec`, the axis times the angle, of shape `(..., 3)`."""
        vector = jnp.asarray(
            validation.as_floats("rotvec", rotvec, validation.infer_float_dtype(rotvec))
        )
        if vector.shape[-1:] != (3,):
            raise ValueError(f"`rotvec` must have shape (..., 3), not {vector.shape}")
        return cls(rotvec_to_matrix(vector))

    def as_rotvec(self) -> Array:
        """Return the axis times the angle, with the angle in [0, π]."""
        return matrix_to_rotvec(jnp.asarray(self.matrix))

    def apply(self, points: ArrayLike) -> Array:
        """Rotate `points`, shape `(..., 3)`, which broadcast against the stack."""
        return jnp.sum(self.matrix * validation.as_array("points", points)[..., None, :], -1)

    def inverse(self) -> "Rotation":
        """Return the inverse rotation."""
        return Rotation(jnp.swapaxes(self.matrix, -1, -2))

    def __matmul__(self, other: "Rotation") -> "Rotation":
        return Rotation(jnp.matmul(self.matrix, other.matrix, precision="highest"))


def is_rotation(node: Any) -> bool:
    """Whether `node` is a `Rotation`. Pass it as `is_leaf` to treat rotations as leaves."""
    return isinstance(node, Rotation)


def make_skew_matrix(vector: Array) -> Array:
    """Return the matrix of the cross product with `vector`."""
    x, y, z = jnp.moveaxis(vector, -1, 0)
    zero = x - x  # Batched like x, which `stack` requires on an explicit mesh.
    return jnp.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).reshape(*x.shape, 3, 3)


def rotvec_to_matrix(rotvec: Array) -> Array:
    """Return the exponential map of `rotvec` (Rodrigues' formula), which is smooth at zero."""
    squared_norm = jnp.sum(rotvec * rotvec, -1)[..., None, None]
    is_small = squared_norm < float(np.finfo(rotvec.dtype).eps) ** (1 / 3)
    half_angle = 0.5 * jnp.sqrt(jnp.where(is_small, 1, squared_norm))
    sinc = jnp.where(
        is_small, 1 - squared_norm / 24 * (1 - squared_norm / 80), jnp.sin(half_angle) / half_angle
    )
    cos = jnp.where(is_small, 1 - squared_norm / 8 * (1 - squared_norm / 48), jnp.cos(half_angle))
    outer = rotvec[..., :, None] * rotvec[..., None, :]
    eye = jnp.eye(3, dtype=rotvec.dtype)
    return (
        eye
        + sinc * cos * make_skew_matrix(rotvec)
        + 0.5 * sinc * sinc * (outer - squared_norm * eye)
    )


def perturb_rotation(matrix: Array, rotvec: Array) -> Array:
    """Return exp(`rotvec`) · `matrix`."""
    return multiply_matrices(rotvec_to_matrix(rotvec), matrix)


def matrix_to_rotvec(matrix: Array) -> Array:
    """Return the logarithm of a rotation `matrix` as a rotation vector, accurate at every angle."""
    trace = jnp.trace(matrix, axis1=-2, axis2=-1)[..., None, None]
    transposed = jnp.swapaxes(matrix, -1, -2)
    skew_part = (matrix - transposed)[..., [2, 0, 1], [1, 2, 0]]
    # 4qqᵀ for the quaternion q = (w, x, y, z). The row with the largest diagonal entry is the best
    # conditioned.
    block = matrix + transposed + (1 - trace) * jnp.eye(3, dtype=matrix.dtype)
    top = jnp.concatenate([1 + trace, skew_part[..., None, :]], -1)
    outer = jnp.concatenate([top, jnp.concatenate([skew_part[..., None], block], -1)], -2)
    best_row = jnp.argmax(jnp.diagonal(outer, axis1=-2, axis2=-1), -1)
    quaternion = jnp.take_along_axis(outer, best_row[..., None, None], -2)[..., 0, :]
    quaternion = jnp.where(quaternion[..., :1] < 0, -quaternion, quaternion)
    w, axis = quaternion[..., :1], quaternion[..., 1:]
    squared_norm = jnp.sum(axis * axis, -1, keepdims=True)
    is_small = squared_norm < float(np.finfo(matrix.dtype).eps) * w * w
    norm = jnp.sqrt(jnp.where(is_small, 1, squared_norm))
    return (
        2 * axis * jnp.where(is_small, 1 / jnp.where(is_small, w, 1), jnp.arctan2(norm, w) / norm)
    )

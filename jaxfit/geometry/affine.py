"""Affine maps of the plane or of space, and their subgroups.

The data is `(x1, x2)`, each of shape `(n, 2)` or `(n, 3)`. The value is the homogeneous matrix that
takes x1 to x2, and the distance is from the image of x1 to x2.
"""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core.pytree import static_field
from jaxfit._linalg.rotations import perturb_rotation
from jaxfit.geometry import algebra
from jaxfit.geometry.algebra import add, apply, dot, product
from jaxfit.geometry.model import BlockModel, Pair
from jaxfit.geometry.rows import is_flat, moments


class _Map(BlockModel):
    """x2 = L x1 + t. A subclass says what L can be."""

    dimension: int = static_field(default=2, kw_only=True)

    widths = ((2, 2), (3, 3))

    @property
    def entries(self) -> int:  # type: ignore[override]
        return self.dimension

    def solve_linear(self, source: Array, target: Array) -> Array:
        """L for centred samples, with their points along axis 1."""
        raise NotImplementedError

    def perturb_linear(self, linear: Array, step: Array) -> Array:
        raise NotImplementedError

    def for_data(self, widths: tuple[int, ...], dtype: Any) -> Self:
        return self.replace(dimension=widths[0])

    def solve_block(self, samples: Pair) -> Array:
        centres = [add(algebra.transposed(part)) / self.sample_size for part in samples]
        linear = self.solve_linear(*(p - c[:, None] for p, c in zip(samples, centres, strict=True)))
        return _homogeneous(linear, centres[1] - apply(linear, centres[0]))

    def error(self, value: Array, row: Pair) -> list[Array]:
        source, target = row
        return [dot(value[k, :-1], source) + value[k, -1] - target[k] for k in range(len(target))]

    def perturb(self, value: Array, step: Array) -> Array:
        linear = self.perturb_linear(value[:-1, :-1], step[self.dimension :])
        return _homogeneous(linear, value[:-1, -1] + step[: self.dimension])

    def publish(self, value: Array, centres: Pair) -> Array:
        linear = value[:-1, :-1]
        return _homogeneous(linear, value[:-1, -1] + centres[1] - apply(linear, centres[0]))

    def is_degenerate(self, columns: Pair, inliers: Array, threshold: Array) -> Array:
        return is_flat(columns[1], inliers, self.sample_size - 1, threshold)


def _homogeneous(linear: Array, shift: Array) -> Array:
    size, lanes = len(linear), linear.shape[2:]
    last = jnp.eye(1, size + 1, size, linear.dtype).reshape(1, size + 1, *(1 for _ in lanes))
    top = jnp.concatenate([linear, shift[:, None]], 1)
    return jnp.concatenate([top, jnp.broadcast_to(last, (1, size + 1, *lanes))])


class Translation(_Map):
    """x2 = x1 + t, in two or three dimensions, as a homogeneous matrix.

    >>> import jaxfit as jf
    >>> shift = [[1, 0, 3], [0, 1, 0], [0, 0, 1]]
    >>> print(jf.geometry.Translation().residuals(shift, ([[0, 0]], [[3, 4]])))
    [4.]
    """

    sample_size = 1

    @property
    def freedom(self) -> int:  # type: ignore[override]
        return self.dimension

    def solve_linear(self, source: Array, target: Array) -> Array:
        eye = jnp.eye(self.dimension, dtype=source.dtype)[..., None]
        return jnp.broadcast_to(eye, (self.dimension, self.dimension, source.shape[-1]))

    def perturb_linear(self, linear: Array, step: Array) -> Array:
        return linear

    def is_degenerate(self, columns: Pair, inliers: Array, threshold: Array) -> Array:
        return jnp.zeros((), bool)


class Rigid(_Map):
    """x2 = R x1 + t for a rotation R, in two or three dimensions, as a homogeneous matrix.

    >>> import jaxfit as jf
    >>> quarter_turn = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    >>> print(jf.geometry.Rigid().residuals(quarter_turn, ([[2, 0]], [[0, 3]])))
    [1.]
    """

    @property
    def sample_size(self) -> int:  # type: ignore[override]
        return self.dimension

    @property
    def freedom(self) -> int:  # type: ignore[override]
        return 3 * (self.dimension - 1)

    def solve_linear(self, source: Array, target: Array) -> Array:
        if self.dimension == 3:
            return algebra.rotation_between(source, target)
        a, b = algebra.unit(source[:, 0]), algebra.unit(target[:, 0])
        return _plane_rotation(dot(a, b), a[0] * b[1] - a[1] * b[0])

    def perturb_linear(self, linear: Array, step: Array) -> Array:
        if self.dimension == 3:
            return perturb_rotation(linear, step[:3])
        return product(_plane_rotation(jnp.cos(step[0]), jnp.sin(step[0])), linear)


def _plane_rotation(cos: Array, sin: Array) -> Array:
    return jnp.stack([cos, -sin, sin, cos]).reshape(2, 2, *cos.shape)


class Similarity(Rigid):
    """x2 = s R x1 + t with s > 0, in two or three dimensions, as a homogeneous matrix.

    >>> import jaxfit as jf
    >>> doubled = [[2, 0, 0], [0, 2, 0], [0, 0, 1]]
    >>> print(jf.geometry.Similarity().residuals(doubled, ([[2, 1]], [[4, 3]])))
    [1.]
    """

    @property
    def freedom(self) -> int:  # type: ignore[override]
        return super().freedom + 1

    def solve_linear(self, source: Array, target: Array) -> Array:
        scale = jnp.sqrt(add(dot(target, target)) / add(dot(source, source)))
        return scale * super().solve_linear(source, target)

    def perturb_linear(self, linear: Array, step: Array) -> Array:
        return jnp.exp(step[-1]) * super().perturb_linear(linear, step)


class Affine(_Map):
    """x2 = L x1 + t for any L, in two or three dimensions, as a homogeneous matrix.

    >>> import jaxfit as jf
    >>> shear = [[1, 2, 0], [0, 1, 0], [0, 0, 1]]
    >>> print(jf.geometry.Affine().residuals(shear, ([[0, 1]], [[3, 1]])))
    [1.]
    """

    @property
    def sample_size(self) -> int:  # type: ignore[override]
        return self.dimension + 1

    @property
    def freedom(self) -> int:  # type: ignore[override]
        return self.dimension * (self.dimension + 1)

    def solve_linear(self, source: Array, target: Array) -> Array:
        scale = lax.rsqrt(add(dot(source, source)))
        corners = source[:, 1:] * scale
        cofactors = algebra.cofactors(corners)
        volume = dot(corners[0], cofactors[0])
        scale = jnp.where(jnp.abs(volume) > algebra.SLIVER**2, scale / volume, np.nan)
        return product(target[:, 1:], algebra.transposed(cofactors)) * scale

    def perturb_linear(self, linear: Array, step: Array) -> Array:
        return linear + step.reshape(linear.shape)

    def is_degenerate(self, columns: Pair, inliers: Array, threshold: Array) -> Array:
        # Only x1 has to fill its space. The threshold is in the units of x2.
        source, target = (jnp.trace(moments(part, inliers)) for part in columns)
        return is_flat(columns[0], inliers, self.dimension, threshold * jnp.sqrt(source / target))

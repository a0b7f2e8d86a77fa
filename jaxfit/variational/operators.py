"""Linear maps from the unknown image, `(C, *grid)`, to the data, `(C, ...)`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.fft import next_fast_len

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.reductions import compute_sum
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._image.resampling import sample_image
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._tracing.traced_function import TracedFunction

_POWER_STEPS = 20
# The power method approaches a norm from below.
_POWER_MARGIN = 1.1
# A kernel with more entries than this is applied by FFT.
_FEW_TAPS = 25


def transpose(linear: Callable[[Any], Any], like: Any) -> Callable[[Any], Any]:
    """The transpose of a linear function of arrays shaped like `like`."""
    return lambda y: jax.vjp(linear, jax.tree.map(jnp.zeros_like, like))[1](y)[0]


def to_planes(array: Array, has_channels: bool) -> Array:
    """From the caller's layout to channels first."""
    return jnp.moveaxis(array, -1, 0) if has_channels else array[None]


def from_planes(planes: Array, has_channels: bool) -> Array:
    return jnp.moveaxis(planes, 0, -1) if has_channels else planes[0]


def _probe(like: Array) -> Array:
    """An image with some of every frequency."""
    places = lax.iota(like.dtype, like.size).reshape(like.shape)
    return jnp.cos(places * places) + 0.5


class Operator(PyTreeNode):
    def __call__(self, image: Array) -> Array:
        raise NotImplementedError

    def transposed(self, values: Array, like: Array) -> Array:
        return transpose(self, like)(values)

    def bound(self, like: Array) -> Array:
        """A bound on the squared norm."""

        def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            image = self.transposed(self(state[0]), like)
            size = jnp.sqrt(compute_sum(image * image))
            return image * safe_reciprocal(size), size

        start = _probe(like), jnp.zeros((), like.dtype)
        return _POWER_MARGIN * run_fori_loop(_POWER_STEPS, step, start)[1]

    def diagonal(self, weights: Array, like: Array) -> Array:
        """A diagonal that stands in for AᵀWA in a preconditioner."""
        return jnp.full_like(like[0], self.bound(like) * jnp.mean(weights))


class Custom(Operator):
    """The caller's function, which sees the caller's layout."""

    function: TracedFunction
    has_channels: bool = static_field()

    def __call__(self, image: Array) -> Array:
        data = self.function(from_planes(image, self.has_channels))
        return to_planes(data, self.has_channels).astype(image.dtype)

    def is_linear(self, like: Array) -> Array:
        held = lax.stop_gradient(self)
        once, twice = held(_probe(like)), held(-2 * _probe(like))
        return jnp.max(jnp.abs(2 * once + twice)) <= 1e-4 * jnp.max(jnp.abs(once))


class _Averaging(Operator):
    def diagonal(self, weights: Array, like: Array) -> Array:
        ones = jnp.ones_like(like[:1])
        return jnp.abs(self.transposed(weights * self(ones), ones)[0])


class Samples(_Averaging):
    """Bilinear samples at `(n, 2)` points (x, y)."""

    points: Array

    def __call__(self, image: Array) -> Array:
        return sample_image(image, *self.points.T)

    def bound(self, like: Array) -> Array:
        return jnp.max(self.diagonal(jnp.ones_like(self.points[:, 0]), like))


class Blur(_Averaging):
    """Convolution without padding: the image is larger than the data by the kernel, less one."""

    kernel: Array

    def __call__(self, image: Array) -> Array:
        grid, reach = image.shape[1:], [size - 1 for size in self.kernel.shape]
        if self.kernel.size > _FEW_TAPS:
            sizes = [next_fast_len(size, real=True) for size in grid]
            spectrum = jnp.fft.rfftn(image, sizes, range(1, image.ndim))
            spectrum *= jnp.fft.rfftn(self.kernel, sizes, range(self.kernel.ndim))
            whole = jnp.fft.irfftn(spectrum, sizes, range(1, image.ndim))
            return whole[:, *map(slice, reach, grid)]
        parts = [
            self.kernel[tap]
            * image[:, *map(slice, np.subtract(reach, tap), np.subtract(grid, tap))]
            for tap in np.ndindex(self.kernel.shape)
        ]
        return sum(parts[1:], parts[0])

    def transposed(self, values: Array, like: Array) -> Array:
        if self.kernel.size > _FEW_TAPS:
            return super().transposed(values, like)
        # JAX's own transpose pads the image once for each tap.
        margins = [(0, 0), *((size - 1, size - 1) for size in self.kernel.shape)]
        padded = materialize_result(lambda: jnp.pad(values, margins))
        return materialize_result(lambda: Blur(jnp.flip(self.kernel))(padded))

    def bound(self, like: Array) -> Array:
        return jnp.sum(jnp.abs(self.kernel)) ** 2

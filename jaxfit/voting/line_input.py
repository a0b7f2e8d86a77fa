"""What `lines` votes on: an edge map or a list of points, as voters on a grid."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Status
from jaxfit._solver.result_builder import select_status
from jaxfit.voting import bitmaps
from jaxfit.voting.edges import EdgeResult, at, edge_points
from jaxfit.voting.limits import check_image
from jaxfit.voting.options import as_pair
from jaxfit.voting.points import Chunk, Voters


class Evidence(PyTreeNode):
    """A map `(H, W)` or points `(n, 2)`, with what is known of each pixel or point.

    Attributes:
        size: The width and height of the frame, if there is one.
    """

    data: Array
    weights: Array | None = None
    directions: Array | None = None
    gradient: Array | None = None
    offsets: Array | None = None
    status: Any = None
    is_map: bool = static_field(default=True)
    size: tuple[float, float] | None = static_field(default=None)

    def cleaned(self) -> "Evidence":
        """With a `status`, with what does not vote zeroed, and a map's values as weights."""
        data, weights, directions = self.data, self.weights, self.directions
        live: Any = True if weights is None else weights != 0
        finite, valid = jnp.ones((), bool), jnp.ones((), bool)
        if weights is not None:
            finite, valid = jnp.isfinite(weights).all(), ~jnp.any(weights < 0)
        if data.dtype != bool:
            data = jnp.where(live if self.is_map else jnp.asarray(live)[..., None], data, 0)
            finite &= jnp.isfinite(data).all()
        if self.is_map and data.dtype != bool:
            valid &= ~jnp.any(data < 0)
        if not self.is_map and self.size is not None:
            valid &= ~jnp.any((data < -0.5) | (data > np.asarray(self.size, data.dtype)))
        if directions is not None:
            directions = jnp.where(live & (data != 0) if self.is_map else live, directions, 0)
            finite &= jnp.isfinite(directions).all()
        earlier = 0 if self.status is None else self.status
        status = select_status(
            (~valid, Status.INVALID), (~finite, Status.NONFINITE), default=earlier
        )
        held = (None if data.dtype == bool else data), weights, directions
        values, weights, directions = jax.tree.map(lambda a: jnp.where(status == 0, a, 0), held)
        data = data if values is None else values
        if self.is_map and data.dtype != bool:
            brightest = data.max()
            shares = data / jnp.where(brightest > 0, brightest, 1)
            weights = shares if weights is None else shares * weights.astype(shares.dtype)
        elif self.is_map and weights is not None:
            weights = jnp.where(data, weights, 0)
        return self.replace(data=data, weights=weights, directions=directions, status=status)

    @property
    def live(self) -> Array:
        if self.weights is not None:
            return self.weights > 0
        return self.data if self.is_map else jnp.ones(len(self.data), bool)

    def frame(self, dtype: np.dtype) -> tuple[Array, Array]:
        """The centre and half-sides of a box around the points: a square, if there is no frame."""
        if self.size is not None:
            size = np.asarray(self.size, dtype)
            return jnp.asarray(size // 2), jnp.asarray(size / 2)
        points = validation.fill_masked_rows(lax.stop_gradient(self.data), self.live)
        low, high = points.min(0), points.max(0)
        half = jnp.max(high - low) / 2
        return (low + high) / 2, jnp.full(2, jnp.where(half > 0, half, 1))

    def voters(self, origin: Array, *, every: bool = False) -> Voters:
        """The points about `origin`. With `every`, blank pixels are among them, at weight zero."""
        dtype = origin.dtype
        weights = self.live if self.weights is None else self.weights

        def finish(chunk: Chunk, pick: Any) -> Chunk:
            if self.directions is not None:
                angles = pick(self.directions)
                chunk = chunk._replace(nx=jnp.cos(angles), ny=jnp.sin(angles))
            weight = pick(weights).astype(dtype)
            return chunk._replace(x=chunk.x - origin[0], y=chunk.y - origin[1], weight=weight)

        def describe(x: Array, y: Array) -> Chunk:
            chunk = Chunk(x.astype(dtype), y.astype(dtype), x)
            if self.gradient is not None and self.offsets is not None:
                both = self.gradient.reshape(-1, self.data.shape[1])
                gx, gy = at(both, x, y), at(both, x, y + len(self.data))
                chunk = edge_points(x, y, gx, gy, at(self.offsets, x, y))
            return finish(chunk, lambda image: at(image, x, y))

        if not self.is_map:
            x, y = jnp.where(self.live[:, None], self.data, origin).T
            return Voters.every(finish(Chunk(x, y, x), lambda rows: rows))
        if every:
            y, x = jnp.divmod(lax.iota(np.int32, self.data.size), self.data.shape[1])
            return Voters.every(describe(x, y))
        return Voters.listed(bitmaps.pack(self.live), describe)


def as_evidence(edges: Any, weights: Any, directions: Any, size: Any) -> tuple[Evidence, np.dtype]:
    """Check the data of `lines`, and pick the working precision."""
    known = {}
    if isinstance(edges, EdgeResult):
        known = {"gradient": edges.gradient, "offsets": edges.offsets, "status": edges.status}
        edges = edges.value
    dtype = validation.infer_float_dtype(edges, weights, directions, known)
    data = validation.as_array("edges", edges)
    if data.ndim == 3 and data.shape[1:] == (1, 2):
        data = data[:, 0]
    is_map = data.dtype == bool or data.shape[1:] != (2,)
    if data.ndim != 2 or (is_map and data.size == 0):
        raise ValueError(f"`edges` must be a map (H, W) or points (n, 2), not {data.shape}")
    if is_map:
        check_image("edges", data.shape)
    shape = data.shape if is_map else data.shape[:1]
    weights = validation.as_weights(weights, dtype, [shape])
    if directions is not None:
        directions = validation.as_floats("directions", directions, dtype)
        if directions.shape != shape:
            raise ValueError(f"`directions` must have shape {shape}, not {directions.shape}")
    if is_map:
        if size is not None:
            raise ValueError("`size` is for points; a map has its own")
        size = float(shape[1]), float(shape[0])
        if data.dtype != bool:
            data = validation.as_floats("edges", data, dtype)
        elif isinstance(data, np.ndarray):
            data = data.copy()
    else:
        size = None if size is None else as_pair("size", size, least=1)
        data = validation.as_data("edges", data, dtype, weights, row_axis=0)
        if not len(data):  # one dead row stands in
            data, weights, directions = np.zeros((1, 2), dtype), np.zeros(1, dtype), None
    return Evidence(data, weights, directions, **known, is_map=is_map, size=size), dtype


def reach(size: tuple[float, float], form: str) -> int:
    """A bound on the distance, or the intercept, of a line through a frame, from its centre."""
    half = size[0] / 2 + 1, size[1] / 2 + 1
    return math.ceil(math.hypot(*half) if form == "polar" else sum(half))

"""Parameters as users hold them, a pytree, and as the solver moves them, a vector."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree, PyTreeNode
from jaxfit._linalg.rotations import Rotation, is_rotation, perturb_rotation


def _shape(leaf: Any) -> tuple[int, ...]:
    return leaf.matrix.shape[:-1] if isinstance(leaf, Rotation) else leaf.shape


class Chart(PyTreeNode):
    """Flat coordinates: a plain leaf is its own, and a rotation's are w in exp(w) R₀.

    One chart serves a whole solve, since every rotation is within π of R₀, where it is regular.
    """

    centre: PyTree

    @property
    def leaves(self) -> list[Any]:
        return jax.tree.leaves(self.centre, is_leaf=is_rotation)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [_shape(leaf) for leaf in self.leaves]

    @property
    def is_angle(self) -> np.ndarray:
        """Which coordinates belong to a rotation."""
        sizes = [math.prod(shape) for shape in self.shapes]
        return np.repeat([isinstance(leaf, Rotation) for leaf in self.leaves], sizes)

    def origin(self) -> Array:
        """The coordinates of `centre`."""
        return self.join(
            [
                jnp.zeros(_shape(x), x.matrix.dtype) if isinstance(x, Rotation) else x
                for x in self.leaves
            ]
        )

    def join(self, parts: Sequence[Any]) -> Array:
        """One vector from a part a leaf, each broadcast to that leaf's shape."""
        pairs = zip(parts, self.shapes, strict=True)
        return jnp.concatenate([jnp.broadcast_to(part, shape).ravel() for part, shape in pairs])

    def split(self, vector: Array) -> list[Array]:
        """The inverse of `join`."""
        ends = itertools.pairwise([0, *itertools.accumulate(map(math.prod, self.shapes))])
        return [vector[a:b].reshape(shape) for (a, b), shape in zip(ends, self.shapes, strict=True)]

    def tree(self, parts: Sequence[Any]) -> PyTree:
        """`parts` in the structure of `centre`."""
        return jax.tree.unflatten(jax.tree.structure(self.centre, is_leaf=is_rotation), parts)

    def point(self, parts: Sequence[Array]) -> PyTree:
        """The parameters at these coordinates."""
        return self.tree(
            [
                Rotation(perturb_rotation(leaf.matrix, part))
                if isinstance(leaf, Rotation)
                else part
                for leaf, part in zip(self.leaves, parts, strict=True)
            ]
        )


class Limits(PyTreeNode):
    """Bounds and fixed parameters, each a part a leaf (see `Chart.join`), or None if not given."""

    low: list[Any] | None = None
    high: list[Any] | None = None
    fixed: list[Any] | None = None


def as_parameters(name: str, start: PyTree, dtype: np.dtype) -> PyTree:
    """The starting point with every leaf an array of `dtype`."""
    start = validation.map_arrays(lambda leaf: validation.as_floats(name, leaf, dtype), start)
    for leaf in Chart(start).leaves:
        if isinstance(leaf, Rotation):
            _check_rotation(name, leaf.matrix)
    if not any(leaf.size for leaf in jax.tree.leaves(start)):
        raise ValueError(f"`{name}` holds no parameters")
    return start


def _check_rotation(name: str, matrix: Any) -> None:
    if matrix.shape[-2:] != (3, 3):
        raise ValueError(f"a Rotation in `{name}` must have shape (..., 3, 3), not {matrix.shape}")
    if isinstance(matrix, np.ndarray) or validation.is_concrete(matrix):
        host = np.asarray(matrix)
        skewed = np.abs(host @ host.mT - np.eye(3)) > 1e-3
        if skewed.any() or (np.linalg.det(np.nan_to_num(host)) < 0).any():
            raise ValueError(f"a Rotation in `{name}` must be orthogonal, with determinant 1")


def as_limits(bounds: Any, fixed: Any, start: PyTree, dtype: np.dtype) -> Limits:
    """The options `bounds` and `fixed`, checked against the parameters `start`."""
    low = high = None
    if bounds is not None:
        pair = validation.as_bounds_pair(bounds)
        low, high = (
            [
                validation.as_floats("bounds", part, dtype)
                for part in _spread("bounds", *side, start)
            ]
            for side in zip(pair, (-np.inf, np.inf), strict=True)
        )
        for below, above in zip(low, high, strict=True):
            concrete = validation.is_concrete(below) and validation.is_concrete(above)
            if concrete and not (np.asarray(below) <= np.asarray(above)).all():
                raise ValueError("`bounds` must be (low, high) with low <= high, and no NaN")
    if fixed is not None:
        names = [fixed] if isinstance(fixed, str) else fixed
        listed = isinstance(names, (list, tuple, set)) and all(isinstance(n, str) for n in names)
        fixed = _spread("fixed", dict.fromkeys(names, True) if listed else fixed, False, start)
        if any(part.dtype != bool for part in fixed):
            raise TypeError("`fixed` must hold booleans, one a parameter, or names")
    return Limits(low, high, fixed)


def _spread(name: str, spec: Any, default: Any, node: PyTree) -> list[Any]:
    """A part for each leaf of `node`, from a `spec` that may stop short of the leaves."""
    if spec is None or (isinstance(spec, Mapping) and not spec):
        spec = default
    if isinstance(node, Rotation) or hasattr(node, "shape"):
        if isinstance(spec, Mapping):
            raise ValueError(f"`{name}` gives names, but these parameters are not in a dict")
        if isinstance(spec, (list, tuple)):
            spec = [default if item is None else item for item in spec]
        part = validation.as_array(name, spec)
        shape = _shape(node)
        trailing = zip(part.shape[::-1], shape[::-1], strict=False)
        if part.ndim > len(shape) or any(have not in (1, want) for have, want in trailing):
            raise ValueError(f"`{name}` has shape {part.shape}, for parameters of shape {shape}")
        if isinstance(node, Rotation) and name == "bounds":
            if isinstance(part, np.ndarray) and np.isinf(part).all():
                return [part]
            raise ValueError("`bounds` cannot apply to a Rotation; give them for the other leaves")
        return [part]
    children = _children(node)
    if getattr(spec, "shape", None) in ((), (1,)) or np.isscalar(spec):
        whole = spec.reshape(()) if hasattr(spec, "reshape") else spec
        specs = [whole] * len(children)
    elif isinstance(node, Mapping):
        if not isinstance(spec, Mapping) or not spec.keys() <= node.keys():
            raise ValueError(f"`{name}` must be a scalar or a dict with keys among {list(node)}")
        specs = [spec.get(path[0].key) for path, _ in children]
    else:
        specs = list(spec) if hasattr(spec, "__len__") else [c for _, c in _children(spec)]
        if isinstance(spec, Mapping) or len(specs) != len(children):
            raise ValueError(f"`{name}` must be a scalar or have {len(children)} entries in order")
    pairs = zip(specs, children, strict=True)
    return [part for item, (_, child) in pairs for part in _spread(name, item, default, child)]


def _children(node: PyTree) -> list[tuple[Any, PyTree]]:
    return jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)

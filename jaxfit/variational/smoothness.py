"""Smoothness terms: what the differences between neighbouring pixels cost."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core import validation
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._image.filters import (
    compute_forward_difference,
    compute_gradient,
    make_axis_offset,
    shift_array,
)
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit.variational.penalty import Penalty, Vectors, scaled
from jaxfit.variational.stencil import Offset, Stencil

# A crease keeps this share of the stiffness, so that a thick one is still determined.
_CREASE_STIFFNESS = 1e-4
# TGV's slopes are held in this unit, which evens out their steps with the image's.
_SLOPE_UNIT = 0.25

# A weight for each axis of the grid, on the edge from each pixel to the next; or None, for ones.
Edges = tuple[Array, ...] | None


class Term(NamedTuple):
    """Σ penalty(differences(x)), where x is the image followed by any auxiliary fields."""

    differences: Callable[[Vectors], Vectors]
    penalty: Penalty


class Smoothness(PyTreeNode):
    """Base class of the smoothness terms. Channels are coupled: a norm runs over all of them."""

    order: ClassVar[int] = 1

    def terms(self, strength: Array, edges: Edges, grid: tuple[int, ...]) -> list[Term]:
        raise NotImplementedError

    def bound(self, ndim: int) -> float:
        """A bound on the squared norm of all the terms' differences together."""
        return (4 * ndim) ** self.order

    def unknowns(self, image: Array) -> Vectors:
        return (image,)

    def checked(self, dtype: np.dtype, grid: tuple[int, ...]) -> "Smoothness":
        """With its fields checked and cast."""
        return self


class Quadratic(Smoothness):
    """A sum of weighted squares of differences."""

    def stiffness(self, edges: Edges, ones: Array) -> dict[tuple[int, ...], Array]:
        """The weight of each difference, by the axes along which it is taken."""
        raise NotImplementedError

    def terms(self, strength: Array, edges: Edges, grid: tuple[int, ...]) -> list[Term]:
        def differences(axes: tuple[int, ...], x: Vectors) -> Vectors:
            first = compute_forward_difference(x[0], axes[0])
            return (
                compute_forward_difference(first, axes[1], axes[0] == axes[1])
                if axes[1:]
                else first,
            )

        return [
            Term(functools.partial(differences, axes), Penalty(strength * weight))
            for axes, weight in self.stiffness(edges, jnp.ones(grid, strength.dtype)).items()
        ]

    def stencil(self, strength: Array, edges: Edges, row_sums: Array) -> Stencil:
        """The Hessian, with `row_sums` added to its diagonal."""
        ndim, couplings = row_sums.ndim, dict[Offset, Array]()
        for axes, weight in self.stiffness(edges, jnp.ones_like(row_sums)).items():
            taps = dict[Offset, int]()
            for moves in itertools.product((0, 1), repeat=len(axes)):
                place = tuple(int(np.dot(moves, np.equal(axes, a))) for a in range(-ndim, 0))
                taps[place] = taps.get(place, 0) + (-1) ** sum(moves)
            inside = shift_array(jnp.ones_like(row_sums), max(taps, key=sum)) * strength * weight
            for (row, a), (column, b) in itertools.permutations(taps.items(), 2):
                offset = tuple(j - i for i, j in zip(row, column, strict=True))
                entry = a * b * shift_array(inside, [-i for i in row])
                couplings[offset] = couplings.get(offset, 0) + entry
        return Stencil.of(couplings, row_sums)


class Membrane(Quadratic):
    """½ Σ weight · ‖u_p - u_q‖² over the edges."""

    def stiffness(self, edges: Edges, ones: Array) -> dict[tuple[int, ...], Array]:
        return {(axis,): ones if edges is None else edges[axis] for axis in range(-ones.ndim, 0)}


class ThinPlate(Quadratic):
    """½ Σ (u_xx² + 2 u_xy² + u_yy²), which planes do not pay.

    A second difference has the least weight of the edges that it spans.

    Attributes:
        creases: A boolean map of the pixels at which the plate may fold.
    """

    creases: Any = None

    order = 2

    def stiffness(self, edges: Edges, ones: Array) -> dict[tuple[int, ...], Array]:
        weights: dict[tuple[int, ...], Array] = {}
        for a, b in itertools.combinations_with_replacement(range(-ones.ndim, 0), 2):
            weight = ones
            if edges is not None:
                spanned = (
                    edges[a],
                    shift_array(edges[a], make_axis_offset(b)),
                    edges[b],
                    shift_array(edges[b], make_axis_offset(a)),
                )
                weight = functools.reduce(jnp.minimum, spanned)
            if self.creases is not None:
                folds, other = (
                    shift_array(self.creases, make_axis_offset(axis)) for axis in (a, b)
                )
                if a != b:  # a crease bends the cells whose diagonal it follows
                    folds = (folds & other) | (
                        self.creases & shift_array(folds, make_axis_offset(b))
                    )
                weight = jnp.where(folds, _CREASE_STIFFNESS * weight, weight)
            weights[a, b] = weight * (1 if a == b else 2)
        return weights

    def checked(self, dtype: np.dtype, grid: tuple[int, ...]) -> "ThinPlate":
        return self if self.creases is None else ThinPlate(as_mask("creases", self.creases, grid))


class TV(Smoothness):
    """Total variation: Σ ‖weights · ∇u‖ over the pixels, with forward differences.

    Attributes:
        isotropic: If False, each axis is counted on its own: Σ weight · ‖u_p - u_q‖.
    """

    isotropic: bool = static_field(default=True)

    def terms(self, strength: Array, edges: Edges, grid: tuple[int, ...]) -> list[Term]:
        if self.isotropic:
            return [_weighted(lambda x: compute_gradient(x[0], len(grid)), strength, edges)]
        return [
            _weighted(
                lambda x, axis=axis: (compute_forward_difference(x[0], axis),),  # type: ignore[misc]
                strength,
                edges and (edges[axis],),
            )
            for axis in range(-len(grid), 0)
        ]


class HuberTV(Smoothness):
    """TV with its corner rounded: a gradient of length g < `scale` costs g² / (2 · scale).

    A longer one costs g - scale / 2. Gentle slopes stay slopes, where TV makes steps of them.
    """

    scale: Any

    def terms(self, strength: Array, edges: Edges, grid: tuple[int, ...]) -> list[Term]:
        return [_weighted(lambda x: compute_gradient(x[0], len(grid)), strength, edges, self.scale)]

    def checked(self, dtype: np.dtype, grid: tuple[int, ...]) -> "HuberTV":
        return HuberTV(validation.as_option("smoothness.scale", self.scale, dtype, ends="()"))


class TGV(Smoothness):
    """Total generalised variation: the least Σ ‖weights · (∇u - v)‖ + ratio · ‖sym ∇v‖ over v.

    It keeps edges as TV does, and planes cost nothing.
    """

    ratio: Any = 2.0

    order = 2

    def terms(self, strength: Array, edges: Edges, grid: tuple[int, ...]) -> list[Term]:
        axes = range(-len(grid), 0)

        def jumps(x: Vectors) -> Vectors:
            return tuple(compute_forward_difference(x[0], a) - _SLOPE_UNIT * x[a] for a in axes)

        def bends(x: Vectors) -> Vectors:
            mixed = (
                (compute_forward_difference(x[a], b) + compute_forward_difference(x[b], a))
                * 0.5**0.5
                for a, b in itertools.combinations(axes, 2)
            )
            return *(compute_forward_difference(x[a], a, skip=1) for a in axes), *mixed

        bending = Penalty(slope=strength * self.ratio * _SLOPE_UNIT)
        return [_weighted(jumps, strength, edges), Term(bends, bending)]

    def bound(self, ndim: int) -> float:
        return 4 * ndim + _SLOPE_UNIT * (4 * ndim) ** 0.5 + _SLOPE_UNIT**2

    def unknowns(self, image: Array) -> Vectors:
        return image, *scaled(compute_gradient(image, image.ndim - 1), 1 / _SLOPE_UNIT)

    def checked(self, dtype: np.dtype, grid: tuple[int, ...]) -> "TGV":
        return TGV(validation.as_option("smoothness.ratio", self.ratio, dtype, ends="()"))


def _weighted(
    differences: Callable[[Vectors], Vectors], strength: Array, edges: Edges, knee: Any = None
) -> Term:
    """The norm of weighted differences. Each pixel's largest weight moves into the penalty, so
    that pixels with small weights converge as fast as the others."""
    if edges is None:
        return Term(differences, Penalty(None if knee is None else strength / knee, strength))
    largest = lax.stop_gradient(functools.reduce(jnp.maximum, edges))
    shares = scaled(edges, safe_reciprocal(largest))
    return Term(
        lambda x: tuple(map(jnp.multiply, shares, differences(x))),
        Penalty(None if knee is None else strength * largest**2 / knee, strength * largest),
    )


def as_mask(name: str, mask: Any, grid: tuple[int, ...]) -> Any:
    """A map of the grid's shape, as booleans: True where it is not zero."""
    array = validation.as_array(name, mask)
    if array.shape != grid:
        raise ValueError(f"`{name}` must have shape {grid}, not {array.shape}")
    return array != 0

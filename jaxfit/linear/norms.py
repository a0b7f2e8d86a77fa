"""The 1-, 2- and Chebyshev norms, each as the variables that an interior-point method keeps for it.

A norm of r is the largest yᵀr over a dual ball. Each class holds y, strictly inside that ball, and
pairs of variables whose products the method drives to zero together. An instance also stands for
a step in those variables. `step` is Newton's: if r moves by `shift`, it aims each product at
`target`, less what the predictor's step `guess` shows a linear model to miss.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._backend.reductions import compute_sum, compute_sums
from jaxfit._linalg.safe_math import safe_reciprocal, safe_sqrt


class Curvature(NamedTuple):
    """How y follows r: by the matrix diag(`diagonal`) - `bend` bendᵀ.

    `rest` is 1 - Σ bend² / diagonal, computed without cancellation.
    """

    diagonal: Array
    bend: Array | None = None
    rest: Any = None


class Local(NamedTuple):
    """What a step needs to know of the current point, besides the norm's own variables."""

    r: Array
    softness: Array | None
    curvature: Curvature


class Face(NamedTuple):
    """Where a solution sits on a norm: the rows held at a corner, y, and each row's side.

    Of a pair whose product vanishes, the one that is heading for zero fell more in the last step.
    """

    corner: Array
    y: Array
    side: Array


class Pairs(NamedTuple):
    """Shape `(n,)` each: two constraints a row, with their multipliers a, b and slacks u, v."""

    a: Array
    b: Array
    u: Array
    v: Array

    def product(self) -> Array:
        return compute_sum(self.a * self.u + self.b * self.v)

    def fall(self, move: "Pairs") -> Array:
        """One over the length of `move` that reaches the boundary."""
        a, b, u, v = (-shift / value for shift, value in zip(move, self, strict=True))
        return jnp.max(jnp.maximum(jnp.maximum(a, b), jnp.maximum(u, v)))

    def aims(self, target: Array) -> tuple[Array, Array]:
        """For a predictor's step: the products that its corrector aims for."""
        return target - self.a * self.u, target - self.b * self.v

    def tightened(self, before: "Pairs") -> Array:
        """Whether a row's least slack fell by more than its multipliers."""
        slack = jnp.minimum(self.u, self.v) / jnp.minimum(before.u, before.v)
        return slack < (self.a + self.b) / (before.a + before.b)


class Sum(NamedTuple):
    """‖r‖₁. A `softness` q makes it Huber's loss, r² / 2q within |r| < q.

    The slacks are 1 - y and 1 + y, and the multipliers are the two signed parts of r - qy.
    """

    y: Array
    pairs: Pairs

    @staticmethod
    def value(r: Array, softness: Array | None = None) -> Array:
        if softness is None:
            return compute_sum(jnp.abs(r))
        inside = 0.5 * r * (r * safe_reciprocal(softness))
        return compute_sum(jnp.where(jnp.abs(r) < softness, inside, jnp.abs(r) - 0.5 * softness))

    @staticmethod
    def dual_norm(y: Array) -> Array:
        return jnp.max(jnp.abs(y))

    @classmethod
    def start(cls, r: Array, cost: Array) -> Self:
        margin, ones = cost / len(r), jnp.ones_like(r)
        parts = jnp.maximum(r, 0) + margin, jnp.maximum(-r, 0) + margin
        return cls(jnp.zeros_like(r), Pairs(*parts, ones, ones))

    def curvature(self, softness: Any) -> Curvature:
        a, b, u, v = self.pairs
        soft = 0 if softness is None else softness * u * v
        return Curvature(u * v / (a * v + b * u + soft))

    def step(self, local: Local, shift: Array, target: Array, guess: Self) -> Self:
        (a, b, u, v), aims = self.pairs, guess.pairs.aims(target)
        r = local.r if local.softness is None else local.r - local.softness * self.y
        up, down = aims[0] / u, aims[1] / v
        move = local.curvature.diagonal * (r - up + down + shift)
        parts = up + a * (move / u - 1), down - b * (move / v + 1)
        return type(self)(move, Pairs(*parts, -move, move))

    def face(self, before: Self) -> Face:
        return Face(~self.pairs.tightened(before.pairs), self.y, jnp.sign(self.y))

    @staticmethod
    def lagrangian(r: Array, face: Face, y: Array, level: Array) -> Array:
        """The norm on a face, with multipliers `y` holding the corner rows in place."""
        return jnp.sum(jnp.where(face.corner, y, face.side) * r)


class Peak(NamedTuple):
    """‖r‖∞: the least level t with -t ≤ r ≤ t.

    The slacks are t - r and t + r. The multipliers are the two signed parts of y, and sum to one.
    """

    y: Array
    pairs: Pairs

    @staticmethod
    def value(r: Array, softness: None = None) -> Array:
        return jnp.max(jnp.abs(r))

    @staticmethod
    def dual_norm(y: Array) -> Array:
        return compute_sum(jnp.abs(y))

    @classmethod
    def start(cls, r: Array, cost: Array) -> Self:
        level, share = cls.value(r) + 0.1 * cost, jnp.full_like(r, 0.5 / len(r))
        return cls(jnp.zeros_like(r), Pairs(share, share, level - r, level + r))

    def curvature(self, softness: Any) -> Curvature:
        up, down = self.pairs.a / self.pairs.u, self.pairs.b / self.pairs.v
        stiffness, shared = compute_sums([up + down, 4 * up * (down / (up + down))])
        return Curvature(up + down, (up - down) / jnp.sqrt(stiffness), shared / stiffness)

    def step(self, local: Local, shift: Array, target: Array, guess: Self) -> Self:
        (a, b, u, v), aims = self.pairs, guess.pairs.aims(target)
        up, down = (aims[0] + a * shift) / u, (aims[1] - b * shift) / v
        mass, stiffness = compute_sums([up + down, local.curvature.diagonal])
        rise = (mass - 1) / stiffness
        da, db = up - a * (rise / u + 1), down - b * (rise / v + 1)
        return type(self)(da - db, Pairs(da, db, rise - shift, rise + shift))

    def face(self, before: Self) -> Face:
        side = jnp.round(self.y / (self.pairs.a + self.pairs.b))
        return Face(self.pairs.tightened(before.pairs), self.y, side)

    @staticmethod
    def lagrangian(r: Array, face: Face, y: Array, level: Array) -> Array:
        return level + jnp.sum(jnp.where(face.corner, y, 0) * (r - face.side * level))


class Point(NamedTuple):
    """A point of the second-order cone, where `head` ≥ ‖`tail`‖."""

    head: Array
    tail: Array

    def against(self, other: "Point") -> Array:
        """The Lorentz product."""
        return self.head * other.head - compute_sum(self.tail * other.tail)

    def depth(self) -> Array:
        """The Lorentz product with itself, which rounding cannot bring to zero."""
        # As a difference of squares it would round differently in each kernel that recomputes it.
        length, floor = Length.value(self.tail), float(np.finfo(self.head.dtype).eps) * self.head
        return jnp.maximum(self.head - length, floor) * (self.head + length)

    def boost(self, axis: "Point", sign: int) -> "Point":
        """The hyperbolic rotation that takes (1, 0) to `axis`, or with `sign` -1 its inverse."""
        along = compute_sum(axis.tail * self.tail)
        tail = self.tail + axis.tail * (sign * self.head + along / (1 + axis.head))
        return Point(axis.head * self.head + sign * along, tail)


class Cones(NamedTuple):
    """The one pair of the 2-norm: (t, r) and (1, -y)."""

    primal: Point
    dual: Point

    def product(self) -> Array:
        return self.primal.head * self.dual.head + compute_sum(self.primal.tail * self.dual.tail)

    def fall(self, move: "Cones") -> Array:
        """One over the length of `move` that reaches the boundary."""
        rates = []
        for point, shift in zip(self, move, strict=True):
            depth, slope = point.depth(), point.against(shift)
            spread = safe_sqrt(jnp.maximum(slope * slope - depth * shift.against(shift), 0))
            rates.append((spread - slope) / depth)
        return jnp.maximum(*rates)

    def scaling(self) -> tuple[Point, Array]:
        """Nesterov and Todd's: an axis, and a ratio. Two boosts and that take dual to primal."""
        first, second = jnp.sqrt(self.primal.depth()), jnp.sqrt(self.dual.depth())
        size = jnp.sqrt(2 + 2 * jnp.maximum(self.product() / (first * second), 1))
        tail = (self.primal.tail / first - self.dual.tail / second) / size
        return Point(jnp.sqrt(1 + compute_sum(tail * tail)), tail), first / second


class Length(NamedTuple):
    """‖r‖₂: the least t with (t, r) in the second-order cone."""

    y: Array
    pairs: Cones

    @staticmethod
    def value(r: Array, softness: None = None) -> Array:
        return safe_sqrt(compute_sum(r * r))

    @staticmethod
    def dual_norm(y: Array) -> Array:
        return Length.value(y)

    @classmethod
    def start(cls, r: Array, cost: Array) -> Self:
        y = jnp.zeros_like(r)
        return cls(y, Cones(Point(cls.value(r) + 0.5 * cost, r), Point(jnp.ones_like(cost), y)))

    def curvature(self, softness: Any) -> Curvature:
        axis, ratio = self.pairs.scaling()
        rest = 1 / (1 + 2 * compute_sum(axis.tail * axis.tail))
        bend = axis.tail * jnp.sqrt(2 * rest / ratio)
        return Curvature(jnp.ones_like(bend) / ratio, bend, rest)

    def step(self, local: Local, shift: Array, target: Array, guess: Self) -> Self:
        (primal, dual), (axis, ratio) = self.pairs, self.pairs.scaling()
        # The aim is the Jordan product's: solved where both points are `middle`, and boosted back.
        middle = dual.boost(axis, 1)
        first, second = guess.pairs.primal.boost(axis, -1), guess.pairs.dual.boost(axis, 1)
        miss = Point(
            Cones(first, second).product(), first.head * second.tail + second.head * first.tail
        )
        head = middle.against(miss) / dual.depth()
        miss = Point(head, (miss.tail - head * middle.tail) / middle.head).boost(axis, 1)
        centring = target / dual.depth()
        force = shift + primal.tail + miss.tail - centring * self.y
        along = compute_sum(axis.tail * force) * local.curvature.rest
        move = (force - 2 * along * axis.tail) / ratio
        rise = centring - primal.head - miss.head + 2 * axis.head * along
        return type(self)(move, Cones(Point(rise, shift), Point(jnp.zeros_like(rise), -move)))

    def face(self, before: Self) -> Face:
        room = self.pairs.dual.depth() / before.pairs.dual.depth()
        corner = self.pairs.primal.head / before.pairs.primal.head < room
        return Face(jnp.broadcast_to(corner, self.y.shape), self.y, jnp.zeros_like(self.y))

    @staticmethod
    def lagrangian(r: Array, face: Face, y: Array, level: Array) -> Array:
        return jnp.where(face.corner[0], jnp.sum(y * r), Length.value(r))


Norm = Any  # Sum, Peak or Length
NORMS: dict[float, Norm] = {1: Sum, 2: Length, np.inf: Peak}

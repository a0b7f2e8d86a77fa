"""An energy as a saddle-point problem, with Chambolle and Pock's update and its duality gap."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.reductions import compute_sum
from jaxfit.losses import Absolute, Huber, Squared
from jaxfit.variational.energy import Energy
from jaxfit.variational.operators import transpose
from jaxfit.variational.penalty import Penalty, Vectors, length, plus, scaled
from jaxfit.variational.smoothness import TGV

# Updates in a step, after which progress is measured.
UPDATES = 10
_RELAXATION = 1.8
# The share of the data term's convexity that the acceleration counts on.
_CONVEXITY = 0.5

Duals = tuple[Vectors, ...]
# The primal variables, and the dual ones of each term.
Point = tuple[Vectors, Duals]


def is_accelerated(energy: Energy) -> bool:
    plain = energy.weights is None and energy.operator is None
    return plain and isinstance(energy.loss, Squared) and not isinstance(energy.smoothness, TGV)


class Saddle(NamedTuple):
    """min over x, max over y of misfit(x - data) - ⟨push, x⟩ + Σ ⟨y, Kx - target⟩ - conjugate(y).

    With an operator the data term is one more K, scaled by `gain` to the norm of the others.
    `data`, `push` and each target may be None, for zero.
    """

    energy: Energy
    gain: Array | None
    misfit: Any
    penalties: list[Any]
    data: Array | None
    targets: tuple[Vectors | None, ...]
    push: Vectors | None = None

    @classmethod
    def of(cls, energy: Energy, gain: Array | None, weights: Array | None) -> Self:
        """With `weights`, they and a square stand in for the loss."""
        unit = 1 if gain is None else 1 / gain
        if weights is None:
            weights = jnp.ones_like(energy.strength) if energy.weights is None else energy.weights
        misfit = Penalty(weights * unit**2)
        if isinstance(energy.loss, Absolute):
            misfit = Penalty(slope=weights * unit)
        elif isinstance(energy.loss, Huber):
            misfit = Penalty(weights * unit**2, weights * energy.loss.scale * unit)
        penalties = [term.penalty for term in energy.terms()]
        none = (None,) * len(penalties)
        if gain is None:
            return cls(energy, gain, misfit, penalties, energy.data, none)
        return cls(energy, gain, None, [*penalties, misfit], None, (*none, (gain * energy.data,)))

    @property
    def bound(self) -> float:
        """On the squared norm of K."""
        return self.energy.smoothness.bound(len(self.energy.grid)) * (1 if self.gain is None else 2)

    def _differences(self, x: Vectors) -> Duals:
        return tuple(term.differences(x) for term in self.energy.terms())

    def linear(self, x: Vectors) -> Duals:
        """Kx."""
        rough = self._differences(x)
        return rough if self.gain is None else (*rough, (self.gain * self.energy.predict(x[0]),))

    def forces(self, point: Point) -> Vectors:
        """Kᵀy."""
        x, y = point
        if self.gain is None:
            return transpose(self._differences, x)(y)
        image, *others = transpose(self._differences, x)(y[:-1])
        return image + self.gain * self.energy.pull_back(y[-1][0]), *others

    def arguments(self, x: Vectors) -> Duals:
        """What each penalty is applied to."""
        pairs = zip(self.linear(x), self.targets, strict=True)
        return tuple(part if target is None else plus(part, target, -1) for part, target in pairs)

    def lowered(self, point: Point, step: Array) -> Vectors:
        """x after a gradient step, and less the data: what the misfit's proximal map takes."""
        image, *others = plus(point[0], self.forces(point), -step)
        moved = image if self.data is None else image - self.data, *others
        return moved if self.push is None else plus(moved, self.push, step)

    def descend(self, point: Point, step: Array) -> Vectors:
        if self.misfit is None:
            return self.lowered(point, step)
        if isinstance(self.misfit, Penalty) and self.misfit.slope is None:
            image, *others = self.lowered(point, step)
        else:  # this map reads its argument several times
            image, *others = materialize_result(lambda: self.lowered(point, step))
        (image,) = self.misfit.primal_step((image,), step)
        return image if self.data is None else self.data + image, *others

    def raised(self, point: Point, step: Array) -> list[Vectors]:
        """y after a gradient step."""
        x, y = point
        return materialize_result(
            lambda: [plus(z, e, step) for z, e in zip(y, self.arguments(x), strict=True)]
        )

    def ascend(self, point: Point, step: Array) -> Duals:
        pairs = zip(self.penalties, self.raised(point, step), strict=True)
        return tuple(penalty.dual_step(z, step) for penalty, z in pairs)

    def update(self, point: Point, step: Array, momentum: Any = 1) -> Point:
        """One update with the primal `step`. The next one's is `momentum` times as long."""
        x, y = point

        def extrapolate() -> Vectors:
            moved = self.descend(point, step)
            return plus(moved, plus(moved, x, -1), momentum)

        # Only the extrapolated point is kept, so that x can be overwritten in place.
        ahead = materialize_result(extrapolate)
        y = self.ascend((ahead, y), 1 / (self.bound * step * momentum))
        return plus(x, plus(ahead, x, -1), 1 / (1 + momentum)), y

    def accelerate(self, point: Point, step: Array, least: Any = 0) -> tuple[Point, Array]:
        """A step's updates for a strongly convex misfit, and the primal step, which shrinks."""

        def update(_: Array, carry: tuple[Point, Array]) -> tuple[Point, Array]:
            point, step = carry
            momentum = jnp.where(step > least, lax.rsqrt(1 + 2 * _CONVEXITY * step), 1)
            return self.update(point, step, momentum), step * momentum

        return run_fori_loop(UPDATES, update, (point, step))

    def relax(self, point: Point, step: Array) -> Point:
        """A step's updates, over-relaxed but for the last: the gap needs feasible duals."""

        def update(k: Array, point: Point) -> Point:
            extra = jnp.where(k < UPDATES - 1, _RELAXATION - 1, 0).astype(step.dtype)
            return jax.tree.map(lambda a, b: b + extra * (b - a), point, self.update(point, step))

        return run_fori_loop(UPDATES, update, point)

    def measure(self, point: Point, reach: Array) -> tuple[Array, Array]:
        """The cost, and by how much more it is than the least within `reach` of each value."""
        x, y = point
        parts = list(zip(self.penalties, self.arguments(x), y, strict=True))
        costs = [penalty(e) for penalty, e, _ in parts]
        gaps = [penalty.gap(e, z) for penalty, e, z in parts]
        forces = materialize_result(lambda: self.forces(point))
        if self.gain is None:
            e, pull, forces = (x[0] - self.energy.data,), (-forces[0],), forces[1:]
            costs.append(self.misfit(e))
            gaps.append(self._data_gap(e, pull, reach))
        gaps += [reach * length((force,)) for force in forces]
        return _add_up(costs), _add_up(gaps)

    def _data_gap(self, e: Vectors, pull: Vectors, reach: Array) -> Array:
        """The data term answers what it can of `pull`; the rest could act over all of `reach`."""
        if is_accelerated(self.energy):
            return self.misfit.gap(e, pull)
        curvature, answer = self.misfit.curvature, self.misfit.feasible(pull)
        if curvature is not None:
            excess = plus(answer, e, -curvature)
            answer = plus(scaled(e, curvature), Penalty(slope=curvature * reach).feasible(excess))
            answer = self.misfit.feasible(answer)
        return self.misfit.gap(e, answer) + reach * length(plus(pull, answer, -1))


def _add_up(maps: list[Array]) -> Array:
    by_shape: dict[tuple[int, ...], Array] = {}
    for part in maps:
        by_shape[part.shape] = by_shape.get(part.shape, 0) + part
    first, *others = map(compute_sum, materialize_result(lambda: list(by_shape.values())))
    return sum(others, first)


def square(tree: Any) -> Array:
    """The sum of the squares of all entries."""
    return _add_up([leaf * leaf for leaf in jax.tree.leaves(tree)])

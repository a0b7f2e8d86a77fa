"""What a pair of labels costs, and the messages that each kind of cost sends along an edge.

Arrays here have their labels first, and a `weight` is an edge's weight times the strength. Inside
the solvers an infinite cost is `HUGE`, so that differences and gradients never become NaN.
"""

import dataclasses
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.reductions import reduce_leading_axis
from jaxfit._core.pytree import PyTreeNode

HUGE = 1e30


def is_huge(cost: Array) -> Array:
    """Whether `cost` stands for infinity, even after some finite costs were taken from it."""
    return cost > HUGE / 16 if cost.dtype.kind == "f" else jnp.zeros_like(cost, bool)


def weigh(weight: Array, cost: Array) -> Array:
    """`weight * cost`, where a hard constraint stays hard under any positive weight."""
    if cost.dtype.kind != "f":
        return weight * cost
    hard = (is_huge(weight) & (cost > 0)) | (is_huge(cost) & (weight > 0))
    return jnp.where(hard, HUGE, weight * cost)


def label_range(count: int, ndim: int) -> Array:
    """0 to `count` - 1 along the first of `ndim` axes."""
    return lax.broadcasted_iota(np.int32, (count,) + (1,) * (ndim - 1), 0)


def lesser(a: Any, b: Any) -> Array:
    """`jnp.minimum` without its care for NaN, which makes that several instructions."""
    return jnp.where(a < b, a, b)


def lowest(costs: Array) -> Array:
    """The minimum over the labels."""
    return reduce_leading_axis(lesser, jnp.min, costs) if costs.ndim > 1 else jnp.min(costs, 0)


def total(values: Array) -> Array:
    """The sum over the labels."""
    return reduce_leading_axis(jnp.add, jnp.sum, values) if values.ndim > 1 else jnp.sum(values, 0)


def probabilities(costs: Array) -> Array:
    """exp(-costs), normalised over the labels."""
    odds = jnp.exp(lax.stop_gradient(lowest(costs)) - costs)
    return odds / total(odds)


def cheapest(costs: Array) -> Array:
    """`argmin` over the labels, as two plain reductions, which XLA vectorises."""
    labels = label_range(len(costs), costs.ndim).astype(costs.dtype)
    return lowest(jnp.where(costs == lowest(costs), labels, len(costs) - 1)).astype(np.int32)


def soft_lesser(a: Array, b: Array) -> Array:
    """-log(exp(-a) + exp(-b))."""
    return -jnp.logaddexp(-a, -b)


def soft_lowest(costs: Array) -> Array:
    """-log Σ exp(-costs), over the labels."""
    least = lax.stop_gradient(lowest(costs))
    return least - jnp.log(total(jnp.exp(least - costs)))


class Pairwise(PyTreeNode):
    """Base class. The messages here take O(L²) time and O(L) memory, and suit any cost."""

    # Whether messages are only right if no strength, cap or weight is negative.
    attractive_only: ClassVar[bool] = False

    def cost(self, weight: Any, a: Array, b: Array) -> Array:
        """The cost of label `a` at an edge's first node and `b` at its second."""
        raise NotImplementedError

    def scale(self, edge_weight: Array) -> Array:
        """The `weight` that the other methods take."""
        return weigh(edge_weight, self.parameters()["strength"])

    def parameters(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def forbids(self, edge_weight: Array) -> Array:
        """Whether a sign is wrong: that of a cap, of an infinite cost, or for `attractive_only`."""
        costs = self.parameters()
        wrong = jnp.asarray(costs.pop("cap", 0) < 0)
        [cost] = costs.values()
        repels = jnp.any(cost < 0), jnp.any(edge_weight < 0)
        if self.attractive_only:
            return wrong | repels[0] | repels[1]
        return wrong | (repels[0] & is_huge(edge_weight).any()) | (repels[1] & is_huge(cost).any())

    def reversed(self) -> Self:
        """The same cost, seen from the second node."""
        return self

    def table(self, count: int, dtype: np.dtype) -> Array:
        """The cost of every pair of labels, at a `weight` of 1."""
        return self.cost(np.ones((), dtype), label_range(count, 2), label_range(count, 1))

    def least(self, costs: Array, weight: Array) -> tuple[Array, Array]:
        """For each label b, the least `costs[a] + cost(weight, a, b)`; and the least of those."""
        message = self._over_labels(lesser, costs, weight)
        return message, lowest(message)

    def soft_least(self, costs: Array, weight: Array) -> Array:
        """`least`, with -log Σ exp(-·) in place of the minimum."""
        return self._over_labels(soft_lesser, costs, weight)

    def expected(self, marginals: Array) -> Array:
        """For each label b, the mean over `marginals` of a of the cost at a `weight` of 1."""
        return jnp.tensordot(self.table(len(marginals), marginals.dtype), marginals, (0, 0))

    def _over_labels(self, combine: Any, costs: Array, weight: Array) -> Array:
        labels = label_range(len(costs), costs.ndim)

        @jax.checkpoint
        def include(best: Array, source: tuple[Array, Array]) -> tuple[Array, None]:
            return combine(best, source[1] + self.cost(weight, source[0], labels)), None

        return lax.scan(include, jnp.full_like(costs, 4 * HUGE), (labels.ravel(), costs))[0]


class Table(Pairwise):
    """An `(L, L)` array of costs."""

    costs: Any

    def cost(self, weight: Any, a: Array, b: Array) -> Array:
        return weigh(weight, self.costs.ravel().at[a * len(self.costs) + b].get(mode="clip"))

    def scale(self, edge_weight: Array) -> Array:
        return edge_weight

    def reversed(self) -> Self:
        return self.replace(costs=self.costs.T)


class Potts(Pairwise):
    """`strength` if two labels differ, and nothing if they agree. A negative strength repels."""

    strength: Any = 1

    def cost(self, weight: Any, a: Array, b: Array) -> Array:
        return jnp.where(a == b, 0, weight)

    def least(self, costs: Array, weight: Array) -> tuple[Array, Array]:
        first = lowest(costs)

        def repelled() -> tuple[Array, Array]:
            best = label_range(len(costs), costs.ndim) == cheapest(costs)
            others = jnp.where(best, lowest(jnp.where(best, HUGE, costs)), first)
            message = lesser(costs, others + weight)
            return message, lowest(message)

        # A label can count among the others unless differing pays.
        return lax.cond(
            jnp.any(weight < 0), repelled, lambda: (lesser(costs, first + weight), first)
        )

    def soft_least(self, costs: Array, weight: Array) -> Array:
        # Taking a label's share from the total would cancel for the best one, so it is left out.
        best = label_range(len(costs), costs.ndim) == cheapest(costs)
        rest, total = soft_lowest(jnp.where(best, 4 * HUGE, costs)), soft_lowest(costs)
        share = jnp.minimum(jnp.exp(total - jnp.where(best, 4 * HUGE, costs)), 0.75)
        others = jnp.where(best, rest, total - jnp.log1p(-share))
        return soft_lesser(costs, others + weight)

    def expected(self, marginals: Array) -> Array:
        return total(marginals) - marginals


class TruncatedQuadratic(Pairwise):
    """strength · min((a - b)², cap)."""

    strength: Any
    cap: Any

    def cost(self, weight: Any, a: Array, b: Array) -> Array:
        return _capped(weight, jnp.square(_difference(a, b, weight)), self.cap)


class TruncatedLinear(Pairwise):
    """strength · min(|a - b|, cap). The strength and the edge weights must not be negative."""

    strength: Any
    cap: Any

    attractive_only: ClassVar[bool] = True

    def cost(self, weight: Any, a: Array, b: Array) -> Array:
        return _capped(weight, jnp.abs(_difference(a, b, weight)), self.cap)

    def least(self, costs: Array, weight: Array) -> tuple[Array, Array]:
        slope, plateau, first = weight, _capped(weight, len(costs), self.cap), lowest(costs)

        def from_any_label() -> Array:
            return _running(lesser, _running(lesser, costs, slope), slope, reverse=True)

        def from_next_labels() -> Array:
            rest = [(0, 0, 0)] * (costs.ndim - 1)
            far = np.asarray(4 * HUGE, costs.dtype)
            below, above = (lax.pad(costs, far, [(k, -k, 0), *rest]) for k in (1, -1))
            return lesser(costs, lesser(below, above) + slope)

        near = lax.cond(self.cap <= 2, from_next_labels, from_any_label)
        return lesser(near, first + plateau), first

    def soft_least(self, costs: Array, weight: Array) -> Array:
        count = len(costs)
        slope, plateau = weight, _capped(weight, count, self.cap)
        labels = jnp.arange(count, dtype=np.int32)
        reach = jnp.clip(jnp.ceil(self.cap), 1, count).astype(np.int32)
        added, removed = [costs], []
        for way, reverse in ((1, False), (-1, True)):

            def back(sums: Array, distance: Any, way: int = way) -> Array:
                source = labels - way * distance
                inside = lax.expand_dims((source >= 0) & (source < count), range(1, costs.ndim))
                return jnp.where(inside, jnp.take(sums, source, 0, mode="clip"), 4 * HUGE)

            # The labels to one side as if there were no cap; then those past it are exchanged for
            # their true terms. What is removed is less than what replaces it, so nothing cancels.
            sloped = _running(soft_lesser, costs, slope, reverse=reverse)
            level = _running(soft_lesser, costs, 0, reverse=reverse)
            added += [back(sloped, 1) + slope, back(level, reach) + plateau]
            removed += [back(sloped, reach) + reach.astype(costs.dtype) * slope]
        shift = lax.stop_gradient(jnp.min(jnp.stack(added), 0))
        # Only rounding near `HUGE` reaches this limit. One of 0 would cut the best term's gradient.
        plus, minus = (sum(jnp.exp(lesser(shift - t, 1)) for t in ts) for ts in (added, removed))
        return shift - jnp.log(jnp.maximum(plus - minus, 0.25))


def _difference(a: Array, b: Array, like: Array) -> Array:
    return a.astype(like.dtype) - b.astype(like.dtype)


def _capped(weight: Array, distance: Any, cap: Array) -> Array:
    cost = weight * lesser(distance, cap)
    return lesser(cost, HUGE) if cost.dtype.kind == "f" else cost


def _running(combine: Any, costs: Array, slope: Any, reverse: bool = False) -> Array:
    """Each label's cost, combined with those before it at `slope` a label of distance."""

    def extend(before: Array, own: Array) -> tuple[Array, Array]:
        return (combine(own, before + slope),) * 2

    return lax.scan(extend, jnp.full_like(costs[0], 4 * HUGE), costs, reverse=reverse)[1]


def excluding(belief: Array, message: Array, share: Any = 1) -> Array:
    """What a node passes on: a `share` of its belief, less the `message` from the receiver."""
    return jnp.where(is_huge(belief), HUGE, share * belief - message)


def normalised(message: Array, least: Array) -> Array:
    """`message` with its `least` entry at 0. What was impossible stays so."""
    return jnp.where(is_huge(message), HUGE, message - least)

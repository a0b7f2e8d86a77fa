"""A field as the solvers see it, and the result that they return."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import run_unfused_call
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._solver.iteration import RUNNING
from jaxfit._solver.result_builder import select_status
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.mrf.edges import Bundle, Listed, add_up
from jaxfit.mrf.pairwise import HUGE, Pairwise, cheapest, is_huge, normalised


class FieldResult(Result):
    """A labelling: `value` holds the labels, and `cost` their energy.

    Attributes:
        lower_bound: From `trws` and `graph_cut`: no labelling has a lower energy.
        marginals: From the solvers that estimate them: each node's probabilities, labels last.
    """

    lower_bound: Array | None = dataclasses.field(default=None, kw_only=True)
    marginals: Array | None = dataclasses.field(default=None, kw_only=True)


class Model(PyTreeNode):
    """Costs with `HUGE` for infinity, edges weighted with the strength, and the input's status."""

    unary: Array
    pairwise: Pairwise
    bundles: tuple[Bundle, ...]
    status: Array
    label_axis: int = static_field(default=-1)  # of `unary`

    @property
    def count(self) -> int:
        """The number of labels."""
        return self.unary.shape[self.label_axis]

    def centred(self) -> tuple["Model", Array]:
        """With each node's least cost taken from it; and the sum of what was taken."""
        least = lax.stop_gradient(jnp.min(self.unary, self.label_axis, keepdims=True))
        centred = self.replace(unary=normalised(self.unary, least))
        return centred.invalid_if(jnp.any(is_huge(least))), jnp.sum(least)

    def invalid_if(self, wrong: Array) -> "Model":
        fresh = wrong & (self.status == RUNNING)
        return self.replace(status=select_status((fresh, Status.INVALID), default=self.status))

    def by_label(self) -> "Model":
        """With labels first in `unary`, so that work on one label runs along the nodes."""
        return self.replace(
            unary=run_unfused_call(lambda x: jnp.moveaxis(x, -1, 0), self.unary), label_axis=0
        )

    def with_adjacency(self) -> "Model":
        """Ready for solvers that walk from node to node."""
        bundles = (b.with_adjacency() if isinstance(b, Listed) else b for b in self.bundles)
        return self.replace(bundles=tuple(bundles))

    def starting_from(self, labels: Array | None) -> tuple["Model", Array]:
        """The first labels, by default the cheapest. Any that is out of range is `INVALID`."""
        if labels is None:
            return self, cheapest(jnp.moveaxis(self.unary, self.label_axis, 0))
        model = self.invalid_if(jnp.any((labels < 0) | (labels >= self.count)))
        return match_batch_sharding(model.status, model), labels

    def unary_at(self, labels: Array) -> Array:
        axis = self.label_axis
        if self.count == 2:
            first, second = jnp.unstack(self.unary, axis=axis)
            return jnp.where(labels == 0, first, second)
        index = jnp.expand_dims(labels, axis)
        return jnp.take_along_axis(self.unary, index, axis, mode="clip").squeeze(axis)

    def terms(self, labels: Array) -> Iterator[Array]:
        """The cost of each node, and then of each bundle's edges."""
        yield self.unary_at(labels)
        for bundle in self.bundles:
            yield self.pairwise.cost(bundle.weight, *bundle.ends(labels))

    def soft_energy(self, labels: Array) -> Array:
        """The energy, in which each broken constraint counts `HUGE`."""
        return add_up(map(jnp.sum, self.terms(labels)), jnp.zeros((), self.unary.dtype))

    def energy(self, labels: Array) -> Array:
        return hardened(self.soft_energy(labels))

    def gains(self, old: Array, new: Array) -> Array:
        """Whether `new` has less energy, beyond rounding. Only the terms that differ are added."""
        changes = [a - b for a, b in zip(self.terms(old), self.terms(new), strict=True)]
        gain, size = (sum(jnp.sum(f(c)) for c in changes) for f in (jnp.positive, jnp.abs))
        return jnp.asarray(gain > 2 * np.finfo(self.unary.dtype).eps * size)


def hardened(energy: Array) -> Array:
    """With infinity in place of `HUGE`."""
    return jnp.where(is_huge(energy), np.inf, energy)


def softened(costs: Array) -> Array:
    """With `HUGE` in place of infinity. NaN, which the status reports, becomes zero."""
    if costs.dtype.kind != "f":
        return costs
    return jnp.where(costs > -HUGE, jnp.where(costs < HUGE, costs, HUGE), 0)


def is_undefined(costs: Array) -> Any:
    """Whether any cost is NaN or minus infinity."""
    return costs.dtype.kind == "f" and ~jnp.all(costs > -HUGE)

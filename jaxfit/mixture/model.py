"""What EM needs of a family of components, and the E and M steps for any such family."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import materialize_result
from jaxfit._core.pytree import PyTree, PyTreeNode
from jaxfit.mixture.blocks import combine
from jaxfit.mixture.table import Census

# From a block of rows to log densities `(K, lanes)`, and to a function from the components' shares
# of those rows to the terms that the M step sums.
Scorer = Callable[[Any], tuple[Array, Callable[[Array], PyTree]]]
HALF_LOG_TAU = 0.5 * float(np.log(2 * np.pi))


class Parameters(NamedTuple):
    """Mixing weights, with the outliers' last if there are any, and the stacked components."""

    weights: Array
    components: PyTree


class Update(NamedTuple):
    """The M step's components, and a flag for each."""

    components: PyTree
    flat: Array  # in how many directions only rounding kept its variance from zero
    lost: Array  # it has too few rows to be fitted
    is_widened: Array | bool = False  # it is thinner than its value can represent


class Model(PyTreeNode):
    """A family with its data, in working units.

    Attributes:
        rows: Has `total`, `each_row` and `widened`, as `Blocks` does.
        background: The outliers' log density, or None.
        log_unit: What turns a log density in working units into one in the data's, subtracted.
    """

    rows: Any
    census: Census
    background: Array | None
    log_unit: Array

    def for_derivatives(self, count: int) -> "Model":
        """The same, with its rows laid out to be differentiated, for so many components."""
        return self.replace(rows=self.rows.widened(count))

    def scorer(self, components: PyTree, heat: Array) -> Scorer:
        """The densities of `components`. `heat` is what is left of the annealing."""
        raise NotImplementedError

    def update(self, components: PyTree, sums: PyTree, mass: Array, heat: Array) -> Update:
        """The weighted fits, given each component's `mass`, which is positive."""
        raise NotImplementedError

    def units(self, components: PyTree) -> PyTree:
        """For each parameter, a change that would be large."""
        raise NotImplementedError

    def breadth(self, components: PyTree) -> Array:
        """Each component's variance, or the like: the broad ones are split first."""
        raise NotImplementedError

    def split(self, component: PyTree, seed: Array) -> tuple[PyTree, PyTree]:
        """Two components to take the place of one."""
        raise NotImplementedError

    def signature(self, components: PyTree) -> tuple[PyTree, Array | float]:
        """What tells components apart, and the difference in it that is only rounding."""
        return components, 0.0

    def spurious(self, flat: Array, counts: Array) -> Array:
        """Which flat components, with so many observations each, are accidents."""
        return flat

    def suspect(self, flat: Array) -> Array:
        """Return a restart's rank from its counts of `flat` directions. Lower is preferred."""
        return jnp.max(flat)

    def report_flat(self, flat: Array) -> Array:
        """Return the result's `flat`, from the counts of flat directions."""
        return flat > 0

    def rank(self, parameters: Parameters, count: int) -> Array:
        """What the components are listed by, rising."""
        return -parameters.weights[:count]

    def freedom(self, count: int) -> int:
        """The number of free parameters in so many components."""
        raise NotImplementedError

    def publish(self, components: PyTree, **shared: Any) -> tuple[PyTree, Array]:
        """The value, in the data's units, and whether those can hold it."""
        raise NotImplementedError


class Posterior(NamedTuple):
    """For each row of a block. A responsibility is `odds / total`."""

    joint: Array  # log(weight · density), with the outliers last
    top: Array  # the greatest of those
    odds: Array
    total: Array

    @classmethod
    def of(cls, densities: Array, priors: tuple[Array, Array | None]) -> "Posterior":
        def with_priors() -> Array:
            joint = densities + priors[0][:, None]
            if priors[1] is None:
                return joint
            return lax.pad(joint, priors[1], [(0, 1, 0), (0, 0, 0)])

        # Unless each stage is stored, XLA repeats it for every component of the next.
        joint = materialize_result(with_priors)
        top = materialize_result(lambda: combine(jnp.maximum, joint))
        odds = materialize_result(lambda: jnp.exp(joint - top))
        return cls(joint, top, odds, materialize_result(lambda: combine(jnp.add, odds)))

    @property
    def log_density(self) -> Array:
        return self.top + jnp.log(self.total)

    @property
    def winner(self) -> Array:
        """The likeliest component, or one past the last if a density is NaN."""
        numbers = lax.broadcasted_iota(np.int32, self.joint.shape, 0)
        return combine(jnp.minimum, jnp.where(self.joint == self.top, numbers, len(self.joint)))

    def labels(self, count: int) -> Array:
        """The winner among `count` components, or -1 for an outlier."""
        return jnp.where(self.winner < count, self.winner, -1)


def log_priors(weights: Array, background: Array | None) -> tuple[Array, Array | None]:
    """The components' log weights, and the log of the outliers' weight times their density."""
    logs = jnp.log(jnp.maximum(weights, float(np.finfo(weights.dtype).eps) ** 4))
    return (logs, None) if background is None else (logs[:-1], logs[-1] + background)


def count_of(components: PyTree) -> int:
    """How many components are stacked."""
    return len(jax.tree.leaves(components)[0])


def choose(flags: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """`jnp.where`, component by component."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(flags, range(1, b.ndim)), a, b), if_true, if_false
    )


class Round(NamedTuple):
    """One E step and one M step."""

    cost: Array  # of the parameters given: minus the mean log-likelihood, in working units
    parameters: Parameters
    counts: Array  # of each component's observations, at most
    flat: Array
    lost: Array
    is_widened: Array


def em_round(model: Model, parameters: Parameters, heat: Array, hard: bool) -> Round:
    """Share the rows among the components, and fit each to its share."""
    old, count = parameters.components, count_of(parameters.components)
    score, priors = model.scorer(old, heat), log_priors(parameters.weights, model.background)

    def terms(block: Any, weights: Array) -> PyTree:
        densities, summarise = score(block)
        posterior = Posterior.of(densities, priors)
        if hard:
            winner, gain = materialize_result(lambda: (posterior.winner, weights * posterior.top))
            numbers = lax.broadcasted_iota(np.int32, posterior.joint.shape, 0)
            shares = jnp.where(numbers == winner, weights, 0)
        else:
            part, gain = materialize_result(
                lambda: (weights / posterior.total, weights * posterior.log_density)
            )
            shares = posterior.odds * part
        return gain, shares, summarise(shares[:count])

    gain, mass, sums = model.rows.total(terms)
    empty = mass[:count] <= float(np.finfo(mass.dtype).eps) ** 4
    fitted = model.update(old, sums, jnp.where(empty, 1, mass[:count]), heat)
    new = Parameters(mass / jnp.sum(mass), choose(empty, old, fitted.components))
    counts, flat = mass[:count] / model.census.grain, fitted.flat.astype(np.int32)
    return Round(-gain, new, counts, flat, fitted.lost | empty, fitted.is_widened & ~empty)

"""An energy on a grid, `data term + strength × smoothness`, and what solving it returns."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.fusion import materialize_result
from jaxfit._backend.reductions import compute_sum
from jaxfit._core.pytree import PyTreeNode, static_field
from jaxfit._core.result import Result, Status
from jaxfit._image.filters import compute_median, make_axis_offset, shift_array
from jaxfit._linalg.safe_math import safe_reciprocal
from jaxfit._solver.implicit_diff import call_with_gradient_mask
from jaxfit._solver.iteration import RUNNING
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit.losses import Loss, Squared
from jaxfit.variational.multigrid import multigrid
from jaxfit.variational.operators import Operator, transpose
from jaxfit.variational.penalty import Vectors, dot, length
from jaxfit.variational.smoothness import Edges, Quadratic, Smoothness, Term

_LEAST_SENSITIVITY = 1e-4


class VariationalResult(Result):
    """A `Result` whose `value` is a signal, an image or a volume.

    Attributes:
        gap: The duality gap over `cost`, forgiven its rounding error. For a quadratic energy it is
            the preconditioner's estimate; for a loss that is not convex, that of the reweighted
            energy at `value`.
    """

    gap: Array


class Report(NamedTuple):
    """How a solve went. The primal-dual method adds its last step length and reweighting."""

    status: Array
    gap: Array
    steps: Array
    history: Array | None
    step_size: Any = None
    weights: Any = None


class Fit(PyTreeNode):
    """Σ weights · loss(‖predict(x) - data‖) + roughness(x), for `data` with its channels first."""

    data: Array
    weights: Array | None
    loss: Loss

    def zeros(self) -> Array:
        """Zeros like the unknown x."""
        raise NotImplementedError

    def predict(self, x: Array) -> Array:
        raise NotImplementedError

    def pull_back(self, values: Array) -> Array:
        """The transpose of `predict`."""
        return transpose(self.predict, self.zeros())(values)

    def roughness(self, x: Array) -> Array:
        raise NotImplementedError

    def normal_equations(self, weights: Array) -> tuple[Any, Any]:
        """The Hessian under a squared loss with these weights, and a preconditioner for it."""
        raise NotImplementedError

    def sensitivity(self) -> Array | float:
        """The least share of an error in x that the preconditioner can be trusted to see."""
        return 1.0

    def first_weights(self) -> Array:
        """Where the reweighting of a robust loss starts."""
        return self.given_weights()

    def given_weights(self) -> Array:
        return jnp.ones_like(self.data[0]) if self.weights is None else self.weights

    def reweighted(self, misfit: Array) -> Array:
        """The weights of the squared loss that touches the loss from above at `misfit`."""
        return self.given_weights() * self.loss.weight(length((misfit,)))

    def data_cost(self, x: Array) -> Array:
        misfit = self.predict(x) - self.data
        square = dot((misfit,), (misfit,))
        if isinstance(self.loss, Squared):
            return compute_sum(self.given_weights() * square) / 2
        scale = self.loss.scale
        return compute_sum(self.given_weights() * self.loss.profile(square / scale**2)) * (
            scale**self.loss.degree
        )

    def cost(self, x: Array) -> Array:
        return self.data_cost(x) + self.roughness(x)


class Energy(Fit):
    """A `Fit` of an image on `grid`."""

    operator: Operator | None
    smoothness: Smoothness
    strength: Array
    edges: Edges
    grid: tuple[int, ...] = static_field()

    def zeros(self) -> Array:
        return jnp.zeros((len(self.data), *self.grid), self.data.dtype)

    def predict(self, x: Array) -> Array:
        return x if self.operator is None else self.operator(x)

    def pull_back(self, values: Array) -> Array:
        return values if self.operator is None else self.operator.transposed(values, self.zeros())

    def terms(self) -> list[Term]:
        return self.smoothness.terms(self.strength, self.edges, self.grid)

    def roughness(self, x: Array, *auxiliary: Array) -> Array:
        costs = [penalty(differences((x, *auxiliary))) for differences, penalty in self.terms()]
        return compute_sum(sum(costs[1:], costs[0]))

    def normal_equations(self, weights: Array) -> tuple[Any, Any]:
        terms, like = self.terms(), self.zeros()
        curvatures: list[Any] = [term.penalty.curvature for term in terms]

        def differences(x: Array) -> Vectors:
            return tuple(term.differences((x,))[0] for term in terms)

        def apply(x: Array) -> Array:
            forces = tuple(map(jnp.multiply, curvatures, differences(x)))
            pull = self.pull_back(weights * self.predict(x))
            return pull + transpose(differences, like)(materialize_result(lambda: forces))

        held, diagonal = lax.stop_gradient((self, weights))
        if held.operator is not None:
            diagonal = held.operator.diagonal(diagonal, like)
        assert isinstance(held.smoothness, Quadratic)
        return apply, multigrid(held.smoothness.stencil(held.strength, held.edges, diagonal))

    def sensitivity(self) -> Array | float:
        """A region that coarse grids miss shows its error only through what holds it."""
        if self.edges is None:
            return 1.0
        edges = lax.stop_gradient(jnp.stack(self.edges))
        hold = jnp.min(jnp.where(edges > 0, edges, np.inf))
        if self.operator is None:
            hold = jnp.maximum(hold, jnp.min(self.given_weights()) * safe_reciprocal(self.strength))
        return lax.stop_gradient(jnp.clip(100 * hold / jnp.max(edges), _LEAST_SENSITIVITY, 1))

    def first_weights(self) -> Array:
        """Pixels that stand out from a median of their neighbours start with little weight."""
        if self.operator is not None:
            return self.given_weights()
        live, typical = self.given_weights() > 0, self.data
        for axis in range(-len(self.grid), 0):
            near = [typical]
            for distance in (-2, -1, 1, 2):
                # A neighbour that is missing is mirrored; failing that, the pixel stands in.
                value = typical
                for offset in make_axis_offset(axis, -distance), make_axis_offset(axis, distance):
                    value = jnp.where(
                        shift_array(live, offset), shift_array(typical, offset), value
                    )
                near.append(value)
            typical = materialize_result(functools.partial(compute_median, *near))
        return self.reweighted(typical - self.data)


def live_range(data: Array, weights: Array | None) -> tuple[Array, Array]:
    """The least and greatest live value of each channel, shaped to broadcast against `data`."""
    axes, live = tuple(range(1, data.ndim)), True if weights is None else weights > 0
    low = jnp.min(data, axes, keepdims=True, where=live, initial=np.inf)
    high = jnp.max(data, axes, keepdims=True, where=live, initial=-np.inf)
    return lax.stop_gradient((low, high))


def without_dead_pixels(fit: Any) -> Any:
    """A `Fit` with zeros where the weight is zero, so that NaN there reaches nothing."""
    if fit.weights is None:
        return fit
    return fit.replace(data=jnp.where(fit.weights == 0, 0, fit.data))


def screen(everything: Any, weights: Any, scales: Any) -> Array:
    """`RUNNING` if `everything` is finite, no `weights` are negative and `scales` are positive."""

    def all_pass(test: Callable[[Array], Array], tree: Any) -> Array:
        floats = [x for x in jax.tree.leaves(tree) if x.dtype.kind == "f"]
        return functools.reduce(
            jnp.logical_and, (jnp.all(test(x)) for x in floats), jnp.array(True)
        )

    return select_status(
        (~all_pass(jnp.isfinite, everything), Status.NONFINITE),
        (
            ~(all_pass(lambda x: x >= 0, weights) & all_pass(lambda x: x > 0, scales)),
            Status.INVALID,
        ),
        default=RUNNING,
    )


def conclude(describe: Callable[[Any], Any], solution: Any, report: Report) -> VariationalResult:
    """The result, whose value and cost are `describe(solution)`."""
    found = has_gradient(report.status)
    value, cost, gap = mask_failed_outputs(
        found, (*call_with_gradient_mask(found, describe, solution), report.gap)
    )
    return VariationalResult(
        value, cost, report.steps, report.status, lax.stop_gradient(gap), history=report.history
    )

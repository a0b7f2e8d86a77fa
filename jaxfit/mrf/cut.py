"""`graph_cut`: the global minimum of a submodular binary field."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.dispatch import dispatch_by_platform
from jaxfit._backend.fusion import run_unfused_call
from jaxfit._core.result import Status
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.iteration import RUNNING, IterationStats
from jaxfit._solver.result_builder import select_status
from jaxfit.mrf import network, push_relabel, search_trees
from jaxfit.mrf.edges import add_up
from jaxfit.mrf.fields import Field, as_field, conclude
from jaxfit.mrf.model import FieldResult, Model
from jaxfit.mrf.pairwise import is_huge, weigh


def graph_cut(field: Field) -> FieldResult:
    """The labelling of least energy of a field with two labels, by a minimum cut.

    Every edge must be submodular: V(0, 0) + V(1, 1) ≤ V(0, 1) + V(1, 0). Otherwise, or if no
    labelling meets the hard constraints, the status is `INVALID`. Among equal minima it returns
    the one with the fewest 1s.

    If every cost is an integer the labels are exact, however large the energy, provided that the
    pairwise costs at each node sum to less than 2³⁰. With floats the energy is within
    (`steps` + 32) · eps · Σ|finite costs| of the minimum.

    >>> import jaxfit as jf
    >>> unary = [[[0, 9], [2, 1], [0, 9], [9, 0]]]
    >>> cut = jf.mrf.graph_cut(jf.mrf.Grid(unary, jf.mrf.Potts(3)))
    >>> print(cut.value, cut.cost)
    [[0 0 0 1]] 5.0

    Args:
        field: A `Grid` or `Graph` whose `unary` has shape `(..., 2)`.

    Returns:
        A `FieldResult` with `lower_bound`, which equals `cost`. `steps` counts augmenting paths on
        a CPU, and rounds of pushes elsewhere.
    """
    if as_field(field).unary.shape[-1] != 2:
        raise ValueError(
            f"`field` must have 2 labels, not {field.unary.shape[-1]}; use `alpha_expansion`"
        )
    return _solve(field)


def minimum_cut(flows: network.Network) -> tuple[Array, Array]:
    """Which nodes choose 1, and the steps taken. Listed edges need their adjacency."""
    return dispatch_by_platform(search_trees.minimum_cut, push_relabel.minimum_cut, flows)


@compile_solver
def _solve(field: Field) -> FieldResult:
    # As one stage, a batch on a CPU goes member by member, with each one's arrays in the cache.
    return run_unfused_call(_cut, field)


def _cut(field: Field) -> FieldResult:
    held = lax.stop_gradient(field)
    model = held.model(keep_integers=True).with_adjacency()
    table = model.pairwise.table(2, model.unary.dtype).ravel()
    excess, fits = model.unary[..., 1] - model.unary[..., 0], True
    if table.dtype.kind == "i":
        excess, fits = _without_overflow(excess, held.model())
        table -= jnp.min(table)
    corners: list[Any] = [tuple(weigh(b.weight, cost) for cost in table) for b in model.bundles]
    flows, submodular = network.build(excess, corners, model.bundles, model.pairwise)
    usable = (model.status == RUNNING) & submodular & fits
    # Without excess there is no flow to find, whatever the capacities have become.
    ones, steps = minimum_cut(flows._replace(excess=jnp.where(usable, flows.excess, 0)))
    labels = ones.astype(np.int32)
    feasible = table.dtype.kind != "f" or ~is_huge(model.soft_energy(labels))
    status = select_status(
        (model.status != RUNNING, model.status),
        (usable & feasible, Status.CONVERGED),
        default=Status.INVALID,
    )
    result = conclude(field, labels, status, IterationStats(steps, None))
    return result.replace(lower_bound=result.cost)


def _without_overflow(excess: Array, rough: Model) -> tuple[Array, Any]:
    """`excess`, which may have wrapped around, made safe; and whether the edges' costs fit.

    A difference that outweighs all of a node's edges decides it, and so can be clipped.
    """
    limit = 1 << (8 * excess.dtype.itemsize - 2)
    difference = rough.unary[..., 1] - rough.unary[..., 0]
    stakes = (b.total(jnp.abs(b.weight), jnp.abs(b.weight)) for b in rough.bundles)
    spread = jnp.ptp(rough.pairwise.table(2, difference.dtype))
    fits = jnp.max(add_up(stakes, jnp.zeros_like(difference))) * spread < 0.999 * limit
    decided = jnp.sign(difference).astype(excess.dtype) * limit
    wrapped = jnp.abs(difference) > 1.5 * limit
    return jnp.where(wrapped, decided, jnp.clip(excess, -limit, limit)), fits

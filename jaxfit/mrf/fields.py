"""`Grid` and `Graph`: the descriptions of a field that every solver takes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core import validation
from jaxfit._core.result import Status
from jaxfit._solver.compilation import compile_solver
from jaxfit._solver.implicit_diff import call_with_gradient_mask
from jaxfit._solver.iteration import RUNNING, IterationStats
from jaxfit._solver.result_builder import has_gradient, mask_failed_outputs, select_status
from jaxfit._tracing.sharding import match_batch_sharding
from jaxfit.mrf.edges import Bundle, Listed, Shifted, grid_offsets
from jaxfit.mrf.model import FieldResult, Model, hardened, is_undefined, softened
from jaxfit.mrf.pairwise import Pairwise, Table, label_range


class Field:
    """Base class: an immutable pytree whose constructor checks and converts its arguments.

    It is not a `PyTreeNode`: JAX rebuilds those through the constructor, from arbitrary leaves.
    """

    unary: Any
    pairwise: Pairwise
    edge_weights: Any
    _arrays: ClassVar[tuple[str, ...]] = ("unary", "pairwise", "edge_weights")

    def __init_subclass__(cls) -> None:
        def flatten(field: Field) -> tuple[Any, Any]:
            arrays = [(jax.tree_util.GetAttrKey(n), getattr(field, n)) for n in cls._arrays]
            return arrays, tuple(item for item in vars(field).items() if item[0] not in cls._arrays)

        def unflatten(settings: Any, arrays: Any) -> Field:
            field = object.__new__(cls)
            vars(field).update(zip(cls._arrays, arrays, strict=True), **dict(settings))
            return field

        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)

    def __setattr__(self, name: str, value: Any) -> None:
        raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")

    def __repr__(self) -> str:
        pairwise = type(self.pairwise).__name__
        return f"{type(self).__name__}(unary of shape {np.shape(self.unary)}, {pairwise})"

    @property
    def dtype(self) -> np.dtype:
        """The precision of energies."""
        return np.dtype(f"f{self.unary.dtype.itemsize}")

    def energy(self, labels: Any) -> Array:
        """The energy of `labels`, as a float: NaN if one of them is not a label."""
        return _energy(self, self.as_labels("labels", labels))

    def as_labels(self, name: str, labels: Any) -> Any:
        """`labels`, checked to hold an integer for each node."""
        array, shape = validation.as_array(name, labels), self.unary.shape[:-1]
        if array.shape != shape or array.dtype.kind not in "biu":
            raise ValueError(
                f"`{name}` must be integers of shape {shape}, not {array.dtype} of {array.shape}"
            )
        return array.astype(np.int32)

    def model(self, *, keep_integers: bool = False) -> Model:
        """The solvers' view of this field."""

        def working(costs: Array) -> Array:
            if costs.dtype.kind == "f":
                return softened(costs)
            return costs if keep_integers else costs.astype(self.dtype)

        bundles, misplaced = self._bundles()
        given = self.unary, *jax.tree.leaves(self.pairwise), *(b.weight for b in bundles)
        pairwise = jax.tree.map(working, self.pairwise)
        weights = [working(bundle.weight) for bundle in bundles]
        status = select_status(
            (_any([is_undefined(costs) for costs in given]), Status.NONFINITE),
            (_any([misplaced, *(pairwise.forbids(weight) for weight in weights)]), Status.INVALID),
            default=RUNNING,
        )
        scaled = (
            b.replace(weight=pairwise.scale(w)) for b, w in zip(bundles, weights, strict=True)
        )
        model = Model(working(self.unary), pairwise, tuple(scaled), status)
        return self._without_loops(match_batch_sharding(status, model))

    def _bundles(self) -> tuple[Sequence[Bundle], Any]:
        """The edges, and whether any of them ends outside the field."""
        raise NotImplementedError

    def _without_loops(self, model: Model) -> Model:
        return model

    def _set_costs(self, unary: Any, pairwise: Any, weights: list[Any]) -> list[Any]:
        """Store the costs in one dtype, which stays integer if they all are; cast `weights` too."""
        if unary.size == 0:
            raise ValueError(f"`unary` needs a node and a label, but has shape {unary.shape}")
        term = _as_pairwise(pairwise, unary.shape[-1])
        given = term.parameters()
        named = [("unary", unary), *((n, validation.as_array(n, x)) for n, x in given.items())]
        named += [("edge_weights", weight) for weight in weights]
        if all(array.dtype.kind in "biu" for _, array in named):
            unary, *cast = (_as_integers(name, array) for name, array in named)
        else:
            arrays = [x for x in (self.unary, *weights, *given.values()) if np.ndim(x)]
            dtype = validation.infer_float_dtype(*arrays)
            if unary.dtype != dtype and isinstance(unary, np.ndarray):
                validation.check_rounding("unary", unary.reshape(-1), dtype)
            unary, *cast = (validation.as_floats(name, array, dtype) for name, array in named)
        term = term.replace(**dict(zip(given, cast, strict=False)))
        for (name, _), array in zip(named[1:], cast, strict=True):
            checked = term.attractive_only or name == "cap"
            if checked and validation.is_concrete(array) and (np.asarray(array) < 0).any():
                raise ValueError(f"`{name}` must not be negative with {type(term).__name__}")
        vars(self).update(unary=unary, pairwise=term)
        return cast[len(given) :]


class Grid(Field):
    """A field on a line, an image or a volume.

    The energy of labels x is Σ unary[p, x_p] + Σ weight_pq · pairwise(x_p, x_q), over neighbours p
    and q, with p the first in row-major order. An infinite cost is a hard constraint.

    >>> import jaxfit as jf
    >>> field = jf.mrf.Grid([[[0, 4], [3, 0]]], jf.mrf.Potts(2))
    >>> print(field.energy([[0, 1]]))
    2.0

    Args:
        unary: Costs, with labels last: `(N, L)`, `(H, W, L)` or `(D, H, W, L)`.
        pairwise: `Potts`, `TruncatedLinear`, `TruncatedQuadratic`, or an `(L, L)` table.
        edge_weights: One array, or number, for each direction; 0 removes an edge. On an image they
            are `across` `(H, W-1)` and `down` `(H-1, W)`, and with 8 neighbours `down_right` and
            `down_left`, both `(H-1, W-1)`. A volume has `across`, `down` and `deep` `(D-1, H, W)`.
        connectivity: 4 (the default) or 8 on an image; 6 (the default) or 26 in a volume.
    """

    connectivity: int | None

    def __init__(
        self,
        unary: Any,
        pairwise: Any,
        *,
        edge_weights: Any = None,
        connectivity: int | None = None,
    ) -> None:
        vars(self).update(unary=unary, connectivity=connectivity)
        unary = validation.as_array("unary", unary)
        shapes = [_edge_shape(unary.shape[:-1], step) for step in self._offsets(unary.shape)]
        if edge_weights is None or getattr(edge_weights, "shape", None) == ():
            edge_weights = [1 if edge_weights is None else edge_weights] * len(shapes)
        elif isinstance(edge_weights, (int, float)):
            edge_weights = [edge_weights] * len(shapes)
        if not isinstance(edge_weights, (tuple, list)) or len(edge_weights) != len(shapes):
            raise ValueError(f"`edge_weights` must be a tuple of arrays of shapes {shapes}")
        weights = [validation.as_array("edge_weights", weight) for weight in edge_weights]
        if any(w.shape not in ((), shape) for w, shape in zip(weights, shapes, strict=True)):
            found = [weight.shape for weight in weights]
            raise ValueError(f"`edge_weights` must have shapes {shapes}, not {found}")
        vars(self)["edge_weights"] = tuple(self._set_costs(unary, pairwise, weights))

    def _offsets(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        ndim = len(shape) - 1
        if not 1 <= ndim <= 3:
            raise ValueError(f"`unary` must be (N, L), (H, W, L) or (D, H, W, L), not {shape}")
        if self.connectivity not in (None, 2 * ndim, 3**ndim - 1):
            raise ValueError(
                f"`connectivity` must be {2 * ndim} or {3**ndim - 1} for `unary` of shape {shape}, "
                f"not {self.connectivity!r}"
            )
        return grid_offsets(ndim, diagonals=self.connectivity == 3**ndim - 1)

    def _bundles(self) -> tuple[Sequence[Bundle], Any]:
        nodes, offsets = self.unary.shape[:-1], self._offsets(self.unary.shape)
        if len(offsets) != len(self.edge_weights):
            raise ValueError("build each field of a batch inside the batched function")
        return [
            Shifted(jnp.broadcast_to(weight, _edge_shape(nodes, step)), step, nodes)
            for weight, step in zip(self.edge_weights, offsets, strict=True)
        ], False


class Graph(Field):
    """A field on any graph.

    The energy of labels x is Σ unary[p, x_p] + Σ weight_e · pairwise(x_p, x_q), over the rows
    e = (p, q) of `edges`. An infinite cost is a hard constraint.

    >>> import jaxfit as jf
    >>> field = jf.mrf.Graph([[0, 4], [3, 0], [1, 1]], [[0, 1], [0, 2]], jf.mrf.Potts(2))
    >>> print(field.energy([0, 1, 1]))
    5.0

    Args:
        unary: Costs, `(N, L)`.
        edges: Node indices, `(E, 2)`. A row of weight 0, or of two -1s, is padding.
        pairwise: `Potts`, `TruncatedLinear`, `TruncatedQuadratic`, or an `(L, L)` table.
        edge_weights: `(E,)`, or a number.
    """

    edges: Any
    _arrays = (*Field._arrays, "edges")

    def __init__(self, unary: Any, edges: Any, pairwise: Any, *, edge_weights: Any = None) -> None:
        vars(self)["unary"] = unary
        unary, edges = validation.as_array("unary", unary), validation.as_array("edges", edges)
        weight = validation.as_array("edge_weights", 1 if edge_weights is None else edge_weights)
        if unary.ndim != 2:
            raise ValueError(f"`unary` must have shape (N, L), not {unary.shape}")
        if edges.size == 0:
            edges = np.zeros((0, 2), np.int32)
        if edges.shape[1:] != (2,) or edges.dtype.kind not in "iu":
            raise ValueError(f"`edges` must be (E, 2) integers, not {edges.dtype} {edges.shape}")
        if weight.shape not in ((), edges.shape[:1]):
            raise ValueError(f"`edge_weights` must have shape ({len(edges)},), not {weight.shape}")
        if validation.is_concrete(edges) and validation.is_concrete(weight):
            host = np.asarray(edges)
            # Two passes clear most lists. Only the others can hold padding.
            if host.size and not 0 <= host.min() <= host.max() < len(unary):
                live, inside = _classify(host, np.asarray(weight), len(unary))
                if (live & ~inside).any():
                    raise ValueError(f"`edges` must join nodes from 0 to {len(unary) - 1}")
        [weight] = self._set_costs(unary, pairwise, [weight])
        vars(self).update(edges=validation.cast_array(edges, np.int32), edge_weights=weight)

    def _bundles(self) -> tuple[Sequence[Bundle], Any]:
        count, edges, weight = len(self.unary), self.edges, self.edge_weights
        if not len(edges):  # no solver has to care for empty arrays
            edges, weight = jnp.zeros((1, 2), np.int32), jnp.zeros((), weight.dtype)
        live, inside = _classify(edges, weight, count)
        tails, heads = jnp.where(live & inside, edges.T, 0)
        bundle = Listed(jnp.where(live & inside, weight, 0), tails, heads, None, count)
        return [bundle], jnp.any(live & ~inside)

    def _without_loops(self, model: Model) -> Model:
        """An edge from a node to itself is a unary cost, and only a table gives it one."""
        [bundle] = model.bundles
        assert isinstance(bundle, Listed)
        own = jnp.where(bundle.tails == bundle.heads, bundle.weight, 0)
        if isinstance(model.pairwise, Table):
            labels, weight = label_range(model.count, 1), bundle.total(own, jnp.zeros_like(own))
            costs = model.pairwise.cost(weight[:, None], labels, labels)
            model = model.replace(unary=softened(model.unary + costs))
        return model.replace(bundles=(bundle.replace(weight=bundle.weight - own),))


def as_field(field: Any) -> Field:
    """`field`, checked to be one."""
    if not isinstance(field, Field):
        raise TypeError(f"`field` must be a `Grid` or a `Graph`, not {type(field).__name__}")
    return field


def as_start(field: Field, start: Any) -> Any:
    """The option `start`: labels, or None."""
    if start is None:
        return None
    labels, count = field.as_labels("start", start), field.unary.shape[-1]
    if validation.is_concrete(labels) and not 0 <= np.min(labels) <= np.max(labels) < count:
        raise ValueError(f"`start` must hold labels from 0 to {count - 1}")
    return labels


def conclude(
    field: Field,
    labels: Array,
    status: Array,
    trip: IterationStats,
    floor: Any = 0,
    **estimates: Array,
) -> FieldResult:
    """The result for `labels`. Its cost is differentiable in the field's costs, at those labels.

    `floor` is what centring took from the energies in the trip's history.
    """
    cost = call_with_gradient_mask(
        has_gradient(status), lambda p: p[0].model().energy(p[1]), (field, labels)
    )
    stuck = (status == Status.CONVERGED.value) & jnp.isinf(cost)
    status = select_status((stuck, Status.STALLED), default=status)
    labels, cost, estimates = mask_failed_outputs(has_gradient(status), (labels, cost, estimates))
    history = None if trip.history is None else hardened(trip.history) + lax.stop_gradient(floor)
    return FieldResult(labels, cost, trip.steps, status, history=history, **estimates)


@compile_solver
def _energy(field: Field, labels: Array) -> Array:
    model = field.model()
    defined = (model.status == RUNNING) & jnp.all((labels >= 0) & (labels < model.count))
    return jnp.where(defined, model.energy(labels), np.nan)


def _as_pairwise(pairwise: Any, count: int) -> Pairwise:
    if not isinstance(pairwise, Pairwise):
        pairwise = Table(pairwise)
    for name, value in pairwise.parameters().items():
        if isinstance(pairwise, Table):
            if (shape := validation.as_array("pairwise", value).shape) != (count, count):
                raise ValueError(
                    f"`pairwise` must be a cost such as `Potts(1)` or a table of shape "
                    f"{(count, count)}, not {shape}"
                )
        elif (shape := validation.as_array(name, value).shape) != ():
            raise ValueError(f"`{name}` must be a scalar, not of shape {shape}")
    return pairwise


def _as_integers(name: str, array: Any) -> Any:
    dtype = jax.dtypes.canonicalize_dtype(np.int64)
    if not np.can_cast(array.dtype, dtype) and validation.is_concrete(array) and array.size:
        limits = np.iinfo(dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise ValueError(
                f"`{name}` holds integers beyond {dtype}. Pass floats, with `inf` for a hard "
                "constraint, or turn on `jax_enable_x64`."
            )
    return validation.cast_array(array, dtype)


def _edge_shape(nodes: tuple[int, ...], offset: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size - abs(step) for size, step in zip(nodes, offset, strict=True))


def _classify(edges: Any, weight: Any, count: int) -> tuple[Any, Any]:
    """Which rows are not padding, and which join nodes that exist."""
    tail, head = edges[:, 0], edges[:, 1]
    inside = (tail >= 0) & (tail < count) & (head >= 0) & (head < count)
    padding = (tail == -1) & (head == -1) if edges.dtype.kind == "i" else tail != tail
    return (weight != 0) & ~padding, inside


def _any(flags: list[Any]) -> Array:
    return functools.reduce(jnp.logical_or, flags)

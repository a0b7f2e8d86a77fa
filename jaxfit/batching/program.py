"""A fit, compiled for one chunk of problems, for many in turn, and over a mesh."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh

from jaxfit._backend import batch_sizes
from jaxfit._backend.cpu.fusible_primitives import can_deadlock_thread_pool
from jaxfit._backend.dispatch import get_execution_platform
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit._core.result import Result, Status
from jaxfit._solver.result_builder import select_status
from jaxfit._tracing.jaxpr_utils import get_max_array_size
from jaxfit.batching.layout import Layout


class Plan(NamedTuple):
    """The shapes that one problem returns, the problems in a chunk, and if chunks get threads.

    On an accelerator `size` may exceed the number of problems, and the chunk is then padded.
    """

    outputs: PyTree
    size: int
    threaded: bool

    def rounded(self) -> "Plan":
        """For numbers of problems that keep changing."""
        return self._replace(size=batch_sizes.round_down_to_power_of_two(self.size))


class Program:
    """Each compiled form takes a `Layout`, then the mapped and the shared arrays."""

    def __init__(self, fit: Callable[..., PyTree], chunk_size: int | None, mesh: Mesh | None):
        if not callable(fit):
            raise TypeError(f"`fit` must be a function, not {type(fit).__name__}")
        if not isinstance(mesh, Mesh | None):
            raise TypeError("`mesh` must be a `jax.sharding.Mesh`, as from `jax.make_mesh`")
        if chunk_size is not None:
            chunk_size = validation.as_size("chunk_size", chunk_size)
        self.chunk_size, self.mesh = chunk_size, mesh

        def member(layout: Layout, mapped: list[Any], shared: list[Any]) -> PyTree:
            if layout.has_invalid_mask:
                *mapped, is_invalid = mapped
                mapped = _fill_with_nan(is_invalid, mapped)
            args, kwargs = layout.assemble(mapped, shared)
            outputs = fit(*args, **kwargs)
            return _mark_invalid(is_invalid, outputs) if layout.has_invalid_mask else outputs

        def chunk(layout: Layout, mapped: list[Any], shared: list[Any]) -> PyTree:
            if len(mapped[0]) == 1:  # batched products and branches are slower, even for one
                alone = self.member(layout, [x[0] for x in mapped], shared)
                return jax.tree.map(lambda leaf: leaf[None], alone)
            return jax.vmap(lambda one: self.member(layout, one, shared))(mapped)

        self.member = jax.jit(member, static_argnums=0)
        self.chunk = jax.jit(chunk, static_argnums=0)
        self.in_turn = jax.jit(self._in_turn, static_argnums=(0, 1))
        self.on_mesh = jax.jit(self._on_mesh, static_argnums=(0, 1))

    @property
    def on_cpu(self) -> bool:
        return get_execution_platform(self.mesh) == "cpu"

    def plan(self, layout: Layout, mapped: list[Any], shared: list[Any]) -> Plan:
        def like(array: Any, dropped: int) -> Any:
            if not hasattr(array, "shape"):
                return array
            dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
            weak = getattr(array, "weak_type", False)
            return jax.ShapeDtypeStruct(array.shape[dropped:], dtype, weak_type=weak)

        traced = self.member.trace(
            layout, [like(x, 1) for x in mapped], [like(x, 0) for x in shared]
        )
        count = max(len(mapped[0]), 1)
        array_size, can_deadlock = _analyze_jaxpr(traced.jaxpr)
        if not self.on_cpu:
            host_bytes = sum(x[:1].nbytes for x in mapped if isinstance(x, np.ndarray))
            size = batch_sizes.select_accelerator_chunk_size(count, array_size, host_bytes)
            if self.chunk_size is not None:
                size = min(self.chunk_size, batch_sizes.round_up_to_power_of_two(count))
            return Plan(traced.out_info, size, False)
        size = min(self.chunk_size or batch_sizes.select_cpu_chunk_size(count, array_size), count)
        if self.mesh is None:
            return Plan(traced.out_info, size, not can_deadlock)
        return Plan(traced.out_info, 1 if can_deadlock else size, False)

    def _in_turn(self, layout: Layout, size: int, mapped: list[Any], shared: list[Any]) -> PyTree:
        """Chunks of at most `size`, all equal, so that the fit is compiled once."""
        count = len(mapped[0])
        turns = -(-count // size)
        size = -(-count // turns)
        chunks = [padded(x, turns * size).reshape(turns, size, *x.shape[1:]) for x in mapped]
        results = lax.map(lambda rows: self.chunk(layout, rows, shared), chunks)
        return jax.tree.map(lambda x: x.reshape(turns * size, *x.shape[2:])[:count], results)

    def _on_mesh(self, layout: Layout, size: int, mapped: list[Any], shared: list[Any]) -> PyTree:
        """Each device runs its own share, and so loops for no other's slow members."""
        assert self.mesh is not None
        mesh, count = self.mesh, len(mapped[0])
        split, whole = jax.P(mesh.axis_names), jax.P()
        even = -(-count // mesh.size) * mesh.size

        def placed(arrays: PyTree, spec: jax.P) -> PyTree:
            explicit = AxisType.Explicit in mesh.axis_types
            return jax.reshard(arrays, jax.NamedSharding(mesh, spec)) if explicit else arrays

        if even != count:
            mapped = [padded(x, even) for x in placed(mapped, whole)]
        results = jax.shard_map(
            functools.partial(self._in_turn, layout, size),
            mesh=mesh,
            in_specs=(split, whole),
            out_specs=split,
        )(placed(mapped, split), placed(shared, whole))
        if even == count:
            return results
        return jax.tree.map(lambda x: x[:count], placed(results, whole))


def _fill_with_nan(is_invalid: jax.Array, tree: PyTree) -> PyTree:
    def fill_leaf(leaf: Any) -> Any:
        is_inexact = jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact)
        return jnp.where(is_invalid, np.nan, leaf) if is_inexact else leaf

    return jax.tree.map(fill_leaf, tree)


def _mark_invalid(is_invalid: jax.Array, outputs: PyTree) -> PyTree:
    """Where `is_invalid`, set the floats in `outputs` to NaN and each status to `INVALID`."""

    def set_status(node: Any) -> Any:
        if not isinstance(node, Result):
            return node
        return node.replace(status=select_status((is_invalid, Status.INVALID), default=node.status))

    outputs = _fill_with_nan(is_invalid, outputs)
    return jax.tree.map(set_status, outputs, is_leaf=lambda node: isinstance(node, Result))


def padded(array: Any, count: int) -> Any:
    """Filled up with copies of the last problem, which cannot fail where that one does not."""
    extra = count - len(array)
    if not extra:
        return array
    xp = np if isinstance(array, np.ndarray) else jnp
    return xp.concatenate([array, xp.broadcast_to(array[-1:], (extra, *array.shape[1:]))])


@functools.lru_cache(maxsize=64)
def _analyze_jaxpr(jaxpr: Any) -> tuple[int, bool]:
    """The element count of the largest array, and whether concurrent calls can deadlock."""
    return max(get_max_array_size(jaxpr.eqns), 1), can_deadlock_thread_pool(jaxpr.eqns)

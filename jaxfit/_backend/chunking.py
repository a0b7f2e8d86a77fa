"""Maps and sums over a leading axis, in bounded memory.

A CPU evaluates one slice per loop iteration, so that the working set stays in cache. An accelerator
vectorizes over as many slices as `Tuning.max_chunk_elements` allows.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxfit._backend.control_flow import run_fori_loop
from jaxfit._backend.dispatch import call_with_cpu_override
from jaxfit._backend.tuning import get_tuning
from jaxfit._core.pytree import PyTree
from jaxfit._tracing.jaxpr_utils import get_max_operand_size, is_kernel_call, walk_equations
from jaxfit._tracing.sharding import replicate_on_mesh
from jaxfit._tracing.traced_function import TracedFunction, trace_function


def map_slices(function: Callable[[PyTree], PyTree], stacked: PyTree) -> PyTree:
    """Return `lax.map(function, stacked)`."""

    def map_in_groups(function: TracedFunction, stacked: PyTree) -> PyTree:
        group_size = _get_group_size(function)
        if group_size >= _get_slice_count(stacked):
            return jax.vmap(function)(stacked)
        return lax.map(function, stacked, batch_size=group_size)

    def map_in_loop(function: TracedFunction, stacked: PyTree) -> PyTree:
        return lax.map(lambda operands: function(operands), replicate_on_mesh(stacked))

    traced = _trace_for_slice(function, stacked)
    return call_with_cpu_override(map_in_loop, map_in_groups, traced, stacked)


def sum_slices(function: Callable[[PyTree], PyTree], stacked: PyTree) -> PyTree:
    """Return the sum over the leading axis of `lax.map(function, stacked)`, without storing it."""
    traced = _trace_for_slice(function, stacked)
    return call_with_cpu_override(_sum_in_loop, _sum_in_groups, traced, stacked)


def map_row_blocks(function: Callable[[Array], PyTree], rows: Array, max_block_size: int) -> PyTree:
    """Return `function(rows)` for a row-wise `function`, evaluated on blocks of rows.

    Reverse mode recomputes each block, so its memory is bounded too.
    """
    row_count, max_block_size = len(rows), max(max_block_size, 1)
    if row_count <= max_block_size:
        return function(rows)
    block_count = -(-row_count // max_block_size)
    block_size = -(-row_count // block_count)
    padded = jnp.concatenate([rows, rows[: block_count * block_size - row_count]])
    blocks = padded.reshape(block_count, block_size, *rows.shape[1:])
    results = map_slices(jax.checkpoint(function), blocks)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:row_count], results)


def _sum_in_loop(function: TracedFunction, stacked: PyTree) -> PyTree:
    def add_slice(index: Array, sums: PyTree) -> PyTree:
        operands = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, 0, False), stacked)
        return jax.tree.map(lax.add, sums, function(operands))

    zeros = jax.tree.map(lambda aval: jnp.zeros(aval.shape, aval.dtype), function.output)
    return run_fori_loop(_get_slice_count(stacked), add_slice, zeros)


def _sum_in_groups(function: TracedFunction, stacked: PyTree) -> PyTree:
    def sum_group(group: PyTree) -> PyTree:
        return jax.tree.map(lambda x: jnp.sum(x, 0, x.dtype), jax.vmap(function)(group))

    slice_count, group_size = _get_slice_count(stacked), _get_group_size(function)
    if group_size >= slice_count:
        return sum_group(stacked)
    end = slice_count - slice_count % group_size
    groups = jax.tree.map(lambda x: x[:end].reshape(-1, group_size, *x.shape[1:]), stacked)
    sums = _sum_in_loop(_trace_for_slice(sum_group, groups), groups)
    if end == slice_count:
        return sums
    return jax.tree.map(lax.add, sums, sum_group(jax.tree.map(lambda x: x[end:], stacked)))


def _get_slice_count(stacked: PyTree) -> int:
    return len(jax.tree.leaves(stacked)[0])


def _trace_for_slice(function: Callable[[PyTree], PyTree], stacked: PyTree) -> TracedFunction:
    slice_types = jax.eval_shape(lambda tree: jax.tree.map(lambda x: x[0], tree), stacked)
    return trace_function(function, slice_types)


def _get_group_size(function: TracedFunction) -> int:
    """Return how many slices `function` can evaluate at once on an accelerator."""
    return max(get_tuning().max_chunk_elements // _get_default_array_size(function.program.eqns), 1)


def _get_default_array_size(eqns: Iterable[Any]) -> int:
    """Return the size of the largest array in `eqns`, including their default functions."""
    sizes = [1]
    for eqn in walk_equations(eqns):
        sizes.append(get_max_operand_size(eqn))
        if is_kernel_call(eqn) and (default_function := eqn.params["body"].default_function):
            jaxpr = jax.make_jaxpr(default_function)(*(atom.aval for atom in eqn.invars))
            sizes.append(_get_default_array_size(jaxpr.eqns))
    return max(sizes)

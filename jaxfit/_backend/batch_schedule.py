"""Batches of iterative computations: a loop on CPU, where each batch element stops when it has
converged, and `vmap` on accelerators."""

from collections.abc import Callable

import jax
from jax import lax

from jaxfit._backend.dispatch import dispatch_by_platform
from jaxfit._backend.fusion import fuse_kernel, run_unfused_call
from jaxfit._backend.tuning import ACCELERATOR_TUNING, CPU_TUNING, use_tuning
from jaxfit._core.pytree import PyTree


def map_batch(function: Callable[..., PyTree], *stacked: PyTree) -> PyTree:
    """Return `jax.vmap(function)(*stacked)`, which a CPU evaluates as a loop."""

    def call_kernel(*args: PyTree) -> PyTree:
        return run_unfused_call(fuse_kernel(function), *args)

    if len(jax.tree.leaves(stacked)[0]) == 1:
        outputs = call_kernel(*jax.tree.map(lambda x: x[0], stacked))
        return jax.tree.map(lambda x: x[None], outputs)
    return jax.vmap(call_kernel)(*stacked)


def call_per_batch_element(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `function(*args)` without a gradient. On CPU, an enclosing `vmap` becomes a loop.

    `function` need not be fusible, and `get_tuning` in it returns the lowered platform's table.
    """

    @jax.custom_batching.custom_vmap
    def call_default(*args: PyTree) -> PyTree:
        with use_tuning(ACCELERATOR_TUNING):
            return function(*args)

    def call_on_shard(*args: PyTree) -> PyTree:
        with use_tuning(CPU_TUNING):
            return dispatch_by_platform(function, function, *args)

    @call_default.def_vmap
    def call_batched(_size: int, is_batched: list[PyTree], *args: PyTree) -> tuple[PyTree, PyTree]:
        axes = jax.tree.map(lambda has_axis: 0 if has_axis else None, tuple(is_batched))
        leaves = zip(jax.tree.leaves(args), jax.tree.leaves(is_batched), strict=True)
        shardings = [jax.typeof(leaf).sharding for leaf, has_axis in leaves if has_axis]
        batch_sharding = next((s for s in shardings if s.spec[0] is not None), None)
        if batch_sharding is None:
            outputs = jax.vmap(call_default.fun, axes)(*args)
        else:  # JAX cannot scatter along an explicitly sharded batch axis.
            spec = jax.P(batch_sharding.spec[0])
            specs = jax.tree.map(lambda has_axis: spec if has_axis else jax.P(), tuple(is_batched))
            outputs = jax.shard_map(
                jax.vmap(call_on_shard, axes),
                mesh=batch_sharding.mesh,
                in_specs=specs,
                out_specs=spec,
                check_vma=False,
            )(*args)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return dispatch_by_platform(function, call_default, *lax.stop_gradient(args))

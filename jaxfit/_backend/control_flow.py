"""Loops and conditionals whose bodies can be fused into a kernel."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._tracing.sharding import replicate_on_mesh


def run_while_loop[Carry](
    should_continue: Callable[[Carry], Array], body: Callable[[Carry], Carry], carry: Carry
) -> Carry:
    """Run `lax.while_loop`, with `body` as a kernel call."""
    return lax.while_loop(should_continue, fuse_kernel(body), replicate_on_mesh(carry))


def run_fori_loop[Carry](count: int, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
    """Run `carry = body(k, carry)` for k in `range(count)`, differentiably in reverse mode."""
    return lax.fori_loop(np.int32(0), np.int32(count), fuse_kernel(body), replicate_on_mesh(carry))


def run_conditional[Value](condition: Array, compute: Callable[[], Value], default: Value) -> Value:
    """Return `compute()` if `condition`, and otherwise `default`.

    Unlike `lax.cond`, it skips `compute` under `vmap` if `condition` is false for the entire batch.
    A `while_loop` with at most one iteration cannot do that: XLA hoists the work out of the loop.
    """
    return lax.cond(
        _any_in_batch(condition),
        lambda: select_tree(condition, compute(), default),
        lambda: default,
    )


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: Array) -> Array:
    return flag


_any_in_batch.def_vmap(lambda _size, _batched, flags: (_any_in_batch(jnp.any(flags)), False))


def select_tree[Tree](condition: ArrayLike, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `jnp.where` to each pair of leaves of two pytrees."""
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)

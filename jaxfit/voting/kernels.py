"""Fusion barriers that the voting solvers need on CPU."""

from collections.abc import Callable

from jax import Array, lax

from jaxfit._backend.fusion import materialize_result
from jaxfit._core.pytree import PyTree


def apart(fun: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`fun(*args)`, fused with nothing around it."""
    return materialize_result(lambda: fun(*args))


def look_up(table: Array, index: Array) -> Array:
    """`table[index]` for a flat table, in the one layout whose gather XLA:CPU vectorises."""
    layout = lax.GatherDimensionNumbers((1,), (), (0,))

    def gather(table: Array, index: Array) -> Array:
        return lax.gather(table, index, layout, (1,), mode="promise_in_bounds")

    return apart(gather, table, index.reshape(-1, 1)).reshape(index.shape)

"""Driving a compiled fit from the host, a chunk at a time, and joining the results."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._backend.batch_sizes import round_down_to_power_of_two, round_up_to_power_of_two
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit.batching.layout import Layout
from jaxfit.batching.program import Plan, Program, padded

Report = Callable[[int], Any]
# What a device on a mesh is sent at a time: enough to even out its fast and slow chunks.
_BYTES_A_DEVICE = 1 << 24
# Chunks that an accelerator has been sent but has not finished. They bound its memory.
_MAX_PENDING_CHUNKS = 4


class Job:
    """The fits of `mapped`. `start` may return before they are done.

    The first chunk runs at once, in this thread, so that any error from tracing comes here.
    """

    def __init__(
        self, program: Program, layout: Layout, plan: Plan, mapped: list[Any], shared: list[Any]
    ) -> None:
        self.count, self.threaded, size = len(mapped[0]), plan.threaded, plan.size
        if program.on_cpu or program.mesh is not None:
            mapped = [np.asarray(x) for x in mapped]  # on a CPU a view, which is sliced for free
        if program.mesh is None:
            self.span = size
            self.solve = lambda first: program.chunk(
                layout, [_take_chunk(x, first, size) for x in mapped], shared
            )
        else:
            self.span, self.solve = _over_mesh(program, layout, size, mapped, shared)
        # The last chunk overlaps the one before, so that all have one shape.
        last = max(self.count - self.span, 0)
        self.firsts = [min(first, last) for first in range(0, self.count, self.span)]
        self.opening, self.structure = jax.tree.flatten(self.solve(0))

    @property
    def is_traced(self) -> bool:
        """Whether the fit captured something from a transformation around it."""
        return not all(map(validation.is_concrete, self.opening))

    def run_on_device(self, report: Report) -> PyTree:
        """The results, left on the accelerator. Later chunks transfer while earlier ones run."""
        chunks, reported_count = [self.opening], 0
        for index, first in enumerate(self.firsts[1:], 1):
            if index >= _MAX_PENDING_CHUNKS:
                jax.block_until_ready(chunks[index - _MAX_PENDING_CHUNKS])
                report(self.span)
                reported_count += self.span
            chunks.append(jax.tree.leaves(self.solve(first)))
        # The caller may refill its host arrays once this returns.
        jax.block_until_ready(chunks)
        report(self.count - reported_count)
        leaves = chunks[0] if self.count == self.span else _join_chunks(chunks, self.count)
        return jax.tree.unflatten(self.structure, leaves)

    def start(self, pool: Executor) -> Callable[[Report], PyTree]:
        """A function that waits for the results, and reports each chunk's number of fits."""
        outputs = [np.empty((self.count, *x.shape[1:]), x.dtype) for x in self.opening]
        x64 = jax.enable_x64.value  # which may be set for the calling thread alone

        def dispatch(first: int) -> list[Any]:
            with jax.enable_x64(x64):
                return jax.tree.leaves(self.solve(first)) if first else self.opening

        def store(first: int, parts: list[Any]) -> None:
            for output, part in zip(outputs, parts, strict=True):
                output[first : first + self.span] = np.asarray(part)[: self.count]

        def one_ahead() -> Iterator[None]:
            """The next chunk travels to the device while this one is computed."""
            waiting = 0, self.opening
            for first in self.firsts[1:]:
                ready, waiting = waiting, (first, jax.copy_to_host_async(dispatch(first)))
                store(*ready)
                yield
            store(*waiting)
            yield

        # XLA:CPU runs one thread's calls in order, so each core gets a thread of its own.
        threads = self.threaded and len(self.firsts) > 1
        done = pool.map(lambda f: store(f, dispatch(f)), self.firsts) if threads else one_ahead()

        def wait(report: Report) -> PyTree:
            for index, _ in enumerate(done):
                report(min(self.span, self.count - index * self.span))
            return jax.tree.unflatten(self.structure, outputs)

        return wait


def _take_chunk(array: Any, first: int, size: int) -> Any:
    """`size` problems from `first` on, padded if `array` has fewer."""
    if isinstance(array, np.ndarray):
        return padded(array[first : first + size], size)
    return array if len(array) == size else _take_device_chunk(array, first, size)


@functools.partial(jax.jit, static_argnums=2)
def _take_device_chunk(array: jax.Array, first: int, size: int) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(padded(array, max(size, len(array))), first, size)


@functools.partial(jax.jit, static_argnums=1)
def _join_chunks(chunks: list[list[jax.Array]], count: int) -> list[jax.Array]:
    """The results of `count` problems. A lone chunk is padded, and a last one overlaps."""

    def join(*parts: jax.Array) -> jax.Array:
        overlap = sum(map(len, parts)) - count
        if len(parts) == 1:
            return parts[0][:count]
        return jnp.concatenate([*parts[:-1], parts[-1][overlap:]])

    return list(map(join, *chunks))


def place_shared(program: Program, shared: list[Any]) -> list[Any]:
    """On the devices, once for all chunks."""
    if program.mesh is None:
        return jax.device_put(shared)
    sharding = jax.NamedSharding(program.mesh, jax.P())

    def replicate(leaf: Any) -> Any:
        # `device_put` asserts that all processes pass equal values, which fails for NaN.
        if isinstance(leaf, float):
            return leaf
        is_local = getattr(leaf, "is_fully_addressable", True) and validation.is_concrete(leaf)
        if is_local and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.inexact):
            return jax.make_array_from_callback(leaf.shape, sharding, lambda _: leaf)
        return jax.device_put(leaf, sharding)

    if program.mesh.is_multi_process:
        return list(map(replicate, shared))
    return jax.device_put(shared, sharding)


def _over_mesh(
    program: Program, layout: Layout, size: int, mapped: list[Any], shared: list[Any]
) -> tuple[int, Callable[[int], PyTree]]:
    """How many problems the mesh takes at a time, and how to solve those from a given one on."""
    mesh, count = program.mesh, len(mapped[0])
    assert mesh is not None
    sharding = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    fitting = max(size, _BYTES_A_DEVICE // max(sum(x[:1].nbytes for x in mapped), 1))
    share = min(round_down_to_power_of_two(fitting), -(-count // mesh.size))
    share = share if program.on_cpu else round_up_to_power_of_two(share)
    span = share * mesh.size

    def solve(first: int) -> PyTree:
        def place(array: np.ndarray) -> jax.Array:
            # Each process reads only its own devices' rows. The last problem fills up the rest.
            rows = np.minimum(np.arange(first, first + span), count - 1)
            shape = span, *array.shape[1:]
            return jax.make_array_from_callback(
                shape, sharding, lambda at: array[rows[cast(Any, at)[0]]]
            )

        results = program.on_mesh(layout, size, list(map(place, mapped)), shared)
        return _gathered(results, mesh) if mesh.is_multi_process else results

    return span, solve


def _gathered(results: PyTree, mesh: jax.sharding.Mesh) -> PyTree:
    return jax.jit(_identity, out_shardings=jax.NamedSharding(mesh, jax.P()))(results)


def _identity(tree: PyTree) -> PyTree:
    return tree

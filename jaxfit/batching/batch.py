"""`batch`: many fits, a chunk at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from tqdm.auto import tqdm

from jaxfit._backend.batch_sizes import count_cores
from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit.batching.chunks import Job, Report, place_shared
from jaxfit.batching.layout import Layout
from jaxfit.batching.program import Program

# A batch of results has the type of one, with a leading axis on each array.


def batch[Fitted](
    fit: Callable[..., Fitted],
    *,
    in_axes: Any = 0,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Callable[..., Fitted]:
    """Like `jax.jit(jax.vmap(fit, in_axes))`, but in chunks: in bounded memory, on every core.

    A slow member holds up only its own chunk. The function returned can be compiled and
    differentiated; its chunks then run one after another. Like `jax.jit`, it traces `fit` once.

    >>> import jax.numpy as jnp, jaxfit as jf
    >>> x = jnp.arange(5.0)
    >>> slopes = jf.batch(lambda y: jf.curve_fit(lambda x, a: a * x, x, y, [0.0]))
    >>> print(slopes(jnp.outer(jnp.arange(3.0), x)).value.round(3))
    [[0.]
     [1.]
     [2.]]

    Args:
        fit: A function of one problem.
        in_axes: The axis of each argument that runs over problems, or None for one that is
            shared, as in `jax.vmap`. Keyword arguments are mapped along axis 0.
        chunk_size: Problems in a chunk. By default it follows from the memory that one needs.
        mesh: Devices to share the problems among, over all of its axes. Results stay sharded if a
            mapped argument is; otherwise every process gets all of them.
        progress: Show a progress bar.
    """
    program = Program(fit, chunk_size, mesh)

    @functools.wraps(fit)
    def batched(*args: Any, **kwargs: Any) -> PyTree:
        layout, mapped, shared = Layout.of(args, kwargs, in_axes, is_whole_batch=True)
        count = len(mapped[0])
        plan = program.plan(layout, mapped, shared)
        if count == 0:
            return jax.tree.map(lambda out: jnp.zeros((0, *out.shape), out.dtype), plan.outputs)
        concrete = all(map(validation.is_concrete, [*mapped, *shared]))
        plain = concrete and not any(map(validation.is_prng_key, jax.tree.leaves(plan.outputs)))
        if plain and _is_driven_from_host(mesh, mapped):
            job = Job(program, layout, plan, mapped, place_shared(program, shared))
            if not job.is_traced:
                with workers(count, progress) as (pool, report):
                    if mesh is None and not program.on_cpu:
                        return job.run_on_device(report)
                    return jax.device_put(job.start(pool)(report))
        # This call returns before the fits end, and the caller may then refill its arrays.
        mapped, shared = jax.tree.map(validation.copy_host_array, (mapped, shared))
        whole = program.in_turn if mesh is None else program.on_mesh
        return whole(layout, plan.size, mapped, shared)

    return batched


def _is_driven_from_host(mesh: Mesh | None, mapped: list[Any]) -> bool:
    """Data that is spread over `mesh` is left there."""
    return mesh is None or all(getattr(x, "is_fully_replicated", True) for x in mapped)


@contextlib.contextmanager
def workers(count: int | None, progress: bool) -> Iterator[tuple[Executor, Report]]:
    """Threads for chunks, and where to report finished fits. Leaving drops the chunks to come."""
    pool = ThreadPoolExecutor(count_cores())
    try:
        with tqdm(total=count, unit="fit") if progress else contextlib.nullcontext() as bar:
            yield pool, (lambda _: None) if bar is None else bar.update
    finally:
        pool.shutdown(cancel_futures=True)

"""One solver's problem, its peer, and how both are measured."""

import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit as jf
from benchmarks import harness

JOBS = {}
KEY = np.array([0, 1], np.uint32)
ROUNDS, SECONDS_A_ROUND = 5, 0.03
FORMS = "plain", "jit", "batch", "gradient"
DTYPES = "float32", "float64"
# What a problem is given as `large`: its data, as a multiple of the large problem's.
SIZES = {"small": 0, "large": 1, "tenfold": 10}
# A run of this many seconds is timed only so often.
_SLOW, _SLOW_ROUNDS = 0.1, 2


@dataclasses.dataclass
class Job:
    """A problem. Whatever depends on the random numbers is in `data`.

    Attributes:
        solve: From the data to a `Result`.
        error: From a value to a number, where less is better.
        peer: From the data to a value, or None. A `rival` name in brackets is a baseline that does
            a related job, and does not count towards the mean.
        moving: The place in `data` to differentiate by, or None for a discrete answer.
        double: Whether the peer works in float64, and so is handed its data that way.
    """

    data: tuple
    solve: Callable
    error: Callable
    rival: str = ""
    peer: Callable | None = None
    moving: int | None = -1
    double: bool = True


def solver(name):
    """Register a function from `(rng, large)` to a `Job`."""
    return lambda make: JOBS.setdefault(name, make)


def rows_of(large, few, many):
    return many * large or few


def side_of(large, short, long):
    """Of a square image."""
    return round(long * large**0.5) or short


def rms(value, truth):
    return np.sqrt(np.mean(np.square(np.asarray(value, float) - truth)))


def _cast(data, dtype):
    return tuple(x.astype(dtype) if x.dtype.kind == "f" else x for x in data)


def _runs(name, large, dtype, job, data, forms):
    """A function for each form of call, and how many problems it solves."""

    def value(*data):
        return job.solve(*data).value

    def projection(*data):
        leaves = [x for x in jax.tree.leaves(value(*data)) if x.dtype.kind == "f"]
        return sum(
            jnp.nansum(x.ravel() * jnp.cos(jnp.arange(x.size, dtype=x.dtype))) for x in leaves
        )

    def under_jit(fun):
        return functools.partial(jax.jit(fun), *jax.device_put(data)), 1

    runs = {"plain": (lambda: job.solve(*data), 1)} if "plain" in forms else {}
    if "jit" in forms:
        runs["jit"] = under_jit(value)
    if "batch" in forms:
        seeds, copies = (range(1001, 1002), 1) if large else (range(1001, 1008), 4)
        others = [_cast(JOBS[name](np.random.default_rng(s), large).data, dtype) for s in seeds]
        stacked = [np.stack(parts * copies) for parts in zip(data, *others, strict=True)]
        runs["batch"] = functools.partial(jf.batch(value), *stacked), len(stacked[0])
    if "gradient" in forms and job.moving is not None:
        runs["gradient"] = under_jit(jax.grad(projection, job.moving % len(data)))
    return runs


def _median_seconds(runs):
    """Taking turns spreads any drift in the machine's speed over all runs."""
    times = {form: [] for form in runs}
    for _ in range(ROUNDS):
        for form, (run, problems) in runs.items():
            if len(times[form]) < _SLOW_ROUNDS or times[form][0] * problems < _SLOW:
                times[form].append(harness.warm_seconds(run, SECONDS_A_ROUND) / problems)
    return {form: statistics.median(seconds) for form, seconds in times.items()}


def measure(name, size, dtype, forms=FORMS, while_timing=contextlib.nullcontext):
    """One row of the table. It needs a new process, for the first call and its memory."""
    jax.config.update("jax_enable_x64", dtype == "float64")
    job = JOBS[name](np.random.default_rng(1000), SIZES[size])
    data = _cast(job.data, dtype)
    jax.block_until_ready(jnp.ones(2) + 1)
    before, start = harness.peak_megabytes(), time.process_time()
    result = jax.block_until_ready(job.solve(*data))
    row = {"first": time.process_time() - start, "memory": harness.peak_megabytes() - before}
    row |= {"jax": jax.__version__, "dtype": dtype, "solver": name, "size": size}
    row |= {"ok": str(result.ok), "error": float(job.error(result.value)), "rival": job.rival}
    runs = _runs(name, SIZES[size], dtype, job, data, ["plain"] if size == "tenfold" else forms)
    for form in runs.keys() - {"plain"}:
        jax.block_until_ready(runs[form][0]())
    with while_timing():
        if job.peer is not None and size != "tenfold":
            given = _cast(data, "float64") if job.double else data
            row["peer_error"] = float(job.error(job.peer(*given)))
            runs["peer"] = lambda: job.peer(*given), 1
        return row | _median_seconds(runs)

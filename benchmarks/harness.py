"""Run contenders in turn on the same inputs, and print what each achieved and cost.

A family is a module of this package with `CASES`, a list of functions that each return a list of
`Contender`s, jaxfit's first. A case's docstring is its title.
"""

import dataclasses
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax

ROUNDS = 5
SECONDS_A_ROUND = 0.2
# In seconds, and in pauses.
_PAUSE, _LONGEST_WAIT = 0.005, 100


@dataclasses.dataclass
class Contender:
    """One way to do a case's job.

    Attributes:
        run: Does the job, from inputs that are already in memory.
        quality: From the output of `run` to a few words on how good it is.
        problems: How many problems one run solves. Times are a problem, so that a slow peer can
            be given a sample of a large batch.
    """

    name: str
    run: Callable[[], object]
    quality: Callable[[object], str]
    problems: int = 1


class MissingData(Exception):
    pass


def data_folder():
    if "JAXFIT_DATA" not in os.environ:
        raise MissingData("set JAXFIT_DATA to the folder of real data")
    return Path(os.environ["JAXFIT_DATA"])


def compare(family, case):
    """Print one case's table. The ratio is each row's warm time over the first row's."""
    print(f"\n{family}.{case.__name__}: {case.__doc__.splitlines()[0]}")
    try:
        contenders = case()
    except MissingData as error:
        print(f"  skipped: {error}")
        return
    colds = [_cold_in_new_process(family, case, index) for index in range(len(contenders))]
    qualities = [c.quality(jax.block_until_ready(c.run())) for c in contenders]
    # Taking turns spreads any drift in the machine's speed over all contenders.
    rounds = [[_warm_seconds(c) for c in contenders] for _ in range(ROUNDS)]
    warms = [statistics.median(times) for times in zip(*rounds, strict=True)]

    rows = [("", "warm", "ratio", "first call", "peak memory", "quality")]
    for contender, warm, (first, peak), quality in zip(
        contenders, warms, colds, qualities, strict=True
    ):
        ratio = f"{warm / warms[0]:.3g}x"
        rows.append(
            (contender.name, duration(warm), ratio, duration(first), f"+{peak:.0f} MB", quality)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *numbers, quality in rows:
        cells = (cell.rjust(width) for cell, width in zip(numbers, widths[1:-1], strict=True))
        print(f"  {name.ljust(widths[0])}  {'  '.join(cells)}  {quality}", flush=True)


def report_cold(contender):
    """Print the first call's seconds, and the megabytes that it added to the process's peak."""
    jax.block_until_ready(jax.numpy.ones(2) + 1)  # starting the backend is no one's first call
    before, start = peak_megabytes(), time.perf_counter()
    jax.block_until_ready(contender.run())
    print(json.dumps([time.perf_counter() - start, peak_megabytes() - before]))


def _cold_in_new_process(family, case, index):
    command = [sys.executable, "-m", "benchmarks", f"{family}.{case.__name__}", f"--cold={index}"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def peak_megabytes():
    if sys.platform == "linux":  # where ru_maxrss starts at the parent's peak
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _warm_seconds(contender):
    return warm_seconds(contender.run, SECONDS_A_ROUND) / contender.problems


def _wait_for_quiet():
    """BLAS and OpenMP threads spin after a call, which would be charged to the next contender."""
    for _ in range(_LONGEST_WAIT):
        start = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - start < _PAUSE / 4:
            return


def warm_seconds(run, at_least):
    _wait_for_quiet()
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < at_least:
        jax.block_until_ready(run())
        calls += 1
    return elapsed / calls


def duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e9:.3g} ns"

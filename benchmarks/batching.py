"""`stream` against `batch`, and `ragged` against padding and against SciPy."""

import os
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import scipy.optimize

import jaxfit as jf
from benchmarks.harness import Contender

FITS = int(os.environ.get("JAXFIT_STREAMED", 20_000_000))  # 256 bytes of disk each, and 24 more
IN_MEMORY = 1_000_000
TIMES = np.linspace(0, 4, 64, dtype=np.float32)


def fit(t, y, weights=None):
    return jf.curve_fit(
        lambda t, a, k, c: a * jnp.exp(-k * t) + c, t, y, [1, 1, 0], weights=weights
    )


def decays(rng, t, count):
    height, rate, level = rng.uniform([1, 0.5, 0], [3, 2, 1], (count, 3)).T[..., None]
    return np.float32(rng.normal(height * np.exp(-rate * t) + level, 0.02))


def allocated_megabytes():
    """Without the pages of mapped files, which the system drops when it needs to. Linux only."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


def from_disk():
    """20 million decays of 64 points from a file, with values and errors written to another."""
    folder = tempfile.TemporaryDirectory()
    source, target = (Path(folder.name) / name for name in ("curves.npy", "fits.npy"))
    curves = decays(np.random.default_rng(0), TIMES, IN_MEMORY)
    on_disk = np.lib.format.open_memmap(source, "w+", np.float32, (FITS, 64))
    for first in range(0, FITS, IN_MEMORY):
        on_disk[first : first + IN_MEMORY] = curves[: FITS - first]
    on_disk.flush()
    del on_disk
    streamed, batched = (form(fit, in_axes=(None, 0)) for form in (jf.stream, jf.batch))

    def run(keep=folder):
        with source.open() as file:  # so that it is really read from the disk
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        output = np.lib.format.open_memmap(target, "w+", np.float32, (FITS, 2, 3))
        good, peak = 0, 0
        for rows, fits in streamed(TIMES, np.load(source, mmap_mode="r")):
            output[rows, 0], output[rows, 1] = fits.value, fits.stderr
            good, peak = good + fits.ok.sum(), max(peak, allocated_megabytes())
        output.flush()
        return good / FITS, peak

    return [
        Contender("stream", run, lambda out: f"{out[0]:.2%} ok, {out[1]:.0f} MB allocated", FITS),
        Contender(
            "batch, in memory",
            lambda: batched(TIMES, curves),
            lambda fits: f"{np.mean(fits.ok):.2%} ok",
            IN_MEMORY,
        ),
    ]


def many_lengths():
    """10,000 decays with a thousand different lengths, most of them short."""
    rng = np.random.default_rng(0)
    lengths = np.r_[np.arange(10, 1010), rng.integers(10, 100, 9000)]
    times = [np.linspace(0, 4, n, dtype=np.float32) for n in rng.permutation(lengths)]
    curves = [decays(rng, t, 1)[0] for t in times]
    ragged, batched = jf.ragged(fit), jf.batch(fit)
    padded = [
        np.stack([np.pad(row, (0, lengths.max() - len(row))) for row in rows])
        for rows in (times, curves, map(np.ones_like, times))
    ]

    def loop():
        def model(t, a, k, c):
            return a * np.exp(-k * t) + c

        pairs = zip(times[:200], curves, strict=False)
        return np.array([scipy.optimize.curve_fit(model, t, y, [1, 1, 0])[0] for t, y in pairs])

    def quality(values):
        return f"mean rate {np.mean(values[:200, 1]):.5f}"

    return [
        Contender("ragged", lambda: ragged(times, curves).value, quality, len(times)),
        Contender("batch, padded beforehand", lambda: batched(*padded).value, quality, len(times)),
        Contender("SciPy curve_fit", loop, quality, 200),
    ]


CASES = [from_disk, many_lengths]

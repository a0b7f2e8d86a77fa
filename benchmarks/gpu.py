"""Batches of curve fits on a CUDA device: the generated kernel, the XLA path and Optimistix."""

import jax
import jax.numpy as jnp

import jaxfit as jf
from benchmarks.harness import Contender, MissingData
from benchmarks.nonlinear import decays, spots


def _compare_paths(make_curves, problem_count, *args):
    if jax.default_backend() != "gpu":
        raise MissingData("it needs a CUDA device")
    curves = make_curves(problem_count, *args)
    ys = jnp.asarray(curves.ys32)
    batched, vmapped = jf.batch(curves.jaxfit), jax.jit(jax.vmap(curves.jaxfit))
    optimistix = jax.jit(jax.vmap(curves.optimistix))

    def run_with_xla():
        with jf.gpu.use_kernels(False):
            return vmapped(ys)

    def describe_quality(result):
        return f"{curves.quality([result.value])}, {jnp.mean(result.ok):.3%} ok"

    runs = {
        "jaxfit, vmap": lambda: vmapped(ys),
        "jaxfit, jf.batch": lambda: batched(ys),
        "jaxfit, jf.batch from the host": lambda: batched(curves.ys32),
        "jaxfit, XLA path": run_with_xla,
    }
    return [
        *(Contender(name, run, describe_quality, problem_count) for name, run in runs.items()),
        Contender("Optimistix, vmap", lambda: optimistix(ys), curves.quality, problem_count),
    ]


def spots_25():
    """2^20 Gaussian spots of 5 x 5 pixels, 5 parameters; times are per fit"""
    return _compare_paths(spots, 1 << 20)


def decays_64():
    """2^20 decays of 64 rows, 3 parameters; times are per fit"""
    return _compare_paths(decays, 1 << 20, 64)


def decays_600():
    """2^17 decays of 600 rows, 3 parameters; times are per fit"""
    return _compare_paths(decays, 1 << 17, 600)


def decays_5000():
    """2^14 decays of 5,000 rows, 3 parameters; times are per fit"""
    return _compare_paths(decays, 1 << 14, 5000)


CASES = [spots_25, decays_64, decays_600, decays_5000]

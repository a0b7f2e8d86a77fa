"""Checks that generated kernels run on a device, since XLA does not guarantee its PTX call."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.gpu.generator import generate_kernel
from jaxfit._backend.gpu.launch import launch_kernel

_PROBLEM_COUNT, _ROW_COUNT, _GROUP_SIZE = 3, 100, 64


def get_compute_capability(device: Any) -> int:
    """90 for "9.0"."""
    return int(device.compute_capability.replace(".", ""))


@functools.cache
def find_probe_failure(device: Any) -> str | None:
    """Why generated kernels do not work on `device`, or None if they do."""
    # A new thread is outside the trace, the mesh and the configuration of the caller.
    with ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(_run_probe, device).result()
        except Exception as error:  # NVRTC, the driver and XLA each raise their own types
            return f"a probe kernel did not run: {type(error).__name__}: {error}"


def _run_probe(device: Any) -> str | None:
    """Run a kernel with several blocks, shared memory, a workspace and two outputs."""
    rows = np.arange(_PROBLEM_COUNT * _ROW_COUNT, dtype=np.float32).reshape(-1, _ROW_COUNT)
    [call] = jax.make_jaxpr(fuse_kernel(lambda x: (jnp.sum(x), jnp.cumsum(x))))(rows[0]).eqns
    kernel = generate_kernel(call.params["body"], (call.invars[0].aval,), ((True,),), _GROUP_SIZE)
    launch = functools.partial(
        launch_kernel, kernel, rows.shape[:1], get_compute_capability(device)
    )
    actual = jax.jit(launch)(jax.device_put(rows, device))
    if all(map(np.array_equal, actual, (rows.sum(1), rows.cumsum(1)))):
        return None
    return "a probe kernel returned wrong values"

"""Runs generated kernels: on the GPU if JAX has one, and otherwise compiled for the host by g++."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
import types
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.interpreters import mlir

from jaxfit._backend.cpu.kernel_lowering import _lower_on_cpu
from jaxfit._backend.gpu import launch, lowering, schedule
from jaxfit._backend.gpu.generator import KERNEL_NAME
from jaxfit._backend.gpu.paths import collect_paths
from jaxfit._backend.kernel_primitive import kernel_p

RUNTIME = Path(__file__).with_name("host_runtime.h")
COMPILER = ["g++", "-std=c++17", "-O0", "-w", "-fwrapv", "-shared", "-fPIC", "-include", RUNTIME]
HAS_GPU = jax.default_backend() == "gpu"
# It is in the keys of JAX's caches, so no other test is given a program that was lowered here.
_emulation_key = jax.make_user_context(None)


@functools.cache
def compile_for_host(source, parameter_count):
    """The kernel as a C function of an array of pointers, a block count and a block size."""
    arguments = ", ".join(f"Pointer{{pointers[{index}]}}" for index in range(parameter_count))
    source += f"""
struct Pointer {{
  void* address;
  template <class T> operator T*() {{ return (T*)address; }}
}};
static void** pointers;
extern "C" bool run(void** arguments, unsigned block_count, unsigned block_size) {{
  pointers = arguments;
  return host::run_grid([] {{ {KERNEL_NAME}({arguments}); }}, block_count, block_size);
}}
"""
    with tempfile.NamedTemporaryFile(suffix=".so") as library:
        command = [*COMPILER, "-fno-gnu-unique", "-xc++", "-", "-o", library.name]
        subprocess.run(command, input=source.encode(), check=True)
        run = ctypes.PyDLL(library.name).run  # holds the GIL, since the runtime has global state
    run.restype = ctypes.c_bool
    return run


def call_on_host(kernel, _compute_capability, block_count, inputs, output_avals):
    """What `launch.call_device_function` does on a GPU."""
    run = compile_for_host(kernel.source, len(inputs) + len(output_avals))

    def call(*arrays):
        # Filled with NaN, so that a read of unwritten memory shows.
        outputs = [np.empty(aval.shape, aval.dtype) for aval in output_avals]
        for output in outputs:
            output.reshape(-1).view(np.uint8).fill(255)
        buffers = [*map(np.ascontiguousarray, arrays), *outputs]
        pointers = (ctypes.c_void_p * len(buffers))(*(buffer.ctypes.data for buffer in buffers))
        assert run(pointers, block_count, kernel.block_size), "threads diverged at a barrier"
        return outputs

    # A callback's operands are canonicalized in its own thread, where float64 may be off.
    def call_with_bytes(*raw):
        arrays = (np.asarray(x).view(y.dtype) for x, y in zip(raw, inputs, strict=True))
        return [output.reshape(-1).view(np.uint8) for output in call(*arrays)]

    sizes = [jax.ShapeDtypeStruct((x.size * x.dtype.itemsize,), np.uint8) for x in output_avals]
    raw_inputs = [jax.numpy.ravel(x).view(np.uint8) for x in inputs]
    results = jax.pure_callback(call_with_bytes, sizes, *raw_inputs)
    return [x.view(y.dtype).reshape(y.shape) for x, y in zip(results, output_avals, strict=True)]


def _lower_for_cpu_or_emulation(ctx, *inputs, **params):
    is_emulated = _emulation_key.value is not None and params["body"].allow_gpu_kernel
    return (lowering.lower_for_cuda if is_emulated else _lower_on_cpu)(ctx, *inputs, **params)


mlir.register_lowering(kernel_p, _lower_for_cpu_or_emulation, platform="cpu")


@contextlib.contextmanager
def use_generated_kernels(group_size=None):
    """Send solvers through generated kernels, and yield the list of the paths that they take."""
    with contextlib.ExitStack() as stack:
        if group_size is not None:
            stack.enter_context(
                mock.patch.object(schedule, "select_group_size", return_value=group_size)
            )
        if not HAS_GPU:
            device = types.SimpleNamespace(compute_capability="9.0")
            stack.enter_context(
                mock.patch.object(lowering, "_find_working_device", return_value=device)
            )
            stack.enter_context(mock.patch.object(launch, "call_device_function", call_on_host))
        stack.enter_context(_emulation_key(object()))
        yield stack.enter_context(collect_paths())


def run_as_kernel(function, *args, group_size=None):
    """`jax.jit(function)(*args)`, in which every solver call must be a generated kernel."""
    with use_generated_kernels(group_size) as paths:
        result = jax.device_get(jax.jit(lambda *args: function(*args))(*args))
    assert paths
    assert all(path.is_kernel for path in paths), paths
    return result

"""Compiles CUDA C++ to PTX with NVRTC, which `jax[cuda13]` installs."""

import ctypes
import functools
import re

from cuda.pathfinder import load_nvidia_dynamic_lib

# Float32 division and square roots are approximate to 2 ulp, as in XLA's own kernels.
_OPTIONS = "--std=c++17", "--prec-div=false", "--prec-sqrt=false", "--disable-warnings"
# The driver translates PTX for its own device, and newer targets add nothing that kernels use.
_MAX_COMPUTE_CAPABILITY = 90


class CompilationError(RuntimeError):
    """NVRTC rejected the source. The message is its log."""


@functools.cache
def _load_library() -> ctypes.CDLL:
    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


def _read_text(program: ctypes.c_void_p, getter_name: str) -> str:
    library, size = _load_library(), ctypes.c_size_t()
    getattr(library, f"{getter_name}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(library, getter_name)(program, text)
    return text.value.decode()


@functools.lru_cache(maxsize=32)
def compile_ptx(source: str, compute_capability: int) -> str:
    """PTX that every driver of NVRTC's major version loads. 90 is compute capability 9.0."""
    library, program = _load_library(), ctypes.c_void_p()
    target = f"-arch=compute_{min(compute_capability, _MAX_COMPUTE_CAPABILITY)}"
    options = [option.encode() for option in (target, *_OPTIONS)]
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        if library.nvrtcCompileProgram(
            program, len(options), (ctypes.c_char_p * len(options))(*options)
        ):
            raise CompilationError(_read_text(program, "nvrtcGetProgramLog"))
        ptx = _read_text(program, "nvrtcGetPTX")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
    # NVRTC labels PTX with its own version, and a driver rejects a label newer than itself.
    return re.sub(r"(?m)^\.version (\d+)\.\d+$", r".version \1.0", ptx, count=1)

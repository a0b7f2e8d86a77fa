"""When a fit is a generated kernel, when it takes the XLA path, and how users find out."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit._backend.gpu import launch, lowering, probe
from tests.gpu.emulation import HAS_GPU, call_on_host, use_generated_kernels


def fit_decay(y):
    x = np.linspace(0, 4, len(y), dtype=np.float32)
    return jf.curve_fit(lambda x, height, rate: height * jnp.exp(-rate * x), x, y)


def explain_decays(problem_count, row_count):
    spec = jax.ShapeDtypeStruct((problem_count, row_count), np.float32)
    with use_generated_kernels():
        return jf.gpu.explain(jax.vmap(fit_decay), spec)


@pytest.mark.parametrize(
    ("problem_count", "row_count", "thread_count"),
    [(10**6, 25, 1), (10**5, 600, 32), (10**4, 5000, 128), (3, 5000, 256)],
)
def test_longer_problems_and_smaller_batches_get_more_threads(
    problem_count, row_count, thread_count
):
    [path] = explain_decays(problem_count, row_count)
    assert path.is_kernel
    assert path == jf.gpu.GpuPath((problem_count,), thread_count, None, path.source)


def test_the_source_grows_with_neither_the_rows_nor_the_batch():
    sources = [explain_decays(*sizes)[0].source for sizes in [(5, 1000), (6, 1000), (5, 200_000)]]
    assert sources[0] == sources[1]
    assert sources[2].count("\n") <= 1.05 * sources[0].count("\n")


def test_an_empty_batch_has_empty_results():
    with use_generated_kernels() as paths:
        assert jax.jit(jax.vmap(fit_decay)).lower(np.ones((0, 9), "f")).out_info.value.shape == (
            0,
            2,
        )
    assert paths[0].reason == "the batch is empty"


def test_explain_gives_the_reason_on_a_cpu_and_for_other_solvers():
    y = jax.device_put(np.ones((4, 9), np.float32), jax.devices("cpu")[0])
    [path] = jf.gpu.explain(jax.vmap(fit_decay), y)
    assert path == jf.gpu.GpuPath((4,), reason="the program is not lowered for a CUDA device")
    [path] = jf.gpu.explain(jf.linear.lstsq, y, y[:, 0])
    assert "no call can be a kernel" in path.reason


def test_explain_is_not_answered_from_a_cache():
    function, y = jax.jit(jax.vmap(fit_decay)), np.ones((4, 9), np.float32)
    with use_generated_kernels():
        assert [jf.gpu.explain(function, y)[0].is_kernel for _ in range(2)] == [True, True]


@pytest.mark.parametrize("platform", ["cuda", "rocm", "tpu"])
def test_exports_and_other_accelerators_get_xla_operations(platform):
    y = np.ones((4, 9), np.float32)
    function = jax.jit(jax.vmap(fit_decay))
    texts = [jax.export.export(function, platforms=[platform])(y).mlir_module()]
    if platform != "cuda":
        texts.append(function.trace(y).lower(lowering_platforms=(platform,)).as_text())
    assert all("stablehlo.while" in text and "xla.gpu.ptx" not in text for text in texts)


def raise_launch_error(*_):
    raise RuntimeError("CUDA_ERROR_UNSUPPORTED_PTX_VERSION")


def return_zeros(*args):
    return [jnp.zeros(aval.shape, aval.dtype) for aval in args[-1]]


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (launch.call_device_function if HAS_GPU else call_on_host, None),
        (raise_launch_error, "did not run: RuntimeError: CUDA_ERROR_UNSUPPORTED_PTX_VERSION"),
        (return_zeros, "returned wrong values"),
    ],
)
def test_the_probe_decides_the_path_and_either_gives_the_answer(call, reason, monkeypatch):
    find_working_device = lowering._find_working_device
    y = np.float32([[2], [3]]) * np.exp(-1.5 * np.linspace(0, 4, 9, dtype=np.float32))
    if not HAS_GPU:
        monkeypatch.setattr(probe, "get_compute_capability", lambda _: 90)
    monkeypatch.setattr(probe, "find_probe_failure", probe.find_probe_failure.__wrapped__)
    backend = types.SimpleNamespace(platform="gpu", local_devices=lambda: jax.devices()[:1])
    with use_generated_kernels() as paths, monkeypatch.context() as patch:
        patch.setattr(launch, "call_device_function", call)
        patch.setattr(lowering, "_find_working_device", lambda _: find_working_device(backend))
        result = jax.jit(jax.vmap(fit_decay))(y)
    assert paths[0].reason == (reason and f"a probe kernel {reason}")
    np.testing.assert_allclose(result.value, [[2, 1.5], [3, 1.5]], rtol=1e-4)


@pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")
def test_a_cuda_device_uses_kernels_by_default():
    y = jnp.ones((100, 9))
    for function, argument in [
        (jax.vmap(fit_decay), y),
        (jf.batch(fit_decay), y),
        (fit_decay, y[0]),
    ]:
        assert [path.reason for path in jf.gpu.explain(function, argument)] == [None]

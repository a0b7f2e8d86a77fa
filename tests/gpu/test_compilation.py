"""The structure of GPU programs, compiled for an H100 by NVRTC and XLA without a device."""

import collections
import re
import subprocess
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import jaxfit as jf
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.gpu import lowering, schedule
from jaxfit._backend.gpu.nvrtc import CompilationError, compile_ptx
from jaxfit._backend.gpu.paths import collect_paths
from tests.gpu import programs

pytestmark = pytest.mark.gpu_compiler
H100 = Path(__file__).with_name("h100.txtpb").read_text()
KERNEL_TARGET = "__gpu$xla.gpu.ptx"


@pytest.fixture(autouse=True)
def skip_probe(monkeypatch):
    device = types.SimpleNamespace(compute_capability="9.0")
    monkeypatch.setattr(lowering, "_find_working_device", lambda _: device)


def get_devices(count):
    return topologies.get_topology_desc(
        platform="cuda", target_config=H100, topology=f"1x1x{count}"
    ).devices


def lower_for_gpu(function, *shapes, dtype=np.float32, sharding=None):
    sharding = sharding or jax.NamedSharding(jax.sharding.Mesh(get_devices(1), ("fits",)), jax.P())
    specs = [jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for shape in shapes]
    with collect_paths() as paths:
        return jax.jit(lambda *args: function(*args)).lower(*specs), paths


def count_operations(lowered):
    """Kernels, loops and branches that wait for the host, and the bytes of workspace."""
    compiled = lowered.compile({"xla_gpu_autotune_level": 0})
    counts = collections.Counter(workspace=compiled.memory_analysis().temp_size_in_bytes)
    for line in compiled.as_text().splitlines():
        if match := re.search(r" (fusion|custom-call|copy|while|conditional)\(", line):
            is_dynamic = match[1] in ("while", "conditional") and "known_trip_count" not in line
            counts["synchronizations" if is_dynamic else "kernels"] += 1
            counts["generated"] += KERNEL_TARGET in line
    return counts


def assemble(source, directory):
    """The registers and spilled bytes of a thread. XLA leaves this step to the driver."""
    import nvidia.cu13

    path = directory / "kernel.ptx"
    path.write_text(compile_ptx(source, 90))
    ptxas = Path(*nvidia.cu13.__path__, "bin", "ptxas")
    command = [ptxas, "-arch=sm_90", "-v", path, "-o", directory / "kernel.cubin"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return [int(re.search(rf"(\d+) {x}", log)[1]) for x in ("registers", "bytes spill stores")]


def fit_spot(y):
    def spot(grid, height, u, v, width, floor):
        squares = (grid[0] - u) ** 2 + (grid[1] - v) ** 2
        return height * jnp.exp(-squares / (2 * width**2)) + floor

    return jf.curve_fit(spot, np.mgrid[:5, :5].reshape(2, 25), y, [450, 2, 2, 1, 10])


def fit_decay(y, **options):
    x = np.linspace(0, 4, len(y), dtype=y.dtype)
    return jf.curve_fit(lambda x, a, k, c: a * jnp.exp(-k * x) + c, x, y, **options)


def fit_robustly(y):
    return fit_decay(y, loss=jf.losses.Huber(0.1), bounds=(0, 9), weights=y > 0)


def fit_rates(y):
    return jf.least_squares(lambda p: (jnp.exp(p * y[:, None]).sum(1) - 1, p), np.ones(2))


def fit_circle(points):
    return jf.geometry.Circle().fit(points, weights=points[:, 0] > 0)


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "threads_per_problem"),
    [
        (jax.vmap(fit_spot), (1 << 20, 25), np.float32, 1),
        (jf.batch(fit_spot), (1 << 20, 25), np.float32, 1),
        (jax.vmap(jax.vmap(fit_decay)), (1001, 333, 64), np.float64, 1),
        (jax.vmap(fit_robustly), (1 << 18, 600), np.float32, 32),
        (jax.vmap(fit_decay), (1 << 14, 5000), np.float32, 128),
        (jax.vmap(fit_rates), (1 << 16, 600), np.float32, 32),
        (jax.vmap(fit_circle), (1 << 16, 600, 2), np.float32, 32),
    ],
    ids=["spots", "batch", "nested", "robust", "long", "least_squares", "circle"],
)
def test_a_batch_is_one_kernel_with_a_small_workspace(
    function, shape, dtype, threads_per_problem, tmp_path, x64
):
    lowered, (path, *_) = lower_for_gpu(function, shape, dtype=dtype)
    assert path.reason is None
    assert path.threads_per_problem == threads_per_problem
    counts = count_operations(lowered)
    assert counts["generated"] == 1
    assert counts["kernels"] <= 12
    assert counts["synchronizations"] == 0
    assert counts["workspace"] < 2 * np.prod(shape) * np.dtype(dtype).itemsize
    _, spilled_bytes = assemble(path.source, tmp_path)
    assert spilled_bytes < 1024


def test_the_xla_path_synchronizes_with_the_host():
    with jf.gpu.use_kernels(False):
        lowered, paths = lower_for_gpu(jax.vmap(fit_decay), (1024, 64))
    assert all("use_kernels(False)" in path.reason for path in paths)
    counts = count_operations(lowered)
    assert counts["generated"] == 0
    assert counts["synchronizations"] > 0
    assert counts["kernels"] > 12


@pytest.mark.parametrize(("fit", "shape"), [(fit_decay, (64,)), (fit_circle, (64, 2))])
def test_a_gradient_iterates_in_a_kernel(fit, shape):
    def compute_loss(data):
        return sum(leaf.sum() for leaf in jax.tree.leaves(jax.vmap(fit)(data).value))

    counts = count_operations(lower_for_gpu(jax.grad(compute_loss), (4096, *shape))[0])
    assert counts["generated"] == 1
    assert counts["synchronizations"] == 0


def test_a_mesh_runs_a_kernel_on_each_device_with_batch_but_not_with_vmap():
    mesh = jax.sharding.Mesh(get_devices(2), ("fits",))
    sharding = jax.NamedSharding(mesh, jax.P("fits"))
    lowered, _ = lower_for_gpu(jf.batch(fit_decay, mesh=mesh), (4096, 64), sharding=sharding)
    counts = count_operations(lowered)
    assert (counts["generated"], counts["synchronizations"]) == (1, 0)
    lowered, paths = lower_for_gpu(jax.vmap(fit_decay), (4096, 64), sharding=sharding)
    assert "cannot partition" in paths[0].reason
    assert KERNEL_TARGET not in lowered.as_text()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nvrtc_accepts_every_operation(dtype, monkeypatch, tmp_path, x64):
    def run_programs(x):
        a, b = x[:, 0], x[:, 1]
        return (
            programs.compute_float_operations(a, b),
            programs.compute_gamma_functions(a),
            programs.compute_complex_operations(a, b),
            [programs.compute_integer_operations(a.astype(t), b.astype(t)) for t in "bIq"],
            [function(x) for function in programs.ARRAY_PROGRAMS] if dtype == np.float32 else [],
        )

    monkeypatch.setattr(schedule, "select_group_size", lambda *_: 64)
    kernel = jax.vmap(fuse_kernel(run_programs, allow_gpu_kernel=True))
    _, [path] = lower_for_gpu(kernel, (8, 21, 6), dtype=dtype)
    assert path.reason is None
    assert assemble(path.source, tmp_path)[0] > 0


def test_ptx_has_the_oldest_version_of_its_release_and_errors_carry_the_log():
    assert re.search(r"(?m)^\.version \d+\.0$", compile_ptx("__global__ void f() {}", 120))
    with pytest.raises(CompilationError, match="undeclared_name"):
        compile_ptx("__global__ void f() { undeclared_name; }", 75)

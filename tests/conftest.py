"""Shared set-up: four CPU devices, the real data, and what keeps compilation time down."""

import gc
import math
import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# The suite mostly traces and lowers, which makes millions of objects and a location for each.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 20, 20)


TESTS_DIRECTORY = Path(__file__).parent
# These compile the most programs. `make test` still calls their solvers, in the contract suite.
_SLOW_MODULE_NAMES = """
    batching/test_devices geometry/test_fits geometry/test_multi gpu/test_paths gpu/test_solvers
    interpolate/test_rbf linear/test_large linear/test_norms linear/test_penalties
    linear/test_polynomial mixture/test_families mrf/test_dense mrf/test_fields mrf/test_messages
    nonlinear/test_least_squares nonlinear/test_minimize nonlinear/test_sparse
    test_sharded_problems voting/test_outlines
"""
SLOW_MODULES = {TESTS_DIRECTORY / f"{name}.py" for name in _SLOW_MODULE_NAMES.split()}


def pytest_addoption(parser):
    parser.addoption(
        "--optimized",
        action="store_true",
        help="run every test as if it had the `optimized` marker",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "data_folder" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
        if item.path in SLOW_MODULES or isinstance(item, pytest.DoctestItem):
            if not needs_llvm_optimization(item):
                item.add_marker(pytest.mark.unoptimized)
            item.add_marker(pytest.mark.slow)
        if needs_module_group(item):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


def needs_module_group(item):
    """Tests in one module of a family share programs, which one worker then compiles once."""
    return TESTS_DIRECTORY in item.path.parent.parents and not any(
        item.get_closest_marker(name) for name in ("xdist_group", "gpu_compiler")
    )


def needs_llvm_optimization(item):
    """Return whether `item` runs the machine code that users get (docs/testing.md)."""
    if item.get_closest_marker("unoptimized"):
        return False
    return item.config.getoption("optimized") or any(
        item.get_closest_marker(name) for name in ("optimized", "slow", "gpu_compiler")
    )


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    # A hook runs before fixtures of every scope, some of which compile.
    jax.config.update("jax_disable_most_optimizations", not needs_llvm_optimization(item))


@pytest.fixture(autouse=True)
def skip_if_a_mesh_lacks_devices(monkeypatch):
    """Only the CPU backend can be divided into four devices, so a host with one GPU skips those."""
    make_mesh = jax.make_mesh

    def make_mesh_or_skip(axis_sizes, *args, **kwargs):
        if math.prod(axis_sizes) > jax.device_count() and jax.default_backend() != "cpu":
            pytest.skip(f"needs {math.prod(axis_sizes)} devices")
        return make_mesh(axis_sizes, *args, **kwargs)

    monkeypatch.setattr(jax, "make_mesh", make_mesh_or_skip)


@pytest.fixture
def x64():
    """Run the test with float64 switched on."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def data_folder():
    """The folder of real data, named by JAXFIT_DATA."""
    if "JAXFIT_DATA" not in os.environ:
        pytest.skip("JAXFIT_DATA is not set")
    return Path(os.environ["JAXFIT_DATA"])


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation."""
    events = []

    def listen(name, _seconds, **_details):
        if name == "/jax/core/compile/backend_compile_duration":
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)

"""Generated kernels against XLA, primitive by primitive and on random programs."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.gpu.interpreter import RULES
from jaxfit._backend.gpu.rules.shapes import SHARDING_PRIMITIVES
from jaxfit._tracing.jaxpr_utils import walk_equations
from tests.gpu import programs
from tests.gpu.emulation import run_as_kernel, use_generated_kernels


def assert_kernel_matches_xla(function, *batches, group_size=None, tolerance=2e-5, expected=None):
    kernel = jax.vmap(fuse_kernel(function, allow_gpu_kernel=True))
    actual = run_as_kernel(kernel, *batches, group_size=group_size)
    if expected is None:
        with jax.default_matmul_precision("highest"):
            expected = jax.device_get(jax.jit(jax.vmap(function))(*batches))
    leaves = zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True)
    for (path, result), reference in leaves:
        name = jax.tree_util.keystr(path)
        if result.dtype.kind in "fc":
            np.testing.assert_allclose(
                result, reference, tolerance, tolerance, err_msg=name, strict=True
            )
        else:
            np.testing.assert_array_equal(result, reference, err_msg=name, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_float_operations_match_on_special_and_random_values(dtype, tolerance, x64):
    special = np.array(list(itertools.product(programs.SPECIAL_VALUES, repeat=2)))
    pairs = np.r_[special, np.random.default_rng(0).normal(0, 3, (200, 2))].astype(dtype)
    function = programs.compute_float_operations
    assert_kernel_matches_xla(function, *pairs.T[:, None], tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_gamma_functions_match_scipy(dtype, tolerance, x64):
    x = np.r_[np.geomspace(1e-3, 1e6, 60), -np.arange(20) - 0.3].astype(dtype)[None]
    wide, special = x.astype(float), scipy.special
    orders = [special.polygamma(order, np.abs(wide)) for order in range(4)]
    expected = special.gammaln(wide), special.digamma(wide), orders, special.polygamma(1, wide)
    expected = jax.tree.map(dtype, expected)
    function = programs.compute_gamma_functions
    assert_kernel_matches_xla(function, x, tolerance=tolerance, expected=expected)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64])
def test_integer_operations_match_at_the_limits(dtype, x64):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 5, limits.bits, limits.max]
    pairs = np.array(list(itertools.product(values, repeat=2))).astype(dtype)
    assert_kernel_matches_xla(programs.compute_integer_operations, *pairs.T[:, None])


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 5e-5), (np.float64, 1e-12)])
def test_complex_operations_match(dtype, tolerance, x64):
    x, y = np.random.default_rng(0).normal(size=(2, 3, 50)).astype(dtype)
    function = programs.compute_complex_operations
    assert_kernel_matches_xla(function, x, y, group_size=4, tolerance=tolerance)


@pytest.mark.parametrize(("row_count", "group_size"), [(4, 1), (21, 1), (21, 8), (70, 64)])
@pytest.mark.parametrize("function", programs.ARRAY_PROGRAMS)
def test_array_operations_match(function, row_count, group_size):
    x = np.random.default_rng(row_count).normal(size=(5, row_count, 6)).astype(np.float32)
    assert_kernel_matches_xla(function, x, group_size=group_size, tolerance=2e-4)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="some rules are for newer primitives")
def test_every_translation_rule_is_tested():
    vector, matrix = np.ones(4, np.float32), np.ones((4, 6), np.float32)
    calls = [
        (programs.compute_float_operations, vector, vector),
        (programs.compute_gamma_functions, vector),
        (programs.compute_integer_operations, *[vector.astype(np.int32)] * 2),
        (programs.compute_complex_operations, vector, vector),
        *((function, matrix) for function in programs.ARRAY_PROGRAMS),
    ]
    jaxprs = [jax.make_jaxpr(function)(*args) for function, *args in calls]
    tested = {eqn.primitive.name for jaxpr in jaxprs for eqn in walk_equations(jaxpr.eqns)}
    assert RULES.keys() - tested <= set(SHARDING_PRIMITIVES)


def build_random_program(rng):
    """A chain of operations, each on the last result and on an earlier one."""

    def resize(x, shape):
        return jnp.resize(x, shape)

    def draw_axis(x, draw):
        return draw % x.ndim

    operations = [
        lambda x, y, k: jnp.tanh(x + resize(y, x.shape)),
        lambda x, y, k: jnp.moveaxis(x, draw_axis(x, k), 0)[::-1],
        lambda x, y, k: x - x.mean(draw_axis(x, k), keepdims=True),
        lambda x, y, k: resize(x, [(5, 5), (19, 3), (2, 20, 2), (18, 18), (40,)][k % 5]),
        lambda x, y, k: jnp.concatenate([x, y.max() * x[: 1 + k % 20]]),
        lambda x, y, k: jnp.sin(jnp.cumsum(x, draw_axis(x, k)) / 8),
        lambda x, y, k: jnp.pad(x, 1)[1:] * 2,
        lambda x, y, k: jnp.tanh(jnp.tensordot(x, resize(y, (x.shape[-1], 2 + k % 20)), 1)),
        lambda x, y, k: jnp.stack([x.ravel()[:30], -x.ravel()[-30:]], k % 2),
        lambda x, y, k: jax.lax.cond(y.ravel()[0] > 0, jnp.cos, lambda z: jnp.flip(z) / 2, x),
        lambda x, y, k: jax.lax.fori_loop(
            0, k % 13, lambda _, z: (jnp.roll(z, 1) + z.mean()) / 2, x
        ),
    ]
    steps = rng.integers(0, [len(operations), 1000, 1000], (12, 3)).tolist()

    def evaluate(x):
        values = [x]
        for operation, earlier, draw in steps:
            values.append(operations[operation](values[-1], values[earlier % len(values)], draw))
        return values[len(values) // 2], values[-1]

    return evaluate


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_match(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3, *rng.integers(1, 24, 2))).astype(np.float32)
    group_size = [1, 4, 32, 128][seed % 4]
    assert_kernel_matches_xla(build_random_program(rng), x, group_size=group_size, tolerance=5e-4)


def test_nested_vmap_indexes_each_operand_by_its_own_axes():
    kernel = fuse_kernel(lambda a, b, c, d: jnp.sum(a * b) + c * d, allow_gpu_kernel=True)
    for axes in [(0, None, 0, None), (None, 1, 0, None), (0, None, None, None)]:
        kernel = jax.vmap(kernel, axes)
    rng = np.random.default_rng(0)
    a, b, c, d = (rng.normal(size=s).astype("f") for s in [(2, 5, 20), (20, 3), (3, 5), (4,)])
    expected = np.einsum("ikn,nj->ijk", a, b)[..., None] + c[..., None] * d
    np.testing.assert_allclose(run_as_kernel(kernel, a, b, c, d), expected, atol=1e-5)


def test_a_chain_deeper_than_the_recursion_limit_is_translated():
    def iterate_map(x):
        for _ in range(1500):
            x = jax.lax.sin(x)
        return x[::2]

    x = np.linspace(0, 1, 40, dtype=np.float32)
    expected = x[None, ::2]
    for _ in range(1500):
        expected = np.sin(expected)
    assert_kernel_matches_xla(iterate_map, x[None], expected=expected, tolerance=1e-4)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "`sort` has no kernel translation"),
        (lambda x: x.astype(np.float16) * 2, "the dtype float16"),
        (lambda x: sum(x * np.full(200, k, "f") for k in range(501)), "503 array parameters"),
        (lambda x: jnp.outer(x, x) @ jnp.outer(x, x + 1), "cuBLAS"),
        (lambda x: jnp.outer(jnp.tile(x, 64), x).sum(0), "spreads it over the whole device"),
    ],
)
def test_an_unsupported_program_takes_the_xla_path(function, reason):
    x = np.random.default_rng(0).random((2, 200), np.float32)
    with use_generated_kernels() as paths:
        actual = jax.jit(jax.vmap(fuse_kernel(function, allow_gpu_kernel=True)))(x)
    [path] = paths
    assert reason in path.reason
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(actual, jax.jit(jax.vmap(function))(x), rtol=1e-4)

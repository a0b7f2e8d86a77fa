"""CPU kernels rely on an undocumented XLA attribute, so these tests inspect the compiled result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.compilation_cache import compilation_cache

import jaxfit as jf
from jaxfit._backend.cpu import kernel_lowering
from jaxfit._backend.cpu.fusible_primitives import MAX_REDUCTION_SIZE, fits_cpu_kernel
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.kernel_primitive import bind_kernel
from jaxfit._tracing.jaxpr_utils import get_max_array_size, is_kernel_call
from jaxfit._tracing.traced_function import trace_function

UNARY_PRIMITIVES = """abs acos asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1
    floor log log1p logistic neg round rsqrt sign sin sinh sqrt square tan tanh"""
VECTOR = np.random.default_rng(0).uniform(0.1, 0.9, 64).astype(np.float32)


def apply_elementwise_operations(x):
    results = [getattr(lax, name)(x) for name in UNARY_PRIMITIVES.split()]
    bits = lax.bitcast_convert_type(x, np.int32)
    bit_counts = lax.clz(bits) + lax.population_count(bits << 1 ^ ~bits >> 2)
    binary_results = lax.nextafter(x, 2 * x), lax.clamp(x / 2, x * x, x), x**3, jnp.isfinite(x)
    return [
        *results,
        jnp.arccosh(1 + x),
        jnp.arctan2(x, 2),
        x**x % 0.3,
        bit_counts,
        *binary_results,
    ]


def apply_structural_operations(x):
    gathered = jnp.pad(jnp.tile(x[::-1], 2), 1)[jnp.argmax(x) + jnp.arange(0, 60, 2)]
    return lax.cond(x[0] > 0.5, jnp.negative, jnp.square, gathered).reshape(5, 6).T


def apply_reductions(x):
    vector = jnp.outer(x, x).ravel()[:MAX_REDUCTION_SIZE]
    matrix = jnp.outer(jnp.sin(jnp.arange(300.0)), x)
    return vector.sum(), vector.max(), vector.min(), vector @ vector, matrix @ x, (matrix > 0).any()


def apply_unfusible_operations(x):
    matrix = jnp.outer(x, x)
    return matrix.sum(), (matrix @ matrix)[0], jnp.sort(x), jnp.cumsum(x), x.at[x.argmax()].add(1)


FUSIBLE_FUNCTIONS = [apply_elementwise_operations, apply_structural_operations, apply_reductions]


def assert_trees_close(actual, expected, tolerance=1e-4):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), actual, expected
    )


@pytest.fixture
def compile_kernels(tmp_path_factory):
    """A function that compiles a call, and returns the executable and the names of its kernels.

    XLA dumps one object file per kernel. That of a call is named after the called function.
    """

    def compile_call(function, *args):
        directory = tmp_path_factory.mktemp("xla_dump")
        options = {"xla_dump_to": str(directory)}
        executable = jax.jit(function).lower(*args).compile(compiler_options=options)
        return executable, [path.name for path in directory.glob("*.o")]

    # A hit in the persistent cache would dump nothing.
    is_cache_enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield compile_call
    jax.config.update("jax_enable_compilation_cache", is_cache_enabled)
    compilation_cache.reset_cache()


def is_single_kernel(kernel_names):
    """Whether the only kernel is that of the call, apart from copies of its inputs and outputs."""
    names = [name for name in kernel_names if "wrapped_copy" not in name]
    return len(names) == 1 and "evaluate_reversed" in names[0]


@pytest.mark.parametrize("function", FUSIBLE_FUNCTIONS)
def test_fusible_operations_compile_to_one_kernel(function, compile_kernels):
    executable, kernel_names = compile_kernels(fuse_kernel(function), VECTOR)
    assert is_single_kernel(kernel_names), kernel_names
    assert_trees_close(executable(VECTOR), jax.jit(function)(VECTOR))


@pytest.mark.parametrize("function", FUSIBLE_FUNCTIONS)
def test_single_kernel_check_fails_without_the_attribute(function, compile_kernels, monkeypatch):
    call_without_inlining = kernel_lowering._call_without_inlining
    monkeypatch.setattr(
        kernel_lowering, "_call_without_inlining", lambda f, **_: call_without_inlining(f)
    )
    assert not is_single_kernel(compile_kernels(fuse_kernel(function), VECTOR)[1])


@pytest.mark.parametrize("function", [*FUSIBLE_FUNCTIONS, apply_unfusible_operations])
def test_fuse_kernel_preserves_results_under_nested_vmap(function):
    [call] = jax.make_jaxpr(fuse_kernel(function))(VECTOR).eqns
    assert call.params["body"].has_kernel_attribute == (function in FUSIBLE_FUNCTIONS)
    batch = np.random.default_rng(0).uniform(0.1, 0.9, (2, 64, 3)).astype(np.float32)
    actual, expected = (
        jax.jit(jax.vmap(jax.vmap(f, 1)))(batch) for f in (fuse_kernel(function), function)
    )
    assert_trees_close(actual, expected)


def test_lgamma_is_fusible_only_if_it_compiles_into_a_kernel(compile_kernels):
    def compute_terms(x):
        return lax.lgamma(x), jnp.sin(x), jnp.cos(x[::-1])

    def call_with_attribute(x):
        return bind_kernel(trace_function(compute_terms, x), (x,))

    is_fusible = fits_cpu_kernel(jax.make_jaxpr(compute_terms)(VECTOR).eqns)
    assert is_fusible == is_single_kernel(compile_kernels(call_with_attribute, VECTOR)[1])


def test_curve_fit_compiles_to_one_kernel(compile_kernels):
    def fit_decay(y):
        return jf.curve_fit(lambda x, a, k: a * jnp.exp(-k * x), y, y)

    kernel_names = compile_kernels(fit_decay, VECTOR)[1]
    assert sum("evaluate_reversed" in name for name in kernel_names) == 1
    assert len(kernel_names) <= 3, kernel_names


def test_minimize_is_fusible():
    def solve(start):
        return jf.minimize(lambda x: jnp.sum(jnp.cosh(x - 2)), start).value

    assert fits_cpu_kernel(jax.make_jaxpr(solve)(np.zeros(2, "f4")).eqns)


def test_ransac_homography_is_one_kernel_call():
    def fit_homography(x):
        return jf.ransac(jax.random.key(0), jf.geometry.Homography(), (x, x), threshold=3)

    program = str(jax.make_jaxpr(fit_homography)(np.zeros((2000, 2), np.float32)))
    assert program.count("jaxfit_kernel") == 1
    assert "while" not in program


def test_kernel_root_may_be_an_operation_that_xla_would_parallelize():
    def iterate_polynomial(x):
        for k in range(40):
            x = 0.5 * x * x + k / 400
        return x

    x = np.random.default_rng(0).random((64, 512), np.float32)
    assert_trees_close(jax.jit(fuse_kernel(iterate_polynomial))(x), iterate_polynomial(x), 1e-5)


def test_operations_between_sorts_become_kernels_inside_control_flow(compile_kernels):
    table = np.arange(64, dtype=np.float32)

    def run_scan(x):
        def run_step(x, k):
            scaled = jnp.sin(x * k + 1) * (2 * table)
            return jnp.cos(jnp.sort(scaled) * 0.01) * x + table / 64, scaled[0]

        factors = np.ones(3, np.float32)
        return lax.cond(x[0] > 0, lambda: lax.scan(run_step, x, factors), lambda: (x, x[:3]))

    executable, kernel_names = compile_kernels(fuse_kernel(run_scan), VECTOR)
    assert sum("evaluate_reversed" in name for name in kernel_names) >= 2, kernel_names
    assert_trees_close(executable(VECTOR), run_scan(VECTOR))


@pytest.mark.parametrize("reorder", [jnp.flip, jnp.sort])
def test_unused_output_is_not_computed(reorder):
    def compute_pair(x):
        y = reorder(x) * 2 + 1
        return jnp.cos(y * y + 1), jnp.tanh(y) * 3

    @jax.jit
    def compute_first(x):
        return jax.vmap(fuse_kernel(compute_pair))(x[None])[0][0] + fuse_kernel(compute_pair)(x)[0]

    assert "tanh" not in compute_first.lower(VECTOR).as_text()
    assert_trees_close(compute_first(VECTOR), 2 * compute_pair(VECTOR)[0], 1e-5)


@pytest.mark.parametrize("allow_gpu_kernel", [False, True])
def test_unfusible_call_stays_a_primitive_under_vmap_only_if_flagged(allow_gpu_kernel):
    def sort_outer_product(x):
        return jnp.sort(jnp.outer(x, x))[0]

    function = jax.vmap(fuse_kernel(sort_outer_product, allow_gpu_kernel=allow_gpu_kernel))
    batch = np.stack([VECTOR, -VECTOR, 2 * VECTOR])
    eqns = jax.make_jaxpr(function)(batch).eqns
    assert any(map(is_kernel_call, eqns)) == allow_gpu_kernel
    assert get_max_array_size(eqns) == 3 * 64 * 64
    assert "stablehlo.while" not in jax.jit(function).lower(batch).as_text()
    assert_trees_close(jax.jit(function)(batch), jax.vmap(sort_outer_product)(batch))


def test_analyses_inspect_only_the_cpu_branch_of_platform_dependent():
    def sort_outer_product(x):
        return jnp.sort(jnp.outer(x, x))[0]

    def trace_branches(**branches):
        return jax.make_jaxpr(lambda x: lax.platform_dependent(x, **branches))(VECTOR).eqns

    fusible = trace_branches(cpu=jnp.sin, default=sort_outer_product)
    assert (fits_cpu_kernel(fusible), get_max_array_size(fusible)) == (True, 64)
    unfusible = trace_branches(cuda=jnp.sin, default=sort_outer_product)
    assert (fits_cpu_kernel(unfusible), get_max_array_size(unfusible)) == (False, 64 * 64)

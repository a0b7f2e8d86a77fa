"""Each CPU override equals its plain definition, and is absent from a GPU program."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit._backend import chunking, matmul, reductions
from jaxfit._backend.batch_schedule import call_per_batch_element, map_batch
from jaxfit._backend.dispatch import call_with_cpu_override, call_with_platform_tuning
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.tuning import ACCELERATOR_TUNING, CPU_TUNING, get_tuning, use_tuning
from jaxfit._linalg.cholesky import compute_inverse_cholesky_factor


class Operation(NamedTuple):
    function: Callable
    reference: Callable
    shapes: list[tuple[int, ...]]


def make_products(function, *shape_pairs):
    return {f"{a}@{b}": Operation(function, jnp.matmul, [a, b]) for a, b in shape_pairs}


def make_gram_matrix(x):
    return x @ x.T + len(x) * jnp.eye(len(x), dtype=x.dtype)


def quantize(x):
    return (1000 * x).astype(np.int32)


OPERATION_GROUPS = {
    "combine_rows": make_products(matmul.combine_rows, ((20,), (20, 30)), ((100,), (100, 3))),
    "dot_rows": make_products(
        matmul.dot_rows, ((64, 4096), (4096,)), ((3, 37), (37,)), ((4, 5), (5,)), ((1, 51), (51,))
    ),
    "dot_long_rows": make_products(matmul.dot_long_rows, ((5, 700), (700,))),
    "dot_large_matrix": make_products(matmul.dot_large_matrix, ((40, 30), (30,))),
    "multiply_tiled_matrices": make_products(
        matmul.multiply_tiled_matrices, ((4, 300), (300, 5)), ((20, 20), (20, 20))
    ),
    "reductions": {
        "compute_sum": Operation(reductions.compute_sum, jnp.sum, [(5001,)]),
        "sum_rows": Operation(reductions.sum_rows, lambda x: x.sum(-2), [(2, 9, 4)]),
        "reduce_leading_axis": Operation(
            functools.partial(reductions.reduce_leading_axis, jnp.minimum, jnp.min),
            lambda x: x.min(0),
            [(11, 6)],
        ),
        "compute_extremum": Operation(
            functools.partial(reductions.compute_extremum, jnp.maximum), jnp.max, [(300,)]
        ),
        "compute_integer_max": Operation(
            lambda x: reductions.compute_integer_max(quantize(x)),
            lambda x: quantize(x).max(),
            [(33,)],
        ),
        "minimize_over_range": Operation(
            lambda x: reductions.minimize_over_range(24, lambda k: quantize(x[k])),
            lambda x: quantize(x).min(0),
            [(24, 5)],
        ),
    },
    "chunking": {
        "map_slices": Operation(
            lambda x, y: chunking.map_slices(lambda row: jnp.sin(row * y), x),
            lambda x, y: jnp.sin(x * y),
            [(7, 5), (5,)],
        ),
        "sum_slices": Operation(
            lambda x, y: chunking.sum_slices(lambda row: jnp.sin(row * y), x),
            lambda x, y: jnp.sin(x * y).sum(0),
            [(7, 5), (5,)],
        ),
        "map_row_blocks": Operation(
            lambda x, y: chunking.map_row_blocks(lambda rows: jnp.sin(rows @ y), x, 4),
            lambda x, y: jnp.sin(x @ y),
            [(11, 5), (5,)],
        ),
    },
    "cholesky": {
        "inverse_factor": Operation(
            lambda x: compute_inverse_cholesky_factor(make_gram_matrix(x)),
            lambda x: jnp.linalg.inv(jnp.linalg.cholesky(make_gram_matrix(x))),
            [(35, 35)],
        )
    },
}
parametrize_operations = pytest.mark.parametrize(
    "operation",
    [
        pytest.param(operation, id=f"{group}-{name}")
        for group, operations in OPERATION_GROUPS.items()
        for name, operation in operations.items()
    ],
)


def make_operands(shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def lower_for_platform(platform, function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def assert_trees_close(actual, expected):
    def assert_close(a, b):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())

    jax.tree.map(assert_close, actual, expected)


def evaluate_with_transformations(function, operands):
    """Return the value, the values of a batch, and the gradient if the value is a float."""
    first, *others = operands
    value = fuse_kernel(function)(*operands)
    batch = jax.vmap(lambda x: function(x, *others), -1)(jnp.stack([first, first[::-1]], -1))
    if value.dtype.kind != "f":
        return value, batch
    return value, batch, jax.grad(lambda args: jnp.sum(function(*args) ** 2))(operands)


@parametrize_operations
def test_both_schedules_match_the_reference(operation):
    def evaluate_all(operands):
        with use_tuning(ACCELERATOR_TUNING):
            default = evaluate_with_transformations(operation.function, operands)
        cpu = evaluate_with_transformations(operation.function, operands)
        return default, cpu, evaluate_with_transformations(operation.reference, operands)

    default, cpu, expected = jax.jit(evaluate_all)(make_operands(operation.shapes))
    assert_trees_close(default, expected)
    assert_trees_close(cpu, expected)


@parametrize_operations
def test_cuda_program_has_no_cpu_schedule(operation):
    operands = make_operands(operation.shapes)
    evaluate = functools.partial(evaluate_with_transformations, operation.function)
    program = lower_for_platform("cuda", evaluate, operands)
    for marker in "stablehlo.while", "inlineable", "xla_cpu_small_call":
        assert marker not in program
    # The gradient is left out here, because `jax.checkpoint` has a barrier on every platform.
    assert "optimization_barrier" not in lower_for_platform("cuda", operation.function, *operands)


@parametrize_operations
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_float32_operands_stay_float32_with_x64(operation, platform, x64):
    assert "xf64" not in lower_for_platform(
        platform, operation.function, *make_operands(operation.shapes)
    )


def test_sum_is_split_in_halves_only_on_cpu():
    [vector] = make_operands([(100,)])
    assert "tensor<50xf32>" in lower_for_platform("cpu", reductions.compute_sum, vector)
    assert "tensor<50xf32>" not in lower_for_platform("cuda", reductions.compute_sum, vector)


def test_wide_matrix_vector_product_is_a_loop_only_on_cpu():
    operands = make_operands([(64, 4096), (4096,)])
    assert "stablehlo.while" in lower_for_platform("cpu", matmul.dot_rows, *operands)
    assert "stablehlo.while" not in lower_for_platform("cuda", matmul.dot_rows, *operands)


@pytest.mark.parametrize("slice_count", [4, 5])
def test_accelerator_chunks_are_bounded_by_max_chunk_elements(slice_count):
    row_size = ACCELERATOR_TUNING.max_chunk_elements // 2

    def compute_moment(x):
        return jnp.mean(jnp.full(row_size, x) ** 2)

    def evaluate(x):
        with use_tuning(ACCELERATOR_TUNING):
            return chunking.map_slices(compute_moment, x), chunking.sum_slices(compute_moment, x)

    x = np.arange(slice_count, dtype=np.float32)
    program = lower_for_platform("cuda", evaluate, x)
    assert f"tensor<2x{row_size}xf32>" in program
    assert f"tensor<{slice_count}x{row_size}xf32>" not in program
    assert_trees_close(jax.jit(evaluate)(x), (x**2, np.sum(x**2)))


def test_override_accepts_a_mix_of_sharded_and_replicated_batch_axes():
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
    [batch] = make_operands([(4, 3)])

    @jax.custom_batching.custom_vmap
    def replicate_batch(x):
        return x

    replicate_batch.def_vmap(lambda _size, _is_batched, x: (jax.reshard(x, jax.P()), True))

    def compute_square(x):
        return call_with_cpu_override(jnp.multiply, jnp.multiply, x, replicate_batch(x))

    with jax.set_mesh(mesh):
        actual = jax.jit(jax.vmap(compute_square))(jax.device_put(batch, jax.P("batch")))
    assert_trees_close(actual, batch**2)


def test_default_function_is_not_traced_for_cpu():
    def raise_if_traced(x):
        raise AssertionError("the default function was traced")

    def compute_sine(x):
        return call_with_cpu_override(jnp.sin, raise_if_traced, x)

    x = np.float32([0.5, 1])
    assert_trees_close(jax.jit(jax.vmap(jax.grad(jax.grad(compute_sine))))(x), -np.sin(x))


def test_unused_output_of_an_override_is_removed():
    def compute_pair(x):
        return jnp.tanh(x), jnp.cos(x)

    def compute_second(x):
        return call_with_cpu_override(compute_pair, compute_pair, x)[1]

    x = np.float32([0.5, 1])
    assert "tanh" not in lower_for_platform("cpu", compute_second, x)
    assert "cosine" in lower_for_platform("cuda", compute_second, x)


@pytest.mark.parametrize("call", [call_with_platform_tuning, call_per_batch_element])
@pytest.mark.parametrize(
    ("platform", "tuning"), [("cpu", CPU_TUNING), ("cuda", ACCELERATOR_TUNING)]
)
def test_tuning_follows_the_lowered_platform(call, platform, tuning):
    @jax.jit
    def sum_chunk(x):
        return jnp.sum(jnp.full(get_tuning().vote_chunk_points, x))

    program = lower_for_platform(platform, jax.vmap(functools.partial(call, sum_chunk)), np.ones(3))
    assert f"{tuning.vote_chunk_points}xf32>" in program


def test_map_batch_is_a_loop_only_on_cpu():
    function, batch = functools.partial(map_batch, jnp.sin), np.ones((3, 4), np.float32)
    assert "stablehlo.while" in lower_for_platform("cpu", function, batch)
    assert "stablehlo.while" not in lower_for_platform("cuda", function, batch)

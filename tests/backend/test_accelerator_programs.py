"""Solvers use the accelerator's schedules when lowered for one, and get the same answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit._backend.tuning import ACCELERATOR_TUNING, use_tuning
from tests.contract.suite import CASES, problem

KEY = np.array([0, 1], np.uint32)
# The solvers whose own code reads `get_tuning`, or calls a CPU override or `chunking`.
SOLVER_NAMES = [
    "linear.lasso",
    "mixture.gaussians",
    "mrf.mean_field",
    "voting.lines",
    pytest.param("voting.circles", marks=pytest.mark.exhaustive),
    pytest.param("ransac_multi", marks=pytest.mark.exhaustive),
]


def count_cuda_loops(function, *shapes):
    types = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    program = jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",)).as_text()
    assert "xla_cpu_small_call" not in program
    assert "optimization_barrier" not in program
    return program.count("stablehlo.while")


@pytest.mark.slow
@pytest.mark.parametrize("name", SOLVER_NAMES)
def test_accelerator_schedules_give_the_cpu_answer(name):
    [case] = (case for case in CASES if case.name == name)
    expected = case.vector(case.solve(problem(case)))
    with use_tuning(ACCELERATOR_TUNING):
        actual = case.vector(case.solve(problem(case)).check())
    np.testing.assert_allclose(actual, expected, atol=case.tolerance * np.nanmax(abs(expected)))


@pytest.mark.parametrize("column_count", [3, 16])
def test_mixture_has_no_loop_over_rows_on_cuda(column_count):
    def fit_mixture(points):
        return jf.mixture.gaussians(KEY, points, components=4).value

    small, large = (count_cuda_loops(fit_mixture, (n, column_count)) for n in (64, 100_000))
    assert large == small


def test_lstsq_has_no_loop_over_rows_on_cuda():
    def fit_lstsq(matrix, targets):
        return jf.linear.lstsq(matrix, targets).value

    small, large = (count_cuda_loops(fit_lstsq, (n, 4), (n,)) for n in (6, 4096))
    assert large == small


def test_hough_chunks_follow_the_lowered_platform():
    traced = jax.jit(lambda x: jf.voting.lines(x).value).trace(jnp.ones((1024, 1024), bool))
    chunk_type = f"{ACCELERATOR_TUNING.vote_block_rows}x{ACCELERATOR_TUNING.vote_chunk_points}xf32"
    assert chunk_type in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert chunk_type not in traced.lower(lowering_platforms=("cpu",)).as_text()

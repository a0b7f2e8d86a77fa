"""The chunk schedule that accelerators get, run on whichever device JAX has."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from jaxfit._backend.batch_sizes import select_accelerator_chunk_size
from jaxfit.batching import program


@pytest.fixture(autouse=True)
def use_accelerator_schedule(monkeypatch):
    monkeypatch.setattr(program, "get_execution_platform", lambda _: "gpu")


def summarize(row, scale):
    return {"sum": scale * row.sum(), "reversed": row[::-1]}


def assert_summaries(actual, rows):
    np.testing.assert_allclose(actual["sum"], 2 * rows.sum(1), rtol=1e-6)
    np.testing.assert_array_equal(actual["reversed"], rows[:, ::-1])


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
@pytest.mark.parametrize(("count", "chunk_size"), [(1, None), (5, 99), (8, 8), (8, 4), (23, 3)])
def test_padding_and_overlap_change_no_result(count, chunk_size, convert, capsys):
    rows = np.random.default_rng(0).random((count, 3), np.float32)
    batched = jf.batch(summarize, in_axes=(0, None), chunk_size=chunk_size, progress=True)
    assert_summaries(batched(convert(rows), 2.0), rows)
    assert f"{count}/{count}" in capsys.readouterr().err


def test_streams_and_gradients_get_the_same_results():
    rows = np.random.default_rng(0).random((11, 3), np.float32)
    for indices, block in jf.stream(summarize, in_axes=(0, None), block_size=7)(rows, 2.0):
        assert_summaries(block, rows[indices])
    gradient = jax.grad(lambda k: jf.batch(lambda row: k * row.sum())(rows).sum())(1.0)
    np.testing.assert_allclose(gradient, rows.sum(), rtol=1e-6)


def test_another_number_of_host_problems_compiles_no_fit_again(compilations):
    batched = jf.batch(jnp.sort)
    batched(np.ones((5000, 25), np.float32))
    compilations.clear()
    assert batched(np.ones((5001, 25), np.float32)).shape == (5001, 25)
    assert len(compilations) == 1  # the slice that removes the padding


@pytest.mark.parametrize("host_bytes", [0, 100])
@pytest.mark.parametrize("array_size", [1, 150, 20_000, 1 << 30])
def test_few_chunk_sizes_serve_every_count_with_bounded_padding_and_memory(array_size, host_bytes):
    counts = np.unique(np.geomspace(1000, 1e6, 500).astype(int)).tolist()
    sizes = [select_accelerator_chunk_size(count, array_size, host_bytes) for count in counts]
    assert len(set(sizes)) <= 8
    for count, size in zip(counts, sizes, strict=True):
        assert size == 1 or size * array_size <= 1 << 28
        padding_count = -count % size
        assert padding_count <= count / 4 or padding_count * array_size <= 1 << 25

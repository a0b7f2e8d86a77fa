import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf


def mix(a, pair, *, gain):
    return {"sum": gain * a.sum() + pair[0], "outer": jnp.outer(a, pair[1])}


@pytest.mark.parametrize(
    ("count", "chunk_size"), [(0, None), (1, None), (7, 3), (7, 99), (5000, None)]
)
def test_equals_vmap(count, chunk_size):
    rng = np.random.default_rng(0)
    args = rng.normal(size=(3, count)), (rng.normal(size=count), rng.normal(size=2))
    gain, in_axes = rng.normal(size=count), (-1, (0, None))
    expected = jax.vmap(mix, in_axes)(*args, gain=gain)
    batched = jf.batch(mix, in_axes=in_axes, chunk_size=chunk_size)
    for actual in (batched(*args, gain=gain), jax.jit(batched)(*args, gain=gain)):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), actual, expected)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_keys_go_in(make_key):
    keys = jax.random.split(make_key(0), 5)
    np.testing.assert_array_equal(
        jf.batch(jax.random.uniform, chunk_size=2)(keys), jax.vmap(jax.random.uniform)(keys)
    )


def test_traces_once_for_any_number_of_problems():
    traces = []
    batched = jf.batch(lambda x: traces.append(x) or 2 * x, chunk_size=2)
    assert batched([1, 2, 3]).tolist() == [2, 4, 6]
    assert batched([1, 2, 3, 4, 5]).tolist() == [2, 4, 6, 8, 10]
    assert len(traces) == 1


def test_float64_reaches_the_worker_threads(x64):
    values = 1 + 1e-12 * np.arange(9)
    np.testing.assert_array_equal(jf.batch(lambda x: x - 1, chunk_size=2)(values), values - 1)


def test_progress_counts_every_problem(capsys):
    jf.batch(jnp.sum, chunk_size=4, progress=True)(np.ones((10, 2)))
    assert "10/10" in capsys.readouterr().err


def test_memory_does_not_grow_with_the_batch():
    batched = jax.jit(jf.batch(lambda x: jnp.sort(jnp.sin(x * jnp.arange(100_000.0)))[7]))
    memory = batched.lower(np.ones(10_000, "f")).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20e6  # vmap needs 4 GB


def test_mismatched_arguments_are_named():
    with pytest.raises(ValueError, match="as many problems"):
        jf.batch(jnp.add)(np.ones(3), np.ones(4))
    with pytest.raises(ValueError, match="no axis 0"):
        jf.batch(jnp.add)(np.ones(3), 1.0)
    with pytest.raises(ValueError, match="in_axes"):
        jf.batch(jnp.add, in_axes=(0,))(np.ones(3), np.ones(3))


def test_chunks_that_call_lapack_do_not_deadlock():
    script = """
import numpy as np, jaxfit as jf
points = np.random.default_rng(0).random((32, 60, 2), "f")
fit = jf.batch(lambda points: jf.interpolate.rbf(points, points[:, 0]).ok, chunk_size=8)
assert all(fit(points).all() for _ in range(50))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)

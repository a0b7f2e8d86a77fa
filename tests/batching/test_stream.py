import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxfit as jf
from tests.batching.decays import TIMES, decays, fit


def joined(blocks):
    rows, results = zip(*blocks, strict=True)
    assert [r.start for r in rows] == [0, *(r.stop for r in rows[:-1])]
    assert [r.stop - r.start for r in rows] == [len(jax.tree.leaves(r)[0]) for r in results]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *results)


def test_fits_go_from_one_file_to_another(tmp_path, capsys):
    rates, curves = decays(80)
    np.save(tmp_path / "curves.npy", curves)
    found = np.lib.format.open_memmap(tmp_path / "rates.npy", "w+", np.float32, rates.shape)
    fits = jf.stream(fit, in_axes=(None, 0), block_size=30, chunk_size=8, progress=True)
    for rows, block in fits(TIMES, np.load(tmp_path / "curves.npy", mmap_mode="r")):
        found[rows] = block.check().value
    np.testing.assert_allclose(found, rates, rtol=1e-4)
    assert "80/80" in capsys.readouterr().err


@pytest.mark.parametrize("devices", [None, 4])
def test_iterators_and_arrays_are_read_in_step(devices):
    def mix(key, pair, columns, *, gain):
        return gain * (pair[0] + pair[1].sum()) + columns.sum() + jax.random.uniform(key)

    rng = np.random.default_rng(0)
    keys = jax.random.split(jax.random.key(0), 20)
    pair, columns, gain = (rng.random(20), rng.random((20, 3))), rng.random((2, 20)), rng.random(20)
    blocks = zip(*(np.split(part, [5, 5, 6, 17]) for part in pair), strict=True)
    mesh = devices and jax.make_mesh((devices,), ("fits",))
    streamed = jf.stream(mix, in_axes=(0, 0, -1), mesh=mesh)
    np.testing.assert_allclose(
        joined(streamed(keys, blocks, columns, gain=pd.Series(gain))),
        jax.vmap(mix, (0, 0, -1))(keys, pair, columns, gain=gain),
        rtol=1e-6,
    )


def test_a_reader_may_refill_its_buffer():
    def read():
        buffer = np.empty((4096, 64), np.float32)
        for value in range(6):
            buffer[:] = value
            yield buffer

    totals = joined(jf.stream(jnp.mean, chunk_size=16)(read()))
    np.testing.assert_array_equal(totals, np.repeat(np.arange(6), 4096))


def test_blocks_before_a_failure_are_handed_back():
    def read():
        yield from (np.ones((2, 3)), np.ones((1, 3)))
        raise OSError("the disk is gone")

    results = jf.stream(jnp.sum)(read())
    assert [next(results)[1].tolist() for _ in range(2)] == [[3, 3], [3]]
    with pytest.raises(OSError, match="gone"):
        next(results)


def test_memory_is_that_of_a_few_blocks():
    endless = (np.ones((1024, 256), np.float32) for _ in range(100))
    results = jf.stream(lambda row: 2 * row)(endless)
    next(results)
    tracemalloc.start()
    assert sum(1 for _ in results) == 99
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 15e6  # of 200 MB that pass through


def test_blocks_of_many_lengths_compile_a_few_times(compilations):
    assert len(list(jf.stream(jnp.sum)(np.ones((n, 3), "f") for n in range(1, 64)))) == 63
    assert len(compilations) <= 6


def test_mismatched_sources_are_named():
    add, three = jf.stream(jnp.add), np.ones(3)
    assert list(add(three[:0], three[:0])) == []
    with pytest.raises(ValueError, match="as many problems"):
        add(three, np.ones(4))
    for other, message in [
        (np.ones(2), "more problems"),
        (np.ones(4), "hold 3 problems"),
        (iter([three, three]), "numbers of blocks"),
        (iter([np.ones(2)]), "as many problems"),
    ]:
        with pytest.raises(ValueError, match=message):
            list(add(iter([three]), other))

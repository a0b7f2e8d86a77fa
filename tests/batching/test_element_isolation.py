"""The data of one batch element never raises for the others."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf

TIMESTAMPS = 1.7e9 + np.arange(16.0)


def compute_mean(y, weights=None):
    status = jnp.where(jnp.isnan(y).any(), jf.Status.NONFINITE.value, jf.Status.CONVERGED.value)
    return jf.Result(value=y.mean(), cost=0.0, steps=0, status=status)


def run_stream(rows):
    blocks = [block for _, block in jf.stream(compute_mean, block_size=1)(rows)]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)


RUNNERS = {
    "batch": jf.batch(compute_mean, chunk_size=2),
    "transposed": lambda rows: jf.batch(compute_mean, in_axes=1)(rows.T),
    "mesh": lambda rows: jf.batch(compute_mean, mesh=jax.make_mesh((2,), ("fits",)))(rows),
    "stream": run_stream,
    "ragged": lambda rows: jf.ragged(compute_mean)(list(rows)),
}


def make_rows(dtype):
    return np.arange(48).reshape(3, 16).astype(dtype)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize(
    ("dtype", "row"),
    [(float, 1000 + 0.01 * np.sin(np.arange(16))), (int, TIMESTAMPS), (int, 1000 + 2 * TIMESTAMPS)],
    ids=["nearly_constant", "int32_range", "int64_range"],
)
def test_unresolved_element_is_invalid(runner, dtype, row):
    rows = make_rows(dtype)
    rows[0] = row
    fits = RUNNERS[runner](rows)
    assert fits.status.tolist() == [jf.Status.INVALID, jf.Status.CONVERGED, jf.Status.CONVERGED]
    np.testing.assert_allclose(fits.value, [np.nan, 23.5, 39.5])


def test_status_of_unresolved_element_is_false_inside_fit():
    is_ok = jf.batch(lambda y: compute_mean(y).ok)(np.stack([TIMESTAMPS, np.arange(16.0)]))
    assert is_ok.tolist() == [False, True]


def test_batch_raises_if_every_element_is_unresolved():
    with pytest.raises(ValueError, match="Subtract an offset"):
        RUNNERS["batch"](np.stack([TIMESTAMPS] * 2))
    with pytest.raises(ValueError, match="Subtract an offset"):
        jf.batch(jnp.add, in_axes=(None, 0))(TIMESTAMPS, np.ones(2))


def test_integer_sentinel_does_not_wrap():
    rows = make_rows(np.int64)
    rows[1, 3] = 2**32 - 1
    np.testing.assert_allclose(RUNNERS["batch"](rows).value, rows.mean(1), rtol=1e-6)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2"])
def test_big_endian_rows(runner, dtype):
    np.testing.assert_allclose(RUNNERS[runner](make_rows(dtype)).value, [7.5, 23.5, 39.5])


def test_big_endian_shared_argument():
    totals = jf.batch(jnp.dot, in_axes=(None, 0))(np.ones(16, ">f4"), make_rows(float))
    np.testing.assert_allclose(totals, make_rows(float).sum(1))

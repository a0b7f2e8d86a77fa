import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxfit as jf
from tests.batching.decays import fit


def describe(y, weights):
    return {"sum": jnp.sum(weights * y), "twice": 2 * y, "sixteen": jnp.ones(16)}


def test_a_thousand_lengths_compile_four_times_and_keep_their_order(compilations):
    rng = np.random.default_rng(0)
    rows = [rng.random(length) for length in rng.permutation(1000)]
    result = jf.ragged(describe)(rows)
    assert len(compilations) <= 4
    np.testing.assert_allclose(result["sum"], [row.sum() for row in rows], rtol=1e-5)
    assert result["sixteen"].shape == (1000, 16)
    for twice, row in zip(result["twice"], rows, strict=True):
        np.testing.assert_allclose(twice, 2 * row, rtol=1e-6)


def test_rows_are_told_from_other_axes_of_the_same_size():
    result = jf.ragged(describe)([[1, 2], pd.Series([3, 4, 5])], weights=[[1, 0], [1, 1, 2]])
    assert result["sum"].tolist() == [1, 17]
    assert [twice.tolist() for twice in result["twice"]] == [[2, 4], [6, 8, 10]]
    assert result["sixteen"].shape == (2, 16)


def test_fits_equal_those_of_the_rows_alone():
    times = [np.linspace(0, 3, length) for length in (9, 0, 16, 3)]
    curves = [np.exp(-t) + 0.01 * np.cos(7 * t) for t in times]
    result = jf.ragged(fit)(times, curves)
    assert result.ok.tolist() == [True, False, True, True]
    assert "3 CONVERGED, 1 DEGENERATE" in repr(result)
    alone = fit(times[0], curves[0])
    np.testing.assert_allclose(result.value[0], alone.value, rtol=1e-4)
    np.testing.assert_allclose(result.stderr[0], alone.stderr, rtol=1e-3)


def test_keys_pairs_and_shared_arguments():
    def gap(key, pair, gain, offset, weights):
        return gain * jnp.sum(weights @ (pair[1] - pair[0])) + offset + jax.random.uniform(key)

    keys = jax.random.split(jax.random.key(0), 3)
    pairs = [(np.zeros((n, 2)), np.ones((n, 2))) for n in (40, 1, 20)]
    expected = np.array([80, 4, 120]) + 0.5 + jax.vmap(jax.random.uniform)(keys)
    gaps = jf.ragged(gap, in_axes=(0, 0, 0, None), mesh=jax.make_mesh((2,), ("fits",)))
    for data in (pairs, tuple(map(list, zip(*pairs, strict=True)))):
        np.testing.assert_allclose(gaps(keys, data, [1, 2, 3], 0.5), expected, rtol=1e-6)


def test_problems_may_be_groups_a_column_of_lists_or_an_iterator():
    wells = pd.DataFrame({"well": list("babab"), "y": [1.0, 2, 3, 4, 5]}).groupby("well")
    totals = jf.ragged(lambda y, gain, weights: gain * jnp.sum(weights * y))
    for problems in (wells["y"], wells["y"].agg(list), (well.y for _, well in wells)):
        assert totals(problems, wells.size()).tolist() == [12, 27]


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="must take `weights=`"):
        jf.ragged(lambda y: y)
    batched = jf.ragged(lambda a, b, weights: a)
    rows = [np.ones(2), np.ones(3)]
    for a, b, message in [
        (rows, rows[::-1], "problem 0"),
        (rows, rows[:1], "as many problems"),
        (np.ones(2), np.ones(2), "list of arrays"),
        ([], [], "at least one"),
        (tuple(rows), tuple(rows), "make it a list"),
        ([np.ones((2, 2)), np.ones((3, 3))], rows, "first axis"),
    ]:
        with pytest.raises(ValueError, match=message):
            batched(a, b)

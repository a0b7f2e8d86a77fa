import jax
import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import jaxfit as jf
from tests.linear import reference

SHAPE = 92, 11


def solve(A, b, weights=1.0):
    """In float64 and in one shape. Each spare column gets a row of its own, so it adds one rank."""
    size, spare = A.shape[1], SHAPE[1] - A.shape[1]
    weights = np.r_[weights * np.ones(len(b)), np.ones(spare), np.zeros(SHAPE[0] - len(b) - spare)]
    A, b, _ = reference.padded(
        scipy.linalg.block_diag(A, np.eye(spare)), np.pad(b, (0, spare)), SHAPE
    )
    fit = jax.device_get(jf.linear.lstsq(A, b, weights=weights))
    return fit.replace(value=fit.value[:size], stderr=fit.stderr[:size], rank=fit.rank - spare)


def test_nist_keeps_the_digits_of_householder_qr(data_folder, x64):
    for name, (A, b, certified, stderr) in reference.nist(data_folder).items():
        fit = solve(A, b)
        assert fit.ok
        assert fit.rank == len(certified)
        # Rounding the data to float64 limits even an exact solver, which QR only beats by luck.
        solvers = reference.householder, reference.exact
        wanted = min(reference.digits(solver(A, b), certified) for solver in solvers)
        assert reference.digits(fit.value, certified) > wanted - 0.5, name
        np.testing.assert_allclose(fit.stderr, stderr, rtol=1e-6, atol=1e-8, err_msg=name)


@pytest.mark.parametrize("seed", range(12))
def test_any_rank_gives_the_pseudo_inverse(seed, x64):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(1, 30), rng.integers(1, 12)
    rank = rng.integers(1, min(rows, columns) + 1)
    A = rng.normal(size=(rows, rank)) @ rng.normal(size=(rank, columns))
    b, root = rng.normal(size=rows), rng.uniform(0.5, 2, rows)
    inverse = np.linalg.pinv(A * root[:, None], rtol=1e-12)
    fit = solve(A, b, root**2)
    assert fit.ok
    assert fit.rank == rank
    np.testing.assert_allclose(fit.value, inverse @ (b * root), atol=1e-8)
    np.testing.assert_allclose(fit.leverage[:rows], np.diag(A @ inverse) * root, atol=1e-8)


def test_only_undetermined_entries_have_infinite_errors(x64):
    x = np.arange(10.0)
    fit = solve(np.c_[x, 2 * x, np.ones(10)], 5 * x + np.cos(x))
    assert np.isinf(fit.stderr).tolist() == [True, True, False]


def test_the_units_of_a_column_change_nothing_else(x64):
    rng, units = np.random.default_rng(0), np.array([1e-200, 1, 1e200])
    A, b = rng.normal(size=(20, 3)), rng.normal(size=20)
    np.testing.assert_allclose(solve(A * units, b).value * units, solve(A, b).value, rtol=1e-10)


def test_a_long_line_far_from_zero_in_float32():
    x = np.arange(10_000)
    fit = jf.linear.lstsq(np.c_[np.ones_like(x), x], np.c_[1000 + x, 3 - 2 * x])
    np.testing.assert_allclose(fit.value, [[1000, 3], [1, -2]], rtol=1e-6, atol=1e-3)
    np.testing.assert_allclose(fit.value[1], [1, -2], rtol=1e-6)


def test_the_gradient_where_singular_values_repeat():
    gradient = jax.jit(jax.grad(lambda A: jf.linear.lstsq(A, [1, 2]).value.sum()))(np.eye(2))
    np.testing.assert_allclose(gradient, [[-1, -2], [-1, -2]], atol=1e-6)


def test_pandas_and_uint8_give_the_same_answer():
    table = np.random.default_rng(0).integers(0, 256, (20, 4), np.uint8)
    expected = np.linalg.lstsq(table[:, :3].astype(float), table[:, 3].astype(float))[0]
    for A, b in (table[:, :3], table[:, 3]), (pd.DataFrame(table[:, :3]), pd.Series(table[:, 3])):
        np.testing.assert_allclose(jf.linear.lstsq(A, b).value, expected, rtol=1e-4)


def test_total_least_squares_follows_the_thinnest_direction():
    table = np.random.default_rng(0).normal(size=(20, 4)) @ (np.eye(4) + 1) + 5
    for intercept in (False, True):
        mean = table.mean(0) * intercept
        _, spreads, (*_, normal) = np.linalg.svd(table - mean)
        fit = jf.linear.total_lstsq(table[:, :3], table[:, 3], intercept=intercept)
        np.testing.assert_allclose(fit.value, -normal[:3] / normal[3], rtol=1e-3)
        np.testing.assert_allclose(fit.intercept, normal @ mean / normal[3], rtol=1e-3)
        np.testing.assert_allclose(fit.cost, 0.5 * spreads[-1] ** 2, rtol=1e-4)
    table[:, 0] = 1
    vertical = jf.linear.total_lstsq(table[:, :3], table[:, 3], intercept=True)
    assert vertical.status == jf.Status.DEGENERATE


def test_total_least_squares_from_exact_fits_to_those_with_no_best_plane():
    rng = np.random.default_rng(0)
    frame = np.linalg.qr(rng.normal(size=(20, 4)))[0]
    turn = np.linalg.qr(rng.normal(size=(4, 4)))[0]

    def fit(table):
        return jf.linear.total_lstsq(table[:, :3], table[:, 3], intercept=False)

    for spreads in [3, 2, 1, 0], [3, 2, 1, 0.99], [1e3, 30, 1, 0.5], [1, 1, 1, 1e-4]:
        for unit in 1, 1e15, 1e-15:
            found = fit(unit * frame * spreads @ turn).check().value
            np.testing.assert_allclose(found, -turn[3, :3] / turn[3, 3], rtol=2e-3)
    for table in frame * [3, 2, 1, 1] @ turn, frame * [3, 2, 0, 0] @ turn, frame * [1, 2, 3, 4]:
        assert fit(table).status == jf.Status.DEGENERATE


@pytest.mark.parametrize(
    ("A", "b", "message"),
    [
        (np.ones(3), np.ones(3), r"A\[:, None\]"),
        (np.ones((3, 2)), np.ones(4), "`b` must have shape"),
        (np.ones((0, 2)), np.ones(0), "`A` must have shape"),
        (1.7e9 + np.arange(100.0)[:, None], np.ones(100), "`A` does not fit float32"),
    ],
)
def test_bad_input_is_named(A, b, message):
    with pytest.raises(ValueError, match=message):
        jf.linear.lstsq(A, b)

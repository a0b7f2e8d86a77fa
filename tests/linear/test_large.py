"""Matrices that are large enough to stay as they lie, and those that are too large."""

import jax
import numpy as np
import pytest

import jaxfit as jf
from tests.linear import reference

pytestmark = pytest.mark.unoptimized


@pytest.fixture(scope="module")
def problem():
    """A with NaN in its dead rows, b and weights; and the live rows, centred and weighted."""
    rng = np.random.default_rng(0)
    A, b = reference.correlated(rng, 4200, 64)
    A, b, weights = np.float32(A + 1), np.float32(b), np.float32(rng.integers(0, 3, len(b)))
    table = np.c_[A, b].astype(float)
    table = (table - np.average(table, 0, weights)) * np.sqrt(weights)[:, None]
    return np.where(weights[:, None] > 0, A, np.nan), b, weights, table[:, :-1], table[:, -1]


def test_lstsq_and_its_gradient_in_the_matrix(problem):
    A, b = np.nan_to_num(problem[0]), problem[1]

    @jax.jit
    def first(A):
        fit = jf.linear.lstsq(A, b)
        return fit.value[0], fit

    differentiate = jax.jit(jax.grad(first, has_aux=True))
    gradient, fit = differentiate(A)
    inverse = np.linalg.pinv(np.float64(A))
    x = inverse @ b
    np.testing.assert_allclose(fit.value, x, atol=1e-5)
    np.testing.assert_allclose(fit.leverage, np.sum(A * inverse.T, 1), atol=1e-6)
    expected = np.outer(b - A @ x, inverse @ inverse[0]) - np.outer(inverse[0], x)
    np.testing.assert_allclose(gradient, expected, atol=1e-3 * np.abs(expected).max())

    A[:, 1] = A[:, 0]
    twins = differentiate(A)[1]
    assert twins.rank == 63
    np.testing.assert_allclose(twins.value, np.linalg.lstsq(np.float64(A), b)[0], atol=1e-4)
    A[7, 7] = np.inf
    assert differentiate(A)[1].status == jf.Status.NONFINITE


def test_ridge(problem):
    A, b, weights, X, y = problem
    fit = jf.linear.ridge(A, b, strength=30, intercept=True, weights=weights).check()
    x = np.linalg.solve(X.T @ X + 30 * np.eye(64), X.T @ y)
    np.testing.assert_allclose(fit.value, x, atol=1e-5)


def test_lasso(problem):
    A, b, weights, X, y = problem
    fit = jf.linear.lasso(A, b, strength=300, intercept=True, weights=weights).check()
    gap, cost = reference.lasso_gap(X, y, fit.value, 300)
    assert gap < 1e-4 * cost


def test_a_wide_lasso_swaps_columns_in_and_out():
    A, b = reference.correlated(np.random.default_rng(0), 200, 1400, 0.9, support=40)
    gap, cost = reference.lasso_gap(A, b, jf.linear.lasso(A, b, strength=8).check().value, 8)
    assert gap < 3e-4 * cost


def ones(*shape):
    return np.broadcast_to(np.float32(1), shape)


KEY = np.array([0, 1], np.uint32)
TOO_LARGE = {
    "`elastic_net`": lambda: jf.linear.ridge(ones(200_000, 200_000), ones(200_000), strength=1),
    "columns of `b`": lambda: jf.linear.lstsq(ones(3, 10**6), ones(3, 10**6)),
    "as many rows": lambda: jf.linear.total_lstsq(ones(3, 200_000), ones(3)),
    "`strengths`": lambda: jf.linear.lasso_path(ones(3, 10**5), ones(3), strengths=ones(10**5)),
    "Lower `samples`": lambda: jf.linear.robust(KEY, ones(9, 2), ones(9), samples=10**9),
    "use `rbf`": lambda: jf.linear.polynomial(ones(3, 10**5), ones(3), degree=10**9),
    "a sample": lambda: jf.linear.polynomial(ones(10**6), ones(10**6), degree=4000),
}


@pytest.mark.parametrize("advice", TOO_LARGE)
def test_what_cannot_fit_is_refused_with_a_way_out(advice):
    with pytest.raises(ValueError, match=rf"\d, above the limit of \d.*{advice}"):
        TOO_LARGE[advice]()

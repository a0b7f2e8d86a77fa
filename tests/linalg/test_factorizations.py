import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxfit._linalg.cholesky import factor_small_cholesky
from jaxfit._linalg.columns import compute_gram_matrix
from jaxfit._linalg.qr import factor_scaled_qr
from jaxfit._linalg.small_matrix import invert_symmetric
from jaxfit._linalg.triangular import invert_upper_triangular, solve_upper_triangular


@pytest.mark.parametrize("size", [1, 4, 15])
def test_factors_and_solves_agree_with_numpy(size):
    rng = np.random.default_rng(size)
    a, b = rng.normal(size=(40, size)).astype("f"), rng.normal(size=size).astype("f")
    gram = a.T @ a

    @jax.jit
    def factor_and_solve():
        factor = factor_small_cholesky(jnp.c_[compute_gram_matrix(list(a.T)), b])
        inverse, (unit_factor, column_norms) = (
            invert_upper_triangular(factor),
            factor_scaled_qr(jnp.asarray(1e20 * a.T)),
        )
        return (
            solve_upper_triangular(factor),
            inverse @ inverse.T,
            unit_factor * column_norms,
            invert_symmetric(-gram),
        )

    solution, inverse, factor, negated = factor_and_solve()
    np.testing.assert_allclose(solution, np.linalg.solve(gram, b), atol=1e-5)
    np.testing.assert_allclose([inverse, -negated], [np.linalg.inv(gram)] * 2, atol=1e-6)
    np.testing.assert_allclose(factor / 1e20, np.linalg.cholesky(gram).T, atol=1e-4)


def test_qr_marks_dependent_columns():
    qr = jax.jit(factor_scaled_qr)
    for seed in range(20):
        a, b, c = np.random.default_rng(seed).normal(size=(3, 200)).astype("f")
        factor, _ = qr(np.stack([a, b, 0.3 * a - 7 * b, 0 * a, a + 1e-4 * c]))
        assert (np.diag(factor) != 0).tolist() == [True, True, False, False, True]

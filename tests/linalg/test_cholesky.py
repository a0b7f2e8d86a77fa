import jax
import numpy as np
import pytest
import scipy.linalg

from jaxfit._linalg.cholesky import compute_inverse_cholesky_factor


@pytest.mark.parametrize("order", [32, 33, 64, 150])
def test_inverse_factor_matches_lapack_accuracy_and_reports_indefinite_input(order):
    rng = np.random.default_rng(order)
    basis = np.linalg.qr(rng.normal(size=(order, order)))[0]
    gram = (basis * np.geomspace(1, 1e-5, order) @ basis.T).astype(np.float32)
    gram = (gram + gram.T) / 2

    def compute_error(factor):
        factor = np.asarray(factor, float)
        return np.linalg.norm(factor @ gram @ factor.T - np.eye(order))

    solve = jax.jit(compute_inverse_cholesky_factor)
    assert compute_error(solve(gram)) < 3 * compute_error(
        scipy.linalg.inv(scipy.linalg.cholesky(gram, lower=True))
    )
    gram[order - 2, order - 2] = -1
    assert not np.diag(solve(gram))[order - 2] > 0

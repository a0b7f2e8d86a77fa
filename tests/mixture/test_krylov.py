import jax
import numpy as np

from jaxfit.mixture.krylov import least_residual

SIZE = 150


@jax.jit
def solve(matrix, right):
    return least_residual(lambda x: matrix @ x, right)


def test_against_a_direct_solve():
    rng = np.random.default_rng(0)
    right, noise = rng.normal(size=SIZE), rng.normal(size=(SIZE, SIZE)) / SIZE**0.5
    # With the last two, a residual is at right angles to its own image; or it takes a restart.
    quarter_turns = np.kron(np.eye(SIZE // 2), [[0, 1], [-1, 0]])
    slow = np.diag(np.geomspace(3e-4, 1, SIZE))
    for matrix in np.eye(SIZE), np.eye(SIZE) - 0.8 * noise, quarter_turns, slow:
        expected = np.linalg.solve(matrix, right)
        found = solve(matrix, 1e20 * right) / 1e20
        np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


def test_nothing_to_solve_gives_zero():
    assert not solve(np.eye(SIZE), np.zeros(SIZE)).any()
    assert not solve(np.zeros((SIZE, SIZE)), np.ones(SIZE)).any()

"""Seeded tests of the least-squares solvers on badly scaled data, against float64 answers.

They reuse the programs of the contract cases, so they compile nothing.
"""

import itertools

import numpy as np
import pytest
import scipy.optimize

from tests.contract.suite import each, problem

pytestmark = pytest.mark.unoptimized


def solve_elastic_net(A, b, l1, l2):
    """Return the fitted values of the best sign pattern."""
    candidates = []
    for signs in map(np.array, itertools.product((-1, 0, 1), repeat=A.shape[1])):
        is_free = (signs != 0) & A.any(0)
        gram = A[:, is_free].T @ A[:, is_free] + l2 * np.eye(is_free.sum())
        x = np.zeros(A.shape[1])
        x[is_free] = np.linalg.solve(gram, A[:, is_free].T @ b - l1 * signs[is_free])
        fitted = A @ x
        candidates.append(
            (fitted @ (fitted / 2 - b) + l1 * np.abs(x).sum() + l2 * x @ x / 2, fitted)
        )
    return min(candidates, key=lambda candidate: candidate[0])[1]


def solve_with_intercept(A, b, l1, l2):
    return solve_elastic_net(A - A.mean(0), b - b.mean(), l1, l2) + b.mean()


def solve_bounded(A, b):
    norms = np.linalg.norm(A, axis=0)
    bounds = np.array([0, -3, 0.5]) * norms, np.inf
    return A / norms @ scipy.optimize.lsq_linear(A / norms, b, bounds, method="bvls").x


# The fitted values for the options of each contract case.
REFERENCES = {
    "linear.lstsq": lambda A, b: solve_elastic_net(A, b, 0, 0),
    "linear.lstsq_bounded": solve_bounded,
    "linear.ridge": lambda A, b: solve_with_intercept(A, b, 0, 2),
    "linear.lasso": lambda A, b: solve_elastic_net(A, b, 2, 0),
    "linear.elastic_net": lambda A, b: solve_with_intercept(A, b, 1, 1),
}


def transform_problem(change, A, b, rng):
    if change == "extreme row":
        b[rng.integers(len(b))] = rng.choice([2.0**32 - 1, 1e15])
    elif change == "column units":
        A *= 10 ** rng.uniform(-4, 4, A.shape[1])
    elif change == "offsets":
        A[:, 0] += 100
        b += 200
    else:
        A[:, rng.integers(A.shape[1])] = rng.choice([0.1, 1, 1e3])
    return A, b


@each(lambda case: case.name in REFERENCES)
@pytest.mark.parametrize("change", ["extreme row", "column units", "offsets", "constant column"])
def test_fitted_values_match_float64(case, change):
    for seed in range(10):
        data = problem(case, seed)
        A, b = transform_problem(change, data["A"], data["b"], np.random.default_rng(seed))
        fit = case.solve({"A": A, "b": b}).check()
        A, b = np.float64(A), np.float64(b)
        actual = A @ np.asarray(fit.value) + float(getattr(fit, "intercept", 0))
        expected = REFERENCES[case.name](A, b)
        tolerance = 1e-3 * np.linalg.norm(b - expected) + 1e-6 * np.linalg.norm(b)
        assert np.linalg.norm(actual - expected) < tolerance, seed

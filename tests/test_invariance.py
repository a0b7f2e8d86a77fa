"""Seeded tests that offsets, units, constant columns and extreme rows change only what they should.

They reuse the programs of the contract cases, so they compile almost nothing.
"""

import numpy as np
import pytest

from tests.contract.suite import each, problem

pytestmark = pytest.mark.unoptimized
SEEDS = range(5)


def select_cases(*names):
    return each(lambda case: case.name in names)


def draw_unit(seed):
    """A power of two, which rescales data without rounding it."""
    return np.float32(2.0 ** np.random.default_rng(seed).choice([-30, -12, 12, 30]))


def round_for_offset(data, offset):
    """`data`, rounded so that adding `offset` is exact."""
    return {key: (value + np.float32(offset)) - np.float32(offset) for key, value in data.items()}


@select_cases("mixture.gaussians", "mixture.lines", "mixture.regressions")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_mixtures_likelihood_ignores_an_offset(case, seed):
    data = round_for_offset(problem(case, seed), 2000)
    shifted = {key: value + np.float32(2000) for key, value in data.items()}
    options = {"intercept": True} if case.name == "mixture.regressions" else {}
    actual, expected = (case.solve(x, **options).check() for x in (shifted, data))
    np.testing.assert_allclose(actual.log_likelihood, expected.log_likelihood, atol=0.05)


@select_cases("mixture.gaussians", "mixture.lines", "mixture.regressions")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_mixtures_weights_ignore_the_units(case, seed):
    data = problem(case, seed)
    scaled = {key: value * draw_unit(seed) for key, value in data.items()}
    actual, expected = case.solve(scaled).check(), case.solve(data).check()
    np.testing.assert_allclose(actual.value.weights, expected.value.weights, atol=1e-3)


@select_cases("linear.polynomial", "interpolate.rbf")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_curve_or_surface_follows_offsets_and_units(case, seed):
    data, unit = round_for_offset(problem(case, seed), 100), draw_unit(seed)
    (inputs, x), (outputs, y) = data.items()
    expected = np.asarray(case.solve(data).check().value(x))
    moved = case.solve({inputs: x + np.float32(100), outputs: unit * (y + np.float32(100))})
    np.testing.assert_allclose(moved.check().value(x + 100) / unit - 100, expected, atol=1e-3)


@select_cases("linear.total_lstsq")
@pytest.mark.parametrize("seed", SEEDS)
def test_total_least_squares_ignores_offsets_and_reports_a_constant_column(case, seed):
    data = round_for_offset(problem(case, seed), 100)
    shifted = {key: value + np.float32(100) for key, value in data.items()}
    np.testing.assert_allclose(case.solve(shifted).check().value, case.solve(data).value, atol=1e-3)
    data["A"][:, seed % data["A"].shape[1]] = 0.1
    assert not case.solve(data).ok


@select_cases("curve_fit")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_rate_ignores_the_magnitude_of_the_height(case, seed):
    data, unit = problem(case, seed), min(draw_unit(seed), np.float32(4096))
    actual = case.solve(data | {"y": unit * data["y"]}).check()
    np.testing.assert_allclose(actual.value / np.r_[unit, 1], case.solve(data).value, rtol=1e-3)


@select_cases("least_squares", "sparse_least_squares")
@pytest.mark.parametrize("seed", SEEDS)
def test_the_cauchy_loss_ignores_the_size_of_an_outlier(case, seed):
    data, vectors = problem(case, seed), []
    for outlier in 1e4, 2.0**32 - 1, -9.97e36:
        data["y"][10 + seed] = outlier
        vectors.append(case.vector(case.solve(data).check()))
    np.testing.assert_allclose(vectors[1:], [vectors[0]] * 2, rtol=2e-3)

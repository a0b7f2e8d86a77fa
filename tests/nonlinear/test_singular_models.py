"""Fits of models that are finite where JAX's derivatives are NaN, against SciPy."""

import jax
import numpy as np
import scipy.optimize

import jaxfit as jf
from tests.gpu.emulation import run_as_kernel

DOSES = np.r_[0, np.geomspace(0.05, 20, 15)]
RESPONSES = 3 * DOSES**0.8 / (1 + DOSES**0.8) + 0.02 * np.random.default_rng(0).normal(size=16)
START = [2.0, 2.0, 1.0]


def evaluate_hill(dose, top, half_dose, slope):
    return top / (1 + (half_dose / dose) ** slope)


def fit_with_scipy(responses):
    with np.errstate(divide="ignore"):
        return scipy.optimize.curve_fit(evaluate_hill, DOSES, responses, START, ftol=1e-14)


def test_hill_curve_with_zero_dose_in_gpu_kernel():
    fit_batch = jax.vmap(lambda y: jf.curve_fit(evaluate_hill, DOSES, y, START))
    fit = run_as_kernel(fit_batch, np.float32([RESPONSES, RESPONSES]))[0]
    value, covariance = fit_with_scipy(RESPONSES)
    assert fit.ok
    np.testing.assert_allclose(fit.value, value, rtol=1e-3)
    np.testing.assert_allclose(fit.stderr, np.diag(covariance) ** 0.5, rtol=1e-2)


def test_gradient_of_fit_with_zero_dose_and_masked_row():
    doses, responses = np.r_[DOSES, 1], np.r_[RESPONSES, np.nan]

    def fit_half_dose(offset):
        def compute_residual(p):
            return evaluate_hill(doses, *p) - responses * (1 + offset / responses)

        return jf.least_squares(compute_residual, START, weights=np.isfinite(responses)).value[1]

    above, below = (fit_with_scipy(RESPONSES + offset)[0][1] for offset in (1e-3, -1e-3))
    gradient = jax.jit(jax.grad(fit_half_dose))(0.0)
    np.testing.assert_allclose(gradient, (above - below) / 2e-3, rtol=1e-2)

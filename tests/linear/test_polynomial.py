import jax
import numpy as np
import pytest

import jaxfit as jf

STEPS = np.arange(25)
CURVE = 3 + 0.5 * STEPS - 0.04 * STEPS**2


@pytest.mark.parametrize(
    "x",
    [2000 + STEPS, 1.7e9 + STEPS, 1_700_000_000_000 + 1000 * STEPS, 1e-20 * STEPS],
    ids=["years", "seconds", "milliseconds", "tiny"],
)
def test_neither_origin_nor_units_cost_digits_in_float32(x):
    fit = jf.linear.polynomial(x, CURVE, degree=2).check()
    np.testing.assert_allclose(fit(x), CURVE, atol=1e-5 * np.ptp(CURVE))


def test_too_few_distinct_points_are_degenerate_unless_penalised():
    x = STEPS % 2
    assert jf.linear.polynomial(x, CURVE, degree=2).status == jf.Status.DEGENERATE
    flat = jf.linear.polynomial(x, CURVE, degree=2, strength=1e9).check()
    np.testing.assert_allclose(flat(x), CURVE.mean(), rtol=1e-4)


def test_plain_coefficients_in_two_variables():
    rng = np.random.default_rng(0)
    x, truth = rng.uniform(-1, 2, (30, 2)).astype("f"), rng.normal(size=(6, 2))
    u, v = x.T
    y = np.c_[np.ones(30), u, v, u * u, u * v, v * v] @ truth
    fitted = jf.linear.polynomial(x, y, degree=2).value
    assert fitted.powers.tolist() == [[0, 0], [1, 0], [0, 1], [2, 0], [1, 1], [0, 2]]
    np.testing.assert_allclose(fitted.coefficients, truth, atol=1e-4)
    np.testing.assert_allclose(fitted(x.reshape(5, 6, 2)), y.reshape(5, 6, 2), atol=1e-4)
    with pytest.raises(ValueError, match="`x` must have shape"):
        fitted([1, 2, 3])


def test_a_high_degree_against_numpy():
    x = np.cos(np.linspace(0, np.pi, 400))
    fit = jf.linear.polynomial(x, np.abs(x), degree=150).check()
    expected = np.polynomial.chebyshev.chebfit(x, np.abs(x), 150)
    np.testing.assert_allclose(fit.value.chebyshev, expected, atol=1e-5)


def test_a_nan_query_stays_out_of_the_gradient():
    fitted = jf.linear.polynomial(STEPS, CURVE, degree=2).value

    def first(chebyshev):
        values = fitted.replace(chebyshev=chebyshev)([24, np.nan])
        return values[0], values[1]

    gradient, other = jax.jit(jax.grad(first, has_aux=True))(fitted.chebyshev)
    np.testing.assert_allclose(gradient, 1, rtol=1e-5)
    assert np.isnan(other)


@pytest.mark.parametrize("degree", [-1, 1.5, 5000])
def test_a_bad_degree_is_named(degree):
    with pytest.raises(ValueError, match="`degree`"):
        jf.linear.polynomial(STEPS, CURVE, degree=degree)

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxfit as jf


def rosenbrock(x, unit=1.0):
    return unit * jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def bowl(p, centre):
    return jnp.sum((p["a"] - centre) ** 2) + 3 * (p["b"] + 1) ** 2


@pytest.mark.parametrize("unit", [1.0, 1e-8, 1e8])
def test_rosenbrock_in_any_units(unit):
    np.testing.assert_allclose(
        jf.minimize(rosenbrock, [-1.2, 1], args=(unit,)).check().value, 1, atol=2e-3
    )


def test_any_optimiser_with_its_settings_traced(compilations):
    start, centre = {"a": np.zeros(2), "b": 0.0}, np.array([2.0, 5.0])
    for make in (optax.adam, optax.sgd):
        jf.minimize(bowl, start, args=(centre,), optimizer=make(0.05))
        compilations.clear()
        result = jf.minimize(bowl, start, args=(centre,), optimizer=make(0.1))
        assert not compilations
        np.testing.assert_allclose(result.check().value["a"], centre, rtol=1e-3)


def test_a_slow_or_diverging_optimiser_is_not_called_converged():
    start, centre = {"a": np.ones(2), "b": 1.0}, np.array([2.0, 5.0])
    for rate in (1e-12, 1e-6, 50.0):
        result = jf.minimize(bowl, start, args=(centre,), optimizer=optax.sgd(rate))
        assert not result.ok
        assert result.cost <= bowl(start, centre)


def test_a_slope_without_end_is_not_called_converged():
    assert not jf.minimize(lambda x: 1e9 - x, 0.0, max_steps=200).ok


def test_a_minimum_at_zero():
    result = jf.minimize(lambda x: x[0] ** 2 + 10 * x[1] ** 2 + x[0] * x[1], [1.0, 2.0]).check()
    np.testing.assert_allclose(result.value, 0, atol=1e-5)


def test_many_parameters_and_their_gradient():
    stiffness = np.linspace(1, 30, 1000)

    def solve(load):
        return jf.minimize(lambda x: jnp.sum(0.5 * stiffness * x * x - load * x), np.zeros(1000))

    gradient, result = jax.jit(jax.grad(lambda f: ((r := solve(f)).value.sum(), r), has_aux=True))(
        np.ones(1000)
    )
    np.testing.assert_allclose(result.check().value, 1 / stiffness, atol=5e-3)
    np.testing.assert_allclose(gradient, 1 / stiffness, rtol=1e-3)


def test_a_cost_that_is_no_scalar_is_named():
    with pytest.raises(ValueError, match="scalar"):
        jf.minimize(lambda x: x**2, [1.0, 2.0])


PEAK_X = np.float32(1501) + np.arange(-160, 161, dtype="f4") / 8192
PEAK_Y = np.exp(-0.5 * ((PEAK_X - 1501.0) / 0.004) ** 2)


def compute_peak_cost(p):
    return jnp.sum((p[0] * jnp.exp(-0.5 * ((PEAK_X - p[1]) / p[2]) ** 2) - PEAK_Y) ** 2)


# The cost, the start, and the magnitudes of the minimizer.
HARD_PROBLEMS = {
    "maximum": (lambda p: jnp.sum(jnp.cos(p)), [0, 0, 0], np.pi),
    "flat maximum": (lambda p: jnp.sum(p**6 - p**4), [0, 0, 0], (2 / 3) ** 0.5),
    "descent to a saddle": (lambda p: p @ p + p[1] ** 4 - 3 * p[1] ** 2, [1, 0, 1], [0, 1, 0]),
    "saddle of a small parameter": (
        lambda p: (p[0] - 1e7) ** 2 + (1e8 * p[1] ** 2 - 1) ** 2 + p[2] ** 2,
        [9e6, 0, 0],
        [1e7, 1e-4, 0],
    ),
    "far start": (lambda p: jnp.sum((p - 1) ** 2), [2e9, 2e9, 0], 1),
    "far minimum": (lambda p: jnp.sum((p - 2e9) ** 2), [0, 0, 0], 2e9),
    "squared gradient overflows": (lambda p: jnp.sum(jnp.cosh(p - 2)), [80, -50, 0], 2),
    "mixed magnitudes": (
        lambda p: (p[0] - 1e7) ** 2 + (jnp.exp(p[1]) - 3) ** 2 + (1e6 * p[2] - 1) ** 2,
        [9e6, 3, 0],
        [1e7, np.log(3), 1e-6],
    ),
    "offset in the cost": (lambda p: 1e9 + jnp.sum(jnp.sqrt(1 + (p - 2) ** 2)), [0, 7, 1], 2),
    "narrow peak": (compute_peak_cost, [0.9, 1501.001, 0.005], [1, 1501, 0.004]),
}
# From zero, each of these reaches a cost of zero on a surface of minimizers.
PRODUCT_COSTS = [lambda p: (p[0] * p[1] - 3) ** 2, lambda p: (jnp.prod(p) - 3) ** 2]
COSTS = [*PRODUCT_COSTS, *(problem[0] for problem in HARD_PROBLEMS.values())]


@jax.jit
def minimize_by_index(index, start):
    """All of `COSTS` share one compilation."""
    return jf.minimize(lambda p: jax.lax.switch(index, COSTS, p), start)


@pytest.mark.parametrize("name", HARD_PROBLEMS)
def test_minimize_resolves_every_parameter(name):
    compute_cost, start, expected = HARD_PROBLEMS[name]
    result = minimize_by_index(COSTS.index(compute_cost), np.float32(start)).check()
    np.testing.assert_allclose(np.abs(result.value), expected, rtol=1e-3, atol=1e-10)


@pytest.mark.parametrize("index", range(len(PRODUCT_COSTS)))
def test_minimize_leaves_saddle_with_zero_gradient(index):
    assert minimize_by_index(index, np.zeros(3, "f4")).check().cost < 1e-9


def test_minimize_leaves_saddle_without_dense_hessian():
    curvatures = np.logspace(-3, 3, 299)

    def compute_cost(p):
        return (p[0] ** 2 - 1) ** 2 + jnp.sum(curvatures * (p[1:] - 1) ** 2)

    result = jf.minimize(compute_cost, np.zeros(300)).check()
    np.testing.assert_allclose(np.abs(result.value), 1, rtol=1e-3)


def test_minimize_accepts_lookahead(caplog):
    optimizer = optax.lookahead(optax.sgd(0.05), sync_period=5, slow_step_size=0.5)
    result = jf.minimize(lambda p: jnp.sum((p**2 - 4) ** 2), [0.0, 1.0], optimizer=optimizer)
    np.testing.assert_allclose(np.abs(result.check().value), 2, rtol=1e-4)
    assert not caplog.records


@pytest.mark.parametrize(
    ("start", "floor", "is_ok"), [(0.0, 0.0, True), (0.0, 1.0, True), (30.0, 1.0, False)]
)
def test_a_zero_gradient_is_ok_at_a_minimum_but_not_on_a_plateau(start, floor, is_ok):
    fit = jf.minimize(lambda x, floor: floor - jnp.expm1(-(x**4)), start, args=(floor,))
    assert fit.ok == is_ok

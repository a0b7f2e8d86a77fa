"""Solvers as generated kernels, against the XLA path and against certified values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jaxfit as jf
from tests.contract.suite import CASES, problem
from tests.geometry import scenes
from tests.gpu.emulation import run_as_kernel, use_generated_kernels
from tests.nonlinear import nist

KERNEL_CASES = [c for c in CASES if c.name in ("curve_fit", "least_squares", "geometry.Model.fit")]
parametrize_cases = pytest.mark.parametrize("case", KERNEL_CASES, ids=lambda case: case.name)


def flatten(tree):
    """The leaves of a batch as one matrix, with a row for each problem."""
    return np.hstack([np.reshape(leaf, (len(leaf), -1)) for leaf in jax.tree.leaves(tree)])


def stack(problems):
    return jax.tree.map(lambda *parts: np.stack(parts), *problems)


def run_with_xla(function, *args):
    with jf.gpu.use_kernels(False):
        return jax.device_get(jax.jit(lambda *args: function(*args))(*args))


def assert_same_fits(fit, *batches, group_size=None, tolerance=0.02):
    """Values agree to `tolerance` standard errors. Returns the kernel's result."""
    actual = run_as_kernel(jax.vmap(fit), *batches, group_size=group_size)
    expected = run_with_xla(jax.vmap(fit), *batches)
    np.testing.assert_array_equal(actual.status, expected.status)
    ok = np.asarray(expected.ok)
    assert ok.any()
    value, reference, stderr = (
        flatten(x)[ok] for x in (actual.value, expected.value, expected.stderr)
    )
    assert (np.abs(value - reference) <= tolerance * stderr + 1e-6 * np.abs(reference)).all()
    np.testing.assert_allclose(flatten(actual.stderr)[ok], stderr, rtol=tolerance, atol=1e-7)
    np.testing.assert_allclose(actual.cost, expected.cost, rtol=1e-3)
    np.testing.assert_array_equal(np.isfinite(actual.covariance), np.isfinite(expected.covariance))
    return actual


def decay(x, height, rate, floor):
    return height * jnp.exp(-rate * x) + floor


def make_decays(problem_count, row_count, dtype=np.float32):
    rng, x = np.random.default_rng(row_count), np.linspace(0, 4, row_count)
    height, rate, floor = rng.uniform([20, 0.5, 2], [40, 2, 5], (problem_count, 3)).T[..., None]
    y = height * np.exp(-rate * x) + floor + 0.3 * rng.normal(size=(problem_count, row_count))
    return x.astype(dtype), y.astype(dtype)


START = [20.0, 1.0, 1.0]
OPTIONS = {
    "bounded": {"bounds": ([0, 1, 0], [30, 5, 9]), "loss": jf.losses.Huber(0.3)},
    "fixed": {"fixed": [False, False, True], "sigma": 0.3, "absolute_sigma": True},
    "poisson": {"likelihood": "poisson"},
    "absolute": {"loss": jf.losses.Absolute()},
    "barron": {"loss": jf.losses.Barron(1.0, 0.5), "method": "gauss_newton"},
    "scan": {"scan": True, "max_steps": 25},
}


@pytest.mark.parametrize(("row_count", "problem_count"), [(9, 1), (40, 67), (600, 9), (5000, 2)])
def test_curve_fit_matches_at_each_schedule(row_count, problem_count):
    x, y = make_decays(problem_count, row_count)
    assert assert_same_fits(lambda y: jf.curve_fit(decay, x, y, START), y).ok.all()


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize(
    ("name", "group_size"), list(zip(OPTIONS, [8, 1, 1, 32, 1, 64], strict=True))
)
def test_curve_fit_matches_with_each_option_and_mapped_weights(name, group_size):
    x, y = make_decays(5, 70)
    weights = np.random.default_rng(0).integers(0, 3, y.shape).astype(np.float32)
    y, xs = np.where(weights == 0, np.nan, y), np.where(weights == 0, np.nan, x)
    y[1, weights[1].argmax()], weights[2], weights[3, 0] = np.inf, 0, -1

    def fit(x, y, weights):
        return jf.curve_fit(decay, x, y, START, weights=weights, **OPTIONS[name])

    tolerance = 0.2 if name == "absolute" else 0.02  # its cost is flat near the minimum
    result = assert_same_fits(fit, xs, y, weights, group_size=group_size, tolerance=tolerance)
    names = [jf.Status(status).name for status in result.status]
    assert names == ["CONVERGED", "NONFINITE", "DEGENERATE", "INVALID", "CONVERGED"]


def compute_impedance(w, resistance, tau, order):
    return jnp.abs(resistance / (1 + (1j * (w + 0.1) * tau) ** order))


def compute_gamma_density(x, area, shape):
    return area * jnp.exp((shape - 1) * jnp.log(x + 0.1) - x - jax.scipy.special.gammaln(shape))


def integrate_decay(x, start, rate):
    step = x[1] - x[0]
    return jax.lax.scan(lambda u, t: (u + step * (jnp.sin(t) - rate * u), u), start, x)[1]


TEMPLATE = scipy.special.j0(np.linspace(-2, 8, 90)).astype(np.float32)
MODELS = {
    "impedance": (compute_impedance, [3, 1.5, 0.8]),
    "gamma": (compute_gamma_density, [3, 2.5]),
    "ode": (integrate_decay, [2, 1.5]),
    "edge": (lambda x, a, b: a * jax.scipy.special.erf(x - b) + jnp.i0(b * x / 9), [2, 1.5]),
    "template": (lambda x, a, b: a * jnp.interp(x - b, np.linspace(-2, 8, 90), TEMPLATE), [2, 0.5]),
    "many": (lambda x, *p: sum(a * jnp.cos(k * x * 0.8) for k, a in enumerate(p)), [1] * 14),
}


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize("name", MODELS)
def test_curve_fit_matches_on_varied_models(name):
    model, truth = MODELS[name]
    x, truth = np.linspace(0, 4, 48, dtype=np.float32), np.float32(truth)
    noise = np.random.default_rng(0).normal(0, 0.02, (3, 48)).astype(np.float32)
    y = np.asarray(jax.jit(model)(x, *truth)) + noise
    assert assert_same_fits(lambda y: jf.curve_fit(model, x, y, 1.1 * truth), y).ok.all()


@pytest.mark.slow
@pytest.mark.unoptimized
def test_an_image_model_matches_under_nested_vmap_with_mapped_starts():
    grid = tuple(np.mgrid[:7, :9].astype(np.float32))

    def spot(grid, height, u, v):
        return height * jnp.exp(-((grid[0] - u) ** 2 + (grid[1] - v) ** 2) / 4)

    images = 5 * np.exp(-((grid[0] - 3) ** 2 + (grid[1] - 4) ** 2) / 4)
    images = images + np.random.default_rng(0).normal(0, 0.1, (3, 7, 9)).astype(np.float32)
    starts = np.float32([[4, 3.5, 4], [6, 2.5, 4.5]])

    def fit_from_each_start(image):
        return jax.vmap(lambda start: jf.curve_fit(spot, grid, image, start))(starts)

    actual = run_as_kernel(jax.vmap(fit_from_each_start), images)
    expected = run_with_xla(jax.vmap(fit_from_each_start), images)
    assert actual.ok.all()
    np.testing.assert_allclose(actual.value, expected.value, atol=1e-3)
    np.testing.assert_allclose(actual.stderr, expected.stderr, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_least_squares_matches_on_a_rotation_with_vector_residuals():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(30, 3)).astype(np.float32)
    targets = np.stack([points @ scenes.rotation(rng, 0.3).T + 1 for _ in range(3)])
    targets = (targets + rng.normal(0, 0.05, targets.shape)).astype(np.float32)

    def fit(target):
        def residual(pose):
            return points @ pose["rotation"].matrix.T + pose["shift"] - target

        start = {"rotation": jf.Rotation(np.eye(3, dtype=np.float32)), "shift": np.zeros(3, "f")}
        return jf.least_squares(residual, start, loss=jf.losses.Cauchy(0.2))

    actual, expected = run_as_kernel(jax.vmap(fit), targets), run_with_xla(jax.vmap(fit), targets)
    assert actual.ok.all()
    np.testing.assert_allclose(flatten(actual.value), flatten(expected.value), atol=1e-4)
    np.testing.assert_allclose(actual.covariance, expected.covariance, atol=1e-6)


@pytest.mark.slow
@pytest.mark.unoptimized
def test_a_covariance_matrix_leaves_only_the_iteration_to_a_kernel():
    x, y = make_decays(3, 20)
    sigma = 0.09 * 0.5 ** np.abs(np.subtract.outer(np.arange(20), np.arange(20)))
    fit = jax.vmap(lambda y: jf.curve_fit(decay, x, y, START, sigma=sigma))
    with use_generated_kernels() as paths:
        actual = jax.jit(fit)(y)
    assert [path.is_kernel for path in paths] == [False, True]
    assert "cholesky" in paths[0].reason
    np.testing.assert_allclose(actual.value, run_with_xla(fit, y).value, rtol=1e-3)


@parametrize_cases
def test_contract_cases_match_with_a_failed_problem(case):
    batch = stack([problem(case, seed) for seed in range(4)])
    for array in batch.values():
        array[2].flat[0] = np.nan
    assert assert_same_fits(case.solve, batch).ok.tolist() == [True, True, False, True]


@pytest.mark.slow
@pytest.mark.unoptimized
@parametrize_cases
def test_gradients_match_finite_differences_in_float64(case, x64):
    data, rng, step = problem(case, dtype=np.float64), np.random.default_rng(0), 1e-5
    direction = {key: rng.normal(size=value.shape) for key, value in data.items()}
    batch = stack([{k: data[k] + h * direction[k] for k in data} for h in (0, step, -step)])

    def project(data):
        vector = case.vector(case.solve(data))
        return jnp.sum(vector * np.cos(np.arange(vector.size)))

    values, gradients = run_as_kernel(jax.vmap(jax.value_and_grad(project)), batch)
    actual = sum(np.vdot(gradients[key][0], direction[key]) for key in data)
    np.testing.assert_allclose(actual, (values[1] - values[2]) / (2 * step), rtol=2e-3)


def list_geometry_models():
    """Minimal solvers with loops, and models in three dimensions, take long to compile."""
    slow_names = "AbsolutePose", "Ellipse", "Fundamental", "Homography", "Plane", "Similarity2"
    marks = dict.fromkeys(slow_names, pytest.mark.slow) | {"Circle": ()}
    names = [*scenes.EXACT, "Homography"]
    return [pytest.param(name, marks=marks.get(name, pytest.mark.exhaustive)) for name in names]


@pytest.mark.parametrize("name", list_geometry_models())
def test_geometry_models_match_with_weights(name):
    rng, row_count = np.random.default_rng(0), 300 if name == "Circle" else 40
    if name == "Homography":
        model, problems = (
            jf.geometry.Homography(),
            [scenes.matches(rng, 40, 1)[:2] for _ in range(2)],
        )
    else:
        model = scenes.EXACT[name][0]
        problems = [scenes.noisy(name, rng, row_count, 1)[0] for _ in range(2)]
    batch = jax.tree.map(np.float32, stack(problems))
    weights = rng.random((2, row_count)) > 0.2
    result = assert_same_fits(lambda data, w: model.fit(data, weights=w), batch, weights)
    assert result.ok.all()


def run_nist_problems(data_folder, dtype):
    for name, case in nist.load(data_folder).items():
        x, y, model = np.array(case["x"], dtype), np.array(case["y"], dtype), nist.model(case, jnp)
        fit = jax.vmap(lambda start: jf.curve_fit(model, x, y, start))  # noqa: B023
        results = run_as_kernel(fit, np.array([case[start] for start in nist.STARTS], dtype))
        yield from ((name, case, results[index]) for index in range(len(nist.STARTS)))


def test_float64_kernels_solve_every_nist_problem_from_both_starts(data_folder, x64):
    runs = list(run_nist_problems(data_folder, np.float64))
    assert len(runs) == 54
    for name, case, result in runs:
        assert result.ok, name
        assert nist.digits(result.value, case["certified"]) >= 6, name
        # Lanczos1's residuals are rounding noise, and so are its standard errors.
        assert name == "Lanczos1" or nist.digits(result.stderr, case["certified_sd"]) >= 4, name


def test_float32_kernels_solve_most_nist_problems_and_none_wrongly(data_folder):
    runs = [run for run in run_nist_problems(data_folder, np.float32) if run[0] != "Lanczos1"]
    solved = [(name, case, result) for name, case, result in runs if result.ok]
    assert [name for name, case, x in solved if nist.deviations(case, x.value) >= 1] == []
    assert len(solved) >= 45

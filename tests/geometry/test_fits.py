"""`Model.fit` for each built-in model."""

import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

import jaxfit as jf
from jaxfit.geometry.custom import charted
from tests.geometry import real, scenes

ROWS = 40
E, F = scenes.EXACT["Essential"][0], jf.geometry.Fundamental()


def fit(model, data):
    """Padded to one size, so that a model's tests share a compilation."""
    parts = data if isinstance(data, tuple) else (data,)
    count = len(parts[0])
    padded = tuple(np.pad(np.float64(part), [(0, ROWS - count), (0, 0)]) for part in parts)
    return model.fit(
        padded if isinstance(data, tuple) else padded[0], weights=np.arange(ROWS) < count
    )


def grouped(name):
    return pytest.mark.xdist_group(f"fit-{name}")


def entries(value):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(value)])


NAMES = [name for name in scenes.EXACT if name not in ("Translation2", "Rigid2")]


@pytest.mark.parametrize("name", [pytest.param(name, marks=grouped(name)) for name in NAMES])
@pytest.mark.slow
def test_fits_are_unbiased_and_their_errors_are_calibrated(name):
    """Only a least-squares minimum, with the right Jacobian, has these statistics."""
    model, rng, scores, costs = scenes.EXACT[name][0], np.random.default_rng(0), [], []
    for _ in range(150):
        data, _, truth = scenes.noisy(name, rng, ROWS, 1)
        result = jax.device_get(fit(model, data).check())
        stderr = entries(result.stderr)
        scores.append((entries(result.value) - entries(truth))[stderr > 0] / stderr[stderr > 0])
        costs.append(result.cost)
    assert 0.6 < np.mean(np.abs(np.concatenate(scores)) < 1) < 0.75
    # Only one view has noise, and a Sampson distance shares it between the two.
    variance = 0.125 if name in ("Fundamental", "Essential") else 0.25
    expected = variance * (ROWS * model.entries - model.freedom) / 2
    np.testing.assert_allclose(np.mean(costs), expected, rtol=0.07)


def test_a_subclass_whose_solver_has_loops_is_the_same_program_at_each_call():
    class Ruled(jf.geometry.Fundamental):
        def allows(self, value):
            return value[2, 2] != 0

    data = (np.zeros((9, 2), np.float32),) * 2
    first, second = (jax.tree.structure(charted(Ruled(), data, data[0].dtype)) for _ in range(2))
    assert first == second


@grouped("Circle")
def test_a_circle_is_fitted_geometrically():
    result = fit(jf.geometry.Circle(), [[10, 0], [9, 5], [5, 8], [0, 11], [8, 3]]).check()
    np.testing.assert_allclose([result.value.radius, 2 * result.cost], [14.304, 1.714], atol=6e-3)
    on_a_line = np.outer(np.arange(9), [1, 2])
    assert fit(jf.geometry.Circle(), on_a_line).status == jf.Status.DEGENERATE


@grouped("Ellipse")
def test_an_ellipse_may_be_a_circle():
    along = np.arange(8) * np.pi / 4
    value = fit(jf.geometry.Ellipse(), 3 + 2 * np.c_[np.cos(along), np.sin(along)]).check().value
    np.testing.assert_allclose([*value.center, *value.axes], [3, 3, 2, 2], atol=1e-5)


@grouped("Rigid3")
def test_a_rigid_fit_is_kabschs_and_needs_more_than_a_line():
    (x1, x2), _, _ = scenes.noisy("Rigid3", np.random.default_rng(0), ROWS, 1, noise=30)
    expected = Rotation.align_vectors(x2 - x2.mean(0), x1 - x1.mean(0))[0].as_matrix()
    rigid = jf.geometry.Rigid()
    np.testing.assert_allclose(fit(rigid, (x1, x2)).check().value[:3, :3], expected, atol=1e-4)
    on_a_line = np.outer(np.arange(9), [1, 2, 3])
    assert fit(rigid, (on_a_line, on_a_line + 1)).status == jf.Status.DEGENERATE


def test_the_rigid_alignment_of_a_square_has_its_gradient(x64):
    square = np.array([[1.0, 1], [-1, 1], [-1, -1], [1, -1]])
    target = square @ np.array([[0.8, 0.6], [-0.6, 0.8]]) + 2

    def sine(target):
        return jf.geometry.Rigid().fit((square, target)).value[1, 0]

    # Moving a corner along its circle turns the fit by a quarter as much.
    tangents = (target - 2) @ np.array([[0, 1], [-1, 0]])
    np.testing.assert_allclose(jax.jit(jax.grad(sine))(target), 0.8 * tangents / 8, atol=1e-8)


@grouped("AbsolutePose")
@pytest.mark.parametrize("tilt", [0, 0.3, 1.0])
def test_a_planar_grid_gives_the_true_pose(tilt):
    grid = np.c_[np.mgrid[:4, :4].reshape(2, -1).T, np.zeros(16)]
    turn, shift = Rotation.from_rotvec([tilt, 0, 0]).as_matrix(), [-1.5, -1.5, 9]
    pose = (
        fit(scenes.EXACT["AbsolutePose"][0], (scenes.project(grid @ turn.T + shift), grid))
        .check()
        .value
    )
    np.testing.assert_allclose(entries(pose), entries((turn, shift)), atol=1e-3)


@grouped("Fundamental")
def test_a_fundamental_matrix_has_rank_two_and_the_least_sampson_error():
    (x1, x2), _, _ = scenes.noisy("Fundamental", np.random.default_rng(1), ROWS, 1)
    result = fit(F, (x1, x2)).check()
    units = np.outer([1e3, 1e3, 1], [1e3, 1e3, 1])
    scaled = np.asarray(result.value, float) * units
    singular = np.linalg.svd(scaled)[1]
    assert singular[2] < 1e-5 * singular[1]

    def cost(flat):
        u, s, vt = np.linalg.svd(flat.reshape(3, 3))
        return np.sum(real.sampson((u * s * [1, 1, 0]) @ vt / units, x1, x2) ** 2) / 2

    np.testing.assert_allclose(
        minimize(cost, scaled.ravel() / singular[0]).fun, result.cost, rtol=1e-3
    )
    np.testing.assert_allclose(
        F.residuals(result.value, (x1, x2)), real.sampson(result.value, x1, x2), atol=1e-3
    )


@grouped("Fundamental")
def test_what_fixes_no_fundamental_matrix_is_degenerate():
    rng = np.random.default_rng(0)
    (x1, x2), _ = scenes.two_views(rng, 7)
    x2[:3] = x2[0]
    assert fit(F, (x1, x2)).status == jf.Status.DEGENERATE
    for noise in (0, 0.5):
        (x1, x2), _ = scenes.two_views(rng, ROWS, planar=1)
        assert fit(F, (x1, scenes.spoil(rng, x2, 1, noise))).status == jf.Status.DEGENERATE


@grouped("Essential")
def test_a_camera_that_only_turned_has_no_direction_of_travel():
    rng = np.random.default_rng(0)
    for noise in (0, 0.1, 0.5, 0.5):
        (x1, x2), _ = scenes.two_views(rng, ROWS, baseline=0)
        assert fit(E, (x1, scenes.spoil(rng, x2, 1, noise))).status == jf.Status.DEGENERATE


def test_transposed_intrinsics_are_named():
    with pytest.raises(ValueError, match="K2"):
        jf.geometry.Essential(scenes.K, scenes.K.T).fit((np.eye(9, 2), np.eye(9, 2)))

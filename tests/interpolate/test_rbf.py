import jax
import numpy as np
import pytest
from scipy.interpolate import RBFInterpolator
from scipy.spatial import KDTree

import jaxfit as jf
from jaxfit._backend.chunking import map_row_blocks
from jaxfit.interpolate.kernels import KERNELS
from jaxfit.interpolate.neighbors import Tree
from tests.linear import reference

rbf = jf.interpolate.rbf


def scattered(count, dimension=2, seed=0):
    """Points, a vector value at each, and queries."""
    rng = np.random.default_rng(seed)
    points, queries = (rng.uniform(size=(n, dimension)).astype("f") for n in (count, 30))
    return points, np.c_[np.sin(3 * points[:, 0]), points.prod(1)], queries


def left_out(points, values, **options):
    def residual(row):
        rest = np.arange(len(points)) != row
        return (
            values[row] - RBFInterpolator(points[rest], values[rest], **options)(points[[row]])[0]
        )

    return np.array([residual(row) for row in range(len(points))])


@pytest.mark.parametrize("name", ["cubic", "multiquadric", "inverse_multiquadric"])
def test_kernels_and_degrees_are_those_of_scipy(name):
    """NumPy solves the system here, which spares a compilation for each kernel."""
    points, values, queries = scattered(20, 3)
    kernel = KERNELS[name]
    between = jax.jit(kernel.matrix)(np.r_[points, queries].T, points.T)
    terms = np.c_[np.ones(50), np.r_[points, queries]][:, : 1 + 3 * kernel.degree]
    table = np.c_[between, terms]
    system = np.block(
        [[table[:20] + 0.1 * np.eye(20, table.shape[1])], [terms[:20].T, 0 * terms.T @ terms]]
    )
    shares = np.linalg.solve(system, np.pad(values, ((0, terms.shape[1]), (0, 0))))
    expected = RBFInterpolator(points, values, kernel=name, epsilon=1, smoothing=0.1)(queries)
    np.testing.assert_allclose(table[20:] @ shares, expected, atol=1e-4)


def test_against_scipy_with_a_scale_smoothing_and_weights():
    points, values, queries = scattered(20)
    kernel, weights = "gaussian", np.linspace(0.5, 2, 20)
    for smoothing in (0, 0.1):
        fit = rbf(points, values, kernel=kernel, scale=0.25, smoothing=smoothing, weights=weights)
        peer = RBFInterpolator(
            points, values, kernel=kernel, epsilon=4, smoothing=smoothing / weights
        )
        np.testing.assert_allclose(fit.check()(queries), peer(queries), atol=1e-4)


@pytest.mark.parametrize("scale", [1, 10, 1000])
def test_a_gaussian_that_is_far_too_wide_passes_through_or_says_so(scale):
    points, _, _ = scattered(20)
    values = np.random.default_rng(1).normal(size=(20, 2))
    fit = rbf(points, values, kernel="gaussian", scale=scale, weights=np.ones(20))
    misses = np.abs(fit(np.r_[points, points[:10]])[:20] - values).max()
    assert not fit.ok or misses < 2e-3 * np.ptp(values)


def test_the_default_scale_follows_the_units_even_of_timestamps():
    steps = np.arange(100)
    for x, unit in (1.7e9 + steps, 1), (1_700_000_000_000 + 1000 * steps, 1000):
        fit = rbf(x, np.sin(steps / 5), kernel="multiquadric").check()
        np.testing.assert_allclose(fit.scale, unit, rtol=0.05)
        np.testing.assert_allclose(
            fit(x[5:-5] + unit / 2), np.sin(steps[5:-5] / 5 + 0.1), atol=1e-3
        )


def plate(points, values, **options):
    """A thin plate in the shape of `volcano`, so that it compiles once."""
    points, values, live = reference.padded(np.asarray(points), np.asarray(values), (483, 2))
    return rbf(points.astype("f"), values, weights=live, **options)


def test_topo_and_volcano(data_folder):
    x, y, z = reference.classic(data_folder, "topo").values()
    found = plate(np.c_[x, y], z).check()(reference.TOPO_QUERIES)
    np.testing.assert_allclose(found, reference.TOPO_HEIGHTS, atol=1e-5 * np.ptp(z), rtol=0)

    heights = reference.classic(data_folder, "volcano")["height"]
    cells, z = np.indices(heights.shape).reshape(2, -1).T, heights.ravel()
    found = np.asarray(plate(cells[::11], z[::11]).check()(cells))
    expected = RBFInterpolator(cells[::11], z[::11])(cells)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.ptp(z), rtol=0)
    error = np.sqrt(np.mean(np.delete(found - z, np.s_[::11]) ** 2))
    np.testing.assert_allclose(error, 1.056337, rtol=1e-4)


def test_a_repeated_point_gets_the_mean_of_its_values():
    fit = plate([[0, 0], [0, 0], [1, 0], [0, 1], [1, 1]], [1, 3, 0, 5, 7]).check()
    np.testing.assert_allclose(fit(np.array([[0.0, 0], [1, 0], [1, 1]])), [2, 0, 7], atol=1e-5)
    np.testing.assert_allclose(fit.cost, 1, rtol=1e-5)


def test_points_on_a_line_do_not_determine_a_plate():
    assert plate([[0, 0], [1, 1], [2, 2], [5, 5]], [0, 1, 0, 1]).status == jf.Status.DEGENERATE


def test_loo_finds_the_smoothing_of_least_brute_force_error_with_repeated_points():
    points, values, _ = scattered(30)
    points[:3] = points[3:6]
    values = np.sin(4 * points[:, 0]) + 0.3 * np.random.default_rng(0).normal(size=30)
    fit = rbf(points, values, smoothing="loo", loo=True).check()
    best = float(fit.smoothing)
    residuals = [left_out(points, values, smoothing=best * k) for k in (1, 0.01, 0.8, 1.25, 100)]
    np.testing.assert_allclose(fit.loo_residuals, residuals[0], atol=1e-4)
    assert np.argmin(np.square(residuals).sum(1)) == 0


def test_the_chosen_smoothing_differentiates_in_the_values_alone(x64):
    rng = np.random.default_rng(0)
    points, direction = rng.uniform(size=20), rng.normal(size=20)
    values = np.sin(4 * points) + 0.2 * rng.normal(size=20)

    @jax.jit
    def along(values):
        return jax.jvp(lambda v: rbf(points, v, smoothing="loo").smoothing, [values], [direction])

    ahead, behind = (along(values + step * direction)[0] for step in (1e-3, -1e-3))
    np.testing.assert_allclose(along(values)[1], (ahead - behind) / 2e-3, rtol=1e-2)


def test_the_local_mode_against_scipy_with_dead_points():
    points, values, queries = scattered(100, 3)
    values = values[:, 0]
    live = np.arange(100) % 7 > 0
    peer = RBFInterpolator(points[live], values[live], neighbors=12, kernel="cubic", smoothing=0.01)
    points[~live] = np.nan
    fit = rbf(points, values, neighbors=12, kernel="cubic", smoothing=0.01, weights=live).check()
    np.testing.assert_allclose(fit(queries), peer(queries), atol=1e-4)


def test_the_tree_finds_the_nearest_points_of_clusters_and_ties():
    @jax.jit
    def distances(points, queries):
        tree = Tree.of(points.T, np.ones(len(points), bool))
        return jax.lax.map(lambda query: tree.nearest(query, 5)[1], queries)

    points, _, queries = scattered(100, 3)
    for made in (points, points**8, np.round(2 * points), 0 * points):
        expected = KDTree(made).query(queries, 5)[0] ** 2
        np.testing.assert_allclose(distances(made, queries), expected, rtol=1e-5)


def test_blocks_cover_every_row_once():
    rows = np.arange(22.0).reshape(11, 2)
    np.testing.assert_array_equal(
        jax.jit(lambda r: map_row_blocks(lambda b: -b, r, 4))(rows), -rows
    )


@pytest.mark.parametrize(
    "options",
    [
        {"kernel": "linear"},
        {"scale": 0},
        {"smoothing": -1},
        {"smoothing": "gcv"},
        {"neighbors": 2},
        {"degree": 0},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        rbf(*scattered(20)[:2], **options)


def test_too_many_points_for_one_system_are_refused():
    with pytest.raises(ValueError, match="Pass `neighbors`"):
        rbf(*scattered(1_000_000)[:2])


@pytest.mark.parametrize("status", ["CONVERGED", "DEGENERATE", "STALLED"])
def test_local_status_does_not_depend_on_row_order(status):
    rng = np.random.default_rng(0)
    points = rng.uniform(size=(6000, 2)).astype("f")
    if status == "DEGENERATE":
        points[:10] = np.c_[3 + np.arange(10) / 64, np.full(10, 3)]
    values = np.sin(points.sum(1))
    if status == "STALLED":
        points[0], values[0] = points[1] + 3e-7, values[1] + 1
    for _ in range(6):
        order = rng.permutation(len(points))
        assert rbf(points[order], values[order], neighbors=8).status == jf.Status[status]

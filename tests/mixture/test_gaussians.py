"""Most of these pad their points to one shape, and so share two compilations."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import AxisType, NamedSharding
from scipy.special import logsumexp, softmax

import jaxfit as jf
from jaxfit.mixture import Gaussians, gaussians
from tests.mixture import reference, scenes

KEY, ROWS = jax.random.key(0), 600
pytestmark = pytest.mark.xdist_group("gaussians")


def fit(points, weights=1, key=KEY, **options):
    """Three components in the plane."""
    padded = np.full((ROWS, 2), np.nan, np.float32)
    counts = np.zeros(ROWS, int)
    padded[: len(points)], counts[: len(points)] = points, weights
    return gaussians(key, padded, components=3, weights=counts, **options)


def blobs(seed=0, distance=4.0):
    return scenes.blobs(np.random.default_rng(seed), ROWS, 2, 3, distance)[0]


def corners(seed=0):
    """Three clusters that no start mistakes."""
    rng = np.random.default_rng(seed)
    return np.tile([[0, 0], [9, 3], [20, -4]], (ROWS // 3, 1)) + rng.normal(size=(ROWS, 2))


def start_at(means, kind="full"):
    count, width = np.shape(means)
    shapes = {
        "tied": np.eye(width),
        "diagonal": np.ones((count, width)),
        "spherical": np.ones(count),
    }
    covariances = shapes.get(kind, np.tile(np.eye(width), (count, 1, 1)))
    return Gaussians(np.full(count, 1 / count), np.array(means, float), covariances, kind)


@pytest.mark.parametrize(
    ("kind", "rows", "width", "assignment"),
    [
        ("full", 20_000, 3, "soft"),  # several chunks
        ("tied", 500, 7, "soft"),  # products by BLAS
        ("diagonal", 500, 6, "soft"),
        ("spherical", 500, 2, "hard"),
    ],
)
def test_steps_are_the_textbooks(kind, rows, width, assignment):
    points, _ = scenes.blobs(np.random.default_rng(1), rows, width, 3)
    init, options = start_at(points[:3], kind), {"max_steps": 4, "tol": 0, "assignment": assignment}
    found = gaussians(KEY, points, components=3, covariance=kind, init=init, **options)
    start = init.weights, init.means, [np.eye(width)] * 3
    *expected, likelihood = reference.em(points, start, 4, kind, assignment == "hard")
    value, logs = found.value, reference.joint(points, *expected)
    for ours, theirs in zip((value.weights, value.means, value.matrices), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    np.testing.assert_allclose(found.log_likelihood, likelihood, rtol=1e-5)
    cost = -logs.max(1).sum() if assignment == "hard" else -likelihood
    np.testing.assert_allclose(found.cost, cost, rtol=1e-5)
    assert np.mean(found.labels == logs.argmax(1)) > 0.999
    freedom = {"full": 29, "tied": 51, "diagonal": 38, "spherical": 11}[kind]
    np.testing.assert_allclose(found.bic, freedom * np.log(rows) - 2 * likelihood, rtol=1e-5)
    np.testing.assert_allclose(found.aic, 2 * freedom - 2 * likelihood, rtol=1e-5)


def test_plain_em_never_lowers_the_likelihood():
    for seed in range(20):
        points = blobs(seed, distance=1 + seed % 4)
        options = {"init": start_at(points[:3]), "tol": 0, "recoveries": 0}
        costs = np.array([fit(points, max_steps=n, **options).cost for n in range(25)])
        assert (np.diff(costs) <= 2e-6 * np.abs(costs[1:])).all()


def test_default_options_reach_the_optimum():
    for seed in range(10):
        points, means = scenes.blobs(np.random.default_rng(seed), ROWS, 2, 3)
        found = fit(points, key=jax.random.key(seed))
        best = reference.em(points, (np.ones(3) / 3, means, [np.eye(2) / 4] * 3), 60)[-1]
        assert found.ok
        assert found.log_likelihood > best - 0.1


@pytest.mark.parametrize("offset", [0, 3000])
def test_tight_clusters_far_apart(offset):
    rng = np.random.default_rng(0)
    noise = 0.01 * rng.normal(size=(3, ROWS // 3, 2)) @ [[1, 0.5], [0, 1]]
    clusters = (offset + np.array([[[0, 0]], [[1000, 0]], [[2000, 1000]]]) + noise).astype("f4")
    found = fit(clusters.reshape(-1, 2)).check()
    expected = [np.cov(cluster.T, ddof=0) for cluster in clusters]
    np.testing.assert_allclose(found.value.covariances, expected, rtol=0.002)


@pytest.mark.parametrize("unit", [1e-18, 1e17])
def test_units_change_nothing(unit):
    plain, scaled = fit(corners()), fit(unit * corners()).check()
    np.testing.assert_array_equal(scaled.labels, plain.labels)
    np.testing.assert_allclose(
        scaled.value.covariances / unit**2, plain.value.covariances, atol=1e-4
    )
    shift = 2 * ROWS * np.log(unit)
    np.testing.assert_allclose(scaled.log_likelihood, plain.log_likelihood - shift, rtol=1e-5)


def test_covariances_that_float32_cannot_hold_are_not_ok():
    assert not fit(1e25 * corners()).ok
    assert not fit(1e-25 * corners()).ok


def test_one_gaussian_far_from_zero_and_weights_as_repeats():
    def one(points, weights):
        return gaussians(KEY, points, components=1, weights=weights, restarts=1).check()

    far = one(pd.Series([9999, 10000, 10001]), [1, 1, 1])
    np.testing.assert_allclose(far.value.covariances, 2 / 3, rtol=1e-4)
    weighted, repeated = one([0, 1, 5], [2, 1, 0]), one(np.uint8([0, 0, 1]), [True] * 3)
    np.testing.assert_allclose(weighted.value.covariances, 2 / 9, rtol=1e-4)
    np.testing.assert_allclose(weighted.value.means, repeated.value.means, rtol=1e-6)
    np.testing.assert_allclose(weighted.bic, repeated.bic, rtol=1e-6)
    assert weighted.labels.tolist() == [0, 0, -1]


def test_a_histogram_is_fitted_like_its_points():
    points = np.round(corners())
    centres, counts = np.unique(points, axis=0, return_counts=True)
    binned, plain = fit(centres, counts).check(), fit(points)
    np.testing.assert_allclose(binned.value.covariances, plain.value.covariances, atol=1e-4)
    np.testing.assert_allclose(binned.bic, plain.bic, rtol=1e-5)


@pytest.mark.parametrize(
    "points",
    [
        [[1, 2]],
        [[0, 0]] * 200,
        [[7, 7]] * 200,
        [[0, 0], [1, 5]] * 100,
        [[0, 0], [1, 0], [0, 1], [4, 4]],
    ],
    ids=["single", "zeros", "constant", "two places", "too few"],
)
def test_points_that_cannot_fix_three_components(points):
    found = fit(points)
    assert found.status == jf.Status.DEGENERATE
    assert found.steps < 200


def test_well_supported_flat_components_are_flagged():
    points = corners()[:, [0, 0]] * [1, 3]
    found = fit(points).check()
    assert found.flat.all()
    assert np.mean(found.labels == np.arange(ROWS) % 3) > 0.99
    assert np.isfinite(found.value.log_prob(points)).all()
    assert not fit(points, regularization=0.1).check().flat.any()


@pytest.mark.parametrize("trap", ["empty", "collapsing"])
def test_recovery(trap):
    points, init = corners(), start_at([[4, 1], [20, -4], [900, 900]])
    if trap == "collapsing":
        points[:5] = [1, 1]
        init.means[2], init.covariances[2] = [1, 1], 1e-6 * np.eye(2)
    assert fit(points, init=init, recoveries=0).status == jf.Status.DEGENERATE
    np.testing.assert_allclose(fit(points, init=init).check().cost, fit(points).cost, rtol=1e-5)


def test_annealing_frees_a_start_that_is_too_sure():
    points, init = corners(), start_at([[9, 3], [20, -4], [1, 1]])
    points[:5], init.covariances[2] = [1, 1], 1e-6 * np.eye(2)
    annealed = fit(points, init=init, recoveries=0, anneal=10).check()
    np.testing.assert_allclose(annealed.cost, fit(points).cost, rtol=1e-5)


def test_outliers_from_means_and_stopping_on_parameters():
    points = corners()
    points[:120] = np.random.default_rng(1).uniform(-40, 60, (120, 2))
    means = [[19, -3], [1, 1], [8, 2]]
    found = fit(points, init=means, outliers=True, stop="parameters").check()
    np.testing.assert_allclose(found.value.means, [[20, -4], [0, 0], [9, 3]], atol=0.25)
    np.testing.assert_allclose(found.value.covariances, [np.eye(2)] * 3, atol=0.35)
    np.testing.assert_allclose(found.value.outlier_weight, 0.2, atol=0.02)
    assert np.mean((found.labels == -1) == (np.arange(ROWS) < 120)) > 0.98


def test_the_value_is_a_density():
    points = blobs()
    value = fit(points).value
    logs = reference.joint(points, np.asarray(value.weights), value.means, value.covariances)
    np.testing.assert_allclose(value.log_prob(points), logsumexp(logs, 1), atol=1e-4)
    np.testing.assert_allclose(value.responsibilities(points), softmax(logs, 1), atol=1e-4)
    np.testing.assert_array_equal(value.predict(points.reshape(20, 30, 2)).ravel(), logs.argmax(1))
    drawn = np.asarray(value.sample(KEY, 50_000))
    np.testing.assert_allclose(np.cov(drawn.T), np.cov(points.T), rtol=0.03, atol=0.03)


@pytest.mark.parametrize(
    ("points", "options", "name"),
    [
        (np.zeros((0, 2)), {}, "points"),
        (np.zeros((4, 2, 2)), {}, "points"),
        (1.7e9 + np.arange(100.0), {}, "does not fit float32"),
        (np.zeros((2, 10_000)), {}, "limit"),
        ([1, 2, 3], {"components": 0}, "components"),
        ([1, 2, 3], {"covariance": "round"}, "covariance"),
        ([1, 2, 3], {"init": [1, 2, 3]}, "init"),
        ([1, 2, 3], {"init": [1, 2], "restarts": 3}, "restarts"),
        ([1, 2, 3], {"init": start_at([[1], [2]], "tied")}, "init"),
        ([1, 2, 3], {"regularization": -1}, "regularization"),
        ([1, 2, 3], {"outliers": -1.0}, "outliers"),
        ([1, 2, 3], {"max_iter": 3}, "max_iter"),
    ],
)
def test_wrong_arguments_are_named(points, options, name):
    with pytest.raises((TypeError, ValueError), match=name):
        gaussians(KEY, points, **{"components": 2} | options)


@pytest.mark.slow
@pytest.mark.unoptimized
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_sharded_rows_stay_where_they_are(kind):
    points, weights = blobs(), np.arange(ROWS) % 5
    sharding = NamedSharding(jax.make_mesh((4,), ("rows",), (kind,)), jax.P("rows"))
    sharded = jax.device_put((points, weights), sharding)
    solve = jax.jit(lambda x, w: gaussians(KEY, x, components=3, weights=w))
    run = solve.lower(*sharded).compile()
    found, alone = run(*sharded), fit(points, weights)
    assert found.ok
    assert found.labels.sharding.is_equivalent_to(sharding, 1)
    np.testing.assert_array_equal(found.labels, alone.labels)
    np.testing.assert_allclose(found.value.covariances, alone.value.covariances, atol=1e-3)
    np.testing.assert_allclose(found.log_likelihood, alone.log_likelihood, rtol=1e-5)
    # Only sums travel, and none of them has an axis as long as a shard.
    traffic = re.findall(r"= (.*) (all-\w+|all-to-all|collective-\w+)[-a-z]*\(", run.as_text())
    assert {name for _, name in traffic} == {"all-reduce"}
    shapes = re.findall(r"\w\[([\d,]+)\]", " ".join(types for types, _ in traffic))
    assert max(int(size) for shape in shapes for size in shape.split(",")) < 64


@pytest.mark.slow
@pytest.mark.unoptimized
def test_memory_does_not_grow_with_points_times_components():
    rows, count = 1 << 20, 64
    solve = jax.jit(lambda x: gaussians(KEY, x, components=count, covariance="diag", restarts=1))
    run = solve.lower(jax.ShapeDtypeStruct((rows, 2), np.float32)).compile()
    assert run.memory_analysis().temp_size_in_bytes < 4 * rows * count / 2


@pytest.mark.slow
@pytest.mark.unoptimized
def test_gradients_of_many_parameters(x64):
    """Past 128 parameters the tangent system is solved by GMRES."""
    points, means = scenes.blobs(np.random.default_rng(0), 200, 8, 2, distance=2)
    direction = np.random.default_rng(1).normal(size=points.shape)

    @jax.jit
    @jax.value_and_grad
    def measure(step):
        moved = points + step * direction
        value = gaussians(KEY, moved, components=2, init=start_at(means), tol=1e-15).value
        return jnp.sum(value.covariances[0]) + value.weights[0]

    expected = (measure(1e-4)[0] - measure(-1e-4)[0]) / 2e-4
    np.testing.assert_allclose(measure(0.0)[1], expected, rtol=2e-3)


def test_selection_takes_the_mixtures_own_criteria():
    points = corners()
    for criterion in ("aic", "bic"):
        score = getattr(jf.selection, criterion)(fit, points)
        assert score.ok
        assert score.value == getattr(fit(points), criterion)
    assert jf.selection.select(fit, points, criterion="bic", regularization=[5, 0, 1]).value == 0
    with pytest.raises(TypeError, match="`y`"):
        jf.selection.bic(np.mean, points)


@pytest.mark.parametrize("name", scenes.CLASSIC)
def test_classic_likelihoods(name, data_folder):
    solve = scenes.classic(data_folder, name)
    fits = [solve(jax.random.key(k)) for k in range(20)]
    assert sum(f.ok and f.log_likelihood > scenes.CLASSIC[name] - 0.01 for f in fits) >= 19


def test_bic_picks_two_on_faithful(data_folder):
    solve = scenes.classic(data_folder, "faithful")
    best = jf.selection.select(solve, KEY, criterion="bic", components=[1, 2, 3])
    assert best.value == 2
    np.testing.assert_allclose(best.scores.value[:2], [2607.6225, 2322.1917], atol=0.02)


@pytest.mark.parametrize("ratio", [1e-2, 1e-3, 1e-4, 1e-5])
def test_thin_oblique_clusters_keep_their_width_or_are_not_ok(ratio):
    noise = np.random.default_rng(0).normal(size=(3, ROWS // 3, 2)) * [0.1, 0.1 * ratio]
    clusters = np.float32(noise @ [[0.8, 0.6], [-0.6, 0.8]] + [[[-1, 0]], [[0, 0]], [[1, 0]]])
    result = fit(clusters.reshape(-1, 2))
    assert result.status == (jf.Status.CONVERGED if ratio >= 1e-3 else jf.Status.STALLED)
    np.testing.assert_array_equal(result.labels, np.arange(ROWS) // (ROWS // 3))
    if result.ok:
        expected = np.linalg.eigvalsh([np.cov(cluster.T, ddof=0) for cluster in clusters])
        actual = np.linalg.eigvalsh(np.asarray(result.value.covariances, float))
        np.testing.assert_allclose(actual, expected, rtol=0.1)


@pytest.mark.parametrize("constant", [0, 0.1, -3e20])
def test_constant_column_does_not_change_clusters(constant):
    """The smallest cluster has too few rows to be kept if it counted as collapsed."""
    clusters = np.split(np.random.default_rng(0).normal(size=420), [200, 400])
    clusters = [cluster + 20 * index for index, cluster in enumerate(clusters)]
    result = fit(np.c_[np.full(420, constant), np.concatenate(clusters)]).check()
    assert result.flat.all()
    expected = [[constant, cluster.mean()] for cluster in clusters]
    np.testing.assert_allclose(result.value.means, expected, rtol=1e-5, atol=1e-5)
    variances = [cluster.var() for cluster in clusters]
    np.testing.assert_allclose(result.value.covariances[:, 1, 1], variances, rtol=1e-3)


def test_redundant_column_does_not_favor_collapse_on_binary_column():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    points = np.c_[rng.normal(size=400) + 9 * labels, rng.integers(0, 2, 400)]
    for column in (np.ones(400), points @ [0.3, 0.7]):
        result = gaussians(KEY, np.c_[points, column], components=2).check()
        np.testing.assert_array_equal(result.labels, labels)

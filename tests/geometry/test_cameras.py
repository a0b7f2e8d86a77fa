"""`ransac` on two views and on poses, made and real. A model's tests share one compilation."""

import functools

import jax
import numpy as np
import pytest

import jaxfit as jf
from tests.geometry import real, scenes

pytestmark = pytest.mark.slow

ROWS = 1984
KEY = jax.random.key(0)


@functools.partial(jax.jit, static_argnums=0)
def _solve(model, key, cameras, data, live, threshold):
    return jf.ransac(key, model(*cameras), data, threshold=threshold, weights=live)


def solve(name, pair, key=KEY):
    task = real.TASKS[name]
    return jax.device_get(
        _solve(task.model, key, *task.member(pair, ROWS), np.float32(task.threshold))
    )


def made(rng, count, outliers, noise=0.3, **scene):
    (x1, x2), pose = scenes.two_views(rng, count, **scene)
    x1 = np.r_[x1, rng.uniform(0, [1500, 1000], (outliers, 2))]
    x2 = np.r_[scenes.spoil(rng, x2, 1, noise), rng.uniform(0, [1500, 1000], (outliers, 2))]
    return {"x1": x1, "x2": x2, "K1": scenes.K, "K2": scenes.K, "R": pose[0], "t": pose[1]}


def each(*names):
    groups = {"kusvod2": "fundamental", "evd": "homogr"}
    marks = {name: pytest.mark.xdist_group(f"cameras-{groups.get(name, name)}") for name in names}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


@each("homogr", "evd", "kusvod2", "essential", "fundamental", "pose")
def test_real_sets_reach_the_best_peer(name, data_folder):
    task = real.TASKS[name]
    pairs = task.pairs(data_folder, range(2 if "strecha" in task.folder else 20))
    results = [solve(name, pair, jax.random.key(index)) for index, pair in enumerate(pairs)]
    accuracy = task.accuracy(task.errors([(r.value, r.ok) for r in results], pairs))
    peers = {
        "homogr": 0.884,
        "evd": 0.678,
        "kusvod2": 0.849,
        "essential": 0.653,
        "fundamental": 0.584,
        "pose": 0.626,
    }
    assert accuracy >= peers[name]


@each("essential", "fundamental")
@pytest.mark.parametrize("planar", [0, 0.93])
def test_finds_the_pose_even_when_one_plane_dominates(name, planar):
    rng, task = np.random.default_rng(0), real.TASKS[name]
    for _ in range(10):
        pair = made(rng, 400, 400, planar=planar)
        result = solve(name, pair).check()
        assert task.error(result.value, pair) < 3
        assert result.inliers[:400].mean() > 0.98


@each("essential", "fundamental")
def test_views_without_parallax_are_degenerate_and_noise_is_no_match(name):
    rng = np.random.default_rng(0)
    scene = {"baseline": 0} if name == "essential" else {"planar": 1}
    for count, noise in [(40, 0.3), (300, 0.1), (300, 0.5), (900, 0.3)]:
        assert (
            solve(name, made(rng, count, count // 2, noise, **scene)).status == jf.Status.DEGENERATE
        )
        assert solve(name, made(rng, 1, count)).status == jf.Status.NO_MATCH


@each("essential")
def test_a_flat_scene_is_degenerate_unless_one_pose_puts_it_in_front(name):
    rng, task = np.random.default_rng(0), real.TASKS[name]
    pairs = [made(rng, 400, 400, planar=1) for _ in range(40)]
    errors = task.errors([(r.value, r.ok) for r in (solve(name, p) for p in pairs)], pairs)
    assert 10 < np.isinf(errors).sum() < 30
    assert errors[np.isfinite(errors)].max() < 1.5  # though a few outliers would pull it further


@each("fundamental")
def test_repeated_points_are_no_evidence(name):
    rng = np.random.default_rng(0)
    pair = made(rng, 7, 0)
    pair["x2"][:3] = pair["x2"][0]
    assert solve(name, pair).status == jf.Status.DEGENERATE
    pair = made(rng, 60, 200)
    pair["x2"][100:] = [300, 200]
    assert solve(name, pair).check().inliers[:60].mean() > 0.95


@each("pose")
def test_a_pose_has_its_points_in_front_and_noise_is_no_match(name):
    rng = np.random.default_rng(0)
    for _ in range(10):
        (x, points), _, truth = scenes.noisy("AbsolutePose", rng, 300, 0.3)
        # Points mirrored through the camera's centre project to the same pixels.
        points[:20] = -2 * truth.translation @ truth.rotation - points[:20]
        result = solve(name, {"x": x, "X": points, "K": scenes.K}).check()
        np.testing.assert_allclose(result.value.rotation, truth.rotation, atol=2e-3)
        assert not result.inliers[:20].any()
        assert (
            solve(name, {"x": x[90:], "X": points[90:], "K": scenes.K}).status == jf.Status.NO_MATCH
        )


def test_intrinsics_can_differ_along_a_batch_and_have_a_gradient():
    (x, points), _, truth = scenes.noisy("AbsolutePose", np.random.default_rng(0), 64, 0.7)

    def depth(zoom):
        model = jf.geometry.AbsolutePose(scenes.K * jax.numpy.array([[zoom], [zoom], [1]]))
        return jf.ransac(KEY, model, (zoom * x, points), threshold=2 * zoom).value.translation[2]

    depths, slopes = jax.jit(jax.vmap(lambda zoom: jax.jvp(depth, (zoom,), (1.0,))))(
        np.float32([1, 3])
    )
    np.testing.assert_allclose(depths, truth.translation[2], atol=0.02)
    np.testing.assert_allclose(slopes, 0, atol=1e-3)  # what K adds, the pixels take away


@pytest.mark.parametrize("name", ["Ellipse", "Similarity3", "Translation2"])
def test_other_models_are_found_among_outliers(name):
    model, rng = scenes.EXACT[name][0], np.random.default_rng(0)
    for _ in range(10):
        data, exact, _ = scenes.noisy(name, rng, 300, 0.4)
        result = jf.ransac(KEY, model, data, threshold=2).check()
        assert model.residuals(result.value, exact).mean() < 0.4
        np.testing.assert_array_equal(result.inliers, model.residuals(result.value, data) <= 2)
        assert not jf.ransac(KEY, model, scenes.noisy(name, rng, 300, 0)[0], threshold=2).ok


@pytest.mark.parametrize(
    "name", [pytest.param("Fundamental", marks=pytest.mark.exhaustive), "Essential", "AbsolutePose"]
)
def test_camera_models_lower_for_accelerators_on_an_explicit_mesh(name):
    mesh = jax.make_mesh(
        (2,), ("fits",), (jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2]
    )
    data = scenes.noisy(name, np.random.default_rng(0), 16, 1)[0]
    batch = jax.device_put(
        tuple(np.float32([part] * 2) for part in data), jax.NamedSharding(mesh, jax.P("fits"))
    )
    solve = jax.vmap(lambda data: jf.ransac(KEY, scenes.EXACT[name][0], data, threshold=1).status)
    text = jax.export.export(jax.jit(solve), platforms=["cuda", "tpu"])(batch).mlir_module()
    assert "callback" not in text
    assert "f64>" not in text

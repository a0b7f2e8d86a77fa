import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfit as jf
from tests.geometry import scenes

KEY = jax.random.key(0)
LINE, HOMOGRAPHY = jf.geometry.Line(), jf.geometry.Homography()
ROWS = 1200
# The first test that calls `homography` compiles it for the others, which draw millions of samples.
optimized = pytest.mark.optimized
fit_lines = jf.batch(lambda points: jf.ransac(KEY, LINE, points, threshold=1.5))
LINE_COUNT = 512


def homography(x1, x2, key=KEY, threshold=3.0, **options):
    """Padded to one size, so that all of these tests share a compilation."""
    padded = [np.pad(x, [(0, ROWS - len(x)), (0, 0)], constant_values=np.nan) for x in (x1, x2)]
    live = np.arange(ROWS) < len(x1)
    return jf.ransac(key, HOMOGRAPHY, tuple(padded), threshold=threshold, weights=live, **options)


def error(result, x1, truth):
    return np.linalg.norm(
        scenes.transfer(result.value, x1) - scenes.transfer(truth, x1), axis=1
    ).mean()


@pytest.mark.parametrize(("count", "share"), [(30, 0.7), (200, 0.5), (1200, 0.2)])
@optimized
def test_finds_the_homography_and_reports_exactly_its_inliers(count, share):
    for seed in range(10):
        x1, x2, truth, good = scenes.matches(np.random.default_rng(seed), count, share)
        result = homography(x1, x2, jax.random.key(seed)).check()
        assert error(result, x1[good], truth) < 6 / np.sqrt(good.sum())
        assert result.confidence > 0.995
        close = HOMOGRAPHY.residuals(result.value, (x1, x2)) <= 3
        np.testing.assert_array_equal(result.inliers[:count], close)
        assert not result.inliers[count:].any()


@optimized
def test_stops_early_and_obeys_the_budget():
    x1, x2, _, _ = scenes.matches(np.random.default_rng(0), 500, 0.5)
    assert homography(x1, x2).steps <= 192
    hurried = homography(x1, x2, max_hypotheses=5)
    assert hurried.steps == 5
    assert hurried.confidence < 0.5


@pytest.mark.parametrize("count", [8, 30, 200, 1200])
@optimized
def test_random_matches_are_no_match(count):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        spread = rng.uniform(0, 640, (2, count, 2))
        clustered = rng.normal(0, 15, (2, count, 2))
        doubled = np.repeat(spread[:, : count // 2], 2, axis=1)
        for x1, x2 in (spread, clustered, doubled):
            assert homography(x1, x2).status in (jf.Status.NO_MATCH, jf.Status.DEGENERATE)
        assert homography(*spread).status == jf.Status.NO_MATCH


@optimized
def test_many_matches_to_one_point_do_not_win():
    for seed in range(10):
        x1, x2, truth, good = scenes.matches(np.random.default_rng(seed), 200, 0.3)
        x2[np.flatnonzero(~good)[:80]] = 300.0
        assert error(homography(x1, x2).check(), x1[good], truth) < 1


@optimized
def test_collinear_or_too_few_matches_are_degenerate():
    rng = np.random.default_rng(0)
    x1 = np.outer(rng.uniform(0, 500, 100), [1, 0.4]) + 20
    for noise in (0, 0.3):
        noisy = [x + noise * rng.normal(size=x.shape) for x in (x1, 1.1 * x1 + 5)]
        assert homography(*noisy).status == jf.Status.DEGENERATE
    few = homography(*rng.uniform(0, 500, (2, 3, 2)))
    assert few.status == jf.Status.DEGENERATE
    assert np.isnan(few.value).all()
    assert not few.inliers.any()


@optimized
def test_units_and_offsets_change_nothing():
    x1, x2, _, _ = scenes.matches(np.random.default_rng(0), 300, 0.6)
    expected = homography(x1, x2)
    for scale, offset in ((1e-4, 0), (1e4, 0), (1, 2e4)):
        result = homography(scale * x1 + offset, scale * x2 + offset, threshold=3 * scale).check()
        assert (result.inliers != expected.inliers).sum() <= 1


@pytest.mark.parametrize(("score", "count"), [("count", 100), ("msac", 5000), ("magsac", 40_000)])
def test_every_score_finds_a_line_at_any_size(score, count):
    points, normal, offset, _ = scenes.line(np.random.default_rng(1), count, 0.4)
    result = jf.ransac(KEY, LINE, points, threshold=1.5, score=score).check()
    assert (np.abs(result.value.normal - normal) < 4 * result.stderr.normal).all()
    assert abs(result.value.offset - offset) < 4 * result.stderr.offset


def test_long_data_works_with_float64_switched_on(x64):
    points, normal, _, _ = scenes.line(np.random.default_rng(1), 20_000, 0.4)
    result = jf.ransac(KEY, LINE, points.astype(float), threshold=1.5).check()
    assert (np.abs(result.value.normal - normal) < 4 * result.stderr.normal).all()


def test_line_errors_are_calibrated_and_noise_is_no_match():
    rng = np.random.default_rng(0)
    made = [scenes.line(rng, 100, 0.7) for _ in range(LINE_COUNT)]
    results = fit_lines(np.stack([scene[0] for scene in made])).check()
    assert 0.6 < np.mean(np.abs(results.value.offset - made[0][2]) < results.stderr.offset) < 0.75
    shape = LINE_COUNT, 100, 2
    for noise in (rng.uniform(0, [300, 60], shape), rng.normal(0, 20, shape)):
        assert fit_lines(noise).ok.mean() < 0.02


def test_priority_finds_a_rare_line_sooner():
    rng = np.random.default_rng(0)
    points, normal, _, good = scenes.line(rng, 2000, 0.03, noise=0.01)
    priority = good + 0.3 * rng.normal(size=2000)
    result = jf.ransac(KEY, LINE, points, threshold=0.03, priority=priority).check()
    assert result.steps <= 128  # uniform sampling would need 7,700
    np.testing.assert_allclose(result.value.normal, normal, atol=1e-3)


class LevelLine(jf.geometry.Model):
    """A user's line, whose unit normal only `solve` knows about."""

    limit: float
    sample_size = 2

    def solve(self, points):
        dx, dy = points[1] - points[0]
        normal = jnp.array([-dy, dx]) / jnp.hypot(dx, dy)
        return {"normal": normal, "offset": normal @ points[0]}

    def error(self, line, point):
        return line["normal"] @ point - line["offset"]

    def allows(self, line):
        return jnp.abs(line["normal"][0]) <= jnp.sin(self.limit)


def test_a_users_model_is_refined_like_a_built_in_one_and_obeys_its_rule(compilations):
    points = scenes.line(np.random.default_rng(0), 100, 0.7, np.radians(17))[0]
    # A batch of this size is compiled already, and a single fit is not.
    expected = jax.device_get(fit_lines(np.tile(points, (LINE_COUNT, 1, 1))))[0]
    result = jf.ransac(KEY, LevelLine(1.0), points, threshold=1.5).check()
    np.testing.assert_allclose(
        np.abs(result.value["normal"]), np.abs(expected.value.normal), atol=1e-4
    )
    np.testing.assert_allclose(result.stderr["offset"], expected.stderr.offset, rtol=0.02)

    compilations.clear()
    ruled = jf.ransac(KEY, LevelLine(float(np.radians(10))), points, threshold=1.5)
    assert not compilations
    assert abs(np.asarray(ruled.value["normal"])[0]) <= np.sin(np.radians(10)) + 1e-6


class UnitCircle(jf.geometry.Model):
    """The centre of a circle of radius one: two points give two."""

    sample_size = 2
    roots = 2

    def solve(self, points):
        middle, half = points.mean(0), (points[1] - points[0]) / 2
        across = jnp.array([-half[1], half[0]]) * jnp.sqrt(1 / (half @ half) - 1)
        return jnp.stack([middle + across, middle - across])

    def error(self, centre, point):
        return jnp.hypot(*(point - centre)) - 1


def test_a_model_with_several_roots_is_found_and_differentiated():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 4, 60)
    points = [2, 3] + np.c_[np.cos(angles), np.sin(angles)] + 0.01 * rng.normal(size=(60, 2))
    points[:20] = rng.uniform(0, 5, (20, 2))

    def centre(points):
        return jf.ransac(KEY, UnitCircle(), points, threshold=0.03).value

    value, shift = jax.jit(lambda p: jax.jvp(centre, (p,), (jnp.ones_like(p),)))(points)
    np.testing.assert_allclose(value, [2, 3], atol=0.01)
    np.testing.assert_allclose(shift, 1, atol=1e-3)  # moving every point moves the centre


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": 0}, "threshold"),
        ({"threshold": 1, "confidence": 99}, "confidence"),
        ({"threshold": 1, "max_hypotheses": 0}, "max_hypotheses"),
        ({"threshold": 1, "score": "lmeds"}, "score"),
        ({"threshold": 1, "priority": [1, 2]}, "priority"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jf.ransac(KEY, LINE, np.eye(5, 2), **options)


def test_a_missing_key_or_model_is_named():
    with pytest.raises(TypeError, match="key"):
        jf.ransac(0, LINE, np.eye(5, 2), threshold=1)
    with pytest.raises(TypeError, match="model"):
        jf.ransac(KEY, jf.geometry.Line, np.eye(5, 2), threshold=1)


class SmallCircle(jf.geometry.Circle):
    def allows(self, circle):
        return circle.radius < 100


def test_a_built_in_model_with_a_rule_finds_several_structures():
    rng = np.random.default_rng(0)
    along = rng.uniform(0, 7, (3, 60, 1))
    rims = np.concatenate([np.cos(along), np.sin(along)], 2) * np.reshape([30, 60, 200], (3, 1, 1))
    points = rims.reshape(-1, 2) + 0.2 * rng.normal(size=(180, 2))
    result = jf.ransac_multi(KEY, SmallCircle(), points, threshold=0.6, max_models=3).check()
    np.testing.assert_allclose(np.sort(result.value.radius), [30, 60, np.nan], atol=0.2)

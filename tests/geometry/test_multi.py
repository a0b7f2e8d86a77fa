import jax
import numpy as np
import pytest
from scipy.spatial import KDTree

import jaxfit as jf
from jaxfit.consensus.neighbours import Space
from tests.geometry import real, scenes

KEY, LINE = jax.random.key(0), jf.geometry.Line()
shared = pytest.mark.xdist_group("multi-lines")


def lines(rng, count, each, clutter, rows=1024, noise=0.3):
    """Lines through one point, the hardest place for them; padded with NaN."""
    angles = rng.uniform(0, np.pi) + np.arange(count) * np.pi / max(count, 1)
    parts = [scenes.line(rng, each, 1, angle, noise)[0] for angle in angles]
    points = np.concatenate([*parts, rng.uniform(0, 100, (clutter, 2))])
    truth = np.r_[np.repeat(1 + np.arange(count), each), np.zeros(clutter, int)]
    padded = np.pad(points, [(0, rows - len(points)), (0, 0)], constant_values=np.nan)
    return padded, np.arange(rows) < len(points), truth


@shared
@pytest.mark.parametrize(
    ("count", "each", "clutter"), [(1, 900, 100), (2, 30, 0), (3, 60, 200), (6, 100, 400)]
)
def test_finds_how_many_lines_there_are(count, each, clutter):
    for seed in range(5):
        points, live, truth = lines(np.random.default_rng(seed), count, each, clutter)
        result = jax.device_get(
            jf.ransac_multi(KEY, LINE, points, threshold=1, weights=live).check()
        )
        assert result.count == count
        assert real.misclassified(result.labels, {"label": truth}) < 11
        assert (result.labels[~live] == -1).all()
        assert np.isnan(result.value.offset[count:]).all()
        distances = np.abs(points @ result.value.normal.T - result.value.offset)
        labelled = result.labels >= 0
        assert (distances[labelled, result.labels[labelled]] <= 1 + 1e-4).all()
        assert (np.abs(50 * result.value.normal.sum(1) - result.value.offset)[:count] < 0.3).all()


@shared
@pytest.mark.parametrize("count", [20, 200, 1024])
def test_noise_holds_no_structure(count):
    rng, live = np.random.default_rng(0), np.arange(1024) < count
    for points in (*rng.uniform(0, 100, (5, 1024, 2)), *rng.normal(0, 20, (5, 1024, 2))):
        result = jf.ransac_multi(KEY, LINE, points, threshold=1, weights=live)
        assert (result.status, result.count) == (jf.Status.NO_MATCH, 0)
        assert (result.labels == -1).all()


@pytest.mark.slow
def test_clutter_between_real_circles_makes_no_more_of_them():
    for seed in range(20, 40):  # in scene 35, two arcs take the smallest circle's rows first
        rng = np.random.default_rng(seed)
        turns = np.exp(1j * rng.uniform(0, 2 * np.pi, (3, 90))).T
        rims = (turns * [3, 2.5, 1.6] + [4 + 4j, 8.5 + 6j, 10 + 3j]).T.ravel()
        points = np.c_[rims.real, rims.imag] + 0.08 * rng.normal(size=(270, 2))
        points = np.r_[points, rng.uniform(0, [12.6, 10], (200, 2))]
        assert jf.ransac_multi(KEY, jf.geometry.Circle(), points, threshold=0.22).count == 3


def test_more_rows_than_are_searched_are_all_labelled():
    points, live, truth = lines(np.random.default_rng(0), 3, 3000, 1000, rows=10_000)
    result = jf.ransac_multi(KEY, LINE, points, threshold=1, max_models=4).check()
    assert result.count == 3
    assert real.misclassified(result.labels, {"label": truth}) < 5
    assert live.all()


@pytest.mark.parametrize(("name", "peer"), [("adelaide_h", 6.8), ("adelaide_f", 11)])
def test_real_scenes_are_segmented_without_being_told_the_number(name, peer, data_folder):
    task = real.TASKS[name]
    pairs = task.pairs(data_folder, range(3))
    size, errors = max(len(pair["x1"]) for pair in pairs), []
    for index, pair in enumerate(pairs):
        _, data, live = task.member(pair, size)
        key = jax.random.key(index)
        result = jf.ransac_multi(key, task.model(), data, threshold=task.threshold, weights=live)
        errors.append(task.error(result.labels, pair))
    assert np.mean(errors) < peer


def test_neighbours_agree_with_a_tree():
    rng = np.random.default_rng(0)
    points, others = (rng.random((count, 2), np.float32) for count in (700, 90))
    live = np.arange(700) % 7 > 0

    @jax.jit
    def search(points, others):
        space = Space(jax.numpy.where(live, points.T, np.inf), [np.float32(1)])
        return space.neighbours(8, np.float32(0), np.uint32(0)).T, space.nearest(others.T)

    neighbours, nearest = jax.device_get(search(points, others))
    tree, rows = KDTree(points[live]), np.flatnonzero(live)
    np.testing.assert_array_equal(nearest, rows[tree.query(others)[1]])
    expected = rows[tree.query(points[live], 9)[1][:, 1:]]
    assert np.mean(neighbours[live, 0] == expected[:, 0]) > 0.99
    assert (neighbours[live, :, None] == expected[:, None]).any(1).mean() > 0.96


@pytest.mark.parametrize(
    ("solve", "count", "options", "message"),
    [
        (jf.ransac, 2**24 + 1, {}, r"16777217 rows.*2\*\*24.*subsample"),
        (
            jf.ransac_multi,
            2**23,
            {"max_models": 64},
            r"536,870,912.*268,435,456.*lower `max_models`",
        ),
        (jf.ransac_hypotheses, 5, {"count": 10**8}, r"6,400,000,000.*268,435,456.*lower `count`"),
    ],
)
def test_what_cannot_fit_is_refused(solve, count, options, message):
    points = jax.ShapeDtypeStruct((count, 2), np.float32)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda points: solve(KEY, LINE, points, threshold=1, **options), points)


@pytest.mark.parametrize("max_models", [0, 2.5, 1000])
def test_a_wrong_limit_is_named(max_models):
    with pytest.raises(ValueError, match="max_models"):
        jf.ransac_multi(KEY, LINE, np.eye(5, 2), threshold=1, max_models=max_models)

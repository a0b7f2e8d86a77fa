"""Points, votes and images, from results that are made by hand so that no solver compiles."""

import numpy as np
import pytest
from matplotlib.colors import to_rgba

import jaxfit as jf
from jaxfit.plot.canvas import UNLABELLED
from jaxfit.voting.line_table import Grid

POINTS = np.array([[0.0, 1], [1, 1], [2, 7]])
BLUE, ORANGE = to_rgba("tab:blue"), to_rgba("tab:orange")


class Claimed(jf.Result):
    inliers: np.ndarray


class Labelled(jf.Result):
    labels: np.ndarray


def colour_of_each_point(ax):
    [dots] = ax.collections
    return dict(zip(map(tuple, dots.get_offsets()), map(tuple, dots.get_facecolors()), strict=True))


def test_inliers_and_their_line(ax):
    value = jf.geometry.Hyperplane(np.array([0.0, 1]), np.array(1.0))
    jf.plot.inliers(POINTS[:, None], Claimed(value, 0, 1, 0, np.array([True, True, False])), ax=ax)
    assert colour_of_each_point(ax) == {(0, 1): BLUE, (1, 1): BLUE, (2, 7): UNLABELLED}
    [line] = ax.lines
    assert line.get_xy1()[1] == line.get_xy2()[1] == 1


def test_structures_past_the_count_are_left_out(ax):
    value = jf.geometry.CircleValue(
        np.array([[0, 0], [5, 6], [np.nan] * 2]), np.array([1, 2, np.nan])
    )
    jf.plot.inliers(POINTS, Labelled(value, 0, 1, 0, np.array([1, -1, 0])), ax=ax)
    assert colour_of_each_point(ax) == {(0, 1): ORANGE, (1, 1): UNLABELLED, (2, 7): BLUE}
    assert [(*ring.center, ring.width) for ring in ax.patches] == [(0, 0, 2), (5, 6, 4)]


def test_a_plain_fit_claims_every_row(ax):
    value = jf.geometry.EllipseValue(np.array([1, 2]), np.array([4, 3]), np.array(np.pi / 6))
    jf.plot.inliers(POINTS, jf.Result(value, 0, 1, 0), ax=ax)
    assert set(colour_of_each_point(ax).values()) == {BLUE}
    [ring] = ax.patches
    np.testing.assert_allclose(
        [*ring.center, ring.width, ring.height, ring.angle], [1, 2, 8, 6, 30]
    )


def test_matches_are_segments_with_outliers_underneath(ax):
    jf.plot.inliers((POINTS, POINTS + 1), [True, False, True], image=np.eye(9), ax=ax)
    [lines] = ax.collections
    assert lines.get_segments()[0].tolist() == [[1, 1], [2, 2]]
    assert list(map(tuple, lines.get_colors())) == [UNLABELLED, BLUE, BLUE]
    assert ax.get_ylim() == (8.5, -0.5)


def test_ellipses_follow_the_covariances(ax):
    mixture = jf.mixture.Gaussians([0.5, 0.5], [[0, 1], [2, 7]], [[[5, 4], [4, 5]], np.eye(2)])
    jf.plot.ellipses(mixture, POINTS, deviations=[2], ax=ax)
    tilted, round_one = ax.patches
    np.testing.assert_allclose([tilted.width, tilted.height, tilted.angle % 180], [12, 4, 45])
    assert (*round_one.center, round_one.width) == (2, 7, 4)
    assert colour_of_each_point(ax) == {(0, 1): BLUE, (1, 1): BLUE, (2, 7): ORANGE}


@pytest.mark.parametrize("form", ["polar", "slope"])
@pytest.mark.parametrize("row", [1, 5, 11])
def test_a_peak_is_ringed_on_its_own_cell(ax, form, row):
    origin, distances = np.array([20.0, 30]), np.arange(-4.0, 5)
    normals = np.asarray(Grid(origin, origin, np.float32(1), 0, 12, 9, form).normals, float)
    votes = np.zeros((12, 9))
    votes[row, 7] = 5
    offset = (distances[7] + normals[row] @ origin) / np.hypot(*normals[row])
    angle = np.arctan2(*normals[row, ::-1])
    value = np.array([[offset, angle] if angle >= 0 else [-offset, angle + np.pi], [np.nan] * 2])
    table = {"accumulator": votes, "normals": normals, "distances": distances, "origin": origin}
    found = jf.voting.LinesResult(value, 0, 1, 0, 5, 1, **table, segments=None, segment_lines=None)
    cells, rings = jf.plot.accumulator(found, ax=ax).collections
    np.testing.assert_array_equal(cells.get_array(), votes.T)
    np.testing.assert_allclose(rings.get_offsets(), [[angle, 3]], atol=1e-6)
    with pytest.raises(ValueError, match="accumulator=True"):
        jf.plot.accumulator(found.replace(accumulator=None), ax=ax)


def test_a_table_of_shifts_is_centred_on_zero(ax):
    table = {"votes": 1, "count": 1, "confidence": 1, "accumulator": np.eye(5, 7)}
    jf.plot.accumulator(jf.voting.DisplacementResult(np.array([3, -2]), 0, 1, 0, **table), ax=ax)
    assert list(ax.images[0].get_extent()) == [-3.5, 3.5, 2.5, -2.5]
    assert ax.collections[0].get_offsets().tolist() == [[3, -2]]


def test_detections_of_each_kind(ax):
    jf.plot.detections([[30, 0], [np.nan] * 2], np.zeros((40, 50)), ax=ax)
    jf.plot.detections([[5, 6, 70]], ax=ax)
    jf.plot.detections([[10, 20, np.pi / 2, 2]], ax=ax)
    jf.plot.detections([[10, 20, 8, 2, np.pi / 2]], ax=ax)
    (line, pose), (circle, rectangle) = ax.lines, ax.patches
    assert line.get_xy1()[0] == line.get_xy2()[0] == 30
    assert (*circle.center, circle.width) == (5, 6, 140)
    np.testing.assert_allclose(pose.get_xydata(), [[10, 20], [10, 40]])
    np.testing.assert_allclose(np.sort(rectangle.get_corners(), 0)[[0, -1]], [[9, 16], [11, 24]])
    assert ax.get_xlim() == (-0.5, 49.5)


def test_flow_has_a_hue_a_direction(ax):
    motion = np.array([[[2, 0], [-1, 0], [0, 0], [np.nan, 0]]])
    jf.plot.flow(jf.Result(motion, 0, 1, 0), limit=2, ax=ax)
    np.testing.assert_allclose(
        ax.images[0].get_array(), [[[1, 0, 0], [0.5, 1, 1], [1, 1, 1], [0, 0, 0]]]
    )
    assert ax.collections[0].U.tolist() == [2, -1, 0, 0]


def test_no_motion_is_white(ax):
    jf.plot.flow(np.zeros((3, 3, 2)), arrows=0, ax=ax)
    assert (ax.images[0].get_array() == 1).all()
    assert not ax.collections


@pytest.mark.parametrize("white", [1.0, 255, 65535])
def test_labels_lie_over_an_image_in_any_units(ax, white):
    jf.plot.labels([[0, 1, -1]], np.array([[[white, 0, 0]] * 3]), alpha=0.5, ax=ax)
    below, above = (image.get_array()[0].tolist() for image in ax.images)
    assert below[0] == [1, 0, 0]
    assert above[:2] == [[*BLUE[:3], 0.5], [*ORANGE[:3], 0.5]]
    assert above[2][3] == 0


def test_landmarks_and_their_mesh(ax):
    for _ in range(2):  # a second set must not turn the picture over again
        jf.plot.landmarks(jf.Result(POINTS, 0, 1, 0), triangles=[[0, 1, 2]], ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), POINTS)
    np.testing.assert_array_equal(ax.collections[0].get_segments(), [POINTS[[0, 1, 2, 0]]])
    assert ax.yaxis_inverted()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.plot.inliers(np.ones((3, 3)), [0, 0, 0]), r"`data` must have shape \(n, 2\)"),
        (lambda: jf.plot.inliers((POINTS, POINTS[:2]), [0, 0, 0]), r"`data\[1\]`"),
        (lambda: jf.plot.inliers(POINTS, [True]), r"`result` must have shape \(3,\)"),
        (lambda: jf.plot.ellipses(POINTS), "Gaussians"),
        (lambda: jf.plot.accumulator(jf.Result(0, 0, 1, 0)), "must have `accumulator`"),
        (lambda: jf.plot.detections(np.ones((2, 6))), "`result` must have shape"),
        (lambda: jf.plot.flow(np.ones((2, 4, 4))), r"\(H, W, 2\)"),
        (lambda: jf.plot.labels([[0.5]]), "whole numbers"),
        (lambda: jf.plot.labels([[0]], np.eye(2)), "`image` has shape"),
        (lambda: jf.plot.labels([[0]], np.eye(1), alpha=2), "`alpha`"),
        (lambda: jf.plot.landmarks(POINTS, triangles=[[0, 1, 3]]), "`triangles`"),
        (lambda: jf.plot.landmarks(POINTS, np.ones((4, 4, 2))), "`image` must have shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

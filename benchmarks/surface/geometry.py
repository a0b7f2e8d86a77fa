"""Geometric fits, with and without sampling."""

import cv2
import numpy as np
import skimage.measure

import jaxfit as jf
from benchmarks.surface.job import KEY, Job, rms, rows_of, solver
from tests.geometry import scenes

HOMOGRAPHY, LINE = jf.geometry.Homography(), jf.geometry.Line()


def _homography(rng, count, share, solve, method):
    x1, x2, truth, _ = scenes.matches(rng, count, share)
    return Job(
        (x1, x2),
        lambda *pair: solve(pair),
        lambda matrix: rms(scenes.transfer(matrix, x1), scenes.transfer(truth, x1)),
        "OpenCV",
        lambda *pair: cv2.findHomography(*pair, method, 3.0, confidence=0.999)[0],
        double=False,
    )


@solver("ransac")
def ransac(rng, large):
    def solve(pair):
        return jf.ransac(KEY, HOMOGRAPHY, pair, threshold=3)

    return _homography(rng, rows_of(large, 300, 20_000), 0.4, solve, cv2.USAC_FAST)


@solver("geometry.Model.fit")
def fit(rng, large):
    return _homography(rng, rows_of(large, 50, 100_000), 1, HOMOGRAPHY.fit, 0)


@solver("ransac_multi")
def three_lines(rng, large):
    made = [scenes.line(rng, rows_of(large, 100, 3000), 0.8, angle) for angle in (0.2, 1.2, 2.2)]
    points, truth = np.concatenate([line[0] for line in made]), np.array([line[1] for line in made])

    def one_by_one(points):
        normals = []
        for _ in made:
            line, inliers = skimage.measure.ransac(
                points, skimage.measure.LineModelND, 2, 1.5, stop_probability=0.999, rng=0
            )
            points = points[~inliers]
            normals.append(line.direction[::-1] * [1, -1])
        return jf.geometry.Hyperplane(np.array(normals), None)

    return Job(
        (points,),
        lambda points: jf.ransac_multi(KEY, LINE, points, threshold=1.5, max_models=3),
        lambda found: np.arccos(
            np.abs(truth @ np.asarray(found.normal).T).max(1).clip(0, 1)
        ).mean(),
        "scikit-image",
        one_by_one,
    )


@solver("ransac_hypotheses")
def hypotheses(rng, large):
    points, normal, *_ = scenes.line(rng, rows_of(large, 200, 20_000), 0.5)
    return Job(
        (points,),
        lambda points: jf.ransac_hypotheses(KEY, LINE, points, threshold=1.5),
        lambda found: np.arccos(min(np.nanmax(np.abs(np.asarray(found.normal) @ normal)), 1)),
        moving=None,
    )

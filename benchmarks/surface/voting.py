"""Edges and voting. The error is against the made truth, unless it says otherwise."""

import cv2
import numpy as np
from scipy import ndimage

import jaxfit as jf
from benchmarks.surface.images import frames, patches
from benchmarks.surface.job import Job, side_of, solver
from tests.voting import scenes

voting = jf.voting


@solver("voting.displacement")
def displacement(rng, large):
    shift = rng.uniform(-5, 5, 2)
    return Job(
        frames(rng, side_of(large, 64, 512), shift[:, None, None]),
        voting.displacement,
        lambda found: np.linalg.norm(np.asarray(found) - shift),
        "(OpenCV phaseCorrelate)",
        lambda *pair: cv2.phaseCorrelate(*pair)[0],
        double=False,
    )


def _as_photograph(rng, image):
    return rng.normal(50 + 150 * image, 4).clip(0, 255).astype(np.uint8)


def _canny(image):
    return cv2.Canny(cv2.GaussianBlur(image, (0, 0), 1), 25, 50, L2gradient=True)


def _edges(rng, large, solve, peer):
    """The error is the share of true edges without a found one beside them, plus the reverse."""
    clean = patches(rng, large)
    truth = ndimage.grey_dilation(clean, (2, 2)) != ndimage.grey_erosion(clean, (2, 2))

    def error(found):
        pair = np.asarray(found) > 0, truth
        return sum(np.mean(~ndimage.maximum_filter(a, 5)[b]) for a, b in (pair, pair[::-1]))

    return Job((_as_photograph(rng, clean),), solve, error, "OpenCV", peer, None)


@solver("voting.canny")
def canny(rng, large):
    return _edges(rng, large, voting.canny, _canny)


@solver("voting.gradient_threshold")
def gradient_threshold(rng, large):
    def sobel(image):
        smooth = cv2.GaussianBlur(image, (0, 0), 1)
        return cv2.magnitude(*(cv2.Sobel(smooth, cv2.CV_32F, k, 1 - k) for k in (0, 1))) > 40

    return _edges(rng, large, lambda image: voting.gradient_threshold(image, threshold=5), sobel)


def _nearest(found, truth):
    """The mean distance from each true row to the nearest one found."""
    rows = np.asarray(found, float)[:, None, : truth.shape[1]]
    return np.nanmin(np.linalg.norm(rows - truth, axis=-1), 0, initial=100).mean()


@solver("voting.lines")
def lines(rng, large):
    side = side_of(large, 128, 800)
    angles, (y, x) = rng.uniform(0.1, 0.4, 4) + 0.7 * np.arange(4), np.indices((side, side))
    normals = np.c_[np.cos(angles), np.sin(angles)]
    offsets = (normals * rng.uniform(0.3, 0.7, (4, 2)) * side).sum(1)
    steps = [
        np.clip(x * c + y * s - d + 0.5, 0, 1) for (c, s), d in zip(normals, offsets, strict=True)
    ]
    return Job(
        (_as_photograph(rng, sum(steps) / 4),),
        lambda image: voting.lines(voting.canny(image)),
        lambda found: _nearest(found * np.array([1, side]), np.c_[offsets, angles * side]),
        "OpenCV",
        lambda image: cv2.HoughLines(_canny(image), 1, np.pi / 360, side // 5).reshape(-1, 2)[:20],
        None,
    )


@solver("voting.circles")
def circles(rng, large):
    side = side_of(large, 128, 800)
    centres = (np.indices((2, 2)).reshape(2, -1).T + rng.uniform(0.45, 0.55, (4, 2))) * side / 2
    truth = np.c_[centres, rng.uniform(0.08, 0.2, 4) * side]
    radii = side // 16, side // 4

    def alternative(image):
        method = cv2.HOUGH_GRADIENT_ALT
        return cv2.HoughCircles(image, method, 1.5, 20, None, 300, 0.9, *radii).reshape(-1, 3)

    return Job(
        (_as_photograph(rng, sum(scenes.disc((side, side), *row) for row in truth)),),
        lambda image: voting.circles(image, radii=radii),
        lambda found: _nearest(found, truth),
        "OpenCV",
        alternative,
        None,
    )


def _outlines(scene, large, solve):
    """A large image is four scenes. The error is that of the centres."""
    corners = 256 * np.indices((side_of(large, 1, 2),) * 2).reshape(2, -1).T
    image, centres = np.zeros(corners[-1] + 256, np.float32), []
    for x, y in corners:
        image[y : y + 256, x : x + 256], truth = scene()
        centres.append(truth[:, :2] + [x, y])
    return Job((image,), solve, lambda found: _nearest(found, np.concatenate(centres)))


@solver("voting.rectangles")
def rectangles(rng, large):
    return _outlines(
        lambda: scenes.rectangle_scene(rng),
        large,
        lambda image: voting.rectangles(
            image, max_rectangles=max(5 * side_of(large, 1, 2) ** 2, 10)
        ),
    )


@solver("voting.shapes")
def shapes(rng, large):
    template = scenes.template(name := next(iter(scenes.TEMPLATES))).astype(np.float32)
    return _outlines(
        lambda: scenes.shape_scene(rng, name),
        large,
        lambda image: voting.shapes(
            image, template, max_shapes=max(5 * side_of(large, 1, 2) ** 2, 10)
        ),
    )

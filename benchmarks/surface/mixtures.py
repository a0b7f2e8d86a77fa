"""Mixtures, segmentations and appearance models. A mixture's error is its mean cost a row."""

import functools

import cv2
import jax.numpy as jnp
import jax.scipy.stats
import numpy as np
from sklearn.mixture import GaussianMixture

import jaxfit as jf
from benchmarks.surface.images import texture
from benchmarks.surface.job import KEY, Job, rows_of, side_of, solver
from tests.appearance import scenes as leaves
from tests.mixture import scenes
from tests.segmentation.scenes import iou


def _cost(result):
    """In place of the components, which each library holds differently."""
    return result.replace(value=(result.value, result.log_likelihood))


def _mean_cost(rows):
    return lambda value: -value[1] / rows


@solver("mixture.gaussians")
def gaussians(rng, large):
    points, _ = scenes.blobs(rng, rows_of(large, 300, 50_000), 4, 5)

    def peer(points):
        return None, GaussianMixture(5, random_state=0).fit(points).lower_bound_ * len(points)

    def solve(points):
        return _cost(jf.mixture.gaussians(KEY, points, components=5))

    return Job((points,), solve, _mean_cost(len(points)), "scikit-learn", peer, double=False)


@solver("mixture.regressions")
def regressions(rng, large):
    A = np.c_[np.ones(rows := rows_of(large, 200, 50_000)), rng.normal(size=rows)]
    b = rng.normal(rng.choice([-1, 2], rows) * A[:, 1], 0.3)
    return Job(
        (A, b),
        lambda *data: _cost(jf.mixture.regressions(KEY, *data, components=2)),
        _mean_cost(rows),
    )


@solver("mixture.lines")
def lines(rng, large):
    points = scenes.crossing_lines(rng, rows_of(large, 50, 10_000))[0]
    return Job(
        (points,), lambda x: _cost(jf.mixture.lines(KEY, x, components=4)), _mean_cost(len(points))
    )


@solver("mixture.em")
def em(rng, large):
    values = rng.normal(rng.choice([-3, 0, 4], rows_of(large, 200, 100_000)))
    family = jax.scipy.stats.norm.logpdf, lambda x, weights: jnp.sum(weights * x)
    return Job(
        (values,),
        lambda x: _cost(jf.mixture.em(KEY, *family, x, components=3)),
        _mean_cost(len(values)),
    )


def _blob(rng, large):
    side = side_of(large, 64, 400)
    y, x = np.indices((side, side)) / side - 0.5
    inside = np.hypot(x, y) + 0.1 * texture(rng, side, side / 20) < 0.33
    shades = np.stack([texture(rng, side, 3) for _ in "rgb"], -1)
    colours = np.where(inside[..., None], [150, 60, 40], [60, 110, 70]) + 70 * shades
    return rng.normal(colours, 8).clip(0, 255).astype(np.uint8), inside


@solver("segmentation.regions")
def regions(rng, large):
    image, inside = _blob(rng, large)
    return Job(
        (image,),
        lambda image: jf.segmentation.regions(KEY, image, components=2),
        lambda labels: min(np.mean(labels == inside), np.mean(labels != inside)),
        "scikit-learn",
        lambda image: (
            GaussianMixture(2, random_state=0)
            .fit_predict(image.reshape(-1, 3))
            .reshape(inside.shape)
        ),
        None,
    )


@solver("segmentation.grabcut")
def grabcut(rng, large):
    image, inside = _blob(rng, large)
    low, high = len(image) // 8, len(image) * 7 // 8

    def peer(image):
        box = low, low, high - low, high - low
        return cv2.grabCut(image, None, box, None, None, 2, cv2.GC_INIT_WITH_RECT)[0] & 1

    def solve(image):
        return jf.segmentation.grabcut(KEY, image, box=(low, low, high, high))

    return Job((image,), solve, lambda labels: 1 - iou(labels, inside), "OpenCV", peer, None)


@solver("segmentation.motion_layers")
def motion_layers(rng, large):
    _, inside = _blob(rng, large)
    back, front = (texture(rng, len(inside), 1.5) for _ in range(2))
    moved = np.where(np.roll(inside, 2, 1), np.roll(front, 2, 1), np.roll(back, 1, 0))
    return Job(
        (np.stack([np.where(inside, front, back), moved]),),
        lambda frames: jf.segmentation.motion_layers(KEY, frames, layers=2),
        lambda labels: min(np.mean(labels == inside), np.mean(labels != inside)),
        moving=None,
    )


@solver("appearance.search")
def search(rng, large):
    size = (side_of(large, 64, 192),) * 2
    model = _trained(size)
    image, truth = leaves.leaf(rng, size)
    return Job(
        (truth + size[0] * rng.uniform(-0.04, 0.04, 2), image),
        lambda start, image: jf.appearance.search(model, image, start),
        lambda found: leaves.error(found, truth),
    )


@functools.cache
def _trained(size):
    return jf.appearance.train(*leaves.leaves(0, 40, size), resolution=min(size[0] // 3, 64))

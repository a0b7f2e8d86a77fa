"""Markov random fields. The error is the energy, unless it says otherwise."""

import functools

import cv2
import gco
import numpy as np

import jaxfit as jf
from benchmarks import peers
from benchmarks.mrf import pymaxflow
from benchmarks.surface.images import texture
from benchmarks.surface.job import Job, side_of, solver

STRENGTH = 30


def _noisy_labels(rng, large, count):
    side = side_of(large, 48, 384)
    truth = np.minimum(texture(rng, side, side / 12) * count, count - 1).astype(int)
    unary = np.rint(
        40 * (np.arange(count) != truth[..., None]) + 25 * rng.normal(size=(side, side, count))
    )
    return unary - unary.min(-1, keepdims=True), truth


def _potts(rng, large, count, method, rival, peer):
    unary, _ = _noisy_labels(rng, large, count)

    def energy(labels):
        labels = np.reshape(np.asarray(labels, int), unary.shape[:2])
        jumps = sum(np.count_nonzero(np.diff(labels, axis=axis)) for axis in (0, 1))
        return np.take_along_axis(unary, labels[..., None], -1).sum() + STRENGTH * jumps

    def solve(unary):
        return method(jf.mrf.Grid(unary, jf.mrf.Potts(STRENGTH)))

    return Job((unary,), solve, energy, rival, lambda u: peer(u.astype(np.int32)), None, False)


@solver("mrf.graph_cut")
def graph_cut(rng, large):
    def peer(unary):
        height, width, _ = unary.shape
        edges = (np.full(shape, STRENGTH) for shape in ((height, width - 1), (height - 1, width)))
        return pymaxflow(unary, list(edges))

    return _potts(rng, large, 2, jf.mrf.graph_cut, "PyMaxflow", peer)


def _against_gco(name, rival, algorithm="expansion"):
    table = STRENGTH * (1 - np.eye(6, dtype=np.int32))

    def peer(unary):
        return gco.cut_grid_graph_simple(unary, table, algorithm=algorithm)

    method = getattr(jf.mrf, name)
    solver(f"mrf.{name}")(lambda rng, large: _potts(rng, large, 6, method, rival, peer))


_against_gco("alpha_expansion", "gco")
_against_gco("alpha_beta_swap", "gco", "swap")
_against_gco("trws", "gco")
for name in ("belief_propagation", "mean_field", "icm"):
    _against_gco(name, "(gco)")


@solver("mrf.dense_crf")
def dense_crf(rng, large):
    """The error is the share of wrong labels."""
    unary, truth = _noisy_labels(rng, large, 4)
    colours = rng.normal(rng.uniform(40, 215, (4, 3))[truth], 8).clip(0, 255).astype(np.uint8)

    @functools.cache  # sent to the worker once, and not timed
    def prepare_peer():
        return peers.prepare_call("prepare_dense_crf", unary / 20, colours)

    def solve(image, unary):
        return jf.mrf.dense_crf(unary, image, color_scale=13)

    job = Job((colours, unary / 20), solve, lambda x: np.mean(x != truth), moving=None)
    if peers.is_available():
        job.rival, job.peer = "pydensecrf", lambda *_: prepare_peer()()
    return job


@solver("mrf.stereo")
def stereo(rng, large):
    """The error is the share of pixels, away from the left edge, that are off by more than one."""
    side = side_of(large, 64, 320)
    truth = 2 + (texture(rng, side, side / 6) * 3).astype(int) * 3
    right = (255 * texture(rng, side, 1)).astype(np.uint8)
    left = np.take_along_axis(right, np.maximum(np.arange(side) - truth, 0), 1)
    matcher = cv2.StereoSGBM.create(0, 16, 3, 72, 288)
    return Job(
        (left, right),
        lambda *pair: jf.mrf.stereo(*pair, disparities=16),
        lambda found: np.mean(np.abs(found - truth)[:, 16:] > 1),
        "(OpenCV SGBM)",
        lambda *pair: matcher.compute(*pair) / 16,
        None,
    )

"""`ransac` on made scenes, against OpenCV, PoseLib and scikit-image."""

import cv2
import jax
import numpy as np
import skimage

import jaxfit as jf
from benchmarks import peers
from benchmarks.harness import Contender
from tests.geometry import scenes

THRESHOLD = 3.0


def ours(key, x1, x2):
    model = jf.geometry.Homography()
    result = jf.ransac(key, model, (x1, x2), threshold=THRESHOLD)
    return result.value, result.ok


def opencv(method, confidence):
    def fit(x1, x2):
        options = {"maxIters": 10_000, "confidence": confidence}
        matrix, _ = cv2.findHomography(x1, x2, method, THRESHOLD, **options)
        return (np.eye(3), False) if matrix is None else (matrix, True)

    return fit


def prepare_poselib(x1, x2):
    options = {"max_reproj_error": THRESHOLD, "max_iterations": 10_000, "min_iterations": 100}
    problems = list(zip(x1, x2, strict=True))
    run = peers.prepare_call("prepare_poselib", "estimate_homography", problems, options)
    return lambda: (run(), [True] * len(problems))


def _one_by_one(fit, *columns):
    return lambda: tuple(
        zip(*(jax.block_until_ready(fit(*row)) for row in zip(*columns, strict=True)), strict=True)
    )


def _distances(output, sources, targets):
    """The mean transfer error of each pair; infinite where the fit was not ok."""
    rows = zip(*map(np.asarray, output), sources, targets, strict=True)
    return np.array(
        [
            np.linalg.norm(scenes.transfer(h, a) - b, axis=1).mean() if ok else np.inf
            for h, ok, a, b in rows
        ]
    )


def _made(count, share, pairs=128):
    rng = np.random.default_rng(1)
    x1, x2, truths, good = zip(
        *(scenes.matches(rng, count, share) for _ in range(pairs)), strict=True
    )
    sources = [a[inliers] for a, inliers in zip(x1, good, strict=True)]
    targets = list(map(scenes.transfer, truths, sources))
    x1, x2, keys = np.float32(x1), np.float32(x2), jax.random.split(jax.random.key(0), pairs)
    batched, each_key = jf.batch(ours), list(keys)

    def quality(output):
        return f"mean error {_distances(output, sources, targets).mean():.4f} px"

    runs = {
        "jaxfit, jf.batch": lambda: batched(keys, x1, x2),
        "jaxfit, jit": _one_by_one(jax.jit(ours), each_key, x1, x2),
        "jaxfit, plain call": _one_by_one(ours, each_key, x1, x2),
        # OpenCV's default confidence is its fastest that loses no accuracy here.
        "USAC_FAST": _one_by_one(opencv(cv2.USAC_FAST, 0.995), x1, x2),
    }
    if peers.is_available():
        runs["PoseLib"] = prepare_poselib(x1, x2)
    return [Contender(name, run, quality, pairs) for name, run in runs.items()]


def _shape(model, theirs, data, exact):
    key, threshold = jax.random.key(0), 2.0

    def plain(data=data):
        return jf.ransac(key, model, data, threshold=threshold)

    def scikit_image():
        options = {"max_trials": 10_000, "stop_probability": 0.999, "rng": 0}
        return skimage.measure.ransac(data, theirs, model.sample_size, threshold, **options)[0]

    def own_error(result):
        return f"mean error {model.residuals(result.value, exact).mean():.4f}"

    def their_error(fitted):
        distances = (
            fitted.residuals(*exact) if isinstance(exact, tuple) else fitted.residuals(exact)
        )
        return f"mean error {np.abs(distances).mean():.4f}"

    compiled = jax.jit(plain)
    return [
        Contender("jaxfit, jit", lambda: compiled(data), own_error),
        Contender("jaxfit, plain call", plain, own_error),
        Contender("scikit-image", scikit_image, their_error),
    ]


def half_inliers():
    """Homography, 1,000 matches, 50% inliers; times are a pair"""
    return _made(1000, 0.5)


def fifth_inliers():
    """Homography, 2,000 matches, 20% inliers; times are a pair"""
    return _made(2000, 0.2, pairs=64)


def line():
    """Line, 1,000 points, 50% inliers"""
    data, exact = (
        scenes.line(np.random.default_rng(1), 1000, *how)[0] for how in [(0.5,), (1, 0.5, 0)]
    )
    return _shape(jf.geometry.Line(), skimage.measure.LineModelND, data, exact)


def circle():
    """Circle, 1,000 points, 50% inliers"""
    data, exact, _ = scenes.noisy("Circle", np.random.default_rng(1), 1000, 0.5)
    return _shape(jf.geometry.Circle(), skimage.measure.CircleModel, data, exact)


def affine():
    """Affine map, 1,000 matches, 50% inliers"""
    data, exact, _ = scenes.noisy("Affine2", np.random.default_rng(1), 1000, 0.5)
    return _shape(jf.geometry.Affine(), skimage.transform.AffineTransform, data, exact)


CASES = [half_inliers, fifth_inliers, line, circle, affine]

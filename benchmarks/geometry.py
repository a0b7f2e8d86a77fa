"""`ransac` and `ransac_multi` on real scenes, against PoseLib, OpenCV and SupeRANSAC."""

import cv2
import jax
import numpy as np

import jaxfit as jf
from benchmarks import peers
from benchmarks.harness import Contender, data_folder
from tests.geometry import real

# Quality is the mean over this many row orders and keys. Times are on the first order.
KEYS = 20
LIMITS = {"max_iterations": 10_000, "min_iterations": 100, "success_prob": 0.9999}
POSELIB_ESTIMATORS = {
    jf.geometry.Homography: "estimate_homography",
    jf.geometry.Fundamental: "estimate_fundamental",
    jf.geometry.Essential: "estimate_relative_pose",
    jf.geometry.AbsolutePose: "estimate_absolute_pose",
}


def _camera(matrix, size):
    numbers = [matrix[0, 0], matrix[1, 1], matrix[0, 2], matrix[1, 2]]
    return {"model": "PINHOLE", "width": int(size[0]), "height": int(size[1]), "params": numbers}


def _get_poselib_options(task):
    """PoseLib's default of at least 1,000 iterations is slower, and no more accurate here."""
    return {"max_epipolar_error": task.threshold, "max_reproj_error": task.threshold, **LIMITS}


def _prepare_in_worker(*request):
    run = peers.prepare_call(*request)
    return lambda: [(value, True) for value in run()]


def prepare_poselib(task, pairs):
    """Return a function that gives a `(value, ok)` per pair, like each `prepare_` function here."""
    problems = [
        [pair[name] for name in task.data]
        + [_camera(pair[name], pair[name.replace("K", "size")]) for name in task.cameras]
        for pair in pairs
    ]
    estimator_name, options = POSELIB_ESTIMATORS[task.model], _get_poselib_options(task)
    return _prepare_in_worker("prepare_poselib", estimator_name, problems, options)


def prepare_usac_magsac(task, pairs):
    options = {"maxIters": 10_000, "confidence": 0.9999}
    find = cv2.findHomography if task.model is jf.geometry.Homography else cv2.findFundamentalMat

    def solve_pair(pair):
        matrix = find(pair["x1"], pair["x2"], cv2.USAC_MAGSAC, task.threshold, **options)[0]
        return matrix, matrix is not None

    return lambda: [solve_pair(pair) for pair in pairs]


def prepare_superansac(task, pairs):
    problems = [
        (np.c_[pair["x1"], pair["x2"]], np.r_[pair["size1"], pair["size2"]].tolist())
        for pair in pairs
    ]
    return _prepare_in_worker("prepare_superansac", problems, task.threshold)


def prepare_sequential_poselib(task, pairs):
    """PoseLib, told how many structures there are: fit, remove the inliers, and repeat."""
    problems = [(pair["x1"], pair["x2"], pair["label"].max()) for pair in pairs]
    estimator_name, options = POSELIB_ESTIMATORS[task.model], _get_poselib_options(task)
    return _prepare_in_worker(
        "prepare_sequential_poselib", estimator_name, problems, options, task.threshold
    )


POSELIB = {"PoseLib": prepare_poselib}
USAC_MAGSAC = {"USAC_MAGSAC": prepare_usac_magsac}


def _contenders(name, baselines, orders=5, fit=None, describe="mAA {:.3f}"):
    task, folder = real.TASKS[name], data_folder()
    fit, pairs = fit or task.fit, task.pairs(folder, [0])
    stacked = task.arguments(pairs)
    keys = jax.random.split(jax.random.key(0), len(pairs))
    batched, alone = jf.batch(fit), jax.jit(fit)
    members = list(zip(keys, real.unstack(stacked), strict=True))

    def summary(outputs, pairs):
        errors = task.errors(outputs, pairs)
        return describe.format(
            errors.mean() if task.error is real.misclassified else task.accuracy(errors)
        )

    def over_all_keys(_):
        outputs = []
        for seed in range(KEYS):
            keys = jax.random.split(jax.random.key(seed), len(pairs))
            outputs += real.unstack(batched(keys, *task.arguments(task.pairs(folder, [seed]))))
        return f"{summary(outputs, task.pairs(folder, range(KEYS)))}, {KEYS} keys"

    def peer(label, prepare):
        def quality(outputs):
            more = task.pairs(folder, range(1, orders))
            outputs = outputs + prepare(task, more)()
            return f"{summary(outputs, pairs + more)}, {orders} row orders"

        return Contender(label, prepare(task, pairs), quality, len(pairs))

    def one_by_one():
        return [jax.block_until_ready(alone(key, *member)) for key, member in members]

    return [
        Contender("jaxfit, jf.batch", lambda: batched(keys, *stacked), over_all_keys, len(pairs)),
        Contender(
            "jaxfit, jit", one_by_one, lambda out: f"{summary(out, pairs)}, 1 key", len(pairs)
        ),
        *(
            peer(label, prepare)
            for label, prepare in baselines.items()
            if label in USAC_MAGSAC or peers.is_available()
        ),
    ]


def _several(name):
    task = real.TASKS[name]

    def fit(key, _cameras, data, live):
        result = jf.ransac_multi(key, task.model(), data, threshold=task.threshold, weights=live)
        return result.labels, True

    baselines = {"PoseLib, given the number": prepare_sequential_poselib}
    return _contenders(name, baselines, fit=fit, describe="{:.1f}% misclassified")


def homogr():
    """Homography, the 11 `homogr` pairs"""
    return _contenders("homogr", USAC_MAGSAC | POSELIB)


def evd():
    """Homography, the 10 extreme-view pairs"""
    return _contenders("evd", USAC_MAGSAC | POSELIB)


def kusvod2():
    """Fundamental matrix, the 11 `kusvod2` pairs"""
    return _contenders("kusvod2", USAC_MAGSAC | POSELIB)


def essential():
    """Relative pose, the 65 Strecha pairs"""
    return _contenders("essential", POSELIB, orders=2)


def fundamental():
    """Fundamental matrix, the 65 Strecha pairs"""
    return _contenders("fundamental", POSELIB | {"SupeRANSAC": prepare_superansac}, orders=2)


def pose():
    """Absolute pose, the 31 Strecha views"""
    return _contenders("pose", POSELIB)


def planes():
    """Several homographies, the 11 Adelaide pairs"""
    return _several("adelaide_h")


def motions():
    """Several fundamental matrices, the 13 Adelaide pairs"""
    return _several("adelaide_f")


CASES = [homogr, evd, kusvod2, essential, fundamental, pose, planes, motions]

"""PoseLib, SupeRANSAC, Ceres and pydensecrf behind a pipe, on Python 3.11 without JAX.

Requests and responses are pickles. `("prepare", name, *args)` calls the function `name`, stores the
function that it returns, and responds with its index. `("run", index)` responds with the result of
that function.
"""

import os
import pickle
import sys

import numpy as np
import poselib
import pycolmap
import pysuperansac
from pydensecrf import densecrf
from scipy.spatial.transform import Rotation

_MIN_STRUCTURE_SIZE = 15


def prepare_poselib(estimator_name, problems, options):
    """Solve each problem, a tuple of arguments, for a matrix or a (rotation, translation)."""
    estimate = getattr(poselib, estimator_name)

    def solve_problem(problem):
        model = estimate(*problem, options)[0]
        return (model.R, model.t) if isinstance(model, poselib.CameraPose) else model

    return lambda: [solve_problem(problem) for problem in problems]


def _compute_transfer_distances(matrix, x1, x2):
    mapped = np.c_[x1, np.ones(len(x1))] @ matrix.T
    return np.linalg.norm(mapped[:, :2] / mapped[:, 2:] - x2, axis=1)


def _compute_sampson_distances(matrix, x1, x2):
    first, second = (np.c_[x, np.ones(len(x))] for x in (x1, x2))
    forward, backward = first @ matrix.T, second @ matrix
    gradient_norms = np.linalg.norm(np.c_[forward[:, :2], backward[:, :2]], axis=1)
    return np.abs(np.sum(forward * second, 1)) / gradient_norms


def prepare_sequential_poselib(estimator_name, problems, options, threshold):
    """Label each (x1, x2, structure_count) by sequential RANSAC: fit, remove inliers, repeat."""
    estimate = getattr(poselib, estimator_name)
    compute_distances = {
        "estimate_homography": _compute_transfer_distances,
        "estimate_fundamental": _compute_sampson_distances,
    }[estimator_name]

    def label_matches(x1, x2, structure_count):
        labels = np.full(len(x1), -1)
        for index in range(structure_count):
            is_unlabeled = labels < 0
            if is_unlabeled.sum() >= _MIN_STRUCTURE_SIZE:
                matrix = estimate(x1[is_unlabeled], x2[is_unlabeled], options)[0]
                labels[is_unlabeled & (compute_distances(matrix, x1, x2) <= threshold)] = index
        return labels

    return lambda: [label_matches(*problem) for problem in problems]


def prepare_superansac(problems, threshold):
    """Estimate a fundamental matrix for each (matches, image_sizes)."""
    settings = pysuperansac.RANSACSettings()
    settings.sampler = pysuperansac.SamplerType.Uniform
    settings.inlier_threshold, settings.confidence = threshold, 0.9999
    settings.max_iterations, settings.min_iterations = 10_000, 100
    return lambda: [
        pysuperansac.estimateFundamentalMatrix(matches, image_sizes, [], settings)[0]
        for matches, image_sizes in problems
    ]


def prepare_ceres(camera_index, point_index, observations, cameras, points, solver_name):
    """Build COLMAP's bundle adjuster. A run returns (initial_cost, final_cost, step_count)."""
    flip = np.diag([1.0, -1, -1])  # COLMAP's cameras look along +z
    scene, config = pycolmap.Reconstruction(), pycolmap.BundleAdjustmentConfig()
    tracks = [pycolmap.Track() for _ in points]
    poses, intrinsics = [], []
    for index, camera in enumerate(cameras):
        rows = np.flatnonzero(camera_index == index)
        rotation = pycolmap.Rotation3d(flip @ Rotation.from_rotvec(camera[:3]).as_matrix())
        poses.append(pycolmap.Rigid3d(rotation, flip @ camera[3:6]))
        params = [camera[6], 0, 0, *camera[7:]]
        intrinsics.append(params)
        scene.add_camera_with_trivial_rig(
            pycolmap.Camera(model="RADIAL", width=1, height=1, params=params, camera_id=index)
        )
        pixels = observations[rows] * [1, -1]
        scene.add_image_with_trivial_frame(pycolmap.Image("", pixels, index, index), poses[-1])
        config.add_image(index)
        for keypoint_index, point in enumerate(point_index[rows]):
            tracks[point].add_element(index, keypoint_index)
    point_ids = list(map(scene.add_point3D, points, tracks))
    scene_points = list(map(scene.point3D, point_ids))

    options = pycolmap.BundleAdjustmentOptions(print_summary=False)
    options.ceres.auto_select_solver_type = False
    options.ceres.min_num_residuals_for_cpu_multi_threading = 0
    settings = options.ceres.solver_options
    settings.linear_solver_type = getattr(type(settings.linear_solver_type), solver_name)
    settings.preconditioner_type = type(settings.preconditioner_type).SCHUR_JACOBI
    settings.function_tolerance, settings.num_threads = 1e-6, os.cpu_count()
    adjuster = pycolmap.create_default_ceres_bundle_adjuster(options, config, scene)

    def run_adjuster():
        for point, start in zip(scene_points, points, strict=True):
            point.xyz = start
        for index, (pose, params) in enumerate(zip(poses, intrinsics, strict=True)):
            scene.frame(index).rig_from_world, scene.camera(index).params = pose, params
        summary = adjuster.solve().ceres_summary
        step_count = summary.num_successful_steps + summary.num_unsuccessful_steps - 1
        return summary.initial_cost, summary.final_cost, step_count

    return run_adjuster


def prepare_dense_crf(unary, image):
    """Label `image` by five mean-field steps. `unary` has shape (height, width, label_count)."""
    height, width, label_count = unary.shape
    unary_by_label = np.array(unary.reshape(-1, label_count).T, np.float32, order="C")
    image = np.array(image, order="C")

    def run_inference():
        crf = densecrf.DenseCRF2D(width, height, label_count)
        crf.setUnaryEnergy(unary_by_label)
        crf.addPairwiseGaussian(sxy=3, compat=3)
        crf.addPairwiseBilateral(sxy=80, srgb=13, rgbim=image, compat=10)
        # One byte per label keeps the transfer over the pipe short.
        return np.argmax(crf.inference(5), 0).reshape(height, width).astype(np.uint8)

    return run_inference


def serve_requests():
    # Native code in the peers may print, so file descriptor 1 is redirected to stderr.
    responses = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    prepared_calls = []
    while sys.stdin.buffer.peek(1):
        command, target, *args = pickle.load(sys.stdin.buffer)
        if command == "prepare":
            prepared_calls.append(globals()[target](*args))
            response = len(prepared_calls) - 1
        else:
            response = prepared_calls[target]()
        pickle.dump(response, responses, protocol=4)
        responses.flush()


if __name__ == "__main__":
    serve_requests()

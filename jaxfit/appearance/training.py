"""`train`: from images and their landmarks to a model."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxfit._core import validation
from jaxfit._core.validation import ArrayLike
from jaxfit.appearance import features as feature_maps
from jaxfit.appearance import mesh, octaves, regression, starts
from jaxfit.appearance.examples import Example, as_planes
from jaxfit.appearance.model import POSE, Combined, Frame, Model, Points
from jaxfit.appearance.regression import Lesson
from jaxfit.appearance.statistics import components, shape_model

_FOLDS = 3
_LEAST_IMAGES = 3
_COARSEST = 4
_MOST_BYTES = 8 << 30


def train(
    images: ArrayLike | Sequence[ArrayLike],
    landmarks: ArrayLike | Sequence[ArrayLike],
    *,
    features: str = "gradient",
    resolution: int = 48,
    levels: int | None = None,
    shape_modes: float = 0.95,
    texture_modes: float = 20,
    appearance_modes: float = 0.95,
    margin: float = 0.07,
    triangles: ArrayLike | None = None,
    groups: Any = None,
    perturbations: int = 1200,
    reach: float = 0.5,
    strength: float = 10.0,
    seed: int = 0,
) -> Model:
    """Build an Active Appearance Model from images with landmarks.

    It aligns the shapes, warps each image to the mean shape, and finds the modes of shape, of
    texture and of both. For each level it then displaces the model on the training images, and
    learns the step back by ridge regression: R minimises the mean of ‖step - R · difference‖²,
    plus `strength` · ‖R‖² times the variance of a value of the difference.

    It runs on the host, compiles nothing, and cannot be traced.

    >>> import numpy as np, jaxfit as jf
    >>> y, x = np.indices((32, 32))
    >>> sizes = np.linspace(6, 10, 5)
    >>> blobs = [np.exp(-((x - 16) / w) ** 2 - ((y - 16) / 8) ** 2) for w in sizes]
    >>> corners = [16 + np.array([[-w, 0], [0, -8], [w, 0], [0, 8]]) for w in sizes]
    >>> jf.appearance.train(blobs, corners, resolution=12, texture_modes=2, appearance_modes=1)
    Model(4 landmarks, 5 images, gradient features; modes: 1 shape, 2 texture, 1 combined)

    Args:
        images: N images, `(H, W)` or `(H, W, C)`, in an array or a list. Their sizes may differ.
        landmarks: `(N, n, 2)`: the same n points (x, y) in each.
        features: What the search compares: "gradient", "grey" or "colour".
        resolution: Samples across the object at the finest level.
        levels: Each has half the resolution of the next. By default the first has 12 to 23.
        shape_modes: A count, if an integer, or else the share of the variance to keep.
        texture_modes: The same, for each level's texture.
        appearance_modes: The same, for the combined model.
        margin: How far the texture extends past the mesh, as a share of the object's size.
        triangles: `(t, 3)` indices of landmarks; by default Delaunay's, which fill the convex hull.
        groups: A label an image, such as its subject. Errors are measured with whole groups held
            out; by default, runs of consecutive images.
        perturbations: Displacements to learn from, at each level.
        reach: Their largest standard deviation in position, in the level's samples.
        strength: Of the ridge penalty.
        seed: For the displacements.
    """
    kind = validation.as_choice("features", _spelt(features), feature_maps.KINDS)
    spacings = _spacings(resolution, levels)
    names = "shape_modes", "texture_modes", "appearance_modes"
    wanted = list(map(_as_modes, names, (shape_modes, texture_modes, appearance_modes)))
    real = np.dtype(float)
    margin = float(validation.as_option("margin", margin, real, high=1))
    reach = float(validation.as_option("reach", reach, real, ends="()"))
    strength = float(validation.as_option("strength", strength, real, ends="()"))
    perturbations = validation.as_size("perturbations", perturbations, low=16)
    rng = np.random.default_rng(validation.as_count("seed", seed))

    pictures, points = _as_examples(images, landmarks)
    dtype = validation.infer_float_dtype(pictures, landmarks)
    folds = _folds(groups, len(points))
    shape = shape_model(points, wanted[0], floor=1e-4)
    corners = np.asarray(mesh.as_triangles(triangles, shape.mean.T))
    _check_shapes(points, shape, corners)
    channels = len(as_planes("images[0]", pictures[0], kind, dtype))
    depth = feature_maps.depth(kind, channels)
    _check_size(shape, spacings[-1], margin, depth, len(points), perturbations, dtype)
    frames = [_cast(mesh.frame(shape, corners, h, margin), dtype) for h in spacings]
    if frames[0].mask.sum() < _COARSEST:
        raise ValueError("the mesh covers too few samples: raise `resolution`, or lower `levels`")
    placements = starts.from_landmarks(shape, points).astype(dtype)

    indices = np.array([octaves.octave(frame, placements.astype(float), 30) for frame in frames])
    examples, sides = [], []
    for k, picture in enumerate(pictures):
        planes = as_planes(f"images[{k}]", picture, kind, dtype)
        if len(planes) != channels:
            raise ValueError(f"`images[{k}]` has {len(planes)} channels, and the first {channels}")
        examples.append(Example(planes, indices[-1, k], indices[0, k]))
        sides.append(np.sqrt(planes[0].size))

    lesson = Lesson(examples, placements, folds, kind, wanted[1], perturbations, reach, strength)
    learned = [regression.learn(lesson, *each, rng) for each in zip(frames, indices, strict=True)]
    finest, errors = learned[-1]
    sizes = np.hypot(*placements[:, :2].T.astype(float))
    fields: Any = {
        "shape": shape,
        "triangles": corners,
        "levels": tuple(level for level, _ in learned),
        "combined": _combine(lesson, frames[-1], indices[-1], shape, wanted[2]),
        "size": np.array([np.median(sizes), np.median(sizes / sides)]),
        "errors": errors,
        "threshold": _threshold(errors, regression.chance(lesson, finest, indices[-1], rng)),
    }
    return jax.device_put(Model(**_cast(fields, dtype), features=kind))


def _threshold(errors: np.ndarray, chance: np.ndarray) -> np.ndarray:
    """The largest error that passes: Tukey's fence for right fits, kept clear of wrong ones."""
    low, typical, high = np.quantile(errors, [0.25, 0.5, 0.75])
    wrong = np.median(chance) if chance.size else 1.0
    fence = high + 1.5 * (high - low)
    # Training errors are those of exact landmarks, which a search only comes near.
    least = typical + 0.1 * (wrong - typical)
    return np.minimum(max(fence, least), 0.75 * wrong)


def _combine(
    lesson: Lesson, frame: Frame, indices: np.ndarray, shape: Points, wanted: float
) -> Combined:
    """The combined model. It is of intensities whatever the features, so that it can be drawn."""
    used, shares = np.flatnonzero(frame.mask), frame.mask / frame.mask.sum()
    rows, lighting = [], []
    for example, index, placement in zip(lesson.examples, indices, lesson.placements, strict=True):
        parts, *light = feature_maps.intensities(example.read(frame, index, placement), shares)
        rows.append(np.stack(parts)[:, used].ravel())
        lighting.append(np.concatenate(light))
    mean = np.mean(rows, 0)
    changes = np.array(rows) - mean
    deviations = np.linalg.norm(shape.modes, axis=1).astype(mean.dtype)
    spread = max(float(np.linalg.norm(changes)) / len(rows) ** 0.5, 1)
    balance = deviations * (spread / max(float(np.linalg.norm(deviations)), 1e-30))
    joint = np.c_[lesson.placements[:, POSE:] * balance, changes].astype(mean.dtype)
    modes, deviations = components(joint, wanted, regression.TEXTURE_FLOOR)
    of_shape, of_texture = np.split(modes, [len(balance)], axis=1)
    fields: Any = (
        regression.unmasked(mean[None], frame).reshape(-1, len(frame.mask)),
        np.c_[of_shape, regression.unmasked(of_texture, frame)],
        deviations,
        balance,
        np.mean(lighting, 0, dtype=float),
    )
    return Combined(*fields)


def _spelt(features: Any) -> Any:
    return {"color": "colour", "gray": "grey"}.get(str(features), features)


def _cast(tree: Any, dtype: np.dtype) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, dtype, "C") if x.dtype.kind == "f" else x, tree)


def _as_modes(name: str, value: Any) -> float:
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool) and value >= 1:
        return int(value)
    if isinstance(value, (float, np.floating)) and 0 < value <= 1:
        return float(value)
    raise ValueError(
        f"`{name}` must be a positive integer, or a share of the variance in (0, 1], not {value!r}"
    )


def _spacings(resolution: Any, levels: Any) -> list[float]:
    finest = validation.as_size("resolution", resolution, low=_COARSEST)
    if levels is None:
        levels = max((finest // 12).bit_length(), 1)
    count = validation.as_size("levels", levels)
    if finest >> (count - 1) < _COARSEST:
        raise ValueError(
            f"{count} `levels` halve a `resolution` of {finest} to under {_COARSEST} samples"
        )
    return [2**k / finest for k in reversed(range(count))]


def _as_examples(images: Any, landmarks: Any) -> tuple[list[Any], np.ndarray]:
    if not all(map(validation.is_concrete, (images, landmarks))):
        raise TypeError("`train` runs on the host: call it outside `jit`, `vmap` and `grad`")
    points = np.asarray(mesh.as_points("landmarks", landmarks, np.dtype(float)))
    if points.ndim != 3 or len(points) < _LEAST_IMAGES or points.shape[1] < 3:
        raise ValueError(
            f"`landmarks` must have shape (N, n, 2), with at least {_LEAST_IMAGES} images and "
            f"3 points, not {points.shape}"
        )
    if not np.isfinite(points).all():
        image = np.argmin(np.isfinite(points).all((1, 2)))
        raise ValueError(f"the `landmarks` of image {image} hold NaN or infinity")
    if np.abs(points).max() > 2**24:
        raise ValueError("`landmarks` must be in pixels, and these lie far outside any image")
    try:
        pictures = list(np.asarray(images) if isinstance(images, jax.Array) else images)
    except TypeError:
        raise TypeError("`images` must be an array or a list of images") from None
    if len(pictures) != len(points):
        raise ValueError(f"there are {len(pictures)} `images`, and `landmarks` for {len(points)}")
    return pictures, points


def _check_shapes(points: np.ndarray, shape: Points, triangles: np.ndarray) -> None:
    """Refuse two common slips: coordinates from 0 to 1, and a flipped image's landmarks."""
    if np.ptp(points, axis=1).max(1).min() < 2:
        image = np.argmin(np.ptp(points, axis=1).max(1))
        raise ValueError(f"`landmarks` must be in pixels, and those of image {image} span under 2")
    corners = np.concatenate([shape.mean.T[None], points])[:, triangles]
    areas = np.linalg.det(corners[:, :, 1:] - corners[:, :, :1])
    mirrored = areas[1:] @ np.sign(areas[0]) < 0
    if mirrored.any():
        raise ValueError(
            f"the `landmarks` of image {np.argmax(mirrored)} are a mirror image of the mean shape: "
            "swap the left and right ones of a flipped image"
        )


def _folds(groups: Any, count: int) -> np.ndarray:
    if groups is None:
        return np.arange(count) * _FOLDS // count
    if np.shape(groups) != (count,) or len(np.unique(groups)) < 2:
        raise ValueError(f"`groups` must have {count} labels, one an image, and not all the same")
    return np.unique(groups, return_inverse=True)[1] % _FOLDS


def _check_size(
    shape: Points, spacing: float, margin: float, depth: int, count: int, trials: int, dtype: Any
) -> None:
    """Refuse at once a training set whose textures would not fit in memory."""
    height, width = mesh.grid_shape(shape, spacing, margin)
    values, rows = height * width * depth, max(count, trials)
    needed = dtype.itemsize * (3 * (count + trials) * values + min(rows, values) ** 2)
    needed += 8 * (3 * min(count, values) ** 2 + 8 * height * width * len(shape.modes))
    if needed > _MOST_BYTES:
        raise ValueError(
            f"training would need {needed / 2**30:,.1f} GiB for {count + trials:,} textures of "
            f"{values:,} values, and the limit is {_MOST_BYTES >> 30} GiB: lower `resolution` or "
            "`perturbations`, or use fewer images"
        )

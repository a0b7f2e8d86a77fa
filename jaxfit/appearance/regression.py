"""Learning a level: its texture model, the update, and how large errors are on unseen images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxfit.appearance import features
from jaxfit.appearance.examples import Example
from jaxfit.appearance.model import POSE, Frame, Level, move
from jaxfit.appearance.statistics import components

# Texture modes with a smaller deviation, of a texture whose places have rms one, are rounding.
TEXTURE_FLOOR = 1e-2
# The least rms difference that is expected, however alike the training images are.
_LEAST_NOISE = 0.1
# The shape is redrawn entirely on a grid of up to this many places across, and less on finer ones.
_REDRAWN = 20
# How freely the update may use the shape parameters, next to one value of the texture.
_PULL = 8


class Lesson(NamedTuple):
    """What all levels learn from.

    Attributes:
        placements: Those that fit each example's landmarks.
        folds: Each example's fold, for the errors on unseen images.
    """

    examples: Sequence[Example]
    placements: np.ndarray
    folds: np.ndarray
    kind: str
    texture_modes: float
    perturbations: int
    reach: float
    strength: float


def textures(
    lesson: Lesson, frame: Frame, octaves: np.ndarray, owners: np.ndarray, placements: np.ndarray
) -> np.ndarray:
    """The masked texture, a row a placement, each in the example that `owners`, sorted, names."""
    used, shares = np.flatnonzero(frame.mask), frame.mask / frame.mask.sum()
    depth = features.depth(lesson.kind, lesson.examples[0].channels)
    rows = np.empty((len(owners), depth, len(used)), placements.dtype)
    block = max(2**15 // len(shares), 1)  # what fits the cache
    for start in range(0, len(owners), block):
        names, chosen = owners[start : start + block], placements[start : start + block]
        reads = [
            lesson.examples[k].read(frame, octaves[k], chosen[names == k]) for k in np.unique(names)
        ]
        samples = [np.concatenate(parts) for parts in zip(*reads, strict=True)]
        texture = features.texture(samples, lesson.kind, frame.width, shares)
        texture.take(used, -1, rows[start : start + block], "clip")
    return rows.reshape(len(owners), -1)


def unmasked(rows: np.ndarray, frame: Frame) -> np.ndarray:
    """Rows over the masked places of each channel, with zeros put back at the others."""
    used = np.flatnonzero(frame.mask)
    channels = rows.reshape(len(rows), -1, len(used))
    whole = np.zeros((*channels.shape[:2], len(frame.mask)), rows.dtype)
    whole[..., used] = channels
    return whole.reshape(len(rows), -1)


def _left_over(differences: np.ndarray, modes: np.ndarray) -> np.ndarray:
    differences -= (differences @ modes.T) @ modes
    return differences


def _errors(residuals: np.ndarray, frame: Frame) -> np.ndarray:
    return np.einsum("ij,ij->i", residuals, residuals) / np.sum(frame.mask)


def learn(
    lesson: Lesson, frame: Frame, octaves: np.ndarray, rng: np.random.Generator
) -> tuple[Level, np.ndarray]:
    """A level, and each example's error under the modes of the other folds."""
    truth, everyone = lesson.placements, np.arange(len(lesson.examples))
    known = textures(lesson, frame, octaves, everyone, truth)
    if not known.any(1).all():
        flat = np.argmin(known.any(1))
        raise ValueError(f"image {flat} is flat under its `landmarks`, or they lie outside it")

    def texture_model(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        mean = rows.mean(0)
        return mean, components(rows - mean, lesson.texture_modes, TEXTURE_FLOOR).modes

    errors = np.empty(len(known), known.dtype)
    for fold in np.unique(lesson.folds):
        held = lesson.folds == fold
        mean, modes = texture_model(known[~held])
        errors[held] = _errors(_left_over(known[held] - mean, modes), frame)
    noise = np.maximum(np.sqrt(errors.mean()), _LEAST_NOISE)

    mean, modes = texture_model(known)
    owners = np.arange(lesson.perturbations) * len(truth) // lesson.perturbations
    placements, steps = _perturb(truth[owners], float(frame.spacing), lesson.reach, rng)
    differences = textures(lesson, frame, octaves, owners, placements)
    differences -= mean
    differences = _left_over(differences, modes)
    update, pull = _ridge(differences, placements[:, POSE:], steps, frame, lesson.strength)
    parts: Any = unmasked(mean[None], frame), unmasked(modes, frame), unmasked(update, frame), pull
    level = Level(frame, parts[0].reshape(-1, len(frame.mask)), parts[1], noise, *parts[2:])
    return level, errors


def _perturb(
    truth: np.ndarray, spacing: float, reach: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Placements around the true ones, and the steps that lead back.

    The shape moves towards one drawn from the model, so that it stays as plausible as it was.
    Texture parameters need no perturbing: the search removes their part of a difference exactly.
    """
    amount = rng.uniform(0.2, 1, (len(truth), 1))
    noise = rng.normal(size=truth.shape)
    share = min(1, _REDRAWN * spacing) * amount
    away = np.c_[
        (amount * reach * spacing * noise[:, :POSE]).clip(-0.5, 0.5),
        (np.sqrt(1 - share**2) - 1) * truth[:, POSE:] + 0.7 * share * noise[:, POSE:],
    ]
    turn, shift = 1 + away[:, 0] + 1j * away[:, 1], away[:, 2] + 1j * away[:, 3]
    pose = np.c_[1 / turn - 1, -shift / turn].view(float)
    back = np.c_[pose, -away[:, POSE:]]
    return move(truth, away).astype(truth.dtype), back.astype(truth.dtype)


def _ridge(
    differences: np.ndarray, shapes: np.ndarray, steps: np.ndarray, frame: Frame, strength: float
) -> tuple[np.ndarray, np.ndarray]:
    """The regression of steps on differences and shapes, through the smaller Gram matrix."""
    count, width = differences.shape
    value = np.sqrt(np.sum(frame.mask) / width)  # the rms of one value of a texture
    rows = np.c_[differences, _PULL * value * shapes].astype(differences.dtype, copy=False)
    wide = count < rows.shape[1]
    gram = rows @ rows.T if wide else rows.T @ rows
    variance = max(float(_errors(differences, frame).mean()), _LEAST_NOISE**2) * value**2
    rounding = 10 * np.finfo(gram.dtype).eps * np.trace(gram)
    gram.flat[:: len(gram) + 1] += max(strength * count * variance, rounding)
    # Not SciPy's Cholesky: its BLAS has threads of its own, which spin against NumPy's.
    solved = np.linalg.solve(gram, steps if wide else rows.T @ steps).T
    matrix = solved @ rows if wide else solved
    return matrix[:, :width], matrix[:, width:] * (_PULL * value)


def chance(
    lesson: Lesson, level: Level, octaves: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The errors of wrong fits: the model turned, and well off the object."""
    owners = np.arange(64) * len(lesson.examples) // 64
    turn, shift = np.exp(1j * rng.uniform([[1], [0]], [[2 * np.pi - 1], [2 * np.pi]], (2, 64)))
    steps = np.zeros_like(lesson.placements[owners])
    steps[:, :POSE] = np.c_[turn - 1, 0.3 * shift].view(float)
    rows = textures(lesson, level.frame, octaves, owners, move(lesson.placements[owners], steps))
    differences = unmasked(rows, level.frame)[rows.any(1)] - np.ravel(level.mean)
    return _errors(_left_over(differences, np.asarray(level.modes)), level.frame)

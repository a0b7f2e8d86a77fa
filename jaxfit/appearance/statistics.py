"""Procrustes alignment and principal components, on the host."""

from typing import Any, NamedTuple

import numpy as np

from jaxfit.appearance.model import Points

# A shape that correlates less than this with the mean has no place in a linear model around it.
_LEAST_LIKENESS = 0.3
_PASSES = 8


class Components(NamedTuple):
    """Orthonormal modes, as rows, and the standard deviation along each."""

    modes: np.ndarray
    deviations: np.ndarray


def components(rows: np.ndarray, wanted: float, floor: float) -> Components:
    """The leading modes of centred rows: `wanted` many, or that share of the variance.

    Modes whose deviation is under `floor` are rounding, and left out. If no other is left, there
    is one mode of zeros, so that no array is empty.
    """
    wide = len(rows) < rows.shape[1]
    squares, vectors = np.linalg.eigh((rows @ rows.T if wide else rows.T @ rows).astype(float))
    squares, vectors = np.maximum(squares[::-1], 0), vectors[:, ::-1]
    least = max(100 * np.finfo(rows.dtype).eps * squares[0], len(rows) * floor**2)
    count = int(np.count_nonzero(squares > least))
    if count == 0:
        return Components(np.zeros((1, rows.shape[1]), rows.dtype), np.zeros(1, rows.dtype))
    if isinstance(wanted, float):
        wanted = np.searchsorted(np.cumsum(squares), wanted * squares.sum()) + 1
    count = min(count, int(wanted))
    lengths, modes = np.sqrt(squares[:count]), vectors[:, :count].T
    modes = (modes / lengths[:, None]).astype(rows.dtype) @ rows if wide else modes
    # The sign of an eigenvector is arbitrary, and would differ between libraries.
    signs = np.sign(modes @ np.cos(np.arange(modes.shape[1]))) + 0.5
    modes = np.where(signs[:, None] > 0, modes, -modes)
    return Components(modes.astype(rows.dtype), (lengths / np.sqrt(len(rows))).astype(rows.dtype))


def shape_model(landmarks: np.ndarray, wanted: float, floor: float) -> Points:
    """The full Procrustes mean of `(N, n, 2)` landmarks, and the modes in its tangent space."""
    shapes = landmarks @ np.array([1, 1j])
    shapes = shapes - shapes.mean(1, keepdims=True)
    sizes = np.abs(shapes).max(1)
    if not sizes.all():
        raise ValueError(f"the `landmarks` of image {np.argmin(sizes)} are all one point")
    shapes /= sizes[:, None]
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True)
    mean = np.linalg.svd(shapes, full_matrices=False)[2][0]
    likeness = shapes @ mean.conj()
    if np.abs(likeness).min() < _LEAST_LIKENESS:
        raise ValueError(
            f"the `landmarks` of image {np.argmin(np.abs(likeness))} are unlike the others: "
            "are they in another order?"
        )
    turns = likeness / np.abs(likeness)
    upright = turns.mean() if abs(turns.mean()) > 1e-3 else turns[0]
    aligned = shapes / likeness[:, None] * (upright / abs(upright))
    # The tangent space is at the mean of the shapes in it, which is next to the Procrustes mean.
    for _ in range(_PASSES):
        mean = aligned.mean(0)
        aligned = shapes / (shapes @ mean.conj() / np.vdot(mean, mean))[:, None]
    spread = np.linalg.svd([mean.real, mean.imag], compute_uv=False)
    if spread[1] < 1e-3 * spread[0]:
        raise ValueError("the `landmarks` lie on a line, and enclose no texture")
    size = np.sqrt(np.ptp(mean.real) * np.ptp(mean.imag))
    mean, changes = mean / size, (aligned - mean) / size
    modes, deviations = components(np.c_[changes.real, changes.imag], wanted, floor)
    centre: Any = np.stack([mean.real, mean.imag])
    return Points(centre, modes * deviations[:, None])

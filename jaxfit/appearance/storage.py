"""Saving a model as an .npz file, and loading it. docs/appearance.md describes the format.

The names in the file are written out here, apart from those of the classes, because files outlive
code. A change of their meaning needs a new `VERSION`, and `load` must go on reading the old ones.
"""

import contextlib
import math
import os
import secrets
import shutil
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import jax
import numpy as np

from jaxfit.appearance import features
from jaxfit.appearance.model import POSE, Combined, Frame, Level, Model, Points, as_model

FORMAT = "jaxfit.appearance"
VERSION = 1

Path = str | os.PathLike[str]


def save(model: Model, path: Path) -> None:
    """Write a model to exactly this path, as an .npz file without pickles.

    The file is written beside its place and then renamed, so a save that fails leaves an earlier
    file as it was.
    """
    arrays: Any = {name: np.asarray(value) for name, value in _entries(as_model(model)).items()}
    try:
        _assemble(arrays)
    except ValueError as error:
        raise ValueError(
            f"`model` could not be loaded again, so it is not saved: {error}"
        ) from None
    target = os.path.realpath(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"`path` must name a regular file, and {os.fspath(path)!r} is not one")
    draft = os.path.join(os.path.dirname(target), f".{secrets.token_hex(8)}.npz.part")
    try:
        with open(draft, "xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        if os.path.exists(target):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            os.remove(draft)


def load(path: Path) -> Model:
    """Read a model that `save` wrote, in this release or an earlier one.

    A file that is damaged, holds something else or is from a newer release raises `ValueError`.
    Nothing in a file is ever run.
    """
    name = repr(os.fspath(path))
    with open(path, "rb") as file:
        try:
            arrays = _read(file)
        except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own
            raise ValueError(f"{name} is damaged, or is not an .npz file: {error}") from error
    if str(arrays.get("format")) != FORMAT:
        raise ValueError(f"{name} is not a jaxfit appearance model")
    version = arrays.get("version", np.zeros(0))
    if version.shape != () or version.dtype.kind not in "iu" or version < 1:
        raise ValueError(f"{name} is damaged: it has no valid `version`")
    if version > VERSION:
        raise ValueError(
            f"{name} has format version {version}, and this jaxfit reads up to {VERSION}: "
            "upgrade jaxfit to load it"
        )
    try:
        return jax.device_put(_assemble(arrays))
    except ValueError as error:
        raise ValueError(f"{name} is damaged: {error}") from None


def _read(file: BinaryIO) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        if (broken := archive.testzip()) is not None:
            raise ValueError(f"{broken} fails its checksum")
        arrays = {}
        for entry in archive.namelist():
            with archive.open(entry) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            arrays[entry.removesuffix(".npy")] = array.astype(array.dtype.newbyteorder("="))
    return arrays


def _entries(model: Model) -> dict[str, Any]:
    entries: dict[str, Any] = {
        "format": FORMAT,
        "version": VERSION,
        "features": model.features,
        "levels": len(model.levels),
        "shape_mean": model.shape.mean,
        "shape_modes": model.shape.modes,
        "triangles": model.triangles,
        "size": model.size,
        "errors": model.errors,
        "threshold": model.threshold,
        "combined_mean": model.combined.mean,
        "combined_modes": model.combined.modes,
        "combined_deviations": model.combined.deviations,
        "combined_balance": model.combined.balance,
        "combined_lighting": model.combined.lighting,
    }
    for index, level in enumerate(model.levels):
        parts = {
            "width": level.frame.width,
            "spacing": level.frame.spacing,
            "grid": level.frame.points.mean,
            "motion": level.frame.points.modes,
            "mask": level.frame.mask,
            "mean": level.mean,
            "modes": level.modes,
            "noise": level.noise,
            "update": level.update,
            "pull": level.pull,
        }
        entries |= {f"level{index}_{name}": value for name, value in parts.items()}
    return entries


class _Checked:
    """Hands out a file's arrays, if they are what they should be."""

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = arrays

    def __call__(
        self, name: str, *shape: int | None, kinds: str = "f", low: float = -math.inf
    ) -> Any:
        """The array of this name. None in `shape` is any length but zero."""
        if name not in self.arrays:
            raise ValueError(f"`{name}` is missing")
        array = self.arrays[name]
        fits = array.ndim == len(shape) and all(
            found == wanted or (wanted is None and found)
            for found, wanted in zip(array.shape, shape, strict=True)
        )
        if not fits or array.dtype.kind not in kinds:
            raise ValueError(f"`{name}` holds {array.dtype} of shape {array.shape}")
        if kinds != "U" and not (np.isfinite(array) & (array >= low)).all():
            raise ValueError(f"`{name}` holds values that are not finite, or out of range")
        return array


def _assemble(arrays: Mapping[str, np.ndarray]) -> Model:
    take = _Checked(arrays)
    kind = str(take("features", kinds="U"))
    if kind not in features.KINDS:
        raise ValueError(f"`features` is {kind!r}")
    mean = take("shape_mean", 2, None)
    shape = Points(mean, take("shape_modes", None, mean.size))
    triangles = take("triangles", None, 3, kinds="iu", low=0)
    if triangles.max() >= mean.shape[1]:
        raise ValueError("`triangles` names a landmark that is not there")
    count, channels = len(shape.modes), len(take("combined_mean", None, None))
    if kind != "colour" and channels != 1:
        raise ValueError(f"`combined_mean` has {channels} channels")
    levels = tuple(
        _level(take, f"level{index}_", count, features.depth(kind, channels))
        for index in range(take("levels", kinds="iu", low=1))
    )
    intensities = take("combined_mean", channels, len(levels[-1].frame.mask))
    modes = take("combined_modes", None, count + intensities.size)
    combined = Combined(
        intensities,
        modes,
        take("combined_deviations", len(modes), low=0),
        take("combined_balance", count, low=0),
        take("combined_lighting", 2),
    )
    judged = take("size", 2, low=0), take("errors", None, low=0), take("threshold", low=0)
    return Model(shape, triangles.astype(np.int32), levels, combined, *judged, kind)


def _level(take: _Checked, prefix: str, count: int, depth: int) -> Level:
    width, grid = int(take(prefix + "width", kinds="iu", low=2)), take(prefix + "grid", 2, None)
    places = grid.shape[1] - width - 1
    if grid.shape[1] % width or places < 1:
        raise ValueError(f"`{prefix}grid` does not have rows of {width}")
    points = Points(grid, take(prefix + "motion", count, grid.size))
    mask, spacing = take(prefix + "mask", places, low=0), take(prefix + "spacing", low=1e-9)
    return Level(
        Frame(points, mask, spacing, width),
        take(prefix + "mean", depth, places),
        take(prefix + "modes", None, depth * places),
        take(prefix + "noise", low=1e-9),
        take(prefix + "update", POSE + count, depth * places),
        take(prefix + "pull", POSE + count, count),
    )

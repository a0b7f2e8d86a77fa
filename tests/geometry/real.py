"""The real two-view and pose sets, and their metrics, as the data's README defines them."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from scipy.optimize import linear_sum_assignment

import jaxfit as jf
from tests.geometry import scenes


def sampson(matrix, x1, x2):
    a, b = (np.c_[x, np.ones(len(x))] for x in (x1, x2))
    forward, backward = a @ np.asarray(matrix, float).T, b @ np.asarray(matrix, float)
    return np.abs(np.sum(forward * b, 1)) / np.linalg.norm(
        np.c_[forward[:, :2], backward[:, :2]], axis=1
    )


def transfer(matrix, x1, x2):
    return np.linalg.norm(scenes.transfer(matrix, x1) - x2, axis=1)


def _pose_error(pose, pair):
    rotation, translation = (np.asarray(part, float) for part in pose)
    chords = (
        np.linalg.norm(rotation - pair["R"]) / 2**0.5,
        np.linalg.norm(
            translation / np.linalg.norm(translation) - pair["t"] / np.linalg.norm(pair["t"])
        ),
    )
    return np.degrees(2 * np.arcsin(min(max(chords) / 2, 1)))


def _pose_of(matrix, pair):
    """The pose of K2ᵀ F K1 that has the most matches within a pixel in front."""
    u, _, vt = np.linalg.svd(pair["K2"].T @ np.asarray(matrix, float) @ pair["K1"])
    close = sampson(matrix, pair["x1"], pair["x2"]) <= 1
    first, second = (
        np.c_[pair[f"x{k}"][close], np.ones(close.sum())] @ np.linalg.inv(pair[f"K{k}"]).T
        for k in (1, 2)
    )

    def in_front(pose):
        turned, translation = first @ pose[0].T, pose[1]
        normal = np.cross(turned, second)
        depths = (np.sum(np.cross(ray, translation) * normal, 1) for ray in (second, turned))
        return np.sum((next(depths) > 0) & (next(depths) > 0))

    quarter = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]])
    rotations = [u @ turn @ vt * np.linalg.det(u @ vt) for turn in (quarter, quarter.T)]
    return max(((r, sign * u[:, 2]) for r in rotations for sign in (1, -1)), key=in_front)


def _centre_error(pose, pair):
    rotation, translation = (np.asarray(part, float) for part in pose)
    return 100 * np.linalg.norm(rotation.T @ translation - pair["R"].T @ pair["t"])


def _transfer_error(matrix, pair):
    labelled = pair.get("label", 0) > 0
    a, b = (pair.get(f"check{k}", pair[f"x{k}"][labelled]) for k in (1, 2))
    return transfer(matrix, a, b).mean()


@dataclasses.dataclass(frozen=True)
class Task:
    folder: str
    model: type
    threshold: float
    error: Callable  # of a value and its pair
    limit: float  # of the mean average accuracy
    data: tuple[str, str] = ("x1", "x2")
    cameras: tuple[str, ...] = ()

    def pairs(self, data_folder, seeds):
        """Each pair of the set, once for each seed, with its rows shuffled."""
        paths = sorted((data_folder / "geometry" / self.folder).glob("*.npz"))
        loaded = [dict(np.load(path)) for path in paths]
        return [_shuffled(pair, self.data[0], seed) for seed in seeds for pair in loaded]

    def fit(self, key, cameras, data, live):
        result = jf.ransac(key, self.model(*cameras), data, threshold=self.threshold, weights=live)
        return result.value, result.ok

    def arguments(self, pairs, size=None):
        """Stacked arguments for `fit`, padded to one size."""
        size = size or max(len(pair[self.data[0]]) for pair in pairs)
        members = [self.member(pair, size) for pair in pairs]
        return jax.tree.map(lambda *parts: np.stack(parts), *members)

    def member(self, pair, size):
        count = len(pair[self.data[0]])
        data = tuple(
            np.pad(np.float32(pair[name]), [(0, size - count), (0, 0)]) for name in self.data
        )
        return [np.float32(pair[name]) for name in self.cameras], data, np.arange(size) < count

    def errors(self, outputs, pairs):
        """For a `(value, ok)` a pair; infinite where that is not ok."""
        rows = zip(outputs, pairs, strict=True)
        return np.array([self.error(value, pair) if ok else np.inf for (value, ok), pair in rows])

    def accuracy(self, errors):
        return np.mean(errors[..., None] <= self.limit * np.arange(1, 11) / 10)


def _shuffled(pair, name, seed):
    count = len(pair[name])
    order = np.random.default_rng(seed).permutation(count)
    by_row = {"x1", "x2", "x", "X", "label", "score"}
    return {key: value[order] if key in by_row else value for key, value in pair.items()}


def unstack(batch):
    """The members of a batched pytree."""
    leaves, structure = jax.tree.flatten(jax.device_get(batch))
    return [structure.unflatten(member) for member in zip(*leaves, strict=True)]


def misclassified(labels, pair):
    """The percentage, with structures paired at best. `labels` has -1 for outliers."""
    truth, labels = pair["label"].astype(int), np.asarray(labels)[: len(pair["label"])] + 1
    table = np.zeros((truth.max() + 1, labels.max() + 1))
    np.add.at(table, (truth, labels), 1)
    rows, columns = linear_sum_assignment(table[1:, 1:], maximize=True)
    return 100 * (1 - (table[0, 0] + table[1:, 1:][rows, columns].sum()) / len(truth))


_H, _F = jf.geometry.Homography, jf.geometry.Fundamental
TASKS = {
    "homogr": Task("homogr", _H, 3, _transfer_error, 10),
    "evd": Task("evd", _H, 3, _transfer_error, 10),
    "kusvod2": Task("kusvod2", _F, 1, lambda f, p: sampson(f, p["check1"], p["check2"]).mean(), 10),
    "essential": Task(
        "strecha_relpose", jf.geometry.Essential, 1, _pose_error, 1, cameras=("K1", "K2")
    ),
    "fundamental": Task("strecha_relpose", _F, 1, lambda f, p: _pose_error(_pose_of(f, p), p), 5),
    "pose": Task("strecha_pnp", jf.geometry.AbsolutePose, 3, _centre_error, 10, ("x", "X"), ("K",)),
    "adelaide_h": Task("adelaide_h", _H, 3, misclassified, 100),
    "adelaide_f": Task("adelaide_f", _F, 2, misclassified, 100),
}

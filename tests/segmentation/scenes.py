"""Made and real images to segment, shared with the benchmarks."""

from typing import NamedTuple

import numpy as np

GRABCUT = "banana1", "flower", "llama", "sheep", "teddy"


def iou(found, truth):
    found = np.asarray(found) == 1
    return (found & truth).sum() / (found | truth).sum()


def psnr(picture, truth):
    """For intensities from 0 to 1."""
    return -10 * np.log10(np.mean(np.square(np.asarray(picture) - truth)))


class Score(NamedTuple):
    assigned: float  # the share of the pixels of all frames
    step: float  # the mean error of a layer's motion to the next frame, in the worst case
    drift: float  # the same for motions from the first frame
    match: np.ndarray  # the fitted layer for each true one


class Sequence(NamedTuple):
    frames: np.ndarray
    labels: np.ndarray
    motions: np.ndarray  # (3, T, 3, 3), from the first frame; the layers run from back to front
    background: np.ndarray  # each frame, had there been nothing in front

    def score(self, fit):
        """How `fit` compares with the truth."""
        labels, found = np.asarray(fit.labels), np.asarray(fit.motions, float)
        match = np.array([np.bincount(labels[self.labels == k]).argmax() for k in range(3)])

        def error(k, start, end):
            y, x = np.nonzero(self.labels[start] == k)
            true, fitted = (
                m[end] @ np.linalg.inv(m[start]) for m in (self.motions[k], found[match[k]])
            )
            return np.linalg.norm((true - fitted) @ [x, y, np.ones_like(x)], axis=0).mean()

        pairs = [(k, t) for k in range(3) for t in range(1, len(labels))]
        step, drift = np.max([[error(k, t - 1, t), error(k, 0, t)] for k, t in pairs], 0)
        return Score(np.mean(labels == match[self.labels]), step, drift, match)


def _texture(rng):
    """A sum of waves, which can be evaluated exactly anywhere."""
    waves = rng.normal(size=(40, 2)) * rng.uniform(0.05, 0.5, (40, 1))
    phases, level = rng.uniform(0, 2 * np.pi, 40), rng.uniform(0.4, 0.6)
    return lambda p: level + 0.025 * np.cos(p @ waves.T + phases).sum(-1)


def three_layers(rng, length=10, noise=0.005):
    """120 x 160 frames: a disc passes over a box, and both over a background. All three turn,
    zoom or shear, and their speeds vary from frame to frame."""
    pixels = np.stack([*np.mgrid[:120, :160][::-1], np.ones((120, 160))], -1)
    centres = np.array([[80, 60], [108, 46], [36, 76]])
    speeds = np.array([[0.8, 0.3], [-3.0, 2.2], [4.0, -1.5]])
    shapes = (
        lambda p: np.ones(p.shape[:2], bool),
        lambda p: (np.abs(p - centres[1]) < [24, 19]).all(-1),
        lambda p: np.linalg.norm(p - centres[2], axis=-1) < 22,
    )
    frames, labels = np.zeros((3, length, 120, 160)), np.zeros((length, 120, 160), int)
    motions = np.tile(np.eye(3), (3, length, 1, 1))
    for k, texture in enumerate([_texture(rng) for _ in shapes]):
        bend = rng.uniform(-1, 1, (2, 2)) * (0.01 if k else 0.004)
        for t in range(length):
            if t:
                centre = (motions[k, t - 1] @ [*centres[k], 1])[:2]
                shift = speeds[k] + rng.uniform(-0.4, 0.4, 2) - bend @ centre
                step = np.vstack([np.c_[np.eye(2) + bend, shift], [0, 0, 1]])
                motions[k, t] = step @ motions[k, t - 1]
            source = (pixels @ np.linalg.inv(motions[k, t]).T)[..., :2]
            frames[k, t], labels[t][shapes[k](source)] = texture(source), k
    seen = np.take_along_axis(frames, labels[None], 0)[0] + noise * rng.normal(size=labels.shape)
    return Sequence(seen.astype(np.float32), labels, motions, frames[0])


def tree_layer(fit):
    """In the flower garden: the share of the trunk in one layer, that layer's median horizontal
    flow there, and the share of the flower bed and the houses that it takes too."""
    labels = np.asarray(fit.value)
    trunk = labels[30:100, 110:124]
    layer = np.bincount(trunk.ravel()).argmax()
    others = np.r_[labels[85:110, 20:80].ravel(), labels[40:60, 140:170].ravel()]
    flow = np.median(fit.flow[30:100, 110:124, 0])
    return np.mean(trunk == layer), flow, np.mean(others == layer)


def endpoint_error(flow, pair):
    return np.linalg.norm(np.asarray(flow) - pair["flow"], axis=-1)[pair["valid"]].mean()

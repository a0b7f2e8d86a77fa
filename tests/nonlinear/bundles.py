"""Bundle adjustment in the camera model of "Bundle Adjustment in the Large", and pose graphs."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.spatial.transform import Rotation

import jaxfit as jf


class Bundle(NamedTuple):
    camera_index: np.ndarray
    point_index: np.ndarray
    observations: np.ndarray
    cameras: np.ndarray  # axis times angle, translation, focal length, two distortions
    points: np.ndarray

    @classmethod
    def ladybug(cls, data_folder):
        data = np.load(data_folder / "regression" / "bal_ladybug_49_7776.npz")
        return cls(*(data[name] for name in cls._fields))

    @classmethod
    def made(cls, cameras, points, *, street=False, seed=0, views=4):
        """Cameras circle an object, and any may see a point. Along a `street` they look outward,
        and only neighbours share points, which makes the problem much worse conditioned."""
        rng = np.random.default_rng(seed)
        radius = max(cameras, 49) / 20 if street else -8
        heading = np.arange(cameras) * (0.3 / radius if street else 2 * np.pi / cameras)
        turns = Rotation.from_euler("y", -heading[:, None])
        lens = np.tile([0, 0, radius, 400, -0.02, 0.001], (cameras, 1))
        truth = np.c_[turns.as_rotvec(), lens]
        if street:
            home = 3 + np.arange(points) % (cameras - 6)
            offsets = rng.permuted(np.tile(np.arange(-3, 4), (points, 1)), axis=1)[:, :views]
            seen = rng.uniform([-0.4, -0.6, -1], [0.4, 0.6, -1], (points, 3))
            seen *= rng.uniform(2, 6, (points, 1))
            places = turns[home].inv().apply(seen - truth[home, 3:6])
        else:
            home, places = rng.integers(cameras, size=points), rng.uniform(-3, 3, (points, 3))
            offsets = np.cumsum(rng.integers(1, cameras // views + 1, (points, views)), 1)
        indices = (home[:, None] + offsets).ravel() % cameras, np.repeat(np.arange(points), views)
        pixels = cls(*indices, 0, truth, places).errors()
        shake = np.repeat([0.003, 0.02, 0], 3) * rng.normal(size=truth.shape)
        shake[:, :3] /= max(1, radius / 3)
        places = places + 0.05 * rng.normal(size=places.shape)
        return cls(*indices, pixels + 0.5 * rng.normal(size=pixels.shape), truth + shake, places)

    def errors(self):
        """In NumPy and float64."""
        camera = self.cameras[self.camera_index]
        seen = Rotation.from_rotvec(camera[:, :3]).apply(self.points[self.point_index])
        seen += camera[:, 3:6]
        p = -seen[:, :2] / seen[:, 2:]
        square = np.sum(p * p, 1, keepdims=True)
        focal, k1, k2 = np.split(camera[:, 6:], 3, 1)
        return focal * (1 + square * (k1 + square * k2)) * p - self.observations

    def cost(self):
        return 0.5 * np.sum(self.errors() ** 2)

    def problem(self, dtype, **options):
        """The terms and the start."""
        blocks = [("cameras", self.camera_index), ("points", self.point_index)]
        term = jf.Residuals(reproject, blocks, args=(self.observations.astype(dtype),), **options)
        turns = jf.Rotation(Rotation.from_rotvec(self.cameras[:, :3]).as_matrix().astype(dtype))
        cameras = turns, self.cameras[:, 3:6].astype(dtype), self.cameras[:, 6:].astype(dtype)
        return term, {"cameras": cameras, "points": self.points.astype(dtype)}

    def at(self, value):
        turns, *rest = value["cameras"]
        rotvecs = Rotation.from_matrix(np.asarray(turns.matrix, float)).as_rotvec()
        return self._replace(
            cameras=np.hstack([rotvecs, *rest]), points=np.array(value["points"], float)
        )


def reproject(camera, point, pixel):
    rotation, translation, (focal, k1, k2) = camera
    x, y, z = rotation.apply(point) + translation
    p = jnp.stack([x, y]) / -z
    square = (x * x + y * y) / (z * z)
    return focal * (1 + square * (k1 + square * k2)) * p - pixel

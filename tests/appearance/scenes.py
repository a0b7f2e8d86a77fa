"""Images with known landmarks: made leaves, the IMM faces, and images that hold neither."""

import numpy as np
from scipy import ndimage

# Where the landmarks lie in a leaf's own coordinates: along the midrib, and across it.
_ALONG = np.array([-1, -0.7, -0.3, 0.2, 0.65, 1, 0.65, 0.2, -0.3, -0.7, -0.4, 0.4])
_ACROSS = np.array([0, 1, 1, 1, 1, 0, -1, -1, -1, -1, 0, 0])


def clutter(rng, size, blur):
    field = ndimage.gaussian_filter(rng.normal(size=size), blur)
    return field / field.std()


def leaf(rng, size=(96, 96), colour=False):
    """A veined leaf on clutter, and its 12 landmarks. It is drawn by formula, not by a warp."""
    width, bend, taper = rng.normal([0.55, 0, 0.2], [0.05, 0.1, 0.1])
    pose = 0.32 * min(size) * rng.uniform(0.9, 1.1) * np.exp(1j * rng.uniform(-0.25, 0.25))
    centre = complex(*(np.array(size[::-1]) / 2 + 0.06 * min(size) * rng.uniform(-1, 1, 2)))

    def half_width(along):
        return width * (1 - along**2) * (1 - taper * along)

    y, x = np.indices(size)
    local = (x + 1j * y - centre) / pose
    along, across = local.real, local.imag - bend * local.real**2
    depth = np.where(np.abs(along) < 1, half_width(along), 1 - np.abs(along)) - np.abs(across)
    inside = 0.5 + 0.5 * np.tanh(depth * abs(pose))
    rib = np.exp(-((across / 0.06) ** 2))
    veins = np.cos(2 * np.pi * (along - np.abs(across) + 0.4) / 0.8)
    blade = 0.7 + rng.normal(0, 0.08) * along - rng.uniform(0.15, 0.3) * rib + 0.08 * veins
    ground = 0.3 + 0.06 * clutter(rng, size, min(size) / 24)
    tints = [(0.6, 1.0), (1.0, 0.8), (0.4, 0.9)] if colour else [(1, 1)]
    image = np.stack([a * inside * blade + b * (1 - inside) * ground for a, b in tints], -1)
    image = rng.uniform(0.7, 1.1) * image + 0.01 * rng.normal(size=image.shape)
    points = centre + pose * (_ALONG + 1j * (_ACROSS * half_width(_ALONG) + bend * _ALONG**2))
    return image if colour else image[..., 0], np.c_[points.real, points.imag]


def leaves(seed, count, size=(96, 96), colour=False):
    rng = np.random.default_rng(seed)
    pairs = [leaf(rng, size, colour) for _ in range(count)]
    return tuple(np.array(part, np.float32) for part in zip(*pairs, strict=True))


def object_size(landmarks):
    """The mean side of the landmarks' box."""
    return np.ptp(landmarks, axis=-2).mean(-1)


def error(found, truth):
    """The mean distance between landmarks over the object's size. A lost fit counts as one."""
    distance = np.linalg.norm(np.asarray(found) - truth, axis=-1).mean(-1)
    return np.nan_to_num(distance / object_size(truth), nan=1)


def starts(rng, mean, truth, noise):
    """The mean shape aligned to each truth, with ±noise in scale, angle and shift."""
    mean, shapes = (np.asarray(points) @ [1, 1j] for points in (mean, truth))
    mean = mean - mean.mean()
    scale, angle, x, y = rng.uniform(-noise, noise, (4, len(truth)))
    pose = shapes @ mean.conj() / np.vdot(mean, mean) * (1 + scale) * np.exp(1j * angle)
    points = pose[:, None] * mean + (shapes.mean(1) + object_size(truth) * (x + 1j * y))[:, None]
    return np.stack([points.real, points.imag], -1).astype(np.float32)


def occluded(rng, images, truth, share):
    """The images with clutter over `share` of each object's box, and the live pixels."""
    images, live = np.array(images, np.float32), np.ones(images.shape, bool)
    for image, mask, points in zip(images, live, truth, strict=True):
        side = int(np.sqrt(share * np.ptp(points, axis=0).prod()))
        x, y = rng.uniform(points.min(0), np.maximum(points.max(0) - side, points.min(0))).astype(
            int
        )
        patch = np.s_[max(y, 0) : y + side, max(x, 0) : x + side]
        image[patch] = image.mean() + image.std() * clutter(rng, image[patch].shape, side / 12)
        mask[patch] = False
    return images, live


def faces(folder):
    """The arrays of the IMM Face Database (Nordstrøm, Larsen, Sierakowski and Stegmann)."""
    with np.load(folder / "imaging" / "aam_imm.npz") as data:
        return dict(data)


def without_objects(rng, count, size):
    """White noise, smooth noise and blank images, by name."""
    return {
        "white noise": rng.uniform(0, 255, (count, *size)),
        "smooth noise": [128 + 40 * clutter(rng, size, b) for b in np.geomspace(1, 16, count)],
        "blank": np.linspace(0, 255, count)[:, None, None] + np.zeros(size),
    }


def face_free(folder, rng, count, size):
    """Crops of the photographs in the data folder that hold no face."""
    sources = [
        *((f"flow_{name}", "frame0") for name in ("grove2", "hydrangea", "rubberwhale")),
        *((f"grabcut_{name}", "image") for name in ("banana1", "flower", "llama", "sheep")),
        ("stereo_teddy", "left"),
    ]
    photos = [np.load(folder / "imaging" / f"{name}.npz")[key] for name, key in sources]
    photos = [np.atleast_3d(photo).mean(-1) for photo in photos]
    photos = [photo for photo in photos if np.all(np.array(photo.shape) >= size)]
    crops = []
    for index in range(count):
        photo = photos[index % len(photos)]
        y, x = rng.integers(0, np.array(photo.shape) - size + 1)
        crops.append(photo[y : y + size[0], x : x + size[1]])
    return np.array(crops)

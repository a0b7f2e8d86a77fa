"""Made and classic data for mixtures, shared with the benchmarks."""

import json

import numpy as np

import jaxfit as jf

# The highest log-likelihoods that most starts of a float64 EM reach.
CLASSIC = {
    "faithful": -1130.263960,
    "galaxies": -203.179228,
    "ethanol_no": 122.038356,
    "tone": 141.198402,
}


def classic(folder, name):
    """From a key to the fit of a classic data set, with default options."""
    table = json.loads((folder / "regression" / "classic.json").read_text())[name]
    if name == "faithful":
        points = np.column_stack([table["eruptions"], table["waiting"]])
        return lambda key, components=2: jf.mixture.gaussians(key, points, components=components)
    if name == "galaxies":
        return lambda key: jf.mixture.gaussians(
            key, np.divide(table["velocity"], 1000), components=3
        )
    x, y = ("NO", "Equivalence") if name == "ethanol_no" else ("stretchratio", "tuned")
    A = np.column_stack([np.ones(len(table[x])), table[x]])
    return lambda key: jf.mixture.regressions(key, A, table[y], components=2)


def blobs(rng, rows, width, count, distance=4.0):
    """Float32 points from `count` skewed Gaussians, and the Gaussians' means."""
    means = distance * rng.normal(size=(count, width)) / width**0.5
    shapes = (np.eye(width) + rng.normal(size=(count, width, width)) / (2 * width**0.5)) / 2
    labels, points = rng.integers(count, size=rows), rng.normal(size=(rows, width))
    for k in range(count):
        points[labels == k] = points[labels == k] @ shapes[k] + means[k]
    return points.astype(np.float32), means


def crossing_lines(rng, each=100):
    """Four lines through the middle of a square, one vertical, with 20% clutter."""
    angles = np.pi / 4 * np.arange(4) + np.r_[0, rng.uniform(-0.2, 0.2, 3)]
    normals, offsets = np.c_[np.cos(angles), np.sin(angles)], rng.uniform(-0.2, 0.2, 4)
    along, across = rng.uniform(-1, 1, (4, each, 1)), 0.02 * rng.normal(size=(4, each, 1))
    directions = normals[:, None, ::-1] * [-1, 1]
    points = along * directions + (across + offsets[:, None, None]) * normals[:, None]
    clutter = rng.uniform(-1, 1, (each, 2))
    return rng.permutation(np.r_[points.reshape(-1, 2), clutter]), normals, offsets


def all_found(value, normals, offsets):
    """Whether each true line has a fitted one within 2° and the noise's deviation."""
    cosines = normals @ np.asarray(value.normals).T
    near = np.abs(offsets[:, None] * np.sign(cosines) - np.asarray(value.offsets)) < 0.02
    return bool((near & (np.abs(cosines) > np.cos(np.radians(2)))).any(1).all())

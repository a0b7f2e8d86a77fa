"""The one small model that the tests share, so that they also share its compilations."""

import functools

import numpy as np

import jaxfit as jf
from tests.appearance import scenes

SIZE = 48, 48
OPTIONS = {"resolution": 20, "levels": 2, "shape_modes": 3, "texture_modes": 6}


@functools.cache
def examples():
    return scenes.leaves(0, 30, SIZE)


@functools.cache
def model():
    return jf.appearance.train(*examples(), **OPTIONS)


def unseen(seed, noise=0.08):
    """An image, its landmarks and a start."""
    images, truth = scenes.leaves(100 + seed, 1, SIZE)
    starts = scenes.starts(np.random.default_rng(seed), model().mean_shape, truth, noise)
    return images[0], truth[0], starts[0]

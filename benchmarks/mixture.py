"""`jf.mixture` against scikit-learn and gmmx.

Where the start and the steps are the same, every contender adds the same variance and runs in
float32. scikit-learn's own start is made as cheap as it allows, since it is then overwritten.
"""

import warnings

import gmmx
import jax
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from threadpoolctl import ThreadpoolController

import jaxfit as jf
from benchmarks.harness import Contender, data_folder
from tests.mixture import scenes

ADDED = 1e-6
KEYS = 100


def _sklearn(points, **options):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return GaussianMixture(reg_covar=ADDED, random_state=0, **options).fit(points)


def _start(points, count):
    """Equal weights, means at evenly spaced rows, and the covariance of all the data."""
    covariances = np.tile(np.cov(points.T), (count, 1, 1)).astype(np.float32)
    means = points[np.arange(count) * (len(points) // count)]
    return np.full(count, 1 / count, np.float32), means, covariances


def _sklearn_steps(points, start, steps):
    return _sklearn(
        points,
        n_components=len(start[0]),
        weights_init=start[0],
        means_init=start[1],
        precisions_init=np.linalg.inv(start[2]),
        init_params="random_from_data",
        max_iter=steps,
        tol=0,
    )


def _our_steps(key, points, start, steps):
    options = {"regularization": ADDED, "max_steps": steps, "tol": 0, "recoveries": 0}
    init = jf.mixture.Gaussians(*start)
    return jf.mixture.gaussians(key, points, components=len(start[0]), init=init, **options)


def _gmmx_steps(points, start, steps):
    model = gmmx.GaussianMixtureModelJax.from_squeezed(start[1], start[2], start[0])
    return gmmx.EMFitter(max_iter=steps, tol=0.0, reg_covar=ADDED).fit(points, model)


def _score(mean):
    return f"mean log-likelihood {float(mean):.5f}"


def _same_steps(points, count, steps):
    start, key, on_device = _start(points, count), jax.random.key(0), jax.device_put(points)
    return [
        Contender(
            "jaxfit",
            lambda: _our_steps(key, points, start, steps),
            lambda fit: _score(fit.log_likelihood / len(points)),
        ),
        Contender(
            "scikit-learn",
            lambda: _sklearn_steps(points, start, steps),
            lambda fit: _score(fit.score(points)),
        ),
        Contender(
            "gmmx",
            lambda: _gmmx_steps(on_device, start, steps),
            lambda fit: f"{_score(fit.gmm.score(on_device))} after {int(fit.n_iter)} steps",
        ),
    ]


def _colours():
    image = np.load(data_folder() / "imaging" / "grabcut_flower.npz")["image"]
    return image.reshape(-1, 3)[: 1 << 18].astype(np.float32) / 255


def colours():
    """262,144 colours, 8 full components, 20 steps from the same start"""
    return _same_steps(_colours(), 8, 20)


def wide():
    """100,000 x 32, 16 full components, 10 steps from the same start"""
    return _same_steps(scenes.blobs(np.random.default_rng(0), 100_000, 32, 16)[0], 16, 10)


def _small():
    rng = np.random.default_rng(0)
    return np.stack([scenes.blobs(rng, 300, 2, 3)[0] for _ in range(1000)])


def _many(ours, theirs, sets, *more):
    """scikit-learn is timed on a sample, on which both are scored. Threads only slow it here."""
    sample, threads = 20, ThreadpoolController()

    def in_turn():
        with threads.limit(limits=1):
            return [theirs(k) for k in range(sample)]

    return [
        Contender(
            "jaxfit",
            lambda: ours(sets, *more),
            lambda fits: _score(np.mean(fits.log_likelihood[:sample]) / sets.shape[1]),
            len(sets),
        ),
        Contender(
            "scikit-learn",
            in_turn,
            lambda fits: _score(np.mean([f.score(x) for f, x in zip(fits, sets, strict=False)])),
            sample,
        ),
    ]


def batch_steps():
    """1,000 mixtures of 300 x 2 with 3 components, 20 steps from the same start"""
    sets, key = _small(), jax.random.key(0)
    starts = [_start(points, 3) for points in sets]
    ours = jf.batch(lambda points, start: _our_steps(key, points, start, 20))
    stacked = tuple(map(np.stack, zip(*starts, strict=True)))
    return _many(ours, lambda k: _sklearn_steps(sets[k], starts[k], 20), sets, stacked)


def _batch_from_scratch(**options):
    sets, key = _small(), jax.random.key(0)
    ours = jf.batch(lambda points: jf.mixture.gaussians(key, points, components=3, **options))
    return _many(ours, lambda k: _sklearn(sets[k], n_components=3), sets)


def batch_one_start():
    """The same 1,000, each library from one start of its own, to a tolerance of 1e-3"""
    return _batch_from_scratch(restarts=1, tol=1e-3)


def batch_defaults():
    """The same 1,000 with default options: 8 starts to 6e-6, against one start to 1e-3"""
    return _batch_from_scratch()


def colours_defaults():
    """262,144 colours, 8 components, default options: 8 starts to 6e-6, against one to 1e-3"""
    points, key = _colours(), jax.random.key(0)
    return [
        Contender(
            "jaxfit",
            lambda: jf.mixture.gaussians(key, points, components=8),
            lambda fit: f"{_score(fit.log_likelihood / len(points))}, ok {fit.ok}",
        ),
        Contender(
            "scikit-learn",
            lambda: _sklearn(points, n_components=8),
            lambda fit: _score(fit.score(points)),
        ),
    ]


def _over_keys(name, fit, succeeded):
    keys = list(jax.random.split(jax.random.key(0), KEYS))
    return Contender(
        name,
        lambda: [fit(k, key) for k, key in enumerate(keys)],
        lambda fits: f"{sum(f.ok and succeeded(k, f) for k, f in enumerate(fits))} of {KEYS} keys",
        KEYS,
    )


def classic():
    """Default options: how many keys reach the known log-likelihood to 0.01, or a higher one"""

    def contender(name, best):
        fit = scenes.classic(data_folder(), name)
        return _over_keys(
            name, lambda _, key: fit(key), lambda _, f: f.log_likelihood > best - 0.01
        )

    return [contender(*item) for item in scenes.CLASSIC.items()]


def crossing_lines():
    """Four lines with 20% clutter, a fresh scene for each key: how often all are found"""
    made = [scenes.crossing_lines(np.random.default_rng(k)) for k in range(KEYS)]
    return [
        _over_keys(
            "jaxfit",
            lambda k, key: jf.mixture.lines(key, made[k][0], components=4),
            lambda k, fit: scenes.all_found(fit.value, *made[k][1:]),
        )
    ]


CASES = [
    colours,
    wide,
    batch_steps,
    batch_one_start,
    batch_defaults,
    colours_defaults,
    classic,
    crossing_lines,
]

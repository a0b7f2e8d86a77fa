"""A short tour: `python -m jaxfit` fits made data, and reports errors and timings."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxfit as jf
from jaxfit._backend.dispatch import describe_runtime

# A stop makes its data, and returns what to run and how to score the result against the truth.
Stop = tuple[Callable[[], jf.Result], Callable[[Any], Any]]


def _decay(t: Any, height: Any, rate: Any, floor: Any) -> Any:
    return height * jnp.exp(-rate * t) + floor


def _curves(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    t, truth = np.linspace(0, 4, 64), rng.uniform([1, 0.5, 0], [3, 2, 1], (count, 3))
    clean = truth[:, :1] * np.exp(-truth[:, 1:2] * t) + truth[:, 2:]
    return t, (clean + 0.02 * rng.normal(size=clean.shape)).astype(np.float32), truth


def robust_curve(rng: np.random.Generator) -> Stop:
    """curve_fit, 64 points, 10% outliers"""
    t, [y], [truth] = _curves(rng, 1)
    y[5::10] += 3
    loss = jf.losses.Cauchy(0.05)
    return lambda: jf.curve_fit(_decay, t, y, loss=loss), lambda value: np.abs(value - truth).mean()


def many_curves(rng: np.random.Generator) -> Stop:
    """batch of 100,000 curve fits"""
    t, ys, truth = _curves(rng, 100_000)
    fit = jf.batch(lambda y: jf.curve_fit(_decay, t, y, [1, 1, 0]))
    return lambda: fit(ys), lambda value: np.abs(value - truth).mean()


def valley(_: np.random.Generator) -> Stop:
    """minimize, Rosenbrock's function"""

    def cost(p: Any) -> Any:
        return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2

    return lambda: jf.minimize(cost, [-1.2, 1]), lambda value: np.abs(value - 1).mean()


def homography(rng: np.random.Generator) -> Stop:
    """ransac homography, 1,000 matches, 50% outliers"""

    def apply(matrix: Any) -> np.ndarray:
        mapped = np.c_[x1, np.ones(1000)] @ np.asarray(matrix).T
        return mapped[:, :2] / mapped[:, 2:]

    x1 = rng.uniform(0, 1000, (1000, 2))
    clean = apply([[0.9, 0.1, 30], [-0.1, 1.1, -20], [1e-4, 0, 1]])
    x2 = np.r_[clean[:500] + rng.normal(size=(500, 2)), rng.uniform(0, 1000, (500, 2))]
    key, model = jax.random.key(0), jf.geometry.Homography()
    return (
        lambda: jf.ransac(key, model, (x1, x2), threshold=3),
        lambda value: np.linalg.norm(apply(value) - clean, axis=1).mean(),
    )


def sparse_path(rng: np.random.Generator) -> Stop:
    """lasso path, 100 strengths, 1,000 x 200"""
    A, truth = rng.normal(size=(1000, 200)).astype(np.float32), np.r_[np.ones(10), np.zeros(190)]
    b = A @ truth + 0.1 * rng.normal(size=1000)
    return lambda: jf.linear.lasso_path(A, b), lambda value: np.abs(value[-1] - truth).mean()


def noisy_disc(rng: np.random.Generator) -> Stop:
    """graph_cut, a noisy disc of 512 x 512 pixels"""
    disc = np.hypot(*np.mgrid[-256:256, -256:256]) < 160
    noisy = disc + 0.5 * rng.normal(size=disc.shape)
    field = jf.mrf.Grid(2 * np.stack([noisy**2, (noisy - 1) ** 2], -1), jf.mrf.Potts(1.5))
    return lambda: jf.mrf.graph_cut(field), lambda value: np.mean(np.asarray(value) != disc)


def moved_frame(rng: np.random.Generator) -> Stop:
    """displacement, 256 x 256, 60% of it replaced"""
    scene = rng.random((264, 264))
    first, second = scene[4:260, 4:260], scene[6:262, 1:257].copy()
    second[:154] = rng.random((154, 256))
    truth = np.array([3, -2])
    return lambda: jf.voting.displacement(first, second), lambda value: np.abs(value - truth).mean()


def denoising(rng: np.random.Generator) -> Stop:
    """TV denoising, 256 x 256"""
    clean = np.kron(rng.uniform(size=(8, 8)), np.ones((32, 32)))
    noisy = (clean + 0.1 * rng.normal(size=clean.shape)).astype(np.float32)
    return (
        lambda: jf.variational.denoise(noisy, strength=0.1),
        lambda value: np.abs(value - clean).mean(),
    )


def outlined_cell(rng: np.random.Generator) -> Stop:
    """appearance search, 8 landmarks in 64 x 64"""
    (y, x), ring = np.indices((64, 64)), np.exp(2j * np.pi * np.arange(8) / 8)
    cx, cy, a, b = rng.uniform([28, 28, 18, 12], [36, 36, 24, 16], (41, 4)).T[..., None, None]
    images = np.tanh(8 - 8 * np.hypot((x - cx) / a, (y - cy) / b))
    images += 0.1 * rng.normal(size=images.shape)
    truth = np.stack([cx + a * ring.real, cy + b * ring.imag], -1)[:, 0]
    model = jf.appearance.train(images[1:], truth[1:], resolution=20)
    start = np.asarray(model.mean_shape) + 32
    return (
        lambda: jf.appearance.search(model, images[0], start),
        lambda value: np.abs(value - truth[0]).mean(),
    )


def clusters(rng: np.random.Generator) -> Stop:
    """gaussians, 100,000 points in 4 clusters"""
    means = np.array([[0, 0], [4, 5], [8, 0], [12, 5]])
    points = (means[rng.integers(4, size=100_000)] + rng.normal(size=(100_000, 2))).astype("f4")
    return (
        lambda: jf.mixture.gaussians(jax.random.key(0), points, components=4),
        lambda value: np.abs(value.means - means).mean(),
    )


STOPS = [
    robust_curve,
    many_curves,
    valley,
    homography,
    sparse_path,
    noisy_disc,
    denoising,
    moved_frame,
    outlined_cell,
    clusters,
]


def _timed(run: Callable[[], jf.Result]) -> tuple[jf.Result, float]:
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return result, time.perf_counter() - start


def main() -> None:
    print(f"jaxfit on {describe_runtime()}\n")
    print(f"{'':48}{'ok':>5}{'error':>10}{'first call':>12}{'warm':>12}")
    for stop in STOPS:
        run, score = stop(np.random.default_rng(0))
        result, first = _timed(run)
        warm = min(_timed(run)[1] for _ in range(3))
        ok, error = float(np.mean(np.asarray(result.ok))), float(score(result.value))
        print(f"{stop.__doc__:48}{ok:5.0%}{error:10.2g}{first:10.2f} s{warm * 1e3:9.2f} ms")


if __name__ == "__main__":
    main()

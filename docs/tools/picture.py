"""Draw the README's picture: `make docs/picture.jpg`."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from skimage import data

import jaxfit as jf


def curve(ax, rng):
    def ringing(t, height, rate, speed):
        return height * jnp.exp(-rate * t) * jnp.cos(speed * t)

    t = np.linspace(0, 4, 50)
    y = ringing(t, 2, 0.5, 4) + 0.3 * rng.normal(size=50) + 2.2 * (np.arange(50) % 9 == 7)
    fit = jf.curve_fit(ringing, t, y, [1, 1, 4.2], loss=jf.losses.Cauchy(0.6)).check()
    jf.plot.fit(t, y, fit, ringing, ax=ax).set_title("curve_fit, with a robust loss")


def consensus(ax, rng):
    rim = (6 + 5j) + 3.6 * np.exp(2j * np.pi * rng.random(90))
    points = np.c_[rim.real, rim.imag] + 0.08 * rng.normal(size=(90, 2))
    points = np.r_[points, rng.uniform(0, [12.6, 10], (210, 2))]
    fit = jf.ransac(jax.random.key(0), jf.geometry.Circle(), points, threshold=0.22).check()
    jf.plot.inliers(points, fit, ax=ax).set_title("ransac, with 70% outliers")


def votes(ax, _):
    coins = data.coins()
    found = jf.voting.circles(coins, radii=(12, 40), max_circles=30).check()
    jf.plot.detections(found, coins, ax=ax).set_title("voting.circles")


def motion(ax, _):
    gravel, (y, x) = data.gravel()[::2, ::2], np.indices((101, 128))
    disc = [np.hypot(x - 66 + 2 * t, y - 50 - 2 * t) < 28 for t in (0, 1)]
    frames = [
        np.where(disc[t], gravel[y + 130 - 2 * t, x + 100 + 2 * t], gravel[y, x + 9 - 2 * t])
        for t in (0, 1)
    ]
    flow = jf.variational.optical_flow(*frames).check()
    jf.plot.flow(flow, limit=4, arrows=12, ax=ax).set_title("variational.optical_flow")


if __name__ == "__main__":
    figure, axes = plt.subplots(1, 4, figsize=(12, 2.75), layout="constrained")
    for ax, panel in zip(axes, (curve, consensus, votes, motion), strict=True):
        panel(ax, np.random.default_rng(0))
        ax.set(xticks=[], yticks=[], box_aspect=0.79)
    figure.savefig(Path(__file__).parents[1] / "picture.jpg", dpi=110, pil_kwargs={"quality": 85})

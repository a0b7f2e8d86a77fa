import jax.numpy as jnp
import numpy as np

import jaxfit as jf
from tests.contract.case import Case


def decay(x, height, rate):
    return height * jnp.exp(-rate * x)


def make(rng):
    x = np.sort(rng.uniform(0, 3, 20))
    return {"x": x, "y": 2 * np.exp(-x) + 0.05 * rng.normal(size=20)}


def residual(p, x, y):
    return decay(x, p["height"], p["rate"]) - y


def least_squares(data, scale=0.1, **options):
    start, loss = {"height": 1.0, "rate": 2.0}, jf.losses.Cauchy(scale)
    x, y = (jnp.nan_to_num(data[k]) if "weights" in options else data[k] for k in "xy")
    return jf.least_squares(residual, start, args=(x, y), loss=loss, **options)


def curve_fit(data, **options):
    return jf.curve_fit(decay, data["x"], data["y"], [1.0, 2.0], **options)


def minimize(data, **options):
    def cost(p, x, y):
        return jnp.sum(residual(p, x, y) ** 2)

    return jf.minimize(cost, {"height": 1.0, "rate": 2.0}, args=(data["x"], data["y"]), **options)


def sparse_least_squares(data, scale=0.1, **options):
    """Five heights, a group of rows each, and one rate."""

    def row(height, rate, x, y):
        return decay(x, height, rate) - y

    blocks = [("heights", np.arange(-len(data["x"]), 0) % 5), "rate"]
    loss, weights = jf.losses.Cauchy(scale), options.pop("weights", None)
    term = jf.Residuals(row, blocks, args=(data["x"], data["y"]), loss=loss, weights=weights)
    start = {"heights": [1.0] * 5, "rate": 2.0}
    return jf.sparse_least_squares(term, start, **({"tol": 1e-7} | options))


TOL = {"tol": (1e-3, 2e-3)}
CASES = [
    Case(
        "least_squares", make, least_squares, ("x", "y"), {**TOL, "scale": (1, 0.2)}, scan_steps=40
    ),
    Case("curve_fit", make, curve_fit, ("x", "y"), {**TOL, "sigma": (1, 2.5)}, scan_steps=20),
    Case(
        "sparse_least_squares",
        make,
        sparse_least_squares,
        ("x", "y"),
        {**TOL, "scale": (1, 0.2)},
        scan_steps=40,
    ),
    Case("minimize", make, minimize, options=TOL, scan_steps=30),
]

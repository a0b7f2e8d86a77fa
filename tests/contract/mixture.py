import jax
import jax.numpy as jnp
import numpy as np

import jaxfit as jf
from tests.contract.case import Case

mixture = jf.mixture
TOL = {"tol": (1e-6, 2e-6)}
SIDE = np.repeat([1.0, -1.0], [14, 10])
ALONG = np.cos(2.4 * np.arange(24))


def key():
    return np.zeros(2, np.uint32)


def values(rng):
    return {"points": 2.2 * SIDE + ALONG + 0.3 * rng.normal(size=24)}


def gaussians(data, **options):
    return mixture.gaussians(key(), data["points"], components=2, restarts=1, **options)


def crossed(rng):
    return {"x": ALONG + 0.01 * rng.normal(size=24), "y": SIDE * ALONG + 0.1 * rng.normal(size=24)}


def regressions(data, **options):
    A = jnp.asarray(data["x"])[:, None]
    return mixture.regressions(key(), A, data["y"], components=2, restarts=1, **options)


def tracks(rng):
    return {"points": np.c_[ALONG, SIDE * (ALONG + 2)] + 0.05 * rng.normal(size=(24, 2))}


def lines(data, **options):
    options |= {"restarts": 1, "outliers": False}
    return mixture.lines(key(), data["points"], components=2, **options)


def em(data, **options):
    family = jax.scipy.stats.norm.logpdf, lambda x, weights: jnp.sum(weights * x)
    return mixture.em(key(), *family, data["points"], components=2, restarts=1, **options)


def answer(result):
    return result.value, result.log_likelihood / 100


def case(solve, make, **more):
    return Case(f"mixture.{solve.__name__}", make, solve, options=TOL, answer=answer, **more)


# All four scan by the code that `gaussians` does, and all but `em` weigh rows by it.
CASES = [
    case(gaussians, values, rows=("points",), scan_steps=12),
    case(regressions, crossed, opaque=True),
    case(lines, tracks),
    case(em, values, rows=("points",), opaque=True),
]

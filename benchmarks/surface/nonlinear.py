"""Nonlinear fits."""

import functools

import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special

import jaxfit as jf
from benchmarks import peers
from benchmarks.surface.job import Job, rms, rows_of, solver
from tests.nonlinear.bundles import Bundle, reproject

PEAK, START = np.array([3, 0.2, 0.5, 1]), [2.0, 0.0, 0.7, 0.5]


def peak(xp, x, height, centre, width, floor):
    return height * xp.exp(-0.5 * ((x - centre) / width) ** 2) + floor


def _peak_job(rng, large, solve):
    x = np.linspace(-3, 3, rows_of(large, 100, 200_000))

    def jacobian(p, x, y):
        u = (x - p[1]) / p[2]
        bell = np.exp(-0.5 * u * u)
        return [bell, p[0] / p[2] * bell * u, p[0] / p[2] * bell * u * u, np.ones_like(x)]

    def leastsq(x, y):
        def residual(p, x, y):
            return peak(np, x, *p) - y

        return scipy.optimize.leastsq(residual, START, (x, y), jacobian, col_deriv=True)[0]

    data = x, rng.normal(peak(np, x, *PEAK), 0.1)
    return Job(data, solve, lambda p: rms(p, PEAK), "SciPy leastsq", leastsq)


@solver("least_squares")
def least_squares(rng, large):
    def residual(p, x, y):
        return peak(jnp, x, *p) - y

    return _peak_job(rng, large, lambda *data: jf.least_squares(residual, START, args=data))


@solver("curve_fit")
def curve_fit(rng, large):
    return _peak_job(rng, large, lambda x, y: jf.curve_fit(lambda *a: peak(jnp, *a), x, y, START))


@solver("minimize")
def logistic(rng, large):
    A = rng.normal(size=(20_000 * large, 100) if large else (200, 5))
    A *= np.sign(A.sum(1) / A.shape[1] ** 0.5 + rng.logistic(size=len(A)))[:, None]
    start = np.zeros(A.shape[1], np.float32)

    def cost(w, A, xp=jnp):
        return xp.sum(xp.logaddexp(0, -(A @ w)))

    def lbfgs(A):
        def both(w):
            margins = A @ w
            return np.logaddexp(0, -margins).sum(), -scipy.special.expit(-margins) @ A

        return scipy.optimize.minimize(both, start, jac=True, method="L-BFGS-B").x

    def solve(A):
        return jf.minimize(cost, start, args=(A,))

    return Job((A,), solve, lambda w: cost(np.asarray(w), A, np), "SciPy L-BFGS-B", lbfgs)


@solver("sparse_least_squares")
def bundle(rng, large):
    made = Bundle.made(*((100 * large, 20_000 * large) if large else (8, 200)), seed=rng)
    term, start = made.problem(float)
    turns, *rest = start["cameras"]

    @functools.cache  # built once, and not timed
    def prepare_ceres():
        return peers.prepare_call("prepare_ceres", *made, "DENSE_SCHUR")

    def run_ceres(*_data):
        _, final_cost, _ = prepare_ceres()()
        return final_cost

    def solve(camera, point, turns, shifts, lenses, points, pixels):
        views = jf.Residuals(reproject, [("cameras", camera), ("points", point)], args=(pixels,))
        start = {"cameras": (jf.Rotation(turns), shifts, lenses), "points": points}
        return jf.sparse_least_squares(views, start, fixed={"cameras": np.arange(len(turns)) < 1})

    def error(value):
        return value if isinstance(value, float) else made.at(value).cost()

    data = made.camera_index, made.point_index, turns.matrix, *rest, made.points, *term.args
    if not peers.is_available():
        return Job(data, solve, error)
    return Job(data, solve, error, "Ceres", run_ceres)

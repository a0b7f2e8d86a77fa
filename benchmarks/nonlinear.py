"""`curve_fit` against SciPy and Optimistix. Every contender also computes standard errors."""

import dataclasses
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import scipy.optimize

import jaxfit as jf
from benchmarks.harness import Contender, data_folder
from tests.nonlinear import mgh, nist

BATCH = 16_384
# SciPy is timed on this many of the batch, and all costs are compared on them.
SAMPLE = 200


@dataclasses.dataclass
class Curves:
    model: Callable  # (array library, x, *parameters)
    jacobian: Callable  # for SciPy, by hand, one row a parameter
    x: np.ndarray
    ys: np.ndarray
    start: np.ndarray
    tolerance: float  # for Optimistix: the loosest power of ten that reaches the same cost

    def quality(self, output):
        values = np.asarray(output[0], float).reshape(-1, len(self.start))[:SAMPLE]
        residuals = self.model(np, self.x, *values.T[:, :, None]) - self.ys[: len(values)]
        return f"mean cost {0.5 * np.mean(np.sum(residuals**2, 1)):.7g}"

    def jaxfit(self, y):
        return jf.curve_fit(lambda x, *p: self.model(jnp, x, *p), self.x32, y, self.start32)

    def __post_init__(self):
        self.x32, self.start32 = self.x.astype("f"), self.start.astype("f")
        self.ys32 = self.ys.astype("f")

    def optimistix(self, y):
        def residual(p, y):
            return self.model(jnp, jnp.asarray(self.x32), *p) - y

        # Cholesky is its fastest linear solver here.
        solver = optimistix.LevenbergMarquardt(
            self.tolerance, self.tolerance, linear_solver=lineax.Normal(lineax.Cholesky())
        )
        value = optimistix.least_squares(residual, solver, self.start32, y, throw=False).value
        jacobian, left = jax.jacfwd(residual)(value, y), residual(value, y)
        variance = left @ left / (len(y) - len(value))
        return value, jnp.sqrt(jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)) * variance)

    def curve_fit(self, y):
        value, covariance = scipy.optimize.curve_fit(
            lambda x, *p: self.model(np, x, *p), self.x, y, self.start
        )
        return value, np.sqrt(np.diag(covariance))

    def leastsq(self, y):
        """SciPy at its fastest: MINPACK called directly, with float32's tolerance."""
        value, inverse, info, *_ = scipy.optimize.leastsq(
            lambda p: self.model(np, self.x, *p) - y,
            self.start,
            Dfun=lambda p: self.jacobian(self.x, *p),
            col_deriv=True,
            full_output=True,
            ftol=1e-6,
        )
        return value, np.sqrt(
            np.diag(inverse) * (info["fvec"] @ info["fvec"]) / (len(y) - len(value))
        )


def decays(count, points=64):
    def model(xp, x, height, rate, floor):
        return height * xp.exp(-rate * x) + floor

    def jacobian(x, height, rate, floor):
        shape = np.exp(-rate * x)
        return np.array([shape, -height * x * shape, np.ones_like(x)])

    rng = np.random.default_rng(1)
    x, truth = np.linspace(0, 4, points), rng.uniform([1, 0.5, 0], [3, 2, 1], (count, 3))
    ys = model(np, x, *truth.T[:, :, None]) + 0.05 * rng.normal(size=(count, points))
    return Curves(model, jacobian, x, ys, np.array([1.0, 1, 0]), 1e-3)


def spots(count):
    def model(xp, grid, height, u, v, width, floor):
        return height * xp.exp(-((grid[0] - u) ** 2 + (grid[1] - v) ** 2) / (2 * width**2)) + floor

    def jacobian(grid, height, u, v, width, floor):
        du, dv = grid[0] - u, grid[1] - v
        square = du**2 + dv**2
        shape = np.exp(-square / (2 * width**2))
        slope = height * shape / width**2
        return np.array([shape, slope * du, slope * dv, slope * square / width, np.ones_like(du)])

    rng = np.random.default_rng(1)
    grid = np.mgrid[:5, :5].reshape(2, 25).astype(float)
    truth = rng.uniform([400, 1.5, 1.5, 0.8, 5], [600, 2.5, 2.5, 1.3, 15], (count, 5))
    ys = rng.poisson(model(np, grid, *truth.T[:, :, None])).astype(float)
    return Curves(model, jacobian, grid, ys, np.array([450.0, 2, 2, 1, 10]), 1e-2)


def _pair(result):
    return result.value, result.stderr


def _batch(curves):
    def loop(fit):
        return lambda: tuple(map(np.array, zip(*map(fit, curves.ys[:SAMPLE]), strict=True)))

    ys = jnp.asarray(curves.ys32)
    batched, vmapped = jf.batch(curves.jaxfit), jax.jit(jax.vmap(curves.jaxfit))
    whole = jax.jit(jax.vmap(curves.optimistix))
    chunked = jax.jit(lambda ys: jax.lax.map(curves.optimistix, ys, batch_size=256))
    return [
        Contender("jaxfit, jf.batch", lambda: _pair(batched(ys)), curves.quality, BATCH),
        Contender("jaxfit, vmap", lambda: _pair(vmapped(ys)), curves.quality, BATCH),
        Contender("Optimistix, vmap", lambda: whole(ys), curves.quality, BATCH),
        Contender("Optimistix, chunks of 256", lambda: chunked(ys), curves.quality, BATCH),
        Contender("SciPy curve_fit", loop(curves.curve_fit), curves.quality, SAMPLE),
        Contender("SciPy leastsq, Jacobian", loop(curves.leastsq), curves.quality, SAMPLE),
    ]


def _single(curves):
    y, y32, on_device = curves.ys[0], curves.ys32[0], jnp.asarray(curves.ys32[0])
    jitted, peer = jax.jit(curves.jaxfit), jax.jit(curves.optimistix)
    return [
        Contender("jaxfit, jit", lambda: _pair(jitted(on_device)), curves.quality),
        Contender("jaxfit, plain call", lambda: _pair(curves.jaxfit(y32)), curves.quality),
        Contender("Optimistix, jit", lambda: peer(on_device), curves.quality),
        Contender("SciPy curve_fit", lambda: curves.curve_fit(y), curves.quality),
        Contender("SciPy leastsq, Jacobian", lambda: curves.leastsq(y), curves.quality),
    ]


def decay_batch():
    """16,384 decays of 64 points, 3 parameters; times are a fit"""
    return _batch(decays(BATCH))


def spot_batch():
    """16,384 Gaussian spots of 5 x 5 pixels, 5 parameters; times are a fit"""
    return _batch(spots(BATCH))


def small():
    """One decay of 64 points"""
    return _single(decays(1))


def large():
    """One decay of a million points"""
    return _single(decays(1, 1_000_000))


def certified():
    """NIST's 27 nonlinear problems from both starts, float64, default options; times are a fit"""
    problems = nist.load(data_folder()).values()
    runs = [
        (p, np.array(p["x"]), np.array(p["y"]), np.array(p[s]))
        for p in problems
        for s in nist.STARTS
    ]
    models = {xp: [nist.model(p, xp) for p, *_ in runs] for xp in (np, jnp)}

    def ours():
        with jax.enable_x64(True):
            return [
                np.asarray(jf.curve_fit(m, *run[1:]).value)
                for m, run in zip(models[jnp], runs, strict=True)
            ]

    def attempt(model, x, y, start):
        try:
            return scipy.optimize.curve_fit(model, x, y, start)[0]
        except RuntimeError:
            return start

    def theirs():
        with warnings.catch_warnings(action="ignore"):
            return [attempt(m, *run[1:]) for m, run in zip(models[np], runs, strict=True)]

    def quality(values):
        digits = [nist.digits(v, p["certified"]) for v, (p, *_) in zip(values, runs, strict=True)]
        return f"{sum(d >= 6 for d in digits)} of {len(runs)} to 6 digits"

    return [
        Contender("jaxfit, plain call", ours, quality, len(runs)),
        Contender("SciPy curve_fit", theirs, quality, len(runs)),
    ]


def far_starts():
    """120 Moré-Garbow-Hillstrom runs, float64, default options; times are per fit"""
    runs = [(p, p.get_start(scale)) for p in mgh.PROBLEMS.values() for scale in mgh.START_SCALES]
    jitted = {p.residual: jax.jit(p.residual) for p, _ in runs}
    jacobians = {p.residual: jax.jit(jax.jacfwd(p.residual)) for p, _ in runs}

    def solve_with_jaxfit(problem, start):
        fit = jf.least_squares(problem.residual, start)
        return float(fit.cost), bool(fit.ok)

    def solve_with_scipy(problem, start):
        residual, jacobian = jitted[problem.residual], jacobians[problem.residual]
        try:
            fit = scipy.optimize.least_squares(
                lambda x: np.array(residual(x)), start, lambda x: np.array(jacobian(x))
            )
        except ValueError:  # the residuals or the Jacobian overflow
            return np.inf, False
        return fit.cost, fit.success

    def run_all(solve):
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            return [solve(*run) for run in runs]

    def count_solved(results):
        pairs = zip(runs, results, strict=True)
        solved = [p.is_published_minimum(2 * cost, 1e-12) for (p, _), (cost, ok) in pairs if ok]
        return f"{sum(solved)} succeed at a published minimum, {solved.count(False)} elsewhere"

    return [
        Contender(
            "jaxfit, plain call", lambda: run_all(solve_with_jaxfit), count_solved, len(runs)
        ),
        Contender(
            "SciPy trf, Jacobian", lambda: run_all(solve_with_scipy), count_solved, len(runs)
        ),
    ]


CASES = [decay_batch, spot_batch, small, large, certified, far_starts]

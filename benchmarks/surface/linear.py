"""Linear fits, and interpolation."""

import numpy as np
import scipy.interpolate
import scipy.linalg
import sklearn.linear_model

import jaxfit as jf
from benchmarks.surface.job import KEY, Job, rms, rows_of, solver
from tests.linear import reference


def _linear(rng, shape, solve, rival, peer, cost=None, **more):
    A, b = reference.correlated(rng, *shape, support=min(shape[1] // 2, 20))

    def error(x):
        x = np.asarray(x, float)
        return cost(A @ x - b, x) if cost else rms(A @ x, b)

    return Job((A, b), solve, error, rival, peer, **more)


@solver("linear.lstsq")
def lstsq(rng, large):
    def gelsy(A, b):
        return scipy.linalg.lstsq(A, b, lapack_driver="gelsy", check_finite=False)[0]

    shape = rows_of(large, 100, 50_000), 50 if large else 6
    return _linear(rng, shape, jf.linear.lstsq, "SciPy gelsy", gelsy, double=False)


@solver("linear.total_lstsq")
def total_lstsq(rng, large):
    def by_svd(A, b):
        null = np.linalg.svd(np.linalg.qr(np.c_[A, b], "r"))[2][-1]
        return null[:-1] / -null[-1]

    def cost(residual, x):
        return residual @ residual / (1 + x @ x)

    shape = rows_of(large, 100, 50_000), 50 if large else 6
    return _linear(rng, shape, jf.linear.total_lstsq, "NumPy QR, SVD", by_svd, cost, double=False)


@solver("linear.ridge")
def ridge(rng, large):
    return _linear(
        rng,
        (rows_of(large, 100, 20_000), 200 if large else 10),
        lambda A, b: jf.linear.ridge(A, b, strength=3),
        "scikit-learn",
        lambda A, b: sklearn.linear_model.ridge_regression(A, b, 3, check_input=False),
        lambda residual, x: (residual @ residual + 3 * x @ x) / 2,
        double=False,
    )


def _net(rng, large, ratio, solve):
    rows = rows_of(large, 100, 2000)
    strength = rows / 10
    model = sklearn.linear_model.ElasticNet(strength / rows, l1_ratio=ratio, fit_intercept=False)

    def cost(residual, x):
        return residual @ residual / 2 + strength * (ratio * abs(x).sum() + (1 - ratio) * x @ x / 2)

    shape = rows, 1000 if large else 30
    return _linear(
        rng,
        shape,
        lambda A, b: solve(A, b, strength=strength),
        "scikit-learn",
        lambda A, b: model.fit(A, b).coef_,
        cost,
    )


@solver("linear.lasso")
def lasso(rng, large):
    return _net(rng, large, 1, jf.linear.lasso)


@solver("linear.elastic_net")
def elastic_net(rng, large):
    return _net(rng, large, 0.5, jf.linear.elastic_net)


@solver("linear.lasso_path")
def lasso_path(rng, large):
    A, b = reference.correlated(rng, rows_of(large, 100, 3000), 300 if large else 30, support=10)
    strengths = len(A) * np.geomspace(1, 1e-2, 50)

    def descent(A, b):
        return sklearn.linear_model.lasso_path(A, b, alphas=strengths / len(A), tol=1e-5)[1].T

    def error(x):
        return np.sum((np.asarray(x, float) @ A.T - b) ** 2) / 2 + strengths @ np.abs(x).sum(1)

    def solve(A, b):
        return jf.linear.lasso_path(A, b, strengths=strengths)

    return Job((A, b), solve, error, "scikit-learn", descent)


@solver("linear.approximate")
def least_l1(rng, large):
    return _linear(
        rng,
        (rows_of(large, 80, 10_000), 20 if large else 4),
        lambda A, b: jf.linear.approximate(A, b, norm=1),
        "HiGHS",
        lambda A, b: reference.least_l1(A, b, method="highs-ipm" if large else "highs-ds"),
        lambda residual, _: np.abs(residual).sum(),
    )


@solver("linear.robust")
def robust(rng, large):
    from statsmodels.robust.resistant_linear_model import RLMDetSMM

    A = np.c_[np.ones(rows := rows_of(large, 80, 5000)), rng.normal(size=(rows, 6 if large else 2))]
    b = A.sum(1) + rng.normal(size=rows) + 20 * (rng.random(rows) < 0.2)
    return Job(
        (A, b),
        lambda A, b: jf.linear.robust(KEY, A, b),
        lambda x: rms(x, 1),
        "statsmodels",
        lambda A, b: RLMDetSMM(b, A).fit().params,
    )


def _evaluated(result, queries):
    return result.replace(value=result.value(queries))


@solver("linear.polynomial")
def polynomial(rng, large):
    x, queries = rng.uniform(0, 6, rows_of(large, 100, 500_000)), np.linspace(1, 5, 50, dtype="f")
    return Job(
        (x, rng.normal(np.sin(x), 0.1)),
        lambda x, y: _evaluated(jf.linear.polynomial(x, y, degree=6), queries),
        lambda found: rms(found, np.sin(queries)),
        "NumPy",
        lambda x, y: np.polynomial.Polynomial.fit(x, y, 6)(queries),
    )


@solver("interpolate.rbf")
def rbf(rng, large):
    def truth(points):
        return np.sin(4 * points[:, 0]) * points[:, 1]

    # Only the queries grow tenfold: the system is cubic in the points.
    points, queries = (
        rng.random((1500 if large else 60, 2)),
        rng.random((rows_of(large, 200, 20_000), 2)),
    )
    return Job(
        (queries, points, truth(points)),
        lambda queries, *known: _evaluated(jf.interpolate.rbf(*known), queries),
        lambda found: rms(found, truth(queries)),
        "SciPy",
        lambda queries, *known: scipy.interpolate.RBFInterpolator(*known)(queries),
    )

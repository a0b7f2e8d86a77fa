import functools

import numpy as np

import jaxfit as jf
from tests.contract.case import Case


def make(rng, x=(2, -1, 0)):
    A = rng.normal(size=(20, len(x)))
    return {"A": A, "b": A @ x + 0.3 * rng.normal(size=20)}


def make_narrow(rng):
    """For the solvers that compile slowest: their code is unrolled over the columns."""
    return make(rng, (2, -1))


def make_curve(rng):
    x = rng.uniform(0, 3, 20)
    return {"x": x, "y": np.sin(x) + 0.05 * rng.normal(size=20)}


def case(name, solver, answer=lambda result: result.value, make=make, rows=("A", "b"), **details):
    def solve(data, **options):
        return solver(data["A"], data["b"], **options)

    return Case(f"linear.{name}", make, solve, rows, answer=answer, **details)


def robust(A, b, **options):
    return jf.linear.robust(np.array([0, 1], np.uint32), A, b, samples=20, **options)


def polynomial(data, **options):
    return jf.linear.polynomial(data["x"], data["y"], degree=2, **options)


def with_intercept(result):
    return result.value, result.intercept


linear, given = jf.linear, functools.partial
STRENGTH = {"strength": (2.0, 3)}
TOL = {"tol": (1e-4, 2e-4)}
CASES = [
    case("lstsq", linear.lstsq, lambda r: (r.value, r.stderr), iterative=False),
    case(
        "lstsq_bounded",
        given(linear.lstsq, bounds=([0, -3, 0.5], None)),
        lambda r: (r.value, r.stderr),
        options={"max_steps": (20, 30)},
    ),
    case("total_lstsq", given(linear.total_lstsq, intercept=True), with_intercept, iterative=False),
    case(
        "ridge",
        given(linear.ridge, strength=2.0, intercept=True),
        with_intercept,
        options=STRENGTH,
        iterative=False,
    ),
    case("lasso", given(linear.lasso, strength=2.0), options=STRENGTH | TOL, scan_steps=80),
    # The next two take their weights by the same code as `lasso`.
    case(
        "elastic_net",
        given(linear.elastic_net, strength=2.0, intercept=True),
        with_intercept,
        rows=(),
        options=STRENGTH | {"l1_ratio": (0.5, 1)},
    ),
    case("lasso_path", given(linear.lasso_path, strengths=[8, 2]), rows=(), options=TOL),
    case(
        "approximate",
        given(linear.approximate, norm=1),
        make=make_narrow,
        options=TOL,
        scan_steps=15,
    ),
    case("robust", robust, lambda r: (r.value, r.scale), make_narrow, options=TOL),
    Case(
        "linear.polynomial",
        make_curve,
        polynomial,
        ("x", "y"),
        {"strength": (0.0, 1)},
        answer=lambda result: result.value(np.array([0.5, 1, 2.5], np.float32)),
        iterative=False,
    ),
]

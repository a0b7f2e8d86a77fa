"""Problems with known answers, and independent ways to solve them."""

import json
from fractions import Fraction

import numpy as np
import scipy.linalg
import scipy.optimize

# The response of each classic set, and its least L1, Chebyshev and Huber(1) cost with an intercept.
MINIMA = {
    "stars_cyg": ("log.light", 21.945227, 0.986355, 7.163380),
    "belgian_calls": ("Calls", 84.4, 9.508571, 76.319282),
    "stackloss": ("stack.loss", 42.081159, 4.743621, 34.476927),
    "hbk": ("Y", 86.742870, 5.452278, 59.778907),
}

# The thin plate through `topo`.
TOPO_QUERIES = np.array([[1.0, 1], [3, 3], [5, 5]])
TOPO_HEIGHTS = np.array([909.957134, 816.475334, 790.656221])


def classic(data_folder, name):
    columns = json.loads((data_folder / "regression" / "classic.json").read_text())[name]
    return {key: np.array(values, float) for key, values in columns.items()}


def padded(A, b, shape):
    """A and b with zeros up to `shape`, so that problems share a compilation, and the live rows."""
    rows, columns = np.subtract(shape, A.shape)
    return np.pad(A, ((0, rows), (0, columns))), np.pad(b, (0, rows)), np.arange(shape[0]) < len(b)


def padded_regressions(data_folder):
    """The sets of `MINIMA`, stacked: A `(4, 75, 4)`, whose first column is ones, b and weights."""
    sets = []
    for name, (response, *_) in MINIMA.items():
        columns = classic(data_folder, name)
        b = columns.pop(response)
        sets.append(padded(np.column_stack([np.ones(len(b)), *columns.values()]), b, (75, 4)))
    return [np.stack(part) for part in zip(*sets, strict=True)]


def nist(data_folder):
    """For each of NIST's linear problems: A, b, the certified x and its standard errors."""
    problems = json.loads((data_folder / "regression" / "nist_linear.json").read_text())
    found = {}
    for name, problem in problems.items():
        x, powers = np.array(problem["x"], float), problem["powers"]
        A = np.c_[np.ones(x.shape[1]), x.T] if powers is None else x[:, None] ** np.array(powers)
        found[name] = A, *(np.array(problem[k], float) for k in ("y", "certified", "certified_sd"))
    return found


def digits(actual, certified):
    """Of the worst entry, up to the 15 that NIST gives."""
    return -np.log10(max(np.abs(np.asarray(actual, float) / certified - 1).max(), 1e-15))


def exact(A, b):
    """Gauss-Jordan elimination on the normal equations, in rational arithmetic."""
    table = np.vectorize(Fraction, [object])(np.c_[A, b])
    table = table[:, :-1].T @ table
    for k in range(len(table)):
        row = table[k] / table[k, k]
        table -= np.outer(table[:, k], row)
        table[k] = row
    return table[:, -1].astype(float)


def householder(A, b):
    q, r = np.linalg.qr(A)
    return scipy.linalg.solve_triangular(r, q.T @ b)


def least_l1(A, b, **options):
    """The x of least ‖Ax - b‖₁, from the dual program, which is the smaller."""
    dual = scipy.optimize.linprog(b, A_eq=A.T, b_eq=0 * A[0], bounds=(-1, 1), **options)
    return dual.eqlin.marginals


def least_peak(A, b, **options):
    """The x of least ‖Ax - b‖∞, from the dual program."""
    table = np.vstack([np.hstack([A.T, -A.T]), np.ones(2 * len(b))])
    dual = scipy.optimize.linprog(np.r_[b, -b], A_eq=table, b_eq=np.r_[0 * A[0], 1], **options)
    return dual.eqlin.marginals[:-1]


def lasso_gap(A, b, x, strength):
    """The lasso's duality gap and cost in float64. The dual point is the residual, shrunk."""
    A, b, x = (np.asarray(part, float) for part in (A, b, x))
    residual = b - A @ x
    dual = residual * min(1, np.min(strength / (np.abs(A.T @ residual) + 1e-300)))
    cost = 0.5 * residual @ residual + np.sum(strength * np.abs(x))
    return cost - dual @ (b - 0.5 * dual), cost


def correlated(rng, rows, columns, correlation=0.7, support=20):
    """A sparse problem whose neighbouring columns are correlated, with noise a third of signal."""
    A = rng.normal(size=(rows, columns))
    for j in range(1, columns):
        A[:, j] = correlation * A[:, j - 1] + (1 - correlation**2) ** 0.5 * A[:, j]
    signal = A[:, rng.choice(columns, support, replace=False)] @ rng.normal(size=support)
    return A, signal + signal.std() / 3 * rng.normal(size=rows)

"""Curves and diagnostics, from results that are made by hand so that no solver compiles."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxfit as jf

X, Y = np.arange(4.0), np.array([1.0, 3.5, 5.0, 6.0])


def line(x, slope, height):
    return slope * x + height


def fitted(value, covariance=((0.04, 0.01), (0.01, 0.09))):
    value = jax.tree.map(np.float32, value)
    return jf.LeastSquaresResult(
        value, 0, 1, 0, stderr=value, covariance=np.array(covariance), rank=2
    )


def run(history, steps):
    return jf.Result(0, 0, np.array(steps), np.zeros_like(steps), history=np.array(history))


@pytest.mark.parametrize(
    ("value", "variances"),
    [(np.array([2, 1]), (0.04, 0.09)), ({"slope": 2, "height": 1}, (0.09, 0.04))],
    ids=["array", "dict, whose keys are sorted"],
)
def test_the_band_carries_the_covariance_through_the_model(ax, value, variances):
    assert jf.plot.fit(X, Y, fitted(value), line, band=3, label="a line", ax=ax) is ax
    data, curve = ax.lines
    np.testing.assert_array_equal(data.get_xydata(), np.c_[X, Y])
    np.testing.assert_allclose(curve.get_ydata(), 2 * curve.get_xdata() + 1, rtol=1e-6)
    x, y = ax.collections[0].get_paths()[0].vertices.T
    expected = 3 * np.sqrt(variances[0] * x**2 + 0.02 * x + variances[1])
    np.testing.assert_allclose(np.abs(y - 2 * x - 1), expected, rtol=1e-5)
    assert [text.get_text() for text in ax.get_legend().texts] == ["a line"]


@pytest.mark.smoke
def test_a_new_figure_has_the_residuals_in_units_of_sigma():
    above, below = jf.plot.fit(X, Y, fitted((2, 1)), line, sigma=0.5).figure.axes
    np.testing.assert_allclose(below.lines[-1].get_ydata(), [0, 1, 0, -2])
    np.testing.assert_allclose(above.collections[0].get_segments()[0], [[0, 0.5], [0, 1.5]])


def test_no_band_without_a_finite_covariance(ax):
    jf.plot.fit(X, Y, fitted((2, 1), np.full((2, 2), np.inf)), line, ax=ax)
    jf.plot.fit(X, Y, fitted((np.nan, np.nan), np.full((2, 2), np.nan)), line, ax=ax)
    jf.plot.fit(X, Y, fitted((2, 1)), line, band=None, ax=ax)
    jf.plot.fit([0, 1, np.nan, 3], Y, jf.Result(np.square, 0, 1, 0), ax=ax)
    assert not ax.collections
    assert ax.lines[-1].get_xydata()[-1].tolist() == [3, 9]


@pytest.mark.parametrize(("kind", "at_the_limit"), [("cost", 6), ("influence", 2), ("weight", 0.5)])
def test_losses(ax, kind, at_the_limit):
    jf.plot.losses(jf.losses.Huber(2), jf.losses.Absolute(), kind=kind, limit=4, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_xydata()[-1], [4, at_the_limit], rtol=1e-6)
    assert np.isfinite(ax.lines[1].get_ydata()).all()
    assert [text.get_text() for text in ax.get_legend().texts] == ["Huber(2)", "Absolute()"]


def test_convergence_stops_at_each_members_last_step(ax):
    jf.plot.convergence(run([[8, 4, 4], [9, 3, 1]], [2, 3]), label="both", ax=ax)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[8, 4], [9, 3, 1]]
    assert (ax.get_yscale(), len(ax.get_legend().texts)) == ("log", 1)
    assert jf.plot.convergence(run([1, -3], 2), ax=ax).get_yscale() == "linear"


def test_convergence_above_the_least_cost(ax):
    jf.plot.convergence(run([1, -2, -3], 3), excess=True, ax=ax)
    assert (ax.lines[0].get_ydata().tolist(), ax.get_yscale()) == ([4, 1, 0], "log")


def test_a_path_has_a_line_a_coefficient(ax):
    values, strengths = np.array([[0, 0], [2.5, 0.5], [1, 0]]), np.array([4, 0.5, 2])
    fields = {"intercept": 0, "gap": 0, "strengths": strengths, "costs": 0, "gaps": 0}
    jf.plot.path(jf.linear.PathResult(values, 0, 1, 0, **fields), names=["a", "b"], ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[0.5, 2.5], [2, 1], [4, 0]]
    assert (len(ax.lines), ax.get_xscale()) == (2, "log")
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "b"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.plot.fit(X, Y[:3], fitted((2, 1)), line), r"`y` must have shape \(4,\)"),
        (lambda: jf.plot.fit(X * np.nan, Y, fitted((2, 1)), line), "`x` has no finite"),
        (lambda: jf.plot.fit(X, Y, fitted((2, 1))), "pass the `model`"),
        (lambda: jf.plot.fit(X, Y, [2, 1], line), "must be a `jf.Result`"),
        (lambda: jf.plot.fit(X, Y, run([[1], [1]], [1, 1]), line), "is a batch"),
        (lambda: jf.plot.fit(X, Y, fitted((2, 1)), line, band=-1), "`band` must be positive"),
        (lambda: jf.plot.fit(X, Y, fitted((2, 1)), line, ax=[]), "`ax` must be one"),
        (lambda: jax.jit(lambda y: jf.plot.residuals(X, y, fitted((2, 1)), line))(Y), "traced"),
        (lambda: jf.plot.losses("huber"), "`losses` must be"),
        (lambda: jf.plot.losses(jf.losses.Huber(), kind="psi"), "`kind`"),
        (lambda: jf.plot.convergence(fitted((2, 1))), "scan=True"),
        (lambda: jf.plot.path([[1, 2]]), "pass `strengths`"),
        (lambda: jf.plot.path([[1, 2]], strengths=[1], names=["a"]), "`names` must have 2"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_only_a_call_needs_matplotlib():
    script = """
import sys, jaxfit as jf
assert "matplotlib" not in sys.modules
sys.modules["matplotlib"] = None  # as if it were not installed
try:
    jf.plot.labels([[0]])
except ModuleNotFoundError as error:
    sys.exit("`plot` extra" not in str(error))
sys.exit("no error")
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_fit_accepts_scalar_parameter(ax):
    jf.plot.fit(X, Y, fitted(2, [[0.04]]), lambda x, slope: slope * x, ax=ax)
    np.testing.assert_allclose(ax.lines[1].get_ydata(), 2 * ax.lines[1].get_xdata(), rtol=1e-6)
    x, y = ax.collections[0].get_paths()[0].vertices.T
    np.testing.assert_allclose(np.abs(y - 2 * x), 0.4 * x, atol=1e-5)

"""A result's table in a notebook."""

from xml.etree import ElementTree

import jax
import numpy as np

import jaxfit as jf


def cells(result):
    table = ElementTree.fromstring(result._repr_html_())
    assert {node.tag for node in table.iter()} <= {
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "code",
    }
    return [["".join(cell.itertext()) for cell in row] for row in table.iter("tr")]


def test_each_parameter_stands_beside_its_error():
    value, stderr = (
        {"rate": 1.5, "shift": np.array([1, 2])},
        {"rate": 0.25, "shift": np.array([3, 4])},
    )
    fit = jf.LeastSquaresResult(value, 0.5, 3, 0, stderr=stderr, covariance=np.eye(4), rank=3)
    assert cells(fit) == [
        ["LeastSquaresResult: CONVERGED"],
        ["value['rate']", "1.5 ± 0.25"],
        ["value['shift']", "[1 2] ± [3 4]"],
        ["cost", "0.5"],
        ["steps", "3"],
        ["covariance", "float64[4, 4]"],
        ["rank", "3"],
    ]


def test_a_users_text_stays_text():
    markup = '</code><script>alert("&amp;")</script><img src=x onerror=alert(1)>'
    kind = type("<b>Mine</b>", (jf.Result,), {})
    heading, row, *_ = cells(kind({markup: np.array("<i>")}, 0, 1, 0))
    assert heading == ["<b>Mine</b>: CONVERGED"]
    assert row == [f"value[{markup!r}]", "'<i>'"]


def test_a_batch_counts_its_statuses_and_a_long_tree_is_cut():
    status = np.array([0, 0, 5])
    rows = cells(jf.Result([status] * 500, status, status, status))
    assert rows[0] == ["Result: batch of (3,): 2 CONVERGED, 1 NONFINITE"]
    assert rows[21] == ["value", "and 480 more"]


def test_what_cannot_be_read_is_left_to_the_plain_text():
    seen = []
    jax.eval_shape(lambda result: seen.append(result._repr_html_()), jf.Result(0, 0, 1, 0))
    assert seen == [None]
    assert jf.Result(None, None, None, None)._repr_html_() is None

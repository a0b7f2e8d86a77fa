"""Every solver on awkward input: the right answer, a truthful status or a clear error."""

import contextlib

import jax
import numpy as np
import pytest

from tests.contract.suite import each, problem

pytestmark = pytest.mark.unoptimized


def with_infinity(array):
    return np.where(np.arange(array.size).reshape(array.shape) == array.size // 2, np.inf, array)


AWKWARD = {
    "constant": lambda array: np.full_like(array, array.flat[array.size // 2]),
    "zero": np.zeros_like,
    "repeated": lambda array: array[np.arange(len(array)) % 2],
    "huge": lambda array: array * 1e18,
    "tiny": lambda array: array * 1e-18,
    "offset": lambda array: array + 1000 * np.ptp(array),
    "infinite": with_infinity,
}


def variants(data, change):
    """`data` with all of its arrays changed, and with each one alone."""
    for names in dict.fromkeys([tuple(data), *((name,) for name in data)]):
        yield names, data | {name: change(data[name]) for name in names}


@contextlib.contextmanager
def refusal_names_an_argument():
    try:
        yield
    except (TypeError, ValueError) as error:
        if "`" not in str(error):
            raise


def disagreement(case, data):
    """How an `ok` result in float32 differs from that in float64, or None if it does not."""
    single = case.solve(jax.tree.map(np.float32, data))
    if not single.ok:
        return None
    with jax.enable_x64(True):
        double = case.solve(jax.tree.map(lambda x: np.float64(np.float32(x)), data))
        exact, cost = np.asarray(case.vector(double), float), float(double.cost)
    found = np.asarray(case.vector(single), float)
    if case.name.startswith("mixture"):
        if single.cost < cost:  # another local optimum
            return None
        found, exact = found[:-1], exact[:-1]  # the likelihood of an exact fit is set by rounding
    margin = 0.02 * np.max(np.abs(exact), initial=0, where=np.isfinite(exact))
    if np.allclose(found, exact, rtol=0, atol=margin + np.finfo(np.float32).tiny, equal_nan=True):
        return None
    # Several answers may be equally good.
    return None if np.isclose(single.cost, cost, rtol=1e-3, atol=0) else (single, double)


@pytest.mark.slow
@each()
def test_awkward_values_are_never_ok_with_a_wrong_answer(case):
    faults = {}
    for seed in range(3):
        for kind, change in AWKWARD.items():
            for names, data in variants(problem(case, seed), change):
                with refusal_names_an_argument():
                    faults[seed, kind, names] = disagreement(case, data)
    assert {key: fault for key, fault in faults.items() if fault} == {}


@pytest.mark.exhaustive
@each()
@pytest.mark.parametrize("rows", [0, 1])
def test_no_row_or_one_is_never_ok_with_a_wrong_answer(case, rows):
    with refusal_names_an_argument():
        assert disagreement(case, {k: array[:rows] for k, array in problem(case).items()}) is None


@each(lambda case: not case.opaque)
def test_what_is_not_real_numbers_is_refused_by_name(case):
    changes = (
        lambda x: x.astype(str),
        lambda x: x + 1j,
        lambda x: object(),
        lambda x: [[1], [1, 2]],
    )
    for change in changes:
        for _, data in variants(problem(case), change):
            with pytest.raises((TypeError, ValueError), match="`"):
                case.solve(data)


@each(lambda case: not case.opaque)
def test_wrong_shapes_are_refused_by_name(case):
    for _, data in variants(problem(case), lambda x: np.tile(x, (2, 2, 2, 2) + (1,) * x.ndim)):
        with refusal_names_an_argument():
            jax.eval_shape(lambda data=data: case.solve(data))
    for change in (lambda x: x[1:], lambda x: x.flat[0]):
        for _, data in list(variants(problem(case), change))[-1:]:
            with refusal_names_an_argument():
                jax.eval_shape(lambda data=data: case.solve(data))


@each(lambda case: case.options or case.iterative)
def test_wrong_options_are_refused_by_name_or_reported(case):
    for name in [*case.options, *["max_steps"] * case.iterative]:
        # Fields may reward neighbours for differing.
        negative = [] if name == "strength" and case.name.startswith("mrf") else [-1]
        for wrong in (np.nan, "1", [[[1, 2]] * 7], *negative):
            with refusal_names_an_argument():
                assert not case.solve(problem(case), **{name: wrong}).ok, (name, wrong)

"""Every solver's case, and the means to run a test on each."""

import importlib
import pkgutil

import numpy as np
import pytest

from tests import contract

FAMILIES = [
    importlib.import_module(f"tests.contract.{module.name}").CASES
    for module in pkgutil.iter_modules(contract.__path__)
    if module.name not in ("case", "suite")
]
CASES = [case for family in FAMILIES for case in family]


def each(
    wanted=lambda case: True, *, usually_one_a_family=False, smoke=False, others_are_slow=False
):
    """Parametrise over cases. A case's tests share one worker, and with it their compilations.

    With `smoke`, the first case of each family gets the `smoke` marker. With `others_are_slow`, the
    remaining cases are in the slow half.
    """

    def param(case, index):
        marks = [pytest.mark.xdist_group(case.name)]
        if usually_one_a_family and index > 0:
            marks.append(pytest.mark.exhaustive)
        if others_are_slow and index > 0:
            marks.append(pytest.mark.slow)
        if smoke and index == 0:
            marks.append(pytest.mark.smoke)
        return pytest.param(case, id=case.name, marks=marks)

    params = [param(c, k) for family in FAMILIES for k, c in enumerate(family) if wanted(c)]
    return pytest.mark.parametrize("case", params)


def problem(case, seed=0, dtype=np.float32):
    return {
        key: value.astype(dtype) for key, value in case.make(np.random.default_rng(seed)).items()
    }

"""What a type checker can tell from the public signatures."""

import inspect
import typing

import pytest

import jaxfit as jf


@pytest.mark.parametrize("solver", [jf.mixture.gaussians, jf.mixture.lines, jf.mixture.regressions])
def test_a_mixture_declares_the_keywords_that_it_passes_on(solver):
    [declared] = typing.get_args(typing.get_type_hints(solver)["options"])
    taken = inspect.signature(jf.mixture.solver.as_options).parameters.values()
    assert declared.__optional_keys__ == {p.name for p in taken if p.kind is p.KEYWORD_ONLY}

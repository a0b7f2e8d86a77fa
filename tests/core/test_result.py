"""Picking members of a batch of results."""

import jax
import jax.numpy as jnp
import pandas as pd
import pytest

import jaxfit as jf


def three():
    value = {"rate": jnp.arange(6.0).reshape(3, 2)}
    return jf.Result(value, jnp.arange(3.0), jnp.ones(3, int), jnp.array([0, 3, 0]))


def test_members_are_picked_as_rows_of_an_array_are():
    fits = three()
    assert fits[-1].check().value["rate"].tolist() == [4, 5]
    for index in (fits.ok, [0, 2], slice(None, None, 2), pd.Series([True, False, True])):
        assert fits[index].cost.tolist() == [0, 2]
    assert jax.jit(lambda fits: fits[fits.cost.argmax()])(fits).cost == 2


def test_what_picks_no_member_is_refused():
    fits = three()
    with pytest.raises(IndexError):
        fits[3]
    with pytest.raises(TypeError, match="not a batch"):
        fits[0][0]
    with pytest.raises(TypeError, match="one axis"):
        fits[0, 1]
    with pytest.raises(TypeError, match="not iterable"):
        _value, _covariance = fits[:2]

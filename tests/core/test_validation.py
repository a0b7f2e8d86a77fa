"""Conversion of user inputs to arrays."""

import numpy as np
import pytest

from jaxfit._core import validation

ROW = np.ma.masked_equal([1, -9999], -9999)


class MaskedVariable:
    """Like a netCDF variable, whose `__array__` returns a masked array."""

    def __array__(self, dtype=None, copy=None):
        return np.ma.stack([ROW, ROW])


@pytest.mark.parametrize(
    "value",
    [[ROW, ROW], (ROW, [1, None]), [[ROW], [ROW]], [list(ROW), list(ROW)], MaskedVariable()],
)
def test_masked_entries_become_nan(value):
    array = validation.as_array("value", value)
    assert type(array) is np.ndarray
    np.testing.assert_array_equal(array.reshape(2, 2), [[1, np.nan]] * 2)


@pytest.mark.parametrize("dtype", [">f4", ">i8", ">u4"])
def test_big_endian_array_becomes_native(dtype):
    array = validation.as_array("value", np.arange(3).astype(dtype))
    assert array.dtype.isnative
    assert array.tolist() == [0, 1, 2]

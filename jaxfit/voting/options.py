"""The checks on the options that set a detector's shapes."""

import math
from typing import Any

from jaxfit._core import validation

# The limit on a size that has no other.
LARGEST_SIZE = 10_000


def as_pair(name: str, value: Any, *, least: float) -> tuple[float, float]:
    """Two numbers that set a shape."""
    pair = validation.as_array(name, value)
    if not validation.is_concrete(pair):
        raise TypeError(f"`{name}` must be Python numbers, since it sets a shape")
    if pair.shape != (2,) or not all(least <= x < math.inf for x in pair.tolist()):
        raise ValueError(f"`{name}` must be two finite numbers of at least {least}, not {value}")
    return float(pair[0]), float(pair[1])


def as_range(name: str, value: Any, *, least: float) -> tuple[float, float]:
    """`as_pair` for `(low, high)`."""
    low, high = as_pair(name, value, least=least)
    if low > high:
        raise ValueError(f"`{name}` must be (low, high) with low <= high, not {value}")
    return low, high

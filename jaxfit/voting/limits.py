"""Refusing, before anything compiles, a problem whose working set would not fit in memory."""

import math

from jaxfit._core.validation import check_limit

# The most cells in a table of votes: 1 GB in float32, of which a search holds a few.
_LARGEST_TABLE = 1 << 28
# The most pixels in an image. Finding shapes takes about 30 bytes for each.
_LARGEST_IMAGE = 1 << 28


def check_table(size: int, remedy: str) -> None:
    """Refuse a table of votes that would not fit."""
    check_limit("the cells of the votes", size, _LARGEST_TABLE, f"To fit them, {remedy}.")


def check_image(name: str, shape: tuple[int, ...]) -> None:
    """Refuse an image whose planes of gradients and lists of edges would not fit."""
    advice = "Shrink it, or cut it into tiles."
    check_limit(f"the pixels of `{name}`", math.prod(shape[:2]), _LARGEST_IMAGE, advice)

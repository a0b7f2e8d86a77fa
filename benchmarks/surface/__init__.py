"""Every public solver, through each way of calling it: `python -m benchmarks.surface`."""

from benchmarks.surface import (  # noqa: F401
    fields,
    geometry,
    images,
    linear,
    mixtures,
    nonlinear,
    voting,
)

"""The result type of all solvers, and the status codes that say why a solver stopped."""

import dataclasses
import enum
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxfit._core import display
from jaxfit._core.pytree import PyTree, PyTreeNode, register_serialization

_MAX_LISTED_INDICES = 10


class Status(enum.IntEnum):
    """Why a solver stopped. `Result.status` holds these as integers."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    DEGENERATE = 3
    NO_MATCH = 4
    NONFINITE = 5
    INVALID = 6


_FAILURE_REASONS = {
    Status.MAX_STEPS: "the step limit was reached; increase max_steps or improve the initial value",
    Status.STALLED: "no step reduces the cost, but the point is not a minimum",
    Status.DEGENERATE: "the data do not determine the model",
    Status.NO_MATCH: "the support is not statistically significant",
    Status.NONFINITE: "NaN or infinity in an unmasked row, or in the function at the start",
    Status.INVALID: (
        "an input is invalid, such as a negative weight, crossed bounds, or data whose range is "
        "too small for its offset in float32"
    ),
}


class FitError(RuntimeError):
    """Raised by `Result.check` when a fit failed."""


@register_serialization
class Result(PyTreeNode):
    """The outcome of a fit. Under `vmap` or `jf.batch` every field gains a leading axis.

    `fits[i]` is one element of such a batch, and `fits[fits.ok]` selects those that converged.

    Attributes:
        value: The best point found, or NaN where there is none.
        cost: The cost at `value`.
        steps: The number of iterations.
        status: A `Status`, as an integer array.
        history: The cost after each step with `scan=True`, otherwise None.
    """

    value: PyTree
    cost: Array
    steps: Array
    status: Array
    history: Array | None = dataclasses.field(default=None, kw_only=True)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("jaxfit."):  # A user's class may be defined repeatedly.
            register_serialization(cls)

    @property
    def ok(self) -> Array:
        """Whether the status is `CONVERGED`."""
        return self.status == Status.CONVERGED.value

    def check(self) -> Self:
        """Return this result, or raise `FitError` with the failed indices. Not for use in `jit`."""
        status = np.asarray(self.status)
        failures = [code for code in _FAILURE_REASONS if (status == code).any()]
        if not failures:
            return self
        if status.ndim == 0:
            raise FitError(f"{failures[0].name}: {_FAILURE_REASONS[failures[0]]}")
        lines = [f"{np.count_nonzero(status)} of {status.size} fits failed"]
        lines += [
            f"{c.name} ({_FAILURE_REASONS[c]}): {_format_failed_indices(status == c)}"
            for c in failures
        ]
        raise FitError("\n  ".join(lines))

    def __getitem__(self, index: Any) -> Self:
        """Select batch elements along the first axis by an integer, slice, mask or index array."""
        if np.ndim(self.status) == 0:
            raise TypeError("this result is one fit, not a batch: its solution is in `value`")
        if isinstance(index, tuple):
            raise TypeError("index a batch one axis at a time, as in `fits[i][j]`")
        if not isinstance(index, (int, slice, jax.Array)):
            index = np.asarray(index)
        if not isinstance(index, jax.core.Tracer):
            np.broadcast_to(0, len(self.status))[index]  # Raises where JAX would clamp.
        return jax.tree.map(lambda field: field[index], self)

    # Otherwise Python would iterate by index, and `value, covariance = fits` would unpack a batch
    # of two.
    __iter__ = None

    def __repr__(self) -> str:
        heading = self._format_heading()
        return (
            super().__repr__()
            if heading is None
            else display.format_text(heading, self._get_displayed_fields())
        )

    def _repr_html_(self) -> str | None:
        """Return the table that a notebook displays."""
        heading = self._format_heading()
        return (
            None if heading is None else display.format_html(heading, self._get_displayed_fields())
        )

    def _format_heading(self) -> str | None:
        """Return None if `status` is unreadable, or holds other values such as `vmap` axes."""
        if not display.is_readable(self.status):
            return None
        status = np.asarray(self.status)
        if not np.isin(status, list(Status)).all():
            return None
        if status.ndim == 0:
            return f"{type(self).__name__}: {Status(int(status)).name}"
        counts = (f"{n} {c.name}" for c in Status if (n := np.count_nonzero(status == c)))
        return f"{type(self).__name__}: batch of {status.shape}: {', '.join(counts)}"

    def _get_displayed_fields(self) -> dict[str, PyTree]:
        return {
            field.name: value
            for field in dataclasses.fields(self)
            if field.name != "status" and (value := getattr(self, field.name)) is not None
        }


def _format_failed_indices(failed: np.ndarray) -> str:
    indices = np.argwhere(failed)
    names = [str(m[0] if len(m) == 1 else tuple(m)) for m in indices[:_MAX_LISTED_INDICES].tolist()]
    suffix = f" and {len(indices) - len(names)} more" if len(indices) > len(names) else ""
    return f"members {', '.join(names)}{suffix}"

"""How a solver describes itself to the contract suite."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp


def _value(result):
    return result.value


@dataclasses.dataclass(frozen=True)
class Case:
    """One small, ordinary problem for one public solver.

    Attributes:
        name: The path under `jf`, such as "linear.lstsq".
        make: From a NumPy generator to the data, a dict of float64 arrays.
        solve: `solve(data, **options)`, which passes the options on to the solver.
        rows: The keys of the data whose first axis `weights=` goes with; empty if it takes none.
        options: Numeric options, each with two values that both reach `ok`.
        answer: From a result to the arrays that are compared and differentiated.
        smooth: Whether the answer has a gradient; if not, that gradient must be zero.
        iterative: Whether it takes `max_steps`.
        scan_steps: A `max_steps` that is enough with `scan=True`; None if it takes no `scan`.
        opaque: Whether the data meets the case's own code before, or without, being checked.
        tolerance: How far two float32 answers may differ, relative to the largest entry.
    """

    name: str
    make: Callable
    solve: Callable
    rows: tuple[str, ...] = ()
    options: dict = dataclasses.field(default_factory=dict)
    answer: Callable = _value
    smooth: bool = True
    iterative: bool = True
    scan_steps: int | None = None
    opaque: bool = False
    tolerance: float = 1e-3

    def vector(self, result):
        """The answer as one vector."""
        return jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(self.answer(result))])

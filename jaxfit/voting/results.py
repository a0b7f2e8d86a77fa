"""What the detectors return."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._core.result import Result, Status
from jaxfit._solver.result_builder import select_status


class VotingResult(Result):
    """Detections as the rows of `value`, by falling `votes`. Rows past `count` are NaN.

    The status is `DEGENERATE` if there is no point to vote, and `NO_MATCH` if nothing is found.

    Attributes:
        votes: The support of each row. `cost` is minus their sum.
        count: The number of rows found.
    """

    votes: Array
    count: Array


def conclude(rows: Array, votes: Array, steps: int, failure: Array, voted: Array) -> dict:
    """The fields of a `VotingResult`. A row is found if it has votes."""
    found = (votes > 0) & (failure == 0)
    count = jnp.sum(found, dtype=np.int32)
    status = select_status(
        (failure != 0, failure),
        (~voted, Status.DEGENERATE),
        (count == 0, Status.NO_MATCH),
        default=Status.CONVERGED,
    )
    return {
        "value": jnp.where(found[:, None], rows, np.nan),
        "cost": -jnp.sum(jnp.where(found, votes, 0)),
        "steps": jnp.asarray(steps, np.int32),
        "status": status,
        "votes": jnp.where(found, votes, np.nan),
        "count": count,
    }


def wrapped(angle: Array, period: float) -> tuple[Array, Array]:
    """`angle` in [0, `period`), and the periods taken off. Just under the seam counts as on it."""
    turns = jnp.floor(angle / period + 1e-5)
    angle = angle - turns * period
    return angle - lax.stop_gradient(jnp.minimum(angle, 0)), turns

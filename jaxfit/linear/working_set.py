"""Solve a sequence of elastic nets, each from the last, on as few columns as they need.

A pass solves exactly on a working set, then measures the gap on all columns and swaps in those
that want to enter. Shapes are fixed, so a support that outgrows its set moves on to a larger one,
and finally to proximal descent, which needs no square matrix.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxfit._backend.control_flow import run_conditional, run_while_loop, select_tree
from jaxfit._backend.fusion import fuse_kernel
from jaxfit._backend.indexing import make_indices, set_row
from jaxfit._backend.matmul import combine_rows
from jaxfit._backend.reductions import compute_sum
from jaxfit._core.result import Status
from jaxfit._solver.iteration import RUNNING, TerminationOptions
from jaxfit._solver.result_builder import select_status
from jaxfit.linear import active_set, proximal
from jaxfit.linear.active_set import Support
from jaxfit.linear.free_set import FreeSet
from jaxfit.linear.matrix import Matrix
from jaxfit.linear.proximal import Net

_CAPACITIES = (256, 1024, 3072)
# Passes in a row that bring nothing in before a solve has stalled.
_PATIENCE = 8


class Path(NamedTuple):
    """The solutions, a row for each strength, of which the first `done` are final."""

    x: Array
    gaps: Array
    steps: Array
    statuses: Array
    done: Array

    def record(self, x: Array, gap: Array, steps: Array, status: Array, final: Array) -> "Path":
        """With more `steps` spent on the current strength."""
        entries = x, gap, self.steps[self.done] + steps, status
        updated = [set_row(a, self.done, e) for a, e in zip(self[:4], entries, strict=True)]
        return Path._make([*updated, self.done + final])


def follow(net: Net, schedule: TerminationOptions, *, ridged: bool) -> Path:
    """Solve for each row of `net.l1`. Unless `ridged`, `net.l2` is zero."""
    size, length = len(net.scale), len(net.l1)
    whole = jnp.zeros(length, np.int32)
    path = Path(jnp.zeros_like(net.l1), net.l1[:, 0], whole, whole + RUNNING, whole[0])
    capacities = _capacities(*net.matrix.shape, ridged=ridged)
    for index, capacity in enumerate(capacities):
        stage = functools.partial(_on_working_set, net, schedule, path, capacity, index > 0)
        path = run_conditional(path.done < length, stage, path) if index else stage()
    if capacities[-1] == size:
        return path
    return run_conditional(path.done < length, lambda: _on_all_columns(net, schedule, path), path)


def _capacities(size: int, count: int, *, ridged: bool) -> list[int]:
    """The sizes of the working sets to try in turn, for `size` columns of `count` rows."""
    # A lasso needs no more columns than there are rows.
    enough = size if ridged or size <= 2 * count else min(size, count + max(count // 4, 32))
    # Past a few columns a row, a step on the Gram matrix costs more than one on the data.
    worthwhile = [c for c in _CAPACITIES if c <= max(4 * count, _CAPACITIES[0])]
    return sorted({enough if enough <= 1.5 * c else c for c in worthwhile})


class _Set(NamedTuple):
    """Some of the columns, their numbers, and their Gram matrix with l2 on its diagonal."""

    numbers: Array
    columns: Matrix
    gram: Array


class _State(NamedTuple):
    path: Path
    chosen: _Set | None  # None if it is all of the columns
    support: Support
    pull: Array  # of the data term, on all columns
    stale: Array
    passes: Array  # at this strength
    futile: Array
    full: Array


def _on_working_set(
    net: Net, schedule: TerminationOptions, path: Path, capacity: int, resume: bool
) -> Path:
    size, count = net.matrix.shape
    everything = capacity == size
    start = path.x[path.done] if resume else jnp.zeros_like(net.l2)
    start_pull = net.pull(start)[0] if resume else net.overlaps(net.target)
    numbers = make_indices(size)
    if not everything:
        urge = jnp.where(start != 0, np.inf, jnp.abs(start_pull) - net.l1[path.done])
        numbers = lax.top_k(urge.astype(np.float32), capacity)[1]

    def within(vector: Array, chosen: _Set | None) -> Array:
        return vector if chosen is None else vector[chosen.numbers]

    columns = net.columns(None if everything else numbers)
    ridge = jnp.eye(capacity, dtype=start.dtype) * (net.l2 if everything else net.l2[numbers])
    first = _Set(numbers, columns, columns.gram() + ridge)
    # A long path on tall data never goes back to the rows.
    from_gram = everything and count > size and len(net.l1) > 1

    def one_pass(state: _State) -> _State:
        path, chosen, support = state[:3]
        if chosen is not None:
            chosen = _swap_in(net._replace(l1=net.l1[path.done]), chosen, support.sign, state.pull)
        gram = (chosen or first).gram
        free = run_conditional(
            state.stale, lambda: FreeSet.of(gram, support.sign != 0), support.free
        )
        return advance(state._replace(chosen=chosen, support=support._replace(free=free)))

    @fuse_kernel
    def advance(state: _State) -> _State:
        path, chosen, support = state[:3]
        here, active = net._replace(l1=net.l1[path.done]), chosen or first
        l1, budget = within(here.l1, chosen), schedule.max_steps - path.steps[path.done]
        pull = within(state.pull, chosen) - within(net.l2, chosen) * support.x
        slack = 0.25 * (schedule.tol * l1 + proximal.rounding(support.x))
        moved, steps, stale = active_set.minimise(
            active.gram, l1, support._replace(pull=pull), slack, budget
        )

        x = moved.x if chosen is None else jnp.zeros_like(start).at[chosen.numbers].set(moved.x)
        if from_gram:
            pull = start_pull - combine_rows(x - start, first.gram)
            misfit = jnp.maximum(start_misfit - compute_sum((x - start) * (start_pull + pull)), 0)
        else:
            residual = net.target - active.columns.combine(moved.x)
            pull, misfit = net.overlaps(residual), compute_sum(residual * residual)
        gap = here.gap(x, pull, misfit)

        changed = jnp.any(moved.sign != support.sign)
        futile = jnp.where(changed, 0, state.futile + 1)
        status = select_status(
            (jnp.isnan(gap), Status.NONFINITE),
            (gap <= schedule.tol, Status.CONVERGED),
            (futile >= _PATIENCE, Status.STALLED),
            default=RUNNING,
        )
        # A second pass, from true residuals, restores the digits that the Gram matrix loses.
        polished = (state.passes > 0) | (len(net.l1) > 1)
        final = ((status != RUNNING) & polished) | (steps >= budget)
        full = ~final & jnp.all(moved.sign != 0) & (status == RUNNING) & (not everything)
        passes, futile = select_tree(final, (zero, zero), (state.passes + 1, futile))
        path = path.record(x, gap, steps, status, final)
        return _State(path, chosen, moved, pull, stale, passes, futile, full)

    start_misfit = net.pull(start)[1] if resume else compute_sum(net.target * net.target)
    chosen = None if everything else first
    x, zero = within(start, chosen), jnp.zeros((), np.int32)
    support = Support(x, x, jnp.sign(x), FreeSet.empty(first.gram))
    state = _State(path, chosen, support, start_pull, jnp.asarray(resume), zero, zero, zero > 0)
    return run_while_loop(lambda s: (s.path.done < len(net.l1)) & ~s.full, one_pass, state).path


def _swap_in(net: Net, chosen: _Set, sign: Array, pull: Array) -> _Set:
    """Replace the idle columns that are least pulled with outsiders that want to enter."""
    urge = jnp.abs(pull) - net.l1
    outside = urge.astype(np.float32).at[chosen.numbers].set(-np.inf)
    most = max(min(len(sign) // 4, len(pull) - len(sign)), 1)
    urges, candidates = lax.top_k(outside, most)
    idlers, slots = lax.top_k(
        jnp.where(sign == 0, -urge[chosen.numbers], -np.inf).astype(np.float32), most
    )
    wanted = (urges > 0) & (idlers > -np.inf)

    def swap() -> _Set:
        entering = jnp.where(wanted, candidates, chosen.numbers[slots])
        numbers = chosen.numbers.at[slots].set(entering)
        fresh = net.columns(entering)
        columns = chosen.columns.map(lambda array: array.at[slots].set(fresh.array))
        ridge = net.l2[entering][:, None] * (make_indices(len(sign)) == slots[:, None])
        rows = fresh.cross(columns) + ridge
        return _Set(numbers, columns, chosen.gram.at[slots].set(rows).at[:, slots].set(rows.T))

    return run_conditional(jnp.any(wanted), swap, chosen)


def _on_all_columns(net: Net, schedule: TerminationOptions, path: Path) -> Path:
    length = proximal.step_length(net)

    def one_strength(carry: tuple[Path, Array]) -> tuple[Path, Array]:
        path, x = carry
        rest = schedule.replace(max_steps=schedule.max_steps - path.steps[path.done])
        end, trip = proximal.descend(net._replace(l1=net.l1[path.done]), x, length, rest)
        return path.record(end.x, end.gap, trip.steps, end.status, jnp.asarray(True)), end.x

    return run_while_loop(
        lambda c: c[0].done < len(net.l1), one_strength, (path, path.x[path.done])
    )[0]

"""`ragged`: fits of different lengths, padded to a few sizes."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit.batching.batch import workers
from jaxfit.batching.chunks import Job, place_shared
from jaxfit.batching.layout import Layout, axes_of, common_count, length_along
from jaxfit.batching.program import Program

# No solver needs more rows than this for a minimal sample, and fewer save no time.
_SMALLEST = 16


def ragged[Fitted](
    fit: Callable[..., Fitted],
    *,
    in_axes: Any = 0,
    max_sizes: int = 4,
    chunk_size: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
) -> Callable[..., Fitted]:
    """Like `batch`, for problems with different numbers of rows.

    An argument with rows is a list of arrays, one a problem, or a pandas `groupby`. They are padded
    to a few sizes, and `fit` gets `weights=`, which is zero on the padding. Results come in the
    order given, as NumPy arrays. One with an entry a row, such as `inliers`, is an array of arrays
    without the padding.

    >>> import jaxfit as jf, numpy as np
    >>> means = jf.ragged(lambda y, weights: (weights * y).sum() / weights.sum())
    >>> print(means([np.arange(3.0), np.arange(40.0), np.arange(2.0)]))
    [ 1.  19.5  0.5]

    Args:
        fit: A function of one problem, which takes `weights` by keyword.
        in_axes: 0 for a list, or for an array with an entry a problem; None for what is shared.
        max_sizes: The limit on padded sizes, each of which compiles once.
        chunk_size: As for `batch`.
        mesh: As for `batch`.
        progress: Show a progress bar.
    """
    program = Program(fit, chunk_size, mesh)
    _check_takes_weights(fit)
    max_sizes = validation.as_size("max_sizes", max_sizes)

    @functools.wraps(fit)
    def batched(*args: Any, **kwargs: Any) -> PyTree:
        problems = _Problems(args, kwargs, in_axes)
        sizes = _padded_sizes(problems.lengths, max_sizes)
        size_of = sizes[np.searchsorted(sizes, problems.lengths)]
        groups = {size: np.flatnonzero(size_of == size) for size in sizes.tolist()}

        def prepare(members: np.ndarray, size: int) -> tuple[Any, ...]:
            padded_args, padded_kwargs = problems.padded(members, size)
            layout, mapped, shared = Layout.of(padded_args, padded_kwargs, in_axes)
            return layout, mapped, place_shared(program, shared)

        results = []
        with workers(len(size_of), progress) as (pool, report):
            for size, members in groups.items():
                layout, mapped, shared = prepare(members, size)
                plan = program.plan(layout, mapped, shared).rounded()
                results.append(Job(program, layout, plan, mapped, shared).start(pool)(report))

        def joined(other: Any, *parts: np.ndarray) -> np.ndarray:
            by_row = [a != b for a, b in zip(other.shape, parts[0].shape[1:], strict=True)]
            return _in_order(parts, list(groups.values()), problems.lengths, by_row)

        # An axis runs over rows if it is different at another size.
        size, members = next(iter(groups.items()))
        if len(groups) > 1:
            other = jax.tree.map(lambda part: part[0], results[1])
        elif any(size in part.shape[1:] for part in jax.tree.leaves(results)):
            other = program.plan(*prepare(members[:1], size + 1)).outputs
        else:
            return results[0]
        return jax.tree.map(joined, other, *results)

    return batched


def _check_takes_weights(fit: Callable[..., PyTree]) -> None:
    try:
        signature = inspect.signature(fit, follow_wrapped=False)
    except ValueError:  # a compiled callable may have none
        return
    if not any(
        p.name == "weights" or p.kind is p.VAR_KEYWORD for p in signature.parameters.values()
    ):
        raise TypeError(
            "`fit` must take `weights=` and pass it to its solver: it is zero on the padded rows"
        )


def _padded_sizes(lengths: np.ndarray, limit: int) -> np.ndarray:
    """Sizes from 2ᵏ and 1.5 · 2ᵏ, so that other data reuses them, that add few rows."""
    ladder = np.outer(_SMALLEST << np.arange(40), [2, 3]).ravel() // 2
    sizes, counts = np.unique(ladder[np.searchsorted(ladder, lengths)], return_counts=True)
    while len(sizes) > limit:
        cheapest = np.argmin(counts[:-1] * np.diff(sizes))
        counts[cheapest + 1] += counts[cheapest]
        sizes, counts = np.delete(sizes, cheapest), np.delete(counts, cheapest)
    return sizes


def _in_order(
    parts: tuple[np.ndarray, ...], groups: list[np.ndarray], lengths: np.ndarray, by_row: list[bool]
) -> np.ndarray:
    if not any(by_row):
        return np.concatenate(parts)[np.argsort(np.concatenate(groups))]
    output = np.empty(len(lengths), object)
    for part, members in zip(parts, groups, strict=True):
        for padded, member in zip(part, members, strict=True):
            output[member] = padded[tuple(slice(lengths[member] if r else None) for r in by_row)]
    return output


class _Problems:
    """The arguments, with each list of problems joined into one array of all their rows."""

    def __init__(self, args: Any, kwargs: Any, in_axes: Any) -> None:
        kwargs = {k: v for k, v in kwargs.items() if k != "weights" or v is not None}
        named, self.axes, self.structure = axes_of(in_axes, (args, kwargs), is_leaf=_holds_problems)
        if set(self.axes) - {0, None}:
            raise ValueError("`in_axes` of a ragged batch must hold only 0 and None")
        self.leaves = [leaf for _, leaf in named]
        mapped = {p: (n, _listed(x)) for p, (n, x) in enumerate(named) if self.axes[p] == 0}
        lists = {p: (n, x) for p, (n, x) in mapped.items() if _is_sequence(x) and not _is_flat(x)}
        for place in mapped.keys() - lists.keys():
            name, leaf = mapped[place]
            self.leaves[place] = (
                leaf if validation.is_prng_key(leaf) else validation.as_array(name, leaf)
            )
            length_along(name, leaf, 0)
        if not lists or not common_count({name: len(leaf) for name, leaf in mapped.values()}):
            raise ValueError(
                "a ragged batch needs a list of arrays, with at least one problem. A tuple or a "
                "dict holds the parts of one argument: make it a list if it holds problems."
            )

        lengths: dict[str, np.ndarray] = {}
        self.joined = {}
        for place, (name, problems) in lists.items():
            join = functools.partial(_join, name, lengths)
            nested = isinstance(problems[0], (tuple, dict))
            self.joined[place] = (
                jax.tree.map(join, *problems, is_leaf=_is_sequence) if nested else join(*problems)
            )
        self.lengths = next(iter(lengths.values()))
        self.firsts = np.cumsum(self.lengths) - self.lengths

    def padded(self, members: np.ndarray, size: int) -> Any:
        """`(args, kwargs)` of these problems. Padding repeats a row, where a model is valid."""
        lengths = self.lengths[members, None]
        live = np.arange(size) < lengths
        rows = self.firsts[members, None] + np.minimum(np.arange(size), lengths - 1)

        def of_members(place: int, leaf: Any) -> Any:
            if place in self.joined:
                return jax.tree.map(lambda joined: joined.take(rows, 0), self.joined[place])
            return leaf if self.axes[place] is None else leaf[members]

        args, kwargs = self.structure.unflatten(of_members(*p) for p in enumerate(self.leaves))
        weights = kwargs.get("weights", live)
        if weights.shape != live.shape:
            raise ValueError("`weights` must be a list of arrays, with one weight a row")
        return args, kwargs | {"weights": np.where(live, weights, weights.dtype.type(0))}


def _holds_problems(node: Any) -> bool:
    return _is_sequence(node) or _is_grouped(node) or isinstance(node, Iterator)


def _is_grouped(node: Any) -> bool:
    return hasattr(type(node), "ngroups")  # a pandas `groupby`, known without importing pandas


def _listed(leaf: Any) -> Any:
    """A pandas `groupby`, a column of lists or an iterator as a list; anything else as it is."""
    if _is_grouped(leaf):
        return [group for _, group in leaf]
    is_column = hasattr(leaf, "iloc") and leaf.ndim == 1
    if isinstance(leaf, Iterator) or (is_column and len(leaf) and np.ndim(leaf.iloc[0])):
        return list(leaf)
    return leaf


def _is_sequence(node: Any) -> bool:
    return isinstance(node, list) or (isinstance(node, np.ndarray) and node.dtype.hasobject)


def _is_flat(sequence: Any) -> bool:
    return len(sequence) > 0 and all(np.isscalar(item) for item in sequence)


def _join(name: str, lengths: dict[str, np.ndarray], *problems: Any) -> np.ndarray:
    """All rows in one array. `lengths` collects, and checks, each problem's number of rows."""
    arrays = [
        p if type(p) is np.ndarray else np.asarray(validation.as_array(name, p)) for p in problems
    ]
    if any(array.ndim == 0 for array in arrays):
        raise ValueError(f"each problem of {name} must be an array of rows")
    own = np.array(list(map(len, arrays)))
    lengths.setdefault(name, own)
    first = next(iter(lengths))
    if len(differing := np.flatnonzero(own != lengths[first])):
        raise ValueError(
            f"{name} and {first} differ in their rows for problem {differing[0]}. Pass what has "
            "no rows as an array, not as a list."
        )
    filled = [array for array in arrays if len(array)] or [np.zeros((1, *arrays[0].shape[1:]))]
    if len({array.shape[1:] for array in filled}) > 1:
        raise ValueError(f"the problems of {name} may differ only along their first axis")
    return np.concatenate(filled)

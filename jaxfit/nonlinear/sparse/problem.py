"""`sparse_least_squares` and `Residuals`: the problem as users state it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxfit._core import validation
from jaxfit._core.pytree import PyTree
from jaxfit._core.validation import ArrayLike
from jaxfit._linalg.rotations import Rotation, is_rotation
from jaxfit._solver.iteration import TerminationOptions
from jaxfit._tracing.trace_cache import trace_user_function
from jaxfit.losses import Loss, as_loss
from jaxfit.nonlinear.parameters import Chart, as_parameters
from jaxfit.nonlinear.sparse.solver import Given, Layout, SparseResult, solve
from jaxfit.nonlinear.sparse.terms import Rows

_MAX_STEPS = 200
_TOL = 1e-3
# Each row holds the outer product of its Jacobian block while a step is solved.
_LARGEST_PRODUCTS = 1 << 32


@dataclasses.dataclass(frozen=True)
class Residuals:
    """One kind of residual, repeated over n rows that each read a few blocks of parameters.

    Attributes:
        function: `function(*blocks, *args)` for one row; it returns that row's d residuals.
        blocks: What a row reads: `(name, index)` for the block `x[name][index[row]]`, or a bare
            `name` for an entry that all rows read whole.
        args: Arrays, or pytrees of them, with a row each along their first axis.
        loss: One of `jf.losses`, applied to each row's length.
        weights: Shape `(n,)`. Zero removes a row, whatever its indices and `args` hold.
    """

    function: Callable[..., PyTree]
    blocks: Sequence[str | tuple[str, ArrayLike]]
    _: dataclasses.KW_ONLY
    args: tuple[Any, ...] = ()
    loss: Loss | None = None
    weights: ArrayLike | None = None


def sparse_least_squares(
    terms: Residuals | Sequence[Residuals],
    x0: Mapping[str, PyTree],
    *,
    fixed: Any = None,
    eliminate: str | None = "auto",
    max_steps: int | None = None,
    tol: float | None = None,
    scan: bool = False,
) -> SparseResult:
    """Minimise Σ weight · loss(‖r‖) over the rows of all `terms`, in memory linear in the rows.

    >>> import jaxfit as jf
    >>> def climb(low, high, measured):
    ...     return high - low - measured
    >>> survey = jf.Residuals(climb, [("h", [0, 1, 0]), ("h", [1, 2, 2])], args=([1, 2, 3.3],))
    >>> fit = jf.sparse_least_squares(survey, {"h": [0, 0, 0]}, fixed={"h": [True, False, False]})
    >>> print(fit.ok, fit.value["h"].round(3))
    True [0.  1.1 3.2]

    Args:
        terms: One `Residuals`, or several.
        x0: The start. Each entry is a pytree of arrays and `jf.Rotation`s, whose first axis runs
            over blocks.
        fixed: Names of entries that keep their start, or a dict from names to masks: booleans of
            shape `(blocks,)`, or of an array's leading axes, or a dict or tuple of those.
        eliminate: The entry to remove by a Schur complement, or None. No row may read two of its
            blocks. By default the largest such entry.
        max_steps: The limit on iterations, 200 by default.
        tol: Stop when a whole Gauss-Newton step would change r by less than `tol` · ‖r‖, and so
            the cost by a share of `tol`². By default 1e-3.
        scan: Run exactly `max_steps` steps, fill `history`, and differentiate through the steps.

    Returns:
        A `SparseResult` whose `value` is like `x0`.
    """
    terms = [terms] if isinstance(terms, Residuals) else terms
    if not (isinstance(terms, Sequence) and terms and all(isinstance(t, Residuals) for t in terms)):
        raise TypeError("`terms` must be a `jf.Residuals`, or a list of them")
    if not isinstance(x0, Mapping) or not all(isinstance(name, str) for name in x0):
        raise TypeError("`x0` must be a dict from names to arrays of parameter blocks")
    dtype = validation.infer_float_dtype(dict(x0), [term.args for term in terms])
    start = as_parameters("x0", _as_arrays("x0", dict(x0)), dtype)
    reads = [_reads(term, start) for term in terms]
    whole = _whole_entries(reads, start)
    given = [_as_given(t, r, start, whole, dtype) for t, r in zip(terms, reads, strict=True)]
    layout = Layout(whole, _eliminated(eliminate, given, start, whole))
    schedule = TerminationOptions.from_options(
        max_steps, tol, scan, dtype, defaults=(_MAX_STEPS, _TOL)
    )
    return solve(given, start, _as_fixed(fixed, start), layout, schedule)


def _as_arrays(name: str, tree: PyTree) -> PyTree:
    """A list is an array, even a list of arrays, since it runs over rows or blocks."""
    return jax.tree.map(
        lambda leaf: validation.as_array(name, leaf),
        tree,
        is_leaf=lambda node: isinstance(node, list),
    )


Reads = list[tuple[str, Any]]  # with an index of None for an entry that is read whole


def _reads(term: Residuals, start: dict[str, PyTree]) -> Reads:
    reads = [(read, None) if isinstance(read, str) else read for read in term.blocks]
    paired = all(
        isinstance(r, (tuple, list)) and len(r) == 2 and isinstance(r[0], str) for r in reads
    )
    if isinstance(term.blocks, (str, Mapping)) or not reads or not paired:
        raise TypeError("`blocks` must be a list of names and of pairs (name, index)")
    for name, _ in reads:
        if name not in start:
            raise ValueError(f"`blocks` names {name!r}, but `x0` has {list(start)}")
    return [(n, None if i is None else validation.as_array("blocks", i)) for n, i in reads]


def _whole_entries(reads: list[Reads], start: dict[str, PyTree]) -> tuple[str, ...]:
    indexed = {name for own in reads for name, index in own if index is not None}
    whole = {name for own in reads for name, index in own if index is None}
    if both := indexed & whole:
        raise ValueError(f"`blocks` reads {sorted(both)} both whole and by index")
    if unread := start.keys() - indexed - whole:
        raise ValueError(f"no term reads {sorted(unread)} of `x0`")
    for name, entry in start.items():
        shapes = [p.matrix.shape[:-2] if is_rotation(p) else p.shape for p in Chart(entry).leaves]
        if not shapes or any(0 in shape for shape in shapes):
            raise ValueError(f"`x0[{name!r}]` holds an empty array, or none")
        if name in indexed and (not all(shapes) or len({shape[0] for shape in shapes}) > 1):
            raise ValueError(f"the arrays of `x0[{name!r}]` need one first axis, not {shapes}")
    return tuple(sorted(whole))


def _as_given(
    term: Residuals, reads: Reads, start: dict[str, PyTree], whole: tuple[str, ...], dtype: np.dtype
) -> Given:
    if not isinstance(term.args, (tuple, list)):
        raise TypeError("`args` must be a tuple; for one argument, write `args=(data,)`")
    arrays = _as_arrays("args", tuple(term.args))
    data, structure = jax.tree.flatten(arrays)
    shapes = [array.shape[:1] for array in data]
    shapes += [index.shape for _, index in reads if index is not None and index.ndim]
    if len(set(shapes)) > 1 or any(len(shape) != 1 or not shape[0] for shape in shapes):
        raise ValueError(
            f"`args` and the indices in `blocks` need the same rows, at least one, not {shapes}. "
            "Let `function` capture what all rows share."
        )
    count = shapes[0][0] if shapes else 1
    weights = validation.as_weights(term.weights, dtype, [(count,)])
    data = [validation.as_operand("args", array, dtype, weights, row_axis=0) for array in data]
    indices = [_as_index(name, index, start[name], weights) for name, index in reads]

    def one(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape[1:], array.dtype)

    blocks = [start[n] if n in whole else jax.tree.map(one, start[n]) for n, _ in reads]
    function = trace_user_function(
        "function", term.function, *blocks, *jax.tree.unflatten(structure, map(one, data))
    )
    outputs = jax.tree.leaves(function.output)
    size = sum(output.size for output in outputs)
    if size == 0 or any(output.dtype.kind == "c" for output in outputs):
        raise ValueError("`function` must return at least one number, and only real ones")
    widest = max(sum(leaf.size for leaf in jax.tree.leaves(block)) for block in blocks)
    if (products := count * widest * max(widest, size)) > _LARGEST_PRODUCTS:
        raise ValueError(
            f"{count} rows that read a block of {widest} numbers need {products:.3g} products at "
            "once; the limit is 2**32. Split that entry of `x0` into smaller blocks."
        )
    rows = Rows(function, tuple(name for name, _ in reads), indices, data, (size, count))
    return Given(rows, as_loss(term.loss, dtype), weights)


def _as_index(name: str, index: Any, entry: PyTree, weights: Any) -> Any:
    if index is None:
        return np.zeros((), np.int32)
    if index.dtype.kind not in "iu":
        raise TypeError(f"the index into {name!r} in `blocks` must be integers, not {index.dtype}")
    count = len(jax.tree.leaves(entry)[0])
    if validation.is_concrete(index) and validation.is_concrete(weights):
        host = np.asarray(index)
        outside = ((host < 0) | (host >= count)) & (weights is None or np.asarray(weights) != 0)
        if outside.any():
            raise ValueError(f"the index into {name!r} in `blocks` must lie in [0, {count})")
    return index.astype(np.int32)


def _eliminated(
    eliminate: Any, given: list[Given], start: dict[str, PyTree], whole: tuple[str, ...]
) -> str | None:
    possible = [n for n in start if all(term.rows.names.count(n) < 2 for term in given)]
    if eliminate == "auto":
        sizes = {
            n: sum(x.size for x in jax.tree.leaves(start[n])) for n in possible if n not in whole
        }
        return max(sizes, key=sizes.__getitem__, default=None)
    if eliminate is not None and eliminate not in possible:
        raise ValueError(
            f"`eliminate` must be None, 'auto', or an entry of which no row reads two blocks "
            f"({possible}), not {eliminate!r}"
        )
    return eliminate


def _as_fixed(fixed: Any, start: dict[str, PyTree]) -> dict[str, PyTree]:
    if not isinstance(fixed, Mapping):
        names = [fixed] if isinstance(fixed, str) else [] if fixed is None else fixed
        if not (isinstance(names, (list, tuple, set)) and all(isinstance(n, str) for n in names)):
            raise TypeError("`fixed` must be names of `x0`, or a dict from names to masks")
        fixed = dict.fromkeys(names, True)
    return _spread(fixed, start)


def _spread(mask: Any, node: PyTree) -> PyTree:
    """A mask for each array of `node`, lined up with its leading axes."""
    if is_rotation(node):
        return Rotation(_lined_up(mask, node.matrix.shape[:-2])[..., None, None])
    if hasattr(node, "shape"):
        return _lined_up(mask, node.shape)
    if isinstance(mask, Mapping):
        if not isinstance(node, Mapping) or not mask.keys() <= node.keys():
            raise ValueError(f"`fixed` has names that the parameters lack: {list(mask)}")
        return jax.tree.map_with_path(
            lambda path, child: _spread(mask.get(path[0].key, False), child),
            node,
            is_leaf=lambda child: child is not node,
        )
    children, structure = jax.tree.flatten(node, is_leaf=lambda child: child is not node)
    masks = [mask] * len(children)
    if isinstance(mask, tuple) and isinstance(node, tuple) and len(mask) == len(node):
        masks = list(mask)
    return jax.tree.unflatten(structure, map(_spread, masks, children))


def _lined_up(mask: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(mask, Mapping):
        raise ValueError(f"`fixed` has names that the parameters lack: {list(mask)}")
    mask = validation.as_array("fixed", mask)
    if mask.dtype != bool:
        raise TypeError(
            "`fixed` must hold booleans, not indices: `np.arange(n) == 0` fixes block 0"
        )
    leading = zip(mask.shape, shape, strict=False)
    if mask.ndim > len(shape) or any(have not in (1, want) for have, want in leading):
        raise ValueError(f"`fixed` has shape {mask.shape}, for parameters of shape {shape}")
    return mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))

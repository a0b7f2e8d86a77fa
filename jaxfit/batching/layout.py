"""The arguments of a batched function, checked and sorted into mapped and shared arrays."""

from typing import Any, NamedTuple, TypeGuard, cast

import jax
import numpy as np

from jaxfit._core import validation

_CHECKED_AT_ONCE = 1 << 18


def axes_of(in_axes: Any, arguments: Any, **options: Any) -> tuple[list[Any], list[Any], Any]:
    """For `(args, kwargs)`: the leaves with their names, the axis of each, and the structure."""
    named, structure = jax.tree.flatten_with_path(arguments, **options)
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    try:
        spread = jax.tree.broadcast(
            (prefix, 0),
            jax.tree.unflatten(structure, [0] * len(named)),
            is_leaf=lambda axis: axis is None,
        )
    except ValueError as error:
        raise ValueError(f"`in_axes` {in_axes} does not match the arguments") from error
    leaves = [(f"argument {jax.tree_util.keystr(path[1:])}", leaf) for path, leaf in named]
    return leaves, cast(Any, structure).flatten_up_to(spread), structure


def common_count(counts: dict[str, int]) -> int:
    """The number of problems, from that of each mapped argument."""
    if len(set(counts.values())) != 1:
        raise ValueError(
            f"`in_axes` must map at least one array, and all over as many problems: {counts}"
        )
    return next(iter(counts.values()))


def length_along(name: str, array: Any, axis: int) -> int:
    shape = np.shape(array)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"{name}, of shape {shape}, has no axis {axis} to map")
    return shape[axis]


class Layout(NamedTuple):
    """Where the mapped and the shared leaves go among the arguments."""

    structure: Any
    is_mapped: tuple[bool, ...]
    key_kinds: tuple[Any, ...]  # keys travel as their bits, which NumPy can slice
    # Whether one more mapped array follows, which marks the elements that float32 would corrupt.
    has_invalid_mask: bool = False

    @classmethod
    def of(
        cls,
        args: Any,
        kwargs: Any,
        in_axes: Any,
        *,
        check_shared: bool = True,
        is_whole_batch: bool = False,
    ) -> tuple["Layout", list[Any], list[Any]]:
        """The layout, the mapped leaves with their axis in front, and the shared leaves.

        With `is_whole_batch`, raise if rounding corrupts an argument in every batch element.
        """
        named, axes, structure = axes_of(in_axes, validation.map_arrays(_as_leaf, (args, kwargs)))
        mapped, shared, key_kinds, counts, invalid_masks = [], [], [], {}, []
        dtype = jax.dtypes.canonicalize_dtype(np.float64)
        for (name, leaf), axis in zip(named, axes, strict=True):
            if axis is None:
                if check_shared and _is_rounded_by_jax(leaf):
                    validation.check_rounding(name, leaf, dtype)
                shared.append(leaf)
                continue
            counts[name] = length_along(name, leaf, axis)
            kind = jax.random.key_impl(leaf) if validation.is_prng_key(leaf) else None
            axis %= leaf.ndim
            leaf = leaf if kind is None else jax.random.key_data(leaf)
            if axis:
                leaf = leaf.transpose(axis, *(a for a in range(leaf.ndim) if a != axis))
            key_kinds.append(kind)
            mapped.append(leaf)
            if _is_rounded_by_jax(leaf) and (mask := _find_rounded_elements(leaf, dtype)).any():
                if is_whole_batch and mask.all():
                    validation.check_rounding(name, leaf[0], dtype)
                invalid_masks.append(mask)
        common_count(counts)
        if invalid_masks:
            mapped.append(np.any(invalid_masks, 0))
        is_mapped = tuple(axis is not None for axis in axes)
        return cls(structure, is_mapped, tuple(key_kinds), bool(invalid_masks)), mapped, shared

    def assemble(self, mapped: list[Any], shared: list[Any]) -> Any:
        ones = (
            x if kind is None else jax.random.wrap_key_data(x, impl=kind)
            for x, kind in zip(mapped, self.key_kinds, strict=True)
        )
        rest = iter(shared)
        return self.structure.unflatten(next(ones if m else rest) for m in self.is_mapped)


def _as_leaf(leaf: Any) -> Any:
    if isinstance(leaf, (jax.Array, int, float)):
        return leaf
    if not isinstance(leaf, np.ndarray) or np.ma.isMaskedArray(leaf) or leaf.dtype.hasobject:
        leaf = validation.as_array("an argument of the batched function", leaf)
    if not isinstance(leaf, np.ndarray):
        return leaf
    if not leaf.dtype.isnative:
        leaf = validation.copy_host_array(leaf)
    if leaf.dtype.kind in "iu" and leaf.size:
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
        if limits.dtype != leaf.dtype and (leaf.min() < limits.min or leaf.max() > limits.max):
            return leaf.astype(np.float64)  # JAX would wrap these integers.
    return leaf


def _is_rounded_by_jax(leaf: Any) -> TypeGuard[np.ndarray]:
    """Whether `leaf` is host data whose precision must be checked before `jit` casts it."""
    # uint32 may hold raw PRNG keys.
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind != "c" and leaf.dtype != np.uint32


def _find_rounded_elements(batch: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Apply `validation.find_rounded_elements` in blocks, to bound its memory."""
    mask = np.zeros(len(batch), bool)
    step = max(1, _CHECKED_AT_ONCE * len(batch) // max(batch.size, 1))
    for start in range(0, len(batch), step):
        rows = slice(start, start + step)
        mask[rows] = validation.find_rounded_elements(batch[rows], dtype)
    return mask

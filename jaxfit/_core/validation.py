"""Validation and conversion of user inputs. It runs on every un-jitted call, so it uses NumPy."""

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxfit._core.pytree import PyTree

# Casting to the working precision may change a coordinate by this fraction of its range.
_MAX_RELATIVE_ROUNDING = 1e-4
# XLA:CPU reads a host array in place if its address is a multiple of this.
_ALIGNMENT, _MIN_ALIGNED_SIZE = 64, 1 << 14
_SAFE_MAGNITUDE, _MAX_COUNT = 1e18, 2**31 - 1


class _HasArray(Protocol):
    def __array__(self) -> Any: ...


class _HasArrayInterface(Protocol):
    @property
    def __array_interface__(self) -> Any: ...


# The types that `as_array` accepts. `jax.typing.ArrayLike` excludes lists, pandas tables and PIL
# images.
ArrayLike = jax.typing.ArrayLike | Sequence[Any] | _HasArray | _HasArrayInterface


def is_concrete(value: Any) -> bool:
    """Whether `value` is not a tracer."""
    return not isinstance(value, jax.core.Tracer)


def is_prng_key(value: Any) -> bool:
    """Whether `value` is an array of typed PRNG keys."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_key(key: Any) -> Array:
    """Return `key`, after checking that it is a single PRNG key, typed or raw."""
    is_raw = getattr(key, "dtype", None) == np.uint32 and key.shape == (2,)
    if not (is_raw or (is_prng_key(key) and key.shape == ())):
        raise TypeError("`key` must be one PRNG key, such as `jax.random.key(0)`, and come first")
    return key


def as_array(name: str, value: Any) -> Any:
    """Return `value` as a JAX array if it is or contains one, and otherwise as a NumPy array."""
    array: Any
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value
    if isinstance(value, jax.Array):
        array = value
    elif isinstance(value, (list, tuple)) and not all(map(is_concrete, jax.tree.leaves(value))):
        array = jnp.asarray(value)
    else:
        array = _as_host_array(name, value)
    if not (array.dtype.kind in "biuf" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"`{name}` must hold real numbers, not {array.dtype}")
    return array


def _as_host_array(name: str, value: Any) -> np.ndarray:
    if value is None:
        raise TypeError(f"`{name}` must be an array, not None")
    try:
        array = np.asanyarray(_fill_masked_entries(value))
        array = np.asarray(_fill_masked_entries(array))  # `__array__` may return a masked array.
        if array.dtype == object:  # pandas nullable columns, Decimal, or None for a missing value
            to_numpy = getattr(value, "to_numpy", None)
            array = to_numpy(float, na_value=np.nan) if to_numpy else array.astype(float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{name}` must be a rectangular array of numbers: {error}") from None
    return array if array.dtype.isnative else copy_host_array(array)


def _fill_masked_entries(value: Any) -> Any:
    """Replace masked entries with NaN, also in nested sequences, whose masks NumPy discards."""
    if isinstance(value, (list, tuple)):
        item_types = set(map(type, value))
        is_nested = any(issubclass(t, (list, tuple, np.ma.MaskedArray)) for t in item_types)
        return list(map(_fill_masked_entries, value)) if is_nested else value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        return value.astype(np.result_type(value.dtype, np.float32)).filled(np.nan)
    return value


def is_number_sequence(value: Any, sequences: Any = list) -> bool:
    """Whether `value` is a sequence of scalars, possibly nested, which represents an array."""
    if not (isinstance(value, sequences) and type(value) in (list, tuple) and value):
        return False
    return all(
        isinstance(item, numbers.Number)
        or getattr(item, "shape", None) == ()
        or is_number_sequence(item, (list, tuple))
        for item in value
    )


def map_arrays(function: Callable[[Any], Any], tree: PyTree, sequences: Any = list) -> PyTree:
    """Apply `jax.tree.map`, treating a list of numbers as one leaf."""
    return jax.tree.map(function, tree, is_leaf=lambda node: is_number_sequence(node, sequences))


def infer_float_dtype(*trees: PyTree) -> np.dtype:
    """Return the dtype of the widest float array in `trees`, at least float32, canonicalized.

    Python scalars and integer arrays are ignored. Without a float array, the result is JAX's
    default.
    """
    max_itemsize = 0
    for tree in trees:
        for leaf in jax.tree.leaves(
            tree, is_leaf=lambda node: is_number_sequence(node, (list, tuple))
        ):
            if getattr(leaf, "weak_type", False):
                continue
            dtypes = [leaf.dtype] if hasattr(leaf, "dtype") else getattr(leaf, "dtypes", [])
            for dtype in dtypes:
                if dtype.kind == "f" or dtype == jnp.bfloat16:
                    max_itemsize = max(max_itemsize, dtype.itemsize)
    return jax.dtypes.canonicalize_dtype(np.float32 if 0 < max_itemsize <= 4 else np.float64)


def as_floats(name: str, value: Any, dtype: np.dtype) -> Any:
    """Return `value` as an array of `dtype`. Use `as_data` where rounding matters."""
    array = as_array(name, value)
    if isinstance(array, np.ndarray):
        with np.errstate(over="ignore"):
            return cast_array(array, dtype)
    return array if array.dtype == dtype and not array.weak_type else array.astype(dtype)


def cast_array(array: Any, dtype: Any) -> Any:
    """Return `array.astype(dtype)`.

    A NumPy array is copied, because the fit may still be running when the caller modifies it. A
    large copy is aligned, so that JAX does not copy it again.
    """
    if not isinstance(array, np.ndarray) or array.size < _MIN_ALIGNED_SIZE:
        return array.astype(dtype)
    byte_count = array.size * np.dtype(dtype).itemsize
    buffer = np.empty(byte_count + _ALIGNMENT, np.uint8)
    start = -buffer.ctypes.data % _ALIGNMENT
    copy = buffer[start : start + byte_count].view(dtype).reshape(array.shape)
    np.copyto(copy, array, "unsafe")
    return copy


def copy_host_array(value: Any) -> Any:
    """Return a copy of a NumPy array, as `cast_array` makes it, and any other `value` unchanged."""
    if not isinstance(value, np.ndarray):
        return value
    return cast_array(np.asarray(value), value.dtype.newbyteorder("="))


def as_data(
    name: str, value: Any, dtype: np.dtype, weights: Any = None, row_axis: int | None = None
) -> Any:
    """Return `as_floats(name, value, dtype)`, or raise if `check_rounding` does."""
    array = as_array(name, value)
    check_rounding(name, array, dtype, weights=weights, row_axis=row_axis)
    return as_floats(name, array, dtype)


def check_rounding(
    name: str,
    array: Any,
    dtype: np.dtype,
    *,
    weights: Any = None,
    row_axis: int | None = None,
) -> None:
    """Raise if casting to `dtype` changes a coordinate by more than 1e-4 of its range.

    The row axis is `row_axis`, or else the axis that matches `weights`, or else the longest one.
    """
    axes = [axis for axis in range(array.ndim) if row_axis in (None, axis)]
    rounding = _measure_rounding(array, dtype, axes, weights)
    if rounding is not None and rounding[0].any():
        low, high, error = (np.asarray(part)[rounding[0]][0] for part in rounding[1:])
        raise ValueError(
            f"`{name}` does not fit {dtype}: its values span {low:.17g} to {high:.17g}, and "
            f"rounding would change them by {error:.3g}. Subtract an offset or rescale it, or "
            'use float64 with `jax.config.update("jax_enable_x64", True)`.'
        )


def find_rounded_elements(batch: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return whether `check_rounding` raises for each element along the first axis of `batch`."""
    rounding = _measure_rounding(batch, dtype, list(range(1, batch.ndim)), None)
    if rounding is None:
        return np.zeros(len(batch), bool)
    return rounding[0].reshape(len(batch), -1).any(1)


def _measure_rounding(
    array: Any, dtype: np.dtype, axes: list[int], weights: Any
) -> tuple[np.ndarray, ...] | None:
    """Return `is_too_coarse, low, high, error` along one of `axes`, or None on a fast path."""
    is_exact = array.dtype.itemsize < dtype.itemsize + (array.dtype.kind not in "iu")
    if is_exact or not is_concrete(array) or not axes or array.size == 0:
        return None
    values = np.asarray(array, np.float64)
    has_row_mask = weights is not None and is_concrete(weights) and weights.ndim == 1
    matching_axes = [axis for axis in axes if has_row_mask and values.shape[axis] == len(weights)]
    values = np.moveaxis(
        values, (matching_axes or [max(axes, key=values.shape.__getitem__)])[0], -1
    )
    if matching_axes:
        values = values[..., np.asarray(weights) != 0]
    if values.shape[-1] < 2:
        return None
    # Fast path: the distance between two rows is a lower bound on the range.
    end_rows = values[..., 0], values[..., -1]
    with np.errstate(all="ignore"):
        magnitude = np.abs(values, order="C").max(-1)
        limits = np.finfo(dtype)
        is_well_spread = magnitude * limits.eps < _MAX_RELATIVE_ROUNDING * np.abs(
            end_rows[0] - end_rows[1]
        )
        if (is_well_spread & (end_rows[1] != 0) & (magnitude > limits.tiny / limits.eps)).all():
            return None
        rounded = values.astype(dtype)
        # Zeros are exact and often padding. Values that overflow are reported as NONFINITE.
        is_counted = np.isfinite(rounded) & (values != 0)
        high = np.max(values, -1, where=is_counted, initial=-np.inf)
        low = np.min(values, -1, where=is_counted, initial=np.inf)
        error = np.max(np.abs(rounded - values), -1, where=is_counted, initial=0)
        varies = high - low > 1e-14 * np.abs(high)
        is_too_coarse = varies & (error > _MAX_RELATIVE_ROUNDING * (high - low))
    return is_too_coarse, low, high, error


def as_weights(weights: Any, dtype: np.dtype, shapes: Collection[tuple[int, ...]]) -> Any:
    """Return `weights`, None or of one of `shapes`. Integers and booleans become int32."""
    if weights is None:
        return None
    array = as_array("weights", weights)
    if array.shape not in shapes:
        allowed = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"`weights` must have shape {allowed}, one per row, not {array.shape}")
    if is_concrete(array):
        host = np.asarray(array)
        if (host < 0).any():
            raise ValueError("`weights` must not be negative")
        if host.dtype.kind in "iu" and (host > _MAX_COUNT).any():
            raise ValueError("integer `weights` must be below 2**31; pass larger ones as floats")
    return (
        cast_array(array, np.int32)
        if array.dtype.kind in "biu"
        else as_floats("weights", array, dtype)
    )


def as_counts(weights: Array, dtype: np.dtype) -> Array:
    """Return the observation count per row: an integer weight, or 1 for a nonzero float weight."""
    return (weights if weights.dtype.kind == "i" else weights != 0).astype(dtype)


def count_rows(weights: Array | None, row_count: int, dtype: np.dtype) -> Array:
    """Return Σw for integer `weights`, and the nonzero count for float `weights`."""
    return jnp.asarray(row_count, dtype) if weights is None else jnp.sum(as_counts(weights, dtype))


def fill_masked_rows(data: Array, row_mask: Array, axis: int = 0) -> Array:
    """Replace masked rows with the first unmasked one, so that their NaNs reach no gradient."""
    valid_row = jax.lax.dynamic_index_in_dim(data, jnp.argmax(row_mask), axis)
    other_axes = [other for other in range(data.ndim) if other != axis % data.ndim]
    return jnp.where(jnp.expand_dims(row_mask, other_axes), data, jax.lax.stop_gradient(valid_row))


def as_option(
    name: str,
    value: Any,
    dtype: np.dtype,
    *,
    low: float = 0,
    high: float = np.inf,
    ends: str = "[]",
) -> Any:
    """Return a scalar option as `dtype`.

    A concrete `value` must lie between `low` and `high`. `ends` gives the interval's brackets, such
    as "(]".
    """
    if type(value) in (int, float) and low < value < high and abs(value) < _SAFE_MAGNITUDE:
        return np.array(value, dtype)
    array = as_array(name, value)
    if array.shape != ():
        raise ValueError(f"`{name}` must be a scalar, not of shape {array.shape}")
    if is_concrete(array):
        number = float(array)
        satisfies_low = number >= low if ends[0] == "[" else number > low
        if not (satisfies_low and (number <= high if ends[1] == "]" else number < high)):
            raise ValueError(f"`{name}` must lie in {ends[0]}{low}, {high}{ends[1]}, not {number}")
    return as_floats(name, array, dtype)


def as_count(name: str, value: Any, *, low: int = 0) -> Any:
    """Return an integer option as int32. It may be traced."""
    if not is_concrete(value):
        return value.astype(np.int32)
    if not isinstance(value, int) or value < low:
        number = as_option(name, np.asarray(value), np.dtype(float), low=low, ends="[)")
        if number % 1:
            raise ValueError(f"`{name}` must be a whole number, not {value}")
    return np.int32(min(int(value), _MAX_COUNT))


def as_size(name: str, value: Any, *, low: int = 1, high: float = np.inf) -> int:
    """Return an integer option that sets a shape, and therefore must not be traced."""
    if not is_concrete(value):
        raise TypeError(f"`{name}` must be a Python integer, since it sets a shape")
    size = int(as_count(name, value, low=low))
    if size > high:
        raise ValueError(f"`{name}` must be at most {high}, the limit, not {size}")
    return size


def check_limit(description: str, size: int, limit: int, hint: str) -> None:
    """Raise if `size` exceeds `limit`, which bounds the memory of a working array."""
    if size > limit:
        formatted_size = f"{size:,}" if size < 10**18 else "over 10**18"
        raise ValueError(f"{description}: {formatted_size}, above the limit of {limit:,}. {hint}")


def as_bounds_pair(bounds: Any) -> Any:
    """Return `(low, high)` from a pair or from SciPy's `Bounds`."""
    pair = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    if isinstance(pair, Mapping) or not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError(f"`bounds` must be a pair (low, high), not {bounds!r}")
    return pair


def as_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value`, after checking that it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def as_operand(
    name: str, value: Any, dtype: np.dtype, weights: Any = None, row_axis: int | None = None
) -> Any:
    """Return an array to pass to a user function.

    Integers keep an integer dtype, for indexing, unless they would overflow it.
    """
    array = as_array(name, value)
    if array.dtype.kind not in "biu":
        return as_data(name, array, dtype, weights, row_axis)
    check_rounding(name, array, dtype, weights=weights, row_axis=row_axis)
    if array.dtype.kind == "b" or array.dtype == np.uint32:  # uint32 may be a raw PRNG key.
        return copy_host_array(array)
    integer_dtype = jax.dtypes.canonicalize_dtype(
        np.int64 if array.dtype.itemsize > 4 else np.int32
    )
    if isinstance(array, np.ndarray) and (array.astype(integer_dtype) != array).any():
        return as_floats(name, array, dtype)
    return cast_array(array, integer_dtype)

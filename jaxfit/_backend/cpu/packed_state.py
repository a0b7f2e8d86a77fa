"""State that a `run_sequential_kernel` updates in place, a few elements per step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfit._backend.fusion import fuse_kernel, run_unfused_call
from jaxfit._backend.indexing import get_element, to_unsigned_index
from jaxfit._core.pytree import PyTreeNode, static_field


def update_rows_in_place(
    count: Any, compute_writes: Callable[[Any, Any], list[tuple[Any, Any]]], array: Any
) -> Any:
    """For k below `count`, store in `array` the `(row, values)` of `compute_writes(k, array)`.

    `PackedState.apply_writes` explains why `compute_writes` is a separate call.
    """

    def write_rows(carry: tuple[Any, Any]) -> tuple[Any, Any]:
        k, array = carry
        for row, values in fuse_kernel(compute_writes)(k, array):
            array = lax.dynamic_update_index_in_dim(array, values, to_unsigned_index(row), 0)
        return k + 1, array

    return lax.while_loop(
        lambda carry: carry[0] < count, fuse_kernel(write_rows), (np.int32(0), array)
    )[1]


class StateWrite(NamedTuple):
    """A write of `value` at `index` of an array in a `PackedState`, performed if `enabled`."""

    index: Any
    value: Any
    enabled: Any = True


class PackedState(PyTreeNode):
    """Named vectors and scalars in one integer array, read as `state.name[i]` or `state.name`.

    Writes to separate arrays could run concurrently, in which case JAX 0.12 ignores the kernel
    attribute. Each array or scalar in a loop carry also costs time in every iteration.
    """

    words: Any
    layout: tuple[tuple[str, "_Region"], ...] = static_field()

    @classmethod
    def from_arrays(cls, **values: Any) -> "PackedState":
        """Pack scalars and arrays. An array is flattened, and a list of arrays is concatenated."""
        word = np.dtype(f"i{max(4, *(value.dtype.itemsize for value in jax.tree.leaves(values)))}")
        segments, layout, start = [np.zeros(1, word)], [], 1  # Disabled writes go to word 0.
        for name, value in values.items():
            arrays = value if isinstance(value, list) else [value]
            size = sum(array.size for array in arrays)
            segments += [_to_word(array, word).ravel() for array in arrays]
            layout.append((name, _Region(start, (size,)[: arrays[0].ndim], arrays[0].dtype)))
            start += size
        if start >= 2**31:
            raise ValueError(f"this problem needs {start} words of memory; the limit is 2**31")
        return cls(run_unfused_call(jnp.concatenate, segments), tuple(layout))

    def __getattr__(self, name: str) -> Any:
        if name == "layout" or name not in dict(self.layout):
            raise AttributeError(name)
        region = dict(self.layout)[name]
        view = _RegionView(self.words, region)
        return view if region.shape else view[0]

    def apply_writes(
        self, compute_writes: Callable[["PackedState"], dict[str, Any]]
    ) -> "PackedState":
        """Apply `compute_writes(self)`: for each name, a new scalar or a list of `StateWrite`.

        XLA copies the entire array unless every read provably precedes the write, and fusion moves
        reads later. `compute_writes` is therefore a call that XLA does not inline, and every write
        takes its address and value from that call.
        """

        def pack_writes(state: PackedState) -> Any:
            pairs = []
            for name, change in compute_writes(state).items():
                start, _, dtype = dict(self.layout)[name]
                writes = change if type(change) is list else [StateWrite(0, change)]
                for index, value, enabled in writes:
                    address = jnp.where(enabled, start + index, 0).astype(self.words.dtype)
                    pairs += [address, _to_word(jnp.asarray(value, dtype), self.words.dtype)]
            # Unlike `stack`, selects form one fusion, whose elements share their reads.
            indices = lax.iota(np.int32, len(pairs))
            packed = jnp.zeros(len(pairs), self.words.dtype)
            for position, word in enumerate(pairs):
                packed = lax.select(indices == position, lax.broadcast(word, packed.shape), packed)
            return packed

        pairs, words = fuse_kernel(pack_writes)(self), self.words
        for k in range(0, len(pairs), 2):
            words = lax.dynamic_update_index_in_dim(
                words, pairs[k + 1], to_unsigned_index(pairs[k]), 0
            )
        return self.replace(words=words)


class _Region(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass
class _RegionView:
    words: Any
    region: _Region

    def __len__(self) -> int:
        return self.region.shape[0]

    def __getitem__(self, index: Any) -> Any:
        start, _, dtype = self.region
        if isinstance(index, slice):
            word = self.words[start : start + len(self)][index]
        else:
            word = get_element(self.words, start + index)
        if dtype.kind == "f":
            return lax.bitcast_convert_type(word.astype(f"i{dtype.itemsize}"), dtype)
        return word.astype(dtype)


def _to_word(value: Any, word: np.dtype) -> Any:
    if value.dtype.kind == "f":
        value = lax.bitcast_convert_type(value, f"i{value.dtype.itemsize}")
    return value.astype(word)

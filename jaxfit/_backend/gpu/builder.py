"""Appends statements to a kernel, and fuses independent loops over the same indices.

All threads of a group hold the same scalars and take the same branches. They differ only inside a
distributed loop, and its reductions end by giving every thread the same result.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxfit._backend.gpu.expressions import INDEX, Expression, ExpressionGraph, Index
from jaxfit._backend.gpu.statements import (
    Assign,
    Barrier,
    Block,
    Break,
    For,
    If,
    Space,
    Statement,
    Storage,
    Store,
    While,
)

WARP_SIZE = 32
# From two tuples of operands to their combination. It must be associative and commutative.
type Combiner = Callable[[Sequence[Expression], Sequence[Expression]], Sequence[Expression]]


class KernelBuilder:
    """The statements that solve one problem with a group of `group_size` threads."""

    def __init__(self, group_size: int) -> None:
        self.group_size = group_size
        self.graph = ExpressionGraph()
        self.root = Block()
        self._blocks = [self.root]
        self._caches: list[dict[Hashable, Any]] = [{}]
        self._statements = self.root.statements
        self._counter = itertools.count(1)

    def emit(self, statement: Statement) -> None:
        self._statements.append(statement)

    @contextlib.contextmanager
    def emit_into(self, statements: list[Statement]) -> Iterator[None]:
        previous, self._statements = self._statements, statements
        yield
        self._statements = previous

    @contextlib.contextmanager
    def enter_block(self, block: Block) -> Iterator[None]:
        self._blocks.append(block)
        self._caches.append({})
        with self.emit_into(block.statements):
            yield
        del self._blocks[-1], self._caches[-1]

    def memoize[Result](self, key: Hashable, emit: Callable[[], Result]) -> Result:
        """The result of `emit()`, reused while the block that holds its statements is open."""
        for cache in self._caches:
            if key in cache:
                return cache[key]
        return self._caches[-1].setdefault(key, emit())

    def declare(self, dtype: np.dtype, space: Space = Space.VARIABLE, size: int = 1) -> Storage:
        if space is Space.WORKSPACE and self.group_size == 1:
            space = Space.PRIVATE
        storage = Storage(f"{space.name.lower()}{next(self._counter)}", dtype, space, size)
        self._blocks[-1].declarations.append(storage)
        return storage

    def read(self, storage: Storage, *offset: Index, after: For | None = None) -> Expression:
        """The current value, or that which the loop `after` left."""
        position = next(self._counter) if after is None else after.position
        offsets = map(self.graph.as_expression, offset)
        return self.graph.read(storage, len(self._blocks) - 1, position, *offsets)

    def _record_write(self, storage: Storage, *operands: Expression | None) -> None:
        conditions = (block.condition for block in self._blocks)
        storage.dependencies += [x for x in (*operands, *conditions) if x is not None]

    def assign(self, variables: Sequence[Storage], values: Sequence[Expression]) -> None:
        pairs = list(zip(variables, values, strict=True))
        for variable, value in pairs:
            self._record_write(variable, value)
        self.emit(Assign(pairs))

    def store(
        self, buffer: Storage, offset: Index, value: Expression, condition: Expression | None = None
    ) -> None:
        offset = self.graph.as_expression(offset)
        self._record_write(buffer, offset, value, condition)
        self.emit(Store(buffer, offset, value, condition))

    @contextlib.contextmanager
    def emit_if(self, condition: Expression) -> Iterator[None]:
        branch = If(Block(condition=condition))
        self.emit(branch)
        with self.enter_block(branch.body):
            yield

    @contextlib.contextmanager
    def emit_while(self) -> Iterator[None]:
        """The body must call `break_unless` before it writes anything that outlives the loop."""
        loop = While(Block())
        self.emit(loop)
        with self.enter_block(loop.body):
            yield

    def break_unless(self, condition: Expression) -> None:
        self._blocks[-1].condition = condition
        self.emit(Break(condition))

    def emit_for(self, indices: Sequence[Expression], *, is_distributed: bool) -> For:
        loop = For(tuple(indices), is_distributed, next(self._counter))
        self.emit(loop)
        return loop

    def find_or_emit_for(
        self, indices: Sequence[Expression], operands: Sequence[Expression], *, is_distributed: bool
    ) -> For:
        """A loop that can evaluate `operands`. Fusing with an earlier one shares their rows."""
        position = max((operand.position for operand in operands), default=0)
        for loop in reversed(self._statements):
            if not isinstance(loop, For):
                continue
            if loop.position <= position:
                break
            if (loop.indices, loop.is_distributed) == (tuple(indices), is_distributed):
                return loop
        return self.emit_for(indices, is_distributed=is_distributed)

    @contextlib.contextmanager
    def write_in_loop(self, loop: For, *buffers: Storage) -> Iterator[None]:
        """Enter the body of `loop`, with the barriers that its stores to `buffers` need."""
        barriers = [Barrier(buffer) for buffer in buffers if buffer.space is Space.WORKSPACE]
        loop.prologue += barriers
        loop.epilogue += barriers
        with self.enter_block(loop.body):
            yield

    def reduce_in_loop(
        self,
        loop: For,
        combine: Combiner,
        identities: Sequence[Expression],
        operands: Sequence[Expression],
    ) -> list[Expression]:
        """Combine the values that `operands` take in all iterations of `loop`."""
        accumulators = [self.declare(identity.dtype) for identity in identities]
        with self.emit_into(loop.prologue):
            self.assign(accumulators, identities)
        with self.enter_block(loop.body):
            self.accumulate(accumulators, combine, operands)
        if loop.is_distributed and self.group_size > 1:
            with self.emit_into(loop.epilogue):
                self._reduce_over_warp(accumulators, combine)
                if self.group_size > WARP_SIZE:
                    self._reduce_over_block(accumulators, combine, identities)
        return [self.read(accumulator, after=loop) for accumulator in accumulators]

    def accumulate(
        self, accumulators: Sequence[Storage], combine: Combiner, operands: Sequence[Expression]
    ) -> None:
        self.assign(accumulators, combine([self.read(x) for x in accumulators], operands))

    def _reduce_over_warp(self, accumulators: Sequence[Storage], combine: Combiner) -> None:
        def shuffle(template: str) -> list[Expression]:
            return [self.graph.apply(x.dtype, template, self.read(x)) for x in accumulators]

        for level in range(min(self.group_size, WARP_SIZE).bit_length() - 1):
            self.accumulate(accumulators, combine, shuffle(f"shuffle_xor({{0}}, {1 << level})"))
        # Contraction into FMAs can make the two sides of an exchange round differently.
        self.assign(accumulators, shuffle("shuffle_first({0})"))

    def _reduce_over_block(
        self, accumulators: Sequence[Storage], combine: Combiner, identities: Sequence[Expression]
    ) -> None:
        warp_count = self.group_size // WARP_SIZE
        partials = [self.declare(x.dtype, Space.SHARED, warp_count) for x in accumulators]
        own_warp = self.graph.apply(INDEX, "lane / 32")
        is_first = self.graph.compare(self.graph.apply(INDEX, "lane % 32"), "==", 0)
        self._statements += map(Barrier, partials)
        for partial, accumulator in zip(partials, accumulators, strict=True):
            self.store(partial, own_warp, self.read(accumulator), is_first)
        self._statements += map(Barrier, partials)
        self.assign(accumulators, identities)
        warp = self.graph.get_loop_index(warp_count, 0)
        with self.enter_block(self.emit_for([warp], is_distributed=False).body):
            self.accumulate(accumulators, combine, [self.read(x, warp) for x in partials])

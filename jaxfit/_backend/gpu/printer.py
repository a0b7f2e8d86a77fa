"""Prints the live statements of a kernel as CUDA C++, and lays out its workspace.

An expression is printed once, before its first use, in the outermost scope that defines its
operands. It never leaves a branch, so rare branches add no work to the common path.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence

from jaxfit._backend.gpu.expressions import Expression
from jaxfit._backend.gpu.scalar_operations import format_constant, get_c_type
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

_BARRIER = "synchronize_group();"
# Unrolling overlaps the latencies of several rows. Longer bodies have enough independent work.
_MAX_UNROLLED_LINE_COUNT = 160
_UNROLL_FACTOR = 4


def find_live_storage(outputs: Iterable[Storage]) -> set[Storage]:
    live, visited = set(outputs), set()
    stack = [expression for storage in live for expression in storage.dependencies]
    while stack:
        expression = stack.pop()
        if expression not in visited:
            visited.add(expression)
            stack += expression.operands
            if expression.storage is not None and expression.storage not in live:
                live.add(expression.storage)
                stack += expression.storage.dependencies
    return live


@dataclasses.dataclass
class _Scope:
    statement: Statement | None
    workspace_end: int
    lines: list[str] = dataclasses.field(default_factory=list)
    expressions: list[Expression] = dataclasses.field(default_factory=list)


class SourcePrinter:
    """After `print_block`, `byte_counts` holds the memory that a problem needs in each space.

    For variables that is the most that one statement assigns, such as the state of a loop.
    """

    def __init__(self, live: set[Storage]) -> None:
        self.live = live
        self.byte_counts = dict.fromkeys(Space, 0)
        self._scopes: list[_Scope] = []
        self._names: dict[Expression, str] = {}

    def print_block(self, block: Block, owner: Statement | None = None) -> list[str]:
        scope = _Scope(owner, self._scopes[-1].workspace_end if self._scopes else 0)
        self._scopes.append(scope)
        scope.lines += [self._declare(x, scope) for x in block.declarations if x in self.live]
        self._print_statements(block.statements)
        for expression in self._scopes.pop().expressions:
            del self._names[expression]
        return scope.lines

    def _declare(self, storage: Storage, scope: _Scope) -> str:
        c_type, name = get_c_type(storage.dtype), storage.name
        if storage.space is Space.VARIABLE:
            return f"{c_type} {name};"
        if storage.space is Space.WORKSPACE:  # sibling scopes share their part of it
            start, scope.workspace_end = (
                scope.workspace_end,
                scope.workspace_end + storage.byte_count,
            )
            end = max(self.byte_counts[Space.WORKSPACE], scope.workspace_end)
            self.byte_counts[Space.WORKSPACE] = end
            return f"{c_type}* const {name} = ({c_type}*)(workspace + {start});"
        self.byte_counts[storage.space] += storage.byte_count
        qualifier = "__shared__ " if storage.space is Space.SHARED else ""
        return f"{qualifier}{c_type} {name}[{max(storage.size, 1)}];"

    def _is_live(self, statement: Statement) -> bool:
        match statement:
            case Assign(pairs):
                return any(variable in self.live for variable, _ in pairs)
            case Store(buffer) | Barrier(buffer):
                return buffer in self.live
            case For(body=body) | If(body) | While(body):
                return any(map(self._is_live, body.statements))
        return False

    def _print_statements(self, statements: Sequence[Statement]) -> None:
        lines = self._scopes[-1].lines
        for statement in statements:
            if isinstance(statement, Break):
                lines.append(f"if (!{self._evaluate(statement.condition)}) break;")
            elif self._is_live(statement):
                lines.extend(self._print_statement(statement))

    def _print_statement(self, statement: Statement) -> list[str]:
        match statement:
            case Assign(pairs):
                size = sum(
                    variable.dtype.itemsize for variable, _ in pairs if variable in self.live
                )
                self.byte_counts[Space.VARIABLE] = max(self.byte_counts[Space.VARIABLE], size)
                return [
                    f"{x.name} = {self._evaluate(value)};" for x, value in pairs if x in self.live
                ]
            case Store(buffer, offset, value, condition):
                guard = "" if condition is None else f"if ({self._evaluate(condition)}) "
                return [
                    f"{guard}{buffer.name}[{self._evaluate(offset)}] = {self._evaluate(value)};"
                ]
            case Barrier():
                return [] if self._scopes[-1].lines[-1:] == [_BARRIER] else [_BARRIER]
            case If(Block(condition=Expression() as condition) as body):
                header = f"if ({self._evaluate(condition)})"
                return _enclose(header, self.print_block(body, statement))
            case While(body):
                return _enclose("while (true)", self.print_block(body, statement))
            case For():
                self._print_statements(statement.prologue)
                loop = self._print_for(statement)
                self._scopes[-1].lines.extend(loop)
                self._print_statements(statement.epilogue)
        return []

    def _print_for(self, loop: For) -> list[str]:
        stride = trip_count = math.prod(index.extent for index in loop.indices)
        lines = []
        for axis, index in enumerate(loop.indices):
            stride //= index.extent
            remainder = f" % {index.extent}" if axis else ""
            lines.append(f"const int {index.template} = k / {stride}{remainder};")
        lines += self.print_block(loop.body, loop)
        start, step = ("lane", "GROUP_SIZE") if loop.is_distributed else ("0", "1")
        is_in_branch = any(isinstance(scope.statement, If) for scope in self._scopes)
        factor = 1 if is_in_branch or len(lines) > _MAX_UNROLLED_LINE_COUNT else _UNROLL_FACTOR
        header = f"for (int k = {start}; k < {trip_count}; k += {step})"
        return [f"#pragma unroll {factor}", *_enclose(header, lines)]

    def _evaluate(self, root: Expression) -> str:
        """Print what `root` needs, and return its name."""
        stack = [root]
        while stack:
            expression = stack[-1]
            if expression in self._names:
                stack.pop()
            elif pending := [x for x in expression.operands if x not in self._names]:
                stack += reversed(pending)
            elif expression.value is not None:
                self._names[expression] = format_constant(expression.value)
            elif expression.extent:
                self._names[expression] = expression.template
            else:
                name = self._names[expression] = f"v{expression.number}"
                text = expression.template.format(*(self._names[x] for x in expression.operands))
                scope = self._find_scope(expression)
                scope.lines.append(f"const {get_c_type(expression.dtype)} {name} = {text};")
                scope.expressions.append(expression)
        return self._names[root]

    def _find_scope(self, expression: Expression) -> _Scope:
        for scope in reversed(self._scopes[expression.depth + 1 :]):
            owner = scope.statement
            if isinstance(owner, If) or (
                isinstance(owner, For) and not expression.loop_indices.isdisjoint(owner.indices)
            ):
                return scope
        return self._scopes[expression.depth]


def _enclose(header: str, lines: list[str]) -> list[str]:
    return [header + " {", *(f"  {line}" for line in lines), "}"]

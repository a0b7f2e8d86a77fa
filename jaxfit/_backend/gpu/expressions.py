"""Scalar expressions of a generated kernel, as a hash-consed DAG with constant folding."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
# The templates that are evaluated when all operands are constants.
_FOLDS: dict[str, Callable[..., Any]] = {
    "{0} + {1}": operator.add,
    "{0} - {1}": operator.sub,
    "{0} * {1}": operator.mul,
    "{0} / {1}": lambda left, right: left // right if left.dtype.kind in "iu" else left / right,
    "{0} % {1}": operator.mod,
    "{0} & {1}": operator.and_,
    "{0} | {1}": operator.or_,
    "{0} == {1}": operator.eq,
    "{0} != {1}": operator.ne,
    "{0} < {1}": operator.lt,
    "{0} <= {1}": operator.le,
    "{0} > {1}": operator.gt,
    "{0} >= {1}": operator.ge,
    "maximum({0}, {1})": np.maximum,
    "minimum({0}, {1})": np.minimum,
    "!{0}": np.logical_not,
    "-{0}": operator.neg,
    "{0}": lambda value: value,
}
_COMMUTATIVE = frozenset({"{0} + {1}", "{0} * {1}", "{0} & {1}", "{0} | {1}"})
_SELECT = "{0} ? {1} : {2}"
# Translation stops here, after a few seconds, rather than run out of memory.
_MAX_EXPRESSION_COUNT = 400_000


class UnsupportedProgramError(Exception):
    """The program has no translation to a kernel. The message is the reason shown to users."""


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Expression:
    """A C expression, `template.format(*operands)`. The operators are for non-negative indices.

    Attributes:
        number: The order of creation.
        loop_indices: The loop indices that it depends on.
        depth: The nesting depth of the innermost block whose storage it reads.
        position: The position of the last statement whose result it reads.
        value: The NumPy scalar, if it is a constant.
        storage: The variable or buffer, if it is a read.
        extent: The trip count, if it is a loop index.
    """

    graph: "ExpressionGraph"
    dtype: np.dtype
    template: str
    operands: tuple["Expression", ...] = ()
    number: int = 0
    loop_indices: frozenset["Expression"] = frozenset()
    depth: int = 0
    position: int = 0
    value: Any = None
    storage: Any = None
    extent: int = 0

    def _combine(self, template: str, other: "Index") -> "Expression":
        return self.graph.apply(INDEX, template, self, self.graph.as_expression(other))

    def __add__(self, other: "Index") -> "Expression":
        return self._combine("{0} + {1}", other)

    __radd__ = __add__

    def __sub__(self, other: "Index") -> "Expression":
        return self + -other if isinstance(other, int) else self._combine("{0} - {1}", other)

    def __rsub__(self, other: int) -> "Expression":
        return self.graph.as_expression(other) - self

    def __mul__(self, other: int) -> "Expression":
        return self._combine("{0} * {1}", other)

    def __floordiv__(self, other: int) -> "Expression":
        return self if other == 1 else self._combine("{0} / {1}", other)

    def __mod__(self, other: int) -> "Expression":
        return self._combine("{0} % {1}", other)


type Index = int | Expression


class ExpressionGraph:
    """Creates expressions. Equal expressions are the same object."""

    def __init__(self) -> None:
        self._expressions: dict[Hashable, Expression] = {}
        self._substitutions: dict[Hashable, dict[Expression, Expression]] = {}

    def _intern(self, key: Hashable, expression: Expression) -> Expression:
        expression.number = len(self._expressions)
        if expression.number > _MAX_EXPRESSION_COUNT:
            raise UnsupportedProgramError(
                f"the program expands to more than {_MAX_EXPRESSION_COUNT} scalar operations"
            )
        for operand in expression.operands:
            if not operand.loop_indices <= expression.loop_indices:
                expression.loop_indices |= operand.loop_indices
            expression.depth = max(expression.depth, operand.depth)
            expression.position = max(expression.position, operand.position)
        self._expressions[key] = expression
        return expression

    def get_constant(self, dtype: np.dtype, value: Any) -> Expression:
        scalar = np.asarray(value).astype(dtype)[()]
        key = dtype, scalar.tobytes()
        return self._expressions.get(key) or self._intern(
            key, Expression(self, dtype, "", value=scalar)
        )

    def as_expression(self, index: Index) -> Expression:
        return index if isinstance(index, Expression) else self.get_constant(INDEX, index)

    def get_loop_index(self, extent: int, occurrence: int) -> Expression:
        """The index that runs over `range(extent)`. `occurrence` tells equal extents apart."""
        name = f"i{extent}_{occurrence}"
        if name not in self._expressions:
            index = self._intern(name, Expression(self, INDEX, name, extent=extent))
            index.loop_indices = frozenset([index])
        return self._expressions[name]

    def read(self, storage: Any, depth: int, position: int, *offset: Expression) -> Expression:
        """The value of a variable, or of a buffer at `offset`, after statement `position`."""
        key = storage, depth, position, offset
        if key not in self._expressions:
            template = storage.name + ("[{0}]" if offset else "")
            read = Expression(self, storage.dtype, template, offset, storage=storage)
            read.depth, read.position = depth, position
            self._intern(key, read)
        return self._expressions[key]

    def apply(self, dtype: np.dtype, template: str, *operands: Expression) -> Expression:
        """`template.format(*operands)`, converted to `dtype`."""
        if template in _COMMUTATIVE:  # a constant goes last
            operands = tuple(sorted(operands, key=lambda x: (x.value is not None, x.number)))
        key = dtype, template, operands
        return (
            self._expressions.get(key)
            or self._simplify(dtype, template, operands)
            or self._intern(key, Expression(self, dtype, template, operands))
        )

    def _simplify(
        self, dtype: np.dtype, template: str, operands: tuple[Expression, ...]
    ) -> Expression | None:
        if template == _SELECT:
            condition, if_true, if_false = operands
            if condition.value is None:
                return if_true if if_true is if_false else None
            return if_true if condition.value else if_false
        if template not in _FOLDS or operands[-1].value is None:
            return None
        if all(operand.value is not None for operand in operands):
            with np.errstate(all="ignore"):
                return self.get_constant(dtype, _FOLDS[template](*(x.value for x in operands)))
        left, right = operands
        if template in ("{0} * {1}", "{0} / {1}") and right.value == 1:
            return left
        if dtype == BOOL and template in ("{0} & {1}", "{0} | {1}"):
            return left if right.value == (template == "{0} & {1}") else right
        if dtype == INDEX and template == "{0} + {1}":
            if right.value == 0:
                return left
            # Chained slices then share the elements that they have in common.
            if left.template == template and left.operands[1].value is not None:
                return left.operands[0] + self.apply(INDEX, template, left.operands[1], right)
        return None

    def select(
        self, condition: Expression, if_true: Expression, if_false: Expression
    ) -> Expression:
        return self.apply(if_true.dtype, _SELECT, condition, if_true, if_false)

    def compare(self, left: Index, relation: str, right: Index) -> Expression:
        return self.apply(BOOL, f"{{0}} {relation} {{1}}", *map(self.as_expression, (left, right)))

    def conjoin(self, conditions: list[Expression]) -> Expression:
        """Whether all of `conditions` hold."""
        both = functools.partial(self.apply, BOOL, "{0} & {1}")
        return functools.reduce(both, conditions, self.get_constant(BOOL, True))

    def clamp_index(self, index: Index, maximum: int) -> Index:
        """`index`, of any integer type, clamped to [0, `maximum`]."""
        if maximum == 0:
            return 0
        index = self.as_expression(index)
        dtype = index.dtype
        limit = self.get_constant(dtype, min(maximum, np.iinfo(dtype).max))
        index = self.apply(dtype, "maximum({0}, {1})", index, self.get_constant(dtype, 0))
        index = self.apply(dtype, "minimum({0}, {1})", index, limit)
        return index if dtype == INDEX else self.apply(INDEX, "{0}", index)

    def substitute(self, root: Expression, mapping: Mapping[Expression, Index]) -> Expression:
        """`root` with loop indices replaced, all at once, by their values in `mapping`."""
        changed = {old: self.as_expression(new) for old, new in mapping.items() if old is not new}
        if root.loop_indices.isdisjoint(changed):
            return root
        results = self._substitutions.setdefault(frozenset(changed.items()), dict(changed))
        stack = [root]  # a chain of operations can be deeper than Python's recursion limit
        while stack:
            node = stack[-1]
            if node in results:
                stack.pop()
                continue
            affected = [x for x in node.operands if not x.loop_indices.isdisjoint(changed)]
            if pending := [x for x in affected if x not in results]:
                stack += pending
                continue
            operands = [results.get(operand, operand) for operand in node.operands]
            if node.storage is None:
                results[node] = self.apply(node.dtype, node.template, *operands)
            else:
                results[node] = self.read(node.storage, node.depth, node.position, *operands)
        return results[root]

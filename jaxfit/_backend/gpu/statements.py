"""Storage and statements of a generated kernel. Expressions are printed where first needed."""

import dataclasses
import enum

import numpy as np

from jaxfit._backend.gpu.expressions import Expression


class Space(enum.Enum):
    """Where a value is stored. A group is the set of threads that solve one problem."""

    VARIABLE = enum.auto()  # a scalar of each thread
    PRIVATE = enum.auto()  # an array of each thread
    SHARED = enum.auto()  # an array in the shared memory of a group that is a whole block
    WORKSPACE = enum.auto()  # an array of the group, in global memory
    INPUT = enum.auto()
    OUTPUT = enum.auto()


@dataclasses.dataclass(eq=False, repr=False)
class Storage:
    """A variable or a flat buffer. It is live if a live expression reads it.

    Attributes:
        dependencies: The values, offsets and enclosing conditions of all writes to it.
    """

    name: str
    dtype: np.dtype
    space: Space
    size: int = 1
    dependencies: list[Expression] = dataclasses.field(default_factory=list)

    @property
    def byte_count(self) -> int:
        """Rounded up, so that any type is aligned after it."""
        return -(-self.size * self.dtype.itemsize // 16) * 16


@dataclasses.dataclass(eq=False)
class Block:
    """A C scope. `condition` is that of the branch or `while` loop whose body it is."""

    statements: list["Statement"] = dataclasses.field(default_factory=list)
    declarations: list[Storage] = dataclasses.field(default_factory=list)
    condition: Expression | None = None


@dataclasses.dataclass(eq=False)
class Assign:
    """Evaluate all values, then assign each to its variable."""

    pairs: list[tuple[Storage, Expression]]


@dataclasses.dataclass(eq=False)
class Store:
    buffer: Storage
    offset: Expression
    value: Expression
    condition: Expression | None = None


@dataclasses.dataclass(eq=False)
class Barrier:
    """Synchronize the group, to order its accesses to `buffer`."""

    buffer: Storage


@dataclasses.dataclass(eq=False)
class For:
    """A loop over all combinations of `indices`.

    Attributes:
        is_distributed: Whether the group divides the iterations. Otherwise each thread runs all.
        position: Expressions of a lower position can be evaluated in it.
        prologue, epilogue: Statements before and after it, in the enclosing scope.
    """

    indices: tuple[Expression, ...]
    is_distributed: bool
    position: int
    body: Block = dataclasses.field(default_factory=Block)
    prologue: list["Statement"] = dataclasses.field(default_factory=list)
    epilogue: list["Statement"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class If:
    body: Block


@dataclasses.dataclass(eq=False)
class While:
    """Repeat `body` until its `Break`."""

    body: Block


@dataclasses.dataclass(eq=False)
class Break:
    """Leave the enclosing `While` unless `condition` holds."""

    condition: Expression


type Statement = Assign | Store | Barrier | For | If | While | Break

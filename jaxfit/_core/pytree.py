"""Frozen dataclasses that are pytrees."""

import ast
import dataclasses
from typing import Any, ClassVar, Self, dataclass_transform

import jax

PyTree = Any


def register_serialization[Class: type](cls: Class) -> Class:
    """Let `jax.export` serialize a named tuple or `PyTreeNode` that is part of a result.

    Serialized programs hold the name of the class and its static fields, which must be literals.
    """
    name = f"jaxfit.{cls.__name__}"
    node_type: type = cls
    if issubclass(node_type, tuple):
        jax.export.register_namedtuple_serialization(node_type, serialized_name=name)
    else:
        jax.export.register_pytree_node_serialization(
            node_type,
            serialized_name=name,
            serialize_auxdata=lambda fields: repr(fields).encode(),
            deserialize_auxdata=lambda text: ast.literal_eval(text.decode()),
        )
    return cls


def static_field(**options: Any) -> Any:
    """Declare a `PyTreeNode` field that is a compile-time constant instead of a traced leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


def _register_pytree_node(cls: Any) -> None:
    """Register the dataclass `cls` as a pytree.

    With `register_dataclass`, classes with identical fields have equal tree structures, and in
    about 1% of cases `jit` then runs the program that it compiled for another class.
    """
    fields = dataclasses.fields(cls)
    child_names = [field.name for field in fields if not field.metadata.get("static")]
    static_names = [field.name for field in fields if field.metadata.get("static")]
    keys, names = (
        [jax.tree_util.GetAttrKey(name) for name in child_names],
        child_names + static_names,
    )

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        values = [getattr(node, name) for name in names]
        return values[: len(child_names)], tuple(values[len(child_names) :])

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, static_values = flatten(node)
        return list(zip(keys, children, strict=True)), static_values

    def unflatten(static_values: tuple[Any, ...], children: Any) -> Any:
        return cls(**dict(zip(names, (*children, *static_values), strict=True)))

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)


@dataclass_transform(
    frozen_default=True, eq_default=False, field_specifiers=(static_field, dataclasses.field)
)
class PyTreeNode:
    """Base class: each subclass is a frozen dataclass, and a pytree of its annotated fields."""

    __dataclass_fields__: ClassVar[dict[str, Any]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)
        _register_pytree_node(cls)

    def __repr__(self) -> str:
        fields = (f"{f.name}={getattr(self, f.name)!r}" for f in dataclasses.fields(self))
        return f"{type(self).__name__}({', '.join(fields)})"

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the fields in `changes` replaced."""
        return dataclasses.replace(self, **changes)

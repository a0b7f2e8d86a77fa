"""How each primitive is translated. Importing this package registers all of the rules."""

from jaxfit._backend.gpu.rules import control_flow, elementwise, indexing, reductions, shapes

__all__ = ["control_flow", "elementwise", "indexing", "reductions", "shapes"]

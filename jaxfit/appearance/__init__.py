"""Active Appearance Models: learn an object's shape and texture, and find it in new images."""

from jaxfit.appearance.mesh import warp
from jaxfit.appearance.model import Model
from jaxfit.appearance.searching import SearchResult, search
from jaxfit.appearance.storage import load, save
from jaxfit.appearance.synthesis import Synthesis, synthesize
from jaxfit.appearance.training import train

__all__ = [
    "Model",
    "SearchResult",
    "Synthesis",
    "load",
    "save",
    "search",
    "synthesize",
    "train",
    "warp",
]

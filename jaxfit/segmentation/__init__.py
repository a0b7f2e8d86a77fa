"""Dividing images into regions, an object and its background, or moving layers."""

from jaxfit.segmentation.clustering import RegionsResult, regions
from jaxfit.segmentation.foreground import GrabCutResult, grabcut
from jaxfit.segmentation.layers import LayersResult, motion_layers
from jaxfit.segmentation.sprites import Sprites, layer_sprites

__all__ = [
    "GrabCutResult",
    "LayersResult",
    "RegionsResult",
    "Sprites",
    "grabcut",
    "layer_sprites",
    "motion_layers",
    "regions",
]

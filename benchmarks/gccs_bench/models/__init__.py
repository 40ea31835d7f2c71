"""Networks by name, checkpoints, and the one way to open a model that was trained elsewhere."""

from ._checkpoints import (
    hardened_checkpoint,
    load,
    plain_checkpoint,
    trained_checkpoint,
    without_normalisation,
)
from ._classes import ClassMapping
from ._input import other_resizings
from ._networks import BUILT_IN, SmallNetwork, build_network
from ._opened import OpenedModel, open_model
from ._options import ModelOptions
from ._transforms import PixelTransform, TransformedNetwork, without_transform

__all__ = [
    "BUILT_IN",
    "ClassMapping",
    "ModelOptions",
    "OpenedModel",
    "PixelTransform",
    "SmallNetwork",
    "TransformedNetwork",
    "build_network",
    "hardened_checkpoint",
    "load",
    "open_model",
    "other_resizings",
    "plain_checkpoint",
    "trained_checkpoint",
    "without_normalisation",
    "without_transform",
]

"""Build networks by name, write checkpoints, and open models that were trained elsewhere."""

from ._adapters import adapter_weights
from ._checkpoints import (
    copied_checkpoint,
    plain_checkpoint,
    trained_checkpoint,
    without_normalisation,
)
from ._classes import ClassMapping
from ._files import ModelFiles
from ._hardened import CHECKPOINT, MODEL_FOLDER, WEIGHTS
from ._input import other_resizings
from ._loading import load
from ._networks import BUILT_IN, SmallNetwork, build_network
from ._opened import OpenedModel, open_in_memory, open_model, refuse_unused_flags
from ._options import ModelOptions, listed_classes
from ._sources import names_factory
from ._transforms import PixelTransform, TransformedNetwork, without_transform
from ._writing import write_hardened

__all__ = [
    "BUILT_IN",
    "CHECKPOINT",
    "MODEL_FOLDER",
    "WEIGHTS",
    "ClassMapping",
    "ModelFiles",
    "ModelOptions",
    "OpenedModel",
    "PixelTransform",
    "SmallNetwork",
    "TransformedNetwork",
    "adapter_weights",
    "build_network",
    "copied_checkpoint",
    "listed_classes",
    "load",
    "names_factory",
    "open_in_memory",
    "open_model",
    "other_resizings",
    "plain_checkpoint",
    "refuse_unused_flags",
    "trained_checkpoint",
    "without_normalisation",
    "without_transform",
    "write_hardened",
]

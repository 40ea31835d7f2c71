"""Models that were trained elsewhere: their files, their input and their classes."""

from ._classes import Reordered, mapping_notes, match_classes
from ._open import ModelOptions, UserModel, count_outputs, open_model

__all__ = [
    "ModelOptions",
    "Reordered",
    "UserModel",
    "count_outputs",
    "mapping_notes",
    "match_classes",
    "open_model",
]

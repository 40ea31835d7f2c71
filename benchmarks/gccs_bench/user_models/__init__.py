"""Models that were trained elsewhere: their files, their input and their classes."""

from ._classes import ClassMapping, match_classes
from ._input import GivenImages, ModelInput, right_on
from ._open import UserModel, open_model
from ._options import ModelOptions

__all__ = [
    "ClassMapping",
    "GivenImages",
    "ModelInput",
    "ModelOptions",
    "UserModel",
    "match_classes",
    "open_model",
    "right_on",
]

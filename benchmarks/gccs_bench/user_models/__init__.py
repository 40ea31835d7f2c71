"""Models that were trained elsewhere: their files, their input and their classes."""

from ._audited import Audited, audited_models, file_format
from ._classes import ClassMapping, match_classes
from ._input import GivenImages, ModelInput
from ._open import UserModel, open_model
from ._options import ModelOptions

__all__ = [
    "Audited",
    "ClassMapping",
    "GivenImages",
    "ModelInput",
    "ModelOptions",
    "UserModel",
    "audited_models",
    "file_format",
    "match_classes",
    "open_model",
]

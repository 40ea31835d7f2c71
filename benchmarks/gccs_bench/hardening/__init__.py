"""Adversarial fine-tuning of a model that a user already has. docs/harden.md has the method."""

from ._folder import HardeningFolder
from ._recipes import ATTACK_STEPS, hardening_epochs
from ._report import Change, HardeningReport
from ._search import RecipeSearch
from ._subject import Subject

__all__ = [
    "ATTACK_STEPS",
    "Change",
    "HardeningFolder",
    "HardeningReport",
    "RecipeSearch",
    "Subject",
    "hardening_epochs",
]

"""Adversarial fine-tuning of a model that a user already has. docs/harden.md has the method."""

from ._api import harden
from ._pipeline import PAGE, run_hardening
from ._recipes import ATTACK_STEPS, Ingredients, hardening_epochs
from ._record import Change
from ._report import HardeningReport

__all__ = [
    "ATTACK_STEPS",
    "PAGE",
    "Change",
    "HardeningReport",
    "Ingredients",
    "harden",
    "hardening_epochs",
    "run_hardening",
]

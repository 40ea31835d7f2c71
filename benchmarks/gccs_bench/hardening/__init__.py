"""Adversarial fine-tuning of a model that a user already has. docs/harden.md has the method."""

from ._api import harden
from ._given import FromFlags
from ._pipeline import PAGE, run_hardening
from ._recipes import ATTACK_STEPS, Ingredients, hardening_epochs
from ._record import Change
from ._report import HardeningReport
from ._selection import Candidate, Selection

__all__ = [
    "ATTACK_STEPS",
    "PAGE",
    "Candidate",
    "Change",
    "FromFlags",
    "HardeningReport",
    "Ingredients",
    "Selection",
    "harden",
    "hardening_epochs",
    "run_hardening",
]

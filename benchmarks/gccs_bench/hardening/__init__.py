"""Adversarial fine-tuning of a model that a user already has. docs/harden.md has the method."""

from ._pipeline import PAGE, WEIGHTS, run_hardening
from ._recipes import ATTACK_STEPS, hardening_epochs
from ._report import Change

__all__ = ["ATTACK_STEPS", "PAGE", "WEIGHTS", "Change", "hardening_epochs", "run_hardening"]

"""Attacks as objects, for `attack` and the table. They are not part of the public API."""

from ._base import Attack, perturb
from ._stock import JSMA, PGD, STOCK_ATTACKS, TGSM, TOOLKITS
from ._threat import AttackError, Threat

__all__ = [
    "JSMA",
    "PGD",
    "STOCK_ATTACKS",
    "TGSM",
    "TOOLKITS",
    "Attack",
    "AttackError",
    "Threat",
    "perturb",
]

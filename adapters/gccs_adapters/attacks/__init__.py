"""Attacks as objects, for `attack` and the table. They are not part of the public API."""

from ._base import Attack, failures_named, perturb
from ._by_name import BY_TOOLKIT
from ._reference import AutoAttack
from ._stock import JSMA, PGD, STOCK_ATTACKS, TGSM, TOOLKITS
from ._threat import AttackError, Threat

__all__ = [
    "BY_TOOLKIT",
    "JSMA",
    "PGD",
    "STOCK_ATTACKS",
    "TGSM",
    "TOOLKITS",
    "Attack",
    "AttackError",
    "AutoAttack",
    "Threat",
    "failures_named",
    "perturb",
]

"""Bringing a results.json of format version 1 up to date."""

from dataclasses import asdict
from typing import Any

from gccs_adapters.attacks import Threat
from gccs_plugin.common.norms import L0, Linf

from ..attacks import recorded_attack
from ._protocol import Column

Json = dict[str, Any]


def upgraded(old: Json) -> Json:
    attacks = old["protocol"]["attacks"]
    columns = [_column(name, given, attacks["eps"]) for name, given in attacks["stock"].items()]
    return old | {"columns": columns}


def _column(name: str, settings: Json, eps: float) -> Json:
    attack = recorded_attack(name, settings)
    threat = Threat(L0(), settings["budget"]) if attack.has_own_budget else Threat(Linf(), eps)
    return asdict(Column.of(attack, threat))

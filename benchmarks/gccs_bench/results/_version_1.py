"""Bringing a results.json of format version 1 up to date."""

from dataclasses import asdict
from typing import Any

from gccs_adapters.attacks import Threat
from gccs_plugin.threat_models.norms import L0, Linf

from ..attacks import recorded_attack
from ._protocol import Column

Json = dict[str, Any]

_WEAK_TRADES = "weaker than the paper's TRADES, as its attack mixed train and eval mode"


def upgraded(old: Json) -> Json:
    attacks = old["protocol"]["attacks"]
    columns = [_column(name, given, attacks["eps"]) for name, given in attacks["stock"].items()]
    schedule = old["protocol"]["training"]["schedule"]
    tuning = {row: _tuning(row, entry, schedule) for row, entry in old["tuning"].items()}
    runs = [_run(run, tuning.get(run["row"]), schedule) for run in old["runs"]]
    options: Json = {row: {} for row in (*tuning, *(run["row"] for run in runs))}
    return old | {"columns": columns, "tuning": tuning, "runs": runs, "row_options": options}


def _parts(row: str) -> dict[str, str]:
    """Each part's name, with its setting as written."""
    return dict(text.partition("=")[::2] for text in row.removesuffix(":fine-tuned").split("+"))


def _optimizer(row: str, schedule: Json, factor: float | None = None) -> Json:
    if factor is None:
        factor = float(_parts(row).get("cross-entropy") or 1)
    decay = schedule["weight_decay"] * factor
    return {"weight_decay": decay, "learning_rate": schedule["learning_rate"]}


def _tuning(row: str, old: Json, schedule: Json) -> Json:
    """Cross-entropy's setting was a factor on the weight decay."""
    tuned_part = [name for name, written in _parts(row).items() if not written][-1]

    def knobs(key: str, value: float) -> Json:
        if tuned_part == "cross-entropy":
            return {key: None, **_optimizer(row, schedule, value)}
        return {key: value, **_optimizer(row, schedule)}

    trials = [trial | knobs("setting", trial["setting"]) for trial in old["trials"]]
    return knobs("pick", old["pick"]) | {"trials": trials, "protocol_version": 1}


def _run(old: Json, tuning: Json | None, schedule: Json) -> Json:
    if "epochs" not in old:  # A user's checkpoint, which no protocol trained.
        return old
    optimizer = _optimizer(old["row"], schedule)
    new = old | {key: (tuning or optimizer)[key] for key in optimizer} | {"protocol_version": 1}
    return new | ({"caveat": _WEAK_TRADES} if "trades" in _parts(old["row"]) else {})


def _column(name: str, settings: Json, eps: float) -> Json:
    attack = recorded_attack(name, settings)
    threat = Threat(L0(), settings["budget"]) if attack.has_own_budget else Threat(Linf(), eps)
    return asdict(Column.of(attack, threat))

"""The only module that knows what earlier releases stored. It converts that when it is read."""

import hashlib
import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gccs_adapters.attacks import Threat
from gccs_plugin.threat_models.norms import L0, Linf

from ..attacks import recorded_attack
from ._protocol import Column
from ._records import Run

Json = dict[str, Any]

_WEAK_TRADES = "weaker than the paper's TRADES, as its attack mixed train and eval mode"
WEAK_AUDIT = "the worst case comes from an earlier release's audit, which was weaker: see --reaudit"
_FIRST_PROTOCOL = (
    "each row had four short trials, and only cross-entropy had its weight decay tuned"
)
_SECOND_PROTOCOL = (
    "trials that the audit warned about were dropped, each row had its own floor on clean "
    "accuracy, and no row tried another's learning rate and weight decay"
)
# What each file of a report held, in the releases that kept no receipts.
_SIGNATURES = {
    ".md": b"\nMade by:\n",
    ".tex": rb"% Needs \usepackage[T1]{fontenc}",
    ".csv": b"row,setting,epochs,seeds,",
    ".html": b"<h2>To repeat this run</h2>",
    ".pdf": b"Matplotlib pdf backend",
}


def converted(plain: Json) -> Json:
    """A results.json of any version, in today's form."""
    if plain["format_version"] == 1:
        plain = _from_version_1(plain) | {"format_version": 2}
    if plain["format_version"] == 2:
        plain = _from_version_2(plain)
    if "earlier_defaults" not in plain:
        plain = plain | {"earlier_defaults": _fixed_defaults(plain["protocol"])}
    return plain


def drawn_without_receipt(results_file: Path, drawn: Path) -> bool:
    """Whether a file looks like one that an earlier release drew from these results."""
    is_older = json.loads(results_file.read_bytes())["format_version"] < 3
    return is_older and _SIGNATURES[drawn.suffix] in drawn.read_bytes()


def bare_weights(folder: Path, run: Run) -> Path | None:
    """Version 1 wrote no checkpoints, but left each run's state dict in work/."""
    key = json.dumps(["weights", [run.row, run.seed, run.source]])
    name = hashlib.sha256(key.encode()).hexdigest()[:12]
    return next(folder.glob(f"work/*/{name}.safetensors"), None)


def _fixed_defaults(protocol: Json) -> Json:
    """What a flag that was left out meant before the defaults were fitted to the data."""
    settings, is_digits = protocol["settings"], protocol["dataset"] == "digits"
    return {
        "epochs": 20 if is_digits else 5,
        "fine_tune_epochs": math.ceil(settings["epochs"] * 2 / 5),
        "batch_size": 64 if is_digits else 128,
        "learning_rate": 0.1 if settings["optimizer"] == "sgd" else 0.002,
        "augmentation": "none",
        "precision": settings["precision"],
        "solved_head": False,
        "gccs_target": "round",
    }


def _from_version_2(old: Json) -> Json:
    protocol = old["protocol"]
    settings = _settings(protocol)
    is_tuned = settings["tuning"] != "never"
    tuning = {row: {"protocol_version": 2} | one for row, one in old["tuning"].items()}
    runs = [_with_notes(run, is_tuned) for run in old["runs"]]
    versions = {one["protocol_version"] for one in tuning.values()}
    if is_tuned and any(run["protocol_version"] == 1 for run in runs):
        versions.add(1)
    earlier_tuning = None
    if versions:
        earlier_tuning = _SECOND_PROTOCOL if 2 in versions else _FIRST_PROTOCOL
    kept = {key: protocol[key] for key in ("dataset", "data", "model_source")}
    protocol = kept | {"settings": settings, "stock": protocol["attacks"]["stock"]}
    changes = {"tuning": tuning, "runs": runs, "earlier_tuning": earlier_tuning}
    return old | changes | {"protocol": protocol}


def _settings(protocol: Json) -> Json:
    """Its sections become one set of options. What it did not record had today's default."""
    training, tuning, attacks = (protocol[key] for key in ("training", "tuning", "attacks"))
    settings = {"preset": protocol["preset"], "tune": ["decay", "setting"]}
    settings |= training["schedule"] | training.get("regime", {})
    for section, renamed, dropped in (
        (
            training,
            {"attack_steps": "train_attack_steps", "robust_epoch": "best_robust_epoch"},
            ("schedule", "regime"),
        ),
        (
            tuning,
            {"mode": "tuning", "stages": "tune", "repeats": "trial_repeats"}
            | {"clean_only": "tune_for_clean"},
            ("train_images",),
        ),
        (attacks, {"images": "attack_images"}, ("stock", "toolkit", "other_eps")),
    ):
        settings |= {renamed.get(key, key): section[key] for key in section.keys() - set(dropped)}
    return settings | {"eps": [attacks["eps"], *attacks.get("other_eps", [])]}


def _with_notes(old: Json, is_tuned: bool) -> Json:
    run: Json = {"protocol_version": 2, "audit_version": 1} | old
    notes = []
    if not run.get("collapsed"):
        notes.append(WEAK_AUDIT)
    if run["protocol_version"] == 1 and is_tuned:
        notes.append(f"from an earlier release's protocol, where {_FIRST_PROTOCOL}")
    warnings = run.get("warnings", [])
    apart = [text.partition(":")[0] for text in warnings if "(At L0 " in text]
    return run | {"notes": notes, "warned_at_own_budget": apart}


def _from_version_1(old: Json) -> Json:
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

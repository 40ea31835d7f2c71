"""Defining the format of results.json, and converting what earlier releases stored."""

from dataclasses import asdict

from gccs_adapters.checks import Threat
from gccs_plugin.adversarial.norms import L0, Linf

from ..storage.records import Json, RecordFormat, public_command
from .attacks import recorded_attack
from .records import Column, Results

_WEAK_TRADES = "weaker than the paper's TRADES, as its attack mixed train and eval mode"
_WEAK_AUDIT = (
    "the worst case comes from an earlier release's audit, which was weaker: see --reaudit"
)
_FIRST_PROTOCOL = (
    "each defense had four short trials, and only cross-entropy had its weight decay tuned"
)
_SECOND_PROTOCOL = (
    "trials that the audit warned about were dropped, each defense had its own minimum clean "
    "accuracy, and no defense tried another's learning rate and weight decay"
)


def _converted(plain: Json) -> Json:
    if plain["format_version"] == 1:
        plain = _from_version_1(plain)
    if plain["format_version"] <= 2:
        plain = _from_version_2(plain)
    plain["protocol"].setdefault(
        "trial_effort", plain["protocol"]["settings"].get("effort", "standard")
    )
    # Earlier releases stored absolute paths.
    return plain | {"commands": list(map(public_command, plain["commands"]))}


RESULTS_RECORD = RecordFormat("results.json", "gccs-table", 4, Results, _converted)


def _from_version_2(old: Json) -> Json:
    protocol = old["protocol"]
    settings = _settings(protocol)
    is_tuned = settings["tuning"] != "never"
    tuning = {row: {"protocol_version": 2} | search for row, search in old["tuning"].items()}
    runs = [_with_notes(run, is_tuned=is_tuned) for run in old["runs"]]
    versions = {search["protocol_version"] for search in tuning.values()}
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
    """Merge version 2's sections into one set of options. Missing ones had today's defaults."""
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


def _with_notes(old: Json, *, is_tuned: bool) -> Json:
    """Add notes to an old run that say why its figures may not compare with new ones."""
    run: Json = {"protocol_version": 2, "audit_version": 1} | old
    notes = []
    if not run.get("collapsed"):
        notes.append(_WEAK_AUDIT)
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
    """Return the name of each part of a row, with its setting as it was written."""
    return dict(text.partition("=")[::2] for text in row.removesuffix(":fine-tuned").split("+"))


def _optimizer(row: str, schedule: Json, factor: float | None = None) -> Json:
    if factor is None:
        factor = float(_parts(row).get("cross-entropy") or 1)
    decay = schedule["weight_decay"] * factor
    return {"weight_decay": decay, "learning_rate": schedule["learning_rate"]}


def _tuning(row: str, old: Json, schedule: Json) -> Json:
    """Convert a search of version 1, where cross-entropy's setting scaled the weight decay."""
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

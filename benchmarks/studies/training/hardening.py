"""`gccs harden` with its default recipe, beside plain PGD-AT and TRADES at an equal cost."""

import json
from pathlib import Path

import torch

from gccs_bench.cli import main
from gccs_bench.defenses import BASELINE, Defense
from gccs_bench.hardening import ATTACK_STEPS, hardening_epochs
from gccs_bench.preparation import chosen_device
from gccs_bench.statistics import Comparison

from ..records import Record, Records, fair_clock, print_table, signed
from .bench import Bench, trainer_for
from .defaults import MODELS

_PART, _DEFAULT, _IMAGES, _TRAINED_ON = "hardening", "default", 500, 450
_ATTACKED = 150
# The data, the network and the budget.
_CASES = {
    "resnet18": ("cifar10", "resnet18", "2/255"),
    "small-fashion": ("fashion-mnist", "small", "8/255"),
    "vit": ("cifar10", "vit", "2/255"),
}
# A defense, its attack steps, and the passes there and back that it adds to them for each image.
_BASELINES = {
    "pgd-at, 2 steps": ("pgd-at", 2, 1),
    "trades, 2 steps": ("trades", 2, 2.5),
}


def measure(bench: Bench) -> None:
    runs = [(case, _DEFAULT) for case in _CASES] + [("resnet18", name) for name in _BASELINES]
    runs = [run for run in runs if bench.wants(run[0]) or bench.wants(": ".join(run))]
    for case in dict(runs):
        _fine_tuned(bench, case)
    bench.run(_run, ({"part": _PART, "case": case, "method": method} for case, method in runs))


def _fine_tuned(bench: Bench, case: str) -> tuple[Path, list[str]]:
    """Plain weights from a default run of cross-entropy, and the flags that describe them."""
    dataset, name, eps = _CASES[case]
    data, path = bench.photographs(dataset, _IMAGES)[0], bench.work / f"{case}.pth"
    flags = {"model": MODELS[name], "pretrained": name != "small", "solved_head": False}
    trainer, defense = trainer_for(dataset=data, **flags), Defense.parse(BASELINE)
    if not path.exists():
        torch.save(trainer.fit(defense, seed=0)[0].backbone.cpu().state_dict(), path)
    scaling = trainer.untrained(defense, 0).normalize.state_dict()
    described = [f"--model={MODELS[name]}", f"--dataset={data}", f"--eps={eps}"]
    described.append(f"--attack-images={_ATTACKED}")
    for key in ("mean", "std"):
        described += [f"--{key}", *(f"{value:.4g}" for value in scaling[key].flatten())]
    return path, described


def _run(bench: Bench, key: Record) -> Record:
    path, flags = _fine_tuned(bench, key["case"])
    if key["method"] != _DEFAULT:
        defense, steps, added = _BASELINES[key["method"]]
        epochs = round(hardening_epochs(_TRAINED_ON) * (ATTACK_STEPS + 1) / (steps + added))
        flags += [f"--defense={defense}", f"--train-attack-steps={steps}", f"--epochs={epochs}"]
        flags.append("--max-clean-drop=1")
    clock = fair_clock(chosen_device(None))
    out, began = bench.work / f"{key['case']}, {key['method']}", clock()
    status = main(["harden", str(path), *flags, f"--out={out}", "--overwrite"])
    minutes = round((clock() - began) / 60, 1)
    found = json.loads((out / "hardening.json").read_text())
    kept = {name: found[name] for name in ("eps", "test", "validation", "failure")}
    return kept | {"status": status, "minutes": minutes}


def summarise(records: Records) -> None:
    rows = []
    for run in records.read(part=_PART):
        row = {name: run[name] for name in ("case", "method", "device", "minutes")}
        for name, one in run["test"].items():
            row[name] = one and f"{100 * one['before']:.1f} to {100 * one['after']:.1f}"
        for name, one in run["test"].items():
            row[f"{name} change"] = one and signed(Comparison(**one["change"]))
        chosen = run["validation"]["chosen"]
        rows.append(row | {"recipe": chosen and chosen["recipe"], "failure": run["failure"] or ""})
    print_table(rows)

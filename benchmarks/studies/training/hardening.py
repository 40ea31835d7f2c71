"""`gccs harden` with its default recipe, beside plain PGD-AT and TRADES at an equal cost."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from gccs_bench.cli import main
from gccs_bench.data import correct
from gccs_bench.defenses import BASELINE, Defense
from gccs_bench.hardening import ATTACK_STEPS, Change, hardening_epochs
from gccs_bench.measures import Comparison
from gccs_bench.training import Trainer
from gccs_bench.workers import chosen_device

from ..records import Record, Records, fair_clock, print_table, signed
from .bench import Bench, trainer_for
from .defaults import MODELS

_PART, _DEFAULT, _IMAGES, _TRAINED_ON = "hardening", "default", 500, 450
_ATTACKED = 150
# The data, the first of its five classes, the network and the budget.
_CASES = {
    "resnet18": ("cifar10", 0, "resnet18", "2/255"),
    "resnet18-last-five": ("cifar10", 5, "resnet18", "2/255"),
    "small-fashion": ("fashion-mnist", 0, "small", "8/255"),
    "vit": ("cifar10", 0, "vit", "2/255"),
}
# What an image costs, in passes forward. A pass back is one, or two if it reaches the weights.
_PASSES = {
    _DEFAULT: 2 * ATTACK_STEPS + 4,
    "pgd-at": 2 * ATTACK_STEPS + 3,
    "trades": 2 * ATTACK_STEPS + 7,
}


def measure(bench: Bench) -> None:
    runs = [(case, _DEFAULT) for case in _CASES] + [("resnet18", "pgd-at"), ("resnet18", "trades")]
    runs = [run for run in runs if bench.wants(run[0]) or bench.wants(": ".join(run))]
    for case in dict(runs):
        _fine_tuned(bench, case)
    bench.run(_run, ({"part": _PART, "case": case, "method": method} for case, method in runs))


def _trainer(bench: Bench, case: str) -> Trainer:
    dataset, first_class, name, _ = _CASES[case]
    data, _, further = bench.photographs(dataset, _IMAGES, first_class)
    flags = {"model": MODELS[name], "pretrained": name != "small", "solved_head": False}
    return trainer_for(dataset=data, validation_set=further, **flags)


def _fine_tuned(bench: Bench, case: str) -> tuple[Path, list[str]]:
    """Plain weights from a default run of cross-entropy, and the flags that describe them."""
    dataset, first_class, name, eps = _CASES[case]
    trainer, defense = _trainer(bench, case), Defense.parse(BASELINE)
    if not (path := bench.work / f"{case}.pth").exists():
        torch.save(trainer.fit(defense, seed=0)[0].backbone.cpu().state_dict(), path)
    data = bench.photographs(dataset, _IMAGES, first_class).data
    scaling = trainer.untrained(defense, 0).normalize.state_dict()
    described = [f"--model={MODELS[name]}", f"--dataset={data}", f"--eps={eps}"]
    described.append(f"--attack-images={_ATTACKED}")
    for key in ("mean", "std"):
        described += [f"--{key}", *(f"{value:.4g}" for value in scaling[key].flatten())]
    return path, described


def _run(bench: Bench, key: Record) -> Record:
    case, method = key["case"], key["method"]
    path, flags = _fine_tuned(bench, case)
    if method != _DEFAULT:
        epochs = round(hardening_epochs(_TRAINED_ON) * _PASSES[_DEFAULT] / _PASSES[method])
        flags += [f"--defense={method}", f"--train-attack-steps={ATTACK_STEPS}"]
        flags.append(f"--epochs={epochs}")
    clock = fair_clock(chosen_device(None))
    out, began = bench.work / f"{case}, {method}", clock()
    command = ["harden", str(path), *flags, f"--out={out}", "--overwrite"]
    keeps_the_limit = main(command) == 0
    minutes = round((clock() - began) / 60, 1)
    if not keeps_the_limit:  # The training is kept, so this only chooses and audits.
        main([*command, "--max-clean-drop=1"])
    found = json.loads((out / "hardening.json").read_text())
    kept = {
        name: found[name] for name in ("eps", "max_clean_drop", "test", "validation", "failure")
    }
    if not found["failure"]:
        weights = torch.load(path, weights_only=True), load_file(out / "weights.safetensors")
        kept["test"]["further"] = asdict(_on_further_images(_trainer(bench, case), *weights))
    return kept | {"minutes": minutes, "threads": torch.get_num_threads()}


def _on_further_images(trainer: Trainer, *weights: dict[str, Tensor]) -> Change:
    """Clean accuracy on images that the command never had, since its test images may veto."""
    model, right = trainer.untrained(Defense.parse(BASELINE), 0), []
    assert trainer.data.validation is not None
    for one in weights:
        model.backbone.load_state_dict(one)
        right.append(correct(model.eval(), trainer.data.validation))
    return Change.of(*right)


def summarise(records: Records) -> None:
    rows = []
    for run in records.read(part=_PART):
        row = {
            name: run[name]
            for name in ("case", "method", "device", "threads", "minutes", "max_clean_drop")
        }
        for name, one in run["test"].items():
            row[name] = one and f"{100 * one['before']:.1f} to {100 * one['after']:.1f}"
        for name, one in run["test"].items():
            row[f"{name} change"] = one and signed(Comparison(**one["change"]))
        chosen = run["validation"]["chosen"]
        row["chosen"] = f"{chosen['recipe']}, {chosen['share']}" if chosen else ""
        rows.append(
            row | {"vetoed": len(run["validation"]["vetoed"]), "failure": run["failure"] or ""}
        )
    print_table(rows)

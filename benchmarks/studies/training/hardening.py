"""`gccs harden` with its default recipe, beside plain PGD-AT and TRADES at an equal cost."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from gccs_bench.data.feed import correct
from gccs_bench.defenses.defense import BASELINE, Defense
from gccs_bench.devices import chosen_device
from gccs_bench.hardening.pipeline import run_hardening
from gccs_bench.hardening.recipe import ATTACK_STEPS, Ingredients, hardening_epochs
from gccs_bench.hardening.report import Change, HardeningReport
from gccs_bench.hardening.sources import FromFlags
from gccs_bench.measures import Comparison
from gccs_bench.options.commands import HardenCommand
from gccs_bench.options.parsing import read_options
from gccs_bench.tables.records import Outcomes
from gccs_bench.training.trainer import Trainer
from gccs_bench.workers import Workers

from ..records import Record, Records, fair_clock, print_table, signed
from .bench import Bench, Photographs, trainer_for
from .defaults import MODELS

_PART, _DEFAULT, _IMAGES = "hardening", "default", 500
_ATTACKED = 150
# Each case has its data, the first of its five classes, its network and its budget.
CASES = {
    "resnet18": ("cifar10", 0, "resnet18", "2/255"),
    "resnet18-last-five": ("cifar10", 5, "resnet18", "2/255"),
    "small-fashion": ("fashion-mnist", 0, "small", "8/255"),
    "vit": ("cifar10", 0, "vit", "2/255"),
}
# An image costs this many forward passes. A backward pass counts as one, or as two if it reaches
# the weights. The baselines get as many more epochs as they are cheaper.
_PASSES = {
    _DEFAULT: 2 * ATTACK_STEPS + 4,
    "pgd-at": 2 * ATTACK_STEPS + 3,
    "trades": 2 * ATTACK_STEPS + 7,
}


def measure(bench: Bench) -> None:
    runs = [(case, _DEFAULT) for case in CASES] + [("resnet18", "pgd-at"), ("resnet18", "trades")]
    runs = [run for run in runs if bench.wants(run[0]) or bench.wants(": ".join(run))]
    for case in dict(runs):
        fine_tuned(bench, case)
    keys = ({"part": _PART, "case": case, "method": method} for case, method in runs)
    bench.run(_run, keys)


def photographs(bench: Bench, case: str) -> Photographs:
    dataset, first_class, *_ = CASES[case]
    return bench.photographs(dataset, _IMAGES, first_class)


def _trainer(bench: Bench, case: str) -> Trainer:
    name, (data, _, further) = CASES[case][2], photographs(bench, case)
    flags = {"model": MODELS[name], "pretrained": name != "small", "solved_head": False}
    return trainer_for(dataset=data, validation_set=further, **flags)


def fine_tuned(bench: Bench, case: str) -> dict[str, Any]:
    """Train the case's model with cross-entropy, and return the options that describe it."""
    *_, name, eps = CASES[case]
    trainer, defense = _trainer(bench, case), Defense.parse(BASELINE)
    if not (path := bench.work / f"{case}.pth").exists():
        torch.save(trainer.fit(defense, seed=0)[0].backbone.cpu().state_dict(), path)
    scaling = trainer.untrained(defense, 0).normalize.state_dict()
    statistics = {
        key: [f"{value:.4g}" for value in scaling[key].flatten()] for key in ("mean", "std")
    }
    return {"target": path, "model": MODELS[name], "eps": eps, **statistics}


def hardened(
    flags: dict[str, Any], ingredients: Ingredients | None = None
) -> tuple[HardeningReport, Record]:
    """Harden a model, and lift the limit if nothing keeps to it. A killed run resumes."""

    def run(**more: Any) -> HardeningReport:
        options = read_options(HardenCommand, flags | more | {"overwrite": True})
        report = run_hardening(FromFlags(options), options.out, Workers(), ingredients)
        assert report is not None
        return report

    clock = fair_clock(chosen_device(None))
    began, report = clock(), run()
    minutes = round((clock() - began) / 60, 1)
    if report.failure:  # The training is kept, so this only chooses and audits.
        report = run(max_clean_drop=1)
    return report, {
        "eps": report.before.eps,
        "max_clean_drop": report.max_clean_drop,
        "validation": asdict(report.selection),
        "settings": report.settings,
        "failure": report.failure,
        "minutes": minutes,
        "threads": torch.get_num_threads(),
    }


def _run(bench: Bench, key: Record) -> Record:
    case, method = key["case"], key["method"]
    (data, validation, _), out = photographs(bench, case), bench.work / f"{case}, {method}"
    flags = fine_tuned(bench, case) | {"dataset": data, "validation_set": validation, "out": out}
    if method != _DEFAULT:
        epochs = round(hardening_epochs(_IMAGES) * _PASSES[_DEFAULT] / _PASSES[method])
        flags |= {"defense": method, "train_attack_steps": ATTACK_STEPS, "epochs": epochs}
    report, record = hardened(flags | {"attack_images": _ATTACKED})
    test = {"clean": report.clean, "worst_case": report.worst_case}
    if not report.failure:
        before, after, labels = _on_further_images(_trainer(bench, case), flags["target"], out)
        test["further"] = Change.of(before, after)
        record["predictions"] = {
            "before": Outcomes.of(before),
            "after": Outcomes.of(after),
            "labels": "".join(map(str, labels.tolist())),
        }
    return record | {"test": test}


def _on_further_images(trainer: Trainer, given: Path, out: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Load both sets of weights ourselves, and score them on images that the command never had."""
    model, right = trainer.untrained(Defense.parse(BASELINE), 0), list[Tensor]()
    assert trainer.data.validation is not None
    for weights in (torch.load(given, weights_only=True), load_file(out / "weights.safetensors")):
        model.backbone.load_state_dict(weights)
        right.append(correct(model.eval(), trainer.data.validation))
    return right[0], right[1], trainer.data.validation.labels


def chosen_coefficient(run: Record) -> float | str:
    chosen = run["validation"]["chosen"]
    return chosen["share"] if chosen else ""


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
        rows.append(row | {"coefficient": chosen_coefficient(run), "failure": run["failure"] or ""})
    print_table(rows)

"""The optimisers side by side, as `gccs train` runs them on `small` with all the training images.

Run it with OMP_NUM_THREADS=1. --parts steps is timed, and needs an idle machine.
"""

from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from statistics import median

import gccs_bench
from gccs_bench.data.feed import correct
from gccs_bench.defenses.defense import Defense
from gccs_bench.options.sections import OPTIMIZERS
from gccs_bench.tables.records import Outcomes
from gccs_bench.training.trainer import Trainer

from .records import Record, Records, fair_clock, lead, percent, print_table, study_parser
from .training.bench import trainer_for

_DATASETS = ("cifar10", "fashion-mnist", "mnist")
_LOSSES = ("cross-entropy", "gccs", "pgd-at", "gccs+pgd-at")
_ATTACK_STEPS, _USUAL_STEPS, _ATTACKED = 2, 7, 500
# The optimiser, its epochs and its rate. The first is the one that the others are compared with.
_BASELINE, _SHORT, _EQUAL, _SGD = (
    (name, epochs, OPTIMIZERS[name][0])
    for name, epochs in (("adamw", 5), ("muon", 2), ("muon", 5), ("sgd", 5))
)
_FASTER_ADAMW = ("adamw", 5, OPTIMIZERS["muon"][0])
_CASE, _RECIPE = ("dataset", "defense", "attack_steps"), ("optimizer", "epochs", "learning_rate")
_TIMED_EPOCHS, _TIMED_ROUNDS = 0.1, 3


def _runs() -> list[Record]:
    cases = [(*case, _ATTACK_STEPS) for case in product(_DATASETS, _LOSSES)]
    usual, one_step = ("cifar10", "pgd-at", _USUAL_STEPS), ("cifar10", "n-fgsm", 1)
    runs = [
        *product(cases, (_BASELINE, _SHORT)),
        *product([case for case in cases if "gccs" not in case[1]], [_EQUAL]),
        *product([cases[0], cases[2]], (_SGD, _FASTER_ADAMW)),
        *product([usual], (_BASELINE, _SHORT)),
        *product([one_step], (_BASELINE, _SHORT, _EQUAL)),
    ]
    return [dict(zip((*_CASE, *_RECIPE), (*case, *how), strict=True)) for case, how in runs]


@cache
def _usual_trainer(dataset: str, data_dir: Path) -> Trainer:
    return trainer_for(dataset=dataset, data_dir=data_dir)


def _trainer(key: Record, cifar10: str, data_dir: Path) -> Trainer:
    usual = _usual_trainer(cifar10 if key["dataset"] == "cifar10" else key["dataset"], data_dir)
    changes = {name: key[name] for name in _RECIPE if name in key}
    changes |= {"weight_decay": OPTIMIZERS[key["optimizer"]][1]}
    return replace(usual, setup=usual.setup.but(train_attack_steps=key["attack_steps"], **changes))


def measure(key: Record, cifar10: str, data_dir: Path) -> Record:
    trainer = _trainer(key, cifar10, data_dir)
    model, _ = trainer.fit(Defense.parse(key["defense"]), key["seed"])
    test, eps = trainer.data.test, trainer.setup.training_eps
    report = gccs_bench.audit(model, *test.sample(_ATTACKED).tensors(), eps=eps)
    return {
        "eps": eps,
        "precision": trainer.setup.precision,
        "clean": Outcomes.of(correct(model, test)),
        "robust": Outcomes.of(report.survived),
    }


def time_steps(key: Record, cifar10: str, data_dir: Path) -> Record:
    """Muon's time for an epoch over AdamW's. They take turns, and the first turn only warms up."""

    def seconds(optimizer: str) -> float:
        trainer = _trainer(key | {"optimizer": optimizer}, cifar10, data_dir)
        began = (clock := fair_clock(trainer.device))()
        trainer.fit(Defense.parse(key["defense"]), 0, epochs=_TIMED_EPOCHS)
        return clock() - began

    ratios = [seconds("muon") / seconds("adamw") for _ in range(1 + _TIMED_ROUNDS)]
    return {"muon_over_adamw": round(median(ratios[1:]), 2)}


def summarise(records: Records) -> None:
    rows = []
    for case, runs in records.grouped(*_CASE, part="accuracy").items():
        recipes = records.grouped(*_RECIPE, part="accuracy", **dict(zip(_CASE, case, strict=True)))
        for recipe, own in recipes.items():
            row = {name: own[0][name] for name in (*_CASE, *_RECIPE)}
            for column in ("clean", "robust"):
                baseline = recipes.get(_BASELINE) if recipe != _BASELINE else None
                row[column] = f"{percent(own, column):.1f}"
                row[f"{column} gain"] = lead(own, baseline, column) if baseline else ""
            rows.append(row | {"eps": f"{runs[0]['eps']:.3g}"})
    print_table(rows)
    print_table(records.read(part="steps"))


def main() -> None:
    parser = study_parser(__doc__, "optimizers")
    parts = ("accuracy", "steps")
    parser.add_argument("--parts", nargs="*", choices=parts, default=parts)
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    options = parser.parse_args()
    sources = options.cifar10, options.data_dir
    for run in _runs() if "accuracy" in options.parts else ():
        key = {"part": "accuracy", **run, "seed": 0}
        options.records.once(key, measure, key, *sources)
    for dataset, loss in product(_DATASETS, _LOSSES[::2]) if "steps" in options.parts else ():
        key = {"part": "steps", "dataset": dataset, "defense": loss, "attack_steps": _ATTACK_STEPS}
        options.records.once(key, time_steps, key, *sources)
    summarise(options.records)


if __name__ == "__main__":
    main()

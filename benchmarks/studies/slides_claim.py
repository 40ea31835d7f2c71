"""The slides' largest claim: that GCCS makes an overfitting ResNet-18 more accurate.

The network has the stock stem, and the presets' optimiser. The slides report the best test epoch,
which is a choice made on test images, so this study records it and `gccs table` does not.
"""

from pathlib import Path
from statistics import mean
from typing import Literal

import torch
from torch import nn

from gccs_bench.data.feed import correct
from gccs_bench.data.loading import load_dataset
from gccs_bench.defenses.defense import BASELINE, FINE_TUNED, Defense
from gccs_bench.devices import device_name
from gccs_bench.options.sections import OPTIMIZERS, Training
from gccs_bench.tables.records import Outcomes
from gccs_bench.training.defaults import fastest_precision
from gccs_bench.training.trainer import Trainer
from gccs_plugin import GCCSClassifier

from .records import Record, Records, lead, percent, print_table, study_parser

_NETWORK = "benchmarks.studies.trimmed:resnet18"
_CASES: dict[str, tuple[str, Literal["none", "crop-flip"]]] = {
    "cifar10": ("cifar10", "none"),
    "cifar10-augmented": ("cifar10", "crop-flip"),
    "fashion-mnist": ("fashion-mnist", "none"),
}
_ROWS = (BASELINE, "gccs" + FINE_TUNED, "gccs")


class Rows:
    """Those of one case and seed. The fine-tuned ones share a cross-entropy model."""

    def __init__(self, trainer: Trainer, seed: int) -> None:
        self.trainer, self.seed = trainer, seed
        self.baseline: GCCSClassifier | None = None

    def measure(self, row: str) -> Record:
        defense, test, by_epoch = Defense.parse(row), self.trainer.data.test, []
        if defense.fine_tuned and self.baseline is None:
            self.measure(BASELINE)

        def score(model: nn.Module, _epoch: int) -> None:
            by_epoch.append(Outcomes.of(correct(model, test)))

        start = self.baseline if defense.fine_tuned else None
        model, outcome = self.trainer.fit(defense, self.seed, start=start, after_epoch=score)
        if outcome.diverged:
            raise RuntimeError(f"{row} diverged in epoch {outcome.epoch}.")
        if row == BASELINE:
            self.baseline = model
        seen = correct(model, self.trainer.data.train.sample(len(test)))
        return {
            "device": device_name(self.trainer.device),
            "precision": self.trainer.setup.precision,
            "train": Outcomes.of(seen).accuracy,
            "by_epoch": [outcomes.accuracy for outcomes in by_epoch],
            "last": by_epoch[-1],
        }


def summarise(records: Records) -> None:
    groups = records.grouped("case", "epochs", "row")
    rows = []
    for (case, epochs, row), runs in sorted(groups.items()):
        figures = {
            "seeds": len(runs),
            "train": f"{100 * mean(run['train'] for run in runs):.2f}",
            "last epoch": f"{percent(runs, 'last'):.2f}",
            "best epoch": f"{100 * mean(max(run['by_epoch']) for run in runs):.2f}",
        }
        if row != BASELINE and (case, epochs, BASELINE) in groups:
            figures["lead, last epoch"] = lead(runs, groups[case, epochs, BASELINE], "last")
        rows.append({"case": case, "epochs": epochs, "row": row} | figures)
    print_table(rows)


def main() -> None:
    parser = study_parser(__doc__, "slides-claim")
    parser.add_argument("--cases", nargs="*", choices=_CASES, default=list(_CASES))
    parser.add_argument("--rows", nargs="+", default=_ROWS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file that holds it")
    options = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    rate, decay = OPTIMIZERS["sgd"]
    for case in options.cases:
        source, augmentation = _CASES[case]
        data = load_dataset(options.cifar10 if source == "cifar10" else source, options.data_dir)
        setup = Training(
            model=_NETWORK,
            epochs=options.epochs,
            fine_tune_epochs=max(1, round(options.epochs * 2 / 5)),
            optimizer="sgd",
            learning_rate=rate,
            weight_decay=decay,
            augmentation=augmentation,
            precision=fastest_precision(device),
        )
        for seed in options.seeds:
            rows = Rows(Trainer(data, setup, device), seed)
            for row in options.rows:
                key = {"case": case, "epochs": options.epochs, "row": row, "seed": seed}
                options.records.once(key, rows.measure, row)
    summarise(options.records)


if __name__ == "__main__":
    main()

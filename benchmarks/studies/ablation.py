"""Which terms of the GCCS loss matter, for clean and for worst-case accuracy.

Each variant trains on nine tenths of Fashion-MNIST's training images and is measured on the rest.
Finished runs are kept in --out, and the summary covers all of them.
"""

from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

from gccs_bench import audit
from gccs_bench.data import Dataset, load_dataset
from gccs_bench.defenses import BASELINE, Criterion, Defense
from gccs_bench.experiment import Training
from gccs_bench.results import Outcomes
from gccs_bench.training import VALIDATION_SHARE, Trainer, correct, fastest_precision, train
from gccs_plugin import GCCSLoss, Simplex
from gccs_plugin.defaults import DEFAULT_MEAN

from .records import Record, Records, lead, percent, print_table, study_parser

_EPS, _ATTACKED = 8 / 255, 1000
_WHOLE = "+ signed kurtosis"


def distance_loss(z: Tensor, y: Tensor) -> Tensor:
    """The mean term and the trace: each sample's squared distance to its centre."""
    return _class_means(_half_squares(z - Simplex(z.shape[1]).centres(y)), y).mean()


def mean_loss(z: Tensor, y: Tensor) -> Tensor:
    """Only the distance from each class's batch mean to its centre."""
    return _half_squares(_class_means(z - Simplex(z.shape[1]).centres(y), y)).mean()


def _class_means(values: Tensor, y: Tensor) -> Tensor:
    return torch.stack([values[y == label].mean(dim=0) for label in y.unique()])


def _half_squares(offsets: Tensor) -> Tensor:
    """In Huber's form and at the scale that GCCSLoss uses."""
    distances = offsets.norm(dim=1)
    huber = nn.functional.huber_loss(distances, 0 * distances.detach(), "none", DEFAULT_MEAN)
    return huber / DEFAULT_MEAN


VARIANTS: dict[str, Criterion] = {
    BASELINE: nn.CrossEntropyLoss(),
    "mean term": mean_loss,
    "+ trace": distance_loss,
    "+ log-determinant": GCCSLoss(kurtosis_weight=0),
    _WHOLE: GCCSLoss(),
    "+ absolute kurtosis": GCCSLoss(kurtosis="absolute"),
    **{f"mean/std {ratio}": GCCSLoss(target_std=DEFAULT_MEAN / ratio) for ratio in (7, 20, 700)},
    "full covariance": GCCSLoss(covariance="full"),
}


def measure(data: Dataset, variant: str, seed: int, setup: Training) -> Record:
    training, held = data.train.hold_out(VALIDATION_SHARE)
    trainer = Trainer(data, setup, torch.device("cpu"))
    model = trainer.untrained(Defense.parse(BASELINE if variant == BASELINE else "gccs"), seed)
    criterion = VARIANTS[variant]
    train(model, lambda net, x, y: criterion(net(x).float(), y), training, setup, seed)
    report = audit(model, *held.sample(_ATTACKED).tensors(), eps=_EPS)
    outcomes = {
        "clean": Outcomes.of(correct(model, held)),
        "worst_case": Outcomes.of(report.survived),
    }
    return {"precision": setup.precision, "warnings": report.warnings, **outcomes}


def summarise(records: Records, epochs: int) -> None:
    runs = records.grouped("variant", epochs=epochs)
    print("Leads are on the whole loss, paired by seed, with 95% intervals.\n")
    rows = []
    for (variant,), ours in runs.items():
        row: Record = {"Loss": variant, "Seeds": len(ours)}
        for column in ("clean", "worst_case"):
            row[column] = f"{percent(ours, column):.1f}"
            row[f"{column} lead"] = lead(ours, runs[_WHOLE,], column)
        rows.append(row | {"Warnings": [text for run in ours for text in run["warnings"]]})
    print_table(rows)


def main() -> None:
    parser = study_parser(__doc__, "ablation")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    data = load_dataset("fashion-mnist", options.data_dir)
    setup = Training(epochs=options.epochs, precision=fastest_precision(torch.device("cpu")))
    for seed, variant in product(range(options.seeds), VARIANTS):
        run = {"variant": variant, "epochs": options.epochs, "seed": seed}
        options.records.once(run, measure, data, variant, seed, setup)
    summarise(options.records, options.epochs)


if __name__ == "__main__":
    main()

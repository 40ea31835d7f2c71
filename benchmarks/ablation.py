"""Which terms of the GCCS loss matter, for clean and for worst-case accuracy.

Each variant trains on nine tenths of Fashion-MNIST's training images and is measured on the rest.
Finished runs are kept in --out, and the summary covers all of them.
"""

import argparse
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import _records
from gccs_bench import audit
from gccs_bench._data import Dataset, load_dataset
from gccs_bench._defenses import BASELINE, Defense
from gccs_bench._results import pack, unpack
from gccs_bench._statistics import paired_difference
from gccs_bench._trainer import VALIDATION_SHARE, Setup, Trainer
from gccs_bench._training import Schedule, correct, fastest_precision, train
from gccs_plugin import GCCSLoss
from gccs_plugin._loss import _huber
from gccs_plugin._simplex import DEFAULT_MEAN
from gccs_plugin._statistics import ClassGroups

_EPS, _ATTACKED = 8 / 255, 1000
_WHOLE = "+ signed kurtosis"


class DistanceLoss(GCCSLoss):
    """The mean term and the trace: each sample's squared distance to its centre."""

    def _class_losses(self, offsets: Tensor, groups: ClassGroups) -> Tensor:
        return groups.mean(self._half_squares(offsets)).squeeze(1)

    def _half_squares(self, offsets: Tensor) -> Tensor:
        squared = offsets.square().sum(dim=1, keepdim=True)
        return _huber(squared, self.target_mean / self.target_std) / 2


class MeanLoss(DistanceLoss):
    """Only the distance from each class's batch mean to its centre."""

    def _class_losses(self, offsets: Tensor, groups: ClassGroups) -> Tensor:
        return self._half_squares(groups.mean(offsets)).squeeze(1)


VARIANTS: dict[str, nn.Module] = {
    BASELINE: nn.CrossEntropyLoss(),
    "mean term": MeanLoss(),
    "+ trace": DistanceLoss(),
    "+ log-determinant": GCCSLoss(kurtosis_weight=0),
    _WHOLE: GCCSLoss(),
    "+ absolute kurtosis": GCCSLoss(kurtosis="absolute"),
    **{f"mean/std {ratio}": GCCSLoss(target_std=DEFAULT_MEAN / ratio) for ratio in (7, 20, 700)},
    "full covariance": GCCSLoss(covariance="full"),
}


def measure(data: Dataset, variant: str, seed: int, schedule: Schedule) -> _records.Record:
    training, held = data.train.hold_out(VALIDATION_SHARE)
    trainer = Trainer(data, Setup("small", schedule, _EPS), torch.device("cpu"))
    model = trainer.untrained(Defense.parse(BASELINE if variant == BASELINE else "gccs"), seed)
    criterion = VARIANTS[variant]
    train(model, lambda net, x, y: criterion(net(x).float(), y), training, schedule, seed)
    report = audit(model, *held.sample(_ATTACKED).tensors(), eps=_EPS)
    outcomes = {"clean": pack(correct(model, held)), "worst_case": pack(report.survived)}
    return {"warnings": report.warnings, **outcomes}


def summarise(path: Path, epochs: int) -> None:
    runs: dict[str, dict[int, _records.Record]] = defaultdict(dict)
    for record in _records.read(path):
        if record["epochs"] == epochs:
            runs[record["variant"]][record["seed"]] = record
    seeds = sorted(set.intersection(*(set(by_seed) for by_seed in runs.values())))
    print(f"Seeds {seeds}; in brackets, the paired difference from the whole loss.")
    for variant, by_seed in runs.items():
        cells = [variant]
        for column in ("clean", "worst_case"):
            ours, whole = (
                np.stack([unpack(records[seed][column]) for seed in seeds])
                for records in (by_seed, runs[_WHOLE])
            )
            low, high = paired_difference(ours, whole).interval
            cells.append(f"{column} {100 * ours.mean():.1f} ({100 * low:+.1f}, {100 * high:+.1f})")
        print(*cells, *(text for run in by_seed.values() for text in run["warnings"]), sep="; ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=_records.RESULTS / "ablation.jsonl")
    options = parser.parse_args()

    data = load_dataset("fashion-mnist", options.data_dir)
    schedule = Schedule(options.epochs, precision=fastest_precision(torch.device("cpu")))
    for seed, variant in product(range(options.seeds), VARIANTS):
        run = {"variant": variant, "epochs": options.epochs, "seed": seed}
        if not _records.has(options.out, run):
            measured = measure(data, variant, seed, schedule)
            _records.append(options.out, run | {"precision": schedule.precision} | measured)
    summarise(options.out, options.epochs)


if __name__ == "__main__":
    main()

"""Clean accuracy of GCCS beside cross-entropy, at the same optimiser settings.

A loss is `cross-entropy`, `gccs` (the published form) or `gccs:W` (with cross_entropy=W).
Finished runs are kept in --out, and the summary covers all of them.
"""

import argparse
import warnings
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import mean

import torch
from torch import nn

import _records
import gccs_plugin
from gccs_bench._data import Dataset, load_dataset
from gccs_bench._networks import build_network
from gccs_bench._training import OPTIMIZERS, Schedule, correct, fastest_precision, train

_VALIDATION_IMAGES = 5000


def measure(data: Dataset, run: _records.Record, loss: str, seed: int) -> float:
    training, held = data.train, data.test
    if run["split"] == "validation":
        training, held = data.train.hold_out(_VALIDATION_IMAGES / len(data.train))
    torch.manual_seed(seed)
    classes, plain = len(data.class_names), loss == "cross-entropy"
    network = build_network(run["model"], data.shape, classes, run["pretrained"])
    model = gccs_plugin.wrap(network, classes, normalize=data.statistics, keep_head=plain)
    weight = float(loss.partition(":")[2] or 0)
    criterion = nn.CrossEntropyLoss() if plain else model.criterion(cross_entropy=weight)
    schedule = Schedule(
        run["epochs"],
        optimizer=run["optimizer"],
        learning_rate=run["learning_rate"],
        weight_decay=OPTIMIZERS[run["optimizer"]][1],
        precision=fastest_precision(torch.device("cpu")),
    )
    subset = training.sample(run["images"])
    train(model, lambda net, x, y: criterion(net(x).float(), y), subset, schedule, seed)
    return round(100 * correct(model, held).double().mean().item(), 2)


def summarise(path: Path) -> None:
    groups = defaultdict(list)
    for record in _records.read(path):
        shown = [key for key in record if key not in ("seed", "accuracy", "machine")]
        groups[" ".join(str(record[key]) for key in shown)].append(record["accuracy"])
    for setting, accuracies in sorted(groups.items()):
        print(f"{setting}: {mean(accuracies):.2f} {accuracies}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", default=[])
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--model", default="small")
    parser.add_argument("--pretrained", action="store_true")
    parser.add_argument("--losses", nargs="+", default=["cross-entropy", "gccs"])
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="adamw")
    parser.add_argument("--learning-rates", type=float, nargs="+")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--images", type=int, help="training images (default: all)")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--out", type=Path, default=_records.RESULTS / "accuracy.jsonl")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "With .* classes the published")

    rates = options.learning_rates or [OPTIMIZERS[options.optimizer][0]]
    shared = ("split", "model", "pretrained", "epochs", "images", "optimizer")
    for source in options.datasets:
        data = load_dataset(source, options.data_dir)
        for seed, rate, loss in product(range(options.seeds), rates, options.losses):
            run = {"dataset": data.name, **{key: getattr(options, key) for key in shared}}
            run |= {"learning_rate": rate, "loss": loss, "seed": seed}
            if not _records.has(options.out, run):
                _records.append(options.out, {**run, "accuracy": measure(data, run, loss, seed)})
    summarise(options.out)


if __name__ == "__main__":
    main()

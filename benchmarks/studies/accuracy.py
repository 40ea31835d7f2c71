"""Clean accuracy of GCCS beside cross-entropy, at the same optimiser settings.

A loss is `cross-entropy`, `gccs` (the published form) or `gccs:W` (with cross_entropy=W).
Finished runs are kept in --out, and the summary covers all of them.
"""

from itertools import product
from pathlib import Path
from statistics import mean

import torch
from torch import nn

import gccs_plugin
from gccs_bench.data import Dataset, load_dataset
from gccs_bench.experiment import OPTIMIZERS, Schedule
from gccs_bench.models import build_network
from gccs_bench.training import correct, fastest_precision, train

from .records import Record, Records, print_table, study_parser

_VALIDATION_IMAGES = 5000
_SHARED = ("split", "model", "pretrained", "epochs", "images", "optimizer")


def measure(data: Dataset, run: Record, loss: str, seed: int) -> Record:
    training, held = data.train, data.test
    if run["split"] == "validation":
        training, held = data.train.hold_out(_VALIDATION_IMAGES / len(data.train))
    torch.manual_seed(seed)
    classes, plain = len(data.class_names), loss == "cross-entropy"
    network = build_network(run["model"], data.shape, classes, run["pretrained"])
    model = gccs_plugin.wrap(network, classes, normalize=data.statistics, keep_head=plain)
    weight = float(loss.partition(":")[2] or 0)
    criterion = (
        nn.CrossEntropyLoss() if plain else model.criterion(target="round", cross_entropy=weight)
    )
    schedule = Schedule(
        epochs=run["epochs"],
        optimizer=run["optimizer"],
        learning_rate=run["learning_rate"],
        weight_decay=OPTIMIZERS[run["optimizer"]][1],
        precision=fastest_precision(torch.device("cpu")),
    )
    subset = training.sample(run["images"])
    train(model, lambda net, x, y: criterion(net(x).float(), y), subset, schedule, seed)
    return {"accuracy": round(100 * correct(model, held).double().mean().item(), 2)}


def summarise(records: Records) -> None:
    names = ("dataset", *_SHARED, "learning_rate", "loss")
    rows = []
    for values, runs in sorted(records.grouped(*names).items(), key=str):
        accuracies = [run["accuracy"] for run in runs]
        figures = {"accuracy": f"{mean(accuracies):.2f}", "by seed": accuracies}
        rows.append(dict(zip(names, values, strict=True)) | figures)
    print_table(rows)


def main() -> None:
    parser = study_parser(__doc__, "accuracy")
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
    options = parser.parse_args()

    rates = options.learning_rates or [OPTIMIZERS[options.optimizer][0]]
    for source in options.datasets:
        data = load_dataset(source, options.data_dir)
        for seed, rate, loss in product(range(options.seeds), rates, options.losses):
            run = {"dataset": data.name, **{key: getattr(options, key) for key in _SHARED}}
            run |= {"learning_rate": rate, "loss": loss, "seed": seed}
            options.records.once(run, measure, data, run, loss, seed)
    summarise(options.records)


if __name__ == "__main__":
    main()

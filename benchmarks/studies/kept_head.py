"""Whether GCCS trains from scratch as well with a network's own head as with a new, smaller one.

With its own head, a wrapped network trains exactly as an unwrapped one does under `GCCSLoss()`.
"""

from itertools import product
from pathlib import Path

import timm
import torch
from torch import nn

import gccs_plugin
from gccs_bench.data.dataset import DataSplits
from gccs_bench.data.feed import correct
from gccs_bench.data.loading import load_dataset
from gccs_bench.models.networks import build_network
from gccs_bench.options.sections import OPTIMIZERS, Schedule
from gccs_bench.tables.records import Outcomes
from gccs_bench.training.loop import train

from .records import Record, Records, lead, percent, print_table, study_parser

_NETWORKS = {
    "small": lambda: build_network("small", (1, 28, 28), 10),
    "ResNet": lambda: timm.create_model("test_resnet", num_classes=10, in_chans=1),
    "ViT": lambda: timm.create_model(
        "test_vit", num_classes=10, in_chans=1, img_size=28, patch_size=7, depth=3
    ),
}
_LOSSES = ("cross-entropy", "own head", "new head")
_IMAGES, _TEST_IMAGES, _EPOCHS, _SEEDS = 8000, 4000, 3, 3


def measure(data: DataSplits, key: Record) -> Record:
    """Train one network, and return which test images it classifies correctly."""
    torch.manual_seed(key["seed"])
    network = _NETWORKS[key["network"]]()
    keep_head = key["loss"] != "new head"
    model = gccs_plugin.wrap(network, 10, normalize=(0.29, 0.35), keep_head=keep_head)
    criterion = nn.CrossEntropyLoss() if key["loss"] == "cross-entropy" else gccs_plugin.GCCSLoss()
    rate, decay = OPTIMIZERS[key["optimizer"]]
    schedule = Schedule(
        epochs=_EPOCHS,
        batch_size=64,
        optimizer=key["optimizer"],
        learning_rate=rate,
        weight_decay=decay,
    )
    train(
        model, lambda net, x, y: criterion(net(x), y), data.train[:_IMAGES], schedule, key["seed"]
    )
    return {"test": Outcomes.of(correct(model, data.test[:_TEST_IMAGES]))}


def summarise(records: Records) -> None:
    """Print each loss's accuracy, and the lead of the network's own head."""
    rows = []
    for (network, optimizer), runs in records.grouped("network", "optimizer").items():
        by_loss = {loss: [run for run in runs if run["loss"] == loss] for loss in _LOSSES}
        row = {"network": network, "optimizer": optimizer}
        row |= {loss: f"{percent(own, 'test'):.1f}" for loss, own in by_loss.items()}
        rows.append(
            row | {"own head's lead": lead(by_loss["own head"], by_loss["new head"], "test")}
        )
    print_table(rows)


def main() -> None:
    """Measure what the records lack, and print them."""
    parser = study_parser(__doc__, "kept-head")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    options = parser.parse_args()
    names = ("seed", "network", "optimizer", "loss")
    runs = product(range(_SEEDS), _NETWORKS, ("adamw", "sgd"), _LOSSES)
    keys = [dict(zip(names, run, strict=True)) for run in runs]
    if missing := [key for key in keys if not options.records.read(**key)]:
        data = load_dataset("fashion-mnist", options.data_dir)
        for key in missing:
            options.records.once(key, measure, data, key)
    summarise(options.records)


if __name__ == "__main__":
    main()

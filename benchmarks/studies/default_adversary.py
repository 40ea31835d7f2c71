"""The default adversary of `robust_loss` beside ten-step PGD-AT: robust accuracy, and time.

`robustness` trains a small network for 600 steps of 50 images, and audits 500 test images. The
default's step sizes were chosen on held-out training images. `timing` takes two minutes, and
needs an idle machine.
"""

import time
from collections.abc import Callable
from itertools import product
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gccs_bench.models.networks import build_network
from gccs_plugin import GCCSLoss, robust_loss

from .records import Record, Records, lead, percent, print_table, study_parser
from .small_runs import CLASSES, DataSources, audited, fit, strided_network

_BUDGETS = {"mnist": 0.3, "fashion-mnist": 0.1, "cifar10": 8 / 255}
_CRITERIA: dict[str, type[nn.Module]] = {"cross-entropy": nn.CrossEntropyLoss, "gccs": GCCSLoss}
_ADVERSARIES: dict[str, dict[str, Any]] = {
    "ten steps": {"method": "pgd-at", "steps": 10},
    "default": {},
    "walls": {"method": "walls"},
}
_CASE = "dataset", "batch_norm", "criterion"
# Only this case has a warm-up of eps, over half of the run. Without one, it ends as a constant
# prediction under every adversary.
_WARMED_UP = "mnist", False, "cross-entropy"
_STEPS, _BATCH_SIZE, _LEARNING_RATE = 600, 50, 0.002
# Without batch norm, MNIST is slow to start learning, so it also gets a longer run.
_SLOW_TO_START, _LONGER_STEPS = ("mnist", False), 2000
_AUDITED_IMAGES = 500

# Each timed network has a batch size, and a number of batches in each round.
_TIMED = {"strided": (50, 20), "small": (50, 5), "preact-resnet18": (8, 1)}
_TIMED_SHAPE, _ROUNDS = (3, 32, 32), 9
_RIVALS = "torchattacks", "ART"


def measure_robustness(sources: DataSources, key: Record) -> Record:
    data, eps = sources.load(key["dataset"]), _BUDGETS[key["dataset"]]
    torch.manual_seed(key["seed"])
    model = strided_network(data.shape[0], batch_norm=key["batch_norm"])
    criterion, options = _CRITERIA[key["criterion"]](), _ADVERSARIES[key["adversary"]]
    warms_up = tuple(key[name] for name in _CASE) == _WARMED_UP

    def loss(x: Tensor, y: Tensor, progress: float) -> Tensor:
        share = min(1, 2 * progress) if warms_up else 1
        return robust_loss(model, criterion, x, y, eps=share * eps, **options)

    fit(
        model,
        loss,
        data.train,
        steps=key["steps"],
        batch_size=_BATCH_SIZE,
        learning_rate=_LEARNING_RATE,
    )
    return audited(model, data.test.sample(_AUDITED_IMAGES), eps)


def measure_time(network: str, batch_size: int, batches: int) -> Record:
    """Time a training step of each loop, in turns. The first round only warms up."""
    import torchattacks
    from art.defences.trainer import AdversarialTrainerMadryPGD
    from art.estimators.classification import PyTorchClassifier

    if network == "strided":
        model = strided_network(_TIMED_SHAPE[0], batch_norm=True)
    else:
        model = build_network(network, _TIMED_SHAPE, CLASSES)
    count, eps = batch_size * batches, _BUDGETS["cifar10"]
    images, labels = torch.rand(count, *_TIMED_SHAPE), torch.randint(CLASSES, (count,))
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    cross_entropy, gccs = nn.CrossEntropyLoss(), GCCSLoss()

    def epoch(loss: Callable[[Tensor, Tensor], Tensor]) -> None:
        model.train()
        for x, y in zip(images.split(batch_size), labels.split(batch_size), strict=True):
            optimizer.zero_grad()
            loss(x, y).backward()
            optimizer.step()

    attack = torchattacks.PGD(model, eps, alpha=eps / 4, steps=10)
    classifier = PyTorchClassifier(
        model,
        cross_entropy,
        _TIMED_SHAPE,
        CLASSES,
        optimizer,
        clip_values=(0, 1),
        device_type="cpu",
    )
    trainer = AdversarialTrainerMadryPGD(classifier, 1, batch_size, eps, eps / 4, max_iter=10)
    loops: dict[str, Callable[[], None]] = {
        "torchattacks": lambda: epoch(lambda x, y: cross_entropy(model(attack(x, y)), y)),
        "ART": lambda: trainer.fit(images.numpy(), np.eye(CLASSES)[labels.numpy()]),
        "cross-entropy": lambda: epoch(
            lambda x, y: robust_loss(model, cross_entropy, x, y, eps=eps)
        ),
        "gccs": lambda: epoch(lambda x, y: robust_loss(model, gccs, x, y, eps=eps)),
    }
    milliseconds: dict[str, list[float]] = {name: [] for name in loops}
    for _, name in product(range(1 + _ROUNDS), loops):
        start = time.perf_counter()
        loops[name]()
        milliseconds[name].append(1000 * (time.perf_counter() - start) / batches)
    return {"milliseconds": {name: round(median(own[1:]), 2) for name, own in milliseconds.items()}}


def print_robustness(records: Records) -> None:
    rows = []
    for values in sorted(records.grouped(*_CASE, "steps", part="robustness")):
        case = dict(zip((*_CASE, "steps"), values, strict=True))
        runs = {name: records.read(**case, adversary=name) for name in _ADVERSARIES}
        row = case | {"seeds": len(runs["default"])}
        for name, own in runs.items():
            if own:
                row[name] = f"{percent(own, 'clean'):.1f}, {percent(own, 'robust'):.1f}"
        for ours, theirs in (("default", "ten steps"), ("walls", "default")):
            if runs[ours] and runs[theirs]:
                row[f"{ours} − {theirs}"] = lead(runs[ours], runs[theirs], "robust")
        rows.append(row)
    print_table(rows)


def print_timing(records: Records) -> None:
    rows = []
    for record in records.read(part="timing"):
        times = record["milliseconds"]
        row = {name: record[name] for name in ("network", "batch_size")}
        row |= {f"{name}, ms": value for name, value in times.items()}
        for ours, rival in product(_CRITERIA, _RIVALS):
            row[f"{ours} / {rival}"] = f"{times[ours] / times[rival]:.2f}"
        rows.append(row)
    print_table(rows)


def main() -> None:
    parser = study_parser(__doc__, "default-adversary")
    parser.add_argument("part", choices=("robustness", "timing"))
    parser.add_argument("--seeds", type=int, default=3, help="0 only prints the records")
    DataSources.add_flags(parser)
    options = parser.parse_args()
    records, sources = options.records, DataSources(options.data_dir, options.cifar10)
    if options.part == "timing":
        for network, (batch_size, batches) in _TIMED.items():
            key = {"part": "timing", "network": network, "batch_size": batch_size}
            records.once(key, measure_time, network, batch_size, batches)
        print_timing(records)
        return
    cases = product(range(options.seeds), _BUDGETS, (False, True), _CRITERIA, _ADVERSARIES)
    for values in cases:
        key = dict(zip(("seed", *_CASE, "adversary"), values, strict=True))
        key = {"part": "robustness", "steps": _STEPS} | key
        if key["adversary"] != "walls" or key["criterion"] == "gccs":
            records.once(key, measure_robustness, sources, key)
        if (key["dataset"], key["batch_norm"]) == _SLOW_TO_START and key["adversary"] != "walls":
            longer = key | {"steps": _LONGER_STEPS}
            records.once(longer, measure_robustness, sources, longer)
    print_robustness(records)


if __name__ == "__main__":
    main()

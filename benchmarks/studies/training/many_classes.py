"""`model.criterion()` beside cross-entropy and the published loss, at the same settings."""

from itertools import product

import torch
from torch import nn

import gccs_plugin
from gccs_bench.data.dataset import ImagesInMemory, Split
from gccs_bench.data.feed import correct
from gccs_bench.data.loading import load_dataset
from gccs_bench.devices import chosen_device
from gccs_bench.models.networks import build_network
from gccs_bench.options.sections import OPTIMIZERS, Schedule
from gccs_bench.tables.records import Outcomes
from gccs_bench.training.loop import train
from gccs_plugin._support.preprocessing import Preprocessing

from ..records import Record, Records, lead, percent, print_table
from .bench import Bench

_PART, _LOSSES = "classes", ("cross-entropy", "narrow", "round")
_OPTIMIZERS = ("adamw", "sgd")
_CASES = ("cifar100-10", "cifar100-20", "cifar100-100", "synthetic-1000")
_IMAGES, _TEST_IMAGES, _EPOCHS = 20_000, 5000, {10: 20, 20: 15, 100: 5, 1000: 5}
_FEATURES, _SYNTHETIC_IMAGES, _FAMILY = 64, 50_000, 20


def measure(bench: Bench) -> None:
    runs = product(filter(bench.wants, _CASES), range(bench.seeds), _OPTIMIZERS, _LOSSES)
    names = ("case", "seed", "optimizer", "loss")
    bench.run(_run, ({"part": _PART} | dict(zip(names, run, strict=True)) for run in runs))


def _run(bench: Bench, key: Record) -> Record:
    source, classes = key["case"].split("-")[0], int(key["case"].split("-")[1])
    torch.manual_seed(key["seed"])
    network: nn.Module
    if source == "synthetic":
        (training, test), steps = _synthetic(classes), Preprocessing()
        layers = nn.Flatten(), nn.Linear(_FEATURES, 512), nn.ReLU(), nn.Linear(512, classes)
        network = nn.Sequential(*layers)
    else:
        data = load_dataset(bench.cifar100, bench.data_dir)
        splits = data.train[:_IMAGES], data.test[:_TEST_IMAGES]
        training, test = (one[one.labels < classes] for one in splits)
        steps = Preprocessing.given((0.48, 0.27))
        network = build_network("small", data.shape, classes)
    is_plain = key["loss"] == "cross-entropy"
    model = gccs_plugin.wrap(network, classes, normalize=steps, keep_head=is_plain)
    criterion = nn.CrossEntropyLoss() if is_plain else model.criterion(target=key["loss"])
    rate, decay = OPTIMIZERS[key["optimizer"]]
    schedule = Schedule(
        epochs=_EPOCHS[classes], optimizer=key["optimizer"], learning_rate=rate, weight_decay=decay
    )
    model.to(chosen_device(None))
    train(model, lambda net, x, y: criterion(net(x), y), training, schedule, key["seed"])
    return {"test": Outcomes.of(correct(model, test))}


def _synthetic(classes: int) -> tuple[Split, Split]:
    """Gaussian features whose classes come in families, as ImageNet's dogs do."""
    generator = torch.Generator().manual_seed(0)

    def normal(count: int) -> torch.Tensor:
        return torch.randn(count, _FEATURES, 1, 1, generator=generator)

    means = 0.7 * normal(classes // _FAMILY).repeat_interleave(_FAMILY, 0) + 0.55 * normal(classes)
    labels = torch.arange(_SYNTHETIC_IMAGES + _TEST_IMAGES) % classes
    everything = Split.whole(ImagesInMemory(means[labels] + normal(len(labels))), labels)
    return everything[:_SYNTHETIC_IMAGES], everything[_SYNTHETIC_IMAGES:]


def summarise(records: Records) -> None:
    rows = []
    for (case, optimizer), runs in sorted(records.grouped("case", "optimizer", part=_PART).items()):
        by_loss = {loss: [run for run in runs if run["loss"] == loss] for loss in _LOSSES}
        row = {"case": case, "optimizer": optimizer, "seeds": len(by_loss["narrow"])}
        row |= {loss: f"{percent(own, 'test'):.1f}" for loss, own in by_loss.items() if own}
        rows.append(row | {"narrow's lead": lead(by_loss["narrow"], by_loss[_LOSSES[0]], "test")})
    print_table(rows)

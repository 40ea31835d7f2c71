"""The models, images and budgets. The audit's constants were tuned on the tuning half alone."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gccs_adapters.guard import preprocessed
from gccs_bench.data.dataset import DataSplits
from gccs_bench.data.loading import load_dataset
from gccs_bench.defenses.defense import Defense
from gccs_bench.options.sections import Training
from gccs_bench.training.defaults import fastest_precision
from gccs_plugin._support.preprocessing import Preprocessing

from ..models import trained
from .networks import LAYERS
from .resnet20 import resnet20

TUNING, HELD_OUT = "tuning", "held-out"

_TUNED_ON = (
    *("mnist_madry_tiny", "fmnist_wk_0.1", "cifar_cnn_a_adv", "mnist_trades"),
    *("mnist_thresholded_cnn", "mnist_binarised_mlp", "cifar_resnet20_rse"),
)
_DATASETS = {"MNIST": "mnist", "FashionMNIST": "fashion-mnist", "CIFAR10": "cifar10"}
# These budgets leave some images robust. At JSMA's usual budget, hardly any would be.
_SPARSE_BUDGETS = {
    "mnist": {"l1": 5, "l0": 6},
    "fashion-mnist": {"l1": 5, "l0": 4},
    "cifar10": {"l1": 4, "l0": 4},
}
# These are the epochs, and the eps of adversarial training.
_TRAINING = {"mnist": (3, 0.1), "fashion-mnist": (3, 0.1), "cifar10": (4, 4 / 255)}
# Each row has the half, the data, the defense, the adversary's steps, the norm, eps and the images.
_OWN = (
    (TUNING, "mnist", "gccs", 3, "linf", "0.08", 200),
    (TUNING, "fashion-mnist", "pgd-at", 1, "linf", "0.1", 200),
    (TUNING, "fashion-mnist", "pgd-at", 3, "linf", "0.15", 100),
    (TUNING, "cifar10", "gccs", 3, "l2", "0.15", 100),
    (HELD_OUT, "mnist", "mmc", 3, "linf", "0.08", 100),
    (HELD_OUT, "fashion-mnist", "gccs", 3, "linf", "6/255", 100),
    (HELD_OUT, "fashion-mnist", "gccs-robust", 1, "linf", "0.1", 100),
)
# The peers take hours, so a budget that no paper reports gets fewer images.
_IMAGES, _FEWER_IMAGES = 200, 100
_IMAGES_OF_RANDOM = 40  # AutoAttack takes 20 draws for each of their gradients.


@dataclass(frozen=True)
class Sources:
    data_dir: Path
    cifar10: str
    cifar100: str
    own_models: Path
    published: Path | None

    def dataset(self, name: str) -> DataSplits:
        given = {"cifar10": self.cifar10, "cifar100": self.cifar100}
        return _loaded(given.get(name, name), self.data_dir)


_loaded = cache(load_dataset)


@dataclass(frozen=True)
class Case(ABC):
    name: str
    half: str
    dataset: str
    norm: str
    eps: float
    sources: Sources

    @property
    def is_random(self) -> bool:
        return False

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def images(self) -> tuple[Tensor, Tensor]: ...


@dataclass(frozen=True)
class Own(Case):
    defense: str
    steps: int
    count: int

    def model(self) -> nn.Module:
        epochs, eps = _TRAINING[self.dataset]
        precision = fastest_precision(torch.device("cpu"))
        setup = Training(
            epochs=epochs, precision=precision, eps=(eps,), train_attack_steps=self.steps
        )
        path = self.sources.own_models / f"{self.dataset}-{self.defense}-{self.steps}.safetensors"
        defense = Defense.parse(self.defense)
        if self.defense == "gccs-robust":  # The study attacks the one-step method with wall terms.
            defense = Defense.parse("gccs-robust=1.25").configured({"steps": 1, "wall_weight": 8})
        return trained(path, self.sources.dataset(self.dataset), setup, defense, seed=0)

    def images(self) -> tuple[Tensor, Tensor]:
        return self.sources.dataset(self.dataset).test.sample(self.count).tensors()


@dataclass(frozen=True)
class Published(Case):
    weights: Path
    entry: dict[str, Any]

    def model(self) -> nn.Module:
        listed = self.entry.get("layers", ())
        layers = [getattr(nn, kind)(*arguments) for kind, *arguments in listed] or LAYERS[
            self.name
        ]()
        network = nn.Sequential(*layers).eval()
        network.load_state_dict(safetensors.torch.load_file(self.weights))
        return preprocessed(network, Preprocessing.given((self.entry["mean"], self.entry["std"])))

    def images(self, key: str = "images") -> tuple[Tensor, Tensor]:
        indices = self.entry[key] if isinstance(self.entry[key], list) else list(range(_IMAGES))
        if key == "images" and (self.norm != self.entry["norm"] or self.entry.get("eps_is_ours")):
            indices = indices[:_FEWER_IMAGES]
        return self.sources.dataset(self.dataset).test[torch.tensor(indices)].tensors()

    def knows(self, key: str) -> bool:
        """Return whether a verifier's findings exist and apply: they hold at one budget alone."""
        return bool(self.entry.get(key)) and self.norm == self.entry["norm"]


@dataclass(frozen=True)
class PublishedResNet(Published):
    @property
    def is_random(self) -> bool:
        return self.entry["random"]

    def model(self) -> nn.Module:
        network = resnet20(**self.entry["arguments"]).eval()
        network.load_state_dict(safetensors.torch.load_file(self.weights))
        return network

    def images(self, key: str = "images") -> tuple[Tensor, Tensor]:
        count = _IMAGES_OF_RANDOM if self.is_random else _FEWER_IMAGES
        return self.sources.dataset(self.dataset).test[:count].tensors()


def all_cases(sources: Sources) -> list[Case]:
    cases: list[Case] = []
    for index in sorted(sources.published.rglob("index.json")) if sources.published else ():
        for name, entry in json.loads(index.read_text()).items():
            half = TUNING if name in _TUNED_ON else HELD_OUT
            data = _DATASETS.get(entry["dataset"], entry["dataset"])
            kind = PublishedResNet if "arguments" in entry else Published
            weights = index.with_name(f"{name}.safetensors")
            sparse = _SPARSE_BUDGETS[data] if "layers" in entry else {}
            for norm, eps in ({entry["norm"]: entry["eps"]} | sparse).items():
                cases.append(kind(name, half, data, norm, eps, sources, weights, entry))
    for half, data, defense, steps, norm, budget, count in _OWN:
        name = f"{data} {defense}{', one step' * (steps == 1)}"
        eps = float(Fraction(budget))
        cases.append(Own(name, half, data, norm, eps, sources, defense, steps, count))
    return cases

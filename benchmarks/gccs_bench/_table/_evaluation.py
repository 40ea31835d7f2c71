"""Attacking one trained model. Each attack's result is stored as soon as it is known."""

from dataclasses import dataclass
from functools import partial

import safetensors.torch
import torch
from torch import Tensor, nn

from gccs_adapters import attack
from gccs_adapters._stock import ATTACKS, settings_for
from gccs_plugin import Simplex
from gccs_plugin._checks import check_choice
from gccs_plugin._storage import write_atomically

from .._audit import audit_with_examples, curve
from .._audit._reference import autoattack, import_reference
from .._data import Dataset, Split
from .._data._dataset import ImagesInMemory
from .._progress import track
from .._results import Json, pack
from .._statistics import accuracy_interval
from .._training import correct, outputs
from ._analysis import describe_outputs, sample_strip
from ._folder import Folder

REFERENCE = "autoattack"
_EPS_FACTORS = (0.25, 0.5, 1, 1.5, 2)
_JSMA_FACTORS = (0.2, 0.5)
_CONSTANT_SHARE = 0.95


@dataclass(frozen=True)
class AttackPlan:
    attacks: tuple[str, ...]
    toolkit: str
    eps: float
    steps: int
    pixel_budget: float | None
    images: int
    jsma_images: int
    curve_images: int
    test_images: int | None = None

    def describe(self, data: Dataset) -> Json:
        """Every setting, for the record. It also refuses a bad one before any training."""
        values = int(torch.tensor(data.shape).prod())
        stock = {}
        for name in self.attacks:
            check_choice("attack", name, (*ATTACKS, REFERENCE))
            if name == REFERENCE:
                import_reference(len(data.class_names))
                stock[name] = {"version": "standard"}
            else:
                stock[name] = vars(settings_for(name, self.toolkit, values, **self.options(name)))
        tested = min(self.test_images or len(data.test), len(data.test))
        images = min(self.images, tested)
        return {
            "eps": self.eps,
            "toolkit": self.toolkit,
            "test_images": tested,
            "images": images,
            "jsma_images": min(self.jsma_images, images),
            "curve_images": min(self.curve_images, images),
            "stock": stock,
        }

    def options(self, name: str) -> Json:
        if name == "jsma":
            return {"pixel_budget": self.pixel_budget}
        return {"eps": self.eps} | ({"steps": self.steps} if name == "pgd" else {})


@dataclass
class Evaluation:
    model: nn.Module
    data: Dataset
    plan: AttackPlan
    seed: int
    folder: Folder
    key: object

    def __post_init__(self) -> None:
        # Shuffled, so that each smaller sample is the start of the larger one.
        self.test = self.data.test.sample(self.plan.test_images)
        self.x, self.y = self.test[: self.plan.images].tensors()

    def run(self, simplex: Simplex | None) -> Json:
        z = outputs(self.model, self.test)
        right = (z.argmax(dim=1) == self.test.labels) & z.isfinite().all(dim=1)
        record: Json = {"collapsed": _collapse(z, right, self.test), "warnings": []}
        record["outcomes"] = {"clean": pack(right)}
        if record["collapsed"]:
            return record
        for name in track(self.plan.attacks, "Attacks"):
            record["outcomes"][name] = self.folder.once(
                [self.key, name], partial(self._stock, name)
            )
        audited = self.folder.once([self.key, "audit"], self._audit)
        record["outcomes"]["worst_case"] = audited.pop("survived")
        record |= audited | {"outputs": describe_outputs(z, self.test.labels, simplex)}
        if self.plan.curve_images:
            record["curves"] = self.folder.once([self.key, "curves"], self._curves)
        return record

    def discard_examples(self) -> None:
        for name in self.plan.attacks:
            self.folder.file([self.key, name], ".safetensors").unlink(missing_ok=True)

    def _attack(self, name: str, count: int, **changes: float) -> Tensor:
        x, y = self.x[:count], self.y[:count]
        if name == REFERENCE:
            return autoattack(self.model, x, y, self.plan.eps, "linf", self.seed)
        options: Json = self.plan.options(name) | changes
        return attack(self.model, x, y, name, toolkit=self.plan.toolkit, seed=self.seed, **options)

    def _right(self, images: Tensor) -> Tensor:
        return correct(self.model, Split.whole(ImagesInMemory(images), self.y[: len(images)]))

    def _survived(self, adversarial: Tensor) -> Tensor:
        """An attacker may always leave an image alone, so it must be right both ways."""
        return self._right(self.x[: len(adversarial)]) & self._right(adversarial)

    def _stock(self, name: str) -> Json:
        examples = self._attack(name, self.plan.jsma_images if name == "jsma" else len(self.x))
        if name != "jsma":
            content = safetensors.torch.save({"images": examples.contiguous()})
            write_atomically(self.folder.file([self.key, name], ".safetensors"), content)
        return pack(self._survived(examples))

    def _audit(self) -> Json:
        examples = {
            name: safetensors.torch.load_file(self.folder.file([self.key, name], ".safetensors"))[
                "images"
            ]
            for name in self.plan.attacks
            if name != "jsma"
        }
        report = audit_with_examples(self.model, self.x, self.y, self.plan.eps, self.seed, examples)
        shown = Split.whole(ImagesInMemory(report.adversarial), self.y)[:8]
        return {
            "survived": pack(report.survived),
            "by_attack": report.by_attack,
            "warnings": report.warnings,
            "samples": {
                "clean": sample_strip(self.x),
                "adversarial": sample_strip(report.adversarial),
                "labels": shown.labels.tolist(),
                "predictions": outputs(self.model, shown).argmax(dim=1).tolist(),
            },
        }

    def _curves(self) -> Json:
        """For each attack, [budget, accuracy] points."""
        count = self.plan.curve_images
        budgets = sorted({0.0, *(min(1.0, self.plan.eps * factor) for factor in _EPS_FACTORS)})
        reports = curve(self.model, self.x[:count], self.y[:count], eps=budgets, seed=self.seed)
        standing = [report.survived for report in reports]
        curves: Json = {}
        for name in ("pgd", "tgsm"):
            if name in self.plan.attacks:
                stock = [self._survived(self._attack(name, count, eps=eps)) for eps in budgets]
                curves[name] = _points(budgets, stock)
                standing = [ours & theirs for ours, theirs in zip(standing, stock, strict=True)]
        curves["worst_case"] = _points(budgets, list(torch.stack(standing).cumprod(dim=0)))
        if "jsma" in self.plan.attacks:
            count, values = self.plan.jsma_images, self.x[0].numel()
            full = self.folder.protocol["attacks"]["stock"]["jsma"]["budget"]
            pairs = sorted({max(1, round(full * factor / 2)) for factor in _JSMA_FACTORS})
            shares = [2 * pair / values for pair in pairs if 2 * pair < full]
            examples = [self._attack("jsma", count, pixel_budget=share) for share in shares]
            outcomes = [self._survived(images) for images in (self.x[:count], *examples)]
            last = self.folder.once([self.key, "jsma"], partial(self._stock, "jsma"))
            curves["jsma"] = _points([0.0, *shares], outcomes)
            curves["jsma"].append([full / values, last["correct"] / last["images"]])
        return curves


def _points(budgets: list[float], outcomes: list[Tensor]) -> list[list[float]]:
    return [
        [at, int(right.sum()) / len(right)] for at, right in zip(budgets, outcomes, strict=True)
    ]


def _collapse(z: Tensor, right: Tensor, test: Split) -> str | None:
    if not z.isfinite().all():
        return "its outputs are not finite"
    commonest = int(test.labels.bincount().max()) / len(test)
    if commonest < _CONSTANT_SHARE <= int(z.argmax(dim=1).bincount().max()) / len(test):
        return "it nearly always predicts one class"
    chance = 1 / len(test.labels.unique())
    if chance < 1 and accuracy_interval(right.numpy())[0] <= chance:
        return "it is no better than guessing"
    return None

"""Attacking one trained model. Each attack's result is stored as soon as it is known."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from gccs_adapters.attacks import Attack, Threat, perturb
from gccs_plugin import Simplex
from gccs_plugin.common.storage import write_atomically

from ..auditing import audit_with_examples, curve
from ..data import Dataset, ImagesInMemory, Split
from ..progress import track
from ..results import CLEAN, WORST_CASE, AttackRecord, Audited, Column, Curves, Outcomes, Run
from ..training import correct, outputs
from ._analysis import collapse, describe_outputs, samples
from ._folder import Folder


@dataclass(frozen=True)
class AttackPlan:
    attacks: tuple[Attack, ...]
    threat: Threat
    toolkit: str
    images: int
    jsma_images: int
    curve_images: int
    test_images: int | None = None

    def threat_for(self, attack: Attack, data: Dataset) -> Threat:
        return attack.threat(self.threat, math.prod(data.shape))

    def record(self, data: Dataset) -> AttackRecord:
        """Every setting. It also refuses a bad one before any training."""
        for attack in self.attacks:
            attack.check(len(data.class_names))
        tested = min(self.test_images or len(data.test), len(data.test))
        images = min(self.images, tested)
        return AttackRecord(
            eps=self.threat.eps,
            toolkit=self.toolkit,
            test_images=tested,
            images=images,
            jsma_images=min(self.jsma_images, images),
            curve_images=min(self.curve_images, images),
            stock={one.name: one.settings(self.threat_for(one, data)) for one in self.attacks},
        )

    def columns(self, data: Dataset) -> list[Column]:
        return [Column.of(attack, self.threat_for(attack, data)) for attack in self.attacks]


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
        self.counted = [attack for attack in self.plan.attacks if not attack.has_own_budget]

    def completed(self, run: Run, simplex: Simplex | None) -> Run:
        z = outputs(self.model, self.test)
        right = (z.argmax(dim=1) == self.test.labels) & z.isfinite().all(dim=1)
        outcomes = {CLEAN: Outcomes.of(right)}
        if collapsed := collapse(z, self.test.labels, run.diverged):
            return replace(run, outcomes=outcomes, collapsed=collapsed)
        for attack in track(self.plan.attacks, "Attacks"):
            outcomes[attack.name] = self._outcomes(attack)
        audited = self.folder.once([self.key, "audit"], Audited, self._audit)
        curves = None
        if self.plan.curve_images:
            curves = self.folder.once([self.key, "curves"], Curves, self._curves)
        return replace(
            run,
            outcomes=outcomes | {WORST_CASE: audited.survived},
            warnings=audited.warnings,
            by_attack=audited.by_attack,
            samples=audited.samples,
            outputs=describe_outputs(z, self.test.labels, simplex),
            curves=curves,
        )

    def discard_examples(self) -> None:
        for attack in self.counted:
            self._examples_file(attack).unlink(missing_ok=True)

    def _examples_file(self, attack: Attack) -> Path:
        return self.folder.file([self.key, attack.name], ".safetensors")

    def _perturbed(self, attack: Attack, threat: Threat, count: int) -> Tensor:
        return perturb(attack, self.model, self.x[:count], self.y[:count], threat, seed=self.seed)

    def _right(self, images: Tensor) -> Tensor:
        return correct(self.model, Split.whole(ImagesInMemory(images), self.y[: len(images)]))

    def _survived(self, adversarial: Tensor) -> Tensor:
        """An attacker may always leave an image alone, so it must be right both ways."""
        return self._right(self.x[: len(adversarial)]) & self._right(adversarial)

    def _outcomes(self, attack: Attack) -> Outcomes:
        def run() -> Outcomes:
            count = self.plan.jsma_images if attack.has_own_budget else len(self.x)
            examples = self._perturbed(attack, self.plan.threat_for(attack, self.data), count)
            if not attack.has_own_budget:
                content = safetensors.torch.save({"images": examples.contiguous()})
                write_atomically(self._examples_file(attack), content)
            return Outcomes.of(self._survived(examples))

        return self.folder.once([self.key, attack.name], Outcomes, run)

    def _audit(self) -> Audited:
        threat = self.plan.threat
        examples = {
            attack.name: safetensors.torch.load_file(self._examples_file(attack))["images"]
            for attack in self.counted
        }
        (report,) = audit_with_examples(
            self.model, self.x, self.y, threat.norm.name, self.seed, {threat.eps: examples}
        )
        shown = samples(self.model, self.x, report.adversarial, self.y)
        return Audited(Outcomes.of(report.survived), report.by_attack, report.warnings, shown)

    def _curves(self) -> Curves:
        threat, count = self.plan.threat, self.plan.curve_images
        budgets = Attack.curve_budgets(threat, self.x[0].numel())
        x, y = self.x[:count], self.y[:count]
        reports = curve(self.model, x, y, eps=budgets, norm=threat.norm.name, seed=self.seed)
        standing = torch.stack([report.survived for report in reports])
        curves: Curves = {}
        for attack in self.plan.attacks:
            if attack.has_curve and attack.has_own_budget:
                curves[attack.name] = self._curve_of_own_budget(attack)
            elif attack.has_curve:
                threats = (replace(threat, eps=eps) for eps in budgets)
                examples = map(partial(self._perturbed, attack, count=count), threats)
                survived = torch.stack(list(map(self._survived, examples)))
                curves[attack.name] = _points(budgets, survived)
                standing &= survived
        return curves | {WORST_CASE: _points(budgets, standing.cumprod(dim=0))}

    def _curve_of_own_budget(self, attack: Attack) -> list[tuple[float, float]]:
        threat, values = self.plan.threat_for(attack, self.data), self.x[0].numel()
        points = []
        for eps in attack.curve_budgets(threat, values):
            if eps == threat.eps:
                outcomes = self._outcomes(attack)
            else:
                examples = self._perturbed(attack, replace(threat, eps=eps), self.plan.jsma_images)
                outcomes = Outcomes.of(self._survived(examples))
            points.append((threat.norm.on_axis(eps, values), outcomes.accuracy))
        return points


def _points(budgets: list[float], outcomes: Tensor) -> list[tuple[float, float]]:
    return [(at, int(row.sum()) / len(row)) for at, row in zip(budgets, outcomes, strict=True)]

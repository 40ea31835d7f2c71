"""Attacking one trained model. Each attack's result is stored as soon as it is known."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gccs_adapters.attacks import Attack, Threat, perturb
from gccs_plugin import Simplex
from gccs_plugin.storage.files import write_atomically

from ..auditing import DEFAULT_EFFORT, audit, audit_with_examples, curve
from ..data import Dataset, ImagesInMemory, Split
from ..progress import track
from ..results import (
    AUDIT_VERSION,
    CLEAN,
    WORST_CASE,
    Attacked,
    AttackRecord,
    Column,
    Curves,
    Outcomes,
    Run,
    Samples,
)
from ..training import correct, outputs
from ._analysis import collapse, describe_outputs, samples
from ._folder import Folder

_REHEARSAL_IMAGES = 2


@dataclass(frozen=True)
class AttackPlan:
    attacks: tuple[Attack, ...]
    threat: Threat
    toolkit: str
    images: int
    jsma_images: int
    curve_images: int
    test_images: int | None = None
    other_eps: tuple[float, ...] = ()
    effort: str = DEFAULT_EFFORT

    @property
    def budgets(self) -> tuple[float, ...]:
        return self.threat.eps, *self.other_eps

    def test_split(self, data: Dataset) -> Split:
        """Shuffled, so that each smaller sample is the start of the larger one."""
        return data.test.sample(self.test_images)

    def rehearse(self, model: nn.Module, data: Dataset) -> None:
        """Try other people's attacks out, so that a broken one costs no training."""
        images = data.train.sample(_REHEARSAL_IMAGES)
        x, y = images.tensors()[0], outputs(model, images).argmax(dim=1)
        for attack in self.attacks:
            if attack.needs_rehearsal:
                perturb(attack, model, x, y, self.threat_for(attack, data))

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
            other_eps=self.other_eps,
            effort=self.effort,
        )

    def columns(self, data: Dataset) -> list[Column]:
        return [Column.of(attack, self.threat_for(attack, data)) for attack in self.attacks]


@dataclass(frozen=True)
class Findings:
    by_eps: list[Attacked]
    samples: Samples


@dataclass
class Evaluation:
    model: nn.Module
    data: Dataset
    plan: AttackPlan
    seed: int
    folder: Folder
    key: object

    def __post_init__(self) -> None:
        self.test = self.plan.test_split(self.data)
        self.x, self.y = self.test[: self.plan.images].tensors()
        self.counted = [attack for attack in self.plan.attacks if not attack.has_own_budget]

    def completed(self, run: Run, simplex: Simplex | None) -> Run:
        z = outputs(self.model, self.test)
        right = (z.argmax(dim=1) == self.test.labels) & z.isfinite().all(dim=1)
        outcomes, run = {CLEAN: Outcomes.of(right)}, replace(run, audit_version=AUDIT_VERSION)
        if collapsed := collapse(z, self.test.labels, run.diverged):
            return replace(run, outcomes=outcomes, collapsed=collapsed)
        for attack in track(self.plan.attacks, "Attacks"):
            outcomes[attack.name] = self._outcomes(attack, self.plan.threat_for(attack, self.data))
        audited = self.folder.once([self.key, "audit", AUDIT_VERSION], Findings, self._audit)
        first, *others = audited.by_eps
        curves = None
        if self.plan.curve_images:
            curves = self.folder.once([self.key, "curves", AUDIT_VERSION], Curves, self._curves)
        return replace(
            run,
            outcomes=outcomes | first.outcomes,
            warnings=first.warnings,
            by_attack=first.by_attack,
            at_other_eps=others,
            samples=audited.samples,
            outputs=describe_outputs(z, self.test.labels, simplex),
            curves=curves,
        )

    def discard_examples(self) -> None:
        for attack, eps in product(self.counted, self.plan.budgets):
            self._examples_file(attack, eps).unlink(missing_ok=True)

    def _examples_file(self, attack: Attack, eps: float) -> Path:
        return self.folder.file([self.key, attack.name, eps], ".safetensors")

    def _perturbed(self, attack: Attack, threat: Threat, count: int) -> Tensor:
        return perturb(attack, self.model, self.x[:count], self.y[:count], threat, seed=self.seed)

    def _right(self, images: Tensor) -> Tensor:
        return correct(self.model, Split.whole(ImagesInMemory(images), self.y[: len(images)]))

    def _survived(self, adversarial: Tensor) -> Tensor:
        """An attacker may always leave an image alone, so it must be right both ways."""
        return self._right(self.x[: len(adversarial)]) & self._right(adversarial)

    def _outcomes(self, attack: Attack, threat: Threat) -> Outcomes:
        def run() -> Outcomes:
            count = self.plan.jsma_images if attack.has_own_budget else len(self.x)
            examples = self._perturbed(attack, threat, count)
            if not attack.has_own_budget:
                content = safetensors.torch.save({"images": examples.contiguous()})
                write_atomically(self._examples_file(attack, threat.eps), content)
            return Outcomes.of(self._survived(examples))

        return self.folder.once([self.key, attack.name, threat.eps], Outcomes, run)

    def _audit(self) -> Findings:
        norm = self.plan.threat.norm
        outcomes: dict[float, dict[str, Outcomes]] = {eps: {} for eps in self.plan.budgets}
        examples: dict[float, dict[str, Tensor]] = {eps: {} for eps in self.plan.budgets}
        for eps, attack in product(self.plan.budgets, self.counted):
            outcomes[eps][attack.name] = self._outcomes(attack, Threat(norm, eps))
            stored = safetensors.torch.load_file(self._examples_file(attack, eps))
            examples[eps][attack.name] = stored["images"]
        reports = audit_with_examples(
            self.model, self.x, self.y, norm.name, self.seed, self.plan.effort, examples
        )
        by_eps = []
        for report in reports:
            left = outcomes[report.eps] | {WORST_CASE: Outcomes.of(report.survived)}
            by_eps.append(Attacked(report.eps, left, report.by_attack, report.warnings))
        for attack in self.plan.attacks:
            if attack.has_own_budget:
                by_eps[0] = self._with_worst_case_of(attack, by_eps[0])
        return Findings(by_eps, samples(self.model, self.x, reports[0].adversarial, self.y))

    def _with_worst_case_of(self, attack: Attack, found: Attacked) -> Attacked:
        threat, count = self.plan.threat_for(attack, self.data), self.plan.jsma_images
        options: dict[str, Any] = {"seed": self.seed, "effort": self.plan.effort}
        x, y = self.x[:count], self.y[:count]
        report = audit(self.model, x, y, eps=threat.eps, norm=threat.norm.name, **options)
        survived = report.survived & torch.from_numpy(self._outcomes(attack, threat).unpacked() > 0)
        known = {text.partition(":")[0] for text in found.warnings}
        more = [
            f"{text} (At {threat}.)"
            for text in report.warnings
            if text.partition(":")[0] not in known
        ]
        outcomes = found.outcomes | {Column.of(attack, threat).worst_case: Outcomes.of(survived)}
        return replace(found, outcomes=outcomes, warnings=found.warnings + more)

    def _curves(self) -> Curves:
        threat, count = self.plan.threat, self.plan.curve_images
        budgets = sorted({*Attack.curve_budgets(threat, self.x[0].numel()), *self.plan.other_eps})
        x, y = self.x[:count], self.y[:count]
        reports = curve(
            self.model,
            x,
            y,
            eps=budgets,
            norm=threat.norm.name,
            seed=self.seed,
            effort=self.plan.effort,
        )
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
            outcomes = self._outcomes(attack, replace(threat, eps=eps))
            points.append((threat.norm.on_axis(eps, values), outcomes.accuracy))
        return points


def _points(budgets: list[float], outcomes: Tensor) -> list[tuple[float, float]]:
    return [(at, int(row.sum()) / len(row)) for at, row in zip(budgets, outcomes, strict=True)]

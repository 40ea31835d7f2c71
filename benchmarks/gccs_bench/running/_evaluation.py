"""Attacking one trained model. Each attack's result is stored as soon as it is known."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from gccs_adapters.attacks import Attack, Threat, perturb
from gccs_plugin import Simplex
from gccs_plugin.threat_models.norms import NORMS

from ..auditing import audit_for_a_side_figure, audit_with_examples
from ..data import Dataset, ImagesInMemory, Split
from ..experiment import Settings
from ..progress import track
from ..results import (
    CLEAN,
    WORST_CASE,
    Attacked,
    Column,
    Curves,
    Outcomes,
    Run,
    Samples,
)
from ..training import collapse, correct, outputs
from ..warning import WarningRecord, first_of_each_kind
from ._analysis import describe_outputs, samples
from ._pieces import Pieces

_REHEARSAL_IMAGES = 2


@dataclass(frozen=True)
class AttackPlan:
    attacks: tuple[Attack, ...]
    settings: Settings

    @property
    def threat(self) -> Threat:
        return Threat(NORMS[self.settings.norm](), self.settings.eps[0])

    def test_split(self, data: Dataset) -> Split:
        """Shuffled, so that each smaller sample is the start of the larger one."""
        return data.test.sample(self.settings.test_images)

    def rehearse(self, model: nn.Module, data: Dataset) -> None:
        """Try other people's attacks out, so that a broken one costs no training."""
        images = data.train.sample(_REHEARSAL_IMAGES)
        x, y = images.tensors()[0], outputs(model, images).argmax(dim=1)
        for attack in self.attacks:
            if attack.needs_rehearsal:
                perturb(attack, model, x, y, self.threat_for(attack, data))

    def threat_for(self, attack: Attack, data: Dataset) -> Threat:
        return attack.threat(self.threat, math.prod(data.shape))

    def stock(self, data: Dataset) -> dict[str, dict[str, Any]]:
        """Each attack's settings. It also refuses a bad one before any training."""
        for attack in self.attacks:
            attack.check(len(data.class_names))
        return {one.name: one.settings(self.threat_for(one, data)) for one in self.attacks}

    def columns(self, data: Dataset) -> list[Column]:
        return [Column.of(attack, self.threat_for(attack, data)) for attack in self.attacks]


@dataclass(frozen=True)
class Findings:
    by_eps: list[Attacked]
    samples: Samples
    warned_at_own_budget: list[str]


@dataclass
class Evaluation:
    model: nn.Module
    data: Dataset
    plan: AttackPlan
    seed: int
    pieces: Pieces
    key: object

    def __post_init__(self) -> None:
        self.settings = self.plan.settings
        self.test = self.plan.test_split(self.data)
        self.x, self.y = self.test[: self.settings.attack_images].tensors()
        self.counted = [attack for attack in self.plan.attacks if not attack.has_own_budget]

    def completed(self, run: Run, simplex: Simplex | None) -> Run:
        z = outputs(self.model, self.test)
        right = (z.argmax(dim=1) == self.test.labels) & z.isfinite().all(dim=1)
        outcomes = {CLEAN: Outcomes.of(right)}
        if collapsed := collapse(z, self.test.labels, run.diverged):
            return replace(run, outcomes=outcomes, collapsed=collapsed)
        for attack in track(self.plan.attacks, "Attacks"):
            outcomes[attack.name] = self._outcomes(attack, self.plan.threat_for(attack, self.data))
        audited = self.pieces.once([self.key, "audit"], Findings, self._audit)
        first, *others = audited.by_eps
        curves = None
        if self.settings.curve_images:
            curves = self.pieces.once([self.key, "curves"], Curves, partial(self._curves, audited))
        return replace(
            run,
            outcomes=outcomes | first.outcomes,
            warnings=first.warnings,
            warned_at_own_budget=audited.warned_at_own_budget,
            by_attack=first.by_attack,
            at_other_eps=others,
            samples=audited.samples,
            outputs=describe_outputs(z, self.test.labels, simplex),
            curves=curves,
        )

    def discard_examples(self) -> None:
        for attack, eps in product(self.counted, self.settings.eps):
            self.pieces.discard_tensors([self.key, attack.name, eps])

    def _perturbed(self, attack: Attack, threat: Threat, count: int) -> Tensor:
        return perturb(attack, self.model, self.x[:count], self.y[:count], threat, seed=self.seed)

    def _right(self, images: Tensor) -> Tensor:
        return correct(self.model, Split.whole(ImagesInMemory(images), self.y[: len(images)]))

    def _survived(self, adversarial: Tensor) -> Tensor:
        """An attacker may always leave an image alone, so it must be right both ways."""
        return self._right(self.x[: len(adversarial)]) & self._right(adversarial)

    def _examples(self, attack: Attack, threat: Threat) -> Tensor:
        key = [self.key, attack.name, threat.eps]
        if (stored := self.pieces.read_tensors(key)) is None:
            stored = {"images": self._perturbed(attack, threat, len(self.x))}
            self.pieces.write_tensors(key, stored)
        return stored["images"].contiguous()

    def _outcomes(self, attack: Attack, threat: Threat) -> Outcomes:
        def run() -> Outcomes:
            if attack.has_own_budget:
                examples = self._perturbed(attack, threat, self.settings.jsma_images)
            else:
                examples = self._examples(attack, threat)
            return Outcomes.of(self._survived(examples))

        return self.pieces.once([self.key, attack.name, threat.eps], Outcomes, run)

    def _audit(self) -> Findings:
        norm = self.plan.threat.norm
        outcomes: dict[float, dict[str, Outcomes]] = {eps: {} for eps in self.settings.eps}
        examples: dict[float, dict[str, Tensor]] = {eps: {} for eps in self.settings.eps}
        for eps, attack in product(self.settings.eps, self.counted):
            outcomes[eps][attack.name] = self._outcomes(attack, Threat(norm, eps))
            examples[eps][attack.name] = self._examples(attack, Threat(norm, eps))
        reports = audit_with_examples(
            self.model, self.x, self.y, norm.name, self.seed, self.settings.effort, examples
        )
        by_eps = []
        for report in reports:
            left = outcomes[report.eps] | {WORST_CASE: Outcomes.of(report.survived)}
            by_eps.append(Attacked(report.eps, left, report.by_attack, report.warnings))
        at_first_eps = len(by_eps[0].warnings)
        for attack in self.plan.attacks:
            if attack.has_own_budget:
                by_eps[0] = self._with_worst_case_of(attack, by_eps[0])
        shown = samples(self.model, self.x, reports[0].adversarial, self.y)
        return Findings(by_eps, shown, [one.kind for one in by_eps[0].warnings[at_first_eps:]])

    def _with_worst_case_of(self, attack: Attack, found: Attacked) -> Attacked:
        threat, count = self.plan.threat_for(attack, self.data), self.settings.jsma_images
        options: dict[str, Any] = {"seed": self.seed, "effort": self.settings.effort}
        x, y = self.x[:count], self.y[:count]
        (report,) = audit_for_a_side_figure(
            self.model, x, y, [threat.eps], threat.norm.name, **options
        )
        survived = report.survived & torch.from_numpy(self._outcomes(attack, threat).unpacked() > 0)
        more = [WarningRecord(one.kind, f"{one.detail} (At {threat}.)") for one in report.warnings]
        outcomes = found.outcomes | {Column.of(attack, threat).worst_case: Outcomes.of(survived)}
        return replace(found, outcomes=outcomes, warnings=first_of_each_kind(found.warnings + more))

    def _curves(self, audited: Findings) -> Curves:
        threat, count = self.plan.threat, self.settings.curve_images
        budgets = sorted({*Attack.curve_budgets(threat, self.x[0].numel()), *self.settings.eps[1:]})
        x, y = self.x[:count], self.y[:count]
        # At the table's own budgets, its audit is the curve's too.
        left = {
            one.eps: torch.from_numpy(one.outcomes[WORST_CASE].unpacked()[:count] > 0)
            for one in audited.by_eps
        }
        others = [eps for eps in budgets if eps not in left]
        reports = audit_for_a_side_figure(
            self.model, x, y, others, threat.norm.name, self.seed, self.settings.effort
        )
        left |= {report.eps: report.survived for report in reports}
        still_robust = torch.stack([left[eps] for eps in budgets])
        curves: Curves = {}
        for attack in self.plan.attacks:
            if attack.has_curve and attack.has_own_budget:
                curves[attack.name] = self._curve_of_own_budget(attack)
            elif attack.has_curve:
                threats = (replace(threat, eps=eps) for eps in budgets)
                examples = map(partial(self._perturbed, attack, count=count), threats)
                survived = torch.stack(list(map(self._survived, examples)))
                curves[attack.name] = _points(budgets, survived)
                still_robust &= survived
        return curves | {WORST_CASE: _points(budgets, still_robust.cumprod(dim=0))}

    def _curve_of_own_budget(self, attack: Attack) -> list[tuple[float, float]]:
        threat, values = self.plan.threat_for(attack, self.data), self.x[0].numel()
        points = []
        for eps in attack.curve_budgets(threat, values):
            outcomes = self._outcomes(attack, replace(threat, eps=eps))
            points.append((threat.norm.on_axis(eps, values), outcomes.accuracy))
        return points


def _points(budgets: list[float], outcomes: Tensor) -> list[tuple[float, float]]:
    return [(at, int(row.sum()) / len(row)) for at, row in zip(budgets, outcomes, strict=True)]

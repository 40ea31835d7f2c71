"""Attacking one trained model. Each attack's result is stored as soon as it is known."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from gccs_adapters.attacks import Attack, Threat, perturb
from gccs_plugin import Simplex
from gccs_plugin.threat_models.norms import Norm

from ..auditing import Audit, AuditReport, Chunks
from ..data import ImagesInMemory, Split, correct, outputs
from ..measures import WarningRecord, first_of_each_kind
from ..rendering import track
from ..storage import Work
from ..training import collapse
from ._analysis import describe_outputs, samples
from ._plan import TablePlan
from ._records import CLEAN, WORST_CASE, Attacked, Column, Curves, Outcomes, Run, Samples


@dataclass(frozen=True)
class WorstCases:
    by_eps: list[Attacked]
    samples: Samples
    warned_at_own_budget: list[str]


@dataclass
class Evaluation:
    model: nn.Module
    test: Split
    plan: TablePlan
    seed: int
    work: Work

    def __post_init__(self) -> None:
        self.settings = self.plan.settings
        self.x, self.y = self.test[: self.settings.attack_images].tensors()
        self.counted = [attack for attack in self.plan.attacks if not attack.has_own_budget]

    def completed(self, run: Run, simplex: Simplex | None) -> Run:
        run = run.unattacked()
        z = outputs(self.model, self.test)
        right = (z.argmax(dim=1) == self.test.labels) & z.isfinite().all(dim=1)
        outcomes = {CLEAN: Outcomes.of(right)}
        if collapsed := collapse(z, self.test.labels, run.diverged):
            return replace(run, outcomes=outcomes, collapsed=collapsed)
        for attack in track(self.plan.attacks, "Attacks"):
            outcomes[attack.name] = self._outcomes(attack, self.plan.threat_for(attack))
        audited = self.work.under("audit").once(WorstCases, self._audit)
        first, *others = audited.by_eps
        curves = None
        if self.settings.curve_images:
            curves = self.work.under("curves").once(Curves, partial(self._curves, audited))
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
            self.work.under("examples", attack.name, eps).discard()

    def _perturbed(self, attack: Attack, threat: Threat, count: int) -> Tensor:
        return perturb(attack, self.model, self.x[:count], self.y[:count], threat, seed=self.seed)

    def _right(self, images: Tensor) -> Tensor:
        return correct(self.model, Split.whole(ImagesInMemory(images), self.y[: len(images)]))

    def _survived(self, adversarial: Tensor) -> Tensor:
        """An attacker may always leave an image alone, so it must be right both ways."""
        return self._right(self.x[: len(adversarial)]) & self._right(adversarial)

    def _examples(self, attack: Attack, threat: Threat) -> Tensor:
        work = self.work.under("examples", attack.name, threat.eps)
        if (stored := work.tensors()) is None:
            stored = {"images": self._perturbed(attack, threat, len(self.x))}
            work.write(stored)
        return stored["images"].contiguous()

    def _outcomes(self, attack: Attack, threat: Threat) -> Outcomes:
        def run() -> Outcomes:
            if attack.has_own_budget:
                examples = self._perturbed(attack, threat, self.settings.jsma_images)
            else:
                examples = self._examples(attack, threat)
            return Outcomes.of(self._survived(examples))

        return self.work.under(attack.name, threat.eps).once(Outcomes, run)

    def _audited(
        self, budgets: list[float], norm: Norm, count: int, **options: Any
    ) -> list[AuditReport]:
        plan = Audit(budgets, norm.name, seed=self.seed, effort=self.settings.effort, **options)
        return plan.run(self.model, Chunks(self.x[:count], self.y[:count])).reports

    def _audit(self) -> WorstCases:
        norm = self.plan.threat.norm
        outcomes: dict[float, dict[str, Outcomes]] = {eps: {} for eps in self.settings.eps}
        examples: dict[float, dict[str, Tensor]] = {eps: {} for eps in self.settings.eps}
        for eps, attack in product(self.settings.eps, self.counted):
            outcomes[eps][attack.name] = self._outcomes(attack, Threat(norm, eps))
            examples[eps][attack.name] = self._examples(attack, Threat(norm, eps))
        reports = self._audited(list(examples), norm, len(self.x), examples=examples)
        by_eps = []
        for report in reports:
            left = outcomes[report.eps] | {WORST_CASE: Outcomes.of(report.survived)}
            by_eps.append(Attacked(report.eps, left, report.by_attack, report.warnings))
        at_first_eps = len(by_eps[0].warnings)
        for attack in self.plan.attacks:
            if attack.has_own_budget:
                by_eps[0] = self._with_worst_case_of(attack, by_eps[0])
        shown = samples(self.model, self.x, reports[0].adversarial, self.y)
        return WorstCases(by_eps, shown, [one.kind for one in by_eps[0].warnings[at_first_eps:]])

    def _with_worst_case_of(self, attack: Attack, found: Attacked) -> Attacked:
        threat, count = self.plan.threat_for(attack), self.settings.jsma_images
        (report,) = self._audited([threat.eps], threat.norm, count, tries_stock_pgd=False)
        survived = report.survived & torch.from_numpy(self._outcomes(attack, threat).unpacked() > 0)
        more = [WarningRecord(one.kind, f"{one.detail} (At {threat}.)") for one in report.warnings]
        outcomes = found.outcomes | {Column.of(attack, threat).worst_case: Outcomes.of(survived)}
        return replace(found, outcomes=outcomes, warnings=first_of_each_kind(found.warnings + more))

    def _curves(self, audited: WorstCases) -> Curves:
        threat, count = self.plan.threat, self.settings.curve_images
        budgets = sorted({*Attack.curve_budgets(threat, self.x[0].numel()), *self.settings.eps[1:]})
        # At the table's own budgets, its audit is the curve's too.
        left = {
            one.eps: torch.from_numpy(one.outcomes[WORST_CASE].unpacked()[:count] > 0)
            for one in audited.by_eps
        }
        others = [eps for eps in budgets if eps not in left]
        reports = self._audited(others, threat.norm, count, tries_stock_pgd=False)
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
        threat, values = self.plan.threat_for(attack), self.x[0].numel()
        points = []
        for eps in attack.curve_budgets(threat, values):
            outcomes = self._outcomes(attack, replace(threat, eps=eps))
            points.append((threat.norm.on_axis(eps, values), outcomes.accuracy))
        return points


def _points(budgets: list[float], outcomes: Tensor) -> list[tuple[float, float]]:
    return [(at, int(row.sum()) / len(row)) for at, row in zip(budgets, outcomes, strict=True)]

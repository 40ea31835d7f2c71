"""One audit: the checks, and then the cascade on each chunk of images at each budget."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, seeded, under_attack
from gccs_plugin.arguments.checks import check_choice, check_count
from gccs_plugin.threat_models.norms import NORMS
from gccs_plugin.torch_guards.modules import placement

from ..warning import WarningRecord
from ._batches import Chunks, joined
from ._cascade import Cascade
from .attacking.expectation import chances, likeliest, settle
from .attacking.model import ModelUnderAttack
from .attacking.schedule import DEFAULT_EFFORT, EFFORTS
from .attacking.search import Search
from .diagnosing.gradient_check import Diagnosis, diagnose
from .diagnosing.input_check import InputCheck
from .diagnosing.tally import AttackTally, CleanTally
from .diagnosing.warnings import (
    attack_warnings,
    clean_warnings,
    model_warnings,
    spared_by_stock_pgd,
)
from .reporting.gallery import Gallery
from .reporting.report import AuditReport


@dataclass
class Audit:
    budgets: list[float]
    norm: str
    batch_size: int = 128
    seed: int = 0
    effort: str = DEFAULT_EFFORT
    examples: Mapping[float, Mapping[str, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.measure = NORMS[self.norm]()
        self.budgets = [self.measure.checked(budget) for budget in self.budgets]
        self.batch_size = check_count("batch_size", self.batch_size)
        self.seed = check_count("seed", self.seed, 0)
        check_choice("effort", self.effort, EFFORTS)
        self.clean, self.warnings = CleanTally(), list[WarningRecord]()
        self.diagnoses: dict[float, Diagnosis] = {}
        self.tallies = {budget: AttackTally() for budget in sorted(self.budgets)}
        self.galleries = {budget: Gallery() for budget in self.budgets}

    def run(
        self,
        model: nn.Module,
        chunks: Chunks,
        smooth_model: nn.Module | None = None,
        input_check: Callable[[ModelUnderAttack], InputCheck] | None = None,
    ) -> list[AuditReport]:
        """`model` takes images in [0, 1], and `smooth_model` is its surrogate."""
        self.has_surrogate = smooth_model is not None
        with ExitStack() as stack:
            network = stack.enter_context(under_attack(model, self.seed))
            surrogate = None
            if smooth_model is not None:
                surrogate = stack.enter_context(under_attack(smooth_model, self.seed))
            for number, (images, labels) in enumerate(chunks):
                with seeded(self.seed + number, placement(network)[0]):  # A loader may have drawn.
                    draws = EFFORTS[self.effort].draws
                    audited = ModelUnderAttack(network, images, labels, self.batch_size, draws)
                    if number == 0:
                        if input_check is not None:
                            self.warnings += input_check(audited).run(audited)
                        self._look_over(audited, surrogate)
                    self._attack(audited, surrogate)
        self.warnings += clean_warnings(self.clean, chunks.seem_unnormalised)
        reports = {budget: self._report(budget) for budget in self.tallies}
        return [reports[budget] for budget in self.budgets]

    def _look_over(self, audited: ModelUnderAttack, surrogate: Guarded | None) -> None:
        self.measure.checked(max(self.budgets), audited.x[0].numel())
        if surrogate is not None:
            _check_surrogate(surrogate, audited)
        self.diagnoses = audited.within_memory(
            lambda: diagnose(audited, self.measure, self.budgets)
        )
        self.warnings += model_warnings(
            audited, self.diagnoses[self.budgets[0]], surrogate is not None
        )

    def _attack(self, audited: ModelUnderAttack, surrogate: Guarded | None) -> None:
        chance = None
        if audited.is_random:
            chance = chances(audited, audited.x)
            audited.correct = likeliest(chance, torch.ones_like(audited.correct))
            self.clean.chances.append(chance)
        self.clean.add(audited)
        search = None
        for budget, tally in self.tallies.items():
            earlier = search.worst if search else audited.x
            search = Search(audited, budget, self.measure, smaller=search)
            cascade = Cascade(search, EFFORTS[self.effort], self.diagnoses[budget], surrogate)
            if budget > 0:
                cascade.run()
            for name, images in self.examples.get(budget, {}).items():
                search.offer(images)
                search.finish(name)
            if chance is not None:
                chance = settle(search, list(cascade.sources().values()), earlier, chance)
                tally.chances.append(chance)
            tally.add(search, spared_by_stock_pgd(search))
            self.galleries[budget].add(search)

    def _report(self, budget: float) -> AuditReport:
        tally = self.tallies[budget]
        late = attack_warnings(tally, self.diagnoses[budget], self.has_surrogate)
        return AuditReport(
            budget,
            self.norm,
            self.clean.correct,
            torch.cat(tally.survived),
            {stage: left / tally.total for stage, left in tally.left_after.items()},
            joined(tally.adversarial),
            [*self.warnings, *late],
            self.clean.identity,
            self.clean.labels,
            _broken_images=dict(self.galleries[budget].by_class),
            _chances=(
                (torch.cat(self.clean.chances), torch.cat(tally.chances)) if tally.chances else None
            ),
        )


def _check_surrogate(surrogate: Guarded, audited: ModelUnderAttack) -> None:
    probe = ModelUnderAttack(surrogate, audited.x[:2], torch.zeros_like(audited.y[:2]), 2)
    if (probe.num_classes, probe.device) != (audited.num_classes, audited.device):
        raise ValueError(
            f"The surrogate has {probe.num_classes} classes and is on {probe.device}; the model "
            f"has {audited.num_classes} and is on {audited.device}."
        )
    if probe.gradient_failure:
        raise ValueError(f"The surrogate cannot be differentiated ({probe.gradient_failure}).")

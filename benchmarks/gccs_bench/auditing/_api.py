"""`audit` and `curve`."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, seeded, under_attack, with_normalization
from gccs_plugin.arguments.checks import check_choice, check_count
from gccs_plugin.preprocessing.inputs import Statistics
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
from .diagnosing.tally import AttackTally, CleanTally
from .diagnosing.warnings import (
    attack_warnings,
    clean_warnings,
    model_warnings,
    spared_by_stock_pgd,
)
from .reporting.gallery import Gallery
from .reporting.report import AuditReport


def audit(
    model: nn.Module,
    x: Tensor | Iterable[Any],
    y: Tensor | None = None,
    *,
    eps: float,
    norm: str = "linf",
    normalize: Statistics | None = None,
    already_normalized: bool = False,
    surrogate: nn.Module | None = None,
    batch_size: int = 128,
    seed: int = 0,
    effort: str = DEFAULT_EFFORT,
) -> AuditReport:
    """Find each image's worst case within `eps`. The model and random state stay as they were.

    Args:
        model: Any classifier of N×C×H×W images. Its logits may be in a dict, a tuple or an
            object with `.logits`. A single logit is above zero for class 1.
        x: The images, in [0, 1]; or any iterable of (images, labels) batches, which is read once.
        y: The true labels, unless `x` holds them.
        eps: The budget, on the scale of [0, 1] pixels whatever the normalisation.
        norm: "linf", "l2", "l1", or "l0", where eps is the number of values that may change.
        normalize: `(mean, std)`, if the model expects normalised input.
        already_normalized: The images come normalised with those statistics.
        surrogate: A model whose gradients are followed too, such as a smooth version of `model`.
            It takes the same input.
        batch_size: The most images that the model sees at once.
        seed: Fixes the attacks' random choices.
        effort: "quick" for a first look, "standard", or "thorough" for a figure to publish.
    """
    plan = _Audit([eps], norm, normalize, already_normalized, surrogate, batch_size, seed, effort)
    return plan.run(model, x, y)[0]


def curve(
    model: nn.Module,
    x: Tensor | Iterable[Any],
    y: Tensor | None = None,
    *,
    eps: Iterable[float],
    norm: str = "linf",
    normalize: Statistics | None = None,
    already_normalized: bool = False,
    surrogate: nn.Module | None = None,
    batch_size: int = 128,
    seed: int = 0,
    effort: str = DEFAULT_EFFORT,
) -> list[AuditReport]:
    """As `audit`, with a report for each budget in the order given. Accuracy never rises."""
    budgets = eps.tolist() if isinstance(eps, Tensor) else eps
    if not isinstance(budgets, Iterable) or not (budgets := list(budgets)):
        raise ValueError(f"curve needs a list of budgets, such as eps=[0.01, 0.02]; got {eps!r}.")
    plan = _Audit(budgets, norm, normalize, already_normalized, surrogate, batch_size, seed, effort)
    return plan.run(model, x, y)


def audit_with_examples(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    norm: str,
    seed: int,
    effort: str,
    examples: Mapping[float, Mapping[str, Tensor]],
) -> list[AuditReport]:
    """A report for each budget in `examples`, which also counts those other attacks' images."""
    return _Audit(list(examples), norm, seed=seed, effort=effort, examples=examples).run(
        model, x, y
    )


@dataclass
class _Audit:
    budgets: list[float]
    norm: str
    normalize: Statistics | None = None
    already_normalized: bool = False
    surrogate: nn.Module | None = None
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
        if self.already_normalized and (self.normalize is None or self.normalize is False):
            raise ValueError("already_normalized=True needs normalize=(mean, std), to undo it.")
        self.clean, self.warnings = CleanTally(), list[WarningRecord]()
        self.diagnoses: dict[float, Diagnosis] = {}
        self.tallies = {budget: AttackTally() for budget in sorted(self.budgets)}
        self.galleries = {budget: Gallery() for budget in self.budgets}

    def run(self, model: nn.Module, x: Any, y: Any) -> list[AuditReport]:
        chunks = Chunks(x, y, self.normalize if self.already_normalized else None)
        with ExitStack() as stack:
            network = stack.enter_context(self._guarded(model))
            surrogate = None
            if self.surrogate is not None:
                surrogate = stack.enter_context(self._guarded(self.surrogate))
            for number, (images, labels) in enumerate(chunks):
                with seeded(self.seed + number, placement(network)[0]):  # A loader may have drawn.
                    draws = EFFORTS[self.effort].draws
                    audited = ModelUnderAttack(network, images, labels, self.batch_size, draws)
                    if number == 0:
                        self._look_over(audited, surrogate)
                    self._attack(audited, surrogate)
        self.warnings += clean_warnings(self.clean, chunks.seem_unnormalised)
        reports = {budget: self._report(budget) for budget in self.tallies}
        return [reports[budget] for budget in self.budgets]

    def _guarded(self, model: nn.Module) -> AbstractContextManager[Guarded]:
        return under_attack(with_normalization(model, self.normalize), self.seed)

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
        late = attack_warnings(tally, self.diagnoses[budget], self.surrogate is not None)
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

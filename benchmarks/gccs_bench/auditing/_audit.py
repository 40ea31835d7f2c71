"""One audit: the checks, and then the attacks on each chunk of images."""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, seeded, under_attack
from gccs_plugin.arguments.checks import check_choice, check_count
from gccs_plugin.threat_models.norms import NORMS
from gccs_plugin.torch_guards.modules import placement

from ..measures import WarningRecord
from ..rendering import Meter
from ..storage import Work
from ._batches import Chunks
from ._cascade import Cascade
from ._distances import DistanceSearch
from ._stages import Stages
from ._targets import Targets
from .attacks.expectation import chances, likeliest, settle
from .attacks.model import ModelUnderAttack
from .attacks.nearest import NearestExamples
from .attacks.schedule import DEFAULT_EFFORT, EFFORTS
from .attacks.search import Search
from .diagnosis.advice import Advice
from .diagnosis.examination import Examination
from .diagnosis.input_check import InputCheck
from .diagnosis.tally import AttackTally, CleanTally, DistanceTally
from .diagnosis.warnings import attack_warnings, clean_warnings, spared_by_stock_pgd
from .reporting.distances import DistanceReport
from .reporting.findings import Findings
from .reporting.gallery import Gallery
from .reporting.report import AuditReport

_DISTANCES = "distances"
_WORK_OF_DISTANCES = 4  # In budgets.
_UNKNOWN_SCALE = 1e3  # As a budget for the gradient check, which then takes its longest step.


@dataclass
class Audit:
    budgets: list[float]
    norm: str
    batch_size: int | None = None
    seed: int = 0
    effort: str = DEFAULT_EFFORT
    examples: Mapping[float, Mapping[str, Tensor]] = field(default_factory=dict)
    targets: Targets | None = None
    finds_distances: bool = False  # It does not, for a random model.
    work: Work | None = None  # Keyed by the model and its code.
    tries_stock_pgd: bool = True  # Its only use is a warning.
    advice: Advice = field(default_factory=Advice)

    def __post_init__(self) -> None:
        self.measure = NORMS[self.norm]()
        self.budgets = [self.measure.checked(budget) for budget in self.budgets]
        if self.batch_size is not None:
            self.batch_size = check_count("batch_size", self.batch_size)
        self.seed = check_count("seed", self.seed, 0)
        check_choice("effort", self.effort, EFFORTS)
        self.schedule = EFFORTS[self.effort]
        self.clean, self.warnings = CleanTally(), list[WarningRecord]()
        self.tallies = {budget: AttackTally() for budget in sorted(self.budgets)}
        self.galleries = {budget: Gallery() for budget in self.budgets}
        self.distances, self.nearest_gallery = DistanceTally(), Gallery()

    def run(
        self,
        model: nn.Module,
        chunks: Chunks,
        smooth_model: nn.Module | None = None,
        input_check: Callable[[ModelUnderAttack], InputCheck] | None = None,
    ) -> Findings:
        """`model` takes images in [0, 1], and `smooth_model` is its surrogate."""
        scales = self.budgets or [_UNKNOWN_SCALE]
        self.examination = Examination(
            self.measure, scales, self.seed, smooth_model is not None, self.advice
        )
        amount = sum(map(bool, self.tallies)) + _WORK_OF_DISTANCES * self.finds_distances
        with ExitStack() as stack:
            self.meter = stack.enter_context(Meter("Audit", amount * (chunks.count or 0)))
            network = stack.enter_context(under_attack(model, self.seed))
            self.surrogate = None
            if smooth_model is not None:
                self.surrogate = stack.enter_context(under_attack(smooth_model, self.seed))
            batch_size, draws = self.batch_size, self.schedule.draws
            for number, (images, labels) in enumerate(chunks):
                with seeded(self.seed + number, placement(network)[0]):  # A loader may have drawn.
                    audited = ModelUnderAttack(network, images, labels, batch_size, draws)
                    audited.take_shortcuts()
                    if number == 0:
                        if input_check is not None:
                            self.warnings += input_check(audited).run(audited)
                        self._look_over(audited)
                    self._attack(audited)
                    batch_size = audited.batch_size
        self.warnings += self.examination.warnings
        self.warnings += clean_warnings(self.clean, chunks.seem_unnormalised, self.advice.on_input)
        reports = {budget: self._report(budget) for budget in self.tallies}
        return Findings([reports[budget] for budget in self.budgets], self._distance_report())

    def _look_over(self, audited: ModelUnderAttack) -> None:
        self.measure.checked(max(self.budgets, default=0), audited.x[0].numel())
        if self.surrogate is not None:
            _check_surrogate(self.surrogate, audited)
        if audited.is_random and (self.targets or not self.budgets):
            raise ValueError(
                "The model's outputs are random, so an image has no one prediction, and neither a "
                "distance nor a targeted worst case. Audit it at a budget, without targets."
            )
        self.finds_distances &= not audited.is_random
        self.examination.glance_at(audited)

    def _attack(self, audited: ModelUnderAttack) -> None:
        chance, start = None, len(self.clean.labels)
        if audited.is_random:
            chance = chances(audited, audited.x)
            audited.correct = likeliest(chance, torch.ones_like(audited.correct))
            self.clean.chances.append(chance)
        self.clean.add(audited)
        aimed = audited.aimed_at(self.targets.of(audited, start)) if self.targets else audited
        # The clean outputs stand for whatever else the model reads, such as a config file.
        outputs = hashlib.sha256(aimed.competitor_margins.numpy().tobytes()).hexdigest()
        settings = [self.norm, self.budgets, self.seed, self.effort, self.finds_distances]
        key = [self.clean.identity, outputs, aimed.aim.classes.tolist(), self.batch_size, settings]
        work = self.work and self.work.under(key)
        stages = Stages(self.seed + start, audited.device, self.meter, len(audited.x), work)

        nearest = None
        if self.finds_distances:
            nearest = NearestExamples(aimed, self.measure)
            diagnosis = self.examination.probed(audited, self.examination.budgets[0])
            DistanceSearch(nearest, self.schedule, diagnosis, self.surrogate).run(
                stages.under(_DISTANCES, _WORK_OF_DISTANCES)
            )
        searches: list[Search] = []
        for budget in self.tallies:
            earlier = searches[-1] if searches else None
            search = Search(aimed, budget, self.measure, smaller=earlier)
            examine = partial(self.examination.probed, audited, budget)
            cascade = Cascade(search, self.schedule, examine, self.surrogate)
            if budget > 0:
                cascade.run(stages.under(budget))
            else:
                examine()
            for name, images in self.examples.get(budget, {}).items():
                search.offer(images)
                search.finish(name)
            if chance is not None:
                before = earlier.worst if earlier else audited.x
                chance = settle(search, cascade.sources(), before, chance)
                self.tallies[budget].chances.append(chance)
            searches.append(search)
        if nearest is not None:
            self._reconcile(nearest, searches)
        for search in searches:
            spared = spared_by_stock_pgd(search) if self.tries_stock_pgd else 0
            self.tallies[search.eps].add(search, spared)
            self.galleries[search.eps].add(search)

    def _reconcile(self, nearest: NearestExamples, searches: list[Search]) -> None:
        """Each takes the other's examples, so that the curve passes through the worst cases."""
        for search in searches:
            nearest.offer(search.worst, ~search.still_robust)
        nearest.tighten()
        nearest.confirm()
        self.distances.add(nearest)
        self.nearest_gallery.add_nearest(nearest)
        for search in searches:
            within = self.measure.with_rounding(search.eps, nearest.points[0].numel())
            search.offer(nearest.points, nearest.distances <= within)
            search.finish(_DISTANCES)

    def _report(self, budget: float) -> AuditReport:
        tally, examination = self.tallies[budget], self.examination
        late = attack_warnings(tally, examination.so_far(budget), examination.remedy)
        return AuditReport(
            budget,
            self.norm,
            self.clean.correct,
            torch.cat(tally.survived),
            {stage: left / tally.total for stage, left in tally.left_after.items()},
            tally.adversarial.joined(),
            [*self.warnings, *late],
            self.clean.identity,
            self.clean.labels,
            targets=self.targets.for_all(len(self.clean.labels)) if self.targets else None,
            _broken_images=dict(self.galleries[budget].by_class),
            _chances=(
                (torch.cat(self.clean.chances), torch.cat(tally.chances)) if tally.chances else None
            ),
            _predictions=(self.clean.predictions, torch.cat(tally.predictions)),
            _sizes=torch.cat(tally.sizes),
        )

    def _distance_report(self) -> DistanceReport | None:
        if not self.finds_distances:
            return None
        return DistanceReport(
            self.norm,
            torch.cat(self.distances.distances),
            self.distances.adversarial.joined(),
            self.clean.correct,
            self.clean.labels,
            list(self.warnings),
            self.targets.for_all(len(self.clean.labels)) if self.targets else None,
            _predictions=(self.clean.predictions, torch.cat(self.distances.predictions)),
            _broken_images=dict(self.nearest_gallery.by_class),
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

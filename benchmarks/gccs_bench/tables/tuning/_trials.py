"""One trial: train on most of the training images, and audit on the rest."""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from gccs_plugin import GCCSClassifier
from gccs_plugin.torch_guards.weights import load_weights

from ...auditing import EFFORTS, TABLE_ADVICE, audit_as_it_is
from ...data import outputs
from ...defenses import BASELINE, Defense
from ...experiment import TuningPlan
from ...measures import WarningRecord
from ...rendering import note, tick
from ...storage import Work
from ...training import VALIDATION_SHARE, Trainer, accuracy, collapse
from .._keys import training_key, tuning_key
from .._records import Hyperparameters, Protocol, Trial
from ._search import with_hyperparameters

_SEED = 1000  # Trials must not share a seed with the runs that are reported.
_MOST_FOLDS = 4  # A trial then trains on at least three quarters of the images.


def usual_repeats(plan: TuningPlan, images: int) -> int:
    """Return how many disjoint splits it takes to score a trial on `validation_images`."""
    return min(_MOST_FOLDS, math.ceil(plan.validation_images * _MOST_FOLDS / images))


def validation_share(plan: TuningPlan, images: int) -> float:
    wanted = max(plan.validation_images / (images * plan.trial_repeats), VALIDATION_SHARE)
    return min(wanted, 1 / max(_MOST_FOLDS, plan.trial_repeats))


@dataclass(frozen=True)
class Attempt:
    """One repeat of a trial."""

    row: Defense
    hyperparameters: Hyperparameters
    repeat: int
    start: "Attempt | None" = None  # A fine-tuned row starts from this one of the baseline.

    @property
    def defense(self) -> Defense:
        return with_hyperparameters(self.row, self.hyperparameters)

    @property
    def key(self) -> list[object]:
        start = self.start and self.start.key
        return [self.row.identity, self.hyperparameters, self.repeat, start]


class TrialRunner:
    def __init__(self, trainer: Trainer, protocol: Protocol, work: Work) -> None:
        self.trainer, self.protocol, self.settings = trainer, protocol, protocol.settings
        self.work = work.under(
            "trial", training_key(protocol), tuning_key(protocol), protocol.trial_effort
        )
        share = validation_share(self.settings, len(trainer.drawn(_SEED)))
        self.splits = [
            trainer.with_validation(_SEED + repeat, repeat, share)
            for repeat in range(self.settings.trial_repeats)
        ]

    def scored(self, attempt: Attempt) -> Trial:
        work = self.work.under(attempt.key)
        trial = work.once(Trial, lambda: self._measure(attempt))
        work.under("epochs").discard()
        return trial

    def prepare(self, start: Attempt) -> None:
        """Train a baseline once, before the trials that all start from it."""
        self.trained(start)

    def trained(self, attempt: Attempt) -> tuple[GCCSClassifier, bool]:
        """Return a trial's model, and whether it diverged.

        The baseline's weights are stored, since the fine-tuned rows start from them.
        """
        work, seed = self.work.under(attempt.key), _SEED + attempt.repeat
        kept = work.under("weights")
        if (weights := kept.tensors()) is not None:
            model = self.trainer.untrained(attempt.defense, seed)
            load_weights(model, weights)
            return self.trainer.for_attacks(model), bool(kept.record(bool))
        images, validation = self.splits[attempt.repeat]
        model, outcome = self.trainer.fit(
            attempt.defense,
            seed,
            start=self.trained(attempt.start)[0] if attempt.start else None,
            images=images,
            validation=validation,
            epochs=self._epochs(attempt.row, len(images)),
            work=work.under("epochs"),
        )
        if attempt.row.name == BASELINE:
            kept.write(model.state_dict(), outcome.diverged)
        return model, outcome.diverged

    def _epochs(self, row: Defense, images: int) -> float:
        """Return the epochs in which a trial takes as many steps as the real run.

        A weight decay acts differently over fewer steps, and no rescaling makes up for that.
        """
        schedule = self.trainer.schedule(row)
        real, ours = map(schedule.steps_per_epoch, (self.protocol.data.train_images, images))
        return max(1, round(schedule.epochs * real * self.settings.trial_length)) / ours

    def _measure(self, attempt: Attempt) -> Trial:
        (model, diverged), settings = self.trained(attempt), self.settings
        images = self.splits[attempt.repeat][1].sample(settings.validation_images)
        z, labels = outputs(model, images), images.labels
        clean = round(accuracy(z.argmax(dim=1) == labels, labels, balanced=settings.balanced), 4)
        unattacked = None if settings.tune_for_clean else 0.0
        trial = Trial(**vars(attempt.hyperparameters), clean=clean, worst_case=unattacked)
        verdict = f"clean {clean:.1%}"
        if collapsed := collapse(z, labels, diverged=diverged):
            trial, verdict = replace(trial, collapsed=collapsed), "collapsed"
        elif not settings.tune_for_clean:
            with model.register_forward_pre_hook(tick):
                survived, warnings = self._attacked(model, *images.tensors())
            worst = accuracy(survived, labels, balanced=settings.balanced)
            trial = replace(trial, worst_case=round(worst, 4), warnings=warnings)
            verdict += f", robust {worst:.1%}"
        if settings.trial_repeats > 1:
            verdict += f" (split {attempt.repeat + 1})"
        note(f"Tuning {attempt.row.name}, {self.trainer.settings_text(attempt.defense)}: {verdict}")
        return trial

    def _attacked(
        self, model: nn.Module, x: Tensor, y: Tensor
    ) -> tuple[Tensor, list[WarningRecord]]:
        """Audit a trial. After a warning, the robust images are audited again with more effort."""
        eps, norm, efforts = self.settings.training_eps, self.settings.norm, list(EFFORTS)
        effort = self.protocol.trial_effort
        report = audit_as_it_is(model, x, y, eps=eps, norm=norm, effort=effort, advice=TABLE_ADVICE)
        survived = report.survived.clone()
        if report.warnings and survived.any():
            harder = efforts[min(efforts.index(effort) + 1, len(efforts) - 1)]
            left = report.survived
            again = audit_as_it_is(
                model, x[left], y[left], eps=eps, norm=norm, effort=harder, seed=1
            )
            survived[left] = again.survived
        return survived, report.warnings

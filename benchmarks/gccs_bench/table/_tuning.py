"""Running each row's trials on validation images, and picking among them."""

import json
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

from gccs_plugin import GCCSClassifier

from ..auditing import audit
from ..defenses import Defense
from ..progress import note, tick, track
from ..results import DataRecord, Protocol, Trial, Tuning, TuningPlan, from_json
from ..training import Setup, Trainer, accuracy, outputs
from ._analysis import collapse
from ._folder import Folder
from ._knobs import Knobs, Search, picked
from ._weights import KeptModel, Training

STORED_PICKS = Path(str(files(__package__) / "digits-picks.json"))
_SEED = 1000  # Not one that the rows use by default.


@dataclass(frozen=True)
class StoredPicks:
    command: str
    data: DataRecord
    training: Setup
    plan: TuningPlan
    tuning: dict[str, Tuning]


def stored_tuning(protocol: Protocol) -> dict[str, Tuning]:
    """The trials that ship with the package, if they are the ones that this table would run."""
    stored = from_json(StoredPicks, json.loads(STORED_PICKS.read_bytes()))
    theirs = stored.data, stored.training, replace(stored.plan, mode=protocol.tuning.mode)
    return stored.tuning if theirs == (protocol.data, protocol.training, protocol.tuning) else {}


@dataclass(frozen=True)
class _Attempt:
    """One repeat of a trial."""

    row: Defense
    knobs: Knobs
    repeat: int

    @property
    def key(self) -> list[object]:
        return ["trial", self.row.name, self.knobs, self.repeat]


class Tuner:
    def __init__(self, trainer: Trainer, baseline: Defense, folder: Folder) -> None:
        """`baseline` is what fine-tuned rows start from."""
        self.trainer, self.baseline, self.folder = trainer, baseline, folder
        self.plan, self.workers = folder.protocol.tuning, folder.workers
        self.repeats = range(self.plan.repeats)
        self.splits = [trainer.with_validation(_SEED + at, fold=at) for at in self.repeats]

    def tune(self, rows: list[Defense], known: dict[str, Tuning]) -> dict[str, Tuning]:
        """Trials and a pick for each row. Fine-tuned ones need the baseline's in `known`."""
        schedule = self.trainer.schedule(picked(self.baseline, known))
        start = Knobs(None, schedule.weight_decay, schedule.learning_rate)
        if any(row.fine_tuned for row in rows):
            for repeat in self.workers.share(list(self.repeats)):
                self._trained(_Attempt(self.baseline, start, repeat), start)
            self.workers.barrier()
        searches, tunings = {row: Search(row, self.trainer, self.plan) for row in rows}, {}
        for stage in self.plan.stages:
            for search in searches.values():
                search.add(stage)
            trials = [(row, knobs) for row, search in searches.items() for knobs in search.tried]
            attempts = [_Attempt(*trial, repeat) for trial in trials for repeat in self.repeats]
            for attempt in self.workers.share(track(attempts, "Tuning")):
                self._scored(attempt, start)
            self.workers.barrier()
            for row, search in searches.items():
                tuning = Tuning.best_of([self._trial(row, knobs, start) for knobs in search.tried])
                tunings[row.name], search.best = tuning, Knobs.of(tuning)
        return tunings

    def _trial(self, row: Defense, knobs: Knobs, start: Knobs) -> Trial:
        return Trial.pooled([self._scored(_Attempt(row, knobs, at), start) for at in self.repeats])

    def _scored(self, attempt: _Attempt, start: Knobs) -> Trial:
        trial = self.folder.once(attempt.key, Trial, lambda: self._measure(attempt, start))
        self._kept(attempt).discard()
        return trial

    def _measure(self, attempt: _Attempt, start: Knobs) -> Trial:
        model, training = self._trained(attempt, start)
        images = self.splits[attempt.repeat][1].sample(self.plan.validation_images)
        setup, z, labels = self.trainer.setup, outputs(model, images), images.labels
        clean = round(accuracy(z.argmax(dim=1) == labels, labels, setup.balanced), 4)
        unattacked = None if self.plan.clean_only else 0.0
        trial = Trial(**vars(attempt.knobs), clean=clean, worst_case=unattacked)
        if collapsed := collapse(z, labels, training.diverged):
            trial, verdict = replace(trial, collapsed=collapsed), f"collapsed ({collapsed})"
        elif self.plan.clean_only:
            verdict = f"clean {clean:.1%}"
        else:
            (x, y), effort = images.tensors(), self.folder.protocol.attacks.effort
            with model.register_forward_pre_hook(tick):
                report = audit(model, x, y, eps=setup.eps, norm=setup.norm, effort=effort)
            worst = accuracy(report.survived, labels, setup.balanced)
            trial = replace(trial, worst_case=round(worst, 4), warnings=report.warnings)
            verdict = f"clean {clean:.1%}, worst case {worst:.1%}"
            verdict += ", with a warning" * bool(report.warnings)
        settings = self.trainer.settings_text(attempt.knobs.on(attempt.row))
        note(f"Tuning {attempt.row.name}, {settings}: {verdict}")
        return trial

    def _kept(self, attempt: _Attempt) -> KeptModel:
        return KeptModel(self.trainer, self.folder, attempt.knobs.on(attempt.row), attempt.key)

    def _trained(self, attempt: _Attempt, start: Knobs) -> tuple[GCCSClassifier, Training]:
        def fit(snapshot: Path) -> tuple[GCCSClassifier, Training]:
            row, (images, validation) = attempt.row, self.splits[attempt.repeat]
            baseline = self._kept(_Attempt(self.baseline, start, attempt.repeat))
            model, outcome = self.trainer.fit(
                attempt.knobs.on(row),
                _SEED + attempt.repeat,
                start=baseline.read() if row.fine_tuned else None,
                images=images,
                validation=validation,
                epochs=self._epochs(row, len(images)),
                snapshot=snapshot,
            )
            return model, Training(diverged=outcome.diverged)

        return self._kept(attempt).trained(fit)

    def _epochs(self, row: Defense, images: int) -> float:
        """As many steps as the real run: no rescaling makes a decay act alike on fewer."""
        schedule = self.trainer.schedule(row)
        real, ours = map(schedule.steps_per_epoch, (self.folder.protocol.data.train_images, images))
        return max(1, round(schedule.epochs * real * self.plan.trial_length)) / ours

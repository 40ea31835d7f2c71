"""Picking each row's weight decay, and then its own setting, on a validation split."""

import json
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

from gccs_plugin import GCCSClassifier

from ..auditing import audit
from ..defenses import RATE_SETTING, Defense
from ..progress import note, tick, track
from ..results import DataRecord, Protocol, Trial, Tuning, TuningPlan, from_json
from ..training import VALIDATION_SHARE, Setup, Trainer, outputs
from ._analysis import collapse
from ._folder import Folder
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
class Knobs:
    setting: float | None
    weight_decay: float
    learning_rate: float

    def on(self, row: Defense) -> Defense:
        row = replace(row, weight_decay=self.weight_decay, learning_rate=self.learning_rate)
        return row if self.setting is None else row.with_setting(self.setting)

    @classmethod
    def of(cls, tuning: Tuning) -> "Knobs":
        return cls(tuning.pick, tuning.weight_decay, tuning.learning_rate)


def picked(row: Defense, tuning: dict[str, Tuning]) -> Defense:
    return Knobs.of(tuning[row.name]).on(row) if row.name in tuning else row


def needs_tuning(row: Defense) -> bool:
    """A row whose decay and setting are both given is taken as it is."""
    return bool(row.open_setting or row.grid) or not _has_own_decay(row)


def _has_own_decay(row: Defense) -> bool:
    return row.weight_decay is not None or row.decay_factor is not None


class Tuner:
    def __init__(self, trainer: Trainer, baseline: Defense, folder: Folder) -> None:
        """`baseline` is what fine-tuned rows start from."""
        self.trainer, self.baseline, self.folder = trainer, baseline, folder
        self.plan, self.workers = folder.protocol.tuning, folder.workers
        self.real_images, held = trainer.splits()
        self.images = self.real_images
        if held is None:
            self.images, held = self.real_images.hold_out(VALIDATION_SHARE)
        self.validation = held.sample(self.plan.validation_images)

    def tune(self, rows: list[Defense], known: dict[str, Tuning]) -> dict[str, Tuning]:
        """Trials and a pick for each row. Fine-tuned ones need the baseline's in `known`."""
        start = self._knobs(picked(self.baseline, known))
        if any(row.fine_tuned for row in rows):
            for knobs in self.workers.share([start]):
                self._trained(self.baseline, knobs, start)
            self.workers.barrier()
        stages = {row: self._decays(row) for row in rows}
        for row, first in self._run(stages, start).items():
            stages[row] = list(dict.fromkeys([*stages[row], *self._settings(row, Knobs.of(first))]))
        return {row.name: tuning for row, tuning in self._run(stages, start).items()}

    def _knobs(self, row: Defense) -> Knobs:
        schedule = self.trainer.schedule(row)
        return Knobs(None, schedule.weight_decay, schedule.learning_rate)

    def _decays(self, row: Defense) -> list[Knobs]:
        """The first stage: every weight decay, at the row's usual setting."""
        setting = row.open_setting or RATE_SETTING
        grid = row.grid or setting.grid
        usual = setting.default if setting.default in grid else sorted(grid)[1]
        knobs = self._with_value(row, self._knobs(row), usual)
        factors = (1,) if _has_own_decay(row) else self.plan.decay_factors
        decays = dict.fromkeys(knobs.weight_decay * factor for factor in factors)
        return [replace(knobs, weight_decay=decay) for decay in decays]

    def _settings(self, row: Defense, best: Knobs) -> list[Knobs]:
        """The second stage: every value of the setting, or learning rate, at the best decay."""
        grid = row.grid or (row.open_setting or RATE_SETTING).grid
        return [self._with_value(row, best, value) for value in grid]

    def _with_value(self, row: Defense, knobs: Knobs, value: float) -> Knobs:
        if row.open_setting:
            return replace(knobs, setting=value)
        shared = self.trainer.setup.schedule.learning_rate
        return replace(knobs, learning_rate=row.learning_rate or shared * value)

    def _run(self, stages: dict[Defense, list[Knobs]], start: Knobs) -> dict[Defense, Tuning]:
        trials = [(row, knobs) for row, candidates in stages.items() for knobs in candidates]
        for row, knobs in self.workers.share(track(trials, "Tuning")):
            self._trial(row, knobs, start)
        self.workers.barrier()
        return {
            row: Tuning.best_of([self._trial(row, knobs, start) for knobs in candidates])
            for row, candidates in stages.items()
        }

    def _trial(self, row: Defense, knobs: Knobs, start: Knobs) -> Trial:
        def run() -> Trial:
            model, training = self._trained(row, knobs, start)
            z, labels = outputs(model, self.validation), self.validation.labels
            clean = round(float((z.argmax(dim=1) == labels).double().mean()), 4)
            trial = Trial(**vars(knobs), clean=clean, worst_case=0.0)
            if collapsed := collapse(z, labels, training.diverged):
                trial, verdict = replace(trial, collapsed=collapsed), f"collapsed ({collapsed})"
            else:
                setup, (x, y) = self.trainer.setup, self.validation.tensors()
                with model.register_forward_pre_hook(tick):
                    report = audit(model, x, y, eps=setup.eps, norm=setup.norm)
                trial = replace(trial, worst_case=round(report.robust, 4), warnings=report.warnings)
                verdict = f"clean {clean:.1%}, worst case {report.robust:.1%}"
                verdict += ", with a warning" * bool(report.warnings)
            note(f"Tuning {row.name}, {self.trainer.settings_text(knobs.on(row))}: {verdict}")
            return trial

        trial = self.folder.once(["trial", row.name, knobs], Trial, run)
        self._kept(row, knobs).discard()
        return trial

    def _kept(self, row: Defense, knobs: Knobs) -> KeptModel:
        return KeptModel(self.trainer, self.folder, knobs.on(row), ["trial", row.name, knobs])

    def _trained(self, row: Defense, knobs: Knobs, start: Knobs) -> tuple[GCCSClassifier, Training]:
        def fit(snapshot: Path) -> tuple[GCCSClassifier, Training]:
            model, outcome = self.trainer.fit(
                knobs.on(row),
                _SEED,
                start=self._kept(self.baseline, start).read() if row.fine_tuned else None,
                images=self.images,
                epochs=self._epochs(row),
                snapshot=snapshot,
            )
            return model, Training(diverged=outcome.diverged)

        return self._kept(row, knobs).trained(fit)

    def _epochs(self, row: Defense) -> float:
        """As many steps as the real run: no rescaling makes a decay act alike on fewer."""
        schedule = self.trainer.schedule(row)
        real, ours = (schedule.steps_per_epoch(len(s)) for s in (self.real_images, self.images))
        return max(1, round(schedule.epochs * real * self.plan.trial_length)) / ours

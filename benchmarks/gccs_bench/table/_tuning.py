"""Picking each row's one open setting on a validation split."""

import json
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from gccs_plugin import GCCSClassifier

from ..auditing import audit
from ..defenses import BASELINE, Defense
from ..progress import note, track
from ..results import DataRecord, Protocol, Trial, Tuning, from_json
from ..training import VALIDATION_SHARE, Setup, Trainer, correct
from ._folder import Folder
from ._workers import Workers

STORED_PICKS = Path(str(files(__package__) / "digits-picks.json"))
_SEED = 1000  # Not one that the rows use by default.


@dataclass(frozen=True)
class StoredPicks:
    command: str
    data: DataRecord
    training: Setup
    tuning: dict[str, Tuning]


def stored_tuning(protocol: Protocol) -> dict[str, Tuning]:
    """The trials that ship with the package, if they were run on this data with this training."""
    stored = from_json(StoredPicks, json.loads(STORED_PICKS.read_bytes()))
    fits = (stored.data, stored.training) == (protocol.data, protocol.training)
    return stored.tuning if fits else {}


def picked(defense: Defense, tuning: dict[str, Tuning]) -> Defense:
    if defense.open_part is None or defense.name not in tuning:
        return defense
    return defense.with_setting(tuning[defense.name].pick)


class Tuner:
    def __init__(self, trainer: Trainer, folder: Folder, workers: Workers) -> None:
        self.trainer, self.folder, self.workers = trainer, folder, workers
        rest, held = trainer.splits()
        if held is None:
            rest, held = rest.hold_out(VALIDATION_SHARE)
        plan = folder.protocol.tuning
        self.images = rest.sample(plan.train_images)
        self.validation = held.sample(plan.validation_images)
        self._start: GCCSClassifier | None = None

    def tune(self, defenses: list[Defense], known: dict[str, Tuning]) -> dict[str, Tuning]:
        """Trials and a pick for each defense. Fine-tuned ones need the baseline's in `known`."""
        grids = {
            row: part.setting.grid for row in defenses if (part := row.open_part) and part.setting
        }
        trials = [(defense, value) for defense, grid in grids.items() for value in grid]
        for defense, value in self.workers.share(track(trials, "Tuning")):
            self._trial(defense, value, known)
        self.workers.barrier()
        tuning = {}
        for defense, grid in grids.items():
            results = [self._trial(defense, value, known) for value in grid]
            best = max(results, key=lambda trial: trial.clean + trial.worst_case)
            tuning[defense.name] = Tuning(best.setting, results)
        return tuning

    def _trial(self, defense: Defense, value: float, known: dict[str, Tuning]) -> Trial:
        candidate = defense.with_setting(value)

        def run() -> Trial:
            start = self._baseline(known) if defense.fine_tuned else None
            model, outcome = self.trainer.fit(candidate, _SEED, start=start, images=self.images)
            clean = worst = 0.0
            if not outcome.diverged and correct(model, self.validation).any():
                report = audit(model, *self.validation.tensors(), eps=self.trainer.setup.eps)
                clean, worst = round(report.clean, 4), round(report.robust, 4)
            note(f"Tuning {candidate.name}: clean {clean:.1%}, worst case {worst:.1%}")
            return Trial(value, clean, worst)

        return self.folder.once(["trial", candidate.name, value], Trial, run)

    def _baseline(self, known: dict[str, Tuning]) -> GCCSClassifier:
        if self._start is None:
            baseline = picked(Defense.parse(BASELINE), known)
            self._start = self.trainer.fit(baseline, _SEED, images=self.images)[0]
        return self._start

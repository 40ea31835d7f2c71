"""Picking each row's one open setting on a validation split."""

import json
from importlib.resources import files
from pathlib import Path

from gccs_plugin import GCCSClassifier

from .._audit import audit
from .._defenses import BASELINE, PARTS, Defense
from .._progress import note, track
from .._results import Json
from .._trainer import VALIDATION_SHARE, Trainer
from .._training import correct
from ._folder import Folder
from ._team import Team

TRAINING_IMAGES, VALIDATION_IMAGES = 10_000, 500
STORED_PICKS = Path(str(files(__package__) / "digits-picks.json"))
_SEED = 1000  # Not one that the rows use by default.


def stored_tuning(protocol: Json) -> Json:
    """The trials that ship with the package, if they were run on this data with this training."""
    stored = json.loads(STORED_PICKS.read_bytes())
    fits = all(stored["protocol"][key] == protocol[key] for key in ("data", "training"))
    return stored["tuning"] if fits else {}


def picked(defense: Defense, tuning: Json) -> Defense:
    if defense.open_part is None or defense.name not in tuning:
        return defense
    return defense.with_setting(tuning[defense.name]["pick"])


class Tuner:
    def __init__(self, trainer: Trainer, folder: Folder, team: Team) -> None:
        self.trainer, self.folder, self.team = trainer, folder, team
        rest, held = trainer.splits()
        if held is None:
            rest, held = rest.hold_out(VALIDATION_SHARE)
        self.images, self.validation = rest.sample(TRAINING_IMAGES), held.sample(VALIDATION_IMAGES)
        self._start: GCCSClassifier | None = None

    def tune(self, defenses: list[Defense], known: Json) -> Json:
        """Trials and a pick for each defense. Fine-tuned ones need the baseline's in `known`."""
        grids = {defense: PARTS[str(defense.open_part)].grid for defense in defenses}
        trials = [(defense, value) for defense, grid in grids.items() for value in grid]
        for defense, value in self.team.share(track(trials, "Tuning")):
            self._trial(defense, value, known)
        self.team.wait()
        tuning = {}
        for defense, grid in grids.items():
            results = [self._trial(defense, value, known) for value in grid]
            best = max(results, key=lambda trial: trial["clean"] + trial["worst_case"])
            tuning[defense.name] = {"pick": best["setting"], "trials": results}
        return tuning

    def _trial(self, defense: Defense, value: float, known: Json) -> Json:
        candidate = defense.with_setting(value)

        def run() -> Json:
            start = self._baseline(known) if defense.fine_tuned else None
            model, outcome = self.trainer.fit(candidate, _SEED, start=start, images=self.images)
            clean = worst = 0.0
            if not outcome.diverged and correct(model, self.validation).any():
                report = audit(model, *self.validation.tensors(), eps=self.trainer.setup.eps)
                clean, worst = round(report.clean, 4), round(report.robust, 4)
            note(f"Tuning {candidate.name}: clean {clean:.1%}, worst case {worst:.1%}")
            return {"setting": value, "clean": clean, "worst_case": worst}

        return self.folder.once(["trial", candidate.name, value], run)

    def _baseline(self, known: Json) -> GCCSClassifier:
        if self._start is None:
            baseline = picked(Defense.parse(BASELINE), known)
            self._start = self.trainer.fit(baseline, _SEED, images=self.images)[0]
        return self._start

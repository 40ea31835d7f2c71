"""Adversarial fine-tuning, and the search for the best interpolation with the original weights."""

import json
from functools import cached_property
from typing import Any

from torch import Tensor

from ..data import ImageFiles, Split, correct
from ..experiment import HardenOptions, Schedule
from ..rendering import note, track
from ..storage import Work, from_json, to_json
from ..training import Replica, RobustScore, TrainingOutcome, train
from ._blending import interpolate
from ._recipes import Recipe
from ._selection import Candidate, Selection
from ._subject import TrainableCopy

COEFFICIENTS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.35, 0.2)
_BISECTIONS = 2  # A whole step between two coefficients can cost several points of robustness.
_ATTACKED_IMAGES = 200


class FineTuning:
    """Trains a copy of the model with a recipe, and keeps the result in the work store."""

    def __init__(
        self, trainable: TrainableCopy, recipe: Recipe, options: HardenOptions, work: Work
    ) -> None:
        self.trainable, self.recipe, self.options = trainable, recipe, options
        key = trainable.identity(), options.norm, recipe.eps, options.seed, recipe.settings
        self.work = work.under(*key)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of the run, as hardening.json records them."""
        return {
            "seed": self.options.seed,
            "training_images": len(self.trainable.train),
            "trained": "adapter" if self.trainable.is_adapter else "network",
            "recipes": {self.recipe.name: self.recipe.settings},
        }

    def try_a_step(self) -> None:
        """Train on one batch, so that a network or a loss that cannot be trained fails at once."""
        schedule = self.recipe.schedule
        images = self.trainable.train.sample(schedule.batch_size)
        if self._fit(images, schedule.but(epochs=1), Replica(), "Trial step").diverged:
            self.trainable.restore(self.trainable.original)

    def run(self) -> TrainingOutcome:
        """Train on every process, unless an earlier run has finished the training."""
        trainable, options, workers = self.trainable, self.options, self.work.workers
        with workers.process_group(trainable.device):
            stored = workers.from_main(lambda: to_json(self.work.record(TrainingOutcome)).encode())
            if outcome := json.loads(stored):
                return from_json(TrainingOutcome, outcome)
            if workers.is_main:
                note(f"Training on {len(trainable.train):,} images: {self.recipe}.")
            replica = Replica(workers, options.workers, options.compile)
            epochs = self.work.under("epochs")
            outcome = self._fit(trainable.train, self.recipe.schedule, replica, "Training", epochs)
        if workers.is_main:
            self.work.write(trainable.weights(), outcome)
            epochs.discard()
        return outcome

    def load(self, coefficient: float) -> None:
        """Give the copy the interpolation with this coefficient."""
        interpolate(self.trainable, self._hardened_weights, coefficient)

    @cached_property
    def _hardened_weights(self) -> dict[str, Tensor]:
        if (weights := self.work.tensors()) is None:
            raise ValueError(f"The trained weights in {self.work.folder} have gone.")
        return weights

    def _fit(
        self,
        images: Split,
        schedule: Schedule,
        replica: Replica,
        label: str,
        work: Work | None = None,
    ) -> TrainingOutcome:
        trainable = self.trainable
        trainable.restore(trainable.original)
        with self.recipe.prepared_loss(trainable, replica) as loss:
            return train(
                trainable.model,
                loss,
                images,
                schedule,
                self.options.seed,
                work=work,
                label=label,
                replica=replica,
                before_step=self.recipe.advance,
            )


class InterpolationSearch:
    """Scores interpolations on the validation images, and logs each. It never sees a test image.

    It must be made while the copy has its original weights, which it scores at once.
    """

    def __init__(self, fine_tuning: FineTuning, limit: float) -> None:
        self.fine_tuning, recipe = fine_tuning, fine_tuning.recipe
        self.model, self.images = fine_tuning.trainable.model, fine_tuning.trainable.validation
        for split in (self.images, fine_tuning.trainable.train):  # Every candidate reads both.
            if isinstance(split.images, ImageFiles):
                split.images.cache(split.positions)
        attacked = self.images.sample(_ATTACKED_IMAGES)
        self.robust_score = RobustScore(attacked, recipe.eps, recipe.norm, balanced=False)
        self.was_right = correct(self.model, self.images)
        original = self._scored("as given", 0, self.was_right)
        self.selection = selection = Selection.within(limit, original, len(self.images))
        note(
            f"On {selection.images:,} validation images, the original model has "
            f"{_scores(original)}. The limit requires {max(0, selection.floor):.1%} clean and "
            f"{max(0, selection.balanced_floor):.1%} balanced accuracy."
        )

    def run(self) -> Selection:
        """Move from the hardened weights towards the original ones, while that can still help."""
        for coefficient in track(COEFFICIENTS, "Scoring interpolations"):
            latest, chosen = self._add(coefficient), self.selection.chosen
            if chosen and self.selection.merit(chosen) > latest.robust:
                break
            if chosen is None and self.selection.keeps_limit(latest):
                break  # The limit is not what stands in the way.
        for _ in track(range(_BISECTIONS), "Refining the coefficient"):
            if (between := self.selection.coefficient_nearer_the_limit()) is not None:
                self._add(between)
        if chosen := self.selection.chosen:
            note(f"Chose {chosen.description}.")
        return self.selection

    def _add(self, coefficient: float) -> Candidate:
        def score() -> Candidate:
            self.fine_tuning.load(coefficient)
            is_right = correct(self.model, self.images)
            return self._scored(self.fine_tuning.recipe.name, coefficient, is_right)

        candidate = self.fine_tuning.work.under("scores", coefficient).once(Candidate, score)
        self.selection = self.selection.updated(candidate)
        if objection := self.selection.objection(candidate):
            verdict = f"Passed over: {objection}"
        elif self.selection.keeps_limit(candidate):
            verdict = "The best so far"
        else:
            verdict = "Over the limit, but within the noise of so few images. The best so far"
        note(f"With {candidate.description}: {_scores(candidate)}. {verdict}.")
        return candidate

    def _scored(self, recipe: str, coefficient: float, is_right: Tensor) -> Candidate:
        return Candidate.scored(
            recipe,
            coefficient,
            self.robust_score(self.model),
            was_right=self.was_right,
            is_right=is_right,
            labels=self.images.labels,
        )


def _scores(candidate: Candidate) -> str:
    clean = f"{candidate.clean:.1%} clean and {candidate.balanced:.1%} balanced accuracy"
    return f"{clean}, and {candidate.robust:.1%} under PGD"

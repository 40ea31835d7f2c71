"""Fine-tuning, and choosing the best weight interpolation within the limit on clean accuracy."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, islice
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from gccs_adapters.memory import BatchSize

from ..data.dataset import Split
from ..data.feed import correct
from ..data.image_files import ImageFiles
from ..measures import Interval, class_weights, paired_difference
from ..options.commands import HardenOptions
from ..options.sections import Schedule
from ..rendering.progress import note, track
from ..storage.records import from_json, to_json
from ..storage.work import Work
from ..training.history import RobustScore
from ..training.loop import TrainingOutcome, even_batches, measure_batch_norm, train
from ..training.step import Replica
from .model import TrainableCopy
from .recipe import Recipe

# Batch norm's statistics are measured on this many images, in batches of this size. More images
# would give less noise, but every interpolation pays for them.
_STATISTICS_IMAGES, _STATISTICS_BATCH = 1000, 64
_SCRIPTED_BATCHES = 64  # At the usual momentum, these leave a thousandth of the old statistics.


def interpolate(trainable: TrainableCopy, hardened: dict[str, Tensor], coefficient: float) -> None:
    """Load the interpolated weights, and measure batch norm's statistics for them."""
    original = trainable.original
    # Unchanged tensors are left alone, since a mask may hold infinities, which would become NaN.
    interpolated = {
        name: original[name].lerp(value, coefficient)
        for name, value in hardened.items()
        if value.is_floating_point() and not value.equal(original[name])
    }
    trainable.restore(original | interpolated)
    if not trainable.is_adapter:
        images = trainable.train.sample(_STATISTICS_IMAGES)
        batch = BatchSize.for_images(images.shape, _STATISTICS_BATCH)
        batch.retry(
            lambda: _measure_statistics(trainable.model, images, batch.size, trainable.device)
        )
    trainable.publish()


@torch.no_grad()
def _measure_statistics(
    model: nn.Module, images: Split, batch_size: int, device: torch.device
) -> None:
    batches = (part.tensors()[0].to(device) for part in even_batches(images, batch_size))
    torch.manual_seed(0)  # Dropout must give the same statistics in every run.
    scripted = (part for part in model.modules() if isinstance(part, torch.jit.ScriptModule))
    if not any(hasattr(part, "running_mean") for part in scripted):
        measure_batch_norm(model, batches)
        return
    model.train()  # A scripted layer's momentum cannot be set, so it is run until it has settled.
    for x in islice(cycle(batches), _SCRIPTED_BATCHES):
        model(x)
    model.eval()


ROUNDING = 1e-9  # Accuracies that differ by less than this count as equal.
# With this many validation images, the limit on clean accuracy applies to the scores as measured.
ENOUGH_IMAGES = 1000
# With fewer, a model that may be within the limit is chosen over one that was measured within it,
# if its robust accuracy is higher by this much. A smaller gain is not worth the risk.
_LARGE_GAIN = 0.05
# The clean and the balanced accuracy each reject a model that is exactly at the limit one time in
# twenty, so together they do so at most one time in ten.
_CONFIDENCE = 0.9


@dataclass(frozen=True)
class Candidate:
    """Holds the validation scores of one model. The fields are the keys in hardening.json.

    Attributes:
        recipe: The name of the recipe that made the hardened weights.
        share: The interpolation coefficient, from 0 for the original weights to 1 for the hardened.
        clean: The clean accuracy.
        robust: The accuracy under a short PGD attack.
        balanced: The mean of the classes' clean accuracies.
        drop_interval: A 90% interval of the accuracy that it loses against the original model.
            Each end is the larger of those for the clean and for the balanced accuracy.
    """

    recipe: str
    share: float
    clean: float
    robust: float
    balanced: float = 0.0
    drop_interval: Interval = (0.0, 0.0)

    @classmethod
    def scored(
        cls,
        recipe: str,
        coefficient: float,
        robust: float,
        *,
        was_right: Tensor,
        is_right: Tensor,
        labels: Tensor,
    ) -> "Candidate":
        """Score a model by the images that it, and the original model, classify correctly."""
        before, after, weights = was_right.numpy(), is_right.numpy(), class_weights(labels)
        clean = paired_difference(before, after, _CONFIDENCE).interval
        balanced = paired_difference(before * weights, after * weights, _CONFIDENCE).interval
        drop = max(clean[0], balanced[0]), max(clean[1], balanced[1])
        accuracies = float(after.mean()), robust, float((after * weights).mean())
        return cls(recipe, coefficient, *accuracies, drop)

    @property
    def description(self) -> str:
        if self.share == 0:
            return "the original weights"
        if self.share == 1:
            return "the hardened weights"
        return f"{100 * self.share:g}% hardened and {100 - 100 * self.share:g}% original weights"


@dataclass(frozen=True)
class Selection:
    """Holds the candidates so far, and the best one. The fields are the keys in hardening.json.

    Attributes:
        images: The number of validation images.
        floor: The clean accuracy that the limit requires.
        balanced_floor: The balanced accuracy that the limit requires.
        chosen: The best candidate, or None if none is better than the original model.
    """

    images: int
    floor: float
    original: Candidate
    balanced_floor: float = 0.0
    candidates: list[Candidate] = field(default_factory=list)
    chosen: Candidate | None = None

    @classmethod
    def within(cls, limit: float, original: Candidate, images: int) -> "Selection":
        """Start a selection in which the clean and balanced accuracies may fall by `limit`."""
        return cls(images, original.clean - limit, original, original.balanced - limit)

    @property
    def limit(self) -> float:
        return self.original.clean - self.floor

    def updated(self, candidate: Candidate) -> "Selection":
        """Add a candidate, and choose again."""
        candidates = [*self.candidates, candidate]
        better = [
            model
            for model in filter(self.is_allowed, candidates)
            if self.merit(model) > self.original.robust + ROUNDING
        ]
        chosen = max(better, key=lambda model: (self.merit(model), model.clean), default=None)
        return replace(self, candidates=candidates, chosen=chosen)

    def drop(self, candidate: Candidate) -> float:
        """Return the larger of the measured losses in clean and in balanced accuracy."""
        original = self.original
        return max(original.clean - candidate.clean, original.balanced - candidate.balanced)

    def keeps_limit(self, candidate: Candidate) -> bool:
        """Say whether the candidate is within the limit, as measured."""
        return self.drop(candidate) <= self.limit + ROUNDING

    def is_uncertain(self, candidate: Candidate) -> bool:
        """Say whether the images are too few to tell on which side of the limit it lies."""
        least, most = candidate.drop_interval
        return self.images < ENOUGH_IMAGES and least <= self.limit < most

    def is_allowed(self, candidate: Candidate) -> bool:
        """Say whether the candidate is within the limit, or may be for all that the images show."""
        return self.keeps_limit(candidate) or self.is_uncertain(candidate)

    def merit(self, candidate: Candidate) -> float:
        """Return the robust accuracy, less a penalty if it was measured over the limit."""
        penalty = 0 if self.keeps_limit(candidate) else _LARGE_GAIN
        return round(candidate.robust - penalty, 9)  # Rounding errors must not break a tie.

    def objection(self, candidate: Candidate) -> str | None:
        """Say why a candidate is not the chosen one, or return None if it is."""
        if candidate == self.chosen:
            return None
        if not self.is_allowed(candidate):
            return "over the limit"
        rival = self.chosen or self.original
        if candidate.robust <= rival.robust:
            return f"no more robust than {rival.description}"
        return f"may be over the limit, for little more robustness than {rival.description}"

    @property
    def ruled_out(self) -> Candidate | None:
        """The most robust candidate, if only the limit keeps it from being chosen."""
        best = max(self.candidates, key=attrgetter("robust", "clean"), default=self.original)
        return best if best.robust > (self.chosen or self.original).robust else None

    def coefficient_nearer_the_limit(self) -> float | None:
        """Return the next coefficient of a bisection, where the limit costs robustness."""
        chosen = self.chosen
        if chosen is None or not self.keeps_limit(chosen):
            return None
        larger = [model for model in self.candidates if model.share > chosen.share]
        nearest = min(larger, key=attrgetter("share"), default=chosen)
        if nearest.robust <= chosen.robust:
            return None
        return round((nearest.share + chosen.share) / 2, 4)


# These weights of the hardened model are tried in turn. Each costs a round of validation.
COEFFICIENTS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.35, 0.2)
_BISECTIONS = 2  # A whole step between two coefficients can cost several points of robustness.
# PGD scores each candidate on this many validation images. More would rank them better, but slowly.
_ATTACKED_IMAGES = 200


class FineTuning:
    """Trains a copy of the model with a recipe, and keeps the result in the work store."""

    def __init__(self, recipe: Recipe, options: HardenOptions, work: Work) -> None:
        self.trainable, self.recipe, self.options = recipe.trainable, recipe, options
        key = self.trainable.identity(), options.norm, recipe.eps, options.seed, recipe.settings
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
        """Load the weight interpolation with this coefficient into the trainable copy."""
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
        self.trainable.restore(self.trainable.original)
        with self.recipe.prepared_loss(replica) as loss:
            return train(
                self.trainable.model,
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

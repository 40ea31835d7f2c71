"""Training with each recipe in turn, and blending it back until it keeps the clean accuracy."""

import json
from typing import Any

from torch import Tensor

from gccs_plugin.threat_models.norms import NORMS

from ..data import Split, correct
from ..experiment import HardenCommand, Schedule
from ..rendering import note
from ..storage import Work
from ..training import History, Replica, RobustScore, TrainingOutcome, accuracy, train
from ._blending import SHARES, blend
from ._recipes import Ingredients, Recipe, recipes_for
from ._selection import Candidate, Selection
from ._subject import Subject

_ATTACKED_IMAGES = 200
_HALVINGS = 2  # Of the step in which the limit lies. A whole one can cost several points.


class RecipeSearch:
    """Every process trains. The main one alone scores, keeps files and decides.

    It never sees a test image.
    """

    def __init__(
        self,
        subject: Subject,
        options: HardenCommand,
        eps: float,
        work: Work,
        ingredients: Ingredients,
    ) -> None:
        self.subject, self.options, self.workers = subject, options, work.workers
        self.ingredients = ingredients
        self.recipes = recipes_for(subject, options, eps, ingredients)
        attacked = subject.validation.sample(_ATTACKED_IMAGES)
        self.attacked = RobustScore(attacked, eps, NORMS[options.norm](), balanced=False)
        recipes = [recipe.settings for recipe in self.recipes]
        self.work = work.under(subject.identity(), options.norm, eps, options.seed, recipes)
        self._tried: list[Recipe] = []

    @property
    def settings(self) -> dict[str, Any]:
        """Of what has run."""
        return {
            "seed": self.options.seed,
            "training_images": len(self.subject.train),
            "trained": "adapter" if self.subject.is_adapter else "network",
            "recipes": {recipe.name: recipe.settings for recipe in self._tried},
        }

    def try_a_step(self) -> None:
        """On one batch, so that a network or a loss that cannot be trained fails at once."""
        recipe = self.recipes[0]
        images = self.subject.train.sample(recipe.schedule.batch_size)
        if self._fit(recipe, images, recipe.schedule.but(epochs=1), Replica(), "Trial").diverged:
            self.subject.restore(self.subject.original)

    def run(self) -> Selection:
        original, limit = self._scored("as given", 0), self.options.max_clean_drop
        selection = Selection.within(limit, original, len(self.subject.validation))
        with self.workers.process_group(self.subject.device):
            for recipe in self.recipes:
                self._tried.append(recipe)
                if not self._from_main(self._outcome(recipe.name) is not None):
                    self._train(recipe)
                if self.workers.is_main:
                    selection = self._with_blends(recipe.name, selection)
                if self._from_main(selection.is_satisfying):
                    break
        return selection

    def adopt(self, recipe: str, share: float) -> None:
        """Give the subject that blend's weights."""
        blend(self.subject, self._trained(recipe), share, self.ingredients.first_lag)

    def history(self, candidate: Candidate | None) -> History:
        """Of its recipe, or else of the first."""
        outcome = self._outcome(candidate.recipe if candidate else self.recipes[0].name)
        return outcome.history if outcome else []

    def _with_blends(self, recipe: str, selection: Selection) -> Selection:
        """From the trained weights towards the given ones, until that only costs robustness."""
        if (outcome := self._outcome(recipe)) is None or outcome.diverged:
            return selection
        for share in SHARES:
            latest = self._candidate(recipe, share)
            selection = selection.updated(latest)
            chosen = selection.chosen
            if chosen and chosen.recipe == recipe and chosen.robust > latest.robust:
                break
        for _ in range(_HALVINGS):
            if (between := selection.share_nearer_the_limit(recipe)) is not None:
                selection = selection.updated(self._candidate(recipe, between))
        return selection

    def _candidate(self, recipe: str, share: float) -> Candidate:
        def scored() -> Candidate:
            self.adopt(recipe, share)
            return self._scored(recipe, share)

        one = self.work.under(recipe, share, self.ingredients.first_lag).once(Candidate, scored)
        note(f"Share {share:g}: validation accuracy {one.clean:.1%}, {one.robust:.1%} under PGD.")
        return one

    def _outcome(self, recipe: str) -> TrainingOutcome | None:
        """None until the recipe has been trained."""
        return self.work.under(recipe).record(TrainingOutcome) if self.workers.is_main else None

    def _trained(self, recipe: str) -> dict[str, Tensor]:
        if (weights := self.work.under(recipe).tensors()) is None:
            raise ValueError(f"The trained weights in {self.work.folder} have gone.")
        return weights

    def _train(self, recipe: Recipe) -> None:
        subject, options = self.subject, self.options
        if self.workers.is_main:
            note(f"Recipe {recipe.name}, on {len(subject.train):,} images: {recipe}.")
        replica = Replica(self.workers, options.workers, options.compile)
        epochs = self.work.under(recipe.name, "epochs")
        outcome = self._fit(recipe, subject.train, recipe.schedule, replica, recipe.name, epochs)
        if not self.workers.is_main:
            return
        if outcome.diverged:
            note(f"The loss or a weight was not finite in epoch {outcome.epoch}.")
        self.work.under(recipe.name).write(subject.weights(), outcome)
        epochs.discard()

    def _fit(
        self,
        recipe: Recipe,
        images: Split,
        schedule: Schedule,
        replica: Replica,
        label: str,
        work: Work | None = None,
    ) -> TrainingOutcome:
        subject = self.subject
        subject.restore(subject.original)
        with recipe.prepared_loss(subject, replica) as loss:
            return train(
                subject.model,
                loss,
                images,
                schedule,
                self.options.seed,
                work=work,
                label=label,
                replica=replica,
                before_step=recipe.advance,
            )

    def _scored(self, recipe: str, share: float) -> Candidate:
        model, images = self.subject.model, self.subject.validation
        right = correct(model, images)
        clean, balanced = (accuracy(right, images.labels, even) for even in (False, True))
        return Candidate(recipe, share, clean, self.attacked(model), balanced)

    def _from_main(self, verdict: bool) -> bool:
        return json.loads(self.workers.from_main(lambda: json.dumps(verdict).encode()))

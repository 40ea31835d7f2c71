"""Training with each recipe in turn, and blending it back until it keeps the clean accuracy."""

import json
from typing import Any

from torch import Tensor

from gccs_plugin.threat_models.norms import NORMS

from ..data import correct
from ..experiment import HardenCommand
from ..rendering import note
from ..storage import Work
from ..training import History, Replica, RobustScore, TrainingOutcome, train
from ._blending import SHARES, blend
from ._recipes import Recipe, recipes_for
from ._selection import ROUNDING, Candidate, Selection
from ._subject import Subject

_ATTACKED_IMAGES = 200


class RecipeSearch:
    """Every process trains. The main one alone scores, keeps files and decides."""

    def __init__(
        self,
        subject: Subject,
        options: HardenCommand,
        eps: float,
        work: Work,
    ) -> None:
        self.subject, self.options, self.workers = subject, options, work.workers
        self.recipes = recipes_for(subject, options, eps)
        attacked = subject.validation.sample(_ATTACKED_IMAGES)
        self.attacked = RobustScore(attacked, eps, NORMS[options.norm](), balanced=False)
        self.settings: dict[str, Any] = {
            "seed": options.seed,
            "training_images": len(subject.train),
            "recipes": {recipe.name: recipe.settings for recipe in self.recipes},
        }
        self.work = work.under(subject.identity(), options.norm, eps, self.settings)
        self._given_right: Tensor | None = None
        self._right: dict[Candidate, Tensor] = {}

    def run(self, given_right: Tensor | None) -> Selection:
        """`given_right` says which test images the model had right as it came.

        The model may know the validation images by heart, so the test images check the limit.
        """
        self._given_right = given_right
        original = self._scored("as given", 0)
        accuracy = original.clean
        if given_right is not None and not self.subject.has_unseen_validation:
            # Hardening erases that memory, which is no loss.
            accuracy = min(accuracy, float(given_right.double().mean()))
        floor = accuracy - self.options.max_clean_drop
        selection = Selection(len(self.subject.validation), floor, original)
        with self.workers.process_group(self.subject.device):
            for recipe in self.recipes:
                if not self._from_main(self._outcome(recipe.name) is not None):
                    self._train(recipe)
                if self.workers.is_main:
                    selection = self._with_blends(recipe.name, selection)
                if self._from_main(selection.is_satisfying):
                    break
        return selection

    def adopt(self, candidate: Candidate) -> Tensor:
        """Give the subject its weights, and return which test images it has right."""
        blend(self.subject, self._trained(candidate.recipe), candidate.share)
        if candidate not in self._right:
            self._right[candidate] = correct(self.subject.model, self.subject.test)
        return self._right[candidate]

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
            selection = selection.updated(candidates=[latest])
            if share == SHARES[-1] or _is_past_the_best(latest, selection):
                selection = self._within_the_limit(selection)
                if _is_past_the_best(latest, selection):
                    break
        return selection

    def _within_the_limit(self, selection: Selection) -> Selection:
        assert self._given_right is not None
        while selection.chosen:
            if selection.chosen not in self._right:
                self.adopt(selection.chosen)
            right = self._right[selection.chosen]
            drop = float((self._given_right.double() - right.double()).mean())
            if drop <= self.options.max_clean_drop + ROUNDING:
                break
            note(f"Share {selection.chosen.share:g} loses {100 * drop:.1f} points on test images.")
            selection = selection.updated(vetoed=[selection.chosen])
        return selection

    def _candidate(self, recipe: str, share: float) -> Candidate:
        def scored() -> Candidate:
            blend(self.subject, self._trained(recipe), share)
            return self._scored(recipe, share)

        one = self.work.under(recipe, share).once(Candidate, scored)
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
        subject.restore(subject.original)
        replica = Replica(self.workers, options.workers, options.compile)
        epochs = self.work.under(recipe.name, "epochs")
        with recipe.prepared_loss(subject, replica) as loss:
            outcome = train(
                subject.model,
                loss,
                subject.train,
                recipe.schedule,
                options.seed,
                work=epochs,
                label=recipe.name,
                replica=replica,
                before_step=recipe.advance,
            )
        if not self.workers.is_main:
            return
        if outcome.diverged:
            note(f"The loss or a weight was not finite in epoch {outcome.epoch}.")
        self.work.under(recipe.name).write(subject.weights(), outcome)
        epochs.discard()

    def _scored(self, recipe: str, share: float) -> Candidate:
        model = self.subject.model
        clean = float(correct(model, self.subject.validation).double().mean())
        return Candidate(recipe, share, clean, self.attacked(model))

    def _from_main(self, verdict: bool) -> bool:
        return json.loads(self.workers.from_main(lambda: json.dumps(verdict).encode()))


def _is_past_the_best(latest: Candidate, selection: Selection) -> bool:
    chosen = selection.chosen
    return chosen is not None and chosen.recipe == latest.recipe and chosen.robust > latest.robust

"""Training with each recipe in turn, and blending it back until it keeps the clean accuracy."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from gccs_plugin import __version__
from gccs_plugin.storage.files import write_atomically
from gccs_plugin.threat_models.norms import NORMS

from ..checksums import pack_json, pack_tensors, unpack_json, unpack_tensors
from ..experiment import HardenCommand
from ..progress import note
from ..results import digest, to_json
from ..training import EpochRecord, History, Replica, RobustScore, correct, train
from ..workers import Workers
from ._blending import SHARES, blend
from ._folder import HardeningFolder
from ._recipes import Recipe, recipes_for
from ._selection import ROUNDING, Candidate, Selection
from ._subject import Subject

_TRAINED = "trained.safetensors"
_ATTACKED_IMAGES = 200


class RecipeSearch:
    """Every process trains. The main one alone scores, keeps files and decides."""

    def __init__(
        self,
        subject: Subject,
        options: HardenCommand,
        eps: float,
        folder: HardeningFolder,
        workers: Workers,
    ) -> None:
        self.subject, self.options, self.workers = subject, options, workers
        self.recipes = recipes_for(subject, options, eps)
        attacked = subject.validation.sample(_ATTACKED_IMAGES)
        self.attacked = RobustScore(attacked, eps, NORMS[options.norm](), balanced=False)
        self.settings: dict[str, Any] = {
            "seed": options.seed,
            "training_images": len(subject.train),
            "recipes": {recipe.name: recipe.settings for recipe in self.recipes},
        }
        self.key = digest([__version__, subject.identity(), options.norm, eps, self.settings])
        self.work = folder.work(f"hardening-{self.key}")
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
        with self.workers.process_group(self.subject.audited.device):
            for recipe in self.recipes:
                if not self._from_main(self._read(recipe.name, "history.json") is not None):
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
        name = candidate.recipe if candidate else self.recipes[0].name
        rows = self._read(name, "history.json") or []
        return [EpochRecord(loss, accuracy) for loss, accuracy, _ in rows]

    def _with_blends(self, recipe: str, selection: Selection) -> Selection:
        """From the trained weights towards the given ones, until that only costs robustness."""
        if not self._file(recipe, _TRAINED).exists():  # It diverged.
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
        if stored := self._read(recipe, f"{share}.json"):
            return Candidate(**stored)
        blend(self.subject, self._trained(recipe), share)
        one = self._scored(recipe, share)
        note(f"Share {share:g}: validation accuracy {one.clean:.1%}, {one.robust:.1%} under PGD.")
        self._write(recipe, f"{share}.json", one)
        return one

    def _trained(self, recipe: str) -> dict[str, Tensor]:
        path = self._file(recipe, _TRAINED)
        if (weights := unpack_tensors(path.read_bytes())) is None:
            raise ValueError(f"{path} is damaged. Delete {self.work}, and run the command again.")
        return weights

    def _train(self, recipe: Recipe) -> None:
        subject, options = self.subject, self.options
        if self.workers.is_main:
            self.work.mkdir(parents=True, exist_ok=True)
            note(f"Recipe {recipe.name}, on {len(subject.train):,} images: {recipe}.")
        subject.restore(subject.original)
        replica = Replica(self.workers, options.workers, options.compile)
        snapshot = self._file(recipe.name, "snapshot.safetensors")
        with recipe.prepared_loss(subject, replica) as loss:
            outcome = train(
                subject.model,
                loss,
                subject.train,
                recipe.schedule,
                options.seed,
                snapshot=snapshot,
                label=recipe.name,
                replica=replica,
                before_step=recipe.advance,
            )
        if not self.workers.is_main:
            return
        if outcome.diverged:
            note(f"The loss or a weight was not finite in epoch {outcome.epoch}.")
        else:
            write_atomically(self._file(recipe.name, _TRAINED), pack_tensors(subject.weights()))
        self._write(recipe.name, "history.json", outcome.history)
        snapshot.unlink(missing_ok=True)

    def _scored(self, recipe: str, share: float) -> Candidate:
        model = self.subject.model
        clean = float(correct(model, self.subject.validation).double().mean())
        return Candidate(recipe, share, clean, self.attacked(model))

    def _from_main(self, verdict: bool) -> bool:
        return json.loads(self.workers.from_main(lambda: json.dumps(verdict).encode()))

    def _file(self, recipe: str, name: str) -> Path:
        return self.work / f"{digest(recipe)}-{name}"

    def _read(self, recipe: str, name: str) -> Any:
        path = self._file(recipe, name)
        return unpack_json(path.read_bytes()) if path.exists() else None

    def _write(self, recipe: str, name: str, record: object) -> None:
        write_atomically(self._file(recipe, name), pack_json(to_json(record)))


def _is_past_the_best(latest: Candidate, selection: Selection) -> bool:
    chosen = selection.chosen
    return chosen is not None and chosen.recipe == latest.recipe and chosen.robust > latest.robust

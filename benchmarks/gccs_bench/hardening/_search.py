"""Training with each recipe in turn, until one keeps the clean accuracy."""

import json
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gccs_plugin import __version__
from gccs_plugin.storage.files import write_atomically
from gccs_plugin.threat_models.norms import NORMS

from ..checksums import pack_json, pack_tensors, unpack_json, unpack_tensors
from ..experiment import HardenCommand
from ..progress import note
from ..results import digest, to_json
from ..training import EpochRecord, History, Replica, RobustScore, correct, train
from ..workers import Workers
from ._folder import HardeningFolder
from ._recipes import Recipe, recipes_for
from ._selection import ROUNDING, Candidate, Selection
from ._subject import Subject

_STOPS = (0.2, 0.4, 0.6, 0.8, 1.0)  # The shares of a run at which it may end.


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
        self.attacked = RobustScore(subject.validation, eps, NORMS[options.norm](), balanced=False)
        self.settings: dict[str, Any] = {
            "seed": options.seed,
            "training_images": len(subject.train),
            "recipes": {recipe.name: recipe.settings for recipe in self.recipes},
        }
        self.key = digest([__version__, subject.identity(), options.norm, eps, self.settings])
        self.work = folder.work(f"hardening-{self.key}")

    def run(self, test_accuracy: float) -> Selection:
        """`test_accuracy` is that of the model as it came.

        The model may know the validation images by heart. No fine-tuned one could match that, and
        what it still remembers hides a loss, so the test images may veto a recipe.
        """
        original = self._scored("as given", 0)
        floor = min(original.clean, test_accuracy) - self.options.max_clean_drop
        candidates: list[Candidate] = []
        vetoed: list[Candidate] = []
        select = partial(
            Selection.among, candidates, original, floor, len(self.subject.validation), vetoed
        )
        with self.workers.process_group(self.subject.audited.device):
            for recipe in self.recipes:
                found = self._candidates(recipe)
                candidates += found
                selection = select()
                while selection.chosen and self._loses_too_much(selection.chosen, test_accuracy):
                    vetoed.append(selection.chosen)
                    selection = select()
                if self._from_main(bool(found) and selection.allows(found[-1])):
                    break  # A gentler recipe would only be less robust.
        return selection

    def weights(self, candidate: Candidate) -> dict[str, Tensor]:
        path = self._file(candidate.recipe, f"{candidate.epoch}.safetensors")
        if (weights := unpack_tensors(path.read_bytes())) is None:
            raise ValueError(f"{path} is damaged. Delete {self.work}, and run the command again.")
        return weights

    def history(self, candidate: Candidate | None) -> History:
        """Of its recipe, or else of the first."""
        name = candidate.recipe if candidate else self.recipes[0].name
        scores = {one.epoch: one.clean for one in self._stored_candidates(name)}
        return [
            EpochRecord(loss, accuracy, scores.get(epoch, math.nan))
            for epoch, (loss, accuracy, _) in enumerate(self._read(name, "history.json") or [], 1)
        ]

    def _loses_too_much(self, candidate: Candidate, test_accuracy: float) -> bool:
        if not self.workers.is_main:
            return False
        self.subject.restore(self.weights(candidate))
        drop = test_accuracy - float(correct(self.subject.model, self.subject.test).double().mean())
        if drop <= self.options.max_clean_drop + ROUNDING:
            return False
        note(f"Recipe {candidate.recipe} loses {100 * drop:.1f} points on the test images.")
        return True

    def _candidates(self, recipe: Recipe) -> list[Candidate]:
        if not self._from_main(self._read(recipe.name, "history.json") is not None):
            self._train(recipe)
        return self._stored_candidates(recipe.name)

    def _train(self, recipe: Recipe) -> None:
        subject, options = self.subject, self.options
        if self.workers.is_main:
            self.work.mkdir(parents=True, exist_ok=True)
            note(f"Recipe {recipe.name}, on {len(subject.train):,} images: {recipe}.")
        subject.restore(subject.original)
        replica = Replica(self.workers, options.workers, options.compile)
        snapshot = self._file(recipe.name, "snapshot.safetensors")
        outcome = train(
            subject.model,
            recipe.prepared_loss(subject, replica),
            subject.train,
            recipe.schedule,
            options.seed,
            snapshot=snapshot,
            label=recipe.name,
            replica=replica,
            before_step=recipe.advance,
            after_epoch=partial(self._keep_if_a_stop, recipe),
        )
        if self.workers.is_main:
            if outcome.diverged:
                note(f"The loss or a weight was not finite in epoch {outcome.epoch}.")
            self._write(recipe.name, "history.json", outcome.history)
            snapshot.unlink(missing_ok=True)

    def _keep_if_a_stop(self, recipe: Recipe, _model: nn.Module, epoch: int) -> None:
        stops = {math.ceil(share * recipe.schedule.epochs) for share in _STOPS}
        if epoch not in stops or not self.workers.is_main:
            return
        one = self._scored(recipe.name, epoch)
        note(f"Epoch {epoch}: validation accuracy {one.clean:.1%}, and {one.robust:.1%} under PGD.")
        content = pack_tensors(self.subject.weights())
        write_atomically(self._file(recipe.name, f"{epoch}.safetensors"), content)
        earlier = [other for other in self._stored_candidates(recipe.name) if other.epoch < epoch]
        self._write(recipe.name, "candidates.json", [*earlier, one])

    def _scored(self, recipe: str, epoch: int) -> Candidate:
        model = self.subject.model
        with torch.random.fork_rng(devices=[]):
            clean = float(correct(model, self.subject.validation).double().mean())
            return Candidate(recipe, epoch, clean, self.attacked(model))

    def _stored_candidates(self, recipe: str) -> list[Candidate]:
        return [Candidate(**one) for one in self._read(recipe, "candidates.json") or []]

    def _from_main(self, verdict: bool) -> bool:
        return json.loads(self.workers.from_main(lambda: json.dumps(verdict).encode()))

    def _file(self, recipe: str, name: str) -> Path:
        return self.work / f"{digest(recipe)}-{name}"

    def _read(self, recipe: str, name: str) -> Any:
        path = self._file(recipe, name)
        return unpack_json(path.read_bytes()) if path.exists() else None

    def _write(self, recipe: str, name: str, record: object) -> None:
        write_atomically(self._file(recipe, name), pack_json(to_json(record)))

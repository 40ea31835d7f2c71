"""Runs one audit: the checks, and then the attacks on each chunk of images."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, abstains, seeded, under_attack
from gccs_plugin._support.checks import check_choice, check_count
from gccs_plugin._support.networks import placement
from gccs_plugin.adversarial.norms import NORMS

from ..data.dataset import Split
from ..measures import WarningRecord
from ..rendering.progress import Meter, note, tick
from ..storage.work import Work
from ..workers import Workers
from .attacks.gradient_free import chances, likeliest
from .attacks.model import ModelUnderAttack
from .attacks.schedule import DEFAULT_EFFORT, EFFORTS
from .cascade import DISTANCES, WORK_OF_DISTANCES, ChunkAttack
from .diagnosis import Examination
from .images import Chunks, chunk_size, for_each_image, target_tensor, targets_of
from .reports import AuditReport, DistanceReport
from .saving import Findings
from .stages import Stages
from .tally import AttackResult, AttackTally, CleanTally
from .warnings import (
    Advice,
    attack_warnings,
    clean_warnings,
    model_warnings,
    roughness_warnings,
    spared_by_stock_pgd,
)

Results = dict[float | str, AttackResult]  # The keys are the budgets and `DISTANCES`.

_UNKNOWN_SCALE = 1e3  # With this as its budget, the gradient check takes its longest step.
_ROUNDING = 1e-4  # Another device, or number of threads, may move the outputs by this fraction.


@dataclass
class Audit:
    """Holds the settings of an audit, and runs it."""

    budgets: list[float]
    norm: str
    batch_size: int | None = None
    seed: int = 0
    effort: str = DEFAULT_EFFORT
    targets: Any = None  # This is one class, or one for each image. It is kept as a tensor.
    surrogate: nn.Module | None = None  # This is a smooth version of the model.
    examples: Mapping[float, Mapping[str, Tensor]] = field(default_factory=dict)
    finds_distances: bool = False  # `run` switches it off for a random model.
    work: Work | None = None  # Its key must cover the model and the model's code.
    tries_stock_pgd: bool = True  # The libraries' usual PGD is run only for a warning.
    advice: Advice = field(default_factory=Advice)

    def __post_init__(self) -> None:
        if self.targets is not None:
            self.targets = target_tensor(self.targets)
        self.measure = NORMS[self.norm]()
        self.budgets = [self.measure.checked(budget) for budget in self.budgets]
        if self.batch_size is not None:
            self.batch_size = check_count("batch_size", self.batch_size)
        self.seed = check_count("seed", self.seed, 0)
        check_choice("effort", self.effort, EFFORTS)
        self.schedule = EFFORTS[self.effort]
        self.remedy = f" {self.advice.on_gradients}" if self.surrogate is None else ""
        self.chunk_size: int | None = None
        self.is_shared = False

    def run(
        self,
        model: nn.Module,
        chunks: Chunks,
        input_check: Callable[[ModelUnderAttack], list[WarningRecord]] | None = None,
    ) -> Findings:
        """Audit `model`, which takes images in [0, 1]. `input_check` gets the first chunk."""
        clean, on_input = CleanTally(), list[WarningRecord]()
        tallies = defaultdict[float | str, AttackTally](AttackTally)
        left_to_attack = 0 if self.is_shared else chunks.count or 0
        with self._started(model, left_to_attack):
            for images, labels in chunks.of_size(self.chunk_size):
                start = len(clean.labels)
                with self._surveyed(images, labels, start) as audited:
                    if input_check and not start:
                        on_input += input_check(audited)
                    self._look_over(audited)
                    results = self._results(audited, start)
                clean.add(audited)
                for key, result in results.items():
                    tallies[key].add(result, audited)
        on_input += clean_warnings(
            clean, self.advice.on_input, seem_unnormalised=chunks.seem_unnormalised
        )
        reports = {key: self._report(key, tally, clean, on_input) for key, tally in tallies.items()}
        return Findings([reports[key] for key in self._keys])

    def share(self, model: nn.Module, images: Split, workers: Workers) -> None:
        """Attack the images in all the processes, and leave the results in the work store.

        Every process calls this. `run` then only collects the results, in the main process. With
        one process, this merely settles the chunks, so that any other number can resume them.
        """
        size = int(workers.from_main(lambda: b"%d" % self._settled_size(images, workers.size)))
        self.chunk_size = size
        if workers.size == 1:
            return

        def attack(start: int) -> None:
            ((x, y),) = Chunks(images[start : start + size].batches(self.batch_size), None)
            with self._surveyed(x, y, start) as audited:
                self._look_over(audited)
                self._results(audited, start, stores=True)

        tasks = [partial(attack, start) for start in range(0, len(images), size)]
        own_share = len(images) / min(workers.size, len(tasks))
        with self._started(model, own_share if workers.is_main else 0):
            for _ in workers.run_each(tasks):
                pass
        self.is_shared = True

    def _settled_size(self, images: Split, processes: int) -> int:
        """Keep the chunks of an interrupted audit, unless they would leave a process idle."""
        count = len(images)
        size = chunk_size(count, math.prod(images.shape), processes)
        if self.work is None:
            return size
        work = self.work.under("chunk size", count)
        if earlier := work.record(int):
            if math.ceil(count / earlier) >= min(processes, math.ceil(count / size)):
                return earlier
            note("The interrupted audit has too few chunks for these processes, so it starts anew.")
        with suppress(OSError):
            work.write(record=size)
        return size

    @property
    def _keys(self) -> list[float | str]:
        return [DISTANCES, *self.budgets] if self.finds_distances else [*self.budgets]

    @property
    def _work_per_image(self) -> int:
        return len(set(self.budgets) - {0}) + (WORK_OF_DISTANCES if self.finds_distances else 0)

    @contextmanager
    def _started(self, model: nn.Module, images: float) -> Iterator[None]:
        """Guard the models for the block, and show a progress bar for this number of images."""
        self.previous_batch_size: int | None = None
        with ExitStack() as stack:
            self.meter = stack.enter_context(Meter("Audit", self._work_per_image * images))
            self.network = stack.enter_context(under_attack(model, self.seed))
            self.network.register_forward_pre_hook(tick)  # Other processes watch for progress.
            surrogate, scales = None, self.budgets or [_UNKNOWN_SCALE]
            if self.surrogate is not None:
                surrogate = stack.enter_context(under_attack(self.surrogate, self.seed))
            self.examination = Examination(self.measure, scales, self.seed, surrogate)
            yield

    @contextmanager
    def _surveyed(self, images: Tensor, labels: Tensor, start: int) -> Iterator[ModelUnderAttack]:
        """Run the model on a chunk's clean images, under a seed that the chunk alone decides."""
        with seeded(self.seed + start, placement(self.network)[0]):
            batch_size = self.previous_batch_size or self.batch_size
            audited = ModelUnderAttack(
                self.network, images, labels, batch_size, self.schedule.draws
            )
            audited.take_shortcuts()
            yield audited
            self.previous_batch_size = audited.batch_size

    def _look_over(self, audited: ModelUnderAttack) -> None:
        """Refuse what cannot be audited, and measure a random model's expected accuracies."""
        if self.previous_batch_size is None:  # The first chunk is enough for these checks.
            self.measure.checked(max(self.budgets, default=0), audited.x[0].numel())
            if self.examination.surrogate:
                _check_surrogate(self.examination.surrogate, audited)
            self.finds_distances &= not audited.is_random
        if not audited.is_random:
            return
        if self.targets is not None or not self.budgets:
            raise ValueError(
                "The model's outputs are random, so an image has no single prediction, and neither "
                "a distance nor a target makes sense. Audit it at a budget, without targets."
            )
        audited.chances = chances(audited, audited.x)
        audited.correct = likeliest(audited.chances, torch.ones_like(audited.correct))

    def _results(self, audited: ModelUnderAttack, start: int, *, stores: bool = False) -> Results:
        """Return a chunk's results from the work store, or else attack the chunk."""
        aimed = audited
        if self.targets is not None:
            aimed = audited.aimed_at(targets_of(audited, self.targets, start))
        work = self._work_for(aimed, start)
        if work and (stored := self._stored(work)):
            if not self.is_shared:
                note("Going on where an interrupted audit stopped.")
            self.meter.advance(self._work_per_image * len(audited.x), is_skipped=True)
            return stored
        stages = Stages(self.seed + start, audited.device, self.meter, len(audited.x), work)
        results = self._attack(audited, aimed, stages)
        if work and stores:
            for key, result in results.items():
                result.store_in(work.under("result", key))
        return results

    def _stored(self, work: Work) -> Results | None:
        found = {key: AttackResult.stored_in(work.under("result", key)) for key in self._keys}
        results = {key: result for key, result in found.items() if result}
        return results if len(results) == len(found) else None

    def _work_for(self, aimed: ModelUnderAttack, start: int) -> Work | None:
        """Return the chunk's place in the work store, which depends on its clean outputs too.

        The outputs reveal a change in anything else that the model reads, such as a config file.
        """
        if self.work is None:
            return None
        settings = [self.norm, self.budgets, self.seed, self.effort, self.finds_distances]
        tensors = aimed.x, aimed.y, aimed.aim.classes, aimed.predictions
        work = self.work.under(settings, self.batch_size, start, list(map(_checksum, tensors)))
        margins = aimed.competitor_margins
        if (stored := work.tensors()) and stored["margins"].shape == margins.shape:
            moved = (margins - stored["margins"]).abs().max()
            if moved <= _ROUNDING * margins.abs().max():
                return work.under(_checksum(stored["margins"]))
        with suppress(OSError):  # A full disk should not cost the audit itself.
            work.write({"margins": margins})
        return work.under(_checksum(margins))

    def _attack(
        self, audited: ModelUnderAttack, aimed: ModelUnderAttack, stages: Stages
    ) -> Results:
        """Run the attacks on one chunk. `aimed` is `audited` with the attacker's targets."""
        examination, results = self.examination, Results()
        attack = ChunkAttack(audited, aimed, self.schedule, examination, self.examples, stages)
        searches = attack.at_budgets(sorted(set(self.budgets)))
        nearest = attack.smallest_perturbations(searches) if self.finds_distances else None
        warnings = list(model_warnings(audited, examination, self.remedy))
        if nearest is not None:
            results[DISTANCES] = AttackResult.of_distances(nearest, warnings)
        for search in searches:
            spared = spared_by_stock_pgd(search) if self.tries_stock_pgd else 0
            rough = roughness_warnings(search, examination.so_far(search.eps), self.remedy)
            results[search.eps] = AttackResult.at_budget(search, [*warnings, *rough], spared)
        return results

    def _report(
        self, key: float | str, tally: AttackTally, clean: CleanTally, on_input: list[WarningRecord]
    ) -> AuditReport | DistanceReport:
        result, count = tally.joined(), len(clean.labels)
        warnings = [*result.counts.warnings, *on_input]
        shared: dict[str, Any] = {
            "norm": self.norm,
            "correct": clean.correct,
            "labels": clean.labels,
            "adversarial": result.adversarial,
            "targets": None if self.targets is None else for_each_image(self.targets, count),
            "predictions": (clean.predictions, result.predictions),
            "shown_images": tally.shown_images,
        }
        if isinstance(key, str):
            return DistanceReport(distances=result.sizes, warnings=warnings, **shared)
        return AuditReport(
            eps=key,
            survived=result.survived,
            by_attack={name: left / count for name, left in result.counts.left_after.items()},
            warnings=[*warnings, *attack_warnings(result, self.remedy)],
            sizes=result.sizes,
            chances=(clean.chances, result.chances) if len(clean.chances) else None,
            images_sha256=clean.identity,
            **shared,
        )


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.cpu().contiguous().numpy().data)


def _check_surrogate(surrogate: Guarded, audited: ModelUnderAttack) -> None:
    probe = ModelUnderAttack(surrogate, audited.x[:2], torch.zeros_like(audited.y[:2]), 2)
    classes = audited.num_classes - (1 if abstains(audited.network) else 0)
    if (probe.num_classes, probe.device) != (classes, audited.device):
        raise ValueError(
            f"The surrogate has {probe.num_classes} classes and is on {probe.device}; the model "
            f"has {classes} and is on {audited.device}."
        )
    if probe.gradient_failure:
        raise ValueError(f"The surrogate cannot be differentiated ({probe.gradient_failure}).")

"""The model under audit, what it does on the clean images, and how many it can take at once."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor, nn

from gccs_adapters.checks import check_finite, checked_images, checked_labels
from gccs_adapters.guard import Guarded, seeded
from gccs_plugin.threat_models.margins import competing_outputs
from gccs_plugin.torch_guards.devices import is_out_of_memory, rows_of, sent
from gccs_plugin.torch_guards.gradients import gradient_failure
from gccs_plugin.torch_guards.modules import placement

from .aim import Aim
from .batch_sizes import SMALL_BATCH, activation_bytes, free_batch, largest_batch, usual_batch
from .schedule import MOST_COMPETITORS
from .shortcuts import Shortcuts, is_worth_shortcuts

T = TypeVar("T")

JITTER = 1e-3  # Of the outputs' size. Rounding moves them less.
_SUM_TOLERANCE = 1e-3


class ModelUnderAttack:
    """Images stay where the caller has them; everything small is on the CPU."""

    def __init__(
        self, network: Guarded, x: Tensor, y: Tensor, batch_size: int | None, draws: int = 1
    ) -> None:
        """If the model is random, its scores are the mean of `draws`."""
        self.network, self.device = network, placement(network)[0]
        self.x, self.shortcuts = checked_images(x), Shortcuts()
        self.batch_size = batch_size or usual_batch(self.device)
        may_be_cut = batch_size is None or self.device.type == "cpu"
        if may_be_cut and min(self.batch_size, len(self.x)) > SMALL_BATCH:
            self.batch_size = min(self.batch_size, largest_batch(self.device, self.bytes_per_image))
        first = sent(self.x[: self.batch_size], self.device)
        self.gives_probabilities, self.draws = False, 1
        z = self.scores(first)
        self.num_classes = z.shape[1]
        self.y = checked_labels(y, len(self.x), self.num_classes).cpu()
        # A smaller batch, so that dependence on the batch shows as well as randomness.
        again = self.scores(first[: max(2, min(len(first), self.batch_size) // 2)])
        self.jitter = _moved(z[: len(again)], again, z)
        if self.jitter > JITTER:
            self.scores(first[:1])  # If it cannot do without a batch, it fails now and not later.
        self.is_random = (
            self.jitter > JITTER and _moved(again, self.scores(first[: len(again)]), z) > JITTER
        )
        self.gives_probabilities = bool(
            (z >= 0).all() and ((z.sum(dim=1) - 1).abs() < _SUM_TOLERANCE).all()
        )
        self.draws = draws if self.is_random else 1
        self.gradient_failure = gradient_failure(network, first[: min(2, self.batch_size)])

        batches = [self._survey(rows) for rows in self.batches()]
        self.predictions, self.top_gap, self.competitors, self.competitor_margins = (
            torch.cat(parts) for parts in zip(*batches, strict=True)
        )
        self.correct = self.predictions == self.y
        self.margin, self.aim = self.competitor_margins[:, 0], Aim(self.y)

    @cached_property
    def bytes_per_image(self) -> int:
        with seeded(0, self.device):
            return activation_bytes(self.network, sent(self.x[:2], self.device))

    @property
    def free_batch(self) -> int:
        """So many images cost hardly more than one."""
        return min(self.batch_size, free_batch(self.device, self.bytes_per_image))

    def take_shortcuts(self) -> None:
        """From now on, the search calls the model in the fastest way that it allows."""
        if is_worth_shortcuts(self.network, self.bytes_per_image) and not self.gradient_failure:
            with seeded(0, self.device):
                images = sent(self.x[: min(2, self.batch_size)], self.device)
                noise = self.jitter if self.is_random else 0
                self.shortcuts = Shortcuts.allowed(self.plain_logits, images, noise)

    @property
    def is_exempt(self) -> Tensor:
        """An image cannot fall to its own class."""
        return (self.aim.classes == self.y) & self.aim.is_targeted

    @property
    def is_open(self) -> Tensor:
        """Whether each image is there to be attacked."""
        if not self.aim.is_targeted:
            return self.correct
        return ~self.aim.is_met(self.predictions) & ~self.is_exempt

    def aimed_at(self, targets: Tensor) -> "ModelUnderAttack":
        aimed = copy.copy(self)
        aimed.aim = aim = Aim(targets, is_targeted=True)
        gaps = [aim[rows].margins(self.scores(self.images(rows))) for rows in self.batches()]
        aimed.margin = torch.cat(gaps)
        aimed.competitors, aimed.competitor_margins = targets[:, None], aimed.margin[:, None]
        return aimed

    def with_network(self, network: nn.Module) -> "ModelUnderAttack":
        other = ModelUnderAttack(Guarded(network), self.x, self.y, self.batch_size)
        other.take_shortcuts()
        return other.aimed_at(self.aim.classes) if self.aim.is_targeted else other

    def batches(self) -> tuple[Tensor, ...]:
        return torch.arange(len(self.x)).split(self.batch_size)

    def images(self, rows: Tensor) -> Tensor:
        return sent(rows_of(self.x, rows), self.device)

    def on_device(self, images: Tensor, rows: Tensor) -> Tensor:
        return sent(rows_of(images, rows), self.device)

    def plain_logits(self, points: Tensor) -> Tensor:
        """Of one batch, and unchecked."""
        z = self.network(points)
        if self.gives_probabilities:
            return z.clamp_min(torch.finfo(z.dtype).tiny).log()
        return z

    def logits(self, points: Tensor) -> Tensor:
        return self.plain_logits(self.shortcuts.laid_out(points))

    def rough_logits(self, points: Tensor) -> Tensor:
        """Good enough for a gradient, but not to judge an example."""
        return self.shortcuts.roughly(self.plain_logits, points)

    @torch.no_grad()
    def predict(self, points: Tensor) -> Tensor:
        """The final word on an example, from the call that a user would make."""
        plain = copy.copy(self)
        plain.shortcuts = Shortcuts()
        return plain.scores(points).argmax(dim=1)

    @torch.no_grad()
    def scores(self, points: Tensor, draws: int | None = None) -> Tensor:
        """Of any number of points, on the host."""

        def mean(rows: slice) -> Tensor:
            first, *others = (self.logits(points[rows]) for _ in range(draws or self.draws))
            return sum(others, first) / (1 + len(others)) if others else first

        return checked(torch.cat(self.in_batches(mean, len(points))))

    def in_batches(self, work: Callable[[slice], T], count: int) -> list[T]:
        results, done = [], 0

        def next_batch() -> T:
            return work(slice(done, done + self.batch_size))

        while done < count:
            results.append(self.within_memory(next_batch))
            done += self.batch_size
        return results

    def within_memory(self, work: Callable[[], T]) -> T:
        """Halve `batch_size`, which `work` must read, until the device has room."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if self.batch_size == 1 or not is_out_of_memory(error):
                    raise
            self.batch_size //= 2

    def same_draw(self, seed: int) -> AbstractContextManager[None]:
        return seeded(seed, self.device) if self.is_random else nullcontext()

    def _survey(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        z = self.scores(self.images(rows))
        top = z.topk(2).values
        return z.argmax(dim=1), top[:, 0] - top[:, 1], *nearest_classes(z, self.y[rows])


def nearest_classes(z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each image's competing classes, best first, and their margins."""
    nearest = competing_outputs(z, labels).topk(min(z.shape[1] - 1, MOST_COMPETITORS))
    return nearest.indices, nearest.values - z.gather(1, labels[:, None])


def checked(z: Tensor) -> Tensor:
    """Outputs, brought to the host."""
    z = z.cpu()
    check_finite(z, "an image within the budget")
    return z


def _moved(first: Tensor, second: Tensor, scale: Tensor) -> float:
    return float((first - second).abs().max() / scale.abs().max().clamp_min(1e-30))

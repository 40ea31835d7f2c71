"""The model under audit, with its clean images and its outputs for them."""

import copy
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from gccs_adapters.checks import check_finite, checked_images, checked_labels
from gccs_adapters.guard import Guarded, seeded
from gccs_plugin.threat_models.margins import competing_outputs
from gccs_plugin.torch_guards.devices import rows_of, sent
from gccs_plugin.torch_guards.gradients import gradient_failure
from gccs_plugin.torch_guards.memory import BatchSize
from gccs_plugin.torch_guards.modules import placement

from .aim import Aim
from .batch_sizes import SMALL_BATCH, activation_bytes, free_batch, largest_batch, usual_batch
from .schedule import MOST_COMPETITORS
from .shortcuts import NO_SHORTCUTS, Shortcuts, has_convolutions, shortcuts_to_try
from .unusual_use import may_fail

# Rounding moves outputs by less than this share of their size, so a larger move is randomness or
# dependence on the batch.
JITTER = 1e-3
# Non-negative outputs whose sum is this near to 1 are taken for probabilities.
_SUM_TOLERANCE = 1e-3
# With fewer bytes of activations for an image, converting costs more than a shortcut saves.
_LEAST_BYTES_FOR_SHORTCUTS = 50_000
# A shortcut may move a logit by this share of the logits' spread. More would mislead the gradient.
_MOST_SHORTCUT_ERROR = 0.05
# Attacks step this many batches together, so that the images left still fill one as others are
# misclassified. More would only take memory.
_POOLED_BATCHES = 4


class ModelUnderAttack:
    """A model and one chunk of images. Every attack calls the model through `logits`.

    The images stay on the device where the caller has them, and all small tensors are on the CPU.
    If the model is random, its scores are the mean of `draws` calls.
    """

    def __init__(
        self, network: Guarded, x: Tensor, y: Tensor, batch_size: int | None, draws: int = 1
    ) -> None:
        self.network, self.device = network, placement(network)[0]
        self.x, self.shortcuts = checked_images(x), NO_SHORTCUTS
        self.batch = BatchSize(batch_size or usual_batch(self.device))
        may_be_cut = batch_size is None or self.device.type == "cpu"
        if may_be_cut and min(self.batch_size, len(self.x)) > SMALL_BATCH:
            self.batch.size = min(self.batch_size, largest_batch(self.device, self.bytes_per_image))
        first = sent(self.x[: self.batch_size], self.device)
        self.gives_probabilities, self.draws = False, 1
        z = self.scores(first)
        self.num_classes = z.shape[1]
        self.y = checked_labels(y, len(self.x), self.num_classes).cpu()
        # The second batch is smaller, so that dependence on the batch shows as well as randomness.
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
        self.gradient_failure = self.batch.retry(lambda: gradient_failure(network, self._sample()))

        batches = [self._survey(rows) for rows in self.batches()]
        self.predictions, self.top_gap, self.competitors, self.competitor_margins = (
            torch.cat(parts) for parts in zip(*batches, strict=True)
        )
        self.correct = self.predictions == self.y
        self.margin, self.aim = self.competitor_margins[:, 0], Aim(self.y)

    def logits(self, points: Tensor, shortcuts: Shortcuts = NO_SHORTCUTS) -> Tensor:
        """Run the model once on one batch, and return its logits without checking them."""
        with shortcuts.precision(points.device):
            z = self.network(shortcuts.laid_out(points))
        if self.gives_probabilities:
            return z.clamp_min(torch.finfo(z.dtype).tiny).log()
        return z

    @torch.no_grad()
    def scores(
        self, points: Tensor, draws: int | None = None, shortcuts: Shortcuts | None = None
    ) -> Tensor:
        """Return the checked fp32 logits of any number of points, on the CPU."""
        shortcuts = shortcuts or self.shortcuts.exact

        def mean(rows: slice) -> Tensor:
            calls = range(draws or self.draws)
            first, *others = (self.logits(points[rows], shortcuts) for _ in calls)
            return sum(others, first) / len(calls) if others else first

        return checked(torch.cat(self.batch.map(mean, len(points))))

    def predict(self, points: Tensor) -> Tensor:
        """Return the classes that the user's own call would give, which settle any example."""
        return self.scores(points, shortcuts=NO_SHORTCUTS).argmax(dim=1)

    def take_shortcuts(self) -> None:
        """Call the model from now on in the fastest way that gives about the same outputs."""
        is_large = self.bytes_per_image >= _LEAST_BYTES_FOR_SHORTCUTS
        if is_large and has_convolutions(self.network) and not self.gradient_failure:
            with seeded(0, self.device):
                self.shortcuts = self.batch.retry(self._fastest_shortcuts)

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

    @property
    def is_exempt(self) -> Tensor:
        """Whether each image's target is its own class, which is no error."""
        return (self.aim.classes == self.y) & self.aim.is_targeted

    @property
    def is_open(self) -> Tensor:
        """Whether each image needs an attack, since the clean image does not yet meet the aim."""
        if not self.aim.is_targeted:
            return self.correct
        return ~self.aim.is_met(self.predictions) & ~self.is_exempt

    @cached_property
    def bytes_per_image(self) -> int:
        with seeded(0, self.device):
            return activation_bytes(self.network, sent(self.x[:2], self.device))

    @property
    def batch_size(self) -> int:
        return self.batch.size

    @property
    def free_batch(self) -> int:
        """The number of images that cost hardly more in one call than a single image does."""
        return min(self.batch_size, free_batch(self.device, self.bytes_per_image))

    @property
    def pool_size(self) -> int:
        return _POOLED_BATCHES * self.batch_size

    def batches(self) -> tuple[Tensor, ...]:
        return torch.arange(len(self.x)).split(self.batch_size)

    def pools(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Split `rows` into the groups that an attack steps together."""
        return rows.split(self.pool_size) if len(rows) else ()

    def images(self, rows: Tensor) -> Tensor:
        return self.on_device(self.x, rows)

    def on_device(self, images: Tensor, rows: Tensor) -> Tensor:
        return sent(rows_of(images, rows), self.device)

    def same_draw(self, seed: int) -> AbstractContextManager[None]:
        return seeded(seed, self.device) if self.is_random else nullcontext()

    def _sample(self) -> Tensor:
        return sent(self.x[: min(2, self.batch_size)], self.device)

    def _survey(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        z = self.scores(self.images(rows))
        top = z.topk(2).values
        return z.argmax(dim=1), top[:, 0] - top[:, 1], *nearest_classes(z, self.y[rows])

    def _fastest_shortcuts(self) -> Shortcuts:
        images = self._sample()
        with torch.no_grad():
            z = self.logits(images)
        allowance = _MOST_SHORTCUT_ERROR * (z.amax(dim=1) - z.amin(dim=1)).mean()
        if self.is_random:
            allowance += 4 * self.jitter * z.abs().max()
        for trial in shortcuts_to_try(self.device, is_random=self.is_random):
            with may_fail():
                fast = self.logits(points := images.clone().requires_grad_(), trial)
                (gradient,) = torch.autograd.grad(fast[:, -1].sum(), points)
                error = float((fast.detach() - z).abs().max())
                if gradient.isfinite().all() and error <= allowance:
                    return replace(trial, bf16_error=error) if trial.bf16 else trial
        return NO_SHORTCUTS


def nearest_classes(z: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each image's wrong classes, highest logit first, and their margins."""
    nearest = competing_outputs(z, labels).topk(min(z.shape[1] - 1, MOST_COMPETITORS))
    return nearest.indices, nearest.values - z.gather(1, labels[:, None])


def checked(z: Tensor) -> Tensor:
    """Bring outputs to the CPU, and refuse any that are not finite."""
    z = z.cpu()
    check_finite(z, "an image within the budget")
    return z


def _moved(first: Tensor, second: Tensor, scale: Tensor) -> float:
    return float((first - second).abs().max() / scale.abs().max().clamp_min(1e-30))

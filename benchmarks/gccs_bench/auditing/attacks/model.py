"""The model under attack: its images, the attacker's goal, and the fastest safe way to call it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from gccs_adapters.checks import check_finite, checked_images, checked_labels
from gccs_adapters.gradients import gradient_failure
from gccs_adapters.guard import Guarded, seeded
from gccs_adapters.memory import BatchSize, is_out_of_memory
from gccs_plugin._support.devices import rows_of, to_device
from gccs_plugin._support.networks import placement
from gccs_plugin.adversarial.ascent import competing_outputs, margins

from ...devices import has_native_bf16
from .schedule import MOST_COMPETITORS


@dataclass(frozen=True)
class Aim:
    """Holds the attacker's goal: any class but `classes`, or that class in a targeted attack.

    Attributes:
        competitors: The wrong class that an untargeted run moves towards. Without it, the run
            follows whichever wrong class has the highest logit.
        dual_weights: In a targeted attack, the weight of each other class in the margin. Without
            them, only the highest counts.
        softness: Above zero, a log-sum-exp at this temperature replaces the highest wrong logit.
            At 1, the margin's gradient has the direction of cross-entropy's, and never underflows.
    """

    classes: Tensor
    is_targeted: bool = False
    competitors: Tensor | None = None
    dual_weights: Tensor | None = None
    softness: float = 0.0

    def __getitem__(self, rows: Tensor | slice) -> "Aim":
        return self._with_each(lambda tensor: tensor[rows])

    def on(self, device: torch.device) -> "Aim":
        return self._with_each(lambda tensor: to_device(tensor, device))

    def towards(self, competitors: Tensor | None) -> "Aim":
        """Return the aim with a wrong class for each run. A targeted aim keeps its targets."""
        return self if self.is_targeted else replace(self, competitors=competitors)

    def margins(self, z: Tensor) -> Tensor:
        """Return one value for each image, which is above zero where the attack has succeeded."""
        if self.dual_weights is not None:
            return z.gather(1, self.classes[:, None])[:, 0] - (self.dual_weights * z).sum(dim=1)
        if self.is_targeted:
            return -margins(z, self.classes, softness=self.softness)
        return margins(z, self.classes, self.competitors, softness=self.softness)

    def is_met(self, predictions: Tensor) -> Tensor:
        return predictions == self.classes if self.is_targeted else predictions != self.classes

    def _with_each(self, change: Callable[[Tensor], Tensor]) -> "Aim":
        competitors, weights = (
            None if tensor is None else change(tensor)
            for tensor in (self.competitors, self.dual_weights)
        )
        classes = change(self.classes)
        return replace(self, classes=classes, competitors=competitors, dual_weights=weights)


# A batch of up to this many images is taken to fit, without a look at its activations.
SMALL_BATCH = 12
# A batch's activations may take these bytes. A process that asks a CPU for too much is usually
# killed, with no error to recover from. An accelerator says so, and the batch is then halved.
_CPU_BYTES, _ACCELERATOR_BYTES = 2**30, 2**33
# Up to these shares of those bytes, a call costs mainly its overhead, so more images are free.
_CPU_FREE_SHARE, _ACCELERATOR_FREE_SHARE = 1 / 1024, 1 / 16
# Where a model's activations cannot be seen, they are taken to be this many times its input.
_LEAST_PER_VALUE = 40


def usual_batch(device: torch.device) -> int:
    return 128 if device.type == "cpu" else 2048


def largest_batch(device: torch.device, bytes_per_image: int) -> int:
    return max(2, (_CPU_BYTES if device.type == "cpu" else _ACCELERATOR_BYTES) // bytes_per_image)


def free_batch(device: torch.device, bytes_per_image: int) -> int:
    """Return how many images cost hardly more in one call than a single image does."""
    share = _CPU_FREE_SHARE if device.type == "cpu" else _ACCELERATOR_FREE_SHARE
    return min(round(share * largest_batch(device, bytes_per_image)), usual_batch(device) // 4)


def activation_bytes(network: nn.Module, images: Tensor) -> int:
    """Return the bytes of activations that one image keeps for the backward pass."""
    kept: dict[int, int] = {}

    def keep(tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            kept[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    # The model's faults are reported where it first runs plainly.
    with suppress(Exception), torch.autograd.graph.saved_tensors_hooks(keep, lambda same: same):
        network(images.clone().requires_grad_())
    return sum(kept.values()) // len(images) or _LEAST_PER_VALUE * images[0].nbytes


Network = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Shortcuts:
    """Holds the layout and precision that speed up a model's calls. The default changes neither."""

    channels_last: bool = False
    bf16: bool = False
    bf16_error: float = 0.0  # This is the largest change that bf16 made to a logit in a trial.

    @property
    def exact(self) -> "Shortcuts":
        return Shortcuts(self.channels_last)

    def laid_out(self, points: Tensor) -> Tensor:
        # A GPU's kernels gain from channels last only at a lower precision.
        if self.channels_last and (points.is_cpu or self.bf16):
            return points.to(memory_format=torch.channels_last)
        return points


NO_SHORTCUTS = Shortcuts()


def shortcuts_to_try(device: torch.device, *, is_random: bool) -> list[Shortcuts]:
    """Return the shortcuts that could pay on this device, fastest first."""
    precisions = (True, False) if has_native_bf16(device) else (False,)
    # A CPU draws noise for channels-last activations several times more slowly.
    layouts = (False,) if is_random and device.type == "cpu" else (True, False)
    return [Shortcuts(last, bf16) for bf16 in precisions for last in layouts if last or bf16]


def has_convolutions(network: nn.Module) -> bool:
    return any(weight.ndim == 4 for weight in network.parameters())


@contextmanager
def may_fail() -> Iterator[None]:
    """End the block quietly on any error but a lack of memory, which a smaller batch can cure."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise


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
    """Holds a model and one chunk of images. Every attack calls the model through `logits`.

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
        first = to_device(self.x[: self.batch_size], self.device)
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
        self.chances = torch.zeros(0)  # For a random model, the audit measures each image's.
        self.margin, self.aim = self.competitor_margins[:, 0], Aim(self.y)

    def logits(self, points: Tensor, shortcuts: Shortcuts = NO_SHORTCUTS) -> Tensor:
        """Run the model once on one batch, and return its logits without checking them."""
        kind = points.device.type
        with torch.autocast(kind, torch.bfloat16) if shortcuts.bf16 else nullcontext():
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
        """Return the classes from a call with no shortcuts, exactly as the user would get them."""
        return self.scores(points, shortcuts=NO_SHORTCUTS).argmax(dim=1)

    def take_shortcuts(self) -> None:
        """Call the model from now on in the fastest way that gives about the same outputs."""
        is_large = self.bytes_per_image >= _LEAST_BYTES_FOR_SHORTCUTS
        if is_large and has_convolutions(self.network) and not self.gradient_failure:
            with seeded(0, self.device):
                self.shortcuts = self.batch.retry(self._fastest_shortcuts)

    def aimed_at(self, targets: Tensor) -> "ModelUnderAttack":
        """Return a copy for a targeted attack, whose margins are those of the targets."""
        aimed = copy.copy(self)
        aimed.aim = aim = Aim(targets, is_targeted=True)
        gaps = [aim[rows].margins(self.scores(self.images(rows))) for rows in self.batches()]
        aimed.margin = torch.cat(gaps)
        aimed.competitors, aimed.competitor_margins = targets[:, None], aimed.margin[:, None]
        return aimed

    def with_network(self, network: nn.Module) -> "ModelUnderAttack":
        """Return the same images and aim with another network in place of this one."""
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
            return activation_bytes(self.network, to_device(self.x[:2], self.device))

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
        return to_device(rows_of(images, rows), self.device)

    def same_draw(self, seed: int) -> AbstractContextManager[None]:
        """Return a context in which a random model makes the draws that `seed` fixes."""
        return seeded(seed, self.device) if self.is_random else nullcontext()

    def _sample(self) -> Tensor:
        return to_device(self.x[: min(2, self.batch_size)], self.device)

    def _survey(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the clean predictions, top logits' leads, nearest wrong classes and margins."""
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

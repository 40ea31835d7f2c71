"""The one training loop, with its weight averaging and the state from which it resumes."""

import copy
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from gccs_plugin._support.devices import call_exactly, to_device
from gccs_plugin._support.gradients import call_without_checkpoints, has_reentrant_checkpoint
from gccs_plugin._support.networks import load_weights, placement

from ..data.dataset import Split
from ..data.feed import Feed
from ..defenses.parts import Loss
from ..options.sections import Schedule
from ..rendering.progress import Meter
from ..storage.work import Work
from .augmentation import augment
from .defaults import rate_factor
from .history import EpochRecord
from .optimizers import build_optimizers, set_rate
from .step import GraphedUpdate, Replica, Update


@torch.no_grad()
def fastest_layout(model: nn.Module, x: Tensor) -> torch.memory_format:
    """Return the channels-last layout, unless the network fails on it, as `view` can."""
    layout = torch.channels_last
    scratch = copy.deepcopy(model).to(memory_format=layout).eval()
    try:
        scratch(x.to(placement(model)[0], memory_format=layout))
    except RuntimeError:
        return torch.contiguous_format
    return layout


class _WithoutCheckpoints(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return call_without_checkpoints(self.model, x if x.requires_grad else _tracked(x))


def without_checkpoints(model: nn.Module, images: Tensor) -> nn.Module:
    """Return the model, wrapped only if it uses reentrant checkpoints in its present mode."""
    probe = copy.deepcopy(model)  # A pass in train mode would shift batch norm's statistics.
    with torch.enable_grad():
        found = has_reentrant_checkpoint(probe(_tracked(to_device(images, placement(model)[0]))))
    return _WithoutCheckpoints(model) if found else model


def _tracked(x: Tensor) -> Tensor:
    return x.detach().requires_grad_().clone()


class Average:
    """Averages the weights: uniformly for `span` steps, and then exponentially with that span.

    Unlike torch's AveragedModel it reads no counter from the device, and never includes the
    untrained weights, which in a short run would not fade in time.
    """

    def __init__(self, model: nn.Module, span: float) -> None:
        self.model, self.span = model, span
        state = [*model.named_parameters(), *model.named_buffers()] if span else []
        self._live = {name: value.detach() for name, value in state if value.is_floating_point()}
        self.values = {name: value.clone() for name, value in self._live.items()}

    def update(self, step: int) -> None:
        """Add the present weights to the average. `step` counts from 1."""
        if self.span:
            share = 1 / max(1, min(step, self.span))
            torch._foreach_lerp_(list(self.values.values()), list(self._live.values()), share)

    def apply(self, batches: Iterable[Tensor]) -> None:
        """Give the model the averaged weights, and measure batch norm afresh on `batches`.

        Averaged statistics would not fit these weights. Under strong weight decay the variances
        fall so far that those of the first steps outweigh all others.
        """
        if self.span:
            for name, value in self._live.items():
                value.copy_(self.values[name])
            measure_batch_norm(self.model, batches)

    @contextmanager
    def applied(self, batches: Iterable[Tensor]) -> Iterator[None]:
        """Give the model the averaged weights inside the block, and its own back afterwards."""
        state = self.model.state_dict().values() if self.span else ()
        trained = [(value, value.clone()) for value in state]
        self.apply(batches)
        try:
            yield
        finally:
            for value, before in trained:
                value.copy_(before)


def measure_batch_norm(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Measure batch norm's statistics afresh on `batches`. After an error, it can be run again.

    A layer that measures nothing, as when the model holds it in eval mode, keeps what it had.
    """
    layers = [layer for layer in model.modules() if _counts_batches(layer)]
    earlier = [[value.clone() for value in layer.buffers(recurse=False)] for layer in layers]
    momenta = {layer: vars(layer)["momentum"] for layer in layers if "momentum" in vars(layer)}
    was_training = model.training
    try:
        update_bn(batches, model)
    except BaseException:  # update_bn restores the mode and the momenta only if it succeeds.
        model.train(was_training)
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        raise
    finally:
        for layer, values in zip(layers, earlier, strict=True):
            has_measured = layer.get_buffer("num_batches_tracked") > 0
            for value, old in zip(layer.buffers(recurse=False), values, strict=True):
                value.copy_(value.where(has_measured, old))


def even_batches(images: Split, size: int) -> list[Split]:
    """Cut the images into batches of about this size, each with the two that batch norm needs."""
    count = min(math.ceil(len(images) / size), len(images) // 2)
    return [images[rows] for rows in torch.arange(len(images)).tensor_split(count)]


def _counts_batches(layer: nn.Module) -> bool:
    return "num_batches_tracked" in dict(layer.named_buffers(recurse=False))


# Snapshots that take over this many seconds are spaced out to use this fraction of the run's time.
# A larger fraction would lose less work in a crash, and slow training more.
_SLOW_WRITE, _WRITING_SHARE = 0.25, 0.03


class State:
    """Holds the weights, their average, the optimisers and the best epoch so far."""

    def __init__(
        self, model: nn.Module, schedule: Schedule, average_span: float, *, capturable: bool
    ) -> None:
        self.model, self.average = model, Average(model, average_span)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.optimizers = build_optimizers(self.weights, schedule, capturable=capturable)
        self.best: dict[str, Tensor] = {}
        self.history: list[EpochRecord] = []
        self._next_write = 0.0

    @property
    def best_epoch(self) -> int:
        """The number of the epoch with the best validation score. A tie goes to the later one."""
        return max((record.validation, epoch) for epoch, record in enumerate(self.history, 1))[1]

    def note_score(self, score: float) -> None:
        """Record the latest epoch's validation score, and keep the weights if it is the best."""
        self.history[-1] = self.history[-1]._replace(validation=score)
        if self.best_epoch == len(self.history):
            self.best = {name: value.clone() for name, value in self.model.state_dict().items()}

    def write(self, work: Work, *, is_last: bool) -> None:
        """Save a snapshot, unless a slow one was just saved, which short epochs cannot afford."""
        if (began := time.monotonic()) < self._next_write and not is_last:
            return
        groups = {
            "history": {"all": torch.tensor(self.history, dtype=torch.float64)},
            "model": self.model.state_dict(),
            "best": self.best,
            "average": self.average.values,
        }
        for number, optimizer in enumerate(self.optimizers):
            for key, moments in optimizer.state_dict()["state"].items():
                groups[f"{number}.{key}"] = moments
        tensors = {
            f"{group}/{name}": value
            for group, values in groups.items()
            for name, value in values.items()
        }
        work.write(tensors)
        if (seconds := time.monotonic() - began) > _SLOW_WRITE:
            self._next_write = began + seconds / _WRITING_SHARE

    def restore(self, snapshot: dict[str, Tensor]) -> None:
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in snapshot.items():
            group, name = key.split("/", 1)
            groups[group][name] = value
        load_weights(self.model, groups["model"])
        self.best = groups["best"]
        for name, value in groups["average"].items():
            self.average.values[name].copy_(value)
        self.history = [EpochRecord(*row) for row in groups["history"]["all"].tolist()]
        for number, optimizer in enumerate(self.optimizers):
            moments = {
                index: {name: _laid_out(value, weight) for name, value in stored.items()}
                for index, weight in enumerate(optimizer.param_groups[0]["params"])
                if (stored := groups[f"{number}.{index}"])
            }
            optimizer.load_state_dict({**optimizer.state_dict(), "state": moments})


def _laid_out(moment: Tensor, weight: Tensor) -> Tensor:
    """Copy a moment into its weight's memory layout, which a fused optimiser assumes."""
    return torch.empty_like(weight).copy_(moment) if moment.ndim else moment


# Batch norm is measured afresh on this many batches. More would be less noisy, but slower.
_SAMPLE_BATCHES = 32


@dataclass(frozen=True)
class TrainingOutcome:
    """Holds how a training run ended, and its history."""

    epoch: int  # The epoch whose weights the model now has.
    diverged: bool = False
    history: tuple[EpochRecord, ...] = ()


def train(
    model: nn.Module,
    loss: Loss,
    split: Split,
    schedule: Schedule,
    seed: int,
    *,
    epochs: float | None = None,
    score: Callable[[nn.Module], float] | None = None,
    averaging: float = 0,
    work: Work | None = None,
    label: str = "Training",
    replica: Replica | None = None,
    before_step: Callable[[float], object] | None = None,
    after_epoch: Callable[[nn.Module, int], object] | None = None,
) -> TrainingOutcome:
    """Train in place, and leave the model in eval mode.

    `epochs` replaces the schedule's; with a fraction, the last epoch stops early.
    With `score`, the model ends with the weights of the epoch that scores best. `averaging` is the
    share of the run over which weights are averaged. With `work`, each epoch is saved there,
    and a later call goes on from the last. Of several processes, the main one alone scores and
    saves. `before_step` gets the share of the run that is done, and `after_epoch` the epoch.
    """
    layout = fastest_layout(model, split[:2].tensors()[0])
    model.to(memory_format=layout).train()
    replica = replica or Replica()
    length = epochs or schedule.epochs
    steps = length * schedule.steps_per_epoch(len(split))
    state = State(model, schedule, averaging * steps, capturable=replica.cuda_graphs)
    is_main = replica.workers.is_main
    if work and (snapshot := work.tensors() if replica.is_alone else work.tensors_on_main()):
        state.restore(snapshot)
    epochs = math.ceil(length)
    steps_left = steps - len(state.history) * schedule.steps_per_epoch(len(split))
    with ExitStack() as stack:
        feed = stack.enter_context(Feed(split, placement(model)[0], replica.decoders))
        if length > 1:
            feed.keep_in_memory()
        step = replica.step(without_checkpoints(model, split[:2].tensors()[0]), loss)
        meter = stack.enter_context(Meter(label, max(0, steps_left) if is_main else 0))
        run = _Run(state, step, feed, schedule, length, replica, layout, before_step, meter)
        stack.callback(run.close)
        for epoch in range(len(state.history), epochs):
            # An epoch depends on nothing but the weights, the optimiser and this seed.
            record = run.epoch(epoch, replica.seed_epoch(seed, epoch))
            state.history.append(record)
            if not math.isfinite(record.loss):
                model.eval()
                return TrainingOutcome(epoch + 1, diverged=True, history=tuple(state.history))
            if score:
                # Every process does this, since a synchronised batch norm waits for them all.
                with state.average.applied(run.sample()):
                    if is_main:
                        state.note_score(score(model))
            if after_epoch:
                after_epoch(model, epoch + 1)
            if is_main and work:
                state.write(work, is_last=epoch + 1 == epochs)
        model.eval()
        state.average.apply(run.sample())
    if score is None or not is_main:
        return TrainingOutcome(epochs, history=tuple(state.history))
    load_weights(model, state.best)
    return TrainingOutcome(state.best_epoch, history=tuple(state.history))


@dataclass
class _Run:
    """Takes the steps of one training run."""

    state: State
    step: Update
    feed: Feed
    schedule: Schedule
    length: float  # The run lasts this many epochs.
    replica: Replica
    layout: torch.memory_format
    before_step: Callable[[float], object] | None
    meter: Meter

    def __post_init__(self) -> None:
        use_graphs = self.replica.cuda_graphs
        self.graphs = GraphedUpdate(self._update, self.feed.device) if use_graphs else None

    def close(self) -> None:
        """Free the gradients, and the CUDA graphs, which refer back to this object."""
        self.graphs = None
        self.state.model.zero_grad()

    def epoch(self, epoch: int, generator: torch.Generator) -> EpochRecord:
        """Train for one epoch. The record's loss is NaN if a weight is not finite.

        The host waits for the device only once, to make that record.
        """
        schedule, replica, images = self.schedule, self.replica, len(self.feed.split)
        count = schedule.steps_per_epoch(images)
        progress = [(epoch + (step + 0.5) / count) / self.length for step in range(count)]
        progress = [done for done in progress if done < 1]
        batches = torch.randperm(images, generator=generator).tensor_split(count)[: len(progress)]
        parts = [rows[replica.part(len(rows))] for rows in batches]
        loaded = self.feed.batches(parts, draw=generator.initial_seed())
        sizes = map(len, batches)
        # Dropout and attacks draw from `generator` on a CPU but not on a GPU. With a copy, the
        # augmentation is the same on both.
        augmenting = generator.clone_state()
        losses, right = torch.zeros(2, device=self.feed.device)
        for step, (size, done, (x, y)) in enumerate(zip(sizes, progress, loaded, strict=True), 1):
            if self.before_step:
                self.before_step(done)
            x = augment(x, schedule.augmentation, augmenting, size, replica.part(size))
            replica.weight = len(x) * replica.workers.size / size
            rate = schedule.learning_rate * rate_factor(done, schedule.rate_schedule)
            set_rate(self.state.optimizers, rate)
            loss, batch_right = (self.graphs or self._update)(x.to(memory_format=self.layout), y)
            losses, right = losses + loss, right + batch_right
            self.state.average.update(epoch * count + step)
            self.meter.advance(1)
        # In bf16, a CPU's kernel can put NaN in weights that only ever meet padding.
        largest = [
            weight.detach().abs().max()
            for weight in self.state.model.parameters()
            if weight.numel()
        ]
        losses = losses.where(torch.stack(largest).isfinite().all(), torch.nan)
        total_loss, total_right = replica.summed(torch.stack([losses, right]))
        return EpochRecord(
            total_loss / max(1, len(batches) * replica.workers.size),
            total_right / max(1, sum(map(len, batches))),
        )

    def sample(self) -> Iterator[Tensor]:
        """Yield a few batches like those of training, and always the same ones."""
        schedule, images = self.schedule, len(self.feed.split)
        generator, count = torch.Generator().manual_seed(0), schedule.steps_per_epoch(images)
        batches = torch.randperm(images, generator=generator).tensor_split(count)
        for x, _ in self.feed.batches(batches[:_SAMPLE_BATCHES]):
            yield augment(x, schedule.augmentation, generator).to(memory_format=self.layout)

    def _update(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        if self.schedule.precision == "fp32":  # By default, cuDNN would convolve in TF32.
            return call_exactly(self._descend, x, y)
        return self._descend(x, y)

    def _descend(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        in_bf16 = self.schedule.precision == "bf16"
        # In torch 2.10, a weight that is first cast under no_grad is cached with no gradient.
        with torch.autocast(x.device.type, torch.bfloat16, in_bf16, cache_enabled=False):
            value, right = self.step(x, y)
        for optimizer in self.state.optimizers:
            optimizer.zero_grad()
        value.backward(inputs=self.state.weights)
        for optimizer in self.state.optimizers:
            optimizer.step()
        return value.detach(), right

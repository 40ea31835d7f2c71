"""One training loop for every defense."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.kernels import call_exactly
from gccs_plugin.torch_guards.modules import placement
from gccs_plugin.torch_guards.weights import load_weights

from ..data import Feed, Split
from ..defenses import Loss
from ..experiment import Schedule
from ..rendering import Meter
from ..storage import Work
from ._augmentation import augment
from ._defaults import rate_factor
from ._graphs import GraphedUpdate, Update
from ._history import EpochRecord
from ._optimizers import set_rate
from ._preparing import fastest_layout, without_checkpoints
from ._replica import Replica
from ._state import State

_SAMPLE_BATCHES = 32


@dataclass(frozen=True)
class TrainingOutcome:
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
    steps_left = steps - state.epochs_done * schedule.steps_per_epoch(len(split))
    with ExitStack() as stack:
        feed = stack.enter_context(Feed(split, placement(model)[0], replica.decoders))
        if length > 1:
            feed.keep_in_memory()
        step = replica.step(without_checkpoints(model, split[:2].tensors()[0]), loss)
        meter = stack.enter_context(Meter(label, max(0, steps_left) if is_main else 0))
        run = _Run(state, step, feed, schedule, length, replica, layout, before_step, meter)
        stack.callback(run.close)
        for epoch in range(state.epochs_done, epochs):
            # An epoch depends on nothing but the weights, the optimiser and this seed.
            record = run.epoch(epoch, replica.seed_epoch(seed, epoch))
            if not math.isfinite(record.loss):
                model.eval()
                return TrainingOutcome(epoch + 1, diverged=True, history=(*state.history, record))
            state.epochs_done = epoch + 1
            if score:
                # Every process does this, since a synchronised batch norm waits for them all.
                with state.average.applied(run.sample()):
                    if is_main:
                        record = record._replace(validation=score(model))
                        state.keep_if_best(record.validation)
            state.history.append(record)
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
    step: Update  # It returns a batch's loss, and how many of its images were classified right.
    feed: Feed
    schedule: Schedule
    length: float  # In epochs.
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
        shares = [(epoch + (step + 0.5) / count) / self.length for step in range(count)]
        shares = [done for done in shares if done < 1]
        batches = torch.randperm(images, generator=generator).tensor_split(count)[: len(shares)]
        parts = [rows[replica.part(len(rows))] for rows in batches]
        loaded = self.feed.batches(parts, draw=generator.initial_seed())
        sizes = map(len, batches)
        # Dropout and attacks draw from the original on a CPU but not on a GPU, so use a copy.
        augmenting = generator.clone_state()
        losses, right = torch.zeros(2, device=self.feed.device)
        for step, (size, done, (x, y)) in enumerate(zip(sizes, shares, loaded, strict=True), 1):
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

"""One training loop for every defense."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.kernels import call_exactly
from gccs_plugin.torch_guards.modules import in_mode, placement
from gccs_plugin.torch_guards.weights import load_weights

from ..checksums import unpack_tensors
from ..data import Feed, Split
from ..defenses import Loss
from ..experiment import Schedule
from ..progress import track
from ._augmentation import augment
from ._checkpointed import without_checkpoints
from ._layout import fastest_layout
from ._replica import Replica
from ._schedule import rate_factor
from ._state import State

_EVALUATION_BATCH, _SAMPLE_BATCHES = 250, 32


@dataclass(frozen=True)
class Outcome:
    epoch: int  # The one whose weights the model now has.
    diverged: bool = False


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
    snapshot: Path | None = None,
    label: str = "Training",
    replica: Replica | None = None,
    after_epoch: Callable[[nn.Module], object] | None = None,
) -> Outcome:
    """Train in place, and leave the model in eval mode.

    `epochs` replaces the schedule's; with a fraction, the last epoch stops early.
    With `score`, the model ends with the weights of the epoch that scores best. `averaging` is the
    share of the run over which weights are averaged. With `snapshot`, each epoch is saved there,
    and a later call goes on from it. Of several processes, the main one alone scores and saves.
    """
    layout = fastest_layout(model, split[:2].tensors()[0])
    model.to(memory_format=layout).train()
    replica = replica or Replica()
    length = epochs or schedule.epochs
    steps = length * schedule.steps_per_epoch(len(split))
    state, is_main = State(model, schedule, averaging * steps), replica.workers.is_main
    if snapshot:
        saved = replica.workers.from_main(
            lambda: snapshot.read_bytes() if snapshot.exists() else b""
        )
        if tensors := unpack_tensors(saved):
            state.restore(tensors)
    run = _Run(state, loss, split, schedule, length, replica, layout)
    epochs = math.ceil(length)
    for epoch in track(range(state.epochs_done, epochs), label):
        # An epoch depends on nothing but the weights, the optimiser and this seed.
        if not replica.all_agree(run.epoch(epoch, replica.seed_epoch(seed, epoch))):
            model.eval()
            return Outcome(epoch + 1, diverged=True)
        state.epochs_done = epoch + 1
        if score:
            # On every process, since a synchronised batch norm waits for them all.
            with state.average.applied(run.sample()):
                if is_main:
                    state.keep_if_best(score(model))
        if is_main and snapshot is not None:
            state.write(snapshot)
        if after_epoch:
            after_epoch(model)
    model.zero_grad()
    model.eval()
    state.average.apply(run.sample())
    if score is None or not is_main:
        return Outcome(epochs)
    load_weights(model, state.best)
    return Outcome(state.best_epoch)


class _Run:
    def __init__(
        self,
        state: State,
        loss: Loss,
        split: Split,
        schedule: Schedule,
        length: float,
        replica: Replica,
        layout: torch.memory_format,
    ) -> None:
        self.model, self.optimizer, self.average = state.model, state.optimizer, state.average
        self.schedule, self.length, self.replica = schedule, length, replica
        self.layout = layout
        self.feed = Feed(split, placement(self.model)[0], replica.decoders)
        if length > 1:
            self.feed.keep_on_device()
        trained = without_checkpoints(self.model, split[:2].tensors()[0])
        self.step = replica.step(trained, loss)

    def epoch(self, epoch: int, generator: torch.Generator) -> bool:
        """Whether the loss and the weights stayed finite. Only that answer waits for the device."""
        schedule, replica, images = self.schedule, self.replica, len(self.feed.split)
        count = schedule.steps_per_epoch(images)
        shares = ((epoch + (step + 0.5) / count) / self.length for step in range(count))
        rates = [schedule.learning_rate * rate_factor(done) for done in shares if done < 1]
        batches = torch.randperm(images, generator=generator).tensor_split(count)[: len(rates)]
        loaded = self.feed.batches([rows[replica.part(len(rows))] for rows in batches])
        sizes = track([len(rows) for rows in batches], f"  epoch {epoch + 1}")
        total = torch.zeros((), device=self.feed.device)
        for step, (size, rate, (x, y)) in enumerate(zip(sizes, rates, loaded, strict=True), 1):
            x = augment(x, schedule.augmentation, generator, size, replica.part(size))
            replica.weight = len(x) * replica.workers.size / size
            total += self._update(x.to(memory_format=self.layout), y, rate)
            self.average.update(epoch * count + step)
        # In bf16, a CPU's kernel can put NaN in weights that only ever meet padding.
        largest = [one.detach().abs().max() for one in self.model.parameters() if one.numel()]
        return bool(torch.stack([total, *largest]).isfinite().all())

    def sample(self) -> Iterator[Tensor]:
        """A few batches like those of training, and always the same ones."""
        schedule, images = self.schedule, len(self.feed.split)
        generator, count = torch.Generator().manual_seed(0), schedule.steps_per_epoch(images)
        batches = torch.randperm(images, generator=generator).tensor_split(count)
        for x, _ in self.feed.batches(batches[:_SAMPLE_BATCHES]):
            yield augment(x, schedule.augmentation, generator).to(memory_format=self.layout)

    def _update(self, x: Tensor, y: Tensor, rate: float) -> Tensor:
        self.optimizer.param_groups[0]["lr"] = rate
        in_bf16 = self.schedule.precision == "bf16"
        # In torch 2.10, a weight that is first cast under no_grad is cached with no gradient.
        with torch.autocast(x.device.type, torch.bfloat16, in_bf16, cache_enabled=False):
            value = self.step(x, y)
        self.optimizer.zero_grad()
        value.backward(inputs=self.optimizer.param_groups[0]["params"])
        self.optimizer.step()
        return value.detach()


@torch.no_grad()
def outputs(model: nn.Module, split: Split, decoders: int | None = 0) -> Tensor:
    """In exact fp32, since these judge adversarial examples too."""
    feed = Feed(split, placement(model)[0], decoders)
    batches = feed.batches(torch.arange(len(split)).split(_EVALUATION_BATCH))
    with in_mode(model, training=False):
        plain = (x.to(memory_format=torch.contiguous_format) for x, _ in batches)
        return torch.cat([call_exactly(model, x).cpu() for x in plain])


def correct(model: nn.Module, split: Split, decoders: int | None = 0) -> Tensor:
    z = outputs(model, split, decoders)
    return (z.argmax(dim=1) == split.labels) & z.isfinite().all(dim=1)

"""One training loop for every defense."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from gccs_plugin.common.gradients import without_reentrant_checkpoints
from gccs_plugin.common.modules import in_mode, placement
from gccs_plugin.common.storage import write_atomically

from ..data import Split
from ..defenses import Loss
from ..progress import track

# The learning rate and weight decay that suit cross-entropy.
OPTIMIZERS = {"adamw": (2e-3, 0.05), "sgd": (0.1, 5e-4)}
AUGMENTATIONS = ("none", "crop", "crop-flip")
_WARM_UP_SHARE = 0.1
_EVALUATION_BATCH = 250


@dataclass(frozen=True)
class Schedule:
    epochs: int | float  # With a fraction, the last epoch stops early.
    batch_size: int = 128
    optimizer: str = "adamw"
    learning_rate: float = OPTIMIZERS["adamw"][0]
    weight_decay: float = OPTIMIZERS["adamw"][1]
    augmentation: str = "none"
    precision: str = "fp32"

    def steps_per_epoch(self, images: int) -> int:
        # Batches are of nearly equal size: a last one of one image would crash batch norm.
        return max(1, min(math.ceil(images / self.batch_size), images // 2))


@dataclass(frozen=True)
class Outcome:
    epoch: int  # The one whose weights the model now has.
    diverged: bool = False


def fastest_precision(device: torch.device) -> str:
    """bf16 only where the hardware has it; emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bf16" if native else "fp32"


def train(
    model: nn.Module,
    loss: Loss,
    split: Split,
    schedule: Schedule,
    seed: int,
    *,
    validation: Split | None = None,
    snapshot: Path | None = None,
    label: str = "Training",
) -> Outcome:
    """Train in place, and leave the model in eval mode.

    With `validation`, the model ends with the weights of its most accurate epoch. With
    `snapshot`, each epoch is saved there, and a later call goes on from it.
    """
    model.to(memory_format=torch.channels_last).train()
    state = _State(model, schedule)
    if snapshot is not None and snapshot.exists():
        state.read(snapshot)
    epochs = math.ceil(schedule.epochs)
    for epoch in track(range(state.epochs_done, epochs), label):
        # An epoch depends on nothing but the weights, the optimiser and this seed.
        torch.manual_seed(int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]))
        if not _run_epoch(model, loss, split, schedule, state.optimizer, epoch):
            model.eval()
            return Outcome(epoch + 1, diverged=True)
        state.epochs_done = epoch + 1
        if validation is not None:
            state.keep_if_best(float(correct(model, validation).float().mean()))
        if snapshot is not None:
            state.write(snapshot)
    model.zero_grad()
    model.eval()
    if validation is None:
        return Outcome(epochs)
    model.load_state_dict(state.best)
    return Outcome(state.best_epoch)


def _run_epoch(
    model: nn.Module,
    loss: Loss,
    split: Split,
    schedule: Schedule,
    optimizer: torch.optim.Optimizer,
    epoch: int,
) -> bool:
    """Whether the loss and the weights stayed finite."""
    device = placement(model)[0]
    count = schedule.steps_per_epoch(len(split))
    batches = torch.randperm(len(split)).tensor_split(count)
    total = torch.zeros((), device=device)
    for step, rows in enumerate(track(batches, f"  epoch {epoch + 1}")):
        progress = (epoch + (step + 0.5) / count) / schedule.epochs
        if progress >= 1:
            break
        optimizer.param_groups[0]["lr"] = schedule.learning_rate * rate_factor(progress)
        x, y = (tensor.to(device, non_blocking=True) for tensor in split[rows].tensors())
        x = augment(x, schedule.augmentation).to(memory_format=torch.channels_last)
        autocast = torch.autocast(device.type, torch.bfloat16, enabled=schedule.precision == "bf16")
        with autocast, without_reentrant_checkpoints():
            value = loss(model, x, y)
        optimizer.zero_grad()
        value.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        total += value.detach()
    # In bf16, a CPU's kernel can put NaN in weights that only ever meet padding.
    largest = [weight.detach().abs().max() for weight in model.parameters() if weight.numel()]
    return bool(torch.stack([total, *largest]).isfinite().all())


def rate_factor(progress: float) -> float:
    """A linear warm-up, then half a cosine down to zero."""
    if progress < _WARM_UP_SHARE:
        return progress / _WARM_UP_SHARE
    return (1 + math.cos(math.pi * (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))) / 2


def augment(x: Tensor, kind: str) -> Tensor:
    """Shift each image by up to an eighth of its side, and mirror half, in one gather."""
    if kind == "none":
        return x
    count, _, height, width = x.shape
    margin = max(1, min(height, width) // 8)
    top, left = torch.randint(2 * margin + 1, (2, count, 1))
    rows, columns = top + torch.arange(height), left + torch.arange(width)
    if kind == "crop-flip":
        columns = torch.where(torch.rand(count, 1) < 0.5, columns, columns.flip(1))
    padded = nn.functional.pad(x, [margin] * 4).permute(0, 2, 3, 1)
    chosen = padded[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None, :]]
    return chosen.permute(0, 3, 1, 2)


@torch.no_grad()
def outputs(model: nn.Module, split: Split) -> Tensor:
    device = placement(model)[0]
    with in_mode(model, training=False):
        return torch.cat([model(x.to(device)).cpu() for x, _ in split.batches(_EVALUATION_BATCH)])


def correct(model: nn.Module, split: Split) -> Tensor:
    z = outputs(model, split)
    return (z.argmax(dim=1) == split.labels) & z.isfinite().all(dim=1)


class _State:
    """All that the next epoch needs."""

    def __init__(self, model: nn.Module, schedule: Schedule) -> None:
        self.model = model
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        rate, decay = schedule.learning_rate, schedule.weight_decay
        self.optimizer: torch.optim.Optimizer
        if schedule.optimizer == "sgd":
            self.optimizer = torch.optim.SGD(weights, rate, 0.9, weight_decay=decay, nesterov=True)
        else:
            self.optimizer = torch.optim.AdamW(weights, rate, weight_decay=decay, fused=True)
        self.epochs_done, self.best_epoch, self.best_accuracy = 0, 0, -1.0
        self.best: dict[str, Tensor] = {}

    def keep_if_best(self, accuracy: float) -> None:
        if accuracy >= self.best_accuracy:
            self.best_epoch, self.best_accuracy = self.epochs_done, accuracy
            self.best = {name: value.clone() for name, value in self.model.state_dict().items()}

    def write(self, path: Path) -> None:
        groups = {"model": self.model.state_dict(), "best": self.best}
        groups |= {str(key): value for key, value in self.optimizer.state_dict()["state"].items()}
        counters = [self.epochs_done, self.best_epoch, self.best_accuracy]
        groups["counters"] = {"all": torch.tensor(counters, dtype=torch.float64)}
        tensors = {
            f"{group}/{name}": value.cpu().contiguous().clone()
            for group, values in groups.items()
            for name, value in values.items()
        }
        write_atomically(path, safetensors.torch.save(tensors))

    def read(self, path: Path) -> None:
        groups: dict[str, dict[str, Tensor]] = {"best": {}}
        for key, value in safetensors.torch.load(path.read_bytes()).items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = value
        self.model.load_state_dict(groups.pop("model"))
        self.best = groups.pop("best")
        done, best, self.best_accuracy = groups.pop("counters")["all"].tolist()
        self.epochs_done, self.best_epoch = int(done), int(best)
        weights = self.optimizer.param_groups[0]["params"]
        # The fused optimiser assumes that a moment is laid out in memory as its weight is.
        moments = {
            int(index): {
                name: torch.empty_like(weights[int(index)]).copy_(value) if value.ndim else value
                for name, value in values.items()
            }
            for index, values in groups.items()
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})

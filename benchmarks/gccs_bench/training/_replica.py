"""This process's part in training one model. Usually it is the only one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..defenses import Loss
from ..workers import Workers

_LEAST_PART = 2  # Batch norm fails on one image.


class _Step(nn.Module):
    """Makes a loss's many calls of the model look like one, as DistributedDataParallel needs."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and how many of the images that were trained on were classified right.

        A pass whose images need a gradient is an adversary's, unless it is the last: a penalty's.
        """
        passes: list[tuple[bool, Tensor]] = []

        def note(model: nn.Module, given: tuple[object, ...], z: object) -> None:
            if model.training and isinstance(z, Tensor) and z.shape[:-1] == y.shape:
                is_tracked = any(getattr(value, "requires_grad", False) for value in given)
                passes.append((is_tracked, z.detach()))

        with self.model.register_forward_hook(note):
            loss = self.loss(self.model, x, y)
        if not passes:
            return loss, torch.full_like(loss.detach(), torch.nan)
        z = next((z for is_tracked, z in passes if not is_tracked), passes[-1][1])
        return loss, (z.argmax(dim=1) == y).sum()


@dataclass
class Replica:
    """Says how this process trains. It affects only rounding, batch norm and random draws."""

    workers: Workers = field(default_factory=Workers)
    decoders: int | None = None
    compile: bool = False
    cuda_graphs: bool = False
    weight: float = 1.0  # This process's share of the current batch, divided by an even share.

    @property
    def is_alone(self) -> bool:
        return self.workers.size == 1

    def step(
        self, model: nn.Module, loss: Loss
    ) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        if self.compile:
            torch.compiler.reset()  # Otherwise a table's models share one limit on recompiling.
            model = torch.compile(model)  # type: ignore[assignment]
        if self.is_alone:
            return _Step(model, loss)
        if self.cuda_graphs:
            raise ValueError("--cuda-graphs is for a model that one process trains alone.")
        together = nn.parallel.DistributedDataParallel(
            _Step(model, loss), find_unused_parameters=True
        )

        def weighted(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            value, right = together(x, y)
            return self.weight * value, right

        return weighted

    def seed_epoch(self, seed: int, epoch: int) -> torch.Generator:
        """Return the generator for the order and augmentation, on which all processes agree."""
        shared = _mixed(seed, epoch)
        if self.is_alone:
            return torch.manual_seed(shared)
        torch.manual_seed(_mixed(seed, epoch, self.workers.rank + 1))
        return torch.Generator().manual_seed(shared)

    def part(self, batch: int) -> slice:
        rank, size = self.workers.rank, self.workers.size
        if not self.is_alone and batch < _LEAST_PART * size:
            raise ValueError(
                f"A batch of {batch} images is too small for {size} processes, which need "
                f"{_LEAST_PART} each. --batch-size is their total."
            )
        return slice(batch * rank // size, batch * (rank + 1) // size)

    def summed(self, values: Tensor) -> list[float]:
        """Return the sums of `values` over all processes."""
        values = values.cpu().double()
        if not self.is_alone:
            dist.all_reduce(values)
        return values.tolist()


def _mixed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])

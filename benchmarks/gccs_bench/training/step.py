"""Running a training step: in one process or several, and as a CUDA graph."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from gccs_adapters.memory import is_out_of_memory

from ..defenses.parts import Loss
from ..workers import Workers

# It takes images and labels, and returns their loss and how many were classified correctly.
Update = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_LEAST_PART = 2  # Batch norm fails on one image.


class _Step(nn.Module):
    """Makes a loss's many calls of the model look like one, as DistributedDataParallel needs."""

    def __init__(self, model: nn.Module, loss: Loss) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss, and how many of the images that were trained on were classified right.

        The count comes from the first train-mode pass whose images need no gradient, which rules
        out an adversary's. A gradient penalty leaves no such pass, and then the last is used.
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

    def step(self, model: nn.Module, loss: Loss) -> Update:
        """Return a function from a batch to its loss and its number of correct predictions."""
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
        """Return this process's slice of a batch of this size."""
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


# This many warm-up steps precede a capture, so that kernels are chosen and optimiser state exists.
_PLAIN_STEPS = 3


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    x: Tensor
    y: Tensor
    outputs: tuple[Tensor, Tensor]


class GraphedUpdate:
    """Replays a training step as a CUDA graph, with one graph for each shape of batch.

    A call's outputs last only until the next call.
    """

    def __init__(self, update: Update, device: torch.device) -> None:
        self.update, self.device = update, device
        self.stream, self.pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.calls: Counter[torch.Size] = Counter()
        self.captured: dict[torch.Size, _Captured] = {}

    def __call__(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        self.calls[x.shape] += 1
        with torch.cuda.device(self.device):
            if self.calls[x.shape] <= _PLAIN_STEPS:
                return self._plainly(x, y)
            if x.shape not in self.captured:
                self.captured[x.shape] = self._capture(x.clone(), y.clone())
            captured = self.captured[x.shape]
            captured.x.copy_(x)
            captured.y.copy_(y)
            captured.graph.replay()
        return captured.outputs

    def _plainly(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Run the step on the capture's stream, since autograd remembers each weight's stream."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            outputs = self.update(x, y)
        torch.cuda.current_stream().wait_stream(self.stream)
        return outputs

    def _capture(self, x: Tensor, y: Tensor) -> _Captured:
        graph = torch.cuda.CUDAGraph()
        try:
            # A loader's thread may pin memory meanwhile.
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
                outputs = self.update(x, y)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(
                f"A step of this model and loss cannot be a CUDA graph ({error}). Leave out "
                "--cuda-graphs."
            ) from error
        return _Captured(graph, x, y, outputs)

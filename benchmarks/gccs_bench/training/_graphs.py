"""Replaying a whole training step as one CUDA graph, so that the host no longer limits it."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gccs_plugin.torch_guards.devices import is_out_of_memory

Update = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

_PLAIN_STEPS = 3  # In these, libraries choose their kernels and optimisers make their state.


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    x: Tensor
    y: Tensor
    outputs: tuple[Tensor, Tensor]


class GraphedUpdate:
    """Keeps one graph for each shape of batch. A call's outputs last only until the next call."""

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

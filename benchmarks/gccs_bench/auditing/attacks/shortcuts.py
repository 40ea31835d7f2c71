"""Faster ways to call a convolutional network: channels last, and bf16 for gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.devices import has_native_bf16

Network = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Shortcuts:
    """How a model is called. By default, it is called as its user would call it."""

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

    def precision(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type, torch.bfloat16) if self.bf16 else nullcontext()


NO_SHORTCUTS = Shortcuts()


def shortcuts_to_try(device: torch.device, *, is_random: bool) -> list[Shortcuts]:
    """Return the shortcuts that could pay on this device, fastest first."""
    precisions = (True, False) if has_native_bf16(device) else (False,)
    # A CPU draws noise for channels-last activations several times more slowly.
    layouts = (False,) if is_random and device.type == "cpu" else (True, False)
    return [Shortcuts(last, bf16) for bf16 in precisions for last in layouts if last or bf16]


def has_convolutions(network: nn.Module) -> bool:
    return any(weight.ndim == 4 for weight in network.parameters())

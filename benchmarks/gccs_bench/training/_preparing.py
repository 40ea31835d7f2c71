"""Preparing a network for training: its memory layout, and no reentrant checkpoints."""

import copy

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.checkpointing import (
    call_without_checkpoints,
    has_reentrant_checkpoint,
)
from gccs_plugin.torch_guards.devices import sent
from gccs_plugin.torch_guards.modules import placement


@torch.no_grad()
def fastest_layout(model: nn.Module, x: Tensor) -> torch.memory_format:
    """Return channels last, unless the network flattens with `view` and so needs them first."""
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
        found = has_reentrant_checkpoint(probe(_tracked(sent(images, placement(model)[0]))))
    return _WithoutCheckpoints(model) if found else model


def _tracked(x: Tensor) -> Tensor:
    return x.detach().requires_grad_().clone()

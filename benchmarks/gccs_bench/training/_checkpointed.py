"""Training a network with reentrant checkpoints, which a gradient penalty cannot pass."""

import copy

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.checkpointing import (
    call_without_checkpoints,
    has_reentrant_checkpoint,
)
from gccs_plugin.torch_guards.devices import sent
from gccs_plugin.torch_guards.modules import placement


class _WithoutCheckpoints(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return call_without_checkpoints(self.model, x if x.requires_grad else _tracked(x))


def without_checkpoints(model: nn.Module, images: Tensor) -> nn.Module:
    """The model itself, unless it has such checkpoints in its present mode."""
    probe = copy.deepcopy(model)  # A pass in train mode would shift batch norm's statistics.
    with torch.enable_grad():
        found = has_reentrant_checkpoint(probe(_tracked(sent(images, placement(model)[0]))))
    return _WithoutCheckpoints(model) if found else model


def _tracked(x: Tensor) -> Tensor:
    return x.detach().requires_grad_().clone()

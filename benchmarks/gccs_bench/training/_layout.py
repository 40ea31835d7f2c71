"""Choosing how a network's images lie in memory."""

import copy

import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.modules import placement


@torch.no_grad()
def fastest_layout(model: nn.Module, x: Tensor) -> torch.memory_format:
    """Channels last, unless the network flattens with `view`, which needs them first."""
    layout = torch.channels_last
    scratch = copy.deepcopy(model).to(memory_format=layout).eval()
    try:
        scratch(x.to(placement(model)[0], memory_format=layout))
    except RuntimeError:
        return torch.contiguous_format
    return layout

"""Looking at and running a module without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn


def placement(module: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device and dtype in which `module` takes its input."""
    for tensor in chain(module.parameters(), module.buffers()):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.device("cpu"), torch.float32


@contextmanager
def in_mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Switch to train or eval mode, then give each submodule its own mode back."""
    # A frozen TorchScript module has no mode.
    modes = [(part, part.training) for part in module.modules() if hasattr(part, "training")]
    if any(mode != training for _, mode in modes):
        _set_mode(module, training)
    try:
        yield
    finally:
        # This goes through train(), parents first, since some layers clear their caches there.
        for part, mode in modes:
            if part.training != mode:
                _set_mode(part, mode)


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    for weight in trainable:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


def _set_mode(module: nn.Module, training: bool) -> None:
    try:
        module.train(training)
    except NotImplementedError:  # A graph from torch.export has one fixed mode.
        module.training = training
        for child in module.children():
            _set_mode(child, training)


def first_convolution(module: nn.Module) -> nn.Conv2d | None:
    return next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)

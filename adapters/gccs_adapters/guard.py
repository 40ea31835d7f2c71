"""Keeping the caller's model and random state out of a toolkit's reach."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from gccs_plugin.common.checks import describe
from gccs_plugin.common.modules import in_mode, placement


class Guarded(nn.Module):
    """Runs a model that it shares with the caller, and leaves no trace on it.

    A toolkit sets this module's mode, which never reaches the model. In eval mode, each call
    runs the model in eval mode with frozen weights, so only the images get a gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"The model must be a torch.nn.Module; got {describe(model)}.")
        self.model = model
        self.training = False
        # torchattacks looks for the device among the parameters.
        if next(model.parameters(), None) is None:
            self.anchor = nn.Parameter(torch.empty(0, device=placement(model)[0]), False)

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Attacks call this, but fill no weight's gradient; those there are the caller's."""

    def forward(self, x: Tensor) -> Tensor:
        # Flattened, since toolkits call .view on the gradient of a channels-last model too.
        # Copied, since a model may normalise in place.
        x = x.reshape(-1).to(placement(self.model)[1], copy=True).view(x.shape)
        if self.training and self.model.training:
            z = self.model(x)  # As the caller set it up, frozen batch norm included.
        elif self.training:
            with in_mode(self.model, training=True):
                z = self.model(x)
        else:
            with in_mode(self.model, training=False), _frozen(self.model):
                z = _without_autocast(self.model, x)
        if not isinstance(z, Tensor) or z.ndim != 2 or len(z) != len(x) or z.shape[1] < 2:
            raise ValueError(
                f"For {len(x)} images the model must return one ({len(x)}, classes) tensor of "
                f"logits, with 2 classes or more; got {describe(z)}."
            )
        return z.float()


def _without_autocast(model: nn.Module, x: Tensor) -> object:
    with torch.autocast(x.device.type, enabled=False):
        return model(x)


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trainable:
        weight.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trainable:
            weight.requires_grad_(True)


@contextmanager
def under_attack(model: nn.Module, seed: int) -> Iterator[Guarded]:
    """The model in fp32 at least, with gradients on and the global generators borrowed."""
    with torch.inference_mode(False), torch.enable_grad():
        guarded = Guarded(model)
        if placement(model)[1] in (torch.float16, torch.bfloat16):
            guarded = Guarded(copy.deepcopy(model).float())
        # Entered once here, these spare each call the switch.
        with seeded(seed), in_mode(guarded.model, training=False), _frozen(guarded.model):
            yield guarded


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=range(torch.accelerator.device_count())):
            torch.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)

"""Finding a network's last layer, by following a few images through the network."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gccs_adapters.guard import seeded
from gccs_plugin.torch_guards.checkpointing import call_without_checkpoints

from ._given import copied


def find_head(model: nn.Module, probe: Tensor) -> str | None:
    """Return the name of the layer whose input is the features, or None if no layer can be seen.

    That is the last layer to run that makes the outputs in both modes, from an input that can
    learn. A scripted or exported graph shows no layers.
    """
    model = copied(model)  # A pass in train mode moves batch norm's statistics.
    # A reentrant checkpoint hides its layers, and shows only on images that have a gradient.
    call_without_checkpoints(model.train(), probe.clone().requires_grad_())
    in_eval, in_training = (_layer_inputs(model.train(mode), probe) for mode in (False, True))
    for name, features in reversed(in_training.items()):
        fits = name in in_eval and in_eval[name].shape == features.shape and features.requires_grad
        if fits and all(_reaches_outputs(model.train(mode), name, probe) for mode in (False, True)):
            return name
    return None


def _layer_inputs(model: nn.Module, probe: Tensor) -> dict[str, Tensor]:
    """Return the input of each layer, in the order of the layers' last calls."""
    found: dict[str, Tensor] = {}

    def keep(name: str, _layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point():
            found.pop(name, None)
            found[name] = inputs[0]

    with ExitStack() as hooks:
        for name, layer in _layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
        call_without_checkpoints(model, probe)
    return found


def _layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers that have a matrix of weights. A layer with an adapter counts as one."""
    for name, part in model.named_children():
        if isinstance(part, torch.jit.ScriptModule):  # It takes no hooks.
            continue
        is_adapted = "base_layer" in dict(part.named_children())
        has_matrix = any(weight.ndim > 1 for weight in part.parameters(recurse=False))
        if is_adapted or has_matrix or isinstance(part, nn.Linear | nn.Conv2d):
            yield prefix + name, part
        if not is_adapted:
            yield from _layers(part, f"{prefix}{name}.")


@torch.no_grad()
def _reaches_outputs(model: nn.Module, name: str, probe: Tensor) -> bool:
    def spoil(_layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return inputs[0] + 1 + inputs[0].abs(), *inputs[1:]

    with seeded(0, probe.device):
        given = model(probe)
    with seeded(0, probe.device), model.get_submodule(name).register_forward_pre_hook(spoil):
        return not torch.allclose(model(probe), given, atol=1e-5)

"""Where the model and the data come from: a command's flags, or a caller's own objects."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.modules import in_mode
from gccs_plugin.torch_guards.weights import load_weights

from ..data import dataset_in_memory, load_dataset
from ..experiment import HardenCommand
from ..models import (
    WEIGHTS,
    ModelOptions,
    OpenedModel,
    open_in_memory,
    open_model,
    without_normalisation,
)


class FromFlags:
    def open(self, options: HardenCommand, device: torch.device) -> OpenedModel:
        stated = _stated(options)
        choices = stated.file_format_for(options.target)
        data = load_dataset(options.dataset, options.data_dir, choices=choices, purpose="hardening")
        return open_model(options.target, stated, data, device)

    def reopen(self, folder: Path, given: OpenedModel, device: torch.device) -> OpenedModel:
        """As `gccs audit FOLDER` does. Of the flags, only a function has to be named again."""
        function = given.source.function(given.options.network)
        return open_model(str(folder), ModelOptions(function), given.data, device)


@dataclass(frozen=True)
class FromMemory:
    """Only copies of the model are ever run or changed."""

    model: nn.Module
    sets: dict[str, Any]

    def open(self, options: HardenCommand, device: torch.device) -> OpenedModel:
        data = dataset_in_memory(self.sets)
        return open_in_memory(copied(self.model), _stated(options), data, device)

    def reopen(self, folder: Path, given: OpenedModel, device: torch.device) -> OpenedModel:
        model = copied(self.model)
        load(without_normalisation(model), safetensors.torch.load_file(folder / WEIGHTS))
        return open_in_memory(model, given.options, given.data, device)


def _stated(options: HardenCommand) -> ModelOptions:
    """Dropped classes are switched off in the weights, so no wrapper may hide their outputs."""
    return ModelOptions.of(options.but(mask_other_classes=False))


def copied(network: nn.Module) -> nn.Module:
    """deepcopy alone refuses the tensors that pruning and weight normalisation compute."""
    values = (value for part in network.modules() for value in vars(part).values())
    computed = (one for one in values if isinstance(one, Tensor) and not one.is_leaf)
    try:
        with torch.no_grad():  # Or a scripted copy's weights would pass gradients to the original.
            twin = copy.deepcopy(network, {id(one): one.clone() for one in computed})
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(
            f"Hardening trains a copy of the model, but copy.deepcopy fails on it: {error}"
        ) from error
    for ours, theirs in zip(twin.parameters(), network.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)
    return twin


def load(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Through train mode, where layers drop what they have cached for eval mode."""
    with in_mode(network, training=True):
        load_weights(network, network.state_dict() | weights)

"""Where the model and the data come from: a command's flags, or a caller's own objects."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gccs_plugin.torch_guards.modules import in_mode
from gccs_plugin.torch_guards.weights import load_weights

from ..data import dataset_in_memory, load_dataset
from ..defenses import needs_of_data, refuse_unmet_needs
from ..experiment import HardenCommand, HardenOptions
from ..models import (
    WEIGHTS,
    ModelFiles,
    ModelOptions,
    OpenedModel,
    open_in_memory,
    open_model,
    refuse_unused_flags,
    without_normalisation,
)


@dataclass(frozen=True)
class FromFlags:
    """The model and the data that a command names."""

    options: HardenCommand

    @property
    def inputs(self) -> list[str]:
        """The names that may be the user's files, which the output must not replace."""
        return list(filter(None, [self.options.target, self.options.model]))

    def open(self, device: torch.device) -> OpenedModel:
        options, stated = self.options, _stated(self.options)
        files = ModelFiles.read(options.target)
        data = load_dataset(
            options.dataset,
            options.data_dir,
            choices=stated.file_format_for(files),
            purpose="hardening",
            classes=stated.class_names_for(files),
        )
        if not (options.trained_on or options.validation_set):
            # Even built-in images are resized for a model that takes another size.
            for need in needs_of_data(data, reads_other_files=False):
                refuse_unmet_needs(options, [replace(need, options={*need.options} - {"resize"})])
        opened = open_model(files, stated, data, device)
        refuse_unused_flags([opened])
        return opened

    def reopen(self, folder: Path, given: OpenedModel, device: torch.device) -> OpenedModel:
        """Open an export as `gccs audit FOLDER` does, which needs no flag but a function's name."""
        function = given.source.function(given.options.network)
        opened = open_model(str(folder), ModelOptions(function), given.data, device)
        # A library may leave the weights mapped to their file, which Windows then cannot delete.
        for tensor in (*opened.model.parameters(), *opened.model.buffers()):
            tensor.data = tensor.data.clone()
        return opened


@dataclass(frozen=True)
class FromMemory:
    """The model and the data sets of a Python call. Only copies of the model are ever run."""

    options: HardenOptions
    model: nn.Module
    sets: dict[str, Any]

    @property
    def inputs(self) -> list[str]:
        return []

    def open(self, device: torch.device) -> OpenedModel:
        data = dataset_in_memory(self.sets)
        return open_in_memory(copied(self.model), _stated(self.options), data, device)

    def reopen(self, folder: Path, given: OpenedModel, device: torch.device) -> OpenedModel:
        model = copied(self.model)
        load(without_normalisation(model), safetensors.torch.load((folder / WEIGHTS).read_bytes()))
        return open_in_memory(model, given.options, given.data, device)


def _stated(options: HardenOptions) -> ModelOptions:
    # Dropped classes are switched off in the weights, so no wrapper may hide their outputs.
    return ModelOptions.of(options.but(mask_other_classes=False))


def copied(network: nn.Module) -> nn.Module:
    """Copy a network, even with the tensors that pruning computes, which deepcopy refuses."""
    values = (value for part in network.modules() for value in vars(part).values())
    computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    try:
        with torch.no_grad():  # Or a scripted copy's weights would pass gradients to the original.
            duplicate = copy.deepcopy(network, {id(value): value.clone() for value in computed})
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(
            f"Hardening trains a copy of the model, but copy.deepcopy fails on it: {error}"
        ) from error
    for ours, theirs in zip(duplicate.parameters(), network.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)
    return duplicate


def load(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load weights in train mode, in which layers drop what they have cached for eval mode."""
    with in_mode(network, training=True):
        load_weights(network, network.state_dict() | weights)

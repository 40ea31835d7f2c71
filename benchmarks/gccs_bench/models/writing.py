"""Write a hardened network in the format in which the user gave it."""

import copy
import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gccs_plugin._support.files import plain_tensors

from ..data.image_record import ImageRecord
from .checkpoints import (
    CHECKPOINT,
    MODEL_FOLDER,
    WEIGHTS,
    Hardened,
    hardened_checkpoint,
    inner_preprocessing,
    without_normalisation,
)
from .files import Kind, ModelSource
from .fitting import weight_sets
from .opening import OpenedModel
from .published import PROCESSOR_FILES, adapter_weights, file_in
from .weights_file import read_weights, relative_name, without_roots, write_weights


def write_hardened(
    opened: OpenedModel,
    network: nn.Module,
    folder: Path,
    trained_on: ImageRecord,
    chosen_on: ImageRecord,
) -> None:
    """Write `network`, which is the opened one with new weights and any adapter unmerged."""
    source = opened.source
    if source.trained_on is not None:
        trained_on |= source.trained_on
    if source.hardened:
        chosen_on |= source.hardened.validation_images()
    model = _write_as_given(source, network, folder, trained_on)
    if source.kind == Kind.ADAPTER:
        network = _merged(source, network)
    state = without_normalisation(network).state_dict()
    tensors = plain_tensors(
        {key: value for key, value in state.items() if isinstance(value, Tensor)}
    )
    record = _record(opened, folder, model, trained_on, chosen_on)
    safetensors.torch.save_file(tensors, folder / WEIGHTS, record.metadata())


def _write_as_given(
    source: ModelSource, network: Any, folder: Path, trained_on: ImageRecord
) -> str | None:
    """Write the model in its original format, and return its path relative to `folder`."""
    given, place = source.location, folder / MODEL_FOLDER
    if source.kind == Kind.FUNCTION:
        return None
    if source.origin:
        (folder / CHECKPOINT).write_bytes(hardened_checkpoint(source.origin, network, trained_on))
        return CHECKPOINT
    place.mkdir()
    if source.kind == Kind.WEIGHTS:
        _write_file(Path(given), network, place / Path(given).name)
        return f"{MODEL_FOLDER}/{Path(given).name}"
    if source.kind == Kind.ADAPTER:
        _save(adapter_weights(network), place / "adapter_model.safetensors")
        config = copy.deepcopy(network.peft_config["default"])
        if config.base_model_name_or_path and source.base:
            config.base_model_name_or_path = relative_name(source.base, folder)
        config.save_pretrained(place)
        _copy_files(given, ["config.json", *PROCESSOR_FILES], place)
    elif source.kind == Kind.HUGGING_FACE:
        network.save_pretrained(place)
        _copy_files(given, PROCESSOR_FILES, place)
    elif Path(given).is_dir():
        _save(network.state_dict(), place / "model.safetensors")
        _copy_files(given, ["config.json"], place)
    else:
        from timm.models import save_for_hf

        save_for_hf(network, str(place), safe_serialization=True)
    for path in place.glob("*.json"):
        path.write_text(json.dumps(without_roots(json.loads(path.read_bytes())), indent=2))
    return MODEL_FOLDER


@torch.no_grad()
def _write_file(given: Path, network: nn.Module, path: Path) -> None:
    """Copy the given file, with the new weights in place of every copy of the old ones.

    A file may hold several copies, such as an average, and loaders differ in which they choose. The
    network is left rounded to the file's types, so that all that is written agrees.
    """
    file, state = read_weights(given), network.state_dict()
    changes: dict[str, dict[str, Tensor]] = {}
    for found in weight_sets(file, network).values():
        if all(state[name].shape == old.shape for name, old in found.weights.items()):
            for name, old in found.weights.items():
                state[name].copy_(new := state[name].to(old.dtype))
                changes.setdefault(found.place, {})[found.keys[name]] = new
    write_weights(path, file, {place: plain_tensors(new) for place, new in changes.items()})


def _merged(source: ModelSource, adapted: nn.Module) -> nn.Module:
    """Merge the adapter into a second copy of the model, since merging cannot be undone."""
    assert source.unmerged is not None
    second: Any = source.unmerged()
    second.load_state_dict(adapted.state_dict())
    return second.merge_and_unload()


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    safetensors.torch.save_file(plain_tensors(tensors), path, {"format": "pt"})


def _copy_files(model: str, names: Iterable[str], folder: Path) -> None:
    """Copy those of the named files that the model has."""
    for name in names:
        if path := file_in(model, name):
            shutil.copyfile(path, folder / name)


def _record(
    opened: OpenedModel,
    folder: Path,
    model: str | None,
    trained_on: ImageRecord,
    chosen_on: ImageRecord,
) -> Hardened:
    """Return the record that lets the hardened model be opened as the given one was."""
    source, steps, resizing = opened.source, opened.steps, opened.reading.resizing
    inner = inner_preprocessing(source.network)
    stated = opened.options.network or (source.hardened.network if source.hardened else None)
    network = source.function(stated) or stated
    if source.kind == Kind.WEIGHTS:
        network = source.built_as[0] if source.built_as else source.function(stated)
    key = opened.options.weights_key or (source.hardened.weights_key if source.hardened else None)
    return Hardened(
        model,
        network and relative_name(network, folder),
        key if source.kind == Kind.WEIGHTS else None,
        source.hardened.given_sha256 if source.hardened else source.weights_sha256,
        steps.statistics or inner.statistics,
        steps.bgr != inner.bgr,
        bool(getattr(without_normalisation(source.network), "transform_input", False)),
        None if resizing.function else resizing.size,
        opened.reading.choices.but(resize=resizing.mode, label_column=None),
        opened.output_names,
        trained_on.stored(),
        chosen_on.stored(),
    )

"""Writing and restoring this project's checkpoints, and the record in hardened weights."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gccs_plugin import GCCSClassifier, Simplex
from gccs_plugin._support.files import (
    built_within,
    check_classes,
    check_image_shape,
    checkpoint_bytes,
    read_checkpoint,
)
from gccs_plugin._support.networks import logits_in
from gccs_plugin._support.preprocessing import (
    Normalize,
    Numbers,
    Preprocessing,
    Size,
    checked_statistics,
)
from gccs_plugin.checkpoint import contents, reassembled, rebuild, stored_values

from ..data.dataset import Shape
from ..data.image_record import ImageRecord
from ..options.sections import FileFormat
from ..storage.records import from_json, public_argument, to_json
from .networks import PixelTransform, Transform, TransformedNetwork, build_network
from .weights_file import METADATA_KEY, WeightsFile


class PlainClassifier(nn.Module):
    """Applies a normalisation and then a network, whose outputs are ordinary logits."""

    def __init__(self, normalize: nn.Module, backbone: nn.Module) -> None:
        super().__init__()
        self.normalize, self.backbone = normalize, backbone

    def forward(self, x: Tensor) -> Tensor:
        return logits_in(self.backbone(self.normalize(x)), self.backbone)


def trained_checkpoint(
    model: GCCSClassifier, training: dict[str, Any], trained_on: ImageRecord, *, is_gccs: bool
) -> bytes:
    """Return a checkpoint with digests of its training images, so that no audit counts those."""
    tensors, config = contents(model)
    config |= {"baseline": not is_gccs, "training": _public(training) | trained_on.stored()}
    return checkpoint_bytes(tensors, config)


def copied_checkpoint(path: Path) -> bytes:
    """Return a checkpoint's content, less whatever an older release stored that is private."""
    tensors, config = read_checkpoint(path)
    training = config.get("training") or {}
    if _public(training) == training:
        return path.read_bytes()
    return checkpoint_bytes(tensors, config | {"training": _public(training)})


def _public(training: dict[str, Any]) -> dict[str, Any]:
    """Drop absolute paths and the thumbnails of older releases, since checkpoints are passed on."""
    as_they_are = ("class_names", "images")  # These may begin with a slash, and are no paths.
    return {
        key: value if key in as_they_are else public_argument(value)
        for key, value in training.items()
        if key != "sketches"
    }


def plain_checkpoint(
    network: nn.Module,
    preprocessing: Preprocessing,
    name: str,
    shape: Sequence[int],
    class_names: Sequence[str],
) -> bytes:
    """Return a checkpoint of a network that was trained elsewhere, and that `name` builds."""
    model = GCCSClassifier(network, Simplex(len(class_names)), normalize=preprocessing)
    tensors, config = contents(model, shape)
    training: dict[str, Any] = {"model": name, "input_shape": shape, "class_names": class_names}
    if preprocessing.resizing:
        training["file_format"] = {"resize": preprocessing.resizing.mode}
    if getattr(network, "transform_input", False):
        training["transform_input"] = True
    config |= {"baseline": True, "recipe": None, "training": training}
    return checkpoint_bytes(tensors, config)


def without_normalisation(model: nn.Module) -> nn.Module:
    """Return the network inside a loaded checkpoint, or any other model as it is."""
    return model.backbone if isinstance(model, GCCSClassifier | PlainClassifier) else model


def inner_preprocessing(model: nn.Module) -> Preprocessing:
    """Return the steps that `without_normalisation` takes off."""
    layer = None if without_normalisation(model) is model else model.normalize
    if not isinstance(layer, Normalize):
        return Preprocessing()
    mean, std = (tuple(part.flatten().tolist()) for part in (layer.mean, layer.std))
    return Preprocessing((mean, std), layer.order is not None)


@dataclass(frozen=True)
class Origin:
    """Holds a checkpoint's config, and what the command that trained it recorded there."""

    config: dict[str, Any]
    needs_backbone: bool
    dataset: str | None = None
    shape: Shape | None = None
    class_names: tuple[str, ...] | None = None
    trained_on: ImageRecord | None = None
    file_format: FileFormat = field(default_factory=FileFormat)
    probed_size: Size | None = None  # The last image size that a wrapped model saw.


def origin_of(path: Path, config: dict[str, Any]) -> Origin:
    """Return what the config of the checkpoint at `path` says about its training."""
    try:
        if not (training := config.get("training")):
            shape = config.get("input_shape") or [1]
            check_image_shape(shape, "It")
            probed = (shape[1], shape[2]) if len(shape) == 3 else None
            return Origin(config, needs_backbone=not config["recipe"], probed_size=probed)
        channels, height, width = training["input_shape"]
        check_classes(len(training["class_names"]), "It")
        check_image_shape((channels, height, width), "It")
        return Origin(
            config,
            # A name with a colon would import code or reach a hub, which a file must not cause.
            needs_backbone=not config["recipe"] and ":" in training["model"],
            dataset=training.get("dataset"),
            shape=(channels, height, width),
            class_names=tuple(map(str, training["class_names"])),
            trained_on=ImageRecord.read(training, path),
            file_format=FileFormat(**training.get("file_format", {})),
        )
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from error
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} has a damaged config ({error!r}).") from error


def hardened_checkpoint(origin: Origin, model: nn.Module, trained_on: ImageRecord) -> bytes:
    """Return a checkpoint of a model that came from `origin`. `trained_on` has all its images."""
    parts = model.get_submodule("normalize"), without_normalisation(model)
    tensors, config = contents(reassembled(*parts, origin.config))
    config["baseline"] = True  # Its outputs no longer follow GCCS's targets.
    if training := origin.config.get("training"):
        config["training"] = _public(training) | {"hardened": True}
        if origin.trained_on is not None:
            config["training"] |= trained_on.stored()
    return checkpoint_bytes(tensors, config)


def restore_checkpoint(
    file: WeightsFile, origin: Origin, backbone: nn.Module | None, transform: Transform | None
) -> nn.Module:
    """Build the model that a checkpoint describes, on the CPU and in eval mode."""
    path, tensors, config = file.path, file.content, origin.config
    training = config.get("training") or {}
    transform_name = training.get("transform")
    if transform_name and transform is None:
        raise ValueError(
            f"{path} was trained through the transform {transform_name}, and a file never imports "
            "code. Call gccs_bench.load(path, transform=...). For a command, return that from a "
            "function, and name it as module:function."
        )
    if transform is not None and not transform_name:
        raise ValueError(f"{path} was trained without a transform.")
    is_named = not config["recipe"] and not origin.needs_backbone
    if backbone is None and is_named and origin.shape and origin.class_names:
        build = partial(build_network, training["model"], origin.shape, len(origin.class_names))
        try:
            with torch.random.fork_rng(devices=[]):
                backbone = built_within(build, stored_values(tensors))
        except ValueError as error:
            raise ValueError(f"Cannot load {path}. {error}") from error
    if backbone is not None and training.get("transform_input"):
        backbone.transform_input = True  # type: ignore[assignment]
    if transform is not None and backbone is not None:
        normalize = Normalize.stored_in(tensors, "backbone.normalize.") or nn.Identity()
        first = PixelTransform(transform, str(transform_name))
        backbone = TransformedNetwork(first, normalize, backbone)
    model: Any = rebuild(path, tensors, config, backbone)
    if config.get("baseline"):
        model = PlainClassifier(model.normalize, model.backbone).eval()
    model.class_names, model.input_shape = origin.class_names, origin.shape
    return model


WEIGHTS, CHECKPOINT, MODEL_FOLDER = "weights.safetensors", "checkpoint.safetensors", "model"
_VERSION = 1
# A file must not point outside its own folder.
MODEL_PATH = re.compile(rf"{re.escape(CHECKPOINT)}|{MODEL_FOLDER}(/(?!\.\.$)[^/\\]+)?")


@dataclass(frozen=True)
class Hardened:
    """The record in a hardened model's weights. docs/formats.md describes each field."""

    model: str | None  # The copy in the format that was given. A function's model has none.
    network: str | None
    weights_key: str | None
    given_sha256: str | None
    statistics: tuple[Numbers, Numbers] | None  # For the weights' own network, with no wrapper.
    bgr: bool
    transform_input: bool
    image_size: Size | None  # None where the model's own pipeline resizes.
    file_format: FileFormat
    class_names: list[str]
    trained_on: dict[str, str]
    chosen_on: dict[str, str]
    format_version: int = _VERSION
    file: Path | None = field(default=None, compare=False)  # It was read from there. Not stored.

    def __post_init__(self) -> None:
        if self.model is not None and not MODEL_PATH.fullmatch(self.model):
            raise ValueError(f"it names the model {self.model!r}")
        if self.statistics:
            checked_statistics(self.statistics)
        check_classes(len(self.class_names), "It")
        check_image_shape((1, *(self.image_size or (1, 1))), "It")

    def training_images(self) -> ImageRecord:
        return ImageRecord.read(self.trained_on, self.file) or ImageRecord(frozenset())

    def validation_images(self) -> ImageRecord:
        return ImageRecord.read(self.chosen_on, self.file) or ImageRecord(frozenset())

    def metadata(self) -> dict[str, str]:
        stored = {key: value for key, value in vars(self).items() if key != "file"}
        return {"format": "pt", METADATA_KEY: to_json(stored)}


def hardened_record(file: WeightsFile) -> Hardened | None:
    """Return the record in the metadata of these weights, if hardening wrote them."""
    if METADATA_KEY not in file.metadata:
        return None
    try:
        plain = json.loads(file.metadata[METADATA_KEY])
        if (version := plain["format_version"]) <= _VERSION:
            return replace(from_json(Hardened, plain), file=file.path)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"The record of hardening in {file.path} is damaged.") from error
    raise ValueError(
        f"{file.path} has format version {version}, newer than this release's {_VERSION}. Upgrade "
        "gccs-plugin."
    )

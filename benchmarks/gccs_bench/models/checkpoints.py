"""Writing and restoring this project's checkpoints, and the record in hardened weights."""

import json
import re
from collections.abc import Mapping, Sequence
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
    read_config,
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

from ..data.image_record import ImageRecord
from ..options.sections import FileFormat
from ..storage.records import from_json, public_argument, to_json
from .networks import PixelTransform, Transform, TransformedNetwork, build_network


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


def hardened_checkpoint(source: Path, model: nn.Module, trained_on: ImageRecord) -> bytes:
    """Return a checkpoint of a model that came from `source`, and has since seen more images."""
    old = read_config(source)
    assert old is not None
    parts = model.get_submodule("normalize"), without_normalisation(model)
    tensors, config = contents(reassembled(*parts, old))
    config["baseline"] = True  # Its outputs no longer follow GCCS's targets.
    if training := old.get("training"):
        config["training"] = _public(training) | {"hardened": True}
        if (earlier := origin_of(source, old).trained_on) is not None:
            config["training"] |= (earlier | trained_on).stored()
    return checkpoint_bytes(tensors, config)


@dataclass(frozen=True)
class Origin:
    """What a checkpoint says about its training. `gccs_plugin.save` records none of it."""

    needs_backbone: bool
    dataset: str | None = None
    shape: tuple[int, int, int] | None = None
    classes: int | None = None
    trained_on: ImageRecord | None = None
    file_format: FileFormat = field(default_factory=FileFormat)
    probed_size: tuple[int, int] | None = None  # The last image size that a wrapped model saw.


def origin_of(path: Path, config: dict[str, Any]) -> Origin:
    """Return what the config of the checkpoint at `path` says about its training."""
    try:
        if not (training := config.get("training")):
            shape = config.get("input_shape") or [1]
            check_image_shape(shape, "It")
            probed = (shape[1], shape[2]) if len(shape) == 3 else None
            return Origin(needs_backbone=not config["recipe"], probed_size=probed)
        (channels, height, width), classes = training["input_shape"], len(training["class_names"])
        check_classes(classes, "It")
        check_image_shape((channels, height, width), "It")
        trained_on = ImageRecord.read(training, path)
        choices = FileFormat(**training.get("file_format", {}))
        # A name with a colon would import code or reach a hub, which a file must not cause.
        needs_backbone = not config["recipe"] and ":" in training["model"]
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from error
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} has a damaged config ({error!r}).") from error
    return Origin(
        needs_backbone,
        training.get("dataset"),
        (channels, height, width),
        classes,
        trained_on,
        choices,
    )


def restore_checkpoint(
    path: Path,
    tensors: dict[str, Tensor],
    config: dict[str, Any],
    origin: Origin,
    *,
    backbone: nn.Module | None = None,
    transform: Transform | None = None,
) -> nn.Module:
    """Build the model that a checkpoint's contents describe, on the CPU and in eval mode."""
    class_names = None
    transform_name = (config.get("training") or {}).get("transform")
    if transform_name and transform is None:
        raise ValueError(
            f"{path} was trained through the transform {transform_name}, and a file never imports "
            "code. Call gccs_bench.load(path, transform=...). For a command, return that from a "
            "function, and name it as module:function."
        )
    if transform is not None and not transform_name:
        raise ValueError(f"{path} was trained without a transform.")
    if origin.shape and origin.classes:
        class_names = tuple(config["training"]["class_names"])
        if backbone is None and not config["recipe"] and not origin.needs_backbone:
            build = partial(
                build_network, config["training"]["model"], origin.shape, origin.classes
            )
            try:
                with torch.random.fork_rng(devices=[]):
                    backbone = built_within(build, stored_values(tensors))
            except ValueError as error:
                raise ValueError(f"Cannot load {path}. {error}") from error
        if backbone is not None and config["training"].get("transform_input"):
            backbone.transform_input = True  # type: ignore[assignment]
    if transform is not None and backbone is not None:
        normalize = Normalize.stored_in(tensors, "backbone.normalize.") or nn.Identity()
        backbone = TransformedNetwork(
            PixelTransform(transform, str(transform_name)), normalize, backbone
        )
    model: nn.Module
    model = wrapped = rebuild(path, tensors, config, backbone)
    if config.get("baseline"):
        model = PlainClassifier(wrapped.normalize, wrapped.backbone).eval()
    model.class_names, model.input_shape = class_names, origin.shape
    return model


WEIGHTS, CHECKPOINT, MODEL_FOLDER = "weights.safetensors", "checkpoint.safetensors", "model"
METADATA_KEY, _VERSION = "gccs_hardening", 1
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


def hardened_record(path: Path, metadata: Mapping[str, str]) -> Hardened | None:
    """Return the record in the metadata of the weights at `path`, if hardening wrote them."""
    if METADATA_KEY not in metadata:
        return None
    try:
        plain = json.loads(metadata[METADATA_KEY])
        if (version := plain["format_version"]) <= _VERSION:
            return replace(from_json(Hardened, plain), file=path)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"The record of hardening in {path} is damaged.") from error
    raise ValueError(
        f"{path} has format version {version}, newer than this release's {_VERSION}. Upgrade "
        "gccs-plugin."
    )

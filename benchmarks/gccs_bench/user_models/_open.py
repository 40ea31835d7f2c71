"""From what a user names on the command line to a model, and all that is known about it."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded
from gccs_plugin.preprocessing.inputs import Statistics, is_hugging_face
from gccs_plugin.torch_guards.modules import placement

from ..checkpoints import Origin, load, read_origin
from ..data import MAX_SIDE, Size
from ..models import build_network
from ._file import read_weights
from ._fitting import fit_weights
from ._published import (
    ClassNames,
    Preprocessing,
    download,
    own_class_names,
    own_preprocessing,
    usual_size,
)

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class ModelOptions:
    """What the flags say about a model."""

    network: str | None = None
    statistics: Statistics | None = None
    classes: list[str] | None = None
    weights_key: str | None = None


@dataclass(frozen=True)
class UserModel:
    network: nn.Module
    class_names: ClassNames | None = None
    preprocessing: Preprocessing | None = None
    is_published: bool = False  # Then its weights were trained with that preprocessing.
    origin: Origin | None = None  # For this project's own checkpoints.
    built_as: tuple[str, tuple[int, int, int]] | None = None  # For a file of plain weights.
    notes: list[str] = field(default_factory=list)


def open_model(
    target: str, options: ModelOptions, shape: tuple[int, int, int], classes: int
) -> UserModel:
    """`shape` and `classes` are the data's, for a network that must be built to fit it."""
    path, classes = Path(target).expanduser(), max(2, classes)
    if path.is_file():
        if origin := read_origin(path):
            return _checkpoint(path, origin, options, shape, classes)
        return _plain_weights(path, options, shape, classes)
    is_factory = ":" in target and not target.endswith(_FILE_SUFFIXES)
    if is_factory:
        network = build_network(target, shape, classes)
    elif _is_published(target, path):
        network = download(str(path))
    else:
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    try:
        own = own_preprocessing(network)
    except ValueError:
        if options.statistics is None:
            raise
        own = None
    return UserModel(
        network, own_class_names(network), own, not is_factory or is_hugging_face(network)
    )


def _is_published(target: str, path: Path) -> bool:
    """A mistyped path should not become a download."""
    import timm

    if path.is_dir():
        return (path / "config.json").is_file()
    if timm.is_model(target.removeprefix("timm/")) and not target.endswith(_FILE_SUFFIXES):
        return True
    looks_local = path.parent.is_dir() or target.endswith(_FILE_SUFFIXES)
    return bool(_HUB_NAME.fullmatch(target)) and not looks_local


def _checkpoint(
    path: Path, origin: Origin, options: ModelOptions, shape: tuple[int, int, int], classes: int
) -> UserModel:
    backbone = None
    if options.network and origin.needs_backbone:
        backbone = build_network(options.network, origin.shape or shape, origin.classes or classes)
    model = load(path, backbone=backbone)
    return UserModel(model, own_class_names(model), origin=origin)


def _plain_weights(
    path: Path, options: ModelOptions, shape: tuple[int, int, int], classes: int
) -> UserModel:
    if options.network is None:
        read_weights(path)  # A pickled model has a better message.
        raise ValueError(
            f"{path} holds weights but not their network. Name it, as in --model resnet18 or "
            "--model module:factory."
        )
    usual, size = usual_size(options.network), shape[1:]
    sizes: list[Size] = [size] if max(size) <= MAX_SIDE or ":" in options.network else []
    if usual and usual != size:
        sizes.insert(len(sizes) if size < usual else 0, usual)
    if not sizes:
        raise ValueError(f"Images of {size} are past the limit of {MAX_SIDE}. Pass --image-size.")
    fitted = fit_weights(path, options.network, shape[0], sizes, classes, options.weights_key)
    network = fitted.network
    return UserModel(
        network,
        own_class_names(network),
        own_preprocessing(network, fitted.name),
        built_as=(fitted.name, fitted.shape),
        notes=fitted.notes,
    )


def count_outputs(model: nn.Module, images: Tensor, source: str) -> int:
    """It also shows that the model runs on such images."""
    try:
        with torch.no_grad():
            return Guarded(model)(images.to(placement(model)[0])).shape[1]
    except (RuntimeError, AssertionError) as error:
        shape = tuple(images.shape[1:])
        raise ValueError(f"{source} fails on images of shape {shape}: {error}") from error

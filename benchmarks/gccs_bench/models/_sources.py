"""From what a user names on the command line to a network, and all that its files say about it."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from gccs_adapters.guard import as_module
from gccs_plugin.preprocessing.pipelines import own_preprocessing
from gccs_plugin.preprocessing.steps import Preprocessing, Resizing, Size
from gccs_plugin.torch_guards.libraries import is_hugging_face, stock_networks
from gccs_plugin.torch_guards.weights import is_untrained, weights_digest

from ..data import MAX_SIDE, Shape
from ..experiment import file_digest
from ..storage import public_path
from ._checkpoints import Origin, load, read_origin
from ._fitting import Fitted, fit_weights
from ._networks import build_network, timm_config
from ._options import ModelOptions
from ._published import (
    IMAGENET_CLASSES,
    ClassNames,
    download,
    own_class_names,
    published_by_torchvision,
    usual_in_torchvision,
    usual_size,
)
from ._stored import statistics_in, stored_class_names, stored_preprocessing
from ._weights_file import WeightsFile, read_weights

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@dataclass(frozen=True)
class ModelSource:
    name: str  # With no absolute path.
    network: nn.Module
    weights_sha256: str | None  # Of its file, or else of its state dict.
    class_names: list[ClassNames]  # Those with as many names as it has outputs count.
    own: Preprocessing | None = None  # That of its library's pipeline.
    is_published: bool = False  # Then its weights were trained with that pipeline.
    stored: Preprocessing | None = None  # What its file says that it was trained with.
    origin: Origin | None = None  # For this project's own checkpoints.
    built_as: tuple[str, Shape] | None = None  # For a file of plain weights.
    notes: list[str] = field(default_factory=list)


def load_source(target: str, options: ModelOptions, shape: Shape, classes: int) -> ModelSource:
    """`shape` and `classes` are the data's, for a network that must be built to fit it."""
    path, classes = Path(target).expanduser(), max(2, classes)
    if path.is_file():
        if origin := read_origin(path):
            return _checkpoint(path, origin, options, shape, classes)
        return _plain_weights(path, options, shape, classes)
    if names_factory(target):
        network = as_module(build_network(target, shape, classes))
        is_published = _looks_published(network)
    elif _is_published(target, path):
        # A hub's name keeps its forward slash on Windows too.
        network, is_published = download(str(path) if path.is_dir() else target), True
    else:
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    return ModelSource(
        public_path(path) if path.is_dir() else target,
        network,
        weights_digest(network),
        _listed(own_class_names(network)),
        _own_unless_stated(network, options),
        is_published,
    )


def names_factory(name: str) -> bool:
    if ":" not in name or name.endswith(_FILE_SUFFIXES):
        return False
    return not Path(name).expanduser().exists()


def _is_published(target: str, path: Path) -> bool:
    """A mistyped path should not become a download."""
    if path.is_dir():
        return (path / "config.json").is_file()
    if not target.endswith(_FILE_SUFFIXES) and timm_config(target):
        return True
    looks_local = path.parent.is_dir() or target.endswith(_FILE_SUFFIXES)
    return bool(_HUB_NAME.fullmatch(target)) and not looks_local


def _looks_published(model: nn.Module) -> bool:
    """A trained stock network with ImageNet's outputs is taken for the published one."""
    inside = stock_networks(model)
    if any(map(is_hugging_face, inside)):
        return True
    layers = [part for part in model.modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    has_imagenet_head = bool(inside and layers) and len(layers[-1].weight) == IMAGENET_CLASSES
    return has_imagenet_head and not is_untrained(model)


def _own_unless_stated(network: nn.Module, options: ModelOptions) -> Preprocessing | None:
    try:
        return own_preprocessing(network)
    except ValueError:
        if options.statistics is None:
            raise
        return None


def _checkpoint(
    path: Path, origin: Origin, options: ModelOptions, shape: Shape, classes: int
) -> ModelSource:
    backbone = None
    if options.network and origin.needs_backbone:
        backbone = build_network(options.network, origin.shape or shape, origin.classes or classes)
    model = load(path, backbone=backbone)
    own = None
    if size := origin.probed_size:  # Its normalisation is inside it, so only the size is left.
        usual = (
            None if origin.needs_backbone else own_preprocessing(model.get_submodule("backbone"))
        )
        fits = usual and usual.resizing and usual.resizing.size == size
        own = Preprocessing(resizing=usual.resizing if usual and fits else Resizing(size))
    names = _listed(own_class_names(model))
    return ModelSource(public_path(path), model, file_digest(path), names, own, origin=origin)


def _plain_weights(path: Path, options: ModelOptions, shape: Shape, classes: int) -> ModelSource:
    file = read_weights(path)
    if options.network is None:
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
    fitted = fit_weights(file, options.network, shape[0], sizes, classes, options.weights_key)
    network, sha256 = fitted.network, file_digest(path)
    own = published_by_torchvision(options.network, sha256)
    if own is None and not timm_config(fitted.name):
        own = usual_in_torchvision(fitted.name)
    return ModelSource(
        public_path(path),
        network,
        sha256,
        [*_listed(own_class_names(network)), *stored_class_names(file.settings)],
        own.for_channels(fitted.shape[0]) if own else _own_unless_stated(network, options),
        _looks_published(network),
        None if options.statistics and not fitted.bgr else _stored(file, fitted),
        built_as=(fitted.name, fitted.shape),
        notes=fitted.notes,
    )


def _stored(file: WeightsFile, fitted: Fitted) -> Preprocessing | None:
    found = fitted.statistics
    if not found and not fitted.is_from_wrap:
        found = [pair for one in file.settings for pair in statistics_in(one).values()]
        # A network with such buffers of its own applies them itself.
        found = [] if statistics_in(fitted.network.state_dict()) else found
    if stored := stored_preprocessing(found, file.path):
        return replace(stored, bgr=fitted.bgr)
    return Preprocessing() if fitted.is_from_wrap else None


def _listed(names: ClassNames | None) -> list[ClassNames]:
    return [names] if names else []

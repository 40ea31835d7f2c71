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
from ._adapters import ADAPTER_CONFIG, PeftAdapter, is_adapter
from ._checkpoints import Origin, load, read_origin
from ._fitting import Fitted, fit_weights
from ._hugging_face import read_hugging_face
from ._networks import build_network, networks_named, timm_config
from ._options import ModelOptions
from ._published import (
    IMAGENET_CLASSES,
    ClassNames,
    download_from_timm,
    own_class_names,
    published_by_torchvision,
    usual_in_torchvision,
    usual_sizes,
)
from ._stored import statistics_in, stored_class_names, stored_preprocessing
from ._timm_folder import is_timm_folder, read_timm_folder
from ._weights_file import WeightsFile, read_weights

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_TIMM_FOLDER = "local-dir:"  # As timm names one.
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
    target = target.removeprefix(_TIMM_FOLDER)
    path, classes = Path(target).expanduser(), max(2, classes)
    if path.is_file():
        if origin := read_origin(path):
            return _checkpoint(path, origin, options, shape, classes)
        return _plain_weights(path, options, shape, classes)
    notes: list[str] = []
    if names_factory(target):
        network = as_module(build_network(target, shape, classes))
        is_published = _looks_published(network)
    elif _is_published(target, path):
        network, notes = _from_library(_located(target), options, shape, classes)
        is_published = True
    else:
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    return ModelSource(
        public_path(path) if path.is_dir() else target,
        network,
        weights_digest(network),
        _listed(own_class_names(network)),
        _own_unless_stated(network, options),
        is_published,
        notes=notes,
    )


def names_factory(name: str) -> bool:
    if ":" not in name or name.endswith(_FILE_SUFFIXES) or name.startswith(_TIMM_FOLDER):
        return False
    return not Path(name).expanduser().exists()


def _is_published(target: str, path: Path) -> bool:
    """A mistyped path should not become a download."""
    if path.is_dir():
        return _describes_model(path)
    if not target.endswith(_FILE_SUFFIXES) and timm_config(target):
        return True
    looks_local = path.parent.is_dir() or target.endswith(_FILE_SUFFIXES)
    return bool(_HUB_NAME.fullmatch(target)) and not looks_local


def _describes_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def _located(name: str) -> str:
    """A hub's name keeps its forward slash on Windows too."""
    path = Path(name.removeprefix(_TIMM_FOLDER)).expanduser()
    return str(path) if path.is_dir() else name


def _from_timm(name: str, key: str | None) -> tuple[nn.Module, list[str]] | None:
    if Path(name).is_dir():
        return read_timm_folder(Path(name), key) if is_timm_folder(Path(name)) else None
    return (download_from_timm(name), []) if timm_config(name) else None


def _from_library(
    name: str, options: ModelOptions, shape: Shape, classes: int
) -> tuple[nn.Module, list[str]]:
    """The library that wrote it reads it. The list has the notes."""
    if (Path(name).is_dir() or not timm_config(name)) and is_adapter(name):
        return _adapted(PeftAdapter(name), options.network, shape, classes)
    return _from_timm(name, options.weights_key) or read_hugging_face(name)


def _adapted(
    adapter: PeftAdapter, stated: str | None, shape: Shape, classes: int
) -> tuple[nn.Module, list[str]]:
    base = _located(_base_name(adapter, stated))
    if names_factory(base) and base == stated:  # A file must not name code to import.
        network, notes = as_module(build_network(base, shape, classes)), list[str]()
    elif not adapter.base_name and (from_timm := _from_timm(base, None)):
        network, notes = from_timm
        adapter.resize_timm_head(network)
    else:
        network, notes = adapter.hugging_face_base(base), []
    shown = public_path(Path(base)) if Path(base).is_dir() else base
    return adapter.merged_into(network), [f"The adapter is merged into {shown}.", *notes]


def _base_name(adapter: PeftAdapter, stated: str | None) -> str:
    """In a table, --model may be meant for the other rows, and then it names no trained weights."""
    name = _located(stated or "")
    has_weights = stated and _is_published(name, Path(name)) and not name.startswith("torchvision/")
    if has_weights and not timm_config(name):
        return name
    if recorded := adapter.base_name:
        if _is_published(recorded, Path(recorded).expanduser()):
            return recorded
        raise ValueError(
            f"The base model of the adapter {adapter.name} is not at {recorded}. Give its folder "
            "or name with --model."
        )
    if names_factory(name) or (has_weights and "." in name):
        return name
    raise ValueError(
        f"The adapter {adapter.name} does not name its base model. Give that with --model: a "
        "folder, timm's name with its tag, or a module:function that returns it with its weights."
    )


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
        folder = f" Or give its folder, {path.parent}." if _describes_model(path.parent) else ""
        raise ValueError(
            f"{path} holds weights but not their network. Name it, as in --model resnet18 or "
            f"--model module:factory.{folder}"
        )
    name, sha256 = options.network, file_digest(path)
    if own := published_by_torchvision(name, sha256):
        name = f"torchvision/{name.removeprefix('torchvision/')}"
    candidates = [
        (one, size)
        for one in networks_named(name)
        for size in _sizes(one, shape[1:], bool(options.image_size))
    ]
    fitted = fit_weights(file, candidates, shape[0], classes, options.weights_key)
    network = fitted.network
    if own is None and not timm_config(fitted.name):
        own = usual_in_torchvision(fitted.name, network)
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


def _sizes(name: str, size: Size, is_stated: bool) -> list[Size]:
    """Those to build a network for, likeliest first. A transformer's weights fit only one."""
    usual = usual_sizes(name)
    own = [size] if is_stated or max(size) <= MAX_SIDE or ":" in name else []
    if not (usual or own):
        raise ValueError(f"Images of {size} are past the limit of {MAX_SIDE}. Pass --image-size.")
    return list(
        dict.fromkeys(own + usual if is_stated or size < next(iter(usual), size) else usual + own)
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

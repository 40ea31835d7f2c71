"""From what a user names on the command line to a network."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from gccs_adapters.guard import as_module
from gccs_plugin.preprocessing.pipelines import own_preprocessing
from gccs_plugin.preprocessing.steps import Preprocessing, Resizing, Size
from gccs_plugin.torch_guards.libraries import is_hugging_face, stock_networks
from gccs_plugin.torch_guards.modules import in_mode
from gccs_plugin.torch_guards.weights import is_untrained, weights_digest

from ..data import MAX_SIDE, Shape
from ..experiment import file_digest
from ..storage import public_path
from ._adapters import ADAPTER_CONFIG, PeftAdapter, is_adapter
from ._checkpoints import Origin, inner_preprocessing, load, read_origin, without_normalisation
from ._fitting import Fitted, fill_network, fit_weights
from ._hardened import HardenedPath, find_hardened
from ._hugging_face import read_hugging_face
from ._model_source import Kind, ModelSource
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


def load_source(target: str, options: ModelOptions, shape: Shape, classes: int) -> ModelSource:
    """`shape` and `classes` are the data's, for a network that must be built to fit it."""
    target, classes = target.removeprefix(_TIMM_FOLDER), max(2, classes)
    if found := find_hardened(target):
        source = _hardened(found, options, shape)
        return replace(source, name=public_path(Path(target).expanduser()))
    return _source(target, options, shape, classes)


def source_in_memory(network: nn.Module) -> ModelSource:
    """It is taken as it is, so no library's pipeline is put in front of it."""
    names = _listed(own_class_names(network))
    return ModelSource(type(network).__name__, network, weights_digest(network), names)


def _source(
    target: str, options: ModelOptions, shape: Shape, classes: int, ancestor: str | None = None
) -> ModelSource:
    """`ancestor` is the digest of the file that a hardened model was made from."""
    path = Path(target).expanduser()
    if path.is_file():
        if origin := read_origin(path):
            return _checkpoint(path, origin, options, shape, classes)
        return _plain_weights(path, options, shape, classes, ancestor)
    if names_factory(target):
        network = as_module(build_network(target, shape, classes))
        return _built(target, network, options, _looks_published(network))
    if not _is_published(target, path):
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    return _from_library(_located(target), options, shape, classes)


def _built(name: str, network: nn.Module, options: ModelOptions, is_published: bool) -> ModelSource:
    return ModelSource(
        _shown(name),
        network,
        weights_digest(network),
        _listed(own_class_names(network)),
        _own_unless_stated(network, options),
        is_published,
        location=name,
    )


def _shown(name: str) -> str:
    return public_path(Path(name)) if Path(name).is_dir() else name


def _hardened(found: HardenedPath, options: ModelOptions, shape: Shape) -> ModelSource:
    """As the model that it was made from was opened."""
    path, record = found
    classes, network = len(record.class_names), options.network or record.network
    if options.network is None and (":" in (network or "") or record.model is None):
        raise ValueError(
            f"{path} needs the function that builds its network, and a file never imports code. "
            f"Pass --model {network or 'module:function'}."
        )
    is_copy = record.model is not None and path.as_posix().endswith(record.model)
    key = options.weights_key or (record.weights_key if is_copy else None)
    statistics = options.statistics or record.statistics
    options = replace(options, network=network, weights_key=key, statistics=statistics)
    if record.model is None and network and names_factory(network):
        source = _source(network, options, shape, classes)
        advice = "Name the function that built the model which was hardened."
        file, inside = read_weights(path), without_normalisation(source.network)
        with in_mode(inside, training=True):  # Some layers keep a cache in eval mode.
            fill_network(file, inside, None, network, advice)
        source = replace(source, weights_sha256=file_digest(path))
    else:
        source = _source(str(path), options, shape, classes, record.given_sha256)
    if hasattr(inside := without_normalisation(source.network), "transform_input"):
        inside.transform_input = record.transform_input  # type: ignore[assignment]
    inner = inner_preprocessing(source.network)
    stored = Preprocessing(
        None if inner.statistics else record.statistics, record.bgr != inner.bgr, "as in hardening"
    )
    names = [[[name] for name in record.class_names]]
    return replace(source, class_names=names, stored=stored, hardened=record)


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


def _from_library(name: str, options: ModelOptions, shape: Shape, classes: int) -> ModelSource:
    """The library that wrote it reads it."""
    unmerged = None
    if (Path(name).is_dir() or not timm_config(name)) and is_adapter(name):

        def unmerged() -> nn.Module:
            return _adapted(PeftAdapter(name), options.network, shape, classes)[0]

        adapted, notes = _adapted(PeftAdapter(name), options.network, shape, classes)
        kind, network = Kind.ADAPTER, adapted.merge_and_unload()
    elif from_timm := _from_timm(name, options.weights_key):
        kind, (network, notes) = Kind.TIMM, from_timm
    else:
        kind, (network, notes) = Kind.HUGGING_FACE, read_hugging_face(name)
    source = _built(name, network, options, is_published=True)
    return replace(source, notes=notes, kind=kind, unmerged=unmerged)


def _adapted(
    adapter: PeftAdapter, stated: str | None, shape: Shape, classes: int
) -> tuple[Any, list[str]]:
    base = _located(_base_name(adapter, stated))
    if names_factory(base) and base == stated:  # A file must not name code to import.
        network, notes = as_module(build_network(base, shape, classes)), list[str]()
    elif not adapter.base_name and (from_timm := _from_timm(base, None)):
        network, notes = from_timm
        adapter.resize_timm_head(network)
    else:
        network, notes = adapter.hugging_face_base(base), []
    return adapter.on(network), [f"The adapter's base model is {_shown(base)}.", *notes]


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
    source = ModelSource(public_path(path), model, file_digest(path), names, own, origin=origin)
    return replace(source, kind=Kind.CHECKPOINT, location=str(path))


def _plain_weights(
    path: Path, options: ModelOptions, shape: Shape, classes: int, ancestor: str | None
) -> ModelSource:
    file = read_weights(path)
    if options.network is None:
        folder = f" Or give its folder, {path.parent}." if _describes_model(path.parent) else ""
        raise ValueError(
            f"{path} holds weights but not their network. Name it, as in --model resnet18 or "
            f"--model module:factory.{folder}"
        )
    name, sha256 = options.network, file_digest(path)
    if own := published_by_torchvision(name, ancestor or sha256):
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
        kind=Kind.WEIGHTS,
        location=str(path),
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

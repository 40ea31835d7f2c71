"""Build the network that a user names, and put its weights into it."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gccs_adapters.guard import as_module
from gccs_plugin import GCCSClassifier
from gccs_plugin._support.networks import in_mode, is_hugging_face, is_untrained, stock_networks
from gccs_plugin._support.pipelines import own_preprocessing
from gccs_plugin._support.preprocessing import Preprocessing, Resizing, Size

from ..data.dataset import Shape
from ..data.image_files import MAX_SIDE
from ..storage.records import public_path, weights_digest
from .checkpoints import Hardened, inner_preprocessing, restore_checkpoint, without_normalisation
from .files import TIMM_FOLDER, Kind, ModelFiles, ModelOptions, ModelSource, describes_model
from .fitting import Builder, Fitted, fill_network, fit_weights
from .networks import build_network, call_factory, networks_named, timm_config
from .published import (
    IMAGENET_CLASSES,
    PeftAdapter,
    is_adapter,
    own_class_names,
    published_by_torchvision,
    read_hugging_face,
    usual_in_torchvision,
    usual_sizes,
)
from .stored import ClassNames, chained, statistics_in, stored_class_names, stored_preprocessing
from .timm_files import TimmRun, from_timm
from .weights_file import WeightsFile, found_near

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def load_source(
    target: str | ModelFiles, options: ModelOptions, shape: Shape, classes: int | None
) -> ModelSource:
    """Open a model. `shape` and `classes` are the data's, for a network that is built to fit it."""
    files = ModelFiles.read(target)
    if files.hardened:
        source = _hardened(files, files.hardened, options, shape)
        return replace(source, name=public_path(Path(files.target).expanduser()))
    return _source(files, options, shape, classes and max(2, classes))


def source_in_memory(network: nn.Module) -> ModelSource:
    """Take a network as it is, with no library's preprocessing in front of it."""
    names = _listed(own_class_names(network))
    return ModelSource(type(network).__name__, network, weights_digest(network), names)


def _source(
    files: ModelFiles, options: ModelOptions, shape: Shape, classes: int | None
) -> ModelSource:
    target, path = files.location, Path(files.location).expanduser()
    if files.origin:
        return _checkpoint(files, options, shape, classes or 2)
    if files.file:
        given_sha256 = files.hardened.given_sha256 if files.hardened else None
        return _plain_weights(files.file, options, shape, classes or 2, given_sha256)
    if names_factory(target):
        return _from_function(target, options, shape, classes)
    if not _is_published(target, path):
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    return _from_library(_located(target), options, shape, classes)


def _called(function: str, shape: Shape, classes: int | None) -> nn.Module:
    """Call the user's function. Without data, it is left to its own defaults."""
    return as_module(build_network(function, shape, classes) if classes else call_factory(function))


def _from_function(
    name: str, options: ModelOptions, shape: Shape, classes: int | None
) -> ModelSource:
    network = _called(name, shape, classes)
    source = _built(name, network, options, is_published=_looks_published(network))
    # A wrapped model takes images in [0, 1], whatever the network inside it was published with.
    is_wrapped = any(isinstance(part, GCCSClassifier) for part in network.modules())
    return replace(source, stored=Preprocessing()) if is_wrapped else source


def _built(
    name: str, network: nn.Module, options: ModelOptions, *, is_published: bool
) -> ModelSource:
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


def _hardened(
    files: ModelFiles, record: Hardened, options: ModelOptions, shape: Shape
) -> ModelSource:
    """Open a hardened model in the way that the model it was made from was opened."""
    path, weights = Path(files.location), files.hardened_weights
    assert weights is not None
    classes, network = len(record.class_names), options.network
    if network is None and options.backbone is None:
        network = record.network and found_near(record.network, weights.path.parent)
        if ":" in (record.network or "") or record.model is None:
            raise ValueError(
                f"{path} needs the function that builds its network, and a file never imports "
                f"code. Pass --model {network or 'module:function'}."
            )
    is_copy = record.model is not None and path.as_posix().endswith(record.model)
    key = options.weights_key or (record.weights_key if is_copy else None)
    statistics = options.statistics or record.statistics
    options = replace(options, network=network, weights_key=key, statistics=statistics)
    if record.model is None and network and names_factory(network):
        source = _from_function(network, options, shape, classes)
        advice = "Name the function that built the model which was hardened."
        inside = without_normalisation(source.network)
        with in_mode(inside, training=True):  # Some layers keep a cache in eval mode.
            fill_network(weights, inside, None, network, advice)
        source = replace(source, weights_sha256=weights.sha256)
    else:
        source = _source(files, options, shape, classes)
    if source.base:
        _check_base(source, weights)
    if hasattr(inside := without_normalisation(source.network), "transform_input"):
        inside.transform_input = record.transform_input  # type: ignore[assignment]
    inner = inner_preprocessing(source.network)
    stored = Preprocessing(
        None if inner.statistics else record.statistics, record.bgr != inner.bgr, "as in hardening"
    )
    names = [[[name] for name in record.class_names]]
    return replace(source, class_names=names, stored=stored, hardened=record)


def _check_base(source: ModelSource, merged: WeightsFile) -> None:
    """Compare a hardened adapter with its merged weights, since its base is known by name only."""
    for name, weight in source.network.state_dict().items():
        stored = merged.weights[""].get(name, weight)
        if stored.shape != weight.shape or not torch.allclose(stored, weight, 1e-2, 1e-3):
            raise ValueError(
                f"{source.base} is not the base model on which {source.location} was hardened: "
                f"{name} differs. Give the right one's folder or name with --model."
            )


def names_factory(name: str) -> bool:
    """Return whether `name` is a user's `module:function`, and not a file."""
    if ":" not in name or name.endswith(_FILE_SUFFIXES) or name.startswith(TIMM_FOLDER):
        return False
    return not Path(name).expanduser().exists()


def _is_published(target: str, path: Path) -> bool:
    """Return whether `target` is a library's folder or a hub's name, and not a mistyped path."""
    if path.is_dir():
        return describes_model(path)
    if not target.endswith(_FILE_SUFFIXES) and timm_config(target):
        return True
    looks_local = path.parent.is_dir() or target.endswith(_FILE_SUFFIXES)
    return bool(_HUB_NAME.fullmatch(target)) and not looks_local


def _located(name: str) -> str:
    """Expand the path of a folder. A hub's name is left alone, to keep its slash on Windows."""
    path = Path(name.removeprefix(TIMM_FOLDER)).expanduser()
    return str(path) if path.is_dir() else name


def _from_library(
    name: str, options: ModelOptions, shape: Shape, classes: int | None
) -> ModelSource:
    """Open a folder, or a name on a hub, with the library that wrote it."""
    unmerged, base = None, None
    if (Path(name).is_dir() or not timm_config(name)) and is_adapter(name):
        adapter = PeftAdapter(name)
        base = _located(_base_name(adapter, options.network))
        unmerged = partial(_adapted, adapter, base, options.network, shape, classes)
        kind, network = Kind.ADAPTER, unmerged().merge_and_unload()
        notes = [f"The adapter's base model is {_shown(base)}."]
    elif opened := from_timm(name, options.weights_key):
        kind, (network, notes) = Kind.TIMM, opened
    else:
        kind, (network, notes) = Kind.HUGGING_FACE, read_hugging_face(name)
    source = _built(name, network, options, is_published=True)
    return replace(source, notes=notes, kind=kind, unmerged=unmerged, base=base)


def _adapted(
    adapter: PeftAdapter, base: str, stated: str | None, shape: Shape, classes: int | None
) -> Any:
    if names_factory(base) and base == stated:  # A file must not name code to import.
        network = _called(base, shape, classes)
    elif not adapter.base_name and (opened := from_timm(base, None)):
        network, _ = opened
        adapter.resize_timm_head(network)
    else:
        network = adapter.hugging_face_base(base)
    return adapter.on(network)


def _base_name(adapter: PeftAdapter, stated: str | None) -> str:
    """Return the adapter's base. A --model without trained weights is for a table's other rows."""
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
    """Return whether this is a trained library network with ImageNet's 1,000 outputs."""
    inside = stock_networks(model)
    if any(map(is_hugging_face, inside)):
        return True
    layers = [part for part in model.modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    has_imagenet_head = bool(inside and layers) and len(layers[-1].weight) == IMAGENET_CLASSES
    return has_imagenet_head and not is_untrained(model)


def _own_unless_stated(network: nn.Module, options: ModelOptions) -> Preprocessing | None:
    """Return the preprocessing that the network's library provides.

    If that cannot be read, it is an error only when the user has given no mean and std.
    """
    try:
        return own_preprocessing(network)
    except ValueError:
        if options.statistics is None:
            raise
        return None


def _checkpoint(
    files: ModelFiles, options: ModelOptions, shape: Shape, classes: int
) -> ModelSource:
    file, origin, backbone = files.file, files.origin, options.backbone
    assert file and origin
    if options.network and origin.needs_backbone:
        outputs = len(origin.class_names) if origin.class_names else classes
        backbone = build_network(options.network, origin.shape or shape, outputs)
    model = restore_checkpoint(file, origin, backbone, options.transform)
    own = None
    if size := origin.probed_size:  # Its normalisation is inside it, so only the size is left.
        usual = None if origin.needs_backbone else own_preprocessing(without_normalisation(model))
        fits = usual and usual.resizing and usual.resizing.size == size
        own = Preprocessing(resizing=usual.resizing if usual and fits else Resizing(size))
    names = _listed(own_class_names(model))
    source = ModelSource(public_path(file.path), model, file.sha256, names, own, origin=origin)
    return replace(source, kind=Kind.CHECKPOINT, location=str(file.path))


def _plain_weights(
    file: WeightsFile, options: ModelOptions, shape: Shape, classes: int, given_sha256: str | None
) -> ModelSource:
    """Open a file of weights. `given_sha256` is that of the file it was hardened from, if any."""
    run, name, own = TimmRun.stored_in(file), options.network, None
    build: Builder = build_network
    if run and run.network and run.is_network(name):
        names, build = [run.network], run.build
    elif name is None:
        parent = file.path.parent
        folder = f" Or give its folder, {parent}." if describes_model(parent) else ""
        raise ValueError(
            f"{file.path} holds weights but not their network. Name it, as in --model resnet18 or "
            f"--model module:factory.{folder}"
        )
    elif own := published_by_torchvision(name, given_sha256 or file.sha256):
        names = [f"torchvision/{name.removeprefix('torchvision/')}"]
    else:
        names = networks_named(name)
    size, is_stated = (run.image_size, True) if run else (shape[1:], bool(options.image_size))
    candidates = [
        (network_name, tried)
        for network_name in names
        for tried in _sizes(network_name, size, is_stated=is_stated)
    ]
    fitted = fit_weights(file, candidates, shape[0], classes, options.weights_key, build)
    network = fitted.network
    if run:
        run.describe(network, was_wrapped=fitted.is_from_wrap)
    elif own is None and not timm_config(fitted.name):
        own = usual_in_torchvision(fitted.name, network)
    own = own.for_channels(fitted.shape[0]) if own else _own_unless_stated(network, options)
    is_needed = fitted.bgr or not options.statistics
    return ModelSource(
        public_path(file.path),
        network,
        file.sha256,
        [*_listed(own_class_names(network)), *stored_class_names(file.settings.values())],
        own,
        bool(run) or _looks_published(network),
        _stored(file, fitted, own if run else None) if is_needed else None,
        was_told_normalisation=fitted.is_from_wrap or bool(run and run.network),
        # A name alone would not rebuild a network that was given other arguments.
        built_as=None if run and run.arguments else (fitted.name, fitted.shape),
        notes=fitted.notes,
        kind=Kind.WEIGHTS,
        location=str(file.path),
    )


def _sizes(name: str, size: Size, *, is_stated: bool) -> list[Size]:
    """Return the image sizes to build for, the likeliest first. A transformer fits only one."""
    usual = usual_sizes(name)
    own = [size] if is_stated or max(size) <= MAX_SIDE or ":" in name else []
    if not (usual or own):
        raise ValueError(f"Images of {size} are past the limit of {MAX_SIDE}. Pass --image-size.")
    is_own_likelier = is_stated or not usual or size < usual[0]
    return list(dict.fromkeys(own + usual if is_own_likelier else usual + own))


def _stored(
    file: WeightsFile, fitted: Fitted, loader: Preprocessing | None
) -> Preprocessing | None:
    """Return the normalisation that a file records. `loader` has that of timm's data loader."""
    found = list(fitted.statistics)
    # A network with such buffers of its own applies them itself.
    if not (found or fitted.is_from_wrap or loader or statistics_in(fitted.network.state_dict())):
        for settings in file.settings.values():
            found += statistics_in(settings).values()
    stored = stored_preprocessing(found, file.path)
    if loader and loader.statistics:
        both = chained(loader.statistics, stored.statistics if stored else None)
        stored = Preprocessing(both, source=f"as in the run of timm that wrote {file.path.name}")
    if stored:
        return replace(stored, bgr=fitted.bgr)
    return Preprocessing() if fitted.is_from_wrap or loader else None


def _listed(names: ClassNames | None) -> list[ClassNames]:
    return [names] if names else []

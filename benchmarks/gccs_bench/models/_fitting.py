"""Putting a file's weights into the network that a name stands for: all of them, or none."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import nn

from gccs_plugin import wrap
from gccs_plugin.arguments.checks import check_choice
from gccs_plugin.checkpoint import SETTINGS_KEYS
from gccs_plugin.preprocessing.normalize import Numbers
from gccs_plugin.preprocessing.steps import Size
from gccs_plugin.storage.limits import check_classes
from gccs_plugin.torch_guards.libraries import is_torchvision
from gccs_plugin.torch_guards.weights import load_weights

from ..data import Shape
from ._networks import build_network, same_name_in_torchvision, timm_config
from ._stored import statistics_in
from ._weights_file import Weights, WeightsFile

# What DistributedDataParallel, torch.compile and activation checkpointing add to a name.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
_COUNTERS = ("num_batches_tracked", "n_averaged")  # No prediction depends on these.
_AUXILIARY = re.compile(r"(.*\.)?(aux1|aux2|AuxLogits)\.")  # torchvision's, for training alone.
_LOSS_OR_METRIC = re.compile(r"[^.]*(criterion|loss|metric)[^.]*\.")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|teacher)(?![a-z])", re.IGNORECASE)
_ORDER = "normalize.order"  # Where `wrap` reverses the channels.
_NAMED = 5


@dataclass(frozen=True)
class Fitted:
    network: nn.Module
    name: str
    shape: Shape
    notes: list[str]
    statistics: list[tuple[Numbers, Numbers]]  # Those that lie among the weights.
    bgr: bool
    is_from_wrap: bool  # Then those are all that there is to its normalisation.


@dataclass(frozen=True)
class _Set:
    """One network's weights, under the network's own names."""

    weights: Weights
    extra: Weights
    auxiliary: Weights


def fit_weights(
    file: WeightsFile, name: str, channels: int, sizes: list[Size], classes: int, key: str | None
) -> Fitted:
    """The file decides the numbers of classes and channels, and which of `sizes` is right."""
    path, failures = file.path, []
    wrapped = next(filter(_is_from_wrap, file.weights.values()), None)
    sources = filter(None, (name, same_name_in_torchvision(name)))
    for source, size, build in product(sources, sizes, _builders(wrapped)):
        with torch.random.fork_rng(devices=[]):
            if (network := build(source, (channels, *size), classes)) is None:
                continue
            sets = dict(_sets(file.weights, list(network.state_dict())))
            found = sets[chosen := _chosen(sets, key)]
            wanted = _wanted(network, found.weights, channels, classes)
            check_classes(wanted[1], path)
            if wanted != (channels, classes):
                network = build(source, (wanted[0], *size), wanted[1]) or network
        if faults := _faults(network, found):
            failures.append(faults)
            continue
        load_weights(network, network.state_dict() | found.weights)
        _keep_auxiliary_heads(network, found.auxiliary)
        if (
            is_torchvision(network, "GoogLeNet", "Inception3")
            and ":" not in source
            and wanted[0] == 3
        ):
            network.transform_input = True  # type: ignore[assignment]
        statistics = list(statistics_in(found.extra).values())
        bgr = any(name.endswith(_ORDER) for name in found.extra)
        notes = _notes(path, chosen, sets)
        return Fitted(network, source, (wanted[0], *size), notes, statistics, bgr, bool(wrapped))
    faults = min(failures, key=lambda faults: sum(map(len, faults.values())))
    listed = (f"{kind}: {_some(names)}" for kind, names in faults.items())
    raise ValueError(
        f"The weights in {path} do not fit {name}. {'. '.join(listed)}. Name their network with "
        "--model, as module:factory if it is your own."
    )


def _keep_auxiliary_heads(network: nn.Module, weights: Weights) -> None:
    """As the file has them, whatever their size, so that a state dict has the user's own keys."""
    for name, head in list(network.named_modules()):
        if not _AUXILIARY.fullmatch(f"{name}."):
            continue
        if any(key.startswith(f"{name}.") for key in weights):
            for key, tensor in head.state_dict(prefix=f"{name}.", keep_vars=True).items():
                tensor.data = weights.get(key, tensor).detach().to(tensor.dtype, copy=True)
        elif is_torchvision(owner := network.get_submodule(name.rpartition(".")[0])):
            setattr(owner, name.rpartition(".")[2], None)


def _is_from_wrap(weights: Weights) -> bool:
    names = [*map(_bare, weights), *map(_bare, getattr(weights, "_metadata", None) or ())]
    has_normalize = any(f".{name}".endswith((".normalize", ".normalize.mean")) for name in names)
    has_targets = any(name.endswith(SETTINGS_KEYS) for name in names)
    return (has_normalize or has_targets) and any(".backbone." in f".{name}" for name in names)


def _builders(wrapped: Weights | None) -> list[Callable[[str, Shape, int], nn.Module | None]]:
    """`wrap` replaces a network's head, and what follows it, or else adds a head."""
    if wrapped is None:
        return [build_network]
    added = (tensor for key, tensor in wrapped.items() if key.endswith("backbone.head.weight"))
    widths = [None, *(tensor.shape[-1] for tensor in added)][:2]
    return [*(partial(_as_wrapped, width=width) for width in widths), build_network]


def _as_wrapped(name: str, shape: Shape, classes: int, width: int | None) -> nn.Module | None:
    network = build_network(name, shape, 0 if width and timm_config(name) else classes)
    try:
        return wrap(network, classes, normalize=False, feature_width=width).backbone
    except ValueError:
        return None


def _scaling_keys(weights: Weights) -> set[str]:
    keys = {key for pair in statistics_in(weights) for key in pair}
    return keys | {key for key in weights if key.endswith(_ORDER)}


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _sets(stored: dict[str, Weights], keys: list[str]) -> Iterator[tuple[str, _Set]]:
    """A dict may hold the network under a prefix, such as Lightning's `model.`, or twice."""
    own = {_bare(key): key for key in keys if not _AUXILIARY.match(key)}
    matches: Counter[tuple[str, str]] = Counter()
    for place, weights in stored.items():
        for parts in (_bare(key).split(".") for key in weights):
            tails = (at for at in range(len(parts)) if ".".join(parts[at:]) in own)
            matches.update((place, "".join(f"{part}." for part in parts[:at])) for at in tails)
    # With no match at all, the largest dict is the one to find fault with.
    largest = max(stored, key=lambda place: len(stored[place]))
    most = max(matches.values(), default=0)
    found = [where for where, count in matches.items() if count > 0.6 * most] or [(largest, "")]
    for place, prefix in found:
        weights, extra, auxiliary = {}, {}, {}
        siblings = [other for at, other in found if at == place and other != prefix]
        for key, tensor in stored[place].items():
            bare = _bare(key)
            if bare.startswith(prefix) and bare.removeprefix(prefix) in own:
                weights[own[bare.removeprefix(prefix)]] = tensor
            elif _AUXILIARY.match(bare):
                auxiliary[bare.removeprefix(prefix)] = tensor
            elif not (
                bare.endswith((*_COUNTERS, *SETTINGS_KEYS))
                or (prefix and _LOSS_OR_METRIC.match(bare))
                or any(bare.startswith(one) and bare.removeprefix(one) in own for one in siblings)
            ):
                extra[key] = tensor
        yield f"{place}.{prefix}".strip(".") or "top", _Set(weights, extra, auxiliary)


def _chosen(sets: dict[str, _Set], key: str | None) -> str:
    if key is not None:
        check_choice("--weights-key", key, list(sets))
    return key or min(sets, key=lambda name: _AVERAGE.search(name) is not None)


def _notes(path: Path, chosen: str, sets: dict[str, _Set]) -> list[str]:
    others = ", ".join(name for name in sets if name != chosen)
    note = f"Weights: {chosen} in {path.name}. It also holds {others}; --weights-key chooses."
    return [note] if others else []


def _wanted(network: nn.Module, weights: Weights, channels: int, classes: int) -> tuple[int, int]:
    """The channels that the file's stem takes, and the classes that its head gives."""
    wanted_channels, wanted_classes = channels, classes
    for key, built in network.state_dict().items():
        ours, theirs = built.shape, weights.get(key, built).shape
        if ours != theirs and len(ours) == len(theirs):
            if ours[0] == classes and ours[1:] == theirs[1:]:
                wanted_classes = theirs[0]
            elif len(ours) == 4 and ours[1] == channels and theirs[1] in (1, 3):
                wanted_channels = theirs[1]
    return wanted_channels, wanted_classes


def _faults(network: nn.Module, found: _Set) -> dict[str, list[str]]:
    state, weights = network.state_dict(), found.weights
    faults = {
        "Missing": [
            key
            for key in state
            if key not in weights and not key.endswith(_COUNTERS) and not _AUXILIARY.match(key)
        ],
        "Extra": [key for key in found.extra if key not in _scaling_keys(found.extra)]
        + [key for key in weights if key not in state],
        "Misshapen": [
            f"{key} is {tuple(weights[key].shape)}, not {tuple(built.shape)}"
            for key, built in state.items()
            if key in weights and weights[key].shape != built.shape
        ],
        "Quantised or without values": [
            key
            for key, built in state.items()
            if key in weights
            and (
                weights[key].is_meta or weights[key].is_floating_point() < built.is_floating_point()
            )
        ],
    }
    return {kind: names for kind, names in faults.items() if names}


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more

"""Putting a file's weights into the network that a name stands for: all of them, or none."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from gccs_plugin.arguments.checks import check_choice
from gccs_plugin.storage.limits import check_classes

from ..data import Size
from ..models import build_network, same_name_in_torchvision
from ._file import Weights, read_weights

# What DistributedDataParallel, torch.compile and activation checkpointing add to a name.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
_COUNTERS = ("num_batches_tracked", "n_averaged")  # No prediction depends on these.
_LOSS_OR_METRIC = re.compile(r"[^.]*(criterion|loss|metric)[^.]*\.")
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|teacher)(?![a-z])", re.IGNORECASE)
_NAMED = 5


@dataclass(frozen=True)
class Fitted:
    network: nn.Module
    name: str
    shape: tuple[int, int, int]
    notes: list[str]


@dataclass(frozen=True)
class _Set:
    """One network's weights, under the network's own names."""

    weights: Weights
    extra: list[str]


def fit_weights(
    path: Path, name: str, channels: int, sizes: list[Size], classes: int, key: str | None
) -> Fitted:
    """The file decides the numbers of classes and channels, and which of `sizes` is right."""
    stored, failures = read_weights(path), []
    for source in filter(None, (name, same_name_in_torchvision(name))):
        for size in sizes:
            network = _fresh(source, (channels, *size), classes)
            sets = dict(_sets(stored, list(network.state_dict())))
            chosen = _chosen(sets, key)
            wanted = _wanted(network, sets[chosen].weights, channels, classes)
            check_classes(wanted[1], path)
            if wanted != (channels, classes):
                network = _fresh(source, (wanted[0], *size), wanted[1])
            if not (faults := _faults(network, sets[chosen])):
                network.load_state_dict(network.state_dict() | sets[chosen].weights)
                return Fitted(network, source, (wanted[0], *size), _notes(path, chosen, sets))
            failures.append(faults)
    faults = min(failures, key=lambda faults: sum(map(len, faults.values())))
    listed = (f"{kind}: {_some(names)}" for kind, names in faults.items())
    raise ValueError(f"The weights in {path} do not fit {name}. {'. '.join(listed)}.")


def _fresh(name: str, shape: tuple[int, int, int], classes: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        return build_network(name, shape, classes)


def _bare(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _sets(stored: dict[str, Weights], keys: list[str]) -> Iterator[tuple[str, _Set]]:
    """A dict may hold the network under a prefix, such as Lightning's `model.`, or twice."""
    own = {_bare(key): key for key in keys}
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
        weights, extra = {}, []
        siblings = [other for at, other in found if at == place and other != prefix]
        for key, tensor in stored[place].items():
            bare = _bare(key)
            if bare.startswith(prefix) and bare.removeprefix(prefix) in own:
                weights[own[bare.removeprefix(prefix)]] = tensor
            elif not (
                bare.endswith(_COUNTERS)
                or (prefix and _LOSS_OR_METRIC.match(bare))
                or any(bare.startswith(one) and bare.removeprefix(one) in own for one in siblings)
            ):
                extra.append(key)
        yield f"{place}.{prefix}".strip(".") or "top", _Set(weights, extra)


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
        "Missing": [key for key in state if key not in weights and not key.endswith(_COUNTERS)],
        "Extra": found.extra + [key for key in weights if key not in state],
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

"""Find one network's weights among all that a file holds."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from gccs_plugin.arguments.checks import check_choice
from gccs_plugin.checkpoint import SETTINGS_KEYS

from ._extra_keys import is_layer, is_unread, passed_over, some
from ._weights_file import Weights, WeightsFile

AUXILIARY = re.compile(r"(.*\.)?(aux1|aux2|AuxLogits)\.")  # These heads only serve training.
# DistributedDataParallel, torch.compile and activation checkpointing add these to a key.
_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|teacher)(?![a-z])", re.IGNORECASE)
# torchvision renames these keys of its published DenseNets and ViTs, but has no public function
# that does so for a file.
_RENAMED = {
    r"(denselayer\d+\.(?:norm|conv))\.([12])\.": r"\1\2.",
    r"(encoder_layer_\d+\.mlp)\.linear_1\.": r"\1.0.",
    r"(encoder_layer_\d+\.mlp)\.linear_2\.": r"\1.3.",
}


@dataclass(frozen=True)
class WeightSet:
    """Holds one network's weights under the network's own names, and in `keys` the file's names."""

    place: str
    weights: Weights = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    extra: Weights = field(default_factory=dict)
    auxiliary: Weights = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)


def bare(key: str) -> str:
    """Return a key without the names of any wrappers, and under torchvision's present naming."""
    key = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
    for old, new in _RENAMED.items():
        key = re.sub(old, new, key)
    return key


def weight_sets(file: WeightsFile, network: nn.Module) -> dict[str, WeightSet]:
    """Return each copy of the network's weights in the file, by its place and prefix.

    A dict may hold the network under a prefix, such as Lightning's `model.`, or hold it twice.
    """
    own = {bare(key): key for key in network.state_dict() if not AUXILIARY.match(key)}
    places, sets = list(_places(file.weights, own)), {}
    for place, prefix in places:
        found = sets[f"{place}.{prefix}".strip(".") or "top"] = WeightSet(place)
        siblings = [other for where, other in places if where == place and other != prefix]
        for key, tensor in file.weights[place].items():
            name = bare(key)
            if name.startswith(prefix) and name.removeprefix(prefix) in own:
                ours = own[name.removeprefix(prefix)]
                found.weights[ours], found.keys[ours] = tensor, key
            elif AUXILIARY.match(name):
                found.auxiliary[name.removeprefix(prefix)] = tensor
            elif name.endswith(SETTINGS_KEYS) or any(
                name.startswith(sibling) and name.removeprefix(sibling) in own
                for sibling in siblings
            ):
                continue
            elif is_unread(name.removeprefix(prefix), tensor, network):
                found.unread.append(key)
            else:
                found.extra[key] = tensor
    return sets


def _places(stored: dict[str, Weights], own: dict[str, str]) -> Iterator[tuple[str, str]]:
    matches: Counter[tuple[str, str]] = Counter()
    for place, weights in stored.items():
        for parts in (bare(key).split(".") for key in weights):
            tails = (start for start in range(len(parts)) if ".".join(parts[start:]) in own)
            matches.update(
                (place, "".join(f"{part}." for part in parts[:start])) for start in tails
            )
    most = max(matches.values(), default=0)
    yield from (where for where, count in matches.items() if count > 0.6 * most)
    if not matches:  # The largest dict is the one to find fault with.
        yield max(stored, key=lambda place: len(stored[place])), ""


def chosen_set(sets: dict[str, WeightSet], key: str | None) -> str:
    if key is not None:
        check_choice("--weights-key", key, list(sets))
    return key or min(sets, key=lambda name: _AVERAGE.search(name) is not None)


def check_is_only_choice(file: WeightsFile, sets: dict[str, WeightSet], chosen: str) -> None:
    """Raise if the file holds other weights that may be the real model's. An average is allowed."""
    ours, places = sets[chosen].weights, {found.place for found in sets.values()}
    rivals = [
        name
        for name, other in sets.items()
        if bool(_AVERAGE.search(name)) == bool(_AVERAGE.search(chosen))
        and not all(
            key in ours and torch.equal(ours[key], tensor) for key, tensor in other.weights.items()
        )
    ]
    if rivals:
        raise ValueError(
            f"{file.path} holds several sets of weights: {', '.join(sets)}. Choose one with "
            "--weights-key."
        )
    layers = [
        f"{place}.{key}".lstrip(".")
        for place, weights in file.weights.items()
        if place not in places and not _AVERAGE.search(place)
        for key, tensor in weights.items()
        if is_layer(key, tensor)
    ]
    if layers:
        raise ValueError(
            f"{file.path} also holds layers that the network lacks: {some(layers)}. If predictions "
            f"do not use them, pass --weights-key {chosen}. If they do, build the whole model in "
            "a module:function of your own."
        )


def set_notes(file: WeightsFile, sets: dict[str, WeightSet], chosen: str) -> list[str]:
    others = ", ".join(name for name in sets if name != chosen)
    note = f"Weights: {chosen} in {file.path.name}. It also holds {others}; --weights-key chooses."
    return [*([note] if others else []), *passed_over(sets[chosen].unread)]

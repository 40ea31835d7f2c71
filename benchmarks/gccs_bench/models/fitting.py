"""Finding a network's weights in a file, and loading either all of them or none."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from gccs_plugin import wrap
from gccs_plugin._support.checks import check_choice
from gccs_plugin._support.files import check_classes
from gccs_plugin._support.networks import is_torchvision, load_weights
from gccs_plugin._support.preprocessing import Numbers, Size
from gccs_plugin.classifier import SETTINGS_KEYS

from ..data.dataset import Shape
from .extra_keys import is_layer, is_record, is_unread, passed_over, some
from .networks import timm_config
from .stored import statistics_in
from .weights_file import Weights, WeightsFile

_AUXILIARY = re.compile(r"(.*\.)?(aux1|aux2|AuxLogits)\.")  # These heads only serve training.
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
    """Holds one copy of a network's weights from a file, under the network's own names.

    `place` names the dict in the file that holds them, and `keys` gives each one's name there. The
    dict's other tensors are in `auxiliary` if they belong to an auxiliary head, in `unread` if no
    prediction depends on them, and otherwise in `extra`.
    """

    place: str
    weights: Weights = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    extra: Weights = field(default_factory=dict)
    auxiliary: Weights = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)


def _bare(key: str) -> str:
    """Return a key without the names of any wrappers, and under torchvision's current naming."""
    key = ".".join(part for part in key.split(".") if part not in _WRAPPERS)
    for old, new in _RENAMED.items():
        key = re.sub(old, new, key)
    return key


def weight_sets(file: WeightsFile, network: nn.Module) -> dict[str, WeightSet]:
    """Return each copy of the network's weights in the file, by its place and prefix.

    A dict may hold the network under a prefix, such as Lightning's `model.`, or hold it twice.
    """
    own = {_bare(key): key for key in network.state_dict() if not _AUXILIARY.match(key)}
    places, sets = list(_places(file.weights, own)), {}
    for place, prefix in places:
        found = sets[f"{place}.{prefix}".strip(".") or "top"] = WeightSet(place)
        siblings = [other for where, other in places if where == place and other != prefix]
        for key, tensor in file.weights[place].items():
            name = _bare(key)
            if name.startswith(prefix) and name.removeprefix(prefix) in own:
                own_key = own[name.removeprefix(prefix)]
                found.weights[own_key], found.keys[own_key] = tensor, key
            elif _AUXILIARY.match(name):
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
    """Yield each dict and key prefix that matches over 60% as many keys as the best one does."""
    matches: Counter[tuple[str, str]] = Counter()
    for place, weights in stored.items():
        for parts in (_bare(key).split(".") for key in weights):
            tails = (start for start in range(len(parts)) if ".".join(parts[start:]) in own)
            matches.update(
                (place, "".join(f"{part}." for part in parts[:start])) for start in tails
            )
    most = max(matches.values(), default=0)
    yield from (where for where, count in matches.items() if count > 0.6 * most)
    if not matches:  # The error message will then describe the largest dict.
        yield max(stored, key=lambda place: len(stored[place])), ""


def _chosen_set(sets: dict[str, WeightSet], key: str | None) -> str:
    """Return the name of the set to load: `key`, or else the first that is no weight average."""
    if key is not None:
        check_choice("--weights-key", key, list(sets))
    return key or min(sets, key=lambda name: _AVERAGE.search(name) is not None)


def _check_is_only_choice(file: WeightsFile, sets: dict[str, WeightSet], chosen: str) -> None:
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


_ORDER = "normalize.order"  # `wrap` stores this buffer if it reverses the channels.

Builder = Callable[[str, Shape, int], nn.Module]
_Faults = dict[str, list[str]]  # It lists keys by what is wrong with them.


@dataclass(frozen=True)
class Fitted:
    """Holds a network with a file's weights in it.

    `statistics` are the means and standard deviations that were stored among the weights. If the
    file is the state dict of a wrapped model, they are its whole normalisation.
    """

    network: nn.Module
    name: str
    shape: Shape
    notes: list[str]
    statistics: list[tuple[Numbers, Numbers]]
    bgr: bool
    is_from_wrap: bool


def fit_weights(
    file: WeightsFile,
    candidates: list[tuple[str, Size]],
    channels: int,
    classes: int,
    key: str | None,
    build_plain: Builder,
) -> Fitted:
    """Build the first of the `candidates`, each a name and an image size, that the file fits.

    The file decides the numbers of classes and channels.
    """
    failures = []
    wrapped = next(filter(_is_from_wrap, file.weights.values()), None)
    for (name, size), build in product(candidates, _builders(wrapped, build_plain)):
        with torch.random.fork_rng(devices=[]):
            if (network := build(name, (channels, *size), classes)) is None:
                continue
            sets = weight_sets(file, network)
            found = sets[_chosen_set(sets, key)]
            wanted = _wanted(network, found.weights, channels, classes)
            check_classes(wanted[1], file.path)
            if wanted != (channels, classes):
                network = build(name, (wanted[0], *size), wanted[1]) or network
        if faults := _faults(network, found, _scaling_keys(found.extra)):
            failures.append(faults)
            continue
        notes = _load(file, network, sets, key)
        if (
            is_torchvision(network, "GoogLeNet", "Inception3")
            and ":" not in name
            and wanted[0] == 3
        ):
            network.transform_input = True  # type: ignore[assignment]
        statistics = list(statistics_in(found.extra).values())
        bgr = any(extra.endswith(_ORDER) for extra in found.extra)
        return Fitted(network, name, (wanted[0], *size), notes, statistics, bgr, bool(wrapped))
    faults = min(failures, key=lambda faults: sum(map(len, faults.values())))
    raise ValueError(_misfit(file, candidates[0][0], faults, _advice(faults)))


def fill_network(
    file: WeightsFile, network: nn.Module, key: str | None, name: str, advice: str
) -> list[str]:
    """Load the file into a network that is already built, and return notes for the user."""
    sets = weight_sets(file, network)
    if faults := _faults(network, sets[_chosen_set(sets, key)], set()):
        raise ValueError(_misfit(file, name, faults, advice))
    return _load(file, network, sets, key)


def _load(
    file: WeightsFile, network: nn.Module, sets: dict[str, WeightSet], key: str | None
) -> list[str]:
    """Load the chosen set, and return notes on the sets and the keys that were not loaded."""
    chosen = _chosen_set(sets, key)
    if key is None:
        _check_is_only_choice(file, sets, chosen)
    found = sets[chosen]
    load_weights(network, network.state_dict() | found.weights)
    _keep_auxiliary_heads(network, found.auxiliary)
    notes = passed_over(found.unread + sorted(found.auxiliary.keys() - network.state_dict().keys()))
    others = ", ".join(name for name in sets if name != chosen)
    note = f"Weights: {chosen} in {file.path.name}. It also holds {others}; --weights-key chooses."
    return [note, *notes] if others else notes


def _keep_auxiliary_heads(network: nn.Module, weights: Weights) -> None:
    """Give the auxiliary heads the file's shapes, so that a state dict has the user's own keys."""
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


def _builders(
    wrapped: Weights | None, build: Builder
) -> list[Callable[[str, Shape, int], nn.Module | None]]:
    """Return the ways to build the network. `wrap` either replaced its head or added one."""
    if wrapped is None:
        return [build]
    added = (tensor for key, tensor in wrapped.items() if key.endswith("backbone.head.weight"))
    widths = [None, *(tensor.shape[-1] for tensor in added)][:2]
    return [*(partial(_as_wrapped, build, width) for width in widths), build]


def _as_wrapped(
    build: Builder, width: int | None, name: str, shape: Shape, classes: int
) -> nn.Module | None:
    network = build(name, shape, 0 if width and timm_config(name) else classes)
    try:
        return wrap(network, classes, normalize=False, feature_width=width).backbone
    except ValueError:
        return None


def _scaling_keys(weights: Weights) -> set[str]:
    keys = {key for pair in statistics_in(weights) for key in pair}
    return keys | {key for key in weights if key.endswith(_ORDER)}


def _wanted(network: nn.Module, weights: Weights, channels: int, classes: int) -> tuple[int, int]:
    """Return the number of channels that the file's stem takes, and of classes in its head."""
    wanted_channels, wanted_classes = channels, classes
    for key, built in network.state_dict().items():
        shape, stored = built.shape, weights.get(key, built).shape
        if shape != stored and len(shape) == len(stored):
            if shape[0] == classes and shape[1:] == stored[1:]:
                wanted_classes = stored[0]
            elif len(shape) == 4 and shape[1] == channels and stored[1] in (1, 3):
                wanted_channels = stored[1]
    return wanted_channels, wanted_classes


def _faults(network: nn.Module, found: WeightSet, applied: set[str]) -> _Faults:
    """Return the keys that do not fit. The `applied` keys went into the preprocessing."""
    state, weights = network.state_dict(), found.weights
    given = [state[key] for key in weights if key in state]
    faults = {
        "Missing": [
            key
            for key, built in state.items()
            if not (key in weights or is_record(key) or _AUXILIARY.match(key))
            # safetensors stores a shared tensor once.
            and not any(_is_part_of(built, other) for other in given)
        ],
        "Extra": [key for key in found.extra if key not in applied]
        + [key for key in weights if key not in state],
        "Tied in the network, but different in the file": _untied(state, weights),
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


def _is_part_of(part: Tensor, whole: Tensor) -> bool:
    storage = whole.untyped_storage()
    if part.untyped_storage().data_ptr() != storage.data_ptr():
        return False
    return whole.nbytes == storage.nbytes() or part.is_set_to(whole)


def _untied(state: Weights, weights: Weights) -> list[str]:
    """Return the pairs of keys that share a tensor in the network but differ in the file."""
    first: dict[object, str] = {}
    untied = []
    for key in (key for key in weights if key in state and state[key].numel()):
        tied = first.setdefault((state[key].data_ptr(), state[key].shape, state[key].stride()), key)
        if tied != key and not torch.equal(weights[tied], weights[key]):
            untied.append(f"{tied} and {key}")
    return untied


def _misfit(file: WeightsFile, name: str, faults: _Faults, advice: str) -> str:
    listed = ". ".join(f"{kind}: {some(keys)}" for kind, keys in faults.items())
    return f"The weights in {file.path} do not fit {name}. {listed}. {advice}"


def _advice(faults: _Faults) -> str:
    extra = faults.get("Extra", [])
    if any("lora_" in key for key in extra):
        return "Give the folder that PEFT's save_pretrained wrote, or merge the adapter first."
    if any(key.endswith(("_orig", "weight_g")) or "parametrizations." in key for key in extra):
        return (
            "They were saved with pruning or another reparametrisation in place. Remove it before "
            "saving, as with torch.nn.utils.prune.remove, or apply it in a module:factory."
        )
    if list(faults) == ["Missing"]:
        return (
            "Save the whole trained model's state_dict(), with its head and its frozen layers. If "
            "it has no such layers, build it as it was trained in a module:factory."
        )
    if list(faults) == ["Extra"]:
        return (
            "They look like a larger or changed network's. Build it as it was trained, by its own "
            "name or in a module:factory. If no prediction uses these keys, save without them."
        )
    return (
        "They look like another network's. Build it as it was trained, by its own name or in a "
        "module:factory."
    )

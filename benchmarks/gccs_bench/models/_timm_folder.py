"""Open a folder that timm wrote, which has `config.json` and one file of weights."""

import inspect
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from gccs_plugin.checkpoint import stored_values
from gccs_plugin.storage.limits import built_within

from ._fitting import fill_network
from ._weights_file import WeightsFile, read_weights

_USUAL_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")
_SUFFIXES = (".safetensors", ".pth", ".tar", ".bin")


def is_timm_folder(folder: Path) -> bool:
    config = folder_config(folder)
    return "architecture" in config and "model_type" not in config


def read_timm_folder(folder: Path, key: str | None = None) -> tuple[nn.Module, list[str]]:
    """Let timm build the network, and load it strictly. timm would leave missing weights random."""
    import timm

    file = read_weights(_weights_path(folder))
    build = partial(timm.create_model, f"local-dir:{folder}")
    try:
        network = built_within(build, sum(map(stored_values, file.weights.values())))
        file = _renamed(file, network)
    except Exception as error:  # Builders fail in many ways.
        raise ValueError(f"timm cannot build the model in {folder}: {error}") from error
    _check_pooling(folder, network)
    advice = f"Correct architecture, num_classes or model_args in {folder / 'config.json'}."
    return network, fill_network(file, network, key, "the network in its config.json", advice)


def folder_config(folder: Path) -> dict[str, Any]:
    """Return what a folder's config.json holds, which is nothing if it has none."""
    if not (path := folder / "config.json").is_file():
        return {}
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}).") from error
    return config if isinstance(config, dict) else {}


def _weights_path(folder: Path) -> Path:
    usual = [folder / name for name in _USUAL_FILES if (folder / name).is_file()]
    found = usual[:1] or sorted(path for path in folder.iterdir() if path.suffix in _SUFFIXES)
    if len(found) != 1:
        raise ValueError(
            f"{folder} has {len(found)} files of weights. Put the one to use there as "
            "model.safetensors or pytorch_model.bin."
        )
    return found[0]


def _renamed(file: WeightsFile, network: nn.Module) -> WeightsFile:
    """Bring older weights up to date, with the function that timm has for their family."""
    update = getattr(inspect.getmodule(type(network)), "checkpoint_filter_fn", None)
    if update is None or list(file.weights) != [""]:
        return file
    if file.weights[""].keys() == network.state_dict().keys():
        return file
    return replace(file, weights={"": update(dict(file.weights[""]), network)})


def _check_pooling(folder: Path, network: nn.Module) -> None:
    """Refuse an older export that records its pooling where timm does not read it."""
    config, pool = folder_config(folder), getattr(network, "global_pool", None)
    stated, built = config.get("global_pool"), getattr(pool, "pool_type", pool)
    if "global_pool" in (config.get("model_args") or {}):
        return
    if stated and isinstance(built, str) and stated != built:
        raise ValueError(
            f"{folder / 'config.json'} has the pooling {stated!r}, but timm builds {built!r}. Add "
            "the right global_pool to its model_args."
        )

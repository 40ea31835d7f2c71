"""Reading the folders and training checkpoints that timm writes."""

import inspect
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import nn

from gccs_plugin._support.files import built_within, check_image_shape
from gccs_plugin._support.preprocessing import Size
from gccs_plugin.checkpoint import stored_values

from ..data.dataset import Shape
from .fitting import fill_network
from .networks import timm_config, timm_network
from .published import failing_as
from .weights_file import WeightsFile, read_weights

_USUAL_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")
_SUFFIXES = (".safetensors", ".pth", ".tar", ".bin")


def from_timm(name: str, key: str | None) -> tuple[nn.Module, list[str]] | None:
    """Open a folder or a name of timm's, and return it with notes. For any other, return None."""
    import timm

    if not (folder := Path(name)).is_dir():
        if not timm_config(name):
            return None
        with failing_as(f"There is no checkpoint file at {name}, nor such a model"):
            return timm.create_model(name.removeprefix("timm/"), pretrained=True), []
    config = folder_config(folder)
    if "architecture" not in config or "model_type" in config:  # The second is transformers' key.
        return None
    # timm only builds the network, since its own loading would leave missing weights random.
    file = read_weights(_weights_path(folder))
    build = partial(timm.create_model, f"local-dir:{folder}")
    with failing_as(f"timm cannot build the model in {folder}"):
        network = built_within(build, sum(map(stored_values, file.weights.values())))
        file = _renamed(file, network)
    _check_pooling(folder, config, network)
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


def _check_pooling(folder: Path, config: dict[str, Any], network: nn.Module) -> None:
    """Refuse an older export that records its pooling where timm does not read it."""
    pool = getattr(network, "global_pool", None)
    stated, built = config.get("global_pool"), getattr(pool, "pool_type", pool)
    if "global_pool" in (config.get("model_args") or {}):
        return
    if stated and isinstance(built, str) and stated != built:
        raise ValueError(
            f"{folder / 'config.json'} has the pooling {stated!r}, but timm builds {built!r}. Add "
            "the right global_pool to its model_args."
        )


@dataclass(frozen=True)
class TimmRun:
    """Holds the arguments of timm's train.py, which give a run's network and preprocessing."""

    file: WeightsFile
    args: dict[str, Any]

    @classmethod
    def stored_in(cls, file: WeightsFile) -> "TimmRun | None":
        """Return the recorded run, or None if timm's CheckpointSaver did not write the file."""
        name, args = file.settings.get("", {}).get("arch"), file.settings.get("args", {})
        model = args.get("model")
        is_timms = isinstance(name, str) and isinstance(model, str) and model == name
        return cls(file, args) if is_timms else None

    @cached_property
    def network(self) -> str | None:
        """Return its name in timm's registry. A file may not name a folder or a download."""
        name = self.args["model"].removeprefix("hf-hub:").removeprefix("timm/")
        with suppress(ValueError):
            return name if timm_config(name) else None
        return None

    def is_network(self, stated: str | None) -> bool:
        """Return whether `stated`, the user's --model, leaves the recorded network in place."""
        if self.network is None:
            return False
        architecture = self.network.partition(".")[0]
        return stated is None or stated.removeprefix("timm/").partition(".")[0] == architecture

    @property
    def arguments(self) -> dict[str, Any]:
        """Return the arguments that can change the network's outputs without showing in a key."""
        named = {"global_pool": self.args.get("gp"), "bn_eps": self.args.get("bn_eps")}
        given = {name: value for name, value in named.items() if value is not None}
        with failing_as(f"{self.file.path} has damaged model_kwargs"):
            return given | dict(self.args.get("model_kwargs") or {})

    def build(self, name: str, shape: Shape, classes: int) -> nn.Module:
        """Build the run's network with its recorded arguments."""
        import timm

        # The parameters of create_model itself would read other files, or download them.
        if refused := self.arguments.keys() & inspect.signature(timm.create_model).parameters:
            raise ValueError(
                f"{self.file.path} was trained with the model_kwargs {sorted(refused)}, which a "
                "file may not pass to timm. Build the network in a function, and pass --model "
                "module:function."
            )
        build = partial(timm_network, name, shape, classes, self.arguments)
        return built_within(build, sum(map(stored_values, self.file.weights.values())))

    @property
    def image_size(self) -> Size:
        return self._data_config({}, was_wrapped=False)["input_size"][1:]

    def describe(self, network: nn.Module, *, was_wrapped: bool) -> None:
        """Record the preprocessing of the run's validation in the network's `pretrained_cfg`."""
        declared = getattr(network, "pretrained_cfg", None) or {}
        config = self._data_config(declared, was_wrapped=was_wrapped)
        network.pretrained_cfg = declared | config  # type: ignore[assignment]

    def _data_config(self, declared: dict[str, Any], *, was_wrapped: bool) -> dict[str, Any]:
        from timm.data import resolve_data_config

        if self.network and (registered := timm_config(self.network)):
            declared = registered.to_dict()
        if was_wrapped:  # It normalises for itself, and tells timm's loader not to.
            declared = declared | {"mean": (0.0,) * 3, "std": (1.0,) * 3}
        with failing_as(f"{self.file.path} records image settings that timm cannot use"):
            config = resolve_data_config(self.args, declared)
            channels, *sides = config["input_size"]
            check_image_shape([channels, *(side / config["crop_pct"] for side in sides)], "It")
        return config

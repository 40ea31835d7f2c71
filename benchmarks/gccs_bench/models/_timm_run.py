"""Read the arguments that timm's `train.py` records in its checkpoints."""

import inspect
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch import nn

from gccs_plugin.checkpoint import stored_values
from gccs_plugin.preprocessing.steps import Size
from gccs_plugin.storage.limits import built_within, check_image_shape

from ..data import Shape
from ._hugging_face import failing_as
from ._networks import timm_config, timm_network
from ._weights_file import WeightsFile


@dataclass(frozen=True)
class TimmRun:
    """Holds a run's command-line arguments, which give its network and its preprocessing."""

    file: WeightsFile
    args: dict[str, Any]

    @classmethod
    def stored_in(cls, file: WeightsFile) -> "TimmRun | None":
        """Return None for a file that timm's CheckpointSaver did not write."""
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
        return self._data_config({})["input_size"][1:]

    def describe(self, network: nn.Module, *, was_wrapped: bool) -> None:
        """Record the preprocessing of the run's validation in the network's `pretrained_cfg`."""
        declared = getattr(network, "pretrained_cfg", None) or {}
        # A wrapped model normalises for itself, and tells timm's loader not to.
        overrides = {"mean": (0.0,) * 3, "std": (1.0,) * 3} if was_wrapped else {}
        config = self._data_config(declared, overrides)
        network.pretrained_cfg = declared | config  # type: ignore[assignment]

    def _data_config(
        self, declared: dict[str, Any], overrides: dict[str, Any] | None = None
    ) -> dict[str, Any]:
        from timm.data import resolve_data_config

        if self.network and (registered := timm_config(self.network)):
            declared = registered.to_dict()
        with failing_as(f"{self.file.path} records image settings that timm cannot use"):
            config = resolve_data_config(self.args, declared | (overrides or {}))
            channels, *sides = config["input_size"]
            check_image_shape([channels, *(side / config["crop_pct"] for side in sides)], "It")
        return config

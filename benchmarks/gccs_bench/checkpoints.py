"""The checkpoints of `gccs train`: gccs_plugin's format, plus what the model was trained on."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from gccs_plugin import GCCSClassifier
from gccs_plugin.checkpoint import contents, rebuild, stored_values
from gccs_plugin.common.limits import built_within, check_classes, check_image_shape
from gccs_plugin.common.outputs import logits_in
from gccs_plugin.common.storage import read_checkpoint, write_checkpoint

from .data import Dataset
from .defenses import Defense
from .models import build_network
from .training import Trainer


class Baseline(nn.Module):
    """A network and its normalisation, with no claim to GCCS's targets."""

    def __init__(self, model: GCCSClassifier) -> None:
        super().__init__()
        self.normalize, self.backbone = model.normalize, model.backbone

    def forward(self, x: Tensor) -> Tensor:
        return logits_in(self.backbone(self.normalize(x)), self.backbone)


def save_trained(
    model: GCCSClassifier, path: Path, trainer: Trainer, defense: Defense, seed: int
) -> None:
    tensors, config = contents(model)
    config["baseline"] = not defense.is_gccs
    config["training"] = {
        "dataset": trainer.data.name,
        "class_names": trainer.data.class_names,
        "input_shape": trainer.data.shape,
        "defense": defense.name,
        "seed": seed,
        "options": defense.options,
        **asdict(replace(trainer.setup, schedule=trainer.schedule(defense))),
    }
    write_checkpoint(path, tensors, config)


def load(path: str | os.PathLike[str], *, backbone: nn.Module | None = None) -> nn.Module:
    """Read what `gccs train` or `gccs_plugin.save` wrote. It comes back on the CPU, in eval mode.

    The model's `class_names` and `input_shape` are those of its training data, or None where the
    file does not say. A network from `module:factory` needs a fresh instance as `backbone`.
    """
    tensors, config = read_checkpoint(Path(path))
    class_names = shape = None
    if training := config.get("training"):
        try:
            class_names, shape = tuple(training["class_names"]), tuple(training["input_shape"])
            check_classes(len(class_names), "It")
            check_image_shape(shape, "It")
            # A name with a colon would import code or reach a hub, which a file must not cause.
            if backbone is None and not config["recipe"] and ":" not in training["model"]:
                with torch.random.fork_rng(devices=[]):
                    build = partial(build_network, training["model"], shape, len(class_names))
                    backbone = built_within(build, stored_values(tensors))
        except ValueError as error:
            raise ValueError(f"Cannot load {path}. {error}") from error
        except (KeyError, TypeError) as error:
            raise ValueError(f"{path} has a damaged config ({error!r}).") from error
    wrapped = rebuild(Path(path), tensors, config, backbone)
    model = Baseline(wrapped).eval() if config.get("baseline") else wrapped
    model.class_names, model.input_shape = class_names, shape  # type: ignore[assignment]
    return model


def check_fits(model: nn.Module, data: Dataset, source: str) -> None:
    """Refuse data whose labels or size would mean something else to a loaded model."""
    names: Sequence[str] | None = getattr(model, "class_names", None)
    shape = getattr(model, "input_shape", None)
    if shape is not None and tuple(shape) != data.shape:
        raise ValueError(f"{source} was trained on {shape} images; {data.name} has {data.shape}.")
    numbered = tuple(map(str, range(len(data.class_names))))
    if names is None or tuple(names) == data.class_names:
        return
    # Labels that are only 0, 1, 2, ... name no class, so they cannot disagree with names.
    if len(names) != len(numbered) or numbered not in (tuple(names), data.class_names):
        raise ValueError(
            f"{source} was trained on the classes {list(names)[:12]}; {data.name} has "
            f"{list(data.class_names)[:12]}."
        )

"""Open a model from Python, as a command would open it."""

import os
from pathlib import Path

import torch
from torch import nn

from gccs_plugin import GCCSClassifier
from gccs_plugin.preprocessing.shapes import likely_shape
from gccs_plugin.preprocessing.steps import Preprocessing

from ..data import Shape
from ._checkpoints import PlainClassifier
from ._files import ModelFiles
from ._model_source import ModelSource
from ._options import ModelOptions
from ._sources import load_source
from ._transforms import Transform

_USUAL_SHAPE = 3, 224, 224


def load(
    path: str | os.PathLike[str],
    *,
    model: str | None = None,
    input_shape: Shape | None = None,
    backbone: nn.Module | None = None,
    transform: Transform | None = None,
) -> nn.Module:
    """Open any model that `gccs audit` takes, on the CPU and in eval mode.

    The result takes images in [0, 1] and returns logits. It applies the normalisation that the
    model's files record, and guesses none. It does not resize. Its `class_names` and `input_shape`
    are those of its training data, or None where the files do not say.

    Args:
        path: A checkpoint, a file of weights, the output folder of `gccs harden`, a folder of timm,
            transformers or PEFT, a name on timm's or Hugging Face's hub, or `module:function`.
        model: The command's `--model`: the network of a file of weights, or an adapter's base.
        input_shape: (C, H, W), for a network that must be built to fit its images.
        backbone: For a checkpoint of your own network, a fresh instance of that network.
        transform: For a table's checkpoint that was trained through a transform, that transform.
    """
    if not isinstance(path, str) and not Path(path).expanduser().exists():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    files = ModelFiles.read(os.fspath(path))
    if files.origin is None and (backbone is not None or transform is not None):
        raise ValueError(
            f"backbone= and transform= are for this project's checkpoints, and {path} is not one. "
            "Name its network with model=, as in model='resnet18' or model='module:function'."
        )
    options = ModelOptions(model, backbone=backbone, transform=transform)
    size = files.hardened.image_size if files.hardened else None
    shape = input_shape or ((_USUAL_SHAPE[0], *size) if size else _USUAL_SHAPE)
    with torch.random.fork_rng(devices=[]):
        source = load_source(files, options, shape, None)
    published = source.own if source.is_published else None
    steps, network = source.stored or published or Preprocessing(), source.network
    facts: dict[str, object] = {
        "class_names": _class_names(source),
        "input_shape": input_shape or _input_shape(source),
    }
    if source.has_stated_normalisation:
        facts["normalization_is_stated"] = True
    if steps.changes_pixels or not isinstance(network, GCCSClassifier | PlainClassifier):
        network = PlainClassifier(steps.layer(), network)
    for name, value in facts.items():
        setattr(network, name, value)
    return network.cpu().eval()


def _class_names(source: ModelSource) -> tuple[str, ...] | None:
    outputs = getattr(source.network, "num_classes", None)
    fitting = (names for names in source.class_names if outputs in (None, len(names)))
    return tuple(aliases[0] for aliases in next(fitting, [])) or None


def _input_shape(source: ModelSource) -> Shape | None:
    if source.origin and source.origin.shape:
        return source.origin.shape
    size = source.hardened.image_size if source.hardened else None
    if size is None and (source.is_published or source.hardened) and source.own:
        size = source.own.resizing.size if source.own.resizing else None
    return (likely_shape(source.network)[0], *size) if size else None

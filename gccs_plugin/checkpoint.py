"""Saving and loading a GCCSClassifier. docs/formats.md describes the format."""

import copy
import math
import os
import random
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ._support import recipes
from ._support.files import (
    MAX_IMAGE_VALUES,
    built_within,
    check_image_shape,
    checkpoint_bytes,
    read_checkpoint,
    write_atomically,
)
from ._support.networks import likely_shape, load_weights, logits_in, placement
from ._support.preprocessing import Normalize
from .calibration import Calibration
from .classifier import SETTINGS_KEYS, GCCSClassifier
from .simplex import Simplex
from .wrapping import with_head

_PROBE_OUTPUT = "probe_output"
# CPUs differ in their last bits, so outputs need only agree to this share of the largest.
_PROBE_TOLERANCE = 1e-3
_SPATIAL_LAYERS = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write a wrapped model to a safetensors file, atomically."""
    write_atomically(Path(path), checkpoint_bytes(*contents(_unwrapped(model))))


def contents(
    model: GCCSClassifier, input_shape: Sequence[int] | None = None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the config of a model's checkpoint.

    Pass `input_shape` for a model that `wrap` did not make.
    """
    tensors = _layer_tensors(model)
    config: dict[str, Any] = {
        "simplex": asdict(model.simplex),
        "surgery": model._surgery,
        "dtype": str(placement(model.backbone)[1]).removeprefix("torch."),
        "geometry": _geometry(model),
        "normalization_is_stated": model.normalization_is_stated,
        "input_shape": None,
        "recipe": None,
        "calibration": model._calibration and asdict(model._calibration),
    }
    # Rebuilding draws initial weights, and saving must not change the course of training.
    with torch.random.fork_rng(devices=[]):
        shape = tuple(input_shape or model._input_shape or likely_shape(model.backbone))
        before = _random_states()
        output = _repeatable_probe(model, shape) if math.prod(shape) <= MAX_IMAGE_VALUES else None
        # Two draws from a few choices, such as to flip or not, can agree by chance.
        if output is not None and _random_states() == before:
            tensors[_PROBE_OUTPUT], config["input_shape"] = output, shape
            config["recipe"] = _verified_recipe(model, tensors, config)
    return tensors, config


def load(path: str | os.PathLike[str], *, backbone: nn.Module | None = None) -> GCCSClassifier:
    """Read a model that `save` wrote. It comes back on the CPU, in eval mode.

    For a network of one's own, or a changed stock one, `backbone` is a fresh instance of what
    was passed to `wrap`.
    """
    tensors, config = read_checkpoint(Path(path))
    if config.get("baseline"):
        raise ValueError(f"{path} holds a baseline, not a GCCS model. Use gccs_bench.load.")
    return rebuild(Path(path), tensors, config, backbone)


def rebuild(
    path: Path, tensors: dict[str, Tensor], config: dict[str, Any], backbone: nn.Module | None
) -> GCCSClassifier:
    """Build the model that a checkpoint's tensors and config describe."""
    try:
        with torch.random.fork_rng(devices=[]):
            if backbone is None and config["recipe"] is None:
                raise ValueError(
                    "Its backbone is not a stock timm or torchvision model. Build the network as "
                    "you did for wrap, and call load(path, backbone=network). gccs_bench.load "
                    "knows the built-in networks of `gccs train`."
                )
            _check_sizes(tensors, config)
            if backbone is None:
                build = partial(recipes.build, config["recipe"])
                backbone = built_within(build, stored_values(tensors))
            return _restore(backbone, tensors, config)
    except (KeyError, TypeError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{path} has a damaged config ({error!r}).") from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}. {error}") from error


def reassembled(
    normalize: nn.Module, backbone: nn.Module, config: dict[str, Any]
) -> GCCSClassifier:
    """Join a normalisation and a network into the model that a checkpoint's config describes."""
    model = GCCSClassifier(backbone, Simplex(**config["simplex"]))
    model.normalize, model._surgery = normalize, config["surgery"]
    model.normalization_is_stated = config.get("normalization_is_stated", False)
    model._input_shape = config["input_shape"] and tuple(config["input_shape"])
    return model


def load_layers(model: GCCSClassifier, tensors: dict[str, Tensor]) -> None:
    """Put a checkpoint's tensors into a model that was built as the saved one was."""
    load_weights(model, {key: value for key, value in tensors.items() if key != _PROBE_OUTPUT})


def stored_values(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors.values())


def _layer_tensors(model: GCCSClassifier, *, keep_vars: bool = False) -> dict[str, Tensor]:
    """Return the state dict without the targets and the calibration, which the config holds."""
    state = model.state_dict(keep_vars=keep_vars)
    return {name: tensor for name, tensor in state.items() if name not in SETTINGS_KEYS}


def _check_sizes(tensors: dict[str, Tensor], config: dict[str, Any]) -> None:
    """Refuse a config whose sizes would make loading exhaust the memory."""
    if config["input_shape"] is not None:
        check_image_shape(config["input_shape"], "It")
    if surgery := config["surgery"]:
        classes, width = config["simplex"]["num_classes"], surgery["feature_width"]
        heads = [tensor.shape for tensor in tensors.values() if tensor.shape[:1] == (classes,)]
        if not any(len(shape) > 1 and width in (None, shape[1]) for shape in heads):
            raise ValueError(f"Its config is damaged: it has no head for {classes} classes.")


def _unwrapped(model: nn.Module) -> GCCSClassifier:
    if isinstance(model, GCCSClassifier):
        return model
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if hasattr(model, "_orig_mod"):  # torch.compile keeps the model under this name.
        return _unwrapped(model.get_submodule("_orig_mod"))
    raise TypeError(f"save takes a model that wrap returned; got a {type(model).__name__}.")


def _verified_recipe(
    model: GCCSClassifier, tensors: dict[str, Tensor], config: dict[str, Any]
) -> recipes.Recipe | None:
    """Return a recipe that rebuilds this very backbone, or None if there is none."""
    for recipe in recipes.candidates(model.backbone):
        try:
            if recipes.may_fit(recipe, model.backbone):
                _restore(recipes.build(recipe), tensors, config)
                return recipe
        except Exception:  # A wrong guess can fail in any way, and must not cost the weights.
            continue
    return None


def _restore(
    backbone: nn.Module, tensors: dict[str, Tensor], config: dict[str, Any]
) -> GCCSClassifier:
    """Put the stored weights in a copy of `backbone`, and check that it is the same network."""
    simplex, surgery = Simplex(**config["simplex"]), config["surgery"]
    if surgery is None:
        network = copy.deepcopy(backbone)
    else:
        network = with_head(backbone, simplex.num_classes, **surgery)
    normalize = Normalize.stored_in(tensors, "normalize.") or nn.Identity()
    model = reassembled(normalize, network, config)
    model.to("cpu", getattr(torch, config["dtype"])).eval()
    if calibration := config.get("calibration"):
        model._calibration = Calibration(**calibration)

    state = _layer_tensors(model, keep_vars=True)
    stored = {name: tensor for name, tensor in tensors.items() if name != _PROBE_OUTPUT}
    _require_same("weights", _shapes(stored), _shapes(state))
    _require_same("layers", config["geometry"], _geometry(model))
    for name, tensor in state.items():
        tensor.data = stored[name].detach().cpu()  # This keeps the stored dtype, and any ties.

    if outputs_differ(model, tensors, config):
        raise ValueError(
            "The weights fit, but the outputs differ from the saved model's. Either the "
            "backbone is not the same network, or the file is damaged."
        )
    return model


def outputs_differ(
    model: GCCSClassifier, tensors: dict[str, Tensor], config: dict[str, Any]
) -> bool:
    """Return whether the outputs on the probe images differ from the saved model's.

    A checkpoint without such outputs, as of a randomised model, gives False.
    """
    if config["input_shape"] is None:
        return False
    output = _repeatable_probe(model, tuple(config["input_shape"]))
    return output is None or not _agree(output, tensors[_PROBE_OUTPUT])


def _shapes(tensors: dict[str, Tensor]) -> dict[str, str]:
    return {name: str(tuple(tensor.shape)) for name, tensor in tensors.items()}


def _geometry(model: nn.Module) -> dict[str, str]:
    """Describe the kernels and strides, which can change without changing any weight's shape."""
    return {
        name: f"kernel {part.kernel_size}, stride {part.stride}, padding {part.padding}"
        for name, part in model.named_modules()
        if isinstance(part, _SPATIAL_LAYERS)
    }


def _require_same(what: str, saved: dict[str, str], built: dict[str, str]) -> None:
    for name in {**saved, **built}:
        if saved.get(name) != built.get(name):
            raise ValueError(
                f"The backbone's {what} differ from the saved model's: {name} is "
                f"{saved.get(name, 'absent')} in the file and {built.get(name, 'absent')} here."
            )


def _repeatable_probe(model: GCCSClassifier, shape: tuple[int, ...]) -> Tensor | None:
    """Return float32 outputs for two fixed images, or None if they fail or do not repeat."""
    # This formula is part of the format, since seeded generators may change between releases.
    positions = torch.arange(2 * math.prod(shape))
    images = ((positions * positions % 251) / 250).float().view(2, *shape)
    network = copy.deepcopy(nn.Sequential(model.normalize, model.backbone))
    network.to("cpu", torch.float32).eval()
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            first, second = (model.head(logits_in(network(images), network)) for _ in range(2))
    except (RuntimeError, AssertionError, ValueError):
        return None
    return first if _agree(first, second) else None


def _random_states() -> tuple[object, ...]:
    _, numbers, *position = np.random.get_state()
    return torch.get_rng_state().tolist(), list(numbers), position, random.getstate()


def _agree(output: Tensor, expected: Tensor) -> bool:
    return bool((output - expected).abs().max() <= _PROBE_TOLERANCE * expected.abs().max())

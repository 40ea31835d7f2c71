"""Finding out what preprocessing a timm, torchvision or Hugging Face network comes with.

The steps are measured on probe images. Reading a config is not enough, since a processor may also
reverse the channels, shift the values or scale them twice.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .networks import (
    first_convolution,
    in_mode,
    is_hugging_face,
    is_torchvision,
    is_untrained,
    likely_shape,
    placement,
    stock_networks,
)
from .preprocessing import Normalize, Preprocessing, ResizeMode, Resizing
from .recipes import torchvision_family, variant_shapes, weight_shapes

Pipeline = Callable[[Image.Image], Tensor]  # It returns a network's input, of shape C×H×W.

_SIDE = 64
_TOLERANCE = 1e-3  # This is a quarter of 1/255, on the scale of [0, 1] pixels.
# A probe image has these four colours. They are dull, so that a contrast stretch shows.
_QUARTERS = np.array([[[70, 100, 150], [160, 90, 60]], [[110, 170, 80], [130, 120, 190]]], np.uint8)


def measured(pipeline: Pipeline, name: str, channels: int = 3) -> Preprocessing:
    """Return steps that give the same input as `pipeline`, or say in an error which step differs.

    They can be pickled if `pipeline` can, as a spawned process needs.
    """
    try:
        steps = _colour_steps(pipeline, channels)
        pixels = partial(_undone, pipeline, steps.normalize())
        size = _check_against_probes(pixels, channels)
    except _Mismatch as mismatch:
        raise ValueError(
            f"Cannot match {name}: it {mismatch}, which no normalisation of pixels in [0, 1] does. "
            "Put that step inside a module of your own, or give the mean and std yourself."
        ) from None
    function = partial(_resized, pixels, "RGB" if channels == 3 else "L")
    resizing = Resizing(size, _mode(pixels, channels), function, name)
    return replace(steps, source="the model's own", resizing=resizing)


class _Mismatch(Exception):
    """Says in its message what a pipeline does that normalisation cannot."""


def _undone(pipeline: Pipeline, normalize: Normalize, image: Image.Image) -> Tensor:
    return normalize.undo(_run(pipeline, image)[None])[0]


def _resized(pixels: Pipeline, mode: str, image: Image.Image) -> Tensor:
    return pixels(image.convert(mode)).clamp(0, 1)


def _run(pipeline: Pipeline, image: Image.Image) -> Tensor:
    output = pipeline(image)
    if output.ndim != 3 or len(output) != len(image.getbands()):
        raise _Mismatch(f"turns an image into a tensor of shape {tuple(output.shape)}")
    return output.float()


def _image(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels if pixels.shape[2] > 1 else pixels[..., 0])


def _colour_steps(pipeline: Pipeline, channels: int) -> Preprocessing:
    """Measure the normalisation. Black gives its offset, and each primary colour one scale."""

    def response(colour: np.ndarray) -> Tensor:
        output = _run(pipeline, _image(np.tile(colour.astype(np.uint8), (_SIDE, _SIDE, 1))))
        return output[:, output.shape[1] // 2, output.shape[2] // 2].double()

    black = response(np.zeros(channels))
    matrix = torch.stack([response(255 * primary) - black for primary in np.eye(channels)], dim=1)
    for bgr, ordered in ((False, matrix), (True, matrix.flip(1))):
        scales = ordered.diagonal()
        if (scales > 0).all() and (ordered - scales.diag()).abs().max() < _TOLERANCE * scales.min():
            # Rounding removes float32's noise.
            mean = tuple(round(value, 6) + 0.0 for value in (-black / scales).tolist())
            std = tuple(float(f"{value:.6g}") for value in (1 / scales).tolist())
            is_identity = set(mean) == {0} and set(std) == {1}
            return Preprocessing(None if is_identity else (mean, std), bgr)
    raise _Mismatch("mixes or inverts the colour channels, or scales each image by its own values")


def _check_against_probes(pixels: Pipeline, channels: int) -> tuple[int, int]:
    """Check that the pipeline only resizes and normalises, and return its output's size."""
    quarters = _QUARTERS[..., :channels]
    output = pixels(_image(quarters.repeat(_SIDE * 2, axis=0).repeat(_SIDE * 2, axis=1)))
    height, width = output.shape[1:]
    reach = max(1, min(height, width) // 5)
    rows, columns = ([side // 2 - 1 - reach, side // 2 + reach] for side in (height, width))
    if min(rows[0], columns[0]) >= 0:
        found = output[:, rows][:, :, columns].permute(1, 2, 0)
        if (found - torch.from_numpy(quarters) / 255).abs().max() > _TOLERANCE + 1 / 255:
            raise _Mismatch("changes the contrast or the tones, or turns the image")

    noise = np.random.default_rng(0).integers(64, 192, (_SIDE, _SIDE * 3 // 2, channels), np.uint8)
    low, high = pixels(_image(noise)).aminmax()
    if low < -_TOLERANCE or high > 1 + _TOLERANCE:
        raise _Mismatch("pads the image with a value that no pixel has")
    return height, width


def _mode(pixels: Pipeline, channels: int) -> ResizeMode:
    """Tell squashing from cropping, which never reaches the first quarter of a wide image."""
    wide = np.zeros((_SIDE, 4 * _SIDE, channels), np.uint8)
    wide[:, :_SIDE] = 255
    return "squash" if pixels(_image(wide)).max() > 1 / 2 else "crop"


_PROBE_COLOUR = (0.2, 0.6, 0.9)


def own_preprocessing(model: nn.Module, shape: Sequence[int] | None = None) -> Preprocessing | None:
    """Return the steps that the library network in `model` expects, or None if they are unknown.

    `shape` is that of an image which the model takes, where that is known.
    """
    found = []
    for network in stock_networks(model):
        if (own := _from_library(network)) is not None:
            found.append(own if network is model else _left_to_do(model, network, own, shape))
    if others := [steps for steps in found if steps != found[0]]:
        raise ValueError(
            f"The networks in this model need different normalisations ({found[0]}; "
            f"{others[0]}). Normalise for each inside the model, or give the mean and std yourself."
        )
    return found[0] if found else None


def torchvision_preprocessing(weights: Any) -> Preprocessing:
    """Return the preprocessing of one of torchvision's `Weights`."""
    preset = weights.transforms()
    return measured(preset, f"torchvision's resizing to {preset.resize_size[0]} and centre crop")


def for_own_size(published: Sequence[Any], network: nn.Module) -> Any:
    """Return the first of these `Weights`, unless a ViT was built for another one's size."""
    side = getattr(network, "image_size", None)
    return next(
        (entry for entry in published if entry.transforms().crop_size == [side]), published[0]
    )


def _from_library(network: nn.Module) -> Preprocessing | None:
    if is_hugging_face(network):
        own = _from_hugging_face(network)
    elif is_torchvision(network) and not hasattr(network, "pretrained_cfg"):
        own = _from_torchvision(network)
    else:
        own = _from_timm(network)
    return own and own.for_channels(likely_shape(network)[0])


def _from_hugging_face(network: nn.Module) -> Preprocessing | None:
    """Read the image processor that lies where the model came from. A fresh model has none."""
    source = getattr(network, "name_or_path", None)
    if not source:
        return None
    from transformers import AutoImageProcessor

    try:
        processor = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Cannot read the image processor of {source}, which says how images are normalised. "
            "Give the mean and std yourself."
        ) from error

    pipeline = partial(_processed, processor, source)
    mean = getattr(processor, "image_mean", None)
    is_grey = likely_shape(network)[0] == 1 and mean is not None and torch.tensor(mean).numel() == 1
    converts = getattr(processor, "do_convert_rgb", False)
    return measured(pipeline, "its image processor", 1 if is_grey and not converts else 3)


def _processed(processor: Any, source: str, image: Image.Image) -> Tensor:
    inputs = processor(images=image, return_tensors="pt")
    if list(inputs) != ["pixel_values"]:
        raise ValueError(
            f"The image processor of {source} gives the model {', '.join(inputs)}, and not "
            "pixels alone. Put it in a module of your own that takes images in [0, 1]."
        )
    return inputs["pixel_values"][0]


def _from_timm(network: nn.Module) -> Preprocessing | None:
    from timm.data import create_transform, resolve_model_data_config

    if not {"mean", "std"} <= set(network.pretrained_cfg):  # type: ignore[arg-type]
        return None
    config = resolve_model_data_config(network)
    channels = len(config["mean"])
    if channels not in (1, 3):  # No image file has such bands, so timm only normalises.
        return Preprocessing(
            (tuple(config["mean"]), tuple(config["std"])), source="the model's own"
        )
    config["input_size"] = channels, *likely_shape(network)[1:]
    name = f"timm's {config['interpolation']} resizing, with a crop of {config['crop_pct']:g}"
    return measured(create_transform(**config), name, channels)


def _from_torchvision(network: nn.Module) -> Preprocessing | None:
    """Assume that a trained network comes from the published weights of its own variant."""
    from torchvision import models

    # transform_input starts by undoing the published normalisation.
    if is_untrained(network) and not getattr(network, "transform_input", False):
        return None
    family = torchvision_family(network)
    if len(family) > 1:
        family.sort(key=partial(_shapes_differing, network))
    if not family:
        return None
    published = models.get_model_weights(family[0])
    return torchvision_preprocessing(for_own_size([published.DEFAULT, *published], network))


def _shapes_differing(network: nn.Module, name: str) -> int:
    """Count the weights that tell `network` from a variant. A new head changes only a few."""
    ours, theirs = Counter(weight_shapes(network)), Counter(variant_shapes(name))
    return (ours - theirs).total() + (theirs - ours).total()


def _left_to_do(
    model: nn.Module, network: nn.Module, own: Preprocessing, shape: Sequence[int] | None
) -> Preprocessing:
    """Return `own`, unless the module around `network` already normalises the pixels for it."""
    channels, *size = likely_shape(network)
    for tried in [tuple(shape)] if shape else [(channels, *size), (1, *size)]:
        if len(tried) != 3 or tried[0] not in (1, channels):
            continue
        colour = torch.tensor(_PROBE_COLOUR * tried[0])[: tried[0], None, None]
        arrived = _at_stem(model, network, colour.expand(1, *tried))
        direct = _at_stem(network, network, colour.expand(1, channels, *size))
        if arrived is not None and direct is not None:
            if arrived.shape == direct.shape and torch.allclose(arrived, direct, atol=1e-2):
                return own.for_channels(tried[0])
            return replace(
                own, statistics=None, bgr=False, source="inside the model", is_inside=True
            )
    if is_untrained(network):
        return Preprocessing()
    raise ValueError(
        f"Cannot tell whether this {type(model).__name__} normalises images for the "
        f"{type(network).__name__} inside it, since it does not run on a probe image. Give the "
        "mean and std yourself, or normalize=False."
    )


class _Arrived(Exception):
    """Ends a forward pass at the first layer."""


def _at_stem(model: nn.Module, network: nn.Module, x: Tensor) -> Tensor | None:
    """Return the colour that reaches the first layer. Adapters skip the network's own hooks."""

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _Arrived(inputs[0])

    linear = (part for part in network.modules() if isinstance(part, nn.Linear))
    stem = first_convolution(network) or next(linear, network)
    with stem.register_forward_pre_hook(stop), torch.no_grad(), in_mode(model, training=False):
        try:
            model(x.contiguous().to(*placement(model)))
        except _Arrived as arrival:
            seen = arrival.args[0][0].float().cpu()
            return seen.flatten(1).median(dim=1).values if seen.ndim == 3 else seen.median()
        except (RuntimeError, AssertionError, TypeError, ValueError, IndexError):
            return None
    return None

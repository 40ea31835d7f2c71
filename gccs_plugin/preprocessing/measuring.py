"""Finding out what a model's own pipeline does, by putting probe images through it.

A config does not tell: a processor may also reverse the channels, shift or scale twice.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .normalize import Normalize
from .steps import Preprocessing, ResizeMode, Resizing

Pipeline = Callable[[Image.Image], Tensor]  # To a network's input, C×H×W.

_SIDE = 64
_TOLERANCE = 1e-3  # On the scale of [0, 1] pixels: a quarter of one level.
# Dull, so that a step which stretches the contrast shows.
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
            # Rounded, to shed float32's noise.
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

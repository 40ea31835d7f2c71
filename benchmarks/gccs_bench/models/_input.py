"""Decide the size, channels and normalisation with which a data set's images reach a model."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, abstains
from gccs_plugin.preprocessing.shapes import fixed_size
from gccs_plugin.preprocessing.steps import Preprocessing, ResizeMode, Resizing
from gccs_plugin.torch_guards.modules import first_convolution, placement

from ..data import MAX_SIDE, Dataset, ImageFiles, Split, TorchImages, check_size, read_as
from ..experiment import FileFormat, Size
from ._model_source import ModelSource
from ._options import ModelOptions

_USUAL_SIDES = (32, 64, 128, 224)


@dataclass(frozen=True)
class Reading:
    """Holds the format in which a model takes the images of a data set."""

    channels: int
    resizing: Resizing
    choices: FileFormat

    def of(self, images: Split, name: str) -> Split:
        if isinstance(files := images.images, ImageFiles):
            images = replace(images, images=files.with_choices(self.choices))
        return read_as(images, self.channels, self.resizing, name)


def colour_steps(source: ModelSource, options: ModelOptions, images: Split) -> Preprocessing:
    """Return the normalisation and channel order: from the flags, the file or the library."""
    steps = Preprocessing()
    if source.stored is not None:
        steps = source.stored
    elif source.own is not None and _follows_own(source, images):
        steps = source.own
    if options.statistics is not None:
        steps = replace(steps, statistics=options.statistics, source="as given")
    if options.channel_order is not None:
        steps = replace(steps, bgr=options.channel_order == "bgr")
    return replace(steps, resizing=None)


def fitting_reading(
    source: ModelSource, model: nn.Module, size: Size | None, choices: FileFormat, data: Dataset
) -> tuple[Reading, int]:
    """Return the likeliest image format that the model runs on, and its number of outputs."""
    resizing, failures = _resizing(source, size, choices.resize, data.test), []
    for channels in _channel_counts(source, data.test):
        reading = Reading(channels, resizing, choices)
        try:
            first = reading.of(data.test[:2], data.name).tensors()[0]
            return reading, _count_outputs(model, first, source.name)
        except ValueError as error:
            failures.append(error)
    raise failures[0]


def other_resizings(
    source: ModelSource, now: Resizing, stated_size: Size | None, images: Split
) -> list[Resizing]:
    """Return the other resizings with which the model may have been trained."""
    if isinstance(images.images, TorchImages):
        return []
    sizes, own, found = images.sizes(), source.own and source.own.resizing, []
    if now.function is None and not isinstance(images.images, ImageFiles):
        return [own] if own and stated_size is None and not source.origin else []
    if any(abs(width * now.size[0] / height - now.size[1]) >= 1 for height, width in sizes):
        found = [Resizing(now.size, "crop"), Resizing(now.size, "squash")]
    elif now.function is not None:  # A model's own pipeline may cut off a margin.
        found = [Resizing(now.size, "none" if set(sizes) == {now.size} else "squash")]
    if not (stated_size or source.origin or source.is_published):
        smaller = ((side, side) for side in _USUAL_SIDES if side < min(now.size))
        is_square = all(height == width for height, width in sizes)
        modes: tuple[ResizeMode, ...] = ("squash",) if is_square else ("crop", "squash")
        found += [Resizing(size, mode) for size in smaller for mode in modes]
        found += [own] if own else []
        stored = next(iter(sizes))
        if len(sizes) == 1 and stored != now.size and max(stored) <= MAX_SIDE:
            found.append(Resizing(stored, "none"))
    return [resizing for resizing in found if resizing != now]


def _count_outputs(model: nn.Module, images: Tensor, name: str) -> int:
    try:
        with torch.no_grad():
            guarded = Guarded(model)
            width = guarded(images.to(placement(model)[0])).shape[1]
            return width - 1 if abstains(guarded) else width
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(
            f"{name} fails on images of shape {tuple(images.shape[1:])}: {cause}"
        ) from error


def _channel_counts(source: ModelSource, images: Split) -> list[int]:
    """Return the numbers of channels to try, the likeliest first."""
    likely = natural = images.stored_shape()[0]
    stem = first_convolution(source.network)
    if source.origin and source.origin.shape:
        likely = source.origin.shape[0]
    elif stem and (source.built_as or source.own):  # A user's model may convert its input.
        likely = stem.in_channels
    # torchvision's loader makes every file RGB, and Grayscale() makes any file grey.
    counts = [1, 3] if isinstance(images.images, ImageFiles) or natural == 1 else [natural]
    return sorted(counts, key=lambda channels: (channels != likely, channels != natural))


def _resizing(
    source: ModelSource, size: Size | None, mode: ResizeMode | None, images: Split
) -> Resizing:
    """Return the resizing that the flags give, or else a checkpoint, or else the library."""
    if isinstance(images.images, TorchImages):  # The user's transform has done it.
        return Resizing(size or images.stored_shape()[1:], "none")
    own, is_files = source.own and source.own.resizing, isinstance(images.images, ImageFiles)
    if own and size is None and mode != "none" and (mode or _follows_own(source, images)):
        # Images that already have the size were made for it, unless they are files for a pipeline.
        is_ready = set(images.sizes()) == {own.size} and not (source.is_published and is_files)
        if mode == own.mode or not (mode or is_ready):
            return own
        size = own.size
    if source.origin and source.origin.shape:
        if size not in (None, trained := source.origin.shape[1:]):
            raise ValueError(f"{source.name} was trained on {trained} images, not at {size}.")
        size = trained
    if is_files or mode == "none":
        check_size(size, mode, images.sizes())
    usual = own.mode if own else "crop" if is_files else "none"
    return Resizing(size or images.stored_shape()[1:], mode or usual)


def _follows_own(source: ModelSource, images: Split) -> bool:
    """Return whether the model was probably trained with its library's preprocessing.

    Small images of one size are a data set such as CIFAR-10, which people train on as it is.
    """
    own, sizes = source.own, images.sizes()
    if own is None or own.resizing is None or source.is_published:
        return own is not None and source.is_published
    size = sizes.most_common(1)[0][0]
    small = len(sizes) == 1 and max(size) < min(own.resizing.size)
    fixed_elsewhere = fixed_size(source.network) not in (None, size)
    return isinstance(images.images, ImageFiles) and (not small or fixed_elsewhere)

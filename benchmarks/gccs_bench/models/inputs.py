"""Fitting a data set to a model: the size and normalisation of its images, and its classes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, abstains
from gccs_plugin._support.networks import first_convolution, fixed_size, placement
from gccs_plugin._support.preprocessing import Preprocessing, ResizeMode, Resizing

from ..data.dataset import DataSplits, Split
from ..data.functions import TorchImages
from ..data.image_files import MAX_SIDE, ImageFiles, check_size
from ..data.loading import read_as
from ..data.names import composed, is_number
from ..options.sections import FileFormat
from ..options.values import Size
from .files import ModelOptions, ModelSource
from .published import IMAGENET_CLASSES, imagenet_names
from .stored import ClassNames

_USUAL_SIDES = (32, 64, 128, 224)  # Models are often trained at these sizes, so they are tried.


@dataclass(frozen=True)
class InputFormat:
    """Holds the format in which a model takes the images of a data set."""

    channels: int
    resizing: Resizing
    choices: FileFormat

    def of(self, images: Split, name: str) -> Split:
        """Return the images in this format. `name` is the data set's, for error messages."""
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


def fitting_format(
    source: ModelSource, model: nn.Module, size: Size | None, choices: FileFormat, data: DataSplits
) -> tuple[InputFormat, int]:
    """Return the likeliest image format that the model runs on, and its number of outputs."""
    resizing, failures = _resizing(source, size, choices.resize, data.test), []
    for channels in _channel_counts(source, data.test):
        reading = InputFormat(channels, resizing, choices)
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


_SHOWN = 20


class Matching(StrEnum):
    """Says how the classes were matched to the outputs."""

    GIVEN = "as given"
    NAME = "by name"
    IMAGENET = "by ImageNet's names"
    NUMBER = "by number"
    ORDER = "in the data's order"


@dataclass(frozen=True)
class ClassMapping:
    """Maps each class of the data to an output of the model.

    If `is_masked`, the model keeps only these outputs, in the order of the classes.
    """

    classes: Sequence[str]
    indices: list[int]
    outputs: int
    matching: Matching
    is_masked: bool = False

    @property
    def is_by_name(self) -> bool:
        return self.matching in (Matching.NAME, Matching.IMAGENET)

    @property
    def labels(self) -> list[int]:
        """Return each class's label in the audit."""
        return list(range(len(self.classes))) if self.is_masked else self.indices

    def other_orders(self) -> list[Tensor]:
        """Return the relabellings that would result if other code had sorted the class names."""
        if len(self.classes) != self.outputs:
            return []
        orders: list[Tensor] = []
        for key in (str, str.casefold, _padded):
            places = {name: index for index, name in enumerate(sorted(self.classes, key=key))}
            label_of = dict(zip(self.indices, self.labels, strict=True))
            order = torch.empty(self.outputs, dtype=torch.long)
            order[self.labels] = torch.tensor([label_of[places[name]] for name in self.classes])
            if not any(map(order.equal, [torch.arange(self.outputs), *orders])):
                orders.append(order)
        return orders

    def reordered(self, order: Tensor) -> "ClassMapping":
        """Return the mapping in which each label `i` has become `order[i]`."""
        moved = order[self.labels].tolist()
        return replace(
            self, indices=[self.indices[label] for label in moved] if self.is_masked else moved
        )

    def pairs(self) -> str:
        """Return a text that lists the first classes, each with its output."""
        pairs = [
            f"{name} → {output}" for name, output in zip(self.classes, self.indices, strict=True)
        ]
        more = f", and {len(pairs) - _SHOWN} more" if len(pairs) > _SHOWN else ""
        return ", ".join(pairs[:_SHOWN]) + more

    def __str__(self) -> str:
        is_obvious = list(self.classes) == list(map(str, self.indices))
        pairs = "each is the output of its number" if is_obvious else self.pairs()
        text = f"Classes, {self.matching}: {pairs}."
        if others := self.outputs - len(self.classes):
            fate = "are masked" if self.is_masked else "count as errors; see --mask-other-classes"
            text += f" The other {others:,} outputs {fate}."
        return text


def _padded(name: str) -> str:
    """Return a sort key under which the numbers within names are in numerical order."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def match_classes(
    classes: Sequence[str],
    outputs: int,
    names: ClassNames | None,
    given: Sequence[str] | None,
    source: str,
) -> tuple[list[int], Matching]:
    """Return an output for each of the data's `classes`, and how they were matched.

    `names` are the model's own, and `given` is the user's order, which beats them.
    """
    if given is not None:
        if len(given) != outputs:
            raise ValueError(f"--classes has {len(given)} names; {source} has {outputs} outputs.")
        found = _by_name(classes, [[name] for name in given])
        return _whole(found, classes, "--classes has no single name like"), Matching.GIVEN

    numbers = [int(name) for name in classes] if all(map(is_number, classes)) else None
    plain = [[str(index)] for index in range(outputs)]
    if names is not None and len(names) == outputs and names != plain:
        found = _by_name(classes, names)
        # Labels that are only numbers name no class, so they cannot disagree with names.
        named_by_numbers = all(is_number(own[0]) for own in names)
        if None not in found or not numbers or (named_by_numbers and numbers != [*range(outputs)]):
            if None in found and outputs == IMAGENET_CLASSES and "tench" in names[0]:
                found = _by_name(classes, imagenet_names())
            trained = f"{source} was trained on the classes {[own[0] for own in names[:12]]}"
            return _whole(found, classes, f"{trained}, and no single one is"), Matching.NAME

    if len(classes) == outputs:
        return list(range(outputs)), Matching.NUMBER if numbers else Matching.ORDER
    if (
        numbers
        and len(set(numbers)) == len(numbers)
        and 0 <= min(numbers) <= max(numbers) < outputs
    ):
        return numbers, Matching.NUMBER
    if outputs == IMAGENET_CLASSES and None not in (found := _by_name(classes, imagenet_names())):
        return _whole(found, classes, ""), Matching.IMAGENET
    raise ValueError(
        f"{source} has {outputs} outputs; the data has {len(classes)} classes, such as "
        f"{list(classes[:5])}. Give the model's class order with --classes."
    )


def _by_name(classes: Sequence[str], names: ClassNames) -> list[int | None]:
    """Return each class's output, or None.

    An exact name beats one that differs in case or punctuation.
    """
    exact, loose = defaultdict(set), defaultdict(set)
    for index, aliases in enumerate(names):
        exact[composed(aliases[0])].add(index)
        for alias in aliases:
            loose[_loose(alias)].add(index)
    matches = (exact[name] or loose[_loose(name)] for name in classes)
    return [min(found) if len(found) == 1 else None for found in matches]


def _loose(name: str) -> str:
    if is_number(name):
        return str(int(name))
    return re.sub(r"[\s_/-]+", " ", composed(name)).strip().casefold()


def _whole(found: list[int | None], classes: Sequence[str], complaint: str) -> list[int]:
    """Return the outputs, or raise if a class has none or shares one."""
    if None in found:
        unmatched = classes[found.index(None)]
        raise ValueError(f"{complaint} {unmatched!r}. Give the model's class order with --classes.")
    if len(set(found)) < len(found):
        duplicates = [
            name for name, output in zip(classes, found, strict=True) if found.count(output) > 1
        ]
        raise ValueError(f"The classes {duplicates[:4]} mean the same output. Merge them.")
    return [index for index in found if index is not None]

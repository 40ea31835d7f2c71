"""Bringing a user's model and test images together: which images, at what size, and how scaled."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from gccs_adapters.guard import with_normalization
from gccs_plugin.preprocessing.inputs import Statistics, fixed_size
from gccs_plugin.torch_guards.modules import first_convolution

from ..data import Size, Split, TestSet, changed_since, check_size, overlap
from ..user_models import (
    ModelOptions,
    UserModel,
    count_outputs,
    mapping_notes,
    match_classes,
    open_model,
)
from ..warning import WarningRecord


@dataclass
class Audited:
    """`model` takes images in [0, 1], and the labels of `images` are its outputs' indices."""

    target: str
    options: ModelOptions
    data: TestSet
    image_size: Size | None
    count: int
    device: torch.device

    def __post_init__(self) -> None:
        data = self.data
        if self.image_size and data.on_disk:
            check_size(self.image_size, data.sizes)
        shape = data.shape[0], *(self.image_size or data.shape[1:])
        self.opened = open_model(self.target, self.options, shape, len(data.class_names))
        self.notes, self.warnings = list(self.opened.notes), list[WarningRecord]()
        unseen = self._unseen()
        sample = unseen.sample(self.count) if len(unseen) > self.count else unseen
        self.sources = data.sources(sample)
        self.warnings += data.flaws(sample)
        if self.opened.origin and self.opened.origin.trained_on:
            self.warnings += overlap(sample, self.opened.origin.trained_on)

        self.statistics = self._statistics()
        self.model = self.prepared(self.opened)
        self.images, self.outputs = self._fitted(sample)
        indices = self._class_indices()
        self.class_names = dict(zip(indices, data.class_names, strict=True))
        self.images = replace(self.images, labels=torch.tensor(indices)[self.images.labels])

    def prepared(self, opened: UserModel) -> nn.Module:
        """A surrogate gets the same normalisation, unless it is a checkpoint that has its own."""
        statistics = None if opened.origin and opened is not self.opened else self.statistics
        return with_normalization(opened.network.to(self.device), statistics)

    def _class_indices(self) -> list[int]:
        classes, names = self.data.class_names, self.opened.class_names
        try:
            indices, how = match_classes(
                classes, self.outputs, names, self.options.classes, self.target
            )
        except ValueError as error:  # A misread folder is the likelier cause.
            raise ValueError(" Also, ".join([str(error), *self.data.warnings])) from error
        self.notes += mapping_notes(classes, indices, how)
        by_position = indices == list(range(self.outputs)) and not (names or self.options.classes)
        other = next((one for one in _likely_orders(classes) if one != list(classes)), None)
        if by_position and other and self.data.on_disk:
            self.notes.append(
                "torchvision's ImageFolder would order these as text, and other code by their "
                f"numbers. For the other order, pass --classes {','.join(other[:4])},…"
            )
        return indices

    def _unseen(self) -> Split:
        """From a folder with no split, leave out what a checkpoint was trained on."""
        data, origin = self.data, self.opened.origin
        if data.unsplit_folder is None or origin is None:
            return data.split
        if origin.trained_on is not None:
            unseen = [one.digest not in origin.trained_on for one in data.split.facts()]
            if not any(unseen):
                raise ValueError(f"{self.target} was trained on every image in {data.name}.")
            if not all(unseen):
                self.notes.append(
                    f"Left out {unseen.count(False):,} images that it was trained on."
                )
            return data.split[torch.tensor(unseen)]
        if origin.dataset != data.name:
            if origin.dataset:
                self.notes.append(
                    f"It was trained on {origin.dataset}, so all of {data.name} is taken as unseen."
                )
            return data.split
        self.notes.append(f"It was trained on {data.name}, so only the held-out fifth is used.")
        self.warnings += changed_since(data.unsplit_folder, Path(self.target).expanduser())
        return data.held_out_fifth()

    @property
    def _uses_own_preprocessing(self) -> bool:
        """Small images of one size are a data set that the user's weights took as it is."""
        own, sizes = self.opened.preprocessing, self.data.sizes
        if own is None or self.opened.is_published:
            return own is not None
        small = len(sizes) == 1 and min(self.data.shape[1:]) < min(own.size)
        fixed_elsewhere = fixed_size(self.opened.network) not in (None, self.data.shape[1:])
        return self.data.on_disk and (not small or fixed_elsewhere)

    def _statistics(self) -> Statistics | None:
        own, statistics, source = self.opened.preprocessing, self.options.statistics, "as given"
        if statistics is None and own and self._uses_own_preprocessing:
            statistics, source = own.statistics, "the model's own"
        if statistics is not None:
            mean, std = (
                " ".join(f"{value:.4g}" for value in torch.as_tensor(part).flatten().tolist())
                for part in statistics
            )
            self.notes.append(f"Normalisation, {source}: mean {mean}, std {std}.")
        elif self.opened.origin is None:
            self.notes.append(
                "Normalisation: none, so the model gets [0, 1]. See --mean and --std."
            )
        return statistics

    def _channel_counts(self) -> list[int]:
        """Those to try, likeliest first."""
        opened, natural = self.opened, self.data.shape[0]
        likely, stem = natural, first_convolution(opened.network)
        if opened.origin and opened.origin.shape:
            likely = opened.origin.shape[0]
        elif stem and (opened.built_as or opened.preprocessing):  # A factory may adapt itself.
            likely = stem.in_channels
        # torchvision's loader makes every file RGB, and Grayscale() makes any file grey.
        counts = [1, 3] if self.data.on_disk or natural == 1 else [natural]
        return sorted(counts, key=lambda channels: (channels != likely, channels != natural))

    def _fitted(self, sample: Split) -> tuple[Split, int]:
        """The images as the model takes them, and its number of outputs."""
        data, opened, resize = self.data, self.opened, None
        own, trained_shape = opened.preprocessing, opened.origin and opened.origin.shape
        size = self.image_size or (trained_shape[1:] if trained_shape else None)
        if trained_shape and size != trained_shape[1:]:
            raise ValueError(f"{self.target} was trained on {trained_shape} images, not at {size}.")
        if own and data.on_disk and self._uses_own_preprocessing and size in (None, own.size):
            # Images that already have the size were made for the user's own weights.
            ready = set(data.sizes) == {own.size} and not opened.is_published
            size, resize = own.size, None if ready else own.resize
        elif size is None and data.on_disk:
            check_size(None, data.sizes)
        height, width = size or data.shape[1:]

        failures = []
        for channels in self._channel_counts():
            images = data.fitted(sample, (channels, height, width), resize)
            try:
                outputs = count_outputs(self.model, images[:2].tensors()[0], self.target)
            except ValueError as error:
                failures.append(error)
                continue
            how = f", by {own.description}" if own and resize else ""
            self.notes.insert(
                0, f"{data.name}: {len(images):,} test images at {channels}×{height}×{width}{how}."
            )
            return images, outputs
        raise failures[0]


def _likely_orders(names: tuple[str, ...]) -> tuple[list[str], list[str]]:
    def padded(name: str) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)

    return sorted(names), sorted(names, key=padded)

"""The model that hardening starts from, and the images that it trains, chooses and reports on."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from gccs_plugin._support.networks import in_mode, load_weights

from ..data.dataset import TEST, DataSplits, Split
from ..data.image_record import unrecognisable
from ..data.loading import TrainedOn, dataset_in_memory, load_dataset, with_validation
from ..defenses.unused_options import needs_of_data, refuse_unmet_needs
from ..models.checkpoints import WEIGHTS, without_normalisation
from ..models.files import ModelFiles, ModelOptions
from ..models.opening import OpenedModel, open_in_memory, open_model, refuse_unused_flags
from ..options.commands import HardenCommand, HardenOptions


@dataclass(frozen=True)
class FromFlags:
    """Opens the model and the data that a command names."""

    options: HardenCommand

    def open(self, device: torch.device) -> OpenedModel:
        options, stated = self.options, _stated(self.options)
        files = ModelFiles.read(options.target)
        data = load_dataset(
            options.dataset,
            options.data_dir,
            choices=stated.file_format_for(files),
            purpose="hardening",
            classes=stated.class_names_for(files),
        )
        if not (options.trained_on or options.validation_set):
            # Even built-in images are resized for a model that takes another size.
            for need in needs_of_data(data, reads_other_files=False):
                refuse_unmet_needs(options, [replace(need, options={*need.options} - {"resize"})])
        opened = open_model(files, stated, data, device)
        refuse_unused_flags([opened])
        return opened

    def reopen(self, folder: Path, given: OpenedModel, device: torch.device) -> OpenedModel:
        """Open an export as `gccs audit FOLDER` does, which needs no flag but a function's name."""
        function = given.source.function(given.options.network)
        opened = open_model(str(folder), ModelOptions(function), given.data, device)
        # A library may leave the weights mapped to their file, which Windows then cannot delete.
        for tensor in (*opened.model.parameters(), *opened.model.buffers()):
            tensor.data = tensor.data.clone()
        return opened


@dataclass(frozen=True)
class FromMemory:
    """Opens the model and the data sets of a Python call. Only copies of the model are ever run."""

    options: HardenOptions
    model: nn.Module
    sets: dict[str, Any]

    def open(self, device: torch.device) -> OpenedModel:
        data = dataset_in_memory(self.sets)
        return open_in_memory(copied(self.model), _stated(self.options), data, device)

    def reopen(self, folder: Path, given: OpenedModel, device: torch.device) -> OpenedModel:
        """Open a fresh copy of the caller's model, with the weights exported to `folder`."""
        model = copied(self.model)
        load(without_normalisation(model), safetensors.torch.load((folder / WEIGHTS).read_bytes()))
        return open_in_memory(model, given.options, given.data, device)


def _stated(options: HardenOptions) -> ModelOptions:
    # Dropped classes are switched off in the weights, so no wrapper may hide their outputs.
    return ModelOptions.of(options.but(mask_other_classes=False))


def copied(network: nn.Module) -> nn.Module:
    """Copy a network, even with the tensors that pruning computes, which deepcopy refuses."""
    values = (value for part in network.modules() for value in vars(part).values())
    computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    try:
        with torch.no_grad():  # Or a scripted copy's weights would pass gradients to the original.
            duplicate = copy.deepcopy(network, {id(value): value.clone() for value in computed})
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ValueError(
            f"Hardening trains a copy of the model, but copy.deepcopy fails on it: {error}"
        ) from error
    for ours, theirs in zip(duplicate.parameters(), network.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)
    return duplicate


def load(network: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load weights in train mode, in which layers drop what they have cached for eval mode."""
    with in_mode(network, training=True):
        load_weights(network, network.state_dict() | weights)


# Without a validation set, this share of the test images is taken for one, up to this many. More
# would make the choice surer, but the report less precise.
_VALIDATION_SHARE, _MOST_VALIDATION = 0.5, 2000
_NAMED = 5  # A message names at most this many classes.


@dataclass(frozen=True)
class HardeningSplits:
    """Holds hardening's splits. The model is not known to have seen a validation or test image.

    Attributes:
        unseen: The test images before any split, on which the input is checked.
        stated: The test images that --trained-on ruled out, as later audits must too.
        kept: The outputs whose classes have training images.
        description: A sentence that says where the validation images come from.
    """

    data: DataSplits
    validation: Split
    unseen: Split
    stated: Split
    kept: list[int]
    description: str


def split_images(opened: OpenedModel, options: HardenOptions) -> HardeningSplits:
    """Return the training, validation and test images, or raise if a class would lack some."""
    data = opened.data
    if data.validation or options.validation_set:
        data = with_validation(data, options, "hardening")
    classes = data.train.labels.unique()
    kept = sorted(opened.mapping.indices[label] for label in classes.tolist())
    _check_kept(opened, kept, may_drop=options.mask_other_classes)

    stated = data.test if options.trained_on else data.test[:0]
    data = _unseen(opened, data, options)
    stated = stated[~torch.isin(stated.positions, data.test.positions)]
    test = _of_classes(data.test, classes)
    validation = _of_classes(data.validation or data.test[:0], classes)
    notes = list(data.notes)
    if left_out := len(data.test) + len(data.validation or ()) - len(test) - len(validation):
        notes.append(f"Left out {left_out:,} images of the classes that are dropped.")
    unseen = test or validation
    if test and validation:
        _check_has_all(validation, classes, data, "validation")
        description = f"The choice is made on the {len(validation):,} validation images."
    else:
        kind = "test" if test else "validation"
        test, validation = _halved(unseen, options.hold_out, opened)
        description = (
            f"The {len(unseen):,} {kind} images are split: the choice is made on "
            f"{len(validation):,} of them, and the report on the other {len(test):,}."
        )
    _check_has_all(test, classes, data, "unseen test")
    if lacking := _lacking(validation, classes, data):
        notes.append(f"The limit cannot protect {lacking}, for lack of validation images.")

    train = _sampled(data.train, options.train_images)
    _check_has_all(train, classes, data, "sampled training")
    data = replace(data, train=train, test=test, validation=validation, notes=(*notes, description))
    return HardeningSplits(data, validation, unseen, stated, kept, description)


def _check_kept(opened: OpenedModel, kept: list[int], *, may_drop: bool) -> None:
    name, outputs = opened.source.name, opened.mapping.outputs
    if len(kept) < outputs and not may_drop:
        names = opened.output_names
        lacking = [names[output] for output in sorted(set(range(outputs)) - set(kept))]
        raise ValueError(
            f"{name} has {outputs:,} classes, and {opened.data.name} has no training images of "
            f"{_listed(lacking)}, which hardening would make it forget. Add images of them, or "
            "pass --mask-other-classes to drop them from the model."
        )
    if len(kept) < 2:
        raise ValueError(f"Hardening needs two classes or more; {opened.data.name} has one.")


def _unseen(opened: OpenedModel, data: DataSplits, options: HardenOptions) -> DataSplits:
    """Keep only those test and validation images that the model is known not to have seen."""
    source, notes = opened.source, list(data.notes)
    stated = None
    if options.trained_on:
        stated = TrainedOn.read(options.trained_on, data, options.data_dir)
    records = [record for record in (stated, source.seen) if record is not None]

    def unseen(images: Split, kind: str) -> Split:
        is_seen = torch.zeros(len(images), dtype=torch.bool)
        for record in records:
            is_seen |= record.has_seen(images, data)
        if is_seen.any():
            notes.append(f"Left out {int(is_seen.sum()):,} {kind} images that it has seen.")
        return images[~is_seen]

    # What the user states takes the place of a record that cannot recognise these images.
    is_blind = bool(records) and records[0].is_blind_to(data)
    has_record = source.origin is not None and source.origin.trained_on is not None
    is_known = not is_blind and (stated is not None or has_record or opened.assumption is None)
    test = unseen(data.test, "test") if is_known else data.test[:0]
    validation = unseen(data.validation, "validation") if data.validation else None
    data = replace(data, has_stated_training=stated is not None)
    if TEST not in data.stated_splits and test:
        notes.append(f"A fifth of {data.name} is held out as test images.")
    elif TEST not in data.stated_splits:  # The fifth is of no use as test images.
        train = _joined(data.train, data.test)
        data = replace(data, train=train, stated_splits=data.stated_splits | {TEST})
    if not (test or validation):
        advice = "Name a folder of images that it has not seen as --validation-set."
        if is_blind:
            raise ValueError(
                f"{unrecognisable(source.name, data)} {advice} Or name the folder of its training "
                "files as --trained-on."
            )
        cause = f"{source.name} has seen every test image of {data.name}"
        if not is_known:
            cause = f"Nothing says which images of {data.name} are new to {source.name}"
            advice += " If it was trained on other images, name those as --trained-on."
        raise ValueError(f"{cause}, and a model can know its training images by heart. {advice}")
    return replace(data, test=test, validation=validation, notes=tuple(notes))


def _halved(unseen: Split, count: int | None, opened: OpenedModel) -> tuple[Split, Split]:
    """Split the unseen images into test and validation images, class by class."""
    if count and count >= len(unseen):
        raise ValueError(f"--hold-out {count} leaves none of the {len(unseen):,} test images.")
    if len(unseen) == len(unseen.labels.unique()):
        raise ValueError(
            f"Hardening needs two images of a class that {opened.source.name} has not seen, one "
            "to choose on and one to report on. Add test images, or pass --validation-set."
        )
    wanted = count or min(_VALIDATION_SHARE * len(unseen), _MOST_VALIDATION)
    return unseen.hold_out(wanted / len(unseen))


def _sampled(images: Split, count: int | None) -> Split:
    if count and count > len(images):
        raise ValueError(f"--train-images is {count:,}; there are only {len(images):,}.")
    return images.sample(count) if count else images


def _joined(first: Split, second: Split) -> Split:
    """Join two splits of the same store of images."""
    positions = torch.cat([first.positions, second.positions])
    return replace(first, positions=positions, labels=torch.cat([first.labels, second.labels]))


def _of_classes(images: Split, classes: torch.Tensor) -> Split:
    return images[torch.isin(images.labels, classes)]


def _check_has_all(images: Split, classes: torch.Tensor, data: DataSplits, kind: str) -> None:
    if lacking := _lacking(images, classes, data):
        raise ValueError(
            f"There are no {kind} images of {lacking}, so hardening could give that up unnoticed. "
            "It needs some of every class."
        )


def _lacking(images: Split, classes: torch.Tensor, data: DataSplits) -> str:
    absent = classes[~torch.isin(classes, images.labels)].tolist()
    return _listed([data.class_names[label] for label in absent]) if absent else ""


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    noun = "class" if len(names) == 1 else "classes"
    return f"the {noun} {', '.join(map(repr, names[:_NAMED]))}{more}"

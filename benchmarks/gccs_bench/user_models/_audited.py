"""Bringing a user's model and test images together: which images, and at what size."""

from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import torch
from torch import nn

from gccs_adapters.guard import SelectedOutputs, preprocessed
from gccs_plugin.preprocessing.steps import Preprocessing, Resizing

from ..auditing import Audit, Chunks, Findings, Provenance, input_check, preprocessing_record
from ..checkpoints import Origin, read_origin
from ..data import ImageFiles, Split, TestSet, changed_since, check_size, load_test_set, unseen
from ..experiment import AuditCommand, FileFormat
from ..warning import WarningRecord, first_of_each_kind
from ._classes import ClassMapping
from ._input import COMPARED, GivenImages, ModelInput, right_on
from ._open import open_model
from ._options import ModelOptions


def audited_models(options: AuditCommand, device: torch.device) -> list["Audited"]:
    """Each with the same test images: those that none of them is known to have been trained on."""
    models = [Audited(target, options, device) for target in options.target]
    shared = models[0].unseen.positions
    for model in models[1:]:
        shared = shared[torch.isin(shared, model.unseen.positions)]
    if not len(shared):
        raise ValueError("Every image was used to train one of the models. Give them unseen ones.")
    for model in models:
        images, count = (
            model.unseen[torch.isin(model.unseen.positions, shared)],
            options.attack_images,
        )
        if others := len(model.unseen) - len(images):
            model.notes.append(f"Left out {others:,} images that another model was trained on.")
        model.take(images.sample(count) if len(images) > count else images)
    return models


class Audited:
    """`model` takes images in [0, 1], and the labels of `images` are its outputs' indices."""

    def __init__(
        self, target: str, options: AuditCommand, device: torch.device, data: TestSet | None = None
    ) -> None:
        self.target, self.options, self.device = target, options, device
        stated = ModelOptions.of(options, options.model)
        self.choices = file_format(target, options)
        self.data = data = data or load_test_set(options.dataset, options.data_dir, self.choices)
        if options.image_size and data.on_disk:
            check_size(options.image_size, data.sizes)
        shape = data.shape[0], *(options.image_size or data.shape[1:])
        self.opened = opened = open_model(target, stated, shape, len(data.class_names))
        opened.network.to(device)
        if opened.origin and len(options.target) > 1:  # The flags are for the other models.
            stated = ModelOptions(classes=None if opened.class_names else stated.classes)
        self.input = ModelInput(opened, stated, GivenImages(data.shape, data.sizes, data.on_disk))
        self.notes, self.warnings = list(opened.notes), list[WarningRecord]()
        self.unseen = self._unseen(opened.origin)

    def take(self, sample: Split) -> None:
        data, opened = self.data, self.opened
        self.sources = data.sources(sample)
        self.warnings += data.flaws(sample, bool(opened.origin and opened.origin.trained_on))

        self.steps = self.input.preprocessing()
        self.model = self.input.model(self.steps)
        self.images, outputs = self._fitted(sample)
        self.mapping = mapping = self._mapping(outputs)
        self.model = self._masked(self.model)
        self.class_names = dict(zip(mapping.labels, data.class_names, strict=True))
        self.images = self.prepared(sample)
        self._settle_alpha()
        self.notes += self.input.settle_transform_input(self.model, self.images)
        if isinstance(files := self.images.images, ImageFiles):
            self.notes += files.notes(self.images.positions)
        self.notes += [*self.input.notes(self.steps), str(mapping)]

    def prepared(self, images: Split, source: TestSet | None = None) -> Split:
        """Any images of the data's classes, read and labelled as the model takes them."""
        if isinstance(files := images.images, ImageFiles) and files.choices != self.choices:
            images = replace(images, images=files.with_choices(self.choices))
        images = (source or self.data).fitted(images, *self._fitting)
        return replace(images, labels=torch.tensor(self.mapping.labels)[images.labels])

    def findings(
        self, plan: Audit, surrogate: nn.Module | None = None, checks_input: bool = True
    ) -> Findings:
        chunks = Chunks(self.images.batches(plan.batch_size), None, count=len(self.images))
        found = plan.run(self.model, chunks, surrogate, self.check if checks_input else None)
        found = found.with_fields(class_names=self.class_names, _provenance=self.provenance())
        reports = [replace(one, warnings=self._with_own(one.warnings)) for one in found.reports]
        if distances := found.distances:
            distances = replace(distances, warnings=self._with_own(distances.warnings))
        return Findings(reports, distances)

    def _with_own(self, warnings: list[WarningRecord]) -> list[WarningRecord]:
        # What the data set says of a fault is more exact than what the audit saw of it.
        return first_of_each_kind([*reversed(self.warnings), *reversed(warnings)])[::-1]

    @property
    def outputs(self) -> int:
        return len(self.mapping.classes) if self.mapping.is_masked else self.mapping.outputs

    def target_class(self) -> int | None:
        if (name := self.options.target_class) is None:
            return None
        indices = {known: index for index, known in self.class_names.items()}
        if name not in indices:
            (nearest,) = get_close_matches(name, indices, n=1, cutoff=0)
            raise ValueError(f"{self.data.name} has no class {name!r}. Did you mean {nearest!r}?")
        return indices[name]

    def check(self, *_: object) -> input_check.InputCheck:
        return self.input.check(self.steps, self.mapping)

    def check_input(self) -> None:
        self.input.checked(self.check(), self.model, self.images, self.options.batch_size)

    def surrogate(self, target: str) -> nn.Module:
        """It gets the model's normalisation, unless its own is known."""
        stated = ModelOptions(self.options.model)
        opened = open_model(target, stated, self.data.shape, self.mapping.outputs)
        steps = Preprocessing() if opened.origin else opened.stored or self.steps
        return self._masked(preprocessed(opened.network.to(self.device), steps))

    def provenance(self) -> Provenance:
        opened, shape = self.opened, self.images[:1].tensors()[0].shape[1:]
        return Provenance(
            opened.name,
            opened.weights_sha256,
            preprocessing_record(opened.network, self.steps, shape)
            | self.choices.model_dump(exclude={"label_column"}),
            self.options.effort,
            self.options.seed,
            network=opened.built_as[0] if opened.built_as else None,
            dataset=self.data.name,
            outputs=self.mapping.indices if self.mapping.is_masked else None,
            notes=self.notes,
            sources=self.sources,
        )

    def _masked(self, model: nn.Module) -> nn.Module:
        return SelectedOutputs(model, self.mapping.indices) if self.mapping.is_masked else model

    def _mapping(self, outputs: int) -> ClassMapping:
        classes, is_masked = self.data.class_names, self.options.mask_other_classes
        if is_masked and len(classes) < 2:
            raise ValueError("--mask-other-classes needs two classes or more; the data has one.")
        try:
            mapping = ClassMapping.of(classes, outputs, self.opened, self.input.options.classes)
        except ValueError as error:  # A misread folder is the likelier cause.
            raise ValueError(" Also, ".join([str(error), *self.data.warnings])) from error
        return replace(mapping, is_masked=is_masked)

    def _unseen(self, origin: Origin | None) -> Split:
        """Without the images that a checkpoint of this project's was trained on."""
        data, name = self.data, self.opened.name
        if origin and origin.trained_on is not None:
            images = unseen(data.split, origin.trained_on)
            if not len(images):
                raise ValueError(
                    f"{name} was trained on every image in {data.name}. Give it unseen images."
                )
            if seen := len(data.split) - len(images):
                self.notes.append(f"Left out {seen:,} images that it was trained on.")
            return images
        if origin and data.unsplit_folder and origin.dataset == data.name:
            self.notes.append(f"It was trained on {data.name}, so only the held-out fifth is used.")
            self.warnings += changed_since(data.unsplit_folder, Path(self.target).expanduser())
            return data.held_out_fifth()
        _refuse_training_split(data)
        if origin and origin.dataset and data.unsplit_folder:
            self.notes.append(
                f"It was trained on {origin.dataset}, so all of {data.name} is taken as unseen."
            )
        return data.split

    def _fitted(self, sample: Split) -> tuple[Split, int]:
        """The images as the model takes them, and its number of outputs."""
        data, opened, failures = self.data, self.opened, []
        trained = opened.origin and opened.origin.shape
        size = self.options.image_size or (trained[1:] if trained else None)
        if trained and size != trained[1:]:
            raise ValueError(f"{opened.name} was trained on {trained} images, not at {size}.")
        resizing = self.input.resizing(size)
        if resizing is None and size is None and data.on_disk:
            check_size(None, data.sizes)
        for channels in self.input.channel_counts():
            try:
                self._fitting = channels, resizing or Resizing(size or data.shape[1:])
                images = data.fitted(sample, *self._fitting)
                first = images[:2].tensors()[0]
                outputs = self.input.count_outputs(self.model, first)
            except ValueError as error:
                failures.append(error)
                continue
            how = f", by {resizing.description}" if resizing and resizing.function else ""
            shape = "×".join(map(str, first.shape[1:]))
            self.notes.insert(0, f"{data.name}: {len(images):,} test images at {shape}{how}.")
            if resizing is None and set(data.sizes) != {tuple(first.shape[2:])}:
                resizing = Resizing((first.shape[2], first.shape[3]))
            self.steps = replace(self.steps, resizing=resizing)
            return images, outputs
        raise failures[0]

    def _settle_alpha(self) -> None:
        """Loaders drop the fourth band, unless their user put the images over white."""
        files = self.images.images
        if self.options.alpha or self.choices.alpha != "drop" or not isinstance(files, ImageFiles):
            return
        if self.opened.origin and self.opened.origin.shape:
            return
        if files.count_transparent(self.images.positions):
            choices = self.choices.but(alpha="white")
            on_white = replace(self.images, images=files.with_choices(choices))
            right = (right_on(self.model, one.sample(COMPARED)) for one in (on_white, self.images))
            if next(right).sum() > next(right).sum():
                self.images, self.choices = on_white, choices


def file_format(target: str, options: AuditCommand) -> FileFormat:
    """A checkpoint's images are read as in its training, unless a flag says otherwise."""
    path, usual = Path(target).expanduser(), FileFormat(alpha="drop")
    if path.is_file() and (origin := read_origin(path)) and origin.shape:
        usual = origin.file_format
    return usual.but(**FileFormat.of(options).model_dump(exclude_none=True))


def _refuse_training_split(data: TestSet) -> None:
    """Unless the user named it, as a CSV."""
    if data.is_training_split and (data.path.is_dir() or not data.on_disk):
        raise ValueError(
            f"{data.name} has labels for a training split only, and an audit of training images "
            "would flatter the model. Add a test split. If the model never saw these images, name "
            "their own folder, CSV or .npy file as --dataset."
        )

"""A row that is a user's file, from `--checkpoint`."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from torch import nn

from gccs_adapters.guard import Guarded, SelectedOutputs
from gccs_plugin.storage.files import write_atomically

from ..auditing import input_check
from ..checkpoints import save_plain
from ..data import changed_since, shared_images
from ..results import digest
from ..training import Trainer
from ..user_code import file_digest
from ..user_models import ClassMapping, GivenImages, ModelInput, ModelOptions, open_model
from ..warning import WarningRecord

_BATCH = 128


@dataclass(frozen=True)
class GivenFile:
    path: Path
    options: ModelOptions

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def identity(self) -> list[object]:
        return [self.name, self.source]

    @cached_property  # Every look at a job's key would read the whole file again.
    def source(self) -> str:
        flags = [self.options.statistics, self.options.classes, self.options.weights_key]
        flags += filter(None, [self.options.channel_order])
        return file_digest(self.path) + (f"-{digest(flags)}" if any(flags) else "")


class GivenModel:
    """`model` takes the table's images, and its outputs follow the table's classes."""

    model: nn.Module

    def __init__(self, file: GivenFile, trainer: Trainer) -> None:
        data, source = trainer.data, str(file.path)
        if not file.path.is_file():
            raise FileNotFoundError(f"There is no checkpoint file at {source}.")
        self.file, self.data = file, data
        self.opened = opened = open_model(source, file.options, data.shape, len(data.class_names))
        origin = opened.origin
        if origin and origin.shape not in (None, data.shape):
            raise ValueError(
                f"{source} was trained on {origin.shape} images; {data.name} has {data.shape}."
            )
        self._refuse_training_images()
        # The flags are for plain weights: a checkpoint of this project's has its own scaling.
        stated = file.options
        if origin:
            stated = ModelOptions(classes=None if opened.class_names else stated.classes)
        images = GivenImages(data.shape, Counter([data.shape[1:]]), data.on_disk)
        self.input = ModelInput(opened, stated, images)
        self.steps = self.input.preprocessing()
        opened.network.to(trainer.device)
        model = self.input.model(self.steps)
        outputs = self.input.count_outputs(model, data.test[:2].tensors()[0])
        if outputs != len(data.class_names):
            raise ValueError(f"{source} has {outputs} outputs for {len(data.class_names)} classes.")
        mapping = ClassMapping.of(data.class_names, outputs, opened, stated.classes)
        self.mapping = replace(mapping, is_masked=True)
        if mapping.indices != list(range(outputs)):
            self.model = SelectedOutputs(model, mapping.indices)
        else:
            self.model = model if origin else Guarded(model)
        self.notes = [*opened.notes, *self.input.settle_transform_input(self.model, data.test)]
        self.notes += [*self.input.notes(self.steps), str(mapping)]
        self.warnings = self._checked_input()
        if origin and not origin.trained_on and origin.dataset == data.name and data.unsplit_folder:
            self.warnings += changed_since(data.unsplit_folder, file.path)

    def save(self, path: Path) -> None:
        """In a form that `gccs_bench.load` opens."""
        if self.opened.built_as is None:
            write_atomically(path, self.file.path.read_bytes())
            return
        by_output = sorted(zip(self.mapping.indices, self.data.class_names, strict=True))
        names, name = [name for _, name in by_output], self.opened.built_as[0]
        save_plain(self.opened.network, self.steps, path, name, self.data.shape, names)

    def _refuse_training_images(self) -> None:
        """All rows share the test images, so none can be left out for this one."""
        origin, test = self.opened.origin, self.data.test
        if origin and origin.trained_on and (count := shared_images(test, origin.trained_on)):
            raise ValueError(
                f"{self.file.path} was trained on {count:,} of the {len(test):,} test images in "
                f"{self.data.name}. Give the data a test split that it has not seen, or use gccs "
                "audit, which leaves those images out."
            )

    def _checked_input(self) -> list[WarningRecord]:
        check = self.input.check(self.steps, self.mapping)
        if self.opened.origin:  # Its flags are ignored, so they could not answer an error.
            check = replace(check, stated=input_check.EVERYTHING)
        return self.input.checked(check, self.model, self.data.test, _BATCH)

"""A row that is a user's file, from `--checkpoint`."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from gccs_adapters.guard import Guarded, with_normalization
from gccs_plugin.storage.files import write_atomically

from ..checkpoints import save_plain
from ..data import changed_since, overlap
from ..results import digest
from ..training import Trainer
from ..user_code import file_digest
from ..user_models import (
    ModelOptions,
    Reordered,
    count_outputs,
    mapping_notes,
    match_classes,
    open_model,
)
from ..warning import WarningRecord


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
        # The flags are for plain weights: a checkpoint of this project's has its own scaling.
        model = opened.network
        if origin is None:
            model = Guarded(with_normalization(model, file.options.statistics))
        outputs = count_outputs(model, data.test[:2].tensors()[0], source)
        if outputs != len(data.class_names):
            raise ValueError(f"{source} has {outputs} outputs for {len(data.class_names)} classes.")
        given = None if opened.class_names and origin else file.options.classes
        self.indices, how = match_classes(
            data.class_names, outputs, opened.class_names, given, source
        )
        in_order = self.indices == list(range(outputs))
        self.model = (model if in_order else Reordered(model, self.indices)).to(trainer.device)
        self.notes = opened.notes
        if origin is None or not in_order:
            self.notes += mapping_notes(data.class_names, self.indices, how)

    @property
    def warnings(self) -> list[WarningRecord]:
        origin, data = self.opened.origin, self.data
        if origin and origin.trained_on:
            return list(overlap(data.test, origin.trained_on))
        if origin and origin.dataset == data.name and data.unsplit_folder:
            return list(changed_since(data.unsplit_folder, self.file.path))
        return []

    def save(self, path: Path) -> None:
        """In a form that `gccs_bench.load` opens."""
        if self.opened.built_as is None:
            write_atomically(path, self.file.path.read_bytes())
            return
        names = [name for _, name in sorted(zip(self.indices, self.data.class_names, strict=True))]
        network, statistics = self.opened.network, self.file.options.statistics
        save_plain(network, statistics, path, self.opened.built_as[0], self.data.shape, names)

"""Collect what a user's flags say about a model that was trained elsewhere."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from gccs_plugin.preprocessing.normalize import Numbers, checked_statistics

from ..data import read_lines
from ..experiment import AuditCommand, Experiment, FileFormat, HardenOptions, Size
from ._files import ModelFiles
from ._hardened import Hardened
from ._transforms import Transform


@dataclass(frozen=True)
class ModelOptions:
    network: str | None = None
    statistics: tuple[Numbers, Numbers] | None = None
    classes: list[str] | None = None
    weights_key: str | None = None
    channel_order: str | None = None
    masks_other_classes: bool = False
    image_size: Size | None = None
    file_format: FileFormat = field(default_factory=FileFormat)
    backbone: nn.Module | None = None  # Only `load` can give this and `transform`.
    transform: Transform | None = None

    @classmethod
    def of(cls, flags: AuditCommand | HardenOptions | Experiment) -> "ModelOptions":
        statistics = None
        if flags.mean is not None and flags.std is not None:
            statistics = checked_statistics((flags.mean, flags.std))
        return cls(
            flags.model,
            statistics,
            listed_classes(flags.classes),
            flags.weights_key,
            flags.channel_order,
            flags.mask_other_classes,
            flags.image_size,
            FileFormat.of(flags),
        )

    def file_format_for(self, target: str | ModelFiles) -> FileFormat:
        """Return how to read image files: as the flags say, or else as in the model's training."""
        files, usual = ModelFiles.read(target), FileFormat(alpha="drop")
        if files.hardened:
            return self.reading_as(files.hardened).file_format
        if files.origin and files.origin.shape:
            usual = files.origin.file_format
        return usual.but(**self.file_format.model_dump(exclude_none=True))

    def class_names_for(self, files: ModelFiles) -> set[str]:
        """Return the names that are known to be classes, from --classes and from the model."""
        return {*(self.classes or ()), *files.class_names}

    def reading_as(self, hardened: Hardened) -> "ModelOptions":
        """Return options that read images as in hardening, unless a flag says otherwise."""
        usual = hardened.file_format.but(resize=None) if self.image_size else hardened.file_format
        return replace(
            self,
            image_size=self.image_size or hardened.image_size,
            file_format=usual.but(**self.file_format.model_dump(exclude_none=True)),
        )


def listed_classes(flag: Path | tuple[str, ...] | None) -> list[str] | None:
    """Return the names that --classes gives, directly or as the lines of a file."""
    if isinstance(flag, Path):
        return [line.strip() for line in read_lines(flag.expanduser()).splitlines() if line.strip()]
    return None if flag is None else list(flag)

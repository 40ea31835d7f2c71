"""What a user's flags say about a model that was trained elsewhere."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from gccs_plugin.preprocessing.normalize import Numbers, checked_statistics

from ..data import read_lines
from ..experiment import AuditCommand, Experiment, FileFormat, HardenCommand, Size
from ._checkpoints import read_origin
from ._hardened import Hardened, find_hardened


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

    @classmethod
    def of(cls, flags: AuditCommand | HardenCommand | Experiment) -> "ModelOptions":
        statistics = None
        if flags.mean is not None and flags.std is not None:
            statistics = checked_statistics((flags.mean, flags.std))
        classes = None
        if isinstance(flags.classes, Path):
            lines = read_lines(flags.classes.expanduser()).splitlines()
            classes = [line.strip() for line in lines if line.strip()]
        elif flags.classes is not None:
            classes = list(flags.classes)
        return cls(
            flags.model,
            statistics,
            classes,
            flags.weights_key,
            flags.channel_order,
            flags.mask_other_classes,
            flags.image_size,
            FileFormat.of(flags),
        )

    def file_format_for(self, target: str) -> FileFormat:
        """A checkpoint's images are read as in its training, unless a flag says otherwise."""
        path, usual = Path(target).expanduser(), FileFormat(alpha="drop")
        if found := find_hardened(target):
            return self.reading_as(found.record).file_format
        if path.is_file() and (origin := read_origin(path)) and origin.shape:
            usual = origin.file_format
        return usual.but(**self.file_format.model_dump(exclude_none=True))

    def reading_as(self, hardened: Hardened) -> "ModelOptions":
        """With the images read as in hardening, unless a flag says otherwise."""
        usual = hardened.file_format.but(resize=None) if self.image_size else hardened.file_format
        return replace(
            self,
            image_size=self.image_size or hardened.image_size,
            file_format=usual.but(**self.file_format.model_dump(exclude_none=True)),
        )

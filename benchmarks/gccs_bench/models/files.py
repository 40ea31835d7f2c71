"""What a model's files and the user's flags say about it. The files are read once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from torch import nn

from gccs_plugin._support.files import config_in
from gccs_plugin._support.preprocessing import Numbers, Preprocessing, checked_statistics

from ..data.dataset import Shape
from ..data.image_record import ImageRecord
from ..data.label_columns import read_lines
from ..options.commands import AuditCommand, Experiment, HardenOptions
from ..options.sections import FileFormat
from ..options.values import Size
from .checkpoints import MODEL_PATH, WEIGHTS, Hardened, Origin, hardened_record, origin_of
from .networks import Transform
from .published import ADAPTER_CONFIG
from .stored import ClassNames, stored_class_names
from .timm_files import folder_config
from .weights_file import WeightsFile, read_weights

TIMM_FOLDER = "local-dir:"  # timm puts this before the name of a folder.


@dataclass(frozen=True)
class ModelFiles:
    """Holds what a model's files contain, before any network is built.

    A folder of timm, transformers or PEFT is left for that library to read.

    Attributes:
        target: The file, folder, name or `module:function` that the user gave.
        location: What to open. For the output folder of `gccs harden`, it is the model inside.
        file: The contents of `location`, if that is a file.
        origin: The config of one of this project's checkpoints.
        hardened: The record that `gccs harden` wrote for this model.
        hardened_weights: The file that holds that record.
    """

    target: str
    location: str
    file: WeightsFile | None = None
    origin: Origin | None = None
    hardened: Hardened | None = None
    hardened_weights: WeightsFile | None = None

    @classmethod
    def read(cls, target: "str | ModelFiles") -> "ModelFiles":
        """Read the files that `target` names, unless they have been read already."""
        if isinstance(target, ModelFiles):
            return target
        target = target.removeprefix(TIMM_FOLDER)
        path = Path(target).expanduser()
        record, weights = _hardening_for(path)
        if record and weights and weights.path == path / WEIGHTS:
            path /= record.model or WEIGHTS
        location = str(path) if record else target
        if not path.is_file():
            return cls(target, location, hardened=record, hardened_weights=weights)
        file = weights if weights and weights.path == path else read_weights(path)
        if record is None and (record := hardened_record(file)):
            weights = file
        config = config_in(path, file.metadata)
        origin = None if config is None else origin_of(path, config)
        return cls(target, location, file, origin, record, weights)

    @property
    def class_names(self) -> set[str]:
        """Return every class name that the files record, in any of their lists."""
        if self.hardened:
            return set(self.hardened.class_names)
        if self.origin:
            return set(self.origin.class_names or ())
        if self.file:
            settings = list(self.file.settings.values())
        else:
            settings = [folder_config(Path(self.location).expanduser())]
        return {aliases[0] for names in stored_class_names(settings) for aliases in names}


def describes_model(folder: Path) -> bool:
    """Return whether a folder has the config of timm, transformers or PEFT."""
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def _hardening_for(path: Path) -> tuple[Hardened | None, WeightsFile | None]:
    """Return the record and the weights of the hardening whose folder or model is at `path`."""
    # Each folder comes with the name that its record must give to the model.
    folders: dict[Path, str | None] = {} if describes_model(path) else {path: None}
    for parent in path.absolute().parents[:2] if path.exists() else ():
        if MODEL_PATH.fullmatch(name := path.absolute().relative_to(parent).as_posix()):
            folders[parent] = name
    for folder, model in folders.items():
        if (folder / WEIGHTS).is_file():
            weights = read_weights(folder / WEIGHTS)
            record = hardened_record(weights)
            if record and model in (None, record.model):
                return record, weights
    return None, None


class Kind(Enum):
    """Names the form in which a model came."""

    CHECKPOINT = auto()  # This project wrote it.
    WEIGHTS = auto()
    TIMM = auto()
    HUGGING_FACE = auto()
    ADAPTER = auto()
    FUNCTION = auto()


@dataclass(frozen=True)
class ModelSource:
    """Holds a user's network, and all that its files say about it.

    Attributes:
        name: How reports name the model. It has no absolute path.
        network: The network, with its weights.
        weights_sha256: The digest of its file, or else of its state dict.
        class_names: Lists of names for its outputs. A list of another length is ignored.
        own: The preprocessing that its library provides for it.
        is_published: Whether its weights are known to have been trained with `own`.
        stored: The normalisation that its file says it was trained with.
        was_told_normalisation: Whether `stored` is what the user told `wrap` or timm's train.py.
        origin: What one of this project's checkpoints says about its training.
        built_as: For a file of plain weights, the name and shape that rebuild its network.
        notes: What the user should know about how it was opened.
        kind: The form in which it came.
        location: Its file, its folder, its name on a hub or its function.
        unmerged: For an adapter, a function that builds PEFT's model.
        base: For an adapter, the location of its base model.
        hardened: The record that `gccs harden` wrote for it.
    """

    name: str
    network: nn.Module
    weights_sha256: str | None
    class_names: list[ClassNames]
    own: Preprocessing | None = None
    is_published: bool = False
    stored: Preprocessing | None = None
    was_told_normalisation: bool = False
    origin: Origin | None = None
    built_as: tuple[str, Shape] | None = None
    notes: list[str] = field(default_factory=list)
    kind: Kind = Kind.FUNCTION
    location: str = ""
    unmerged: Callable[[], nn.Module] | None = None
    base: str | None = None
    hardened: Hardened | None = None

    @property
    def has_stated_normalisation(self) -> bool:
        """Return whether the user stated its normalisation, or our own training fixed it."""
        return bool(
            self.was_told_normalisation or self.hardened or (self.origin and self.origin.shape)
        )

    @property
    def takes_network(self) -> bool:
        """Return whether --model has any effect on it."""
        if self.origin:
            return self.origin.needs_backbone
        if self.kind == Kind.FUNCTION:
            return self.hardened is not None
        return self.kind in (Kind.WEIGHTS, Kind.ADAPTER)

    def names_of(self, outputs: int) -> ClassNames | None:
        """Return the first of its lists of class names that has one for each output."""
        return next((names for names in self.class_names if len(names) == outputs), None)

    def function(self, stated: str | None) -> str | None:
        """Return the --model that a copy of it needs: a user's function, or an adapter's base."""
        name = self.location if self.kind == Kind.FUNCTION else stated
        return self.base or (name if name and ":" in name else None)

    @property
    def trained_on(self) -> ImageRecord | None:
        """Return the training images that its files record."""
        if self.origin and self.origin.trained_on is not None:  # Hardening adds its own to these.
            return self.origin.trained_on
        return self.hardened.training_images() if self.hardened else None

    @property
    def seen(self) -> ImageRecord | None:
        """Return its training images, and the validation images on which hardening chose it."""
        record = self.trained_on
        return record | self.hardened.validation_images() if record and self.hardened else record


@dataclass(frozen=True)
class ModelOptions:
    """Holds the user's flags that say how to open a model and how to prepare its input."""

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

    def file_format_for(self, files: ModelFiles) -> FileFormat:
        """Return how to read image files: as the flags say, or else as in the model's training."""
        usual = FileFormat(alpha="drop")
        if files.hardened and self.image_size:
            usual = files.hardened.file_format.but(resize=None)
        elif files.hardened:
            usual = files.hardened.file_format
        elif files.origin and files.origin.shape:
            usual = files.origin.file_format
        return usual.but(**self.file_format.model_dump(exclude_none=True))

    def class_names_for(self, files: ModelFiles) -> set[str]:
        """Return the names that are known to be classes, from --classes and from the model."""
        return {*(self.classes or ()), *files.class_names}


def listed_classes(flag: Path | tuple[str, ...] | None) -> list[str] | None:
    """Return the names that --classes gives, directly or as the lines of a file."""
    if isinstance(flag, Path):
        return [line.strip() for line in read_lines(flag.expanduser()).splitlines() if line.strip()]
    return None if flag is None else list(flag)

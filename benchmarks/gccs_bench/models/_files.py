"""Read a model's files, once, for both the data and the network that depend on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gccs_plugin.storage.files import config_in

from ._adapters import ADAPTER_CONFIG
from ._checkpoints import Origin, origin_of
from ._hardened import MODEL_PATH, WEIGHTS, Hardened, hardened_record
from ._stored import stored_class_names
from ._timm_folder import folder_config
from ._weights_file import WeightsFile, read_weights

TIMM_FOLDER = "local-dir:"  # timm puts this before the name of a folder.


@dataclass(frozen=True)
class ModelFiles:
    """Holds what a model's files contain, before any network is built.

    A folder of timm, transformers or PEFT is left for that library to read.

    Attributes:
        target: The file, folder, name or `module:function` that the user gave.
        location: What to open. For the output folder of `gccs harden`, it is the model inside.
        file: The contents of `location`, if that is a file.
        config: The config of one of this project's checkpoints.
        origin: What that config says about the training.
        hardened: The record that `gccs harden` wrote for this model.
        hardened_weights: The file that holds that record.
    """

    target: str
    location: str
    file: WeightsFile | None = None
    config: dict[str, Any] | None = None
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
        if record is None and (record := hardened_record(path, file.metadata)):
            weights = file
        config = config_in(path, file.metadata)
        origin = None if config is None else origin_of(path, config)
        return cls(target, location, file, config, origin, record, weights)

    @property
    def class_names(self) -> set[str]:
        """Return every class name that the files record, in any of their lists."""
        if self.hardened:
            return set(self.hardened.class_names)
        if self.config:
            settings = [self.config.get("training") or {}]
        elif self.file:
            settings = list(self.file.settings.values())
        else:
            settings = [folder_config(Path(self.location).expanduser())]
        return {aliases[0] for names in stored_class_names(settings) for aliases in names}


def describes_model(folder: Path) -> bool:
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
            record = hardened_record(weights.path, weights.metadata)
            if record and model in (None, record.model):
                return record, weights
    return None, None

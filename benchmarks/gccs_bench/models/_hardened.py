"""What `gccs harden` records in its weights, so that its output opens as the given model did."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from gccs_plugin.preprocessing.normalize import Numbers, checked_statistics
from gccs_plugin.preprocessing.steps import Size
from gccs_plugin.storage.limits import check_classes, check_image_shape

from ..data import ImageRecord
from ..experiment import FileFormat
from ..storage import from_json, to_json

WEIGHTS, CHECKPOINT, MODEL_FOLDER = "weights.safetensors", "checkpoint.safetensors", "model"
METADATA_KEY, _VERSION = "gccs_hardening", 1
# A file must not point outside its own folder.
MODEL_PATH = re.compile(rf"{re.escape(CHECKPOINT)}|{MODEL_FOLDER}(/(?!\.\.$)[^/\\]+)?")


@dataclass(frozen=True)
class Hardened:
    """The record in a hardened model's weights. docs/formats.md describes each field."""

    model: str | None  # The copy in the format that was given. A function's model has none.
    network: str | None
    weights_key: str | None
    given_sha256: str | None
    statistics: tuple[Numbers, Numbers] | None  # For the weights' own network, with no wrapper.
    bgr: bool
    transform_input: bool
    image_size: Size | None  # None where the model's own pipeline resizes.
    file_format: FileFormat
    class_names: list[str]
    trained_on: dict[str, str]
    chosen_on: dict[str, str]
    format_version: int = _VERSION
    file: Path | None = field(default=None, compare=False)  # It was read from there. Not stored.

    def __post_init__(self) -> None:
        if self.model is not None and not MODEL_PATH.fullmatch(self.model):
            raise ValueError(f"it names the model {self.model!r}")
        if self.statistics:
            checked_statistics(self.statistics)
        check_classes(len(self.class_names), "It")
        check_image_shape((1, *(self.image_size or (1, 1))), "It")

    def training_images(self) -> ImageRecord:
        return ImageRecord.read(self.trained_on, self.file) or ImageRecord(frozenset())

    def validation_images(self) -> ImageRecord:
        return ImageRecord.read(self.chosen_on, self.file) or ImageRecord(frozenset())

    def metadata(self) -> dict[str, str]:
        stored = {key: value for key, value in vars(self).items() if key != "file"}
        return {"format": "pt", METADATA_KEY: to_json(stored)}


def hardened_record(path: Path, metadata: Mapping[str, str]) -> Hardened | None:
    """Return the record in the metadata of the weights at `path`, if hardening wrote them."""
    if METADATA_KEY not in metadata:
        return None
    try:
        plain = json.loads(metadata[METADATA_KEY])
        if (version := plain["format_version"]) <= _VERSION:
            return replace(from_json(Hardened, plain), file=path)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"The record of hardening in {path} is damaged.") from error
    raise ValueError(
        f"{path} has format version {version}, newer than this release's {_VERSION}. Upgrade "
        "gccs-plugin."
    )

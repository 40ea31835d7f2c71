"""results.json: the one place where records become JSON, and back."""

import hashlib
import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter

from gccs_plugin.storage.files import write_atomically

from ._older_formats import converted
from ._records import Results

FORMAT = "gccs-table"
FORMAT_VERSION = 3
RESULTS_FILE = "results.json"

T = TypeVar("T")

_adapter = cache(TypeAdapter)


def to_json(value: object, **options: Any) -> str:
    return json.dumps(value, default=_plain, **options)


def _plain(value: Any) -> object:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else asdict(value)


def digest(value: object) -> str:
    return hashlib.sha256(to_json(value, sort_keys=True).encode()).hexdigest()[:12]


def from_json(kind: type[T], plain: object) -> T:
    """Records from what `json.loads` returned. A misfit is a ValueError."""
    return _adapter(kind).validate_python(plain)  # type: ignore[arg-type]


def read_results(path: Path) -> Results:
    try:
        plain = json.loads(path.read_bytes())
        if plain["format"] != FORMAT:
            raise ValueError(plain["format"])
        if (version := plain["format_version"]) <= FORMAT_VERSION:
            return from_json(Results, converted(plain))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged, or `gccs table` did not write it.") from error
    raise ValueError(
        f"{path} has format version {version}, newer than this release's {FORMAT_VERSION}. "
        "Upgrade gccs-plugin."
    )


def write_results(path: Path, results: Results) -> None:
    """One line for each run: indenting them would take a line for every number."""
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, **vars(results)}
    runs = ",\n".join(f"    {to_json(run)}" for run in head.pop("runs"))
    fields = "".join(f"  {to_json(key)}: {to_json(value)},\n" for key, value in head.items())
    write_atomically(path, f'{{\n{fields}  "runs": [\n{runs}\n  ]\n}}\n'.encode())

"""Typed records as JSON, and the one reader of their versioned files."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, TypeAdapter

T = TypeVar("T")
Json = dict[str, Any]

_adapter = cache(TypeAdapter)


@dataclass(frozen=True)
class RecordFormat(Generic[T]):
    """Reads and writes one kind of JSON record. docs/formats.md describes each kind."""

    file: str
    name: str
    version: int
    kind: type[T]
    converted: Callable[[Json], Json] = dict  # It converts any earlier version to this one.
    receipted: tuple[str, ...] = ()  # Files beside it that no release wrote without a receipt.

    def read(self, path: Path) -> T:
        try:
            plain = json.loads(path.read_bytes())
            if plain["format"] != self.name:
                raise ValueError(plain["format"])
            if (version := plain["format_version"]) <= self.version:
                return from_json(self.kind, self.converted(plain))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{path} is damaged, or is not a {self.name} record.") from error
        raise ValueError(
            f"{path} has format version {version}, newer than this release's {self.version}. "
            "Upgrade gccs-plugin."
        )

    def is_in(self, folder: Path) -> bool:
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            return json.loads((folder / self.file).read_bytes())["format"] == self.name
        return False

    def encoded(self, record: T) -> bytes:
        """Return JSON with a line for each field, and for each record in a list.

        Ordinary indentation would give every number a line of its own.
        """
        fields = {"format": self.name, "format_version": self.version, **vars(record)}
        lines = (f"  {to_json(key)}: {_field_text(value)}" for key, value in fields.items())
        return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _field_text(value: object) -> str:
    if isinstance(value, list) and value and (is_dataclass(value[0]) or isinstance(value[0], dict)):
        return "[\n" + ",\n".join(f"    {to_json(item)}" for item in value) + "\n  ]"
    return to_json(value)


def to_json(value: object, **options: Any) -> str:
    return json.dumps(value, default=_plain, **options)


def _plain(value: Any) -> object:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else asdict(value)


def from_json(kind: type[T], plain: object) -> T:
    """Build records from what `json.loads` returned, or raise a ValueError."""
    return _adapter(kind).validate_python(plain)  # type: ignore[arg-type]


def digest(value: object) -> str:
    return hashlib.sha256(to_json(value, sort_keys=True).encode()).hexdigest()[:16]

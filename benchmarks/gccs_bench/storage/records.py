"""Typed records as versioned JSON files, which hold no absolute paths."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass
from functools import cache
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, Generic, TypeVar

import torch
from pydantic import BaseModel, TypeAdapter
from torch import Tensor, nn

from gccs_plugin._support.networks import tensors_in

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
        fields = {"format": self.name, "format_version": self.version}
        fields |= record if isinstance(record, dict) else vars(record)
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


def public_path(path: Path, top: Path | None = None) -> str:
    """Return a path that is safe to show.

    A relative path stays as it is. An absolute one starts at the name of `top` if it lies there,
    and is otherwise cut to its last name.
    """
    if not path.is_absolute():
        return path.as_posix()
    if top is not None and path.is_relative_to(top.absolute()):
        return PurePath(top.absolute().name, path.relative_to(top.absolute())).as_posix()
    return path.name


def public_argument(value: object) -> object:
    """Return an option's value, with each absolute path in it cut to its last name."""
    if isinstance(value, list | tuple):
        return type(value)(map(public_argument, value))
    if isinstance(value, dict):
        return {public_argument(key): public_argument(inner) for key, inner in value.items()}
    if not isinstance(value, str | os.PathLike):
        return value
    text = str(os.fspath(value))
    path = PureWindowsPath(text)  # This class reads both Windows and POSIX paths.
    return f"…/{path.name}" if path.root else text


def public_command(command: str) -> str:
    """Return a `gccs` command line with each absolute path cut to its last name."""
    if command.startswith("gccs "):
        with suppress(ValueError):
            return shlex.join(map(_public_word, shlex.split(command)))
    return command


def _public_word(word: str) -> str:
    flag, value = re.fullmatch(r"(--[\w-]+=)?(.*)", word, re.DOTALL).groups("")  # type: ignore[union-attr]
    return flag + ",".join(str(public_argument(part)) for part in value.split(","))


def tensor_bytes(tensor: Tensor) -> memoryview:
    """Return the bytes of a tensor's values, even if it is quantised or sparse."""
    plain = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return plain.cpu().contiguous().flatten().view(torch.uint8).numpy().data


def weights_digest(network: nn.Module) -> str | None:
    """Return the SHA-256 of the state dict's tensors in order, or None if there are none."""
    digest, tensors = hashlib.sha256(), list(tensors_in(network.state_dict()))
    for tensor in tensors:
        digest.update(tensor_bytes(tensor))
    return digest.hexdigest() if tensors else None

"""The work store, which keeps the intermediate results from which a command resumes."""

import json
import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gccs_plugin._support.files import plain_tensors, write_atomically

from ..options.user_code import OUR_PACKAGES, file_digest
from ..workers import Workers
from .records import digest, from_json, to_json

T = TypeVar("T")

_CHECKSUM, _RECORD = "gccs_checksum", "gccs_record"
_HALF_WRITTEN_PIECE = re.compile(r"\.[0-9a-f]{16}\.safetensors\.[0-9a-f]{32}\.partial")
_LIBRARIES = (
    *("torch", "torchvision", "timm", "transformers", "pillow"),
    *("adversarial-robustness-toolbox", "torchattacks", "pyautoattack"),
)


@dataclass(frozen=True)
class Work:
    """Names one intermediate result, called a piece, in the work store.

    A piece holds tensors, a record or both. It is named by its key, by this project's own code and
    by the versions of its libraries. A damaged piece counts as absent.
    """

    folder: Path
    workers: Workers = field(default_factory=Workers)
    key: str = ""

    def under(self, *key: object) -> "Work":
        """Return the piece whose key is this one's, extended by all else that it depends on."""
        return replace(self, key=digest([self.key or _program_digest(), key]))

    def once(self, kind: type[T], compute: Callable[[], T]) -> T:
        """Return the stored record, or else compute and store a new one."""
        if (stored := self.record(kind)) is not None:
            return stored
        self.write(record=(record := compute()))
        return from_json(kind, json.loads(to_json(record)))  # A resumed run would read this.

    def record(self, kind: type[T]) -> T | None:
        if (stored := self._read()) is None:
            return None
        return from_json(kind, json.loads(as_bytes(stored[_RECORD])))

    def tensors(self) -> dict[str, Tensor] | None:
        return _without_record(self._read())

    def tensors_on_main(self) -> dict[str, Tensor] | None:
        """Return the main process's tensors, since the other hosts need not share its folder."""
        return _without_record(_unpacked(self.workers.from_main(self._content)))

    def write(self, tensors: Mapping[str, Tensor] | None = None, record: object = None) -> None:
        plain = plain_tensors(tensors or {}) | {_RECORD: as_tensor(to_json(record).encode())}
        plain[_CHECKSUM] = torch.tensor(_checksum(plain))
        with suppress(FileExistsError):
            self.folder.mkdir(mode=0o700, parents=True)  # It may hold a user's images.
        self.workers.visible(self.folder)
        write_atomically(self._path, safetensors.torch.save(plain))
        self.workers.publish(self.key, b"written")

    def discard(self) -> None:
        self.workers.withdraw(self.key)
        self._path.unlink(missing_ok=True)

    def clear(self) -> None:
        """Delete every piece, whatever its key. The folder may hold a user's files, which stay."""
        for path in filter(_is_piece, list(self.folder.glob("*"))):
            path.unlink(missing_ok=True)

    @property
    def has_pieces(self) -> bool:
        return any(map(_is_piece, self.folder.glob("*")))

    @property
    def _path(self) -> Path:
        return self.folder / f"{self.key}.safetensors"

    def _read(self) -> dict[str, Tensor] | None:
        # A host on a network file system may go on believing that the file is absent.
        if self.workers.fetch(self.key) is not None:
            self.workers.visible(self._path)
        return _unpacked(self._content())

    def _content(self) -> bytes:
        with suppress(FileNotFoundError, NotADirectoryError):
            return self._path.read_bytes()
        return b""


def as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def _is_piece(path: Path) -> bool:
    """Return whether a work store wrote this file, as its checksum's entry shows."""
    if path.suffix != ".safetensors":
        return bool(_HALF_WRITTEN_PIECE.fullmatch(path.name))
    with suppress(OSError, SafetensorError), safe_open(path, framework="pt") as file:
        return _CHECKSUM in file.keys()  # noqa: SIM118
    return False


def _without_record(stored: dict[str, Tensor] | None) -> dict[str, Tensor] | None:
    if stored is None:
        return None
    return {name: tensor for name, tensor in stored.items() if name != _RECORD}


def _unpacked(content: bytes) -> dict[str, Tensor] | None:
    try:
        tensors = safetensors.torch.load(content)
        stored = int(tensors.pop(_CHECKSUM))
    except (SafetensorError, KeyError, ValueError, RuntimeError):
        return None
    return tensors if stored == _checksum(tensors) else None


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{value.dtype}{value.shape}".encode(), checksum)
        checksum = zlib.crc32(value.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


@cache
def _program_digest() -> str:
    sources = (sorted(Path(str(files(package))).rglob("*.py")) for package in OUR_PACKAGES)
    code = [file_digest(path) for paths in sources for path in paths]
    return digest([code, list(map(installed_version, _LIBRARIES))])


def installed_version(package: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(package)
    return None

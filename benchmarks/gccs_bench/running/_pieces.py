"""work/: the pieces of an unfinished table, each keyed by all that it depends on."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from gccs_plugin import __version__
from gccs_plugin.storage.files import write_atomically

from ..checksums import pack_json, pack_tensors, unpack_json, unpack_tensors
from ..results import AUDIT_VERSION, PROTOCOL_VERSION, Protocol, digest, from_json, to_json
from ..workers import Workers

T = TypeVar("T")


class Pieces:
    """A damaged piece counts as absent.

    A host may go on believing that a file is absent, so new records also go to the workers.
    """

    def __init__(self, table_folder: Path, protocol: Protocol, workers: Workers) -> None:
        # What all pieces depend on names their folder. A key holds the rest.
        shared = [protocol, __version__, PROTOCOL_VERSION, AUDIT_VERSION]
        self.path, self.workers = table_folder / "work" / digest(shared), workers

    def file(self, key: object, suffix: str) -> Path:
        return self.path / f"{digest(key)}{suffix}"

    def read(self, key: object, kind: type[T]) -> T | None:
        path = self.file(key, ".json")
        plain = unpack_json(self.workers.fetch(path.name) or _content(path))
        return None if plain is None else from_json(kind, plain)

    def write(self, key: object, record: object) -> None:
        path, content = self.file(key, ".json"), pack_json(to_json(record))
        write_atomically(path, content)
        self.workers.publish(path.name, content)

    def once(self, key: object, kind: type[T], compute: Callable[[], T]) -> T:
        """The stored record for `key`, or else a new one, which is stored."""
        if (stored := self.read(key, kind)) is not None:
            return stored
        self.write(key, record := compute())
        return from_json(kind, json.loads(to_json(record)))  # Just as a resumed run would get it.

    def discard(self, key: object) -> None:
        path = self.file(key, ".json")
        self.workers.withdraw(path.name)
        path.unlink(missing_ok=True)

    def read_tensors(self, key: object) -> dict[str, Tensor] | None:
        path = self.file(key, ".safetensors")
        if self.workers.fetch(path.name) is not None:
            self.workers.visible(path)
        return unpack_tensors(_content(path))

    def write_tensors(self, key: object, tensors: Mapping[str, Tensor]) -> None:
        path = self.file(key, ".safetensors")
        write_atomically(path, pack_tensors(tensors))
        self.workers.publish(path.name, b"written")

    def discard_tensors(self, key: object) -> None:
        path = self.file(key, ".safetensors")
        self.workers.withdraw(path.name)
        path.unlink(missing_ok=True)


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""

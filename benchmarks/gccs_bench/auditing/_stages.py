"""Stages that an interrupted audit need not repeat."""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gccs_adapters.guard import seeded
from gccs_plugin.storage.files import write_atomically

from ..checksums import pack_tensors, unpack_tensors
from ..progress import Meter, note


class Journal:
    """The state after each last finished stage, in files that are named by all it depends on."""

    def __init__(self, folder: Path, identity: object) -> None:
        self.folder, self.identity = folder, identity
        self.used: set[Path] = set()
        self.has_resumed = False

    def read(self, key: object) -> dict[str, Tensor] | None:
        try:
            state = unpack_tensors(self._file(key).read_bytes())
        except OSError:
            return None
        if state and not self.has_resumed:
            self.has_resumed = True
            note("Going on where an interrupted audit stopped.")
        return state

    def write(self, key: object, state: dict[str, Tensor]) -> None:
        with suppress(OSError):  # A full disk should cost the journal, and not the audit.
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds users' images.
            write_atomically(self._file(key), pack_tensors(state))

    def discard(self) -> None:
        for path in self.used:
            with suppress(OSError):
                path.unlink()
        with suppress(OSError):
            self.folder.rmdir()

    def _file(self, key: object) -> Path:
        digest = hashlib.sha256(os.fsencode(repr([self.identity, key]))).hexdigest()[:24]
        self.used.add(path := self.folder / f"{digest}.safetensors")
        return path


@dataclass
class Stages:
    """Each stage has a seed of its own, so a resumed run draws what an unbroken one would."""

    seed: int
    device: torch.device
    meter: Meter
    work: float  # On the meter, for all the stages together.
    journal: Journal | None = None
    key: object = None

    SAVED = ("finished",)

    def __post_init__(self) -> None:
        self.finished: list[str] = []
        self.holders: Sequence[Any] = [self]

    def resume(self, *holders: Any) -> None:
        """Each names, in `SAVED`, its attributes that the stages change."""
        self.holders = [self, *holders]
        if not self.journal or not (state := self.journal.read(self.key)):
            return
        for key, holder, name in self._attributes():
            if isinstance(now := getattr(holder, name), Tensor):
                setattr(holder, name, state[key].to(now.device, copy=True))
            else:
                setattr(holder, name, json.loads(state[key].numpy().tobytes()))

    def run(self, name: str, stage: Callable[[], None], share: float = 0) -> None:
        """`share` is its usual part of the work."""
        is_finished = name in self.finished
        if not is_finished:
            with seeded(zlib.crc32(f"{self.seed} {name}".encode()), self.device):
                stage()
            self.finished.append(name)
            if self.journal:
                state = {key: _tensor(getattr(*place)) for key, *place in self._attributes()}
                self.journal.write(self.key, state)
        self.meter.advance(share * self.work, is_finished)

    def _attributes(self) -> list[tuple[str, Any, str]]:
        numbered = enumerate(self.holders)
        return [(f"{at}.{name}", holder, name) for at, holder in numbered for name in holder.SAVED]


def _tensor(value: object) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)

"""Stages that an interrupted audit need not repeat."""

import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gccs_adapters.guard import seeded

from ..rendering import Meter, note
from ..storage import Work, as_bytes, as_tensor


@dataclass
class Stages:
    """Each stage has a seed of its own, so a resumed run draws what an unbroken one would."""

    seed: int
    device: torch.device
    meter: Meter
    amount: float  # On the meter, for all the stages together.
    work: Work | None = None  # The place of the state after the last finished stage.

    SAVED = ("finished",)

    def __post_init__(self) -> None:
        self.finished: list[str] = []
        self.holders: Sequence[Any] = [self]

    def under(self, key: object, weight: float = 1) -> "Stages":
        return replace(self, amount=weight * self.amount, work=self.work and self.work.under(key))

    def resume(self, *holders: Any) -> None:
        """Each names, in `SAVED`, its attributes that the stages change."""
        self.holders = [self, *holders]
        if not self.work or not (state := self.work.tensors()):
            return
        note("Going on where an interrupted audit stopped.")
        for key, holder, name in self._attributes():
            if isinstance(now := getattr(holder, name), Tensor):
                setattr(holder, name, state[key].to(now.device, copy=True))
            else:
                setattr(holder, name, json.loads(as_bytes(state[key])))

    def run(self, name: str, stage: Callable[[], None], share: float = 0) -> None:
        """`share` is its usual part of the time."""
        is_finished = name in self.finished
        if not is_finished:
            with seeded(zlib.crc32(f"{self.seed} {name}".encode()), self.device):
                stage()
            self.finished.append(name)
            if self.work:
                state = {key: _tensor(getattr(*place)) for key, *place in self._attributes()}
                with suppress(OSError):  # A full disk should not cost the audit itself.
                    self.work.write(state)
        self.meter.advance(share * self.amount, is_finished)

    def _attributes(self) -> list[tuple[str, Any, str]]:
        numbered = enumerate(self.holders)
        return [(f"{at}.{name}", holder, name) for at, holder in numbered for name in holder.SAVED]


def _tensor(value: object) -> Tensor:
    return value if isinstance(value, Tensor) else as_tensor(json.dumps(value).encode())

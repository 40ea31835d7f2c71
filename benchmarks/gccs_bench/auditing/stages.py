"""Seeds, progress and checkpoints for the audit's stages, so that an interrupted audit resumes."""

import json
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gccs_adapters.guard import seeded

from ..rendering.progress import Meter, note
from ..storage.work import Work, as_bytes, as_tensor

# A state of more than these bytes is saved at most once in these seconds. An interruption loses
# that much more work, but saving after every stage would cost more than a fast network's attacks.
_LARGE_STATE, _SECONDS_BETWEEN_SAVES = 16 * 2**20, 20


@dataclass
class Stages:
    """Records which stages are finished, and the state that they left.

    Each stage has a seed of its own, so a resumed audit draws what an unbroken one would.

    Attributes:
        amount: How far all the stages together advance the meter.
        work: The place where the state is saved.
    """

    seed: int | str
    device: torch.device
    meter: Meter
    amount: float
    work: Work | None = None

    def __post_init__(self) -> None:
        self.finished: dict[str, float] = {}  # It has each stage's share of `amount`.
        self.holders: dict[str, Any] = {}  # It gives the object that has each saved attribute.
        self.saved_at = time.monotonic()

    def under(self, key: object, weight: float = 1) -> "Stages":
        """Return new stages that save under `key`, and get `weight` times this one's progress."""
        return replace(self, amount=weight * self.amount, work=self.work and self.work.under(key))

    def resume(self, *holders: Any) -> None:
        """Restore the attributes that each holder lists in `SAVED`, and save them from now on."""
        self.holders = {name: holder for holder in holders for name in holder.SAVED}
        if not self.work or not (state := self.work.tensors()):
            return
        note("Going on where an interrupted audit stopped.")
        for name, holder in self.holders.items():
            if isinstance(now := getattr(holder, name), Tensor):
                setattr(holder, name, state[name].to(now.device, copy=True))
            else:
                setattr(holder, name, json.loads(as_bytes(state[name])))
        self.finished = json.loads(as_bytes(state["finished"]))
        self.meter.advance(sum(self.finished.values()) * self.amount, is_skipped=True)

    def run(
        self, names: Sequence[str], shares: Mapping[str, float], attack: Callable[[str], None]
    ) -> None:
        """Call `attack` with the name of each unfinished stage, and save the state after each.

        `shares` has the stages' usual parts of the time. A stage that it lacks counts for nothing.
        """
        for name in [name for name in names if name not in self.finished]:
            with seeded(zlib.crc32(f"{self.seed} {name}".encode()), self.device):
                attack(name)
            self.finished[name] = shares.get(name, 0)
            if self.work:
                self._save(self.work)
            self.meter.advance(self.finished[name] * self.amount)

    def _save(self, work: Work) -> None:
        state = {name: _tensor(getattr(holder, name)) for name, holder in self.holders.items()}
        state["finished"] = _tensor(self.finished)
        is_small = sum(tensor.nbytes for tensor in state.values()) <= _LARGE_STATE
        if is_small or time.monotonic() - self.saved_at >= _SECONDS_BETWEEN_SAVES:
            with suppress(OSError):  # A full disk should not cost the audit itself.
                work.write(state)
            self.saved_at = time.monotonic()


def _tensor(value: object) -> Tensor:
    return value if isinstance(value, Tensor) else as_tensor(json.dumps(value).encode())

"""Ends this process when any other has failed, been killed or got stuck."""

import os
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from typing import NoReturn

import torch.distributed as dist

from ..rendering import ticks

ADVICE = "Finished work is kept: run the same command to go on."
LOST_CONTACT = "contact with another process or host was lost"
_BEAT = 0.5
LINGER = 3 * _BEAT  # The store may die with this process, and the others must read it first.
_LONGEST_SILENCE = 120
_FAILED = "failed"


class Watch(threading.Thread):
    """Watches the next process in a thread. The first process to see a fault tells them all."""

    def __init__(self, store: "dist.Store", rank: int, size: int, timeout: float) -> None:
        super().__init__(daemon=True)
        self.store, self.rank, self.next, self.timeout = store, rank, (rank + 1) % size, timeout
        self.silence = min(timeout, _LONGEST_SILENCE)
        self._stopped, self._beats = threading.Event(), count()
        self._seen: dict[str, tuple[bytes, float]] = {}
        self._pulse()  # At once, or a process that dies early would seem not to have started.

    def stop(self) -> None:
        self._stopped.set()
        self.join()

    def announce(self, reason: str) -> str:
        """Tell the others why the command ends, and return the first reason that anyone gave."""
        with suppress(dist.DistError):
            return self.store.compare_set(_FAILED, "", reason).decode()
        return reason

    def end(self, reason: str, linger: float = LINGER) -> NoReturn:
        """Exit at once, since the main thread may be stuck. Atomic writes make that safe."""
        os.write(
            sys.stderr.fileno(), f"gccs: process {self.rank} ends: {reason}. {ADVICE}\n".encode()
        )
        time.sleep(linger)
        os._exit(2)

    def run(self) -> None:
        while not self._stopped.wait(_BEAT):
            # The store's own host may be the one that froze.
            deadline = threading.Timer(self.silence, self.end, [LOST_CONTACT])
            deadline.start()
            try:
                reason = self._look()
            except dist.DistError:
                reason = LOST_CONTACT
            deadline.cancel()
            if reason and not self._stopped.is_set():
                self.end(reason)

    def _pulse(self) -> None:
        self.store.set(f"pulse/{self.rank}", f"{next(self._beats)} {ticks()}")

    def _look(self) -> str | None:
        self._pulse()
        if self.store.check([_FAILED]):
            return self.store.get(_FAILED).decode()
        key = f"pulse/{self.next}"
        beat, _, progress = (self.store.get(key) if self.store.check([key]) else b"").partition(
            b" "
        )
        limit = self.silence if beat else self.timeout
        if self._unchanged_for("beat", beat) > limit:
            return self.announce(f"process {self.next} gave no sign of life for {limit:g} s")
        if self._unchanged_for("progress", progress) > self.timeout + LINGER:
            return self.announce(
                f"process {self.next} made no progress for {self.timeout:g} s (--timeout). It "
                "hangs, or trains with one that does"
            )
        return None

    def _unchanged_for(self, name: str, value: bytes) -> float:
        if name not in self._seen or self._seen[name][0] != value:
            self._seen[name] = value, time.monotonic()
        return time.monotonic() - self._seen[name][1]

"""Shares work and news between processes, through torchrun's store."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from ..experiment import DEFAULT_TIMEOUT
from ..rendering import tick, track
from ._forking import Task, run_forked

_POLL = 0.05
_CHUNK_BYTES = 4 * 2**20  # The store refuses a value of over 8 MiB.
_CACHED_ABSENCE = 90  # By default, an NFS client believes for up to 60 s that a file is absent.


@dataclass
class Workers:
    """Coordinates this process with the others of its command. By default there are none.

    Its waits have no time limit, since the watch ends this process if another one stops.
    """

    rank: int = 0
    size: int = 1
    store: "dist.Store | None" = None
    timeout: float = DEFAULT_TIMEOUT
    _offered: int = 0
    _barriers: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def run_each(
        self, tasks: Sequence[Task], description: str = "", forks: int = 0
    ) -> Iterator[None]:
        """Run each task in one of the processes, or in up to `forks` new ones if this is alone.

        A task leaves its result in the work store. This yields whenever it sees one finish, and
        ends when all have. Tasks that show their own progress need no `description`.
        """
        if self.store is None and forks and tasks:
            with closing(run_forked(tasks, min(forks, len(tasks)))) as finished:
                for _ in track(tasks, description):
                    next(finished)
                    yield
            return
        for task in track(tasks, description) if description else tasks:
            self._offered += 1  # Every process offers the same tasks, and the first takes each.
            if self.store is None or self.store.add(f"claim/{self._offered}", 1) == 1:
                task()
                yield
        self.barrier()

    def gather(self, tasks: Sequence[Callable[[], bytes]], description: str) -> list[bytes]:
        """Run each task in one of the processes, and return all the results in every process."""
        if self.store is None:
            return [task() for task in track(tasks, description)]
        named = {f"task/{self._offered + number}": task for number, task in enumerate(tasks)}

        def run(name: str) -> None:
            self.publish(name, named[name]())

        for _ in self.run_each([partial(run, name) for name in named], description):
            pass
        return [self.fetch(name) or b"" for name in named]

    def barrier(self) -> None:
        if self.store is not None:
            self._barriers += 1
            arrived = self.store.add(key := f"barrier/{self._barriers}", 1)
            while arrived < self.size:
                _pause()
                arrived = self.store.add(key, 0)

    def publish(self, name: str, content: bytes) -> None:
        if self.store is not None:
            starts = range(0, len(content), _CHUNK_BYTES)
            for number, start in enumerate(starts):
                self.store.set(f"news/{name}/{number}", content[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
            self.store.set(f"news/{name}", str(len(starts)))

    def fetch(self, name: str) -> bytes | None:
        if self.store is None or not self.store.check([f"news/{name}"]):
            return None
        chunks = range(int(self.store.get(f"news/{name}")))
        return b"".join(self.store.get(f"news/{name}/{number}") for number in chunks)

    def withdraw(self, name: str) -> None:
        if self.store is not None and self.store.delete_key(f"news/{name}"):
            number = 0
            while self.store.delete_key(f"news/{name}/{number}"):
                number += 1

    def from_main(self, read: Callable[[], bytes]) -> bytes:
        """Call `read` in the main process, and return its result in every process."""
        if self.store is None:
            return read()
        name = f"main/{self._barriers}"
        if self.is_main:
            self.publish(name, read())
        self.barrier()
        content = self.fetch(name)
        self.barrier()
        if self.is_main:
            self.withdraw(name)
        assert content is not None
        return content

    def visible(self, path: Path) -> Path:
        """Wait until this host sees a file or folder that another is known to have made."""
        deadline = time.monotonic() + min(self.timeout, _CACHED_ABSENCE)
        while self.store is not None and not path.exists():
            if time.monotonic() > deadline:
                raise ValueError(f"Every host must see the same folder; {path} is not shared.")
            _pause()
            for folder in reversed(path.parents[:3]):
                with suppress(OSError):
                    os.scandir(folder).close()  # Opening it makes the client ask the server again.
        return path

    @contextmanager
    def process_group(self, device: torch.device) -> Iterator[None]:
        """Set up torch's default process group, in which the processes train one model."""
        if self.store is None:
            yield
            return
        self.barrier()  # Setting up blocks the store, and so the watch, until all have come.
        backend = "gloo"
        if device.type != "cpu":
            backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
        dist.init_process_group(
            backend,
            store=dist.PrefixStore("group", self.store),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=2 * self.timeout),  # The watch speaks first.
        )
        yield
        dist.destroy_process_group()  # Not after a failure, when it could wait for the others.


def _pause() -> None:
    tick()
    time.sleep(_POLL)

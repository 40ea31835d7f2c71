"""The processes that share a command's work, by forking or under torchrun."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from .devices import chosen_device, device_identity
from .options.sections import DEFAULT_TIMEOUT
from .rendering.progress import collect_notes, note, tick, ticks, track

T = TypeVar("T")
Task = Callable[[], object]

_tasks: Sequence[Task] = ()  # A forked process inherits them, so that none has to be pickled.


def can_fork() -> bool:
    """Tell whether forking is safe here. Where it is not, tasks run one after another."""
    if sys.platform != "linux" or multiprocessing.get_start_method(allow_none=True) == "spawn":
        return False
    is_daemon = multiprocessing.current_process().daemon  # It may have no children.
    # Once autograd has seen an accelerator, it refuses to run in a forked process.
    return not is_daemon and not torch.accelerator.is_available()


def run_forked(tasks: Sequence[Callable[[], T]], processes: int) -> Generator[T, None, None]:
    """Yield the results as they come. The processes end with this one, however it ends."""
    global _tasks
    _tasks, (watched, kept_open) = tasks, os.pipe()
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, context, _start, (watched, kept_open))
    try:
        for future in as_completed([pool.submit(_run, index) for index in range(len(tasks))]):
            result, notes = future.result()
            for text in notes:
                note(text)
            yield result
    except BrokenProcessPool as error:
        raise ChildProcessError(
            "A process was killed, as happens when memory runs out. With OMP_NUM_THREADS=1, the "
            "defenses run one at a time."
        ) from error
    finally:
        os.close(kept_open)
        pool.shutdown(cancel_futures=True)
        os.close(watched)
        _tasks = ()


def _start(watched: int, kept_open: int) -> None:
    """Set up a forked process, which exits when its parent's end of the pipe closes."""

    def leave_with_the_parent() -> None:
        os.read(watched, 1)
        os._exit(0)

    os.close(kept_open)
    gc.freeze()  # Collecting the parent's objects takes time, and copies their pages.
    threading.Thread(target=leave_with_the_parent, daemon=True).start()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Between tasks, it would print a traceback.


def _run(index: int) -> tuple[Any, list[str]]:
    notes = collect_notes()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return _tasks[index](), notes
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


_POLL = 0.05
_CHUNK_BYTES = 4 * 2**20  # The store refuses a value of over 8 MiB.
_CACHED_ABSENCE = 90  # By default, an NFS client believes for up to 60 s that a file is absent.


@dataclass
class Workers:
    """Coordinates this process with the others of its command. By default there are none.

    Its waits have no time limit, since a `Watch` thread ends this process if another one stops.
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
        """Wait until every process has called this."""
        if self.store is not None:
            self._barriers += 1
            arrived = self.store.add(key := f"barrier/{self._barriers}", 1)
            while arrived < self.size:
                _pause()
                arrived = self.store.add(key, 0)

    def publish(self, name: str, content: bytes) -> None:
        """Put bytes in the shared store, where any process can `fetch` them by name."""
        if self.store is not None:
            starts = range(0, len(content), _CHUNK_BYTES)
            for number, start in enumerate(starts):
                self.store.set(f"news/{name}/{number}", content[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
            self.store.set(f"news/{name}", str(len(starts)))

    def fetch(self, name: str) -> bytes | None:
        """Return the bytes that were published under this name, or None if there are none."""
        if self.store is None or not self.store.check([f"news/{name}"]):
            return None
        chunks = range(int(self.store.get(f"news/{name}")))
        return b"".join(self.store.get(f"news/{name}/{number}") for number in chunks)

    def withdraw(self, name: str) -> None:
        """Delete what was published under this name."""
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
            timeout=timedelta(seconds=2 * self.timeout),  # `Watch` times out first, and says why.
        )
        yield
        dist.destroy_process_group()  # A failure skips this, since it could hang then.


def _pause() -> None:
    tick()
    time.sleep(_POLL)


ADVICE = "Finished work is kept: run the same command to go on."
LOST_CONTACT = "contact with another process or host was lost"
_BEAT = 0.5  # Each process sends a heartbeat at this interval, in seconds.
LINGER = 3 * _BEAT  # The store may die with this process, and the others must read it first.
_LONGEST_SILENCE = 120  # A process counts as dead after this many seconds without a heartbeat.
_FAILED = "failed"


class Watch(threading.Thread):
    """Watches the heartbeat of the next rank in a thread, and reports a fault to all processes."""

    def __init__(self, store: "dist.Store", rank: int, size: int, timeout: float) -> None:
        super().__init__(daemon=True)
        self.store, self.rank, self.next, self.timeout = store, rank, (rank + 1) % size, timeout
        self.silence = min(timeout, _LONGEST_SILENCE)
        self._stopped, self._beats = threading.Event(), count()
        self._seen: dict[str, tuple[bytes, float]] = {}
        self._pulse()  # Without this, a process that dies early would seem not to have started.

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


_STOPPED = "it was told to stop, as torchrun does when another process has failed"


@contextmanager
def joined_workers(timeout: float = DEFAULT_TIMEOUT) -> Iterator[Workers]:
    """Yield this process's place among those of torchrun, and end it if another one fails."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Workers()
        return
    try:
        shared, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    except dist.DistError as error:
        raise ConnectionError(f"The processes did not meet in {timeout:g} s ({error}).") from error
    # torchrun's store outlives a restart of the processes; their claims must not.
    store = dist.PrefixStore(f"gccs/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    workers, watch = Workers(rank, size, store, timeout), Watch(store, rank, size, timeout)
    usual = signal.signal(signal.SIGTERM, lambda *_: watch.end(_STOPPED, linger=0))
    watch.start()
    try:
        yield workers
        workers.barrier()
    except BaseException as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It has yet to print its own error.
        watch.stop()
        if isinstance(error, dist.DistError) or "/gloo/" in str(error):
            raise ConnectionError(f"{watch.announce(LOST_CONTACT)}. {ADVICE}") from error
        watch.announce(f"process {rank} failed ({str(error) or type(error).__name__})")
        time.sleep(LINGER)
        raise
    watch.stop()
    signal.signal(signal.SIGTERM, usual)
    # Without torchrun, the store lives in the main process, which must therefore leave last.
    left, deadline = store.add("left", 1), time.monotonic() + watch.silence
    while workers.is_main and left < size and time.monotonic() < deadline:
        time.sleep(0.01)
        left = store.add("left", 0)


@contextmanager
def training_workers(timeout: float, device_name: str | None) -> Iterator[Workers]:
    """Join processes that train one model together, each of which needs its own accelerator."""
    with joined_workers(timeout) as workers:
        device = chosen_device(device_name)
        if workers.size > 1 and device.type != "cpu":
            _refuse_shared_device(workers, device_identity(device))
        yield workers


def _refuse_shared_device(workers: Workers, identity: str) -> None:
    assert workers.store is not None
    first = int(workers.store.compare_set(f"device/{identity}", "", str(workers.rank)))
    if first != workers.rank:
        raise ValueError(
            f"Processes {first} and {workers.rank} would train on the same GPU, which NCCL cannot "
            "do. Start no more processes on a host than it has GPUs (--nproc-per-node), and give "
            "--device no index."
        )
    workers.barrier()  # The others start no work that would only be lost.

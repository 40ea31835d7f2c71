"""Runs tasks side by side on one host, each in a forked process with one thread."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

import torch

from ..rendering import collect_notes, note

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
            "rows run one at a time."
        ) from error
    finally:
        os.close(kept_open)
        pool.shutdown(cancel_futures=True)
        os.close(watched)
        _tasks = ()


def _start(watched: int, kept_open: int) -> None:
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

"""Joins the other processes that torchrun started, and parts from them."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from ..experiment import DEFAULT_TIMEOUT
from ._devices import chosen_device, device_identity
from ._watch import ADVICE, LINGER, LOST_CONTACT, Watch
from ._workers import Workers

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

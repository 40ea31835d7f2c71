"""The processes that torchrun started, or just this one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

_LONGEST_WAIT = timedelta(days=365)  # A process waits while another trains a whole model.


@dataclass
class Workers:
    rank: int = 0
    store: "dist.Store | None" = None
    _offered: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Iterable[T]) -> Iterator[T]:
        """Every process offers the same items, and each goes to the first that reaches it."""
        for item in items:
            self._offered += 1
            if self.store is None or self.store.add(f"claim/{self._offered}", 1) == 1:
                yield item

    def barrier(self) -> None:
        if self.store is not None:
            dist.barrier()


@contextmanager
def joined_workers() -> Iterator[Workers]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Workers()
        return
    shared, rank, size = next(dist.rendezvous("env://", timeout=_LONGEST_WAIT))
    # torchrun's store outlives a restart of the processes; their claims must not.
    store = dist.PrefixStore(f"gccs/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", shared)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_LONGEST_WAIT)
    try:
        yield Workers(rank, store)
    finally:
        dist.destroy_process_group()

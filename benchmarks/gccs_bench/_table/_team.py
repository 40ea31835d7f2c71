"""The processes that torchrun started, or just this one. Each takes every n-th piece of work."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")

_LONGEST_WAIT = timedelta(days=365)  # A process waits while another trains a whole model.


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def wait(self) -> None:
        if self.size > 1:
            dist.barrier()


@contextmanager
def joined_team() -> Iterator[Team]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Team()
        return
    dist.init_process_group("gloo", timeout=_LONGEST_WAIT)
    try:
        yield Team(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()

"""Two processes that would train on one accelerator are refused before any work."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from gccs_bench import workers
from gccs_bench.workers import Workers, training_workers


@pytest.mark.parametrize("is_shared", [True, False])
def test_each_rank_needs_its_own_accelerator(device, monkeypatch, is_shared):
    store = torch.distributed.HashStore()
    ranks = iter([Workers(rank, 2, store) for rank in range(2)])
    monkeypatch.setattr(workers, "joined_workers", lambda _: nullcontext(next(ranks)))

    def join():
        try:
            with training_workers(10, f"{device.type}:0" if is_shared else "cpu"):
                return "trains"
        except ValueError as error:
            Workers(store=store).barrier()  # In a command, the failure ends the other process.
            return str(error)

    with ThreadPoolExecutor(2) as pool:
        results = sorted(future.result() for future in [pool.submit(join), pool.submit(join)])
    assert results[1] == "trains" and ("same GPU" in results[0]) == is_shared

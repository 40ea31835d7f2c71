"""Pooling a batch over the ranks of a process group."""

import torch
import torch.distributed as dist
from torch import Tensor


def pool_rows(rows: Tensor) -> Tensor:
    """Return every rank's rows, in rank order. Ranks may hold different numbers of them.

    The local rows keep their gradient, times the number of ranks: DistributedDataParallel
    averages the ranks' gradients, where the joint loss needs their sum.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return rows
    ranks = dist.get_world_size()
    counts = (torch.arange(ranks, device=rows.device) == dist.get_rank()) * len(rows)
    dist.all_reduce(counts)
    sizes = counts.tolist()

    fixed = rows.detach()
    padded = fixed.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = fixed
    parts = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(parts, padded)
    parts = [part[:size] for part, size in zip(parts, sizes, strict=True)]
    parts[dist.get_rank()] = fixed + ranks * (rows - fixed)
    return torch.cat(parts)

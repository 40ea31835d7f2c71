"""CUDA graphs for the simulated device: operators are recorded, and rerun on the same memory."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given, made = (tensors_in(one) for one in ((args, kwargs), result))
        crosses = len({one.is_cpu for one in given + made if one.ndim}) > 1
        if crosses or (given and not given[0].is_cpu and isinstance(result, int | float)):
            raise RuntimeError(f"{operator} involves the host, which a capture does not permit")
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self.calls.append((operator, args, kwargs or {}, made))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        if self.replays == 1:  # A real capture computes nothing, and this one has.
            return
        for operator, args, kwargs, made in self.calls:
            for old, new in zip(made, tensors_in(operator(*args, **kwargs)), strict=True):
                old.copy_(new)


def tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


@contextmanager
def capturing(graph, *_, **__):
    with graph:
        yield


def install(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda _: None)
    for name, stand_in in {
        "CUDAGraph": Graph,
        "graph": capturing,
        "graph_pool_handle": object,
        "Stream": lambda _: stream,
        "current_stream": lambda: stream,
        "stream": nullcontext,
        "device": nullcontext,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)

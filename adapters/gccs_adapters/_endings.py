"""What a model's last step was, where it returns one number for each image."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_aten = torch.ops.aten
_SIGMOIDS = {_aten.sigmoid, _aten.sigmoid_}
_CHOICES = {_aten.argmax, _aten.max, _aten.topk, _aten.sort}


class _Watched(TorchDispatchMode):
    """At this level, modules, functions and TorchScript all look alike."""

    def __init__(self) -> None:
        super().__init__()
        self.squashed: Tensor | None = None
        self.chosen_from: Tensor | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _SIGMOIDS:
            self.squashed = result
        elif func.overloadpacket in _CHOICES and args[0].ndim == 2:
            self.chosen_from = args[0]
        return result


def ends_in_sigmoid(run: Callable[[], Tensor]) -> bool:
    """Its range cannot tell: a weak model's logits may all lie in [0, 1] too."""
    with torch.no_grad(), torch.jit.optimized_execution(False), _Watched() as seen:
        output = run()
    squashed = seen.squashed
    return squashed is not None and torch.equal(squashed.flatten().to(output), output.flatten())


def classes_behind(run: Callable[[], Tensor]) -> int | None:
    """The number of scores out of which the model chose the labels that it returns."""
    with torch.no_grad(), torch.jit.optimized_execution(False), _Watched() as seen:
        labels = run().flatten()
    if (scores := seen.chosen_from) is None or not torch.equal(scores.argmax(1).to(labels), labels):
        return None
    return scores.shape[1]

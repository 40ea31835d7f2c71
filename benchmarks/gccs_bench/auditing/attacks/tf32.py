"""How far a GPU's default precision moves a model's outputs, found on any device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .calls import Call
from .model import ModelUnderAttack
from .shortcuts import has_convolutions

# The error is measured on this many images, at two passes each.
_IMAGES = 16
# The bound is this multiple of the median error. A larger one makes the distances slightly longer.
_SAFETY = 3
# This error is assumed where the convolutions cannot be seen, as inside TorchScript.
_UNSEEN_ERROR = 2e-3
# TF32 has this many bits fewer than fp32.
_DROPPED_BITS = 13


def tf32_error(model: ModelUnderAttack) -> float:
    """Return a bound on nearly all changes in a margin, as a share of the outputs' size."""
    images = model.images(torch.arange(min(_IMAGES, len(model.x))))
    with _InTF32() as mode:
        rounded = model.scores(images)
    if not mode.has_rounded:
        return _UNSEEN_ERROR if has_convolutions(model.network) else 0.0
    change = rounded - (z := model.scores(images))
    shares = (change.amax(dim=1) - change.amin(dim=1)) / z.abs().amax(dim=1).clamp_min(1e-30)
    return _SAFETY * float(shares.median())


class _InTF32(TorchFunctionMode):
    has_rounded = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if Call(func, args, {}).name.startswith("conv") and len(args) >= 2:
            self.has_rounded, args = True, [*map(_rounded, args[:2]), *args[2:]]
        return func(*args, **kwargs or {})


def _rounded(values: Tensor) -> Tensor:
    if values.dtype != torch.float32:
        return values
    bits = values.view(torch.int32) + 2 ** (_DROPPED_BITS - 1)
    return (bits & -(2**_DROPPED_BITS)).view(torch.float32)

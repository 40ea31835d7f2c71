"""Noticing images that were normalised before they reached a model that normalises them."""

import warnings

import torch
from torch import Tensor

# The slack admits noise augmentation, and attacks that step outside [0, 1] before they clip.
_SLACK = 0.5
# Random erasing fills a few percent of a batch with Gaussian noise, which is no mistake.
_TOLERATED_SHARE = 0.05
_CALLS_BETWEEN_READINGS = 50


class PixelRangeCheck:
    """Warns once when a batch lies far outside [0, 1].

    Reading a verdict from an accelerator makes the host wait. So every batch is judged there, but
    the host asks only at the first call and then at intervals, and the warning may come late.
    """

    def __init__(self) -> None:
        self._has_warned = False
        self._calls = 0
        self._verdicts: dict[torch.device, Tensor] = {}  # Whether any batch there was outside.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Copy as a fresh check, since a copy of the model may live on another device."""
        return type(self), ()

    def __call__(self, x: Tensor) -> None:
        if self._has_warned or not x.numel() or not self._is_outside(x.detach()):
            return
        self._has_warned = True
        warnings.warn(
            "The model normalises its own input and expects images in [0, 1], but it was given "
            "values far outside that range. Remove the normalisation from the data pipeline or "
            "the attack, or wrap with normalize=False.",
            stacklevel=3,
        )

    def _is_outside(self, x: Tensor) -> bool:
        if x.is_cpu:
            # The extremes are much quicker to find than the share, and they settle most batches.
            return bool(x.amin() < -_SLACK or x.amax() > 1 + _SLACK) and bool(_many_outside(x))
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        self._verdicts[x.device] = _many_outside(x) | self._verdicts.get(x.device, False)
        self._calls += 1
        return self._calls % _CALLS_BETWEEN_READINGS == 1 and bool(self._verdicts[x.device])


def _many_outside(x: Tensor) -> Tensor:
    return ((x - 0.5).abs() > 0.5 + _SLACK).sum() > _TOLERATED_SHARE * x.numel()

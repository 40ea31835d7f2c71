"""Finds out what a model means when it returns one number for each image.

The number may be a binary classifier's score or a label. Both cases are probed with dispatch
modes, which see the operations of modules, functions and TorchScript alike.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

Run = Callable[[Tensor], Tensor]
Scale = Literal["logit", "probability", "log-probability"]

_aten = torch.ops.aten
_LAYERS = {_aten.addmm, _aten.mm, _aten.bmm, _aten.mv, _aten.convolution}
_SQUASHES = {_aten.sigmoid, _aten._softmax, _aten._log_softmax}
_CHOICES = {_aten.argmax, _aten.max, _aten.argmin, _aten.min, _aten.topk, _aten.sort}
_EDITS = {_aten.where, _aten.masked_fill, _aten.masked_fill_, _aten.index_put_, _aten.lift_fresh}
_EXTREME = 1e4  # It is far beyond any logit, and still finite in half precision.
_ROUNDING = 1e-3


def scale_of(run: Run, x: Tensor, values: Tensor) -> Scale:
    """Return the scale of `values`, which are a binary classifier's scores for class 1 on `x`.

    Their range alone cannot tell, since a weak model's logits may all lie in [0, 1]. So the model
    runs again with extreme activations, which drive a logit out of any range.
    """
    seen = values.detach().float()
    if not (_lie_within(seen, 0, 1) or _lie_within(seen, -math.inf, 0)):
        return "logit"
    for extreme in (_EXTREME, -_EXTREME):
        with torch.no_grad(), torch.jit.optimized_execution(should_optimize=False):
            with _ExtremeActivations(extreme) as mode:
                output = run(x)
            if not mode.has_replaced:  # It computes outside torch, or has no layers.
                output = run(extreme * x)
        seen = torch.cat([seen, output.flatten().to(seen)])
    seen = seen[~seen.isnan()]
    if _is_probability(seen):
        return "probability"
    return "log-probability" if _is_probability(seen.exp()) else "logit"


def binary_logits(values: Tensor, scale: Scale) -> Tensor:
    """Return two logits for each image, of which that of class 0 is zero."""
    if scale == "log-probability":
        values = values.exp()
    if scale != "logit":
        tiny = torch.finfo(values.dtype).tiny
        values = values.clamp_min(tiny).log() - (1 - values).clamp_min(tiny).log()
    return nn.functional.pad(values[:, None], (1, 0))


def _lie_within(values: Tensor, low: float, high: float) -> bool:
    return not ((values < low - _ROUNDING) | (values > high + _ROUNDING)).any()


def _is_probability(values: Tensor) -> bool:
    return _lie_within(values, 0, 1) and bool((values < 0.5).any() and (values > 0.5).any())


class _ExtremeActivations(TorchDispatchMode):
    """Replaces the output of every layer, and the input of every sigmoid or softmax."""

    def __init__(self, extreme: float) -> None:
        super().__init__()
        self.extreme, self.has_replaced = extreme, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _SQUASHES:
            args = (self._replaced(args[0]), *args[1:])
        result = func(*args, **(kwargs or {}))
        return self._replaced(result) if func.overloadpacket in _LAYERS else result

    def _replaced(self, tensor: Tensor) -> Tensor:
        self.has_replaced = True
        replaced = torch.full_like(tensor, self.extreme)
        if replaced.ndim > 1:
            replaced[:, 1::2] *= -1  # Two classes' logits must differ.
        return replaced


@dataclass(frozen=True)
class LabelOutput:
    """Describes a model that returns labels. One that `abstains` may return -1 for no answer."""

    classes: int
    abstains: bool

    @classmethod
    def of(cls, run: Run, x: Tensor) -> "LabelOutput | None":
        """Find the scores from which the model chose its labels, or else return None."""
        with (
            torch.no_grad(),
            torch.jit.optimized_execution(should_optimize=False),
            _Choices() as seen,
        ):
            labels = run(x).flatten()
        for scores in reversed(seen.scores):
            classes = scores.shape[1]
            answered = (labels >= 0) & (labels < classes)
            if len(scores) == len(labels) and any(
                (choice.to(labels) == labels)[answered].all()
                for choice in (scores.argmax(1), scores.argmin(1))
            ):
                return cls(classes, seen.edits_labels or not answered.all())
        return None

    def scores(self, labels: Tensor) -> Tensor:
        """Return one-hot scores. An abstention wins a last column, which is no image's label."""
        is_chosen = labels[:, None] == torch.arange(self.classes, device=labels.device)
        z, answered = is_chosen.float(), is_chosen.any(dim=1)
        if self.abstains:
            # The column follows the scale of z, for which the audit may substitute real logits.
            last = torch.where(answered, z.amin(dim=1) - 1, z.amax(dim=1) + 1)
            return torch.cat([z, last[:, None]], dim=1)
        if not answered.all():
            raise ValueError(
                f"The model returned the label {int(labels[~answered][0])}, which is none of its "
                f"{self.classes} classes. To abstain, return torch.where(is_sure, labels, -1)."
            )
        return z


class _Choices(TorchDispatchMode):
    """Collects the scores that a model chooses among, and notes if it then replaces a label."""

    def __init__(self) -> None:
        super().__init__()
        self.scores, self.edits_labels = list[Tensor](), False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _CHOICES and args[0].ndim == 2:
            self.scores.append(args[0])
        elif func.overloadpacket in _EDITS and self.scores:
            self.edits_labels |= isinstance(result, Tensor) and result.dtype == torch.long
        return result

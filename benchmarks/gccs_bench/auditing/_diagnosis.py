"""Whether a model's gradient says what its outputs do, by finite differences."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gccs_plugin.common.margins import margins
from gccs_plugin.common.norms import Linf

from ._bypass import bypassed
from ._model import ModelUnderAttack

_IMAGES, _DIRECTIONS = 12, 4
# A right gradient agrees at one of these: the shorter steps cross fewer kinks, and the longer
# ones drown less in rounding.
_SHORT_STEPS = (1e-3, 1e-4, 1e-5)
_ROUNDING_STEPS = 4


@dataclass(frozen=True)
class Diagnosis:
    """The errors are relative: 0 where the gradient predicts the change, and 1 for no gradient."""

    error: float = 0.0  # Over very short steps.
    roughness: float = 0.0  # Over a step of the size that attacks take.
    bypassed: nn.Module | None = None

    LONG_STEP = 4 / 255
    WRONG, ROUGH = 0.15, 1.5

    @property
    def is_wrong(self) -> bool:
        return self.error > self.WRONG

    @property
    def is_rough(self) -> bool:
        return self.roughness > self.ROUGH

    @property
    def needs_averaging(self) -> bool:
        return self.is_rough or (self.is_wrong and not self.bypassed)


def diagnose(model: ModelUnderAttack) -> Diagnosis:
    x = model.x[: min(_IMAGES, model.batch_size)].to(model.device)
    if model.gradient_failure:
        return Diagnosis(bypassed=bypassed(model.network, x[:2]))
    probe, errors = _Probe(model, x), []
    for step in _SHORT_STEPS:
        errors.append(probe.error(step))
        if errors[-1] <= Diagnosis.WRONG:
            break
    # Where no step moves the outputs, a gradient of zero is right.
    error = min((one for one in errors if not math.isnan(one)), default=0.0)
    is_cut = error > Diagnosis.WRONG or probe.is_dead
    copy = bypassed(model.network, x[:2]) if is_cut else None
    return Diagnosis(error, probe.error(Diagnosis.LONG_STEP), copy)


class _Probe:
    def __init__(self, model: ModelUnderAttack, x: Tensor) -> None:
        self.model, self.seed = model, int(torch.randint(2**31, ()))
        self.labels = model.y[: len(x)].to(x.device)
        self.rivals = model.rivals[: len(x), 0].to(x.device)
        # Flat backgrounds sit right on kinks and ties, and no step may leave [0, 1].
        room = Diagnosis.LONG_STEP
        self.points = x * (1 - 4 * room) + 2 * room + Linf().noise(x, room)
        points = self.points.clone().requires_grad_()
        values, largest = self._margins(points)
        self.gradient = torch.autograd.grad(values.sum(), points)[0].nan_to_num(0, 0, 0)
        self.rounding = _ROUNDING_STEPS * torch.finfo(largest.dtype).eps * largest
        self.is_dead = not self.gradient.flatten(1).any(dim=1).all()

    def error(self, step: float) -> float:
        """Along random directions, since a missing part may be at right angles to the rest."""
        true, predicted = [], []
        for _ in range(_DIRECTIONS):
            change = step * torch.randn_like(self.points).sign()
            ahead, behind = self.points + change, self.points - change
            with torch.no_grad():
                true.append(self._margins(ahead)[0] - self._margins(behind)[0])
            predicted.append((self.gradient * (ahead - behind)).flatten(1).sum(dim=1))
        actual, expected = torch.stack(true), torch.stack(predicted)
        missed = (actual - expected).norm(dim=0)
        seen = torch.maximum(actual.norm(dim=0), missed) > 10 * self.rounding
        errors = (missed / actual.norm(dim=0).clamp_min(self.rounding))[seen]
        return float(errors.median()) if len(errors) > len(seen) // 4 else torch.nan

    def _margins(self, points: Tensor) -> tuple[Tensor, Tensor]:
        with self.model.same_draw(self.seed):
            z = self.model.logits(points)
        return margins(z, self.labels, self.rivals), z.detach().abs().amax(dim=1)

"""Finding out whether a model's gradients can be trusted."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gccs_plugin._support.devices import to_device
from gccs_plugin.adversarial.ascent import margins
from gccs_plugin.adversarial.norms import Linf, Norm

from .attacks.bypass import bypassed, has_steps
from .attacks.model import JITTER, ModelUnderAttack, Network
from .attacks.paths import Path, other_paths

# Each step size is tried on this many images and directions, at two passes for each pair.
_IMAGES, _DIRECTIONS = 12, 4
# Paths are sought on this many images. Few ensembles have seven members, so the batch dimension is
# not mistaken for the members' dimension.
_IMAGES_FOR_PATHS = 7
# A right gradient agrees at one of these: the shorter steps cross fewer kinks, and the longer
# ones drown less in rounding.
_SHORT_STEPS = (1e-3, 1e-4, 1e-5)
# Over longer steps than this, any deep network is rough.
_LONGEST_STEP = 4 / 255
# Floating-point rounding is taken to move a logit by this many units in the last place.
_ROUNDING_STEPS = 4
# A bypass has explained an error if it leaves less than this share of it.
_MENDED = 0.75


@dataclass(frozen=True)
class Diagnosis:
    """Describes what is wrong with a model's gradient, and the ways around it.

    Errors are relative: 0 where the gradient predicts the outputs' change, and 1 where it is zero.

    Attributes:
        error: The gradient's error over very short steps.
        roughness: Its error over `step`, which is about as long as an attack's steps.
        bypassed: A copy of the model whose gradient passes through whatever cuts the model's.
        paths: The paths among which the model chooses by its input, if it has several.
    """

    error: float = 0.0
    roughness: float = 0.0
    step: float = 0.0
    bypassed: nn.Module | None = None
    paths: Sequence[Path] = ()

    # These are the limits on `error` and `roughness`. Lower ones would catch milder gradient
    # masking, but would also give sound models warnings and extra attacks.
    WRONG, ROUGH = 0.15, 1.5

    @property
    def is_wrong(self) -> bool:
        return self.error > self.WRONG

    @property
    def is_rough(self) -> bool:
        return self.roughness > self.ROUGH

    @property
    def is_misleading(self) -> bool:
        return self.is_wrong or self.is_rough

    @property
    def needs_averaging(self) -> bool:
        return self.is_rough or (self.is_wrong and not self.bypassed)


def diagnose(
    model: ModelUnderAttack, norm: Norm, budgets: Iterable[float]
) -> dict[float, Diagnosis]:
    """Return a diagnosis for each budget. Only the roughness differs between them."""
    x = model.images(torch.arange(min(_IMAGES, model.batch_size, len(model.x))))
    paths = other_paths(model, x[:_IMAGES_FOR_PATHS])
    if model.gradient_failure:
        copy = bypassed(model.network, x[:2])
        return dict.fromkeys(budgets, Diagnosis(bypassed=copy, paths=paths))
    probe, errors = _Probe(model, x), []
    for step in _SHORT_STEPS:
        errors.append(probe.error(step))
        if errors[-1] <= Diagnosis.WRONG:
            break
    # Where no step moves the outputs, a gradient of zero is right.
    error = min((error for error in errors if not math.isnan(error)), default=0.0)
    is_cut = error > Diagnosis.WRONG or probe.is_dead
    copy = bypassed(model.network, x[:2]) if is_cut or has_steps(model.network, x[:2]) else None
    if copy and not is_cut:
        # Very short steps stay on one stair of a coarse rounding, where the gradient is right.
        own, mended = probe.error(_LONGEST_STEP), probe.error(_LONGEST_STEP, copy)
        is_cut = own > Diagnosis.WRONG and mended < _MENDED * own
        error, copy = (own, copy) if is_cut else (error, None)
    steps = {eps: min(norm.spread_evenly(eps, x[0].numel()), _LONGEST_STEP) for eps in budgets}
    roughness = {step: probe.error(step) for step in sorted(set(steps.values()))}
    return {
        eps: Diagnosis(error, roughness[step], step, copy, paths) for eps, step in steps.items()
    }


class _Probe:
    """Compares the model's gradient with finite differences near a few of its images."""

    def __init__(self, model: ModelUnderAttack, x: Tensor) -> None:
        self.model, self.seed = model, int(torch.randint(2**31, ()))
        self.labels = to_device(model.y[: len(x)], x.device)
        self.competitors = to_device(model.competitors[: len(x), 0], x.device)
        # Flat backgrounds sit right on kinks and ties, and no step may leave [0, 1].
        room = _LONGEST_STEP
        self.points = x * (1 - 4 * room) + 2 * room + Linf().noise(x, room)
        self.directions = [torch.randn_like(x).sign() for _ in range(_DIRECTIONS)]
        self.gradient, largest = self._gradient()
        self.rounding = _ROUNDING_STEPS * torch.finfo(largest.dtype).eps * largest
        self.is_dead = not self.gradient.flatten(1).any(dim=1).all()

    def error(self, step: float, surrogate: nn.Module | None = None) -> float:
        """Return the median error along random directions, which show any missing component."""
        gradient = self._gradient(surrogate)[0] if surrogate else self.gradient
        changes = step * torch.stack(self.directions)
        ahead, behind = self.points + changes, self.points - changes
        actual = self._true_margins(ahead) - self._true_margins(behind)
        expected = (gradient * (ahead - behind)).flatten(2).sum(dim=2)
        missed = (actual - expected).norm(dim=0)
        seen = torch.maximum(actual.norm(dim=0), missed) > 10 * self.rounding
        errors = (missed / actual.norm(dim=0).clamp_min(self.rounding))[seen]
        return float(errors.median()) if len(errors) > len(seen) // 4 else torch.nan

    @torch.no_grad()
    def _true_margins(self, groups: Tensor) -> Tensor:
        if self.model.jitter > JITTER:  # Only a batch of the same shape gets the same draw.
            return torch.stack([self._margins(points)[0] for points in groups])
        z = to_device(self.model.scores(groups.flatten(0, 1)), groups.device)
        labels, competitors = self.labels.repeat(len(groups)), self.competitors.repeat(len(groups))
        return margins(z, labels, competitors).view(groups.shape[:2])

    def _gradient(self, network: Network | None = None) -> tuple[Tensor, Tensor]:
        points = self.points.clone().requires_grad_()
        values, largest = self._margins(points, network)
        return torch.autograd.grad(values.sum(), points)[0].nan_to_num(0, 0, 0), largest

    def _margins(self, points: Tensor, network: Network | None = None) -> tuple[Tensor, Tensor]:
        with self.model.same_draw(self.seed):
            z = (
                network(points)
                if network
                else self.model.logits(points, self.model.shortcuts.exact)
            )
        return margins(z, self.labels, self.competitors), z.detach().abs().amax(dim=1)

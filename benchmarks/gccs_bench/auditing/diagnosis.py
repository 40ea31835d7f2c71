"""Finding out whether a model's gradient can be trusted, and what to follow if it cannot."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, seeded
from gccs_plugin._support.devices import to_device
from gccs_plugin.adversarial.ascent import margins
from gccs_plugin.adversarial.norms import Linf, Norm

from .attacks.bypass import bypassed, has_steps
from .attacks.gradient import GradientSource, ascend_margin, own_source
from .attacks.model import JITTER, ModelUnderAttack, Network
from .attacks.paths import Path, other_paths
from .attacks.schedule import AVERAGED, BYPASS, PATHS, TRANSFER, StepSchedule
from .attacks.search import Search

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
# This many images are attacked with no limit on the perturbation.
_UNBOUNDED_IMAGES = 16
# No one step size suits every model, so each of them gets up to three runs.
_UNBOUNDED_RUNS = [StepSchedule(20, first_step) for first_step in (0.25, 1.0, 0.1)]
# A rough gradient is averaged over points that differ by this share of what the budget allows each
# pixel. A wider average cancels coarser ripples, but also blurs the true gradient.
_BLUR = 0.25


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


@dataclass
class Examination:
    """Diagnoses a model's gradient once in an audit, when an attack first needs that.

    Attributes:
        surrogate: The user's smooth version of the model, if there is one.
        withstood_any_change: For a few images, whether even an attack with no limit failed.
    """

    norm: Norm
    budgets: list[float]
    seed: int
    surrogate: Guarded | None

    def __post_init__(self) -> None:
        self.diagnoses: dict[float, Diagnosis] = {}
        self.withstood_any_change = torch.zeros(0, dtype=torch.bool)

    def probed(self, model: ModelUnderAttack, budget: float) -> Diagnosis:
        """Return the diagnosis at this budget. The first call probes the model for all of them."""
        if not self.diagnoses:
            with seeded(self.seed, model.device):
                self.diagnoses = model.batch.retry(lambda: diagnose(model, self.norm, self.budgets))
                if not model.gradient_failure:
                    self.withstood_any_change = _withstand_any_change(model)
        return self.diagnoses[budget]

    def so_far(self, budget: float) -> Diagnosis:
        """Return the diagnosis at this budget, or one with no fault if nothing was probed yet."""
        return self.diagnoses.get(budget, Diagnosis())

    def indirect_sources(
        self, model: ModelUnderAttack, diagnosis: Diagnosis, eps: float, draws: int
    ) -> dict[str, list[GradientSource]]:
        """Return the ways around the model's own gradient, by the names of their stages."""
        own, sources, copy = own_source(model), {}, diagnosis.bypassed
        if self.surrogate:
            sources[TRANSFER] = [replace(own, surrogate=self.surrogate)]
        if copy:
            sources[BYPASS] = [replace(own, surrogate=copy)]
        if diagnosis.paths:
            sources[PATHS] = [replace(own, surrogate=path) for path in diagnosis.paths]
        if diagnosis.is_rough or (diagnosis.is_wrong and not copy):
            blur = max(_BLUR * self.norm.spread_evenly(eps, model.x[0].numel()), diagnosis.step)
            sources[AVERAGED] = [replace(own, surrogate=copy, draws=2 * draws, blur=blur)]
        return sources


def _withstand_any_change(model: ModelUnderAttack) -> Tensor:
    """Run the sanity check of Carlini et al. (2019), and return which images it left robust."""
    search = Search(model, Linf.largest_eps, Linf())
    sample, source = search.rows()[:_UNBOUNDED_IMAGES], own_source(model)
    for number, schedule in enumerate(_UNBOUNDED_RUNS):
        if number == 1 and search.still_robust[sample].any():
            source = source.smoothed_for(search.norm, search.eps)
        ascend_margin(search, sample, schedule, source)
    return search.still_robust[sample]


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
        model = self.model
        with model.same_draw(self.seed):
            z = network(points) if network else model.logits(points, model.shortcuts.exact)
        return margins(z, self.labels, self.competitors), z.detach().abs().amax(dim=1)

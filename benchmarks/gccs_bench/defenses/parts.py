"""The parts that defenses are made of. docs/table.md gives the source of each built-in one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cross_entropy, normalize, one_hot

from gccs_plugin import GCCSLoss, robust_loss
from gccs_plugin._support.checks import Registry
from gccs_plugin._support.devices import is_recurrent, uncompiled, without_cudnn
from gccs_plugin.adversarial.methods import (
    Adversary,
    Criterion,
    Forward,
    Step,
    pgd_at,
    pgd_examples,
    trades,
)
from gccs_plugin.adversarial.norms import Ball, Linf, Norm
from gccs_plugin.simplex import DEFAULT_MEAN, DEFAULT_STD

GRID_SIZE = 4  # Every grid has this size, so that every defense gets as many trials.

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Context:
    """Holds the settings that the losses of all defenses share."""

    eps: float
    norm: Norm = field(default_factory=Linf)
    attack_steps: int = 7
    gccs_cross_entropy: float = 0.0
    class_counts: Tensor | None = None  # The number of training images in each class.
    # If processes share each batch, this gives the loop's factor on this process's mean loss.
    part_weight: Callable[[], float] | None = None
    gccs_target: str = "auto"
    attacks_in_eval_mode: bool = True
    weight_perturbation: float = 0.0  # A defense's `awp` part sets this.

    def of_whole_batch(self, pooled: Tensor) -> Tensor:
        """Undo the factor `part_weight`, for a loss that covers every process's images."""
        return pooled / self.part_weight() if self.part_weight else pooled


@dataclass(frozen=True)
class Setting:
    """Describes a part's one tuned hyperparameter, which `name=value` fixes.

    With an empty grid it is not tuned, and the defense spends those trials on its learning rate.
    """

    label: str
    grid: tuple[float, ...]
    default: float
    allow_zero: bool = True
    most: float = math.inf

    def __post_init__(self) -> None:
        if self.grid and (len(set(self.grid)) != GRID_SIZE or self.default not in self.grid):
            raise ValueError(
                f"A grid needs {GRID_SIZE} different values, so that every defense gets as "
                f"many trials, and one must be the default, {self.default:g}; got {self.grid}."
            )

    def allows(self, value: float) -> bool:
        return math.isfinite(value) and 0 <= value <= self.most and (value > 0 or self.allow_zero)


# This factor on the training eps is tuned in a stage of its own.
EPS_SETTING = Setting("eps ×", (0.75, 1, 1.25, 1.5), 1)


@dataclass(frozen=True)
class Part:
    """Describes one part of a defense, such as an objective, a penalty or an adversary.

    Subclass Objective, Penalty, Wrapper or WholeLoss. A dataclass's fields are its options.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    setting: ClassVar[Setting | None] = None
    # Whether it starts from the network's own head, or from a new one with small weights.
    keeps_head: ClassVar[bool] = True
    is_adversarial: ClassVar[bool] = False

    given: float | None = None

    def __init_subclass__(cls) -> None:
        if cls.__module__ != __name__ and not issubclass(cls, Objective | Wrapper | WholeLoss):
            raise TypeError(
                f"{cls.__name__} adds nothing to a loss. Subclass Objective, Penalty, Wrapper or "
                "WholeLoss."
            )

    @property
    def value(self) -> float:
        """Return the value of the part's setting: the one that was given, or else the default."""
        assert self.setting is not None, f"{self.name} has no setting."
        return self.setting.default if self.given is None else self.given

    @property
    def open_eps(self) -> float | None:
        """Return the default factor on the training eps, for an adversary that was given none."""
        return self.value if self.setting is EPS_SETTING and self.given is None else None

    def at_eps(self, factor: float) -> "Part":
        return replace(self, given=factor)

    @property
    def settings_texts(self) -> list[str]:
        return (
            [f"{self.setting.label} {self.value:g}"] if self.setting and self.setting.grid else []
        )


class Objective(Part, ABC):
    """Computes a loss on the outputs. A defense has one objective, by default cross-entropy."""

    @abstractmethod
    def criterion(self, context: Context) -> Criterion:
        """Return a function from (outputs, labels) to a loss."""


class Wrapper(Part, ABC):
    """Wraps the objective's training step. A wrapper that is registered later goes further out."""

    @abstractmethod
    def around(self, inner: Step, context: Context) -> Step: ...


class Penalty(Wrapper):
    """Adds a term that may use gradients with respect to the images, weighted by its setting."""

    def __init_subclass__(cls) -> None:
        if cls.setting is None:
            raise TypeError(f"{cls.__name__} lacks a setting, which is its weight.")

    @abstractmethod
    def penalty(self, x: Tensor, z: Tensor, fit: Tensor) -> Tensor:
        """Compute the penalty from the images, their outputs and the objective's value."""

    def around(self, inner: Step, context: Context) -> Step:
        def step(model: nn.Module, x: Tensor, y: Tensor) -> Forward:
            x = x if x.requires_grad else x.detach().requires_grad_()
            with twice_differentiable(model):
                z, fit, loss = inner(model, x, y)
                return Forward(z, fit, loss + self.value * self.penalty(x, z, fit))

        return step


class WholeLoss(Part, ABC):
    """Computes a loss with its own objective and adversary, to which only `awp` can be added."""

    @abstractmethod
    def loss(self, context: Context) -> Loss: ...


PARTS: Registry[Part] = Registry("defense", "title")


def target_std(mean: float) -> float:
    """Return the standard deviation that has the default ratio to this target mean."""
    return DEFAULT_STD * (mean / DEFAULT_MEAN)


@PARTS.add
class CrossEntropy(Objective):
    """Trains with plain cross-entropy. Its setting is a factor on the weight decay."""

    name, title = "cross-entropy", "Cross-entropy"
    setting = Setting("decay ×", grid=(), default=1)

    def criterion(self, context: Context) -> Criterion:
        return cross_entropy


@PARTS.add
class LabelSmoothing(Objective):
    """Trains with cross-entropy on smoothed labels (Szegedy et al. 2016)."""

    name, title = "label-smoothing", "Label smoothing"
    setting = Setting("smoothing", (0.03, 0.1, 0.3, 0.6), 0.1, most=0.99)

    def criterion(self, context: Context) -> Criterion:
        return partial(cross_entropy, label_smoothing=self.value)


@PARTS.add
class BalancedSoftmax(Objective):
    """Adds the log class counts to the logits in training only (Ren et al. 2020)."""

    name, title = "balanced-softmax", "Balanced softmax"

    def criterion(self, context: Context) -> Criterion:
        assert context.class_counts is not None
        log_counts = context.class_counts.clamp_min(1).log()
        return lambda z, y: cross_entropy(z + log_counts, y)


@PARTS.add
class GeneralisedCrossEntropy(Objective):
    """Minimises (1 − p^q)/q, which withstands label noise (Zhang and Sabuncu 2018)."""

    name, title = "gce", "GCE"
    setting = Setting("q", (0.3, 0.5, 0.7, 0.9), 0.7, allow_zero=False, most=1)

    def criterion(self, context: Context) -> Criterion:
        # It starts from log p, since p to the power q has no finite gradient at zero.
        q = self.value
        return lambda z, y: -(-q * cross_entropy(z, y, reduction="none")).expm1().mean() / q


@PARTS.add
@dataclass(frozen=True)
class GCCS(Objective):
    """Trains with `GCCSLoss` (Ali et al. 2020). Its setting is the mean of the targets."""

    name, title = "gccs", "GCCS"
    setting = Setting("mean", (7, 30, 100, 300), DEFAULT_MEAN, allow_zero=False)
    keeps_head = False

    kurtosis_weight: float = 0.2
    kurtosis: str = "signed"
    covariance: str = "diagonal"

    def criterion(self, context: Context) -> Criterion:
        added = context.gccs_cross_entropy
        loss = GCCSLoss(
            target_mean=self.value,
            target_std=target_std(self.value),
            cross_entropy=added,
            target=context.gccs_target,
            kurtosis_weight=self.kurtosis_weight,
            kurtosis=self.kurtosis,
            covariance=self.covariance,
            pool_ranks=context.part_weight is not None,
        )
        # The loss keeps cross-entropy's size, for which the learning rate and penalties are set.
        return lambda z, y: context.of_whole_batch(loss(z, y)) / max(1, added)


@PARTS.add
@dataclass(frozen=True)
class RobustGCCS(WholeLoss):
    """Trains GCCS with `robust_loss` and its defaults, a form of PGD adversarial training.

    Its nearest relative is Madry et al. (2018). A `wall_weight` adds the terms for the decision
    boundaries.
    """

    name, title = "gccs-robust", "GCCS, robust"
    setting = EPS_SETTING
    keeps_head, is_adversarial = False, True

    steps: PositiveInt | None = None
    wall_weight: NonNegativeFloat | None = None

    def loss(self, context: Context) -> Loss:
        added, eps = context.gccs_cross_entropy, context.norm.scaled(context.eps, self.value)
        criterion = GCCSLoss(
            cross_entropy=added,
            target=context.gccs_target,
            pool_ranks=context.part_weight is not None,
        )
        loss = partial(
            robust_loss,
            eps=eps,
            norm=context.norm.name,
            steps=self.steps,
            wall_weight=self.wall_weight,
            awp=context.weight_perturbation,
        )
        return lambda model, x, y: loss(model, criterion, x, y) / max(1, added)


@PARTS.add
class MaxMahalanobis(Objective):
    """Minimises half the squared distance to equiangular centres (Pang et al. 2020).

    Unlike in the paper, it is divided by the centres' norm, to suit ordinary learning rates.
    """

    name, title = "mmc", "MMC"
    setting = Setting("norm", (10, 30, 100, 300), 10, allow_zero=False)
    keeps_head = False

    def criterion(self, context: Context) -> Criterion:
        def loss(z: Tensor, y: Tensor) -> Tensor:
            classes = z.shape[1]
            length = self.value / math.sqrt(1 - 1 / classes)
            centres = (one_hot(y, classes) - 1 / classes) * length
            return (z - centres).square().sum(dim=1).mean() / (2 * self.value)

        return loss


@PARTS.add
class Jacobian(Penalty):
    """Penalises half the squared Frobenius norm of dz/dx (Hoffman et al. 2019)."""

    name, title = "jacobian", "Jacobian"
    setting = Setting("λ", (0.001, 0.01, 0.1, 1), 0.01)

    def penalty(self, x: Tensor, z: Tensor, fit: Tensor) -> Tensor:
        return _squared_jacobian(x, z) / 2


@PARTS.add
class InputGradient(Penalty):
    """Penalises the squared norm of each sample's loss gradient (Ross and Doshi-Velez 2018)."""

    name, title = "input-gradient", "Input gradient"
    setting = Setting("λ", (0.03, 0.3, 3, 30), 0.3)

    def penalty(self, x: Tensor, z: Tensor, fit: Tensor) -> Tensor:
        return _mean_squared_gradient(fit * len(x), x)


@PARTS.add
class CrossLipschitz(Penalty):
    """Penalises the squared difference of two classes' input gradients, averaged over pairs.

    It is the regulariser of Hein and Andriushchenko (2017), estimated from one random direction.
    """

    name, title = "cross-lipschitz", "Cross-Lipschitz"
    setting = Setting("λ", (0.003, 0.03, 0.3, 3), 0.03)

    def penalty(self, x: Tensor, z: Tensor, fit: Tensor) -> Tensor:
        return _squared_jacobian(x, z - z.mean(dim=1, keepdim=True)) * 2 / z.shape[1]


@dataclass(frozen=True)
class _Adversarial(Wrapper):
    is_adversarial = True

    steps: PositiveInt | None = None  # This replaces the table's number of steps.


@PARTS.add
@dataclass(frozen=True)
class TRADES(_Adversarial):
    """Adds the KL divergence between clean and adversarial predictions (Zhang et al. 2019)."""

    name, title = "trades", "TRADES"
    setting = Setting("β", (1, 3, 6, 12), 6)

    eps_factor: PositiveFloat | None = None

    @property
    def open_eps(self) -> float | None:
        return EPS_SETTING.default if self.eps_factor is None else None

    def at_eps(self, factor: float) -> "TRADES":
        return replace(self, eps_factor=factor)

    @property
    def settings_texts(self) -> list[str]:
        own = [f"{EPS_SETTING.label} {self.eps_factor:g}"] if self.eps_factor else []
        return [*super().settings_texts, *own]

    def around(self, inner: Step, context: Context) -> Step:
        eps = context.norm.scaled(context.eps, self.eps_factor or 1)
        steps, awp = self.steps or context.attack_steps, context.weight_perturbation

        def step(model: nn.Module, x: Tensor, y: Tensor) -> Forward:
            ball = Ball(x, eps, context.norm)
            return trades(model, ball, y, inner, steps=steps, beta=self.value, awp=awp)

        return step if self.value else inner


@PARTS.add
class PGDTraining(_Adversarial):
    """Trains on PGD's adversarial examples in place of the clean images (Madry et al. 2018)."""

    name, title = "pgd-at", "PGD-AT"
    setting = EPS_SETTING

    def around(self, inner: Step, context: Context) -> Step:
        steps, mode = self.steps or context.attack_steps, context.attacks_in_eval_mode
        adversary = partial(pgd_examples, steps=steps, in_eval_mode=mode)
        return _on_examples(inner, adversary, self.value, context)


@PARTS.add
class NoisyFGSM(Wrapper):
    """Trains on one FGSM step from strong noise, with no projection back (de Jorge et al. 2022).

    Those two changes keep a single step from overfitting catastrophically.
    """

    name, title = "n-fgsm", "N-FGSM"
    setting = EPS_SETTING
    is_adversarial = True

    def around(self, inner: Step, context: Context) -> Step:
        def adversary(model: nn.Module, ball: Ball, y: Tensor) -> Tensor:
            norm, mode = ball.norm, context.attacks_in_eval_mode
            noise = norm.noise(ball.centre, norm.scaled(ball.largest_eps, 2))
            noisy = Ball((ball.centre + noise).clamp(0, 1), ball.eps, norm)
            return pgd_examples(model, noisy, y, 1, in_eval_mode=mode, noise=0 * noise)

        return _on_examples(inner, adversary, self.value, context)


@PARTS.add
class WeightPerturbation(Wrapper):
    """Marks a defense for adversarial weight perturbation (Wu, Xia and Wang 2020).

    That acts between an attack and its loss, so the adversary's part applies it.
    """

    name, title = "awp", "AWP"
    setting = Setting("size", (0.001, 0.0025, 0.005, 0.01), 0.005, most=1)

    def around(self, inner: Step, context: Context) -> Step:
        return inner


def _on_examples(inner: Step, adversary: Adversary, eps_factor: float, context: Context) -> Step:
    eps = context.norm.scaled(context.eps, eps_factor)

    def step(model: nn.Module, x: Tensor, y: Tensor) -> Forward:
        ball = Ball(x, eps, context.norm)
        return pgd_at(model, ball, y, inner, adversary, context.weight_perturbation)

    return step if context.eps * eps_factor else inner


def _squared_jacobian(x: Tensor, z: Tensor) -> Tensor:
    """Estimate the squared Frobenius norm without bias, from a random direction per sample."""
    direction = normalize(torch.randn_like(z), dim=1)
    return z.shape[1] * _mean_squared_gradient((z * direction).sum(), x)


def _mean_squared_gradient(total: Tensor, x: Tensor) -> Tensor:
    (gradient,) = torch.autograd.grad(total, x, create_graph=True)
    return gradient.square().sum() / len(x)


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Avoid the kernels that lack a second derivative, such as fused attention."""
    with sdpa_kernel(SDPBackend.MATH), without_cudnn(wanted=is_recurrent(model)), uncompiled():
        yield

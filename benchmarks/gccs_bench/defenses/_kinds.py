"""The kinds of part that a defense is made of, and what each must supply."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar

from torch import Tensor, nn

from gccs_plugin.adversarial_training.methods import Criterion, Forward, Step
from gccs_plugin.arguments.registry import Registry
from gccs_plugin.threat_models.norms import Linf, Norm
from gccs_plugin.torch_guards.kernels import twice_differentiable

GRID_SIZE = 4  # Every grid has this size, so that every row gets as many trials.

Loss = Callable[[nn.Module, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Context:
    """The settings that every row's loss shares."""

    eps: float
    norm: Norm = field(default_factory=Linf)
    attack_steps: int = 7
    gccs_cross_entropy: float = 0.0
    class_counts: Tensor | None = None  # These count the training images.
    # If processes share each batch, this gives the loop's factor on this process's mean loss.
    part_weight: Callable[[], float] | None = None
    gccs_target: str = "auto"
    attacks_in_eval_mode: bool = True
    weight_perturbation: float = 0.0  # A row's `awp` part sets this.

    def of_whole_batch(self, pooled: Tensor) -> Tensor:
        """Undo the factor `part_weight`, for a loss that covers every process's images."""
        return pooled / self.part_weight() if self.part_weight else pooled


@dataclass(frozen=True)
class Setting:
    """The one number of a part that is tuned, and that `name=value` fixes.

    With an empty grid it is not tuned, and the row spends those trials on its learning rate.
    """

    label: str
    grid: tuple[float, ...]
    default: float
    allow_zero: bool = True
    most: float = math.inf
    scales_eps: bool = False  # It is a factor on the training eps, which has a stage of its own.

    def __post_init__(self) -> None:
        if self.grid and (len(set(self.grid)) != GRID_SIZE or self.default not in self.grid):
            raise ValueError(
                f"A grid needs {GRID_SIZE} different values, so that every row gets as many "
                f"trials, and one must be the default, {self.default:g}; got {self.grid}."
            )

    def allows(self, value: float) -> bool:
        return math.isfinite(value) and 0 <= value <= self.most and (value > 0 or self.allow_zero)


EPS_SETTING = Setting("eps ×", (0.75, 1, 1.25, 1.5), 1, scales_eps=True)


@dataclass(frozen=True)
class Part:
    """One part of a defense. Subclass one of the kinds below; a dataclass's fields are options."""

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
        """The value of its setting: the one that was given, or else the default."""
        assert self.setting is not None, f"{self.name} has no setting."
        return self.setting.default if self.given is None else self.given

    @property
    def target_mean(self) -> float | None:
        """The mean of GCCS's targets, if the part trains towards them."""
        return None

    @property
    def decay_factor(self) -> float | None:
        """The factor on the weight decay, if the part fixes one."""
        return None

    @property
    def open_eps(self) -> float | None:
        """The default factor on the training eps, if it is an adversary that was given none."""
        is_eps = self.setting and self.setting.scales_eps
        return self.value if is_eps and self.given is None else None

    def at_eps(self, factor: float) -> "Part":
        return replace(self, given=factor)

    @property
    def settings_texts(self) -> list[str]:
        return (
            [f"{self.setting.label} {self.value:g}"] if self.setting and self.setting.grid else []
        )


class Objective(Part, ABC):
    """A loss on the outputs. A defense has one: by default, cross-entropy."""

    @abstractmethod
    def criterion(self, context: Context) -> Criterion:
        """Return a function from (outputs, labels) to a loss."""


class Wrapper(Part, ABC):
    """A part that goes around the objective. Those registered later go further out."""

    @abstractmethod
    def around(self, inner: Step, context: Context) -> Step: ...


class Penalty(Wrapper):
    """A term that may differentiate with respect to the images. Its setting is its weight."""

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
    """A loss with its own objective and adversary, to which nothing can be added."""

    @abstractmethod
    def loss(self, context: Context) -> Loss: ...


PARTS: Registry[Part] = Registry("defense", "title")

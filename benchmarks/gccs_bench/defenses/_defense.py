"""Defense names, such as `gccs+jacobian=0.1:fine-tuned`, and the losses that they stand for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from gccs_adapters.guard import seeded
from gccs_plugin import Simplex
from gccs_plugin.adversarial_training.methods import Forward, Step
from gccs_plugin.arguments.checks import suggest
from gccs_plugin.arguments.options import checked_options, option_types
from gccs_plugin.defaults import DEFAULT_MEAN

from ..experiment import source_digest
from ._kinds import (
    GRID_SIZE,
    PARTS,
    Context,
    Loss,
    Objective,
    Part,
    Penalty,
    Setting,
    WholeLoss,
    Wrapper,
)
from ._parts import CrossEntropy, OwnLoss, WeightPerturbation, target_std

FINE_TUNED = ":fine-tuned"

BASELINE = CrossEntropy.name
SLIDES = tuple(
    name + suffix
    for name in (BASELINE, "gccs", "jacobian", "input-gradient", "cross-lipschitz")
    for suffix in ("", FINE_TUNED)
)
ALL = (*SLIDES, "mmc", "pgd-at", "trades")

# Factors on the table's learning rate, for a row that has no setting of its own to tune.
RATE_SETTING = Setting("rate ×", (0.5, 1, 2, 4), 1, allow_zero=False)
_ROW_OPTIONS = {
    "weight_decay": NonNegativeFloat,
    "learning_rate": PositiveFloat,
    "grid": list[float],
}


@dataclass(frozen=True)
class Defense:
    parts: tuple[Part, ...]
    fine_tuned: bool = False
    # The next three replace what the table has.
    weight_decay: float | None = None
    learning_rate: float | None = None
    grid: list[float] | None = field(default=None, hash=False)
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # As the user gave them.

    @classmethod
    def parse(cls, text: str) -> "Defense":
        parts = tuple(map(_parse_part, text.strip().removesuffix(FINE_TUNED).split("+")))
        objectives = [part.name for part in parts if isinstance(part, Objective)]
        if len({part.name for part in parts}) < len(parts) or len(objectives) > 1:
            raise ValueError(f"{text!r} repeats a part, or has more than one objective.")
        others = [part for part in parts if not isinstance(part, WeightPerturbation)]
        if len(others) < len(parts) and sum(part.is_adversarial for part in parts) != 1:
            raise ValueError(f"awp goes with one adversary, as in pgd-at+awp; got {text!r}.")
        for part in parts:
            if isinstance(part, WholeLoss) and len(others) > 1:
                raise ValueError(
                    f"{part.name} is a whole loss, with its own objective and adversary; "
                    f"{text!r} adds to it."
                )
        return cls(parts, text.strip().endswith(FINE_TUNED))

    @staticmethod
    def names_user_code(text: str) -> bool:
        """Whether parsing it would import a module."""
        return ":" in text.strip().removesuffix(FINE_TUNED)

    def configured(self, options: Mapping[str, Any]) -> "Defense":
        """With options of its own, and those of its parts."""
        by_part = [_option_types(part) for part in self.parts]
        types = _ROW_OPTIONS | {key: kind for own in by_part for key, kind in own.items()}
        checked = checked_options(self.name, options, types)
        parts = tuple(
            replace(part, **{key: checked[key] for key in checked.keys() & own})
            for part, own in zip(self.parts, by_part, strict=True)
        )
        own = {key: checked[key] for key in checked.keys() & _ROW_OPTIONS}
        defense = replace(self, parts=parts, options=checked, **own)
        if defense.weight_decay is not None and defense.decay_factor is not None:
            raise ValueError(f"{self.name} has a weight decay in its name and in its options.")
        if defense.grid is not None:
            setting = self.open_setting or RATE_SETTING
            if not len(defense.grid) == len(set(filter(setting.allows, defense.grid))) == GRID_SIZE:
                raise ValueError(
                    f"The grid of {self.name} needs {GRID_SIZE} different values of its "
                    f"{setting.label}, so that every row gets as many trials; got {defense.grid}."
                )
        return defense

    @property
    def name(self) -> str:
        parts = (p.name if p.given is None else f"{p.name}={p.given:g}" for p in self.parts)
        return "+".join(parts) + (FINE_TUNED if self.fine_tuned else "")

    @property
    def title(self) -> str:
        title = " + ".join(part.title for part in self.parts)
        if self.name == BASELINE + FINE_TUNED:
            return f"{title}, trained longer"
        return f"{title}, fine-tuned" if self.fine_tuned else title

    @cached_property
    def source(self) -> str | None:
        """For a user's function, a digest that changes when its files do."""
        first = self.parts[0]
        return source_digest(first.reference) if isinstance(first, OwnLoss) else None

    @cached_property
    def loss_value(self) -> float | None:
        """For a built-in loss, its value on a fixed batch. An edit that matters changes that."""
        if isinstance(self.parts[0], OwnLoss):
            return None
        with seeded(0), torch.enable_grad():
            layers = nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, 3)
            x, y = torch.rand(12, 1, 4, 4).double(), torch.arange(12) % 3
            context = Context(0.1, attack_steps=2, class_counts=torch.tensor([1, 2, 4]))
            return float(
                self.loss(context)(nn.Sequential(*layers).double(), 0.1 + 0.8 * x, y).detach()
            )

    @property
    def identity(self) -> list[object]:
        """All that sets its training apart from another row's, for the key of a stored piece."""
        value = None if self.loss_value is None else f"{self.loss_value:.5g}"
        return [self.name, self.options, self.source, value, self.learning_rate, self.weight_decay]

    @property
    def is_gccs(self) -> bool:
        return any(part.target_mean for part in self.parts)

    @property
    def keeps_head(self) -> bool:
        return all(part.keeps_head for part in self.parts)

    @property
    def open_part(self) -> Part | None:
        """The part to tune: the last one without a setting. The others take their defaults."""
        tunable = (p for p in reversed(self.parts) if p.setting and p.setting.grid)
        return next((part for part in tunable if part.given is None), None)

    @property
    def open_setting(self) -> Setting | None:
        return self.open_part.setting if self.open_part else None

    def with_setting(self, setting: float) -> "Defense":
        parts = (replace(p, given=setting) if p is self.open_part else p for p in self.parts)
        return replace(self, parts=tuple(parts))

    @property
    def settings_texts(self) -> list[str]:
        return [text for part in self.parts for text in part.settings_texts]

    @property
    def open_eps(self) -> float | None:
        return next((part.open_eps for part in self.parts if part.open_eps), None)

    def at_eps(self, factor: float) -> "Defense":
        """With this factor on the training eps of each adversary that has none yet."""
        return replace(self, parts=tuple(p.at_eps(factor) if p.open_eps else p for p in self.parts))

    @property
    def decay_factor(self) -> float | None:
        return next((p.decay_factor for p in self.parts if p.decay_factor is not None), None)

    def simplex(self, num_classes: int) -> Simplex:
        mean = next((part.target_mean for part in self.parts if part.target_mean), DEFAULT_MEAN)
        return Simplex(num_classes, target_mean=mean, target_std=target_std(mean))

    def loss(self, context: Context) -> Loss:
        for part in self.parts:
            if isinstance(part, WeightPerturbation):
                context = replace(context, weight_perturbation=part.value)
        for part in self.parts:
            if isinstance(part, WholeLoss):
                return part.loss(context)
        objective = next((p for p in self.parts if isinstance(p, Objective)), CrossEntropy())
        criterion = objective.criterion(context)

        def fitted(model: nn.Module, x: Tensor, y: Tensor) -> Forward:
            z = model(x).float()
            fit = criterion(z, y)
            return Forward(z, fit, fit)

        step: Step = fitted
        wrappers = [part for part in self.parts if isinstance(part, Wrapper)]
        for wrapper in sorted(wrappers, key=_depth):
            step = wrapper.around(step, context)
        return lambda model, x, y: step(model, x, y).loss


def built_in_parts(row: str) -> list[Part]:
    """Those that a stored row's name mentions. Unlike parsing it, this imports nothing."""
    names = (text.partition("=")[0] for text in row.removesuffix(FINE_TUNED).split("+"))
    return [PARTS[name]() for name in names if name in PARTS]


def _option_types(part: Part) -> dict[str, Any]:
    own = option_types(part).items()
    return {} if isinstance(part, OwnLoss) else {k: kind for k, kind in own if k != "given"}


def _depth(part: Wrapper) -> tuple[bool, int]:
    """Penalties go innermost, to see the images that were trained on, however the name runs."""
    return not isinstance(part, Penalty), list(PARTS).index(part.name)


def _parse_part(text: str) -> Part:
    name, equals, written = (piece.strip() for piece in text.partition("="))
    if name not in PARTS:
        if ":" not in name or equals or name.partition(":")[0] in PARTS:
            raise ValueError(
                f"Unknown defense {text!r}. {suggest(name, list(PARTS))} A name may end in "
                f"{FINE_TUNED}."
            )
        return OwnLoss(reference=name)
    kind = PARTS[name]
    if not equals:
        return kind()
    if kind.setting is None:
        raise ValueError(f"{name} has no setting; got {text!r}.")
    try:
        value = float(written)
    except ValueError:
        value = math.nan
    if not kind.setting.allows(value):
        bound = f" up to {kind.setting.most:g}" if kind.setting.most < math.inf else ""
        raise ValueError(
            f"The setting of {name} must be a positive number{bound}; got {written!r}."
        )
    return kind(value)

"""Defense names, such as `gccs+jacobian=0.1:fine-tuned`, and the losses that they stand for."""

import math
from dataclasses import dataclass, replace
from functools import partial

from torch import nn

from gccs_plugin._checks import suggest
from gccs_plugin._simplex import DEFAULT_MEAN, DEFAULT_STD

from . import _losses
from ._networks import import_object
from ._training import Loss


@dataclass(frozen=True)
class Part:
    """An objective, regulariser or adversary, with the one setting that is tuned."""

    title: str
    setting: str
    grid: tuple[float, ...]
    default: float


# Every grid has the same size, so that every row gets the same tuning budget.
PARTS = {
    "cross-entropy": Part("Cross-entropy", "decay ×", (1, 4, 16, 64), 1),
    "gccs": Part("GCCS", "mean", (7, 30, 100, 300), DEFAULT_MEAN),
    "gccs-robust": Part("GCCS, robust", "eps ×", (0.75, 1, 1.25, 1.5), 1.25),
    "mmc": Part("MMC", "norm", (10, 30, 100, 300), 10),
    "jacobian": Part("Jacobian", "λ", (0.001, 0.01, 0.1, 1), 0.01),
    "input-gradient": Part("Input gradient", "λ", (0.03, 0.3, 3, 30), 0.3),
    "cross-lipschitz": Part("Cross-Lipschitz", "λ", (0.003, 0.03, 0.3, 3), 0.03),
    "pgd-at": Part("PGD-AT", "eps ×", (0.75, 1, 1.25, 1.5), 1),
    "trades": Part("TRADES", "β", (1, 3, 6, 12), 6),
}
_OBJECTIVES = ("cross-entropy", "gccs", "mmc")
_REGULARISERS = {
    "jacobian": _losses.jacobian,
    "input-gradient": _losses.input_gradient,
    "cross-lipschitz": _losses.cross_lipschitz,
}
_FINE_TUNED = ":fine-tuned"

BASELINE = "cross-entropy"
SLIDES = tuple(
    name + suffix for name in (BASELINE, "gccs", *_REGULARISERS) for suffix in ("", _FINE_TUNED)
)
ALL = (*SLIDES, "mmc", "pgd-at", "trades")


@dataclass(frozen=True)
class Defense:
    """Each part's name, with its setting or None where that is still open."""

    parts: tuple[tuple[str, float | None], ...]
    fine_tuned: bool = False

    @classmethod
    def parse(cls, text: str) -> "Defense":
        parts = tuple(map(_parse_part, text.strip().removesuffix(_FINE_TUNED).split("+")))
        names = [name for name, _ in parts]
        if len(set(names)) < len(names) or len(set(names) & set(_OBJECTIVES)) > 1:
            raise ValueError(
                f"{text!r} repeats a part, or has more than one of {', '.join(_OBJECTIVES)}."
            )
        if len(parts) > 1 and any(name not in PARTS for name in names):
            raise ValueError(f"A module:function defense is a whole loss; {text!r} adds to one.")
        if len(parts) > 1 and "gccs-robust" in names:
            raise ValueError(f"gccs-robust has its own objective and adversary; {text!r} adds one.")
        return cls(parts, text.strip().endswith(_FINE_TUNED))

    @property
    def name(self) -> str:
        parts = (name if value is None else f"{name}={value:g}" for name, value in self.parts)
        return "+".join(parts) + _FINE_TUNED * self.fine_tuned

    @property
    def title(self) -> str:
        title = " + ".join(PARTS[name].title if name in PARTS else name for name, _ in self.parts)
        if self.name == BASELINE + _FINE_TUNED:
            return f"{title}, trained on"
        return title + ", fine-tuned" * self.fine_tuned

    @property
    def objective(self) -> str:
        if "gccs-robust" in self.settings:
            return "gccs"
        return next((name for name, _ in self.parts if name in _OBJECTIVES), BASELINE)

    @property
    def open_part(self) -> str | None:
        """The part to tune: the last one without a setting. The others take their defaults."""
        names = [name for name, value in self.parts if value is None and name in PARTS]
        return names[-1] if names else None

    def with_setting(self, setting: float) -> "Defense":
        parts = ((name, setting if name == self.open_part else old) for name, old in self.parts)
        return replace(self, parts=tuple(parts))

    @property
    def settings(self) -> dict[str, float]:
        return {
            name: PARTS[name].default if value is None else value
            for name, value in self.parts
            if name in PARTS
        }

    @property
    def decay_factor(self) -> float:
        return self.settings.get(BASELINE, 1)

    @property
    def targets(self) -> dict[str, float]:
        """GCCS's mean and std, at the default ratio."""
        mean = self.settings.get("gccs", DEFAULT_MEAN)
        return {"target_mean": mean, "target_std": DEFAULT_STD * (mean / DEFAULT_MEAN)}

    def loss(self, eps: float, attack_steps: int, gccs_cross_entropy: float = 0.0) -> Loss:
        settings = self.settings
        if not settings:
            return import_object(self.parts[0][0])
        if "gccs-robust" in settings:
            return _losses.gccs_robust(eps * settings["gccs-robust"], gccs_cross_entropy)
        objective: _losses.Objective = nn.CrossEntropyLoss()
        if "gccs" in settings:
            objective = _losses.gccs(self.targets, gccs_cross_entropy)
        elif "mmc" in settings:
            objective = partial(_losses.max_mahalanobis, norm=settings["mmc"])
        return _losses.TrainingLoss(
            objective,
            eps,
            attack_steps,
            [(settings[name], term) for name, term in _REGULARISERS.items() if name in settings],
            pgd_eps=eps * settings.get("pgd-at", 0),
            trades_weight=settings.get("trades", 0),
        )


def _parse_part(text: str) -> tuple[str, float | None]:
    name, equals, written = (piece.strip() for piece in text.partition("="))
    if name not in PARTS:
        if ":" not in name or equals or name.partition(":")[0] in PARTS:
            raise ValueError(
                f"Unknown defense {text!r}. {suggest(name, PARTS)} A name may end in {_FINE_TUNED}."
            )
        if not callable(import_object(name)):
            raise ValueError(f"{name} must be a function from (model, x, y) to a loss.")
    if not equals:
        return name, None
    try:
        value = float(written)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf or (name in ("gccs", "mmc") and value == 0):
        raise ValueError(f"The setting of {name} must be a positive number; got {written!r}.")
    return name, value

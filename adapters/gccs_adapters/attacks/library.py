"""The libraries' own PGD, targeted FGSM, JSMA and AutoAttack, and `attack` to run them."""

import importlib
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gccs_plugin._support.checks import check_choice, check_count, check_number
from gccs_plugin._support.preprocessing import Preprocessing, Statistics
from gccs_plugin.adversarial.norms import L0, L1, L2, NORMS, Linf

from ..checks import Threat, checked_images
from ..guard import Guarded, preprocessed
from ..memory import BatchSize
from ..options import option_types
from ..toolkits import generate_with_art, import_torchattacks, to_art
from .base import Attack, perturb

TOOLKITS = {"art": "ART", "torchattacks": "torchattacks"}
# torchattacks' JSMA holds several matrices with an entry for each pair of an image's values.
# They take 4.6 GB at this size.
_MOST_JSMA_VALUES = 3 * 64 * 64

_TORCHATTACKS_PGD = {Linf.name: "PGD", L2.name: "PGDL2"}
_JSMA_CURVE_FACTORS = (0.2, 0.5)
_TARGETS = "targets drawn at random from the other classes"


@dataclass(frozen=True, kw_only=True)
class LibraryAttack(Attack):
    """Runs an attack that both ART and torchattacks have."""

    toolkit: str = "art"
    needs_gradient = True
    needs_rehearsal = False

    def __post_init__(self) -> None:
        check_choice("toolkit", self.toolkit, TOOLKITS)

    def check(self, num_classes: int) -> None:
        if self.in_art:  # Processes that race to import ART can crash on its config file.
            importlib.import_module("art.attacks.evasion")
        else:
            import_torchattacks()

    @property
    def in_art(self) -> bool:
        return self.toolkit == "art"

    @property
    def label(self) -> str:
        return f"{self.title} ({TOOLKITS[self.toolkit]})"

    @abstractmethod
    def from_art(self, estimator: Any, x: Tensor, threat: Threat) -> Any: ...

    @abstractmethod
    def from_torchattacks(self, model: Guarded, x: Tensor, threat: Threat) -> Any: ...

    def run(self, model: Guarded, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        if self.in_art:
            estimator = to_art(model.model, x.shape[1:])
            method = self.from_art(estimator, x, threat)
            with estimator.model.kept_frozen():
                return generate_with_art(method, x, y, estimator.nb_classes)
        method = self.from_torchattacks(model, x, threat)
        if self.targeted:
            method.set_mode_targeted_by_label(quiet=True)
        return method(x, y)

    def settings(self, threat: Threat) -> dict[str, Any]:
        # Run folders are named after these, so an attack without steps records them too.
        steps = {"steps": 0, "step_size": 0.0, "random_start": False}
        which = {"name": self.name, "toolkit": self.toolkit, "norm": threat.norm.name}
        return which | {"budget": threat.eps} | steps

    def packages(self) -> tuple[str, ...]:
        return () if self.in_art else (self.toolkit,)


@dataclass(frozen=True, kw_only=True)
class PGD(LibraryAttack):
    """Runs the library's projected gradient descent (Madry et al. 2018) on cross-entropy."""

    name, title = "pgd", "PGD"
    flags: ClassVar[tuple[str, ...]] = ("toolkit", "steps")

    steps: int = 20
    step_size: float | None = None
    random_start: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        if self.step_size is not None:
            check_number("step_size", self.step_size)

    @property
    def norms(self) -> tuple[str, ...]:  # type: ignore[override]
        return (*_TORCHATTACKS_PGD, L1.name) if self.in_art else tuple(_TORCHATTACKS_PGD)

    def usual_step(self) -> float:
        """Return the default step size, as a fraction of eps."""
        return min(max(2.5 / self.steps, 0.25), 1)

    def step(self, threat: Threat) -> float:
        return float(self.step_size or threat.eps * self.usual_step())

    def threat(self, asked: Threat, values: int) -> Threat:
        if (self.step_size or 0) > asked.norm.diameter(values):
            raise ValueError(
                f"step_size is on the scale of eps. Did you mean {self.step_size:g}/255?"
            )
        return super().threat(asked, values)

    def from_art(self, estimator: Any, x: Tensor, threat: Threat) -> Any:
        from ..art_estimator import AnyDevicePGD

        return AnyDevicePGD(
            estimator,
            threat.norm.order,
            eps=threat.eps,
            eps_step=self.step(threat),
            max_iter=int(self.steps),
            targeted=self.targeted,
            num_random_init=int(bool(self.random_start)),
            batch_size=len(x),
            verbose=False,
        )

    def from_torchattacks(self, model: Guarded, x: Tensor, threat: Threat) -> Any:
        kind = getattr(import_torchattacks(), _TORCHATTACKS_PGD[threat.norm.name])
        return kind(model, threat.eps, self.step(threat), self.steps, self.random_start)

    def settings(self, threat: Threat) -> dict[str, Any]:
        return super().settings(threat) | vars(self) | {"step_size": self.step(threat)}

    def describe(self, threat: Threat) -> str:
        start = "random start" if self.random_start else "no random start"
        aim = _TARGETS if self.targeted else "untargeted"
        return f"{self.steps} steps of {self.step(threat):.4g}, {start}, {aim}"


@dataclass(frozen=True, kw_only=True)
class TGSM(PGD):
    """Runs iterative targeted FGSM (Kurakin et al. 2017): targeted PGD with no random start."""

    name, title = "tgsm", "TGSM"
    targeted = True
    flags = ("toolkit",)

    steps: int = 5
    random_start: bool = field(default=False, init=False)

    def usual_step(self) -> float:
        return 1 / self.steps

    def from_torchattacks(self, model: Guarded, x: Tensor, threat: Threat) -> Any:
        if isinstance(threat.norm, Linf):  # torchattacks' BIM supports only this norm.
            return import_torchattacks().BIM(model, threat.eps, self.step(threat), self.steps)
        return super().from_torchattacks(model, x, threat)


@dataclass(frozen=True, kw_only=True)
class JSMA(LibraryAttack):
    """Runs the library's Jacobian-based saliency map attack (Papernot et al. 2016), in L0."""

    name, title = "jsma", "JSMA"
    targeted = has_own_budget = True
    flags = ("toolkit", "pixel_budget")

    pixel_budget: float | None = None

    def threat(self, asked: Threat, values: int) -> Threat:
        if not self.in_art and values > _MOST_JSMA_VALUES:
            raise ValueError(
                f"torchattacks' JSMA needs memory quadratic in an image's {values:,} values; the "
                f"limit is {_MOST_JSMA_VALUES:,}. Use ART's."
            )
        given = self.pixel_budget is not None
        usual = asked.eps / values if isinstance(asked.norm, L0) else 0.05
        share = check_number("pixel_budget", self.pixel_budget if given else usual)
        pairs = int(share * values / 2 + 1e-9)
        if share > 1 or (pairs == 0 and given):
            raise ValueError(
                f"pixel_budget is a share of an image's {values} values, at most 1 and enough for "
                f"one pair; got {share:g}."
            )
        return Threat(L0(), 2 * max(pairs, 1))

    def from_art(self, estimator: Any, x: Tensor, threat: Threat) -> Any:
        from art.attacks.evasion import SaliencyMapMethod

        return SaliencyMapMethod(estimator, 1.0, _gamma(x, threat), len(x), verbose=False)

    def from_torchattacks(self, model: Guarded, x: Tensor, threat: Threat) -> Any:
        return import_torchattacks().JSMA(model, theta=1.0, gamma=_gamma(x, threat))

    def groups(self, labels: Tensor) -> list[Tensor]:
        if not self.in_art:
            return super().groups(labels)
        # ART runs a whole batch backward once for each target in it.
        return [(labels == target).nonzero().squeeze(1) for target in labels.unique()]

    @staticmethod
    def curve_budgets(threat: Threat, values: int) -> list[float]:
        pairs = (max(1, round(threat.eps * factor / 2)) for factor in _JSMA_CURVE_FACTORS)
        return sorted({0, *(2 * count for count in pairs), threat.eps})

    def describe(self, threat: Threat) -> str:
        return f"at most {threat.eps:g} values raised to 1, {_TARGETS}"


def _gamma(x: Tensor, threat: Threat) -> float:
    """Return JSMA's gamma. Both toolkits finish the pixel pair that crosses it, so aim lower."""
    return (threat.eps - 1.5) / x[0].numel()


_BY_NAME: dict[str, type[LibraryAttack]] = {kind.name: kind for kind in (PGD, TGSM, JSMA)}


@dataclass(frozen=True)
class AutoAttack(Attack):
    """Runs standard AutoAttack (Croce and Hein, 2020) from the optional pyautoattack package."""

    name, title = "autoattack", "AutoAttack"
    norms = ("linf", "l2", "l1")
    has_curve = False  # A curve would take longer than the rest of the table.
    makes_own_batches = True  # It batches only the images that are still classified correctly.
    needs_rehearsal = False
    _LEAST_CLASSES = 10

    def check(self, num_classes: int) -> None:
        if num_classes < self._LEAST_CLASSES:
            raise ValueError(
                f"Standard AutoAttack aims at 9 other classes, so it needs {self._LEAST_CLASSES} "
                f"classes or more; there are {num_classes}. The audit takes any number."
            )
        try:
            importlib.import_module("pyautoattack")
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                "Reference AutoAttack is not installed. Run `pip install pyautoattack`."
            ) from error

    def run(self, model: Guarded, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        reference = importlib.import_module("pyautoattack").AutoAttack(
            model,
            eps=threat.eps,
            norm=threat.norm.name.capitalize(),
            seed=torch.initial_seed(),
            device=x.device,
            version="standard",
        )
        batch = BatchSize(128)
        return batch.retry(
            lambda: reference.run_standard_evaluation(x, y, batch_size=batch.size)[0]
        )

    def settings(self, threat: Threat) -> dict[str, Any]:
        return {"version": "standard"}

    def describe(self, threat: Threat) -> str:
        return "the standard version, from pyautoattack"

    def packages(self) -> tuple[str, ...]:
        return ("pyautoattack",)


def attack(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    name: str,
    *,
    toolkit: str = "art",
    eps: float | None = None,
    norm: str | None = None,
    steps: int | None = None,
    step_size: float | None = None,
    random_start: bool | None = None,
    target: Tensor | int | None = None,
    pixel_budget: float | None = None,
    normalize: Statistics | None = None,
    batch_size: int = 128,
    seed: int = 0,
) -> Tensor:
    """Return float32 adversarial images, shaped like `x` and on its device.

    It runs in fp32 or better, and checks the budget, range and predictions of what comes back. The
    model and the global random state are left as they were.

    Args:
        model: Any classifier from N×C×H×W images in [0, 1] to logits.
        x: The images.
        y: Their true labels, for the targeted attacks too.
        name: "pgd", "tgsm" (targeted FGSM in steps) or "jsma".
        toolkit: "art" or "torchattacks".
        eps: The budget of PGD and TGSM, which need it.
        norm: For PGD and TGSM, "linf" (the default), "l2" or, with ART, "l1".
        steps: By default 20 for PGD and 5 for TGSM.
        step_size: By default eps / steps for TGSM. For PGD it is eps / 4, or with fewer than 10
            steps 2.5 eps / steps, up to eps.
        random_start: For PGD; on by default.
        target: For TGSM and JSMA, one class or one for each image. By default, a seeded draw
            from the other classes.
        pixel_budget: The share of an image's values that JSMA may change, rounded down to whole
            pairs; 0.05 by default.
        normalize: `(mean, std)`, if the model expects normalised input. `x` stays in [0, 1].
        batch_size: The most images that are attacked at once.
        seed: Fixes the random start and the drawn targets.
    """
    check_choice("attack", name, _BY_NAME)
    kind = _BY_NAME[name]
    options = {
        "steps": steps,
        "step_size": step_size,
        "random_start": random_start,
        "pixel_budget": pixel_budget,
    }
    accepted = option_types(kind).keys() & options.keys()
    accepted |= set() if kind.has_own_budget else {"eps", "norm"}
    accepted |= {"target"} if kind.targeted else set()
    for key, value in (options | {"eps": eps, "norm": norm, "target": target}).items():
        if value is not None and key not in accepted:
            raise ValueError(f"{name} takes no {key}, only {', '.join(sorted(accepted))}.")
    if eps is None and not kind.has_own_budget:
        raise ValueError(f"{name} needs eps, such as eps=8 / 255.")

    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    method, measure = kind(toolkit=toolkit, **given), NORMS[norm or Linf.name]()
    asked = Threat(measure, measure.checked(eps or 0))
    threat = method.threat(asked, checked_images(x)[0].numel())
    model = preprocessed(model, Preprocessing.given(normalize))
    return perturb(method, model, x, y, threat, seed=seed, batch_size=batch_size, target=target)

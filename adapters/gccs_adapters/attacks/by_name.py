"""Any evasion attack of either toolkit, by its class name, such as `torchattacks/APGD`."""

import importlib
import inspect
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from gccs_plugin._support.checks import check_choice

from ..checks import Threat
from ..guard import Guarded
from ..toolkits import generate_with_art, import_torchattacks, to_art
from .base import Attack, failures_named

_BUDGETS, _STEPS = ("eps", "max_epsilon"), ("alpha", "eps_step")
# The table sets these arguments. The toolkits' other arguments are the user's options.
_RESERVED = (*_BUDGETS, "norm", "n_classes")


@dataclass(frozen=True)
class Traits:
    """Holds the facts about an attack that its class's signature does not give."""

    norms: tuple[str, ...]
    # A minimum-norm attack ignores the budget, so a larger perturbation counts as a failed attack.
    minimises: bool = False
    needs_probabilities: bool = False
    # Whether its labels are targets. None leaves that to its `targeted` option.
    takes_targets: bool | None = None
    least_classes: int = 2
    refusal: str = "does not keep to a budget in a norm"  # The error says this if `norms` is empty.


_ANY, _NO_NORM = Traits(("linf", "l2")), Traits(())
_L2, _LINF = Traits(("l2",)), Traits(("linf",))
_SMALLEST_L0, _SMALLEST_L1, _SMALLEST_L2 = (
    Traits((name,), minimises=True) for name in ("l0", "l1", "l2")
)
_JSMA = Traits(("l0",), minimises=True, takes_targets=True)
# The difference of logits ratio compares three outputs, and its targeted form four.
_DLR_CLASSES, _TARGETED_DLR_CLASSES = 3, 4
_DLR_NAMES = ("dlr", "difference_logits_ratio")


class ToolkitAttack(Attack):
    """Runs a library's attack class, with the arguments that its signature asks for."""

    toolkit: ClassVar[str]
    exceptions: ClassVar[dict[str, Traits]]

    def __init__(self, class_name: str, options: Mapping[str, Any]) -> None:
        classes = self.classes()
        check_choice(f"attack in {self.toolkit}", class_name, classes)
        self.name = self.title = f"{self.toolkit}/{class_name}"
        self.kind, self.options = classes[class_name], dict(options)
        _, *parameters = inspect.signature(self.kind).parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.kind != p.VAR_KEYWORD}
        self.budget = next((key for key in _BUDGETS if key in self.defaults), None)
        usual = (_ANY if "norm" in self.defaults else _LINF) if self.budget else _NO_NORM
        self.traits = self.exceptions.get(class_name, usual)
        self.norms = self.traits.norms
        takes_targets = self.traits.takes_targets
        self.targeted = bool(options.get("targeted") if takes_targets is None else takes_targets)
        self._check_usable()

    @classmethod
    @abstractmethod
    def classes(cls) -> dict[str, type]: ...

    @abstractmethod
    def norm_argument(self, threat: Threat) -> object: ...

    @abstractmethod
    def generate(
        self, model: Guarded, x: Tensor, y: Tensor, arguments: dict[str, Any]
    ) -> Tensor: ...

    def check(self, num_classes: int) -> None:
        uses_dlr = any(value in _DLR_NAMES for value in self.options.values())
        least = max(self.traits.least_classes, _DLR_CLASSES if uses_dlr else 0)
        if num_classes < least:
            raise ValueError(
                f"{self.name} needs {least} classes or more; there are {num_classes}. Leave it "
                "out: the audit takes any number."
            )

    def run(self, model: Guarded, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        with torch.no_grad():
            num_classes = model(x[:1]).shape[1]
        offered = {
            "norm": self.norm_argument(threat),
            "n_classes": num_classes,
            "seed": torch.initial_seed(),
            "verbose": False,
        }
        if self.budget:
            offered[self.budget] = threat.eps
        arguments = {key: offered[key] for key in offered.keys() & self.defaults.keys()}
        if self.traits.needs_probabilities:
            model = Guarded(nn.Sequential(model.model, nn.Softmax(dim=1)))
        with failures_named(self.name):
            found = self.generate(model, x.clone(), y, arguments | self._chosen(threat)).to(x)
            if self.traits.minimises:
                return found.where(threat.allows(found, x), x)
        return found

    def settings(self, threat: Threat) -> dict[str, Any]:
        hidden = (*_RESERVED, "seed", "verbose", "summary_writer")
        plain = {
            key: value
            for key, value in self.defaults.items()
            if key not in hidden and isinstance(value, bool | int | float | str)
        }
        return plain | self._chosen(threat)

    def describe(self, threat: Threat) -> str:
        missed = "; a change beyond the budget counts as a miss"
        return super().describe(threat) + (missed if self.traits.minimises else "")

    def _chosen(self, threat: Threat) -> dict[str, Any]:
        """Scale the default step size, which suits the default budget, to the real budget."""
        chosen: dict[str, Any] = {"targeted": False} if "targeted" in self.defaults else {}
        for step in self.defaults.keys() & _STEPS if self.budget else ():
            chosen[step] = self.defaults[step] * threat.eps / self.defaults[str(self.budget)]
        return chosen | self.options

    def _check_usable(self) -> None:
        if not self.norms:
            raise ValueError(f"{self.name} {self.traits.refusal}, so it cannot be a column.")
        for key, value in self.options.items():
            if key in _RESERVED:
                raise ValueError(f"{self.name} takes its {key} from the table, not from an option.")
            check_choice(
                f"option of {self.name}", key, [k for k in self.defaults if k not in _RESERVED]
            )
            usual = self.defaults[key]
            if usual is not None and isinstance(usual, bool) != isinstance(value, bool):
                raise ValueError(f"{key} of {self.name} must be like {usual!r}; got {value!r}.")


class ARTAttack(ToolkitAttack):
    """Runs any class of `art.attacks.evasion` that attacks an image classifier."""

    toolkit = "art"
    exceptions: ClassVar = {
        **dict.fromkeys(("CarliniL0Method", "PixelAttack"), _SMALLEST_L0),
        "SaliencyMapMethod": _JSMA,
        # With `targeted` it also tries every target, but still needs the true labels.
        "AutoAttack": Traits(_ANY.norms, takes_targets=False, least_classes=_DLR_CLASSES),
        "ElasticNet": _SMALLEST_L1,
        **dict.fromkeys(("BoundaryAttack", "CarliniL2Method", "DeepFool"), _SMALLEST_L2),
        **dict.fromkeys(("SignOPTAttack", "ZooAttack"), _SMALLEST_L2),
        **dict.fromkeys(
            ("NewtonFool", "SimBA"), Traits(("l2",), minimises=True, needs_probabilities=True)
        ),
        **dict.fromkeys(("GeoDA", "HopSkipJump"), Traits(_ANY.norms, minimises=True)),
        **dict.fromkeys(
            ("CarliniLInfMethod", "ThresholdAttack"), Traits(("linf",), minimises=True)
        ),
        "VirtualAdversarialMethod": Traits(("l2",), needs_probabilities=True),
        **dict.fromkeys(
            ("CarliniWagnerASR", "ImperceptibleASR", "ImperceptibleASRPyTorch"),
            Traits((), refusal="attacks speech models"),
        ),
        **dict.fromkeys(
            ("OverloadPyTorch", "SNAL"), Traits((), refusal="attacks object detectors")
        ),
        "ProjectedGradientDescentTensorFlowV2": Traits((), refusal="attacks TensorFlow models"),
        "TargetedUniversalPerturbation": Traits((), refusal="needs one target for all images"),
        "Wasserstein": _NO_NORM,
    }

    @classmethod
    def classes(cls) -> dict[str, type]:
        return dict(
            inspect.getmembers(importlib.import_module("art.attacks.evasion"), inspect.isclass)
        )

    def norm_argument(self, threat: Threat) -> object:
        return threat.norm.order

    def generate(self, model: Guarded, x: Tensor, y: Tensor, arguments: dict[str, Any]) -> Tensor:
        estimator = to_art(model.model, x.shape[1:])
        return generate_with_art(self.kind(estimator, **arguments), x, y, estimator.nb_classes)


class TorchattacksAttack(ToolkitAttack):
    """Runs any attack class of torchattacks."""

    toolkit = "torchattacks"
    exceptions: ClassVar = {
        **dict.fromkeys(("OnePixel", "Pixle", "SparseFool"), _SMALLEST_L0),
        "JSMA": _JSMA,
        **dict.fromkeys(
            ("APGDT", "AutoAttack"), Traits(_ANY.norms, least_classes=_TARGETED_DLR_CLASSES)
        ),
        **dict.fromkeys(("EADEN", "EADL1"), _SMALLEST_L1),
        **dict.fromkeys(("PGDL2", "PGDRSL2"), _L2),
        **dict.fromkeys(("CW", "DeepFool"), _SMALLEST_L2),
    }

    @classmethod
    def classes(cls) -> dict[str, type]:
        return dict(inspect.getmembers(import_torchattacks(), inspect.isclass))

    def norm_argument(self, threat: Threat) -> object:
        return threat.norm.name.capitalize()

    def generate(self, model: Guarded, x: Tensor, y: Tensor, arguments: dict[str, Any]) -> Tensor:
        method = self.kind(model, **arguments)
        if self.targeted:
            method.set_mode_targeted_by_label(quiet=True)
        return method(x, y)

    def packages(self) -> tuple[str, ...]:
        return (self.toolkit,)


BY_TOOLKIT = {kind.toolkit: kind for kind in (ARTAttack, TorchattacksAttack)}

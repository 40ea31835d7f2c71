"""Reference AutoAttack, from the optional pyautoattack package."""

import importlib
from types import ModuleType

from torch import Tensor, nn

from gccs_adapters._checks import check_within_budget
from gccs_adapters._guard import under_attack
from gccs_plugin._modules import placement

_STANDARD_CLASSES = 10


def import_reference(num_classes: int) -> ModuleType:
    if num_classes < _STANDARD_CLASSES:
        raise ValueError(
            f"Standard AutoAttack aims at 9 rival classes, so it needs {_STANDARD_CLASSES} classes "
            f"or more; there are {num_classes}. The audit takes any number."
        )
    try:
        return importlib.import_module("pyautoattack")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "Reference AutoAttack is not installed. Run `pip install pyautoattack`."
        ) from error


def autoattack(model: nn.Module, x: Tensor, y: Tensor, eps: float, norm: str, seed: int) -> Tensor:
    with under_attack(model, seed) as guarded:
        device = placement(guarded)[0]
        reference = import_reference(guarded(x[:1].to(device)).shape[1]).AutoAttack(
            guarded, eps=eps, norm=norm.capitalize(), seed=seed, device=device, version="standard"
        )
        adversarial = reference.run_standard_evaluation(x, y, batch_size=128)[0].detach().to(x)
    check_within_budget(adversarial, x, norm, eps, "AutoAttack")
    return adversarial

"""Other people's attacks, each as its authors run it. None is told the audit's result."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gccs_adapters.attacks.base import perturb
from gccs_adapters.attacks.library import JSMA, AutoAttack
from gccs_adapters.checks import Threat
from gccs_adapters.gradients import gradient_failure
from gccs_adapters.guard import Guarded

Peer = Callable[[nn.Module, Tensor, Tensor, Threat], Tensor]

REFERENCE = "AutoAttack"
_STEPS = 1000  # The papers on FMN and sigma-zero take as many.


def _jsma(toolkit: str, model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Run JSMA towards the runner-up class, which is the attacker's best guess."""
    with torch.no_grad():
        target = model(x).scatter(1, y[:, None], -torch.inf).argmax(dim=1)
    return perturb(JSMA(toolkit=toolkit), model, x, y, threat, target=target)


def _adv_lib(
    name: str, model: nn.Module, x: Tensor, y: Tensor, _threat: Threat, **options: Any
) -> Tensor:
    return getattr(importlib.import_module("adv_lib.attacks"), name)(model, x, y, **options)


def _foolbox_fmn(model: nn.Module, x: Tensor, y: Tensor, threat: Threat, **options: Any) -> Tensor:
    foolbox = importlib.import_module("foolbox")
    attack = getattr(foolbox.attacks, f"{threat.norm.symbol}FMNAttack")(**options)
    return attack(foolbox.PyTorchModel(model, (0, 1), x.device), x, y, epsilons=None)[0]


class _ZeroGradient(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x) + 0 * x.sum()


def _autoattack(model: nn.Module, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    """Run AutoAttack. A model with no gradient gets one of zero, so that Square still runs."""
    if gradient_failure(Guarded(model), x[:2]):
        model = _ZeroGradient(model)
    return perturb(AutoAttack(), model, x, y, threat)


def _stock_autoattack(
    model: nn.Module, x: Tensor, y: Tensor, threat: Threat, version: str, batch_size: int
) -> Tensor:
    """Run AutoAttack at torch's own settings, which allow TF32 in a GPU's convolutions."""
    # Like the audit, it is spared the weights' gradients.
    model.requires_grad_(requires_grad=False)
    norm = threat.norm.name.capitalize()
    reference = importlib.import_module("pyautoattack").AutoAttack(
        model.eval(), eps=threat.eps, norm=norm, seed=0, device=x.device, version=version
    )
    return reference.run_standard_evaluation(x, y, batch_size=batch_size)[0]


AUTOATTACK_IN_ONE_BATCH = partial(_stock_autoattack, version="standard", batch_size=10**6)
# This is the version that its authors ask for on a random model.
PEERS_OF_RANDOM: dict[str, Peer] = {
    f"{REFERENCE} rand": partial(_stock_autoattack, version="rand", batch_size=128)
}
_AUTOATTACK: dict[str, Peer] = {REFERENCE: _autoattack}
PEERS: dict[str, dict[str, Peer]] = {
    "linf": _AUTOATTACK,
    "l2": _AUTOATTACK,
    "l1": {
        **_AUTOATTACK,
        "adv-lib PDPGD": partial(_adv_lib, "pdpgd", norm=1),
        "Foolbox FMN": partial(_foolbox_fmn, steps=_STEPS),
    },
    "l0": {
        "adv-lib sigma-zero": partial(_adv_lib, "sigma_zero", num_steps=_STEPS),
        "Foolbox FMN": _foolbox_fmn,  # At 1,000 steps it fails on small images.
        "ART JSMA": partial(_jsma, "art"),
        "torchattacks JSMA": partial(_jsma, "torchattacks"),
    },
}

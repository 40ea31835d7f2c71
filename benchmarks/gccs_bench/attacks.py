"""The attacks that a table can have as columns."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gccs_adapters.attacks import JSMA, PGD, TGSM, Attack, Threat
from gccs_adapters.guard import Guarded
from gccs_plugin.common.registry import Registry, option_types

ATTACKS: Registry[Attack] = Registry("attack", "title")
DEFAULT_ATTACKS = tuple(ATTACKS.add(kind).name for kind in (PGD, TGSM, JSMA))


@ATTACKS.add
@dataclass(frozen=True)
class AutoAttack(Attack):
    """The reference, from the optional pyautoattack package."""

    name, title = "autoattack", "AutoAttack"
    norms = ("linf", "l2")
    has_curve = False  # It would take longer than the rest of the table.
    _LEAST_CLASSES = 10

    def check(self, num_classes: int) -> None:
        if num_classes < self._LEAST_CLASSES:
            raise ValueError(
                f"Standard AutoAttack aims at 9 rival classes, so it needs {self._LEAST_CLASSES} "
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
        return reference.run_standard_evaluation(x, y, batch_size=128)[0]

    def batches(self, labels: Tensor, size: int) -> list[Tensor]:
        return [torch.arange(len(labels))]  # It makes its own, of the images that still stand.

    def settings(self, threat: Threat) -> dict[str, Any]:
        return {"version": "standard"}

    def describe(self, threat: Threat) -> str:
        return "the standard version, from pyautoattack"

    def packages(self) -> tuple[str, ...]:
        return ("pyautoattack",)


def build_attack(name: str, flags: Mapping[str, Any]) -> Attack:
    """`flags` are the command's, and each attack takes those that are its own."""
    kind = ATTACKS[name]
    return kind(**{key: flags[key] for key in kind.flags if flags[key] is not None})


def recorded_attack(name: str, settings: Mapping[str, Any]) -> Attack:
    """For its title and description: the toolkit need not be installed."""
    kind = ATTACKS[name]
    return kind(**{key: settings[key] for key in option_types(kind) if key in settings})

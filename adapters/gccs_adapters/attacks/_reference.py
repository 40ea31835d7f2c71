"""Standard AutoAttack."""

import importlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gccs_plugin.torch_guards.memory import BatchSize

from ..guard import Guarded
from ._base import Attack
from ._threat import Threat


@dataclass(frozen=True)
class AutoAttack(Attack):
    """Runs standard AutoAttack (Croce and Hein, 2020) from the optional pyautoattack package."""

    name, title = "autoattack", "AutoAttack"
    norms = ("linf", "l2", "l1")
    has_curve = False  # It would take longer than the rest of the table.
    makes_own_batches = True  # It fills them with the images that are still classified correctly.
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

"""The attacks that a table can have as columns."""

import copy
import importlib
import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gccs_adapters.attacks import BY_TOOLKIT, JSMA, PGD, TGSM, Attack, Threat, failures_named
from gccs_adapters.guard import Guarded
from gccs_plugin.arguments.checks import suggest
from gccs_plugin.arguments.registry import Registry, option_types

from .configured import checked_options
from .user_code import import_object, source_digest

ATTACKS: Registry[Attack] = Registry("attack", "title")
DEFAULT_ATTACKS = tuple(ATTACKS.add(kind).name for kind in (PGD, TGSM, JSMA))


@ATTACKS.add
@dataclass(frozen=True)
class AutoAttack(Attack):
    """The reference, from the optional pyautoattack package."""

    name, title = "autoattack", "AutoAttack"
    norms = ("linf", "l2", "l1")
    has_curve = False  # It would take longer than the rest of the table.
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
        return reference.run_standard_evaluation(x, y, batch_size=128)[0]

    def batches(self, labels: Tensor, size: int) -> list[Tensor]:
        return [torch.arange(len(labels))]  # It makes its own, of the images that still stand.

    def settings(self, threat: Threat) -> dict[str, Any]:
        return {"version": "standard"}

    def describe(self, threat: Threat) -> str:
        return "the standard version, from pyautoattack"

    def packages(self) -> tuple[str, ...]:
        return ("pyautoattack",)


class OwnAttack(Attack):
    """A user's `module:function` from (model, x, y, eps) to images. Options are its keywords."""

    def __init__(self, reference: str, options: Mapping[str, Any]) -> None:
        self.name = self.title = reference
        self.function, self.options = import_object(reference), dict(options)
        try:
            inspect.signature(self.function).bind("model", "x", "y", "eps", **options)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{reference} must be a function from (model, x, y, eps) to images, with a "
                f"keyword for each option ({error})."
            ) from error

    def run(self, model: Guarded, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        scratch = copy.deepcopy(model.model)  # It may train or change what it is given.
        with failures_named(self.name):
            return self.function(scratch, x, y, threat.eps, **self.options)

    def settings(self, threat: Threat) -> dict[str, Any]:
        return self.options | {"source": source_digest(self.name)}


def build_attack(
    name: str, options: Mapping[str, Any], flags: Mapping[str, Any], typed: Collection[str] = ()
) -> Attack:
    """A built-in attack also takes its `flags`. Those that were `typed` beat its `options`."""
    toolkit, _, class_name = name.partition("/")
    if toolkit in BY_TOOLKIT:
        return BY_TOOLKIT[toolkit](class_name, options)
    if ":" in name:
        return OwnAttack(name, options)
    if name not in ATTACKS:
        raise ValueError(
            f"Unknown attack {name!r}. {suggest(name, list(ATTACKS))} Or name a class, as in "
            "torchattacks/APGD and art/SquareAttack, or your own module:function."
        )
    kind = ATTACKS[name]
    chosen = checked_options(name, options, option_types(kind))
    for key in kind.flags:
        if flags.get(key) is not None and (key not in chosen or key in typed):
            chosen[key] = flags[key]
    return kind(**chosen)


def recorded_attack(name: str, settings: Mapping[str, Any]) -> Attack:
    """For its title and description: the toolkit need not be installed."""
    kind = ATTACKS[name]
    return kind(**{key: settings[key] for key in option_types(kind) if key in settings})

"""The attacks that a table can have as columns."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gccs_adapters.attacks.base import Attack, failures_named
from gccs_adapters.attacks.by_name import BY_TOOLKIT
from gccs_adapters.attacks.library import JSMA, PGD, TGSM, AutoAttack
from gccs_adapters.checks import Threat
from gccs_adapters.guard import Guarded
from gccs_adapters.options import checked_options, option_types
from gccs_plugin._support.checks import Registry, suggest

from ..options.commands import Experiment
from ..options.user_code import import_object
from ..storage.records import public_argument

ATTACKS: Registry[Attack] = Registry("attack", "title")
DEFAULT_ATTACKS = tuple(ATTACKS.add(kind).name for kind in (PGD, TGSM, JSMA))
ATTACKS.add(AutoAttack)


class OwnAttack(Attack):
    """Runs a user's `module:function` from (model, x, y, eps) to adversarial images.

    Its options are passed as keyword arguments.
    """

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
        scratch = copy.deepcopy(model.model)  # The user's function may train or change the model.
        with failures_named(self.name):
            return self.function(scratch, x, y, threat.eps, **self.options)

    def settings(self, threat: Threat) -> dict[str, Any]:
        return {key: public_argument(value) for key, value in self.options.items()}


def build_attack(name: str, experiment: Experiment) -> Attack:
    """Build an attack from its name and its options in a config file.

    A built-in attack also takes some flags. One that was typed beside the file overrides it.
    """
    options, flags = experiment.options.get(name, {}), vars(experiment)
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
        if flags.get(key) is not None and (key not in chosen or key in experiment.overriding):
            chosen[key] = flags[key]
    return kind(**chosen)


def recorded_attack(name: str, settings: Mapping[str, Any]) -> Attack:
    """Rebuild a stored attack for its title and description, which needs no toolkit."""
    kind = ATTACKS[name]
    return kind(**{key: settings[key] for key in option_types(kind) if key in settings})

"""What each stage of a table depends on, besides its row and seed."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ..defenses import Defense
from ..experiment import Measuring, Training, TuningPlan, flag_name
from ._records import DataRecord, Protocol, Results

CODE_KEYS = ("the network's code", "the network's first weights")
_ROUNDING = 1e-4  # A loss's value may differ by this share between machines.


def training_key(protocol: Protocol) -> dict[str, Any]:
    """Return all that the training of every row depends on, under the flags' names."""
    training = Training.of(protocol.settings).but(eps=protocol.settings.eps[:1])
    key = {"dataset": protocol.dataset, "data": protocol.data, **_by_flag(vars(training))}
    digests = zip(CODE_KEYS, (protocol.model_source, protocol.start_weights), strict=True)
    return key | {name: value for name, value in digests if value}


def tuning_key(protocol: Protocol) -> dict[str, Any]:
    """Return all that the search for hyperparameters depends on, besides training."""
    return _by_flag(vars(TuningPlan.of(protocol.settings)))


def attack_key(protocol: Protocol) -> dict[str, Any]:
    """Return all that the figures of a trained model depend on."""
    key = _by_flag(attack_settings(protocol)) | {"attacks": tuple(protocol.stock)}
    return key | {f"the attack {name}": settings for name, settings in protocol.stock.items()}


def attack_settings(protocol: Protocol) -> dict[str, Any]:
    return vars(Measuring.of(protocol.settings)) | {"eps": protocol.settings.eps}


def _by_flag(options: Mapping[str, Any]) -> dict[str, Any]:
    return {flag_name(name): value for name, value in options.items()}


def changes_in(
    key: Callable[[Protocol], dict[str, Any]], old: Protocol, new: Protocol
) -> dict[str, str]:
    """Return each part of a stage's key that differs, with a clause that describes the change."""
    before, now, changes = key(old), key(new), {}
    for name in (name for name in now if before.get(name, now[name]) != now[name]):
        if isinstance(now[name], dict | DataRecord) or name in CODE_KEYS:
            changes[name] = f"{name} has changed"
        else:
            changes[name] = f"{name} was {_shown(before[name])} and is now {_shown(now[name])}"
    return changes


def _shown(value: object) -> str:
    return (",".join(map(str, value)) or "none") if isinstance(value, tuple) else str(value)


def same_loss(row: Defense, results: Results) -> bool:
    """Tell whether the row's loss still has its stored value on the fixed batch."""
    stored, value = results.loss_values.get(row.name), row.loss_value
    return stored is None or value is None or math.isclose(stored, value, rel_tol=_ROUNDING)

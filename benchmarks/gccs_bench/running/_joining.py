"""Which folder a table goes to, and whether it may join the runs that are there."""

import glob
import math
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..data import Dataset, with_leaky_splits
from ..defenses import Defense
from ..experiment import Experiment, TuningPlan, flag_name
from ..public_paths import public_command
from ..results import RESULTS_FILE, DataRecord, Protocol, Results, digest, read_results
from ..user_code import is_unchanged
from ._table import Table

ADVICE = "Change --out, or pass --overwrite to replace it."
_DEFAULT_PARENT = Path("runs")
_ROUNDING = 1e-4  # Of a loss's value, between machines.


def placed(table: Table) -> tuple[Table, Path]:
    """The table's folder, and the table with the defaults that this folder began with."""
    experiment = table.experiment
    if experiment.out:
        stored = None if experiment.overwrite else _stored(experiment.out)
        return (table if stored is None else _as_begun(table, stored)), experiment.out

    protocol = table.protocol()
    stem = Path(protocol.dataset).stem
    own = _DEFAULT_PARENT / f"{stem}-{digest(protocol)[:6]}"
    if own.exists() or experiment.overwrite:
        return table, own
    is_meant = experiment.retune or experiment.reaudit
    # A folder's name changes with the options that a release has, so go by what it holds.
    for path in sorted(_DEFAULT_PARENT.glob(glob.escape(stem) + "-" + "[0-9a-f]" * 6)):
        if (stored := _stored(path)) is not None:
            adapted = _as_begun(table, stored)
            if not _differences(stored, adapted.protocol(), experiment) and (
                stored.earlier_tuning is None or is_meant or _adds_seeds(table, stored)
            ):
                return adapted, path
    return table, own


def joined(table: Table, fresh: Results, stored: Results, path: Path) -> Results:
    """What is stored, with what this run knows before it measures anything."""
    changes = _differences(stored, fresh.protocol, table.experiment)
    changes += [
        f"the options of {row} were {stored.row_options[row]} and are now {options}"
        for row, options in fresh.row_options.items()
        if stored.row_options.get(row, options) != options
    ]
    if changes:
        raise ValueError(f"{path} holds another run: {'; '.join(changes[:4])}. {ADVICE}")
    return replace(
        stored,
        protocol=fresh.protocol,
        commands=list(dict.fromkeys([*map(public_command, stored.commands), *fresh.commands])),
        columns=fresh.columns,
        labels=fresh.labels,
        data_warnings=fresh.data_warnings,
        gain_over=fresh.gain_over,
        row_options=stored.row_options | fresh.row_options,
        loss_values=fresh.loss_values | _measured_losses(stored),
    )


def same_loss(row: Defense, results: Results) -> bool:
    stored, value = results.loss_values.get(row.name), row.loss_value
    return stored is None or value is None or math.isclose(stored, value, rel_tol=_ROUNDING)


def _measured_losses(results: Results) -> dict[str, float]:
    """A row that has no result yet may still change."""
    measured = {*results.tuning, *(run.row for run in results.runs)}
    return {row: value for row, value in results.loss_values.items() if row in measured}


def _stored(folder: Path) -> Results | None:
    with suppress(OSError, ValueError):
        return read_results(folder / RESULTS_FILE)
    return None


def _adds_seeds(table: Table, stored: Results) -> bool:
    rows = {*stored.tuning, *(run.row for run in stored.runs)}
    has_rows = all(row.name in rows for row in table.defenses)
    return has_rows and "seeds" in table.experiment.model_fields_set


def _as_begun(table: Table, stored: Results) -> Table:
    data = _data_as_begun(table.trainer.data, stored.protocol.data)
    setup, given = table.trainer.setup, table.experiment.model_fields_set
    if setup.pretrained and "normalization" not in given:
        setup = setup.but(normalization=stored.protocol.settings.normalization)
    setup = setup.but(**{k: v for k, v in stored.earlier_defaults.items() if k not in given})
    table = table.with_trainer(replace(table.trainer, data=data, setup=setup))
    if stored.earlier_tuning and not table.experiment.retune:
        unspecified = {"tune", "trial_repeats"} - table.experiment.model_fields_set
        kept = {name: getattr(stored.protocol.settings, name) for name in unspecified}
        table = table.with_settings(table.plan.settings.but(**kept))
    return table


def _data_as_begun(data: Dataset, stored: DataRecord) -> Dataset:
    """With the split and the order of classes that the folder's runs had, if they had others."""
    if sorted(stored.class_names) != sorted(data.class_names) or data.validation:
        return data
    for one in filter(None, (data, with_leaky_splits(data))):
        if (ordered := one.in_class_order(stored.class_names)).fingerprint == stored.fingerprint:
            return ordered
    return data


def _differences(stored: Results, protocol: Protocol, experiment: Experiment) -> list[str]:
    old, new = _flat_protocol(stored.protocol), _flat_protocol(protocol)
    keys = dict.fromkeys([*old, *new])
    is_tuned = stored.tuning or stored.earlier_tuning
    if not is_tuned or (
        experiment.retune and stored.earlier_tuning
    ):  # No stored figure depends on these.
        for name in TuningPlan.model_fields.keys() - {"tuning"}:
            del keys[flag_name(name)]
    if experiment.reaudit:
        del keys["effort"]
    changes = []
    for key in keys:
        if key.endswith("source"):
            if not is_unchanged(old.get(key), new.get(key)):
                changes.append(f"the code behind {key.removesuffix('.source')} has changed")
        elif old.get(key) != new.get(key):
            changes.append(f"{key} was {_shown(old.get(key))} and is now {_shown(new.get(key))}")
    return changes


def _flat_protocol(protocol: Protocol) -> dict[str, Any]:
    settings = {flag_name(name): value for name, value in protocol.settings}
    rest = {"dataset": protocol.dataset, "data": asdict(protocol.data), **protocol.stock}
    return settings | _flat(rest) | {"model.source": protocol.model_source}


def _flat(nested: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        inner = _flat(value) if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{name}".rstrip("."): item for name, item in inner.items()}
    return flat


def _shown(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)

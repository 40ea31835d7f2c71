"""What keeps tables from being compared, besides their data, network and threat."""

from collections.abc import Callable, Iterator, Mapping
from itertools import combinations
from typing import Any

from ...experiment import Measuring, Training, flag_name
from .._records import Results
from ._summary import RowSummary

Rows = Mapping[str, RowSummary]  # These are one table's rows, by their keys across tables.

# The headings and the caption show these, or they are chosen for each data set.
_EXPECTED = {"model", "eps", "norm", "budget", "step_size"}
_SIZES = {"test_images", "attack_images", "jsma_images", "curve_images", "curve_eps"}
_TUNED = {"weight_decay", "learning_rate", "grid"}


def differences(by_folder: Mapping[str, Rows]) -> dict[str, str]:
    """Return each thing that differs between the tables, with the details."""
    tables = {folder: next(iter(rows.values())).results for folder, rows in by_folder.items()}
    aspects: dict[str, Callable[[Results], object]] = {
        "the audit's version": lambda table: min(run.audit_version for run in table.runs),
        "tuning": _tuning,
    }
    found = {
        what: [f"{value(table)} in {folder}" for folder, table in tables.items()]
        for what, value in aspects.items()
        if len(set(map(value, tables.values()))) > 1
    }
    for a, b in combinations(tables, 2):
        for what, names in _between(tables[a], tables[b], by_folder[a], by_folder[b]):
            if names:
                found.setdefault(what, []).append(f"{', '.join(names)} between {a} and {b}")
    for key in dict.fromkeys(key for rows in by_folder.values() for key in rows):
        written = {folder: rows[key].name for folder, rows in by_folder.items() if key in rows}
        if len(set(written.values())) > 1:
            # The caption shows only this text, so it has the values.
            what = f"the setting of {key} ({' / '.join(written.values())})"
            found[what] = [f"{name} in {folder}" for folder, name in written.items()]
    return {what: "; ".join(details) for what, details in found.items()}


def _between(
    first: Results, second: Results, rows: Rows, others: Rows
) -> Iterator[tuple[str, list[str]]]:
    ours, theirs = first.protocol, second.protocol
    if ours.dataset == theirs.dataset:  # On other data, other schedules are to be expected.
        if ours.data.fingerprint != theirs.data.fingerprint:
            yield "the images", [ours.dataset]
        yield "training", _changed_flags(Training, first, second)
    attacks = _changed_flags(Measuring, first, second) + [
        f"{name}'s {key}"
        for name, settings in ours.stock.items()
        for key in _changed(settings, theirs.stock.get(name, settings), ignored=_EXPECTED)
    ]
    yield "the attacks' settings", attacks
    shared = [key for key in rows if key in others]
    # On other data, other hyperparameters are to be expected too.
    ignored = {"title"} if ours.dataset == theirs.dataset else {"title", *_TUNED}
    changed = [key for key in shared if not _are_alike(rows[key], others[key], ignored)]
    yield "the code or options of a row", changed


def _are_alike(row: RowSummary, other: RowSummary, ignored: set[str]) -> bool:
    options = _changed(row.own_options, other.own_options, ignored)
    return not options and row.runs[0].source == other.runs[0].source


def _changed_flags(
    section: type[Training | Measuring], first: Results, second: Results
) -> list[str]:
    ours, theirs = (dict(section.of(table.protocol.settings)) for table in (first, second))
    return list(map(flag_name, _changed(ours, theirs, ignored=_EXPECTED | _SIZES)))


def _changed(ours: dict[str, Any], theirs: dict[str, Any], ignored: set[str]) -> list[str]:
    return [key for key in ours | theirs if key not in ignored and ours.get(key) != theirs.get(key)]


def _tuning(results: Results) -> str:
    if results.earlier_tuning:
        return "an earlier release's"
    if not results.tuning:
        return "none"
    return "for clean accuracy" if results.protocol.settings.tune_for_clean else "for robustness"

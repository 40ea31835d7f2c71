"""The table as plain records, for programs and for table.csv."""

from typing import Any

from ...measures import Interval
from ...rendering import csv_file, csv_text
from .._records import CLEAN, WORST_CASE, Results
from ._summary import Measure, RowSummary, measures_of, rows_of


class _Accuracy(float):
    """A fraction, which the CSV gives in percent."""


def table_records(results: Results) -> list[dict[str, Any]]:
    return [_record(row) for view in results.by_eps() for row in rows_of(view)]


def csv_table(records: list[dict[str, Any]]) -> bytes:
    header = list(dict.fromkeys(key for record in records for key in record))
    rows: list[list[Any]] = [header, *([record.get(key) for key in header] for record in records)]
    return csv_file(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, _Accuracy):
        return f"{100 * value:.2f}"
    return csv_text(value) if isinstance(value, str) else value


def _record(row: RowSummary) -> dict[str, Any]:
    """Return a row's record. New columns go at the end, for programs that read by position."""
    first, measures = row.runs[0], measures_of(row.results)
    record = {
        "row": row.name,
        "setting": first.setting,
        "epochs": first.epochs,
        "seeds": len(row.seeds),
        "collapsed": row.collapsed,
        "warnings": "; ".join(warning.kind for warning in row.warnings),
    }
    for measure in measures:
        if not (measure.balanced or measure.beside_attack):
            record |= _with_interval(measure.key, row.accuracy(measure))
    for column in (CLEAN, WORST_CASE):
        gain = row.against_baseline(Measure(column, column, column))
        record |= _with_interval(
            f"{column}_gain", (gain.difference, gain.interval) if gain else None
        )
    for measure in measures:
        if measure.balanced:
            record |= _with_interval(measure.key, row.accuracy(measure))
    threat = row.results.protocol.threat
    record |= {
        "norm": threat.norm.name,
        "eps": threat.eps,
        "weight_decay": first.weight_decay,
        "learning_rate": first.learning_rate,
        "protocol_version": min(run.protocol_version for run in row.runs),
        "audit_version": min(run.audit_version for run in row.runs),
    }
    for measure in measures:
        if measure.beside_attack:
            record |= _with_interval(measure.key, row.accuracy(measure))
    return record


def _with_interval(key: str, figure: tuple[float, Interval] | None) -> dict[str, Any]:
    names = key, f"{key}_low", f"{key}_high"
    if figure is None:
        return dict.fromkeys(names)
    return dict(zip(names, map(_Accuracy, (figure[0], *figure[1])), strict=True))

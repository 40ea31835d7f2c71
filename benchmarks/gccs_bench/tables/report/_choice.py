"""`--rows` and `--columns`, checked against the tables that they choose from."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from .._records import Results
from ._columns import GAIN, column_keys


def row_keys(results: Results) -> dict[str, str]:
    """Return the name by which each row is matched across tables.

    It lacks the setting, so that `pgd-at=1` is `pgd-at`, unless the table has several such rows.
    """
    given = {run.row for run in results.runs if run.is_given}
    names = dict.fromkeys([run.row for run in results.runs] or results.tuning)
    bare = {name: name if name in given else re.sub(r"=[^+:]*", "", name) for name in names}
    return {name: key if [*bare.values()].count(key) == 1 else name for name, key in bare.items()}


def with_rows(tables: Sequence[Results], rows: Sequence[str]) -> list[Results]:
    """Return the tables with only these rows, in this order."""
    if not rows:
        return list(tables)
    keys = list(map(row_keys, tables))
    for row in rows:
        if not any(row in (*known, *known.values()) for known in keys):
            raise _unknown("--rows", row, [name for known in keys for name in known])
    chosen = []
    for results, known in zip(tables, keys, strict=True):
        names = dict.fromkeys(name for row in rows for name in known if row in (name, known[name]))
        runs = [run for name in names for run in results.runs if run.row == name]
        tuning = {name: results.tuning[name] for name in names if name in results.tuning}
        chosen.append(replace(results, runs=runs, tuning=tuning))
    return chosen


def chosen_columns(tables: Sequence[Results], columns: Sequence[str]) -> list[str]:
    """Return the keys of these columns. A name may have hyphens where its key has underscores."""
    if not columns:
        return []
    known = {key.replace("_", "-"): key for results in tables for key in column_keys(results)}
    if not known:
        raise ValueError("--columns needs figures on test images, and this table is only tuned.")
    if GAIN in columns and GAIN not in known:
        raise ValueError(
            f"--columns gain needs the row {tables[0].gain_over}, and another beside it."
        )
    for column in columns:
        if column.replace("_", "-") not in known:
            raise _unknown("--columns", column, known)
    return list(dict.fromkeys(known[column.replace("_", "-")] for column in columns))


def _unknown(flag: str, name: str, known: Collection[str]) -> ValueError:
    return ValueError(
        f"{flag}: there are no figures for {name!r}. Choose from {', '.join(dict.fromkeys(known))}."
    )

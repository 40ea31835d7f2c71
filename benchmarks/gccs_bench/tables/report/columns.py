"""The columns of a table, and the choice among them."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from ...measures import Interval
from ...rendering.tables import BLANK, Cell, TextColumn, TextTable, csv_file, csv_text
from ...storage.output import OutputFolder
from ..records import CLEAN, WORST_CASE, Results
from .summary import WORST, Measure, RowSummary, measures_of, rows_of

GAIN, PUBLISHED = "gain", "published"


def slug(text: str) -> str:
    """Return a text in a form that can name a file or a LaTeX label."""
    return re.sub(r"[\W_]+", "-", text).strip("-").lower()


def main_keys(results: Results, *, with_gain: bool) -> list[str]:
    """Return the keys of the columns that a table shows unless others are chosen."""
    shared = [column.name for column in results.columns if not column.has_own_budget]
    apart = [column.name for column in results.columns if column.has_own_budget]
    return [PUBLISHED, CLEAN, *shared, WORST_CASE, *([GAIN] if with_gain else []), *apart]


def main_table(results: Results, keys: Sequence[str]) -> TextTable:
    names = TextColumn("Defense", [Cell(row.label) for row in rows_of(results)])
    return TextTable(title(results), [names, *columns_of(results, keys)], stressed=WORST.title)


def columns_of(results: Results, keys: Sequence[str]) -> list[TextColumn]:
    """Return these columns. An attack with its own budget brings the worst case at that budget."""
    known = _all_columns(results)
    beside = {column.name: column.worst_case for column in results.columns if column.has_own_budget}
    attached = [beside[key] for key in keys if key in beside]
    shown = (key for own in keys if own not in attached for key in (own, beside.get(own)))
    return [replace(known[key], is_attached=key in attached) for key in shown if key in known]


def _all_columns(results: Results) -> dict[str, TextColumn]:
    """Return each column that the table has figures for, by its key."""
    rows = rows_of(results)
    gains = (row.against_baseline(WORST) for row in rows)
    gain_cells = [Cell(f"{100 * gain.difference:+.1f}" if gain else BLANK) for gain in gains]
    columns = {
        PUBLISHED: TextColumn("Published", [Cell(published_text(row)) for row in rows]),
        **{measure.key: _accuracy_column(rows, measure) for measure in measures_of(results)},
        GAIN: TextColumn(f"Gain ({gain_scope(results)})", gain_cells),
    }
    return {key: column for key, column in columns.items() if not column.is_blank}


def _accuracy_column(rows: Sequence[RowSummary], measure: Measure) -> TextColumn:
    """Return a measure's column. Its highest figure is the best, unless all print the same."""
    figures = {accuracy_cell(row, measure).text for row in rows if row.mean(measure) is not None}
    best = max(figures, key=float) if len(figures) > 1 else None
    return TextColumn(measure.title, [accuracy_cell(row, measure) for row in rows], best)


def subjects(*tables: Results) -> list[list[str]]:
    """Return the tables' data sets, networks and threat models, as three lists."""
    return [
        [results.protocol.dataset for results in tables],
        [_network(results) for results in tables],
        [str(results.protocol.threat) for results in tables],
    ]


def title(*tables: Results) -> str:
    """Return the title of one table or of several, which names what they have in common."""
    data, model, threat = (texts[0] if len(set(texts)) == 1 else "" for texts in subjects(*tables))
    subject = ", ".join(filter(None, (data, model)))
    text = f"{subject}: accuracy in %" if subject else "Accuracy in %"
    return f"{text} at {threat}" if threat else text


def _network(results: Results) -> str:
    settings = results.protocol.settings
    if results.runs and all(row.is_given for row in rows_of(results)):
        return "models as given"
    return f"{settings.model}, untuned" if settings.tuning == "never" else settings.model


def gain_scope(results: Results) -> str:
    """Say how many seeds the gains rest on, for their column's heading."""
    return seeds_text([row.paired_seeds for row in rows_of(results) if row.paired_seeds] or [1])


def seeds_text(counts: Sequence[int]) -> str:
    if min(counts) < max(counts):
        return f"{min(counts)} to {max(counts)} seeds"
    return "one seed" if counts[0] == 1 else f"{counts[0]} seeds"


def published_text(row: RowSummary) -> str:
    return BLANK if row.published is None else f"{row.published:.2f}"


def accuracy_cell(row: RowSummary, measure: Measure) -> Cell:
    if (table := row.weighted_outcomes(measure)) is not None:
        spread = f"{100 * table.mean(axis=1).std(ddof=1):.1f}" if len(table) > 1 else ""
        return Cell(f"{100 * table.mean():.1f}", spread)
    if row.collapsed:
        return Cell("COLLAPSED" if measure == WORST else BLANK)
    # The first releases had no such audit. A blank column would be dropped, hiding that fact.
    return Cell("not run" if measure.beside_attack else BLANK)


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
    known = {key.replace("_", "-"): key for results in tables for key in _all_columns(results)}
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


class _Accuracy(float):
    """A fraction, which the CSV gives in percent."""


def table_records(results: Results) -> list[dict[str, Any]]:
    return [_record(row) for view in results.by_eps() for row in rows_of(view)]


def csv_table(records: list[dict[str, Any]]) -> bytes:
    header = list(dict.fromkeys(key for record in records for key in record))
    rows: list[list[Any]] = [header, *([record.get(key) for key in header] for record in records)]
    return csv_file(map(_csv_cell, row) for row in rows)


def _csv_cell(value: object) -> object:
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


SLIDES_FIGURE = "tgsm-and-worst-case"
REPORT_FILES = (
    *("table.md", "table.tex", "table.csv", "report.html"),
    *(f"{name}.pdf" for name in ("curves", "outputs", "trials", SLIDES_FIGURE)),
)


def curve_figure(name: str) -> str:
    return f"curve-{slug(name)}"


def curve_files(results: Results) -> list[str]:
    """Return the names of the curves' files, which depend on the table's attacks."""
    names = (WORST_CASE, *(column.name for column in results.columns))
    return [f"{curve_figure(name)}.pdf" for name in names if results.protocol.settings.curve_images]


def own_report_files(output: OutputFolder) -> list[str]:
    """Return the files of an earlier report, which would contradict a new one if they stayed."""
    curves = sorted(path.name for path in output.path.glob("curve-*.pdf"))
    # Earlier releases also drew trade-off.pdf.
    return [name for name in (*REPORT_FILES, "trade-off.pdf", *curves) if output.is_own(name)]

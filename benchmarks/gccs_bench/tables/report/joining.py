"""Drawing stored tables again, alone or side by side, for `gccs report`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import Any

from ...options.commands import ReportCommand
from ...options.parsing import flag_name
from ...options.sections import Measuring, Training
from ...rendering.progress import note
from ...rendering.tables import BLANK, Cell, TextColumn, TextTable, latex_document, latex_table
from ...storage.output import OutputFolder, output_folder
from ..records import CLEAN, WORST_CASE, Results
from ..results_file import RESULTS_RECORD
from .columns import (
    chosen_columns,
    columns_of,
    csv_table,
    own_report_files,
    row_keys,
    subjects,
    table_records,
    title,
    with_rows,
)
from .files import brief_markdown, label, report_files, terminal_table, terminal_text
from .notes import caption
from .summary import RowSummary, actions, rows_of

Tables = Mapping[str, Results]  # These are the tables that are joined, by their folders' names.

# The headings and the caption show these, or they are chosen for each data set.
_EXPECTED = {"model", "eps", "norm", "budget", "step_size"}
_SIZES = {"test_images", "attack_images", "jsma_images", "curve_images", "curve_eps"}
_TUNED = {"weight_decay", "learning_rate", "grid"}


def _keyed_rows(results: Results) -> dict[str, RowSummary]:
    """Return a table's rows by the keys that match them across tables."""
    keys = row_keys(results)
    return {keys[row.name]: row for row in rows_of(results)}


def _differences(tables: Tables) -> dict[str, str]:
    """Return each thing that differs between the tables, with the details."""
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
        for what, names in _between(tables[a], tables[b]):
            if names:
                found.setdefault(what, []).append(f"{', '.join(names)} between {a} and {b}")
    by_folder = {folder: _keyed_rows(results) for folder, results in tables.items()}
    for key in dict.fromkeys(key for rows in by_folder.values() for key in rows):
        written = {folder: rows[key].name for folder, rows in by_folder.items() if key in rows}
        if len(set(written.values())) > 1:
            # The caption shows only this text, so it has the values.
            what = f"the setting of {key} ({' / '.join(written.values())})"
            found[what] = [f"{name} in {folder}" for folder, name in written.items()]
    return {what: "; ".join(details) for what, details in found.items()}


def _between(first: Results, second: Results) -> Iterator[tuple[str, list[str]]]:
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
    rows, others = _keyed_rows(first), _keyed_rows(second)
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


def _check_joinable(tables: Tables) -> None:
    for folder, results in tables.items():
        if not results.runs:
            raise ValueError(f"{folder} has no figures on test images for these rows.")
    keys = {folder: _keyed_rows(results).keys() for folder, results in tables.items()}
    for folder, own in keys.items():
        if sum(bool(own & other) for other in keys.values()) == 1:
            raise ValueError(
                f"{folder} shares no row with the other folders, so there is nothing to put "
                f"side by side. Its rows are {', '.join(own)}."
            )


def _headings(tables: Tables) -> dict[str, tuple[str, ...]]:
    """Return what sets each table apart, followed by its folder if that is not enough."""
    varying = [texts for texts in subjects(*tables.values()) if len(set(texts)) > 1]
    parts = [[texts[index] for texts in varying] for index in range(len(tables))]
    return {
        folder: tuple(own if parts.count(own) == 1 else [*own, folder])
        for folder, own in zip(tables, parts, strict=True)
    }


def _side_by_side(tables: Tables, keys: Sequence[str]) -> TextTable:
    """Return one table that has these columns of each, at its first budget."""
    labels: dict[str, str] = {}
    for rows in map(_keyed_rows, tables.values()):
        labels |= {key: row.label for key, row in rows.items() if key not in labels}
    names = [key if [*labels.values()].count(text) > 1 else text for key, text in labels.items()]
    columns = [TextColumn("Defense", list(map(Cell, names)))]
    for folder, above in _headings(tables).items():
        for column in columns_of(tables[folder], keys):
            own = dict(zip(_keyed_rows(tables[folder]), column.cells, strict=True))
            cells = [own.get(key, Cell(BLANK)) for key in labels]
            columns.append(replace(column, cells=cells, above=above))
    return TextTable(title(*tables.values()), columns)


def _join(tables: Tables, keys: Sequence[str], output: OutputFolder | None) -> str:
    """Set the tables side by side, write their files, and return what a terminal shows."""
    _check_joinable(tables)
    table, differences = _side_by_side(tables, keys), _differences(tables)
    warnings = [f"The folders differ in {what}: {how}." for what, how in differences.items()]
    for folder, results in tables.items():
        if not columns_of(results, keys):
            warnings.append(f"{folder} has none of these columns, and is left out.")
        warnings += [f"{folder}: {text}" for text in actions(results)]
    if output is None:
        ending = "--out FOLDER writes it as LaTeX, Markdown and CSV."
        return terminal_text([table], [], warnings, ending)

    notes = caption(list(tables.values()), keys)
    if differences:
        notes += f" The columns differ in {', and in '.join(differences)}."
    name = label(*(results.protocol.dataset for results in tables.values()))
    records = [
        record | {"table": ", ".join(above)}
        for folder, above in _headings(tables).items()
        for record in table_records(tables[folder])
    ]
    files = {
        "table.md": brief_markdown([table], notes, warnings).encode(),
        "table.tex": latex_document(latex_table(table, name, notes)),
        "table.csv": csv_table(records),
    }
    _write(output, files)
    return terminal_text([table], [], warnings, f"The files are in {output.path}")


def redraw(options: ReportCommand) -> str:
    """Write the report, and return what a terminal shows of it."""
    paths = [_record_in(Path(given).expanduser()) for given in options.results]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("The same table is named twice.")
    out = options.out.expanduser() if options.out else None if paths[1:] else paths[0].parent
    with _taken(out, paths, overwrite=options.overwrite) as output, _blaming(paths):
        tables = with_rows(list(map(_read, paths)), options.rows)
        keys = chosen_columns(tables, options.columns)
        if output and not paths[1:]:
            _write(output, report_files(tables[0], keys))
            return terminal_table(tables[0], output.path, keys)
        by_folder = dict(zip(_short_names(paths), tables, strict=True))
        return _join(by_folder, keys or (CLEAN, WORST_CASE), output)


def _record_in(given: Path) -> Path:
    path = given / RESULTS_RECORD.file if given.is_dir() else given
    if not path.is_file():
        raise FileNotFoundError(f"There is no table's record at {path}.")
    return path


def _read(path: Path) -> Results:
    results = RESULTS_RECORD.read(path)
    if not results.runs and not results.tuning:
        raise ValueError(f"{path} has no finished run yet.")
    return results


def _taken(
    out: Path | None, paths: Sequence[Path], *, overwrite: bool
) -> AbstractContextManager[OutputFolder | None]:
    if out is None:
        return nullcontext()
    record = out / RESULTS_RECORD.file
    if record.exists() and [record.resolve()] != [path.resolve() for path in paths]:
        raise ValueError(f"{out} holds another table's report. Name another folder with --out.")
    return output_folder(out, "report", [RESULTS_RECORD], overwrite=overwrite)


def _write(output: OutputFolder, files: dict[str, bytes]) -> None:
    if kept := output.replace(files, own_report_files(output)):
        note(f"The files that were replaced are kept in {kept}.")


@contextmanager
def _blaming(paths: Sequence[Path]) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError) as error:
        raise ValueError(f"{' or '.join(map(str, paths))} is damaged ({error!r}).") from error


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Name the folders without the path that they share, since the names may reach a paper."""
    places = [p.parent if p.name == RESULTS_RECORD.file else p for p in map(Path.resolve, paths)]
    shared = os.path.commonpath([place.parent for place in places])
    return [place.relative_to(shared).as_posix() for place in places]

"""The full table and the short one, as plain cells and notes."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...measures import Comparison
from ...rendering import BLANK, TextTable
from .._records import WORST_CASE, Results
from ._columns import accuracy_cell, gain_scope, main_keys, main_table, title
from ._footer import footer, settings_notes
from ._summary import WORST, RowSummary, measures_of, rows_of

_WORST_CASE = "Worst case"


@dataclass(frozen=True)
class FullTable:
    tables: list[TextTable]  # One for each budget.
    marks: list[str]  # About single rows.
    footer: list[str]


def full_table(results: Results) -> FullTable:
    if not results.runs:
        return FullTable([selection_table(results)], [], settings_notes(results))
    numbered: dict[str, int] = {}
    tables = [_at_one_budget(view, numbered) for view in results.by_eps()]
    marks, rows = [f"[{number}] {text}" for text, number in numbered.items()], rows_of(results)
    marks += [f"WARNING {text}" for text in results.data_warnings]
    if ends := [f"{r.label} ({', '.join(r.at_grid_ends)})" for r in rows if r.at_grid_ends]:
        marks.append(
            "* A selected value is the smallest or largest that was tried, so one beyond it may do "
            f"better: {'; '.join(ends)}."
        )
    return FullTable(tables, marks, footer(results, rows))


def short_tables(results: Results, keys: Sequence[str] = ()) -> list[TextTable]:
    """Return the tables that the terminal and the page show first, without intervals."""
    if not results.runs:
        return [selection_table(results)]
    tables = (
        main_table(view, keys or main_keys(view, with_gain=True)) for view in results.by_eps()
    )
    return [table.plain() for table in tables if table.columns]


def selection_table(results: Results) -> TextTable:
    """Return the table of selected trials, which is all there is after --tune-only."""
    protocol, table = results.protocol, []
    for name, tuning in results.tuning.items():
        best = tuning.selected
        values = {"setting": best.setting, "eps ×": best.eps_factor}
        values |= {"learning rate": best.learning_rate, "weight decay": best.weight_decay}
        texts = (f"{label} {value:g}" for label, value in values.items() if value is not None)
        cells = {
            "Defense": f"{name} (collapsed)" if best.collapsed else name,
            "Selected": ", ".join(texts),
            "Trials": str(len(tuning.trials)),
            "Clean": f"{100 * best.clean:.1f}",
        }
        if best.worst_case is not None:
            cells[_WORST_CASE] = f"{100 * best.worst_case:.1f}"
        table.append(cells)
    heading = f"{protocol.dataset}, {protocol.settings.model}: validation accuracy in %"
    if not protocol.settings.tune_for_clean:
        heading += f" at {protocol.threat}"
    return TextTable.of(heading, table, text_columns=2, stressed=_WORST_CASE)


def _at_one_budget(results: Results, numbered: dict[str, int]) -> TextTable:
    table = []
    for row in rows_of(results):
        cells = _cells(row, results)
        texts = [f"collapsed ({row.collapsed})."] if row.collapsed else row.warnings
        marks = [f"{row.label}: {text}" for text in (*texts, *row.caveats, *row.options)]
        for mark in (*marks, *(text[0].upper() + text[1:] for text in row.notes)):
            cells["Defense"] += f" [{numbered.setdefault(mark, len(numbered) + 1)}]"
        table.append(cells)
    return TextTable.of(title(results), table, text_columns=2, stressed=_WORST_CASE)


def _gain_heading(results: Results) -> str:
    scope = gain_scope(results)
    covered = "test images only" if scope == "one seed" else "seeds and test images"
    return f"Gain on {results.gain_over}, {scope} (interval over {covered})"


def _cells(row: RowSummary, results: Results) -> dict[str, str]:
    first = row.runs[0]
    cells = {
        "Defense": row.label,
        "Setting": (first.setting or "as given") + ("*" if row.at_grid_ends else ""),
        "Epochs": BLANK if first.epochs is None else str(first.epochs),
        "Published": BLANK if row.published is None else f"{row.published:.2f}",
    }
    for measure in measures_of(results):
        cells[measure.title] = accuracy_cell(row, measure).text
        if measure == WORST and (accuracy := row.accuracy(measure)):
            low, high = accuracy[1]
            cells[measure.title] += f" ({100 * low:.1f}–{100 * high:.1f})"
        elif measure.outcomes == WORST_CASE and measure.balanced:  # The gain follows it.
            cells[_gain_heading(results)] = _gain(row.against_baseline(WORST))
    return cells


def _gain(comparison: Comparison | None) -> str:
    if comparison is None:
        return BLANK
    low, high = comparison.interval
    return f"{100 * comparison.difference:+.1f} ({100 * low:+.1f}, {100 * high:+.1f})"

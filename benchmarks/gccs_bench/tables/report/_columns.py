"""The main columns, or those that a reader chose. The terminal and a paper show these."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ...rendering import BLANK, Cell, PaperColumn, PaperTable
from .._records import CLEAN, WORST_CASE, Results
from ._summary import WORST, Measure, RowSummary, measures_of, rows_of

GAIN, PUBLISHED = "gain", "published"


def slug(text: str) -> str:
    """Return a text in a form that can name a file or a LaTeX label."""
    return re.sub(r"[\W_]+", "-", text).strip("-").lower()


def column_keys(results: Results) -> list[str]:
    """Return the keys of all the columns that this table has figures for."""
    rows, keys = (
        rows_of(results),
        [PUBLISHED, *(measure.key for measure in measures_of(results)), GAIN],
    )
    return [key for key in keys if any(_cell(row, key).text != BLANK for row in rows)]


def main_keys(results: Results, *, with_gain: bool) -> list[str]:
    shared = [column.name for column in results.columns if not column.has_own_budget]
    apart = [column.name for column in results.columns if column.has_own_budget]
    return [PUBLISHED, CLEAN, *shared, WORST_CASE, *([GAIN] if with_gain else []), *apart]


def main_table(results: Results, keys: Sequence[str]) -> PaperTable:
    rows = rows_of(results)
    return PaperTable(title(results), [row.label for row in rows], columns_of(results, rows, keys))


def columns_of(
    results: Results, rows: Sequence[RowSummary | None], keys: Sequence[str]
) -> list[PaperColumn]:
    """Return these columns. An attack with its own budget brings the worst case at that budget."""
    beside = {column.name: column.worst_case for column in results.columns if column.has_own_budget}
    attached = [beside[key] for key in keys if key in beside]
    headings = {measure.key: measure.title for measure in measures_of(results)}
    headings |= {PUBLISHED: "Published", GAIN: f"Gain ({gain_scope(results)})"}
    columns = []
    for chosen in (key for key in keys if key in headings and key not in attached):
        for key in filter(None, (chosen, beside.get(chosen))):
            cells = [_cell(row, key) if row else Cell(BLANK) for row in rows]
            if any(cell.text != BLANK for cell in cells):
                cells = _with_best(cells, rows, _measure(results, key))
                columns.append(
                    PaperColumn(
                        headings[key],
                        cells,
                        is_attached=key in attached,
                        is_stressed=key == WORST_CASE,
                    )
                )
    return columns


def title(results: Results) -> str:
    protocol = results.protocol
    return f"{protocol.dataset}, {network(results)}: accuracy in % at {protocol.threat}"


def network(results: Results) -> str:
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


def accuracy_cell(row: RowSummary, measure: Measure) -> Cell:
    if (seeds := row.by_seed(measure)) is not None:
        spread = f"{100 * seeds.std(ddof=1):.1f}" if len(seeds) > 1 else ""
        return Cell(f"{_percent(row, measure):.1f}", spread)
    if row.collapsed:
        return Cell("COLLAPSED" if measure == WORST else BLANK)
    # The first releases had no such audit. A blank column would be dropped, hiding that fact.
    return Cell("not run" if measure.beside_attack else BLANK)


def _cell(row: RowSummary, key: str) -> Cell:
    if measure := _measure(row.results, key):
        return accuracy_cell(row, measure)
    if key == PUBLISHED:
        return Cell(BLANK if row.published is None else f"{row.published:.2f}")
    gain = row.against_baseline(WORST)
    return Cell(f"{100 * gain.difference:+.1f}" if gain else BLANK)


def _measure(results: Results, key: str) -> Measure | None:
    return next((measure for measure in measures_of(results) if measure.key == key), None)


def _percent(row: RowSummary, measure: Measure) -> float | None:
    mean = row.mean(measure)
    return None if mean is None else round(100 * mean, 1)


def _with_best(
    cells: list[Cell], rows: Sequence[RowSummary | None], measure: Measure | None
) -> list[Cell]:
    """Mark the cells that print the highest figure, unless all print the same."""
    figures = [_percent(row, measure) if row and measure else None for row in rows]
    measured = [figure for figure in figures if figure is not None]
    if len(set(measured)) < 2:
        return cells
    return [
        replace(cell, is_best=figure == max(measured))
        for cell, figure in zip(cells, figures, strict=True)
    ]

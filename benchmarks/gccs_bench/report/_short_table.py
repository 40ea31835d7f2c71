"""The table without its intervals and settings, which the terminal and the page show first."""

from ..results import CLEAN, Results
from ._layout import BLANK, Block, gain_scope, selection_block, table_title
from ._summary import WORST, Measure, Row, attack_columns, rows_of


def short_blocks(results: Results) -> list[Block]:
    return list(map(_block, results.by_eps())) if results.runs else [selection_block(results)]


def _block(results: Results) -> Block:
    table = [_cells(row) for row in rows_of(results)]
    header = [title for title in table[0] if any(cells[title] != BLANK for cells in table)]
    return Block(table_title(results), header, [[row[key] for key in header] for row in table])


def _cells(row: Row) -> dict[str, str]:
    def percent(measure: Measure) -> str:
        accuracy = row.accuracy(measure)
        return BLANK if accuracy is None else f"{100 * accuracy[0]:.1f}"

    results, gain = row.results, row.against_baseline(WORST)
    cells = {"Defense": row.label}
    cells["Published"] = BLANK if row.published is None else f"{row.published:.2f}"
    cells["Clean"] = percent(Measure(CLEAN, CLEAN, CLEAN))
    for column in attack_columns(results):
        title = f"{column.title} ({column.norm})" if column.has_own_budget else column.title
        cells[title] = percent(Measure(column.name, title, column.name))
    cells["Worst case"] = "COLLAPSED" if row.collapsed else percent(WORST)
    cells[f"Gain ({gain_scope(results)})"] = f"{100 * gain.difference:+.1f}" if gain else BLANK
    return cells

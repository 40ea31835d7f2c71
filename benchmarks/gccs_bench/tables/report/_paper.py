"""The table in LaTeX, for a paper."""

from collections.abc import Sequence

from ...rendering import PREAMBLE, Cell, PaperColumn, PaperTable
from .._records import Results
from ._caption import caption
from ._columns import main_keys, main_table, slug
from ._tables import selection_table


def latex_file(results: Results, keys: Sequence[str] = ()) -> bytes:
    """Return table.tex, which has a table for each budget."""
    name = label(results.protocol.dataset, results.protocol.settings.model)
    if not results.runs:
        return latex_document(_selection(results, name))
    tables, keys = [], keys or main_keys(results, with_gain=False)
    for number, view in enumerate(results.by_eps(), 1):
        table = main_table(view, keys)
        if number == 1:
            tables.append(table.latex(name, caption([results], keys)))
        elif table.columns:
            text = f"The same models and images as at {results.protocol.threat}."
            tables.append(table.latex(f"{name}-{number}", text))
    return latex_document(*tables)


def label(*names: str) -> str:
    return f"tab:{slug('-'.join(names).encode('ascii', 'ignore').decode())}"


def latex_document(*tables: str) -> bytes:
    return "\n".join([PREAMBLE, *tables, ""]).encode()


def _selection(results: Results, name: str) -> str:
    table = selection_table(results)
    (_, *names), *others = zip(table.header, *table.rows, strict=True)
    columns = [PaperColumn(heading, list(map(Cell, cells))) for heading, *cells in others]
    text = "Each trial was selected on these images, so its figures are optimistic."
    return PaperTable(table.title, names, columns).latex(name, text)

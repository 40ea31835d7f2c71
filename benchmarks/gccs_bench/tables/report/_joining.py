"""Several tables as one, with columns for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ...rendering import PaperTable
from .._records import CLEAN, WORST_CASE, Results
from ._caption import caption
from ._choice import row_keys
from ._columns import columns_of, network
from ._csv import csv_table, table_records
from ._differences import differences
from ._files import brief_markdown, terminal_text
from ._paper import label, latex_document
from ._reading import actions
from ._summary import RowSummary, rows_of


@dataclass(frozen=True)
class JoinedTable:
    """Several tables side by side, each at its first budget."""

    by_folder: Mapping[str, Results]
    chosen: Sequence[str]

    def __post_init__(self) -> None:
        for folder, results in self.by_folder.items():
            if not results.runs:
                raise ValueError(f"{folder} has no figures on test images for these rows.")
        for folder, rows in self._rows.items():
            if sum(bool(rows.keys() & other.keys()) for other in self._rows.values()) == 1:
                raise ValueError(
                    f"{folder} shares no row with the other folders, so there is nothing to put "
                    f"side by side. Its rows are {', '.join(rows)}."
                )

    def terminal(self, ending: str) -> str:
        return terminal_text([self._table.plain()], [], self._warnings(), ending)

    def files(self) -> dict[str, bytes]:
        notes = caption(list(self.by_folder.values()), self._keys)
        if found := differences(self._rows):
            notes += f" The columns differ in {', and in '.join(found)}."
        name = label(*(results.protocol.dataset for results in self.by_folder.values()))
        records = [
            record | {"table": ", ".join(self._headings[folder])}
            for folder, results in self.by_folder.items()
            for record in table_records(results)
        ]
        return {
            "table.md": brief_markdown([self._table], notes, self._warnings()).encode(),
            "table.tex": latex_document(self._table.latex(name, notes)),
            "table.csv": csv_table(records),
        }

    @property
    def _keys(self) -> Sequence[str]:
        return self.chosen or (CLEAN, WORST_CASE)

    @cached_property
    def _rows(self) -> dict[str, dict[str, RowSummary]]:
        return {
            folder: {row_keys(results)[row.name]: row for row in rows_of(results)}
            for folder, results in self.by_folder.items()
        }

    @cached_property
    def _subjects(self) -> list[list[str]]:
        """The tables' data sets, networks and threat models, as three lists."""
        tables = self.by_folder.values()
        return [
            [results.protocol.dataset for results in tables],
            [network(results) for results in tables],
            [str(results.protocol.threat) for results in tables],
        ]

    @cached_property
    def _headings(self) -> dict[str, tuple[str, ...]]:
        """Each table's headings: what sets it apart, and its folder if that is not enough."""
        varying = [texts for texts in self._subjects if len(set(texts)) > 1]
        parts = [[texts[index] for texts in varying] for index in range(len(self.by_folder))]
        return {
            folder: tuple(own if parts.count(own) == 1 else [*own, folder])
            for folder, own in zip(self.by_folder, parts, strict=True)
        }

    @cached_property
    def _table(self) -> PaperTable:
        labels: dict[str, str] = {}
        for rows in self._rows.values():
            labels |= {key: row.label for key, row in rows.items() if key not in labels}
        names = [
            key if [*labels.values()].count(text) > 1 else text for key, text in labels.items()
        ]
        columns = []
        for folder, results in self.by_folder.items():
            own = columns_of(results, list(map(self._rows[folder].get, labels)), self._keys)
            columns += [replace(column, above=self._headings[folder]) for column in own]
        data, model, threat = (texts[0] if len(set(texts)) == 1 else "" for texts in self._subjects)
        subject = ", ".join(filter(None, (data, model)))
        title = f"{subject}: accuracy in %" if subject else "Accuracy in %"
        return PaperTable(f"{title} at {threat}" if threat else title, names, columns)

    def _warnings(self) -> list[str]:
        found = [
            f"The folders differ in {what}: {how}." for what, how in differences(self._rows).items()
        ]
        for folder, results in self.by_folder.items():
            own = columns_of(results, rows_of(results), self._keys)
            if not own:
                found.append(f"{folder} has none of these columns, and is left out.")
            found += [f"{folder}: {text}" for text in actions(results)]
        return found

"""The rows of a CSV or JSON Lines file, as spreadsheets and scripts save them."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

MAX_TABLE_BYTES = 256 * 2**20
SUFFIXES = (".csv", ".tsv", ".jsonl")
# These are tried in order, unless a byte order mark names another encoding.
_ENCODINGS = ["utf-8", "windows-1252"]


class TableLine(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class TableColumn(NamedTuple):
    name: str
    cells: Sequence[str]
    values: frozenset[str]

    @classmethod
    def of(cls, name: str, cells: Sequence[str]) -> "TableColumn":
        return cls(name, cells, frozenset(cells))


def read_lines(path: Path) -> str:
    """Return a file's text, which may be in any encoding that Excel saves."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"{path} is past the limit of {MAX_TABLE_BYTES // 2**20} MiB.")
    if not (content := path.read_bytes()):
        return ""
    decoded = UnicodeDammit(content, user_encodings=_ENCODINGS)
    text = decoded.unicode_markup
    # The library goes on to guess other encodings, and a guess could garble the classes' names.
    is_known = decoded.original_encoding in (*_ENCODINGS, "utf-16le", "utf-16be")
    if text is None or "\0" in text or not is_known or decoded.contains_replacement_characters:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it in UTF-8.")
    return text


def read_rows(path: Path) -> list[TableLine]:
    """Return the rows that are not empty. For JSON Lines, the first row has the keys."""
    text = read_lines(path)
    rows = _json_rows(text, path) if path.suffix.lower() == ".jsonl" else _csv_rows(text, path)
    return [row for row in rows if any(row.cells)]


def _csv_rows(text: str, path: Path) -> list[TableLine]:
    first = text.splitlines()[:50]
    delimiter = max("\t;,", key=lambda sign: sum(sign in line for line in first))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        return [TableLine(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise ValueError(f"Line {reader.line_num} of {path} is not CSV ({error}).") from error


def _json_rows(text: str, path: Path) -> list[TableLine]:
    records = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                records[number] = {**json.loads(line)}
            except (ValueError, TypeError, RecursionError) as error:
                raise ValueError(f"Line {number} of {path} is not a JSON object.") from error
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = (
        TableLine(number, [_text(record.get(key)) for key in keys])
        for number, record in records.items()
    )
    return [TableLine(0, keys), *rows]


def _text(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return "" if value is None else str(value).strip()

"""The rows of a CSV or JSON Lines file, as spreadsheets and scripts save them."""

import csv
import io
import json
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

MAX_TABLE_BYTES = 256 * 2**20
SUFFIXES = (".csv", ".tsv", ".jsonl")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # What spreadsheets write.


class TableLine(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def read_lines(path: Path) -> str:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"{path} is past the limit of {MAX_TABLE_BYTES // 2**20} MiB.")
    text = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=1).best()
    if text is None:
        raise ValueError(f"{path} is not text. Save it as CSV, in UTF-8.")
    return str(text)


def read_rows(path: Path) -> list[TableLine]:
    """Without empty ones. For JSON Lines, the first has the keys."""
    text = read_lines(path)
    rows = _json_rows(text, path) if path.suffix.lower() == ".jsonl" else _csv_rows(text, path)
    return [row for row in rows if any(row.cells)]


def _csv_rows(text: str, path: Path) -> list[TableLine]:
    first = text.splitlines()[:50]
    delimiter = max("\t;,", key=lambda one: sum(one in line for line in first))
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
    rows = (TableLine(at, [_text(one.get(key)) for key in keys]) for at, one in records.items())
    return [TableLine(0, keys), *rows]


def _text(value: object) -> str:
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    return "" if value is None else str(value).strip()

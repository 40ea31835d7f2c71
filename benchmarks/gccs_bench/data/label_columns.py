"""Reading a table, and finding its columns of labels and of splits."""

import csv
import io
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from gccs_plugin._support.checks import check_choice

from .dataset import TEST, TRAIN, VALIDATION
from .names import is_number, plain_label
from .split_names import names_a_split, split_kind, words_of

MAX_TABLE_BYTES = 256 * 2**20
SUFFIXES = (".csv", ".tsv", ".jsonl")
# These are tried in order, unless a byte order mark names another encoding.
_ENCODINGS = ["utf-8", "windows-1252"]


class TableLine(NamedTuple):
    """Holds one row of a table, with its line number in the file."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


class TableColumn(NamedTuple):
    """Holds one column of a table, with the set of its distinct values."""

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


_LABEL_WORDS = {"label", "labels", "class", "classes", "target", "targets", "category"}
_LABEL_NAME = re.compile(f"({'|'.join(_LABEL_WORDS)})(name|id|idx|index)?")
_STATED = ("label", "labels")
_ONES = {"1", "1.0", "1,0", "True", "TRUE", "true"}
_ZEROS = {"0", "0.0", "0,0", "False", "FALSE", "false", ""}


class Labels(NamedTuple):
    """Holds each row's label, and the names of the columns that it was read from."""

    origin: str  # This says where they are, in the words of a note.
    columns: list[str]
    cells: Sequence[str]
    order: Sequence[str] = ()  # This is the classes' order, if the table states one.


def is_label_name(name: str) -> bool:
    """Accept names such as `label` and `class_id`, but not `label_source` or `age_category`."""
    return _LABEL_NAME.fullmatch(re.sub(r"[\W_]", "", name.lower())) is not None


def named_labels(columns: list[TableColumn], name: str, path: Path) -> Labels:
    """Read the labels from the column that the user has named."""
    check_choice(f"column of {path.name}", name, [column.name for column in columns])
    column, *others = (column for column in columns if column.name == name)
    if others:
        raise ValueError(f"{path} has several columns called {name!r}. Rename all but one.")
    return _labels_in(column, columns)


def one_hot_labels(columns: list[TableColumn]) -> Labels | None:
    """Read labels from a 0/1 column for each class. `train` may name a class or a split."""
    binary = [column for column in columns if column.values <= _ONES | _ZEROS]
    if len(binary) == 2 and any(column.name.lower() in _STATED for column in binary):
        return None  # The other column only happens to be the opposite of the labels.
    no_flags = [
        column
        for column in binary
        if not (split_kind(column.name) and "is" in words_of(column.name))
    ]
    for group in (no_flags, [column for column in no_flags if not names_a_split(column.name)]):
        if len(group) < 2 or all(names_a_split(column.name) for column in group):
            continue
        names = [plain_label(column.name) for column in group]
        marked = [
            [name for name, cell in zip(names, row, strict=True) if cell in _ONES]
            for row in zip(*(column.cells for column in group), strict=True)
        ]
        if all(len(row) == 1 for row in marked):
            cells = [row[0] for row in marked]
            used = set(cells)
            order = [name for name in dict.fromkeys(names) if name in used]
            return Labels(
                "a column for each class", [column.name for column in group], cells, order
            )
    return None


def only_labels(
    columns: list[TableColumn], one_hot: Labels | None, lines: Sequence[int], path: Path
) -> Labels | None:
    """Find the labels among the columns that name no files, splits or one-hot classes."""
    if one_hot is not None:
        rivals = [
            column
            for column in columns
            if repeats(column) and not _agree(column.cells, one_hot.cells)
        ]
        if not rivals:
            return one_hot
        raise ValueError(
            f"Cannot tell whether the labels of {path} are in its columns of zeros and ones, or in "
            f"{_listed(rivals)}. Name one of the latter with --label-column, or remove them."
        )
    if not columns:
        return None
    likely = _possible_labels(columns)
    # Columns that agree are one set of labels, if it is clear whose names to use.
    best = (
        [column for column in likely if column.name.lower() in _STATED]
        or [column for column in likely if not _is_numeric(column)]
        or likely
    )
    if len(best) == 1 and all(
        column is best[0] or _agree(column.cells, best[0].cells) for column in likely
    ):
        if not _has_fractions(best[0]):
            return _labels_in(best[0], likely)
        raise ValueError(
            f"The column {best[0].name!r} of {path} has fractions, which are seldom classes. If "
            "these are, name it with --label-column."
        )
    raise ValueError(
        f"Cannot tell which column of {path} has the labels: {_listed(likely)}. Name it with "
        f"--label-column.{_one_hot_advice(likely, lines)}"
    )


def _one_hot_advice(columns: list[TableColumn], lines: Sequence[int]) -> str:
    """Point at a one-hot table's faulty line, since naming one column would be wrong."""
    for column in columns:
        if not column.values & _ZEROS or len(column.values - _ONES - _ZEROS) > 1:
            return ""
    for row, line in enumerate(lines):
        marks = [column.cells[row] for column in columns if column.cells[row] not in _ZEROS]
        if len(marks) != 1 or marks[0] not in _ONES:
            return f" If each is a class, give line {line} one 1 and otherwise zeros instead."
    return ""


def _possible_labels(columns: list[TableColumn]) -> list[TableColumn]:
    """List the candidates. The name `label` decides, but `class` or `category` does not."""
    if any(column.name.lower() in _STATED for column in columns):
        return [column for column in columns if _has_label_word(column)]
    if any(is_label_name(column.name) for column in columns):
        return [column for column in columns if is_label_name(column.name) or repeats(column)]
    kept = [column for column in columns if not (_is_row_number(column) or _has_fractions(column))]
    return kept or columns


def _labels_in(column: TableColumn, others: list[TableColumn]) -> Labels:
    """Read a column's labels, in the order of any other column that numbers them from 0 or 1."""
    plain = {value: plain_label(value) for value in column.values}
    cells = [plain[cell] for cell in column.cells]
    order: list[str] = []
    for other in others:
        if not order and _is_numeric(other) and _agree(other.cells, cells):
            numbers = (int(plain_label(cell)) for cell in other.cells)
            names = dict(zip(numbers, cells, strict=True))
            if min(names) in (0, 1) and max(names) - min(names) < len(names):
                order = [names[number] for number in sorted(names)]
    return Labels(f"the column {column.name!r}", [column.name], cells, order)


def _agree(first: Sequence[str], second: Sequence[str]) -> bool:
    """Tell whether two columns group the rows alike, with at least one value repeated."""
    pairs = set(zip(first, second, strict=True))
    return len(pairs) == len(set(first)) == len(set(second)) < len(first)


def repeats(column: TableColumn) -> bool:
    """Tell whether values recur as classes do, unlike captions, measurements and constants."""
    return 1 < len(column.values) < len(column.cells) and not _has_fractions(column)


def _has_label_word(column: TableColumn) -> bool:
    has_word = is_label_name(column.name) or bool(set(words_of(column.name)) & _LABEL_WORDS)
    return column.name.lower() in _STATED or (has_word and repeats(column))


def _is_numeric(column: TableColumn) -> bool:
    return all(is_number(plain_label(value)) for value in column.values)


def _is_row_number(column: TableColumn) -> bool:
    return len(column.values) == len(column.cells) and _is_numeric(column)


def _has_fractions(column: TableColumn) -> bool:
    numbers = all(re.fullmatch(r"-?\d*[.,]?\d*(e-?\d+)?", value) for value in column.values)
    return numbers and any(re.search(r"[.,]0*[1-9]", value) for value in column.values)


def _listed(columns: list[TableColumn]) -> str:
    return ", ".join(column.name for column in columns[:12])


_KINDS = {TRAIN, TEST, VALIDATION}
_YES, _NO = {"1", "1.0", "true", "t", "yes", "y"}, {"0", "0.0", "false", "f", "no", "n"}
# These mean a split in a column, although a folder with such a name may be a class.
_TRAINING_WORDS = "fit|fitting|learn|learning"
_HELD_OUT_WORDS = "holdout|heldout"
# Fields disagree on which split each of these is, so they stop the command.
_UNCLEAR_WORDS = "development|calibration|tune|tuning|unseen|reserved?|insample|outofsample"


def marks_splits(column: TableColumn) -> bool:
    """Tell a column of splits by its name or values, but not by classes like "bullet train"."""
    if names_a_split(column.name):
        return True
    if split_kind(column.name) in _KINDS and _is_yes_or_no(column):
        return True
    if all(_kind_of(value) for value in column.values - {""}):
        return True
    bare = {_kind_of(value) for value in column.values if len(words_of(value)) == 1} - {None}
    return len(bare) > 1 or (bool(bare) and _is_vague(column.name))


def mentions_a_split(column: TableColumn) -> bool:
    """Tell whether one value is a split's name, which is enough in a column that has no labels."""
    # A lone `valid` more often says that an image is sound.
    values = {value for value in column.values if _letters(value) != "valid"}
    return any(
        (_kind_of(value) and (len(words_of(value)) == 1 or _is_held_out(value)))
        or re.fullmatch(_UNCLEAR_WORDS, _letters(value))
        for value in values
    )


def split_of_each_row(columns: list[TableColumn], lines: Sequence[int], path: Path) -> list[str]:
    """Return each row's kind of split, on which all the columns must agree."""
    first, *others = (_kinds_in(column, lines, path) for column in columns)
    if any(other != first for other in others):
        names = ", ".join(column.name for column in columns)
        raise ValueError(
            f"The columns {names} of {path} split the images in different ways. Keep one, with "
            "train, validation or test in each line."
        )
    return first


def _kinds_in(column: TableColumn, lines: Sequence[int], path: Path) -> list[str]:
    kinds = {value: _kind_of(value) for value in column.values}
    others = {kind for value, kind in kinds.items() if not _is_held_out(value)}
    if VALIDATION in others and TEST not in others:  # As in train, val and holdout.
        kinds |= dict.fromkeys(filter(_is_held_out, column.values), TEST)
    named = split_kind(column.name)
    # A bare `valid` or `test` may say whether an image is sound, or what a test found.
    if named in _KINDS and words_of(column.name)[0] in ("is", "in"):
        rest = TEST if named == TRAIN else TRAIN
        answers = dict.fromkeys(_YES, named) | dict.fromkeys(_NO, rest)
        kinds = {value: answers.get(value.lower()) for value in column.values}
        remedy = "Write true or false in each line."
    elif _is_yes_or_no(column):
        remedy = "Write train, validation or test in each line, or call it is_train or is_test."
    else:
        remedy = "Write train, validation or test in each line."
    for line, cell in zip(lines, column.cells, strict=True):
        if kinds[cell] not in _KINDS:
            raise ValueError(
                f"The column {column.name!r} of {path} seems to mark the splits, but line {line} "
                f"has {cell!r}. {remedy} If it is no split, remove the column, or "
                "name it with --label-column if it has the labels."
            )
    return [str(kinds[cell]) for cell in column.cells]


def _kind_of(value: str) -> str | None:
    if re.fullmatch(f"({_TRAINING_WORDS})(set)?", _letters(value)):
        return TRAIN
    kind = VALIDATION if _is_held_out(value) else split_kind(value)
    return kind if kind in _KINDS else None


def _is_held_out(value: str) -> bool:
    return re.fullmatch(f"({_HELD_OUT_WORDS})(set)?", _letters(value)) is not None


def _letters(value: str) -> str:
    return "".join(words_of(value))


def _is_yes_or_no(column: TableColumn) -> bool:
    return {value.lower() for value in column.values} <= {"", *_YES, *_NO}


def _is_vague(name: str) -> bool:
    """Tell whether a column's name may mean a split, but also a source or a disease's stage."""
    return bool(set(words_of(name)) & {"set", "dataset", "phase", "stage", "mode", "group"})

"""Which column of a table has the labels: the one that is stated, or the only one that can."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gccs_plugin.arguments.checks import check_choice

from ._class_names import plain_label
from ._splits import is_number, names_a_split, split_kind, words_of
from ._tables import TableColumn

_LABEL_WORDS = {"label", "labels", "class", "classes", "target", "targets", "category"}
_LABEL_NAME = re.compile(f"({'|'.join(_LABEL_WORDS)})(name|id|idx|index)?")
_STATED = ("label", "labels")
_ONES = {"1", "1.0", "1,0", "True", "TRUE", "true"}
_ZEROS = {"0", "0.0", "0,0", "False", "FALSE", "false", ""}


class Labels(NamedTuple):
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
    if not all(
        column.values & _ZEROS and len(column.values - _ONES - _ZEROS) <= 1 for column in columns
    ):
        return ""
    for line, row in zip(
        lines, zip(*(column.cells for column in columns), strict=True), strict=True
    ):
        marks = [cell for cell in row if cell not in _ZEROS]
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
        if _is_numeric(other) and _agree(other.cells, cells):
            names = {
                int(plain_label(number)): name
                for number, name in zip(other.cells, cells, strict=True)
            }
            if min(names) in (0, 1) and max(names) - min(names) < len(names):
                order = order or [names[number] for number in sorted(names)]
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

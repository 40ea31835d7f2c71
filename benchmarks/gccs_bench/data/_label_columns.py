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
    origin: str  # As a note names it.
    columns: list[str]
    cells: Sequence[str]
    order: Sequence[str] = ()  # Of the classes, if the table states one.


def is_label_name(name: str) -> bool:
    """Such as `label` and `class_id`, but not `label_source` or `age_category`."""
    return _LABEL_NAME.fullmatch(re.sub(r"[\W_]", "", name.lower())) is not None


def named_labels(columns: list[TableColumn], name: str, path: Path) -> Labels:
    check_choice(f"column of {path.name}", name, [one.name for one in columns])
    column, *others = (one for one in columns if one.name == name)
    if others:
        raise ValueError(f"{path} has several columns called {name!r}. Rename all but one.")
    return _labels_in(column, columns)


def one_hot_labels(columns: list[TableColumn]) -> Labels | None:
    """From a column for each class. One that is called `train` may be a class or a split."""
    binary = [one for one in columns if one.values <= _ONES | _ZEROS]
    if len(binary) == 2 and any(one.name.lower() in _STATED for one in binary):
        return None  # Two classes, and a column that happens to be their opposite.
    no_flags = [one for one in binary if not (split_kind(one.name) and "is" in words_of(one.name))]
    for group in (no_flags, [one for one in no_flags if not names_a_split(one.name)]):
        if len(group) < 2 or all(names_a_split(one.name) for one in group):
            continue
        names = [plain_label(one.name) for one in group]
        marked = [
            [name for name, cell in zip(names, row, strict=True) if cell in _ONES]
            for row in zip(*(one.cells for one in group), strict=True)
        ]
        if all(len(row) == 1 for row in marked):
            cells = [row[0] for row in marked]
            used = set(cells)
            order = [name for name in dict.fromkeys(names) if name in used]
            return Labels("a column for each class", [one.name for one in group], cells, order)
    return None


def only_labels(
    columns: list[TableColumn], one_hot: Labels | None, lines: Sequence[int], path: Path
) -> Labels | None:
    """Of the columns that are left when those of files, splits and one-hot classes are taken."""
    if one_hot is not None:
        rivals = [one for one in columns if repeats(one) and not _agree(one.cells, one_hot.cells)]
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
        [one for one in likely if one.name.lower() in _STATED]
        or [one for one in likely if not _is_numeric(one)]
        or likely
    )
    if len(best) == 1 and all(one is best[0] or _agree(one.cells, best[0].cells) for one in likely):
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
    """To name one column of a faulty one-hot table would give one class against the rest."""
    if not all(one.values & _ZEROS and len(one.values - _ONES - _ZEROS) <= 1 for one in columns):
        return ""
    for line, row in zip(lines, zip(*(one.cells for one in columns), strict=True), strict=True):
        marks = [cell for cell in row if cell not in _ZEROS]
        if len(marks) != 1 or marks[0] not in _ONES:
            return f" If each is a class, give line {line} one 1 and otherwise zeros instead."
    return ""


def _possible_labels(columns: list[TableColumn]) -> list[TableColumn]:
    """To call a column `label` is to state it. `class` or `category` may be something else."""
    if any(one.name.lower() in _STATED for one in columns):
        return [one for one in columns if _has_label_word(one)]
    if any(is_label_name(one.name) for one in columns):
        return [one for one in columns if is_label_name(one.name) or repeats(one)]
    kept = [one for one in columns if not (_is_row_number(one) or _has_fractions(one))]
    return kept or columns


def _labels_in(column: TableColumn, others: list[TableColumn]) -> Labels:
    """A column that numbers the same classes from 0 or 1 gives them their order."""
    plain = {value: plain_label(value) for value in column.values}
    cells = [plain[cell] for cell in column.cells]
    order: list[str] = []
    for other in others:
        if _is_numeric(other) and _agree(other.cells, cells):
            names = {
                int(plain_label(at)): name for at, name in zip(other.cells, cells, strict=True)
            }
            if min(names) in (0, 1) and max(names) - min(names) < len(names):
                order = order or [names[at] for at in sorted(names)]
    return Labels(f"the column {column.name!r}", [column.name], cells, order)


def _agree(first: Sequence[str], second: Sequence[str]) -> bool:
    """Whether they group the rows alike. That shows nothing if no value comes twice."""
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
    return ", ".join(one.name for one in columns[:12])

"""The columns of a table that mark its splits. Each is used or refused, and never passed over."""

from collections.abc import Sequence
from pathlib import Path

from ._splits import TEST, TRAIN, VALIDATION, names_a_split, split_kind, words_of
from ._tables import TableColumn

_KINDS = {TRAIN, TEST, VALIDATION}
_YES, _NO = {"1", "1.0", "true", "t", "yes", "y"}, {"0", "0.0", "false", "f", "no", "n"}


def marks_splits(column: TableColumn) -> bool:
    """By its name, or by its values. Classes such as "bullet train" and "test tube" do not."""
    if names_a_split(column.name):
        return True
    if split_kind(column.name) in _KINDS and _is_yes_or_no(column):  # Such as `use_for_training`.
        return True
    if all(split_kind(value) in _KINDS for value in column.values - {""}):
        return True
    bare = {split_kind(value) for value in column.values if len(words_of(value)) == 1} & _KINDS
    return len(bare) > 1 or (bool(bare) and _is_vague(column.name))


def split_of_each_row(columns: list[TableColumn], lines: Sequence[int], path: Path) -> list[str]:
    first, *others = (_kinds_in(column, lines, path) for column in columns)
    if any(other != first for other in others):
        raise ValueError(
            f"The columns {', '.join(one.name for one in columns)} of {path} split the images in "
            "different ways. Keep one, with train, validation or test in each line."
        )
    return first


def _kinds_in(column: TableColumn, lines: Sequence[int], path: Path) -> list[str]:
    kinds = {value: split_kind(value) for value in column.values}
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


def _is_yes_or_no(column: TableColumn) -> bool:
    return {value.lower() for value in column.values} <= {"", *_YES, *_NO}


def _is_vague(name: str) -> bool:
    """Such a column may as well hold where an image is from, or a stage of a disease."""
    return bool(set(words_of(name)) & {"set", "dataset", "phase", "stage", "mode", "group"})

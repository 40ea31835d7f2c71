"""The columns of a table that mark its splits. Each is used or refused, and never passed over."""

import re
from collections.abc import Sequence
from pathlib import Path

from ._splits import TEST, TRAIN, VALIDATION, names_a_split, split_kind, words_of
from ._tables import TableColumn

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

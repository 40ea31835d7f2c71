"""Stopping at a table in a folder that was not read, and that may give other labels or splits."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ._class_names import plain_label, spelling
from ._files import OTHER_FORMATS, has_image_suffix
from ._label_columns import is_label_name, repeats
from ._label_files import ImageTable, Splits, holds_guesses, split_folder_of
from ._split_columns import mentions_a_split, split_of_each_row
from ._splits import TEST, TRAIN, VALIDATION, is_number, split_kind, words_of
from ._tables import SUFFIXES, TableColumn

_WORKBOOKS_AND_BINARY_TABLES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
_OTHER_TEXT = (".txt", ".lst", ".json")
_BYTES_SEARCHED = 4096
_WAYS_OUT = (
    "Name that file as --dataset, or pass --label-column, to read it. To go by the folders, move "
    "it elsewhere."
)


def check_unread_tables(root: Path, splits: Splits, read: Collection[Path]) -> None:
    """Raise an error unless each table among the images was `read`, or agrees with `splits`."""
    labels = {file: name for split in splits.values() for name in split for file in split[name]}
    parents = {file.parent for file in labels}
    inside = [folder.relative_to(root) for folder in parents if folder.is_relative_to(root)]
    folders = {above for folder in inside for above in (folder, *folder.parents)}
    for folder in sorted({root, *(root / part for part in folders if ".." not in part.parts)}):
        for path in sorted(filter(_may_be_a_table, folder.iterdir())):
            if path in read:
                continue
            is_readable = path.suffix.lower() in SUFFIXES
            if is_readable and (table := ImageTable.of(path, None)):
                _check_agreement(table, root, labels)
            elif not read and _may_label_images(path):
                raise ValueError(
                    f"{path} may hold labels or splits, but it is no CSV that names image files "
                    f"in or under its folder. Save it as one, or move it elsewhere. {OTHER_FORMATS}"
                )


def _may_be_a_table(path: Path) -> bool:
    return (
        path.suffix.lower() in (*SUFFIXES, *_WORKBOOKS_AND_BINARY_TABLES, *_OTHER_TEXT)
        and not path.name.lower().startswith((".", "~$", "readme"))  # ~$ marks Excel's lock files.
        and not holds_guesses(path)
        and path.is_file()
    )


def _may_label_images(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS_AND_BINARY_TABLES:
        return True
    if suffix in SUFFIXES and {"label", "labels"} & set(words_of(path.stem)):
        return True
    with path.open("rb") as file:
        start = file.read(_BYTES_SEARCHED).replace(b"\0", b"").decode("latin-1")
    # A file that names one image only describes that image, as a caption or a sidecar does.
    return sum(has_image_suffix(Path(word)) for word in set(re.findall(r"[\w.-]+", start))) > 1


def _check_agreement(table: ImageTable, root: Path, labels: Mapping[Path, str]) -> None:
    files, named_split = table.files(), split_kind(table.path.stem)
    if named_split in (TEST, VALIDATION) and labels.keys().isdisjoint(files):
        return  # It lists an unused validation split, or a competition's unlabelled images.
    if named_split == TRAIN and labels.keys() <= set(files):
        named_split = None
    given, marks = _labels_and_marks(table)
    kinds = split_of_each_row(marks, table.lines, table.path) if marks else None
    root_split = split_kind(root.resolve().name)
    for row, (line, file) in enumerate(zip(table.lines, files, strict=True)):
        # A file that is not in use, such as a validation image, still lies in its class's folder.
        label = labels.get(file, file.parent.name)
        start = f"Line {line} of {table.path} gives {file.name}"
        if others := [cells[row] for cells in given if spelling(cells[row]) != spelling(label)]:
            raise ValueError(
                f"{start} the label {others[0]!r}, but its folder says {label!r}. {_WAYS_OUT}"
            )
        kind = kinds[row] if kinds else named_split
        if kind and kind != (split_folder_of(file, root, label) or root_split):
            raise ValueError(
                f"{start} to the {kind} split, which the folders do not follow. {_WAYS_OUT}"
            )


def _labels_and_marks(table: ImageTable) -> tuple[list[Sequence[str]], list[TableColumn]]:
    """Return the cells of each column of labels, and the columns of splits."""
    marks = table.split_columns()
    others = [column for column in table.columns if column not in marks]
    given: list[Sequence[str]] = []
    if named := [column for column in others if is_label_name(column.name)]:
        # A class's number beside its name cannot be compared with a folder's name.
        words = [column for column in named if not all(map(is_number, column.values))]
        given += ([plain_label(cell) for cell in column.cells] for column in words or named)
        others = [column for column in others if column not in named]
    elif any(map(repeats, others)) and (labels := table.labels_and_splits(None)[0]):
        given.append(labels.cells)
        others = [column for column in others if column.name not in labels.columns]
    return given, [*marks, *filter(mentions_a_split, others)]

"""Labels from a table of file names: Kaggle's CSV, or Hugging Face's metadata."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from gccs_plugin.storage.limits import check_classes

from ._class_names import IF_A_CLASS, missing_label, several_labels
from ._files import OTHER_FORMATS, check_count, entries, has_image_suffix
from ._label_columns import Labels, is_label_name, named_labels, one_hot_labels, only_labels
from ._locating import Locator
from ._split_columns import marks_splits, mentions_a_split, split_of_each_row
from ._splits import UNLABELLED, split_kind, words_of
from ._tables import SUFFIXES, TableColumn, TableLine, read_rows

Listing = dict[str, list[Path]]  # This holds each class's files.
Splits = dict[str | None, Listing]  # The key is the kind of split, or None for no split.

_TRIED_ROWS = 20


@dataclass(frozen=True)
class StatedLabels:
    """What the user has said about the labels: their column, and names that are real classes."""

    column: str | None = None
    classes: Collection[str] = ()


@dataclass(frozen=True)
class LabelFile:
    path: Path
    splits: Splits
    note: str
    order: Sequence[str]  # This is the classes' order, if the file states one.
    other_columns: set[str]


def label_files_in(folder: Path) -> list[Path]:
    tables = (
        file for file in entries(folder) if file.suffix.lower() in SUFFIXES and file.is_file()
    )
    return [table for table in tables if not holds_guesses(table)]


def holds_guesses(path: Path) -> bool:
    """Tell whether a file is named as predictions are, or as a sample submission is."""
    is_sample = re.fullmatch("sample(sub|solution|output)?", "".join(words_of(path.stem)))
    return (
        bool(is_sample) or "submission" in path.stem.lower() or split_kind(path.stem) == UNLABELLED
    )


def split_folder_of(file: Path, root: Path, label: str | None = None) -> str | None:
    """Return the kind of split that a folder above the file names, other than its class's."""
    parts = file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()
    return next((kind for part in parts if part != label and (kind := split_kind(part))), None)


def has_labelled_metadata(folder: Path) -> bool:
    """Tell whether Hugging Face's file is there, with labels and not only captions."""
    for path in (folder / "metadata.jsonl", folder / "metadata.csv"):
        header = next(iter(read_rows(path)), TableLine(0, [])).cells if path.is_file() else []
        if "file_name" in header and any(map(is_label_name, header)):
            return True
    return False


def read_label_file(path: Path, stated: StatedLabels) -> LabelFile:
    table = ImageTable.of(path, stated.column)
    if table is None or (labelled := table.labelled(stated)) is None:
        lack = "column that names image files in or under its folder" if table is None else "labels"
        raise ValueError(f"{path} has no {lack}. {OTHER_FORMATS}")
    return labelled


@dataclass(frozen=True)
class ImageTable:
    """A table with a column that names image files."""

    path: Path
    lines: list[int]
    names: Sequence[str]  # These name the image files.
    columns: list[TableColumn]  # These are the other columns that are not empty.
    locator: Locator

    @classmethod
    def of(cls, path: Path, label_column: str | None) -> "ImageTable | None":
        """Read a table, or return None if no column names image files in or under its folder."""
        rows, locator = read_rows(path), Locator(path.parent)
        # A title above the table fills one cell.
        start = next((index for index, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), 0)
        rows = rows[start:]
        file_column = _file_column(rows[:_TRIED_ROWS], locator, label_column, path)
        if file_column is None:
            return None
        first, header = rows[0].cell(file_column), TableLine(0, [])
        if not (has_image_suffix(Path(first)) or locator.places_with(first)):
            header, rows = rows[0], [row for row in rows[1:] if row.cells != rows[0].cells]
        check_count(len(rows), path)
        _check_widths(rows, len(header.cells), path)
        width = max(len(row.cells) for row in rows)
        cells = list(
            zip(*(row.cells + [""] * (width - len(row.cells)) for row in rows), strict=True)
        )
        # pandas and R write their index first, with no name.
        has_index = bool(header.cells) and not header.cells[0] and cells[0][0].isdecimal()
        columns = [
            TableColumn.of(header.cell(index) or f"column {index + 1}", cells[index])
            for index in range(1 if has_index else 0, width)
            if index != file_column and any(cells[index])
        ]
        return cls(path, [row.line for row in rows], cells[file_column], columns, locator)

    def labelled(self, stated: StatedLabels) -> LabelFile | None:
        """Sort the files into splits and classes, or return None if there are no labels."""
        labels, marks = self.labels_and_splits(stated.column)
        if labels is None:
            return None
        self._check_labels(labels.cells, stated.classes)
        used = {*labels.columns, *(column.name for column in marks)}
        unused = [column for column in self.columns if column.name not in used]
        marks += filter(mentions_a_split, unused)
        note = f"Labels from {labels.origin} of {self.path.name}"
        kinds: Sequence[str | None] = [None] * len(self.lines)
        if marks:
            kinds = split_of_each_row(marks, self.lines, self.path)
            note += f", and splits from {marks[0].name!r}"
        if unused:
            note += f". Not used: {', '.join(column.name for column in unused[:12])}"
        splits: Splits = {}
        seen: dict[Path, tuple[str | None, str]] = {}
        for line, file, kind, label in zip(
            self.lines, self.files(), kinds, labels.cells, strict=True
        ):
            if file not in seen:
                splits.setdefault(kind, {}).setdefault(label, []).append(file)
            if seen.setdefault(file, (kind, label)) != (kind, label):
                raise ValueError(
                    f"Line {line} of {self.path} gives {file.name} a second label or split. Keep "
                    "one line for it."
                )
        splits = {
            kind: {name: sorted(listing[name]) for name in sorted(listing)}
            for kind, listing in splits.items()
        }
        others = {column.name for column in self.columns} - set(labels.columns)
        return LabelFile(self.path, splits, f"{note}.", labels.order, others)

    def split_columns(self, label_column: str | None = None) -> list[TableColumn]:
        one_hot = None if label_column else one_hot_labels(self.columns)
        taken = set(one_hot.columns) if one_hot else {label_column}
        return [
            column
            for column in self.columns
            if column.name not in taken and not is_label_name(column.name) and marks_splits(column)
        ]

    def files(self) -> list[Path]:
        """Return each row's image file."""
        names = self.names
        places = dict.fromkeys(
            place for name in names[:_TRIED_ROWS] for place in self.locator.places_with(name)
        )
        whole = [place for place in places if all(self.locator.find(place, name) for name in names)]
        if kind := split_kind(self.path.stem):
            whole = [place for place in whole if split_kind(place.name) == kind] or whole
        if len(whole) > 1 and whole[0] != self.path.parent:
            raise ValueError(
                f"The files that {self.path} names are both in {whole[0]} and in {whole[1]}. Put "
                "the folder in front of each name."
            )
        rows = zip(self.lines, names, strict=True)
        return [self._file(line, name, whole[:1]) for line, name in rows]

    def labels_and_splits(
        self, label_column: str | None
    ) -> tuple[Labels | None, list[TableColumn]]:
        marks = self.split_columns(label_column)
        taken = {column.name for column in marks}
        if label_column is not None and self.columns:
            return named_labels(self.columns, label_column, self.path), marks
        if one_hot := one_hot_labels(self.columns):
            taken.update(one_hot.columns)
        rest = [column for column in self.columns if column.name not in taken]
        labels = only_labels(rest, one_hot, self.lines, self.path)
        if labels is None and marks:
            raise ValueError(
                f"{self.path} has splits in the column {marks[0].name!r}, but no labels. Add a "
                "column of labels, or name that one with --label-column if it has them."
            )
        return labels, marks

    def _check_labels(self, labels: Sequence[str], stated: Collection[str]) -> None:
        classes = dict.fromkeys(labels)
        check_classes(len(classes), self.path)
        if (label := several_labels(classes, stated)) is not None:
            cause = f"{label!r} seems to be several"
        elif (label := missing_label(classes, stated)) is not None:
            cause = f"{label!r} commonly means that there is none"
        else:
            return
        row = labels.index(label)
        problem = f"Line {self.lines[row]} of {self.path} does not give {self.names[row]} one label"
        if not label:
            raise ValueError(f"{problem}. Give it one, or remove the line.")
        raise ValueError(f"{problem}: {cause}. Correct or remove such lines. {IF_A_CLASS}")

    def _file(self, line: int, name: str, places: list[Path]) -> Path:
        places = places or self.locator.places_with(name)
        if len(places) == 1 and (file := self.locator.find(places[0], name)):
            return file
        found = f"both in {places[0]} and in {places[1]}" if places else "no image file here"
        raise ValueError(f"Line {line} of {self.path} names {name!r}, which is {found}.")


def _file_column(
    rows: list[TableLine], locator: Locator, label_column: str | None, path: Path
) -> int | None:
    """Find the column of file names, though labels and row numbers can look like such names."""
    evidence = {}
    for index in range(max((len(row.cells) for row in rows), default=0)):
        title = rows[0].cell(index)
        found = [name for name in {row.cell(index) for row in rows} if locator.places_with(name)]
        has_suffixes = any("." in name for name in found)
        if found and (has_suffixes or not (title == label_column or is_label_name(title))):
            evidence[index] = len(found) * (2 if has_suffixes else 1), bool(title)
    if not evidence:
        return None
    most = max(evidence.values())
    first, *others = (index for index in evidence if evidence[index] == most)
    for other in others:
        if any(
            locator.files_named(row.cell(first)).isdisjoint(files)
            for row in rows
            if (files := locator.files_named(row.cell(other)))
        ):
            raise ValueError(
                f"The columns {rows[0].cell(first)!r} and {rows[0].cell(other)!r} of {path} name "
                "different image files. Remove one, or name it with --label-column if it has the "
                "labels."
            )
    return first


def _check_widths(rows: list[TableLine], header_width: int, path: Path) -> None:
    width = max(header_width, min(len(row.cells) for row in rows))
    if row := next((row for row in rows if any(row.cells[width:])), None):
        raise ValueError(
            f"Line {row.line} of {path} has more cells than other lines. Give each image one "
            "label, in quotes if it holds a comma."
        )

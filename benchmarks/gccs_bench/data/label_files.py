"""Reading labels from a table of file names, such as Kaggle's CSV or Hugging Face's metadata."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gccs_plugin._support.files import check_classes

from .dataset import TEST, TRAIN, VALIDATION
from .label_columns import (
    SUFFIXES,
    Labels,
    TableColumn,
    TableLine,
    is_label_name,
    marks_splits,
    mentions_a_split,
    named_labels,
    one_hot_labels,
    only_labels,
    read_rows,
    repeats,
    split_of_each_row,
)
from .listing import OTHER_FORMATS, check_count, entries, has_image_suffix, subfolders
from .names import (
    IF_A_CLASS,
    composed,
    is_number,
    missing_label,
    plain_label,
    several_labels,
    spelling,
)
from .split_names import UNLABELLED, split_kind, words_of

# Images are sought this many folders below a table, and in this many folders at each depth. Higher
# limits would accept more layouts, and take longer in a large tree.
_SEARCH_DEPTH = 2
_MOST_PLACES = 25_000


class Locator:
    """Finds images whose names may lack a suffix, or have lost their leading zeros."""

    def __init__(self, top: Path) -> None:
        self.places, level = [top], [top]
        for _ in range(_SEARCH_DEPTH):
            level = [inner for folder in level for inner in _folders_in(folder)][:_MOST_PLACES]
            self.places += level
        self._indices: dict[Path, dict[str, list[Path]]] = {}

    def places_with(self, name: str) -> list[Path]:
        """Return the folders that hold a name. An index keeps this from taking quadratic time."""
        path = Path(name.replace("\\", "/"))
        if not path.name:
            return []
        places = [self.places[0], *self._holders.get(_loose(path.parts[0]), [])]
        return [place for place in dict.fromkeys(places) if self._matches(place, name)]

    def files_named(self, name: str) -> set[Path]:
        return {file for place in self.places_with(name) for file in self._matches(place, name)}

    def find(self, place: Path, name: str) -> Path | None:
        """Return the image file that `name` means in the folder `place`, or None."""
        found = self._matches(place, name)
        if len(found) > 1:
            raise ValueError(f"{name!r} could be {found[0]} or {found[1]}. Give the whole name.")
        return found[0] if found else None

    def _matches(self, place: Path, name: str) -> list[Path]:
        path = place / name.replace("\\", "/")
        index = self._index(path.parent) if name else {}
        return index.get(composed(path.name)) or index.get(_loose(path.name), [])

    @cached_property
    def _holders(self) -> dict[str, list[Path]]:
        """The places that hold a file or a folder, under its loose name and its loose stem."""
        holders = defaultdict(list)
        for place in self.places:
            for entry in _listed(place):
                for key in {_loose(entry.name), _loose(entry.stem)}:
                    holders[key].append(place)
        return holders

    def _index(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._indices:
            index = defaultdict(list)
            for file in sorted(filter(has_image_suffix, _listed(folder))):
                for key in {composed(file.name), _loose(file.name), _loose(file.stem)}:
                    index[key].append(file)
            self._indices[folder] = dict(index)
        return self._indices[folder]


def _folders_in(folder: Path) -> list[Path]:
    try:
        return subfolders(folder)
    except (OSError, ValueError):  # It may have nothing to do with the table.
        return []


def _listed(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except (OSError, ValueError):  # Any cell may be tried as a path.
        return []


def _loose(name: str) -> str:
    """Return a key without case or leading zeros. Its slash keeps it apart from real names."""
    return "/" + (name.lstrip("0") if name.isdecimal() else composed(name).casefold())


Listing = dict[Path, str]  # This holds each file's label, class by class.
Listings = dict[str | None, Listing]  # The key is the kind of split, or None for no split.

_TRIED_ROWS = 20  # The first rows show which column names files. Each one costs a search on disk.


@dataclass(frozen=True)
class StatedLabels:
    """What the user has said about the labels: their column, and names that are real classes."""

    column: str | None = None
    classes: Collection[str] = ()


@dataclass(frozen=True)
class LabelFile:
    """Holds the image files that one table labels, by split and class."""

    path: Path
    splits: Listings
    note: str
    order: Sequence[str]  # This is the classes' order, if the file states one.
    other_columns: set[str]


def label_files_in(folder: Path) -> list[Path]:
    """Return a folder's tables, except those that are named like predictions."""
    tables = (
        file for file in entries(folder) if file.suffix.lower() in SUFFIXES and file.is_file()
    )
    return [table for table in tables if not _holds_guesses(table)]


def _holds_guesses(path: Path) -> bool:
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
    """Read a table that the user named, and raise if it lacks file names or labels."""
    table = ImageTable.of(path, stated)
    if table is None or (labelled := table.labelled()) is None:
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
    stated: StatedLabels

    @classmethod
    def of(cls, path: Path, stated: StatedLabels) -> "ImageTable | None":
        """Read a table, or return None if no column names image files in or under its folder."""
        rows, locator = read_rows(path), Locator(path.parent)
        # A title above the table fills one cell.
        start = next((index for index, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), 0)
        rows = rows[start:]
        file_column = _file_column(rows[:_TRIED_ROWS], locator, stated.column, path)
        if file_column is None:
            return None
        first, header = rows[0].cell(file_column), TableLine(0, [])
        if not (has_image_suffix(Path(first)) or locator.places_with(first)):
            header, rows = rows[0], [row for row in rows[1:] if row.cells != rows[0].cells]
        check_count(len(rows), path)
        _check_widths(rows, len(header.cells), path)
        width = max(len(row.cells) for row in rows)
        cells = [[row.cell(index) for row in rows] for index in range(width)]
        # pandas and R write their index first, with no name.
        has_index = bool(header.cells) and not header.cells[0] and cells[0][0].isdecimal()
        columns = [
            TableColumn.of(header.cell(index) or f"column {index + 1}", cells[index])
            for index in range(1 if has_index else 0, width)
            if index != file_column and any(cells[index])
        ]
        return cls(path, [row.line for row in rows], cells[file_column], columns, locator, stated)

    def labelled(self) -> LabelFile | None:
        """Sort the files into splits and classes, or return None if there are no labels."""
        if (labels := self.labels()) is None:
            return None
        self._check_labels(labels.cells)
        used = {*labels.columns, *(column.name for column in self.split_columns)}
        unused = [column for column in self.columns if column.name not in used]
        marks = [*self.split_columns, *filter(mentions_a_split, unused)]
        note = f"Labels from {labels.origin} of {self.path.name}"
        kinds: Sequence[str | None] = [None] * len(self.lines)
        if marks:
            kinds = split_of_each_row(marks, self.lines, self.path)
            note += f", and splits from {marks[0].name!r}"
        if unused:
            note += f". Not used: {', '.join(column.name for column in unused[:12])}"
        seen: dict[Path, tuple[str, str | None]] = {}
        for line, file, label, kind in zip(
            self.lines, self.files(), labels.cells, kinds, strict=True
        ):
            if seen.setdefault(file, (label, kind)) != (label, kind):
                raise ValueError(
                    f"Line {line} of {self.path} gives {file.name} a second label or split. Keep "
                    "one line for it."
                )
        splits: Listings = {}
        for label, file, kind in sorted(
            (label, file, kind) for file, (label, kind) in seen.items()
        ):
            splits.setdefault(kind, {})[file] = label
        others = {column.name for column in self.columns} - set(labels.columns)
        return LabelFile(self.path, splits, f"{note}.", labels.order, others)

    @cached_property
    def one_hot(self) -> Labels | None:
        """The labels in a 0/1 column for each class, unless the user has named their column."""
        return None if self.stated.column else one_hot_labels(self.columns)

    @cached_property
    def split_columns(self) -> list[TableColumn]:
        """The columns that say which split each image is in."""
        taken = set(self.one_hot.columns) if self.one_hot else {self.stated.column}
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

    def labels(self) -> Labels | None:
        """Return the labels, or None if there are none."""
        if self.stated.column is not None and self.columns:
            return named_labels(self.columns, self.stated.column, self.path)
        marks, one_hot = self.split_columns, self.one_hot
        taken = {*(column.name for column in marks), *(one_hot.columns if one_hot else ())}
        rest = [column for column in self.columns if column.name not in taken]
        labels = only_labels(rest, one_hot, self.lines, self.path)
        if labels is None and marks:
            raise ValueError(
                f"{self.path} has splits in the column {marks[0].name!r}, but no labels. Add a "
                "column of labels, or name that one with --label-column if it has them."
            )
        return labels

    def _check_labels(self, labels: Sequence[str]) -> None:
        classes, stated = dict.fromkeys(labels), self.stated.classes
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


_WORKBOOKS_AND_BINARY_TABLES = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".parquet")
_OTHER_TEXT = (".txt", ".lst", ".json")
_BYTES_SEARCHED = 4096
_WAYS_OUT = (
    "Name that file as --dataset, or pass --label-column, to read it. To go by the folders, move "
    "it elsewhere."
)


def check_unread_tables(root: Path, splits: Listings, read: Collection[Path]) -> None:
    """Raise an error unless each table among the images was `read`, or agrees with `splits`."""
    labels = {file: label for listing in splits.values() for file, label in listing.items()}
    parents = {file.parent for file in labels}
    inside = [folder.relative_to(root) for folder in parents if folder.is_relative_to(root)]
    folders = {above for folder in inside for above in (folder, *folder.parents)}
    for folder in sorted({root, *(root / part for part in folders if ".." not in part.parts)}):
        for path in sorted(filter(_may_be_a_table, folder.iterdir())):
            if path in read:
                continue
            is_readable = path.suffix.lower() in SUFFIXES
            if is_readable and (table := ImageTable.of(path, StatedLabels())):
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
        and not _holds_guesses(path)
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
    """Raise if a table gives an image another label or split than its folders do."""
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
    others = [column for column in table.columns if column not in table.split_columns]
    given: list[Sequence[str]] = []
    if named := [column for column in others if is_label_name(column.name)]:
        # A class's number beside its name cannot be compared with a folder's name.
        words = [column for column in named if not all(map(is_number, column.values))]
        given += ([plain_label(cell) for cell in column.cells] for column in words or named)
        others = [column for column in others if column not in named]
    elif any(map(repeats, others)) and (labels := table.labels()):
        given.append(labels.cells)
        others = [column for column in others if column.name not in labels.columns]
    return given, [*table.split_columns, *filter(mentions_a_split, others)]

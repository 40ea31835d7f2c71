"""Labels from a table of file names: Kaggle's CSV, or Hugging Face's metadata."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gccs_plugin.arguments.checks import check_choice
from gccs_plugin.storage.limits import check_classes

from ._files import check_count, entries, has_image_suffix
from ._locating import Locator
from ._splits import TRAIN, UNLABELLED, VALIDATION, split_kind, words_of
from ._tables import SUFFIXES, TableLine, read_rows

Listing = dict[str, list[Path]]  # Each class's files.
Splits = dict[str | None, Listing]  # By the kind of split, or None.

_LABEL_WORDS = ("label", "labels", "class", "target", "category", "y")
_SPLIT_WORDS = ("split", "set", "subset", "partition", "usage", "phase", "dataset")
_NO_LABEL = ("", "nan", "n/a", "#n/a", "null")
_TRIED_ROWS = 20


def label_files_in(folder: Path) -> list[Path]:
    tables = (one for one in entries(folder) if one.suffix.lower() in SUFFIXES and one.is_file())
    # A sample submission has a label for each test image, but made up.
    return [
        one
        for one in tables
        if not {"submission", "sample"} & set(words_of(one.stem))
        and split_kind(one.stem) != UNLABELLED
    ]


def metadata_in(folder: Path, label_column: str | None) -> Path | None:
    """Hugging Face's file, if it has labels and not only captions."""
    for path in (folder / "metadata.jsonl", folder / "metadata.csv"):
        header = next(iter(read_rows(path)), TableLine(0, [])).cells if path.is_file() else []
        if "file_name" in header and (label_column in header or any(map(_is_label, header))):
            return path
    return None


def read_label_file(path: Path, label_column: str | None, is_named: bool = True) -> Splits:
    """A file that the user did not name may have nothing to do with labels. It then gives none."""
    table = _Table.of(path)
    labels = None if table is None else table.labels(label_column)
    if table is None or labels is None:
        if not is_named:
            return {}
        lack = "column that names image files in or under its folder" if table is None else "labels"
        raise ValueError(f"{path} has no {lack}.")
    check_count(len(table.rows), path)
    splits: Splits = {}
    seen: dict[Path, tuple[str | None, str]] = {}
    for row, file, kind in zip(table.rows, table.files(), table.kinds(), strict=True):
        label = _plain_label(labels(row))
        if label.lower() in _NO_LABEL or label.startswith(("[", "{")):
            raise ValueError(
                f"Line {row.line} of {path} does not give {file.name} one label. Give it one, or "
                "remove the line."
            )
        if file not in seen:
            splits.setdefault(kind, {}).setdefault(label, []).append(file)
        if seen.setdefault(file, (kind, label)) != (kind, label):
            raise ValueError(
                f"Line {row.line} of {path} gives {file.name} a second label or split."
            )
    for listing in splits.values():
        check_classes(len(listing), path)
    return {
        kind: {name: sorted(listing[name]) for name in sorted(listing)}
        for kind, listing in splits.items()
    }


@dataclass(frozen=True)
class _Table:
    path: Path
    header: list[str]
    rows: list[TableLine]
    file_column: int
    locator: Locator

    @classmethod
    def of(cls, path: Path) -> "_Table | None":
        rows, locator = read_rows(path), Locator(path.parent)
        width = max((len(row.cells) for row in rows), default=0)
        # A title above the table fills one cell.
        start = next((at for at, row in enumerate(rows) if sum(map(bool, row.cells)) > 1), 0)
        rows = rows[start:]
        tried = rows[:_TRIED_ROWS]

        def evidence(column: int) -> tuple[int, bool]:
            """Labels and row numbers can look like the names of numbered files."""
            names = {row.cell(column) for row in tried} - {""}
            found = [name for name in names if locator.places_with(name)]
            is_named = bool(found) and bool(rows[0].cell(column))
            return len(found) * (1 + any("." in name for name in found)), is_named

        column = max(range(width), key=evidence, default=None)
        if column is None or not evidence(column)[0]:
            return None
        first = rows[0].cell(column)
        if has_image_suffix(Path(first)) or (first and locator.places_with(first)):
            return cls(path, [f"column {at + 1}" for at in range(width)], rows, column, locator)
        header = [rows[0].cell(at) for at in range(width)]
        body = [row for row in rows[1:] if row.cells != rows[0].cells]
        return cls(path, header, body, column, locator)

    def files(self) -> list[Path]:
        names = [row.cell(self.file_column) for row in self.rows]
        places = dict.fromkeys(
            place for name in names[:_TRIED_ROWS] for place in self.locator.places_with(name)
        )
        whole = [one for one in places if all(self.locator.find(one, name) for name in names)]
        if kind := split_kind(self.path.stem):
            whole = [one for one in whole if split_kind(one.name) == kind] or whole
        if len(whole) > 1 and whole[0] != self.path.parent and not Path(names[0]).is_absolute():
            raise ValueError(
                f"The files that {self.path} names are both in {whole[0]} and in {whole[1]}. Put "
                "the folder in front of each name."
            )
        return [self._file(row, whole[:1]) for row in self.rows]

    def labels(self, chosen: str | None) -> Callable[[TableLine], str] | None:
        """A function that gives a row's label, if the table has any."""
        others = [
            at
            for at, name in enumerate(self.header)
            if name
            and at not in (self.file_column, self._split_column)
            and any(row.cell(at) for row in self.rows)
        ]
        if not others:
            return None
        if chosen is not None:
            check_choice(f"column of {self.path.name}", chosen, self.header)
            likely = [self.header.index(chosen)]
        else:
            exact = [at for at in others if self.header[at].lower() in _LABEL_WORDS]
            likely = exact or [at for at in others if _is_label(self.header[at])] or others
        if len(likely) == 1 or all(self._agree(likely[0], other) for other in likely[1:]):
            return lambda row: row.cell(likely[0])
        if all(
            sorted(_plain_label(row.cell(at)) for at in others) == ["0"] * (len(others) - 1) + ["1"]
            for row in self.rows
        ):
            return lambda row: next(
                self.header[at] for at in others if _plain_label(row.cell(at)) == "1"
            )
        if split_kind(self.path.stem) not in (None, TRAIN) and likely is others:
            return None  # A competition's test images come with everything but their labels.
        raise ValueError(
            f"Cannot tell which column of {self.path} has the labels: "
            f"{', '.join(self.header[at] for at in likely[:12])}. Name it with --label-column."
        )

    def kinds(self) -> list[str | None]:
        if (column := self._split_column) is None:
            return [None] * len(self.rows)
        if self.header[column].lower() == "is_valid":  # fastai's.
            return [
                VALIDATION if row.cell(column).lower() in ("true", "1") else TRAIN
                for row in self.rows
            ]
        for row in self.rows:
            if split_kind(row.cell(column)) is None:
                raise ValueError(
                    f"Line {row.line} of {self.path} has the split {row.cell(column)!r}. Write "
                    "train, validation or test."
                )
        return [split_kind(row.cell(column)) for row in self.rows]

    @property
    def _split_column(self) -> int | None:
        for at, name in enumerate(self.header):
            values = {row.cell(at) for row in self.rows}
            is_named = bool(set(words_of(name)) & set(_SPLIT_WORDS))
            kinds = [split_kind(value) for value in values] if len(values) < _TRIED_ROWS else []
            if name.lower() in ("is_valid", "split") or (is_named and any(kinds)):
                return at
            if at != self.file_column and len(set(kinds)) > 1 and all(kinds):
                return at
        return None

    def _agree(self, first: int, second: int) -> bool:
        """Whether two columns are the same labels, such as a number and a name."""
        pairs = {(row.cell(first), row.cell(second)) for row in self.rows}
        counts = {len(pairs), *(len(set(side)) for side in zip(*pairs, strict=True))}
        return len(counts) == 1 and _is_label(self.header[first])

    def _file(self, row: TableLine, places: list[Path]) -> Path:
        name = row.cell(self.file_column)
        places = places or self.locator.places_with(name)
        if len(places) == 1 and (file := self.locator.find(places[0], name)):
            return file
        found = f"both in {places[0]} and in {places[1]}" if places else "no image file here"
        raise ValueError(f"Line {row.line} of {self.path} names {name!r}, which is {found}.")


def _is_label(name: str) -> bool:
    return bool(set(words_of(name)) & set(_LABEL_WORDS[:-1]))


def _plain_label(text: str) -> str:
    """A spreadsheet may write the class 3 as 3.0."""
    whole = re.fullmatch(r"(-?\d+)[.,]0+", text)
    return whole[1] if whole else unicodedata.normalize("NFC", text)

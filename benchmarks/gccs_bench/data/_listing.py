"""Which file of a folder belongs to which split and class."""

import unicodedata
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..measures import WarningRecord
from ._class_names import NO_LABEL_FOLDERS, check_spellings, in_order, spelling
from ._files import ARCHIVES, OTHER_FORMATS, Walk, entries, loose_images, subfolders
from ._formats import way_to_read
from ._label_files import (
    ImageTable,
    LabelFile,
    Listing,
    Splits,
    label_files_in,
    metadata_in,
    read_label_file,
)
from ._split_columns import split_of_each_row
from ._splits import TEST, TRAIN, UNLABELLED, VALIDATION, is_fold, split_kind, words_of

_CONTAINER_WORDS = {"images", "imgs", "img", "data", "jpg", "jpeg", "png", "part"}
_WAYS_OUT = (
    "Give it either class folders, or only train and test, each with class folders, or list the "
    f"files and their labels in a CSV. {OTHER_FORMATS}"
)


class ListedFiles(NamedTuple):
    splits: Splits  # One pool under None, or else a training split, a test split or both.
    class_names: tuple[str, ...]
    notes: list[str]
    warnings: list[WarningRecord]


def list_files(path: Path, label_column: str | None) -> ListedFiles:
    """Of a folder, or of the images that a CSV or JSON Lines file lists."""
    warnings: list[WarningRecord] = []
    if not path.is_dir():
        tables = [read_label_file(path, label_column)]
        by_folder = _by_folder(tables[0].splits, path.parent)
        splits = by_folder if len(by_folder.keys() - {None}) > 1 else tables[0].splits
    elif tables := _label_files(path, label_column):
        splits = _from_label_files(tables, path)
    else:
        splits = _from_folders(path, label_column, tables, warnings)
    test = splits.get(TEST) or splits.get(VALIDATION)
    if None in splits and (test or TRAIN in splits):
        raise ValueError(f"{path} labels some images with a split and others with none.")
    wanted = {None: splits.get(None), TRAIN: splits.get(TRAIN), TEST: test}
    if not any(wanted.values()):
        raise ValueError(f"{path} has no labelled images. {_WAYS_OUT}")
    splits = {kind: listing for kind, listing in wanted.items() if listing}
    names = sorted({name for listing in splits.values() for name in listing})
    check_spellings(names, path)
    notes = list(dict.fromkeys(table.note for table in tables))
    return ListedFiles(splits, in_order(names, (one.order for one in tables)), notes, warnings)


def _label_files(root: Path, label_column: str | None) -> list[LabelFile]:
    """Hugging Face's metadata always counts. Others do if no folder is a class, or by the flag."""
    if (metadata := metadata_in(root, label_column)) is not None:
        return [read_label_file(metadata, label_column)]
    paths = label_files_in(root)
    if paths and label_column is None and _has_class_folders(root):
        for path in paths:
            _check_no_other_splits(path, root)
        return []
    found: list[LabelFile] = []
    for path in sorted(paths, key=lambda path: split_kind(path.stem) not in (None, TRAIN)):
        if (table := ImageTable.of(path, label_column)) is None:
            continue
        # A competition's test images come with every column but their labels.
        columns = {one.name for one in table.columns}
        is_test = split_kind(path.stem) == TEST
        if is_test and any(columns <= other.other_columns for other in found):
            continue
        if labelled := table.labelled(label_column):
            found.append(labelled)
    return found


def _check_no_other_splits(path: Path, root: Path) -> None:
    """A table beside class folders is not read, so it must not split their images otherwise."""
    try:
        table = ImageTable.of(path, None)
    except ValueError:  # It may have nothing to do with the images.
        return
    if table is None or not (marks := table.split_columns()):
        return
    own = split_kind(root.resolve().name)
    with suppress(ValueError):
        folders = [_folder_kind(file, root) or own for file in table.files()]
        if split_of_each_row(marks, table.lines, path) == folders:
            return
    raise ValueError(
        f"{path} marks splits in its column {marks[0].name!r}, which the folders do not follow. "
        f"Name that file as --dataset, or move it out of {root}."
    )


def _from_label_files(tables: list[LabelFile], root: Path) -> Splits:
    splits: Splits = {}
    for table in tables:
        for kind, listing in _by_folder(table.splits, root).items():
            kind = kind or split_kind(table.path.stem)
            if kind in splits:
                raise ValueError(
                    f"{root} has several files that label the same split, such as "
                    f"{table.path.name}. Name the one that you mean as --dataset."
                )
            splits[kind] = listing
    return splits


def _has_class_folders(root: Path) -> bool:
    folders = subfolders(root)
    if splits := [folder for folder in folders if split_kind(folder.name)]:
        return any(len(subfolders(_inside(folder))) > 1 for folder in splits)
    words = {word for folder in folders for word in words_of(folder.name)}
    return len(folders) > 1 and not words & _CONTAINER_WORDS


def _by_folder(splits: Splits, root: Path) -> Splits:
    """Images that no column gives a split have that of the folder which they lie in."""
    found: Splits = {kind: listing for kind, listing in splits.items() if kind}
    for name, files in splits.get(None, {}).items():
        for file in files:
            kind = _folder_kind(file, root, name)
            found.setdefault(kind, {}).setdefault(name, []).append(file)
    return found


def _folder_kind(file: Path, root: Path, label: str | None = None) -> str | None:
    parts = file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()
    return next((kind for part in parts if part != label and (kind := split_kind(part))), None)


def _from_folders(
    root: Path, label_column: str | None, tables: list[LabelFile], warnings: list[WarningRecord]
) -> Splits:
    """It adds the files of labels that it reads to `tables`."""
    folders = _split_folders(root)
    if folders is None:
        return {None: _list_classes(root, warnings)}
    splits: Splits = {}
    for kind in (TRAIN, TEST, VALIDATION):
        if kind not in folders or (kind == VALIDATION and TEST in splits):
            continue
        folder = _inside(folders[kind])
        found = _label_files(folder, label_column)
        if not found and (kind == TRAIN or not _is_unlabelled(folder, splits.get(TRAIN))):
            splits[kind] = _list_classes(folder, warnings)
            continue
        if not found:  # Its labels may lie beside it.
            beside = [one for one in label_files_in(root) if split_kind(one.stem) == kind]
            table = ImageTable.of(beside[0], label_column) if beside else None
            found = [labelled] if table and (labelled := table.labelled(label_column)) else []
        if found:
            splits[kind] = _one_split(found, kind, folder)
            tables += found
    return splits


def _one_split(tables: list[LabelFile], kind: str, folder: Path) -> Listing:
    if len(tables) > 1 or set(tables[0].splits) not in ({None}, {kind}):
        raise ValueError(
            f"{folder} is the {kind} split, but {tables[-1].path.name} divides its images further. "
            "Name that folder or that file as --dataset."
        )
    return next(iter(tables[0].splits.values()))


def _inside(folder: Path) -> Path:
    """Unpacking an archive often gives `seg_train/seg_train`."""
    inner = subfolders(folder)
    if len(inner) != 1 or loose_images(folder):
        return folder
    is_wrapper = inner[0].name in (folder.name, "images", "data")
    return inner[0] if is_wrapper else folder


def _is_unlabelled(folder: Path, train: Listing | None) -> bool:
    """As a competition's test images are."""
    inner = [one.name for one in subfolders(folder)]
    if len(inner) == 1 and inner[0] not in (train or ()):
        return split_kind(inner[0]) is not None
    return not inner and bool(loose_images(folder))


def _split_folders(root: Path) -> dict[str, Path] | None:
    """None where the folders are classes."""
    folders = subfolders(root)
    kinds = {folder: split_kind(folder.name) for folder in folders}
    named = {kind: folder for folder, kind in kinds.items() if kind}
    nested = [one for one in named.values() if subfolders(one) or label_files_in(one)]
    if folders and len(named) == len(folders) and nested and set(named) != {UNLABELLED}:
        return named
    # "train" and "test_tube" may be classes, like "bus", unless they have classes of their own.
    exact = {kind for folder, kind in kinds.items() if folder.name.lower() == kind}
    only_splits = bool(folders) and all(kinds.values()) and (len(named) > 1 or bool(exact))
    has_classes = any(len(subfolders(_inside(folder))) > 1 for folder in nested)
    are_folds = bool(folders) and all(is_fold(folder.name) for folder in folders)
    listed = ", ".join(folder.name for folder in folders[:12])
    if only_splits or has_classes or are_folds or {TRAIN, TEST} <= exact:
        raise ValueError(f"Cannot tell splits from classes among {listed} in {root}. {_WAYS_OUT}")
    if len(folders) == 1 and len(subfolders(folders[0])) > 1:
        raise ValueError(f"{root} has one subfolder, so one class. Did you mean {folders[0]}?")
    # Classes seldom share subfolders' names, and splits always do.
    inner = Counter(part.name for folder in folders for part in subfolders(_inside(folder)))
    shared = [name for name, count in inner.items() if count > max(1, len(folders) / 2)]
    if len(shared) > 1:
        raise ValueError(
            f"Cannot tell splits from classes: {listed} in {root} share the subfolders "
            f"{', '.join(shared[:6])}. {_WAYS_OUT}"
        )
    return None


def _list_classes(folder: Path, warnings: list[WarningRecord]) -> Listing:
    listing: Listing = {}
    walk = Walk(folder)
    for entry in subfolders(folder):
        files = walk.images(entry)
        if not files:
            raise ValueError(
                f"The class folder {entry} has no images. Fill it or remove it. "
                f"{way_to_read(entry)}"
            )
        if spelling(entry.name) in NO_LABEL_FOLDERS:
            raise ValueError(
                f"The name of {entry} commonly means that its images have no label. Move it out, "
                "or give it another name if it is a class."
            )
        # macOS spells accents differently from other systems.
        listing.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(files)
    if loose := loose_images(folder):
        raise ValueError(
            f"{loose[0]} is in no class folder, so it has no label. Move it into one, or list the "
            f"files and their labels in a CSV. {way_to_read(folder)}"
        )
    for entry in entries(folder):
        is_container = entry.suffix.lower() in {*ARCHIVES, ".lnk"} and not entry.is_dir()
        if is_container and entry.name.partition(".")[0] not in (*listing, folder.resolve().name):
            detail = (
                f"{entry.name} in {folder.resolve().name} is an archive or a shortcut, and was not "
                "read. If it holds a class, put that folder in its place."
            )
            warnings.append(WarningRecord("missing class", detail))
    if not listing:
        raise ValueError(
            f"{folder} has no class folders. It needs one subfolder for each class. "
            f"{way_to_read(folder)}"
        )
    return listing

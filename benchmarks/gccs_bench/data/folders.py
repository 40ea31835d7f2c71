"""Finding the images of a folder, with their splits and classes."""

import zipfile
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from ..measures import WarningRecord
from ..options.sections import FileFormat
from .arrays import holds_arrays
from .dataset import TEST, TRAIN, VALIDATION, Split, StoredSplits
from .image_files import ImageFiles
from .label_columns import SUFFIXES
from .label_files import (
    ImageTable,
    LabelFile,
    Listing,
    Listings,
    StatedLabels,
    check_unread_tables,
    has_labelled_metadata,
    label_files_in,
    read_label_file,
    split_folder_of,
)
from .listing import ARCHIVES, OTHER_FORMATS, Walk, entries, loose_images, subfolders
from .names import IF_A_CLASS, NO_LABEL_FOLDERS, check_spellings, composed, in_order, spelling
from .split_names import UNLABELLED, is_fold, split_kind, used_splits, words_of


def names_image_files(path: Path) -> bool:
    """Return True for a folder or a table of image files, False for arrays, and refuse the rest."""
    if path.is_dir():
        return not holds_arrays(path)
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device. Name a file or a folder.")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty. Save or download it again.")
    if path.suffix.lower() in SUFFIXES:
        return True
    if _is_numpy(path):
        return False
    raise ValueError(
        f"{path} is in a format that is not read. Name an unpacked folder of images, a table of "
        f"file names and labels saved as CSV, or NumPy's .npz or .npy. {OTHER_FORMATS}"
    )


def _way_to_read(folder: Path) -> str:
    """Say what to try instead, for a folder that gave no labelled images."""
    arrays = next((file for file in entries(folder) if file.suffix.lower() == ".npz"), None)
    return f"To read {arrays.name}, name it as --dataset." if arrays else OTHER_FORMATS


def _is_numpy(path: Path) -> bool:
    """Return whether a file is in one of NumPy's formats.

    A truncated file counts too, so that its reader can report the damage.
    """
    if start := {".npz": b"PK", ".npy": b"\x93NUMPY"}.get(path.suffix.lower()):
        with path.open("rb") as file:
            return file.read(len(start)) == start
    try:
        with zipfile.ZipFile(path) as archive:
            return {Path(name).suffix for name in archive.namelist()} == {".npy"}
    except zipfile.BadZipFile:
        return False


_CONTAINER_WORDS = {"images", "imgs", "img", "data", "jpg", "jpeg", "png", "part"}
_WAYS_OUT = (
    "Give it either class folders, or only train and test, each with class folders, or list the "
    f"files and their labels in a CSV. {OTHER_FORMATS}"
)


def read_image_files(path: Path, choices: FileFormat, classes: Collection[str]) -> StoredSplits:
    """List a folder's images, or those that a CSV or JSON Lines file names, and decode none.

    A name in `classes` is taken for a class, even if it looks like a missing or mistyped label.
    """
    stated = StatedLabels(choices.label_column, set(map(composed, classes)))
    warnings: list[WarningRecord] = []
    if not path.is_dir():
        tables = [read_label_file(path, stated)]
        by_folder = _by_folder(tables[0].splits, path.parent)
        listings = by_folder if len(by_folder.keys() - {None}) > 1 else tables[0].splits
    elif tables := _label_files(path, stated):
        listings = _from_label_files(tables, path)
    else:
        listings = _from_folders(path, stated, tables, warnings)
    if path.is_dir():
        check_unread_tables(path, listings, [table.path for table in tables])
    if not (listings := used_splits(listings)):
        raise ValueError(f"{path} has no labelled images. {_WAYS_OUT}")
    if None in listings and len(listings) > 1:
        raise ValueError(f"{path} labels some images with a split and others with none.")
    found = sorted({name for listing in listings.values() for name in listing.values()})
    check_spellings(found, path, stated.classes)
    names = in_order(found, (table.order for table in tables))
    notes = list(dict.fromkeys(table.note for table in tables))
    return StoredSplits(_as_splits(listings, names, choices), names, notes, warnings)


def _as_splits(
    listings: Listings, names: Sequence[str], choices: FileFormat
) -> dict[str | None, Split]:
    """Put the files of all the splits into one store."""
    indices = {name: index for index, name in enumerate(names)}
    files, splits = ImageFiles([], choices), {}
    for kind, listing in listings.items():
        labels = torch.tensor([indices[name] for name in listing.values()])
        splits[kind] = Split(files, len(files.paths) + torch.arange(len(labels)), labels)
        files.paths.extend(listing)
    return splits


def _label_files(root: Path, stated: StatedLabels) -> list[LabelFile]:
    """Read a folder's tables, unless its subfolders seem to be the classes."""
    paths = label_files_in(root)
    if paths and not (stated.column or has_labelled_metadata(root)) and _has_class_folders(root):
        return []
    found: list[LabelFile] = []
    for path in sorted(paths, key=lambda path: split_kind(path.stem) not in (None, TRAIN)):
        if (table := ImageTable.of(path, stated)) is None:
            continue
        # A competition's test images come with every column but their labels.
        columns = {column.name for column in table.columns}
        is_test = split_kind(path.stem) == TEST
        if is_test and any(columns <= other.other_columns for other in found):
            continue
        if labelled := table.labelled():
            found.append(labelled)
    return found


def _from_label_files(tables: list[LabelFile], root: Path) -> Listings:
    splits: Listings = {}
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


def _by_folder(splits: Listings, root: Path) -> Listings:
    """Give each image that has no split from a column the split of its folder."""
    found: Listings = {kind: listing for kind, listing in splits.items() if kind}
    for file, label in splits.get(None, {}).items():
        found.setdefault(split_folder_of(file, root, label), {})[file] = label
    return found


def _from_folders(
    root: Path, stated: StatedLabels, tables: list[LabelFile], warnings: list[WarningRecord]
) -> Listings:
    """List the images of split and class folders, and add the tables read to `tables`."""
    folders = _split_folders(root)
    if folders is None:
        return {None: _list_classes(root, stated, warnings)}
    splits: Listings = {}
    for kind in (TRAIN, TEST, VALIDATION):
        if kind not in folders or (kind == VALIDATION and TEST in splits):
            continue
        folder = _inside(folders[kind])
        found = _label_files(folder, stated)
        if not found and (kind == TRAIN or not _is_unlabelled(folder, splits.get(TRAIN, {}))):
            splits[kind] = _list_classes(folder, stated, warnings)
            continue
        if not found:  # Its labels may lie beside it.
            beside = [file for file in label_files_in(root) if split_kind(file.stem) == kind]
            table = ImageTable.of(beside[0], stated) if beside else None
            found = [labelled] if table and (labelled := table.labelled()) else []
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
    """Step into a lone wrapper folder, as in the `seg_train/seg_train` of an unpacked archive."""
    inner = subfolders(folder)
    if len(inner) != 1 or loose_images(folder):
        return folder
    is_wrapper = inner[0].name in (folder.name, "images", "data")
    return inner[0] if is_wrapper else folder


def _is_unlabelled(folder: Path, train: Listing) -> bool:
    """Tell whether a split has no class folders, as with a competition's test images."""
    inner = [subfolder.name for subfolder in subfolders(folder)]
    if len(inner) == 1 and inner[0] not in train.values():
        return split_kind(inner[0]) is not None
    return not inner and bool(loose_images(folder))


def _split_folders(root: Path) -> dict[str, Path] | None:
    """Return the folder of each split, or None if the folders are classes."""
    folders = subfolders(root)
    kinds = {folder: split_kind(folder.name) for folder in folders}
    named = {kind: folder for folder, kind in kinds.items() if kind}
    nested = [folder for folder in named.values() if subfolders(folder) or label_files_in(folder)]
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


def _list_classes(folder: Path, stated: StatedLabels, warnings: list[WarningRecord]) -> Listing:
    """List the images of each class folder, and append any warning to `warnings`."""
    listing: Listing = {}
    walk = Walk(folder)
    for entry in subfolders(folder):
        files = walk.images(entry)
        if not files:
            raise ValueError(
                f"The class folder {entry} has no images. Fill it or remove it. "
                f"{_way_to_read(entry)}"
            )
        name = composed(entry.name)
        if spelling(name) in NO_LABEL_FOLDERS and name not in stated.classes:
            raise ValueError(
                f"The name of {entry} commonly means that its images have no label. Move it out. "
                f"{IF_A_CLASS}"
            )
        listing |= dict.fromkeys(files, name)
    if loose := loose_images(folder):
        raise ValueError(
            f"{loose[0]} is in no class folder, so it has no label. Move it into one, or list the "
            f"files and their labels in a CSV. {_way_to_read(folder)}"
        )
    unpacked = {*listing.values(), folder.resolve().name}
    for entry in entries(folder):
        is_container = entry.suffix.lower() in {*ARCHIVES, ".lnk"} and not entry.is_dir()
        if is_container and entry.name.partition(".")[0] not in unpacked:
            detail = (
                f"{entry.name} in {folder.resolve().name} is an archive or a shortcut, and was not "
                "read. If it holds a class, put that folder in its place."
            )
            warnings.append(WarningRecord("missing class", detail))
    if not listing:
        raise ValueError(
            f"{folder} has no class folders. It needs one subfolder for each class. "
            f"{_way_to_read(folder)}"
        )
    return listing

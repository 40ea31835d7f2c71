"""Which file of a folder belongs to which split and class."""

import unicodedata
from collections import Counter
from pathlib import Path

from ..measures import WarningRecord
from ._files import ARCHIVES, Walk, entries, loose_images, subfolders
from ._label_files import Listing, Splits, label_files_in, metadata_in, read_label_file
from ._splits import TEST, TRAIN, UNLABELLED, VALIDATION, is_fold, split_kind, words_of

_CONTAINER_WORDS = {"images", "imgs", "img", "data", "jpg", "jpeg", "png", "part"}
_WAYS_OUT = (
    "Give it either class folders, or only train and test, each with class folders, or list the "
    "files and their labels in a CSV."
)


def list_files(path: Path, label_column: str | None) -> tuple[Splits, list[WarningRecord]]:
    """Of a folder, or of the images that a CSV or JSON Lines file lists.

    The result has one pool under None, or else a training split, a test split or both.
    """
    warnings: list[WarningRecord] = []
    if path.is_dir():
        splits = _from_label_files(path, label_column) or _from_folders(
            path, label_column, warnings
        )
    else:
        splits = read_label_file(path, label_column)
    test = splits.get(TEST) or splits.get(VALIDATION)
    if None in splits and (test or TRAIN in splits):
        raise ValueError(f"{path} labels some images with a split and others with none.")
    wanted = {None: splits.get(None), TRAIN: splits.get(TRAIN), TEST: test}
    if not any(wanted.values()):
        raise ValueError(f"{path} has no labelled images. {_WAYS_OUT}")
    return {kind: listing for kind, listing in wanted.items() if listing}, warnings


def _from_label_files(root: Path, label_column: str | None) -> Splits | None:
    """Hugging Face's metadata always counts. Other files do where no folder is a class."""
    if (metadata := metadata_in(root, label_column)) is not None:
        return _by_folder(read_label_file(metadata, label_column), root)
    files = label_files_in(root)
    if not files or _has_class_folders(root):
        return None
    splits: Splits = {}
    for file in files:
        for kind, listing in _by_folder(read_label_file(file, label_column, False), root).items():
            kind = kind or split_kind(file.stem)
            if kind in splits:
                raise ValueError(
                    f"{root} has several files that label the same split, such as {file.name}. "
                    "Name the one that you mean as --dataset."
                )
            splits[kind] = listing
    return splits or None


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
            parts = file.relative_to(root).parts[:-1] if file.is_relative_to(root) else ()
            kind = next(
                (kind for part in parts if part != name and (kind := split_kind(part))), None
            )
            found.setdefault(kind, {}).setdefault(name, []).append(file)
    return found


def _from_folders(root: Path, label_column: str | None, warnings: list[WarningRecord]) -> Splits:
    folders = _split_folders(root)
    if folders is None:
        return {None: _list_classes(root, warnings)}
    splits: Splits = {}
    for kind in (TRAIN, TEST, VALIDATION):
        if kind not in folders or (kind == VALIDATION and TEST in splits):
            continue
        folder = _inside(folders[kind])
        if (listed := _from_label_files(folder, label_column)) is not None:
            splits[kind] = _merged(listed)
        elif kind == TRAIN or not _is_unlabelled(folder, splits.get(TRAIN)):
            splits[kind] = _list_classes(folder, warnings)
        else:  # Its labels may lie beside it.
            beside = [one for one in label_files_in(root) if split_kind(one.stem) == kind]
            if beside and (listed := read_label_file(beside[0], label_column, False)):
                splits[kind] = _merged(listed)
    return splits


def _merged(splits: Splits) -> Listing:
    merged: Listing = {}
    for listing in splits.values():
        for name, files in listing.items():
            merged.setdefault(name, []).extend(files)
    return merged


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
            raise ValueError(f"The class folder {entry} has no images. Fill it or remove it.")
        # macOS spells accents differently from other systems.
        listing.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(files)
    if loose := loose_images(folder):
        raise ValueError(
            f"{loose[0]} is in no class folder, so it has no label. Move it into one, or list the "
            "files and their labels in a CSV."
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
        raise ValueError(f"{folder} has no class folders. It needs one subfolder for each class.")
    return listing

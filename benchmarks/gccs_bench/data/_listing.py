"""Which file of a folder belongs to which split and class. No image is opened here."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from PIL import Image

from gccs_plugin.storage.limits import MAX_CLASSES, check_classes

from ..warning import WarningRecord

MAX_IMAGES = 2_000_000
MAX_DEPTH = 16
MAX_FOLDERS = 2 * MAX_CLASSES

_TRAIN, _TEST, _VALIDATION = "train", "test", "validation"
_SPLIT_WORDS = {
    _TRAIN: "train|training|trn|trainval",
    _TEST: "test|testing|tst",
    _VALIDATION: "val|valid|validation|dev|eval|evaluation|holdout|heldout",
}
_SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}
_SIDECAR_SUFFIXES = {".txt", ".md", ".csv", ".json", ".xml", ".xmp", ".yaml", ".yml"}
_CONTAINER_SUFFIXES = {".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".lnk"}

Listing = dict[str, list[Path]]


@dataclass
class Layout:
    """A folder without splits has `whole`; any other has `train`, `test` or both."""

    root: Path
    whole: Listing | None = None
    train: Listing | None = None
    test: Listing | None = None
    warnings: list[WarningRecord] = field(default_factory=list)


def read_layout(root: Path) -> Layout:
    layout, folders = Layout(root), _subfolders(root)
    splits = _splits(root, folders)
    if splits is None:
        layout.warnings += _splits_taken_for_classes(root, folders)
        layout.whole = _list_classes(root, layout.warnings)
        return layout
    test = splits.get(_TEST) or splits.get(_VALIDATION)
    train = splits.get(_TRAIN)
    layout.train = _list_classes(train, layout.warnings) if train else None
    layout.test = _list_classes(test, layout.warnings) if test else None
    return layout


def _split_kind(name: str) -> str | None:
    """From names such as `train`, `seg_test`, `ValidationSet` and `train2017`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    kinds = [
        kind
        for kind, pattern in _SPLIT_WORDS.items()
        if any(re.fullmatch(f"({pattern})(set|data|images|imgs)?", word) for word in words)
    ]
    return kinds[0] if len(kinds) == 1 else None


def _splits(root: Path, folders: list[Path]) -> dict[str, Path] | None:
    kinds = {folder: _split_kind(folder.name) for folder in folders}
    named = {kind: folder for folder, kind in kinds.items() if kind}
    nested = [folder for folder, kind in kinds.items() if kind and _subfolders(folder)]
    if folders and len(named) == len(folders) and nested:
        return named
    # "train" and "test_tube" may be classes, like "bus", unless they have classes of their own.
    exact = {kind for folder, kind in kinds.items() if folder.name.lower() == kind}
    only_splits = len(named) > 1 and all(kinds.values())
    has_classes = any(len(_subfolders(folder)) > 1 for folder in nested)
    if only_splits or has_classes or {_TRAIN, _TEST} <= exact:
        raise ValueError(
            f"Cannot tell splits from classes among {', '.join(f.name for f in folders[:12])} in "
            f"{root}. Give it either class folders, or only train and test, each with class "
            "folders."
        )
    if len(folders) == 1 and len(_subfolders(folders[0])) > 1:
        raise ValueError(f"{root} has one subfolder, so one class. Did you mean {folders[0]}?")
    return None


def _splits_taken_for_classes(root: Path, folders: list[Path]) -> list[WarningRecord]:
    """Classes seldom share subfolders' names, and splits always do."""
    inner = Counter(part.name for folder in folders for part in _subfolders(folder))
    shared = [name for name, count in inner.items() if count > max(1, len(folders) / 2)]
    if len(shared) < 2:
        return []
    detail = (
        f"the folders {', '.join(f.name for f in folders[:6])} in {root} were "
        f"read as classes, but they share the subfolders {', '.join(shared[:6])}. If either level "
        "is a split, lay the images out as train/CLASS and test/CLASS."
    )
    return [WarningRecord("splits as classes", detail)]


def _entries(folder: Path) -> list[Path]:
    entries = list(islice(folder.iterdir(), MAX_IMAGES + 1))
    _check_count(len(entries), folder)
    kept = []
    for entry in entries:
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES:
            continue
        if entry.suffix.lower() in _SIDECAR_SUFFIXES and not entry.is_dir():
            continue
        if not entry.exists():
            raise ValueError(f"{entry} is a broken link, or one that loops. Mend or remove it.")
        kept.append(entry)
    return sorted(kept)


def _subfolders(folder: Path) -> list[Path]:
    folders = [entry for entry in _entries(folder) if entry.is_dir()]
    check_classes(len(folders), folder)
    return folders


def _check_count(count: int, folder: Path) -> None:
    if count > MAX_IMAGES:
        raise ValueError(f"{folder} has more than the limit of {MAX_IMAGES:,} images.")


class _Walk:
    """Through links too, but never into the same folder twice."""

    def __init__(self, top: Path) -> None:
        self.top, self.count, self.seen = top, 0, {top.resolve(): top}

    def files(self, folder: Path, depth: int = 1) -> list[Path]:
        if (first := self.seen.setdefault(folder.resolve(), folder)) != folder:
            raise ValueError(f"{folder} is a link that loops, or repeats {first}.")
        if depth > MAX_DEPTH or len(self.seen) > MAX_FOLDERS:
            raise ValueError(
                f"{folder} is past the limit of {MAX_DEPTH} nested folders, or {MAX_FOLDERS:,} in "
                "all."
            )
        found = []
        for entry in _entries(folder):
            if entry.is_dir():
                found += self.files(entry, depth + 1)
            elif entry.is_file():
                found.append(entry)
                self.count += 1
            else:
                raise ValueError(f"{entry} is a pipe or a device, not an image file.")
        _check_count(self.count, self.top)
        return found


def _list_classes(folder: Path, warnings: list[WarningRecord]) -> Listing:
    listing: Listing = {}
    walk = _Walk(folder)
    for entry in _subfolders(folder):
        files = walk.files(entry)
        if not files:
            raise ValueError(f"The class folder {entry} has no images.")
        # macOS spells accents differently from other systems.
        listing.setdefault(unicodedata.normalize("NFC", entry.name), []).extend(files)
    for entry in _entries(folder):
        suffix, stem = entry.suffix.lower(), entry.name.partition(".")[0]
        if entry.is_dir():
            continue
        if suffix in Image.registered_extensions():
            raise ValueError(f"{entry} is in no class folder, so it has no label.")
        if suffix in _CONTAINER_SUFFIXES and stem not in (*listing, folder.resolve().name):
            detail = (
                f"{entry} is an archive or a shortcut, and was not read. If it "
                "holds a class, put that folder in its place."
            )
            warnings.append(WarningRecord("missing class", detail))
    if not listing:
        raise ValueError(f"{folder} has no class folders. It needs one subfolder for each class.")
    return listing

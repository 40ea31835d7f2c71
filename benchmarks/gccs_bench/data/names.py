"""Recognising image files by their names, and checking and ordering the names of classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path

from PIL import Image, ImageFile

from gccs_plugin._support.checks import suggest
from gccs_plugin._support.files import MAX_CLASSES, check_classes

from ..storage.output import LEASE
from .dataset import DataSplits, Split, is_number
from .image_files import is_image

MAX_IMAGES = 2_000_000
MAX_DEPTH = 16
MAX_FOLDERS = 2 * MAX_CLASSES

OTHER_FORMATS = "Any other format can be read by your own code, with --dataset module:function."
ARCHIVES = {".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"}
_SYSTEM_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "@recycle", "#recycle", "$recycle.bin"),
    *("lost+found", "lost.dir", "system volume information"),
}
# Passing over one of these would lose a user's image, so it is an error if Pillow cannot read it.
_OTHER_IMAGES = {
    *(".heic", ".heif", ".avif", ".jxl", ".svg", ".exr", ".dcm", ".nii", ".npy", ".eps"),
    *(".dng", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2"),
}
_THUMBNAILS_AND_BACKUPS = (".thm", ".ico", ".icns", ".bak", ".tmp", ".part", ".crdownload", "~")
_NOT_PICTURES = ("MPEG", "EPS")


def entries(folder: Path) -> list[Path]:
    """List a folder in order, without hidden files and the system's own folders."""
    found = list(islice(folder.iterdir(), MAX_IMAGES + 1))
    check_count(len(found), folder)
    kept = []
    for entry in found:
        if entry.name.startswith(".") or entry.name.lower() in _SYSTEM_NAMES:
            continue
        if not entry.exists() and (not entry.suffix or has_image_suffix(entry)):
            raise ValueError(f"{entry} is a broken link, or one that loops. Mend or remove it.")
        if entry.exists():
            kept.append(entry)
    return sorted(kept)


def subfolders(folder: Path) -> list[Path]:
    folders = [entry for entry in entries(folder) if entry.is_dir() and not _is_new_output(entry)]
    check_classes(len(folders), folder)
    return folders


def _is_new_output(folder: Path) -> bool:
    """Return whether it is this command's fresh --out, which may lie among the data."""
    return (folder / LEASE).exists() and list(folder.iterdir()) == [folder / LEASE]


def loose_images(folder: Path) -> list[Path]:
    return [entry for entry in entries(folder) if has_image_suffix(entry) and entry.is_file()]


def has_image_suffix(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in _picture_suffixes() and suffix not in _THUMBNAILS_AND_BACKUPS


def check_count(count: int, place: Path) -> None:
    if count > MAX_IMAGES:
        raise ValueError(f"{place} has more than the limit of {MAX_IMAGES:,} images.")


class Walk:
    """Walks a folder, through links too, but never into the same folder twice."""

    def __init__(self, top: Path) -> None:
        self.top, self.count, self.seen = top, 0, {top.resolve(): top}

    def images(self, folder: Path, depth: int = 1) -> list[Path]:
        """Return the image files in a folder and in all the folders below it."""
        if (first := self.seen.setdefault(folder.resolve(), folder)) != folder:
            raise ValueError(f"{folder} is a link that loops, or repeats {first}.")
        if depth > MAX_DEPTH or len(self.seen) > MAX_FOLDERS:
            raise ValueError(
                f"{folder} is past the limit of {MAX_DEPTH} nested folders, or {MAX_FOLDERS:,} in "
                "all."
            )
        found = []
        for entry in entries(folder):
            if entry.is_dir():
                found += self.images(entry, depth + 1)
            elif not entry.is_file():
                raise ValueError(f"{entry} is a pipe or a device, not an image file.")
            elif _may_hold_an_image(entry):
                found.append(entry)
                self.count += 1
        check_count(self.count, self.top)
        return found


def _may_hold_an_image(path: Path) -> bool:
    if has_image_suffix(path) or path.suffix.lower() in _OTHER_IMAGES | ARCHIVES:
        return True
    if path.name.lower().endswith(_THUMBNAILS_AND_BACKUPS):
        return False
    return path.suffix.lower() not in Image.registered_extensions() and is_image(path)


@cache
def _picture_suffixes() -> set[str]:
    """Return the suffixes of the image formats that Pillow can decode.

    Pillow also registers formats that it can only write, or only recognise.
    """
    return {
        suffix
        for suffix, name in Image.registered_extensions().items()
        if name in Image.OPEN
        and name not in _NOT_PICTURES
        and ImageFile.StubImageFile not in getattr(Image.OPEN[name][0], "__mro__", ())
    } | {".mpo"}


# A folder is named on purpose, so it may be a class such as "none", "unknown" or "-".
NO_LABEL_FOLDERS = {"nan", "unlabeled", "unlabelled", "nolabel", "notlabeled", "notlabelled"}
_NO_LABEL = {
    *NO_LABEL_FOLDERS,
    *("", "na", "n.a", "<na>", "#na", "null", "(null)", "\\n", "nil", "none", "undefined"),
    *("unknown", "unk", "missing", "notavailable", "unassigned", "(blank)", "tbd", "todo", "inf"),
    *("#value!", "#ref!", "#name?", "#div0!", "#num!", "#null!"),  # Excel's errors.
}
_SIGNS = ({"-1", "1"}, {"-1", "+1"}, {"-", "+"})
IF_A_CLASS = "If it is a class, list the classes with --classes."
_MOST_SHOWN = 20
_SHOWN_AT_EACH_END = 5


def plain_label(text: str) -> str:
    """Undo what saving does to a label: a spreadsheet writes 3.0, and macOS splits accents."""
    whole = re.fullmatch(r"(-?\d+)[.,]0+", text)
    return whole[1] if whole else unicodedata.normalize("NFC", text)


def spelling(name: str) -> str:
    """Remove what varies when people type one name: case, spaces and their substitutes."""
    if is_number(name):
        return str(int(name))
    letters = unicodedata.normalize("NFKC", name).casefold()
    visible = "".join(letter for letter in letters if unicodedata.category(letter) != "Cf")
    return re.sub(r"(?<=[^\W\d])[_/-]+(?=\w)", "", "".join(visible.split()))


def missing_label(labels: Collection[str], stated: Collection[str] = ()) -> str | None:
    """Find a label that commonly means "no label", and is not among the `stated` classes."""
    if set(labels) in _SIGNS:
        return None
    for label in labels:
        is_negative = is_number(label) and int(label) < 0
        if (is_negative or spelling(label).strip("?-–—_.") in _NO_LABEL) and label not in stated:
            return label
    return None


def several_labels(labels: Collection[str], stated: Collection[str] = ()) -> str | None:
    """Find a label that is a list or joins others, as "cat;dog" does, and is not `stated`."""
    for label in labels:
        parts = re.split(r"[\s,;|]+", label)
        joins_others = len(parts) > 1 and all(part in labels for part in parts)
        if (label.startswith(("[", "{")) or joins_others) and label not in stated:
            return label
    return None


def check_spellings(names: Iterable[str], source: object, stated: Collection[str] = ()) -> None:
    """Refuse two class names that differ only in case or spacing, unless both are `stated`."""
    first: dict[str, str] = {}
    for name in names:
        other = first.setdefault(spelling(name), name)
        if other != name and not (name in stated and other in stated):
            raise ValueError(
                f"{source} has the classes {other!r} and {name!r}, which differ only in case, "
                "spacing or leading zeros. Spell them alike if they are one class, and otherwise "
                "list the classes with --classes."
            )


def with_class_order(data: DataSplits, stated: Sequence[str]) -> DataSplits:
    """Number the classes in the order of `--classes`, which must name each of them once."""
    stated = tuple(unicodedata.normalize("NFC", name) for name in stated)
    if unlisted := [name for name in data.class_names if name not in stated]:
        raise ValueError(
            f"{data.name} has a class {unlisted[0]!r} that --classes lacks. "
            f"{suggest(unlisted[0], stated)}"
        )
    if len(stated) != len(data.class_names):
        raise ValueError(
            f"--classes has {len(stated)} names; {data.name} has {len(data.class_names)} classes."
        )
    return replace(
        data,
        train=data.train.renumbered(data.class_names, stated),
        test=data.test.renumbered(data.class_names, stated),
        validation=data.validation and data.validation.renumbered(data.class_names, stated),
        class_names=stated,
    )


def in_order(names: Collection[str], stated: Iterable[Sequence[str]] = ()) -> tuple[str, ...]:
    """Sort numbers by value, and other names as a file states or else as torchvision does."""
    if all(map(is_number, names)):
        return tuple(sorted(names, key=int))
    return tuple(next((order for order in stated if set(order) == set(names)), sorted(names)))


def class_counts(splits: Mapping[str | None, Split], names: Sequence[str]) -> list[str]:
    """Describe each split's classes. Of many, the rarest are shown too, to reveal typos."""
    notes = []
    for kind, split in splits.items():
        counts = split.labels.bincount(minlength=len(names)).tolist()
        classes = list(zip(names, counts, strict=True))
        if len(classes) > _MOST_SHOWN:
            classes.sort(key=lambda pair: -pair[1])
        shown = [f"{name} ({count:,})" for name, count in classes]
        if len(shown) > _MOST_SHOWN:
            between = len(shown) - 2 * _SHOWN_AT_EACH_END
            shown[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = [f"… {between:,} more …"]
        where = f" in the {kind} split" if kind else ""
        notes.append(f"Images of each class{where}: {', '.join(shown)}.")
    return notes

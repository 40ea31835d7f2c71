"""Listing the folders and the image files on disk, within limits."""

from functools import cache
from itertools import islice
from pathlib import Path

from PIL import Image, ImageFile

from gccs_plugin._support.files import MAX_CLASSES, check_classes

from ..storage.output import LEASE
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
        if entry.exists():
            kept.append(entry)
        elif not entry.suffix or has_image_suffix(entry):
            raise ValueError(f"{entry} is a broken link, or one that loops. Mend or remove it.")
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

"""Which reader a path is for."""

import zipfile
from pathlib import Path

from ._array_files import holds_arrays
from ._files import OTHER_FORMATS, entries
from ._tables import SUFFIXES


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


def way_to_read(folder: Path) -> str:
    """Say what to try instead, for a folder that gave no labelled images."""
    arrays = next((file for file in entries(folder) if file.suffix.lower() == ".npz"), None)
    return f"To read {arrays.name}, name it as --dataset." if arrays else OTHER_FORMATS


def _is_numpy(path: Path) -> bool:
    """A file that is cut short counts as NumPy's, so that its reader can say so."""
    if start := {".npz": b"PK", ".npy": b"\x93NUMPY"}.get(path.suffix.lower()):
        with path.open("rb") as file:
            return file.read(len(start)) == start
    try:
        with zipfile.ZipFile(path) as archive:
            return {Path(name).suffix for name in archive.namelist()} == {".npy"}
    except zipfile.BadZipFile:
        return False

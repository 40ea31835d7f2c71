"""Which reader a path is for, or else what it is."""

import zipfile
from pathlib import Path

from ._array_files import holds_arrays
from ._files import OTHER_FORMATS, entries, has_image_suffix
from ._tables import SUFFIXES

_AS_CSV = "Save the file names and their labels as CSV."
_AS_ARRAYS = "Save the images and labels as x and y in an .npz file."
_AS_FOLDERS = "Save the images in a folder for each class."
_UNPACK = "Unpack it, and name its folder."
# What it is, what to do, its suffixes, and how such files begin.
_FORMATS: tuple[tuple[str, str, str, tuple[bytes, ...]], ...] = (
    ("a workbook", _AS_CSV, ".xlsx .xlsm .xlsb .xls .ods .numbers", (b"\xd0\xcf\x11\xe0",)),
    ("a text file", _AS_CSV, ".txt .lst .list", ()),
    ("a JSON file", _AS_CSV, ".json", ()),
    ("an XML file", _AS_CSV, ".xml", (b"<?xml",)),
    ("a YAML file", _AS_CSV, ".yaml .yml", ()),
    ("an SQLite database", _AS_CSV, ".sqlite .sqlite3", (b"SQLite format",)),
    ("a Parquet file", _AS_FOLDERS, ".parquet .pq", (b"PAR1",)),
    ("an Arrow file", _AS_FOLDERS, ".arrow .feather", (b"ARROW1",)),
    ("a TFRecord file", _AS_FOLDERS, ".tfrecord .tfrecords .tfrec", ()),
    ("an LMDB database", _AS_FOLDERS, ".lmdb .mdb", ()),
    ("an HDF5 file", _AS_ARRAYS, ".h5 .hdf5 .hdf", (b"\x89HDF",)),
    ("a MATLAB file", _AS_ARRAYS, ".mat", (b"MATLAB ",)),
    ("a PyTorch file", _AS_ARRAYS, ".pt .pth .ckpt", ()),
    ("a safetensors file", _AS_ARRAYS, ".safetensors", ()),
    (
        "a pickle",
        _AS_ARRAYS,
        ".pkl .pickle .p .joblib",
        (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"),
    ),
    ("an IDX file", _AS_ARRAYS, ".idx1-ubyte .idx3-ubyte", (b"\0\0\x08\1", b"\0\0\x08\3")),
    ("a zip archive", _UNPACK, ".zip", (b"PK\3\4",)),
    ("a tar archive", _UNPACK, ".tar .tgz .tar.gz .tar.bz2 .tar.xz", ()),
    ("a compressed file", "Unpack it.", ".gz .bz2 .xz .zst .7z .rar", (b"\x1f\x8b",)),
    ("a Git LFS pointer", "Fetch it with git lfs pull.", "", (b"version https://git-lfs",)),
)


def names_image_files(path: Path) -> bool:
    """True for a folder or a table of image files, and False for arrays. The rest is refused."""
    if path.is_dir():
        return not holds_arrays(path)
    if not path.is_file():
        raise ValueError(f"{path} is a pipe or a device. Name a file or a folder.")
    if _is_numpy(path):
        return False
    if not (found := _format_of(path)) and path.suffix.lower() in SUFFIXES:
        return True
    what, remedy = found or (
        "in a format that is not read",
        "Name a folder of images, a CSV of file names and labels, or NumPy's arrays.",
    )
    raise ValueError(f"{path} is {what}. {remedy} {OTHER_FORMATS}")


def way_to_read(folder: Path) -> str:
    """For a folder that gave no labelled images: which of its files may hold them."""
    for file in entries(folder):
        if file.is_file() and not has_image_suffix(file) and file.stem.lower() != "readme":
            if file.suffix.lower() == ".npz":
                return f"To read {file.name}, name it as --dataset."
            if found := _format_of(file):
                return f"{file.name} is {found[0]}, and was not read. {OTHER_FORMATS}"
    return OTHER_FORMATS


def _is_numpy(path: Path) -> bool:
    """A file that is cut short counts, so that its reader can say so."""
    head, suffix = _head(path), path.suffix.lower()
    if suffix in (".npz", ".npy"):
        return head.startswith(b"PK" if suffix == ".npz" else b"\x93NUMPY")
    try:
        with zipfile.ZipFile(path) as archive:
            return {Path(name).suffix for name in archive.namelist()} == {".npy"}
    except zipfile.BadZipFile:
        return False


def _format_of(path: Path) -> tuple[str, str] | None:
    """The suffix comes first, since workbooks and PyTorch's files are zip archives too."""
    if not (head := _head(path)):
        return "empty", "Save or download it again."
    if has_image_suffix(path):
        return "a single image", "Name a folder that has a subfolder of images for each class."
    for what, remedy, suffixes, _ in _FORMATS:
        if path.name.lower().endswith(tuple(suffixes.split())):
            return what, remedy
    for what, remedy, _, signatures in _FORMATS:
        if head.startswith(signatures):
            return what, remedy
    return None


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)

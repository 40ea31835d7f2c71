"""A format that is not read is refused by what it is."""

import pickle
import tarfile
import zipfile

import pytest
from PIL import Image

from gccs_bench.data import load_dataset


def archive(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("cat/0.png", b"")


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("val.txt", b"0.png 1\n", "a text file"),
        ("coco.json", b"{}", "a JSON file"),
        ("test.parquet", b"PAR1", "a Parquet file"),
        ("data.npz", b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
        ("data_batch_1", pickle.dumps({}), "a pickle"),
        ("data.npz", b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        ("data.npz", b"", "empty"),
        ("data.bin", b"\1\2\3", "in a format that is not read"),
        ("photos.zip", archive, "a zip archive"),
        ("labels.xlsx", archive, "a workbook"),
        ("photos.tar.gz", lambda path: tarfile.open(path, "w:gz").close(), "a tar archive"),
        ("cat.png", Image.new("L", (4, 4)).save, "a single image"),
    ],
)
def test_a_file_is_refused_by_what_it_is(tmp_path, name, content, what):
    path = tmp_path / name
    if callable(content):
        content(path)
    else:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=f"is {what}\\. .*--dataset module:function"):
        load_dataset(str(path))


@pytest.mark.parametrize("folder", [".", "data"])
def test_a_folder_of_another_format(tmp_path, folder):
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / "train-0.parquet").write_bytes(b"PAR1")
    with pytest.raises(ValueError, match=r"a Parquet file.*--dataset module:function"):
        load_dataset(str(tmp_path))

"""A format that is not read is refused, with the formats that are."""

import pickle
import zipfile

import pytest
from PIL import Image

from gccs_bench.data.loading import load_dataset


def archive(path):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("cat/0.png", b"")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("val.txt", b"0.png 1\n"),
        ("data.npz", b"\x89HDF\r\n\x1a\n"),
        ("data_batch_1", pickle.dumps({})),
        ("photos.zip", archive),
        ("labels.xlsx", archive),
        ("cat.png", Image.new("L", (4, 4)).save),
    ],
)
def test_a_file_of_another_format(tmp_path, name, content):
    path = tmp_path / name
    if callable(content):
        content(path)
    else:
        path.write_bytes(content)
    with pytest.raises(ValueError, match=r"format that is not read\. .*--dataset module:function"):
        load_dataset(str(path))


@pytest.mark.parametrize("name", ["data.npz", "labels.csv"])
def test_an_empty_file(tmp_path, name):
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match="is empty"):
        load_dataset(str(tmp_path / name))


@pytest.mark.parametrize("folder", [".", "data"])
def test_a_folder_of_another_format(tmp_path, folder):
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / "train-0.parquet").write_bytes(b"PAR1")
    with pytest.raises(ValueError, match="--dataset module:function"):
        load_dataset(str(tmp_path))

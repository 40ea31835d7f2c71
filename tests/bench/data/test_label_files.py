"""Labels in a CSV or JSON Lines file, as spreadsheets and scripts save them."""

import json

import pytest
from PIL import Image

from gccs_bench.data.loading import load_dataset, read_as
from gccs_bench.options.sections import FileFormat
from gccs_plugin._support.preprocessing import Resizing

NAMES = ("café", "dog, wild")
# Each image's grey level is its number, and odd ones belong to the second class.
ROWS = [(f"{number:03}.png", NAMES[number % 2]) for number in range(1, 21)]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "images").mkdir()
    for file, _ in ROWS:
        Image.new("L", (4, 4), int(file[:3])).save(tmp_path / "images" / file)
    return tmp_path


def table(header="id,label", line='{},"{}"', rows=ROWS, end="\n"):
    return end.join([*[header] * bool(header), *(line.format(*row) for row in rows), ""])


def assert_labelled(path, names=NAMES, **choices):
    data = load_dataset(str(path), choices=FileFormat(**choices), purpose="audit")
    x, y = read_as(data.test, 1, Resizing((4, 4)), data.name).tensors()
    numbers = (x[:, 0, 0, 0] * 255).round().long()
    assert sorted(numbers.tolist()) == list(range(1, 21))
    assert data.class_names == names and y.tolist() == (numbers % 2).tolist()


@pytest.mark.parametrize(
    "content",
    [
        table().encode(),
        table(end="\r\n").encode("utf-8-sig"),
        table("id;label", "{};{}", end="\r\n").encode("cp1252"),
        table("id\tlabel", "{}\t{}", end="\r\n").encode("utf-16"),
        table(end="\r").encode(),
        table("").encode(),
        table("label,file", '"{1}",images\\{0}').encode(),
        table(" Image ID , Class ,,", ' {} , "{}",,').encode() + b",,,\n,,,\n",
        ("sep=;\n" + table("id;label", "{};{}")).encode(),
        table(rows=[(int(file[:3]), name) for file, name in ROWS]).encode(),
        table(",id,label", '{},{},"{}"', [(at, *row) for at, row in enumerate(ROWS)]).encode(),
    ],
)
@pytest.mark.parametrize("given", ["labels.csv", "."])
def test_a_csv_as_it_is_saved(root, content, given):
    (root / "labels.csv").write_bytes(content)
    assert_labelled(root / given)


def test_one_column_for_each_class(root):
    rows = [(file, int(name == NAMES[0]), float(name == NAMES[1])) for file, name in ROWS]
    (root / "labels.csv").write_text(table("image,cat,dog", "{},{},{}", rows))
    assert_labelled(root, ("cat", "dog"))


def test_of_two_likely_columns_one_must_be_named(root):
    rows = [(*row, at % 3) for at, row in enumerate(ROWS)]
    (root / "labels.csv").write_text(table("id,species,site", '{},"{}",{}', rows), "utf-8")
    with pytest.raises(ValueError, match=r"species, site\. Name it with --label-column"):
        assert_labelled(root)
    assert_labelled(root, label_column="species")


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_hugging_faces_metadata(root, suffix):
    records = (json.dumps({"file_name": file, "label": name, "text": file}) for file, name in ROWS)
    text = "\n".join(records) if suffix == "jsonl" else table("file_name,label")
    (root / f"images/metadata.{suffix}").write_text(text, "utf-8")
    assert_labelled(root / "images")


def test_a_column_of_splits(root):
    rows = [(*row, "test" if at < 6 else "train") for at, row in enumerate(ROWS)]
    (root / "labels.csv").write_text(table("id,label,split", '{},"{}",{}', rows), "utf-8")
    x, _ = load_dataset(str(root)).test.tensors()
    assert sorted((x[:, 0, 0, 0] * 255).round().tolist()) == [1, 2, 3, 4, 5, 6]


def test_a_sample_submission_labels_nothing(root):
    (root / "train.csv").write_text(table(rows=ROWS[:10]), "utf-8")
    (root / "sample_submission.csv").write_text(table(rows=ROWS[10:]), "utf-8")
    data = load_dataset(str(root))
    assert len(data.train) + len(data.test) == 10


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("999.png,café", "Line 22 .* '999.png'"),
        ("001.png,café", "Line 22 .* second label"),
        ("001.png,", "Line 22 .* one label"),
    ],
)
def test_a_bad_line_is_named(root, line, message):
    (root / "labels.csv").write_text(table() + line, "utf-8")
    with pytest.raises(ValueError, match=message):
        assert_labelled(root)


def test_a_workbook_must_be_saved_as_csv(root):
    (root / "labels.xlsx").write_bytes(b"PK")
    with pytest.raises(ValueError, match="as CSV"):
        assert_labelled(root / "labels.xlsx")

"""Labels and splits are stated, or can be read in one way only. Otherwise the command stops."""

import csv
import json
import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import gccs_bench
from gccs_bench.cli import main
from gccs_bench.data import label_files
from gccs_bench.data.loading import load_dataset
from gccs_bench.data.names import with_class_order
from gccs_bench.options.sections import FileFormat

COUNT = 24
FILES = [f"{at:03}.png" for at in range(COUNT)]
SPECIES = ["cat", "dog", "fox"] * 8
IS_TEST = [at < 6 for at in range(COUNT)]


def cycle(*values):
    """In runs of two, so that it agrees with no cycle of classes."""
    return [values[at // 2 % len(values)] for at in range(COUNT)]


def one_hot(names, yes=1, no=0):
    return {
        name: [yes if at % len(names) == place else no for at in range(COUNT)]
        for place, name in enumerate(names)
    }


def put(root, names=FILES):
    """Each image's grey level is its number."""
    for at, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), at).save(root / name)


def write(path, columns, files=FILES, encoding="utf-8"):
    columns = {"file_name": files, **columns}
    rows = list(zip(*columns.values(), strict=True))
    with path.open("w", encoding=encoding, newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows)
        else:
            csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows(
                [columns, *rows]
            )
    return path


def opened(path, purpose="training", **choices):
    return load_dataset(str(path), choices=FileFormat(**choices), purpose=purpose)


def numbers(split):
    return (split.tensors()[0][:, 0, 0, 0] * 255).round().long().tolist()


def labels_of(data):
    found = {}
    for split in (data.train, data.test):
        found.update(zip(numbers(split), split.labels.tolist(), strict=True))
    return [data.class_names[found[at]] for at in sorted(found)]


@pytest.fixture(params=["csv", "tsv", "jsonl"])
def table(request, tmp_path):
    put(tmp_path)
    return lambda columns: write(tmp_path / f"labels.{request.param}", columns)


@pytest.mark.parametrize("other", ["y", "age_category", "label_source", "category", "target"])
def test_a_name_like_a_labels_does_not_decide(table, other):
    path = table({"species": SPECIES, other: cycle(1, 2, 3, 4)})
    with pytest.raises(ValueError, match=f"species, {other}. Name it with --label-column"):
        opened(path)
    assert labels_of(opened(path, label_column="species")) == SPECIES


@pytest.mark.parametrize(
    "columns",
    [
        {"label": SPECIES, "coarse_label": cycle("wild", "tame")},
        {"label": SPECIES, "class": cycle("wild", "tame")},
        {"english": SPECIES, "latin": ["felis", "canis", "vulpes"] * 8},
        {"species": SPECIES, **one_hot(["day", "night"])},
        {"cat": cycle(0, 1), "dog": cycle(0, 1, 1)},
        {"weight": [at / 7 for at in range(COUNT)]},
    ],
)
def test_other_tables_with_two_readings(table, columns):
    with pytest.raises(ValueError, match="--label-column"):
        opened(table(columns))


@pytest.mark.parametrize(
    "columns",
    [
        {"label": SPECIES, "width": cycle(4, 8), "source": cycle("web", "zoo")},
        {"class": SPECIES, "width": [4] * COUNT, "text": [f"photo {at}" for at in range(COUNT)]},
        {"row": range(100, 100 + COUNT), "species": SPECIES, "score": cycle(0.5, 0.25)},
        {"species": SPECIES, **one_hot(["cat", "dog", "fox"])},
        one_hot(["cat", "dog", "fox"], True, False),
    ],
)
def test_tables_with_one_reading(table, columns):
    assert labels_of(opened(table(columns))) == SPECIES


def test_numbers_give_their_order_to_the_names_that_they_agree_with(table):
    data = opened(table({"class_id": [2, 0, 1] * 8, "species": SPECIES}))
    assert data.class_names == ("dog", "fox", "cat") and labels_of(data) == SPECIES


@pytest.mark.parametrize("names", ["W X Y Z", "target clutter", "train bus class", "set fold y"])
def test_a_one_hot_column_may_have_any_name(table, names):
    names = names.split()
    data = opened(table({**one_hot(names), "is_test": IS_TEST}))
    assert data.class_names == tuple(names) and labels_of(data) == names * (COUNT // len(names))
    assert sorted(numbers(data.test)) == list(range(6))


@pytest.mark.parametrize("cell", [1, "n/a"])
def test_the_faulty_line_of_a_one_hot_table_is_named(tmp_path, cell):
    put(tmp_path)
    columns = one_hot(["X", "Y", "Z"])
    columns["Y"][3] = cell
    with pytest.raises(ValueError, match="line 5 one 1"):
        opened(write(tmp_path / "labels.csv", columns))


@pytest.mark.parametrize("cell", ["cat dog", "cat|dog", "dog, cat", ["cat", "dog"]])
def test_several_labels_in_one_cell(table, cell):
    with pytest.raises(ValueError, match="seems to be several"):
        opened(table({"label": [*SPECIES[1:], cell]}))


def test_two_columns_of_different_images(table):
    with pytest.raises(ValueError, match="'file_name' and 'mask'"):
        opened(table({"mask": FILES[::-1], "label": SPECIES}))


def test_an_unquoted_comma_does_not_cut_a_label(tmp_path):
    put(tmp_path)
    (tmp_path / "labels.csv").write_text("file,label\n000.png,cat\n001.png,cat,dog\n")
    with pytest.raises(ValueError, match=r"Line 3 .* more cells"):
        opened(tmp_path)


def save(root, form, labels):
    if form == "npz":
        x = np.arange(COUNT, dtype=np.uint8).repeat(16).reshape(-1, 4, 4)
        np.savez(root / "data.npz", x=x, y=labels)
        return root / "data.npz"
    if form == "folders":  # In two splits, since a file system may ignore case.
        put(root, [f"{'train' if at else 'test'}/{one}/{at}.png" for at, one in enumerate(labels)])
        return root
    put(root)
    return write(root / f"labels.{form}", {"label": labels})


@pytest.mark.parametrize("purpose", ["training", "audit"])
@pytest.mark.parametrize("form", ["csv", "jsonl", "npz", "folders"])
@pytest.mark.parametrize("slip", ["Red fox", "red\xa0fox", "red  fox", "redfox", "red_fox"])
def test_two_spellings_of_a_class(tmp_path, form, slip, purpose):
    path = save(tmp_path, form, [slip, "cat", *["red fox", "cat"] * 11])
    with pytest.raises(ValueError, match=f"{re.escape(repr(slip))}.*differ only"):
        opened(path, purpose)


@pytest.mark.parametrize(
    "names", [("A+", "A-", "A"), ("1-2", "12", "3"), ("-1", "1", "1"), ("+", "-", "-")]
)
def test_signs_tell_classes_apart(table, names):
    assert labels_of(opened(table({"label": names * 8}))) == list(names * 8)


@pytest.mark.parametrize("form", ["csv", "jsonl", "npz"])
@pytest.mark.parametrize("value", ["NA", "n/a", "None", "unknown", "?", "-", "<NA>", "#N/A", "-1"])
def test_values_that_mean_no_label(tmp_path, form, value):
    with pytest.raises(ValueError, match=f"{re.escape(repr(value))}.* commonly means"):
        opened(save(tmp_path, form, [*SPECIES[1:], value]))


def test_a_folder_may_be_the_class_none_but_not_unlabelled(tmp_path):
    labels = ["crack", "none", "unknown"] * 8
    put(tmp_path, [f"{label}/{file}" for label, file in zip(labels, FILES, strict=True)])
    assert labels_of(opened(tmp_path)) == labels
    (tmp_path / "none").rename(tmp_path / "Unlabeled")
    with pytest.raises(ValueError, match="Move it out"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("name", "test", "train"),
    [
        ("is_test", 1, 0),
        ("is_train", False, True),
        ("is_valid", "yes", "no"),
        ("isTest", "TRUE", "FALSE"),
        ("is_training_img", 0, 1),
        ("Usage", "PublicTest", "Training"),
        ("fold", "val", "train"),
        ("teil", "test", "train"),
        ("role", "holdout", "fit"),
        ("part", "Held-out", "learning"),
    ],
)
def test_a_column_of_splits_is_used(table, name, test, train):
    data = opened(table({"species": SPECIES, name: [test if one else train for one in IS_TEST]}))
    assert sorted(numbers(data.test)) == list(range(6)) and labels_of(data) == SPECIES
    assert f"splits from {name!r}" in data.notes[0]


@pytest.mark.parametrize(
    "columns",
    [
        {"fold": cycle(0, 1, 2)},
        {"kfold": cycle(0, 1)},
        {"Usage": cycle("Public", "Private")},
        {"set": cycle("A", "B")},
        {"valid": cycle(0, 1)},
        {"use_for_training": cycle(0, 1)},
        {"is_valid": cycle("True", "False", "")},
        {"source": cycle("train", "test", "extra")},
        {"role": cycle("build", "holdout")},
        {"role": cycle("fit", "check")},
        {"cohort": cycle("development", "external")},
        {"is_valid": cycle(0, 1), "is_test": IS_TEST},
    ],
)
def test_an_unclear_column_of_splits_is_refused(table, columns):
    with pytest.raises(ValueError, match=f"column.*{next(iter(columns))}.* train|true or false"):
        opened(table({"label": SPECIES, **columns}))


def test_a_table_beside_class_folders_that_marks_splits(tmp_path):
    put(tmp_path, [f"{label}/{file}" for label, file in zip(SPECIES, FILES, strict=True)])
    path = write(tmp_path / "list.csv", {"label": SPECIES, "is_test": IS_TEST})
    with pytest.raises(ValueError, match="Name that file as --dataset"):
        opened(tmp_path)
    assert sorted(numbers(opened(path).test)) == list(range(6))


@pytest.mark.parametrize("has_column", [True, False])
@pytest.mark.parametrize("given", [".", "list.csv"])
def test_a_table_that_agrees_with_the_folders_of_splits(tmp_path, given, has_column):
    kinds = ["test" if one else "train" for one in IS_TEST]
    put(tmp_path, files := ["/".join(one) for one in zip(kinds, SPECIES, FILES, strict=True)])
    marks = {"data set": kinds} if has_column else {}
    write(tmp_path / "list.csv", {"label": SPECIES, **marks}, files)
    assert sorted(numbers(opened(tmp_path / given).test)) == list(range(6))


def in_folders(root, folders):
    put(root, files := [f"{folder}/{file}" for folder, file in zip(folders, FILES, strict=True)])
    return files


CAMERAS = cycle("cam1", "cam2")


@pytest.mark.parametrize(
    ("folders", "columns"),
    [
        (CAMERAS, {"label": SPECIES}),
        (CAMERAS, {"species": SPECIES}),
        (CAMERAS, {"camera": CAMERAS, "species": SPECIES}),
        (CAMERAS, one_hot(["cat", "dog", "fox"])),
        (["a", "b", "c"] * 8, {"label": SPECIES}),
        (SPECIES, {"label": ["dog", *SPECIES[1:]]}),
        (SPECIES, {"label": SPECIES, "role": cycle("fit", "holdout")}),
        (SPECIES, {"role": cycle("fit", "holdout")}),
        (cycle("train/cam1", "train/cam2", "test/cam1", "test/cam2"), {"y": SPECIES}),
    ],
)
def test_a_table_that_says_otherwise_than_the_folders(tmp_path, folders, columns):
    write(tmp_path / "labels.csv", columns, in_folders(tmp_path, folders))
    with pytest.raises(ValueError, match=r"labels\.csv.*--label-column"):
        opened(tmp_path)


def test_the_flag_reads_the_table_in_place_of_the_folders(tmp_path):
    write(tmp_path / "labels.csv", {"label": SPECIES}, in_folders(tmp_path, CAMERAS))
    assert labels_of(opened(tmp_path, label_column="label")) == SPECIES


def test_tables_inside_the_folders(tmp_path):
    in_folders(tmp_path, ["cam1"] * 12 + ["cam2"] * 12)
    write(tmp_path / "cam2/labels.csv", {"label": SPECIES[12:]}, FILES[12:])
    with pytest.raises(ValueError, match="the label 'cat', but its folder says 'cam2'"):
        opened(tmp_path)


def test_tables_that_split_class_folders_by_their_names(tmp_path):
    files = in_folders(tmp_path, SPECIES)
    write(tmp_path / "test.csv", {"label": SPECIES[:6]}, files[:6])
    write(tmp_path / "train.csv", {"label": SPECIES[6:]}, files[6:])
    with pytest.raises(ValueError, match="split, which the folders do not follow"):
        opened(tmp_path)
    assert sorted(numbers(opened(tmp_path, label_column="label").test)) == list(range(6))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.xlsx", b"PK"),
        ("labels.csv", b"file,label\n\x81\x00.png,cat"),
        ("labels.csv", b"id,label\nx1,cat\nx2,dog"),
        ("list.csv", b"file,label\n000.jpg,cat\n001.jpg,dog"),
        ("list.txt", b"cam1/000.png 0\ncam1/001.png 1"),
        ("list.json", b'{"cam1/000.png": 0, "cam1/001.png": 1}'),
    ],
)
def test_a_table_beside_the_folders_that_cannot_be_read(tmp_path, name, content):
    in_folders(tmp_path, CAMERAS)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=name):
        opened(tmp_path)


def test_files_that_leave_the_class_folders_in_force(tmp_path):
    files = in_folders(tmp_path, SPECIES)
    write(tmp_path / "train.csv", {"label": SPECIES, "class_id": [0, 1, 2] * 8}, files)
    write(tmp_path / "metadata.csv", {"text": [f"photo {at}" for at in range(COUNT)]}, files)
    (tmp_path / "costs.csv").write_text("item,price\nlens,300")
    (tmp_path / "cat/000.json").write_text('{"file": "000.png"}')
    assert labels_of(opened(tmp_path)) == SPECIES


def test_a_holdout_beside_validation_images_is_the_test_split(table):
    data = opened(table({"label": SPECIES, "role": ["holdout"] * 6 + ["val"] * 6 + ["fit"] * 12}))
    assert sorted(numbers(data.test)) == list(range(6))


def test_splits_inside_a_split(tmp_path):
    put(tmp_path / "train")
    write(tmp_path / "train/metadata.csv", {"label": SPECIES, "is_test": IS_TEST})
    with pytest.raises(ValueError, match="divides its images further"):
        opened(tmp_path)


def test_an_array_that_marks_splits(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.zeros((COUNT, 4, 4)), y=SPECIES, is_test=IS_TEST)
    with pytest.raises(ValueError, match="is_test seems to mark the splits"):
        opened(tmp_path / "data.npz")


def test_a_competitions_test_table_has_no_labels(tmp_path):
    put(tmp_path)
    write(tmp_path / "train.csv", {"site": cycle("a", "b")[:18], "kind": SPECIES[:18]}, FILES[:18])
    write(tmp_path / "test.csv", {"site": cycle("a", "b")[18:]}, FILES[18:])
    assert labels_of(opened(tmp_path, label_column="kind")) == SPECIES[:18]


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (("猫", "犬"), "utf-8"),
        (("猫", "犬"), "utf-8-sig"),
        (("猫", "犬"), "utf-16"),
        (("é", "ß"), "utf-8"),
        (("é", "€"), "cp1252"),
    ],
)
def test_encodings(tmp_path, names, encoding):
    put(tmp_path)
    write(tmp_path / "labels.csv", {"label": names * 12}, encoding=encoding)
    assert labels_of(opened(tmp_path)) == list(names * 12)


def test_the_column_and_the_counts_are_printed_before_training(in_tmp, capsys):
    put(in_tmp)
    labels = ["cat"] * 14 + ["dog"] * 10
    write(in_tmp / "labels.csv", {"species": labels})
    assert (
        main(["train", "--dataset", "labels.csv", "--epochs", "1", "--out", "a.safetensors"]) == 0
    )
    text = " ".join("".join(capsys.readouterr()).split())
    assert "the column 'species' of labels.csv" in text and "cat (14), dog (10)" in text


def test_many_classes_take_linear_work_and_a_short_note(tmp_path, monkeypatch):
    calls, matches = Counter(), label_files.Locator._matches

    def counted(*arguments):
        calls[count] += 1
        return matches(*arguments)

    monkeypatch.setattr(label_files.Locator, "_matches", counted)
    for count in (50, 200):
        labels = [f"c{at}" for at in range(count)] * 2 + ["rare"]
        files = [f"{at}.png" for at in range(len(labels))]
        root = tmp_path / str(count)
        put(root, [f"{label}/{file}" for label, file in zip(labels, files, strict=True)])
        data = opened(write(root / "labels.csv", {"label": labels}, files), "audit")
        assert len(data.notes[1]) < 200 and "rare (1)" in data.notes[1]
    assert calls[200] <= 4 * calls[50]


@pytest.mark.parametrize("form", ["csv", "npz", "folders"])
@pytest.mark.parametrize(
    "names", [("none", "crack"), ("Na", "NaN"), ("+", "-", "0"), ("-1", "0", "1"), ("Co", "CO")]
)
def test_a_stated_class_is_obeyed(tmp_path, form, names):
    if form == "folders" and "CO" in names:
        pytest.skip("A file system may ignore case.")
    labels = list(names) * (COUNT // len(names))
    data = load_dataset(str(save(tmp_path, form, labels)), classes=names)
    assert labels_of(data) == labels


def test_stating_the_classes_does_not_excuse_another_missing_label(tmp_path):
    path = save(tmp_path, "csv", ["none", "crack"] * 11 + ["none", "n/a"])
    with pytest.raises(ValueError, match=r"'n/a' commonly means.*--classes"):
        load_dataset(str(path), classes=("none", "crack"))


def test_the_stated_order_numbers_the_classes(table):
    data = opened(table({"label": SPECIES}))
    ordered = with_class_order(data, ["fox", "cat", "dog"])
    assert ordered.class_names == ("fox", "cat", "dog") and labels_of(ordered) == SPECIES
    for names, message in ((["cat", "dog", "Fox"], "'fox' that"), ([*SPECIES[:4]], "4 names")):
        with pytest.raises(ValueError, match=message):
            with_class_order(data, names)


def test_a_class_that_was_named_in_training_needs_no_flag_in_the_audit(in_tmp, quick_audit):
    put(in_tmp / "data")
    write(in_tmp / "data/labels.csv", {"label": ["-1", "none", "Na"] * 8})
    train = ["train", "--dataset=data", "--epochs=1", "--out=model.safetensors"]
    assert main(train) == 2
    assert main([*train, "--classes", "-1,none,Na"]) == 0
    assert gccs_bench.load("model.safetensors").class_names == ("-1", "none", "Na")
    assert main(["audit", "model.safetensors", "--dataset=data", "--eps=0.01", "--out=a"]) == 0

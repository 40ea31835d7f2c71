"""`gccs audit` on other people's data."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from safetensors import safe_open

import gccs_bench
import linear
from gccs_bench.cli import main
from linear import X, Y
from support import ROOT, kinds, save_images

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "<b>nine"]
EXACT = linear.survivors()
MODEL = ["linear:trained", "--dataset=data"]


def assert_exact(done, kept=slice(None)):
    assert done.status == 0 and done.report["warnings"] == [], done.text
    found = sorted(zip(done.report["labels"], done.report["survived"], strict=True))
    assert found == sorted(zip(Y[kept].tolist(), EXACT[kept].tolist(), strict=True))


@pytest.mark.parametrize("keys", [("x_test", "y_test"), ("x", "y"), ("images", "labels")])
def test_arrays_of_a_test_set_alone(gccs_audit, keys):
    np.savez("data.npz", **dict(zip(keys, (X, Y), strict=True)))
    assert_exact(gccs_audit("linear:trained", "--dataset=data.npz"))


@pytest.mark.parametrize("place", ["data", "data/test", "data/val"])
def test_a_folder_of_a_test_set_alone(gccs_audit, place):
    save_images(place, X, Y)
    done = gccs_audit(*MODEL)
    assert_exact(done)
    files = json.loads(Path("audit/audit.json").read_text())["sources"]
    assert done.report["survived"] == EXACT[[int(Path(file).stem) for file in files]].tolist()


@pytest.mark.parametrize(
    "splits",
    [("seg_train", "seg_test"), ("TrainingSet", "TestSet"), ("train2017", "dev"), ("trn", "eval")],
)
def test_splits_under_other_names(gccs_audit, splits):
    save_images(f"data/{splits[0]}", X.flip(3), Y)
    save_images(f"data/{splits[1]}", X, Y)
    assert_exact(gccs_audit(*MODEL))


@pytest.mark.parametrize("labels", [[3, 7, 8], [5]])
def test_some_of_the_classes(gccs_audit, labels):
    kept = torch.isin(Y, torch.tensor(labels))
    save_images("data", X[kept], Y[kept])
    assert_exact(gccs_audit(*MODEL), kept)
    save_images("named", X[kept], Y[kept], WORDS)
    assert "--classes" in gccs_audit("linear:trained", "--dataset=named").text
    Path("classes.txt").write_text("\n".join([*WORDS, ""]), encoding="utf-8-sig", newline="\r\n")
    done = gccs_audit("linear:trained", "--dataset=named", "--classes=classes.txt")
    assert_exact(done, kept)
    assert f"{WORDS[labels[0]]} → {labels[0]}" in done.text
    assert set(done.report["by_class"]) == {WORDS[label] for label in labels}


def test_class_names_stay_text(gccs_audit):
    save_images("data", X, Y, WORDS)
    assert_exact(gccs_audit(*MODEL, "--classes", ",".join(WORDS)))
    page = Path("audit/audit.html").read_text()
    assert "&lt;b&gt;nine" in page and "<b>" not in page


def twelve_patterns(root="data", copies=6):
    y = torch.arange(12).repeat(copies)
    x = torch.eye(12, 64)[y].view(-1, 1, 8, 8) * 0.8 + 0.1 * torch.rand(len(y), 1, 8, 8)
    save_images(root, x, y)
    torch.save({"1.weight": torch.eye(12, 64), "1.bias": torch.zeros(12)}, "weights.pt")


def test_numbered_folders_go_by_number(gccs_audit):
    twelve_patterns()
    done = gccs_audit("weights.pt", "--model=linear:build", "--dataset=data")
    assert done.report["clean"] == 1 and "by number" in done.text
    assert main(["train", "--dataset=data", "--epochs=1", "--out=m"]) == 0
    assert gccs_bench.load("m").class_names == tuple(map(str, range(12)))


def test_a_checkpoint_that_ordered_them_as_text_is_audited_by_name(monkeypatch, gccs_audit):
    twelve_patterns()
    with monkeypatch.context() as patch:
        patch.setattr("gccs_bench.data.folders.in_order", lambda all, _: tuple(sorted(all)))
        assert main(["train", "--dataset=data", "--epochs=30", "--batch-size=16", "--out=m"]) == 0
    done = gccs_audit("m", "--dataset=data", "--eps=0")
    assert done.report["clean"] > 0.9 and "2 → 4" in done.text


def test_a_checkpoint_is_never_audited_on_its_training_images(gccs_audit, digits, capsys):
    x, y = digits.train.sample(300).tensors()
    save_images("data", x[:200], y[:200])
    assert main(["train", "--dataset=data", "--epochs=10", "--out=m"]) == 0

    def audited(folder):
        done = gccs_audit("m", "--dataset", folder, "--eps=0")
        assert done.report["warnings"] == []
        images = safetensors.torch.load_file("audit/examples.safetensors")["adversarial.0"]
        return {image.numpy().tobytes() for image in images}

    fifth = audited("data")
    assert f"Left out {200 - len(fifth)} images" in gccs_audit("m", "--dataset=data").text
    assert len(fifth) == pytest.approx(40, abs=3)
    save_images("data", x[200:], y[200:], start=200)
    save_images("new", x[200:], y[200:])
    assert len(audited("new")) == 100
    assert audited(shutil.move("data", "renamed")) == fifth | audited("new")

    flags = ["--defenses=none", "--checkpoint=m", "--attacks=", "--curve-images=0", "--out=out"]
    assert main(["table", "--dataset=renamed", *flags]) == 2
    assert "m was trained on" in capsys.readouterr().err


def test_an_earlier_checkpoint_keeps_its_fifth(gccs_audit, digits):
    save_images("data", *digits.train.sample(200).tensors())
    assert main(["train", "--dataset=data", "--epochs=10", "--out=m"]) == 0
    expected = gccs_audit("m", "--dataset=data").report
    with safe_open("m", "pt") as file:
        config = json.loads(file.metadata()["gccs_plugin"])
    del config["training"]["images"]
    tensors = safetensors.torch.load(Path("m").read_bytes())
    safetensors.torch.save_file(tensors, "m", {"gccs_plugin": json.dumps(config)})
    assert gccs_audit("m", "--dataset=data").report == expected
    os.utime("m", (0, 0))
    assert "changed folder" in kinds(gccs_audit("m", "--dataset=data").report["warnings"])
    flags = ["--defenses=none", "--checkpoint=m", "--attacks=", "--curve-images=0", "--out=out"]
    assert main(["table", "--dataset=data", *flags]) == 0
    assert "changed folder" in Path("out/table.md").read_text()


def flawed_data(flaw):
    save_images("data/train", X.flip(3), Y)
    save_images("data/test", X, Y)
    if flaw == "washed out":
        save_images("data/test", 0.5 + X / 10, Y)
    elif flaw == "copied":
        Image.open("data/test/3/0003.png").convert("RGB").save("data/train/3/copy.bmp")
    elif flaw == "zipped":
        shutil.make_archive("data/test/9", "zip", "data/test/9")
        shutil.rmtree("data/test/9")
    elif flaw == "divided twice":
        np.savez("data.npz", x_train=X.flip(3) / 255, y_train=Y, x_test=X / 255, y_test=Y)
    elif flaw == "copied arrays":
        np.savez("data.npz", x_train=X, y_train=Y, x_test=X[:20], y_test=Y[:20])
    return "data.npz" if Path("data.npz").exists() else "data"


@pytest.mark.parametrize(
    ("flaw", "warning"),
    [
        ("none", None),
        ("washed out", "narrow range"),
        ("divided twice", "narrow range"),
        ("zipped", "missing class"),
    ],
)
def test_flawed_data_is_warned_of(gccs_audit, capsys, flaw, warning):
    data = f"--dataset={flawed_data(flaw)}"
    assert main(["train", data, "--epochs=1", "--out=m"]) == 0
    printed = capsys.readouterr().err
    assert f"Warning: {warning}:" in printed if warning else "Warning" not in printed
    done = gccs_audit("linear:trained", data, "--mean=0", "--std=1", "--fail-on-warning")
    assert done.status == bool(warning) and kinds(done.report["warnings"]) >= {warning} - {None}


def test_copies_of_training_images_are_left_out_for_a_model_of_unknown_training(gccs_audit):
    done = gccs_audit("linear:trained", f"--dataset={flawed_data('copied')}")
    assert_exact(done, torch.arange(50) != 3)
    assert "Left out 1 test images that are copies of training images" in done.text
    done = gccs_audit("linear:trained", f"--dataset={flawed_data('copied arrays')}")
    assert done.status == 2 and "Every test image" in done.text


def test_a_training_split_alone_is_no_test_set(gccs_audit):
    save_images("data/train", X, Y)
    np.savez("data.npz", x_train=X, y_train=Y)
    for data in ("data", "data.npz"):
        done = gccs_audit("linear:trained", "--dataset", data)
        assert done.status == 2 and "training split only" in done.text


def test_a_competitions_unlabelled_test_images_give_way_to_its_validation_images(gccs_audit):
    save_images("data/train", X.flip(3), Y)
    save_images("data/valid", X, Y)
    shutil.copytree("data/train/0", "data/test")
    assert_exact(gccs_audit(*MODEL))


def test_images_in_one_npy_file_and_their_labels_in_another(gccs_audit):
    for name, array in {"fog": X, "snow": X.flip(3), "labels": Y}.items():
        np.save(name, array)
    assert_exact(gccs_audit("linear:trained", "--dataset=fog.npy"))


def test_fourteen_bits_in_sixteen(gccs_audit):
    save_images("data", X, Y)
    for path in Path("data").rglob("*.png"):
        Image.fromarray((X[int(path.stem), 0].numpy() * 16383).round().astype(np.uint16)).save(path)
    done = gccs_audit(*MODEL)
    assert done.status == 2 and "--bit-depth 14" in done.text
    assert_exact(gccs_audit(*MODEL, "--bit-depth=14"))


def test_a_fourth_band_is_dropped_as_torchvision_drops_it(gccs_audit):
    save_images("data", X, Y)
    for path in Path("data").rglob("*.png"):
        image = Image.open(path).convert("RGB")
        image.putalpha(40)
        image.save(path.with_suffix(".tif"))
        path.unlink()
    done = gccs_audit(*MODEL)
    assert_exact(done)
    assert "fourth (alpha) band, which is left out" in done.text


def test_masking_the_other_outputs(gccs_audit):
    classes = torch.tensor([1, 8, 9])
    x, y = X[torch.isin(Y, classes)], Y[torch.isin(Y, classes)]
    save_images("data", x, y)
    exact = linear.survivors(x, y, rivals=classes)
    assert exact.sum() > linear.survivors(x, y).sum()
    done = gccs_audit(*MODEL, "--mask-other-classes")
    assert sum(done.report["survived"]) == exact.sum() and "7 outputs are masked" in done.text
    labels = torch.searchsorted(classes, y)
    report = gccs_bench.audit(linear.trained(), x, labels, eps=linear.EPS, classes=[1, 8, 9])
    assert torch.equal(report.survived, exact)


def test_the_record_says_what_was_audited_and_no_report_has_an_absolute_path(gccs_audit, in_tmp):
    save_images("data", X, Y)
    torch.save(linear.for_normalised_input().state_dict(), "weights.pt")
    given = [f"--dataset={in_tmp}/data", "--model=linear:build", "--mean=0.3", "--std=0.4"]
    options = ["--seed=3", "--effort=quick", "--attacks=autoattack", "--eps=0.5"]
    done = gccs_audit(in_tmp / "weights.pt", *given, *options, "--attack-images=10")
    record = json.loads(Path("audit/audit.json").read_text())
    assert record["weights_sha256"] == hashlib.sha256(Path("weights.pt").read_bytes()).hexdigest()
    assert (record["model"], record["effort"], record["seed"]) == ("weights.pt", "quick", 3)
    steps = {"shape": [1, 8, 8], "mean": [0.3], "std": [0.4], "channel_order": "rgb"}
    assert record["preprocessing"].items() >= steps.items()
    assert done.report["autoattack"]["survived"] == [False] * 10

    table = ["--defenses=none", f"--checkpoint={in_tmp}/weights.pt", "--attacks="]
    assert main(["table", *given, *table, "--curve-images=0", f"--out={in_tmp}/table"]) == 0
    for file in (*Path("audit").iterdir(), *Path("table").glob("*.*")):
        assert file.is_dir() or str(in_tmp).encode() not in file.read_bytes(), file
    notes = Path("table/table.md").read_text()
    assert "is as given" in notes and "decay" not in notes


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("data/test/9", "gone", "broken link"),
        ("data/test/9", "9", "broken link"),
        ("data/val", "gone", "broken link"),
        ("data/test/3/a.png", "gone", "broken link"),
        ("data/test/3/up", "..", "loops"),
        ("data/test/9", "3", "repeats"),
    ],
)
def test_links_never_hide_or_repeat_a_class(gccs_audit, link, target, message):
    save_images("data/test", X[Y != 9], Y[Y != 9])
    Path(link).symlink_to(target)
    done = gccs_audit(*MODEL)
    assert done.status == 2 and message in done.text and link in done.text


def test_a_sound_link_is_followed(gccs_audit):
    save_images("data", X, Y)
    Path("data/9").symlink_to(Path(shutil.move("data/9", "elsewhere")).resolve())
    assert_exact(gccs_audit(*MODEL))


def test_the_gate(gccs_audit):
    save_images("data", X, Y)
    exact = EXACT.double().mean().item()
    assert gccs_audit(*MODEL, "--min-robust", exact, "--fail-on-warning").status == 0
    done = gccs_audit(*MODEL, "--min-robust", exact + 0.01, "--eps=0.5/255,0.1")
    assert (
        done.status == 1
        and "is below" in done.text
        and f"robust accuracy  {exact:.1%}" in done.text
    )
    assert done.report["eps"] == 0.5 / 255
    assert gccs_audit(*MODEL, "--min-robust=40").status == 2


def test_a_report_that_cannot_be_written_is_still_printed(gccs_audit, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    save_images("data", X, Y)
    monkeypatch.setattr(os, "fsync", full)
    done = gccs_audit(*MODEL)
    assert done.status == 2 and "robust accuracy" in done.text and "No space" in done.text


@pytest.mark.parametrize("version", [1, 2])
def test_a_second_audit_loses_nothing_of_a_stored_one(gccs_audit, version):
    stored = ROOT / f"tests/data/audit-format-{version}"
    shutil.copytree(stored, "audit")
    save_images("data", X, Y)
    assert_exact(gccs_audit(*MODEL))
    for file in stored.iterdir():
        assert Path("audit/earlier/1", file.name).read_bytes() == file.read_bytes()
    assert gccs_audit(*MODEL, "--overwrite").status == 0 and not Path("audit/earlier/2").exists()


def test_an_audit_leaves_a_users_file_of_its_name(gccs_audit):
    Path("audit").mkdir()
    Path("audit/audit.html").write_text("mine")
    save_images("data", X, Y)
    assert gccs_audit(*MODEL).status == 2 and Path("audit/audit.html").read_text() == "mine"


def test_statistics_from_a_config_file(gccs_audit):
    save_images("data", X, Y)
    Path("run.toml").write_text(
        f"mean = [{linear.MEAN}]\nstd = {linear.STD}\nfail-on-warning = true"
    )
    assert_exact(gccs_audit("linear:for_normalised_input", "--dataset=data", "--config=run.toml"))


def test_sparse_norms_and_effort(gccs_audit):
    assert main(["train", "--defense=cross-entropy", "--epochs=3", "--out=m"]) == 0
    options = ["m", "--dataset=digits", "--attack-images=30", "--norm=l0", "--effort=quick"]
    report = gccs_audit(*options, "--eps=2").report
    assert report["norm"] == "l0" and report["robust"] < report["clean"] - 0.2
    assert "must be whole" in gccs_audit(*options, "--eps=0.05").text
    assert "norm here is l0" in gccs_audit(*options, "--eps=2", "--attacks=autoattack").text

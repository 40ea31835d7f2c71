"""`gccs audit` on other people's data."""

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
from gccs_bench import preparation
from gccs_bench.cli import main
from linear import X, Y
from support import ROOT, kinds, results_in, save_images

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


def test_the_wrong_class_order_is_warned_of_and_names_stay_text(gccs_audit):
    save_images("data", X, Y, WORDS)
    assert "near chance" in kinds(gccs_audit(*MODEL).report["warnings"])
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
    assert done.report["clean"] == 1 and "ImageFolder would order" in done.text
    save_images("named", torch.rand(12, 1, 8, 8), torch.arange(12), [f"c{n}" for n in range(12)])
    named = gccs_audit("weights.pt", "--model=linear:build", "--dataset=named", "--eps=0")
    assert "--classes c0,c1,c2,c3" in named.text
    assert main(["train", "--dataset=data", "--epochs=1", "--out=m"]) == 0
    assert gccs_bench.load("m").class_names == tuple(map(str, range(12)))


def test_a_run_that_ordered_them_as_text_goes_on_that_way(monkeypatch, gccs_audit):
    twelve_patterns()
    table = ["table", "--dataset=data", "--defenses=cross-entropy", "--tuning=never", "--attacks="]
    table += ["--curve-images=0", "--epochs=30", "--batch-size=16"]
    load = preparation.load_dataset
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "load_dataset", lambda *given: load(*given).in_text_order())
        assert main(table) == 0
    assert main([*table, "--seeds=2"]) == 0
    (folder,) = Path("runs").iterdir()
    results = results_in(folder)
    assert results["protocol"]["data"]["class_names"][:3] == ["0", "1", "10"]
    assert len(results["runs"]) == 2
    done = gccs_audit(folder / results["runs"][1]["checkpoint"], "--dataset=data", "--eps=0")
    assert done.report["clean"] > 0.9 and "2 → 4" in done.text


def test_a_checkpoint_is_never_audited_on_its_training_images(gccs_audit, digits):
    x, y = digits.train.sample(300).tensors()
    save_images("data", x[:200], y[:200])
    assert main(["train", "--dataset=data", "--epochs=10", "--out=m"]) == 0

    def audited(folder):
        done = gccs_audit("m", "--dataset", folder, "--eps=0")
        assert done.report["warnings"] == []
        images = safetensors.torch.load_file("audit/examples.safetensors")["adversarial.0"]
        return {image.numpy().tobytes() for image in images}

    fifth = audited("data")
    assert len(fifth) == pytest.approx(40, abs=3)
    save_images("data", x[200:], y[200:], start=200)
    save_images("new", x[200:], y[200:])
    assert len(audited("new")) == 100
    assert audited(shutil.move("data", "renamed")) == fifth | audited("new")

    flags = ["--defenses=none", "--checkpoint=m", "--attacks=", "--curve-images=0", "--out=out"]
    assert main(["table", "--dataset=renamed", *flags]) == 0
    assert "train-test overlap" in Path("out/table.md").read_text()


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


def sixteen_bits(place, rows):
    for number in rows:
        pixels = (X[number, 0].numpy() * 4095).astype(np.uint16)
        Image.fromarray(pixels).save(f"{place}/{Y[number]}/{number:04}.png")


def flawed_data(flaw):
    save_images("data/train", X.flip(3), Y)
    save_images("data/test", X, Y)
    if flaw == "12 bits":
        sixteen_bits("data/test", range(50))
    elif flaw == "some 12 bits":
        sixteen_bits("data/test", range(5))
    elif flaw == "washed out":
        save_images("data/test", 0.5 + X / 10, Y)
    elif flaw == "copied":
        Image.open("data/test/3/0003.png").convert("RGB").save("data/train/5/copy.bmp")
    elif flaw == "zipped":
        shutil.make_archive("data/test/9", "zip", "data/test/9")
        shutil.rmtree("data/test/9")
    elif flaw == "odd splits":
        Path("data/train").rename("data/a")
        Path("data/test").rename("data/b")
    elif flaw == "divided twice":
        np.savez("data.npz", x_train=X.flip(3) / 255, y_train=Y, x_test=X / 255, y_test=Y)
    elif flaw == "copied arrays":
        np.savez("data.npz", x_train=X, y_train=Y, x_test=X[:20], y_test=Y[:20])
    return "data.npz" if Path("data.npz").exists() else "data"


@pytest.mark.parametrize(
    ("flaw", "warning"),
    [
        ("none", None),
        *(
            (flaw, "narrow range")
            for flaw in ("12 bits", "some 12 bits", "washed out", "divided twice")
        ),
        *((flaw, "train-test overlap") for flaw in ("copied", "copied arrays")),
        ("zipped", "missing class"),
        ("odd splits", "splits as classes"),
    ],
)
def test_flawed_data_is_warned_of(gccs_audit, capsys, flaw, warning):
    data = f"--dataset={flawed_data(flaw)}"
    assert main(["train", data, "--epochs=1", "--out=m"]) == 0
    printed = capsys.readouterr().err
    assert f"Warning: {warning}:" in printed if warning else "Warning" not in printed
    assert flaw != "odd splits" or warning in gccs_audit("linear:trained", data).text
    names = ["--classes=a,b,2,3,4,5,6,7,8,9"] * (flaw == "odd splits")
    done = gccs_audit("linear:trained", data, *names, "--fail-on-warning")
    assert done.status == bool(warning) and kinds(done.report["warnings"]) >= {warning} - {None}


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
    assert done.status == 1 and "is below" in done.text and f"worst case  {exact:.1%}" in done.text
    assert done.report["eps"] == 0.5 / 255
    assert gccs_audit(*MODEL, "--min-robust=40").status == 2


def test_a_report_that_cannot_be_written_is_still_printed(gccs_audit, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    save_images("data", X, Y)
    monkeypatch.setattr(os, "fsync", full)
    done = gccs_audit(*MODEL)
    assert done.status == 2 and "worst case" in done.text and "No space" in done.text


def test_a_second_audit_loses_nothing_of_a_stored_one(gccs_audit):
    stored = ROOT / "tests/data/audit-format-1"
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
